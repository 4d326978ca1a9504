//! Windows' trails. Each change is journalled under its window's lock, and so in order.

use std::borrow::Cow;

use super::Memory;
use super::windows::State;
use crate::dedup::trail::{Following, OwnWrite, OwnWrites, Track, Trail};
use crate::dedup::{StoreError, Trails, WindowId};
use crate::store::format::directory::Change;

impl Memory {
    pub(super) fn change_open<T: Default>(&self, id: WindowId, change: impl FnOnce(&mut State) -> T) -> T {
        self.window_by_id(id).map(|open| change(&mut open.state.lock())).unwrap_or_default()
    }

    pub(super) fn add_own(&self, window: WindowId, write: &OwnWrite) {
        self.change_open(window, |state| {
            state.own_writes.add(write);
            if let Some(offsets) = write.offsets() {
                state.trail.track(write.partition).add(offsets.clone());
                self.journal.append(&Change::Wrote { window, partition: write.partition, offsets }, &[]);
            }
        });
    }

    pub(super) fn snapshot_trails(&self) {
        for open in self.all_windows() {
            let state = open.state.lock();
            self.journal.append(&Change::Trail(open.id, Cow::Borrowed(&state.trail)), &[]);
        }
    }
}

impl Trails for Memory {
    fn trail(&self, window: WindowId) -> Trail {
        self.change_open(window, |state| state.trail.clone())
    }

    fn track(&self, window: WindowId, partition: i32) -> Track {
        self.change_open(window, |state| state.trail.track(partition).clone())
    }

    fn take_own_writes(&self, window: WindowId) -> OwnWrites {
        self.change_open(window, |state| std::mem::take(&mut state.own_writes))
    }

    fn extend_trail(&self, window: WindowId, seen: &Trail) {
        self.change_open(window, |state| {
            let news = state.trail.news_in(seen);
            state.trail.merge(seen);
            if !news.tracks.is_empty() {
                self.journal.append(&Change::Trail(window, Cow::Owned(news)), &[]);
            }
        });
    }

    fn empty_trail(&self, window: WindowId) {
        self.change_open(window, |state| {
            state.own_writes = OwnWrites::default();
            if std::mem::take(&mut state.trail).is_followed() {
                self.journal.append(&Change::TrailEmptied(window), &[]);
            }
        });
    }

    fn set_following(&self, window: WindowId, following: Option<Following>) {
        self.change_open(window, |state| state.following = following);
    }

    async fn set_behind(&self, windows: &[(WindowId, bool)]) -> Result<(), StoreError> {
        for &(id, is_behind) in windows {
            self.window_by_id(id)
                .inspect(|open| self.amend_window(open, |window| window.is_behind = is_behind));
        }
        Ok(())
    }
}
