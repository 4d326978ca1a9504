//! The part of the windows that memory cannot hold: immutable slices, each with an index in memory.
//!
//! All windows share the slices, as they share the table, and one horizon says what both have evicted. An
//! entry is never changed or removed there: a later one outranks it, and marks merge when they are read.

mod build;
mod freeze;
mod look_up;
mod merge;
mod plan;
mod slice;

use std::borrow::Cow;
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};

use arc_swap::ArcSwap;
use parking_lot::{Mutex, RwLock};
use tokio::sync::Semaphore;

pub use self::build::{Draft, Shelf};
#[cfg(feature = "internals")]
pub use self::freeze::Frozen;
pub(super) use self::look_up::OnDisk;
pub use self::plan::Chore;
pub use self::slice::{Blocks, Slice};
use super::Memory;
use super::slot::TICK_MS;
use crate::dedup::Time;
use crate::store::format::directory::Change;
use crate::store::format::slice::{Holds, Listed};

/// Bounds the threads that wait for the disk.
const READERS_MAX: usize = 16;

pub struct Disk {
    is_on: AtomicBool,
    /// Oldest first.
    slices: ArcSwap<Vec<Arc<Slice>>>,
    /// Those that the journal lists, and that have yet to be opened. Also held while `slices` changes.
    unopened: Mutex<Vec<Listed>>,
    /// How many have ended. Nothing leaves memory while this is being read.
    freezes: RwLock<u64>,
    /// Entries dated before this may have been deleted or merged away.
    swept_before: AtomicU64,
    /// The latest time by which entries were frozen, or judged to have expired.
    changed_at: AtomicU64,
    /// It stays set, for the batches that found a twin before the last marks went.
    has_had_marks: AtomicBool,
    turns: Arc<Semaphore>,
    /// Each read that has outlasted its batch's patience holds a clone.
    overdue: Arc<()>,
}

impl Default for Disk {
    fn default() -> Self {
        let (is_on, slices, unopened, freezes, swept_before, changed_at, has_had_marks, overdue) =
            Default::default();
        Self {
            is_on,
            slices,
            unopened,
            freezes,
            swept_before,
            changed_at,
            has_had_marks,
            turns: Arc::new(Semaphore::new(READERS_MAX)),
            overdue,
        }
    }
}

impl Disk {
    #[inline]
    pub fn is_on(&self) -> bool {
        self.is_on.load(Relaxed)
    }

    pub(super) fn has_had_marks(&self) -> bool {
        self.has_had_marks.load(SeqCst)
    }

    fn put_in_use(&self, slices: Vec<Arc<Slice>>) {
        self.has_had_marks.fetch_or(slices.iter().any(|slice| slice.listed.holds == Holds::Marks), SeqCst);
        self.slices.store(Arc::new(slices));
    }

    /// Open or not, oldest first.
    pub fn listed(&self) -> Vec<Listed> {
        self.listed_with(&self.unopened.lock())
    }

    fn listed_with(&self, unopened: &[Listed]) -> Vec<Listed> {
        unopened.iter().cloned().chain(self.slices.load().iter().map(|slice| slice.listed.clone())).collect()
    }

    pub(super) fn swept_before(&self) -> Time {
        Time(self.swept_before.load(SeqCst))
    }

    pub fn in_use(&self) -> Arc<Vec<Arc<Slice>>> {
        self.slices.load_full()
    }

    pub(super) fn index_bytes(&self) -> usize {
        self.slices.load().iter().map(|slice| slice.listed.index_bytes()).sum()
    }

    pub(super) fn replay(&self, listed: Vec<Listed>, at: Time) {
        *self.unopened.lock() = listed;
        self.changed_at.store(at.0, SeqCst);
    }
}

