//! Each topic's window: which rule it belongs to, and how far it can be believed.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use parking_lot::{Mutex, RwLock};
use serde::{Deserialize, Serialize};

use super::Memory;
use super::census::Census;
use super::journal::Change;
use crate::dedup::{
    Era, Forgotten, Gap, Position, RuleHistory, StoreError, Time, TopicId, Unsure, WindowId, WindowInfo,
};
use crate::rules::Rule;
use crate::store::WindowStatus;

/// An empty window that nothing has asked for in this long belongs to a deleted topic.
const UNUSED_FOR: Duration = Duration::from_secs(3600);

pub struct Window {
    pub id: WindowId,
    pub topic: Arc<str>,
    pub topic_id: TopicId,
    /// Tombstones take this exclusively, and other changes shared. So the files have a key's
    /// tombstone and its records in the order in which the table had them.
    pub order: RwLock<()>,
    pub state: Mutex<State>,
}

pub struct State {
    pub saved: SavedWindow,
    pub lane: u8,
    pub census: Census,
    pub used_at: Time,
    pub closed: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SavedWindow {
    pub info: WindowInfo,
    pub rule: Rule,
    /// An era in which `rule` was the topic's.
    pub era: Era,
    /// Entries dated before this are void.
    pub valid_from: Time,
    /// While the gap is suspect, so are entries dated before this.
    pub suspect_until: Time,
}

/// What a batch needs of its window, read once.
#[derive(Clone, Copy)]
pub struct Terms {
    pub span: Duration,
    pub lane: u8,
    /// Entries from this date on are in the window.
    pub oldest: Time,
    /// And from this date on they justify drops.
    pub believed_from: Time,
    pub warming: bool,
    pub closed: bool,
}

impl State {
    pub fn terms(&self, horizon: Time, now: Time) -> Terms {
        let span = self.saved.rule.window;
        let oldest = (now - span + Duration::from_millis(1)).max(horizon).max(self.saved.valid_from);
        let suspect = self.saved.info.gap == Some(Gap::Since { suspect: true });
        let suspect_until = if self.saved.info.gap.is_some() { self.saved.suspect_until } else { Time(0) };
        Terms {
            span,
            lane: self.lane,
            oldest,
            believed_from: oldest.max(suspect_until),
            warming: suspect || self.saved.info.gap == Some(Gap::Cold),
            closed: self.closed,
        }
    }
}

impl Memory {
    pub(super) fn open_window(
        &self,
        topic: &str,
        id: TopicId,
        rule: &Rule,
        now: Time,
    ) -> Result<WindowId, StoreError> {
        let fits = |other: &Rule| other.identity == rule.identity && other.scope == rule.scope;
        let existing = || {
            let windows = self.by_topic.get(topic)?;
            let window = windows.iter().find(|window| window.topic_id == id)?;
            let mut state = window.state.lock();
            state.used_at = now;
            fits(&state.saved.rule).then_some(window.id)
        };
        if let Some(window) = existing() {
            return Ok(window);
        }
        let forgotten = self.forgotten.lock();
        if let Some(window) = existing() {
            return Ok(window);
        }
        let history = self.history.load();
        let rule = history.rules().find(topic).filter(|current| fits(current));
        let rule = rule.ok_or_else(|| StoreError("the topic's rule has just changed".into()))?;
        let info = WindowInfo {
            id: self.new_window_id(),
            topic: topic.into(),
            topic_id: id,
            gap: self.reads_log.load(Relaxed).then_some(Gap::Cold),
            positions: BTreeMap::new(),
            forgotten: forgotten.get(topic).cloned(),
        };
        let rule = Rule::clone(rule);
        Ok(self.add_window(
            SavedWindow { info, rule, era: history.era(), valid_from: Time(0), suspect_until: Time(0) },
            now,
        ))
    }

    fn new_window_id(&self) -> WindowId {
        WindowId(xxhash_rust::xxh3::xxh3_128_with_seed(&self.next_unique().to_le_bytes(), self.seed))
    }

    pub(super) fn add_window(&self, saved: SavedWindow, now: Time) -> WindowId {
        let (id, lane) = (saved.info.id, self.table.lane(saved.rule.window));
        self.journal.append(&Change::Window(Cow::Borrowed(&saved)), &[]);
        if let Some(window) = self.window_by_id(id) {
            let mut state = window.state.lock();
            (state.saved, state.lane) = (saved, lane);
            return id;
        }
        let window = Arc::new(Window {
            id,
            topic: saved.info.topic.clone(),
            topic_id: saved.info.topic_id,
            order: RwLock::new(()),
            state: Mutex::new(State { saved, lane, census: Census::default(), used_at: now, closed: false }),
        });
        self.by_id.insert(id, window.clone());
        self.by_topic.entry(window.topic.clone()).or_default().push(window);
        id
    }

