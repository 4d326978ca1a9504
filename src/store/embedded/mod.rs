//! The embedded store: `Memory`, and the state directory that lets it survive `kill -9`.

mod catalog;
mod directory;
mod flushed;
mod recovery;
mod segments;
mod shelf;
mod spill;

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;
use std::{fs, io, thread};

use arc_swap::ArcSwap;
use parking_lot::Mutex;

use self::directory::{ARCHIVE, Directory, JOURNAL};
use self::segments::{SEGMENT_BYTES, Segments};
use super::format::directory::{Boot, Catalog, Run, Segment};
use super::memory::replay::Replayed;
use super::memory::{Memory, MemoryLimits};
use super::{Broker, Clock, OpenError, StoreSettings};
use crate::dedup::{Backfill, Ends, Forgotten, StoreError, WindowId};
use crate::report::Report;
use crate::rules::{Fingerprint, Rules};

const UPKEEP_EVERY: Duration = Duration::from_millis(100);
const SLOW_UPKEEP_EVERY: u32 = 10;
pub const FREEZE_POLL: Duration = Duration::from_millis(5);
/// A journal of this size is replayed in a fraction of a second.
const JOURNAL_BYTES: u64 = 32 << 20;

pub struct Embedded {
    pub memory: Memory,
    directory: Directory,
    clock: Clock,
    /// For readers. Writers go through `files`.
    catalog: ArcSwap<Catalog>,
    files: Mutex<Files>,
    closed: Arc<AtomicBool>,
    disk_limit: Option<u64>,
    next_slice: AtomicU64,
    has_opened_slices: AtomicBool,
    /// False until the slices are open, and after a freeze has failed. Nothing then waits for one.
    can_freeze: AtomicBool,
}

#[derive(Default)]
struct Files {
    segments: Segments,
    journal_number: u64,
    /// How many bytes the journal will have taken in all when it is next rewritten.
    rewrite_at: u64,
    /// How often all was forgotten for another cluster's sake.
    clearings: u64,
}

impl Embedded {
    /// Returns once producers and claims are back. The windows follow in the background.
    pub fn open(
        settings: &StoreSettings,
        rules: Rules,
        clock: Clock,
        report: Arc<Report>,
    ) -> Result<Arc<Self>, OpenError> {
        let directory = Directory::lock(&settings.dir)?;
        let failed = |source| OpenError::Directory { path: settings.dir.clone(), source };
        let random = || getrandom::u64().map_err(|error| failed(io::Error::other(error.to_string())));
        let saved = recovery::read_catalog(&directory, clock.now())?;
        let mut catalog = saved.clone().unwrap_or(Catalog { seed: random()?, ..Catalog::default() });
        let limits = MemoryLimits {
            window_bytes: settings.memory,
            ledgers: settings.ledgers,
            producer_idle: settings.producer_idle,
        };
        let memory = Memory::new(limits, (catalog.seed, random()?), catalog.forgotten.clone(), report);
        let journal_number = directory.numbers(JOURNAL).map_err(failed)?.last().copied().unwrap_or(0);
        let replayed = match saved {
            Some(saved) => recovery::replay(&directory, &saved, &memory, &clock)?,
            None => Replayed::default(),
        };
        catalog.history.advance(rules);
        let mut segments = Segments::adopt(&directory, replayed.segments).map_err(failed)?;
        segments.keep_for(memory.lengthens_to(&catalog.history).unwrap_or_default());
        let unrestored = segments.listed.clone();
        memory.set_history(catalog.history.clone(), clock.now());
        catalog.run = Run { boot: Boot::current(), started_at: clock.now(), stopped: None };
        memory
            .journal
            .flush()
            .and_then(|()| memory.journal.switch_to(directory.closed_journal()))
            .map_err(OpenError::Store)?;
        if settings.disk.is_some() {
            memory.expect_freezes();
        }
        let store = Arc::new(Self {
            memory,
            directory,
            clock,
            catalog: ArcSwap::from_pointee(catalog),
            files: Mutex::new(Files { segments, journal_number, rewrite_at: 0, clearings: 0 }),
            closed: Arc::default(),
            disk_limit: settings.disk,
            next_slice: AtomicU64::new(0),
            has_opened_slices: false.into(),
            can_freeze: false.into(),
        });
        store.adopt_slices().map_err(failed)?;
        store.memory.set_restoring(!unrestored.is_empty() || !store.memory.disk.listed().is_empty());
        if let Err(error) = store.rewrite_journal(&mut store.files.lock()) {
            tracing::error!(%error, "cannot save state: idempotent batches are refused until that works again");
            store.memory.journal.fail(&error).map_err(OpenError::Store)?;
        }
        let (restorer, keeper) = (store.clone(), Arc::downgrade(&store));
        thread::Builder::new()
            .name("restore".into())
            .spawn(move || restorer.restore(&unrestored))
            .map_err(failed)?;
        thread::Builder::new().name("upkeep".into()).spawn(move || keep_up(&keeper)).map_err(failed)?;
        if settings.disk.is_some() {
            store.start_spilling().map_err(failed)?;
        }
        Ok(store)
    }

