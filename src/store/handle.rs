//! The store that the process was started with.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;

use super::embedded::{Embedded, FREEZE_POLL};
use super::valkey::{Applicant, Valkey, ValkeySettings};
use super::{Broker, Clock, OpenError, StoreSettings, StoreStatus};
use crate::dedup::floor::{KeyState, Marking};
use crate::dedup::trail::{Following, OwnWrite, OwnWrites, Track, Trail};
use crate::dedup::{
    Catalog, Changed, Claim, ClaimId, ClaimState, Ends, Expired, Findings, Known, Positions, Probe,
    ProducerState, Producers, RuleHistory, Serial, Settlement, Stopgap, StoreError, Time, TopicId,
    TopicPartition, Trails, Unclaimed, Window, WindowId, Windows,
};
use crate::report::Report;
use crate::rules::{Fingerprint, Rule, Rules};

/// A window of ordinary size is back within this, and then no request meets it half restored.
const RESTORE_AWAITED_FOR: Duration = Duration::from_millis(400);
/// A reader that learns faster than the disk writes is made to wait above this.
const LEARNT_BYTES_QUEUED_MAX: usize = 4 << 20;

/// Clones share one store.
#[derive(Clone)]
pub struct Store {
    backend: Backend,
    clock: Clock,
}

#[derive(Clone)]
enum Backend {
    Embedded(Arc<Embedded>),
    Valkey(Arc<Valkey>),
}

/// Runs what touches files on a thread that may block.
async fn on_files<T: Send + 'static>(
    store: &Arc<Embedded>,
    work: impl FnOnce(&Embedded) -> T + Send + 'static,
) -> T {
    let store = store.clone();
    joined(tokio::task::spawn_blocking(move || work(&store)).await).await
}

/// What a blocking task returned.
pub async fn joined<T>(result: Result<T, tokio::task::JoinError>) -> T {
    match result.map_err(tokio::task::JoinError::try_into_panic) {
        Ok(value) => value,
        Err(Ok(panic)) => std::panic::resume_unwind(panic),
        // The runtime is shutting down, and this task with it.
        Err(Err(_)) => std::future::pending().await,
    }
}

