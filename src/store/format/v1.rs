//! Where format 1 differs from format 2, and what its values become.
//!
//! It had no `match`, no `offsets` and no floors. Under the `key` identity a tombstone removed its key's entry,
//! which comes to the same.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::directory::{self, Fact, LedgersChange, Segment};
use super::frames::Entry;
use super::valkey::{self, ReplicaId, digest};
use crate::dedup::{self, Claim, Forgotten, Ledgers, Position, Producer, Time, TopicPartition, WindowId};
use crate::rules::{
    self, Action, Fingerprint, Identified, Identity, Match, Offsets, Pattern, Scope, WindowFrom,
};

#[derive(Serialize, Deserialize)]
struct Rule {
    topics: Vec<Pattern>,
    identity: Identity,
    window: Duration,
    window_from: WindowFrom,
    scope: Scope,
    action: Action,
}

#[derive(Deserialize)]
pub struct RuleHistory {
    current: Vec<Rule>,
    revision: u64,
    earlier: Vec<Vec<Rule>>,
    retired: Vec<Rule>,
}

#[derive(Deserialize)]
struct WindowInfo {
    id: WindowId,
    topic: Arc<str>,
    topic_id: [u8; 16],
    backfill: Option<Backfill>,
    positions: BTreeMap<i32, Position>,
    forgotten: Option<Forgotten>,
}

#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
enum Backfill {
    Cold,
    Since { suspect: bool },
}

/// A window in the journal.
#[derive(Deserialize)]
pub struct SavedWindow {
    info: WindowInfo,
    rule: Rule,
    revision: u64,
    valid_from: Time,
    suspect_until: Time,
}

/// A window in Valkey's catalog.
#[derive(Deserialize)]
pub struct Sharded {
    info: WindowInfo,
    rule: Rule,
    shards: u8,
    valid_from: Time,
    suspect_until: Time,
    _warmer: Option<ReplicaId>,
}

#[derive(Deserialize)]
pub struct Head {
    seed: u64,
    cluster_id: Option<String>,
    history: RuleHistory,
    revision_ids: Vec<u64>,
    generations: Vec<valkey::Generation>,
    ready_at: Time,
    barrier: u64,
    replicas: BTreeMap<ReplicaId, valkey::Replica>,
    brokers: Vec<directory::Broker>,
    forgotten: BTreeMap<String, Forgotten>,
}

#[derive(Deserialize)]
pub enum Settlement {
    Remember { replicated: bool, end_offset: Option<i64> },
    Join { expires_at: Time },
    Doubt { expires_at: Time },
    Release,
}

#[derive(Deserialize)]
pub enum Change {
    Window(SavedWindow),
    WindowClosed(WindowId),
    Claimed { claim: Claim, look_from: Option<Position> },
    Buried { window: WindowId, claim: Option<Claim>, at: Time },
    Seen { window: WindowId, at: Time },
    Settled { claim: u64, settlement: Settlement, at: Time },
    Producer { id: i64, producer: Producer, at: Time },
    ProducerGone(i64),
    Ledgers { id: i64, partition: TopicPartition, ledgers: Ledgers, at: Time },
    LedgersChanged { id: i64, partition: TopicPartition, change: LedgersChange, at: Time },
    Archived { segments: Vec<Segment>, horizon: Time, partial: bool },
    Complete,
    Graves(Claim),
}

impl From<Rule> for rules::Rule {
    fn from(Rule { topics, identity, window, window_from, scope, action }: Rule) -> Self {
        Self {
            topics,
            identity,
            matching: Match::Any,
            window,
            window_from,
            scope,
            action,
            offsets: Offsets::Exact,
            memory_bytes: None,
            schema: None,
        }
    }
}

impl From<RuleHistory> for dedup::RuleHistory {
    fn from(old: RuleHistory) -> Self {
        let list = |old: Vec<Rule>| old.into_iter().map(Into::into).collect::<Vec<_>>();
        Self {
            current: rules::Rules::new(list(old.current)),
            revision: old.revision,
            earlier: old.earlier.into_iter().map(list).map(rules::Rules::new).collect(),
            retired: list(old.retired),
            doubted: false,
        }
    }
}

