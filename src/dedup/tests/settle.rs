//! What the broker's answer makes of a batch's claim.

use super::builder::*;
use crate::dedup::settle::settlement;
use crate::dedup::{
    ClaimState, Durability, EndRequest, InLedger, InTransaction, Outcome, RETRY_EXPECTED_WITHIN, Settlement,
};

const AWAITS_RETRY: Settlement =
    Settlement::Doubt { expires_at: crate::dedup::Time(NOW.0 + RETRY_EXPECTED_WITHIN.as_millis() as u64) };

/// Of the last attempt.
fn settled(mut scene: Scene, outcome: Outcome) -> Settlement {
    let last = scene.attempts.len() - 1;
    let (recorded, _) = scene.outcome(last, outcome);
    let transaction = recorded.acknowledged.last().map_or(InTransaction::Unknown, |own| own.transaction);
    settlement(&scene.attempts[last], outcome, transaction, &recorded, NOW)
}

fn written(base_offset: Option<i64>, durability: Durability) -> Outcome {
    Outcome::Written { base_offset, durability }
}

fn sent() -> Scene {
    issued().send(batch(0, "aBc"))
}

fn in_transaction() -> Scene {
    issued_transactional().send(batch(0, "aBc").transactional())
}

table! {
    a_replicated_write_is_remembered_up_to_its_last_kept_record:
        settled(sent(), WRITTEN) => Settlement::Remember { replicated: true, end_offset: Some(102) };
    a_write_that_only_the_leader_has_is_unproven:
        settled(sent(), written(Some(100), Durability::LeaderOnly)) => Settlement::UNPROVEN;
    an_observed_write_is_not_taken_for_replicated:
        settled(sent(), written(Some(100), Durability::Unasked))
        => Settlement::Remember { replicated: false, end_offset: Some(102) };
    a_batch_turned_down_is_released: settled(sent(), Outcome::TurnedDown) => Settlement::Release;
    a_batch_in_doubt_awaits_its_retry: settled(sent(), Outcome::InDoubt) => AWAITS_RETRY;
    a_retry_turned_down_may_have_been_written_before:
        settled(sent().in_doubt(0).send(batch(0, "abc")), Outcome::TurnedDown) => AWAITS_RETRY;
    a_write_in_a_transaction_is_held_until_its_end:
        settled(in_transaction(), WRITTEN)
        => Settlement::Join { expires_at: after(60), end_offset: Some(102) };
    a_write_does_not_join_the_next_transaction:
        settled(in_transaction().next_transaction(), WRITTEN) => Settlement::UNPROVEN;
    an_unreplicated_write_joins_no_transaction:
        settled(in_transaction(), written(Some(100), Durability::LeaderOnly)) => Settlement::UNPROVEN;
    an_unproven_write_raises_floors: Settlement::UNPROVEN.raises_floors(ClaimState::InFlight) => true;
    an_aborted_write_raises_floors: Settlement::Release.raises_floors(ClaimState::Joined) => true;
    a_write_turned_down_raises_no_floor: Settlement::Release.raises_floors(ClaimState::InFlight) => false;
}

#[test]
fn a_write_does_not_join_a_sealed_transaction() {
    let mut scene = in_transaction();
    let abort = EndRequest { name: TRANSACTIONAL_ID, producer_id: PRODUCER_ID, epoch: 0, commit: false };
    scene.state.producer.seal(abort, [100, 2], NOW);
    assert_eq!(settled(scene, WRITTEN), Settlement::UNPROVEN);
}

#[test]
fn a_plain_producers_batch_in_doubt_is_looked_up_at_once() {
    let mut attempt = sent().attempts.remove(0);
    attempt.ledger = InLedger::No;
    let settled = settlement(&attempt, Outcome::InDoubt, InTransaction::No, &Default::default(), NOW);
    assert_eq!(settled, Settlement::Doubt { expires_at: NOW });
}
