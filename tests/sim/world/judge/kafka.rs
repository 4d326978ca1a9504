//! No weaker than Kafka, and no false offset.

use kdedup::dedup::Time;
use kdedup::rules::Action;

use super::{Broken, Excuse, Judge, PROOF_LASTS, Promise};
use crate::kafka::code::{INVALID_PRODUCER_EPOCH, OUT_OF_ORDER_SEQUENCE_NUMBER, UNKNOWN_PRODUCER_ID};
use crate::kafka::frames::Record;
use crate::kafka::partition::{BATCHES_REMEMBERED, Partition};
use crate::kafka::{Cluster, Entry, Fate, Producer};
use crate::world::client::habits::{Delivery, backdates};

/// What a client knows to be amiss on a partition when a batch fails.
pub struct Amiss {
    pub skipped: bool,
    pub reused: bool,
    pub torn: bool,
}

impl Judge {
    /// An error that ends a producer or its transaction.
    pub fn producer_failed(&mut self, error: i16, first: Record, amiss: Amiss, cluster: &Cluster, now: Time) {
        let send = &self.sends[first.send];
        let (batch, transactional) = (send.numbering, send.delivery == Delivery::Transactional);
        let fenced =
            cluster.transactionals.iter().all(|known| known.producer != (batch.producer_id, batch.epoch));
        if error == INVALID_PRODUCER_EPOCH && transactional && fenced {
            return;
        }
        let excuse = match error {
            _ if amiss.skipped => Some(Excuse::SequenceSkipped),
            _ if amiss.reused => Some(Excuse::SequenceReused),
            _ if amiss.torn => Some(Excuse::StrayEndTxn),
            OUT_OF_ORDER_SEQUENCE_NUMBER => self.out_of_order_anyway(first.send, cluster, now),
            _ => None,
        };
        let needs_ledger = matches!(error, OUT_OF_ORDER_SEQUENCE_NUMBER | UNKNOWN_PRODUCER_ID)
            && (transactional || send.scattered);
        self.weaker(
            first.send,
            excuse,
            needs_ledger,
            now,
            format!("{batch:?} gets error {error} for no reason"),
        );
    }

    /// Why the broker would have found the batch out of order with no proxy.
    fn out_of_order_anyway(&self, send: usize, cluster: &Cluster, now: Time) -> Option<Excuse> {
        let send = &self.sends[send];
        let (place, batch) = (send.event.place, send.numbering);
        let topic = &self.topics[place.topic];
        let Partition { openings, batches, .. } = &cluster.topics[place.topic].partitions[place.partition];
        let own = || batches.iter().filter(|stored| stored.numbering.producer_id == batch.producer_id);
        let opened_by_a_stray = own().any(|stored| openings.contains(&stored.numbering));
        // The client must itself have sent a batch that lies so far ahead.
        let sent_since = self.sends[send.batch..].iter().filter(|it| it.shares_lane(send) && it.attempts > 0);
        let is_locked_out = cluster.locked_out.iter().any(|&(at, first, ahead)| {
            self.sends[first].batch == send.batch
                && at >= send.last_sent
                && ahead < sent_since.clone().count()
        });
        // A topic that is created again takes the producer's sequence from whatever arrives first.
        // It may have been created once more before the client heard.
        let began_with_a_stray = topic.deleted.iter().enumerate().any(|(ended, &deleted)| {
            let next_ended = topic.deleted.get(ended + 1);
            let is_own = |entry: &&Entry| {
                (entry.place, entry.incarnation, entry.producer_id) == (place, ended + 1, batch.producer_id)
            };
            next_ended.is_none_or(|&at| at >= send.last_sent)
                && cluster.entries.iter().find(is_own).is_some_and(|first| {
                    self.send_of(first).first_sent.time <= deleted
                        && first.appended_at >= self.untroubled_at(send, 1)
                })
        });
        // A retry is the broker's to recognise with no dropping rule, and where it may have expired the producer.
        let forgotten = own().skip_while(|stored| stored.numbering != batch).count() > BATCHES_REMEMBERED
            && (backdates(batch.producer_id)
                || topic.in_force(send.first_sent.time, now).any(|rule| rule.1 != Some(Action::Drop)));
        Excuse::SequenceOnTrust
            .when(self.taken_on_trust(send, cluster))
            .or(Excuse::StrayBatch.when(opened_by_a_stray || began_with_a_stray))
            .or(Excuse::SequenceWrapped.when(is_locked_out))
            .or(Excuse::RetryForgotten.when(forgotten))
    }

    pub fn commit_failed(
        &mut self,
        error: i16,
        producer: Producer,
        sends: &[usize],
        torn: bool,
        cluster: &Cluster,
    ) {
        let fenced = cluster.transactionals.iter().all(|known| known.producer != producer);
        let denied = sends.iter().map(|&send| &self.sends[send]).any(|send| {
            self.denials.iter().any(|denial| (denial.0, denial.1) == (send.client, send.event.place.topic))
        });
        if !fenced && !denied {
            let how = format!("the commit of {producer:?} fails with {error}");
            self.weaker(sends[0], Excuse::StrayEndTxn.when(torn), true, cluster.now, how);
        }
    }

