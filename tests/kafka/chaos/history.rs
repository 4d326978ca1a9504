//! What happened in a run, as the checker is told it. Times count from the start of the run.

use std::collections::BTreeMap;
use std::time::Duration;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Plain,
    Idempotent,
    Transactional,
}

impl Kind {
    pub const ALL: [Self; 3] = [Self::Plain, Self::Idempotent, Self::Transactional];
}

/// One producer's part in the run.
pub struct History {
    pub name: String,
    pub kind: Kind,
    /// A send's index here is its sequence.
    pub sends: Vec<Send>,
    pub errors: BTreeMap<String, u64>,
}

#[derive(Clone, Copy, Debug)]
pub struct Send {
    pub topic: usize,
    pub partition: i32,
    pub event: Event,
    /// A producer hands over a round of records, and waits for all of their fates before the next.
    pub round: Span,
    pub fate: Fate,
}

/// What an application has to say. A replay sends the same event again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Event {
    pub key: u32,
    /// Tells a key's events apart. Under `any` it only rises, and under `latest` it recurs.
    pub version: u32,
    pub body: Body,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Body {
    Value,
    Tombstone,
    TombstoneWithHeader,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    /// And committed, if it was in a transaction.
    Acknowledged {
        offset: i64,
    },
    Aborted,
    /// The producer saw an error, so the record may or may not be in the log.
    Unknown,
}

/// A committed record. A header names the send that it came from.
#[derive(Clone, Copy, Debug)]
pub struct Entry {
    pub partition: i32,
    pub offset: i64,
    pub key: u32,
    pub producer: usize,
    pub sequence: usize,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Span {
    pub from: Duration,
    pub to: Duration,
}

impl Span {
    pub fn overlaps(self, other: Self) -> bool {
        self.from <= other.to && other.from <= self.to
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Outage {
    pub fault: &'static str,
    pub effect: Effect,
    pub span: Span,
}

/// How far a fault reaches. Each includes the ones before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Effect {
    /// The writes in flight may be left in doubt.
    Writes,
    /// Records are forwarded without a window, until that has been read from the log again.
    Window,
    /// A process ends, and with it what it counted since its counters were last read.
    Process,
}

#[derive(Debug, Default)]
pub struct Timeline {
    pub outages: Vec<Outage>,
    /// When a broker that had lost a partition, or its followers, left a write of this producer in doubt.
    /// Leaders move long after the fault that unseated them, and clients learn of it only when they write.
    pub doubts: Vec<(String, Duration)>,
    /// At each of these times, what was written before the second had been evicted. Both rise.
    pub evictions: Vec<(Duration, Duration)>,
}

/// `kdedup_unsure_total` by topic and reason, summed over every process that has run.
pub type Unsure = BTreeMap<String, BTreeMap<String, u64>>;
