//! Every window's identities and claims, in one table that grows up to the memory limit.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::time::Duration;

use parking_lot::Mutex;

use super::classes::{Classes, FREEZING};
use super::pages::Spares;
use super::prefetch::prefetch;
use super::shard::{SWEEP_DUE_AFTER, Shard};
use super::slot::{self, Kind, SLOT_BYTES, Slot, TICK_MS};
use super::spot::{Entry, Spot};
use crate::dedup::Time;
use crate::rules::Fingerprint;

/// A slot leaves out the eight bits that choose among this many shards.
const SHARDS_MIN: usize = 256;
/// A shard of this size is swept in about a millisecond.
const SHARD_BYTES_MAX: usize = 4 << 20;
const CAPACITY_MIN: usize = 8;
/// Loads are in thousandths. Each shard is swept at a slightly different one, from this up, so
/// that one request does not pay for many sweeps.
const LOAD_FULL: usize = 800;
const LOAD_FULL_SPREAD: usize = 50;
/// Two thirds would be 24 bytes an identity.
const LOAD_AFTER_EVICTION: usize = 740;
const SAMPLE: usize = 4096;
const SHARDS_SAMPLED: usize = 4;
const CLAIMS_AN_ENTRY: usize = 5;
/// Taking a lock waits for the page walks of earlier prefetches. So those are issued in bursts,
/// within which they overlap.
const PREFETCH_BURST: usize = 64;
const SHRUNK_IN_ROUNDS: usize = 8;
const TIDY_EVERY: Duration = Duration::from_secs(60);

pub struct Table {
    shards: Box<[Padded]>,
    /// Each shard's `layout`, readable without its lock. A stale one only wastes a prefetch.
    layouts: Box<[(AtomicUsize, AtomicUsize)]>,
    spares: Spares,
    shard_bytes: usize,
    /// Of one shard.
    capacity_max: AtomicUsize,
    expiry_classes: Mutex<Classes>,
    /// Entries dated before this have been evicted, whether or not they are swept yet.
    horizon: AtomicU64,
    bytes: AtomicUsize,
    next_to_tidy: AtomicUsize,
}

#[derive(Default)]
#[repr(align(64))]
struct Padded(Mutex<Shard>);

impl Table {
    pub fn new(memory: usize) -> Self {
        let shards = memory.div_ceil(SHARD_BYTES_MAX).next_power_of_two().max(SHARDS_MIN);
        Self {
            shards: (0..shards).map(|_| Padded::default()).collect(),
            layouts: (0..shards).map(|_| Default::default()).collect(),
            spares: Spares::default(),
            shard_bytes: memory / shards,
            capacity_max: Shard::capacity_within(memory / shards).into(),
            expiry_classes: Mutex::default(),
            horizon: AtomicU64::new(0),
            bytes: AtomicUsize::new(0),
            next_to_tidy: AtomicUsize::new(0),
        }
    }

    /// An expiry class whose entries are kept for at least `span`. A `share` other than zero gets one of its own.
    pub fn expiry_class(&self, span: Duration, share: u64) -> u8 {
        self.expiry_classes.lock().find((Time(0) + span).0, share)
    }

    /// Evicts the entries of one class, if it is that share's own.
    pub fn raise_class_horizon(&self, class: (u8, u64), horizon: Time) {
        self.expiry_classes.lock().raise_horizon(class, horizon);
    }

    pub fn class_spans_ms(&self) -> [u64; 64] {
        self.expiry_classes.lock().spans_ms()
    }

    /// Leaves so much of the memory limit to something else. `tidy` shrinks the shards.
    pub fn leave_free(&self, bytes: usize) {
        let shard_bytes = self.shard_bytes - bytes / self.shards.len();
        self.capacity_max.store(Shard::capacity_within(shard_bytes), Relaxed);
    }

    pub fn horizon(&self) -> Time {
        Time(self.horizon.load(Relaxed))
    }

    pub fn raise_horizon(&self, horizon: Time) {
        self.horizon.fetch_max(horizon.0, Relaxed);
    }

    pub fn reset_horizon(&self) {
        self.horizon.store(0, Relaxed);
    }

    pub fn bytes(&self) -> usize {
        self.bytes.load(Relaxed)
    }

