//! The values that the shared store keeps in Valkey, in format 2. The scripts lay out a window's
//! entries and marks: see src/store/valkey/lua.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::directory::Broker;
use crate::dedup::trail::{OwnWrites, Trail};
use crate::dedup::{Claim, Forgotten, Position, RuleHistory, Time, Window};
use crate::rules::Rules;

pub type ReplicaId = u64;

/// The catalog, but for its windows.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Head {
    pub seed: u64,
    pub cluster_id: Option<String>,
    pub history: Arc<RuleHistory>,
    /// A random name for each of the latest revisions, which tells two histories of one length apart.
    pub revision_ids: Vec<u64>,
    /// One for each group.
    pub generations: Vec<Generation>,
    /// The end of the latest quarantine.
    pub ready_at: Time,
    /// Changes when no replica may go on until all have the new catalog.
    pub barrier: u64,
    pub replicas: BTreeMap<ReplicaId, Replica>,
    pub brokers: Vec<Broker>,
    pub forgotten: BTreeMap<String, Forgotten>,
    /// Up to this time a replica may have numbered producers' batches without the store.
    pub unseen_until: Time,
    /// The topics under the `key` identity that have had a tombstone. Most never have.
    pub floored: BTreeSet<Arc<str>>,
}

/// A stretch of time in which a group has lost no write.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Generation {
    pub token: [u8; 8],
    pub since: Time,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Replica {
    pub name: String,
    /// A digest of the rules in its settings.
    pub wants: u64,
}

/// A window of the catalog.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Sharded {
    /// Its positions are those at which the latest backfill began or ended.
    pub window: Window,
    pub shards: u8,
    /// The replica that is running the backfill.
    pub warmer: Option<ReplicaId>,
}

/// A claim as it is stored, after seven bytes of state and expiry that scripts replace.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Described {
    pub claim: Claim,
    pub look_from: Option<Position>,
}

/// A claim, and a bit for each shard in which it may have a part.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Parts {
    pub claim: Claim,
    pub shards: u64,
}

/// What a replica has added to a window's trail, on its way to the one that follows the log.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct TrailNews {
    pub trail: Trail,
    pub own_writes: OwnWrites,
}

pub fn encode(value: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(value).expect("these types always serialize")
}

pub fn digest(rules: &Rules) -> u64 {
    xxhash_rust::xxh3::xxh3_64(&encode(rules))
}
