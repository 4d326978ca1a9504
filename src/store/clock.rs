//! The one place where the time of decisions is read.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Instant, SystemTime, UNIX_EPOCH};

use crate::dedup::Time;

/// Starts at the wall clock's time and then runs monotonically. Clones share one timeline.
#[derive(Clone, Debug)]
pub struct Clock {
    started: Instant,
    origin_ms: Arc<AtomicU64>,
}

impl Clock {
    pub fn start() -> Self {
        let wall = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        Self { started: Instant::now(), origin_ms: Arc::new(AtomicU64::new((Time(0) + wall).0)) }
    }

    pub fn now(&self) -> Time {
        Time(self.origin_ms.load(Ordering::Relaxed)) + self.started.elapsed()
    }

    /// Adopts a shared store's time, so that replicas agree.
    pub fn set(&self, now: Time) {
        self.origin_ms.store((now - self.started.elapsed()).0, Ordering::Relaxed);
    }
}
