//! The files of slices.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use super::Embedded;
use super::directory::{Directory, SLICE};
use crate::store::format::slice::Listed;
use crate::store::memory::disk::{Blocks, Draft, Shelf};

/// With gigabytes unwritten, the kernel would make the journal's writes wait too.
const SYNC_EVERY_BYTES: usize = 32 << 20;

struct SliceFile(File);

struct SliceDraft {
    file: File,
    /// `None` once it is finished.
    path: Option<PathBuf>,
    unsynced_bytes: usize,
    closed: Arc<AtomicBool>,
}

pub fn open(directory: &Directory, listed: &Listed) -> io::Result<Box<dyn Blocks>> {
    let file = File::open(directory.numbered(SLICE, listed.number))?;
    if file.metadata()?.len() != listed.bytes() {
        return Err(io::Error::other("it does not have the length that it was written with"));
    }
    Ok(Box::new(SliceFile(file)))
}

impl Shelf for Embedded {
    fn create(&self) -> io::Result<(u64, Box<dyn Draft>)> {
        let number = self.next_slice.fetch_add(1, Relaxed);
        let path = self.directory.numbered(SLICE, number);
        let file = File::options().create_new(true).read(true).write(true).open(&path)?;
        Ok((
            number,
            Box::new(SliceDraft { file, path: Some(path), unsynced_bytes: 0, closed: self.closed.clone() }),
        ))
    }

    /// If that fails, the next start does it.
    fn discard(&self, number: u64) {
        fs::remove_file(self.directory.numbered(SLICE, number)).ok();
    }
}

impl Blocks for SliceFile {
    fn read_at(&self, out: &mut [u8], at: u64) -> io::Result<()> {
        self.0.read_exact_at(out, at)
    }

    fn expect(&self, _at: u64, _bytes: u64) {
        #[cfg(target_os = "linux")]
        rustix::fs::fadvise(&self.0, _at, std::num::NonZeroU64::new(_bytes), rustix::fs::Advice::WillNeed)
            .ok();
    }
}

impl Write for SliceDraft {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.closed.load(Relaxed) {
            return Err(io::Error::other("the store is closed"));
        }
        if self.unsynced_bytes >= SYNC_EVERY_BYTES {
            self.flush()?;
        }
        self.file.write(bytes).inspect(|written| self.unsynced_bytes += written)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.unsynced_bytes = 0;
        self.file.sync_data()
    }
}

impl Draft for SliceDraft {
    /// Its name is synced with the journal that lists it.
    fn finish(mut self: Box<Self>) -> io::Result<Box<dyn Blocks>> {
        self.flush()?;
        let file = self.file.try_clone()?;
        self.path = None;
        Ok(Box::new(SliceFile(file)))
    }
}

impl Drop for SliceDraft {
    fn drop(&mut self) {
        self.path.iter().for_each(|path| _ = fs::remove_file(path));
    }
}
