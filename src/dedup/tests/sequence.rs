//! Where a batch stands in its producer's order.

use super::builder::*;
use crate::dedup::sequence::{Course, held_back};
use crate::dedup::{Access, Earlier, FreshId, Mode, Refusal, Stop};
use crate::wire::batch::Numbering;
use crate::wire::error_code::{
    INVALID_PRODUCER_EPOCH, INVALID_PRODUCER_ID_MAPPING, OUT_OF_ORDER_SEQUENCE_NUMBER, UNKNOWN_PRODUCER_ID,
};

const HOLD_BACK: Stop = Stop::Refuse(Refusal::EarlierBatch);
const REFUSED: Course = Course::Stop(HOLD_BACK);
const WAITS: Course = Course::Stop(Stop::Wait(Refusal::EarlierBatch, None));
const NEW_TOPIC: Access = Access::Confirmed([2; 16]);
const STARTS_OVER: Course = Course::Stop(Stop::NeedsFreshId);
const NEEDS_ACCESS: Course = Course::Stop(Stop::NeedsAccess);
const OUT_OF_ORDER: Course = Course::Stop(Stop::Reject(OUT_OF_ORDER_SEQUENCE_NUMBER));
const UNCHECKED: Access = Access::Unchecked(None);
const FRESH: FreshId = FreshId::Issued(99, 0);
const GIVEN_UP: Earlier = Earlier::GivenUp { another_failed: false };

/// The new ledger's mode, and how the broker sees its first batch.
fn begins(course: Course) -> Option<(Mode, Numbering)> {
    if let Course::Begin(ledger) = course { Some((ledger.mode, ledger.upstream)) } else { None }
}

/// Whether the new ledger expects sequences that the broker has seen and it has not.
fn is_wary(course: Course) -> Option<bool> {
    if let Course::Begin(ledger) = course { Some(ledger.inherited > 0) } else { None }
}

/// Attempt 1 is in flight, with sequences 2 to 4, of which one is dropped.
fn sent() -> Scene {
    running().send(batch(2, "cDe"))
}

fn two_in_doubt() -> Scene {
    running().send(batch(2, "c")).send(batch(3, "d")).in_doubt(1).in_doubt(2)
}

fn followed() -> Scene {
    issued().send(batch(0, "ab").never_dropped())
}

fn started_over() -> Scene {
    unknown().send(batch(40, "ab").fresh_id(FRESH))
}

// Before the ledger is looked at.
table! {
    a_batch_cannot_overtake_a_refused_one_or_a_failed_tombstone:
        batch(2, "c").behind(Earlier::MustComeFirst).offer(held_back) => Some(HOLD_BACK);
    a_batch_behind_one_that_aborts_its_transaction_is_not_told_to_retry:
        batch(2, "c").behind(Earlier::Aborted).offer(held_back) => Some(Stop::Reject(UNKNOWN_PRODUCER_ID));
    too_many_failures_to_keep_track_of_end_the_connection:
        batch(2, "c").behind(Earlier::Unknown).offer(held_back) => Some(Stop::ResendInOrder);
    a_batch_behind_a_brokers_error_is_not_held_back:
        batch(2, "c").never_dropped().behind(Earlier::Failed).offer(held_back) => None;
    a_batch_behind_one_that_was_given_up_is_not_held_back:
        batch(2, "c").never_dropped().behind(GIVEN_UP).offer(held_back) => None;
}

// After a stopgap may have numbered the producer's batches.
table! {
    a_gap_is_then_the_stopgaps: running().after_an_outage(1).course(batch(9, "c")) => STARTS_OVER;
    but_not_if_the_ledger_has_long_been_in_use_since:
        running().after_an_outage(100).course(batch(9, "c")) => OUT_OF_ORDER;
    nor_in_a_transaction:
        issued_transactional().after_an_outage(1).course(batch(9, "c").transactional()) => OUT_OF_ORDER;
    a_batch_that_fits_keeps_its_ledger: sent().after_an_outage(1).course(batch(5, "f")) => Course::Next;
    so_does_a_retry_if_the_ledger_has_been_in_use_since:
        two_in_doubt().after_an_outage(1).course(batch(2, "c")) => Course::Retry(1);
    otherwise_a_retry_is_written_again_behind_whatever_the_stopgap_wrote_again:
        running().after_an_outage(0).course(batch(0, "ab")) => STARTS_OVER;
    the_stopgaps_id_begins_no_other_ledger:
        unknown().course(batch(9, "c").fresh_id(FreshId::IssuedForStopgap(99, 0))) => STARTS_OVER;
    a_batch_in_doubt_may_have_been_acknowledged_there:
        two_in_doubt().after_an_outage(1).course(batch(4, "e")) => STARTS_OVER;
    the_clients_own_numbering_has_a_gap_too:
        followed().after_an_outage(1).course(batch(9, "c").no_longer_dropped()) => STARTS_OVER;
}