    /// Newest first. A damaged segment may have held floors, so the windows then start over from the log.
    fn restore(&self, segments: &[Segment]) {
        let (started, is_needed) = (self.clock.now(), self.memory.is_restoring());
        self.open_slices();
        let is_live = |segment: &Segment| {
            segment.newest >= (self.clock.now() - segment.span).max(self.memory.horizon())
        };
        let all_bytes: u64 =
            segments.iter().filter(|segment| is_live(segment)).map(|segment| segment.bytes).sum();
        let (mut read_bytes, mut identities) = (0, 0);
        for segment in segments.iter().rev().take_while(|_| !self.closed.load(Ordering::Relaxed)) {
            if !is_live(segment) {
                continue;
            }
            while self.awaits_freeze() {
                thread::sleep(FREEZE_POLL);
            }
            let error = match segments::restore(&self.directory, segment, &self.memory, &self.clock) {
                Ok(more) => {
                    let was_sampled = read_bytes >= SEGMENT_BYTES;
                    (read_bytes, identities) = (read_bytes + segment.bytes, identities + more);
                    // The first files tell what the rest hold, which spares the table every doubling on the way.
                    if !was_sampled && read_bytes >= SEGMENT_BYTES {
                        self.memory
                            .reserve((identities * (all_bytes / read_bytes)) as usize, self.clock.now());
                    }
                    continue;
                }
                Err(error) => error,
            };
            let mut files = self.files.lock();
            // Also if it has been deleted since: slices may have the twins below its floors.
            if files.clearings == 0 {
                let path = self.directory.numbered(ARCHIVE, segment.number);
                let folder = self.directory.set_aside(std::slice::from_ref(&path), self.clock.now()).ok();
                tracing::error!(
                    ?path,
                    ?folder,
                    "a window file is damaged ({error}) and is set aside; the windows are read from the log again"
                );
                let now = self.clock.now();
                self.memory
                    .open_backfills(Backfill { cold: true, ..Backfill::after_positions(true, now) }, now);
                let deleted =
                    files.segments.delete(&self.directory, &self.memory, |old| old.number <= segment.number);
                self.check(deleted).ok();
            }
            break;
        }
        self.memory.set_restoring(false);
        if is_needed {
            let keys: u64 =
                self.memory.review_windows(self.clock.now()).iter().map(|window| window.keys).sum();
            tracing::info!(keys, took = ?self.clock.now().since(started), "windows restored");
        }
    }

