//! Finds identities and marks in the slices. Each is confirmed against its whole fingerprint.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::Disk;
use super::slice::Slice;
use crate::dedup::Time;
use crate::dedup::floor::Mark;
use crate::rules::Fingerprint;
use crate::store::format::PackedMark;
use crate::store::format::slice::{self, BLOCK_BYTES, Dated, Holds, KEY_BYTES, Key};
use crate::store::memory::Memory;
use crate::store::memory::spot::Entry;
use crate::store::memory::windows::Open;

/// A batch waits this long for the disk, and a millisecond more for each read up to the maximum.
const PATIENCE: Duration = Duration::from_secs(1);
const PATIENCE_MAX: Duration = Duration::from_secs(5);
/// How often a look-up starts again because a freeze has ended meanwhile.
const TRIES: usize = 3;

/// What the slices have of a batch's fingerprints.
#[derive(Debug)]
pub struct OnDisk<T> {
    /// By position, ascending, and for one position from the oldest slice on.
    found: Vec<(u32, T)>,
    /// The positions of those that a slice may have, but could not be read for. Ascending.
    unreadable: Vec<u32>,
}

/// An entry that may be a key's.
struct Candidate {
    slice: Arc<Slice>,
    rank: u64,
    position: u32,
    key: Key,
}

impl<T> OnDisk<T> {
    pub const NOTHING: Self = Self { found: Vec::new(), unreadable: Vec::new() };

    pub fn is_whole(&self) -> bool {
        self.unreadable.is_empty()
    }

    #[inline]
    pub fn is_unreadable(&self, position: usize) -> bool {
        self.unreadable.binary_search(&(position as u32)).is_ok()
    }

    #[inline]
    fn at(&self, position: usize) -> impl Iterator<Item = &T> {
        let found = &self.found[self.found.partition_point(|found| (found.0 as usize) < position)..];
        found.iter().take_while(move |found| found.0 as usize == position).map(|found| &found.1)
    }
}

impl OnDisk<Entry> {
    /// The better of an identity's entries in memory and on disk, among those dated `oldest` or later.
    #[inline(always)]
    pub fn best(&self, position: usize, in_memory: Option<Entry>, oldest: Time) -> Option<Entry> {
        let in_memory = in_memory.filter(|entry| entry.date >= oldest);
        if self.found.is_empty() {
            return in_memory;
        }
        let on_disk = self.at(position).copied().filter(|entry| entry.date >= oldest);
        // What a tombstone of format 1 has removed never reached the disk.
        on_disk.chain(in_memory).max_by_key(|entry| (entry.is_written(), entry.is_replicated(), entry.date))
    }
}

impl OnDisk<Mark> {
    pub fn merged(&self, position: usize, in_memory: Option<Mark>) -> Option<Mark> {
        self.at(position).copied().chain(in_memory).reduce(Mark::merged)
    }
}

impl Memory {
    /// Runs `work` at a moment when each of the identities is in memory, or in what the disk has just given.
    #[inline]
    pub async fn with_identities<T>(
        &self,
        (open, identities): (&Open, &[Fingerprint]),
        now: Time,
        work: impl FnOnce(&OnDisk<Entry>) -> T,
    ) -> T {
        if !self.disk.is_on() {
            return work(&OnDisk::NOTHING);
        }
        let (keys, oldest) = (keys(open, identities.iter().copied()), self.terms(open, now).oldest);
        let read = |slice: &Slice, payload: &[u8]| {
            let dated = Dated::read(payload);
            Entry::written(dated.is_replicated(), dated.date(slice.listed.newest))
        };
        let looking = async move {
            for _ in 0..TRIES {
                let freezes = *self.disk.freezes.read();
                let found = self.disk.find(Holds::Identities, &keys, oldest, read).await;
                let no_freeze_ends = self.disk.freezes.read();
                if *no_freeze_ends == freezes {
                    return work(&found);
                }
            }
            work(&OnDisk { found: Vec::new(), unreadable: (0..keys.len() as u32).collect() })
        };
        // Kept out of the future of every connection that has no disk.
        Box::pin(looking).await
    }

    /// For a caller who has read the marks in memory first.
    pub async fn marks_on_disk(
        &self,
        open: &Open,
        addresses: impl Iterator<Item = Fingerprint>,
        now: Time,
    ) -> OnDisk<Mark> {
        let (keys, oldest) = (keys(open, addresses), self.terms(open, now).oldest);
        let read = |_: &Slice, payload: &[u8]| PackedMark::read(payload).into();
        Box::pin(self.disk.find(Holds::Marks, &keys, oldest, read)).await
    }
}

