//! What is known of a producer beyond its ledgers: whether to trust them, and its transaction.

use std::sync::Arc;
use std::time::Duration;

use super::{Era, Safeguard, Serial, Settlement, Store, StoreError, Time, TopicPartition};

/// How long an abort that was never answered may still reach the broker, and take the producer's
/// next transaction with it.
const ABORT_MAY_LINGER: Duration = Duration::from_secs(30);
/// The brokers' default for `transaction.max.timeout.ms`.
const TIMEOUT_IF_UNKNOWN: Duration = Duration::from_secs(15 * 60);
const ENDINGS_MAX: usize = 16;
/// How often a change is tried again after losing a race.
pub(super) const RACES_MAX: usize = 32;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Producer {
    /// The rules in force when the proxy saw `epoch` issued. `None` if it did not see that, and
    /// then a missing ledger proves nothing.
    pub issued_in: Option<Era>,
    pub epoch: i16,
    pub transaction: Option<Transaction>,
    /// Until then the producer may hold claims that only its own retry can settle.
    pub in_doubt_until: Time,
    /// For telling an operator whose producer this is.
    pub client_id: Option<Arc<str>>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Transaction {
    /// A hash of the transactional id.
    pub name: u64,
    pub timeout: Duration,
    pub serial: Serial,
    /// EndTxn requests that were forwarded and have had no final answer.
    pub endings: Vec<Ending>,
    /// An epoch and a partition for which the proxy has answered a batch itself. The coordinator
    /// may not know that the transaction has begun.
    pub answered: Option<(i16, TopicPartition)>,
}

/// One EndTxn request. While it is listed, the transaction's claims are sealed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ending {
    pub(crate) id: u64,
    pub(crate) serial: Serial,
    pub(crate) commit: bool,
    /// Until then it may still be on its way to the broker.
    pub(crate) travels_until: Time,
}

#[derive(Clone, Copy, Debug)]
pub struct EndRequest {
    pub name: u64,
    pub producer_id: i64,
    pub epoch: i16,
    pub commit: bool,
}

#[derive(Clone, Debug, Default)]
pub struct Sealed {
    pub ending: Option<Ending>,
    /// A partition to add to the transaction first, in case it would otherwise be empty.
    pub enlist: Option<TopicPartition>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EndOutcome {
    Succeeded,
    /// The request was not the producer's own, and changed nothing.
    Ignored,
    /// The client will ask again.
    Retriable,
    Failed,
}

impl Producer {
    /// Brings saved deadlines within reach, in case the clock has been set back.
    pub fn restored(&mut self, now: Time) {
        self.in_doubt_until = self.in_doubt_until.min(now);
        for ending in self.transaction.iter_mut().flat_map(|transaction| &mut transaction.endings) {
            ending.travels_until = ending.travels_until.min(now + ABORT_MAY_LINGER);
        }
    }
}

impl Transaction {
    /// Whether its claims justify drops, and further ones may join.
    pub fn is_open(&self, now: Time) -> bool {
        let seals = |ending: &Ending| ending.serial == self.serial || ending.may_still_abort(now);
        !self.endings.iter().any(seals) || !Safeguard::Seal.holds()
    }

    /// What becomes of the claims when no commit is known to have succeeded. One that was never
    /// answered may have.
    fn without_commit(&self, now: Time) -> Settlement {
        let asked = self.endings.iter().any(|ending| ending.serial == self.serial && ending.commit);
        if asked { Settlement::Doubt { expires_at: now } } else { Settlement::Release }
    }

