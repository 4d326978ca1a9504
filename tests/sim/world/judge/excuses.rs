//! Every reason for which the judge lets something go. Each is granted to one record, for a cause
//! that touched that record, and is counted.

use std::time::Duration;

use kdedup::dedup::Time;
use kdedup::rules::Action;

use super::{Judge, NOTICED_WITHIN, PROOF_LASTS, Sent};
use crate::kafka::Cluster;
use crate::kafka::frames::Record;
use crate::world::client::habits::Delivery;

/// The shortest `producer_idle` that a host sets.
const PRODUCER_IDLE: Duration = Duration::from_secs(100);

/// For so many batches a new ledger takes any stray for its producer's latest.
const NEW_LEDGER_BATCHES: usize = 16;

macro_rules! excuses {
    ($($(#[$doc:meta])* $name:ident,)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Excuse { $($(#[$doc])* $name,)* }

        impl Excuse {
            pub const ALL: &[Self] = &[$(Self::$name,)*];
        }
    };
}

excuses! {
    // The same client suffers these with no proxy.
    /// The client used a sequence again that may have been written.
    SequenceReused,
    /// The client gave a batch up, and left a gap in its sequences.
    SequenceSkipped,
    /// The client sent the record again under a new epoch.
    Renumbered,
    /// A leader with no state for the producer took a sequence on trust.
    SequenceOnTrust,
    /// A late copy of an old batch told the leader which sequence to expect, or joined the next transaction.
    StrayBatch,
    /// A transaction's batch from beyond the wrap of sequences came first, and the leader took it for the lowest.
    SequenceWrapped,
    /// The retry is older than the five batches that a leader remembers.
    RetryForgotten,
    /// An unanswered EndTxn request of version 1 may have ended the next transaction.
    StrayEndTxn,
    /// A request reached the broker when its connection had long been closed, or its window lost since.
    /// It could as well have come later still, and overwritten the record.
    StrayRequest,
    /// The client did not ask for replication, and the leader lost the batch.
    LeaderOnly,

    // The promises name these as their bounds.
    /// The proxy lost the producer's ledger, or had none yet.
    LedgerLost,
    /// The topic was created again within the time for which the proxy goes by its id.
    TopicReplaced,
    /// The twin reached a topic that was created again before the proxy had noticed, and the log is not read.
    TopicUnnoticed,
    /// The key's last record was already under way when the rule came.
    SentBeforeTheRule,
    /// The shared store failed at the twin's commit.
    CommitMissed,
    /// The key's last record, or its first copy, bypassed the proxy, and no round of the follower had ended since.
    BypassUnread,
    /// Under `any`, the key's last record had no twin in the window, so it looked new.
    LookedNew,
    /// Under `any`, the key's last record is a value without an identity.
    NoIdentity,
    /// Under `any`, the identity does not tell two keys apart.
    SharedIdentity,
}

/// How often each was granted.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Excused([u64; Excuse::ALL.len()]);

impl Excused {
    pub fn grant(&mut self, excuse: Excuse) {
        self.0[excuse as usize] += 1;
    }
}

impl std::ops::AddAssign for Excused {
    fn add_assign(&mut self, other: Self) {
        self.0.iter_mut().zip(other.0).for_each(|(sum, count)| *sum += count);
    }
}

impl std::fmt::Debug for Excused {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_map().entries(Excuse::ALL.iter().zip(self.0)).finish()
    }
}

impl Excuse {
    pub fn when(self, cause: bool) -> Option<Self> {
        cause.then_some(self)
    }
}

impl Judge {
    /// Trouble with a producer's sequences is over once so many batches that it sent afterwards have
    /// been acknowledged on that partition. Only what has happened since this time can touch `send`.
    pub(super) fn untroubled_at(&self, send: &Sent, batches: usize) -> Time {
        let through = self.sends.iter().rev().filter(|other| {
            other.batch == other.event.record.send
                && other.shares_lane(send)
                && other.acknowledged.is_some_and(|at| at.time < send.first_sent.time)
        });
        through.map(|other| other.first_sent.time).nth(batches - 1).unwrap_or(self.runs[send.run])
    }

    /// Whether the proxy may have had to begin a ledger in the middle of the producer's sequences.
    /// It is then as blind as a broker with no state, and takes the first batch that it sees.
    pub(super) fn ledger_lost(&self, send: &Sent, now: Time) -> bool {
        self.ledger_lost_within(1, send, now)
    }

    /// As `ledger_lost`, at this batch or at one of those just before.
    pub(super) fn ledger_lost_within(&self, batches: usize, send: &Sent, now: Time) -> bool {
        let (topic, mut since) = (&self.topics[send.event.place.topic], self.untroubled_at(send, batches));
        if send.delivery == Delivery::Transactional {
            // It cannot be given another id, so the trouble lasts for its epoch.
            let before = |other: &&Sent| {
                other.run == send.run && (0..send.numbering.epoch).contains(&other.numbering.epoch)
            };
            let began = self.sends.iter().filter(before).map(|other| other.first_sent.time).max();
            since = since.min(began.unwrap_or(self.runs[send.run]));
        }
        let changes = topic.rules.windows(2).filter(|pair| pair[0].1 != pair[1].1).map(|pair| &pair[1].0);
        // A ledger ends with its topic, once that is noticed.
        let changes = changes.chain(topic.met.iter().map(|met| &met.0));
        let mut losses = changes.chain(&self.ledger_losses).chain(&self.store_failed);
        losses.any(|at| (since..=now + NOTICED_WITHIN).contains(at))
            || topic.deleted.iter().any(|at| (since - PROOF_LASTS..=now).contains(at))
            || (self.long_silences && since + PRODUCER_IDLE <= now)
            // Its parts cannot be recognised if a batch that could not be read is split.
            || (send.may_be_unreadable && send.attempts > 1)
    }

    /// Whether its client has given up a batch on that partition, for which the proxy begins a new ledger.
    pub(super) fn lane_was_skipped(&self, send: &Sent, now: Time) -> bool {
        let span = self.untroubled_at(send, NEW_LEDGER_BATCHES)..=now;
        let is_given_up = |other: &&Sent| other.attempts > 0 && other.acknowledged.is_none();
        let mut given_up = self.sends.iter().filter(is_given_up);
        given_up.any(|other| other.shares_lane(send) && span.contains(&other.last_sent))
    }

    /// Kafka itself reorders batches, and lets librdkafka lose them, where a leader takes a sequence
    /// on trust. A dropping rule prevents that, unless the topic is deleted under it.
    pub(super) fn taken_on_trust(&self, send: &Sent, cluster: &Cluster) -> bool {
        let (topic, since) = (&self.topics[send.event.place.topic], self.untroubled_at(send, 1));
        let trusted =
            |&(at, record): &(Time, Record)| at >= since && self.sends[record.send].shares_lane(send);
        let unguarded =
            topic.in_force(self.runs[send.run], cluster.now).any(|rule| rule.1 != Some(Action::Drop));
        cluster.unchecked.iter().any(trusted) && (unguarded || topic.deleted.iter().any(|&at| at >= since))
    }

    /// Whether the broker took the record for another because its client used a sequence twice.
    pub(super) fn swallowed_by_its_own_fault(&self, send: &Sent, cluster: &Cluster) -> bool {
        send.reused && cluster.swallowed.contains(&(send.numbering, send.event.record.send))
    }

    /// A commit goes ahead without the store. Its records then share the fate of the next transaction's.
    pub(super) fn commit_was_missed(&self, send: &Sent) -> bool {
        let ending = send.last_sent..=send.settled_by() + NOTICED_WITHIN;
        send.delivery == Delivery::Transactional && self.store_failed.iter().any(|at| ending.contains(at))
    }

    /// New records go by a deleted topic's window until one has a twin. Only the log could bring them over.
    pub(super) fn came_before_its_window(&self, send: &Sent) -> bool {
        let topic = &self.topics[send.event.place.topic];
        // After a `forget` that did not get the log's ends, the log brings nothing back.
        (!self.reads_log || topic.forgotten_blind.iter().any(|&at| at <= send.first_sent.time))
            && topic.deleted.iter().any(|&at| at <= send.settled_by())
            && topic.met.iter().skip(1).any(|met| met.0 >= send.first_sent.time)
    }

    /// Whether the proxy may have taken the record for one of the topic that went before.
    pub(super) fn met_a_replaced_topic(&self, send: &Sent) -> bool {
        let deleted = &self.topics[send.event.place.topic].deleted;
        deleted.iter().any(|&at| send.first_sent.time <= at + PROOF_LASTS && at <= send.settled_by())
    }
}
