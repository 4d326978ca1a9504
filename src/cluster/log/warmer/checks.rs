//! On a cluster without topic ids, notices that a topic was deleted and created again: a partition
//! is gone, or ends below the window's position.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::sync::Semaphore;
use tokio::time::sleep;
use tracing::warn;

use super::{ENDS_MAX, Warmer};
use crate::cluster::Check;
use crate::cluster::log::{At, LogError, NEEDS_THE_LOG};
use crate::dedup::{StoreError, TopicId, Window};

/// Bounds the connections to each broker.
const CHECKS_AT_ONCE: usize = 8;
const BACKFILL_POLL: Duration = Duration::from_millis(10);
const BACKFILL_POLLS: u32 = 200;

impl Warmer {
    pub(super) async fn make_checks(&self) {
        let (turns, mut running) = (Semaphore::new(CHECKS_AT_ONCE), FuturesUnordered::new());
        loop {
            tokio::select! {
                () = self.topics.wanted() => {
                    let checks = self.topics.begin_checks(self.store.clock().now());
                    running.extend(checks.into_iter().map(|check| self.make_check(check, &turns)));
                }
                Some(()) = running.next() => {}
            }
        }
    }

    async fn make_check(&self, check: Check, turns: &Semaphore) {
        let passed = self.attempt(ENDS_MAX, self.check(&check, turns)).await == Some(true);
        self.topics.end_check(check, passed, self.store.clock().now());
    }

    async fn check(&self, Check { topic, went_back }: &Check, turns: &Semaphore) -> Result<bool, LogError> {
        let Some(window) = self.store.window_without_id(topic).await? else { return Ok(true) };
        if *went_back {
            self.start_over(&[&window]).await?;
        } else {
            // Positions stand still during a backfill, and so do not cover what is written meanwhile.
            let Some(window) = self.once_filled(topic).await? else { return Ok(false) };
            let _turn = turns.acquire().await;
            if !self.start_over_if_replaced(&window).await? {
                return Ok(true);
            }
        }
        self.confirm_exists(topic).await?;
        // The batch that waits may have a twin in the new topic, which the empty window lacks.
        self.once_filled(topic).await.map(|_| true)
    }

    /// The topic's window, unless its backfill takes long or it has none.
    async fn once_filled(&self, topic: &str) -> Result<Option<Window>, LogError> {
        for _ in 0..BACKFILL_POLLS {
            let Some(window) = self.store.window_without_id(topic).await? else { break };
            if window.backfill.is_none() && !self.filling.lock().contains(&window.id) {
                return Ok(Some(window));
            }
            sleep(BACKFILL_POLL).await;
        }
        Ok(None)
    }

    /// A missing topic fails its check. Its new window's backfill would void a pass, and ask for the next check at once.
    async fn confirm_exists(&self, topic: &str) -> Result<(), LogError> {
        self.log.topic(topic).await.map(drop)
    }

    /// Returns whether it did. The log is asked after the positions were read, so it cannot merely lag.
    pub(super) async fn start_over_if_replaced(&self, window: &Window) -> Result<bool, LogError> {
        if window.topic_id != TopicId::default() {
            return Ok(false);
        }
        let ends = async { self.log.offsets(&*self.log.topic(&window.topic).await?, At::LeaderEnd).await };
        let ends = match ends.await {
            Ok(ends) => ends,
            Err(LogError::Missing(_)) if !window.positions.is_empty() => Default::default(),
            Err(error) => {
                if error.is_lack_of_access() {
                    self.say_nothing_is_dropped(&error);
                }
                return Err(error);
            }
        };
        let went_back = (window.positions.iter())
            .any(|(partition, position)| ends.get(partition).is_none_or(|&end| end < position.offset));
        if went_back {
            self.start_over(&[window]).await?;
        }
        Ok(went_back)
    }

    pub(super) async fn start_over(&self, windows: &[&Window]) -> Result<(), StoreError> {
        self.store.start_over(&Vec::from_iter(windows.iter().map(|window| window.id))).await?;
        for window in windows {
            warn!(
                topic = ?window.topic,
                "the topic's offsets have gone back, as after an unclean election or when it is deleted and \
                 created again: its window starts empty"
            );
        }
        Ok(())
    }

    pub(super) fn say_nothing_is_dropped(&self, cause: impl std::fmt::Display) {
        if !self.said_nothing_is_dropped.swap(true, Relaxed) {
            warn!("{NEEDS_THE_LOG}: {cause}");
        }
    }
}
