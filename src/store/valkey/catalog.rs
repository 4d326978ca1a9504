//! What all replicas must agree on. It is changed by compare-and-set, and each replica has a copy.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::link::Fault;
use super::{QUARANTINE, random};
use crate::dedup::{Forgotten, Gap, Position, RuleHistory, Time, TopicId, WindowId, WindowInfo};
use crate::rules::{Rule, Rules};
use crate::store::Broker;

const ERA_IDS_MAX: usize = 128;

pub type Positions = BTreeMap<i32, Position>;
pub type ReplicaId = u64;

#[derive(Clone, Debug, Default)]
pub struct Catalog {
    /// Random, and another after each change. Empty if the store has no catalog.
    pub version: Vec<u8>,
    pub head: Arc<Head>,
    pub windows: BTreeMap<WindowId, Arc<Window>>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Head {
    pub seed: u64,
    pub cluster_id: Option<String>,
    pub history: Arc<RuleHistory>,
    /// A random name for each of the latest eras, which tells two histories of one length apart.
    pub era_ids: Vec<u64>,
    /// One for each lane.
    pub generations: Vec<Generation>,
    /// The end of the latest quarantine.
    pub ready_at: Time,
    /// Changes when no replica may go on until all have the new catalog.
    pub barrier: u64,
    pub replicas: BTreeMap<ReplicaId, Replica>,
    pub brokers: Vec<Broker>,
    pub forgotten: BTreeMap<String, Forgotten>,
}

/// A stretch of time in which a lane has lost no write.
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

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Window {
    /// Its positions are those at which the latest gap opened or closed.
    pub info: WindowInfo,
    pub rule: Rule,
    pub shards: u8,
    /// Entries dated before this are void.
    pub valid_from: Time,
    /// Until the gap is closed, so are entries dated before this.
    pub suspect_until: Time,
    /// The replica that is filling the gap.
    pub warmer: Option<ReplicaId>,
}

pub fn encode(value: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(value).expect("these types always serialize")
}

pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, Fault> {
    postcard::from_bytes(bytes).map_err(|_| damaged())
}

pub fn damaged() -> Fault {
    Fault::other("the store holds a value that kdedup did not write")
}

pub fn digest(rules: &Rules) -> u64 {
    xxhash_rust::xxh3::xxh3_64(&encode(rules))
}

impl Window {
    /// Entries from this date on are in the window.
    pub fn oldest(&self, now: Time) -> Time {
        (now - self.rule.window + Duration::from_millis(1)).max(self.valid_from)
    }

    /// What was claimed before this may have missed a tombstone.
    pub fn sound_from(&self) -> Time {
        self.valid_from.max(self.suspect_until)
    }

    pub fn leave_gap(&mut self) {
        self.valid_from = self.sound_from();
        self.close_gap();
    }

    pub fn close_gap(&mut self) {
        (self.info.gap, self.suspect_until, self.warmer) = (None, Time(0), None);
    }
}

impl Catalog {
    /// `None` if there are no fields.
    pub fn read(fields: HashMap<Vec<u8>, Vec<u8>>) -> Result<Option<Self>, Fault> {
        let mut catalog = Self::default();
        for (field, value) in &fields {
            match field.as_slice() {
                b"version" => catalog.version = value.clone(),
                b"head" => catalog.head = decode(value)?,
                _ => {
                    let window: Arc<Window> = decode(value)?;
                    catalog.windows.insert(window.info.id, window);
                }
            }
        }
        let fits =
            |window: &Arc<Window>| (1..=catalog.head.generations.len()).contains(&window.shards.into());
        let whole = !catalog.head.generations.is_empty() && catalog.windows.values().all(fits);
        match (fields.is_empty(), whole) {
            (true, _) => Ok(None),
            (false, true) => Ok(Some(catalog)),
            (false, false) => Err(damaged()),
        }
    }

    /// The fields and values that turn `stored` into this. An empty value removes its field.
    pub fn changes_from(&self, stored: &Self) -> Vec<Vec<u8>> {
        let field = |id: &WindowId| format!("{:032x}", id.0).into_bytes();
        let mut changes = Vec::new();
        if !Arc::ptr_eq(&self.head, &stored.head) && self.head != stored.head {
            changes.extend([b"head".to_vec(), encode(&self.head)]);
        }
        for (id, window) in self.windows.iter().filter(|&(id, new)| stored.windows.get(id) != Some(new)) {
            changes.extend([field(id), encode(window)]);
        }
        for id in stored.windows.keys().filter(|id| !self.windows.contains_key(id)) {
            changes.extend([field(id), Vec::new()]);
        }
        changes
    }

    pub fn head_mut(&mut self) -> &mut Head {
        Arc::make_mut(&mut self.head)
    }

    pub fn window_mut(&mut self, id: WindowId) -> Option<&mut Window> {
        self.windows.get_mut(&id).map(Arc::make_mut)
    }

    pub fn windows_of(&self, topic: &str) -> Vec<Arc<Window>> {
        self.windows.values().filter(|window| *window.info.topic == *topic).cloned().collect()
    }

    /// The window is empty, and lacks all that the log has.
    pub fn open_window(&mut self, topic: &str, topic_id: TopicId, rule: Rule, shards: u8) -> WindowId {
        let id = WindowId(u128::from(random()) << 64 | u128::from(random()));
        let forgotten = self.head.forgotten.get(topic).cloned();
        let (gap, positions) = (Some(Gap::Cold), Positions::new());
        let info = WindowInfo { id, topic: topic.into(), topic_id, gap, positions, forgotten };
        let window = Window { info, rule, shards, valid_from: Time(0), suspect_until: Time(0), warmer: None };
        self.windows.insert(id, Arc::new(window));
        id
    }