    fn upkeep(&self, slow_too: bool) {
        let (mut files, now) = (self.files.lock(), self.clock.now());
        if self.closed.load(Ordering::Relaxed) {
            return;
        }
        self.memory.tidy(now);
        if slow_too {
            self.memory.expire_producers(now);
            self.memory.review_windows(now);
            if !self.memory.is_restoring() {
                self.check(files.segments.delete_expired(&self.directory, &self.memory, now)).ok();
            }
        }
        if self.memory.journal.is_saving() {
            let saved = match self.memory.journal.bytes_appended() >= files.rewrite_at {
                true => self.rewrite_journal(&mut files),
                false => files.segments.write(&self.directory, &self.memory, now),
            };
            self.check(saved).ok();
        } else if slow_too && self.check(self.start_saving_again(&mut files)).is_ok() {
            tracing::info!("state is being saved again");
        }
        self.memory.journal.flush().ok();
    }

    fn start_saving_again(&self, files: &mut Files) -> io::Result<()> {
        // They are behind, so they serve nothing but to fill the disk.
        self.directory.remove_journals_but(None)?;
        self.rewrite_journal(files)
    }

    /// Starts a new journal file with all that the store holds, and deletes the older ones.
    fn rewrite_journal(&self, files: &mut Files) -> io::Result<()> {
        let (journal, now) = (&self.memory.journal, self.clock.now());
        let resuming = !journal.is_saving();
        if resuming {
            files.segments.write(&self.directory, &self.memory, now)?;
        }
        let (file, sink) = self.directory.create_journal(files.journal_number + 1)?;
        files.journal_number += 1;
        let started_at = journal.bytes_appended();
        journal.switch_to(sink).map_err(io::Error::other)?;
        self.memory.snapshot(now);
        files.rewrite_at =
            journal.bytes_appended() + JOURNAL_BYTES.max(2 * (journal.bytes_appended() - started_at));
        files.segments.write(&self.directory, &self.memory, now)?;
        files.segments.note(&self.memory)?;
        self.memory.note_complete();
        journal.flush().map_err(io::Error::other)?;
        if let Some(failure) = journal.failure() {
            return Err(io::Error::other(failure));
        }
        files.segments.sync(&self.directory)?;
        file.sync_data()?;
        self.directory.sync()?;
        self.directory.remove_journals_but(Some(files.journal_number))?;
        if resuming {
            self.catalog.load().save(&self.directory)?;
            journal.resume(|| self.directory.declare_whole())?;
        }
        Ok(())
    }

    /// A failed write leaves the directory behind, and the journal must say so.
    fn check(&self, written: io::Result<()>) -> Result<(), StoreError> {
        written.or_else(|error| {
            self.memory.journal.fail(&error)?;
            Err(StoreError(format!("cannot save state: {error}").into()))
        })
    }

    /// The change takes effect even if it cannot be saved.
    fn amend_catalog(&self, _files: &mut Files, change: impl FnOnce(&mut Catalog)) -> Result<(), StoreError> {
        let mut catalog = Catalog::clone(&self.catalog.load());
        change(&mut catalog);
        let saved = self.check(catalog.save(&self.directory));
        self.catalog.store(Arc::new(catalog));
        saved
    }

    pub fn brokers(&self) -> Vec<Broker> {
        self.catalog.load().brokers.clone()
    }

    pub fn save_brokers(&self, brokers: Vec<Broker>) -> Result<(), StoreError> {
        self.amend_catalog(&mut self.files.lock(), |catalog| catalog.brokers = brokers)
    }

    pub fn is_bound_to(&self, cluster_id: &str) -> bool {
        self.catalog.load().cluster_id.as_deref() == Some(cluster_id)
    }

    pub fn bind_cluster(&self, cluster_id: &str) {
        let (mut files, now) = (self.files.lock(), self.clock.now());
        let other = self.catalog.load().cluster_id.clone();
        if other.as_deref() == Some(cluster_id) {
            return;
        }
        if let Some(saved) = &other {
            self.memory.journal.flush().ok();
            let folder = recovery::set_everything_aside(&self.directory, now);
            tracing::warn!(?saved, found = ?cluster_id, ?folder, "the saved state belongs to another cluster and is set aside");
            self.memory.clear(now);
            files.clearings += 1;
            self.check(files.segments.delete(&self.directory, &self.memory, |_| true)).ok();
            let rewritten = self.rewrite_journal(&mut files);
            self.check(rewritten).ok();
        }
        let bind = |catalog: &mut Catalog| {
            if catalog.cluster_id.replace(cluster_id.to_owned()).is_some() {
                catalog.brokers.clear();
                catalog.forgotten.clear();
            }
        };
        self.amend_catalog(&mut files, bind).ok();
    }

