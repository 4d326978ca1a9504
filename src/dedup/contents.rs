//! What the decisions need to know about a batch's records.

use std::time::Duration;

use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::Time;
use crate::rules::value::Fault;
use crate::rules::{Fingerprint, Identified, Identifier, Match, Rule};
use crate::wire::batch::Batch;
use crate::wire::record::{Record, Records};
use crate::wire::{WireError, message_set};

#[derive(Debug, Default)]
pub struct Contents {
    pub count: u32,
    /// Of the records that have one, in order.
    pub identities: Vec<Fingerprint>,
    /// The index in the batch of each of `identities`.
    pub indexes: Vec<u32>,
    /// One for each record, if there is a rule.
    pub keys: Vec<Option<Fingerprint>>,
    /// The indexes of the tombstones, ascending.
    pub tombstones: Vec<u32>,
    /// The records whose values could not be read by their schemas, ascending.
    pub faults: Vec<(u32, Fault)>,
    /// The rule's.
    pub matching: Match,
    pub window: Duration,
    /// For an idempotent batch, a hash of each record's key, value and headers. A retry is
    /// recognised by these: clients encode it anew, and a reload may change the identity.
    pub digests: Vec<u64>,
    /// The whole batch's.
    pub digest: u64,
    pub readable: bool,
    /// It is in message format 0 or 1, which is read but never rewritten.
    pub old_format: bool,
    /// The latest of the timestamps that the client gave.
    pub newest: Time,
}

impl Contents {
    /// `plain` holds the batch's records, decompressed.
    pub fn read(
        batch: &Batch<'_>,
        plain: &[u8],
        mut identifier: Option<Identifier<'_>>,
        seed: u64,
    ) -> Result<Self, WireError> {
        let count = batch.header.count as u32;
        // No record is shorter than seven bytes.
        let capacity = (count as usize).min(plain.len() / 7);
        let idempotent = batch.header.numbering.producer_id >= 0;
        let rule = identifier.as_ref().map(Identifier::rule);
        let mut contents = Self {
            count,
            identities: Vec::with_capacity(capacity),
            indexes: Vec::with_capacity(capacity),
            keys: Vec::with_capacity(capacity),
            matching: rule.map_or(Match::Any, |rule| rule.matching),
            window: rule.map_or(Duration::ZERO, |rule| rule.window),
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
            if let Some(identifier) = &mut identifier {
                contents.push(identifier, &record);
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

    /// `limit` bounds decompression, and `count_max` the number of records.
    pub fn read_message_set(
        set: &[u8],
        mut identifier: Identifier<'_>,
        (limit, count_max): (usize, u32),
    ) -> Result<Self, WireError> {
        let Rule { matching, window, .. } = *identifier.rule();
        let mut contents = Self { matching, window, readable: true, old_format: true, ..Self::default() };
        message_set::visit(set, limit, |record| {
            contents.count += 1;
            if contents.count <= count_max {
                contents.push(&mut identifier, record);
            }
        })?;
        Ok(if contents.count <= count_max { contents } else { Self::unread(contents.count) })
    }

    #[inline(always)]
    fn push(&mut self, identifier: &mut Identifier<'_>, record: &Record<'_>) {
        let (index, identified) = (self.keys.len() as u32, identifier.identify(record));
        if let Some(identity) = identified.identity {
            self.identities.push(identity);
            self.indexes.push(index);
        }
        if identified.tombstone {
            self.tombstones.push(index);
        }
        if let Some(fault) = identified.fault {
            self.faults.push((index, fault));
        }
        self.keys.push(identified.key);
    }

    /// For a batch whose records all pass unread.
    pub fn unreadable(batch: &Batch<'_>, seed: u64) -> Self {
        let digest = xxh3_64_with_seed(batch.payload(), seed);
        Self { digest, newest: newest_in(batch), ..Self::unread(batch.header.count as u32) }
    }

    pub fn unread(count: u32) -> Self {
        Self { count, ..Self::default() }
    }

    /// Each record with its index, and whether it always raises its key's floor.
    #[inline]
    pub fn records(&self) -> impl Iterator<Item = (u32, Identified, bool)> {
        (0..self.keys.len() as u32).map(|index| {
            let (_, record) = self.record(index);
            (index, record, record.always_raises_floor(self.matching))
        })
    }

    /// With its position among the identities.
    #[inline(always)]
    pub fn record(&self, index: u32) -> (Option<u32>, Identified) {
        let all_have_one = self.indexes.len() == self.keys.len();
        let position =
            if all_have_one { Some(index as usize) } else { self.indexes.binary_search(&index).ok() };
        let fault = self.faults.binary_search_by_key(&index, |&(at, _)| at).ok();
        let record = Identified {
            identity: position.map(|position| self.identities[position]),
            key: self.keys[index as usize],
            tombstone: self.tombstones.binary_search(&index).is_ok(),
            fault: fault.map(|at| self.faults[at].1),
        };
        (position.map(|position| position as u32), record)
    }

    /// False if no record raises a floor by being what it is.
    pub fn may_raise_floors(&self) -> bool {
        self.matching == Match::Latest || !self.tombstones.is_empty() || !self.faults.is_empty()
    }

    pub fn awaits_schema(&self) -> bool {
        self.faults.iter().any(|&(_, fault)| fault == Fault::Awaited)
    }

    /// How many records have an identity, or may have one.
    pub fn may_have_twins(&self) -> u32 {
        if self.readable { self.identities.len() as u32 } else { self.count }
    }

    /// A tombstone under the `key` identity does its job, so it does not count as lacking one.
    pub fn without_identity(&self, rule: &Rule) -> u32 {
        let has_key = |index: &&u32| rule.identity.is_key() && self.keys[**index as usize].is_some();
        self.count - self.may_have_twins() - self.tombstones.iter().filter(has_key).count() as u32
    }
}

fn newest_in(batch: &Batch<'_>) -> Time {
    Time(batch.header.max_timestamp.try_into().unwrap_or(0))
}

pub(super) fn digest_of(digests: &[u64]) -> u64 {
    xxhash_rust::xxh3::xxh3_64(bytemuck::cast_slice(digests))
}
