//! What the decisions need from the place where they last.
//!
//! Every call covers a whole batch. The embedded store answers at once; a shared one takes a round
//! trip, which is the only thing that a decision ever awaits. A store keeps and merges what it is
//! given. What that means for a record is decided in this folder, the same for every store.
#![allow(async_fn_in_trait, reason = "only used with concrete stores, whose futures are Send")]

use std::sync::Arc;

use super::floor::{KeyState, Marking};
use super::trail::{Following, OwnWrite, OwnWrites, Track, Trail};
use super::{
    Claim, ClaimId, ClaimState, Edited, Findings, Known, Ledgers, Probe, Producer, RuleHistory, Settlement,
    Stopgap, Time, WindowId,
};
use crate::rules::{Fingerprint, Rule};

pub trait Store: Catalog + Producers + Windows + Send + Sync + 'static {}

impl<S: Catalog + Producers + Windows + Send + Sync + 'static> Store for S {}

/// What changes seldom, and is the same for every connection.
pub trait Catalog {
    /// The seed of fingerprints and digests.
    fn seed(&self) -> u64;

    /// A number that this store has not given out before, also across restarts and replicas.
    fn unique(&self) -> u64;

    fn history(&self) -> Arc<RuleHistory>;

    /// Whether plain batches are refused, not forwarded, while the store is away.
    fn refuses_when_away(&self) -> bool;

    /// `None` unless the store can be away.
    fn stopgap(&self) -> Option<&Stopgap>;

    /// Whether the stopgap may number a batch now: all other replicas reckon with that.
    fn may_use_stopgap(&self, topic: &str) -> bool;

    /// Whether this process's own settings enforce less on the topic than the rule in force. That rule's
    /// duplicates then pass, with no need to wait for other replicas.
    fn is_braked(&self, topic: &str) -> bool;

    /// Whether the topic's saved window is about to be back from a restart, and worth waiting for.
    fn is_recovering(&self, topic: &str, now: Time) -> bool;

    /// Hands every change so far to the kernel. Nothing that rests on a change leaves before this.
    fn flush(&self) -> Result<(), StoreError>;

    /// Tells the store which cluster the brokers belong to. Producer ids mean nothing in another.
    async fn bind_cluster(&self, cluster_id: &str) -> Result<(), StoreError>;

    /// The topic's window under `rule` and the topic's id, as last confirmed by any connection.
    fn current_window(&self, topic: &str, rule: &Rule, now: Time) -> Option<(WindowId, TopicId)>;

    /// The offset after the partition's last record that this process knows of.
    fn log_end(&self, topic: &str, partition: i32) -> Option<i64>;

    /// The window that `rule`, which is in force, keeps for the topic with this id. If there is none,
    /// an empty one takes the place of any that the topic has.
    async fn window(&self, topic: &str, id: TopicId, rule: &Rule, now: Time) -> Result<WindowId, StoreError>;
}

/// Idempotent producers and their ledgers, changed by compare-and-set.
pub trait Producers {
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
        changed: Changed,
        now: Time,
    ) -> Result<bool, StoreError>;
}

/// What windows hold: identities, the claims on them, and the floors of keys.
pub trait Windows {
    /// Looks each identity up in order, and holds it for the claim as `probe` says. Further calls
    /// with the same claim add to it.
    async fn claim(
        &self,
        claim: &Claim,
        identities: &[Fingerprint],
        probe: Probe,
        now: Time,
    ) -> Result<Findings, StoreError>;

    /// Holds the keys whose floors the claim's batch raises, until the claim ends.
    async fn hold_keys(&self, claim: &Claim, keys: &[Fingerprint], now: Time) -> Result<(), StoreError>;

    /// `None` once the claim is remembered or released.
    async fn claim_state(&self, claim: ClaimId) -> Result<Option<ClaimState>, StoreError>;

    /// Does nothing if the claim is gone.
    async fn settle(&self, claim: ClaimId, settlement: Settlement, now: Time) -> Result<(), StoreError>;

