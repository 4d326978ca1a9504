//! The names of keys, and the lanes that they are in.
//!
//! A lane is one slot of a Cluster, so that a script may use any of its keys. Lanes are evenly
//! spaced over the slots. Any other store has one lane.

use crate::dedup::{ClaimId, Serial, WindowId};

/// The same for every format. The catalog says which it is, and is migrated in place.
const PREFIX: &str = "kdedup1";
const SLOTS: usize = 16384;
pub const CLUSTER_LANES: usize = 64;
/// Every replica asks each of these for expired claims, all the time.
const LEASE_LANES_MAX: usize = 8;
/// The catalog's lane.
pub const HOME: Lane = 0;

pub type Lane = usize;

pub struct Keys {
    prefixes: Vec<String>,
}

/// The slot of a Cluster's lane.
pub fn slot(lane: Lane) -> u16 {
    ((2 * lane + 1) * SLOTS / (2 * CLUSTER_LANES)) as u16
}

fn tags(lanes: usize) -> Vec<String> {
    if lanes == 1 {
        return vec!["0".into()];
    }
    let (mut tags, mut missing) = (vec![String::new(); lanes], lanes);
    for tag in (0u32..).map(|number| number.to_string()) {
        let found = usize::from(crc16::State::<crc16::XMODEM>::calculate(tag.as_bytes())) % SLOTS;
        let lane = found * lanes / SLOTS;
        if found == usize::from(slot(lane)) && tags[lane].is_empty() {
            (tags[lane], missing) = (tag, missing - 1);
            if missing == 0 {
                break;
            }
        }
    }
    tags
}

impl Keys {
    pub fn new(namespace: &str, lanes: usize) -> Self {
        Self { prefixes: tags(lanes).iter().map(|tag| format!("{PREFIX}:{{{tag}}}:{namespace}:")).collect() }
    }

    pub fn lanes(&self) -> usize {
        self.prefixes.len()
    }

    fn key(&self, lane: Lane, name: impl std::fmt::Display) -> String {
        format!("{}{name}", self.prefixes[lane])
    }

    pub fn fence(&self, lane: Lane) -> String {
        self.key(lane, "fence")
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
    pub fn shard(&self, lane: Lane, window: WindowId) -> [String; 3] {
        ["window", "open", "marks"].map(|kind| self.key(lane, format_args!("{kind}:{:032x}", window.0)))
    }

    pub fn shard_lane(&self, window: WindowId, shard: usize, shards: usize) -> Lane {
        ((window.0 % self.lanes() as u128) as usize + shard * self.lanes() / shards) % self.lanes()
    }

    pub fn producer(&self, id: i64) -> (Lane, String) {
        let lane = self.scatter(id as u64);
        (lane, self.key(lane, format_args!("producer:{id}")))
    }

    /// The lists of all ledgers and of shifted ones.
    pub fn ledger_indexes(&self, lane: Lane) -> [String; 2] {
        ["ledgers", "shifted"].map(|name| self.key(lane, name))
    }

    pub fn transaction(&self, serial: Serial) -> (Lane, String) {
        let lane = self.scatter(serial);
        (lane, self.key(lane, format_args!("transaction:{serial:016x}")))
    }

    pub fn lease_lanes(&self) -> impl Iterator<Item = Lane> + use<> {
        (0..self.lanes()).step_by(self.lease_step())
    }

    pub fn lease_lane(&self, claim: ClaimId) -> Lane {
        self.scatter(claim) / self.lease_step() * self.lease_step()
    }

    /// The claims, and their expiry.
    pub fn leases(&self, lane: Lane) -> [String; 2] {
        ["claims", "expiry"].map(|name| self.key(lane, name))
    }

    fn lease_step(&self) -> usize {
        self.lanes().div_ceil(LEASE_LANES_MAX)
    }

    fn scatter(&self, number: u64) -> Lane {
        (xxhash_rust::xxh3::xxh3_64(&number.to_le_bytes()) % self.lanes() as u64) as usize
    }
}
