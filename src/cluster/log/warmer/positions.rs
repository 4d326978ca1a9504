//! Keeps the windows' positions fresh, so that a catch-up or a look-up has little to read.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::time::sleep;

use super::{BACKFILLS_EVERY, ENDS_MAX, Warmer};
use crate::cluster::log::{At, LogError, Topic, positions};
use crate::dedup::{Positions, TopicId, Trails, WindowId};

const POSITIONS_EVERY: Duration = Duration::from_secs(10);
const FOLLOWED_WITHIN: Duration = Duration::from_secs(3);

impl Warmer {
    pub(super) async fn renew_positions(&self) {
        while self.listed.lock().is_none() && !self.locked_out.load(Relaxed) {
            sleep(BACKFILLS_EVERY).await;
        }
        loop {
            let listing = self.listing.lock().clone();
            let mut unfollowed = Vec::new();
            for (window, topic) in listing {
                if topic.id == TopicId::default() {
                    self.attempt(ENDS_MAX, self.renew_without_id(&topic.name)).await;
                } else if let Some(positions) = self.followed_positions(window) {
                    self.store.advance(window, positions).await.ok();
                } else {
                    unfollowed.push((window, topic));
                }
            }
            if !unfollowed.is_empty() {
                self.attempt(POSITIONS_EVERY, self.advance_all(&unfollowed)).await;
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

    /// `None` unless this process has just followed the log to its end, and so need not ask.
    fn followed_positions(&self, window: WindowId) -> Option<Positions> {
        let (tracks, now) = (self.store.trail(window).tracks, self.store.clock().now());
        let positions: Positions = tracks.iter().map(|(&index, track)| (index, track.first_gap())).collect();
        let oldest = positions.values().map(|position| position.at).min()?;
        (now.since(oldest) <= FOLLOWED_WITHIN).then_some(positions)
    }

    async fn advance_all(&self, windows: &[(WindowId, Arc<Topic>)]) -> Result<(), LogError> {
        let names: Vec<_> = windows.iter().map(|(_, topic)| topic.name.as_str()).collect();
        let described = windows.iter().zip(self.log.topics(&names).await?);
        let described =
            described.filter_map(|((window, old), now)| Some((*window, now.ok()?.if_same(old.id).ok()?)));
        let (windows, topics): (Vec<_>, Vec<_>) = described.unzip();
        let wanted: Vec<_> = topics.iter().map(|topic| topic.whole()).collect();
        let now = self.store.clock().now();
        let ends = self.log.list_offsets(&wanted, At::LeaderEnd).await;
        let replicated = self.log.list_offsets(&wanted, At::HighWatermark).await;
        for ((window, ends), replicated) in windows.into_iter().zip(ends).zip(replicated) {
            self.store.advance(window, positions(&ends.offsets, &replicated.offsets, now)).await?;
        }
        Ok(())
    }

    /// Positions that moved on with a new topic would no longer show that it is new.
    pub(super) async fn renew_without_id(&self, topic: &str) -> Result<(), LogError> {
        let Some(window) = self.store.window_without_id(topic).await? else { return Ok(()) };
        if window.backfill.is_none() && !self.start_over_if_replaced(&window).await? {
            self.advance_all(&[(window.id, self.log.topic(topic).await?)]).await?;
        }
        Ok(())
    }
}
