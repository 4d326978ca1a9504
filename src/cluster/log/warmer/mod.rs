//! Keeps the store's windows in step with the log, while traffic flows.

mod checks;
mod followed;
mod following;
mod listing;
mod positions;
#[cfg(test)]
mod tests;
mod truncation;

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Notify, Semaphore};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::task::AbortOnDropHandle;
use tracing::{debug, info, warn};

use super::first_copy::{Located, first_copy};
use super::sieve::Sieve;
use super::{At, Fill, Found, Log, LogError, Meter, Progress, Topic, look_up};
use crate::cluster::{Dialer, SchemaRegistry, TopicWatch};
use crate::dedup::{Catalog as _, Ends, Expired, Revision, Time, TopicId, Window, WindowId};
use crate::report::Report;
use crate::rules::Fingerprint;
use crate::store::Store;

/// The proxy calls itself ready after this long, whether or not warming has ended.
const READY_AFTER: Duration = Duration::from_secs(30);
/// Long enough for a cluster to replace a dead leader. Twins wait meanwhile.
const LOOK_UP_MAX: Duration = Duration::from_secs(15);
const SEARCH_MAX: Duration = Duration::from_secs(20);
const ENDS_MAX: Duration = Duration::from_secs(5);
const PATIENCE: Duration = Duration::from_secs(30);
const BACKFILLS_EVERY: Duration = Duration::from_millis(100);
const PROGRESS_EVERY: Duration = Duration::from_secs(10);
const RETRY_AFTER: Duration = Duration::from_secs(1);
const WINDOWS_AT_ONCE: usize = 8;
const PARTITIONS_AT_ONCE: usize = 4;
const FOLLOWED_AT_ONCE: usize = 6;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct WarmSettings {
    pub enabled: bool,
    /// How much further back than one window to read.
    pub lookback: Duration,
    /// Whether to learn what is written past the running proxy.
    pub follow: bool,
}

pub struct Warmer {
    log: Arc<Log>,
    /// For the rounds of following.
    hasty_log: Log,
    store: Store,
    report: Arc<Report>,
    topics: Arc<TopicWatch>,
    registry: Arc<SchemaRegistry>,
    /// `None` if warming is switched off. Writes in doubt are still looked up.
    lookback: Option<Duration>,
    follows: bool,
    started: Instant,
    warm: AtomicBool,
    /// The rules for which every existing topic has a window.
    listed: Mutex<Option<Revision>>,
    /// The window that each topic with a rule had at the last listing.
    listing: Mutex<Vec<(WindowId, Arc<Topic>)>>,
    /// The windows whose backfills were taken up since `list_topics` last looked.
    met: Mutex<HashSet<WindowId>>,
    has_met: Notify,
    /// The cluster turns the proxy's own requests away.
    locked_out: AtomicBool,
    said_no_access: AtomicBool,
    said_nothing_is_dropped: AtomicBool,
    meters: Mutex<BTreeMap<Arc<str>, Arc<Meter>>>,
    filling: Mutex<HashSet<WindowId>>,
    /// Makes `run_backfills` look again at once.
    wake: Notify,
    window_turns: Semaphore,
    partition_turns: Semaphore,
    follow_turns: Semaphore,
    search_turn: Semaphore,
}

impl Warmer {
    pub fn new(dialer: Arc<Dialer>, store: Store, report: Arc<Report>, settings: &WarmSettings) -> Arc<Self> {
        let log = Arc::new(Log::new(dialer, PATIENCE));
        Arc::new(Self {
            hasty_log: log.in_haste(),
            log,
            store,
            topics: Arc::default(),
            registry: Arc::default(),
            report,
            lookback: settings.enabled.then_some(settings.lookback),
            follows: settings.follow,
            started: Instant::now(),
            warm: false.into(),
            listed: Mutex::default(),
            listing: Mutex::default(),
            met: Mutex::default(),
            has_met: Notify::new(),
            locked_out: false.into(),
            said_no_access: false.into(),
            said_nothing_is_dropped: false.into(),
            meters: Mutex::default(),
            filling: Mutex::default(),
            wake: Notify::new(),
            window_turns: Semaphore::new(WINDOWS_AT_ONCE),
            partition_turns: Semaphore::new(PARTITIONS_AT_ONCE),
            follow_turns: Semaphore::new(FOLLOWED_AT_ONCE),
            search_turn: Semaphore::new(1),
        })
    }

    /// Works until the handle is dropped.
    pub async fn start(self: &Arc<Self>) -> AbortOnDropHandle<()> {
        if self.lookback.is_none() {
            self.do_without_warming().await;
        }
        let this = self.clone();
        AbortOnDropHandle::new(tokio::spawn(async move {
            tokio::join!(
                this.list_topics(),
                this.renew_positions(),
                this.run_backfills(),
                this.follow_logs(),
                this.make_checks()
            );
        }))
    }

    /// Whether the warming at start-up has ended, has proved impossible, or has had its time.
    pub fn is_ready(&self) -> bool {
        (self.warm.load(Relaxed) && !self.store.is_restoring()) || self.started.elapsed() >= READY_AFTER
    }