impl Store {
    pub async fn open(
        settings: &StoreSettings,
        rules: Rules,
        clock: Clock,
        report: Arc<Report>,
    ) -> Result<Self, OpenError> {
        let (settings, own_clock, deadline) =
            (settings.clone(), clock.clone(), clock.now() + RESTORE_AWAITED_FOR);
        let opening =
            tokio::task::spawn_blocking(move || Embedded::open(&settings, rules, own_clock, report));
        let store = joined(opening.await).await?;
        while store.memory.is_restoring() && clock.now() < deadline {
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
        Ok(Self { backend: Backend::Embedded(store), clock })
    }

    pub async fn join(
        settings: &ValkeySettings,
        applicant: Applicant,
        clock: Clock,
    ) -> Result<Self, StoreError> {
        let store = Valkey::open(settings, applicant, clock.clone()).await?;
        Ok(Self { backend: Backend::Valkey(store), clock })
    }

    /// Resolves, with the reason, if the process must be restarted.
    pub async fn failed(&self) -> String {
        match &self.backend {
            Backend::Embedded(_) => std::future::pending().await,
            Backend::Valkey(store) => store.failed().await,
        }
    }

    #[cfg(feature = "internals")]
    pub fn embedded(&self) -> Option<&Embedded> {
        if let Backend::Embedded(store) = &self.backend { Some(store) } else { None }
    }

    pub fn clock(&self) -> &Clock {
        &self.clock
    }

    pub async fn set_rules(&self, rules: Rules) {
        match &self.backend {
            Backend::Valkey(store) => store.set_rules(rules),
            Backend::Embedded(store) => on_files(store, |store| store.set_rules(rules)).await,
        }
    }

    /// Empties a topic's window for good. `ends` are where its partitions end now.
    pub async fn forget(&self, topic: &str, ends: Option<Ends>) -> Result<(), StoreError> {
        let topic = topic.to_owned();
        match &self.backend {
            Backend::Valkey(store) => Ok(store.forget(&topic, ends).await?),
            Backend::Embedded(store) => on_files(store, move |store| store.forget(&topic, ends)).await,
        }
    }

    /// Forgets single identities for good. Returns false if the window has no room to note that.
    pub async fn forget_ids(
        &self,
        window: WindowId,
        identities: Vec<Fingerprint>,
    ) -> Result<bool, StoreError> {
        match &self.backend {
            Backend::Valkey(store) => Ok(store.forget_ids(window, &identities).await?),
            Backend::Embedded(store) => {
                on_files(store, move |store| store.forget_ids(window, &identities)).await
            }
        }
    }

    pub async fn status(&self) -> StoreStatus {
        let now = self.clock.now();
        match &self.backend {
            Backend::Valkey(store) => store.status().await,
            Backend::Embedded(store) => {
                on_files(store, move |store| StoreStatus {
                    disk_bytes: store.disk_bytes(),
                    ..store.memory.status(now)
                })
                .await
            }
        }
    }

    pub async fn close(&self) -> Result<(), StoreError> {
        match &self.backend {
            Backend::Valkey(store) => {
                store.close().await;
                Ok(())
            }
            Backend::Embedded(store) => on_files(store, Embedded::close).await,
        }
    }

    pub fn brokers(&self) -> Vec<Broker> {
        match &self.backend {
            Backend::Valkey(store) => store.brokers(),
            Backend::Embedded(store) => store.brokers(),
        }
    }

    /// Replaces the list.
    pub async fn save_brokers(&self, brokers: Vec<Broker>) -> Result<(), StoreError> {
        match &self.backend {
            Backend::Valkey(store) => Ok(boxed(store.save_brokers(brokers)).await?),
            Backend::Embedded(store) if store.brokers() == brokers => Ok(()),
            Backend::Embedded(store) => on_files(store, |store| store.save_brokers(brokers)).await,
        }
    }

    /// Whether saved windows are still being read back. The log is read only after that.
    pub fn is_restoring(&self) -> bool {
        match &self.backend {
            Backend::Valkey(_) => false,
            Backend::Embedded(store) => store.memory.is_restoring(),
        }
    }

    pub async fn windows(&self) -> Result<Vec<Window>, StoreError> {
        match &self.backend {
            Backend::Valkey(store) => Ok(store.windows().await?),
            Backend::Embedded(store) => Ok(store.memory.windows()),
        }
    }

    /// The topic's window, if it has one from a cluster without topic ids.
    pub async fn window_without_id(&self, topic: &str) -> Result<Option<Window>, StoreError> {
        match &self.backend {
            Backend::Valkey(store) => Ok(store.window_without_id(topic).await?),
            Backend::Embedded(store) => Ok(store.memory.window_without_id(topic)),
        }
    }

    /// Replaces each window by an empty one that lacks the whole log. Returns once nothing uses the old ones.
    pub async fn start_over(&self, windows: &[WindowId]) -> Result<(), StoreError> {
        match &self.backend {
            Backend::Valkey(store) => Ok(store.start_over(windows).await?),
            Backend::Embedded(store) => {
                windows.iter().for_each(|&window| store.memory.start_over(window, self.clock.now()));
                store.memory.journal.flush()
            }
        }
    }

    /// Resolves when this process has opened a window, which needs a backfill. For one caller only.
    pub async fn window_opened(&self) {
        match &self.backend {
            Backend::Valkey(store) => store.window_opened.notified().await,
            Backend::Embedded(store) => store.memory.window_opened.notified().await,
        }
    }

    /// Whether this process is the one to follow the log. If so, its trails now have what all replicas have
    /// added to them, and the others can see its own.
    pub async fn exchange_trails(&self) -> Result<bool, StoreError> {
        match &self.backend {
            Backend::Embedded(_) => Ok(true),
            Backend::Valkey(store) => Ok(store.exchange_trails().await?),
        }
    }

    /// A window's trail, for a process that may not be the one to follow the log.
    pub async fn read_trail(&self, window: WindowId) -> Result<Trail, StoreError> {
        match &self.backend {
            Backend::Embedded(store) => Ok(store.memory.trail(window)),
            Backend::Valkey(store) => Ok(store.read_trail(window).await?),
        }
    }

    /// As `extend_trail`, for such a process too.
    pub async fn add_to_trail(&self, window: WindowId, seen: Trail) -> Result<(), StoreError> {
        self.save_learnt().await;
        match &self.backend {
            Backend::Embedded(store) => store.memory.extend_trail(window, &seen),
            Backend::Valkey(store) => store.send_trail(window, seen).await?,
        }
        Ok(())
    }

    /// Whether this process is the one to run the window's backfill. It comes first.
    pub async fn take_turn(&self, window: WindowId) -> Result<bool, StoreError> {
        match &self.backend {
            Backend::Embedded(_) => Ok(true),
            Backend::Valkey(store) => Ok(store.take_turn(window).await?),
        }
    }

    /// Whether the backfill is still this process's to run, and as it was at `take_turn`.
    pub fn has_turn(&self, window: WindowId) -> bool {
        match &self.backend {
            Backend::Embedded(_) => true,
            Backend::Valkey(store) => store.has_turn(window),
        }
    }

    /// Comes before anything is saved that says that the log has been read.
    pub async fn save_learnt(&self) {
        if let Backend::Embedded(store) = &self.backend {
            // If this fails the journal is marked as behind, and the next start reads the log again.
            on_files(store, Embedded::save_learnt).await.ok();
        }
    }

    /// The window now holds the log up to `positions`.
    pub async fn finish_backfill(&self, window: WindowId, positions: Positions) -> Result<(), StoreError> {
        match &self.backend {
            Backend::Valkey(store) => Ok(store.finish_backfill(window, positions).await?),
            Backend::Embedded(store) => {
                self.save_learnt().await;
                store.memory.advance(window, &positions, true);
                Ok(())
            }
        }
    }

    /// Moves a window's positions forward, unless it has a backfill.
    pub async fn advance(&self, window: WindowId, positions: Positions) -> Result<(), StoreError> {
        match &self.backend {
            Backend::Valkey(store) => store.advance(window, positions).await?,
            Backend::Embedded(store) => store.memory.advance(window, &positions, false),
        }
        Ok(())
    }

    /// This window's log cannot be read.
    pub async fn skip_backfill(&self, window: WindowId) -> Result<(), StoreError> {
        match &self.backend {
            Backend::Valkey(store) => store.skip_backfill(window).await?,
            Backend::Embedded(store) => store.memory.skip_backfill(window),
        }
        Ok(())
    }

    /// No log will be read by this process, so every backfill is skipped, now and later.
    pub async fn do_without_log(&self) -> Result<(), StoreError> {
        match &self.backend {
            Backend::Valkey(store) => store.do_without_log().await?,
            Backend::Embedded(store) => store.memory.do_without_log(),
        }
        Ok(())
    }

    /// Hands each expired claim over once. The caller settles it.
    pub async fn take_expired(&self) -> Result<Vec<Expired>, StoreError> {
        match &self.backend {
            Backend::Valkey(store) => Ok(store.take_expired().await?),
            Backend::Embedded(store) => Ok(store.memory.take_expired(self.clock.now())),
        }
    }
}

/// Keeps the shared store's large futures out of every connection's task.
fn boxed<'a, T>(call: impl Future<Output = T> + Send + 'a) -> BoxFuture<'a, T> {
    Box::pin(call)
}

