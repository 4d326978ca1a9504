//! One identity's slots in its shard: at most one entry, and any number of claims.

use super::slot::{Kind, Slot, date, home, stamp};
use crate::dedup::Time;

/// What is known of a written identity.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Entry {
    pub kind: Kind,
    pub date: Time,
}

impl Entry {
    #[inline]
    pub fn written(replicated: bool, date: Time) -> Self {
        Self { kind: if replicated { Kind::Replicated } else { Kind::Unreplicated }, date }
    }

    #[inline]
    pub fn is_written(&self) -> bool {
        matches!(self.kind, Kind::Replicated | Kind::Unreplicated)
    }

    #[inline]
    pub fn is_replicated(&self) -> bool {
        self.kind == Kind::Replicated
    }
}

pub struct Spot<'a> {
    /// These four are the shard's.
    slots: &'a mut [u128],
    homes: usize,
    reach: u64,
    len: &'a mut usize,
    key: u128,
    /// The slots that have the key, or the empty range where they would be.
    start: usize,
    end: usize,
    has_room: bool,
}

// Left to itself the compiler calls these, and passes the spot through memory.
impl<'a> Spot<'a> {
    #[inline(always)]
    pub fn find(
        (slots, homes, reach): (&'a mut [u128], usize, u64),
        len: &'a mut usize,
        key: u128,
        has_room: bool,
    ) -> Self {
        let (mut start, Slot(least)) = (home(key, homes), Slot::new(key, Kind::Replicated, 0, 0));
        while slots.get(start).is_some_and(|&slot| slot != 0 && slot < least) {
            start += 1;
        }
        let mut end = start;
        while slots.get(end).is_some_and(|&slot| slot != 0 && Slot(slot).key() == key) {
            end += 1;
        }
        Self { slots, homes, reach, len, key, start, end, has_room }
    }

    /// It may have expired or been evicted.
    #[inline(always)]
    pub fn entry(&self) -> Option<Entry> {
        let slot = Slot(self.slots[self.entry_at()?]);
        Some(Entry { kind: slot.kind(), date: date(slot, self.reach) })
    }

    #[inline(always)]
    pub fn claims(&self) -> impl Iterator<Item = u32> {
        self.own().filter(|slot| slot.kind() == Kind::Claim).map(Slot::value)
    }

    /// Returns false if there is no room.
    #[inline(always)]
    pub fn put(&mut self, entry: Entry, expiry_class: u8) -> bool {
        let slot = Slot::new(self.key, entry.kind, expiry_class, stamp(entry.date));
        let Some(at) = self.entry_at() else { return self.add(slot) };
        self.slots[at] = slot.0;
        true
    }

    /// Returns false if there is no room.
    #[inline(always)]
    pub fn hold(&mut self, claim: u32) -> bool {
        self.add(Slot::new(self.key, Kind::Claim, 1, claim))
    }

    /// Turns the claim's slot into the identity's entry. Returns false if the claim has none.
    #[inline(always)]
    pub fn commit(&mut self, claim: u32, entry: Entry, expiry_class: u8) -> bool {
        let Some(held_at) = self.claim_at(claim) else { return false };
        let replaced_at = self.entry_at();
        self.slots[held_at] = Slot::new(self.key, entry.kind, expiry_class, stamp(entry.date)).0;
        if let Some(at) = replaced_at {
            self.remove(at);
        }
        true
    }

    #[inline(always)]
    pub fn release(&mut self, claim: u32) {
        if let Some(at) = self.claim_at(claim) {
            self.remove(at);
        }
    }

    pub fn clear(&mut self) {
        while self.end > self.start {
            self.remove(self.end - 1);
            self.has_room = true;
        }
    }

    #[inline(always)]
    fn own(&self) -> impl Iterator<Item = Slot> {
        self.slots[self.start..self.end].iter().map(|&slot| Slot(slot))
    }

    #[inline(always)]
    fn position(&self, is_wanted: impl Fn(Slot) -> bool) -> Option<usize> {
        self.slots[self.start..self.end]
            .iter()
            .position(|&slot| is_wanted(Slot(slot)))
            .map(|at| self.start + at)
    }

    #[inline(always)]
    fn entry_at(&self) -> Option<usize> {
        self.position(|slot| slot.kind() != Kind::Claim)
    }

    #[inline(always)]
    fn claim_at(&self, claim: u32) -> Option<usize> {
        self.position(|slot| slot == Slot::new(self.key, Kind::Claim, 1, claim))
    }

    /// Also fails if every later slot is taken.
    #[inline(always)]
    fn add(&mut self, Slot(mut carried): Slot) -> bool {
        let rest = &mut self.slots[self.end..];
        let Some(vacant) = rest.iter().position(|&slot| slot == 0).filter(|_| self.has_room) else {
            return false;
        };
        rest[..vacant + 1].iter_mut().for_each(|slot| std::mem::swap(slot, &mut carried));
        *self.len += 1;
        self.end += 1;
        true
    }

    #[inline(always)]
    fn remove(&mut self, mut at: usize) {
        while let Some(&next) =
            self.slots.get(at + 1).filter(|&&next| next != 0 && home(Slot(next).key(), self.homes) <= at)
        {
            self.slots[at] = next;
            at += 1;
        }
        self.slots[at] = 0;
        *self.len -= 1;
        self.end -= 1;
    }
}
