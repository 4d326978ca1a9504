//! Takes in what became of an attempt, and saves that before the client hears of it.

use super::apply::{self, RETRY_EXPECTED_WITHIN, Recorded};
use super::floor::WRITE_MAY_LINGER;
use super::producer::update;
use super::trail::OwnWrite;
use super::{
    Attempt, Changed, ClaimId, Contents, InLedger, InTransaction, ProducerState, Settlement, Store,
    StoreError, Time, writing,
};
use crate::rules::Rule;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// There is no offset for a write without acknowledgements.
    Written {
        base_offset: Option<i64>,
        durability: Durability,
    },
    TurnedDown,
    InDoubt,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Durability {
    Replicated,
    /// Only the leader was asked, by a rule that only counts.
    Unasked,
    /// Replication was wanted and could not be had.
    LeaderOnly,
}

#[derive(Debug, Default)]
pub struct Settled {
    /// Whether the attempt's batch is acknowledged for the first time.
    pub first: bool,
    /// Earlier decisions that the acknowledgement covers.
    pub covered: Vec<u64>,
    /// The records are written, but will justify no drop.
    pub unremembered: bool,
}

/// Puts a written batch on its window's trail. It comes before `settle`, so that the log's follower
/// finds each of the proxy's records either claimed or on the trail.
pub fn note_own(store: &impl Store, (attempt, rule): (&Attempt, Option<&Rule>), outcome: Outcome, now: Time) {
    let Outcome::Written { base_offset, durability } = outcome else { return };
    let claim = attempt.claimed.as_ref().map(|claimed| &claimed.claim);
    let current = || Some(store.current_window(&attempt.partition.topic, rule?, now)?.0);
    let Some(window) = claim.map(|claim| claim.window).or_else(current) else { return };
    let serial = claim.and_then(|claim| claim.transaction.serial());
    let write = OwnWrite {
        partition: attempt.partition.partition,
        count: attempt.kept,
        base_offset: base_offset.filter(|_| durability != Durability::LeaderOnly),
        transaction: serial.map(|serial| (attempt.upstream.producer_id, serial)),
    };
    store.note_own(window, &write);
}

/// Fails only if the client must not hear the outcome. A claim that the store fails to settle runs
/// out, and is looked up in the log then.
pub async fn settle<S: Store>(
    store: &S,
    (attempt, contents): (&Attempt, &Contents),
    outcome: Outcome,
    now: Time,
) -> Result<Settled, StoreError> {
    let saving = amend(store, attempt, now, |state| apply::outcome(state, attempt, outcome, now));
    let recorded = match attempt.ledger {
        InLedger::No => None,
        InLedger::Followed(_) | InLedger::Stopgap(_) => saving.await.unwrap_or_default(),
        InLedger::Renumbered(_) => match saving.await {
            Ok(recorded) => recorded,
            Err(error) => return Err(leave_to_the_log(store, attempt, outcome, now, error).await),
        },
    };
    let (claim, decision) =
        (attempt.claimed.as_ref().map(|claimed| claimed.claim.id), attempt.ledger.decision());
    let is_first = |recorded: &Recorded| recorded.acknowledged.iter().any(|other| Some(other.id) == decision);
    let (first, recorded) = (recorded.as_ref().is_none_or(is_first), recorded.unwrap_or_default());
    let own = recorded.acknowledged.iter().find(|other| Some(other.id) == decision);
    let own = settlement(
        attempt,
        outcome,
        own.map_or(InTransaction::Unknown, |own| own.transaction),
        &recorded,
        now,
    );
    let Outcome::Written { base_offset, durability } = outcome else {
        if outcome == Outcome::InDoubt {
            writing::raise_unheld(store, (attempt, contents), now + WRITE_MAY_LINGER, now).await;
        }
        if let Some(claim) = claim {
            store.settle(claim, own, now).await.ok();
        }
        return Ok(Settled::default());
    };

    let placed = writing::place(store, (attempt, contents), (base_offset, durability), now).await;
    let unremembered =
        first && claim.is_some() && own == Settlement::UNPROVEN && durability != Durability::Unasked;
    let mut settled = Settled { first, covered: Vec::new(), unremembered };
    let without_offset = Outcome::Written { base_offset: None, durability };
    for other in &recorded.acknowledged {
        let (is_own, theirs) = (
            Some(other.id) == decision,
            settlement(attempt, without_offset, other.transaction, &recorded, now),
        );
        for &earlier in other.claims.iter().filter(|&&earlier| Some(earlier) != claim) {
            end_claim(store, earlier, theirs, placed && is_own, now).await.ok();
        }
        settled.covered.extend((!is_own).then_some(other.id));
    }
    // If another attempt was acknowledged first, it has settled this one's claim, or will.
    if let Some(claim) = claim.filter(|_| first || !attempt.transactional) {
        end_claim(store, claim, own, placed, now).await.ok();
    }
    Ok(settled)
}

