//! How one producer's sequence numbers on one partition map to those that the broker sees.
//!
//! A broker wants sequences without gaps, and acknowledges without writing any batch whose range
//! matches one of the last five. So every drop shifts all later sequences, and a retry must be
//! sent exactly as its first attempt was.

use std::sync::Arc;
use std::time::Duration;

use super::contents::digest_of;
use super::{ClaimId, Contents, Safeguard, Serial, Time, TopicId};
use crate::wire::batch::Numbering;

const DECISIONS_KEPT: usize = 16;
const DECISIONS_MAX: usize = 64;
const EPOCHS_MAX: usize = 8;
const CLAIMS_MAX: usize = 8;
/// A broker forgets idle producers, and then accepts any sequence.
const CONFIRMATION_LASTS: Duration = Duration::from_secs(60);

/// A producer's ledgers for one partition, by ascending epoch.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Ledgers {
    pub by_epoch: Vec<Ledger>,
    /// Epochs below this one are over.
    pub floor: i16,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Ledger {
    pub epoch: i16,
    pub mode: Mode,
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
    Translating,
    /// The client's numbering reaches the broker as it is. The ledger only recognises retries.
    Following,
    /// The broker's sequence is no longer known.
    Lost,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Decision {
    pub id: u64,
    pub sequence: i32,
    pub count: u32,
    pub broker_sequence: i32,
    /// How many records the broker gets.
    pub kept: u32,
    pub digest: u64,
    pub transaction: Option<Serial>,
    /// Negative unless the broker has given one that is true for every record.
    pub base_offset: i64,
    pub attempts: Attempts,
    /// `None` once the batch is acknowledged.
    pub verdicts: Option<Arc<Verdicts>>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Attempts {
    pub open: u32,
    /// After this, open attempts count as in doubt: whoever made them may have died.
    pub open_until: Time,
    pub in_doubt: bool,
    pub claims: Vec<ClaimId>,
}

/// What was decided about each record of a batch.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Verdicts {
    /// Indexes into the batch, ascending, each with its twin's age in milliseconds.
    pub duplicates: Vec<(u32, u64)>,
    pub treatment: Treatment,
    pub digests: Vec<u64>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Treatment {
    Drop,
    Tag,
    #[default]
    Count,
}

/// What a ledger makes of a batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Placement {
    /// It comes next, so decide it.
    New,
    /// It repeats the unacknowledged decision at this index.
    Retry(usize),
    /// It repeats the acknowledged decision at this index.
    Done(usize),
    /// Open attempts must settle first.
    Unsettled,
    /// An earlier batch must be acknowledged first, and no attempt at it is open.
    Blocked,
    Ahead,
    /// It is older than all that the ledger knows, or belongs to an ended transaction.
    Stale,
    /// It has other records than were, or may have been, written under its sequences.
    Contradicts,
}

/// Sequences wrap at 2^31.
pub fn sequence_after(sequence: i32, count: u32) -> i32 {
    sequence.wrapping_add(count as i32) & i32::MAX
}

fn distance(from: i32, to: i32) -> u32 {
    (to.wrapping_sub(from) & i32::MAX) as u32
}

impl Ledgers {
    pub fn get(&mut self, epoch: i16) -> Option<&mut Ledger> {
        self.by_epoch.iter_mut().find(|ledger| ledger.epoch == epoch)
    }

    /// Replaces any ledger of the same epoch.
    pub fn insert(&mut self, ledger: Ledger) {
        self.by_epoch.retain(|other| other.epoch != ledger.epoch);
        if self.by_epoch.len() == EPOCHS_MAX {
            let oldest = self.by_epoch.remove(0);
            self.floor = oldest.epoch.saturating_add(1);
        }
        let at = self.by_epoch.partition_point(|other| other.epoch < ledger.epoch);
        self.by_epoch.insert(at, ledger);
    }

    pub fn retire_below(&mut self, epoch: i16) {
        self.floor = self.floor.max(epoch);
        self.by_epoch.retain(|ledger| ledger.epoch >= epoch);
    }
}

impl Ledger {
    /// A ledger whose first batch is numbered `client`, and `upstream` for the broker.
    pub fn new(mode: Mode, client: Numbering, upstream: Numbering, topic_id: Option<TopicId>) -> Self {
        Self {
            epoch: client.epoch,
            mode,
            topic_id,
            next: client.sequence,
            upstream,
            confirmed_at: None,
            inherited: 0,
            decisions: Vec::new(),
        }
    }

    /// Whether the producer would break if it bypassed the proxy.
    pub fn is_shifted(&self, producer_id: i64) -> bool {
        self.upstream != Numbering { producer_id, epoch: self.epoch, sequence: self.next }
    }

    /// Whether its first batch under a new producer id is still among its decisions.
    pub fn has_just_started_over(&self, producer_id: i64) -> bool {
        self.upstream.producer_id != producer_id
            && self.decisions.first().is_some_and(|first| first.broker_sequence == 0)
    }

    /// Finds the batch's place, rewinding or splitting decisions where that makes one.
    pub fn place(
        &mut self,
        sequence: i32,
        contents: &Contents,
        transaction: Option<Serial>,
        part_id: u64,
        now: Time,
    ) -> Placement {
        if sequence == self.next {
            return self.after_earlier(self.decisions.len(), Placement::New, now);
        }
        let covers = |decision: &Decision| distance(decision.sequence, sequence) < decision.count;
        let Some(at) = self.decisions.iter().position(covers) else {
            return if distance(self.next, sequence) < 1 << 30 { Placement::Ahead } else { Placement::Stale };
        };
        let (decision, rest) = (&self.decisions[at], &self.decisions[at..]);
        let starts_it = decision.sequence == sequence;
        let repeats_it = starts_it && decision.count == contents.count && decision.digest == contents.digest;
        // Drops may rest on the transaction's own records, which its end may have taken away.
        let same_transaction = decision.transaction == transaction;
        if decision.is_acknowledged() {
            return match (repeats_it, same_transaction) {
                (true, true) => Placement::Done(at),
                (true, false) => Placement::Stale,
                (false, _) => Placement::Contradicts,
            };
        }
        let may_be_written = rest.iter().any(|later| later.is_acknowledged() || later.attempts.doubted(now));
        let unsettled = rest.iter().any(|later| later.attempts.are_open(now));
        if repeats_it && same_transaction && (may_be_written || decision.attempts.are_open(now)) {
            return self.after_earlier(at, Placement::Retry(at), now);
        }
        if unsettled {
            return Placement::Unsettled;
        }
        if !may_be_written && starts_it {
            self.next = sequence;
            self.upstream.sequence = decision.broker_sequence;
            if self.inherited > 0 {
                self.inherited = self.inherited.saturating_add(rest.len() as u8);
            }
            self.decisions.truncate(at);
            return self.after_earlier(at, Placement::New, now);
        }
        // Java splits a batch that was too large; the first part keeps its sequence.
        let first_part = decision.verdicts.as_ref().is_some_and(|verdicts| {
            starts_it && contents.readable && verdicts.digests.starts_with(&contents.digests)
        });
        if first_part && same_transaction && self.decisions.len() < DECISIONS_MAX {
            self.split(at, contents.count, part_id);
            return self.after_earlier(at, Placement::Retry(at), now);
        }
        // A batch that starts inside a decision has skipped that decision's first records.
        if starts_it { Placement::Contradicts } else { Placement::Blocked }
    }

    /// `placement`, unless the batch at index `at` has to wait for those before it.
    fn after_earlier(&self, at: usize, placement: Placement, now: Time) -> Placement {
        if self.mode == Mode::Following {
            return placement;
        }
        let confirmed = self.confirmed_at.is_some_and(|at| now < at + CONFIRMATION_LASTS);
        let gap_is_caught = confirmed || !Safeguard::FirstBatchAlone.holds();
        let awaited =
            self.outstanding(at).iter().find(|earlier| !earlier.is_acknowledged() && earlier.kept > 0);
        match awaited {
            _ if gap_is_caught && at < DECISIONS_MAX => placement,
            Some(earlier) if earlier.attempts.are_open(now) => Placement::Unsettled,
            None if at < DECISIONS_MAX => placement,
            _ => Placement::Blocked,
        }
    }

    fn split(&mut self, at: usize, count: u32, rest_id: u64) {
        let whole = self.decisions[at].clone();
        let Some(verdicts) = &whole.verdicts else { return };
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
                // The whole's claims stay apart: one part's acknowledgement says nothing of the other.
                attempts: Attempts { claims: Vec::new(), ..whole.attempts.clone() },
                verdicts: Some(Arc::new(verdicts)),
                ..whole.clone()
            }
        };
        let first = part(!rest_id, 0, count, whole.broker_sequence);
        let rest = part(rest_id, count, whole.count, sequence_after(whole.broker_sequence, first.kept));
        self.decisions.splice(at..=at, [first, rest]);
    }

    /// Records the decision for the batch that comes next, and returns its index.
    pub fn push(
        &mut self,
        id: u64,
        contents: &Contents,
        verdicts: Arc<Verdicts>,
        transaction: Option<Serial>,
    ) -> usize {
        let from = self.outstanding_from(self.decisions.len());
        let forgettable =
            from + self.decisions[from..].iter().take_while(|old| old.is_acknowledged()).count();
        let over = |limit: usize| (self.decisions.len() + 1).saturating_sub(limit);
        self.decisions.drain(..over(DECISIONS_KEPT).min(forgettable).max(over(DECISIONS_MAX)));
        let kept = verdicts.kept(contents.count);
        self.decisions.push(Decision {
            id,
            sequence: self.next,
            count: contents.count,
            broker_sequence: self.upstream.sequence,
            kept,
            digest: contents.digest,
            transaction,
            base_offset: -1,
            attempts: Attempts::default(),
            verdicts: Some(verdicts),
        });
        self.next = sequence_after(self.next, contents.count);
        self.upstream.sequence = sequence_after(self.upstream.sequence, kept);
        self.inherited = self.inherited.saturating_sub(1);
        self.decisions.len() - 1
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

    fn outstanding(&self, at: usize) -> &[Decision] {
        &self.decisions[self.outstanding_from(at)..at]
    }

    /// librdkafka takes a later batch's success as proof of all earlier ones.
    pub fn may_acknowledge_unsent(&self, at: usize) -> bool {
        self.outstanding(at).iter().all(Decision::is_acknowledged) || !Safeguard::AcknowledgeInOrder.holds()
    }

    /// Takes in the broker's acknowledgement of the decision at `at`. That covers those before it,
    /// unless it is `backdated`: their retries are then the broker's to judge. Returns the decisions
    /// that it newly acknowledges, as they were.
    pub fn acknowledge(&mut self, at: usize, base_offset: i64, backdated: bool, now: Time) -> Vec<Decision> {
        let never_written = |earlier: &Decision| {
            !earlier.is_acknowledged()
                && earlier.kept > 0
                && earlier.attempts.open == 0
                && !earlier.attempts.in_doubt
        };
        if self.mode == Mode::Translating && self.outstanding(at).iter().any(never_written) {
            // The broker has accepted a gap, so it had lost its state for this producer.
            self.mode = Mode::Lost;
        }
        // Nothing has kept a followed producer's first batch alone, so there too a gap may go unnoticed.
        let from = if self.mode == Mode::Translating && !backdated { self.outstanding_from(at) } else { at };
        self.confirmed_at = Some(now);
        let decision = &mut self.decisions[at];
        if decision.kept == decision.count {
            decision.base_offset = base_offset;
        }
        self.decisions[from..=at].iter_mut().filter_map(Decision::acknowledge).collect()
    }
}

