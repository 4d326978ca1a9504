//! One window's follower, and whether its topic can be read.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use crate::cluster::log::follow::{Follower, Gauge};
use crate::cluster::log::{LogError, Topic};

/// So long a trail is kept, and access tried often. A broker that has just started may not know a topic yet,
/// and a login or an ACL may be put right.
const TRAIL_KEPT_FOR: Duration = Duration::from_secs(600);
const RETRY_SOON_EVERY: Duration = Duration::from_secs(5);
const RETRY_LATER_EVERY: Duration = Duration::from_secs(60);

pub struct Followed {
    /// `None` while it reads.
    pub follower: Option<Follower>,
    pub gauge: Arc<Gauge>,
    /// `None` until it is described, and from a refusal until it is described again.
    pub topic: Option<Arc<Topic>>,
    /// The first and the latest time that the topic was missing or denied, since it was last read.
    refused: Option<(Instant, Instant)>,
}

impl Followed {
    pub fn new(follower: Follower) -> Self {
        Self { gauge: follower.gauge(), follower: Some(follower), topic: None, refused: None }
    }

    /// Returns false if the error is of the kind that fresh Metadata mends.
    pub fn note_refusal(&mut self, error: &LogError) -> bool {
        let is_refusal =
            error.is_lack_of_access() || matches!(error, LogError::Missing(_) | LogError::Replaced(_));
        if is_refusal {
            self.refuse();
        }
        is_refusal
    }

    pub fn refuse(&mut self) {
        let now = Instant::now();
        (self.topic, self.refused) = (None, Some((self.refused.map_or(now, |(first, _)| first), now)));
    }

    /// All that was to be read has been.
    pub fn note_success(&mut self) {
        self.refused = None;
    }

    /// Whether its topic is to be described in this round, if any is.
    pub fn may_ask(&self) -> bool {
        let pause = if self.keeps_trail() { RETRY_SOON_EVERY } else { RETRY_LATER_EVERY };
        self.topic.is_some() || self.refused.is_none_or(|(_, latest)| latest.elapsed() >= pause)
    }

    /// If not, the proxy behaves as if it did not follow the log.
    pub fn can_read(&self) -> bool {
        self.refused.is_none()
    }

    pub fn keeps_trail(&self) -> bool {
        self.refused.is_none_or(|(first, _)| first.elapsed() < TRAIL_KEPT_FOR)
    }
}
