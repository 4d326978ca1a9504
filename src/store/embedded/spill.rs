//! The two threads of `--disk`. One freezes memory into slices, and must never wait for the other, which
//! merges and deletes them.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::Duration;
use std::{fs, io, thread};

use super::directory::{SLICE, ignore_missing};
use super::{Embedded, Files, shelf};
use crate::dedup::Backfill;
use crate::store::memory::disk::Chore;

const FREEZER_LOOKS_EVERY: Duration = Duration::from_millis(10);
const KEEPER_LOOKS_EVERY: Duration = Duration::from_millis(200);
const RETRY_AFTER: Duration = Duration::from_secs(2);
/// Slices give way before the file system is so full that the journal fails, and producers with it.
const KEPT_FREE_BYTES: u64 = 256 << 20;

impl Embedded {
    pub(super) fn start_spilling(self: &Arc<Self>) -> io::Result<()> {
        let run = |name: &str, every, work: fn(&Self) -> io::Result<bool>| {
            let store = Arc::downgrade(self);
            thread::Builder::new().name(name.into()).spawn(move || keep_at(&store, every, work)).map(drop)
        };
        run("freeze", FREEZER_LOOKS_EVERY, Self::freeze_if_due)?;
        run("merge", KEEPER_LOOKS_EVERY, Self::do_chore)
    }

    /// Comes before anything is frozen or restored.
    pub(super) fn open_slices(&self) {
        let lost = self.memory.open_slices(|listed| shelf::open(&self.directory, listed));
        for (listed, error) in &lost {
            let path = self.directory.numbered(SLICE, listed.number);
            tracing::error!(
                ?path,
                "a slice cannot be opened ({error}); identities as old as its newest are evicted"
            );
        }
        if !lost.is_empty() {
            let lost: Vec<_> = lost.iter().map(|(listed, _)| listed.number).collect();
            self.delete_slices(&lost).ok();
        }
        self.has_opened_slices.store(true, Relaxed);
        self.can_freeze.store(true, Relaxed);
    }

    pub fn has_opened_slices(&self) -> bool {
        self.has_opened_slices.load(Relaxed)
    }

    /// Whether the log reader, or the restore, is to wait for room.
    pub fn awaits_freeze(&self) -> bool {
        self.can_freeze.load(Relaxed)
            && !self.closed.load(Relaxed)
            && self.memory.is_short_of_room(self.clock.now())
    }

    fn freeze_if_due(&self) -> io::Result<bool> {
        if !self.has_opened_slices() || !self.memory.wants_freeze(self.clock.now()) {
            return Ok(false);
        }
        let frozen = self.freeze();
        self.can_freeze.store(frozen.is_ok(), Relaxed);
        frozen.map(|()| true)
    }

    pub fn freeze(&self) -> io::Result<()> {
        // All that these files have is in memory by now, and so in the slices afterwards.
        let (is_whole, mut files) = (!self.memory.is_restoring(), self.files.lock());
        files.segments.write(&self.directory, &self.memory, self.clock.now())?;
        let (sealed_below, clearings) = (files.segments.seal(), files.clearings);
        drop(files);
        let frozen = self.memory.freeze(self, self.clock.now())?;
        let files = self.files.lock();
        if files.clearings != clearings {
            frozen.discard(self);
            return Ok(());
        }
        self.memory.list_frozen(&frozen, is_whole);
        drop(files);
        self.memory.let_go_of(frozen, self.clock.now());
        let mut files = self.files.lock();
        self.save_slices(&mut files)?;
        files.segments.delete_sealed(&self.directory, &self.memory, if is_whole { sealed_below } else { 0 })
    }

    /// Returns whether there was one.
    pub fn do_chore(&self) -> io::Result<bool> {
        let (now, used) =
            (self.clock.now(), self.memory.disk.listed().iter().map(|listed| listed.bytes()).sum::<u64>());
        let room = (used + self.directory.free_bytes()?).saturating_sub(KEPT_FREE_BYTES);
        let (numbers, merged) = match self.memory.next_chore(self.disk_limit.unwrap_or(0).min(room), now) {
            None => return Ok(false),
            Some(Chore::Evict(date)) => {
                self.memory.evict_before(date);
                return Ok(true);
            }
            Some(Chore::Delete(numbers)) => (numbers, None),
            Some(Chore::Merge(numbers)) => {
                let merged = self.memory.merge_slices(&numbers, self, now)?;
                (numbers, merged)
            }
        };
        // Kept open, so that the last batch to read one does not have to free its index and its blocks.
        let _replaced = self.memory.disk.in_use();
        self.memory.replace_slices(&numbers, merged);
        self.delete_slices(&numbers).map(|()| true)
    }

    /// Syncs a journal that has the list.
    fn save_slices(&self, files: &mut Files) -> io::Result<()> {
        if self.closed.load(Relaxed) {
            return Err(io::Error::other("the store is closed"));
        }
        let is_saving = self.memory.journal.is_saving();
        let saved = if is_saving {
            self.rewrite_journal(files)
        } else {
            Err(io::Error::other("the journal is behind"))
        };
        self.check(saved).map_err(io::Error::other)
    }

    /// For slices that have left the list. They go even if that cannot be saved: the disk is then full, and
    /// this may be what makes room. A start would find them missing.
    fn delete_slices(&self, numbers: &[u64]) -> io::Result<()> {
        let saved = self.save_slices(&mut self.files.lock());
        if self.closed.load(Relaxed) {
            return saved;
        }
        let remove = |&number: &u64| ignore_missing(fs::remove_file(self.directory.numbered(SLICE, number)));
        numbers.iter().try_for_each(remove).and(saved)
    }

    /// Deletes the files that the journal does not list. Without `--disk` that is all of them, and then the
    /// windows lack floors that were there.
    pub(super) fn adopt_slices(&self) -> io::Result<()> {
        let now = self.clock.now();
        if self.disk_limit.is_none() && !self.memory.disk.listed().is_empty() {
            tracing::warn!(
                "--disk is off: the identities on disk are deleted, and the windows are read from the log again"
            );
            self.memory.open_backfills(Backfill { cold: true, ..Backfill::after_positions(true, now) }, now);
            self.memory.drop_slices();
        }
        let listed: Vec<_> = self.memory.disk.listed().iter().map(|listed| listed.number).collect();
        let found = self.directory.numbers(SLICE)?;
        self.next_slice.store(listed.iter().chain(&found).max().map_or(1, |last| last + 1), Relaxed);
        let mut unlisted = found.iter().filter(|number| !listed.contains(number));
        unlisted.try_for_each(|&number| fs::remove_file(self.directory.numbered(SLICE, number)))
    }
}

fn keep_at(store: &Weak<Embedded>, every: Duration, work: fn(&Embedded) -> io::Result<bool>) {
    let mut is_failing = false;
    while let Some(store) = store.upgrade().filter(|store| !store.closed.load(Relaxed)) {
        let outcome = work(&store);
        if let (Err(error), false) = (&outcome, is_failing || store.closed.load(Relaxed)) {
            tracing::error!("cannot write a slice, and will try again: {error}");
        }
        is_failing = outcome.as_ref().map_or(true, |&has_worked| is_failing && !has_worked);
        drop(store);
        thread::sleep(
            outcome.map_or(RETRY_AFTER, |has_worked| if has_worked { Duration::ZERO } else { every }),
        );
    }
}
