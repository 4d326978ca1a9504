//! Holds what clients are told against the model's log. It knows nothing of how the proxy decides.

mod duplicates;
mod twins;

use std::ops::Range;
use std::time::Duration;

use kdedup::dedup::Time;
use kdedup::rules::{Action, Scope, WindowFrom};
use kdedup::wire::batch::Numbering;

use super::client::habits::Delivery;
use super::plan::Plan;
use crate::kafka::code::{INVALID_PRODUCER_EPOCH, OUT_OF_ORDER_SEQUENCE_NUMBER, UNKNOWN_PRODUCER_ID};
use crate::kafka::frames::Record;
use crate::kafka::partition::{BATCHES_REMEMBERED, Partition};
use crate::kafka::{Cluster, Entry, Fate, Place, Producer, TOPICS};

/// How long the proxy may go by a topic's id, or by a client's right to write it.
pub const PROOF_LASTS: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Promise {
    NoLoss,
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
    /// The proxy may have lost track of producers.
    pub ledgers_lost: bool,
    /// Since when a client has been denied a topic.
    pub denials: Vec<(usize, usize, Time)>,
    /// Whether anything has gone wrong that can cost a write without acknowledgements.
    pub disturbed: bool,
    /// Times just after a call to the store has failed.
    pub store_failed: Vec<Time>,
    pub dropped: u64,
    sends: Vec<Sent>,
    batches: Vec<Range<usize>>,
    runs: usize,
    scope: Scope,
    window_from: WindowFrom,
}

/// What has happened to a topic and its window.
#[derive(Default)]
pub struct History {
    /// Its rule from each time on.
    pub rules: Vec<(Time, Option<Action>, Duration)>,
    pub forgotten: Vec<Time>,
    /// When each incarnation ended.
    pub deleted: Vec<Time>,
    /// Times across which the window is not expected to remember.
    pub lapses: Vec<Range<Time>>,
}

/// One record, as its application handed it over.
struct Sent {
    record: Record,
    client: usize,
    run: usize,
    batch: usize,
    place: Place,
    delivery: Delivery,
    numbering: Numbering,
    attempts: u32,
    first_sent: Time,
    acknowledged: bool,
    /// When the client heard that it is in the log for good.
    delivered_at: Option<Time>,
    aborted: bool,
    /// Its client gave it other sequences, so Kafka itself may write it twice.
    renumbered: bool,
    /// Its client did something that can cost it with no proxy at all.
    reckless: bool,
}

impl Judge {
    pub fn new(plan: &Plan) -> Self {
        let history = |action| History { rules: vec![(Time(0), action, plan.window)], ..History::default() };
        Self {
            verdict: None,
            topics: plan.actions.map(history),
            ledgers_lost: plan.low_decompression_limit || plan.long_silences,
            denials: Vec::new(),
            disturbed: false,
            store_failed: Vec::new(),
            dropped: 0,
            sends: Vec::new(),
            batches: Vec::new(),
            runs: 0,
            scope: plan.scope,
            window_from: plan.window_from,
        }
    }

    pub fn broken(&mut self, promise: Promise, how: String) {
        note!("BROKEN {promise:?}: {how}");
        self.verdict.get_or_insert(Broken { promise, how });
    }

    pub fn next_run(&mut self) -> usize {
        self.runs += 1;
        self.runs
    }

    pub fn recent_batch(&self, age: usize) -> Option<(Place, Vec<Record>)> {
        let sends = &self.sends[self.batches.iter().nth_back(age)?.clone()];
        Some((sends[0].place, sends.iter().map(|send| send.record).collect()))
    }

    /// Returns the records, each with a name of its own.
    pub fn sending(
        &mut self,
        (client, run): (usize, usize),
        delivery: Delivery,
        place: Place,
        contents: &[Record],
    ) -> Vec<Record> {
        let first = self.sends.len();
        let records: Vec<_> =
            (first..).zip(contents).map(|(send, &record)| Record { send, ..record }).collect();
        self.sends.extend(records.iter().map(|&record| Sent {
            record,
            client,
            run,
            batch: self.batches.len(),
            place,
            delivery,
            numbering: Numbering::NONE,
            attempts: 0,
            first_sent: Time(u64::MAX),
            acknowledged: false,
            delivered_at: None,
            aborted: false,
            renumbered: false,
            reckless: false,
        }));
        self.batches.push(first..self.sends.len());
        records
    }

