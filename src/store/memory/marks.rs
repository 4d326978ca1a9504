//! Each window's marks, and the claims that hold its keys. Most windows have neither.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};

use dashmap::{DashMap, Entry};
use foldhash::SharedSeed;
use foldhash::fast::SeedableRandomState;
use smallvec::SmallVec;

use super::Map;
use crate::dedup::floor::Mark;
use crate::dedup::{ClaimId, Time};
use crate::rules::Fingerprint;
use crate::store::format::PackedMark;

/// So that growing or sweeping one holds up few requests, and those briefly.
const SHARDS: usize = 64;

pub struct Floors {
    swept_before: AtomicU64,
    /// A backfill leaves places behind, which mean nothing until some key has a floor or is held.
    has_only_places: AtomicBool,
    pub marks: DashMap<Fingerprint, PackedMark, SeedableRandomState>,
    pub holders: Map<Fingerprint, SmallVec<[ClaimId; 2]>>,
}

impl Floors {
    /// The map's capacity decides when marks are evicted, so a simulated run must be able to fix `spread_seed`.
    pub fn new(spread_seed: u64) -> Self {
        let hasher = SeedableRandomState::with_seed(spread_seed, SharedSeed::global_fixed());
        Self {
            swept_before: AtomicU64::new(0),
            has_only_places: AtomicBool::new(true),
            marks: DashMap::with_hasher_and_shard_amount(hasher, SHARDS),
            holders: Map::with_hasher_and_shard_amount(Default::default(), SHARDS),
        }
    }

    /// Returns whether the claim did not hold it yet.
    pub fn hold(&self, key: Fingerprint, claim: ClaimId) -> bool {
        self.expect_floors();
        let mut holders = self.holders.entry(key).or_default();
        let is_new = !holders.contains(&claim);
        holders.extend(is_new.then_some(claim));
        is_new
    }

    pub fn let_go(&self, key: Fingerprint, claim: ClaimId) {
        self.holders.remove_if_mut(&key, |_, holders| {
            holders.retain(|holder| *holder != claim);
            holders.is_empty()
        });
    }

    pub fn has_only_places(&self) -> bool {
        self.has_only_places.load(SeqCst)
    }

    /// Comes before the first mark that may be more than a place.
    pub fn expect_floors(&self) {
        if self.has_only_places() {
            self.has_only_places.store(false, SeqCst);
        }
    }

    pub fn merge(&self, at: Fingerprint, mark: Mark) {
        match self.marks.entry(at) {
            Entry::Occupied(mut old) => _ = old.insert(Mark::from(*old.get()).merged(mark).into()),
            Entry::Vacant(vacant) => _ = vacant.insert(mark.into()),
        }
    }

    pub fn get(&self, at: Fingerprint) -> Option<Mark> {
        self.marks.get(&at).map(|mark| Mark::from(*mark))
    }

    pub fn swept_before(&self) -> Time {
        Time(self.swept_before.load(SeqCst))
    }

    pub fn sweep(&self, oldest: Time) {
        self.swept_before.fetch_max(oldest.0, SeqCst);
        self.marks.retain(|_, mark| mark.date() >= oldest);
        self.marks.shrink_to_fit();
        self.holders.shrink_to_fit();
    }
}
