//! No loss: an acknowledged record is in the log, or a twin that may stand for it is.

use kdedup::dedup::Time;
use kdedup::rules::{Action, WindowFrom};

use super::model::Terms;
use super::{Excuse, Judge, PROOF_LASTS, Promise, Sent};
use crate::kafka::{Cluster, Entry, Fate};
use crate::world::client::habits::Delivery;

const UNKNOWN: Time = Time(u64::MAX);

impl Judge {
    pub(super) fn check_kept(&mut self, at: usize, cluster: &Cluster) {
        let send = &self.sends[at];
        let copies = || cluster.entries.iter().filter(|entry| self.is_copy(entry, send));
        let holds =
            |entry: &Entry| entry.fate == Fate::Visible && (entry.replicated || send.delivery.acks() != -1);
        if copies().any(|entry| holds(entry) && !entry.record.tagged) {
            return self.sends[at].kept = true;
        }
        let action = if copies().any(holds) { Action::Tag } else { Action::Drop };
        let twins = || {
            let rules = self.rules_for(send, action);
            rules.flat_map(|terms| cluster.entries.iter().filter(|entry| self.is_twin(entry, send, terms)))
        };
        let same_topic = |twin: &Entry| {
            let deleted = self.topics[twin.place.topic].deleted.get(twin.incarnation);
            deleted.is_none_or(|&at| send.first_sent.time <= at)
        };
        let same_batch = |twin: &Entry| self.send_of(twin).batch == send.batch;
        let committed = |twin: &Entry| holds(twin) && (twin.replicated || same_batch(twin));
        if twins().any(|twin| committed(twin) && same_topic(twin)) {
            self.dropped += 1;
            return self.sends[at].kept = true;
        }
        // What took these would have taken the record too.
        let shares_its_fate = |twin: &&Entry| match twin.fate {
            Fate::Truncated => same_batch(twin),
            Fate::Aborted(at) => self.send_of(twin).run == send.run && at >= send.first_sent.time,
            Fate::Open => self.send_of(twin).run == send.run,
            Fate::Visible => false,
        };
        let lost = copies().chain(twins().filter(shares_its_fate)).map(|entry| entry.fate).last();
        let is_lost_twin = |other: &Sent| {
            let mut rules = self.rules_for(send, action);
            other.acknowledged.is_some()
                && other.batch != send.batch
                && rules.any(|terms| terms.are_twins(&other.event, &send.event))
                && self.taken_on_trust(other, cluster)
        };
        let outlasts_its_window = |entry: &Entry| {
            let twin = self.send_of(entry);
            committed(entry)
                && twin.run == send.run
                && self.commit_was_missed(twin)
                && self.rules_for(send, action).any(|terms| terms.are_twins(&twin.event, &send.event))
        };
        let excuse = match lost {
            Some(Fate::Truncated) if send.delivery.acks() != -1 => Some(Excuse::LeaderOnly),
            Some(Fate::Open | Fate::Aborted(_)) if send.torn => Some(Excuse::StrayEndTxn),
            _ if self.swallowed_by_its_own_fault(send, cluster) => Some(Excuse::SequenceReused),
            // A broker that accepts a gap vouches for the batch in it.
            _ if self.taken_on_trust(send, cluster) => Some(Excuse::SequenceOnTrust),
            _ if cluster.entries.iter().any(outlasts_its_window) => Some(Excuse::CommitMissed),
            // The new topic's leader may have taken the twin's sequences on trust, without its records.
            _ => Excuse::TopicReplaced.when(
                twins().any(committed)
                    || (self.met_a_replaced_topic(send) && self.sends.iter().any(is_lost_twin)),
            ),
        };
        let how = format!("{:?} is acknowledged, and has no twin to {action:?} it for", send.event.record);
        self.broken_unless(excuse, Promise::NoLoss, how);
    }

    /// The terms of each rule with that action that was in force while the record was under way.
    pub(super) fn rules_for(&self, send: &Sent, action: Action) -> impl Iterator<Item = &Terms> + Clone {
        self.rules_until(send, action, Time(0))
    }

    /// The same, and those up to a later time.
    pub(super) fn rules_until(
        &self,
        send: &Sent,
        action: Action,
        at: Time,
    ) -> impl Iterator<Item = &Terms> + Clone {
        let until = send.acknowledged.map_or(UNKNOWN, |at| at.time).max(at);
        let rules = self.topics[send.event.place.topic].in_force(send.first_sent.time, until);
        rules.filter(move |rule| rule.1 == Some(action)).map(|rule| &rule.2)
    }

    /// Whether the entry has the record's identity, and may have been in the window when that was sent.
    fn is_twin(&self, entry: &Entry, send: &Sent, terms: &Terms) -> bool {
        let (topic, sent) = (&self.topics[send.event.place.topic], send.first_sent.time);
        let forgotten = || topic.forgotten.iter().copied().rfind(|&at| at < sent).unwrap_or_default();
        entry.record.send != send.event.record.send
            && terms.are_twins(&self.send_of(entry).event, &send.event)
            && topic.deleted.get(entry.incarnation).is_none_or(|&at| sent <= at + PROOF_LASTS)
            && self.latest_date(entry, send, terms) >= (sent - terms.window).max(forgotten())
    }

    /// The latest time from which the entry's window may have started.
    fn latest_date(&self, entry: &Entry, send: &Sent, terms: &Terms) -> Time {
        let twin = self.send_of(entry);
        if self.window_from == WindowFrom::Seen {
            let seen = self.sends.iter().filter(|other| {
                other.attempts > 0
                    && other.event.record.send != send.event.record.send
                    && terms.are_twins(&other.event, &send.event)
            });
            return seen.map(Sent::settled_by).max().unwrap_or_default();
        }
        match twin.delivery {
            Delivery::Plain { .. } => entry.appended_at,
            Delivery::Idempotent if twin.attempts == 1 && !twin.reused => entry.appended_at,
            // A retry that the broker recognises is dated like a first attempt.
            _ => twin.delivered_at.unwrap_or(twin.settled_by()).max(entry.appended_at),
        }
    }
}
