//! What the decisions need to know about a batch's records.

use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::Time;
use crate::rules::{Fingerprint, Identifier, OldIdentified, Rule};
use crate::wire::WireError;
use crate::wire::batch::Batch;
use crate::wire::record::Records;

#[derive(Debug, Default)]
pub struct Contents {
    pub count: u32,
    /// Of the records that have one, in order.
    pub identities: Vec<Fingerprint>,
    /// The index in the batch of each of `identities`.
    pub indexes: Vec<u32>,
    /// Keys to forget, each with its record's index.
    pub tombstones: Vec<(u32, Fingerprint)>,
    /// For an idempotent batch, a hash of each record's key, value and headers. A retry is
    /// recognised by these: clients encode it anew, and a reload may change the identity.
    pub digests: Vec<u64>,
    /// The whole batch's.
    pub digest: u64,
    pub readable: bool,
    /// The latest of the timestamps that the client gave.
    pub newest: Time,
}

impl Contents {
    /// `plain` holds the batch's records, decompressed.
    pub fn read(
        batch: &Batch<'_>,
        plain: &[u8],
        rule: Option<&Rule>,
        partition: i32,
        seed: u64,
    ) -> Result<Self, WireError> {
        let count = batch.header.count as u32;
        // No record is shorter than seven bytes.
        let capacity = (count as usize).min(plain.len() / 7);
        let idempotent = batch.header.numbering.producer_id >= 0;
        let mut identifier = rule.map(|rule| Identifier::new(rule, partition, seed));
        let mut contents = Self {
            count,
            identities: Vec::with_capacity(capacity),
            indexes: Vec::with_capacity(capacity),
            digests: Vec::with_capacity(if idempotent { capacity } else { 0 }),
            readable: true,
            newest: newest_in(batch),
            ..Self::default()
        };
        let mut index = 0;
        for record in Records::new(plain) {
            let record = record?;
            if index == count || record.offset_delta != index as i32 {
                return Err(WireError::Invalid("its records are not numbered as its header says"));
            }
            match identifier.as_mut().map(|identifier| identifier.old_identify(&record)) {
                Some(OldIdentified::Identity(fingerprint)) => {
                    contents.identities.push(fingerprint);
                    contents.indexes.push(index);
                }
                Some(OldIdentified::Tombstone(key)) => contents.tombstones.push((index, key)),
                Some(OldIdentified::Nothing) | None => {}
            }
            if idempotent {
                contents.digests.push(xxh3_64_with_seed(record.content, seed));
            }
            index += 1;
        }
        if index != count {
            return Err(WireError::Invalid("it has fewer records than its header says"));
        }
        contents.digest = digest_of(&contents.digests);
        Ok(contents)
    }

    /// For a batch whose records all pass unread.
    pub fn unreadable(batch: &Batch<'_>, seed: u64) -> Self {
        let digest = xxh3_64_with_seed(batch.payload(), seed);
        Self { count: batch.header.count as u32, digest, newest: newest_in(batch), ..Self::default() }
    }

    /// How many records have an identity, or may have one.
    pub fn may_have_twins(&self) -> u32 {
        if self.readable { self.identities.len() as u32 } else { self.count }
    }

    pub fn without_identity(&self) -> u32 {
        if self.readable { self.count - (self.identities.len() + self.tombstones.len()) as u32 } else { 0 }
    }
}

fn newest_in(batch: &Batch<'_>) -> Time {
    Time(batch.header.max_timestamp.try_into().unwrap_or(0))
}

pub(super) fn digest_of(digests: &[u64]) -> u64 {
    xxhash_rust::xxh3::xxh3_64(bytemuck::cast_slice(digests))
}
