//! What all replicas must agree on. It is changed by compare-and-set, and each replica has a copy.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use serde::de::DeserializeOwned;

use super::link::Fault;
use super::{QUARANTINE, random};
use crate::dedup::{Backfill, Forgotten, Positions, RuleHistory, Time, Window, WindowId, keep_earlier};
use crate::rules::{Rule, Rules};
use crate::store::format::valkey::{Head, Sharded, encode};
use crate::store::format::{FORMAT, v1};

const REVISION_IDS_MAX: usize = 128;

#[derive(Clone, Debug, Default)]
pub struct Catalog {
    /// Random, and another after each change. Empty if the store has no catalog.
    pub version: Vec<u8>,
    /// The format that the store has it in. Zero if the store has no catalog.
    pub format: u32,
    pub head: Arc<Head>,
    pub windows: BTreeMap<WindowId, Arc<Sharded>>,
}

pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, Fault> {
    postcard::from_bytes(bytes).map_err(|_| damaged())
}

pub fn damaged() -> Fault {
    Fault::other("the store holds a value that kdedup did not write")
}

pub fn new_window_id() -> WindowId {
    WindowId(u128::from(random()) << 64 | u128::from(random()))
}

impl std::ops::Deref for Sharded {
    type Target = Window;

    fn deref(&self) -> &Window {
        &self.window
    }
}

impl Catalog {
    /// `None` if there are no fields. Format 1 has no field that names it, and a replica of that
    /// format cannot read a catalog that has one. It then takes the store to be away, and drops nothing.
    pub fn read(fields: HashMap<Vec<u8>, Vec<u8>>, now: Time) -> Result<Option<Self>, Fault> {
        let field = |name: &str| fields.get(name.as_bytes());
        let Some(head) = field("head") else {
            return if fields.is_empty() { Ok(None) } else { Err(damaged()) };
        };
        let format = field("format").map_or(Ok(1), |format| decode(format))?;
        let head: Head = match format {
            1 => decode::<v1::Head>(head)?.upgrade(),
            FORMAT => decode(head)?,
            _ => return Err(Fault::unfit(format!("the store has format {format}; run the newer kdedup"))),
        };
        let version = field("version").cloned().unwrap_or_default();
        let mut catalog = Self { version, format, head: head.into(), windows: BTreeMap::new() };
        for (_, value) in
            fields.iter().filter(|(name, _)| !matches!(&name[..], b"version" | b"format" | b"head"))
        {
            let window: Sharded = match format {
                1 => decode::<v1::Sharded>(value)?.upgrade(catalog.head.history.revision(), now),
                _ => decode(value)?,
            };
            catalog.windows.insert(window.id, window.into());
        }
        let fits =
            |window: &Arc<Sharded>| (1..=catalog.head.generations.len()).contains(&window.shards.into());
        let whole = !catalog.head.generations.is_empty() && catalog.windows.values().all(fits);
        if whole { Ok(Some(catalog)) } else { Err(damaged()) }
    }

    /// The fields and values that turn `stored` into this. An empty value removes its field.
    pub fn changes_from(&self, stored: &Self) -> Vec<Vec<u8>> {
        let field = |id: &WindowId| format!("{:032x}", id.0).into_bytes();
        let mut changes = Vec::new();
        let all = stored.format != FORMAT;
        if all {
            changes.extend([b"format".to_vec(), encode(&FORMAT)]);
        }
        if all || (!Arc::ptr_eq(&self.head, &stored.head) && self.head != stored.head) {
            changes.extend([b"head".to_vec(), encode(&self.head)]);
        }
        for (id, window) in
            self.windows.iter().filter(|&(id, new)| all || stored.windows.get(id) != Some(new))
        {
            changes.extend([field(id), encode(window)]);
        }
        for id in stored.windows.keys().filter(|id| !self.windows.contains_key(id)) {
            changes.extend([field(id), Vec::new()]);
        }
        changes
    }

    /// Whether replicas drop no keyed record of the topic while one of them is silent. That one may then
    /// pass any record.
    pub fn needs_every_replica(&self, topic: &str, rule: &Rule) -> bool {
        rule.values_can_set_keys_back() || self.head.floored.contains(topic)
    }

    pub fn head_mut(&mut self) -> &mut Head {
        Arc::make_mut(&mut self.head)
    }

    pub fn window_mut(&mut self, id: WindowId) -> Option<&mut Sharded> {
        self.windows.get_mut(&id).map(Arc::make_mut)
    }

    pub fn windows_of(&self, topic: &str) -> Vec<Arc<Sharded>> {
        self.windows.values().filter(|window| *window.topic == *topic).cloned().collect()
    }

    pub fn still_open(&self, id: WindowId) -> Result<&Sharded, Fault> {
        self.windows.get(&id).map(Arc::as_ref).ok_or_else(|| Fault::other("the window has just been closed"))
    }

