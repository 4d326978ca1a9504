//! Merges slices into one, and leaves out what has expired.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::build::{Builder, Shelf};
use super::slice::Slice;
use crate::dedup::Time;
use crate::dedup::floor::Mark;
use crate::store::format::PackedMark;
use crate::store::format::slice::{self, BLOCK_BYTES, Dated, Holds, KEY_BYTES, Key};

const BLOCKS_A_READ: u64 = 64;
/// The reads that the kernel is asked to make ahead.
const READS_AHEAD: u64 = 8;
const ENDED: Key = Key(u128::MAX);

/// `slices` hold one kind of entry, oldest first. Entries dated before `oldest` are left out.
pub fn merge(
    slices: &[Arc<Slice>],
    shelf: &impl Shelf,
    (oldest, now): (Time, Time),
) -> io::Result<Option<Slice>> {
    let holds = slices[0].listed.holds;
    let entries: u64 = slices.iter().map(|slice| slice.listed.entries).sum();
    let live =
        |slice: &Arc<Slice>| super::plan::live_share(&slice.listed, oldest) * slice.listed.entries as f64;
    let mut builder = Builder::new(shelf, holds, (slices.iter().map(live).sum::<f64>() as u64, entries))?;
    let mut cursors = slices.iter().map(|slice| Cursor::new(slice)).collect::<io::Result<Vec<_>>>()?;
    match holds {
        Holds::Identities => {
            let spans_ms = Dated::spans_ms();
            let read = |cursor: &Cursor| {
                let dated = Dated::read(cursor.payload());
                (dated.date(cursor.slice.listed.newest), dated)
            };
            // A replicated entry replaces an unproven one of any date, as in memory. But the first of the
            // two may have left its window before the second was made, so it cannot win that way.
            let later = |a: (Time, Dated), b: (Time, Dated)| {
                let (was, is) = (a.1.is_replicated(), b.1.is_replicated());
                if (is && !was) || (b.0, is) >= (a.0, was) { b } else { a }
            };
            each_key(&mut cursors, read, later, |key, (date, dated)| {
                let expires_at = Time(date.0 + spans_ms[dated.span()]);
                let lives = date >= oldest && expires_at >= now;
                if lives { builder.push(key, &dated.0, (date, expires_at)) } else { Ok(()) }
            })
        }
        Holds::Marks => {
            let read = |cursor: &Cursor| Mark::from(PackedMark::read(cursor.payload()));
            each_key(&mut cursors, read, Mark::merged, |key, mark| {
                let (packed, dates) = (PackedMark::from(mark), (mark.date, Time(u64::MAX)));
                if mark.date >= oldest { builder.push(key, &packed.bytes(), dates) } else { Ok(()) }
            })
        }
    }?;
    builder.finish()
}

/// Visits the keys in order, each with its values combined from the oldest on.
#[inline]
fn each_key<T>(
    cursors: &mut [Cursor<'_>],
    read: impl Fn(&Cursor) -> T,
    combine: impl Fn(T, T) -> T,
    mut visit: impl FnMut(Key, T) -> io::Result<()>,
) -> io::Result<()> {
    let mut pending: Option<(Key, T)> = None;
    loop {
        // Which slice comes next is a toss, so this must not be a branch.
        let least = |least: (Key, usize), (at, cursor): (usize, &Cursor)| {
            std::hint::select_unpredictable(cursor.key < least.0, (cursor.key, at), least)
        };
        let (key, at) = cursors.iter().enumerate().fold((ENDED, 0), least);
        if key == ENDED {
            return pending.map_or(Ok(()), |(key, value)| visit(key, value));
        }
        let value = read(&cursors[at]);
        cursors[at].advance()?;
        pending = Some(match pending {
            Some((earlier, before)) if earlier == key => (key, combine(before, value)),
            Some((earlier, before)) => visit(earlier, before).map(|()| (key, value))?,
            None => (key, value),
        });
    }
}

/// Reads a slice from front to back.
struct Cursor<'a> {
    slice: &'a Slice,
    key: Key,
    rank: u64,
    blocks: Vec<u8>,
    /// Of the entry in `blocks`.
    at: usize,
    entry_bytes: usize,
    section: usize,
    /// The rank at which its block or its section ends.
    next_stop: u64,
}

impl<'a> Cursor<'a> {
    fn new(slice: &'a Slice) -> io::Result<Self> {
        let (blocks, entry_bytes) = (Vec::new(), slice.listed.holds.entry_bytes());
        let mut cursor =
            Self { slice, key: ENDED, rank: 0, blocks, at: 0, entry_bytes, section: 0, next_stop: 0 };
        cursor.pass_stop().map(|()| cursor)
    }

    #[inline]
    fn payload(&self) -> &[u8] {
        &self.blocks[self.at + KEY_BYTES..]
    }

    #[inline]
    fn advance(&mut self) -> io::Result<()> {
        (self.rank, self.at) = (self.rank + 1, self.at + self.entry_bytes);
        if self.rank == self.next_stop {
            return self.pass_stop();
        }
        self.key = Key::read(self.section as u8, &self.blocks[self.at..]);
        Ok(())
    }

    #[cold]
    fn pass_stop(&mut self) -> io::Result<()> {
        let Slice { listed, index, file, is_flawed } = self.slice;
        if self.rank == listed.entries {
            self.key = ENDED;
            return Ok(());
        }
        while index.section_end(self.section) <= self.rank {
            self.section += 1;
        }
        let in_block = listed.holds.entries_a_block();
        let (block, entry) = (self.rank / in_block, self.rank % in_block);
        if entry == 0 && block % BLOCKS_A_READ == 0 {
            let count = BLOCKS_A_READ.min(listed.blocks() - block);
            if block % (BLOCKS_A_READ * READS_AHEAD) == 0 {
                file.expect(slice::block_at(block), 2 * READS_AHEAD * BLOCKS_A_READ * BLOCK_BYTES as u64);
            }
            self.blocks.resize(count as usize * BLOCK_BYTES, 0);
            self.slice
                .read_blocks(&mut self.blocks, block)
                .inspect_err(|_| is_flawed.store(true, Relaxed))?;
        }
        self.at = (block % BLOCKS_A_READ) as usize * BLOCK_BYTES + entry as usize * self.entry_bytes;
        self.next_stop = ((block + 1) * in_block).min(index.section_end(self.section));
        self.key = Key::read(self.section as u8, &self.blocks[self.at..]);
        Ok(())
    }
}
