//! Follows one topic's log, and teaches its window what other producers write.
//!
//! A round begins with a look at where the partitions end. Once the proxy's own writes below those ends
//! have had time to reach the trail, `review` finds what is left, and `read` fetches that. A record of
//! the proxy's own that is read all the same passes for a second copy, which costs its key some drops,
//! unless its producer id and epoch give it away.

mod gauge;
mod markers;
mod read;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::sync::Semaphore;

pub use self::gauge::Gauge;
use self::markers::Markers;
use self::read::Reading;
use super::access::Offsets;
use super::{LogError, Source};
use crate::dedup::trail::{Track, Trail};
use crate::dedup::{Position, Time, Trails, Window, Windows};

pub const LOOK_EVERY: Duration = Duration::from_secs(1);
/// Between a look and its review: for the broker's answers to arrive, and for replicas to share them.
pub const ANSWERS_AWAITED_FOR: Duration = Duration::from_millis(400);
/// A write without offsets that has not shown in the log after this long never will.
const UNPLACED_EXPECTED_FOR: Duration = Duration::from_secs(30);

pub struct Follower {
    partitions: BTreeMap<i32, Partition>,
    gauge: Arc<Gauge>,
    /// A backfill is reading what came before this follower's first look.
    is_beside_backfill: bool,
}

#[derive(Default)]
struct Partition {
    /// All below this has been read once. The gaps that are left there had records of open transactions.
    read_to: Option<Position>,
    /// The end of the latest look that was reviewed.
    looked_to: Option<Position>,
    /// How far this follower has fetched.
    fetched_to: i64,
    markers: Markers,
    /// How many of the proxy's own records are expected at unknown offsets, and since when the latest.
    unplaced: (u64, Time),
}

/// Where a topic's partitions ended. Those that could not be asked are left out.
#[derive(Debug, Default)]
pub struct Look {
    /// Before anything was asked.
    pub at: Time,
    pub partitions: i32,
    /// Of the partitions that `awaits_markers` named, and asked for before the ends.
    pub last_stable: Offsets,
    pub leader_ends: Offsets,
}

/// How far the partitions that a review named can be read.
#[derive(Debug, Default)]
pub struct Readable {
    pub last_stable: Offsets,
    pub high_watermarks: Offsets,
}

impl Follower {
    /// It goes on from where a backfill or an earlier follower has left the trail.
    pub fn new(trail: &Trail, now: Time) -> Self {
        let read_at = trail
            .tracks
            .values()
            .filter_map(|track| track.gaps_after)
            .filter(|&at| at > Time(0))
            .min()
            .unwrap_or(now);
        Self { partitions: BTreeMap::new(), gauge: Arc::new(Gauge::new(read_at)), is_beside_backfill: false }
    }

    pub fn gauge(&self) -> Arc<Gauge> {
        self.gauge.clone()
    }

    /// Takes in what the proxy has written. Returns the partitions that await markers of its transactions.
    pub fn awaits_markers(&mut self, store: &impl Trails, window: &Window, now: Time) -> Vec<i32> {
        let own = store.take_own_writes(window.id);
        self.gauge.add(own.records, 0, now);
        for (index, count) in own.unplaced {
            let unplaced = &mut self.partitions.entry(index).or_default().unplaced;
            *unplaced = (unplaced.0 + count, now);
        }
        for ((index, producer_id, serial), offsets) in own.transactions {
            let partition = self.partitions.entry(index).or_default();
            partition.markers.expect((producer_id, serial), offsets);
        }
        let awaiting = self.partitions.iter().filter(|(_, partition)| partition.markers.awaited() > 0);
        awaiting.map(|(&index, _)| index).collect()
    }

    /// Puts on the trail what needs no reading. Returns the partitions that do.
    pub fn review(&mut self, store: &impl Trails, window: &Window, look: &Look) -> Vec<i32> {
        self.awaits_markers(store, window, look.at);
        let mut trail = store.trail(window.id);
        let is_filling = window.believed_from().is_some();
        if std::mem::replace(&mut self.is_beside_backfill, is_filling) && !is_filling {
            // The backfill may have ended before that first look.
            self.partitions.values_mut().for_each(|partition| partition.read_to = None);
        }
        if !trail.is_followed() && !is_filling {
            if look.leader_ends.len() < look.partitions as usize {
                return Vec::new();
            }
            let end = |(&index, &offset)| (index, Position { offset, at: look.at });
            let start = trail.beginning(look.leader_ends.iter().map(end).collect());
            store.extend_trail(window.id, &start);
            trail.merge(&start);
        }
        let (mut seen, mut unread) = (Trail::default(), Vec::new());
        for (&index, &offset) in &look.leader_ends {
            let (partition, track) = (self.partitions.entry(index).or_default(), trail.track(index));
            let end = Position { offset, at: look.at };
            let read_to = partition.begin(track, end, look.last_stable.get(&index), is_filling);
            let unseen = count(&track.gaps(read_to..offset)) - partition.markers.ended();
            // A rule that only counts leaves `acks=0` as it is, so those writes have no offsets.
            let unplaced = if window.rule.enforces() { 0 } else { partition.unplaced.0 as i64 };
            let is_all_own = (0..=unplaced).contains(&unseen) || track.gaps(read_to..offset).is_empty();
            if is_all_own {
                partition.unplaced.0 -= unseen.max(0) as u64;
                partition.finish(offset, seen.track(index));
                seen.track(index).add(read_to..offset);
            }
            let has_gaps = !track.gaps(0..if is_all_own { read_to } else { offset }).is_empty();
            if has_gaps || is_filling {
                seen.track(index).gaps_after = None;
            }
            unread.extend((if is_filling { !is_all_own } else { has_gaps }).then_some(index));
        }
        if unread.is_empty() && look.leader_ends.len() == look.partitions as usize {
            self.gauge.end_reading();
        }
        store.extend_trail(window.id, &seen);
        self.note_lag(look.partitions);
        unread
    }

