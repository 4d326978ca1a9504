//! What the broker is sent, what its answers acknowledge, and what the store is told to save.

use super::builder::*;
use crate::dedup::ledger::{Acknowledged, DECISIONS_MAX};
use crate::dedup::sequence::Course;
use crate::dedup::{ClaimId, Edited, FreshId, Outcome, Refusal, Stop, Treatment, Verdicts, apply};

/// Attempt 1 is in flight, with sequences 2 to 4, of which one is dropped.
fn sent() -> Scene {
    running().send(batch(2, "cDe"))
}

impl Scene {
    /// The broker's first sequence for the batch, and the indexes that are dropped from it.
    fn upstream(mut self, batch: Batch) -> (i32, Vec<u32>) {
        self.attempt(batch);
        let attempt = self.attempts.pop().unwrap();
        (attempt.upstream.sequence, attempt.verdicts.indexes().collect())
    }

    /// The decisions that the broker's acknowledgement covers for the first time, with their claims.
    fn acknowledges(mut self, attempt: usize) -> Vec<(u64, Vec<ClaimId>)> {
        let acknowledged = self.outcome(attempt, WRITTEN).0.acknowledged;
        acknowledged.into_iter().map(|Acknowledged { id, claims, .. }| (id, claims.to_vec())).collect()
    }

    fn answer_dropped(&mut self, attempt: usize) -> Option<bool> {
        apply::dropped_whole(&mut self.state, &self.attempts[attempt]).map(|(first, _)| first)
    }

    /// Sends so many batches of one record after those of `running`.
    fn stream(self, batches: usize, answer: fn(Self, usize) -> Self) -> Self {
        (1..=batches).fold(self, |scene, attempt| answer(scene.send(batch(attempt as i32 + 1, "x")), attempt))
    }
}

// The broker's sequences.
table! {
    a_drop_lowers_all_later_sequences: sent().upstream(batch(5, "f")) => (4, vec![]);
    a_batch_dropped_whole_takes_no_sequence:
        running().send(batch(2, "CD")).upstream(batch(4, "e")) => (2, vec![]);
    a_retry_repeats_its_sequence_and_its_drops: sent().in_doubt(1).upstream(batch(2, "CdE")) => (2, vec![1]);
    a_batch_turned_down_gets_new_verdicts: sent().turned_down(1).upstream(batch(2, "CdE")) => (2, vec![0, 2]);
    later_batches_follow_the_new_verdicts:
        sent().send(batch(5, "f")).turned_down(1).turned_down(2).send(batch(2, "cde")).upstream(batch(5, "f"))
        => (5, vec![]);
    the_first_half_of_a_split_keeps_its_drops: sent().in_doubt(1).upstream(batch(2, "cd")) => (2, vec![1]);
    the_second_half_of_a_split_follows_what_the_first_kept:
        running().send(batch(2, "CdeF")).in_doubt(1).send(batch(2, "cd")).acked(2).upstream(batch(4, "ef"))
        => (3, vec![1]);
    the_clients_sequence_wraps:
        unknown().send(batch(i32::MAX, "ab").fresh_id(FreshId::Issued(99, 0))).acked(0)
            .upstream(batch(1, "c")) => (2, vec![]);
}

const NO_ID: crate::dedup::Access = crate::dedup::Access::Confirmed([0; 16]);

// Acknowledgements.
table! {
    an_acknowledgement_covers_an_earlier_batch_in_doubt:
        sent().send(batch(5, "f")).in_doubt(1).acknowledges(2) => [(1, vec![1]), (2, vec![2])];
    old_records_prove_no_earlier_batch:
        sent().send(batch(5, "f").backdated()).in_doubt(1).acknowledges(2) => [(2, vec![2])];
    without_the_topics_id_a_batch_proves_no_earlier_one:
        issued().send(batch(0, "a").access(NO_ID)).acked(0)
            .send(batch(1, "b").access(NO_ID)).send(batch(2, "c").access(NO_ID)).in_doubt(1)
            .acknowledges(2) => [(2, vec![2])];
    a_followed_batch_proves_no_earlier_one:
        issued().send(batch(0, "a").never_dropped()).send(batch(1, "b").never_dropped()).in_doubt(0)
            .acknowledges(1) => [(1, vec![1])];
    a_batch_that_was_turned_down_is_never_covered:
        sent().send(batch(5, "f")).turned_down(1).acknowledges(2) => [(2, vec![2])];
    an_acknowledgement_settles_the_claims_of_every_attempt:
        sent().in_doubt(1).send(batch(2, "cde")).acknowledges(2) => [(1, vec![1, 2])];
    a_batch_is_acknowledged_once: sent().send(batch(2, "cde")).acked(1).acknowledges(2) => [];
    half_of_a_split_settles_none_of_the_wholes_claims:
        sent().in_doubt(1).send(batch(2, "cd")).acknowledges(2).pop().unwrap().1 => [2];
    a_lone_attempt_that_is_turned_down_is_over: sent().outcome(1, Outcome::TurnedDown).0.retried => false;
    an_attempt_that_is_turned_down_may_have_a_retry_in_flight:
        sent().send(batch(2, "cde")).outcome(1, Outcome::TurnedDown).0.retried => true;
    a_producer_in_doubt_is_marked: sent().in_doubt(1).state.producer.in_doubt_until > NOW => true;
}