    /// The rules take effect even if they cannot be saved; the journal is then marked as behind.
    pub fn set_rules(&self, rules: Rules) {
        let mut files = self.files.lock();
        let mut history = self.catalog.load().history.clone();
        if history.advance(rules) {
            self.amend_catalog(&mut files, |catalog| catalog.history = history.clone()).ok();
            self.check(files.segments.write(&self.directory, &self.memory, self.clock.now())).ok();
            files.segments.keep_for(self.memory.lengthens_to(&history).unwrap_or_default());
            self.check(files.segments.note(&self.memory)).ok();
            self.memory.set_history(history, self.clock.now());
            self.memory.journal.flush().ok();
        }
    }

    pub fn forget(&self, topic: &str, ends: Option<Ends>) -> Result<(), StoreError> {
        let mut files = self.files.lock();
        let previous =
            self.catalog.load().forgotten.get(topic).map(|previous| previous.at + Duration::from_millis(1));
        let record = Forgotten { at: self.clock.now().max(previous.unwrap_or_default()), ends };
        let saved = self.amend_catalog(&mut files, |catalog| {
            drop(catalog.forgotten.insert(topic.to_owned(), record.clone()))
        });
        self.memory.forget(topic, record);
        saved.and(self.memory.journal.flush())
    }

    /// As `Window::forget_ids`. A new journal is synced, so this outlasts a power cut as `forget` does.
    pub fn forget_ids(&self, window: WindowId, identities: &[Fingerprint]) -> Result<bool, StoreError> {
        let mut files = self.files.lock();
        if self.closed.load(Ordering::Relaxed) {
            return Err(StoreError("the proxy is stopping".into()));
        }
        let fits = self.memory.forget_ids(window, identities, self.clock.now())?;
        let saved = self.rewrite_journal(&mut files);
        self.check(saved).map(|()| fits)
    }

    /// Makes the journal count what has been learnt from the log so far.
    pub fn save_learnt(&self) -> Result<(), StoreError> {
        let mut files = self.files.lock();
        let written = files.segments.write(&self.directory, &self.memory, self.clock.now());
        self.check(written.and_then(|()| files.segments.note(&self.memory)))
    }

    pub fn disk_bytes(&self) -> u64 {
        self.directory.bytes()
    }

    /// Saves everything so that it is trusted even after a reboot. Nothing can be saved afterwards.
    pub fn close(&self) -> Result<(), StoreError> {
        let mut files = self.files.lock();
        self.closed.store(true, Ordering::Relaxed);
        let saving = self.memory.journal.is_saving();
        let rewritten =
            if saving { self.rewrite_journal(&mut files) } else { self.start_saving_again(&mut files) };
        self.check(rewritten)?;
        self.memory.journal.switch_to(self.directory.closed_journal())?;
        let number = files.journal_number;
        let synced = fs::File::open(self.directory.numbered(JOURNAL, number))
            .and_then(|file| file.sync_data().and(file.metadata()));
        match synced {
            Ok(file) => {
                self.amend_catalog(&mut files, |catalog| catalog.run.stopped = Some((number, file.len())))
            }
            Err(error) => self.check(Err(error)),
        }
    }
}

fn keep_up(store: &Weak<Embedded>) {
    for round in (0..SLOW_UPKEEP_EVERY).cycle() {
        thread::sleep(UPKEEP_EVERY);
        let Some(store) = store.upgrade() else { return };
        store.upkeep(round == 0);
    }
}
