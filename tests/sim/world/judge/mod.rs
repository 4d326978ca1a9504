//! Holds what clients are told against the model's log. It knows nothing of how the proxy decides.
//!
//! This file takes note of what happens. `model` says what is right, and each promise is checked in
//! a file of its own.

mod bypass;
mod counters;
mod duplicates;
mod excuses;
mod history;
mod kafka;
mod loss;
pub mod model;
mod tables;

use std::ops::Range;
use std::time::Duration;

use kdedup::dedup::Time;
use kdedup::report::Report;
use kdedup::rules::WindowFrom;
use kdedup::wire::batch::Numbering;

use self::bypass::Bypass;
use self::counters::Counters;
use self::excuses::Excuse;
pub use self::excuses::Excused;
pub use self::history::History;
pub use self::kafka::Amiss;
use self::model::Event;
use super::client::habits::Delivery;
use super::plan::Plan;
use crate::kafka::frames::Record;
use crate::kafka::{Cluster, Entry, TOPICS, sequence_after};

/// How long the proxy may go by a topic's id, or by a client's right to write it.
pub const PROOF_LASTS: Duration = Duration::from_secs(1);
/// Two rounds of upkeep, which is when hosts report failed calls and evictions are counted.
const NOTICED_WITHIN: Duration = Duration::from_millis(200);
/// For so long the proxy expects that a request may still reach its broker.
const STRAYS_EXPECTED_FOR: Duration = Duration::from_secs(30);
/// How long after its last sending the proxy may still wonder what became of a record: a stall on
/// each leg, the transaction's timeout, and the wait for a retry.
const DOUBT_LASTS: Duration = Duration::from_secs(120);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Promise {
    NoLoss,
    TablesStayRight,
    NoWeakerThanKafka,
    NoWayRound,
    NoFalseOffset,
    OncePerWindow,
    Bounded,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Broken {
    pub promise: Promise,
    pub how: String,
}

pub struct Judge {
    pub verdict: Option<Broken>,
    pub topics: [History; TOPICS.len()],
    /// Set when the proxy may have lost track of producers. The judge notes the time, and clears it.
    pub ledgers_lost: bool,
    /// Since when a client has been denied a topic.
    pub denials: Vec<(usize, usize, Time)>,
    /// Whether anything has gone wrong that can cost a write without acknowledgements.
    pub disturbed: bool,
    /// Times just after a call to the store has failed.
    pub store_failed: Vec<Time>,
    /// When it refused a call that had outlived its claim's lease or its rule. That explains counts, and excuses nothing.
    pub store_refused: Vec<Time>,
    /// Times at which a replica had not been heard from.
    pub replica_silent: Vec<Time>,
    /// Times at which the follower of a window was behind.
    pub behind: Vec<Time>,
    /// Times just after a slice was read wrong. That explains counts, and excuses nothing.
    pub disk_failed: Vec<Time>,
    /// Memory or disk is tight, or a slice has been lost.
    pub may_evict: bool,
    /// When a process was killed.
    pub kills: Vec<Time>,
    /// When claims were read back from a journal or a store, and whether its end may have been lost.
    pub recoveries: Vec<(Time, bool)>,
    /// Entries that were appended after their connection had closed, and when it had.
    pub strays: Vec<(Range<usize>, Time)>,
    pub dropped: u64,
    pub excused: Excused,
    sends: Vec<Sent>,
    /// When each run of an application began.
    runs: Vec<Time>,
    ledger_losses: Vec<Time>,
    /// What is broken unless that record's ledger was lost by then, which a host may tell later.
    unless_ledger_lost: Vec<(usize, Time, Broken)>,
    counters: Counters,
    window_from: WindowFrom,
    long_silences: bool,
    reads_log: bool,
    follows: bool,
}

/// One record, as its application handed it over.
struct Sent {
    event: Event,
    client: usize,
    run: usize,
    /// The first record of the batch that it was last sent in.
    batch: usize,
    delivery: Delivery,
    numbering: Numbering,
    attempts: u32,
    first_sent: Moment,
    last_sent: Time,
    acknowledged: Option<Moment>,
    /// When the client heard that it is in the log for good.
    delivered_at: Option<Time>,
    /// It, or a twin that may stand for it, has been found in the log.
    kept: bool,
    aborted_at: Option<Time>,
    may_be_unreadable: bool,
    /// An attempt got an error, which librdkafka may have taken for a success later.
    failed: bool,
    /// Its client gave it other sequences, so Kafka itself may write it twice.
    renumbered: bool,
    /// Its sequences may have been written with other records.
    reused: bool,
    /// A stray EndTxn request may have split its transaction, as it can under version 1.
    torn: bool,
    /// Its client had batches at two leaders, or a gap among its unacknowledged ones.
    scattered: bool,
    /// The proxy may have missed the end of its transaction.
    end_missed: bool,
    bypass: Option<Bypass>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Moment {
    time: Time,
    /// How many entries the cluster had.
    position: usize,
}

/// What a client knows as it sends a batch.
pub struct Attempt {
    pub numbering: Numbering,
    pub reused: bool,
    pub torn: bool,
    pub may_be_unreadable: bool,
}

impl Sent {
    fn shares_lane(&self, other: &Self) -> bool {
        (self.run, self.event.place) == (other.run, other.event.place)
    }

    fn has_ended(&self) -> bool {
        self.delivered_at.or(self.aborted_at).is_some()
    }

    /// Whether its only attempt was acknowledged, and its transaction ended as the client asked.
    fn went_smoothly(&self) -> bool {
        self.attempts == 1
            && self.acknowledged.is_some()
            && self.has_ended()
            && !self.failed
            && !self.reused
            && !self.torn
            && !self.end_missed
    }

    /// From then on no copy of it is under way, and the proxy has no more to learn about it.
    fn settled_by(&self) -> Time {
        match self.delivered_at.or(self.aborted_at) {
            Some(at) if self.went_smoothly() => at,
            at => at.unwrap_or_default().max(self.last_sent) + DOUBT_LASTS,
        }
    }
}

impl Judge {
    pub fn new(plan: &Plan, report: &Report) -> Self {
        Self {
            verdict: None,
            topics: plan.actions.map(|action| History::new(action, plan.terms)),
            ledgers_lost: false,
            denials: Vec::new(),
            disturbed: false,
            store_failed: Vec::new(),
            store_refused: Vec::new(),
            replica_silent: Vec::new(),
            behind: Vec::new(),
            disk_failed: Vec::new(),
            may_evict: plan.tight_memory,
            kills: Vec::new(),
            recoveries: Vec::new(),
            strays: Vec::new(),
            dropped: 0,
            excused: Excused::default(),
            sends: Vec::new(),
            runs: Vec::new(),
            ledger_losses: Vec::new(),
            unless_ledger_lost: Vec::new(),
            counters: Counters::new(report),
            window_from: plan.window_from,
            long_silences: plan.long_silences,
            reads_log: plan.reads_log,
            follows: plan.follows,
        }
    }

    pub fn broken(&mut self, promise: Promise, how: String) {
        note!("BROKEN {promise:?}: {how}");
        self.verdict.get_or_insert(Broken { promise, how });
    }

    fn broken_unless(&mut self, excuse: Option<Excuse>, promise: Promise, how: String) {
        let Some(excuse) = excuse else { return self.broken(promise, how) };
        note!("excused as {excuse:?}: {how}");
        self.excused.grant(excuse);
    }

    /// Follows whatever may have moved a counter or lost a ledger.
    pub fn observe(&mut self, now: Time) {
        self.counters.read(now);
        if std::mem::take(&mut self.ledgers_lost) {
            self.ledger_losses.push(now);
        }
    }

    pub fn next_run(&mut self, now: Time) -> usize {
        self.runs.push(now);
        self.runs.len() - 1
    }

    /// Returns the records, each with a name of its own.
    pub fn sending(
        &mut self,
        (client, run): (usize, usize),
        delivery: Delivery,
        events: &[Event],
    ) -> Vec<Record> {
        let first = self.sends.len();
        self.sends.extend((first..).zip(events).map(|(send, &event)| Sent {
            event: Event { record: Record { send, ..event.record }, ..event },
            client,
            run,
            batch: first,
            delivery,
            numbering: Numbering::NONE,
            attempts: 0,
            first_sent: Moment { time: Time(u64::MAX), position: usize::MAX },
            last_sent: Time(0),
            acknowledged: None,
            delivered_at: None,
            kept: false,
            aborted_at: None,
            may_be_unreadable: false,
            failed: false,
            renumbered: false,
            reused: false,
            torn: false,
            scattered: false,
            end_missed: false,
            bypass: None,
        }));
        self.sends[first..].iter().map(|send| send.event.record).collect()
    }

    pub fn sent(&mut self, records: &[Record], attempt: Attempt, cluster: &Cluster, now: Time) {
        let moment = Moment { time: now, position: cluster.entries.len() };
        let numbering_of =
            |batch: Numbering, index| Numbering { sequence: sequence_after(batch.sequence, index), ..batch };
        for (index, record) in records.iter().enumerate() {
            // Nobody can tell a batch that reuses a sequence for the same contents from a retry.
            let alike = self.sends.iter().filter(|other| {
                attempt.reused
                    && other.attempts > 0
                    && numbering_of(other.numbering, other.event.record.send - other.batch)
                        == numbering_of(attempt.numbering, index)
                    && other.shares_lane(&self.sends[record.send])
                    && other.event.record.has_contents_of(record)
            });
            let first_sent = alike.map(|other| other.first_sent).fold(moment, Moment::min);
            let send = &mut self.sends[record.send];
            (send.first_sent, send.last_sent) = (send.first_sent.min(first_sent), now);
            (send.numbering, send.batch) = (attempt.numbering, records[0].send);
            send.attempts += 1;
            send.reused |= attempt.reused;
            send.torn |= attempt.torn;
            send.may_be_unreadable |= attempt.may_be_unreadable;
        }
    }

    pub fn failed(&mut self, records: &[Record]) {
        records.iter().for_each(|record| self.sends[record.send].failed = true);
    }

    pub fn scattered(&mut self, records: &[Record]) {
        records.iter().for_each(|record| self.sends[record.send].scattered = true);
    }

    pub fn renumbered(&mut self, records: &[Record]) {
        records.iter().for_each(|record| self.sends[record.send].renumbered = true);
    }

    /// `base_offset` is `None` if the client shows the application no offsets.
    pub fn acknowledged(
        &mut self,
        records: &[Record],
        base_offset: Option<i64>,
        cluster: &Cluster,
        now: Time,
    ) {
        for (index, &Record { send, .. }) in (0..).zip(records) {
            self.sends[send].acknowledged = Some(Moment { time: now, position: cluster.entries.len() });
            if let Some(offset) = base_offset.map(|base| base + index).filter(|&offset| offset >= 0) {
                self.check_offset(send, offset, cluster);
            }
            self.check_authorized(send);
            self.check_order(send, cluster, now);
            if self.sends[send].delivery != Delivery::Transactional {
                self.check_kept(send, cluster);
                self.sends[send].delivered_at = Some(now);
            }
        }
    }

    pub fn ended(&mut self, sends: &[usize], commit: bool, torn: bool, cluster: &Cluster, now: Time) {
        for &send in sends {
            self.sends[send].torn |= torn;
            self.sends[send].aborted_at = (!commit).then_some(now);
            if commit {
                self.check_kept(send, cluster);
            }
        }
        sends.iter().filter(|_| commit).for_each(|&send| self.sends[send].delivered_at = Some(now));
    }

    /// Judges what needs the whole run. Returns how many duplicates have passed.
    pub fn conclude(&mut self, cluster: &Cluster) -> u64 {
        for send in 0..self.sends.len() {
            if self.sends[send].delivery.acks() == 0 && !self.disturbed {
                self.check_kept(send, cluster);
            }
        }
        for at in 0..self.sends.len() {
            let send = &self.sends[at];
            self.sends[at].end_missed = send.delivery == Delivery::Transactional
                && send.delivered_at.or(send.aborted_at).is_some_and(|ended| self.ledger_lost(send, ended));
        }
        self.check_tables(cluster);
        self.check_aborts_and_retries(cluster);
        for (send, at, Broken { promise, how }) in std::mem::take(&mut self.unless_ledger_lost) {
            self.broken_unless(
                Excuse::LedgerLost.when(self.ledger_lost(&self.sends[send], at)),
                promise,
                how,
            );
        }
        self.check_duplicates(cluster)
    }

    fn send_of(&self, entry: &Entry) -> &Sent {
        &self.sends[entry.record.send]
    }

    /// Whether the entry is this record, or cannot be told from it.
    fn is_copy(&self, entry: &Entry, send: &Sent) -> bool {
        entry.record.send == send.event.record.send
            || (send.reused
                && entry.record.has_contents_of(&send.event.record)
                && self.send_of(entry).shares_lane(send)
                && entry.appended_at >= send.first_sent.time)
    }
}