/// The client will retry, perhaps under a fresh id. It would then wait for its own claim until that runs out.
async fn leave_to_the_log(
    store: &impl Store,
    attempt: &Attempt,
    outcome: Outcome,
    now: Time,
    error: StoreError,
) -> StoreError {
    if let (Some(claimed), Outcome::Written { .. }) = (&attempt.claimed, outcome) {
        store.settle(claimed.claim.id, Settlement::Doubt { expires_at: now }, now).await.ok();
    }
    error
}

/// What becomes of a claim whose batch was decided in `transaction`.
pub(super) fn settlement(
    attempt: &Attempt,
    outcome: Outcome,
    transaction: InTransaction,
    recorded: &Recorded,
    now: Time,
) -> Settlement {
    let (base_offset, durability) = match outcome {
        Outcome::Written { base_offset, durability } => (base_offset, durability),
        Outcome::TurnedDown if !recorded.retried => return Settlement::Release,
        // Only an idempotent producer's retry can tell. For any other, the log is read at once.
        _ if attempt.ledger == InLedger::No => return Settlement::Doubt { expires_at: now },
        _ => return Settlement::Doubt { expires_at: now + RETRY_EXPECTED_WITHIN },
    };
    let end_offset = base_offset.map(|base| base.saturating_add(attempt.kept.into()));
    match (durability, recorded.open_transaction) {
        (Durability::LeaderOnly, _) => Settlement::UNPROVEN,
        _ if !attempt.transactional => {
            Settlement::Remember { replicated: durability == Durability::Replicated, end_offset }
        }
        (_, Some((serial, expires_at))) if transaction == InTransaction::Of(serial) => {
            Settlement::Join { expires_at, end_offset }
        }
        // Its transaction has ended or is ending, and nothing will say how.
        _ => Settlement::UNPROVEN,
    }
}

/// A written batch lets go of its keys only once their floors have risen.
async fn end_claim<S: Store>(
    store: &S,
    claim: ClaimId,
    settlement: Settlement,
    placed: bool,
    now: Time,
) -> Result<(), StoreError> {
    if !placed {
        store.settle(claim, Settlement::Unplaced, now).await?;
    }
    store.settle(claim, settlement, now).await
}

/// Acknowledges a batch that was dropped whole, if it may be: `None` if it must be refused, and
/// otherwise whether this is its first acknowledgement.
pub async fn answer_dropped<S: Store>(
    store: &S,
    attempt: &Attempt,
    now: Time,
) -> Result<Option<bool>, StoreError> {
    match attempt.ledger {
        InLedger::No => Ok(Some(true)),
        _ => amend(store, attempt, now, |state| apply::dropped_whole(state, attempt)).await,
    }
}

async fn amend<S: Store, T>(
    store: &S,
    attempt: &Attempt,
    now: Time,
    change: impl Fn(&mut ProducerState) -> Option<(T, Changed)>,
) -> Result<Option<T>, StoreError> {
    let (producer_id, partition) = (attempt.client.producer_id, &attempt.partition);
    match store.stopgap().filter(|_| matches!(attempt.ledger, InLedger::Stopgap(_))) {
        Some(stopgap) => Ok(stopgap.amend(producer_id, partition, change).map(|(result, _)| result)),
        None => update(store, (producer_id, Some(partition)), now, change).await,
    }
}