    /// Settles every claim that has joined a transaction.
    async fn finish(&self, transaction: Serial, settlement: Settlement, now: Time) -> Result<(), StoreError>;

    /// Adds identities that no claim stands for, each with its date, unless a better entry is there.
    /// Returns those that the window knew already, in order.
    async fn learn(
        &self,
        window: WindowId,
        identities: &[(Fingerprint, Time)],
        replicated: bool,
        now: Time,
    ) -> Result<Vec<Known>, StoreError>;

    /// Dates afresh those of the identities that are written and replicated.
    async fn extend(&self, window: WindowId, identities: &[Fingerprint], now: Time)
    -> Result<(), StoreError>;

    fn is_open(&self, window: WindowId) -> bool;

    /// False only if no key of the window has a floor or is held, which spares most batches a look.
    fn may_have_floors(&self, window: WindowId) -> bool;

    /// The state of each pair of a key and an identity. A key's holders are read before its marks.
    async fn key_states(
        &self,
        window: WindowId,
        records: &[(Fingerprint, Fingerprint)],
        now: Time,
    ) -> Result<Vec<KeyState>, StoreError>;

    /// Merges marks into the window's own, in order. Fails if it is closed.
    async fn mark(&self, window: WindowId, markings: &[Marking], now: Time) -> Result<(), StoreError>;

    /// Tells every window of the topic of a batch that is sent without a claim. A shared store that
    /// is away puts this off until its return if no replica can drop for those keys meanwhile, or if
    /// the batch goes anyway. Otherwise it fails, and the batch must not be sent.
    async fn note_unclaimed(&self, topic: &str, batch: &Unclaimed, now: Time) -> Result<(), StoreError>;

    /// Adds a write to the window's trail, so that it is not read back from the log.
    fn note_own(&self, window: WindowId, write: &OwnWrite);
}

/// Windows' trails, for the process that follows the log.
pub trait Trails {
    fn trail(&self, window: WindowId) -> Trail;

    fn track(&self, window: WindowId, partition: i32) -> Track;

    fn take_own_writes(&self, window: WindowId) -> OwnWrites;

    /// What was learnt from those offsets must have been saved.
    fn extend_trail(&self, window: WindowId, seen: &Trail);

    /// For a window that is not followed, whose trail would only grow.
    fn empty_trail(&self, window: WindowId);

    /// `None` if the log is not followed.
    fn set_following(&self, window: WindowId, following: Option<Following>);

    async fn set_behind(&self, windows: &[(WindowId, bool)]) -> Result<(), StoreError>;
}

#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct StoreError(pub Arc<str>);

pub type TopicId = [u8; 16];
/// Names one transaction, which an epoch does not: under transactions v1 many share an epoch.
pub type Serial = u64;

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct TopicPartition {
    pub topic: Arc<str>,
    pub partition: i32,
}

/// A producer that the store does not know has the default state.
#[derive(Clone, Debug, Default)]
pub struct ProducerState {
    pub producer: Producer,
    pub ledgers: Ledgers,
    /// The store's own means of noticing a change to each of the two.
    pub versions: (u64, u64),
    /// The store may have lost what producers did up to this time.
    pub lost_until: Time,
    /// Up to this time a stopgap may have numbered the producer's batches.
    pub unseen_until: Time,
    /// Changes are kept, but would not survive a restart.
    pub unsaved: bool,
}

/// Which parts of a `ProducerState` differ from what was loaded.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Changed {
    pub producer: bool,
    pub ledgers: Edited,
}

/// What a batch without a claim leaves in a window.
#[derive(Clone, Debug, Default)]
pub struct Unclaimed {
    /// If the broker has confirmed it, a topic without a window gets one. A replay of the batch would
    /// otherwise look new, unless the log is read.
    pub topic_id: Option<TopicId>,
    pub partition: i32,
    pub markings: Vec<Marking>,
    /// They enter as not replicated: a later copy is then known for a duplicate, but is not dropped.
    pub identities: Vec<Fingerprint>,
    /// The batch is sent, or has been, whatever the store says.
    pub goes_anyway: bool,
}
