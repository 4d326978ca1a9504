//! `--disk`, in the order in which src/store/embedded does it. Whatever memory has is frozen at once, and
//! each step of that has a turn of its own, so that traffic and crashes fall between them.

use std::io::{self, Write};
use std::sync::Arc;

use kdedup::dedup::Time;
use kdedup::store::format::directory::Segment;
use kdedup::store::format::slice::Listed;
use kdedup::store::memory::Memory;
use kdedup::store::memory::disk::{Blocks, Chore, Draft, Frozen, Shelf, Slice};
use parking_lot::Mutex;

use super::disk::Disk;

pub struct Spiller {
    shelf: Files,
    bytes_max: u64,
    freeze: Option<(Freeze, Sealed)>,
    chore: Option<ChoreStep>,
}

/// What a freeze does next.
enum Freeze {
    Write,
    List(Frozen),
    LetGo(Frozen),
    DeleteSegments,
}

#[derive(Clone, Copy)]
struct Sealed {
    below: u64,
    is_whole: bool,
}

enum ChoreStep {
    Replace(Vec<u64>, Option<Slice>),
    DeleteFiles(Vec<u64>),
}

#[derive(Clone)]
struct Files(Arc<Mutex<Disk>>);

struct File {
    disk: Files,
    number: u64,
    bytes: Vec<u8>,
}

impl Spiller {
    /// Returns whether a slice was missing.
    pub fn start(disk: &Arc<Mutex<Disk>>, bytes_max: u64, memory: &Memory) -> (Self, bool) {
        let (shelf, listed) = (Files(disk.clone()), memory.disk.listed());
        disk.lock().slices.retain(|&number, _| listed.iter().any(|listed| listed.number == number));
        let lost = memory.open_slices(|listed| shelf.open(listed));
        (Self { shelf, bytes_max, freeze: None, chore: None }, !lost.is_empty())
    }

    /// Takes one step, while no journal is being rewritten. Returns whether one must be before the next.
    pub fn go_on_freezing(&mut self, memory: &Memory, segments: &mut Vec<Segment>, now: Time) -> bool {
        let Some((step, sealed)) = self.freeze.take() else {
            let is_whole = !memory.is_restoring();
            self.freeze =
                segments.last().map(|last| (Freeze::Write, Sealed { below: last.number + 1, is_whole }));
            return false;
        };
        let next = match step {
            Freeze::Write => memory.freeze(&self.shelf, now).ok().map(Freeze::List),
            Freeze::List(frozen) => {
                note!("frozen slices are listed");
                memory.list_frozen(&frozen, sealed.is_whole);
                Some(Freeze::LetGo(frozen))
            }
            Freeze::LetGo(frozen) => {
                note!("frozen entries leave memory");
                memory.let_go_of(frozen, now);
                Some(Freeze::DeleteSegments)
            }
            Freeze::DeleteSegments if memory.journal.is_saving() && sealed.is_whole => {
                segments.retain(|segment| segment.number >= sealed.below);
                memory.note_archive(segments, false);
                None
            }
            Freeze::DeleteSegments => None,
        };
        self.freeze = next.map(|next| (next, sealed));
        matches!(self.freeze, Some((Freeze::DeleteSegments, _)))
    }

    /// Takes one step. Returns whether the journal must be rewritten before the next.
    pub fn go_on_with_chores(&mut self, memory: &Memory, is_rewriting: bool, now: Time) -> bool {
        self.chore = match self.chore.take() {
            None => memory.next_chore(self.bytes_max, now).and_then(|chore| {
                note!("chore: {chore:?}");
                match chore {
                    Chore::Evict(date) => {
                        memory.evict_before(date);
                        None
                    }
                    Chore::Delete(numbers) => Some(ChoreStep::Replace(numbers, None)),
                    Chore::Merge(numbers) => {
                        let merged = memory.merge_slices(&numbers, &self.shelf, now).ok()?;
                        Some(ChoreStep::Replace(numbers, merged))
                    }
                }
            }),
            Some(ChoreStep::Replace(numbers, merged)) => {
                memory.replace_slices(&numbers, merged);
                self.chore = Some(ChoreStep::DeleteFiles(numbers));
                return true;
            }
            Some(ChoreStep::DeleteFiles(numbers)) if !is_rewriting => {
                self.shelf.0.lock().slices.retain(|number, _| !numbers.contains(number));
                None
            }
            waiting => waiting,
        };
        false
    }
}

impl Files {
    fn open(&self, listed: &Listed) -> io::Result<Box<dyn Blocks>> {
        let bytes = self.0.lock().slices.get(&listed.number).cloned().ok_or(io::ErrorKind::NotFound)?;
        Ok(Box::new(File { disk: self.clone(), number: listed.number, bytes }))
    }
}

impl Shelf for Files {
    fn discard(&self, number: u64) {
        self.0.lock().slices.remove(&number);
    }

    fn create(&self) -> io::Result<(u64, Box<dyn Draft>)> {
        let mut disk = self.0.lock();
        disk.slices_made += 1;
        Ok((
            disk.slices_made,
            Box::new(File { disk: self.clone(), number: disk.slices_made, bytes: Vec::new() }),
        ))
    }
}

impl Write for File {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.disk.0.lock().writable().and_then(|()| self.bytes.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Draft for File {
    fn finish(self: Box<Self>) -> io::Result<Box<dyn Blocks>> {
        self.disk.0.lock().slices.insert(self.number, self.bytes.clone());
        Ok(self)
    }
}

impl Blocks for File {
    fn read_at(&self, out: &mut [u8], at: u64) -> io::Result<()> {
        out.copy_from_slice(&self.bytes[at as usize..][..out.len()]);
        let mut disk = self.disk.0.lock();
        if disk.garbles.is_some_and(|every| self.number.is_multiple_of(every)) {
            note!("slice {} is read wrong", self.number);
            (out[0], disk.has_garbled) = (out[0] ^ 1, true);
        }
        Ok(())
    }

    fn expect(&self, _: u64, _: u64) {}
}