    /// Its entries stay in the table until they expire, under a salt that nothing uses again.
    pub(super) fn close_window(&self, id: WindowId) {
        let Some((_, window)) = self.by_id.remove(&id) else { return };
        self.by_topic.remove_if_mut(&window.topic, |_, windows| {
            windows.retain(|other| other.id != id);
            windows.is_empty()
        });
        window.state.lock().closed = true;
        self.journal.append(&Change::WindowClosed(id), &[]);
    }

    pub(super) fn window_by_id(&self, id: WindowId) -> Option<Arc<Window>> {
        self.by_id.get(&id).map(|window| window.clone())
    }

    /// Whether the topic has saved keys that the log, once it is read, may show to be deleted.
    pub(super) fn may_lack_tombstones(&self, topic: &str) -> bool {
        let is_behind = |window: &Arc<Window>| {
            let saved = &window.state.lock().saved;
            saved.rule.identity.is_key() && matches!(saved.info.gap, Some(Gap::Since { .. }))
        };
        self.by_topic.get(topic).is_some_and(|windows| windows.iter().any(is_behind))
    }

    pub(super) fn all_windows(&self) -> Vec<Arc<Window>> {
        let mut windows: Vec<_> = self.by_id.iter().map(|window| window.clone()).collect();
        windows.sort_unstable_by_key(|window| window.id);
        windows
    }

    pub(super) fn terms(&self, window: &Window, now: Time) -> Terms {
        window.state.lock().terms(self.table.horizon(), now)
    }

    /// Changes what is saved of a window, unless it is closed.
    pub(super) fn amend_window(&self, window: &Window, change: impl FnOnce(&mut SavedWindow)) {
        let mut state = window.state.lock();
        if !state.closed {
            change(&mut state.saved);
            state.lane = self.table.lane(state.saved.rule.window);
            self.journal.append(&Change::Window(Cow::Borrowed(&state.saved)), &[]);
        }
    }

    /// Puts rules in force, and closes the windows that do not fit them.
    pub fn set_history(&self, history: RuleHistory, now: Time) {
        let forgotten = self.forgotten.lock();
        let history = Arc::new(history);
        self.history.store(history.clone());
        for window in self.all_windows() {
            let saved = window.state.lock().saved.clone();
            let Some(rule) = history.rule_unchanged_since(&window.topic, saved.era) else {
                tracing::info!(topic = ?window.topic, "the topic's identity, scope or rule has changed: its window starts empty");
                self.close_window(window.id);
                continue;
            };
            if saved.info.forgotten.as_ref() != forgotten.get(&*window.topic) {
                self.close_window(window.id);
                continue;
            }
            // Files expire by the window's length, so a tombstone would leave the disk before the value that it hides.
            if rule.identity.is_key() && rule.window < saved.rule.window {
                tracing::info!(topic = ?window.topic, "the topic's `key` window is shortened: it starts empty");
                self.close_window(window.id);
                continue;
            }
            self.amend_window(&window, |saved| {
                if rule.window != saved.rule.window {
                    // What had expired stays expired: the tombstones of that time may be gone.
                    saved.valid_from = saved.valid_from.max(now - saved.rule.window);
                }
                // What was only observed may not have been replicated, which the log can tell.
                if !saved.rule.enforces() && rule.enforces() && self.reads_log.load(Relaxed) {
                    saved.info.gap = Some(Gap::Cold);
                }
                (saved.rule, saved.era) = (rule.clone(), history.era());
            });
            self.close_if_beyond_repair(&window);
        }
    }

    /// Replaces the topic's windows with empty ones.
    pub fn forget(&self, topic: &str, record: Forgotten) {
        let mut forgotten = self.forgotten.lock();
        let windows = self.by_topic.get(topic).map(|windows| windows.clone()).unwrap_or_default();
        for window in windows {
            let mut saved = window.state.lock().saved.clone();
            self.close_window(window.id);
            let floors = record.floors.iter().filter(|floors| floors.topic_id == window.topic_id);
            let offsets = floors.flat_map(|floors| &floors.offsets);
            saved
                .info
                .positions
                .extend(offsets.map(|(&index, &offset)| (index, Position { offset, at: record.at })));
            saved.info = WindowInfo {
                id: self.new_window_id(),
                gap: None,
                forgotten: Some(record.clone()),
                ..saved.info
            };
            self.add_window(saved, record.at);
        }
        forgotten.insert(topic.to_owned(), record);
    }

