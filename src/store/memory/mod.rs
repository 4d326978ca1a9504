//! The embedded store's state. It journals every change, and knows nothing of files or the clock.

pub mod archive;
mod census;
mod claims;
mod classes;
pub mod disk;
mod entries;
mod floors;
pub mod journal;
mod marks;
mod pages;
pub mod prefetch;
mod producers;
pub mod replay;
mod shard;
mod shares;
mod slot;
mod spot;
mod table;
mod trails;
mod windows;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::time::Duration;

use arc_swap::ArcSwap;
use parking_lot::Mutex;
use tokio::sync::Notify;

use self::archive::Archive;
use self::disk::{Disk, OnDisk};
use self::journal::Journal;
use self::table::Table;
use self::windows::Open;
use super::StoreStatus;
use crate::dedup::floor::{KeyState, Marking};
use crate::dedup::trail::OwnWrite;
use crate::dedup::{
    Catalog, Changed, Claim, ClaimId, ClaimState, Findings, Forgotten, Known, Probe, ProducerState,
    Producers, RuleHistory, Serial, Settlement, Stopgap, StoreError, Time, TopicId, TopicPartition,
    Unclaimed, WindowId, Windows,
};
use crate::report::Report;
use crate::rules::{Fingerprint, Rule};

type Map<K, V> = dashmap::DashMap<K, V, foldhash::fast::RandomState>;

#[derive(Clone, Copy, Debug)]
pub struct MemoryLimits {
    pub window_bytes: usize,
    pub ledgers: usize,
    pub producer_idle: Duration,
}

pub struct Memory {
    pub journal: Journal,
    pub archive: Archive,
    pub disk: Disk,
    pub window_opened: Notify,
    limits: MemoryLimits,
    report: Arc<Report>,
    seed: u64,
    /// Another at each start: a map fills slowly if saved marks come back in the order of its own hashes.
    spread_seed: u64,
    unique: AtomicU64,
    history: ArcSwap<RuleHistory>,
    table: Table,
    by_id: Map<WindowId, Arc<Open>>,
    by_topic: Map<Arc<str>, Vec<Arc<Open>>>,
    /// Also held while windows are opened, replaced or fitted to new rules.
    forgotten: Mutex<BTreeMap<String, Forgotten>>,
    claims: Map<u32, claims::Held>,
    transactions: Map<Serial, Vec<ClaimId>>,
    joined: AtomicUsize,
    producers: Map<i64, producers::Kept>,
    lost_until: AtomicU64,
    evicted: AtomicU64,
    mark_bytes: AtomicUsize,
    /// Between two counts it takes each mark that is put for a new one.
    marks_held: AtomicUsize,
    reads_log: AtomicBool,
    restoring: AtomicBool,
    /// Writes wait no longer than this for windows to come back.
    awaited_until: AtomicU64,
}

impl Memory {
    /// `first_unique` is random, and another at each start.
    pub fn new(
        limits: MemoryLimits,
        (seed, first_unique): (u64, u64),
        forgotten: BTreeMap<String, Forgotten>,
        report: Arc<Report>,
    ) -> Self {
        Self {
            journal: Journal::default(),
            archive: Archive::default(),
            disk: Disk::default(),
            window_opened: Notify::new(),
            limits,
            report,
            seed,
            spread_seed: first_unique,
            // Clear of zero and of wrapping, and so of the complements that name split decisions.
            unique: AtomicU64::new(first_unique >> 2 | 1 << 32),
            history: ArcSwap::default(),
            table: Table::new(limits.window_bytes),
            by_id: Map::default(),
            by_topic: Map::default(),
            forgotten: Mutex::new(forgotten),
            claims: Map::default(),
            transactions: Map::default(),
            joined: AtomicUsize::new(0),
            producers: Map::default(),
            lost_until: AtomicU64::new(0),
            evicted: AtomicU64::new(0),
            mark_bytes: AtomicUsize::new(0),
            marks_held: AtomicUsize::new(0),
            reads_log: AtomicBool::new(true),
            restoring: AtomicBool::new(false),
            awaited_until: AtomicU64::new(0),
        }
    }

