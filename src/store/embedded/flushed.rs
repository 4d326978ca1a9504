//! How long a journal file was when its last write returned: eight bytes in a file of their own.
//!
//! A longer journal was killed in mid-write, and nothing has left the process on the strength of
//! that write. A shorter one has been cut. The file is mapped, so keeping it costs no system call,
//! and like the journal it is with the kernel when the process dies.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};

use memmap2::MmapRaw;

pub struct Flushed(MmapRaw);

impl Flushed {
    pub fn create(path: &Path) -> io::Result<Self> {
        let mut file = File::options().read(true).write(true).create(true).truncate(true).open(path)?;
        // Written, not sparse: a full disk must fail here, where it is an error and not a signal.
        file.write_all(&0u64.to_le_bytes())?;
        MmapRaw::map_raw(&file).map(Self)
    }

    #[expect(unsafe_code, reason = "a kill must not split the store, and a mapping has no safe atomic view")]
    pub fn set(&self, length: u64) {
        // SAFETY: the mapping is writable, starts on a page, has eight bytes and lives as long as
        // `self`. This process touches it nowhere else, and the directory's lock keeps others out.
        let word = unsafe { AtomicU64::from_ptr(self.0.as_mut_ptr().cast()) };
        word.store(length.to_le(), Ordering::Release);
    }

    pub fn read(path: &Path) -> Option<u64> {
        fs::read(path).ok()?.try_into().ok().map(u64::from_le_bytes)
    }
}