    /// `needs_ledger` if the loss of the record's ledger would explain it.
    fn weaker(&mut self, send: usize, excuse: Option<Excuse>, needs_ledger: bool, at: Time, how: String) {
        let promise = Promise::NoWeakerThanKafka;
        if excuse.is_none() && needs_ledger {
            note!("broken unless a ledger was lost: {how}");
            return self.unless_ledger_lost.push((send, at, Broken { promise, how }));
        }
        self.broken_unless(excuse, promise, how);
    }

    pub(super) fn check_offset(&mut self, send: usize, offset: i64, cluster: &Cluster) {
        let send = &self.sends[send];
        if !cluster.entries.iter().any(|entry| entry.offset == offset && self.is_copy(entry, send)) {
            let excuse = Excuse::SequenceReused.when(self.swallowed_by_its_own_fault(send, cluster));
            let how = format!("{:?} is not at offset {offset}", send.event.record);
            self.broken_unless(excuse, Promise::NoFalseOffset, how);
        }
    }

    pub(super) fn check_authorized(&mut self, send: usize) {
        let send = &self.sends[send];
        let denied = |&(client, topic, since): &(usize, usize, Time)| {
            (client, topic) == (send.client, send.event.place.topic)
                && since + PROOF_LASTS < send.first_sent.time
        };
        if self.denials.iter().any(denied) {
            let how = format!("{:?} is acknowledged against an ACL", send.event.record);
            self.broken(Promise::NoWeakerThanKafka, how);
        }
    }

    /// An idempotent producer's acknowledged records first appear in the order of sending.
    pub(super) fn check_order(&mut self, send: usize, cluster: &Cluster, now: Time) {
        let ours = &self.sends[send];
        let kept = |entry: &Entry| entry.fate != Fate::Truncated;
        let first = cluster.entries.iter().position(|entry| entry.record.send == send && kept(entry));
        let Some(first) = first.filter(|_| ours.delivery.is_numbered()) else { return };
        let overtakes = |entry: &&Entry| {
            entry.record.send > send
                && kept(entry)
                && self.send_of(entry).shares_lane(ours)
                && entry.incarnation == cluster.entries[first].incarnation
        };
        let Some(later) = cluster.entries[..first].iter().find(overtakes) else { return };
        // Decided a second time, a record may pass that was dropped the first time, in its turn.
        let had_twin = self.rules_for(ours, Action::Drop).any(|terms| {
            cluster.entries[..first]
                .iter()
                .any(|entry| terms.are_twins(&self.send_of(entry).event, &ours.event))
        });
        let excuse = Excuse::SequenceReused
            .when(ours.reused)
            .or(Excuse::StrayEndTxn.when(ours.torn))
            .or(Excuse::SequenceOnTrust.when(self.taken_on_trust(ours, cluster)))
            .or(Excuse::Renumbered.when(ours.renumbered && had_twin));
        let how = format!("{:?} has overtaken {:?}", later.record, ours.event.record);
        self.weaker(send, excuse, ours.scattered || (ours.attempts > 1 && had_twin), now, how);
    }

    /// Aborted records stay invisible, and a numbered record is written once.
    pub(super) fn check_aborts_and_retries(&mut self, cluster: &Cluster) {
        let mut written_to = vec![None; self.sends.len()];
        for entry in cluster.entries.iter().filter(|entry| entry.fate == Fate::Visible) {
            let (at, record) = (entry.record.send, entry.record);
            if self.sends[at].aborted_at.is_some() {
                // Under version 1, a batch that arrives after the abort joins the next transaction.
                let late = self.sends[at].aborted_at <= Some(entry.appended_at);
                let excuse = Excuse::StrayEndTxn.when(self.sends[at].torn).or(Excuse::StrayBatch.when(late));
                self.weaker(
                    at,
                    excuse,
                    false,
                    entry.appended_at,
                    format!("{record:?} is visible after its abort"),
                );
            }
            let send = &self.sends[at];
            if written_to[at].replace(entry.incarnation) == Some(entry.incarnation)
                && send.delivery.is_numbered()
            {
                let excuse = Excuse::Renumbered
                    .when(send.renumbered)
                    .or(Excuse::SequenceReused.when(send.reused))
                    .or(Excuse::StrayEndTxn.when(send.torn))
                    .or(Excuse::SequenceOnTrust.when(self.taken_on_trust(send, cluster)))
                    .or(Excuse::LedgerLost.when(self.lane_was_skipped(send, entry.appended_at)));
                self.weaker(
                    at,
                    excuse,
                    true,
                    entry.appended_at,
                    format!("a retry of {record:?} is written twice"),
                );
            }
        }
    }
}
