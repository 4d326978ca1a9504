//! Turns a partition's records into what they mean for a window, and dates them.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use super::{Isolation, Log, LogError, Page, Reader, Topic, joined};
use crate::dedup::Time;
use crate::rules::{Identifier, OldIdentified, Rule};
use crate::wire::WireError;

#[derive(Clone)]
pub struct Sieve {
    pub log: Arc<Log>,
    pub topic: Arc<Topic>,
    pub partition: i32,
    pub rule: Arc<Rule>,
    pub seed: u64,
}

/// What a page says about identities, in order.
pub struct Sifted {
    /// Each with its record's timestamp.
    pub words: Vec<(OldIdentified, i64)>,
    pub offsets: u64,
    pub unreadable: Option<WireError>,
    /// A batch that could not be read may hold tombstones, so nothing before this page counts.
    pub voids_earlier: bool,
}

impl Sieve {
    /// Past the last stable offset nobody knows yet what will commit, so `Uncommitted` takes a
    /// transaction's tombstones and none of its identities.
    pub async fn sift(
        &self,
        offsets: Range<i64>,
        isolation: Isolation,
        mut take: impl FnMut(Sifted),
    ) -> Result<(), LogError> {
        let mut reader = Reader::new(&self.log, &self.topic, self.partition, offsets, isolation);
        while let Some(page) = reader.next().await? {
            let sieve = self.clone();
            take(joined(tokio::task::spawn_blocking(move || sieve.sift_page(&page, isolation))).await);
        }
        Ok(())
    }

    fn sift_page(&self, page: &Page, isolation: Isolation) -> Sifted {
        let mut identifier = Identifier::new(&self.rule, self.partition, self.seed);
        let mut words = Vec::new();
        let unreadable = page.visit(|logged| match identifier.old_identify(&logged.record) {
            OldIdentified::Nothing => {}
            OldIdentified::Identity(_) if logged.transactional && isolation == Isolation::Uncommitted => {}
            word => words.push((word, logged.timestamp)),
        });
        let voids_earlier = !unreadable.is_empty() && self.rule.identity.is_key();
        if voids_earlier {
            words.retain(|(word, _)| matches!(word, OldIdentified::Tombstone(_)));
        }
        let unreadable = unreadable.first().map(|batch| batch.cause);
        Sifted { words, offsets: page.offset_count(), unreadable, voids_earlier }
    }
}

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
    pub fn new(now: Time, lookback: Duration) -> Self {
        let wall = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        Self { now, wall_ms: wall.as_millis() as i64, lookback, not_before: None }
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
