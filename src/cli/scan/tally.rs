//! Counts a topic's records by what a proxy would make of them.

use std::collections::BTreeMap;

use serde::Serialize;

use super::entry::{Entry, Place};
use super::sizing::{Arrivals, Gaps};
use super::twins::{Twins, Verdict};
use crate::rules::value::Fault;
use crate::rules::{Identified, Match, Rule};

/// How many entries wait while their slots are fetched from memory.
const WAITING_MAX: usize = 32;
/// How many conflicts are kept, to find the fields in which they differ.
const CONFLICTS_MAX: usize = 1000;

pub struct Tally {
    pub counts: Counts,
    pub gaps: Gaps,
    /// Of records with an identity that are not known to be duplicates.
    pub arrivals: Arrivals,
    pub samples: Vec<Duplicate>,
    /// A fair sample of them, the same on every run.
    pub conflicts: Vec<Duplicate>,
    /// The values that their schemas did not help to read.
    pub faults: BTreeMap<Fault, u64>,
    random: fastrand::Rng,
    samples_max: usize,
    is_key_identity: bool,
    estimate: f64,
    waiting: Vec<Entry>,
    twins: Twins,
}

#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Counts {
    pub records: u64,
    pub duplicates: u64,
    pub conflicts: u64,
    pub below_floor: u64,
    pub no_identity: u64,
    pub tombstones: u64,
}

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Duplicate {
    #[serde(flatten)]
    pub place: Place,
    pub first_copy: Place,
    pub gap_ms: u64,
    pub conflict: bool,
}

impl Tally {
    pub fn new(rule: &Rule, bytes_max: usize, samples_max: usize) -> Self {
        Self {
            counts: Counts::default(),
            gaps: Gaps::default(),
            arrivals: Arrivals::default(),
            samples: Vec::new(),
            conflicts: Vec::new(),
            faults: BTreeMap::new(),
            random: fastrand::Rng::with_seed(0),
            samples_max,
            is_key_identity: rule.identity.is_key(),
            estimate: 0.0,
            waiting: Vec::new(),
            twins: Twins::new(rule, bytes_max),
        }
    }

    /// The counts include the entry after the next `flush`.
    #[inline]
    pub fn add(&mut self, entry: &Entry) {
        self.twins.expect(entry);
        self.waiting.push(*entry);
        if self.waiting.len() == WAITING_MAX {
            self.flush();
        }
    }

    pub fn flush(&mut self) {
        let mut waiting = std::mem::take(&mut self.waiting);
        waiting.drain(..).for_each(|entry| self.take(&entry));
        self.waiting = waiting;
    }

    /// The share of all identities that were followed to the end.
    pub fn followed(&self) -> f64 {
        self.twins.followed()
    }

    /// How many keys have a floor while a window holds so many identities.
    pub fn floors(&self, matching: Match, identities: u64) -> u64 {
        let Counts { records, tombstones, below_floor, .. } = self.counts;
        match matching {
            Match::Latest => identities.min(self.twins.keys()),
            Match::Any => (identities as f64 * (tombstones + below_floor) as f64 / records as f64) as u64,
        }
    }

    /// The duplicates of the identities that were followed, scaled up to all.
    pub fn estimated_duplicates(&self) -> Option<u64> {
        (self.followed() > 0.0).then_some(self.estimate.round() as u64)
    }

    #[inline]
    fn take(&mut self, entry: &Entry) {
        let Identified { identity, key, tombstone, fault } = entry.identified;
        fault.into_iter().for_each(|fault| *self.faults.entry(fault).or_default() += 1);
        let deletes = tombstone && key.is_some();
        self.counts.records += 1;
        self.counts.tombstones += u64::from(deletes);
        // Under the `key` identity a tombstone has all that the rule asks for.
        self.counts.no_identity += u64::from(identity.is_none() && !(deletes && self.is_key_identity));
        match self.twins.decide(entry) {
            Verdict::Duplicate { twin, weight } => {
                self.estimate += weight;
                self.count(Duplicate {
                    place: entry.place,
                    first_copy: Place::of(&twin),
                    gap_ms: entry.timestamp.abs_diff(twin.timestamp),
                    conflict: entry.value_hash != twin.value_hash,
                });
            }
            Verdict::BelowFloor => {
                self.counts.below_floor += 1;
                self.arrivals.add(entry.timestamp);
            }
            Verdict::Passes if identity.is_some() => self.arrivals.add(entry.timestamp),
            Verdict::Passes => {}
        }
    }

    fn count(&mut self, duplicate: Duplicate) {
        self.counts.duplicates += 1;
        self.counts.conflicts += u64::from(duplicate.conflict);
        self.gaps.add(duplicate.gap_ms);
        if duplicate.conflict && self.conflicts.len() < CONFLICTS_MAX {
            self.conflicts.push(duplicate);
        } else if duplicate.conflict
            && let Some(replaced) = self.conflicts.get_mut(self.random.u64(..self.counts.conflicts) as usize)
        {
            *replaced = duplicate;
        }
        if self.samples.len() < self.samples_max {
            self.samples.push(duplicate);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::rules::Fingerprint;

    #[test]
    fn copies_are_compared_with_the_first_since_the_last_tombstone() {
        let identity = Fingerprint::of(b"k", 0);
        let copy = Identified {
            identity: Some(identity),
            key: Some(Identified::key_of(identity)),
            tombstone: false,
            fault: None,
        };
        let tombstone = Identified { identity: None, tombstone: true, ..copy };
        let mut tally = Tally::new(&Rule::default(), 1 << 20, 9);
        for (identified, timestamp, value_hash) in
            [(copy, 10, 1), (copy, 20, 2), (copy, 5, 2), (tombstone, 30, 0), (copy, 40, 3), (copy, 41, 3)]
        {
            let place = Place { partition: 7, offset: timestamp };
            tally.add(&Entry { timestamp, identified, place, value_hash });
        }
        tally.flush();
        let found: Vec<_> = tally.samples.iter().map(|found| (found.gap_ms, found.conflict)).collect();
        assert_eq!(found, [(10, true), (5, true), (1, false)]);
        let firsts: Vec<_> = tally.samples.iter().map(|found| found.first_copy).collect();
        assert_eq!(firsts, [10, 10, 40].map(|offset| Place { partition: 7, offset }));
        assert_eq!((tally.counts.records, tally.counts.tombstones, tally.followed()), (6, 1, 1.0));
        assert_eq!(tally.estimated_duplicates(), Some(3));
    }
}
