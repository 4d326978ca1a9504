//! The first copy of each identity. A standard map cannot be told to fetch a slot ahead of its use,
//! and waiting for memory was two thirds of a scan's work.

use crate::rules::Fingerprint;
use crate::store::memory::prefetch::prefetch;

const SLOTS_MIN: usize = 16;
/// In place of a timestamp: the slot has never been used, or a tombstone has emptied it.
const UNUSED: i64 = i64::MIN;
const REMOVED: i64 = i64::MIN + 1;

/// Open addressing with linear probing, at most three quarters full.
pub struct FirstCopies {
    slots: Vec<Slot>,
    used: usize,
    /// Random and odd, so that no choice of keys can crowd one place.
    multiplier: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FirstCopy {
    pub timestamp: i64,
    pub value_hash: u32,
}

#[derive(Clone, Copy)]
struct Slot {
    identity: Fingerprint,
    value_hash: u32,
    timestamp: i64,
}

impl Default for FirstCopies {
    fn default() -> Self {
        Self::with_slots(SLOTS_MIN)
    }
}

impl FirstCopies {
    fn with_slots(count: usize) -> Self {
        let unused = Slot { identity: Fingerprint::from_bits(0), value_hash: 0, timestamp: UNUSED };
        Self { slots: vec![unused; count], used: 0, multiplier: fastrand::u64(..) | 1 }
    }

    pub fn bytes(&self) -> usize {
        size_of_val(&self.slots[..])
    }

    #[inline]
    pub fn expect(&self, identity: Fingerprint) {
        let home = self.slots.as_ptr().wrapping_add(self.home(identity)).addr();
        prefetch(home);
        prefetch(home + 64);
    }

    /// The identity's first copy, or `None` if `copy` has become that.
    #[inline]
    pub fn get_or_insert(&mut self, identity: Fingerprint, copy: FirstCopy) -> Option<FirstCopy> {
        let slot = self.find(identity);
        let before = *slot;
        if before.timestamp > REMOVED {
            return Some(FirstCopy { timestamp: before.timestamp, value_hash: before.value_hash });
        }
        *slot = Slot { identity, value_hash: copy.value_hash, timestamp: copy.timestamp.max(REMOVED + 1) };
        self.used += usize::from(before.timestamp == UNUSED);
        if self.used * 4 > self.slots.len() * 3 {
            self.rebuild();
        }
        None
    }

    pub fn remove(&mut self, identity: Fingerprint) {
        let slot = self.find(identity);
        slot.timestamp = slot.timestamp.min(REMOVED);
    }

    #[cold]
    fn rebuild(&mut self) {
        let live = || self.slots.iter().filter(|slot| slot.timestamp > REMOVED);
        let used = live().count();
        let slots = (used * 2).next_power_of_two().max(SLOTS_MIN);
        let mut rebuilt = Self { used, multiplier: self.multiplier, ..Self::with_slots(slots) };
        live().for_each(|&slot| *rebuilt.find(slot.identity) = slot);
        *self = rebuilt;
    }

    /// The identity's slot, or the unused one that it would take.
    #[inline]
    fn find(&mut self, identity: Fingerprint) -> &mut Slot {
        let mut at = self.home(identity);
        while self.slots[at].timestamp != UNUSED && self.slots[at].identity != identity {
            at = (at + 1) & (self.slots.len() - 1);
        }
        &mut self.slots[at]
    }

    #[inline]
    fn home(&self, identity: Fingerprint) -> usize {
        let mixed = (identity.bits() as u64).wrapping_mul(self.multiplier);
        (mixed >> (u64::BITS - self.slots.len().trailing_zeros())) as usize
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use super::*;

    #[test]
    fn it_behaves_as_a_map_does() {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut table, mut model) = (FirstCopies::default(), HashMap::new());
        for step in 0..100_000 {
            let identity = Fingerprint::of(&random.u32(..=step / 8).to_be_bytes(), 0);
            if random.u8(..3) == 0 {
                table.remove(identity);
                model.remove(&identity);
            } else {
                let copy = FirstCopy { timestamp: i64::from(step) - 1, value_hash: step };
                assert_eq!(table.get_or_insert(identity, copy), model.get(&identity).copied(), "step {step}");
                model.entry(identity).or_insert(copy);
            }
        }
    }
}