// Without a ledger.
table! {
    an_id_seen_issued_begins_at_sequence_zero:
        begins(issued().course(batch(0, "a"))) => Some((Mode::Renumbering, numbered(0)));
    an_unknown_producer_starts_over: unknown().course(batch(40, "a")) => STARTS_OVER;
    an_unknown_producers_sequence_zero_may_be_a_retry: unknown().course(batch(0, "a")) => STARTS_OVER;
    an_unknown_producer_may_be_renumbered_after_its_rule_is_gone:
        unknown().course(batch(40, "a").no_longer_dropped()) => STARTS_OVER;
    an_unknown_producer_is_followed_where_nothing_was_dropped:
        begins(unknown().course(batch(40, "a").never_dropped())) => Some((Mode::Following, numbered(40)));
    a_producer_older_than_the_rule_starts_over:
        unknown().issue(0, 0, None).course(batch(0, "a")) => STARTS_OVER;
    a_transaction_older_than_the_rule_is_followed:
        begins(unknown().issue(0, 0, Some(TRANSACTIONAL_ID)).course(batch(9, "a").transactional()))
        => Some((Mode::Following, numbered(9)));
    a_transactions_first_batch_cannot_skip_sequence_zero:
        issued_transactional().course(batch(2, "c").transactional()) => OUT_OF_ORDER;
}

// Starting over.
table! {
    a_fresh_id_begins_at_sequence_zero:
        begins(unknown().course(batch(40, "a").fresh_id(FRESH)))
        => Some((Mode::Renumbering, Numbering { producer_id: 99, epoch: 0, sequence: 0 }));
    without_a_fresh_id_the_client_retries:
        unknown().course(batch(40, "a").fresh_id(FreshId::Unavailable))
        => Course::Stop(Stop::Refuse(Refusal::NoProducerId));
    a_transaction_aborts_instead_of_changing_its_id:
        unknown().course(batch(0, "a").transactional().fresh_id(FRESH))
        => Course::Stop(Stop::Reject(UNKNOWN_PRODUCER_ID));
    starting_over_does_not_overtake_a_failed_batch:
        unknown().course(batch(40, "a").behind(Earlier::Failed)) => Course::Stop(Stop::ResendInOrder);
    starting_over_does_not_await_a_batch_that_was_given_up:
        unknown().course(batch(40, "a").behind(GIVEN_UP)) => STARTS_OVER;
    an_older_batch_after_starting_over_is_still_written:
        started_over().acked(0).course(batch(38, "yz")) => STARTS_OVER;
    a_stray_first_batch_does_not_stall_the_producer:
        started_over().acked(0).course(batch(50, "yz")) => STARTS_OVER;
    the_numbering_goes_on_in_a_topic_created_again:
        matches!(running().course(batch(2, "c").access(NEW_TOPIC)), Course::Begin(ledger) if ledger.upstream == running().state.ledgers.by_epoch[0].upstream) => true;
    so_it_does_from_a_batch_that_was_turned_down:
        begins(running().send(batch(2, "cD")).turned_down(1).course(batch(2, "cd").access(NEW_TOPIC)))
        => Some((Mode::Renumbering, running().state.ledgers.by_epoch[0].upstream));
    a_retry_that_lost_no_record_may_have_reached_the_new_topic:
        running().send(batch(2, "c")).in_doubt(1).course(batch(2, "c").access(NEW_TOPIC)) => Course::Retry(1);
    a_retry_does_not_overtake_a_batch_in_flight_to_the_new_topic:
        two_in_doubt().send(batch(2, "c")).course(batch(3, "d").access(NEW_TOPIC)) => WAITS;
    a_retry_leaves_no_gap_in_the_new_topic:
        two_in_doubt().course(batch(3, "d").access(NEW_TOPIC)) => STARTS_OVER;
    a_deleted_topics_acknowledgement_is_not_repeated:
        running().send(batch(2, "c")).acked(1).course(batch(2, "c").access(NEW_TOPIC))
        => Course::LeftToBroker(Numbering { sequence: running().state.ledgers.by_epoch[0].upstream.sequence, ..numbered(0) });
    a_retry_does_not_drop_for_a_deleted_topics_twins:
        running().send(batch(2, "cD")).in_doubt(1).course(batch(2, "cd").access(NEW_TOPIC)) => STARTS_OVER;
    a_failed_batch_that_a_later_success_has_passed_leaves_no_gap:
        running().send(batch(2, "c")).send(batch(3, "d").backdated()).in_doubt(1).acked(2).course(batch(4, "e").behind(GIVEN_UP))
        => Course::Next;
    a_broker_that_accepts_a_gap_has_lost_the_sequence:
        sent().send(batch(5, "f")).turned_down(1).acked(2).course(batch(2, "cde")) => STARTS_OVER;
}

