//! A model of the state directory.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use kdedup::store::format::frames;
use kdedup::store::memory::journal::Sink;
use parking_lot::Mutex;

#[derive(Default)]
pub struct Disk {
    pub journals: BTreeMap<u64, Vec<u8>>,
    pub segments: Vec<Vec<u8>>,
    pub slices: BTreeMap<u64, Vec<u8>>,
    pub slices_made: u64,
    /// A bit is flipped in each read of one slice in so many.
    pub garbles: Option<u64>,
    pub has_garbled: bool,
    /// The mark that nothing is missing from the journal.
    pub whole: bool,
    pub full: bool,
    /// Not even the mark can be taken away.
    pub read_only: bool,
    /// The process dies after so many more writes, and what it does from then on never happened.
    pub writes_left: Option<usize>,
}

pub struct JournalFile {
    pub disk: Arc<Mutex<Disk>>,
    pub number: Option<u64>,
}

impl Disk {
    pub fn create_journal(&mut self) -> u64 {
        let number = self.journals.last_key_value().map_or(1, |(last, _)| last + 1);
        self.journals.insert(number, frames::header());
        number
    }

    pub fn writable(&self) -> io::Result<()> {
        if self.full { Err(io::ErrorKind::StorageFull.into()) } else { Ok(()) }
    }
}

impl Sink for JournalFile {
    fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        let disk = &mut *self.disk.lock();
        if let Some(left) = &mut disk.writes_left {
            let Some(fewer) = left.checked_sub(1) else { return Ok(()) };
            *left = fewer;
        }
        // A write that fails leaves half of itself behind, unless nothing can be written.
        let written = if disk.read_only { 0 } else { bytes.len() / if disk.full { 2 } else { 1 } };
        if let Some(file) = self.number.and_then(|number| disk.journals.get_mut(&number)) {
            file.extend_from_slice(&bytes[..written]);
        }
        disk.writable()
    }

    fn give_up(&mut self) -> io::Result<()> {
        let mut disk = self.disk.lock();
        if disk.read_only {
            return Err(io::ErrorKind::ReadOnlyFilesystem.into());
        }
        disk.whole = false;
        Ok(())
    }
}