impl SavedWindow {
    /// A backfill is taken to have opened at `now`.
    fn upgrade(self, now: Time) -> dedup::Window {
        let Self { info, rule, revision, valid_from, suspect_until } = self;
        let WindowInfo { id, topic, topic_id, backfill, positions, forgotten } = info;
        let backfill = backfill.map(|backfill| dedup::Backfill {
            opened_at: now,
            cold: backfill == Backfill::Cold,
            missed_until: Some(suspect_until.max(now)),
            suspect: suspect_until > Time(0),
        });
        let (rule, floor) = (rule.into(), Time(0));
        let mut window = dedup::Window {
            id,
            topic,
            topic_id,
            rule,
            revision,
            valid_from,
            floor,
            backfill,
            positions,
            forgotten,
            forgotten_ids: dedup::ForgottenIds::default(),
            is_behind: false,
        };
        // Under other identities its tombstones left no trace, so the log is read for their floors.
        if window.rule.values_can_set_keys_back() {
            window.open_backfill(dedup::Backfill {
                cold: true,
                missed_until: None,
                suspect: false,
                opened_at: now,
            });
        }
        window
    }
}

impl Sharded {
    pub fn upgrade(self, revision: u64, now: Time) -> valkey::Sharded {
        let Self { info, rule, shards, valid_from, suspect_until, .. } = self;
        let window = SavedWindow { info, rule, revision, valid_from, suspect_until }.upgrade(now);
        valkey::Sharded { window, shards, warmer: None }
    }
}

impl Head {
    pub fn upgrade(self) -> valkey::Head {
        let Self {
            seed,
            cluster_id,
            history,
            revision_ids,
            generations,
            ready_at,
            barrier,
            mut replicas,
            brokers,
            forgotten,
        } = self;
        let in_force = xxhash_rust::xxh3::xxh3_64(&valkey::encode(&history.current));
        let history = Arc::new(dedup::RuleHistory::from(history));
        for replica in replicas.values_mut().filter(|replica| replica.wants == in_force) {
            replica.wants = digest(history.rules());
        }
        valkey::Head {
            unseen_until: Time(0),
            floored: <_>::default(),
            seed,
            cluster_id,
            history,
            revision_ids,
            generations,
            ready_at,
            barrier,
            replicas,
            brokers,
            forgotten,
        }
    }
}

impl Entry for directory::Catalog {
    type V1 = directory::Catalog<RuleHistory>;

    fn upgrade(old: Self::V1, _: &mut [Fingerprint]) -> Self {
        let directory::Catalog { seed, cluster_id, brokers, history, forgotten, run } = old;
        Self { seed, cluster_id, brokers, history: history.into(), forgotten, run }
    }
}

impl Entry for Fact {
    type V1 = Self;

    fn upgrade(old: Self, _: &mut [Fingerprint]) -> Self {
        old
    }
}

impl Entry for directory::Change<'_> {
    type V1 = Change;

    fn upgrade(old: Change, fingerprints: &mut [Fingerprint]) -> Self {
        match old {
            // Every start widens it. Format 1 raised no floors, so the reader answers for claims of any age.
            Change::Window(saved) => Self::Window(Cow::Owned(saved.upgrade(Time(0)))),
            Change::WindowClosed(id) => Self::WindowClosed(id),
            Change::Claimed { claim, look_from } => Self::Claimed { claim, look_from },
            Change::Buried { window, claim, at } => Self::Erased { window, claim, at },
            Change::Graves(claim) => {
                fingerprints.iter_mut().for_each(|identity| *identity = Identified::key_of(*identity));
                Self::HoldsKeys(claim)
            }
            Change::Seen { window, at } => {
                Self::Fact(Cow::Owned(Fact::Written { window, date: at, replicated: true }))
            }
            Change::Settled { claim, settlement, at } => {
                Self::Settled { claim, settlement: settlement.into(), at }
            }
            Change::Producer { id, producer, at } => {
                Self::Producer { id, producer: Cow::Owned(producer), at }
            }
            Change::ProducerGone(id) => Self::ProducerGone(id),
            Change::Ledgers { id, partition, ledgers, at } => {
                Self::Ledgers { id, partition: Cow::Owned(partition), ledgers: Cow::Owned(ledgers), at }
            }
            Change::LedgersChanged { id, partition, change, at } => {
                Self::LedgersChanged { id, partition: Cow::Owned(partition), change, at }
            }
            Change::Archived { segments, horizon, partial } => {
                Self::Archived { segments: segments.into(), horizon, partial }
            }
            Change::Complete => Self::Complete,
        }
    }
}

impl From<Settlement> for dedup::Settlement {
    fn from(old: Settlement) -> Self {
        match old {
            Settlement::Remember { replicated, end_offset } => Self::Remember { replicated, end_offset },
            Settlement::Join { expires_at } => Self::Join { expires_at, end_offset: None },
            Settlement::Doubt { expires_at } => Self::Doubt { expires_at },
            Settlement::Release => Self::Release,
        }
    }
}