    fn next_unique(&self) -> u64 {
        self.unique.fetch_add(1, Relaxed)
    }

    /// Whether the archive is still being read back.
    pub fn is_restoring(&self) -> bool {
        self.restoring.load(Relaxed)
    }

    pub fn set_restoring(&self, restoring: bool) {
        self.restoring.store(restoring, Relaxed);
    }

    /// Makes room for so many identities in all.
    pub fn reserve(&self, identities: usize, now: Time) {
        self.table.reserve(identities, now);
    }

    /// Entries dated before this have been evicted.
    pub fn horizon(&self) -> Time {
        self.table.horizon()
    }

    /// Gives back a little of the memory that expired entries take.
    pub fn tidy(&self, now: Time) {
        self.tidy_floors(now);
        self.table.tidy(now);
    }

    pub fn status(&self, now: Time) -> StoreStatus {
        let (ledgers, renumbered) = self.ledger_status(now);
        StoreStatus {
            failure: self.journal.failure().map(|failure| failure.to_string()),
            windows: self.review_windows(now),
            renumbered,
            ledgers,
            claims: self.claims.len() as u64,
            evicted: self.evicted.load(Relaxed),
            memory_bytes: (self.table.bytes() + self.mark_bytes.load(Relaxed) + self.disk.index_bytes())
                as u64,
            ..StoreStatus::default()
        }
    }
}

impl Catalog for Memory {
    fn seed(&self) -> u64 {
        self.seed
    }

    fn unique(&self) -> u64 {
        loop {
            let unique = self.next_unique();
            if !self.claims.contains_key(&claims::short(unique)) {
                return unique;
            }
        }
    }

    fn history(&self) -> Arc<RuleHistory> {
        self.history.load_full()
    }

    fn refuses_when_away(&self) -> bool {
        false
    }

    fn stopgap(&self) -> Option<&Stopgap> {
        None
    }

    fn may_use_stopgap(&self, _: &str) -> bool {
        false
    }

    fn is_braked(&self, _: &str) -> bool {
        false
    }

    fn is_recovering(&self, topic: &str, now: Time) -> bool {
        let is_behind = |open: &Arc<Open>| {
            let window = &open.state.lock().window;
            window.backfill.is_some_and(|backfill| !backfill.cold || !window.positions.is_empty())
        };
        now.0 < self.awaited_until.load(Relaxed)
            && (self.is_restoring() || self.windows_of(topic).iter().any(is_behind))
    }

    fn current_window(&self, topic: &str, rule: &Rule, now: Time) -> Option<(WindowId, TopicId)> {
        self.only_window(topic, rule, now)
    }

    fn log_end(&self, topic: &str, partition: i32) -> Option<i64> {
        let windows = self.by_topic.get(topic)?;
        let state = windows.last()?.state.lock();
        [&state.window.positions, &state.written_to]
            .iter()
            .filter_map(|known| Some(known.get(&partition)?.offset))
            .max()
    }

    /// The cluster is a matter for whoever keeps the files.
    async fn bind_cluster(&self, _: &str) -> Result<(), StoreError> {
        Ok(())
    }

    fn flush(&self) -> Result<(), StoreError> {
        self.journal.flush()
    }

    async fn window(&self, topic: &str, id: TopicId, rule: &Rule, now: Time) -> Result<WindowId, StoreError> {
        self.open_window(topic, id, rule, now)
    }
}

impl Producers for Memory {
    async fn load(
        &self,
        id: i64,
        partition: Option<&TopicPartition>,
        _: Time,
    ) -> Result<ProducerState, StoreError> {
        Ok(self.load_producer(id, partition))
    }

    async fn save(
        &self,
        id: i64,
        partition: Option<&TopicPartition>,
        state: ProducerState,
        changed: Changed,
        now: Time,
    ) -> Result<bool, StoreError> {
        Ok(self.save_producer(id, partition, state, changed, now))
    }
}