    pub fn sent(&mut self, records: &[Record], numbering: Numbering, reckless: bool, now: Time) {
        for record in records {
            // Nobody can tell a batch that reuses a sequence for the same contents from a retry.
            let place = self.sends[record.send].place;
            let alike = self.sends.iter().filter(|other| {
                reckless
                    && numbering.producer_id >= 0
                    && (other.numbering, other.place) == (numbering, place)
                    && (other.record.key, other.record.value) == (record.key, record.value)
            });
            let first_sent = alike.map(|other| other.first_sent).fold(now, Time::min);
            let send = &mut self.sends[record.send];
            (send.numbering, send.first_sent) = (numbering, send.first_sent.min(first_sent));
            send.attempts += 1;
            send.reckless |= reckless;
        }
    }

    /// Whether the proxy may have had to begin a ledger in the middle of a producer's sequences.
    /// It is then as blind as a broker with no state, and takes the first batch that it sees.
    pub fn may_start_over(&self, place: Place) -> bool {
        let topic = &self.topics[place.topic];
        self.ledgers_lost || topic.rules.len() > 1 || !topic.deleted.is_empty()
    }

    pub fn unordered(&mut self, records: &[Record]) {
        records.iter().for_each(|record| self.sends[record.send].reckless = true);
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
        for (index, record) in (0..).zip(records) {
            self.sends[record.send].acknowledged = true;
            if let Some(offset) = base_offset.map(|base| base + index).filter(|&offset| offset >= 0) {
                self.check_offset(record.send, offset, cluster);
            }
            self.check_authorized(record.send);
            self.check_order(record.send, cluster);
            if self.sends[record.send].delivery != Delivery::Transactional {
                self.check_kept(record.send, cluster);
                self.sends[record.send].delivered_at = Some(now);
            }
        }
    }

    /// `torn` if a stray EndTxn request may have split the transaction, as it can under version 1.
    pub fn ended(&mut self, sends: &[usize], commit: bool, torn: bool, cluster: &Cluster, now: Time) {
        for &send in sends {
            self.sends[send].reckless |= torn;
            self.sends[send].aborted = !commit;
            if commit {
                self.check_kept(send, cluster);
            }
        }
        sends.iter().filter(|_| commit).for_each(|&send| self.sends[send].delivered_at = Some(now));
    }

    /// An error that ends a producer or its transaction, although its client did nothing wrong.
    pub fn producer_failed(&mut self, error: i16, batch: Numbering, place: Place, cluster: &Cluster) {
        let topic = &self.topics[place.topic];
        let producer = (batch.producer_id, batch.epoch);
        let transactional = cluster.transactionals.iter().find(|known| known.producer.0 == producer.0);
        let Partition { openings, batches: stored, .. } =
            &cluster.topics[place.topic].partitions[place.partition];
        let opened_by_a_stray_retry = stored.iter().any(|stored| {
            stored.numbering.producer_id == batch.producer_id && openings.contains(&stored.numbering)
        });
        // With no dropping rule a retry is the broker's to recognise, and it remembers five batches.
        let since = stored.iter().skip_while(|stored| stored.numbering != batch);
        let outran_the_broker =
            since.filter(|later| later.numbering.producer_id == batch.producer_id).count()
                > BATCHES_REMEMBERED
                && topic.rules.iter().any(|rule| rule.1 != Some(Action::Drop));
        // A topic that is created again takes the producer's sequence from whatever arrives first.
        let first = stored
            .iter()
            .find(|stored| stored.numbering.producer_id == batch.producer_id && !stored.entries.is_empty());
        let began_with_a_stray = first.zip(topic.deleted.last()).is_some_and(|(first, &deleted)| {
            self.sends[cluster.entries[first.entries.start].record.send].first_sent <= deleted
        });
        let explained = match error {
            OUT_OF_ORDER_SEQUENCE_NUMBER if self.broker_lost_track(place, cluster) => true,
            OUT_OF_ORDER_SEQUENCE_NUMBER
                if opened_by_a_stray_retry || outran_the_broker || began_with_a_stray =>
            {
                true
            }
            OUT_OF_ORDER_SEQUENCE_NUMBER | UNKNOWN_PRODUCER_ID => {
                transactional.is_some() && (self.ledgers_lost || !topic.deleted.is_empty())
            }
            INVALID_PRODUCER_EPOCH => transactional.is_some_and(|known| known.producer != producer),
            _ => false,
        };
        if !explained {
            self.broken(Promise::NoWeakerThanKafka, format!("{batch:?} gets error {error} for no reason"));
        }
    }