    /// Reads what the review has left. Returns what is to go on the trail once the store has saved what
    /// was learnt, also if there is an error. A partition is read while it holds one of `turns`.
    pub async fn read<S: Windows + Trails>(
        &mut self,
        (source, store): (&impl Source, &S),
        window: &Window,
        (readable, turns): (&Readable, &Semaphore),
    ) -> (Trail, Result<(), LogError>) {
        let (gauge, mut readings) = (&*self.gauge, Vec::new());
        for (&index, partition) in &mut self.partitions {
            let limits = readable.last_stable.get(&index).zip(readable.high_watermarks.get(&index));
            let Some((&last_stable, &high_watermark)) = limits else { continue };
            if partition.has_unread(&store.track(window.id, index), high_watermark) {
                gauge.begin_reading(source.now());
            }
            readings.push(async move {
                let _turn = turns.acquire().await;
                let seen = Track::default();
                let mut reading =
                    Reading { source, store, window, gauge, index, partition, last_stable, seen };
                let outcome = reading.read_to(high_watermark).await;
                ((index, reading.seen), outcome)
            });
        }
        let (tracks, outcomes): (_, Vec<_>) = join_all(readings).await.into_iter().unzip();
        self.note_lag(self.partitions.len() as i32);
        let outcome = outcomes.into_iter().collect::<Result<(), _>>().inspect(|()| self.gauge.end_reading());
        (Trail { tracks }, outcome)
    }

    /// A partition that has never had a look, or that is new and unread, leaves the lag to grow.
    fn note_lag(&self, partitions: i32) {
        let read_at = |index| Some(self.partitions.get(&index)?.read_to?.at).filter(|&at| at > Time(0));
        if let Some(Some(at)) = (0..partitions).map(read_at).min() {
            self.gauge.set_read_at(at);
        }
    }
}

impl Partition {
    /// Returns the offset from which nothing has been read.
    fn begin(&mut self, track: &Track, end: Position, last_stable: Option<&i64>, is_filling: bool) -> i64 {
        if is_filling && self.read_to.is_none() {
            self.read_to = Some(end);
            self.markers.skip_read(end.offset, false);
        }
        // A backfill, or another replica, may have read on.
        let (first_gap, read_to) = (track.first_gap(), self.read_to.get_or_insert(track.first_gap()));
        *read_to = Position {
            offset: read_to.offset.max(first_gap.offset).max(track.read_to),
            at: read_to.at.max(first_gap.at),
        };
        self.looked_to = Some(end);
        self.markers.skip_read(track.read_to, track.read_to <= self.fetched_to);
        self.fetched_to = self.fetched_to.max(track.read_to);
        self.markers.look(last_stable.copied(), end.offset);
        if end.at.since(self.unplaced.1) > UNPLACED_EXPECTED_FOR {
            self.unplaced.0 = 0;
        }
        read_to.offset
    }

    fn has_unread(&self, track: &Track, high_watermark: i64) -> bool {
        let unread =
            self.read_to.zip(self.looked_to).map(|(from, to)| from.offset..to.offset.min(high_watermark));
        unread.is_some_and(|unread| !track.gaps(unread).is_empty())
    }

    /// All below `offset` has now been read once, or needs no reading.
    fn finish(&mut self, offset: i64, seen: &mut Track) {
        let (Some(read_to), Some(looked_to)) = (&mut self.read_to, self.looked_to) else { return };
        read_to.offset = read_to.offset.max(offset);
        if offset >= looked_to.offset {
            read_to.at = looked_to.at;
            seen.gaps_after = Some(looked_to.at);
        }
        self.markers.retire_ended();
    }
}

fn count(gaps: &[Range<i64>]) -> i64 {
    gaps.iter().map(|gap| gap.end - gap.start).sum()
}
