//! Keeps the windows' positions fresh, so that a catch-up or a look-up has little to read.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::time::sleep;

use super::{ENDS_MAX, GAPS_EVERY, Warmer};
use crate::cluster::log::{At, LogError, Topic};
use crate::dedup::{Position, WindowId};

const POSITIONS_EVERY: Duration = Duration::from_secs(10);

impl Warmer {
    pub(super) async fn renew_positions(&self) {
        while self.listed.lock().is_none() && !self.locked_out.load(Relaxed) {
            sleep(GAPS_EVERY).await;
        }
        loop {
            let listing = self.listing.lock().clone();
            for (window, topic) in listing {
                self.attempt(ENDS_MAX, self.advance(window, &topic)).await;
            }
            sleep(POSITIONS_EVERY).await;
        }
    }

    async fn advance(&self, window: WindowId, topic: &Topic) -> Result<(), LogError> {
        let at = self.store.clock().now();
        let ends = self.log.offsets(topic, At::HighWatermark).await?;
        let positions = ends.into_iter().map(|(partition, offset)| (partition, Position { offset, at }));
        Ok(self.store.advance(window, positions.collect()).await?)
    }
}
