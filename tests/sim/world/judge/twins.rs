//! No loss: an acknowledged record is in the log, or a twin that may stand for it is.

use kdedup::dedup::Time;
use kdedup::rules::{Action, Scope, WindowFrom};

use super::{Judge, PROOF_LASTS, Promise, Sent};
use crate::kafka::{Cluster, Entry, Fate};
use crate::world::client::habits::Delivery;

const UNKNOWN: Time = Time(u64::MAX);

impl Judge {
    pub(super) fn check_kept(&mut self, send: usize, cluster: &Cluster) {
        let send = &self.sends[send];
        let lasts = |entry: &Entry| match entry.fate {
            _ if send.delivery.acks() != -1 => true,
            Fate::Visible => entry.replicated,
            Fate::Open | Fate::Aborted(_) => send.reckless,
            Fate::Truncated => false,
        };
        let mut copies =
            cluster.entries.iter().filter(|entry| self.is_copy(entry, send) && lasts(entry)).peekable();
        let action = if copies.peek().is_some() { Action::Tag } else { Action::Drop };
        if copies.any(|entry| !entry.record.tagged) || self.swallowed_by_its_own_fault(send, cluster) {
            return;
        }
        let allowed = self.topics[send.place.topic].rules.iter().any(|rule| rule.1 == Some(action));
        // The proxy believes a broker that acknowledges a twin without writing it.
        let believed =
            |twin: &Sent| self.are_twins(twin, send) && self.swallowed_by_its_own_fault(twin, cluster);
        if allowed
            && ((0..cluster.entries.len()).any(|at| self.stands_for(at, send, cluster))
                || self.sends.iter().any(believed))
        {
            self.dropped += 1;
        } else if !self.lost_by_the_broker(send, cluster) {
            self.broken(
                Promise::NoLoss,
                format!("{:?} is acknowledged, and has no twin to {action:?} it for", send.record),
            );
        }
    }

    /// A broker that accepts a gap vouches for the batch in it. That can be the record's own, or its
    /// twin's in a topic that was deleted within the time for which the proxy may go by its id.
    fn lost_by_the_broker(&self, send: &Sent, cluster: &Cluster) -> bool {
        let deleted =
            self.topics[send.place.topic].deleted.iter().any(|&at| send.first_sent <= at + PROOF_LASTS);
        (send.delivery.is_numbered() && self.broker_lost_track(send.place, cluster))
            || (deleted && cluster.unchecked.iter().any(|place| place.topic == send.place.topic))
    }

    pub(super) fn are_twins(&self, a: &Sent, b: &Sent) -> bool {
        let identity = |send: &Sent| send.record.key.filter(|_| send.record.value.is_some());
        identity(a).is_some()
            && identity(a) == identity(b)
            && if self.scope == Scope::Topic { a.place.topic == b.place.topic } else { a.place == b.place }
    }

    fn stands_for(&self, at: usize, send: &Sent, cluster: &Cluster) -> bool {
        let (entry, topic) = (&cluster.entries[at], &self.topics[send.place.topic]);
        let twin = &self.sends[entry.record.send];
        if !self.are_twins(twin, send) || entry.record.send == send.record.send {
            return false;
        }
        let lasts = match entry.fate {
            _ if twin.batch == send.batch && send.delivery.acks() != -1 => true,
            Fate::Visible => entry.replicated,
            // The stray request that tore the transaction would have taken the record too.
            Fate::Aborted(at) => send.reckless && twin.run == send.run && at >= send.first_sent,
            Fate::Open => send.reckless && twin.run == send.run,
            Fate::Truncated => false,
        };
        let same_topic =
            topic.deleted.get(entry.incarnation).is_none_or(|&at| send.first_sent <= at + PROOF_LASTS);
        let window = topic.rules.iter().map(|rule| rule.2).max().unwrap();
        let forgotten = topic.forgotten.iter().copied().rfind(|&at| at < send.first_sent);
        let oldest = (send.first_sent - window).max(forgotten.unwrap_or_default());
        lasts && same_topic && self.latest_date(entry, send) >= oldest && !self.is_deleted(at, send, cluster)
    }

    /// The latest time from which the entry's window may have started.
    fn latest_date(&self, entry: &Entry, send: &Sent) -> Time {
        let twin = &self.sends[entry.record.send];
        if self.window_from == WindowFrom::Seen {
            let seen = self.sends.iter().filter(|other| other.attempts > 0 && self.are_twins(other, send));
            // A record's own earlier attempt counts as a sighting.
            let seen = seen.filter(|other| other.record.send != send.record.send);
            let date = |other: &Sent| other.delivered_at.filter(|_| other.attempts == 1).unwrap_or(UNKNOWN);
            return seen.map(date).max().unwrap_or(UNKNOWN);
        }
        match twin.delivery {
            Delivery::Plain { .. } => entry.appended_at,
            Delivery::Idempotent if twin.attempts == 1 && !twin.reckless => entry.appended_at,
            _ => twin.delivered_at.unwrap_or(UNKNOWN).max(entry.appended_at),
        }
    }

    /// Whether a tombstone follows the entry in the log, and is known to precede the record.
    fn is_deleted(&self, at: usize, send: &Sent, cluster: &Cluster) -> bool {
        let twin = &cluster.entries[at];
        let is_tombstone = |entry: &&Entry| {
            (entry.record.key, entry.record.value, entry.fate) == (twin.record.key, None, Fate::Visible)
                && (entry.place, entry.incarnation) == (twin.place, twin.incarnation)
        };
        cluster.entries[at..].iter().filter(is_tombstone).any(|entry| {
            let tombstone = &self.sends[entry.record.send];
            let in_order =
                send.delivery.is_numbered() && !send.reckless && !self.broker_lost_track(send.place, cluster);
            let precedes = tombstone.delivered_at.is_some_and(|at| at < send.first_sent)
                || (tombstone.run == send.run
                    && in_order
                    && tombstone.acknowledged
                    && entry.record.send < send.record.send);
            // The proxy has not read what was sent before the topic had a rule.
            let rules = &self.topics[send.place.topic].rules;
            let unread =
                rules.windows(2).any(|pair| pair[0].1.is_none() && pair[1].0 >= tombstone.first_sent);
            // A stray copy of a tombstone that was written before the twin can land at any time.
            precedes
                && !unread
                && !cluster.entries[..at].iter().any(|earlier| earlier.record.send == entry.record.send)
        })
    }
}