impl Windows for Memory {
    async fn claim(
        &self,
        claim: &Claim,
        identities: &[Fingerprint],
        probe: Probe,
        now: Time,
    ) -> Result<Findings, StoreError> {
        let hold = |on_disk: &OnDisk<_>| self.hold(claim, (identities, on_disk), probe, now);
        let findings = match self.disk.is_on().then(|| self.window_by_id(claim.window)).flatten() {
            Some(open) => self.with_identities((&open, identities), now, hold).await,
            None => hold(&OnDisk::NOTHING),
        };
        self.still_own(claim, probe != Probe::Look).map(|()| findings)
    }

    async fn hold_keys(&self, claim: &Claim, keys: &[Fingerprint], _: Time) -> Result<(), StoreError> {
        self.hold_floors(claim, keys);
        self.still_open(claim.window).and(self.still_own(claim, true))
    }

    async fn claim_state(&self, claim: ClaimId) -> Result<Option<ClaimState>, StoreError> {
        Ok(self.state_of(claim))
    }

    async fn settle(&self, claim: ClaimId, settlement: Settlement, now: Time) -> Result<(), StoreError> {
        if settlement == Settlement::UNPROVEN && self.disk.is_on() {
            Box::pin(self.yield_to_disk(claim, now)).await;
        }
        self.settle_claim(claim, settlement, now);
        Ok(())
    }

    async fn finish(&self, transaction: Serial, settlement: Settlement, now: Time) -> Result<(), StoreError> {
        self.finish_transaction(transaction, settlement, now);
        Ok(())
    }

    async fn learn(
        &self,
        window: WindowId,
        identities: &[(Fingerprint, Time)],
        replicated: bool,
        now: Time,
    ) -> Result<Vec<Known>, StoreError> {
        let (open, (identities, dates)): (_, (Vec<_>, Vec<_>)) =
            (self.still_open(window)?, identities.iter().copied().unzip());
        let learn =
            |on_disk: &OnDisk<_>| self.learn_in(&open, (&identities, on_disk), &dates, replicated, now);
        Ok(self.with_identities((&open, &identities), now, learn).await)
    }

    async fn extend(
        &self,
        window: WindowId,
        identities: &[Fingerprint],
        now: Time,
    ) -> Result<(), StoreError> {
        if let Some(open) = self.window_by_id(window) {
            self.date_afresh(&open, identities, now).await;
        }
        Ok(())
    }

    fn is_open(&self, window: WindowId) -> bool {
        self.by_id.contains_key(&window)
    }

    fn may_have_floors(&self, window: WindowId) -> bool {
        self.by_id
            .get(&window)
            .is_none_or(|open| open.floors.get().is_some_and(|floors| !floors.has_only_places()))
            // Asked second, as marks leave memory only after that.
            || self.disk.has_had_marks()
    }

    async fn key_states(
        &self,
        window: WindowId,
        records: &[(Fingerprint, Fingerprint)],
        now: Time,
    ) -> Result<Vec<KeyState>, StoreError> {
        let open = self.still_open(window)?;
        Ok(self.read_keys(&open, records, now).await)
    }

    async fn mark(&self, window: WindowId, markings: &[Marking], _: Time) -> Result<(), StoreError> {
        let open = self.still_open(window)?;
        let _in_order = open.order.read();
        self.put_marks(&open, markings.iter().copied());
        Ok(())
    }

    async fn note_unclaimed(&self, topic: &str, batch: &Unclaimed, now: Time) -> Result<(), StoreError> {
        if let Some((id, rule)) = batch.topic_id.zip(self.history().rules().find(topic))
            && !self.by_topic.contains_key(topic)
        {
            self.open_window(topic, id, rule, now)?;
        }
        for open in self.windows_of(topic) {
            self.mark(open.id, &batch.markings, now).await?;
            self.enter_unproven(&open, &batch.identities, now).await;
        }
        Ok(())
    }

    fn note_own(&self, window: WindowId, write: &OwnWrite) {
        self.add_own(window, write);
    }
}
