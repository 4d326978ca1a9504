//! Keeps the windows' positions fresh, so that a catch-up or a look-up has little to read.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::time::sleep;

use super::{BACKFILLS_EVERY, ENDS_MAX, Warmer};
use crate::cluster::log::{LogError, Topic, positions};
use crate::dedup::{TopicId, WindowId};

const POSITIONS_EVERY: Duration = Duration::from_secs(10);

impl Warmer {
    pub(super) async fn renew_positions(&self) {
        while self.listed.lock().is_none() && !self.locked_out.load(Relaxed) {
            sleep(BACKFILLS_EVERY).await;
        }
        loop {
            let listing = self.listing.lock().clone();
            for (window, topic) in listing {
                if topic.id == TopicId::default() {
                    self.attempt(ENDS_MAX, self.renew_without_id(&topic.name)).await;
                } else {
                    self.attempt(ENDS_MAX, self.advance(window, &topic)).await;
                }
            }
            if self.locked_out.load(Relaxed)
                && let Ok(windows) = self.store.windows().await
                && windows.iter().any(|window| window.topic_id == TopicId::default())
            {
                self.say_nothing_is_dropped("the cluster turns the proxy's own requests away");
            }
            sleep(POSITIONS_EVERY).await;
        }
    }

    /// Positions that moved on with a new topic would no longer show that it is new.
    pub(super) async fn renew_without_id(&self, topic: &str) -> Result<(), LogError> {
        let Some(window) = self.store.window_without_id(topic).await? else { return Ok(()) };
        if window.backfill.is_none() && !self.start_over_if_replaced(&window).await? {
            self.advance(window.id, &*self.log.topic(topic).await?).await?;
        }
        Ok(())
    }

    async fn advance(&self, window: WindowId, topic: &Topic) -> Result<(), LogError> {
        let positions = positions(|at| self.log.offsets(topic, at), self.store.clock().now()).await?;
        Ok(self.store.advance(window, positions).await?)
    }
}
