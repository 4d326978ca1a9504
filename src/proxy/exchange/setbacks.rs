//! The idempotent batches that have failed on this connection and have not come again.
//!
//! Batches sent behind a failed one are still on their way. They must be retried after it, not
//! taken for a gap in the producer's sequences, nor for the start of them.

use std::collections::HashMap;

use crate::wire::batch::{Batch, Numbering};
use crate::wire::produce::ProduceRequest;
use crate::wire::produce_response::ProduceResponse;

const SETBACKS_MAX: usize = 4096;

/// A hash of the topic's name or id, and the partition.
pub type BatchKey = (u64, i32);

#[derive(Default)]
pub struct Setbacks {
    by_producer: HashMap<(BatchKey, i64), Setback>,
    /// Some were not recorded, so any partition may have one.
    overflowed: bool,
}

#[derive(Clone, Copy)]
struct Setback {
    epoch: i16,
    /// Of the first batch that failed.
    sequence: i32,
    /// The latest that the proxy itself turned away, so that no ledger has seen it.
    refused: Option<i32>,
    /// One raises floors, so what follows it cannot be decided until it is written.
    raises_floors: bool,
    /// The first and the last batch that were refused for the sake of an earlier one.
    held_back: Option<(i32, i32)>,
}

/// What lies before a batch.
#[derive(Clone, Copy, Debug, Default)]
pub struct Behind {
    pub failure: bool,
    pub refusal: bool,
    /// It was held back for an earlier batch, and the client has sent it again instead.
    pub given_up: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    Broker,
    /// As `Broker`, of a batch that raises floors.
    RaisesFloors,
    Refused,
    HeldBack,
}

pub fn batch_key(topic: &[u8], partition: i32) -> BatchKey {
    (xxhash_rust::xxh3::xxh3_64(topic), partition)
}

fn precedes(earlier: i32, later: i32) -> bool {
    (1..1 << 30).contains(&(later.wrapping_sub(earlier) & i32::MAX))
}

impl Setbacks {
    /// Notes a batch's arrival, once. Returns whether the client has given up on an earlier one.
    pub fn arrived(&mut self, key: BatchKey, batch: Numbering) -> bool {
        if self.by_producer.is_empty() {
            return false;
        }
        let Some(setback) = self.by_producer.get_mut(&(key, batch.producer_id)) else { return false };
        setback.held_back = setback.held_back.filter(|&(first, _)| !precedes(batch.sequence, first));
        let given_up = setback.epoch == batch.epoch
            && setback.held_back.is_some_and(|(_, last)| !precedes(last, batch.sequence));
        let is_retry = !precedes(setback.sequence, batch.sequence);
        match setback.refused.filter(|&refused| precedes(batch.sequence, refused)) {
            // Java sends new batches behind a retry, before it has heard of that refusal.
            Some(refused) if is_retry && setback.epoch == batch.epoch => {
                (setback.sequence, setback.held_back) = (refused, None);
            }
            _ if is_retry || given_up || setback.epoch != batch.epoch => {
                self.by_producer.remove(&(key, batch.producer_id));
            }
            _ => {}
        }
        given_up
    }

    /// Whether the proxy is known to have turned an earlier batch away.
    pub fn follows_refusal(&self, key: BatchKey, batch: Numbering) -> bool {
        self.before(key, batch).is_some_and(|setback| setback.refused.is_some())
    }

    pub fn follows_failed_raise(&self, key: BatchKey, batch: Numbering) -> bool {
        self.before(key, batch).is_some_and(|setback| setback.raises_floors)
    }

    fn before(&self, key: BatchKey, batch: Numbering) -> Option<&Setback> {
        let setback = self.by_producer.get(&(key, batch.producer_id));
        setback.filter(|setback| setback.epoch == batch.epoch && precedes(setback.sequence, batch.sequence))
    }

    pub fn behind(&self, key: BatchKey, batch: Numbering, given_up: bool) -> Behind {
        let earlier = self.before(key, batch);
        Behind {
            failure: self.overflowed || earlier.is_some(),
            refusal: self.overflowed || earlier.is_some_and(|setback| setback.refused.is_some()),
            given_up,
        }
    }

    pub fn failed(&mut self, key: BatchKey, batch: Numbering, failure: Failure) {
        if batch.producer_id < 0 {
            return;
        }
        if self.by_producer.len() >= SETBACKS_MAX {
            self.overflowed = true;
            self.by_producer.clear();
        }
        let first = Setback {
            epoch: batch.epoch,
            sequence: batch.sequence,
            refused: None,
            raises_floors: false,
            held_back: None,
        };
        let setback = self.by_producer.entry((key, batch.producer_id)).or_insert(first);
        if setback.epoch != batch.epoch {
            *setback = first;
        }
        if precedes(batch.sequence, setback.sequence) {
            setback.sequence = batch.sequence;
        }
        if matches!(failure, Failure::Refused | Failure::HeldBack)
            && setback.refused.is_none_or(|refused| precedes(refused, batch.sequence))
        {
            setback.refused = Some(batch.sequence);
        }
        setback.raises_floors |= failure == Failure::RaisesFloors;
        if failure == Failure::HeldBack {
            setback.held_back.get_or_insert((batch.sequence, batch.sequence)).1 = batch.sequence;
        }
    }

    /// Notes the idempotent batches of a request that no rule concerns, since one may come.
    pub fn passed_unread(&mut self, request: &ProduceRequest) -> Vec<(BatchKey, Numbering)> {
        let batches = request.partitions.iter().filter_map(|data| {
            let numbering = Batch::parse(request.records(data)).ok()?.header.numbering;
            (numbering.producer_id >= 0).then(|| (batch_key(request.topic(data), data.index), numbering))
        });
        let batches: Vec<_> = batches.collect();
        for &(key, numbering) in &batches {
            self.arrived(key, numbering);
        }
        batches
    }

    pub fn answered_unread(&mut self, batches: &[(BatchKey, Numbering)], response: &ProduceResponse<'_>) {
        let mut failures = response.answers.iter().filter(|(.., answer)| answer.error != 0).peekable();
        if failures.peek().is_none() {
            return;
        }
        let batches: HashMap<_, _> = batches.iter().copied().collect();
        for key in failures.map(|(topic, partition, _)| batch_key(topic, *partition)) {
            if let Some(&numbering) = batches.get(&key) {
                self.failed(key, numbering, Failure::Broker);
            }
        }
    }
}
