//! Tables stay right: finds the turn of each dropped record, and asks the model about it.
//!
//! A key's history is what a consumer gets in the end: committed, not truncated, and not tagged. So
//! a record in a transaction counts from its place in the log, however late the commit comes.

use std::ops::RangeInclusive;

use kdedup::dedup::{Time, Unsure};
use kdedup::rules::{Action, WindowFrom};
use strum::VariantArray;

use super::model::{Event, Terms, last_before};
use super::{Excuse, Judge, NOTICED_WITHIN, Promise, STRAYS_EXPECTED_FOR, Sent};
use crate::kafka::{Cluster, Entry, Fate};

impl Judge {
    pub(super) fn check_tables(&mut self, cluster: &Cluster) {
        // Where the history has each send: its first and last copy.
        let mut copies: Vec<Option<(usize, usize)>> = vec![None; self.sends.len()];
        for (position, entry) in consumed(cluster) {
            copies[entry.record.send].get_or_insert((position, position)).1 = position;
        }
        let mut put_back = vec![0; self.sends.len()];
        for at in 0..self.sends.len() {
            let send = &self.sends[at];
            if !send.kept || send.event.record.key.is_none() {
                continue;
            }
            let Some(turn) = self.turn_if_dropped(at, &copies, &put_back, cluster) else { continue };
            let truncated =
                |entry: &Entry| entry.fate == Fate::Truncated && self.send_of(entry).batch == send.batch;
            let lost = send.delivery.acks() != -1 && cluster.entries.iter().any(truncated);
            let (mut point, mut excuse, mut left_on) = (None, Excuse::LeaderOnly.when(lost), None);
            excuse = excuse.or(Excuse::SequenceReused.when(self.swallowed_by_its_own_fault(send, cluster)));
            let aborted = |entry: &Entry| {
                matches!(entry.fate, Fate::Aborted(_)) && self.send_of(entry).batch == send.batch
            };
            excuse = excuse.or(Excuse::StrayEndTxn.when(send.torn && cluster.entries.iter().any(aborted)));
            // A late copy of its batch is judged by the rule of that time.
            let late = turn.start().checked_sub(1).map_or(Time(0), |last| cluster.entries[last].appended_at);
            let rules = || {
                [Action::Drop, Action::Tag]
                    .into_iter()
                    .flat_map(|action| self.rules_until(send, action, late))
            };
            for terms in rules() {
                let history: Vec<_> = consumed(cluster)
                    .map(|(position, entry)| (position, self.send_of(entry).event))
                    .filter(|(_, event)| terms.same_key(event, &send.event))
                    .collect();
                point = point.or(terms.needless_at(&send.event, turn.clone(), &history));
                if point.is_none() {
                    left_on = last_before(*turn.start(), &history).map(|(_, last)| last.record);
                    excuse = excuse.or_else(|| self.excuse_drop(send, terms, &turn, &history, cluster));
                }
            }
            // Under `any` only the key's last record is promised, so the order among drops is free.
            let in_order = rules().all(Terms::only_last_counts);
            put_back[at] = point.filter(|_| in_order).unwrap_or(*turn.start());
            if point.is_none() {
                let how = format!("{:?} is dropped, which leaves its key on {left_on:?}", send.event.record);
                self.broken_unless(excuse, Promise::TablesStayRight, how);
            }
        }
    }

