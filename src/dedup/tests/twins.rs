//! Which records are duplicates, which raise their key's floor, and which batches must wait.

use self::Fate::{Duplicate, New, Raises};
use super::builder::{NOW, PRODUCER_ID, TOPIC_ID, after, ago, fingerprint};
use super::floor::{floor, mark, observed, repeated};
use crate::dedup::ClaimState::{InDoubt, InFlight, Joined};
use crate::dedup::floor::{KeyState, Mark, Marking, WRITE_MAY_LINGER};
use crate::dedup::twins::{Claimant, Delay, Evidence, Judgement, Latitude, judge};
use crate::dedup::{
    Claim, ClaimState, Contents, Coverage, InTransaction, Time, Twin, Unsure, Verdicts, WindowId,
};
use crate::rules::value::Fault;
use crate::rules::{Action, Fingerprint, Identified, Match, Rule, WindowFrom};

#[derive(Debug, PartialEq)]
enum Fate {
    Duplicate,
    /// It is written, and leaves its key's floor alone.
    New,
    /// It is written, and raises its key's floor.
    Raises,
}

struct Case {
    rule: Rule,
    contents: Contents,
    evidence: Evidence,
    transaction: InTransaction,
    transaction_open: bool,
    holds_doubts: bool,
    latitude: Latitude<'static>,
}

/// Records are `key=value`, `key=` for a tombstone, or `=value`. The value is the identity.
fn batch(records: &str) -> Case {
    let (mut contents, mut evidence) = (Contents::default(), Evidence::default());
    for (index, record) in (0..).zip(records.split(' ')) {
        let (key, value) = record.split_once('=').unwrap();
        contents.keys.push((!key.is_empty()).then(|| fingerprint(key)));
        if value.is_empty() {
            contents.tombstones.push(index);
            continue;
        }
        if contents.identities.contains(&fingerprint(value)) {
            evidence.findings.twins.push((contents.identities.len() as u32, Twin::SameBatch));
        }
        contents.identities.push(fingerprint(value));
        contents.indexes.push(index);
    }
    let (rule, transaction, latitude) = (Rule::default(), InTransaction::No, Latitude::MayWait);
    Case { rule, contents, evidence, transaction, transaction_open: false, holds_doubts: false, latitude }
}

/// Another producer's claim, with id 2.
fn claim(state: ClaimState) -> Claim {
    let (window, owner, transaction) = (WindowId(1), Some((PRODUCER_ID + 1, 0)), InTransaction::No);
    Claim { id: 2, window, partition: 0, owner, transaction, made_at: ago(1), state, expires_at: after(30) }
}

fn joined(serial: u64) -> Claim {
    Claim { transaction: InTransaction::Of(serial), ..claim(Joined) }
}

/// One record, whose twin was replicated a minute ago.
fn replay() -> Case {
    batch("k=v1").written("v1")
}

fn meets(other: Claim) -> Case {
    batch("k=v1").twin("v1", Twin::Claimed(other))
}

fn held_by(holder: Claim) -> KeyState {
    KeyState { holders: vec![holder], ..KeyState::default() }
}

/// The first attempt, under claim 2, dropped the records at these indexes.
fn retry(dropped: &[u32]) -> Latitude<'static> {
    let duplicates = dropped.iter().map(|&index| (index, 0)).collect();
    Latitude::Decided(Box::leak(Box::new(Verdicts { duplicates, ..Verdicts::default() })), &[2])
}

impl Case {
    fn twin(mut self, value: &str, twin: Twin) -> Self {
        let same = (0..).zip(&self.contents.identities).filter(|(_, own)| **own == fingerprint(value));
        self.evidence.findings.twins.extend(same.map(|(position, _)| (position, twin)));
        self.evidence.findings.twins.sort_by_key(|(position, _)| *position);
        self
    }

    fn written(self, value: &str) -> Self {
        self.twin(value, Twin::Written { date: ago(60), replicated: true })
    }

    /// Of the first record's key.
    fn key(mut self, state: KeyState) -> Self {
        self.evidence.keys.push((0, state));
        self
    }

    fn action(mut self, action: Action) -> Self {
        self.rule.action = action;
        self
    }

    fn latest(mut self) -> Self {
        (self.rule.matching, self.contents.matching) = (Match::Latest, Match::Latest);
        self
    }

    /// The first record, which is written as a tombstone, is a value that could not be read.
    fn unread_value(mut self, fault: Fault) -> Self {
        self.contents.faults.push((self.contents.tombstones.remove(0), fault));
        self.contents.window = self.rule.window;
        self
    }