/// Implements methods by calling the same one of whichever backend is in use.
macro_rules! delegate {
    ($(fn $method:ident($($argument:ident: $kind:ty),*) -> $value:ty;)*) => {$(
        fn $method(&self, $($argument: $kind),*) -> $value {
            match &self.backend {
                Backend::Embedded(store) => store.memory.$method($($argument),*),
                Backend::Valkey(store) => store.$method($($argument),*),
            }
        }
    )*};
    ($(async fn $method:ident($($argument:ident: $kind:ty),*) -> $value:ty;)*) => {$(
        async fn $method(&self, $($argument: $kind),*) -> Result<$value, StoreError> {
            match &self.backend {
                Backend::Embedded(store) => store.memory.$method($($argument),*).await,
                Backend::Valkey(store) => boxed(store.$method($($argument),*)).await,
            }
        }
    )*};
}

impl Catalog for Store {
    delegate! {
        fn seed() -> u64;
        fn unique() -> u64;
        fn history() -> Arc<RuleHistory>;
        fn refuses_when_away() -> bool;
        fn stopgap() -> Option<&Stopgap>;
        fn may_use_stopgap(topic: &str) -> bool;
        fn is_braked(topic: &str) -> bool;
        fn is_recovering(topic: &str, now: Time) -> bool;
        fn current_window(topic: &str, rule: &Rule, now: Time) -> Option<(WindowId, TopicId)>;
        fn log_end(topic: &str, partition: i32) -> Option<i64>;
        fn flush() -> Result<(), StoreError>;
    }
    delegate! {
        async fn window(topic: &str, id: TopicId, rule: &Rule, now: Time) -> WindowId;
    }

