//! What the admin routes share.

use std::collections::BTreeSet;
use std::sync::Arc;

use arc_swap::{ArcSwap, ArcSwapOption};
use axum::http::StatusCode;
use parking_lot::Mutex;
use tokio::time::{Instant, MissedTickBehavior};
use tracing::{info, warn};

use super::Token;
use super::history::{self, History};
use super::status::{Forgotten, Reloads};
use crate::cluster::Address;
use crate::cluster::log::Warmer;
use crate::dedup::Unsure;
use crate::proxy::Proxy;
use crate::report::Report;
use crate::rules::Rules;
use crate::store::Store;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AdminSettings {
    pub address: Address,
    pub token: Option<Token>,
}

pub struct Admin {
    pub(super) settings: ArcSwap<AdminSettings>,
    pub(super) is_loopback: bool,
    pub(super) rules: ArcSwap<Rules>,
    pub(super) store: Store,
    pub(super) report: Arc<Report>,
    pub(super) warmer: Arc<Warmer>,
    pub(super) history: Mutex<History>,
    pub(super) reloads: Mutex<Reloads>,
    pub(super) started: Instant,
    /// Set while it takes new clients.
    pub(super) proxy: ArcSwapOption<Proxy>,
}

impl Admin {
    pub fn set_listening(&self, proxy: Option<Arc<Proxy>>) {
        self.proxy.store(proxy);
    }

    pub fn reconfigure(&self, settings: &AdminSettings, rules: &Rules) {
        self.settings.store(Arc::new(settings.clone()));
        let mut history = self.history.lock();
        if *self.rules.swap(Arc::new(rules.clone())) != *rules {
            history.note_new_rules();
        }
    }

    pub fn count_reload(&self, failure: Option<String>) {
        let reloads = &mut *self.reloads.lock();
        *if failure.is_some() { &mut reloads.failed } else { &mut reloads.applied } += 1;
        reloads.last_error = failure;
    }

    pub(super) fn is_ready(&self) -> bool {
        self.proxy.load().is_some() && self.warmer.is_ready()
    }

    pub(super) async fn forget(&self, topic: String) -> Result<Forgotten, (StatusCode, String)> {
        let windows = self.store.status().await.windows;
        let held = windows.iter().find(|window| window.topic == topic).map(|window| window.keys);
        if held.is_none() && self.rules.load().find(&topic).is_none() {
            return Err((StatusCode::NOT_FOUND, format!("no rule matches {topic:?}, so it has no window")));
        }
        let saved = self.store.forget(&topic, self.warmer.ends(&topic).await).await;
        saved
            .map_err(|error| (StatusCode::SERVICE_UNAVAILABLE, format!("cannot save the change: {error}")))?;
        info!(?topic, "the window was emptied on request");
        Ok(Forgotten { identities: held.unwrap_or(0) })
    }

    /// Keeps the edge of each window known while the memory limit moves it. The store's status takes
    /// work, so it is not asked for while every window is whole.
    pub(super) async fn follow_evictions(self: Arc<Self>) {
        let mut evicted_before = 0;
        loop {
            tokio::time::sleep(history::INTERVAL).await;
            let topics = self.report.topics();
            let evicted: u64 = topics.iter().map(|(_, topic)| topic.unsure_count(Unsure::Evicted)).sum();
            if evicted > evicted_before || topics.iter().any(|(_, topic)| topic.window_cut_to().is_some()) {
                self.note_cut_windows(&self.store.status().await.windows);
            }
            evicted_before = evicted;
        }
    }

    /// Also logs each topic whose records have no identity, once until its rule changes.
    pub(super) async fn keep_history(self: Arc<Self>) {
        let mut ticks = tokio::time::interval_at(self.started + history::INTERVAL, history::INTERVAL);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut logged = BTreeSet::new();
        loop {
            ticks.tick().await;
            self.history.lock().sample(&self.report);
            for warning in self.identity_warnings() {
                if logged.insert(warning.clone()) {
                    warn!("{warning}");
                }
            }
        }
    }
}
