//! What all listeners and connections share.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use arc_swap::ArcSwapOption;
use rustls::ServerConfig;
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::bind::Binder;
use super::budget::Budget;
use super::exchange::Shared;
use super::failure::{Failure, FailureLog};
use super::routes::Routes;
use super::{Limits, Listen};
use crate::cluster::{Dialer, Directory};
use crate::dedup::Time;
use crate::report::Report;
use crate::store::Store;

pub struct Relay {
    pub listen: Listen,
    pub tls: ArcSwapOption<ServerConfig>,
    pub limits: Limits,
    pub shared: Arc<Shared<Store>>,
    pub directory: Arc<Directory>,
    pub routes: Routes,
    pub budget: Arc<Budget>,
    /// One for each connection that may still be accepted.
    pub places: Arc<Semaphore>,
    pub tasks: TaskTracker,
    /// Fires when connections may be accepted.
    pub opened: CancellationToken,
    pub stop: CancellationToken,
    stopping: AtomicBool,
    failures: FailureLog,
}

impl Relay {
    pub fn new(
        listen: Listen,
        binder: Binder,
        limits: Limits,
        dialer: Arc<Dialer>,
        shared: Arc<Shared<Store>>,
    ) -> Self {
        let directory = Arc::new(Directory::new(dialer));
        Self {
            routes: Routes::new(listen.clone(), binder, directory.clone(), shared.store.clone()),
            listen,
            tls: ArcSwapOption::empty(),
            shared,
            directory,
            budget: Budget::new(limits.buffered_bytes, limits.frame_bytes),
            places: Arc::new(Semaphore::new(limits.connections.min(Semaphore::MAX_PERMITS))),
            tasks: TaskTracker::new(),
            opened: CancellationToken::new(),
            stop: CancellationToken::new(),
            stopping: AtomicBool::new(false),
            failures: FailureLog::default(),
            limits,
        }
    }

    pub fn now(&self) -> Time {
        self.shared.store.clock().now()
    }

    pub fn report(&self) -> &Arc<Report> {
        &self.shared.report
    }

    pub fn record(&self, client: SocketAddr, failure: &Failure) {
        self.failures.record(self.report(), client, failure);
    }

    pub fn spawn_until_stopped(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.tasks.spawn(self.stop.clone().run_until_cancelled_owned(task));
    }

    pub fn begin_stopping(&self) {
        self.stopping.store(true, Ordering::Release);
        self.stop.cancel();
    }

    pub fn is_stopping(&self) -> bool {
        self.stopping.load(Ordering::Acquire)
    }
}
