//! Saves what the coordinator says of a producer. Each call comes before the client hears the same.

use std::time::Duration;

use super::transaction::{Finish, Issue};
use super::{
    Changed, EndOutcome, EndRequest, Ending, ProducerState, Sealed, Store, StoreError, Time, TopicPartition,
};

/// How often a change is tried again after losing a race.
pub(super) const RACES_MAX: usize = 32;
const PRODUCER: Changed = Changed { producer: true, ledgers: super::Edited::Nothing };

/// Records that a broker has issued a producer id and epoch, in answer to a request sent at
/// `asked_at`. A transactional producer comes with its name and, if known, its timeout.
pub async fn issued<S: Store>(
    store: &S,
    (producer_id, epoch): (i64, i16),
    transactional: Option<(u64, Option<Duration>)>,
    asked_at: Time,
    now: Time,
) -> Result<(), StoreError> {
    let finished = update(store, (producer_id, None), now, |state| {
        let issue = Issue { epoch, transactional, asked_at, revision: store.history().revision() };
        Some((state.producer.issue(issue, state.lost_until, store.unique(), now)?, PRODUCER))
    });
    finish(store, finished.await?.flatten(), now).await
}

/// Seals the transaction's claims. Comes before the EndTxn request is forwarded.
pub async fn seal<S: Store>(store: &S, request: EndRequest, now: Time) -> Result<Sealed, StoreError> {
    let sealing = update(store, (request.producer_id, None), now, |state| {
        let (sealed, finished) = state.producer.seal(request, [store.unique(), store.unique()], now);
        let changed = Changed { producer: sealed.ending.is_some(), ..Changed::default() };
        Some(((sealed, finished), changed))
    });
    let (sealed, finished) = sealing.await?.unwrap_or_default();
    finish(store, finished, now).await.map(|()| sealed)
}

/// Takes in the broker's answer to an EndTxn request.
pub async fn ended<S: Store>(
    store: &S,
    producer_id: i64,
    ending: Ending,
    outcome: EndOutcome,
    now: Time,
) -> Result<(), StoreError> {
    let finished = update(store, (producer_id, None), now, |state| {
        Some((state.producer.transaction.as_mut()?.end(ending, outcome, store.unique(), now), PRODUCER))
    });
    finish(store, finished.await?.flatten(), now).await
}

async fn finish<S: Store>(store: &S, finished: Option<Finish>, now: Time) -> Result<(), StoreError> {
    let Some((serial, settlement)) = finished else { return Ok(()) };
    store.finish(serial, settlement, now).await
}

/// Loads a producer, and saves what `change` says that it has changed. Starts over after a lost race.
pub(super) async fn update<S: Store, T>(
    store: &S,
    (producer_id, partition): (i64, Option<&TopicPartition>),
    now: Time,
    change: impl Fn(&mut ProducerState) -> Option<(T, Changed)>,
) -> Result<Option<T>, StoreError> {
    for _ in 0..RACES_MAX {
        let mut state = store.load(producer_id, partition, now).await?;
        let Some((result, changed)) = change(&mut state) else { return Ok(None) };
        if changed == Changed::default() || store.save(producer_id, partition, state, changed, now).await? {
            return Ok(Some(result));
        }
    }
    Err(contended())
}

pub(super) fn contended() -> StoreError {
    StoreError("the producer is being changed from many connections at once".into())
}
