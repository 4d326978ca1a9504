//! What `/api/status` answers, and so what `kdedup status` and the page show.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::cluster::log::Progress;
use crate::report::Distribution;
use crate::rules::{Action, Match, Offsets, Rule, Rules, Scope, WindowFrom};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RuleStatus {
    /// From 1, in the order of the settings.
    pub number: usize,
    pub topics: Vec<String>,
    pub identity: String,
    #[serde(rename = "match", default)]
    pub matching: Match,
    pub window_seconds: f64,
    pub window_from: WindowFrom,
    pub scope: Scope,
    pub action: Action,
    #[serde(default)]
    pub offsets: Offsets,
}

impl RuleStatus {
    pub fn all(rules: &Rules) -> Vec<Self> {
        rules.iter().enumerate().map(|(index, rule)| Self::new(index, rule)).collect()
    }

    pub fn of_topic(rules: &Rules, topic: &str) -> Option<Self> {
        Some(Self::new(rules.position(topic)?, rules.find(topic)?))
    }

    fn new(index: usize, rule: &Rule) -> Self {
        Self {
            number: index + 1,
            topics: rule.topics.iter().map(ToString::to_string).collect(),
            identity: rule.identity.to_string(),
            matching: rule.matching,
            window_seconds: rule.window.as_secs_f64(),
            window_from: rule.window_from,
            scope: rule.scope,
            action: rule.action,
            offsets: rule.offsets,
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Status {
    pub version: String,
    pub uptime_seconds: u64,
    pub ready: bool,
    pub connections: u64,
    pub buffered_bytes: u64,
    pub store: StoreSummary,
    /// Those that share the store, this one included.
    #[serde(default)]
    pub replicas: Vec<ReplicaStatus>,
    /// Those in force, with the actions that this replica takes.
    pub rules: Vec<RuleStatus>,
    pub topics: Vec<TopicStatus>,
    /// These must be restarted if they are to bypass the proxy. Only the most recently active are listed.
    pub shifted_producers: Vec<RenumberedProducer>,
    /// Listed or not.
    #[serde(default)]
    pub shifted_producers_total: u64,
    /// What each label in a topic's `unsure` means.
    #[serde(default)]
    pub unsure_meanings: BTreeMap<String, String>,
    pub reloads: Reloads,
    pub warnings: Vec<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ReplicaStatus {
    pub name: String,
    /// Whether the store has heard from it within the last seconds.
    pub live: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct StoreSummary {
    pub healthy: bool,
    /// The shared store could not be asked. Its figures here, the windows' and the producers' then mean nothing.
    #[serde(default)]
    pub unknown: bool,
    pub memory_bytes: u64,
    pub disk_bytes: u64,
    pub ledgers: u64,
    /// Batches whose identities are held until their outcome is known.
    pub claims: u64,
    /// Identities that have left a window early.
    pub evicted: u64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct TopicStatus {
    pub topic: String,
    /// Absent once its rule has been removed.
    pub rule: Option<RuleStatus>,
    /// Since the start, by outcome.
    pub records: BTreeMap<String, u64>,
    /// Dropped, tagged and observed records.
    pub duplicates: u64,
    /// Those whose twin was in the oldest tenth of what the window held.
    #[serde(default)]
    pub duplicates_near_edge: u64,
    /// Of all records since the start, from 0 to 1.
    pub duplicate_share: f64,
    /// Over the last minute.
    pub records_per_second: f64,
    pub duplicates_per_second: f64,
    pub window_keys: u64,
    /// The rule's window, or less if the memory or disk limit has cut into it.
    pub window_held_seconds: f64,
    pub warming: bool,
    /// The latest read of the log into the window.
    pub log_read: Option<Progress>,
    /// The age of the oldest record that others may have written and the window lacks. Absent, like the
    /// share, if the log is not followed.
    #[serde(default)]
    pub follow_lag_seconds: Option<f64>,
    /// So far that no keyed record is dropped.
    #[serde(default)]
    pub follower_behind: bool,
    /// Of the records lately written to the topic, the part that did not come through a proxy.
    #[serde(default)]
    pub bypass_share: Option<f64>,
    /// Those that this process has read from the log since the start.
    #[serde(default)]
    pub bypassed: u64,
    pub unsure: BTreeMap<String, u64>,
    pub refusals: BTreeMap<String, u64>,
    pub duplicate_ages: Distribution,
    /// Who sends the duplicates, most first.
    pub clients: Vec<ClientStatus>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ClientStatus {
    pub client_id: String,
    pub duplicates: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RenumberedProducer {
    pub producer_id: i64,
    pub client_id: String,
    pub transactional: bool,
    pub topics: Vec<String>,
    pub idle_seconds: u64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Reloads {
    pub applied: u64,
    pub failed: u64,
    /// Why the last one failed, if it did.
    pub last_error: Option<String>,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ForgetRequest {
    pub topic: String,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Forgotten {
    /// How many the window held.
    pub identities: u64,
}

/// Names one identity, by its parts or by its fingerprint.
#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct IdentityRequest {
    pub topic: String,
    #[serde(default)]
    pub ids: Vec<String>,
    pub fingerprint: Option<String>,
    pub key: Option<String>,
    pub partition: Option<i32>,
    /// Of `ids` and `key`.
    #[serde(default)]
    pub base64: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Explanation {
    pub topic: String,
    pub rule: Option<RuleStatus>,
    pub fingerprint: String,
    pub in_window: bool,
    pub state: String,
    /// The state as a sentence.
    pub meaning: String,
    /// When the identity's window began, or when it was claimed or forgotten.
    pub since: Option<String>,
    pub age_seconds: Option<f64>,
    pub first_copy: Option<FirstCopy>,
    /// Why an identity in the window has no first copy.
    pub log_problem: Option<String>,
    /// The window may still lack it.
    pub warming: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct FirstCopy {
    pub partition: i32,
    pub offset: i64,
    /// The record's timestamp, if it has one.
    pub time: Option<String>,
}