    /// A record also counts as dropped if an attempt wrote earlier records of its batch without it.
    fn turn_if_dropped(
        &self,
        at: usize,
        copies: &[Option<(usize, usize)>],
        put_back: &[usize],
        cluster: &Cluster,
    ) -> Option<RangeInclusive<usize>> {
        let send = &self.sends[at];
        let same_key = |&(_, other): &(usize, &Sent)| {
            other.event.record.key == send.event.record.key && other.shares_lane(send)
        };
        let others = || self.sends.iter().enumerate().filter(same_key);
        let batch = others().filter(|&(other_at, other)| other_at < at && other.batch == send.batch);
        let after_batch = batch.filter_map(|(other_at, _)| Some(copies[other_at]?.1 + 1)).max().unwrap_or(0);
        if consumed(cluster).any(|(position, entry)| position >= after_batch && self.is_copy(entry, send)) {
            return None;
        }
        let mut start = send.first_sent.position.max(after_batch);
        let mut end = send.acknowledged.map_or(cluster.entries.len(), |at| at.position);
        let in_order = self.keeps_its_place(send, cluster);
        for (other_at, other) in others() {
            if other.batch == send.batch || (in_order && self.keeps_its_place(other, cluster)) {
                match copies[other_at] {
                    Some((first, _)) if other_at < at => start = start.max(first + 1),
                    None if other_at < at => start = start.max(put_back[other_at]),
                    Some((_, last)) if other_at > at => end = end.min(last),
                    _ => {}
                }
            }
        }
        Some(start..=end.max(start))
    }

    /// Whether Kafka writes it in the order of sending, among others of which this is true.
    fn keeps_its_place(&self, send: &Sent, cluster: &Cluster) -> bool {
        let retried_in_order = || {
            send.delivery.is_numbered()
                && !send.renumbered
                && !self.ledger_lost(send, send.delivered_at.unwrap_or_default())
        };
        send.kept
            && !(send.reused || send.torn || send.scattered)
            && (send.attempts == 1 || retried_in_order())
            && !self.taken_on_trust(send, cluster)
    }

    /// Looks for the cause in each record that was the key's last during the turn.
    fn excuse_drop(
        &self,
        send: &Sent,
        terms: &Terms,
        turn: &RangeInclusive<usize>,
        history: &[(usize, Event)],
        cluster: &Cluster,
    ) -> Option<Excuse> {
        let under_another_key = |(_, entry): (usize, &Entry)| {
            entry.record.key != send.event.record.key
                && terms.are_twins(&self.send_of(entry).event, &send.event)
        };
        // One that was dropped is a twin too: within its batch, or where it starts the window anew.
        let seen_under_another_key = |other: &Sent| {
            (other.batch == send.batch || self.window_from == WindowFrom::Seen)
                && other.first_sent.position <= *turn.end()
                && other.event.record.key != send.event.record.key
                && terms.are_twins(&other.event, &send.event)
        };
        if consumed(cluster).take_while(|(position, _)| position < turn.end()).any(under_another_key)
            || self.sends.iter().any(seen_under_another_key)
        {
            return Some(Excuse::SharedIdentity);
        }
        // To another rule it is a record like any other.
        let tagged_by_another_rule = |entry: &Entry| {
            let mut rules = self.rules_for(self.send_of(entry), Action::Tag);
            entry.record.tagged
                && terms.are_twins(&self.send_of(entry).event, &send.event)
                && rules.any(|old| (old.identity, old.matching) != (terms.identity, terms.matching))
        };
        if cluster.entries[..*turn.end()].iter().any(tagged_by_another_rule) {
            return Some(Excuse::SentBeforeTheRule);
        }
        let mut lasts = turn.clone().filter_map(|point| last_before(point, history));
        lasts.find_map(|&(position, _)| self.excuse_last(position, send, terms, cluster))
    }