impl Memory {
    /// Also journals the list.
    pub(super) fn change_slices(&self, change: impl FnOnce(&mut Vec<Arc<Slice>>)) {
        let (disk, mut slices) = (&self.disk, Vec::new());
        let unopened = disk.unopened.lock();
        slices.clone_from(&disk.slices.load());
        change(&mut slices);
        disk.put_in_use(slices);
        let (listed, at) = (Cow::Owned(disk.listed_with(&unopened)), Time(disk.changed_at.load(SeqCst)));
        self.journal.append(&Change::Slices { listed, horizon: self.table.horizon(), at }, &[]);
    }

    /// Opens the slices that the journal lists, before the first freeze. One that cannot be opened may have had
    /// floors, so all that is as old goes with it. Returns those, each with why.
    pub fn open_slices(
        &self,
        open: impl Fn(&Listed) -> io::Result<Box<dyn Blocks>>,
    ) -> Vec<(Listed, io::Error)> {
        let (listed, mut opened, mut lost) = (self.disk.unopened.lock().clone(), Vec::new(), Vec::new());
        for listed in listed {
            match open(&listed).and_then(|file| Slice::open(listed.clone(), file)) {
                Ok(slice) => opened.push(Arc::new(slice)),
                Err(error) => {
                    self.evict_before(Time(listed.newest.0 + 1));
                    lost.push((listed, error));
                }
            }
        }
        // Under one lock, so that no snapshot lists neither or both.
        let mut unopened = self.disk.unopened.lock();
        if !std::mem::take(&mut *unopened).is_empty() {
            self.disk.put_in_use(opened);
        }
        lost
    }

    /// Lets go of all slices. The caller sees to it that no window relies on them.
    pub fn drop_slices(&self) {
        self.disk.unopened.lock().clear();
        self.disk.changed_at.store(0, SeqCst);
        self.disk.swept_before.store(0, SeqCst);
        self.change_slices(Vec::clear);
    }

    /// `bytes_max` is for all slices, and those that a merge is writing.
    pub fn next_chore(&self, bytes_max: u64, now: Time) -> Option<Chore> {
        let slices = self.disk.slices.load();
        let slices: Vec<_> =
            slices.iter().map(|slice| (&slice.listed, !slice.is_flawed.load(Relaxed))).collect();
        let spans = self.all_windows().into_iter().map(|open| open.state.lock().window.rule.window);
        let (oldest, longest_window) = (self.oldest_in_any_window(now), spans.max().unwrap_or_default());
        plan::next_chore(&slices, plan::Terms { bytes_max, oldest, longest_window, now })
    }

    /// The caller may delete what is older. With no window open, none has an entry.
    fn oldest_in_any_window(&self, now: Time) -> Time {
        let oldest = self.all_windows().iter().map(|open| self.terms(open, now).oldest).min();
        self.disk.swept_before.fetch_max(oldest.unwrap_or_default().0, SeqCst);
        self.disk.changed_at.fetch_max(now.0, SeqCst);
        oldest.unwrap_or(now)
    }

    pub fn evict_before(&self, date: Time) {
        self.table.raise_horizon(Time(date.0.next_multiple_of(TICK_MS)));
    }

    /// Writes the slice that is to take the place of these. `None` if nothing is left of them.
    pub fn merge_slices(&self, numbers: &[u64], shelf: &impl Shelf, now: Time) -> io::Result<Option<Slice>> {
        let slices = self.disk.slices.load_full();
        let slices: Vec<_> =
            slices.iter().filter(|slice| numbers.contains(&slice.listed.number)).cloned().collect();
        if slices.is_empty() {
            Ok(None)
        } else {
            merge::merge(&slices, shelf, (self.oldest_in_any_window(now), now))
        }
    }

    /// Their files can go once the journal is saved.
    pub fn replace_slices(&self, numbers: &[u64], merged: Option<Slice>) {
        let is_replaced = |slice: &Arc<Slice>| numbers.contains(&slice.listed.number);
        self.change_slices(|slices| {
            let Some(first) = slices.iter().position(is_replaced) else { return };
            slices.retain(|slice| !is_replaced(slice));
            slices.splice(first..first, merged.map(Arc::new));
        });
    }
}
