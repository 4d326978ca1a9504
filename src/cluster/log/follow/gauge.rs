//! How far behind a topic's follower is, and how much of the topic bypasses the proxy.

use std::time::Duration;

use parking_lot::Mutex;

use super::LOOK_EVERY;
use crate::dedup::Time;
use crate::dedup::trail::Following;

/// A record weighs half as much in the share after this long.
const HALF_LIFE: Duration = Duration::from_secs(60);
/// A second between looks, and two to read what they find.
const LAG_TOLERATED: Duration = Duration::from_secs(3);
/// For so long after a record has bypassed the proxy, more are expected.
const BYPASS_EXPECTED_FOR: Duration = Duration::from_secs(600);

/// It can be read while the follower is at work.
pub struct Gauge(Mutex<Readings>);

#[derive(Default)]
struct Readings {
    read_at: Time,
    own: f64,
    bypassed: f64,
    weighed_at: Time,
    bypassed_at: Option<Time>,
    /// When a reading began of records that may have bypassed the proxy, if none has succeeded since.
    unread_since: Option<Time>,
    /// Since `take_bypassed`.
    uncounted: u64,
}

impl Gauge {
    pub(super) fn new(read_at: Time) -> Self {
        Self(Mutex::new(Readings { read_at, ..Readings::default() }))
    }

    pub(super) fn add(&self, own: u64, bypassed: u64, now: Time) {
        let readings = &mut *self.0.lock();
        let weight = 0.5f64.powf(now.since(readings.weighed_at).div_duration_f64(HALF_LIFE));
        // A topic that falls silent keeps its share.
        if own + bypassed > 0 {
            readings.own = readings.own * weight + own as f64;
            readings.bypassed = readings.bypassed * weight + bypassed as f64;
            readings.weighed_at = now;
        }
        readings.uncounted += bypassed;
        readings.bypassed_at = readings.bypassed_at.max((bypassed > 0).then_some(now));
    }

    pub(super) fn set_read_at(&self, at: Time) {
        self.0.lock().read_at = at;
    }

    /// The records that have bypassed the proxy since the last call.
    pub fn take_bypassed(&self) -> u64 {
        std::mem::take(&mut self.0.lock().uncounted)
    }

    pub fn following(&self) -> Following {
        let Readings { read_at, own, bypassed, .. } = *self.0.lock();
        Following { read_at, bypass_share: bypassed / (own + bypassed).max(1.0) }
    }

    pub(super) fn begin_reading(&self, now: Time) {
        self.0.lock().unread_since.get_or_insert(now);
    }

    pub(super) fn end_reading(&self) {
        self.0.lock().unread_since = None;
    }

    /// Whether tombstones that others wrote seconds ago are likely to be unread. A lag alone does not say so: it
    /// comes with every broker that dies. `was_behind` may be an earlier follower's word.
    pub fn is_behind(&self, was_behind: bool, now: Time) -> bool {
        let Readings { read_at, bypassed_at, unread_since, .. } = *self.0.lock();
        let is_expected = was_behind || bypassed_at.is_some_and(|at| read_at < at + BYPASS_EXPECTED_FOR);
        (is_expected && now.since(read_at) > LAG_TOLERATED)
            || unread_since.is_some_and(|since| now.since(since) > LAG_TOLERATED - LOOK_EVERY)
    }
}
