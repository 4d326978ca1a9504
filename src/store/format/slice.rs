//! A slice: an immutable file of identities or of marks, sorted by fingerprint.
//!
//! | Part | Bytes |
//! |---|---|
//! | The header of every file, padded | One block |
//! | Entries: 11 bytes of key, big-endian, and a payload. Each block ends in a CRC-32C | Whole blocks |
//! | The index: where each bucket starts, and then each entry's remainder | Little-endian `u32` and `u16` |
//!
//! A key's first byte is its section, which its bucket tells, so entries leave it out. The journal has the rest.

use serde::{Deserialize, Serialize};

use crate::dedup::Time;
use crate::rules::Fingerprint;

pub const BLOCK_BYTES: usize = 4096;
pub const KEY_BYTES: usize = 11;
pub const SECTIONS: usize = 256;
const CHECKSUM_BYTES: usize = 4;
const TICK_MS: u64 = 10;
/// Each code of `Dated::span` stands for half as much again as the one before. The last is over a year.
const SPAN_GROWTH: f64 = 1.5;

/// What the journal says of a slice.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Listed {
    pub number: u64,
    pub holds: Holds,
    pub entries: u64,
    pub buckets_a_section: u32,
    pub index_checksum: u32,
    pub newest: Time,
    /// By then all of its entries have left the windows that they were written under.
    pub expires_at: Time,
    /// The dates of a fair sample of its entries, ascending.
    pub dates: Vec<Time>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Holds {
    /// Each payload is a `Dated`.
    Identities,
    /// Each payload is a `PackedMark`.
    Marks,
}

/// A fingerprint, salted by its window, with its lowest byte moved to the top. That is the order in which
/// the table in memory has them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key(pub u128);

/// An identity's payload: its date in ticks modulo 2^32, little-endian, and a byte with whether it is
/// replicated on top of a code for its window's length.
#[derive(Clone, Copy)]
pub struct Dated(pub [u8; 5]);

impl Holds {
    pub const fn entry_bytes(self) -> usize {
        KEY_BYTES + if matches!(self, Self::Identities) { 5 } else { 42 }
    }

    pub const fn entries_a_block(self) -> u64 {
        ((BLOCK_BYTES - CHECKSUM_BYTES) / self.entry_bytes()) as u64
    }
}

impl Listed {
    pub fn blocks(&self) -> u64 {
        self.entries.div_ceil(self.holds.entries_a_block())
    }

    pub fn index_at(&self) -> u64 {
        block_at(self.blocks())
    }

    pub fn index_bytes(&self) -> usize {
        starts_bytes(self.buckets_a_section) + 2 * self.entries as usize
    }

    pub fn bytes(&self) -> u64 {
        self.index_at() + self.index_bytes() as u64
    }
}

pub fn block_at(block: u64) -> u64 {
    (1 + block) * BLOCK_BYTES as u64
}

/// The last start is the number of entries.
pub fn starts_bytes(buckets_a_section: u32) -> usize {
    4 * (SECTIONS * buckets_a_section as usize + 1)
}

/// It takes in which block this is, so that one in the wrong place does not match.
fn checksum(block: &[u8], (file, number): (u64, u64)) -> [u8; CHECKSUM_BYTES] {
    (crc_fast::crc32_iscsi(&block[..BLOCK_BYTES - CHECKSUM_BYTES]) ^ (file << 20 ^ number ^ 1 << 31) as u32)
        .to_le_bytes()
}

pub fn seal(block: &mut [u8], place: (u64, u64)) {
    let checksum = checksum(block, place);
    block[BLOCK_BYTES - CHECKSUM_BYTES..].copy_from_slice(&checksum);
}

pub fn is_intact(block: &[u8], place: (u64, u64)) -> bool {
    block[BLOCK_BYTES - CHECKSUM_BYTES..] == checksum(block, place)
}

impl Key {
    #[inline]
    pub fn of(salted: Fingerprint) -> Self {
        let bits = salted.bits();
        Self::in_section(bits as u8, bits >> 8)
    }

    #[inline]
    pub fn in_section(section: u8, rest: u128) -> Self {
        Self(u128::from(section) << 88 | rest)
    }

    /// From the start of an entry, which has at least 16 bytes.
    #[inline]
    pub fn read(section: u8, entry: &[u8]) -> Self {
        Self::in_section(section, u128::from_be_bytes(entry[..16].try_into().expect("16 bytes")) >> 40)
    }

    /// Followed by five bytes for the payload to overwrite.
    #[inline]
    pub fn bytes(self) -> [u8; 16] {
        (self.0 << 40).to_be_bytes()
    }

    #[inline]
    pub fn section(self) -> u8 {
        (self.0 >> 88) as u8
    }

    #[inline]
    pub fn bucket(self, buckets_a_section: u32) -> usize {
        let (buckets, share) = (u64::from(buckets_a_section), u64::from((self.0 >> 56) as u32));
        (u64::from(self.section()) * buckets + ((share * buckets) >> 32)) as usize
    }

    #[inline]
    pub fn remainder(self) -> u16 {
        (self.0 as u16).to_le()
    }
}

impl Dated {
    pub const SPANS: usize = 64;

    #[inline]
    pub fn new(date: Time, replicated: bool, span: u8) -> Self {
        let [a, b, c, d] = ((date.0 / TICK_MS) as u32).to_le_bytes();
        Self([a, b, c, d, u8::from(replicated) << 7 | span])
    }

    #[inline]
    pub fn read(payload: &[u8]) -> Self {
        Self(payload[..5].try_into().expect("5 bytes"))
    }

    /// `newest` is its slice's.
    #[inline]
    pub fn date(self, newest: Time) -> Time {
        let ([a, b, c, d, _], ticks) = (self.0, newest.0 / TICK_MS);
        Time(
            ticks.saturating_sub((ticks as u32).wrapping_sub(u32::from_le_bytes([a, b, c, d])).into())
                * TICK_MS,
        )
    }

    #[inline]
    pub fn is_replicated(self) -> bool {
        self.0[4] >> 7 == 1
    }

    /// An index into `spans_ms`.
    #[inline]
    pub fn span(self) -> usize {
        usize::from(self.0[4]) % Self::SPANS
    }

    pub fn spans_ms() -> [u64; Self::SPANS] {
        let mut span = TICK_MS as f64;
        std::array::from_fn(|_| {
            span *= SPAN_GROWTH;
            span as u64
        })
    }
}
