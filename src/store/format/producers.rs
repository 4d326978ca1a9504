//! Producers and their ledgers, as formats 1 and 2 both store them.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{layouts, stored_as};
use crate::dedup::{
    Attempted, Attempts, Decision, Ending, InTransaction, Ledger, Ledgers, Mode, Producer, Progress, Time,
    TopicPartition, Transaction, Treatment, Verdicts,
};
use crate::wire::batch::Numbering;

layouts! {
    struct Producer {
        issued_in: Option<u64>,
        epoch: i16,
        transaction: Option<Transaction>,
        in_doubt_until: Time,
        client_id: Option<Arc<str>>,
    }
    struct Transaction {
        name: u64,
        timeout: Duration,
        serial: u64,
        endings: Vec<Ending>,
        answered: Option<(i16, TopicPartition)>,
    }
    struct TopicPartition { topic: Arc<str>, partition: i32 }
    struct Numbering { producer_id: i64, epoch: i16, sequence: i32 }
    struct Ledgers { by_epoch: Vec<Ledger>, oldest_epoch: i16 }
    struct Ledger {
        epoch: i16,
        mode: Mode,
        topic_id: Option<[u8; 16]>,
        next: i32,
        upstream: Numbering,
        confirmed_at: Option<Time>,
        inherited: u8,
        decisions: Vec<Decision>,
    }
    enum Mode { Renumbering, Following, Lost }
    struct Verdicts {
        duplicates: Vec<(u32, u64)>,
        treatment: Treatment,
        #[serde(with = "super::packed")]
        digests: Vec<u64>,
    }
    enum Treatment { Drop, Tag, Count }
}

stored_as! {
    // Zero stands for a transaction that is unknown.
    InTransaction: Option<u64> = |own| own.serial().or((*own == InTransaction::Unknown).then_some(0)), |stored| match stored {
        None => InTransaction::No,
        Some(0) => InTransaction::Unknown,
        Some(serial) => InTransaction::Of(serial),
    };
    // The time is zero once the request has been answered.
    Ending: (u64, u64, bool, Time) =
        |ending| (ending.id, ending.serial, ending.commit, ending.travels_until.unwrap_or_default()),
        |(id, serial, commit, until)| Ending { id, serial, commit, travels_until: (until > Time(0)).then_some(until) };
    Attempts: StoredAttempts = |attempts| attempts.into(), Attempts::from;
    Decision: StoredDecision = |decision| decision.into(), Decision::from;
}

#[derive(Default, Serialize, Deserialize)]
struct StoredAttempts {
    in_flight: u32,
    until: Time,
    in_doubt: bool,
    claims: Vec<u64>,
}

#[derive(Serialize, Deserialize)]
struct StoredDecision {
    id: u64,
    sequence: i32,
    count: u32,
    broker_sequence: i32,
    kept: u32,
    digest: u64,
    transaction: InTransaction,
    /// Negative if there is none.
    base_offset: i64,
    attempts: StoredAttempts,
    /// `None` once the batch is acknowledged.
    verdicts: Option<Arc<Verdicts>>,
}

impl From<&Attempts> for StoredAttempts {
    fn from(attempts: &Attempts) -> Self {
        let (in_flight, until, in_doubt) = match attempts.state {
            Attempted::NotWritten => (0, Time(0), false),
            Attempted::InFlight { until } => (1, until, false),
            Attempted::InDoubt => (0, Time(0), true),
            Attempted::Retrying { in_flight, until } => (in_flight, until, true),
        };
        Self { in_flight, until, in_doubt, claims: attempts.claims.to_vec() }
    }
}

impl From<StoredAttempts> for Attempts {
    fn from(StoredAttempts { in_flight, until, in_doubt, claims }: StoredAttempts) -> Self {
        let state = match (in_flight, in_doubt) {
            (0, false) => Attempted::NotWritten,
            (1, false) => Attempted::InFlight { until },
            (0, true) => Attempted::InDoubt,
            _ => Attempted::Retrying { in_flight, until },
        };
        Self { state, claims: claims.into() }
    }
}

impl From<&Decision> for StoredDecision {
    fn from(decision: &Decision) -> Self {
        let &Decision { id, sequence, count, broker_sequence, kept, digest, transaction, ref progress } =
            decision;
        let (base_offset, attempts, verdicts) = match progress {
            Progress::Pending(verdicts, attempts) => (-1, attempts.into(), Some(verdicts.clone())),
            Progress::Acknowledged(base_offset) => {
                (base_offset.unwrap_or(-1), StoredAttempts::default(), None)
            }
        };
        Self {
            id,
            sequence,
            count,
            broker_sequence,
            kept,
            digest,
            transaction,
            base_offset,
            attempts,
            verdicts,
        }
    }
}

impl From<StoredDecision> for Decision {
    fn from(stored: StoredDecision) -> Self {
        let StoredDecision {
            id,
            sequence,
            count,
            broker_sequence,
            kept,
            digest,
            transaction,
            base_offset,
            ..
        } = stored;
        let progress = match stored.verdicts {
            Some(verdicts) => Progress::Pending(verdicts, stored.attempts.into()),
            None => Progress::Acknowledged((base_offset >= 0).then_some(base_offset)),
        };
        Self { id, sequence, count, broker_sequence, kept, digest, transaction, progress }
    }
}
