//! The names of keys, and the groups that they are in.
//!
//! A group is one slot of a Cluster, so that a script may use any of its keys. Groups are evenly
//! spaced over the slots. Any other store has one group.

use crate::dedup::{ClaimId, Serial, WindowId};

/// The same for every format. The catalog says which it is, and is migrated in place.
const PREFIX: &str = "kdedup1";
const SLOTS: usize = 16384;
pub const CLUSTER_GROUPS: usize = 64;
/// Every replica asks each of these for expired claims, all the time.
const LEASE_GROUPS_MAX: usize = 8;
/// The catalog's group.
pub const HOME: Group = 0;

pub type Group = usize;

pub struct Keys {
    prefixes: Vec<String>,
}

/// The slot of a Cluster's group.
pub fn slot(group: Group) -> u16 {
    ((2 * group + 1) * SLOTS / (2 * CLUSTER_GROUPS)) as u16
}

fn tags(groups: usize) -> Vec<String> {
    if groups == 1 {
        return vec!["0".into()];
    }
    let (mut tags, mut missing) = (vec![String::new(); groups], groups);
    for tag in (0u32..).map(|number| number.to_string()) {
        let found = usize::from(crc16::State::<crc16::XMODEM>::calculate(tag.as_bytes())) % SLOTS;
        let group = found * groups / SLOTS;
        if found == usize::from(slot(group)) && tags[group].is_empty() {
            (tags[group], missing) = (tag, missing - 1);
            if missing == 0 {
                break;
            }
        }
    }
    tags
}

impl Keys {
    pub fn new(namespace: &str, groups: usize) -> Self {
        Self { prefixes: tags(groups).iter().map(|tag| format!("{PREFIX}:{{{tag}}}:{namespace}:")).collect() }
    }

    pub fn groups(&self) -> usize {
        self.prefixes.len()
    }

    fn key(&self, group: Group, name: impl std::fmt::Display) -> String {
        format!("{}{name}", self.prefixes[group])
    }

    pub fn fence(&self, group: Group) -> String {
        self.key(group, "fence")
    }

    pub fn catalog(&self) -> String {
        self.key(HOME, "catalog")
    }

    pub fn beats(&self) -> String {
        self.key(HOME, "beats2")
    }

    pub fn format_1_beats(&self) -> String {
        self.key(HOME, "beats")
    }

    /// The shard itself, the order of its open claims, and its marks.
    pub fn shard(&self, group: Group, window: WindowId) -> [String; 3] {
        ["window", "open", "marks"].map(|kind| self.key(group, format_args!("{kind}:{:032x}", window.0)))
    }

    /// How far any replica has written each partition of a topic that has no id.
    pub fn ends(&self, window: WindowId) -> String {
        self.key(HOME, format_args!("ends:{:032x}", window.0))
    }

    /// The list of what replicas have added to trails, and a hash with each window's trail.
    pub fn trails(&self) -> [String; 2] {
        ["trail-news", "trails"].map(|name| self.key(HOME, name))
    }

    /// What the replica that follows the log has found.
    pub fn following(&self) -> String {
        self.key(HOME, "following")
    }

    pub fn shard_group(&self, window: WindowId, shard: usize, shards: usize) -> Group {
        ((window.0 % self.groups() as u128) as usize + shard * self.groups() / shards) % self.groups()
    }

    pub fn producer(&self, id: i64) -> (Group, String) {
        let group = self.scatter(id as u64);
        (group, self.key(group, format_args!("producer:{id}")))
    }

    /// The lists of all ledgers and of renumbered ones.
    pub fn ledger_indexes(&self, group: Group) -> [String; 2] {
        ["ledgers", "shifted"].map(|name| self.key(group, name))
    }

    pub fn transaction(&self, serial: Serial) -> (Group, String) {
        let group = self.scatter(serial);
        (group, self.key(group, format_args!("transaction:{serial:016x}")))
    }

    pub fn lease_groups(&self) -> impl Iterator<Item = Group> + use<> {
        (0..self.groups()).step_by(self.lease_step())
    }

    pub fn lease_group(&self, claim: ClaimId) -> Group {
        self.scatter(claim) / self.lease_step() * self.lease_step()
    }

    /// The claims, and their expiry.
    pub fn leases(&self, group: Group) -> [String; 2] {
        ["claims", "expiry"].map(|name| self.key(group, name))
    }

    fn lease_step(&self) -> usize {
        self.groups().div_ceil(LEASE_GROUPS_MAX)
    }

    fn scatter(&self, number: u64) -> Group {
        (xxhash_rust::xxh3::xxh3_64(&number.to_le_bytes()) % self.groups() as u64) as usize
    }
}
