//! What every part of an exchange works with: the store, the report and the time.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use bytes::Bytes;
use tokio::sync::{Notify, Semaphore};

use crate::cluster::{SchemaRegistry, TopicWatch};
use crate::dedup::{RuleHistory, Store, StoreError, Time};
use crate::report::Report;
use crate::wire::WireError;

/// Bounds the memory that decompression takes, over all connections.
const HEAVY_JOBS_MAX: usize = 2;

/// What all of a process's exchanges have in common.
pub struct Shared<S> {
    pub store: S,
    pub report: Arc<Report>,
    pub topics: Arc<TopicWatch>,
    pub registry: Arc<SchemaRegistry>,
    pub(super) limits: ExchangeLimits,
    settled: Arc<Notify>,
    heavy_jobs: Semaphore,
}

#[derive(Clone, Copy, Debug)]
pub struct ExchangeLimits {
    pub decompressed_bytes: usize,
}

#[derive(Debug, thiserror::Error)]
pub enum ExchangeError {
    #[error("the client sent a malformed request: {0}")]
    ClientFrame(WireError),
    #[error("the broker sent a malformed response: {0}")]
    BrokerFrame(WireError),
    #[error(
        "an earlier batch has failed and the proxy cannot place this one, so the producer must resend in order"
    )]
    ResendInOrder,
    #[error("{0}")]
    Unsaved(StoreError),
}

pub struct Received {
    pub frame: Bytes,
    pub at: Time,
    /// For the latency histogram only, which needs more than milliseconds.
    pub instant: Instant,
    pub without_acks: bool,
}

pub struct Context<S> {
    pub shared: Arc<Shared<S>>,
    pub now: Time,
    /// Set while a request waits for something other than the broker.
    pub wake_at: Option<Time>,
    used_store: AtomicBool,
}

impl<S> Shared<S> {
    pub fn new(store: S, report: Arc<Report>, limits: ExchangeLimits) -> Self {
        let (topics, registry, settled) = Default::default();
        Self { store, report, topics, registry, limits, settled, heavy_jobs: Semaphore::new(HEAVY_JOBS_MAX) }
    }

    /// Shares what is known of topics and schemas with the log reader.
    pub fn sharing(self, topics: Arc<TopicWatch>, registry: Arc<SchemaRegistry>) -> Self {
        Self { topics, registry, ..self }
    }

    /// Wakes the requests that wait for a twin.
    pub fn claims_settled(&self) {
        self.settled.notify_waiters();
    }

    pub(super) fn next_settlement(&self) -> impl Future<Output = ()> + Send + use<S> {
        self.settled.clone().notified_owned()
    }

    /// Runs a heavy job on a thread of its own. The simulation has no runtime, and runs it in place.
    pub(super) async fn run<T: Send + 'static>(
        &self,
        heavy: bool,
        job: impl FnOnce() -> T + Send + 'static,
    ) -> T {
        let Some(runtime) = heavy.then(|| tokio::runtime::Handle::try_current().ok()).flatten() else {
            return job();
        };
        let _turn = self.heavy_jobs.acquire().await;
        crate::store::joined(runtime.spawn_blocking(job).await).await
    }
}

impl<S: Store> Context<S> {
    pub fn new(shared: Arc<Shared<S>>) -> Self {
        Self { shared, now: Time(0), wake_at: None, used_store: false.into() }
    }

    pub fn begin(&mut self, now: Time) {
        (self.now, self.wake_at) = (now, None);
    }

    /// Whatever is done through this is saved before anything is sent. A connection that only relays
    /// never comes here, and so does not fail with the disk.
    pub fn store(&self) -> &S {
        self.used_store.store(true, Relaxed);
        &self.shared.store
    }

    pub fn history(&self) -> Arc<RuleHistory> {
        self.shared.store.history()
    }

    pub fn save(&mut self) -> Result<(), ExchangeError> {
        match std::mem::take(self.used_store.get_mut()) {
            true => self.shared.store.flush().map_err(ExchangeError::Unsaved),
            false => Ok(()),
        }
    }

    /// Polls sooner at first. Another replica's claim sends no wake-up, and the jitter parts two
    /// requests that keep finding each other's claims.
    pub fn wake_soon(&mut self, waiting_since: Time) {
        let pause =
            (self.now.since(waiting_since) / 4).clamp(Duration::from_millis(2), Duration::from_millis(50));
        let jitter = xxhash_rust::xxh3::xxh3_64(&self.shared.store.unique().to_le_bytes()) % 4;
        self.wake_at = Some(self.now + pause + Duration::from_millis(jitter));
    }
}