    /// Visits each identity's place in turn, with room made for one more slot.
    #[inline]
    pub fn each(
        &self,
        identities: &[Fingerprint],
        salt: u128,
        now: Time,
        mut visit: impl FnMut(usize, &mut Spot<'_>),
    ) {
        let locate = |identity: Fingerprint| {
            let bits = identity.salted(salt).bits();
            (bits as usize & (self.shards.len() - 1), bits >> 8)
        };
        let warm = |identity: Fingerprint| {
            let (index, key) = locate(identity);
            let (start, homes) = &self.layouts[index];
            let address = start.load(Relaxed).wrapping_add(slot::home(key, homes.load(Relaxed)) * SLOT_BYTES);
            prefetch(std::ptr::from_ref(&self.shards[index]).addr());
            prefetch(address);
            prefetch(address.wrapping_add(64));
            prefetch(address.wrapping_add(128));
        };
        let sweep_due = now - SWEEP_DUE_AFTER;
        for (position, &identity) in identities.iter().enumerate() {
            if position % PREFETCH_BURST == 0 {
                identities[position..].iter().take(PREFETCH_BURST).for_each(|&ahead| warm(ahead));
            }
            let (index, key) = locate(identity);
            let mut shard = self.shards[index].0.lock();
            if shard.is_full() || shard.swept_at() < sweep_due {
                self.make_room(index, &mut shard, now);
            }
            visit(position, &mut shard.spot(key));
        }
    }

    /// Grows in one step to hold so many entries, as far as the limit allows.
    pub fn reserve(&self, entries: usize, now: Time) {
        let capacity = self.capacity_for(entries / self.shards.len());
        for (index, shard) in self.shards.iter().enumerate() {
            let mut shard = shard.0.lock();
            if shard.capacity() < capacity {
                self.resize(index, &mut shard, capacity, now);
            }
        }
    }

    /// Gives back the memory of one shard that is mostly expired.
    pub fn tidy(&self, now: Time) {
        let capacity_max = self.capacity_max.load(Relaxed);
        let oversized =
            (0..self.shards.len()).filter(|&index| self.layouts[index].1.load(Relaxed) > capacity_max);
        for index in oversized.take(self.shards.len() / SHRUNK_IN_ROUNDS) {
            self.make_room(index, &mut self.shards[index].0.lock(), now);
        }
        let index = self.next_to_tidy.fetch_add(1, Relaxed) % self.shards.len();
        let mut shard = self.shards[index].0.lock();
        if shard.capacity() <= CAPACITY_MIN || now < shard.swept_at() + TIDY_EVERY {
            return;
        }
        let cutoffs = self.cutoffs(now);
        if live_estimate(&shard, &cutoffs) * 5 < shard.capacity() {
            let capacity = shard.capacity();
            shard.sweep(capacity, &cutoffs, &self.spares, now);
            let smaller = self.capacity_for(shard.len());
            self.resize(index, &mut shard, smaller, now);
        }
    }

    /// How near the table is to evicting, from 0 to 1. Fingerprints are uniform, so a few shards tell.
    pub fn fullness(&self, now: Time) -> f64 {
        let limit = load_limit(0, self.capacity_max.load(Relaxed)) as f64;
        let (entries, claims) = self.live_in_a_shard(now);
        // No freeze frees a claim's slot, so claims count only beside enough entries to make one worth while.
        (entries + claims.min(CLAIMS_AN_ENTRY * entries)) as f64 / limit
    }

    /// About how many entries a freeze will find, and the most that it can.
    pub fn entries_to_freeze(&self, now: Time) -> (u64, u64) {
        let slots_a_shard = self.shard_bytes / SLOT_BYTES + 2;
        ((self.live_in_a_shard(now).0 * self.shards.len()) as u64, (slots_a_shard * self.shards.len()) as u64)
    }

    /// Entries, and claims.
    fn live_in_a_shard(&self, now: Time) -> (usize, usize) {
        let (cutoffs, mut sums) = (self.cutoffs(now), [0.0; 2]);
        for shard in self.shards.iter().step_by(self.shards.len() / SHARDS_SAMPLED) {
            let shard = shard.0.lock();
            let sampled = shard.len().min(SAMPLE / 16);
            for slot in shard.sample(sampled).filter(|&slot| lives(&shard, slot, &cutoffs)) {
                let can_freeze = Entry { kind: slot.kind(), date: now }.is_written();
                sums[usize::from(!can_freeze)] += shard.len() as f64 / (sampled * SHARDS_SAMPLED) as f64;
            }
        }
        (sums[0] as usize, sums[1] as usize)
    }

    /// Gives each live entry whose fingerprint has this lowest byte, with the rest of that and its expiry class.
    /// Until it is written again, `drop_frozen` will remove it.
    pub fn freeze_section(&self, section: u8, now: Time, mut copy: impl FnMut(u128, Entry, usize)) {
        let cutoffs = self.cutoffs(now);
        for shard in self.shards.iter().skip(section.into()).step_by(SHARDS_MIN) {
            shard.0.lock().change_each(|slot, date| {
                let entry = Entry { kind: slot.kind(), date };
                if !entry.is_written() || date < cutoffs[slot.expiry_class()] {
                    return slot;
                }
                copy(slot.key(), entry, slot.expiry_class());
                Slot::new(slot.key(), slot.kind(), FREEZING, slot.value())
            });
        }
    }

    pub fn drop_frozen(&self, now: Time) {
        let mut cutoffs = self.cutoffs(now);
        cutoffs[usize::from(FREEZING)] = Time(u64::MAX);
        for shard in &self.shards {
            let mut shard = shard.0.lock();
            let capacity = shard.capacity();
            shard.sweep(capacity, &cutoffs, &self.spares, now);
        }
    }

    #[cold]
    fn make_room(&self, index: usize, shard: &mut Shard, now: Time) {
        let cutoffs = self.cutoffs(now);
        let capacity_max = self.capacity_max.load(Relaxed);
        let capacity =
            self.capacity_for(live_estimate(shard, &cutoffs)).max(shard.capacity()).min(capacity_max);
        let limit = load_limit(index, capacity);
        let target = capacity * LOAD_AFTER_EVICTION / 1000;
        if capacity == capacity_max && live_estimate(shard, &cutoffs) > target.midpoint(limit) {
            // Claims cannot be evicted. While they alone fill the shard, a sweep would free nothing.
            if !self.evict(shard, target, &cutoffs) && now < shard.swept_at() + Duration::from_millis(TICK_MS)
            {
                return;
            }
        }
        self.resize(index, shard, capacity, now);
    }

    /// Raises the horizon until about `target` of the shard's slots are left. Returns whether it
    /// found anything to evict.
    fn evict(&self, shard: &Shard, target: usize, cutoffs: &[Time; 64]) -> bool {
        let sampled = shard.len().min(SAMPLE);
        let live = shard.sample(SAMPLE).filter(|&slot| lives(shard, slot, cutoffs));
        let date = |slot: Slot| if slot.kind() == Kind::Claim { Time(u64::MAX) } else { shard.date(slot) };
        let mut dates: Vec<Time> = live.map(date).collect();
        dates.sort_unstable();
        let excess = dates.len().saturating_sub(target * sampled / shard.len().max(1));
        let last_to_go = dates[..excess].iter().rfind(|date| date.0 != u64::MAX);
        last_to_go.inspect(|date| self.raise_horizon(Time(date.0 + TICK_MS))).is_some()
    }

    fn resize(&self, index: usize, shard: &mut Shard, capacity: usize, now: Time) {
        let bytes_before = shard.bytes();
        shard.sweep(capacity, &self.cutoffs(now), &self.spares, now);
        shard.len_max = load_limit(index, capacity);
        self.bytes.fetch_add(shard.bytes().wrapping_sub(bytes_before), Relaxed);
        let (start, homes) = shard.layout();
        self.layouts[index].0.store(start, Relaxed);
        self.layouts[index].1.store(homes, Relaxed);
    }

    /// The smallest of the limit's halvings in which `live` slots leave a third free.
    fn capacity_for(&self, live: usize) -> usize {
        let mut capacity = self.capacity_max.load(Relaxed);
        while capacity / 2 >= CAPACITY_MIN.max(live * 8 / 5 + 1) {
            capacity /= 2;
        }
        capacity
    }

    fn cutoffs(&self, now: Time) -> [Time; 64] {
        self.expiry_classes.lock().cutoffs(now).map(|cutoff| cutoff.max(self.horizon()))
    }
}

fn load_limit(index: usize, capacity: usize) -> usize {
    (capacity * (LOAD_FULL * 256 + LOAD_FULL_SPREAD * (index % 256))).div_ceil(256_000)
}

fn lives(shard: &Shard, slot: Slot, cutoffs: &[Time; 64]) -> bool {
    slot.kind() == Kind::Claim || shard.date(slot) >= cutoffs[slot.expiry_class()]
}

fn live_estimate(shard: &Shard, cutoffs: &[Time; 64]) -> usize {
    let live = shard.sample(SAMPLE).filter(|&slot| lives(shard, slot, cutoffs)).count();
    live * shard.len() / shard.len().clamp(1, SAMPLE)
}
