//! Where an idempotent batch stands in its producer's order: the one state machine for that.
//! It reads the ledger and the connection's failures, and changes neither.
//!
//! The broker's sequence is never guessed. Even sequence 0 may be a retry of a batch that was decided
//! before the proxy lost its state. Deciding it afresh could give other records a range that the
//! broker has seen, and the broker would acknowledge them without writing them.

use std::time::Duration;

use super::ledger::{DECISIONS_MAX, distance, precedes};
use super::{
    Access, Decision, Earlier, FreshId, InTransaction, Ledger, Mode, Offer, ProducerState, Progress, Refusal,
    Stop, Time,
};
use crate::wire::batch::Numbering;
use crate::wire::error_code::{
    INVALID_PRODUCER_EPOCH, INVALID_PRODUCER_ID_MAPPING, OUT_OF_ORDER_SEQUENCE_NUMBER, UNKNOWN_PRODUCER_ID,
};

/// The batches that an idempotent producer can have in flight.
const IN_FLIGHT_MAX: u8 = 5;
/// A broker forgets idle producers, and then accepts any sequence.
const CONFIRMATION_LASTS: Duration = Duration::from_secs(60);
/// A stray batch may have fitted a ledger that its client had left behind, up to so long after a stopgap's last.
const STRAYS_EXPECTED_FOR: Duration = Duration::from_secs(60);
/// An attempt that is older than this may be one whose outcome could not be saved.
const ANSWER_EXPECTED_WITHIN: Duration = Duration::from_secs(2);
const HOLD_BACK: Stop = Stop::Refuse(Refusal::EarlierBatch);
const WAIT: Course = Course::Stop(Stop::Wait(Refusal::EarlierBatch, None));
const OUT_OF_ORDER: Course = Course::Stop(Stop::Reject(OUT_OF_ORDER_SEQUENCE_NUMBER));

/// What is to be done with a batch, and with its ledger. Indexes are into the ledger's decisions.
#[derive(Clone, Debug, PartialEq)]
pub enum Course {
    /// It is the first batch of this ledger, which replaces any of its epoch.
    Begin(Ledger),
    /// It comes next.
    Next,
    /// It comes in place of this decision and all later ones, which the broker has turned down.
    Redo(usize),
    /// It repeats this decision, which is not yet acknowledged.
    Retry(usize),
    /// It repeats the first records of this decision: Java splits a batch that was too large.
    RetryFirstPart(usize),
    /// The ledger cannot place it, but the broker can judge it under this numbering.
    LeftToBroker(Numbering),
    Stop(Stop),
}

/// What a ledger makes of a batch's sequence and contents.
enum Fit {
    Course(Course),
    /// It repeats the acknowledged decision at this index.
    Done(usize),
    /// An earlier batch must be acknowledged first, and no attempt at it is in flight.
    Blocked,
    Ahead,
    /// It is older than all that the ledger knows, or belongs to an ended transaction.
    Stale,
    /// It has other records than were, or may have been, written under its sequences.
    Contradicts,
}

/// Whether the batch must not even be looked at before a failed one has come again. It needs no ledger.
pub fn held_back(offer: &Offer<'_>) -> Option<Stop> {
    match offer.earlier {
        // A twin that justified a drop now may be put below its floor by the retry. And a broker with no
        // state for the producer accepts a gap, so librdkafka would take a refused batch for delivered.
        Earlier::MustComeFirst => Some(HOLD_BACK),
        // Java has by now forgotten the partition's batches. Told to retry one, it would lose track of it, and
        // its abort would wait for the delivery timeout.
        Earlier::Aborted => Some(Stop::Reject(UNKNOWN_PRODUCER_ID)),
        Earlier::Unknown => Some(Stop::ResendInOrder),
        _ => None,
    }
}

