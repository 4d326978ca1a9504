//! The 16 bytes in which the table keeps an entry or a claim.

use crate::dedup::Time;

pub const SLOT_BYTES: usize = 16;
pub const TICK_MS: u64 = 10;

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
