//! Opens a window for each topic that has a rule, so that it is warm before its first record comes.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};

use super::{RETRY_AFTER, Warmer};
use crate::cluster::ClusterError;
use crate::cluster::log::{LogError, Topic};
use crate::dedup::{Catalog as _, WindowId};

const RULES_EVERY: Duration = Duration::from_millis(100);
const LISTING_EVERY: Duration = Duration::from_secs(60);
const LISTINGS_APART_MIN: Duration = Duration::from_secs(1);

impl Warmer {
    pub(super) async fn list_topics(&self) {
        let (mut listed_at, mut stands_for) = (Instant::now(), Duration::ZERO);
        loop {
            let revision = self.store.history().revision();
            // Topics tend to be created together, so one that the listing lacks stands for more.
            if self.has_met_an_unlisted_window() {
                stands_for = stands_for.min(LISTINGS_APART_MIN);
            }
            if *self.listed.lock() != Some(revision) || listed_at.elapsed() >= stands_for {
                let listing = self.open_windows().await;
                match &listing {
                    Ok(_) => {}
                    Err(error @ LogError::Cluster(ClusterError::WantsLogin { .. })) => {
                        return self.give_up(error).await;
                    }
                    Err(error) => {
                        self.note(error);
                        if !error.is_lack_of_access() {
                            sleep(RETRY_AFTER).await;
                            continue;
                        }
                    }
                }
                self.set_locked_out(listing.is_err());
                *self.listing.lock() = listing.unwrap_or_default();
                *self.listed.lock() = Some(revision);
                self.wake.notify_one();
                (listed_at, stands_for) = (Instant::now(), LISTING_EVERY);
            }
            timeout(RULES_EVERY, self.has_met.notified()).await.ok();
        }
    }

    pub(super) fn note_met(&self, window: WindowId) {
        // Each listing would be another failed login.
        if !self.locked_out.load(Relaxed) {
            self.met.lock().insert(window);
            self.has_met.notify_one();
        }
    }

    fn has_met_an_unlisted_window(&self) -> bool {
        let mut met: HashSet<_> = std::mem::take(&mut self.met.lock());
        if !met.is_empty() {
            self.listing.lock().iter().for_each(|(window, _)| _ = met.remove(window));
        }
        !met.is_empty()
    }

    fn set_locked_out(&self, locked_out: bool) {
        self.locked_out.store(locked_out, Relaxed);
        self.topics.set_log_readable(!locked_out);
    }

    /// The proxy has no credentials, and cannot get any without a restart.
    async fn give_up(&self, error: &LogError) {
        if self.log.predates_topic_ids().await {
            self.say_nothing_is_dropped(error);
        }
        self.note(error);
        self.set_locked_out(true);
        self.do_without_warming().await;
    }

    async fn open_windows(&self) -> Result<Vec<(WindowId, Arc<Topic>)>, LogError> {
        let (history, mut opened) = (self.store.history(), Vec::new());
        if history.rules().is_empty() {
            return Ok(opened);
        }
        let listing = self.log.listing().await?;
        if let Some(cluster_id) = &listing.cluster_id {
            self.store.bind_cluster(cluster_id).await?;
        }
        for topic in listing.topics {
            self.topics.learn_name(topic.id, &topic.name);
            if let Some(rule) = history.rules().find(&topic.name) {
                opened.push((
                    self.store.window(&topic.name, topic.id, rule, self.store.clock().now()).await?,
                    topic,
                ));
            }
        }
        Ok(opened)
    }
}
