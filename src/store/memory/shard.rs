//! One part of the window's table: 16-byte slots, sorted by fingerprint, with gaps between them.
//!
//! Fingerprints are uniform, so a slot's place follows from its value, and a lookup reads one or
//! two cache lines. Being sorted, a shard is swept or resized in one pass from front to back.

use std::time::Duration;

use super::pages::{Slots, Spares};
use super::slot::{Kind, SLOT_BYTES, Slot, TICK_MS, date, home};
use super::spot::Spot;
use crate::dedup::Time;

/// Dates are kept modulo 2^32 ticks, which is 497 days. They are read relative to the last sweep,
/// which leaves room for a window of a year before it and for this long after it.
pub const SWEEP_DUE_AFTER: Duration = Duration::from_secs(60 * 24 * 3600);
const DATES_REACH: Duration = Duration::from_secs(61 * 24 * 3600);
/// Slots beyond the last home take the overflow. A small shard cannot overflow them, and a large
/// one at its fullest does so with a chance of about 10^-13.
const SPARE_SLOTS_MAX: usize = 96;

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
