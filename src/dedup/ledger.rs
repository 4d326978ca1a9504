//! How one producer's sequence numbers on one partition map to those that the broker sees.
//!
//! A broker wants sequences without gaps, and acknowledges without writing any batch whose range
//! matches one of the last five. So every drop lowers all later sequences, and a retry must be
//! sent exactly as its first attempt was. This file has the ledger's edits; `sequence` chooses them.

use std::ops::Range;
use std::sync::Arc;

use super::contents::digest_of;
use super::{
    Attempted, Attempts, ClaimIds, Contents, Decision, InTransaction, Progress, Time, TopicId, Verdicts,
};
use crate::wire::batch::Numbering;

const DECISIONS_KEPT: usize = 16;
pub const DECISIONS_MAX: usize = 64;
const EPOCHS_MAX: usize = 8;

/// A producer's ledgers for one partition, by ascending epoch.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Ledgers {
    pub by_epoch: Vec<Ledger>,
    /// Epochs below this one are over.
    pub oldest_epoch: i16,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Ledger {
    pub epoch: i16,
    pub mode: Mode,
    /// As it was known at the first batch.
    pub topic_id: Option<TopicId>,
    /// The sequence of the client's next new batch.
    pub next: i32,
    /// How the broker will see that batch.
    pub upstream: Numbering,
    /// When the broker last acknowledged a batch.
    pub confirmed_at: Option<Time>,
    /// How many more batches may be retries of ones sent before this ledger began.
    pub inherited: u8,
    pub decisions: Vec<Decision>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// The broker's sequence is known, so records can be dropped.
    Renumbering,
    /// The client's numbering reaches the broker as it is. The ledger only recognises retries.
    Following,
    /// The broker's sequence is no longer known.
    Lost,
}

/// Which part of a partition's ledgers an edit has changed, so that a store need save no more.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Edited {
    #[default]
    Nothing,
    /// The attempts of the decision at this index.
    Attempts(usize),
    /// So many decisions have left at the front, and those at these indexes are new or changed.
    Decisions(usize, Range<usize>),
    All,
}

/// A decision that has just been acknowledged.
#[derive(Debug, PartialEq, Eq)]
pub struct Acknowledged {
    pub id: u64,
    pub transaction: InTransaction,
    pub claims: ClaimIds,
}

/// Sequences wrap at 2^31.
pub fn sequence_after(sequence: i32, count: u32) -> i32 {
    sequence.wrapping_add(count as i32) & i32::MAX
}

pub fn distance(from: i32, to: i32) -> u32 {
    (to.wrapping_sub(from) & i32::MAX) as u32
}

pub fn precedes(earlier: i32, later: i32) -> bool {
    (1..1 << 30).contains(&distance(earlier, later))
}

impl Ledgers {
    pub fn get(&self, epoch: i16) -> Option<&Ledger> {
        self.by_epoch.iter().find(|ledger| ledger.epoch == epoch)
    }

    pub fn get_mut(&mut self, epoch: i16) -> Option<&mut Ledger> {
        self.by_epoch.iter_mut().find(|ledger| ledger.epoch == epoch)
    }

    /// Replaces any ledger of the same epoch.
    pub fn insert(&mut self, ledger: Ledger) {
        self.by_epoch.retain(|other| other.epoch != ledger.epoch);
        if self.by_epoch.len() == EPOCHS_MAX {
            let oldest = self.by_epoch.remove(0);
            self.oldest_epoch = oldest.epoch.saturating_add(1);
        }
        let at = self.by_epoch.partition_point(|other| other.epoch < ledger.epoch);
        self.by_epoch.insert(at, ledger);
    }

    /// Returns whether any epoch has ended by this.
    pub fn retire_below(&mut self, epoch: i16) -> bool {
        self.by_epoch.retain(|ledger| ledger.epoch >= epoch);
        let before = self.oldest_epoch;
        self.oldest_epoch = before.max(epoch);
        before < epoch
    }
}

impl Ledger {
    /// A ledger whose first batch is numbered `client`, and `upstream` for the broker.
    pub fn new(mode: Mode, client: Numbering, upstream: Numbering, topic_id: Option<TopicId>) -> Self {
        let (epoch, next) = (client.epoch, client.sequence);
        Self {
            epoch,
            mode,
            topic_id,
            next,
            upstream,
            confirmed_at: None,
            inherited: 0,
            decisions: Vec::new(),
        }
    }

    /// Whether the producer would break if it bypassed the proxy.
    pub fn is_renumbered(&self, producer_id: i64) -> bool {
        self.upstream != Numbering { producer_id, epoch: self.epoch, sequence: self.next }
    }

    pub fn find(&self, decision: u64) -> Option<usize> {
        self.decisions.iter().rposition(|other| other.id == decision)
    }

    /// The index after the last batch before `at` that the broker has acknowledged. Later batches
    /// depend on none before that.
    fn outstanding_from(&self, at: usize) -> usize {
        let written = |earlier: &Decision| earlier.is_acknowledged() && earlier.kept > 0;
        self.decisions[..at].iter().rposition(written).map_or(0, |last| last + 1)
    }