// Batches that are dropped whole.
table! {
    a_dropped_batch_is_acknowledged_after_earlier_ones:
        sent().send(batch(5, "F")).acked(1).answer_dropped(2) => Some(true);
    a_dropped_batch_does_not_vouch_for_one_in_flight: sent().send(batch(5, "F")).answer_dropped(2) => None;
    a_dropped_batch_does_not_vouch_for_one_in_doubt:
        sent().send(batch(5, "F")).in_doubt(1).answer_dropped(2) => None;
    a_dropped_batch_does_not_vouch_for_one_turned_down:
        sent().send(batch(5, "F")).turned_down(1).answer_dropped(2) => None;
    a_dropped_batch_whose_decision_was_taken_back_is_refused:
        sent().send(batch(5, "F")).turned_down(1).send(batch(2, "cde")).acked(3).answer_dropped(2) => None;
    a_dropped_batch_leaves_its_partition_to_be_added_to_the_transaction:
        issued_transactional().send(batch(0, "A").transactional()).state.producer.transaction.unwrap()
            .answered => Some((0, partition()));
}

// What is kept, and what is saved.
table! {
    the_last_five_batches_can_be_retried:
        running().stream(100, Scene::acked).course(batch(97, "x"))
        => Course::Stop(Stop::Acknowledged(Some(100)));
    a_batch_in_doubt_is_never_forgotten:
        running().stream(DECISIONS_MAX - 1, Scene::in_doubt).course(batch(2, "x")) => Course::Retry(0);
    a_full_ledger_takes_no_more:
        running().stream(DECISIONS_MAX, Scene::in_doubt).course(batch(DECISIONS_MAX as i32 + 2, "x"))
        => Course::Stop(Stop::Refuse(Refusal::EarlierBatch));
    a_write_in_a_new_epoch_fences_the_old:
        running().send(batch(0, "c").epoch(1)).acked(1).state.ledgers.oldest_epoch => 1;
    a_new_epoch_that_is_turned_down_fences_nothing:
        running().send(batch(0, "c").epoch(1)).turned_down(1).course(batch(2, "c")) => Course::Next;
    a_new_ledger_is_saved_whole: issued().attempt(batch(0, "a")).ledgers => Edited::All;
    a_new_decision_is_saved: running().attempt(batch(2, "c")).ledgers => Edited::Decisions(0, 1..2);
    a_retry_is_saved: sent().in_doubt(1).attempt(batch(2, "cde")).ledgers => Edited::Attempts(1);
    a_split_is_saved_whole: sent().in_doubt(1).attempt(batch(2, "cd")).ledgers => Edited::All;
    a_doubt_is_saved: sent().outcome(1, Outcome::InDoubt).1.ledgers => Edited::Attempts(1);
    every_covered_decision_is_saved:
        sent().send(batch(5, "f")).outcome(2, WRITTEN).1.ledgers => Edited::Decisions(0, 1..3);
}

#[test]
fn a_dropped_batch_is_counted_once() {
    let mut scene = running().send(batch(2, "C"));
    assert_eq!([scene.answer_dropped(1), scene.answer_dropped(1)], [Some(true), Some(false)]);
}

#[test]
fn a_brokers_record_error_names_the_clients_record() {
    let duplicates = vec![(0, 0), (2, 0), (3, 0)];
    let verdicts = Verdicts { duplicates, treatment: Treatment::Drop, ..Verdicts::default() };
    assert_eq!([0, 1, 2].map(|index| verdicts.client_index(index)), [1, 4, 5]);
}