impl Disk {
    /// The positions of the addresses at which a slice may have a mark, ascending. It reads nothing.
    pub fn may_have_marks(&self, open: &Open, addresses: impl Iterator<Item = Fingerprint>) -> Vec<u32> {
        if !self.has_had_marks() {
            return Vec::new();
        }
        let candidates = self.candidates(Holds::Marks, &keys(open, addresses), Time(0));
        let mut positions: Vec<_> = candidates.iter().map(|candidate| candidate.position).collect();
        positions.sort_unstable();
        positions
    }

    fn candidates(&self, holds: Holds, keys: &[Key], oldest: Time) -> Vec<Candidate> {
        let mut candidates = Vec::new();
        let slices = self.slices.load();
        for slice in
            slices.iter().filter(|slice| slice.listed.holds == holds && slice.listed.newest >= oldest)
        {
            let first = candidates.len();
            slice.candidates(keys, |position, rank| {
                candidates.push(Candidate {
                    slice: slice.clone(),
                    rank,
                    position: position as u32,
                    key: keys[position],
                });
            });
            candidates[first..].sort_unstable_by_key(|candidate| candidate.rank);
        }
        candidates
    }

    async fn find<T: Send + 'static>(
        &self,
        holds: Holds,
        keys: &[Key],
        oldest: Time,
        read: fn(&Slice, &[u8]) -> T,
    ) -> OnDisk<T> {
        let candidates = self.candidates(holds, keys, oldest);
        if candidates.is_empty() {
            return OnDisk::NOTHING;
        }
        // The simulation and the benchmarks have no runtime.
        let Ok(runtime) = tokio::runtime::Handle::try_current() else { return read_all(&candidates, read) };
        let mut unreadable: Vec<_> = candidates.iter().map(|candidate| candidate.position).collect();
        unreadable.sort_unstable();
        // While a read is overdue, others are not even tried. So a disk that hangs holds up each batch at most once.
        if Arc::strong_count(&self.overdue) == 1 {
            let patience = (PATIENCE + Duration::from_millis(candidates.len() as u64)).min(PATIENCE_MAX);
            let turns = self.turns.clone();
            let mut reading = runtime.spawn(async move {
                let _turn = turns.acquire().await;
                crate::store::joined(tokio::task::spawn_blocking(move || read_all(&candidates, read)).await)
                    .await
            });
            if let Ok(found) = tokio::time::timeout(patience, &mut reading).await {
                return crate::store::joined(found).await;
            }
            let overdue = self.overdue.clone();
            if Arc::strong_count(&self.overdue) == 2 {
                tracing::warn!(
                    "the disk has not answered in {patience:?}; until it does, duplicates may pass"
                );
            }
            runtime.spawn(async move { drop((reading.await, overdue)) });
        }
        OnDisk { found: Vec::new(), unreadable }
    }
}

fn keys(open: &Open, fingerprints: impl Iterator<Item = Fingerprint>) -> Vec<Key> {
    fingerprints.map(|fingerprint| Key::of(fingerprint.salted(open.id.0))).collect()
}

/// The kernel is told of all blocks first, so that a replay's reads overlap.
fn read_all<T>(candidates: &[Candidate], read: fn(&Slice, &[u8]) -> T) -> OnDisk<T> {
    let block_of = |candidate: &Candidate| candidate.rank / candidate.slice.listed.holds.entries_a_block();
    let blocks = || candidates.chunk_by(|a, b| Arc::ptr_eq(&a.slice, &b.slice) && block_of(a) == block_of(b));
    for first in blocks().skip(1).map(|candidates| &candidates[0]) {
        first.slice.file.expect(slice::block_at(block_of(first)), BLOCK_BYTES as u64);
    }
    let (mut on_disk, mut block) = (OnDisk::NOTHING, [0; BLOCK_BYTES]);
    for candidates in blocks() {
        let (slice, holds) = (&candidates[0].slice, candidates[0].slice.listed.holds);
        if let Err(error) = slice.read_blocks(&mut block, block_of(&candidates[0])) {
            if !slice.is_flawed.swap(true, Relaxed) {
                tracing::error!(
                    slice = slice.listed.number,
                    "a slice cannot be read ({error}); some duplicates may pass"
                );
            }
            on_disk.unreadable.extend(candidates.iter().map(|candidate| candidate.position));
            continue;
        }
        for Candidate { rank, position, key, .. } in candidates {
            let entry = &block[(rank % holds.entries_a_block()) as usize * holds.entry_bytes()..];
            if Key::read(key.section(), entry) == *key {
                on_disk.found.push((*position, read(slice, &entry[KEY_BYTES..])));
            }
        }
    }
    on_disk.found.sort_by_key(|found| found.0);
    on_disk.unreadable.sort_unstable();
    on_disk
}