    pub fn outstanding(&self, at: usize) -> &[Decision] {
        &self.decisions[self.outstanding_from(at)..at]
    }

    /// Takes back the decisions from `at` on, none of which is written.
    pub fn rewind(&mut self, at: usize) {
        (self.next, self.upstream.sequence) =
            (self.decisions[at].sequence, self.decisions[at].broker_sequence);
        if self.inherited > 0 {
            self.inherited = self.inherited.saturating_add((self.decisions.len() - at) as u8);
        }
        self.decisions.truncate(at);
    }

    /// Makes two decisions of one, the first for `count` records.
    pub fn split(&mut self, at: usize, count: u32, rest_id: u64) {
        let whole = &self.decisions[at];
        let Some((verdicts, attempts)) = whole.pending() else { return };
        let part = |id, from: u32, to: u32, broker_sequence| {
            let within = verdicts.duplicates.iter().filter(|(index, _)| (from..to).contains(index));
            let verdicts = Verdicts {
                duplicates: within.map(|&(index, age)| (index - from, age)).collect(),
                treatment: verdicts.treatment,
                digests: verdicts.digests[from as usize..to as usize].to_vec(),
            };
            Decision {
                id,
                sequence: sequence_after(whole.sequence, from),
                count: to - from,
                broker_sequence,
                kept: verdicts.kept(to - from),
                digest: digest_of(&verdicts.digests),
                transaction: whole.transaction,
                // The whole's claims stay apart: one part's acknowledgement says nothing of the other.
                progress: Progress::Pending(
                    Arc::new(verdicts),
                    Attempts { state: attempts.state, claims: ClaimIds::new() },
                ),
            }
        };
        let first = part(!rest_id, 0, count, whole.broker_sequence);
        let rest = part(rest_id, count, whole.count, sequence_after(whole.broker_sequence, first.kept));
        self.decisions.splice(at..=at, [first, rest]);
    }

    /// Records the decision for the batch that comes next. Returns how many old ones made room for it.
    pub fn push(
        &mut self,
        id: u64,
        contents: &Contents,
        verdicts: Arc<Verdicts>,
        transaction: InTransaction,
    ) -> usize {
        let from = self.outstanding_from(self.decisions.len());
        let forgettable =
            from + self.decisions[from..].iter().take_while(|old| old.is_acknowledged()).count();
        let over = |limit: usize| (self.decisions.len() + 1).saturating_sub(limit);
        let forgotten = over(DECISIONS_KEPT).min(forgettable).max(over(DECISIONS_MAX));
        self.decisions.drain(..forgotten);
        let kept = verdicts.kept(contents.count);
        self.decisions.push(Decision {
            id,
            sequence: self.next,
            count: contents.count,
            broker_sequence: self.upstream.sequence,
            kept,
            digest: contents.digest,
            transaction,
            progress: Progress::Pending(verdicts, Attempts::default()),
        });
        self.next = sequence_after(self.next, contents.count);
        self.upstream.sequence = sequence_after(self.upstream.sequence, kept);
        self.inherited = self.inherited.saturating_sub(1);
        forgotten
    }

    /// Takes in the broker's acknowledgement of the decision at `at`. That covers those before it,
    /// unless the broker may have forgotten the producer: their retries are then the broker's to judge.
    /// Returns the indexes that it covers, and the decisions among them that are acknowledged for the first time.
    pub fn acknowledge(
        &mut self,
        at: usize,
        base_offset: Option<i64>,
        may_be_forgotten: bool,
        now: Time,
    ) -> (Range<usize>, Vec<Acknowledged>) {
        let never_written = |earlier: &Decision| {
            earlier.kept > 0
                && earlier.pending().is_some_and(|(_, attempts)| attempts.state == Attempted::NotWritten)
        };
        if self.mode == Mode::Renumbering && self.outstanding(at).iter().any(never_written) {
            // The broker has accepted a gap, so it had lost its state for this producer.
            self.mode = Mode::Lost;
        }
        // Nothing has kept a followed producer's first batch alone, so there too a gap may go unnoticed.
        let from =
            if self.mode == Mode::Renumbering && !may_be_forgotten { self.outstanding_from(at) } else { at };
        self.confirmed_at = Some(now);
        let newly = (from..=at).filter_map(|index| self.mark_acknowledged(index)).collect();
        let decision = &mut self.decisions[at];
        decision.progress = Progress::Acknowledged(base_offset.filter(|_| decision.kept == decision.count));
        (from..at + 1, newly)
    }

    /// `None` if it was acknowledged already.
    pub fn mark_acknowledged(&mut self, at: usize) -> Option<Acknowledged> {
        let decision = &mut self.decisions[at];
        let claims = std::mem::take(&mut decision.attempts_mut()?.claims);
        decision.progress = Progress::Acknowledged(None);
        Some(Acknowledged { id: decision.id, transaction: decision.transaction, claims })
    }
}
