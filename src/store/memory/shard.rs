//! One part of the window's table: 16-byte slots, sorted by fingerprint, with gaps between them.
//!
//! Fingerprints are uniform, so a slot's place follows from its value, and a lookup reads one or
//! two cache lines. Being sorted, a shard is swept or resized in one pass from front to back.

use std::time::Duration;

use super::pages::{Slots, Spares};
use super::spot::Spot;
use crate::dedup::Time;

pub const SLOT_BYTES: usize = 16;
pub const TICK_MS: u64 = 10;
/// Dates are kept modulo 2^32 ticks, which is 497 days. They are read relative to the last sweep,
/// which leaves room for a window of a year before it and for this long after it.
pub const SWEEP_DUE_AFTER: Duration = Duration::from_secs(60 * 24 * 3600);
const DATES_REACH: Duration = Duration::from_secs(61 * 24 * 3600);
/// Slots beyond the last home take the overflow. A small shard cannot overflow them, and a large
/// one at its fullest does so with a chance of about 10^-13.
const SPARE_SLOTS_MAX: usize = 96;

/// From the top: 88 bits of fingerprint (the other 8 chose the shard), 2 of kind, 6 of expiry class, and
/// 32 of date or claim. Classes start at 1, so that zero means vacant.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Slot(pub u128);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Replicated,
    /// Written, but only the leader is known to have it.
    Unreplicated,
    /// Removed by a tombstone in format 1, which keeps older entries from being restored.
    Erased,
    Claim,
}

impl Slot {
    #[inline]
    pub fn new(key: u128, kind: Kind, expiry_class: u8, value: u32) -> Self {
        Self(key << 40 | (kind as u128) << 38 | u128::from(expiry_class) << 32 | u128::from(value))
    }

    #[inline]
    pub fn key(self) -> u128 {
        self.0 >> 40
    }

    #[inline]
    pub fn kind(self) -> Kind {
        [Kind::Replicated, Kind::Unreplicated, Kind::Erased, Kind::Claim][(self.0 >> 38) as usize & 3]
    }

    #[inline]
    pub fn expiry_class(self) -> usize {
        (self.0 >> 32) as usize & 63
    }

    #[inline]
    pub fn value(self) -> u32 {
        self.0 as u32
    }
}

#[inline]
pub fn stamp(date: Time) -> u32 {
    (date.0 / TICK_MS) as u32
}

#[inline]
pub fn date(slot: Slot, reach: u64) -> Time {
    Time(reach.saturating_sub((reach as u32).wrapping_sub(slot.value()).into()) * TICK_MS)
}

/// Where a key belongs among `homes` places.
#[inline]
pub fn home(key: u128, homes: usize) -> usize {
    ((u128::from((key >> 24) as u64) * homes as u128) >> 64) as usize
}

#[derive(Default)]
pub struct Shard {
    slots: Slots,
    homes: usize,
    len: usize,
    /// No slot is added from this length on.
    pub len_max: usize,
    swept_at: Time,
    /// The latest date that a stamp can stand for, in ticks.
    reach: u64,
}

impl Shard {
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn capacity(&self) -> usize {
        self.homes
    }

    /// The greatest capacity that fits `bytes`.
    pub fn capacity_within(bytes: usize) -> usize {
        let slots = bytes / SLOT_BYTES;
        slots.saturating_sub(SPARE_SLOTS_MAX).max(slots / 2).max(1)
    }

    pub fn bytes(&self) -> usize {
        self.slots.len() * SLOT_BYTES
    }

    pub fn swept_at(&self) -> Time {
        self.swept_at
    }

    /// The address of the first slot and the number of homes, for prefetching.
    pub fn layout(&self) -> (usize, usize) {
        (self.slots.as_ptr().addr(), self.homes)
    }

    #[inline]
    pub fn date(&self, slot: Slot) -> Time {
        date(slot, self.reach)
    }

    #[inline]
    pub fn is_full(&self) -> bool {
        self.len >= self.len_max
    }

    #[inline(always)]
    pub fn spot(&mut self, key: u128) -> Spot<'_> {
        let has_room = !self.is_full();
        Spot::find((&mut self.slots, self.homes, self.reach), &mut self.len, key, has_room)
    }

    /// Visits the slots in order, and puts what it returns in their place.
    pub fn change_each(&mut self, mut change: impl FnMut(Slot, Time) -> Slot) {
        let reach = self.reach;
        for slot in self.slots.iter_mut().filter(|slot| **slot != 0) {
            *slot = change(Slot(*slot), date(Slot(*slot), reach)).0;
        }
    }

    /// Up to `count` slots. Their order is that of a hash, so they are a fair sample.
    pub fn sample(&self, count: usize) -> impl Iterator<Item = Slot> {
        self.slots.iter().filter(|&&slot| slot != 0).take(count).map(|&slot| Slot(slot))
    }

    /// Removes the entries dated before their expiry class's cutoff, and resizes to `homes`.
    pub fn sweep(&mut self, homes: usize, cutoffs: &[Time; 64], spares: &Spares, now: Time) {
        let reach = self.reach;
        let ages_max = cutoffs.map(|cutoff| reach as i64 - cutoff.0.div_ceil(TICK_MS) as i64);
        let lives = |slot: Slot| {
            let age = i64::from((reach as u32).wrapping_sub(slot.value()));
            (slot.0 != 0) & ((slot.kind() == Kind::Claim) | (age <= ages_max[slot.expiry_class()]))
        };
        let (mut next, mut len) = (0, 0);
        if homes == self.homes {
            // Nothing moves towards the end, so this works in place. It has no branch to mispredict.
            let slots = &mut *self.slots;
            for at in 0..slots.len() {
                let slot = Slot(std::mem::take(&mut slots[at]));
                let keep = lives(slot);
                let to = std::hint::select_unpredictable(keep, next.max(home(slot.key(), homes)), at);
                slots[to] = std::hint::select_unpredictable(keep, slot.0, 0);
                next = std::hint::select_unpredictable(keep, to + 1, next);
                len += usize::from(keep);
            }
        } else {
            let mut resized = spares.zeroed(homes + homes.min(SPARE_SLOTS_MAX), homes > self.homes);
            let slots = &mut *resized;
            for slot in self.slots.iter().map(|&slot| Slot(slot)).filter(|&slot| lives(slot)) {
                let to = next.max(home(slot.key(), homes));
                let Some(place) = slots.get_mut(to) else { break };
                (*place, next, len) = (slot.0, to + 1, len + 1);
            }
            self.slots = resized;
        }
        (self.homes, self.len) = (homes, len);
        self.swept_at = self.swept_at.max(now);
        self.reach = (self.swept_at + DATES_REACH).0 / TICK_MS;
    }
}
