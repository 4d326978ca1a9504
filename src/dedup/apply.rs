//! Applies what was decided about a batch, and what became of it, to its producer's state. Each
//! function says what it has changed, which is what the store then saves.

use std::sync::Arc;
use std::time::Duration;

use super::ledger::Acknowledged;
use super::sequence::Course;
use super::{
    Attempt, Attempted, Changed, ClaimId, Decision, Edited, InLedger, Mode, Offer, Outcome, ProducerState,
    Serial, Time, TopicId, Verdicts,
};
use crate::wire::batch::Numbering;

/// How long a batch in doubt keeps its claims for its producer's retry. Twins wait meanwhile, and
/// most clients let a request wait for fifteen seconds.
pub const RETRY_EXPECTED_WITHIN: Duration = Duration::from_secs(10);

pub enum Decided {
    /// With a new id for the decision.
    Now(u64, Verdicts),
    /// The index of the decision that is retried.
    Earlier(usize),
}

/// What is to be sent.
#[derive(Debug, PartialEq)]
pub struct Applied {
    pub verdicts: Arc<Verdicts>,
    pub upstream: Numbering,
    pub ledger: InLedger,
}

/// What an attempt's outcome has come to in the ledger.
#[derive(Debug, Default, PartialEq)]
pub struct Recorded {
    /// The decisions that are acknowledged for the first time.
    pub acknowledged: Vec<Acknowledged>,
    /// With its latest end.
    pub open_transaction: Option<(Serial, Time)>,
    /// Another attempt may be written or yet be, and may rely on this one's claim.
    pub retried: bool,
}

pub fn unnumbered(offer: &Offer<'_>, verdicts: Verdicts) -> Applied {
    Applied { verdicts: Arc::new(verdicts), upstream: offer.numbering, ledger: InLedger::No }
}

/// Readies the ledger for the batch. Returns the index of the decision that it retries, if any.
pub fn course(
    state: &mut ProducerState,
    offer: &Offer<'_>,
    course: Course,
    part_id: u64,
) -> (Option<usize>, Changed) {
    let mut changed = Changed::default();
    let mut all = state.ledgers.retire_below(state.producer.epoch);
    let mut retried = None;
    match (course, state.ledgers.get_mut(offer.numbering.epoch)) {
        (Course::Begin(ledger), _) => {
            state.ledgers.insert(ledger);
            changed.producer = state.producer.client_id.is_none();
            state.producer.client_id.get_or_insert_with(|| offer.client_id.into());
            all = true;
        }
        (Course::Redo(at), Some(ledger)) => ledger.rewind(at),
        (Course::Retry(at), _) => retried = Some(at),
        (Course::RetryFirstPart(at), Some(ledger)) => {
            ledger.split(at, offer.contents.count, part_id);
            (retried, all) = (Some(at), true);
        }
        _ => {}
    }
    changed.ledgers = if all { Edited::All } else { Edited::Nothing };
    (retried, changed)
}

/// Begins an attempt under a claim, which comes with its window's topic id. `changed` is what `course` returned.
pub fn attempt(
    state: &mut ProducerState,
    offer: &Offer<'_>,
    (decided, claim): (Decided, Option<(ClaimId, TopicId)>),
    mut changed: Changed,
    now: Time,
) -> (Applied, Changed) {
    let (epoch, transaction) = (offer.numbering.epoch, state.producer.transaction_of(offer));
    let ledger = state.ledgers.get_mut(epoch).expect("the course leaves a ledger");
    let (claim, topic_id) = claim.unzip();
    ledger.topic_id = ledger.topic_id.or(offer.access.topic_id()).or(topic_id);
    let (at, edited) = match decided {
        Decided::Now(id, verdicts) => {
            let forgotten = ledger.push(id, offer.contents, Arc::new(verdicts), transaction);
            let at = ledger.decisions.len() - 1;
            (at, Edited::Decisions(forgotten, at..at + 1))
        }
        Decided::Earlier(at) => (at, Edited::Attempts(at)),
    };
    if changed.ledgers != Edited::All {
        changed.ledgers = edited;
    }
    let decision = &mut ledger.decisions[at];
    let Decision { id, kept, broker_sequence, .. } = *decision;
    let verdicts = decision.pending().expect("only pending decisions are attempted").0.clone();
    if let Some(attempts) = decision.attempts_mut().filter(|_| kept > 0) {
        attempts.begin(claim, now + offer.lease);
    } else if let Some(transaction) = &mut state.producer.transaction
        && offer.joins_by_writing
        && transaction.answered.as_ref().is_none_or(|(answered_in, _)| *answered_in != epoch)
    {
        (transaction.answered, changed.producer) = (Some((epoch, offer.partition.clone())), true);
    }
    let upstream = Numbering { sequence: broker_sequence, ..ledger.upstream };
    let ledger =
        if ledger.mode == Mode::Following { InLedger::Followed(id) } else { InLedger::Renumbered(id) };
    (Applied { verdicts, upstream, ledger }, changed)
}

/// `None` if the ledger no longer has the attempt's decision.
pub fn outcome(
    state: &mut ProducerState,
    attempt: &Attempt,
    outcome: Outcome,
    now: Time,
) -> Option<(Recorded, Changed)> {
    let ledger = state.ledgers.get_mut(attempt.client.epoch)?;
    let at = ledger.find(attempt.ledger.decision()?)?;
    let (mut recorded, mut changed) = (Recorded::default(), Changed::default());
    if let Outcome::Written { base_offset, .. } = outcome {
        // Without its id, nothing would show that the topic has been created again.
        let may_be_forgotten = attempt.backdated || ledger.topic_id.unwrap_or_default() == TopicId::default();
        let (covered, acknowledged) = ledger.acknowledge(at, base_offset, may_be_forgotten, now);
        let retired = state.ledgers.retire_below(attempt.client.epoch);
        (recorded.acknowledged, changed.ledgers) =
            (acknowledged, if retired { Edited::All } else { Edited::Decisions(0, covered) });
    } else if let Some(attempts) = ledger.decisions[at].attempts_mut() {
        recorded.retried = matches!(attempts.state, Attempted::InDoubt | Attempted::Retrying { .. });
        attempts.end(attempt.claimed.as_ref().map(|claimed| claimed.claim.id), outcome == Outcome::InDoubt);
        changed.ledgers = Edited::Attempts(at);
        if attempts.state != Attempted::NotWritten {
            (state.producer.in_doubt_until, changed.producer) = (now + RETRY_EXPECTED_WITHIN, true);
        }
    }
    let open = state.producer.transaction.as_ref().filter(|transaction| transaction.is_open(now));
    recorded.open_transaction = open.map(|transaction| (transaction.serial, now + transaction.timeout));
    Some((recorded, changed))
}

/// Acknowledges a batch that was dropped whole, and returns whether for the first time. `None` while an
/// earlier batch is not acknowledged: librdkafka takes a later batch's success as proof of all before it.
pub fn dropped_whole(state: &mut ProducerState, attempt: &Attempt) -> Option<(bool, Changed)> {
    let ledger = state.ledgers.get_mut(attempt.client.epoch)?;
    let at = ledger.find(attempt.ledger.decision()?)?;
    if !ledger.outstanding(at).iter().all(Decision::is_acknowledged) {
        return None;
    }
    let changed = Changed { ledgers: Edited::Decisions(0, at..at + 1), ..Changed::default() };
    Some((ledger.mark_acknowledged(at).is_some(), changed))
}
