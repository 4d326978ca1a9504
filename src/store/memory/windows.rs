//! Opening, changing and closing windows.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::{Mutex, RwLock};

use super::Memory;
use super::census::Census;
use super::marks::Floors;
use super::shares::share_of;
use crate::dedup::trail::{Following, OwnWrites, Trail};
use crate::dedup::{
    Backfill, Forgotten, Positions, RuleHistory, StoreError, Time, TopicId, Trails, Unsure, Window, WindowId,
};
use crate::rules::{Fingerprint, Rule};
use crate::store::WindowStatus;
use crate::store::format::directory::Change;

/// A window, and all of its contents but the entries, which are in the table.
pub struct Open {
    pub id: WindowId,
    pub topic: Arc<str>,
    pub topic_id: TopicId,
    /// A snapshot takes this exclusively, and changes shared. So each change is wholly before it or after.
    pub order: RwLock<()>,
    pub state: Mutex<State>,
    pub floors: OnceLock<Floors>,
    /// Writes of the window that it has replaced may still be in flight.
    pub is_new: AtomicBool,
}

pub struct State {
    pub window: Window,
    pub expiry_class: u8,
    /// As `shares::share_of` its rule.
    pub share: u64,
    /// Entries dated before this have been evicted at its rule's limit.
    pub horizon: Time,
    pub census: Census,
    /// As it was at the latest freeze. A start cannot count those again.
    pub frozen_census: Census,
    pub used_at: Time,
    pub swept_at: Time,
    /// Like its positions, but not saved, and not standing still during a backfill.
    pub written_to: Positions,
    pub trail: Trail,
    pub own_writes: OwnWrites,
    pub following: Option<Following>,
    pub closed: bool,
}

/// What a batch needs of its window, read once.
#[derive(Clone, Copy)]
pub struct Terms {
    pub span: Duration,
    pub expiry_class: u8,
    /// Entries from this date on are in the window.
    pub oldest: Time,
}

