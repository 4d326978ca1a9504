//! The bytes that all connections together may buffer.
//!
//! While there is plenty, connections read freely and are charged for what has arrived. Once it is
//! tight, a connection reads only after setting aside the rest of its frame. Free reading stops early
//! enough to leave room for the largest frame, so half-read frames can never block each other for good.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::time::Duration;

use crate::dedup::Time;

/// Responses free what their requests hold, so small ones never wait.
const SMALL_RESPONSE_BYTES: usize = 4 << 10;

#[derive(Debug)]
pub struct Budget {
    limit: usize,
    /// Kept back from large frames, for small ones and for responses.
    margin: usize,
    tight_from: usize,
    used: AtomicUsize,
    last_denial_ms: AtomicU64,
}

/// Who asks for room. Earlier ones get room that later ones may not take.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standing {
    Response,
    /// A client that has logged in and been answered.
    Established,
    Newcomer,
}

/// One connection's part, given back when dropped.
#[derive(Debug)]
pub struct Share {
    budget: Arc<Budget>,
    bytes: usize,
}

impl Budget {
    pub fn new(limit: usize, frame_bytes_max: usize) -> Arc<Self> {
        let margin = limit / 8;
        let tight_from = limit.saturating_sub(frame_bytes_max + margin);
        Arc::new(Self { limit, margin, tight_from, used: 0.into(), last_denial_ms: 0.into() })
    }

    pub fn share(self: &Arc<Self>) -> Share {
        Share { budget: self.clone(), bytes: 0 }
    }

    pub fn used(&self) -> usize {
        self.used.load(Relaxed)
    }

    pub fn has_plenty_for(&self, bytes: usize) -> bool {
        self.used() + bytes <= self.tight_from
    }

    /// Whether some connection is waiting for room.
    pub fn is_contended(&self, now: Time) -> bool {
        now.since(Time(self.last_denial_ms.load(Relaxed))) < Duration::from_secs(1)
    }
}

impl Share {
    pub fn set(&mut self, bytes: usize) {
        if bytes != self.bytes {
            self.budget.used.fetch_add(bytes.wrapping_sub(self.bytes), Relaxed);
            self.bytes = bytes;
        }
    }

    pub fn try_add(&mut self, bytes: usize, standing: Standing, now: Time) -> bool {
        let Budget { limit, margin, used, last_denial_ms, .. } = &*self.budget;
        let ceiling = match standing {
            Standing::Response if bytes <= SMALL_RESPONSE_BYTES => usize::MAX,
            Standing::Response => *limit,
            Standing::Established => limit - margin / 4,
            Standing::Newcomer => limit - margin / 4 - bytes.saturating_mul(8).min(margin / 2),
        };
        let granted =
            used.fetch_update(Relaxed, Relaxed, |used| Some(used + bytes).filter(|&sum| sum <= ceiling));
        match granted {
            Ok(_) => self.bytes += bytes,
            Err(_) => last_denial_ms.store(now.0, Relaxed),
        }
        granted.is_ok()
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.set(0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: usize = 1 << 20;
    const NOW: Time = Time(10_000);

    #[test]
    fn free_reading_leaves_room_for_the_largest_frame() {
        let budget = Budget::new(256 * MIB, 100 * MIB);
        let mut half_read = budget.share();
        while budget.has_plenty_for(4096) {
            half_read.set(budget.used() + 4096);
        }
        assert!(budget.share().try_add(100 * MIB, Standing::Newcomer, NOW));
        assert!(!budget.is_contended(NOW));
        drop(half_read);
        assert_eq!(budget.used(), 0);
    }

    #[test]
    fn each_standing_finds_room_that_lower_ones_cannot_take() {
        let budget = Budget::new(256 * MIB, 100 * MIB);
        let mut share = budget.share();
        let mut fill = |bytes, standing| (0..).take_while(|_| share.try_add(bytes, standing, NOW)).count();
        assert!(fill(MIB, Standing::Newcomer) > 200);
        assert!(fill(16 << 10, Standing::Newcomer) > 100);
        assert!(fill(MIB, Standing::Response) > 4);
        assert!(budget.used() <= 256 * MIB);
        assert!(budget.is_contended(NOW) && !budget.is_contended(NOW + Duration::from_secs(1)));
        assert!(share.try_add(100, Standing::Response, NOW));

        share.set(0);
        while share.try_add(MIB, Standing::Newcomer, NOW) {}
        assert!(share.try_add(MIB, Standing::Established, NOW));
    }
}
