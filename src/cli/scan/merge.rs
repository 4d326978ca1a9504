//! A topic's records in timestamp order, so that "the first copy" means the same on every run.
//!
//! Each partition keeps its own order. Pages are decoded on other threads, one ahead.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::ops::{Bound, Range, RangeBounds};

use indicatif::ProgressBar;
use tokio_util::task::AbortOnDropHandle;

use super::arguments::Plan;
use super::entry::Entry;
use super::{SEED, Source};
use crate::cluster::log::{Isolation, LogError, Reader, Unreadable, joined};
use crate::rules::Identifier;
use crate::wire::WireError;

/// The share of `--memory` that one page of every partition may take. A partition has two pages
/// and the entries of two more under way.
const PAGES_SHARE: usize = 32;

pub struct Merge {
    feeds: Vec<Feed>,
    /// Each feed that has entries left, by the timestamp of its next.
    order: BinaryHeap<Reverse<(i64, usize)>>,
    /// The feed whose entries were handed out last.
    current: Option<usize>,
    bar: ProgressBar,
    pub unreadable: Skipped,
}

#[derive(Default)]
pub struct Skipped {
    pub batches: u64,
    pub first_cause: Option<WireError>,
}

struct Feed {
    entries: Vec<Entry>,
    taken: usize,
    decoding: AbortOnDropHandle<Result<Option<Decoded>, LogError>>,
}

struct Decoder {
    reader: Reader,
    source: Source,
    partition: i32,
    times: (Bound<i64>, Bound<i64>),
}

struct Decoded {
    decoder: Decoder,
    entries: Vec<Entry>,
    unreadable: Vec<Unreadable>,
    offsets: u64,
}

impl Merge {
    pub async fn start(
        source: &Source,
        ranges: Vec<(i32, Range<i64>)>,
        plan: &Plan,
        bar: &ProgressBar,
    ) -> Result<Self, LogError> {
        let page_bytes = plan.memory_bytes / PAGES_SHARE / ranges.len().max(1);
        let (Source { log, topic, .. }, times) = (source, plan.times());
        let feed = |(partition, offsets)| {
            let reader =
                Reader::new(log, topic, partition, offsets, Isolation::Committed).with_page_bytes(page_bytes);
            let decoding = Decoder { reader, source: source.clone(), partition, times }.spawn();
            Feed { entries: Vec::new(), taken: 0, decoding }
        };
        let mut merge = Self {
            feeds: ranges.into_iter().map(feed).collect(),
            order: BinaryHeap::new(),
            current: None,
            bar: bar.clone(),
            unreadable: Skipped::default(),
        };
        for index in 0..merge.feeds.len() {
            merge.queue(index).await?;
        }
        Ok(merge)
    }

    /// The next entries that all come from one partition.
    pub async fn next_run(&mut self) -> Result<Option<&[Entry]>, LogError> {
        if let Some(index) = self.current.take() {
            self.queue(index).await?;
        }
        let Some(Reverse((_, index))) = self.order.pop() else { return Ok(None) };
        self.current = Some(index);
        let rival = self.order.peek().map(|next| next.0);
        let feed = &mut self.feeds[index];
        let rest = &feed.entries[feed.taken..];
        let len = rest
            .iter()
            .take_while(|entry| rival.is_none_or(|rival| (entry.timestamp, index) < rival))
            .count();
        feed.taken += len;
        Ok(Some(&rest[..len]))
    }

    /// Puts the feed in line, unless it has ended.
    async fn queue(&mut self, index: usize) -> Result<(), LogError> {
        let feed = &mut self.feeds[index];
        while feed.taken == feed.entries.len() {
            (feed.entries, feed.taken) = (Vec::new(), 0);
            let Some(decoded) = joined(&mut feed.decoding).await? else { return Ok(()) };
            feed.decoding = decoded.decoder.spawn();
            feed.entries = decoded.entries;
            self.unreadable.batches += decoded.unreadable.len() as u64;
            self.unreadable.first_cause =
                self.unreadable.first_cause.or(decoded.unreadable.first().map(|batch| batch.cause));
            self.bar.inc(decoded.offsets);
        }
        self.order.push(Reverse((feed.entries[feed.taken].timestamp, index)));
        Ok(())
    }
}

impl Decoder {
    fn spawn(self) -> AbortOnDropHandle<Result<Option<Decoded>, LogError>> {
        AbortOnDropHandle::new(tokio::spawn(self.decode_page()))
    }

    /// A scan serves no clients, so this may keep one of the runtime's threads busy.
    async fn decode_page(mut self) -> Result<Option<Decoded>, LogError> {
        let Some(page) = self.reader.next().await? else { return Ok(None) };
        let registry = self.source.registry.patient();
        let mut identifier = Identifier::new(&self.source.rule, &registry, self.partition, SEED);
        let mut entries = Vec::new();
        let unreadable = page.visit(|logged| {
            if self.times.contains(&logged.timestamp) {
                entries.push(Entry::new(self.partition, logged, identifier.identify(&logged.record)));
            }
        });
        registry.outcome()?;
        Ok(Some(Decoded { decoder: self, entries, unreadable, offsets: page.offset_count() }))
    }
}