pub fn classify(state: &ProducerState, offer: &Offer<'_>, now: Time) -> Course {
    let (producer, client) = (&state.producer, offer.numbering);
    let name = producer.transaction.as_ref().map(|transaction| transaction.name);
    let course = match state.ledgers.get(client.epoch) {
        _ if producer.issued_in.is_some() && name != offer.transactional => {
            Course::Stop(Stop::Reject(INVALID_PRODUCER_ID_MAPPING))
        }
        _ if client.epoch < state.ledgers.oldest_epoch.max(producer.epoch) => {
            Course::Stop(Stop::Reject(INVALID_PRODUCER_EPOCH))
        }
        ledger if is_left_behind(ledger, state.unseen_until, offer, now) => start_over(offer),
        Some(ledger) => with_ledger(ledger, offer, producer.transaction_of(offer), now),
        None => without_ledger(state, offer),
    };
    // Anyone who can log in can send any producer id. Until the client is known to have the right to
    // write, its batch may take only the course that the broker's refusal undoes.
    let is_ordinary = match &course {
        Course::Next | Course::Stop(Stop::Wait(..)) => true,
        Course::Stop(Stop::Pass(_)) => {
            state.ledgers.get(client.epoch).is_some_and(|ledger| ledger.mode == Mode::Following)
        }
        Course::Begin(ledger) => {
            let is_as_issued = producer.issued_in.is_some() && client.epoch == producer.epoch;
            is_as_issued && state.ledgers.get(client.epoch).is_none() && ledger.upstream == client
        }
        _ => false,
    };
    match course {
        _ if offer.access.is_unchecked() && !is_ordinary => Course::Stop(Stop::NeedsAccess),
        Course::Stop(Stop::Reject(_)) if !offer.drop_history.ever_dropped => Course::LeftToBroker(client),
        course => course,
    }
}

/// Whether the client seems to have had earlier batches acknowledged under a stopgap's id. The broker would find a
/// gap before this one. Without a stopgap, that gap is the client's own, and the broker's to turn down.
fn is_left_behind(ledger: Option<&Ledger>, unseen_until: Time, offer: &Offer<'_>, now: Time) -> bool {
    if unseen_until == Time(0) || offer.transactional.is_some() || !offer.drop_history.ever_dropped {
        return false;
    }
    let sequence = offer.numbering.sequence;
    let Some(ledger) = ledger.filter(|ledger| ledger.mode == Mode::Renumbering) else { return sequence != 0 };
    let is_overdue = |earlier: &Decision| {
        precedes(earlier.sequence, sequence) && earlier.has_failed(now + offer.lease - ANSWER_EXPECTED_WITHIN)
    };
    // The batch before it may have been written again there, and must not stay the later of the two.
    let is_repeated = |decision: &Decision| decision.sequence == sequence && decision.may_be_written(now);
    let confirmed_at = ledger.confirmed_at.unwrap_or_default();
    confirmed_at - STRAYS_EXPECTED_FOR <= unseen_until
        && offer.earlier != Earlier::Failed
        && (precedes(ledger.next, sequence)
            || ledger.outstanding(ledger.decisions.len()).iter().any(is_overdue)
            || (confirmed_at <= unseen_until && ledger.decisions.iter().any(is_repeated)))
}

fn without_ledger(state: &ProducerState, offer: &Offer<'_>) -> Course {
    let is_transactional = offer.transactional.is_some();
    // Batches pass unrecorded while their topic has no rule, and a client may reuse a failed one's sequence.
    let is_older_than_rule = state.producer.issued_in < offer.drop_history.ruled_since;
    let misses_batches = offer.numbering.sequence != 0 || offer.rule.is_none() || is_older_than_rule;
    match (offer.drop_history.dropping_since, state.producer.issued_in) {
        // Every batch that it has sent here would have left a ledger.
        (Some(since), Some(issued_in)) if issued_in >= since => match offer.numbering.sequence {
            0 => Course::Begin(as_numbered(Mode::Renumbering, offer)),
            _ if is_transactional => OUT_OF_ORDER,
            _ => start_over(offer),
        },
        // It is older than the rule. With no ledger here it has never been renumbered.
        (Some(_), Some(_)) if is_transactional || offer.access == Access::Unverified => {
            follow(offer, misses_batches)
        }
        (None, Some(_)) => follow(offer, misses_batches),
        (None, None) if !offer.drop_history.ever_dropped => follow(offer, true),
        _ => start_over(offer),
    }
}

fn with_ledger(ledger: &Ledger, offer: &Offer<'_>, transaction: InTransaction, now: Time) -> Course {
    let created_again = ledger.topic_id.zip(offer.access.topic_id()).is_some_and(|(then, now)| then != now);
    let may_drop_now = offer.transactional.is_none()
        && offer.drop_history.dropping_since.is_some()
        && offer.access != Access::Unverified;
    match ledger.mode {
        Mode::Lost => start_over(offer),
        Mode::Renumbering if created_again => {
            on_new_topic(ledger, offer, fit(ledger, offer, transaction, now), now)
        }
        Mode::Renumbering => renumbered(ledger, offer, fit(ledger, offer, transaction, now), now),
        Mode::Following if may_drop_now => start_over(offer),
        Mode::Following if offer.rule.is_none() && ledger.inherited < IN_FLIGHT_MAX => follow(offer, true),
        Mode::Following if offer.rule.is_none() => Course::Stop(Stop::Pass(offer.numbering)),
        Mode::Following if created_again => follow(offer, true),
        Mode::Following => match fit(ledger, offer, transaction, now) {
            Fit::Done(_) => Course::Stop(Stop::Pass(offer.numbering)),
            Fit::Course(Course::Stop(_)) | Fit::Ahead | Fit::Blocked | Fit::Stale | Fit::Contradicts => {
                follow(offer, true)
            }
            Fit::Course(course) => course,
        },
    }
}

