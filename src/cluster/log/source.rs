//! One topic's log, as a backfill, a follower and looking up a write need it. The simulation has its own.
#![cfg_attr(
    feature = "internals",
    expect(async_fn_in_trait, reason = "only used with concrete sources, whose futures are Send")
)]

use std::ops::Range;
use std::time::Duration;

use futures_util::Stream;

use super::access::Offsets;
use super::{At, Isolation, LogError};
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
    /// The offset and producer id of each marker that ends a transaction.
    pub markers: Vec<(i64, i64)>,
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
    /// False past the last stable offset, where nobody knows yet whether a transaction will commit.
    pub committed: bool,
    /// Its last header is the one that the action `tag` adds.
    pub is_tagged: bool,
    pub record: Identified,
}