// New batches.
table! {
    the_next_batch_follows_the_clients_sequence: sent().acked(1).course(batch(5, "f")) => Course::Next;
    a_producer_that_the_broker_knows_is_pipelined: sent().course(batch(5, "f")) => Course::Next;
    the_first_batch_goes_alone: issued().send(batch(0, "ab")).course(batch(2, "c")) => WAITS;
    nothing_overtakes_a_first_batch_in_doubt:
        issued().send(batch(0, "ab")).in_doubt(0).course(batch(2, "c")) => REFUSED;
    a_batch_goes_alone_after_a_long_pause:
        running().wait(3600).send(batch(2, "c")).course(batch(3, "d")) => WAITS;
    a_batch_dropped_whole_holds_up_no_first_batch:
        issued().send(batch(0, "AB")).course(batch(2, "c")) => Course::Next;
    a_gap_is_out_of_order: running().course(batch(3, "d")) => OUT_OF_ORDER;
    a_producer_goes_on_after_giving_a_batch_up:
        sent().turned_down(1).course(batch(5, "f").behind(GIVEN_UP)) => STARTS_OVER;
    a_producer_goes_on_after_giving_up_a_batch_dropped_whole:
        running().send(batch(2, "C")).course(batch(3, "d").behind(GIVEN_UP)) => STARTS_OVER;
    a_fenced_epoch_is_rejected:
        running().issue(1, 1, None).course(batch(2, "c"))
        => Course::Stop(Stop::Reject(INVALID_PRODUCER_EPOCH));
    a_new_epoch_begins_at_sequence_zero:
        begins(running().course(batch(0, "c").epoch(1)))
        => Some((Mode::Renumbering, Numbering { epoch: 1, ..numbered(0) }));
    a_producer_id_belongs_to_its_transactional_id:
        issued_transactional().course(batch(0, "a"))
        => Course::Stop(Stop::Reject(INVALID_PRODUCER_ID_MAPPING));
}

// Retries.
table! {
    a_retry_of_a_batch_in_doubt_repeats_it: sent().in_doubt(1).course(batch(2, "cde")) => Course::Retry(1);
    a_retry_of_a_batch_in_flight_repeats_it: sent().course(batch(2, "cde")) => Course::Retry(1);
    a_retry_after_the_lease_repeats_it:
        sent().wait(LEASE_SECONDS).course(batch(2, "cde")) => Course::Retry(1);
    a_retry_of_a_batch_turned_down_is_judged_again:
        sent().turned_down(1).course(batch(2, "cde")) => Course::Redo(1);
    a_retry_that_is_turned_down_leaves_the_doubt:
        sent().in_doubt(1).send(batch(2, "cde")).turned_down(2).course(batch(2, "cde")) => Course::Retry(1);
    a_later_batch_in_doubt_fixes_the_decisions_before_it:
        sent().send(batch(5, "f")).turned_down(1).in_doubt(2).course(batch(2, "cde")) => Course::Retry(1);
    a_decision_is_not_taken_back_under_a_later_batch_in_flight:
        sent().send(batch(5, "f")).turned_down(1).course(batch(2, "cde")) => WAITS;
    a_split_batch_in_doubt_keeps_its_verdicts:
        sent().in_doubt(1).course(batch(2, "cd")) => Course::RetryFirstPart(1);
    the_second_half_of_a_split_batch_awaits_the_first: sent().in_doubt(1).course(batch(4, "e")) => REFUSED;
    other_records_do_not_reuse_sequences_in_doubt: sent().in_doubt(1).course(batch(2, "xyz")) => STARTS_OVER;
    other_records_are_not_acknowledged_as_a_retry: running().course(batch(0, "xy")) => STARTS_OVER;
    an_acknowledged_batch_gets_its_offset_again:
        running().course(batch(0, "ab")) => Course::Stop(Stop::Acknowledged(Some(100)));
    no_offset_is_true_of_a_batch_with_drops:
        sent().acked(1).course(batch(2, "cde")) => Course::Stop(Stop::Acknowledged(None));
    old_records_leave_an_earlier_batchs_retry_to_the_broker:
        sent().send(batch(5, "f").backdated()).in_doubt(1).acked(2).course(batch(2, "cde"))
        => Course::Retry(1);
    a_batch_of_an_ended_transaction_is_not_acknowledged_in_the_next:
        issued_transactional().send(batch(0, "aB").transactional()).acked(0).next_transaction()
            .course(batch(0, "ab").transactional()) => OUT_OF_ORDER;
    verdicts_of_an_ended_transaction_are_not_repeated_in_the_next:
        issued_transactional().send(batch(0, "aB").transactional()).in_doubt(0).next_transaction()
            .course(batch(0, "ab").transactional()) => Course::Stop(Stop::Reject(UNKNOWN_PRODUCER_ID));
}