impl Decision {
    pub fn is_acknowledged(&self) -> bool {
        self.verdicts.is_none()
    }

    /// Whether only another attempt can get it acknowledged.
    pub fn has_failed(&self, now: Time) -> bool {
        !self.is_acknowledged() && !self.attempts.are_open(now)
    }

    /// Returns the decision as it was, unless it was acknowledged already.
    pub fn acknowledge(&mut self) -> Option<Self> {
        let verdicts = Some(self.verdicts.take()?);
        Some(Self { verdicts, attempts: std::mem::take(&mut self.attempts), ..*self })
    }
}

impl Attempts {
    pub fn are_open(&self, now: Time) -> bool {
        self.open > 0 && now < self.open_until
    }

    pub fn doubted(&self, now: Time) -> bool {
        self.in_doubt || (self.open > 0 && now >= self.open_until)
    }

    pub fn begin(&mut self, claim: Option<ClaimId>, until: Time) {
        // If an attempt that is still open has died, these would keep it from ever running out.
        self.in_doubt |= self.open > 0;
        self.open += 1;
        self.open_until = self.open_until.max(until);
        self.claims.extend(claim);
        if self.claims.len() > CLAIMS_MAX {
            // The first may be the only one that holds the batch's identities.
            self.claims.remove(1);
        }
    }

    /// For when whoever made the open attempts is gone.
    pub fn abandon(&mut self) {
        self.in_doubt |= std::mem::take(&mut self.open) > 0;
    }
}

impl Verdicts {
    pub fn kept(&self, count: u32) -> u32 {
        if self.treatment == Treatment::Drop { count - self.duplicates.len() as u32 } else { count }
    }

    pub fn is_duplicate(&self, index: u32) -> bool {
        self.duplicates.binary_search_by_key(&index, |&(index, _)| index).is_ok()
    }

    pub fn indexes(&self) -> impl Iterator<Item = u32> {
        self.duplicates.iter().map(|&(index, _)| index)
    }

    /// Where the client had the record that the broker got at `index`.
    pub fn client_index(&self, index: i32) -> i32 {
        if self.treatment != Treatment::Drop {
            return index;
        }
        self.indexes().fold(index, |index, dropped| index.saturating_add((dropped as i32 <= index).into()))
    }
}
