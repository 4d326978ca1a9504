//! Which offsets of a topic its window has seen: the proxy's own writes, and what was read from the log.
//! Whatever lies between them or beyond them is another producer's, or a transaction's marker.

use std::collections::BTreeMap;
use std::ops::Range;

use super::{Position, Positions, Serial, Time};

/// For one partition. A run that is left out is read from the log like another producer's.
const RUNS_MAX: usize = 16_384;
/// For one window. The marker of one that is left out is fetched.
const TRANSACTIONS_MAX: usize = 65_536;

/// Trails only ever merge, in any order and any number of times.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Trail {
    pub tracks: BTreeMap<i32, Track>,
}

/// One partition's part of a trail.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Track {
    /// Ascending, and with gaps between them.
    pub runs: Vec<Range<i64>>,
    /// All that is not among them was written after this. `None` until the log has been looked at.
    pub gaps_after: Option<Time>,
    /// The log has been read once up to here. The gaps before it had records of open transactions.
    pub read_to: i64,
    /// A leader epoch, and how far the track reached before it ended.
    pub epoch_end: Option<(i32, i64)>,
}

/// A batch that the proxy has written.
#[derive(Clone, Copy, Debug)]
pub struct OwnWrite {
    pub partition: i32,
    pub count: u32,
    /// `None` if the broker gave none, or may yet give those offsets to other records.
    pub base_offset: Option<i64>,
    /// The producer's id, and the transaction if the proxy can tell it from the producer's others.
    pub transaction: Option<(i64, Serial)>,
}

/// What the proxy has written to a window's topic since the log's follower last asked. Losing it costs
/// only fetches and exact counts.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct OwnWrites {
    pub records: u64,
    /// How many of them have no known offsets, by partition.
    pub unplaced: BTreeMap<i32, u64>,
    /// From the first offset of each transaction to its last, by partition, producer id and serial.
    pub transactions: BTreeMap<(i32, i64, Serial), Range<i64>>,
}

/// What following a topic's log has found, for `status`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Following {
    /// All that was committed before this is in the window.
    pub read_at: Time,
    /// Of the records lately written to the topic, the part that did not come through a proxy.
    pub bypass_share: f64,
}

impl Trail {
    /// The trail of a window that has all of the log up to these positions.
    pub fn up_to(positions: &Positions) -> Self {
        let mut trail = Self::default();
        positions.iter().for_each(|(&partition, &position)| trail.track(partition).add_up_to(position));
        trail
    }

    /// If not, its gaps mean nothing: nobody has said where the window's knowledge of the log ends.
    pub fn is_followed(&self) -> bool {
        self.tracks.values().any(|track| track.gaps_after.is_some())
    }

    /// What makes this a followed trail, if it has only the proxy's own writes so far. What lies before
    /// those and before `ends` is left unread.
    pub fn beginning(&self, mut ends: Positions) -> Self {
        for (partition, end) in &mut ends {
            let first_own = self.tracks.get(partition).and_then(|track| track.runs.first());
            if let Some(run) = first_own.filter(|run| run.start < end.offset) {
                *end = Position { offset: run.start, at: Time(0) };
            }
        }
        Self::up_to(&ends)
    }

    pub fn track(&mut self, partition: i32) -> &mut Track {
        self.tracks.entry(partition).or_default()
    }

    pub fn merge(&mut self, other: &Self) {
        for (&partition, other) in &other.tracks {
            let track = self.track(partition);
            other.runs.iter().for_each(|run| track.add(run.clone()));
            track.gaps_after = track.gaps_after.max(other.gaps_after);
            track.read_to = track.read_to.max(other.read_to);
            track.epoch_end = track.epoch_end.max(other.epoch_end);
        }
    }

