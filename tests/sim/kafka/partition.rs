//! One partition's log, and what its leader knows of each producer.

use std::ops::Range;
use std::time::Duration;

use kdedup::dedup::Time;
use kdedup::wire::batch::Numbering;

use super::code::{INVALID_PRODUCER_EPOCH, OUT_OF_ORDER_SEQUENCE_NUMBER};

pub const BATCHES_REMEMBERED: usize = 5;

#[derive(Default)]
pub struct Partition {
    pub leader: usize,
    pub under_min_isr: bool,
    pub batches: Vec<Stored>,
    /// How many of them every in-sync replica holds.
    pub replicated: usize,
    /// The lowest sequence offered by each transaction that has written nothing here. It must come first.
    pub openings: Vec<Numbering>,
}

/// A batch, or with no entries a transaction's marker.
pub struct Stored {
    pub numbering: Numbering,
    pub offset: i64,
    /// Indexes into the cluster's entries.
    pub entries: Range<usize>,
    pub at: Time,
    /// It is a marker, and its transaction has committed.
    pub is_commit: bool,
    /// The leader no longer counts it among its producer's batches.
    pub expired: bool,
}

pub enum Sequenced {
    Next,
    /// The leader has no state for the producer, so any sequence will do.
    Unchecked,
    /// It is taken for the batch at this offset, whatever its records.
    Repeats(i64),
}

pub fn sequence_after(sequence: i32, count: usize) -> i32 {
    sequence.wrapping_add(count as i32) & i32::MAX
}

impl Partition {
    pub fn end_offset(&self) -> i64 {
        self.batches.last().map_or(0, |last| last.offset + last.entries.len().max(1) as i64)
    }

    pub fn verified(&mut self, batch: Numbering) {
        match self.openings.iter_mut().find(|opening| opening.producer_id == batch.producer_id) {
            Some(opening) if opening.epoch < batch.epoch || batch.sequence < opening.sequence => {
                *opening = batch
            }
            Some(_) => {}
            None => self.openings.push(batch),
        }
    }

    pub fn check(&self, batch: Numbering, count: usize) -> Result<Sequenced, i16> {
        let skips = |opening: &Numbering| {
            opening.producer_id == batch.producer_id && opening.sequence < batch.sequence
        };
        match self.check_sequence(batch, count)? {
            Sequenced::Next | Sequenced::Unchecked if self.openings.iter().any(skips) => {
                Err(OUT_OF_ORDER_SEQUENCE_NUMBER)
            }
            sequenced => Ok(sequenced),
        }
    }

    /// If the batch comes next, but a later one has opened its transaction with a sequence that has wrapped:
    /// how many sequences that one is ahead.
    pub fn locked_out_by(&self, batch: Numbering, count: usize) -> Option<usize> {
        let opening = self.openings.iter().find(|opening| opening.producer_id == batch.producer_id)?;
        let is_next = matches!(self.check_sequence(batch, count), Ok(Sequenced::Next));
        (is_next && opening.sequence < batch.sequence)
            .then(|| (opening.sequence.wrapping_sub(batch.sequence) & i32::MAX) as usize)
    }

    fn check_sequence(&self, batch: Numbering, count: usize) -> Result<Sequenced, i16> {
        if batch.producer_id < 0 {
            return Ok(Sequenced::Next);
        }
        let own = self.batches.iter().rev();
        let own = own.filter(|stored| stored.numbering.producer_id == batch.producer_id && !stored.expired);
        let Some(epoch) = own.clone().next().map(|latest| latest.numbering.epoch) else {
            return Ok(Sequenced::Unchecked);
        };
        if batch.epoch < epoch {
            return Err(INVALID_PRODUCER_EPOCH);
        }
        let mut recent = own
            .filter(|stored| stored.numbering.epoch == batch.epoch && !stored.entries.is_empty())
            .take(BATCHES_REMEMBERED);
        let expected = recent
            .clone()
            .next()
            .map_or(0, |last| sequence_after(last.numbering.sequence, last.entries.len()));
        match recent.find(|stored| stored.numbering == batch && stored.entries.len() == count) {
            Some(stored) => Ok(Sequenced::Repeats(stored.offset)),
            None if batch.sequence == expected => Ok(Sequenced::Next),
            None => Err(OUT_OF_ORDER_SEQUENCE_NUMBER),
        }
    }

    /// Forgets a producer that has written nothing for `idle`. Returns whether it did.
    pub fn expire(&mut self, producer_id: i64, idle: Duration, now: Time) -> bool {
        let own = |stored: &Stored| stored.numbering.producer_id == producer_id && !stored.expired;
        let expires =
            self.batches.iter().rfind(|stored| own(stored)).is_some_and(|last| last.at + idle < now);
        if expires {
            self.batches.iter_mut().filter(|stored| own(stored)).for_each(|stored| stored.expired = true);
        }
        expires
    }
}