    fn begin_next(&mut self, serial: Serial, now: Time) -> Serial {
        self.endings.retain(|ending| ending.may_still_abort(now));
        self.answered = None;
        std::mem::replace(&mut self.serial, serial)
    }
}

impl Ending {
    fn may_still_abort(&self, now: Time) -> bool {
        !self.commit && now < self.travels_until
    }
}

/// Records that a broker has issued a producer id and epoch, in answer to a request sent at
/// `asked_at`. A transactional producer comes with its name and, if known, its timeout.
pub async fn issued<S: Store>(
    store: &S,
    (producer_id, epoch): (i64, i16),
    transactional: Option<(u64, Option<Duration>)>,
    asked_at: Time,
    now: Time,
) -> Result<(), StoreError> {
    update(store, producer_id, now, |producer, lost_until| {
        // A retry is answered with the same epoch, which the producer may have used since.
        let known = producer.issued_in.is_some() && epoch <= producer.epoch;
        if known || (transactional.is_some() && producer.issued_in.is_none() && asked_at <= lost_until) {
            return ((), None);
        }
        let previous = producer.transaction.take();
        producer.issued_in = Some(store.history().era());
        producer.epoch = epoch;
        producer.transaction = transactional.map(|(name, timeout)| Transaction {
            name,
            timeout: timeout.or(previous.as_ref().map(|old| old.timeout)).unwrap_or(TIMEOUT_IF_UNKNOWN),
            serial: store.unique(),
            endings: Vec::new(),
            answered: None,
        });
        // An epoch that comes without a timeout comes from a transaction's end. Claims that are still
        // there have missed that end, which may have been a commit.
        let missed_its_end = matches!(transactional, Some((_, None)));
        let settlement = |old: &Transaction| match missed_its_end {
            true => Settlement::Doubt { expires_at: now },
            false => old.without_commit(now),
        };
        ((), previous.map(|old| (old.serial, settlement(&old))))
    })
    .await
}

/// Seals the transaction's claims. Comes before the EndTxn request is forwarded.
pub async fn seal<S: Store>(store: &S, request: EndRequest, now: Time) -> Result<Sealed, StoreError> {
    update(store, request.producer_id, now, |producer, _| {
        let epoch = producer.epoch;
        let Some(transaction) = producer.transaction.as_mut().filter(|own| own.name == request.name) else {
            return (Sealed::default(), None);
        };
        let enlist =
            transaction.answered.clone().filter(|(epoch, _)| *epoch == request.epoch).map(|(_, at)| at);
        if epoch != request.epoch {
            return (Sealed { ending: None, enlist }, None);
        }
        let mut given_up = None;
        if transaction.endings.len() == ENDINGS_MAX {
            given_up = Some((transaction.serial, Settlement::Doubt { expires_at: now }));
            transaction.serial = store.unique();
            transaction.endings.remove(0);
        }
        let ending = Ending {
            id: store.unique(),
            serial: transaction.serial,
            commit: request.commit,
            travels_until: now + ABORT_MAY_LINGER,
        };
        transaction.endings.push(ending);
        (Sealed { ending: Some(ending), enlist }, given_up)
    })
    .await
}

/// Takes in the broker's answer to an EndTxn request. Comes before the answer is relayed.
pub async fn ended<S: Store>(
    store: &S,
    producer_id: i64,
    ending: Ending,
    outcome: EndOutcome,
    now: Time,
) -> Result<(), StoreError> {
    update(store, producer_id, now, |producer, _| {
        let Some(transaction) = &mut producer.transaction else { return ((), None) };
        let listed = transaction.endings.iter().any(|other| other.id == ending.id);
        transaction.endings.retain(|other| other.id != ending.id);
        let current = ending.serial == transaction.serial;
        let settlement = match outcome {
            EndOutcome::Ignored => None,
            EndOutcome::Retriable => {
                // It may have taken effect all the same, so one seal of its kind stays.
                let alike = |other: &Ending| other.serial == ending.serial && other.commit == ending.commit;
                if current
                    && !transaction.endings.iter().any(|other| alike(other) && other.travels_until == Time(0))
                {
                    transaction.endings.push(Ending { travels_until: Time(0), ..ending });
                }
                None
            }
            _ if !Safeguard::Seal.holds() => {
                Some(Settlement::Remember { replicated: true, end_offset: None })
            }
            EndOutcome::Succeeded if current && ending.commit => {
                let aborts = |other: &Ending| !other.commit && other.serial == ending.serial;
                let contested =
                    transaction.endings.iter().any(|other| aborts(other) || other.may_still_abort(now));
                Some(match contested {
                    true => Settlement::Doubt { expires_at: now },
                    false => Settlement::Remember { replicated: true, end_offset: None },
                })
            }
            _ if current => Some(transaction.without_commit(now)),
            // An abort so late that the next transaction has been let open may have ended that one.
            EndOutcome::Succeeded if !ending.commit && listed && !ending.may_still_abort(now) => {
                Some(Settlement::Doubt { expires_at: now })
            }
            _ => None,
        };
        ((), settlement.map(|settlement| (transaction.begin_next(store.unique(), now), settlement)))
    })
    .await
}

/// Changes a producer, then finishes the transaction that `change` names.
async fn update<S: Store, T>(
    store: &S,
    producer_id: i64,
    now: Time,
    change: impl Fn(&mut Producer, Time) -> (T, Option<(Serial, Settlement)>),
) -> Result<T, StoreError> {
    for _ in 0..RACES_MAX {
        let mut state = store.load(producer_id, None, now).await?;
        let before = state.producer.clone();
        let (result, finished) = change(&mut state.producer, state.lost_until);
        if state.producer == before || store.save(producer_id, None, state, now).await? {
            if let Some((serial, settlement)) = finished {
                store.finish(serial, settlement, now).await?;
            }
            return Ok(result);
        }
    }
    Err(contended())
}

pub(super) fn contended() -> StoreError {
    StoreError("the producer is being changed from many connections at once".into())
}