    pub fn topics(&self) -> Arc<TopicWatch> {
        self.topics.clone()
    }

    pub fn registry(&self) -> Arc<SchemaRegistry> {
        self.registry.clone()
    }

    /// The latest warming of a topic.
    pub fn progress(&self, topic: &str) -> Option<Progress> {
        self.meters.lock().get(topic).map(|meter| meter.0.lock().clone())
    }

    /// Where a topic's partitions end, for `forget`. `None` if the log cannot be read.
    pub async fn ends(&self, name: &str) -> Option<Ends> {
        let ends = async {
            let topic = self.log.topic(name).await?;
            Ok(Ends { topic_id: topic.id, offsets: self.log.offsets(&topic, At::LeaderEnd).await? })
        };
        self.attempt(ENDS_MAX, ends).await
    }

    /// The claims must be on one partition of one window. Nothing is found if the log cannot be read.
    pub async fn look_up(&self, claims: &[Expired]) -> Found {
        let holds_anything = |expired: &&Expired| !expired.identities.is_empty() || !expired.keys.is_empty();
        let Some(first) = claims.iter().find(holds_anything) else { return Found::default() };
        let Some(window) = self.window(first.claim.window).await else { return Found::default() };
        let looking = async {
            let topic = self.log.await_topic(&window.topic, window.topic_id).await?;
            look_up(&self.sieve(topic, &window), &window, claims).await
        };
        self.attempt(LOOK_UP_MAX, looking).await.unwrap_or_default()
    }

    /// For `explain`. The error says why the log could not be searched to the end.
    pub async fn first_copy(
        &self,
        window: &Window,
        identity: Fingerprint,
        date: Time,
    ) -> Result<Option<Located>, String> {
        if self.locked_out.load(Relaxed) {
            return Err("the cluster turns the proxy's own requests away".to_owned());
        }
        let searching = async {
            let _turn = self.search_turn.acquire().await;
            let topic = self.log.same_topic(&window.topic, window.topic_id).await?;
            first_copy(&self.sieve(topic, window), window, (identity, date)).await
        };
        let found = timeout(SEARCH_MAX, searching).await;
        let found = found.map_err(|_| format!("the search of the log was given up after {SEARCH_MAX:?}"))?;
        found.map_err(|error| error.to_string())
    }

    fn sieve(&self, topic: Arc<Topic>, window: &Window) -> Sieve {
        let (seed, clock) = (self.store.seed(), self.store.clock().clone());
        let (rule, registry) = (Arc::new(window.rule.clone()), self.registry());
        Sieve { log: self.log.clone(), topic, rule, registry, seed, clock }
    }

    async fn attempt<T>(
        &self,
        limit: Duration,
        work: impl Future<Output = Result<T, LogError>>,
    ) -> Option<T> {
        if self.locked_out.load(Relaxed) {
            return None;
        }
        timeout(limit, work).await.ok()?.inspect_err(|error| self.note(error)).ok()
    }

    fn note(&self, error: &LogError) {
        let has_said_worse = self.said_nothing_is_dropped.load(Relaxed);
        if error.is_lack_of_access() && !has_said_worse && !self.said_no_access.swap(true, Relaxed) {
            warn!(
                "cannot read the log: {error}. Records are still deduplicated, but only against what passes \
                 the proxy, and writes in doubt are not looked up"
            );
        } else {
            debug!(%error, "cannot read the log");
        }
    }

    async fn do_without_warming(&self) {
        self.store.do_without_log().await.ok();
        self.warm.store(true, Relaxed);
    }

    /// Backfills open at start-up, with a new rule or topic, and when a shared store returns.
    async fn run_backfills(self: &Arc<Self>) {
        let Some(lookback) = self.lookback else { return };
        let mut tasks = JoinSet::new();
        loop {
            let mut window_count = 0;
            if self.listed.lock().is_some()
                && !self.store.is_restoring()
                && let Ok(windows) = self.store.windows().await
            {
                let topics: HashSet<_> = windows.iter().map(|window| &window.topic).collect();
                self.meters.lock().retain(|topic, _| topics.contains(topic));
                window_count = windows.len() as u64;
                self.warm.fetch_or(windows.iter().all(|window| window.backfill.is_none()), Relaxed);
                for window in windows.iter().filter(|window| window.backfill.is_some()) {
                    if self.filling.lock().insert(window.id) {
                        self.note_met(window.id);
                        tasks.spawn(self.clone().run_backfill(window.id, lookback));
                    }
                }
            }
            // Going through the windows takes longer the more there are.
            tokio::select! {
                () = sleep(BACKFILLS_EVERY + Duration::from_millis(window_count)) => {}
                () = self.wake.notified() => {}
                () = self.store.window_opened() => sleep(Duration::from_micros(20 * window_count)).await,
            }
            while let Some(ended) = tasks.try_join_next() {
                super::joined(std::future::ready(ended)).await;
            }
        }
    }