    /// A replica that went on with it would keep its tombstones from the window's successor.
    pub fn close_window(&mut self, id: WindowId) {
        self.windows.remove(&id);
        self.head_mut().barrier = random();
    }

    fn replace_window(&mut self, old: &Window) -> WindowId {
        self.close_window(old.info.id);
        self.open_window(&old.info.topic, old.info.topic_id, old.rule.clone(), old.shards)
    }

    /// The window may lack what the log has after `from`, or anything if that is empty. If it may
    /// lack tombstones too, entries dated before `suspect_until` are not believed meanwhile.
    pub fn open_gap(&mut self, id: WindowId, mut from: Positions, suspect_until: Option<Time>) {
        let Some(window) = self.window_mut(id) else { return };
        let suspect_until = suspect_until.filter(|_| window.rule.identity.is_key());
        window.suspect_until = window.suspect_until.max(suspect_until.unwrap_or_default());
        let (suspect, gap) = (window.suspect_until > Time(0), window.info.gap);
        if gap.is_some() {
            keep_earlier(&mut from, &window.info.positions);
        }
        let cold = from.is_empty() || gap == Some(Gap::Cold);
        window.info.gap = Some(if cold { Gap::Cold } else { Gap::Since { suspect } });
        (window.info.positions, window.warmer) = (from, None);
        // Reading back by timestamps could miss a tombstone.
        if cold && suspect {
            let old = window.clone();
            self.replace_window(&old);
        }
    }

    pub fn forget(&mut self, topic: &str, record: &Forgotten) {
        let head = self.head_mut();
        head.forgotten.insert(topic.to_owned(), record.clone());
        head.barrier = random();
        for old in self.windows_of(topic) {
            let floors = record.floors.iter().filter(|floors| floors.topic_id == old.info.topic_id);
            let offsets = floors.flat_map(|floors| &floors.offsets);
            let id = self.replace_window(&old);
            if let Some(window) = self.window_mut(id) {
                window.info.gap = None;
                window.info.positions =
                    offsets.map(|(&index, &offset)| (index, Position { offset, at: record.at })).collect();
            }
        }
    }

    pub fn put_in_force(&mut self, rules: Rules, now: Time) {
        let (mut history, mut era_ids) = (RuleHistory::clone(&self.head.history), self.head.era_ids.clone());
        if history.advance(rules) {
            era_ids.push(random());
            era_ids.drain(..era_ids.len().saturating_sub(ERA_IDS_MAX));
            self.set_history(Arc::new(history), era_ids, now);
        }
    }

    /// Closes the windows that do not fit the new rules.
    fn set_history(&mut self, history: Arc<RuleHistory>, era_ids: Vec<u64>, now: Time) {
        let era = self.head.history.era();
        for (id, old) in self.windows.clone() {
            let rule = history.rule_unchanged_since(&old.info.topic, era);
            let Some((rule, window)) = rule.zip(self.window_mut(id)) else {
                self.close_window(id);
                continue;
            };
            window.rule = rule.clone();
            if rule.window != old.rule.window {
                // What had expired stays expired: the tombstones of that time may be gone.
                window.valid_from = window.valid_from.max(now - old.rule.window);
            }
            // What was only observed may not have been replicated, which the log can tell.
            if !old.rule.enforces() && rule.enforces() {
                self.open_gap(id, Positions::new(), None);
            }
        }
        let head = self.head_mut();
        (head.history, head.era_ids, head.barrier) = (history, era_ids, random());
    }

    /// Puts back what a replica's copy has and the store has lost.
    pub fn restore(&mut self, copy: &Self, now: Time) -> Result<(), Fault> {
        let descends =
            |later: &Head, earlier: &Head| earlier.era_ids.last().is_none_or(|id| later.era_ids.contains(id));
        let (ours, theirs) = (&copy.head, self.head.clone());
        if theirs.seed != ours.seed && theirs.replicas.is_empty() && self.windows.is_empty() {
            // Nobody has used this catalog yet. With no generations, the copy starts a quarantine.
            *self = Self { version: std::mem::take(&mut self.version), ..copy.clone() };
            self.head_mut().generations.clear();
            return Ok(());
        }
        if theirs.seed != ours.seed || !(descends(&theirs, ours) || descends(ours, &theirs)) {
            return Err(Fault::unfit(
                "the store lost its contents while this replica was cut off, and others have started afresh",
            ));
        }
        if !descends(&theirs, ours) {
            self.set_history(ours.history.clone(), ours.era_ids.clone(), now);
            self.head_mut().ready_at = now + QUARANTINE;
        }
        for (topic, record) in &ours.forgotten {
            if theirs.forgotten.get(topic).is_none_or(|stored| stored.at < record.at) {
                self.forget(topic, record);
            }
        }
        for (&id, old) in &copy.windows {
            if let Some(window) = self.window_mut(id) {
                window.valid_from = window.valid_from.max(old.valid_from);
            }
            if old.info.gap == Some(Gap::Since { suspect: true }) {
                self.open_gap(id, old.info.positions.clone(), Some(old.suspect_until));
            }
        }
        for (id, replica) in &ours.replicas {
            self.head_mut().replicas.entry(*id).or_insert_with(|| replica.clone());
        }
        Ok(())
    }
}

/// Leaves the partitions that both have, each at the earlier position.
pub fn keep_earlier(positions: &mut Positions, others: &Positions) {
    positions.retain(|partition, position| {
        let Some(other) = others.get(partition) else { return false };
        *position = Position { offset: position.offset.min(other.offset), at: position.at.min(other.at) };
        true
    });
}