    pub fn windows(&self) -> Vec<WindowInfo> {
        self.all_windows().iter().map(|window| window.state.lock().saved.info.clone()).collect()
    }

    /// Moves positions forward. With `gap_closed`, the log has been read up to them.
    pub fn advance(&self, id: WindowId, positions: &BTreeMap<i32, Position>, gap_closed: bool) {
        let Some(window) = self.window_by_id(id) else { return };
        self.amend_window(&window, |saved| {
            if gap_closed {
                (saved.info.gap, saved.suspect_until) = (None, Time(0));
            }
            for (&partition, &position) in positions {
                saved.advance(partition, position);
            }
        });
    }

    /// Gives a gap up. What might have missed a tombstone is void.
    pub fn leave_gap(&self, id: WindowId) {
        let Some(window) = self.window_by_id(id) else { return };
        self.amend_window(&window, |saved| {
            saved.valid_from = saved.valid_from.max(std::mem::take(&mut saved.suspect_until));
            saved.info.gap = None;
        });
    }

    /// From now on no window has a gap, because nothing will read the log.
    pub fn do_without_log(&self) {
        let _no_window_opens = self.forgotten.lock();
        self.reads_log.store(false, Relaxed);
        self.all_windows().iter().for_each(|window| self.leave_gap(window.id));
    }

    /// Marks every window as lacking what the log holds. `suspect` if tombstones may be missing.
    pub fn open_gaps(&self, cold: bool, suspect: bool, now: Time) {
        for window in self.all_windows() {
            self.amend_window(&window, |saved| {
                if suspect && saved.rule.identity.is_key() {
                    saved.suspect_until = now;
                }
                saved.info.gap = Some(match cold || saved.info.gap == Some(Gap::Cold) {
                    true => Gap::Cold,
                    false => Gap::Since { suspect: saved.suspect_until > Time(0) },
                });
            });
            if !self.reads_log.load(Relaxed) {
                self.leave_gap(window.id);
            }
            self.close_if_beyond_repair(&window);
        }
    }

    /// A cold gap is read back by timestamps, which can miss the tombstone of a saved entry.
    fn close_if_beyond_repair(&self, window: &Window) {
        let state = window.state.lock();
        if state.saved.info.gap == Some(Gap::Cold) && state.saved.suspect_until > Time(0) {
            drop(state);
            self.close_window(window.id);
        }
    }

    /// Counts what has expired or been evicted, closes unused windows, and reports on the rest.
    pub fn review_windows(&self, now: Time) -> Vec<WindowStatus> {
        let horizon = self.table.horizon();
        let mut by_topic = BTreeMap::new();
        for window in self.all_windows() {
            let mut state = window.state.lock();
            let terms = state.terms(Time(0), now);
            // What has both been evicted and expired since the last review may have been missed between.
            let evicted = state.census.drop_before(horizon);
            state.census.drop_before(terms.oldest);
            let (keys, used_at) = (state.census.total(), state.used_at);
            drop(state);
            if evicted > 0 {
                self.evicted.fetch_add(evicted, Relaxed);
                self.report.topic(&window.topic).unsure(Unsure::Evicted, evicted);
            }
            if keys == 0 && now.since(used_at) > UNUSED_FOR.max(terms.span) {
                self.close_window(window.id);
                continue;
            }
            let status = WindowStatus {
                topic: window.topic.to_string(),
                keys,
                held: terms.span.min(now.since(horizon)),
                warming: terms.warming || self.is_restoring(),
            };
            // A topic that was created again has two windows for a while.
            if by_topic.get(&window.topic).is_none_or(|(other_used_at, _)| *other_used_at < used_at) {
                by_topic.insert(window.topic.clone(), (used_at, status));
            }
        }
        by_topic.into_values().map(|(_, status)| status).collect()
    }
}

impl SavedWindow {
    pub fn advance(&mut self, partition: i32, position: Position) {
        if self.info.gap.is_none() {
            let known = self.info.positions.entry(partition).or_insert(position);
            *known = Position { offset: known.offset.max(position.offset), at: known.at.max(position.at) };
        }
    }
}