    /// Until when the batch leaves its keys without drops, and when those marks are dated.
    fn barred_until(&self) -> Vec<(Time, Time)> {
        let markings = self.judged().expect("it need not wait").markings;
        markings.iter().map(|marking| (marking.mark.unplaced_until, marking.mark.date)).collect()
    }

    /// The first record's identity is its key.
    fn by_key(mut self) -> Self {
        self.contents.keys[0] = Some(Identified::key_of(self.contents.identities[0]));
        self
    }

    fn latitude(self, latitude: Latitude<'static>) -> Self {
        Self { latitude, ..self }
    }

    fn in_transaction(self, serial: u64) -> Self {
        Self { transaction: InTransaction::Of(serial), transaction_open: true, ..self }
    }

    /// The window lacks what was written until just now.
    fn backfilling(mut self, awaits_log: bool) -> Self {
        self.evidence.findings.coverage = Coverage { floor: NOW, awaits_log, ..Coverage::NONE };
        self
    }

    fn backfill_opened_at(mut self, time: Time) -> Self {
        self.evidence.findings.coverage.backfill_opened_at = time;
        self
    }

    fn unread_batch(mut self, seconds_ago: u64) -> Self {
        self.evidence.unread_until = Some(ago(seconds_ago));
        self
    }

    fn judged(&self) -> Result<Judgement, Delay> {
        let Self { transaction, transaction_open, holds_doubts, latitude, .. } = *self;
        let claim =
            Claim { id: 1, owner: Some((PRODUCER_ID, 1)), transaction, made_at: NOW, ..claim(InFlight) };
        let (topic_id, rule) = (TOPIC_ID, &self.rule);
        let claimant = Claimant { claim, topic_id, rule, transaction_open, holds_doubts, latitude };
        judge(&claimant, &self.contents, &self.evidence, NOW)
    }

    fn fates(&self) -> Vec<Fate> {
        let Judgement { duplicates, raising, .. } = self.judged().expect("it need not wait");
        let fate = |index| match duplicates.iter().any(|&(at, _)| at == index) {
            true => Duplicate,
            false if raising.contains(&index) => Raises,
            false => New,
        };
        (0..self.contents.keys.len() as u32).map(fate).collect()
    }

    fn doubts(&self) -> Vec<(Unsure, u32)> {
        self.judged().expect("it need not wait").doubts.0
    }

    /// The identities whose window starts anew under `window_from = "seen"`.
    fn seen(mut self) -> Vec<Fingerprint> {
        self.rule.window_from = WindowFrom::Seen;
        self.judged().expect("it need not wait").seen
    }

    fn delay(&self) -> Option<Delay> {
        self.judged().err()
    }
}

// The log reader raises the floor of what is not found meanwhile, if it can tell the claim for a new one.
table! {
    a_claim_since_the_backfill_opened_is_left_to_it:
        batch("k=v1").backfilling(true).backfill_opened_at(NOW).fates() => [New];
    its_key_is_held_until_it_has_a_place:
        batch("k=v1").backfilling(true).judged().unwrap().left_to_reader => [fingerprint("k")];
    a_twin_behind_such_a_hold_awaits_the_log:
        replay().backfilling(true).key(held_by(claim(InFlight))).delay() => Some(Delay::Log);
    one_that_is_dated_earlier_raises_its_own:
        batch("k=v1").backfilling(true).backfill_opened_at(after(1)).fates() => [Raises];
}

// Values that their schema does not help to read.
table! {
    a_value_that_cannot_be_read_raises_its_floor:
        batch("k= k=v2").unread_value(Fault::Mismatch).written("v2").fates() => [Raises, Raises];
    its_replay_may_look_new_so_it_bars_its_key_for_a_window:
        batch("k=").unread_value(Fault::RegistryAway).barred_until() => [(after(630), after(30))];
    under_latest_it_bars_nothing: batch("k=").unread_value(Fault::RegistryAway).latest().barred_until() => [];
}

// Written twins.
table! {
    only_a_record_with_a_twin_is_a_duplicate: batch("k=v1 k=v2").written("v1").fates() => [Duplicate, New];
    a_twin_in_the_same_batch_counts: batch("k=v1 k=v2 k=v1").fates() => [New, New, Duplicate];
    an_unreplicated_twin_justifies_no_drop:
        batch("k=v1").twin("v1", Twin::Written { date: ago(60), replicated: false }).fates() => [Raises];
    an_unreplicated_twin_is_observed:
        batch("k=v1").twin("v1", Twin::Written { date: ago(60), replicated: false }).action(Action::Observe)
            .fates() => [Duplicate];
    under_latest_every_record_raises_its_floor:
        batch("k=v1 k=v2 k=v1 k=v1").latest().fates() => [Raises, Raises, Raises, Duplicate];
    under_latest_the_keys_last_record_is_a_twin:
        replay().latest().key(floor(mark("v1", 10, ago(60)))).fates() => [Duplicate];
    under_latest_a_return_to_an_old_value_is_no_duplicate:
        replay().latest().key(floor(mark("v2", 10, ago(50)))).doubts() => [];
}

