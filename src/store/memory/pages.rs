//! The memory under the table's shards.
//!
//! With small pages, half of a lookup goes to translating its address. Most shards are smaller than a
//! huge page, so they are mapped in a row, where they can share one.

use std::ops::{Deref, DerefMut};

use memmap2::MmapMut;
use parking_lot::Mutex;

/// Larger shards get pages of their own, which go back to the system when they are freed.
const HEAP_SLOTS_MAX: usize = 1024;
const ROW_BYTES: usize = 64 << 20;
const ROW_LEN_MAX: usize = 256;

/// Mappings of the size that shards last grew to. Only the next few take memory, in a huge page that is begun.
#[derive(Default)]
pub struct Spares(Mutex<Vec<MmapMut>>);

pub enum Slots {
    Heap(Vec<u128>),
    Mapped(MmapMut),
}

impl Spares {
    /// Fingerprints are uniform, so the other shards are about to follow one that `grows`.
    pub fn zeroed(&self, count: usize, grows: bool) -> Slots {
        let pages = match count * size_of::<u128>() {
            _ if count <= HEAP_SLOTS_MAX => None,
            bytes if grows => self.next_in_row(bytes),
            bytes => map(bytes),
        };
        let Some(pages) = pages else { return Slots::Heap(vec![0; count]) };
        // Every page is about to be written.
        #[cfg(target_os = "linux")]
        pages.advise(memmap2::Advice::PopulateWrite).ok();
        Slots::Mapped(pages)
    }

    fn next_in_row(&self, bytes: usize) -> Option<MmapMut> {
        let mut row = self.0.lock();
        if row.last().is_none_or(|spare| spare.len() != bytes) {
            row.clear();
            row.extend((0..(ROW_BYTES / bytes).clamp(1, ROW_LEN_MAX)).map_while(|_| map(bytes)));
        }
        row.pop()
    }
}

fn map(bytes: usize) -> Option<MmapMut> {
    let pages = MmapMut::map_anon(bytes).ok()?;
    #[cfg(target_os = "linux")]
    pages.advise(memmap2::Advice::HugePage).ok();
    Some(pages)
}

impl Default for Slots {
    fn default() -> Self {
        Self::Heap(Vec::new())
    }
}

impl Deref for Slots {
    type Target = [u128];

    #[inline]
    fn deref(&self) -> &[u128] {
        match self {
            Self::Heap(slots) => slots,
            Self::Mapped(pages) => bytemuck::cast_slice(pages),
        }
    }
}

impl DerefMut for Slots {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u128] {
        match self {
            Self::Heap(slots) => slots,
            Self::Mapped(pages) => bytemuck::cast_slice_mut(pages),
        }
    }
}
