//! One slice, open for reading, with its index in memory.
//!
//! The index keeps 16 bits of each key and about 20 by its place. So it says which entry to read, and is wrong
//! for one absent key in 8,000. Unlike a fuse filter it is built in one pass over sorted keys, which makes
//! merging cheap.

use std::io;
use std::sync::atomic::AtomicBool;

use memmap2::MmapMut;

use crate::store::format::frames;
use crate::store::format::slice::{self, BLOCK_BYTES, Key, Listed};
use crate::store::memory::prefetch::prefetch;

/// So many remainders are compared at once, with no branch. Few buckets have more.
const LANES: usize = 16;
/// Of the keys whose cache misses overlap.
const BURST: usize = 64;

/// A slice's file.
pub trait Blocks: Send + Sync {
    /// Fills all of `out`.
    fn read_at(&self, out: &mut [u8], at: u64) -> io::Result<()>;

    /// These bytes are about to be read.
    fn expect(&self, at: u64, bytes: u64);
}

pub struct Slice {
    pub listed: Listed,
    pub(super) index: Index,
    pub(super) file: Box<dyn Blocks>,
    /// A block is damaged, so it cannot be merged. The others are still of use.
    pub(super) is_flawed: AtomicBool,
}

pub(super) struct Index {
    bytes: MmapMut,
    buckets_a_section: u32,
}

impl Index {
    /// Pages that no entry reaches take no memory.
    pub fn for_entries(entries: u64, buckets_a_section: u32) -> io::Result<Self> {
        let bytes =
            MmapMut::map_anon(slice::starts_bytes(buckets_a_section) + 2 * (entries as usize + LANES))?;
        // Only a hint. Lookups land anywhere, and would miss the TLB as often as the cache.
        #[cfg(target_os = "linux")]
        bytes.advise(memmap2::Advice::HugePage).ok();
        Ok(Self { bytes, buckets_a_section })
    }

    pub fn stored(&self, listed: &Listed) -> &[u8] {
        &self.bytes[..listed.index_bytes()]
    }

    #[inline]
    pub fn parts(&self) -> (&[u32], &[u16]) {
        let (starts, remainders) = self.bytes.split_at(slice::starts_bytes(self.buckets_a_section));
        (bytemuck::cast_slice(starts), bytemuck::cast_slice(remainders))
    }

    #[inline]
    pub fn parts_mut(&mut self) -> (&mut [u32], &mut [u16]) {
        let (starts, remainders) = self.bytes.split_at_mut(slice::starts_bytes(self.buckets_a_section));
        (bytemuck::cast_slice_mut(starts), bytemuck::cast_slice_mut(remainders))
    }

    /// How many entries come before the end of a section.
    pub fn section_end(&self, section: usize) -> u64 {
        u32::from_le(self.parts().0[(section + 1) * self.buckets_a_section as usize]).into()
    }
}

impl Slice {
    pub fn open(listed: Listed, file: Box<dyn Blocks>) -> io::Result<Self> {
        let mut header = [0; frames::HEADER_BYTES];
        file.read_at(&mut header, 0)?;
        frames::format_of(&header).map_err(io::Error::other)?;
        let mut index = Index::for_entries(listed.entries, listed.buckets_a_section)?;
        file.read_at(&mut index.bytes[..listed.index_bytes()], listed.index_at())?;
        if crc_fast::crc32_iscsi(index.stored(&listed)) != listed.index_checksum {
            return Err(io::Error::other("its index does not match its checksum"));
        }
        Ok(Self { listed, index, file, is_flawed: false.into() })
    }

    /// Gives the position of each key that the slice may have, with the rank of the entry to read.
    #[inline]
    pub(super) fn candidates(&self, keys: &[Key], mut found: impl FnMut(usize, u64)) {
        let ((starts, remainders), buckets) = (self.index.parts(), self.listed.buckets_a_section);
        let mut places = [0; BURST];
        for (burst, keys) in keys.chunks(BURST).enumerate() {
            for (place, key) in places.iter_mut().zip(keys) {
                *place = key.bucket(buckets);
                prefetch(starts.as_ptr().wrapping_add(*place).addr());
            }
            for &bucket in &places[..keys.len()] {
                let first = remainders.as_ptr().wrapping_add(u32::from_le(starts[bucket]) as usize);
                prefetch(first.addr());
                prefetch(first.wrapping_add(LANES - 1).addr());
            }
            for (at, (&bucket, key)) in places.iter().zip(keys).enumerate() {
                let [start, end] = [bucket, bucket + 1].map(|bucket| u32::from_le(starts[bucket]) as usize);
                let (wanted, lanes) = (key.remainder(), &remainders[start..start + LANES]);
                if lanes.iter().fold(end - start > LANES, |any, &remainder| any | (remainder == wanted)) {
                    let ranks = (start..end).filter(|&rank| remainders[rank] == wanted);
                    ranks.for_each(|rank| found(burst * BURST + at, rank as u64));
                }
            }
        }
    }

    /// Fills `out` with whole blocks, and checks each.
    pub(super) fn read_blocks(&self, out: &mut [u8], first: u64) -> io::Result<()> {
        self.file.read_at(out, slice::block_at(first))?;
        let mut blocks = out.chunks(BLOCK_BYTES).zip(first..);
        match blocks.find(|(block, number)| !slice::is_intact(block, (self.listed.number, *number))) {
            None => Ok(()),
            Some((_, number)) => Err(io::Error::other(format!("block {number} does not match its checksum"))),
        }
    }
}