    /// The tracks of `other` that have more to add than a later time, which is not worth saving.
    pub fn news_in(&self, other: &Self) -> Self {
        let is_news = |partition, other: &Track| {
            self.tracks.get(partition).is_none_or(|track| {
                other.runs.iter().any(|run| !track.gaps(run.clone()).is_empty())
                    || track.epoch_end < other.epoch_end
                    || (track.gaps_after.is_none() && other.gaps_after.is_some())
            })
        };
        let tracks = other.tracks.iter().filter(|(partition, other)| is_news(*partition, other));
        Self { tracks: tracks.map(|(&partition, track)| (partition, track.clone())).collect() }
    }

    /// Takes each position back to its partition's first gap. The proxy's own writes move positions
    /// past what others wrote before them.
    pub fn hold_back(&self, positions: &mut Positions) {
        if !self.is_followed() {
            return;
        }
        for (partition, position) in positions {
            let first_gap = self.tracks.get(partition).unwrap_or(&Track::default()).first_gap();
            if first_gap.offset < position.offset {
                *position = first_gap;
            }
        }
    }
}

impl Track {
    #[inline]
    pub fn add(&mut self, run: Range<i64>) {
        if run.is_empty() {
            return;
        }
        let first = self.runs.partition_point(|other| other.end < run.start);
        let after = self.runs.partition_point(|other| other.start <= run.end);
        if first < after {
            self.runs[first] = run.start.min(self.runs[first].start)..run.end.max(self.runs[after - 1].end);
            self.runs.drain(first + 1..after);
        } else if self.runs.len() < RUNS_MAX || run.start == 0 {
            self.runs.insert(first, run);
        }
    }

    pub fn add_up_to(&mut self, position: Position) {
        self.add(0..position.offset);
        self.read_to = self.read_to.max(position.offset);
        self.gaps_after = self.gaps_after.max(Some(position.at));
    }

    pub fn has(&self, offset: i64) -> bool {
        self.runs
            .get(self.runs.partition_point(|run| run.end <= offset))
            .is_some_and(|run| run.start <= offset)
    }

    /// The window may have records up to here, also from among those of open transactions.
    pub fn end(&self) -> i64 {
        self.runs.last().map_or(0, |last| last.end).max(self.read_to)
    }

    pub fn first_gap(&self) -> Position {
        let offset = self.runs.first().filter(|first| first.start == 0).map_or(0, |first| first.end);
        Position { offset, at: self.gaps_after.unwrap_or_default() }
    }

    pub fn gaps(&self, within: Range<i64>) -> Vec<Range<i64>> {
        let (mut gaps, mut from) = (Vec::new(), within.start);
        let runs = &self.runs[self.runs.partition_point(|run| run.end <= within.start)..];
        for run in runs.iter().take_while(|run| run.start < within.end) {
            gaps.extend((from < run.start).then_some(from..run.start));
            from = run.end;
        }
        gaps.extend((from < within.end).then_some(from..within.end));
        gaps
    }
}

impl OwnWrite {
    pub fn offsets(&self) -> Option<Range<i64>> {
        self.base_offset.map(|base| base..base.saturating_add(self.count.into()))
    }
}

impl OwnWrites {
    #[inline]
    pub fn add(&mut self, write: &OwnWrite) {
        self.records += u64::from(write.count);
        match (write.offsets(), write.transaction) {
            (None, _) => *self.unplaced.entry(write.partition).or_default() += u64::from(write.count),
            (Some(run), Some((producer_id, serial))) => {
                self.add_to_transaction((write.partition, producer_id, serial), run);
            }
            (Some(_), None) => {}
        }
    }

    pub fn merge(&mut self, other: Self) {
        self.records += other.records;
        other.unplaced.into_iter().for_each(|(at, count)| *self.unplaced.entry(at).or_default() += count);
        other.transactions.into_iter().for_each(|(name, run)| self.add_to_transaction(name, run));
    }

    fn add_to_transaction(&mut self, name: (i32, i64, Serial), run: Range<i64>) {
        if let Some(span) = self.transactions.get_mut(&name) {
            *span = span.start.min(run.start)..span.end.max(run.end);
        } else if self.transactions.len() < TRANSACTIONS_MAX {
            self.transactions.insert(name, run);
        }
    }
}
