//! The entries of the state directory's files, in format 2.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::PackedMark;
use super::slice::Listed;
use crate::dedup::trail::Trail;
use crate::dedup::{
    Attempts, Claim, ClaimId, Decision, Forgotten, Ledger, Ledgers, Position, Producer, RuleHistory,
    Settlement, Time, TopicPartition, Window, WindowId,
};

/// A broker's id, and its own host and port.
pub type Broker = (i32, String, u16);

/// What changes seldom and must survive a power cut: one small file, replaced whole.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Catalog<History = RuleHistory> {
    pub seed: u64,
    pub cluster_id: Option<String>,
    pub brokers: Vec<Broker>,
    pub history: History,
    pub forgotten: BTreeMap<String, Forgotten>,
    pub run: Run,
}

/// The latest process to use the directory.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Run {
    /// `None` where the system does not tell, so that every unclean stop is taken for a reboot.
    pub boot: Option<Boot>,
    pub started_at: Time,
    /// After a clean stop, the last journal file's number and length.
    pub stopped: Option<(u64, u64)>,
}

/// Unsynced writes survive a killed process, but not the end of the boot that they were made in.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Boot {
    pub id: String,
    pub uptime_ms: u64,
}

/// An entry of the journal.
#[derive(Debug, Serialize, Deserialize)]
pub enum Change<'a> {
    Window(Cow<'a, Window>),
    WindowClosed(WindowId),
    /// With the identities that the claim now holds besides.
    Claimed {
        claim: Claim,
        look_from: Option<Position>,
    },
    /// With the keys that the claim now holds besides.
    HoldsKeys(Claim),
    Settled {
        claim: ClaimId,
        settlement: Settlement,
        at: Time,
    },
    /// One that no claim brings about, and that must not wait for the archive.
    Fact(Cow<'a, Fact>),
    Producer {
        id: i64,
        producer: Cow<'a, Producer>,
        at: Time,
    },
    ProducerGone(i64),
    Ledgers {
        id: i64,
        partition: Cow<'a, TopicPartition>,
        ledgers: Cow<'a, Ledgers>,
        at: Time,
    },
    LedgersChanged {
        id: i64,
        partition: Cow<'a, TopicPartition>,
        change: LedgersChange,
        at: Time,
    },
    /// The archive as far as it counts. `partial` if identities that should be in it are not.
    Archived {
        segments: Cow<'a, [Segment]>,
        horizon: Time,
        partial: bool,
    },
    /// All that was known when this file began has been written into it.
    Complete,
    /// Only ever read, from format 1: a tombstone under the `key` identity, with the identities
    /// that it removed. The claim held them until the tombstone was written.
    Erased {
        window: WindowId,
        claim: Option<Claim>,
        at: Time,
    },
    /// Offsets that the proxy has written.
    Wrote {
        window: WindowId,
        partition: i32,
        offsets: Range<i64>,
    },
    /// It is merged into the window's own.
    Trail(WindowId, Cow<'a, Trail>),
    TrailEmptied(WindowId),
    /// All that count, oldest first.
    /// With what justifies the loss of any that are gone: the horizon, and how late it was.
    Slices {
        listed: Cow<'a, [Listed]>,
        horizon: Time,
        at: Time,
    },
    /// How many of the window's identities the slices have, by the date at which each group of them starts.
    Frozen(WindowId, Cow<'a, BTreeMap<Time, u64>>),
}

/// A change to a partition's newest ledger, which is far smaller than the ledger.
#[derive(Debug, Serialize, Deserialize)]
pub struct LedgersChange {
    /// Without its decisions.
    pub ledger: Ledger,
    /// How many decisions left at the front, and how many there are now.
    pub dropped: usize,
    pub len: usize,
    pub decisions: Vec<(usize, DecisionChange)>,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum DecisionChange {
    Whole(Decision),
    Attempts(Attempts),
}

/// An entry of the archive, which its fingerprints follow. Format 1 has the first three.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Fact {
    Written {
        window: WindowId,
        date: Time,
        replicated: bool,
    },
    /// Identities that a tombstone removed, before there were floors.
    Erased {
        window: WindowId,
        date: Time,
    },
    /// Identities from the log, each with its own date: so many milliseconds before `newest`.
    Learnt {
        window: WindowId,
        newest: Time,
        ages: Vec<u64>,
    },
    /// A mark for each fingerprint, which is its address.
    Marked {
        window: WindowId,
        newest: Time,
        marks: Vec<PackedMark>,
    },
}

/// One file of the archive. It holds windows of one length, so that it expires as a whole.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Segment {
    pub number: u64,
    pub span: Duration,
    pub bytes: u64,
    pub newest: Time,
}

impl Fact {
    /// Its window, and its latest date.
    pub fn about(&self) -> (WindowId, Time) {
        match *self {
            Self::Written { window, date, .. }
            | Self::Erased { window, date }
            | Self::Learnt { window, newest: date, .. }
            | Self::Marked { window, newest: date, .. } => (window, date),
        }
    }
}
