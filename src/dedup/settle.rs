//! Takes in what became of an attempt, and saves that before the client hears of it.

use std::time::Duration;

use super::producer::{RACES_MAX, contended};
use super::{
    Attempt, ClaimId, Contents, Decision, ProducerState, Serial, Settlement, Store, StoreError, Time, writing,
};

/// How long a batch in doubt keeps its claims for its producer's retry. Twins wait meanwhile, and
/// most clients let a request wait for fifteen seconds.
pub const RETRY_EXPECTED_WITHIN: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Written { base_offset: i64, durability: Durability },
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

pub async fn settle<S: Store>(
    store: &S,
    (attempt, contents): (&Attempt, &Contents),
    transactional: bool,
    outcome: Outcome,
    now: Time,
) -> Result<Settled, StoreError> {
    let mut settled = Settled { first: matches!(outcome, Outcome::Written { .. }), ..Settled::default() };
    let mut recorded = Recorded::default();
    if let Some(decision) = attempt.decision {
        match amend(store, attempt, now, |state| record(state, attempt, decision, outcome, now)).await {
            Ok(Some(found)) => {
                settled.first = found.acknowledged.iter().any(|other| other.id == decision);
                recorded = found;
            }
            Ok(None) => {}
            Err(error) if attempt.translated => return Err(error),
            Err(_) => {}
        }
    }
    let Recorded { acknowledged, open_transaction, retried } = recorded;
    let claim = attempt.claimed.as_ref().map(|claimed| claimed.claim.id);
    let Outcome::Written { base_offset, durability } = outcome else {
        let settlement = match outcome {
            Outcome::TurnedDown if !retried => Settlement::Release,
            _ if attempt.decision.is_some() => Settlement::Doubt { expires_at: now + RETRY_EXPECTED_WITHIN },
            _ => Settlement::Doubt { expires_at: now },
        };
        if let Some(claim) = claim {
            // Here and below: a claim that cannot be settled runs out, and is looked up then.
            store.settle(claim, settlement, now).await.ok();
        }
        return Ok(settled);
    };
    let replicated = durability == Durability::Replicated;
    let placed = match &attempt.claimed {
        Some(claimed) => {
            let placing =
                writing::place(store, claimed, (contents, &attempt.verdicts), (base_offset, replicated), now);
            placing.await.is_ok() || claimed.raising.is_empty()
        }
        None => {
            // The floors rose before it was sent, but perhaps not as far as its answer took.
            let at = (&*attempt.partition.topic, attempt.partition.partition);
            writing::pass_unclaimed(store, at, contents, true, now).await.ok();
            false
        }
    };
    let written = |transaction: Option<Serial>, end_offset| match (durability, open_transaction) {
        (Durability::LeaderOnly, _) => Settlement::UNPROVEN,
        (_, Some((serial, expires_at))) if transactional && transaction == Some(serial) => {
            Settlement::Join { expires_at, end_offset }
        }
        _ if transactional => Settlement::UNPROVEN,
        _ => Settlement::Remember { replicated, end_offset },
    };
    let own = acknowledged.iter().find(|other| Some(other.id) == attempt.decision);
    let end_offset = (base_offset >= 0).then(|| base_offset.saturating_add(attempt.kept.into()));
    let settlement = written(own.and_then(|decision| decision.transaction), end_offset);
    let unproven = settlement == Settlement::UNPROVEN && durability != Durability::Unasked;
    settled.unremembered = settled.first && claim.is_some() && unproven;
    for decision in &acknowledged {
        let is_own = Some(decision.id) == attempt.decision;
        for &other in decision.attempts.claims.iter().filter(|&&other| Some(other) != claim) {
            end_claim(store, other, written(decision.transaction, None), placed && is_own, now).await.ok();
        }
        settled.covered.extend((!is_own).then_some(decision.id));
    }
    // If another attempt was acknowledged first, it has settled this one's claim, or will.
    if let Some(claim) = claim.filter(|_| settled.first || !transactional) {
        end_claim(store, claim, settlement, placed, now).await.ok();
    }
    Ok(settled)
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

#[derive(Default)]
struct Recorded {
    /// The decisions that are acknowledged for the first time.
    acknowledged: Vec<Decision>,
    /// With its latest end.
    open_transaction: Option<(Serial, Time)>,
    /// Another attempt may yet be written, and may rely on this one's claim.
    retried: bool,
}

fn record(
    state: &mut ProducerState,
    attempt: &Attempt,
    decision: u64,
    outcome: Outcome,
    now: Time,
) -> Option<Recorded> {
    let ledger = state.ledgers.get(attempt.client.epoch)?;
    let at = ledger.find(decision)?;
    let (mut acknowledged, mut retried) = (Vec::new(), false);
    if let Outcome::Written { base_offset, .. } = outcome {
        acknowledged = ledger.acknowledge(at, base_offset, attempt.backdated, now);
        state.ledgers.retire_below(attempt.client.epoch);
    } else if !ledger.decisions[at].is_acknowledged() {
        let attempts = &mut ledger.decisions[at].attempts;
        attempts.open = attempts.open.saturating_sub(1);
        retried = attempts.open > 0 || attempts.in_doubt;
        if outcome == Outcome::InDoubt || retried {
            attempts.in_doubt = true;
            state.producer.in_doubt_until = now + RETRY_EXPECTED_WITHIN;
        } else {
            let own = attempt.claimed.as_ref().map(|claimed| claimed.claim.id);
            attempts.claims.retain(|&claim| Some(claim) != own);
        }
    }
    let open = state.producer.transaction.as_ref().filter(|transaction| transaction.is_open(now));
    let open_transaction = open.map(|transaction| (transaction.serial, now + transaction.timeout));
    Some(Recorded { acknowledged, open_transaction, retried })
}

/// Acknowledges a batch that was dropped whole, if it may be: `None` if it must be refused, and
/// otherwise whether this is its first acknowledgement.
pub async fn answer_dropped<S: Store>(
    store: &S,
    attempt: &Attempt,
    now: Time,
) -> Result<Option<bool>, StoreError> {
    let Some(decision) = attempt.decision else { return Ok(Some(true)) };
    amend(store, attempt, now, |state| {
        let ledger = state.ledgers.get(attempt.client.epoch)?;
        let at = ledger.find(decision).filter(|&at| ledger.may_acknowledge_unsent(at))?;
        Some(ledger.decisions[at].acknowledge().is_some())
    })
    .await
}

/// Saves the attempt's producer and ledgers if `change` returns something.
async fn amend<S: Store, T>(
    store: &S,
    attempt: &Attempt,
    now: Time,
    change: impl Fn(&mut ProducerState) -> Option<T>,
) -> Result<Option<T>, StoreError> {
    let (producer_id, partition) = (attempt.client.producer_id, Some(&attempt.partition));
    for _ in 0..RACES_MAX {
        let mut state = store.load(producer_id, partition, now).await?;
        let result = change(&mut state);
        if result.is_none() || store.save(producer_id, partition, state, now).await? {
            return Ok(result);
        }
    }
    Err(contended())
}
