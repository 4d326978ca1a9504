//! A producer beyond its ledgers: whether the proxy saw its id issued, and its transaction.
//!
//! A transaction's claims are sealed before its EndTxn request is forwarded, and remembered only by a
//! commit that nothing has put in doubt.

use std::sync::Arc;
use std::time::Duration;

use super::{InTransaction, Offer, Revision, Serial, Settlement, Time, TopicPartition};

/// How long an abort that was never answered may still reach the broker, and take the producer's
/// next transaction with it.
const ABORT_MAY_LINGER: Duration = Duration::from_secs(30);
/// The brokers' default for `transaction.max.timeout.ms`.
const TIMEOUT_IF_UNKNOWN: Duration = Duration::from_secs(15 * 60);
const ENDINGS_MAX: usize = 16;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Producer {
    /// The rules in force when the proxy saw `epoch` issued. `None` if it did not see that, and
    /// then a missing ledger proves nothing.
    pub issued_in: Option<Revision>,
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
    /// Until then it may still be on its way to the broker. `None` once it has been answered.
    pub(crate) travels_until: Option<Time>,
}

#[derive(Clone, Copy, Debug)]
pub struct EndRequest {
    pub name: u64,
    pub producer_id: i64,
    pub epoch: i16,
    pub commit: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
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

/// What a transactional id is known by.
pub fn transaction_name(transactional_id: &[u8]) -> u64 {
    xxhash_rust::xxh3::xxh3_64(transactional_id)
}

/// What becomes of the claims that have joined a transaction.
pub type Finish = (Serial, Settlement);

/// A producer id and epoch that a broker has given out.
#[derive(Clone, Copy, Debug)]
pub struct Issue {
    pub epoch: i16,
    /// A hash of the transactional id, and its timeout unless the epoch came with a transaction's end.
    pub transactional: Option<(u64, Option<Duration>)>,
    pub asked_at: Time,
    pub revision: Revision,
}

impl Producer {
    pub fn transaction_of(&self, offer: &Offer<'_>) -> InTransaction {
        match (offer.transactional, &self.transaction) {
            (None, _) => InTransaction::No,
            (_, Some(own)) if self.epoch == offer.numbering.epoch => InTransaction::Of(own.serial),
            _ => InTransaction::Unknown,
        }
    }

    /// `None` if nothing changes. The store may have lost what producers did up to `lost_until`.
    pub(super) fn issue(
        &mut self,
        issue: Issue,
        lost_until: Time,
        serial: Serial,
        now: Time,
    ) -> Option<Option<Finish>> {
        // A retry is answered with the same epoch, which the producer may have used since.
        let is_retry = self.issued_in.is_some() && issue.epoch <= self.epoch;
        let may_be_retry =
            issue.transactional.is_some() && self.issued_in.is_none() && issue.asked_at <= lost_until;
        if is_retry || may_be_retry {
            return None;
        }
        let previous = self.transaction.take();
        (self.issued_in, self.epoch) = (Some(issue.revision), issue.epoch);
        self.transaction = issue.transactional.map(|(name, timeout)| Transaction {
            name,
            timeout: timeout.or(previous.as_ref().map(|old| old.timeout)).unwrap_or(TIMEOUT_IF_UNKNOWN),
            serial,
            endings: Vec::new(),
            answered: None,
        });
        Some(previous.map(|old| match issue.transactional {
            // Claims that are still there have missed the end that brought this epoch, which may have been a commit.
            Some((_, None)) => (old.serial, Settlement::Doubt { expires_at: now }),
            _ => (old.serial, old.without_commit(now)),
        }))
    }

    /// Lists an EndTxn request, unless it is not for the producer's current epoch. `ids` are unique.
    pub(super) fn seal(&mut self, request: EndRequest, ids: [u64; 2], now: Time) -> (Sealed, Option<Finish>) {
        let Some(transaction) = self.transaction.as_mut().filter(|own| own.name == request.name) else {
            return (Sealed::default(), None);
        };
        let enlist =
            transaction.answered.clone().filter(|(epoch, _)| *epoch == request.epoch).map(|(_, at)| at);
        if self.epoch != request.epoch {
            return (Sealed { ending: None, enlist }, None);
        }
        let mut given_up = None;
        if transaction.endings.len() == ENDINGS_MAX {
            given_up = Some((
                std::mem::replace(&mut transaction.serial, ids[1]),
                Settlement::Doubt { expires_at: now },
            ));
            transaction.endings.remove(0);
        }
        let (serial, travels_until) = (transaction.serial, Some(now + ABORT_MAY_LINGER));
        let ending = Ending { id: ids[0], serial, commit: request.commit, travels_until };
        transaction.endings.push(ending);
        (Sealed { ending: Some(ending), enlist }, given_up)
    }

    /// Brings saved deadlines within reach, in case the clock has been set back.
    pub fn restored(&mut self, now: Time) {
        self.in_doubt_until = self.in_doubt_until.min(now);
        for ending in self.transaction.iter_mut().flat_map(|transaction| &mut transaction.endings) {
            ending.travels_until = ending.travels_until.map(|until| until.min(now + ABORT_MAY_LINGER));
        }
    }
}

impl Transaction {
    /// Takes in the broker's answer to an EndTxn request. `next` is a unique serial.
    pub(super) fn end(
        &mut self,
        ending: Ending,
        outcome: EndOutcome,
        next: Serial,
        now: Time,
    ) -> Option<Finish> {
        let listed = self.endings.iter().any(|other| other.id == ending.id);
        self.endings.retain(|other| other.id != ending.id);
        let (current, in_doubt) = (ending.serial == self.serial, Settlement::Doubt { expires_at: now });
        let settlement = match outcome {
            EndOutcome::Ignored => return None,
            EndOutcome::Retriable => {
                // It may have taken effect all the same, so one seal of its kind stays.
                let answered = Ending { travels_until: None, ..ending };
                if current && !self.endings.iter().any(|&other| Ending { id: ending.id, ..other } == answered)
                {
                    self.endings.push(answered);
                }
                return None;
            }
            EndOutcome::Succeeded if current && ending.commit => {
                let aborts = |other: &Ending| !other.commit && other.serial == ending.serial;
                let contested = self.endings.iter().any(|other| aborts(other) || other.may_still_abort(now));
                if contested { in_doubt } else { Settlement::Remember { replicated: true, end_offset: None } }
            }
            _ if current => self.without_commit(now),
            // An abort so late that the next transaction has been let open may have ended that one.
            EndOutcome::Succeeded if !ending.commit && listed && !ending.may_still_abort(now) => in_doubt,
            _ => return None,
        };
        Some((self.begin_next(next, now), settlement))
    }

    /// Whether its claims justify drops, and further ones may join.
    pub fn is_open(&self, now: Time) -> bool {
        let seals = |ending: &Ending| ending.serial == self.serial || ending.may_still_abort(now);
        !self.endings.iter().any(seals)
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
        !self.commit && self.travels_until.is_some_and(|until| now < until)
    }
}
