//! The state directory's files: their names, its lock, and writing them safely.

use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use super::flushed::Flushed;
use crate::dedup::Time;
use crate::store::OpenError;
use crate::store::format::frames;
use crate::store::memory::journal::Sink;

pub const CATALOG: &str = "catalog";
pub const JOURNAL: &str = "journal-";
/// Beside each journal file, and with its number.
pub const FLUSHED: &str = "flushed-";
pub const ARCHIVE: &str = "window-";
pub const SLICE: &str = "slice-";
/// Present while the journal lacks no change. Removing a file needs no space, so even a full disk
/// can be marked as behind.
const WHOLE: &str = "whole";
const LOCK: &str = "lock";

pub struct Directory {
    root: PathBuf,
    _lock: File,
}

impl Directory {
    pub fn lock(root: &Path) -> Result<Self, OpenError> {
        let failed = |source| OpenError::Directory { path: root.to_owned(), source };
        let mut builder = fs::DirBuilder::new();
        #[cfg(unix)]
        std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
        builder.recursive(true).create(root).map_err(failed)?;
        let lock = File::options().create(true).append(true).open(root.join(LOCK)).map_err(failed)?;
        match lock.try_lock() {
            Ok(()) => Ok(Self { root: root.to_owned(), _lock: lock }),
            Err(TryLockError::WouldBlock) => Err(OpenError::Locked { path: root.to_owned() }),
            Err(TryLockError::Error(source)) => Err(failed(source)),
        }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.root.join(name)
    }

    pub fn numbered(&self, kind: &str, number: u64) -> PathBuf {
        self.path(&format!("{kind}{number:010}"))
    }

    /// Ascending.
    pub fn numbers(&self, kind: &str) -> io::Result<Vec<u64>> {
        let mut numbers = Vec::new();
        for entry in fs::read_dir(&self.root)? {
            let name = entry?.file_name();
            numbers.extend(name.to_str().and_then(|name| name.strip_prefix(kind)?.parse::<u64>().ok()));
        }
        numbers.sort_unstable();
        Ok(numbers)
    }

    /// A new file with its header.
    pub fn create(&self, path: &Path) -> io::Result<File> {
        let mut file = File::options().create_new(true).append(true).open(path)?;
        file.write_all(&frames::header()).inspect_err(|_| drop(fs::remove_file(path)))?;
        Ok(file)
    }

    pub fn replace(&self, name: &str, contents: &[u8]) -> io::Result<()> {
        let draft = self.path(&format!("{name}.new"));
        let mut file = File::create(&draft)?;
        file.write_all(contents)?;
        file.sync_all()?;
        fs::rename(draft, self.path(name))?;
        self.sync()
    }

    pub fn sync(&self) -> io::Result<()> {
        File::open(&self.root)?.sync_all()
    }

    /// Moves files into a folder of their own, in order, and returns that folder.
    pub fn set_aside(&self, files: &[PathBuf], now: Time) -> io::Result<PathBuf> {
        let folder = self.path(&format!("set-aside-{}", now.0));
        fs::create_dir_all(&folder)?;
        for file in files {
            ignore_missing(fs::rename(file, folder.join(file.file_name().unwrap_or_default())))?;
        }
        Ok(folder)
    }

    pub fn all_of(&self, kind: &str) -> io::Result<Vec<PathBuf>> {
        Ok(self.numbers(kind)?.into_iter().map(|number| self.numbered(kind, number)).collect())
    }

    pub fn is_whole(&self) -> bool {
        self.path(WHOLE).exists()
    }

    pub fn declare_whole(&self) -> io::Result<()> {
        File::create(self.path(WHOLE)).map(drop)
    }

    /// A new journal file, and the sink that writes to it.
    pub fn create_journal(&self, number: u64) -> io::Result<(File, Box<dyn Sink>)> {
        // This comes first, so that no kill leaves a journal without it.
        let flushed = Flushed::create(&self.numbered(FLUSHED, number))?;
        let file = self.create(&self.numbered(JOURNAL, number))?;
        let open = OpenJournal { file: file.try_clone()?, length: frames::HEADER_BYTES as u64, flushed };
        Ok((file, Box::new(JournalFile { open: Some(open), whole: self.path(WHOLE) })))
    }

    /// A sink for the journal that can only give up.
    pub fn closed_journal(&self) -> Box<dyn Sink> {
        Box::new(JournalFile { open: None, whole: self.path(WHOLE) })
    }

    pub fn remove_journals_but(&self, kept: Option<u64>) -> io::Result<()> {
        for kind in [JOURNAL, FLUSHED] {
            for number in self.numbers(kind)?.into_iter().filter(|&number| Some(number) != kept) {
                fs::remove_file(self.numbered(kind, number))?;
            }
        }
        Ok(())
    }

    /// Of the file system.
    pub fn free_bytes(&self) -> io::Result<u64> {
        let system = rustix::fs::statvfs(&self.root)?;
        Ok(system.f_bavail.saturating_mul(system.f_frsize))
    }

    pub fn bytes(&self) -> u64 {
        let entries = fs::read_dir(&self.root).into_iter().flatten().flatten();
        entries
            .filter_map(|entry| entry.metadata().ok())
            .filter(|file| file.is_file())
            .map(|file| file.len())
            .sum()
    }
}

struct JournalFile {
    open: Option<OpenJournal>,
    whole: PathBuf,
}

struct OpenJournal {
    file: File,
    length: u64,
    flushed: Flushed,
}

impl Sink for JournalFile {
    fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        match &mut self.open {
            Some(OpenJournal { file, length, flushed }) => {
                file.write_all(bytes)?;
                *length += bytes.len() as u64;
                flushed.set(*length);
                Ok(())
            }
            None if bytes.is_empty() => Ok(()),
            None => Err(io::Error::other("the journal is closed")),
        }
    }

    fn give_up(&mut self) -> io::Result<()> {
        self.open = None;
        ignore_missing(fs::remove_file(&self.whole))
    }
}

pub fn ignore_missing(result: io::Result<()>) -> io::Result<()> {
    result.or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) })
}