    pub fn commit_failed(&mut self, error: i16, producer: Producer, client: usize, cluster: &Cluster) {
        let fenced = cluster.transactionals.iter().all(|known| known.producer != producer);
        if !fenced && !self.ledgers_lost && self.denials.iter().all(|denial| denial.0 != client) {
            self.broken(Promise::NoWeakerThanKafka, format!("the commit of {producer:?} fails with {error}"));
        }
    }

    /// Kafka itself reorders batches, and lets librdkafka lose them, where a leader takes a sequence
    /// on trust. A dropping rule prevents that, unless the topic is deleted under it.
    fn broker_lost_track(&self, place: Place, cluster: &Cluster) -> bool {
        let topic = &self.topics[place.topic];
        let always_dropped = topic.rules.iter().all(|rule| rule.1 == Some(Action::Drop));
        cluster.unchecked.contains(&place) && (!always_dropped || !topic.deleted.is_empty())
    }

    /// Whether the broker took the record for another because its client used a sequence twice.
    fn swallowed_by_its_own_fault(&self, send: &Sent, cluster: &Cluster) -> bool {
        let own = |&(numbering, record): &(Numbering, Record)| {
            record.send == send.record.send && numbering == send.numbering
        };
        send.reckless && cluster.swallowed.iter().any(own)
    }

    /// Whether the entry is this record. Nobody can tell a batch that reuses a sequence for the
    /// same contents from a retry.
    fn is_copy(&self, entry: &Entry, send: &Sent) -> bool {
        let same = || (entry.record.key, entry.record.value) == (send.record.key, send.record.value);
        entry.record.send == send.record.send
            || (send.reckless && same() && self.sends[entry.record.send].run == send.run)
    }

    fn check_offset(&mut self, send: usize, offset: i64, cluster: &Cluster) {
        let send = &self.sends[send];
        let holds = cluster.entries.iter().any(|entry| entry.offset == offset && self.is_copy(entry, send));
        if !holds && !self.swallowed_by_its_own_fault(send, cluster) {
            self.broken(Promise::NoFalseOffset, format!("{:?} is not at offset {offset}", send.record));
        }
    }

    fn check_authorized(&mut self, send: usize) {
        let send = &self.sends[send];
        let denied = |&(client, topic, since): &(usize, usize, Time)| {
            (client, topic) == (send.client, send.place.topic) && since + PROOF_LASTS < send.first_sent
        };
        if self.denials.iter().any(denied) {
            self.broken(
                Promise::NoWeakerThanKafka,
                format!("{:?} is acknowledged against an ACL", send.record),
            );
        }
    }

    /// An idempotent producer's acknowledged records first appear in the order of sending.
    fn check_order(&mut self, send: usize, cluster: &Cluster) {
        let ours = &self.sends[send];
        let kept = |entry: &&Entry| entry.fate != Fate::Truncated;
        let Some(first) = cluster.entries.iter().position(|entry| entry.record.send == send && kept(&entry))
        else {
            return;
        };
        let overtakes = |entry: &&Entry| {
            let other = &self.sends[entry.record.send];
            entry.record.send > send
                && (other.run, other.place) == (ours.run, ours.place)
                && entry.incarnation == cluster.entries[first].incarnation
        };
        // Decided a second time, a record may pass that was dropped the first time, in its turn.
        let had_twin = |entry: &Entry| self.are_twins(&self.sends[entry.record.send], ours);
        let decided_again = ours.renumbered || (ours.attempts > 1 && self.may_start_over(ours.place));
        let excused = ours.reckless
            || self.broker_lost_track(ours.place, cluster)
            || (decided_again && cluster.entries[..first].iter().any(had_twin));
        if ours.delivery.is_numbered()
            && !excused
            && let Some(later) = cluster.entries[..first].iter().filter(kept).find(overtakes)
        {
            self.broken(
                Promise::NoWeakerThanKafka,
                format!("{:?} has overtaken {:?}", later.record, ours.record),
            );
        }
    }
}