    fn excuse_last(&self, position: usize, send: &Sent, terms: &Terms, cluster: &Cluster) -> Option<Excuse> {
        let entry = &cluster.entries[position];
        let (last, topic) = (self.send_of(entry), &self.topics[entry.place.topic]);
        let is_unread = |other: &Sent| {
            (other.event.record.send == entry.record.send
                || (!terms.only_last_counts() && terms.are_twins(&other.event, &last.event)))
                && other.first_sent.position <= position
                && other.is_unread_at(send.first_sent.time)
        };
        if self.sends.iter().any(is_unread) {
            return Some(Excuse::BypassUnread);
        }
        if !terms.only_last_counts() {
            match terms.identity_of(&last.event) {
                None if entry.record.value.is_some() => return Some(Excuse::NoIdentity),
                Some(_) if !self.repeats_the_window(position, cluster) => return Some(Excuse::LookedNew),
                _ => {}
            }
        }
        let closed_at = self.strays.iter().find(|stray| stray.0.contains(&position)).map(|stray| stray.1);
        // The floor that allows for it goes with the window that has it.
        let mut losses = topic.replacements().chain(topic.lapses.iter().map(|lapse| lapse.end));
        let is_unexpected = |closed_at: Time| {
            closed_at + STRAYS_EXPECTED_FOR < entry.appended_at
                || losses.any(|at| (closed_at..=entry.appended_at).contains(&at))
        };
        if closed_at.is_some_and(is_unexpected) {
            return Some(Excuse::StrayRequest);
        }
        let other_rule = topic.in_force(last.first_sent.time, entry.appended_at).any(|(_, action, old)| {
            action.is_none() || (old.identity, old.matching) != (terms.identity, terms.matching)
        });
        Excuse::SentBeforeTheRule
            .when(other_rule)
            .or(Excuse::TopicReplaced.when(self.met_a_replaced_topic(send)))
    }

    /// Whether the entry is a replay from inside the window, as far as that reaches.
    fn repeats_the_window(&self, position: usize, cluster: &Cluster) -> bool {
        let later = &cluster.entries[position];
        let replay = self.send_of(later);
        consumed(cluster).take_while(|&(earlier, _)| earlier < position).any(|(at, earlier)| {
            let original = self.send_of(earlier);
            let span = original.first_sent.time..=later.appended_at + NOTICED_WITHIN;
            // Of two copies that race, either may be the first to reach the proxy.
            let came_first = at < replay.first_sent.position
                || (original.shares_lane(replay)
                    && original.attempts == 1
                    && earlier.record.send < later.record.send);
            // The follower raises the floor of the key under which it finds a copy.
            let is_known =
                !original.is_unread_at(replay.first_sent.time) || earlier.record.key == later.record.key;
            came_first
                && is_known
                && self.twins_in_one_window(earlier, later).is_some()
                && !self.counters.moved(later.place.topic, Unsure::Evicted, span)
                && !self.passed_for_an_expired_twin(at, later, cluster)
                && !self.passed_unread(original)
                && self.excuse_duplicate(original).is_none()
        })
    }

    /// A duplicate that passes unseen stays in the window no longer than its twin.
    fn passed_for_an_expired_twin(&self, position: usize, later: &Entry, cluster: &Cluster) -> bool {
        let (entry, send) = (&cluster.entries[position], self.send_of(&cluster.entries[position]));
        let is_counted = |&reason: &Unsure| {
            reason != Unsure::BelowFloor
                && self.counters.moved(entry.place.topic, reason, send.first_sent.time..=send.settled_by())
        };
        let has_expired = |first: &Entry| {
            let terms = self.twins_in_one_window(entry, later);
            terms.is_some_and(|terms| {
                terms.are_twins(&self.send_of(first).event, &send.event)
                    && first.appended_at + terms.window >= send.first_sent.time
            }) && self.twins_in_one_window(first, later).is_none()
        };
        let mut before = consumed(cluster).take_while(|&(first, _)| first < position);
        before.any(|(_, first)| has_expired(first)) && Unsure::VARIANTS.iter().any(is_counted)
    }

    fn passed_unread(&self, send: &Sent) -> bool {
        let span = send.first_sent.time..=send.settled_by();
        send.may_be_unreadable && self.counters.moved(send.event.place.topic, Unsure::Unreadable, span)
    }
}

/// With their positions.
pub(super) fn consumed(cluster: &Cluster) -> impl Iterator<Item = (usize, &Entry)> {
    cluster
        .entries
        .iter()
        .enumerate()
        .filter(|(_, entry)| entry.fate == Fate::Visible && !entry.record.tagged)
}
