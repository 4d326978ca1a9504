//! Counts a topic's duplicates within a memory limit.
//!
//! Identities are spread over shards by fingerprint. At the limit whole shards are given up, so
//! what remains is an exact count over a fair sample of the identities.

use serde::Serialize;

use super::first_copies::{FirstCopies, FirstCopy};
use super::sizing::{Arrivals, Gaps};
use crate::cluster::log::Logged;
use crate::rules::{Fingerprint, OldIdentified};

const SHARDS: usize = 256;
/// How many entries wait while their slots are fetched from memory.
const WAITING_MAX: usize = 32;

/// All that a scan keeps of a record.
#[derive(Clone, Copy, Debug)]
pub struct Entry {
    pub timestamp: i64,
    offset: i64,
    value_hash: u32,
    identified: OldIdentified,
}

#[derive(Default)]
pub struct Tally {
    pub records: u64,
    pub duplicates: u64,
    pub conflicts: u64,
    pub no_identity: u64,
    pub tombstones: u64,
    pub gaps: Gaps,
    /// Of records that are not known to be duplicates.
    pub arrivals: Arrivals,
    pub samples: Vec<Duplicate>,
    samples_max: usize,
    waiting: Vec<(i32, Entry)>,
    shards: Vec<Shard>,
    bytes: usize,
    bytes_max: usize,
}

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Duplicate {
    pub partition: i32,
    pub offset: i64,
    pub gap_ms: u64,
    pub conflict: bool,
}

#[derive(Default)]
struct Shard {
    first_copies: FirstCopies,
    duplicates: u64,
}

impl Entry {
    #[inline]
    pub fn new(logged: &Logged, identified: OldIdentified) -> Self {
        let value_hash = logged.record.value.map_or(0, |value| xxhash_rust::xxh3::xxh3_64(value) as u32);
        Self { timestamp: logged.timestamp, offset: logged.offset, value_hash, identified }
    }
}

impl Tally {
    pub fn new(bytes_max: usize, samples_max: usize) -> Self {
        let shards: Vec<_> = std::iter::repeat_with(Shard::default).take(SHARDS).collect();
        let bytes = shards.iter().map(|shard| shard.first_copies.bytes()).sum();
        Self { bytes, bytes_max, samples_max, shards, ..Self::default() }
    }

    /// The counts include the entry after the next `flush`.
    #[inline]
    pub fn add(&mut self, partition: i32, entry: &Entry) {
        if let OldIdentified::Identity(identity) | OldIdentified::Tombstone(identity) = entry.identified
            && let Some(shard) = self.shards.get(shard_of(identity))
        {
            shard.first_copies.expect(identity);
        }
        self.waiting.push((partition, *entry));
        if self.waiting.len() == WAITING_MAX {
            self.flush();
        }
    }

    pub fn flush(&mut self) {
        let mut waiting = std::mem::take(&mut self.waiting);
        waiting.drain(..).for_each(|(partition, entry)| self.take(partition, &entry));
        self.waiting = waiting;
    }

    #[inline]
    fn take(&mut self, partition: i32, entry: &Entry) {
        self.records += 1;
        match entry.identified {
            OldIdentified::Nothing => self.no_identity += 1,
            OldIdentified::Tombstone(key) => {
                self.tombstones += 1;
                if let Some(shard) = self.shards.get_mut(shard_of(key)) {
                    shard.first_copies.remove(key);
                }
            }
            OldIdentified::Identity(identity) => match self.first_copy(identity, entry) {
                None => self.arrivals.add(entry.timestamp),
                Some(first) => self.count(Duplicate {
                    partition,
                    offset: entry.offset,
                    gap_ms: entry.timestamp.abs_diff(first.timestamp),
                    conflict: entry.value_hash != first.value_hash,
                }),
            },
        }
    }

    /// The share of all identities that were followed to the end.
    pub fn followed(&self) -> f64 {
        self.shards.len() as f64 / SHARDS as f64
    }

    /// The duplicates of the identities that were followed, scaled up to all.
    pub fn estimated_duplicates(&self) -> Option<u64> {
        let found: u64 = self.shards.iter().map(|shard| shard.duplicates).sum();
        Some((found * SHARDS as u64).checked_div(self.shards.len() as u64)?.max(self.duplicates))
    }

    /// `None` if this entry is the first copy, or its identity is not followed.
    #[inline]
    fn first_copy(&mut self, identity: Fingerprint, entry: &Entry) -> Option<FirstCopy> {
        let shard = self.shards.get_mut(shard_of(identity))?;
        let bytes_before = shard.first_copies.bytes();
        let copy = FirstCopy { timestamp: entry.timestamp, value_hash: entry.value_hash };
        let first = shard.first_copies.get_or_insert(identity, copy);
        shard.duplicates += u64::from(first.is_some());
        self.bytes = self.bytes + shard.first_copies.bytes() - bytes_before;
        while self.bytes > self.bytes_max {
            self.bytes -= self.shards.pop()?.first_copies.bytes();
        }
        first
    }

    fn count(&mut self, duplicate: Duplicate) {
        self.duplicates += 1;
        self.conflicts += u64::from(duplicate.conflict);
        self.gaps.add(duplicate.gap_ms);
        if self.samples.len() < self.samples_max {
            self.samples.push(duplicate);
        }
    }
}

#[inline]
fn shard_of(identity: Fingerprint) -> usize {
    identity.as_bytes()[Fingerprint::LEN - 1].into()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn key(number: u32) -> Fingerprint {
        Fingerprint::of(&number.to_be_bytes(), 0)
    }

    fn entry(identified: OldIdentified, timestamp: i64, value_hash: u32) -> Entry {
        Entry { timestamp, offset: 0, value_hash, identified }
    }

    #[test]
    fn copies_are_compared_with_the_first_since_the_last_tombstone() {
        let (copy, tombstone) = (OldIdentified::Identity(key(1)), OldIdentified::Tombstone(key(1)));
        let mut tally = Tally::new(1 << 20, 9);
        for (identified, timestamp, value) in
            [(copy, 10, 1), (copy, 20, 2), (copy, 5, 2), (tombstone, 30, 0), (copy, 40, 3), (copy, 41, 3)]
        {
            tally.add(0, &entry(identified, timestamp, value));
        }
        tally.flush();
        let found: Vec<_> = tally.samples.iter().map(|found| (found.gap_ms, found.conflict)).collect();
        assert_eq!(found, [(10, true), (5, true), (1, false)]);
        assert_eq!((tally.records, tally.tombstones, tally.followed()), (6, 1, 1.0));
    }

    #[test]
    fn beyond_the_limit_a_sample_gives_an_estimate() {
        let mut tally = Tally::new(1 << 20, 0);
        for number in (0..200_000).chain(0..50_000) {
            tally.add(0, &entry(OldIdentified::Identity(key(number)), 0, 0));
        }
        tally.flush();
        let bytes: usize = tally.shards.iter().map(|shard| shard.first_copies.bytes()).sum();
        assert!(bytes <= 1 << 20 && tally.followed() < 0.25 && tally.duplicates < 12_500);
        assert!((47_500..52_500).contains(&tally.estimated_duplicates().unwrap()));
    }
}
