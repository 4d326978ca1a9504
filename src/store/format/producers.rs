//! Producers and their ledgers, as formats 1 and 2 both store them.

use std::sync::Arc;
use std::time::Duration;

use super::layouts;
use crate::dedup::producer::{Ending, Transaction};
use crate::dedup::{
    Attempts, Decision, Ledger, Ledgers, Mode, Producer, Time, TopicPartition, Treatment, Verdicts,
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
    struct Ending { id: u64, serial: u64, commit: bool, travels_until: Time }
    struct TopicPartition { topic: Arc<str>, partition: i32 }
    struct Numbering { producer_id: i64, epoch: i16, sequence: i32 }
    struct Ledgers { by_epoch: Vec<Ledger>, floor: i16 }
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
    enum Mode { Translating, Following, Lost }
    struct Decision {
        id: u64,
        sequence: i32,
        count: u32,
        broker_sequence: i32,
        kept: u32,
        digest: u64,
        transaction: Option<u64>,
        base_offset: i64,
        attempts: Attempts,
        verdicts: Option<Arc<Verdicts>>,
    }
    struct Attempts { open: u32, open_until: Time, in_doubt: bool, claims: Vec<u64> }
    struct Verdicts {
        duplicates: Vec<(u32, u64)>,
        treatment: Treatment,
        #[serde(with = "super::packed")]
        digests: Vec<u64>,
    }
    enum Treatment { Drop, Tag, Count }
}