impl State {
    pub fn terms(&self, horizon: Time, now: Time) -> Terms {
        Terms {
            span: self.window.rule.window,
            expiry_class: self.expiry_class,
            oldest: self.window.oldest(now).max(horizon).max(self.horizon),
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
        let forgotten = self.forgotten.lock();
        // The others belong to a topic of this name that has been deleted.
        self.windows_of(topic)
            .iter()
            .filter(|open| open.topic_id != id)
            .for_each(|open| self.close_window(open.id));
        if let Some((window, _)) = self.only_window(topic, rule, now) {
            return Ok(window);
        }
        let (history, forgotten) = (self.history.load(), forgotten.get(topic).cloned());
        let window = Window::open(self.new_window_id(), (topic, id), (rule, &history), forgotten, now);
        let mut window = window.ok_or_else(|| StoreError("the topic's rule has just changed".into()))?;
        if !self.reads_log.load(Relaxed) {
            window.skip_backfill();
        }
        Ok(self.add_window(window, now))
    }

    /// Format 1 may have left a topic two, and then only the broker can tell which is right.
    pub(super) fn only_window(&self, topic: &str, rule: &Rule, now: Time) -> Option<(WindowId, TopicId)> {
        let windows = self.by_topic.get(topic)?;
        let [open] = windows.as_slice() else { return None };
        let mut state = open.state.lock();
        state.used_at = now;
        state.window.rule.has_same_twins_as(rule).then_some((open.id, open.topic_id))
    }

    fn new_window_id(&self) -> WindowId {
        WindowId(xxhash_rust::xxh3::xxh3_128_with_seed(&self.next_unique().to_le_bytes(), self.seed))
    }

    pub(super) fn add_window(&self, window: Window, now: Time) -> WindowId {
        let (id, share) = (window.id, share_of(&window.rule));
        let expiry_class = self.table.expiry_class(window.rule.window, share);
        self.journal.append(&Change::Window(Cow::Borrowed(&window)), &[]);
        if let Some(open) = self.window_by_id(id) {
            let mut state = open.state.lock();
            (state.window, state.expiry_class, state.share) = (window, expiry_class, share);
            return id;
        }
        let (topic, topic_id, census) = (window.topic.clone(), window.topic_id, Census::default());
        let state = Mutex::new(State {
            window,
            expiry_class,
            share,
            horizon: Time(0),
            census,
            frozen_census: Census::default(),
            used_at: now,
            swept_at: now,
            written_to: Positions::new(),
            trail: Trail::default(),
            own_writes: OwnWrites::default(),
            following: None,
            closed: false,
        });
        let open = Arc::new(Open {
            id,
            topic,
            topic_id,
            order: RwLock::new(()),
            state,
            floors: OnceLock::new(),
            is_new: true.into(),
        });
        self.by_id.insert(id, open.clone());
        self.by_topic.entry(open.topic.clone()).or_default().push(open);
        self.window_opened.notify_one();
        id
    }

    /// Its entries stay in the table until they expire, under a salt that nothing uses again.
    pub(super) fn close_window(&self, id: WindowId) {
        let Some((_, open)) = self.by_id.remove(&id) else { return };
        self.by_topic.remove_if_mut(&open.topic, |_, windows| {
            windows.retain(|other| other.id != id);
            windows.is_empty()
        });
        open.state.lock().closed = true;
        self.count_evictions(&open);
        self.journal.append(&Change::WindowClosed(id), &[]);
    }

    pub(super) fn window_by_id(&self, id: WindowId) -> Option<Arc<Open>> {
        self.by_id.get(&id).map(|open| open.clone())
    }

    pub(super) fn still_open(&self, id: WindowId) -> Result<Arc<Open>, StoreError> {
        self.window_by_id(id).ok_or_else(|| StoreError("the window has just been closed".into()))
    }

    pub(super) fn windows_of(&self, topic: &str) -> Vec<Arc<Open>> {
        self.by_topic.get(topic).map(|windows| windows.clone()).unwrap_or_default()
    }

    pub(super) fn all_windows(&self) -> Vec<Arc<Open>> {
        let mut windows: Vec<_> = self.by_id.iter().map(|open| open.clone()).collect();
        windows.sort_unstable_by_key(|open| open.id);
        windows
    }

    pub(super) fn terms(&self, open: &Open, now: Time) -> Terms {
        open.state.lock().terms(self.table.horizon(), now)
    }

    /// Changes what is saved of a window, unless it is closed.
    pub(super) fn amend_window(&self, open: &Open, change: impl FnOnce(&mut Window)) {
        let mut state = open.state.lock();
        if !state.closed {
            change(&mut state.window);
            if !self.reads_log.load(Relaxed) {
                state.window.skip_backfill();
            }
            state.share = share_of(&state.window.rule);
            state.expiry_class = self.table.expiry_class(state.window.rule.window, state.share);
            self.journal.append(&Change::Window(Cow::Borrowed(&state.window)), &[]);
        }
    }

    /// The greatest length that these rules stretch a window to. Its files must then last as long:
    /// a floor must not leave the disk before the entries that are below it.
    pub fn lengthens_to(&self, history: &RuleHistory) -> Option<Duration> {
        let lengthened = |open: &Arc<Open>| {
            let length = history.rules().find(&open.topic)?.window;
            (length > open.state.lock().window.rule.window).then_some(length)
        };
        self.all_windows().iter().filter_map(lengthened).max()
    }

    /// Puts rules in force, and closes the windows that do not fit them.
    pub fn set_history(&self, history: RuleHistory, now: Time) {
        let forgotten = self.forgotten.lock();
        let history = Arc::new(history);
        self.lengthens_to(&history).into_iter().for_each(|span| self.archive.keep_for(span));
        self.history.store(history.clone());
        for open in self.all_windows() {
            let mut fits = true;
            self.amend_window(&open, |window| {
                fits =
                    window.refit(&history, now) && window.forgotten.as_ref() == forgotten.get(&*open.topic);
            });
            if fits {
                self.start_over_if_due(&open, now);
            } else {
                tracing::info!(topic = ?open.topic, "the topic's identity, match, scope or rule has changed: its window starts empty");
                self.close_window(open.id);
            }
        }
    }

    /// Replaces the topic's windows with empty ones.
    pub fn forget(&self, topic: &str, record: Forgotten) {
        let mut forgotten = self.forgotten.lock();
        for open in self.windows_of(topic) {
            let next = open.state.lock().window.after_forget(self.new_window_id(), &record);
            let trail = Trail::up_to(&next.positions);
            self.close_window(open.id);
            self.extend_trail(self.add_window(next, record.at), &trail);
        }
        forgotten.insert(topic.to_owned(), record);
    }

    /// As `Window::forget_ids`.
    pub fn forget_ids(
        &self,
        id: WindowId,
        identities: &[Fingerprint],
        now: Time,
    ) -> Result<bool, StoreError> {
        let (_no_window_opens, mut fits) = (self.forgotten.lock(), false);
        self.amend_window(&*self.still_open(id)?, |window| fits = window.forget_ids(identities, now));
        Ok(fits)
    }

    pub fn windows(&self) -> Vec<Window> {
        self.all_windows().iter().map(|open| open.state.lock().window.clone()).collect()
    }

    /// Moves positions forward. With `backfill_finished`, the log has been read up to them.
    pub fn advance(&self, id: WindowId, positions: &Positions, backfill_finished: bool) {
        let Some(open) = self.window_by_id(id) else { return };
        self.amend_window(&open, |window| {
            window.backfill.take_if(|_| backfill_finished);
            positions.iter().for_each(|(&partition, &position)| window.advance(partition, position));
        });
    }

    /// This window's log cannot be read.
    pub fn skip_backfill(&self, id: WindowId) {
        self.window_by_id(id).inspect(|open| self.amend_window(open, Window::skip_backfill));
    }

    /// From now on no window has a backfill, because nothing will read the log.
    pub fn do_without_log(&self) {
        let _no_window_opens = self.forgotten.lock();
        self.reads_log.store(false, Relaxed);
        self.all_windows().iter().for_each(|open| self.skip_backfill(open.id));
    }

    /// Marks every window as lacking what the log holds.
    pub fn open_backfills(&self, backfill: Backfill, now: Time) {
        let _no_window_opens = self.forgotten.lock();
        for open in self.all_windows() {
            self.amend_window(&open, |window| window.open_backfill(backfill));
            self.start_over_if_due(&open, now);
        }
    }

    /// Replaces a window by an empty one that lacks the whole log.
    pub fn start_over(&self, id: WindowId, now: Time) {
        let _no_window_opens = self.forgotten.lock();
        let Some(mut old) = self.window_by_id(id).map(|open| open.state.lock().window.clone()) else {
            return;
        };
        old.open_backfill(Backfill { cold: true, ..Backfill::after_positions(true, now) });
        self.close_window(id);
        if let Some(mut next) = old.started_over(|| self.new_window_id()) {
            if !self.reads_log.load(Relaxed) {
                next.skip_backfill();
            }
            self.add_window(next, now);
        }
    }

    pub fn window_without_id(&self, topic: &str) -> Option<Window> {
        let open = self.windows_of(topic).into_iter().find(|open| open.topic_id == TopicId::default())?;
        Some(open.state.lock().window.clone())
    }

    fn start_over_if_due(&self, open: &Open, now: Time) {
        let next = open.state.lock().window.started_over(|| self.new_window_id());
        if let Some(next) = next {
            self.close_window(open.id);
            self.add_window(next, now);
        }
    }

    pub(super) fn count_evictions(&self, open: &Open) {
        let mut state = open.state.lock();
        let horizon = self.table.horizon().max(state.horizon);
        let evicted = state.census.drop_before(horizon);
        drop(state);
        self.count_evicted(open, evicted);
    }

    pub(super) fn count_evicted(&self, open: &Open, evicted: u64) {
        if evicted > 0 {
            self.evicted.fetch_add(evicted, Relaxed);
            self.report.topic(&open.topic).unsure(Unsure::Evicted, evicted);
        }
    }

    /// Counts what has expired or been evicted, closes unused windows, and reports on the rest.
    pub fn review_windows(&self, now: Time) -> Vec<WindowStatus> {
        let mut by_topic = BTreeMap::new();
        for open in self.all_windows() {
            // What has both been evicted and expired since the last review may have been missed between.
            self.count_evictions(&open);
            let mut state = open.state.lock();
            let (span, horizon) = (state.window.rule.window, self.table.horizon().max(state.horizon));
            // At the memory limit, the rest of a group that has begun to expire may yet be evicted.
            let grace = if horizon > Time(0) { Census::group_span(span) } else { Duration::ZERO };
            let oldest = state.window.oldest(now);
            state.census.drop_before(oldest - grace);
            let (keys, used_at, warming) =
                (state.census.total(), state.used_at, state.window.backfill.is_some());
            let is_unused = keys == 0 && state.window.is_unused(used_at, now);
            let (following, is_behind) = (state.following, state.window.is_behind);
            drop(state);
            if is_unused {
                self.close_window(open.id);
                continue;
            }
            let status = WindowStatus {
                topic: open.topic.to_string(),
                keys,
                held: span.min(now.since(horizon)),
                warming: warming || self.is_restoring(),
                following,
                is_behind,
            };
            // In format 1 a topic that was created again had two windows for a while.
            if by_topic.get(&open.topic).is_none_or(|(other_used_at, _)| *other_used_at < used_at) {
                by_topic.insert(open.topic.clone(), (used_at, status));
            }
        }
        by_topic.into_values().map(|(_, status)| status).collect()
    }
}
