//! When a transaction's records may justify drops: in it while it is open, and after a certain commit.

use std::time::Duration;

use super::builder::*;
use crate::dedup::EndOutcome::{Failed, Ignored, Retriable, Succeeded};
use crate::dedup::transaction::{Finish, Issue};
use crate::dedup::{EndOutcome, EndRequest, Ending, Producer, Sealed, Settlement, Time};

const COMMIT: EndRequest =
    EndRequest { name: TRANSACTIONAL_ID, producer_id: PRODUCER_ID, epoch: 0, commit: true };
const ABORT: EndRequest = EndRequest { commit: false, ..COMMIT };
const REMEMBER: Settlement = Settlement::Remember { replicated: true, end_offset: None };
const TIMEOUT: Option<Duration> = Some(Duration::from_secs(60));

/// Transactions have serials from 1 on, and EndTxn requests are numbered from 0.
struct Story {
    producer: Producer,
    endings: Vec<Ending>,
    /// What the last step made of a transaction's claims.
    finished: Option<Finish>,
    now: Time,
}

fn open() -> Story {
    Story { producer: issued_transactional().state.producer, endings: Vec::new(), finished: None, now: NOW }
}

fn in_doubt(serial: u64, expires_at: Time) -> Option<Finish> {
    Some((serial, Settlement::Doubt { expires_at }))
}

fn issue(epoch: i16, timeout: Option<Duration>) -> Issue {
    Issue { epoch, transactional: Some((TRANSACTIONAL_ID, timeout)), asked_at: NOW, revision: 1 }
}

impl Story {
    fn serial(&self) -> u64 {
        self.producer.transaction.as_ref().unwrap().serial
    }

    fn ask(mut self, request: EndRequest) -> Self {
        let ids = [100 + self.endings.len() as u64, self.serial() + 1];
        let (sealed, finished) = self.producer.seal(request, ids, self.now);
        self.endings.extend(sealed.ending);
        Self { finished, ..self }
    }

    fn answer(mut self, request: usize, outcome: EndOutcome) -> Self {
        let (ending, next) = (self.endings[request], self.serial() + 1);
        let finished = self.producer.transaction.as_mut().unwrap().end(ending, outcome, next, self.now);
        Self { finished, ..self }
    }

    fn issue(mut self, issue: Issue) -> Self {
        let finished = self.producer.issue(issue, Time(0), self.serial() + 1, self.now).flatten();
        Self { finished, ..self }
    }

    fn at(self, now: Time) -> Self {
        Self { now, ..self }
    }

    fn is_open(&self) -> bool {
        self.producer.transaction.as_ref().unwrap().is_open(self.now)
    }
}

/// The first abort is still on its way when its retry ends transaction 1.
fn with_a_stray_abort() -> Story {
    open().ask(ABORT).ask(ABORT).answer(1, Succeeded)
}

// Sealing.
table! {
    a_transaction_is_sealed_before_the_broker_answers: open().ask(ABORT).is_open() => false;
    a_commit_seals_too: open().ask(COMMIT).is_open() => false;
    a_fenced_producer_seals_nothing: open().issue(issue(1, TIMEOUT)).ask(ABORT).is_open() => true;
    another_transactional_id_seals_nothing: open().ask(EndRequest { name: 5, ..ABORT }).is_open() => true;
    an_unauthorised_request_lifts_its_seal: open().ask(ABORT).answer(0, Ignored).is_open() => true;
    a_retriable_error_leaves_the_seal:
        open().ask(ABORT).answer(0, Retriable).at(after(600)).is_open() => false;
    the_next_transaction_is_open: open().ask(COMMIT).answer(0, Succeeded).is_open() => true;
    a_stray_abort_seals_the_next_transaction: with_a_stray_abort().is_open() => false;
    a_stray_abort_does_not_seal_for_ever: with_a_stray_abort().at(after(600)).is_open() => true;
    endless_requests_put_the_claims_in_doubt:
        (0..17).fold(open(), |story, _| story.ask(COMMIT)).finished => in_doubt(1, NOW);
}

// Ending.
table! {
    a_commit_is_remembered: open().ask(COMMIT).answer(0, Succeeded).finished => Some((1, REMEMBER));
    a_commit_is_remembered_after_many_retriable_errors:
        (0..40).fold(open(), |story, request| story.ask(COMMIT).answer(request, Retriable))
            .ask(COMMIT).answer(40, Succeeded).finished => Some((1, REMEMBER));
    an_abort_releases: open().ask(ABORT).answer(0, Succeeded).finished => Some((1, Settlement::Release));
    a_failed_commit_releases: open().ask(COMMIT).answer(0, Failed).finished => Some((1, Settlement::Release));
    a_retriable_error_settles_nothing: open().ask(COMMIT).answer(0, Retriable).finished => None;
    a_commit_beside_an_abort_is_in_doubt:
        open().ask(ABORT).ask(COMMIT).answer(1, Succeeded).finished => in_doubt(1, NOW);
    a_commit_after_an_abort_that_timed_out_is_in_doubt:
        open().ask(ABORT).answer(0, Retriable).ask(COMMIT).answer(1, Succeeded).finished => in_doubt(1, NOW);
    a_commit_under_a_stray_abort_is_in_doubt:
        with_a_stray_abort().ask(COMMIT).answer(2, Succeeded).finished => in_doubt(2, NOW);
    an_abort_after_an_unanswered_commit_is_in_doubt:
        open().ask(COMMIT).ask(ABORT).answer(1, Failed).finished => in_doubt(1, NOW);
    a_late_commit_does_not_commit_the_next_transaction:
        open().ask(COMMIT).ask(COMMIT).answer(1, Succeeded).answer(0, Succeeded).finished => None;
    a_very_late_abort_puts_the_next_transaction_in_doubt:
        with_a_stray_abort().at(after(600)).answer(0, Succeeded).finished => in_doubt(2, after(600));
}

// New epochs.
table! {
    a_new_instance_aborts_the_open_transaction:
        open().issue(issue(1, TIMEOUT)).finished => Some((1, Settlement::Release));
    a_new_instance_leaves_an_unanswered_commit_in_doubt:
        open().ask(COMMIT).issue(issue(1, TIMEOUT)).finished => in_doubt(1, NOW);
    an_end_that_the_store_missed_may_have_been_a_commit:
        open().issue(issue(1, None)).finished => in_doubt(1, NOW);
    a_repeated_epoch_leaves_the_transaction_alone: open().issue(issue(0, TIMEOUT)).serial() => 1;
    an_epoch_from_a_transactions_end_keeps_the_timeout:
        open().issue(issue(1, None)).producer.transaction.map(|transaction| transaction.timeout) => TIMEOUT;
    an_epoch_asked_for_before_a_loss_of_state_may_have_been_used:
        Producer::default().issue(issue(3, TIMEOUT), NOW, 1, NOW) => None;
}

#[test]
fn a_transaction_whose_records_were_all_dropped_is_given_a_partition() {
    let mut producer = issued_transactional().send(batch(0, "A").transactional()).state.producer;
    let (Sealed { enlist, .. }, _) = producer.seal(COMMIT, [100, 2], NOW);
    assert_eq!(enlist, Some(partition()));
}
