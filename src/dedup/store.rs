//! What the decisions need from the place where they last.
//!
//! Every call covers a whole batch. The embedded store answers at once; a shared one takes a round
//! trip, which is the only thing that a decision ever awaits.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Ledgers, Producer, RuleHistory, Time};
use crate::rules::{Fingerprint, Rule};

#[cfg_attr(
    feature = "internals",
    expect(async_fn_in_trait, reason = "only used with concrete stores, whose futures are Send")
)]
pub trait Store: Send + Sync + 'static {
    /// The seed of fingerprints and digests.
    fn seed(&self) -> u64;

    /// A number that this store has not given out before, also across restarts and replicas.
    fn unique(&self) -> u64;

    fn history(&self) -> Arc<RuleHistory>;

    /// Whether plain batches are refused, not forwarded, while the store is away.
    fn refuses_when_away(&self) -> bool;

    /// Whether the topic's saved window is about to be back from a restart, and worth waiting for.
    fn is_recovering(&self, _topic: &str, _now: Time) -> bool {
        false
    }

    /// Tells the store which cluster the brokers belong to. Producer ids mean nothing in another.
    async fn bind_cluster(&self, cluster_id: &str) -> Result<(), StoreError>;

    /// Hands every change so far to the kernel. Nothing that rests on a change leaves before this.
    fn flush(&self) -> Result<(), StoreError>;

    /// A producer, with its ledgers for one partition if that is named.
    async fn load(
        &self,
        producer_id: i64,
        partition: Option<&TopicPartition>,
        now: Time,
    ) -> Result<ProducerState, StoreError>;

    /// Saves what `load` returned, as changed since. Returns false, and saves nothing, if someone
    /// else has changed the producer or these ledgers meanwhile.
    async fn save(
        &self,
        producer_id: i64,
        partition: Option<&TopicPartition>,
        state: ProducerState,
        now: Time,
    ) -> Result<bool, StoreError>;

    /// The window that `rule`, which is in force, keeps for a topic. Opens an empty one if need be.
    async fn window(&self, topic: &str, id: TopicId, rule: &Rule, now: Time) -> Result<WindowId, StoreError>;

    /// Looks each identity up in order, and holds it for the claim unless a twin is written.
    /// Further calls with the same claim add to it.
    async fn claim(
        &self,
        claim: &Claim,
        identities: &[Fingerprint],
        probe: Probe,
        now: Time,
    ) -> Result<Findings, StoreError>;

    /// Makes every window of the topic forget these keys, and voids all claims on them. `claim`
    /// then holds them, so that a twin waits for the tombstone, but will not remember them.
    /// A shared store that is away for every replica may put this off until its return.
    async fn bury(
        &self,
        topic: &str,
        keys: &[Fingerprint],
        claim: Option<&Claim>,
        now: Time,
    ) -> Result<(), StoreError>;

    /// `None` once the claim is remembered or released.
    async fn claim_state(&self, claim: ClaimId) -> Result<Option<ClaimState>, StoreError>;

    /// Does nothing if the claim is gone.
    async fn settle(&self, claim: ClaimId, settlement: Settlement, now: Time) -> Result<(), StoreError>;

    /// Settles every claim that has joined a transaction.
    async fn finish(&self, transaction: Serial, settlement: Settlement, now: Time) -> Result<(), StoreError>;
}

#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct StoreError(pub Arc<str>);

pub type TopicId = [u8; 16];
pub type ClaimId = u64;
/// Names one transaction, which an epoch does not: under transactions v1 many share an epoch.
pub type Serial = u64;

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct TopicPartition {
    pub topic: Arc<str>,
    pub partition: i32,
}

/// Random, and the salt of the window's fingerprints. A topic gets a new one when it is created
/// again, when it is forgotten, and when its rule's identity or scope changes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct WindowId(pub u128);

/// A producer that the store does not know has the default state.
#[derive(Clone, Debug, Default)]
pub struct ProducerState {
    pub producer: Producer,
    pub ledgers: Ledgers,
    /// The store's own means of noticing a change to each of the two.
    pub versions: (u64, u64),
    /// The store may have lost what producers did up to this time.
    pub lost_until: Time,
    /// Changes are kept, but would not survive a restart.
    pub unsaved: bool,
}

/// One attempt to write a batch, and so one hold on its identities.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Claim {
    pub id: ClaimId,
    pub window: WindowId,
    pub partition: i32,
    /// The client's producer id and epoch.
    pub owner: Option<(i64, i16)>,
    /// Set for every transactional batch; zero if it can join no transaction.
    pub transaction: Option<Serial>,
    pub made_at: Time,
    pub state: ClaimState,
    /// When the store hands the claim over to be looked up in the log and released.
    pub expires_at: Time,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ClaimState {
    InFlight,
    InDoubt,
    /// Acknowledged, in a transaction that has not ended.
    Joined,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Probe {
    /// Only a replicated twin counts as written. With `extend`, it is dated afresh.
    Strict { extend: bool },
    /// A twin that only a leader is known to hold counts too.
    Lenient { extend: bool },
    /// The records are sent whatever is found, so every identity is held.
    Forced,
}

#[derive(Debug, Default)]
pub struct Findings {
    /// Positions among the identities, ascending. One that several claims hold is listed for each.
    pub twins: Vec<(u32, Twin)>,
    /// The window does not yet hold all that it should.
    pub warming: bool,
    /// How many identities there was no room to hold.
    pub unheld: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Twin {
    Written {
        age: Duration,
    },
    /// An earlier identity of the same claim.
    SameBatch,
    Claimed(Claim),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Settlement {
    /// The identities still held enter the window. `end_offset` is the offset after the batch.
    Remember {
        replicated: bool,
        end_offset: Option<i64>,
    },
    /// They stay held until `finish`. The claim's tombstones are let go.
    Join {
        expires_at: Time,
    },
    Doubt {
        expires_at: Time,
    },
    Release,
}

/// How far a partition's log is known to be in the window.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Position {
    pub offset: i64,
    pub at: Time,
}

/// What a window lacks, and the log could supply.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Gap {
    /// Everything: read back one window.
    Cold,
    /// What came after its positions. A partition without one is read as for `Cold`.
    Since {
        /// Tombstones may have been missed, so nothing is dropped until the gap is closed.
        suspect: bool,
    },
}

/// A window, as the log reader and `status` see it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct WindowInfo {
    pub id: WindowId,
    pub topic: Arc<str>,
    pub topic_id: TopicId,
    pub gap: Option<Gap>,
    /// They stand still while there is a gap.
    pub positions: BTreeMap<i32, Position>,
    pub forgotten: Option<Forgotten>,
}

/// The last `forget` of a topic. What it removed is never read from the log again.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Forgotten {
    pub at: Time,
    /// `None` if the log could not be read then.
    pub floors: Option<Floors>,
}

/// Where a topic's partitions ended. One that is not listed was added later.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Floors {
    pub topic_id: TopicId,
    pub offsets: BTreeMap<i32, i64>,
}

/// A claim whose outcome never became known.
#[derive(Clone, Debug)]
pub struct Expired {
    pub claim: Claim,
    pub topic: Arc<str>,
    pub topic_id: TopicId,
    /// The write, if it happened, is at or after this position.
    pub look_from: Option<Position>,
    pub identities: Vec<Fingerprint>,
}
