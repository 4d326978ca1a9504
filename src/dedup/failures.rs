//! The idempotent batches that have failed on one connection, and have not come again.
//!
//! Batches that were sent behind a failed one are still on their way. They must be retried after it,
//! not taken for a gap in the producer's sequences, nor for the start of them. A ledger cannot tell:
//! it may never have seen the failed batch. This only keeps the record; `sequence` decides by it.

use std::cmp::Ordering;
use std::collections::HashMap;

use super::ledger::precedes;
use crate::wire::batch::Numbering;

const PRODUCERS_MAX: usize = 4096;

/// A hash of the topic's name or id, and the partition.
pub type PartitionKey = (u64, i32);

#[derive(Default)]
pub struct Failures {
    by_producer: HashMap<(PartitionKey, i64), Failed>,
    /// Some were not recorded, so any partition may have one.
    overflowed: bool,
}

/// One producer's failures on one partition, by their batches' first sequences.
#[derive(Clone, Copy)]
struct Failed {
    epoch: i16,
    first: i32,
    /// The latest that the proxy itself turned away, or that raises floors.
    refused: Option<i32>,
    /// The first and the last that were refused for the sake of an earlier one.
    held_back: Option<(i32, i32)>,
    aborts: bool,
}

/// How a batch has failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    /// With an error from the broker, or one that the broker would have given.
    Error,
    /// The proxy asked for a retry, or the retry will raise floors that a drop behind it must respect.
    MustComeFirst,
    /// The same, because an earlier batch had failed.
    HeldBack,
    /// The proxy has told a transactional producer that its sequences are unknown.
    Aborts,
}

/// What has become of the batches that were sent before this one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Earlier {
    #[default]
    Fine,
    Failed,
    /// The proxy turned one away, or one has failed that raises floors.
    MustComeFirst,
    /// One has made the transaction abort.
    Aborted,
    /// Too many have failed to keep track of them.
    Unknown,
    /// This batch was held back for one, and the client has sent it again instead.
    GivenUp {
        another_failed: bool,
    },
}

/// How a batch relates to the failures before it, as found when it arrived.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Arrival {
    #[default]
    InOrder,
    SkipsFailed,
}

pub fn partition_key(topic: &[u8], partition: i32) -> PartitionKey {
    (xxhash_rust::xxh3::xxh3_64(topic), partition)
}

impl Failures {
    /// Comes once for each batch. A retry clears the failure that it makes good.
    pub fn arrived(&mut self, key: PartitionKey, batch: Numbering) -> Arrival {
        if self.by_producer.is_empty() {
            return Arrival::InOrder;
        }
        let Some(failed) = self.by_producer.get_mut(&(key, batch.producer_id)) else {
            return Arrival::InOrder;
        };
        failed.held_back = failed.held_back.filter(|&(first, _)| !precedes(batch.sequence, first));
        let same_epoch = failed.epoch == batch.epoch;
        failed.aborts &= precedes(failed.first, batch.sequence);
        let skips = same_epoch
            && !failed.aborts
            && failed.held_back.is_some_and(|(_, last)| !precedes(last, batch.sequence));
        let is_retry = !precedes(failed.first, batch.sequence);
        match failed.refused.filter(|&refused| precedes(batch.sequence, refused)) {
            // Java sends new batches behind a retry, before it has heard of that refusal.
            Some(refused) if is_retry && same_epoch => (failed.first, failed.held_back) = (refused, None),
            _ if is_retry || skips || !same_epoch => _ = self.by_producer.remove(&(key, batch.producer_id)),
            _ => {}
        }
        if skips { Arrival::SkipsFailed } else { Arrival::InOrder }
    }

    pub fn before(&self, key: PartitionKey, batch: Numbering, arrival: Arrival) -> Earlier {
        let failed = self.by_producer.get(&(key, batch.producer_id));
        match failed.filter(|failed| failed.epoch == batch.epoch && precedes(failed.first, batch.sequence)) {
            _ if self.overflowed => Earlier::Unknown,
            Some(Failed { aborts: true, .. }) => Earlier::Aborted,
            failed if arrival == Arrival::SkipsFailed => {
                Earlier::GivenUp { another_failed: failed.is_some() }
            }
            Some(Failed { refused: Some(_), .. }) => Earlier::MustComeFirst,
            Some(_) => Earlier::Failed,
            None => Earlier::Fine,
        }
    }

    pub fn failed(&mut self, key: PartitionKey, batch: Numbering, failure: Failure) {
        if batch.producer_id < 0 {
            return;
        }
        if self.by_producer.len() >= PRODUCERS_MAX {
            self.overflowed = true;
            self.by_producer.clear();
        }
        let Numbering { producer_id, epoch, sequence } = batch;
        let first = Failed { epoch, first: sequence, refused: None, held_back: None, aborts: false };
        let failed = self.by_producer.entry((key, producer_id)).or_insert(first);
        match epoch.cmp(&failed.epoch) {
            Ordering::Less => return,
            Ordering::Equal => {}
            Ordering::Greater => *failed = first,
        }
        if precedes(sequence, failed.first) {
            failed.first = sequence;
        }
        failed.aborts |= failure == Failure::Aborts;
        let is_refusal = matches!(failure, Failure::MustComeFirst | Failure::HeldBack);
        if is_refusal && failed.refused.is_none_or(|refused| precedes(refused, sequence)) {
            failed.refused = Some(sequence);
        }
        if failure == Failure::HeldBack {
            failed.held_back.get_or_insert((sequence, sequence)).1 = sequence;
        }
    }
}