// The client's right to write.
table! {
    the_next_batch_needs_no_check: running().course(batch(2, "c").access(UNCHECKED)) => Course::Next;
    a_first_batch_as_issued_needs_no_check:
        begins(issued().course(batch(0, "a").access(UNCHECKED))) => Some((Mode::Renumbering, numbered(0)));
    a_stranger_cannot_begin_an_epoch:
        running().course(batch(0, "c").epoch(1).access(UNCHECKED)) => NEEDS_ACCESS;
    a_stranger_cannot_start_a_producer_over:
        running().course(batch(0, "xy").access(UNCHECKED)) => NEEDS_ACCESS;
    a_stranger_gets_no_acknowledgement: running().course(batch(0, "ab").access(UNCHECKED)) => NEEDS_ACCESS;
    an_unverified_retry_of_a_whole_batch_goes_to_the_broker_as_before:
        sent().acked(1).send(batch(5, "f")).acked(2).course(batch(5, "f").access(Access::Unverified))
        => Course::Stop(Stop::Pass(numbered(4)));
    an_unverified_retry_of_a_batch_with_drops_starts_over_rather_than_stall:
        sent().acked(1).course(batch(2, "cde").access(Access::Unverified))
        => Course::Stop(Stop::NeedsFreshId);
}

// Producers that are only followed.
table! {
    a_followed_producer_is_never_made_to_wait:
        followed().course(batch(2, "c").never_dropped()) => Course::Next;
    a_followed_retry_is_the_brokers_to_answer:
        followed().acked(0).course(batch(0, "ab").never_dropped()) => Course::Stop(Stop::Pass(numbered(0)));
    a_followed_gap_reaches_the_broker_as_it_is:
        begins(followed().course(batch(9, "c").never_dropped())) => Some((Mode::Following, numbered(9)));
    a_producer_followed_from_its_first_batch_repeats_nothing:
        is_wary(issued().course(batch(0, "a").never_dropped())) => Some(false);
    one_that_is_older_than_the_rule_may_reuse_even_its_first_sequence:
        is_wary(issued().course(batch(0, "a").ruled_since(2))) => Some(true);
    a_producer_met_in_mid_sequence_may_reuse_one:
        is_wary(issued().course(batch(3, "a").never_dropped())) => Some(true);
    a_transaction_met_in_mid_sequence_may_reuse_one:
        is_wary(unknown().issue(0, 0, Some(TRANSACTIONAL_ID)).course(batch(9, "a").transactional()))
        => Some(true);
    a_gap_may_hide_a_sequence_that_is_then_reused:
        is_wary(followed().course(batch(9, "c").never_dropped())) => Some(true);
    a_first_batch_without_a_rule_goes_unrecorded:
        is_wary(issued().course(batch(0, "a").without_rule())) => Some(true);
    a_later_batch_without_a_rule_goes_unrecorded:
        is_wary(followed().acked(0).course(batch(2, "c").without_rule())) => Some(true);
    a_topic_created_again_may_have_seen_the_sequence:
        is_wary(followed().course(batch(2, "c").never_dropped().access(NEW_TOPIC))) => Some(true);
    a_followed_producer_is_fenced_by_the_broker:
        followed().issue(1, 1, None).course(batch(2, "c").never_dropped()) => Course::LeftToBroker(numbered(2));
    a_followed_producer_starts_over_once_the_rule_drops:
        followed().acked(0).course(batch(2, "c")) => STARTS_OVER;
}