fn renumbered(ledger: &Ledger, offer: &Offer<'_>, fit: Fit, now: Time) -> Course {
    let failed_before = |at: usize| ledger.outstanding(at).iter().any(|earlier| earlier.has_failed(now));
    let any_failed = failed_before(ledger.decisions.len());
    let gave_up = matches!(offer.earlier, Earlier::GivenUp { .. });
    // Its first batch under a fresh id may have been a stray copy of an old one, or ahead of one that
    // is yet to be retried.
    let has_just_started_over = ledger.upstream.producer_id != offer.numbering.producer_id
        && ledger.decisions.first().is_some_and(|first| first.broker_sequence == 0);
    match fit {
        // The failed batch will never come again, and the broker wants no gap in its place.
        Fit::Course(Course::Next) | Fit::Blocked if gave_up && any_failed => start_over(offer),
        Fit::Course(Course::Redo(at)) if gave_up && failed_before(at) => start_over(offer),
        // Only the proxy could answer it, and no retry need ever show the client's right.
        Fit::Course(Course::Retry(at))
            if ledger.decisions[at].kept == 0 && offer.access == Access::Unverified =>
        {
            start_over(offer)
        }
        Fit::Course(course) => course,
        Fit::Done(at) => repeat_acknowledgement(ledger, &ledger.decisions[at], offer),
        Fit::Blocked => Course::Stop(HOLD_BACK),
        Fit::Contradicts => start_over(offer),
        Fit::Stale if has_just_started_over || ledger.inherited > 0 => start_over(offer),
        Fit::Stale => OUT_OF_ORDER,
        Fit::Ahead if has_just_started_over && (!any_failed || offer.earlier == Earlier::Fine) => {
            start_over(offer)
        }
        Fit::Ahead => OUT_OF_ORDER,
    }
}

/// The topic has been created again, and the ledger cannot tell which of the two its batches reached.
fn on_new_topic(ledger: &Ledger, offer: &Offer<'_>, fit: Fit, now: Time) -> Course {
    // The new leader may have no state for the producer, and would then accept a gap.
    let alone = |at: usize, course: Course| match ledger.outstanding(at) {
        earlier if earlier.iter().all(Decision::is_acknowledged) => course,
        earlier if earlier.iter().any(|earlier| earlier.is_in_flight(now)) => WAIT,
        _ => start_over(offer),
    };
    // A retry of such a batch rests on none of the old topic's twins.
    let is_whole = |at: usize| ledger.decisions[at].kept == ledger.decisions[at].count;
    // The new leader has seen the sequences before this one or none, so the numbering goes on.
    let go_on = |at: usize, sequence: i32| {
        let (upstream, inherited) = (Numbering { sequence, ..ledger.upstream }, IN_FLIGHT_MAX);
        alone(at, Course::Begin(Ledger { upstream, inherited, ..as_numbered(Mode::Renumbering, offer) }))
    };
    match fit {
        Fit::Course(Course::Next) => go_on(ledger.decisions.len(), ledger.upstream.sequence),
        Fit::Course(Course::Redo(at)) => go_on(at, ledger.decisions[at].broker_sequence),
        Fit::Course(wait @ Course::Stop(_)) => wait,
        Fit::Course(Course::Retry(at)) if is_whole(at) => alone(at, Course::Retry(at)),
        Fit::Done(at) if is_whole(at) => Course::LeftToBroker(Numbering {
            sequence: ledger.decisions[at].broker_sequence,
            ..ledger.upstream
        }),
        _ => start_over(offer),
    }
}