// Tombstones and floors.
table! {
    a_tombstone_passes_and_raises_its_floor: batch("k= k=").fates() => [Raises, Raises];
    a_record_after_a_tombstone_is_written_again: batch("k= k=v1").written("v1").fates() => [Raises, Raises];
    a_tombstone_parts_twins_in_one_batch:
        batch("k=v1 k= k=v1 k=v1").fates() => [New, Raises, Raises, Duplicate];
    a_tombstone_leaves_other_keys_alone: batch("j= k=v1").written("v1").fates() => [Raises, Duplicate];
    a_record_after_a_tombstone_in_flight_is_written:
        replay().key(held_by(claim(InFlight))).fates() => [Raises];
    under_latest_a_write_in_flight_since_before_the_twin_is_counted:
        replay().latest().key(held_by(Claim { made_at: ago(70), ..claim(InFlight) })).doubts() => [(Unsure::BelowFloor, 1)];
    a_twin_that_justifies_a_drop_is_seen: replay().seen() => [fingerprint("v1")];
    a_twin_below_the_floor_is_not_seen_through_a_copy_in_the_batch:
        batch("k=v1 k=v1").written("v1").key(floor(mark("v2", 10, ago(50)))).seen() => [];
    a_twin_below_the_floor_justifies_no_drop:
        replay().key(floor(mark("v2", 10, ago(50)))).fates() => [Raises];
    a_twin_below_the_floor_is_counted:
        replay().key(floor(mark("v2", 10, ago(50)))).doubts() => [(Unsure::BelowFloor, 1)];
    a_replay_that_passes_in_part_passes_to_its_end:
        batch("k=v1 k=v2").twin("v1", Twin::Written { date: ago(70), replicated: false }).written("v2")
            .fates() => [Raises, Raises];
    a_write_in_doubt_may_follow_the_twin: replay().key(floor(Mark::unplaced(ago(50)))).fates() => [Raises];
    an_unreadable_batch_may_follow_the_twin: replay().unread_batch(50).fates() => [Raises];
    an_unreadable_batch_before_the_twin_does_not_matter: replay().unread_batch(70).fates() => [Duplicate];
    what_was_tagged_matters_once_the_rule_drops: replay().key(repeated("v0", ago(50))).fates() => [Raises];
    a_tagged_duplicate_is_noted:
        replay().action(Action::Tag).judged().unwrap().markings
        => [Marking::repeat(fingerprint("k"), fingerprint("v1"), Action::Tag, NOW + WRITE_MAY_LINGER)];
    what_was_observed_matters_once_the_rule_drops: replay().key(observed("v0", ago(50))).fates() => [Raises];
    what_was_observed_matters_once_the_rule_tags:
        replay().action(Action::Tag).key(observed("v0", ago(50))).fates() => [Raises];
    what_was_observed_stops_no_count:
        replay().action(Action::Observe).key(observed("v0", ago(50))).fates() => [Duplicate];
    an_observed_duplicate_is_noted:
        replay().action(Action::Observe).judged().unwrap().markings
        => [Marking::repeat(fingerprint("k"), fingerprint("v1"), Action::Observe, NOW + WRITE_MAY_LINGER)];
}

