//! What a scan keeps for each fingerprint. A standard map cannot be told to fetch a slot ahead of
//! its use, and waiting for memory was two thirds of a scan's work.

use crate::rules::Fingerprint;
use crate::store::memory::prefetch::prefetch;

const SLOTS_MIN: usize = 16;
/// In place of a timestamp: the slot has never been used, or its entry has been removed.
const UNUSED: i64 = i64::MIN;
const REMOVED: i64 = i64::MIN + 1;

/// Open addressing with linear probing, at most three quarters full.
pub struct Table {
    slots: Vec<Slot>,
    used: usize,
    /// Random and odd, so that no choice of keys can crowd one place.
    multiplier: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Kept {
    pub timestamp: i64,
    pub value_hash: u32,
    /// The record's position or its identity, as the table's user chooses.
    pub mark: u64,
    /// The partition and the offset.
    pub place: u64,
}

#[derive(Clone, Copy)]
struct Slot {
    fingerprint: Fingerprint,
    value_hash: u32,
    timestamp: i64,
    mark: u64,
    place: u64,
}

impl Default for Table {
    fn default() -> Self {
        Self::with_slots(SLOTS_MIN)
    }
}

impl Table {
    fn with_slots(count: usize) -> Self {
        let unused = Slot {
            fingerprint: Fingerprint::from_bits(0),
            value_hash: 0,
            timestamp: UNUSED,
            mark: 0,
            place: 0,
        };
        Self { slots: vec![unused; count], used: 0, multiplier: fastrand::u64(..) | 1 }
    }

    pub fn bytes(&self) -> usize {
        size_of_val(&self.slots[..])
    }

    #[inline]
    pub fn expect(&self, fingerprint: Fingerprint) {
        let home = self.slots.as_ptr().wrapping_add(self.home(fingerprint)).addr();
        prefetch(home);
        prefetch(home + 64);
    }

    #[inline]
    pub fn get(&mut self, fingerprint: Fingerprint) -> Option<Kept> {
        let Slot { timestamp, value_hash, mark, place, .. } = *self.find(fingerprint);
        (timestamp > REMOVED).then_some(Kept { timestamp, value_hash, mark, place })
    }

    #[inline]
    pub fn put(&mut self, fingerprint: Fingerprint, Kept { timestamp, value_hash, mark, place }: Kept) {
        let slot = Slot { fingerprint, value_hash, timestamp: timestamp.max(REMOVED + 1), mark, place };
        let before = std::mem::replace(self.find(fingerprint), slot);
        self.used += usize::from(before.timestamp == UNUSED);
        if self.used * 4 > self.slots.len() * 3 {
            self.rebuild();
        }
    }

    pub fn remove(&mut self, fingerprint: Fingerprint) {
        let slot = self.find(fingerprint);
        slot.timestamp = slot.timestamp.min(REMOVED);
    }

    #[cold]
    fn rebuild(&mut self) {
        let live = || self.slots.iter().filter(|slot| slot.timestamp > REMOVED);
        let used = live().count();
        let slots = (used * 2).next_power_of_two().max(SLOTS_MIN);
        let mut rebuilt = Self { used, multiplier: self.multiplier, ..Self::with_slots(slots) };
        live().for_each(|&slot| *rebuilt.find(slot.fingerprint) = slot);
        *self = rebuilt;
    }

    /// The fingerprint's slot, or the unused one that it would take.
    #[inline]
    fn find(&mut self, fingerprint: Fingerprint) -> &mut Slot {
        let mut at = self.home(fingerprint);
        while self.slots[at].timestamp != UNUSED && self.slots[at].fingerprint != fingerprint {
            at = (at + 1) & (self.slots.len() - 1);
        }
        &mut self.slots[at]
    }

    #[inline]
    fn home(&self, fingerprint: Fingerprint) -> usize {
        let mixed = (fingerprint.bits() as u64).wrapping_mul(self.multiplier);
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
        let (mut table, mut model) = (Table::default(), HashMap::new());
        for step in 0..100_000 {
            let fingerprint = Fingerprint::of(&random.u32(..=step / 8).to_be_bytes(), 0);
            if random.u8(..3) == 0 {
                table.remove(fingerprint);
                model.remove(&fingerprint);
            } else {
                let copy = Kept {
                    timestamp: i64::from(step) - 1,
                    value_hash: step,
                    mark: step.into(),
                    place: !u64::from(step),
                };
                assert_eq!(table.get(fingerprint), model.insert(fingerprint, copy), "step {step}");
                table.put(fingerprint, copy);
            }
        }
    }
}