    async fn bind_cluster(&self, cluster_id: &str) -> Result<(), StoreError> {
        match &self.backend {
            Backend::Valkey(store) => boxed(store.bind_cluster(cluster_id)).await?,
            Backend::Embedded(store) if store.is_bound_to(cluster_id) => {}
            Backend::Embedded(store) => {
                let cluster_id = cluster_id.to_owned();
                on_files(store, move |store| store.bind_cluster(&cluster_id)).await;
            }
        }
        Ok(())
    }
}

impl Producers for Store {
    delegate! {
        async fn load(id: i64, partition: Option<&TopicPartition>, now: Time) -> ProducerState;
        async fn save(id: i64, partition: Option<&TopicPartition>, state: ProducerState, changed: Changed, now: Time) -> bool;
    }
}

impl Trails for Store {
    delegate! {
        fn trail(window: WindowId) -> Trail;
        fn track(window: WindowId, partition: i32) -> Track;
        fn extend_trail(window: WindowId, seen: &Trail) -> ();
        fn take_own_writes(window: WindowId) -> OwnWrites;
        fn empty_trail(window: WindowId) -> ();
        fn set_following(window: WindowId, following: Option<Following>) -> ();
    }
    delegate! {
        async fn set_behind(windows: &[(WindowId, bool)]) -> ();
    }
}

impl Windows for Store {
    delegate! {
        fn is_open(window: WindowId) -> bool;
        fn may_have_floors(window: WindowId) -> bool;
        fn note_own(window: WindowId, write: &OwnWrite) -> ();
    }
    delegate! {
        async fn claim(claim: &Claim, identities: &[Fingerprint], probe: Probe, now: Time) -> Findings;
        async fn hold_keys(claim: &Claim, keys: &[Fingerprint], now: Time) -> ();
        async fn claim_state(claim: ClaimId) -> Option<ClaimState>;
        async fn settle(claim: ClaimId, settlement: Settlement, now: Time) -> ();
        async fn finish(transaction: Serial, settlement: Settlement, now: Time) -> ();
        async fn extend(window: WindowId, identities: &[Fingerprint], now: Time) -> ();
        async fn key_states(window: WindowId, records: &[(Fingerprint, Fingerprint)], now: Time) -> Vec<KeyState>;
        async fn mark(window: WindowId, markings: &[Marking], now: Time) -> ();
        async fn note_unclaimed(topic: &str, batch: &Unclaimed, now: Time) -> ();
    }

    async fn learn(
        &self,
        window: WindowId,
        identities: &[(Fingerprint, Time)],
        replicated: bool,
        now: Time,
    ) -> Result<Vec<Known>, StoreError> {
        match &self.backend {
            Backend::Valkey(store) => boxed(store.learn(window, identities, replicated, now)).await,
            Backend::Embedded(store) => {
                if store.memory.archive.queued_bytes() > LEARNT_BYTES_QUEUED_MAX {
                    on_files(store, Embedded::save_learnt).await.ok();
                }
                while store.awaits_freeze() {
                    tokio::time::sleep(FREEZE_POLL).await;
                }
                // The log reader never waits for this store, and would keep its thread from connections.
                tokio::task::yield_now().await;
                store.memory.learn(window, identities, replicated, now).await
            }
        }
    }
}