fn fit(ledger: &Ledger, offer: &Offer<'_>, transaction: InTransaction, now: Time) -> Fit {
    let (sequence, contents) = (offer.numbering.sequence, offer.contents);
    if sequence == ledger.next {
        return in_turn(ledger, ledger.decisions.len(), Course::Next, now);
    }
    let covers = |decision: &Decision| distance(decision.sequence, sequence) < decision.count;
    let Some(at) = ledger.decisions.iter().position(covers) else {
        return if precedes(ledger.next, sequence) { Fit::Ahead } else { Fit::Stale };
    };
    let (decision, rest) = (&ledger.decisions[at], &ledger.decisions[at..]);
    let starts_it = decision.sequence == sequence;
    let repeats_it = starts_it && decision.count == contents.count && decision.digest == contents.digest;
    // Drops may rest on the transaction's own records, which its end may have taken away.
    let same_transaction = decision.transaction == transaction;
    let Some((verdicts, _)) = decision.pending() else {
        return match (repeats_it, same_transaction) {
            (true, true) => Fit::Done(at),
            (true, false) => Fit::Stale,
            // No client reuses a sequence from so far back. It is a late copy of a batch that was split since.
            (false, _) if rest.len() > usize::from(IN_FLIGHT_MAX) + 1 => Fit::Stale,
            (false, _) => Fit::Contradicts,
        };
    };
    let may_be_written = rest.iter().any(|later| later.may_be_written(now));
    let is_first_part = starts_it && contents.readable && verdicts.digests.starts_with(&contents.digests);
    if repeats_it && same_transaction && (may_be_written || decision.is_in_flight(now)) {
        in_turn(ledger, at, Course::Retry(at), now)
    } else if rest.iter().any(|later| later.is_in_flight(now)) {
        Fit::Course(WAIT)
    } else if starts_it && !may_be_written {
        in_turn(ledger, at, Course::Redo(at), now)
    } else if is_first_part && same_transaction && ledger.decisions.len() < DECISIONS_MAX {
        in_turn(ledger, at, Course::RetryFirstPart(at), now)
    } else if starts_it {
        Fit::Contradicts
    } else {
        // It starts inside a decision, and so has skipped that decision's first records.
        Fit::Blocked
    }
}

/// A broker with no state for a producer accepts a gap, and the batch in the gap would be taken as
/// written. So until the broker has lately acknowledged the producer, it gets one batch at a time.
fn in_turn(ledger: &Ledger, at: usize, course: Course, now: Time) -> Fit {
    let broker_knows_it = ledger.confirmed_at.is_some_and(|at| now < at + CONFIRMATION_LASTS);
    let awaited =
        ledger.outstanding(at).iter().find(|earlier| !earlier.is_acknowledged() && earlier.kept > 0);
    match awaited {
        _ if ledger.mode == Mode::Following => Fit::Course(course),
        _ if (broker_knows_it || awaited.is_none()) && at < DECISIONS_MAX => Fit::Course(course),
        Some(earlier) if earlier.is_in_flight(now) => Fit::Course(WAIT),
        _ => Fit::Blocked,
    }
}

/// The proxy answers by itself only a client that may write the topic.
fn repeat_acknowledgement(ledger: &Ledger, decision: &Decision, offer: &Offer<'_>) -> Course {
    match (offer.access, &decision.progress) {
        (Access::Confirmed(_), &Progress::Acknowledged(base_offset)) => {
            Course::Stop(Stop::Acknowledged(base_offset))
        }
        _ if decision.kept == decision.count => {
            Course::Stop(Stop::Pass(Numbering { sequence: decision.broker_sequence, ..ledger.upstream }))
        }
        _ => start_over(offer),
    }
}

fn as_numbered(mode: Mode, offer: &Offer<'_>) -> Ledger {
    Ledger::new(mode, offer.numbering, offer.numbering, offer.access.topic_id())
}

/// A ledger that only follows the client's numbering, from this batch on. If it has missed batches, the
/// next few may come under their sequences, and be acknowledged unwritten.
fn follow(offer: &Offer<'_>, may_repeat_earlier: bool) -> Course {
    let inherited = if may_repeat_earlier { IN_FLIGHT_MAX } else { 0 };
    Course::Begin(Ledger { inherited, ..as_numbered(Mode::Following, offer) })
}

/// A ledger under a producer id that the broker has no state for. It must not overtake a failed batch.
fn start_over(offer: &Offer<'_>) -> Course {
    Course::Stop(match (offer.fresh_id, offer.earlier) {
        // A transaction is bound to its id, so its producer is made to abort and take a new epoch instead.
        _ if offer.transactional.is_some() => Stop::Reject(UNKNOWN_PRODUCER_ID),
        (FreshId::Issued(producer_id, epoch), _) => {
            let upstream = Numbering { producer_id, epoch, sequence: 0 };
            let ledger =
                Ledger { upstream, inherited: IN_FLIGHT_MAX, ..as_numbered(Mode::Renumbering, offer) };
            return Course::Begin(ledger);
        }
        (FreshId::Unavailable, _) => Stop::Refuse(Refusal::NoProducerId),
        (_, Earlier::Fine | Earlier::GivenUp { another_failed: false }) => Stop::NeedsFreshId,
        _ => Stop::ResendInOrder,
    })
}