    pub fn add_window(&mut self, window: Window, shards: u8) {
        self.windows.insert(window.id, Arc::new(Sharded { window, shards, warmer: None }));
    }

    /// A replica that went on with it would keep its floors from the window's successor.
    pub fn close_window(&mut self, id: WindowId) {
        self.windows.remove(&id);
        self.head_mut().barrier = random();
    }

    /// The window may lack what the log has after `from`, or anything if that is empty.
    pub fn open_backfill(&mut self, id: WindowId, mut from: Positions, backfill: Backfill) {
        let Some(Sharded { window, warmer, .. }) = self.window_mut(id) else { return };
        if window.backfill.is_some() {
            keep_earlier(&mut from, &window.positions);
        }
        window.open_backfill(Backfill { cold: backfill.cold || from.is_empty(), ..backfill });
        (window.positions, *warmer) = (from, None);
    }

    /// Comes before each write: skips the backfills that nothing will run, and starts over where that is due.
    pub fn review_backfills(&mut self, reads_log: bool) {
        for old in self.windows.values().filter(|old| old.backfill.is_some()).cloned().collect::<Vec<_>>() {
            if !reads_log {
                self.skip_backfill(old.id);
            } else if let Some(next) = old.started_over(new_window_id) {
                self.close_window(old.id);
                self.add_window(next, old.shards);
            }
        }
    }

    pub fn skip_backfill(&mut self, id: WindowId) {
        if let Some(Sharded { window, warmer, .. }) = self.window_mut(id) {
            window.skip_backfill();
            *warmer = None;
        }
    }

    pub fn forget(&mut self, topic: &str, record: &Forgotten) {
        let head = self.head_mut();
        head.forgotten.insert(topic.to_owned(), record.clone());
        head.barrier = random();
        for old in self.windows_of(topic) {
            self.close_window(old.id);
            self.add_window(old.after_forget(new_window_id(), record), old.shards);
        }
    }

    pub fn put_in_force(&mut self, rules: Rules, now: Time) {
        let (mut history, mut revision_ids) =
            (RuleHistory::clone(&self.head.history), self.head.revision_ids.clone());
        if history.advance(rules) {
            revision_ids.push(random());
            revision_ids.drain(..revision_ids.len().saturating_sub(REVISION_IDS_MAX));
            self.set_history(Arc::new(history), revision_ids, now);
        }
    }

    /// Closes the windows that do not fit the new rules.
    fn set_history(&mut self, history: Arc<RuleHistory>, revision_ids: Vec<u64>, now: Time) {
        self.windows.retain(|_, sharded| {
            let Sharded { window, warmer, .. } = Arc::make_mut(sharded);
            *warmer = None;
            window.refit(&history, now)
        });
        let head = self.head_mut();
        (head.history, head.revision_ids, head.barrier) = (history, revision_ids, random());
    }

    /// Puts back what a replica's copy has and the store has lost.
    pub fn restore(&mut self, copy: &Self, now: Time) -> Result<(), Fault> {
        let descends = |later: &Head, earlier: &Head| {
            earlier.revision_ids.last().is_none_or(|id| later.revision_ids.contains(id))
        };
        let (ours, theirs) = (&copy.head, self.head.clone());
        if theirs.seed != ours.seed && theirs.replicas.is_empty() && self.windows.is_empty() {
            // Nobody has used this catalog yet. With no generations, the copy starts a quarantine.
            *self = Self { version: std::mem::take(&mut self.version), format: self.format, ..copy.clone() };
            self.head_mut().generations.clear();
            return Ok(());
        }
        if theirs.seed != ours.seed || !(descends(&theirs, ours) || descends(ours, &theirs)) {
            return Err(Fault::unfit(
                "the store lost its contents while this replica was cut off, and others have started afresh",
            ));
        }
        if !descends(&theirs, ours) {
            self.set_history(ours.history.clone(), ours.revision_ids.clone(), now);
            self.head_mut().ready_at = now + QUARANTINE;
        }
        for (topic, record) in &ours.forgotten {
            if theirs.forgotten.get(topic).is_none_or(|stored| stored.at < record.at) {
                self.forget(topic, record);
            }
        }
        for (&id, old) in &copy.windows {
            if let Some(Sharded { window, .. }) = self.window_mut(id) {
                (window.valid_from, window.floor) =
                    (window.valid_from.max(old.valid_from), window.floor.max(old.floor));
                window.forgotten_ids.merge(BTreeMap::clone(&old.forgotten_ids.0));
            }
            if let Some(backfill) = old.backfill.filter(|backfill| backfill.suspect) {
                self.open_backfill(id, old.positions.clone(), backfill);
            }
        }
        self.head_mut().floored.extend(ours.floored.iter().cloned());
        for (id, replica) in &ours.replicas {
            self.head_mut().replicas.entry(*id).or_insert_with(|| replica.clone());
        }
        Ok(())
    }
}
