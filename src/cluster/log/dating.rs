//! Dates records from the log.

use std::time::Duration;

use super::Source;
use crate::dedup::Time;

/// Says when a record was written at the earliest, on the store's clock.
#[derive(Clone, Copy, Debug)]
pub struct Dating {
    pub now: Time,
    /// The same moment on the wall clock, which is the one that timestamps follow.
    pub wall_ms: i64,
    /// How far the user says that timestamps lag behind the writes.
    pub lookback: Duration,
    /// Known from the offset: the record came after a position that was saved then.
    pub not_before: Option<Time>,
}

impl Dating {
    pub fn new(source: &impl Source, lookback: Duration) -> Self {
        Self { now: source.now(), wall_ms: source.wall_ms(), lookback, not_before: None }
    }

    /// A timestamp in the future, or a missing one, says nothing.
    #[inline]
    pub fn date(&self, timestamp: i64) -> Option<Time> {
        let by_timestamp = (0..=self.wall_ms).contains(&timestamp).then(|| {
            let age_ms = self.wall_ms.abs_diff(timestamp).saturating_sub(self.lookback.as_millis() as u64);
            Time(self.now.0.saturating_sub(age_ms))
        });
        by_timestamp.max(self.not_before).map(|date| date.min(self.now))
    }

    /// The oldest timestamp that `date` puts inside a window.
    pub fn oldest_timestamp(&self, window: Duration) -> i64 {
        let reach = i64::try_from(window.saturating_add(self.lookback).as_millis()).unwrap_or(i64::MAX);
        self.wall_ms.saturating_sub(reach)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_date_is_the_latest_that_is_certain() {
        let plain = Dating { now: Time(1000), wall_ms: 5000, lookback: Duration::ZERO, not_before: None };
        let dates =
            |dating: Dating| [4900, 4000, 5001, -1].map(|stamp| dating.date(stamp).map(|date| date.0));
        assert_eq!(dates(plain), [Some(900), Some(0), None, None]);
        assert_eq!(dates(Dating { not_before: Some(Time(500)), ..plain }), [900, 500, 500, 500].map(Some));
        let lagging = Dating { lookback: Duration::from_millis(300), ..plain };
        assert_eq!(dates(lagging), [Some(1000), Some(300), None, None]);
        assert_eq!(lagging.oldest_timestamp(Duration::from_secs(1)), 3700);
    }
}