// Twins whose outcome is open.
table! {
    a_twin_in_flight_is_awaited: meets(claim(InFlight)).delay() => Some(Delay::Claim(2));
    a_twin_in_doubt_is_awaited: meets(claim(InDoubt)).delay() => Some(Delay::Claim(2));
    a_twin_in_flight_justifies_no_drop: meets(claim(InFlight)).latitude(Latitude::MustGo).fates() => [Raises];
    a_twin_in_flight_may_land_after_the_record_that_passed_it:
        meets(claim(InFlight)).latitude(Latitude::MustGo).judged().unwrap().markings
        => [Marking::unplaced(fingerprint("k"), after(30))];
    observing_waits_for_nothing: meets(claim(InFlight)).action(Action::Observe).fates() => [Duplicate];
    a_batch_does_not_wait_ahead_of_its_own_producers_retry:
        meets(Claim { owner: Some((PRODUCER_ID, 1)), ..claim(InDoubt) }).delay() => Some(Delay::Refuse);
    a_batch_waits_for_its_producers_claim_that_is_left_to_the_log:
        meets(Claim { owner: Some((PRODUCER_ID, 1)), expires_at: NOW, ..claim(InDoubt) }).delay()
        => Some(Delay::Claim(2));
    two_producers_in_doubt_do_not_wait_for_each_other:
        Case { holds_doubts: true, ..meets(claim(InDoubt)) }.delay() => Some(Delay::Refuse);
    a_twin_of_an_ended_epoch_is_not_awaited:
        meets(Claim { owner: Some((PRODUCER_ID, 0)), ..claim(InDoubt) }).fates() => [Raises];
    a_twin_of_an_ended_epoch_is_awaited_while_it_is_looked_up:
        meets(Claim { owner: Some((PRODUCER_ID, 0)), expires_at: NOW, ..claim(InDoubt) }).delay()
        => Some(Delay::Claim(2));
    a_twin_of_an_ended_epoch_is_awaited_while_it_is_in_flight:
        meets(Claim { owner: Some((PRODUCER_ID, 0)), ..claim(InFlight) }).delay() => Some(Delay::Claim(2));
    a_twin_in_anothers_transaction_justifies_no_drop: meets(joined(5)).in_transaction(6).fates() => [Raises];
    a_twin_in_anothers_transaction_is_counted: meets(joined(5)).doubts() => [(Unsure::OpenTransaction, 1)];
    a_twin_in_flight_in_anothers_transaction_is_awaited:
        meets(Claim { state: InFlight, ..joined(5) }).delay() => Some(Delay::Claim(2));
    a_twin_in_the_same_transaction_counts: meets(joined(5)).in_transaction(5).fates() => [Duplicate];
    a_twin_in_a_sealed_transaction_does_not:
        Case { transaction_open: false, ..meets(joined(5)).in_transaction(5) }.fates() => [Raises];
    a_twin_in_flight_in_the_same_transaction_is_awaited:
        meets(Claim { state: InFlight, ..joined(5) }).in_transaction(5).delay() => Some(Delay::Claim(2));
    a_window_runs_from_the_write_not_the_commit:
        meets(Claim { made_at: ago(600), ..joined(5) }).in_transaction(5).fates() => [New];
}

// Windows that lack records.
table! {
    a_keyed_twin_awaits_the_log: replay().backfilling(true).delay() => Some(Delay::Log);
    a_keyed_twin_may_have_a_tombstone_that_was_missed: replay().backfilling(false).fates() => [Raises];
    a_twin_without_a_key_has_no_floor: batch("=v1").written("v1").backfilling(true).fates() => [Duplicate];
    a_record_that_is_not_shown_new_raises_its_floor: batch("k=v1").backfilling(false).fates() => [Raises];
    the_log_may_put_a_floor_between_twins_of_one_batch:
        batch("k=v1 k=v2 k=v1").backfilling(true).delay() => Some(Delay::Log);
    a_record_known_by_its_key_cannot_set_it_back: batch("k=k").by_key().backfilling(false).fates() => [New];
}

// Access, and retries.
table! {
    no_drop_before_the_broker_confirms_access:
        replay().latitude(Latitude::Unchecked).delay() => Some(Delay::Access);
    a_stranger_is_not_kept_waiting_for_a_twin:
        meets(claim(InFlight)).latitude(Latitude::Unchecked).delay() => Some(Delay::Access);
    a_batch_that_goes_whole_needs_no_confirmation:
        batch("k=v1").latitude(Latitude::Unchecked).fates() => [New];
    a_twin_below_the_floor_may_be_a_deleted_topics:
        replay().key(floor(mark("v2", 10, ago(50)))).latitude(Latitude::Unchecked).delay() => Some(Delay::Access);
    no_drop_if_access_cannot_be_confirmed:
        replay().latitude(Latitude::KeepsAll(Unsure::Unverified)).fates() => [Raises];
    a_retry_drops_what_it_dropped_and_keeps_what_it_kept:
        batch("j=v1 k=v2").written("v2").latitude(retry(&[0])).fates() => [Duplicate, Raises];
    a_retry_is_not_its_own_twin: meets(claim(InDoubt)).latitude(retry(&[])).fates() => [New];
    a_retry_raises_the_floors_that_it_raised:
        meets(claim(InDoubt)).key(held_by(claim(InDoubt))).latitude(retry(&[])).fates() => [Raises];
    a_retry_waits_for_nothing: meets(Claim { id: 3, ..claim(InFlight) }).latitude(retry(&[])).delay() => None;
}
