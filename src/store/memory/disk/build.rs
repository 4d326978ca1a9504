//! Writes a slice from entries that come in order.

use std::io::{self, Write};

use super::slice::{Blocks, Index, Slice};
use crate::dedup::Time;
use crate::store::format::frames;
use crate::store::format::slice::{self, BLOCK_BYTES, Holds, KEY_BYTES, Key, Listed, SECTIONS};

/// With two bytes for each entry's remainder, the index takes 2.5 bytes an entry.
const ENTRIES_A_BUCKET: u64 = 8;
const BLOCKS_A_WRITE: usize = 64;
const DATES_SAMPLED: usize = 32;

/// Where slices are kept.
pub trait Shelf {
    /// A new file, and its number.
    fn create(&self) -> io::Result<(u64, Box<dyn Draft>)>;

    /// Deletes a finished file that was never listed.
    fn discard(&self, number: u64);
}

/// A file that is being written. It goes if it is dropped.
pub trait Draft: Write {
    /// Makes it outlast a power cut.
    fn finish(self: Box<Self>) -> io::Result<Box<dyn Blocks>>;
}

pub struct Builder {
    listed: Listed,
    draft: Box<dyn Draft>,
    index: Index,
    entries_max: u64,
    blocks: Vec<u8>,
    /// In `blocks`: where the next entry goes, and where its block starts.
    at: usize,
    block_start: usize,
    blocks_sealed: u64,
}

impl Builder {
    /// The index is laid out for about `expected` entries. No more than `entries_max` may come.
    pub fn new(shelf: &impl Shelf, holds: Holds, (expected, entries_max): (u64, u64)) -> io::Result<Self> {
        let buckets_a_section = expected.div_ceil(ENTRIES_A_BUCKET * SECTIONS as u64).max(1) as u32;
        let entries_max = entries_max.min(u32::MAX.into());
        let index = Index::for_entries(entries_max, buckets_a_section)?;
        let ((number, mut draft), mut header) = (shelf.create()?, frames::header());
        header.resize(BLOCK_BYTES, 0);
        draft.write_all(&header)?;
        let (newest, expires_at, dates) = Default::default();
        let listed = Listed {
            number,
            holds,
            entries: 0,
            buckets_a_section,
            index_checksum: 0,
            newest,
            expires_at,
            dates,
        };
        let blocks = vec![
            0;
            BLOCK_BYTES
                * entries_max.div_ceil(holds.entries_a_block()).clamp(1, BLOCKS_A_WRITE as u64)
                    as usize
        ];
        Ok(Self { listed, draft, index, entries_max, blocks, at: 0, block_start: 0, blocks_sealed: 0 })
    }

    #[inline]
    pub fn push<const N: usize>(
        &mut self,
        key: Key,
        payload: &[u8; N],
        (date, expires_at): (Time, Time),
    ) -> io::Result<()> {
        let listed = &mut self.listed;
        if listed.entries == self.entries_max {
            return Err(io::Error::other("a slice has more entries than it was laid out for"));
        }
        self.blocks[self.at..][..16].copy_from_slice(&key.bytes());
        self.blocks[self.at + KEY_BYTES..][..N].copy_from_slice(payload);
        self.at += KEY_BYTES + N;
        // Each bucket's count for now, in the place of the next one's start.
        let (starts, remainders) = self.index.parts_mut();
        starts[key.bucket(listed.buckets_a_section) + 1] += 1;
        remainders[listed.entries as usize] = key.remainder();
        listed.entries += 1;
        (listed.newest, listed.expires_at) = (listed.newest.max(date), listed.expires_at.max(expires_at));
        // Their order is that of a hash, so the first are a fair sample.
        if listed.dates.len() < DATES_SAMPLED {
            listed.dates.push(date);
        }
        let is_full = self.at - self.block_start == (KEY_BYTES + N) * listed.holds.entries_a_block() as usize;
        if is_full { self.seal_block() } else { Ok(()) }
    }

    fn seal_block(&mut self) -> io::Result<()> {
        let end = self.block_start + BLOCK_BYTES;
        self.blocks[self.at..end].fill(0);
        slice::seal(&mut self.blocks[self.block_start..end], (self.listed.number, self.blocks_sealed));
        self.blocks_sealed += 1;
        self.block_start = end % self.blocks.len();
        self.at = self.block_start;
        if self.block_start == 0 { self.draft.write_all(&self.blocks) } else { Ok(()) }
    }

    /// `None` if it has no entry.
    pub fn finish(mut self) -> io::Result<Option<Slice>> {
        if self.listed.entries == 0 {
            return Ok(None);
        }
        if self.at > self.block_start {
            self.seal_block()?;
        }
        self.draft.write_all(&self.blocks[..self.block_start])?;
        let mut before = 0;
        for start in self.index.parts_mut().0 {
            before += *start;
            *start = before.to_le();
        }
        let Self { mut listed, mut draft, index, .. } = self;
        listed.dates.sort_unstable();
        listed.index_checksum = crc_fast::crc32_iscsi(index.stored(&listed));
        index
            .stored(&listed)
            .chunks(BLOCK_BYTES * BLOCKS_A_WRITE)
            .try_for_each(|part| draft.write_all(part))?;
        Ok(Some(Slice { listed, index, file: draft.finish()?, is_flawed: false.into() }))
    }
}
