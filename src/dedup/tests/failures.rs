//! What a connection's failed batches mean for those that follow them.

use super::builder::numbered;
use crate::dedup::Failure::{Error, HeldBack, MustComeFirst};
use crate::dedup::{Earlier, Failure, Failures, PartitionKey};
use crate::wire::batch::Numbering;

const PARTITION: PartitionKey = (1, 0);

fn failed(batches: &[(i32, Failure)]) -> Failures {
    let mut failures = Failures::default();
    for &(sequence, failure) in batches {
        failures.failed(PARTITION, numbered(sequence), failure);
    }
    failures
}

fn arrive(failures: &mut Failures, partition: PartitionKey, batch: Numbering) -> Earlier {
    let arrival = failures.arrived(partition, batch);
    failures.before(partition, batch, arrival)
}

/// What the last of `arrivals` is told after these failures.
fn last_of(batches: &[(i32, Failure)], arrivals: &[i32]) -> Earlier {
    let (mut failures, mut earlier) = (failed(batches), None);
    for &sequence in arrivals {
        earlier = Some(arrive(&mut failures, PARTITION, numbered(sequence)));
    }
    earlier.expect("a batch arrives")
}

fn after_a_refusal(partition: PartitionKey, batch: Numbering) -> Earlier {
    arrive(&mut failed(&[(0, MustComeFirst)]), partition, batch)
}

table! {
    a_batch_behind_an_error_knows_of_it: last_of(&[(0, Error)], &[2]) => Earlier::Failed;
    a_batch_behind_a_refusal_knows_of_it: last_of(&[(0, Error), (2, MustComeFirst)], &[4]) => Earlier::MustComeFirst;
    the_earliest_failure_counts_in_whatever_order_they_are_heard:
        last_of(&[(4, Error), (0, Error)], &[2]) => Earlier::Failed;
    sequences_wrap: last_of(&[(i32::MAX, MustComeFirst)], &[0]) => Earlier::MustComeFirst;
    a_retry_is_not_behind_itself: last_of(&[(0, MustComeFirst)], &[0]) => Earlier::Fine;
    a_retry_clears_the_failure: last_of(&[(0, MustComeFirst)], &[0, 2]) => Earlier::Fine;
    a_refusal_behind_a_retried_batch_is_remembered:
        last_of(&[(0, Error), (2, MustComeFirst)], &[0, 4]) => Earlier::MustComeFirst;
    an_abort_outranks_the_refusals_behind_it:
        last_of(&[(2, HeldBack), (0, Failure::Aborts)], &[2, 4]) => Earlier::Aborted;
    a_retry_clears_an_abort: last_of(&[(0, Failure::Aborts)], &[0, 2]) => Earlier::Fine;
    retries_in_order_clear_every_refusal: last_of(&[(0, Error), (2, MustComeFirst)], &[0, 2, 4]) => Earlier::Fine;
    a_held_back_batch_that_comes_first_shows_the_failed_one_given_up:
        last_of(&[(0, MustComeFirst), (2, HeldBack)], &[2]) => Earlier::GivenUp { another_failed: false };
    a_batch_that_was_given_up_holds_back_no_more:
        last_of(&[(0, MustComeFirst), (2, HeldBack)], &[2, 4]) => Earlier::Fine;
    a_batch_resent_in_its_turn_gives_nothing_up:
        last_of(&[(0, MustComeFirst), (2, HeldBack)], &[0, 2]) => Earlier::Fine;
    a_batch_resent_behind_a_second_refusal_gives_nothing_up:
        last_of(&[(0, MustComeFirst), (2, MustComeFirst), (4, HeldBack)], &[2, 4]) => Earlier::MustComeFirst;
    a_new_batch_behind_held_back_ones_gives_nothing_up:
        last_of(&[(0, MustComeFirst), (2, HeldBack)], &[4]) => Earlier::MustComeFirst;
    another_partition_is_unaffected: after_a_refusal((1, 1), numbered(2)) => Earlier::Fine;
    another_producer_is_unaffected:
        after_a_refusal(PARTITION, Numbering { producer_id: 8, ..numbered(2) }) => Earlier::Fine;
    a_new_epoch_is_unaffected:
        after_a_refusal(PARTITION, Numbering { epoch: 1, ..numbered(2) }) => Earlier::Fine;
}

#[test]
fn an_old_epochs_failure_leaves_a_new_epochs_standing() {
    let (mut failures, in_epoch_1) =
        (Failures::default(), |sequence| Numbering { epoch: 1, ..numbered(sequence) });
    failures.failed(PARTITION, in_epoch_1(0), MustComeFirst);
    failures.failed(PARTITION, numbered(7), Error);
    assert_eq!(arrive(&mut failures, PARTITION, in_epoch_1(2)), Earlier::MustComeFirst);
}

#[test]
fn a_failure_that_was_crowded_out_is_not_taken_for_success() {
    let mut failures = failed(&[(0, MustComeFirst)]);
    for producer_id in 100..10_000 {
        failures.failed(PARTITION, Numbering { producer_id, ..numbered(0) }, Error);
    }
    assert_eq!(arrive(&mut failures, PARTITION, numbered(2)), Earlier::Unknown);
}
