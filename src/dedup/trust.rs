//! Which ledger a batch goes by, when the broker's sequence is never guessed.
//!
//! Even sequence 0 may be a retry of a batch that was decided before the proxy lost its state.
//! Deciding it afresh could give other records a range that the broker has seen, and the broker
//! would acknowledge them without writing them.

use super::{Ledger, Mode, Offer, ProducerState, Safeguard, Step};
use crate::wire::batch::Numbering;
use crate::wire::error_code::{INVALID_PRODUCER_EPOCH, INVALID_PRODUCER_ID_MAPPING, UNKNOWN_PRODUCER_ID};

/// The batches that an idempotent producer can have in flight.
const IN_FLIGHT_MAX: u8 = 5;

pub enum Course {
    /// The ledger of the batch's epoch goes on.
    Continue,
    Begin(Ledger),
    Stop(Step),
}

pub fn course(state: &mut ProducerState, offer: &Offer<'_>) -> Course {
    let (producer, client) = (&state.producer, offer.numbering);
    let name = producer.transaction.as_ref().map(|transaction| transaction.name);
    if producer.issued_in.is_some() && name != offer.transactional {
        return Course::Stop(Step::Reject(INVALID_PRODUCER_ID_MAPPING));
    }
    state.ledgers.retire_below(producer.epoch);
    if client.epoch < state.ledgers.floor {
        return Course::Stop(Step::Reject(INVALID_PRODUCER_EPOCH));
    }
    let begin = |mode| Course::Begin(Ledger::new(mode, client, client, offer.proof));
    let start_over = || start_over(offer).map_or_else(Course::Stop, Course::Begin);
    let plain = offer.transactional.is_none();
    if let Some(ledger) = state.ledgers.get(client.epoch) {
        let created_again = ledger.topic_id.zip(offer.proof).is_some_and(|(then, now)| then != now);
        return match ledger.mode {
            Mode::Following if plain && offer.standing.dropping_since.is_some() && offer.proof.is_some() => {
                start_over()
            }
            Mode::Following if created_again => begin(Mode::Following),
            Mode::Translating if created_again => start_over(),
            Mode::Following | Mode::Translating => Course::Continue,
            Mode::Lost => start_over(),
        };
    }
    match (offer.standing.dropping_since, producer.issued_in) {
        (Some(_), _) if client.sequence == 0 && !Safeguard::NeverGuess.holds() => begin(Mode::Translating),
        // Every batch that it has sent here would have left a ledger.
        (Some(since), Some(issued_in)) if issued_in >= since => match client.sequence {
            0 => begin(Mode::Translating),
            _ if plain => start_over(),
            _ => Course::Stop(Step::Ahead),
        },
        // It is older than the rule. With no ledger here it has never been shifted.
        (Some(_), Some(_)) if !plain || offer.proof.is_none() => begin(Mode::Following),
        (None, Some(_)) => begin(Mode::Following),
        (None, None) if !offer.standing.ever_dropped => Course::Begin(follow(offer, true)),
        _ => start_over(),
    }
}

/// A ledger that only follows the client's numbering, from this batch on.
pub fn follow(offer: &Offer<'_>, may_repeat_earlier: bool) -> Ledger {
    let ledger = Ledger::new(Mode::Following, offer.numbering, offer.numbering, offer.proof);
    Ledger { inherited: if may_repeat_earlier { IN_FLIGHT_MAX } else { 0 }, ..ledger }
}

/// A ledger under a producer id that the broker has no state for. A transaction is bound to its
/// id, so its producer is made to abort and take a new epoch instead.
pub fn start_over(offer: &Offer<'_>) -> Result<Ledger, Step> {
    if offer.transactional.is_some() {
        return Err(Step::Reject(UNKNOWN_PRODUCER_ID));
    }
    let (producer_id, epoch) = offer.fresh_id.ok_or(Step::NeedsFreshId)?;
    let upstream = Numbering { producer_id, epoch, sequence: 0 };
    let ledger = Ledger::new(Mode::Translating, offer.numbering, upstream, offer.proof);
    Ok(Ledger { inherited: IN_FLIGHT_MAX, ..ledger })
}