    async fn run_backfill(self: Arc<Self>, id: WindowId, lookback: Duration) {
        let turn = self.window_turns.acquire().await;
        let mut filled = None;
        // Looked up afresh: another task may have finished the backfill since it was listed.
        if !self.store.take_turn(id).await.unwrap_or(false) {
            sleep(BACKFILLS_EVERY).await;
        } else if let Some(window) = self.window(id).await.filter(|window| window.backfill.is_some()) {
            let (topic, has_id) = (window.topic.clone(), window.topic_id != TopicId::default());
            let meter = self.meters.lock().entry(topic.clone()).or_default().clone();
            let earlier =
                std::mem::replace(&mut *meter.0.lock(), Progress { active: true, ..Progress::default() });
            match self.read_backfill(window, lookback, &meter).await {
                Ok(fill) => filled = fill,
                Err(_)
                    if self.store.windows().await.is_ok_and(|all| all.iter().all(|other| other.id != id)) => {
                }
                Err(error) => {
                    if !has_id && matches!(error, LogError::Missing(_) | LogError::Truncated { .. }) {
                        self.topics.note_gone(&topic);
                    }
                    meter.0.lock().problem = Some(error.to_string());
                    self.backfill_failed(id, &topic, &error, earlier.problem.is_none()).await;
                }
            }
            if !has_id {
                // Nothing else would show that what was written during the backfill has gone with its topic.
                self.attempt(ENDS_MAX, self.renew_without_id(&topic)).await;
            }
            meter.0.lock().active = false;
        }
        drop(turn);
        self.filling.lock().remove(&id);
        if self.filling.lock().is_empty() {
            self.wake.notify_one();
        }
        if let Some(fill) = filled
            && let Err(error) = fill.follow_transactions(&self.store, &self.partition_turns).await
        {
            self.note(&error);
        }
    }

    async fn backfill_failed(&self, id: WindowId, topic: &str, error: &LogError, is_first: bool) {
        // A deleted topic's window stays incomplete, so that what passes until it is replaced is counted.
        if error.is_lack_of_access() || matches!(error, LogError::Missing(_)) {
            self.note(error);
            if self.store.skip_backfill(id).await.is_ok() {
                return;
            }
        } else if is_first {
            warn!(?topic, "warming has failed and will be tried again: {error}");
        }
        sleep(RETRY_AFTER).await;
    }

    async fn read_backfill(
        &self,
        window: Window,
        lookback: Duration,
        meter: &Arc<Meter>,
    ) -> Result<Option<Fill<Sieve>>, LogError> {
        let (id, topic, backfill, began) = (window.id, window.topic.clone(), window.backfill, Instant::now());
        if self.locked_out.load(Relaxed) {
            return Ok(self.store.skip_backfill(id).await.map(|()| None)?);
        }
        // Finishing the backfill would overwrite the positions that show it.
        if self.start_over_if_replaced(&window).await? {
            return Ok(None);
        }
        let source = self.sieve(self.log.same_topic(&topic, window.topic_id).await?, &window);
        let fill = Fill::plan(source, window, self.store.read_trail(id).await?, lookback).await?;
        let offsets = fill.offsets();
        meter.0.lock().offsets = offsets;
        if offsets > 0 {
            info!(?topic, offsets, "warming the window from the log");
        }
        {
            let mut reading = std::pin::pin!(fill.read(&self.store, &self.partition_turns, meter));
            let mut progress_due = began + PROGRESS_EVERY;
            loop {
                if let Ok(read) = timeout(BACKFILLS_EVERY, &mut reading).await {
                    break read?;
                }
                if !self.store.has_turn(id) {
                    return Ok(None);
                }
                if Instant::now() >= progress_due {
                    info!(?topic, percent = meter.0.lock().percent(), "warming");
                    progress_due += PROGRESS_EVERY;
                }
            }
        }
        // A backfill that has widened meanwhile is read again.
        if self.window(id).await.is_none_or(|now| now.backfill != backfill) {
            return Ok(None);
        }
        self.store.add_to_trail(id, fill.trail()).await?;
        self.store.finish_backfill(id, fill.positions()).await?;
        let Progress { older_than_window, problem, .. } = meter.0.lock().clone();
        if let Some(problem) = problem {
            warn!(?topic, "the window may lack some records, because {problem}");
        }
        if offsets > 0 {
            info!(
                ?topic,
                offsets,
                older_than_window,
                took_ms = began.elapsed().as_millis() as u64,
                "the window is warm"
            );
        }
        if backfill.is_some_and(|backfill| backfill.cold)
            && lookback.is_zero()
            && (older_than_window > 0 || fill.leaves_older_records)
        {
            info!(
                ?topic,
                "records with timestamps outside the window were left out. If producers write old timestamps, \
                 as a replaying job does, set --warm-lookback"
            );
        }
        Ok(Some(fill))
    }

    async fn window(&self, id: WindowId) -> Option<Window> {
        self.store.windows().await.ok()?.into_iter().find(|window| window.id == id)
    }
}
