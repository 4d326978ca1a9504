//! One topic's log, as a backfill, a follower and looking up a write need it. The simulation has its own.
#![cfg_attr(
    feature = "internals",
    expect(async_fn_in_trait, reason = "only used with concrete sources, whose futures are Send")
)]

use std::ops::Range;
use std::time::Duration;

use foldhash::HashMap;
use futures_util::{Stream, StreamExt};

use super::access::Offsets;
use super::{At, Isolation, LogError, Marker};
use crate::dedup::{Position, Positions, Time};
use crate::rules::Identified;
use crate::wire::WireError;

pub trait Source {
    fn now(&self) -> Time;

    /// The same moment on the wall clock, which is the one that timestamps follow.
    fn wall_ms(&self) -> i64;

    async fn pause(&self, span: Duration);

    async fn offsets(&self, at: At) -> Result<Offsets, LogError>;

    async fn offset(&self, partition: i32, at: At) -> Result<Option<i64>, LogError>;

    /// In order, and as the topic's rule sees them.
    fn pages(
        &self,
        partition: i32,
        offsets: Range<i64>,
        isolation: Isolation,
    ) -> impl Stream<Item = Result<Sifted, LogError>>;

    /// Without what was aborted below `last_stable`, and with the records of open transactions from there on.
    fn pages_around(
        &self,
        partition: i32,
        offsets: Range<i64>,
        last_stable: i64,
    ) -> impl Stream<Item = Result<Sifted, LogError>> {
        let stable = last_stable.min(offsets.end).max(offsets.start);
        let committed = self.pages(partition, offsets.start..stable, Isolation::Committed);
        committed.chain(self.pages(partition, stable..offsets.end, Isolation::Uncommitted))
    }
}

/// Where the partitions ended at `now`. One whose end is not replicated is left out: what lies beyond its
/// high watermark is older than `now`, and its end may yet be truncated.
pub fn positions(leader_ends: &Offsets, high_watermarks: &Offsets, now: Time) -> Positions {
    let ends = leader_ends.iter().filter(|&(partition, end)| high_watermarks.get(partition) >= Some(end));
    ends.map(|(&partition, &offset)| (partition, Position { offset, at: now })).collect()
}

/// The records of a run of offsets.
#[derive(Debug, Default)]
pub struct Sifted {
    pub records: Vec<Seen>,
    pub markers: Vec<Marker>,
    pub offsets: u64,
    /// Why a batch among them was left out.
    pub unreadable: Option<WireError>,
}

#[derive(Clone, Copy, Debug)]
pub struct Seen {
    pub offset: i64,
    pub timestamp: i64,
    /// The producer's id and epoch, if it is idempotent.
    pub producer: Option<(i64, i16)>,
    /// False for a transaction's record past the last stable offset, unless its page has the commit too.
    pub committed: bool,
    /// Its last header is the one that the action `tag` adds.
    pub is_tagged: bool,
    pub record: Identified,
}

impl Sifted {
    /// One open transaction holds the last stable offset back, while those behind it go on committing.
    #[must_use]
    pub fn with_commits_noted(mut self) -> Self {
        // A batch that was left out may be an abort.
        if self.unreadable.is_some() {
            return self;
        }
        let (mut markers, mut next_commits) = (self.markers.iter().rev().peekable(), HashMap::default());
        for seen in self.records.iter_mut().rev().filter(|seen| !seen.committed) {
            while let Some(marker) = markers.next_if(|marker| marker.offset > seen.offset) {
                next_commits.insert(marker.producer_id, marker.commits);
            }
            seen.committed = seen.producer.is_some_and(|(id, _)| next_commits.get(&id) == Some(&true));
        }
        self
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_is_committed_if_its_producers_next_marker_says_so() {
        let committed = |unreadable| {
            let record = Identified { identity: None, key: None, tombstone: false, fault: None };
            let records = [(0, 1), (1, 2), (3, 2), (5, 2), (7, 2)].map(|(offset, id)| {
                let producer = Some((id, 0));
                Seen { offset, timestamp: 0, producer, committed: false, is_tagged: false, record }
            });
            let markers = [(2, false), (4, true), (6, false)];
            let markers = markers.map(|(offset, commits)| Marker { offset, producer_id: 2, commits });
            let page = Sifted { records: records.into(), markers: markers.into(), offsets: 8, unreadable };
            let records = page.with_commits_noted().records;
            records.iter().filter(|seen| seen.committed).map(|seen| seen.offset).collect::<Vec<_>>()
        };
        assert_eq!(committed(None), [3]);
        assert_eq!(committed(Some(WireError::Invalid("its checksum is wrong"))), [0; 0]);
    }
}
