//! Reads the gaps in one partition's trail into the window.

use std::ops::Range;
use std::pin::pin;
use std::time::Duration;

use futures_util::TryStreamExt;

use super::{Gauge, Partition, count};
use crate::cluster::log::absorb::{Absorber, Copies};
use crate::cluster::log::dating::Dating;
use crate::cluster::log::{LogError, Sifted, Source};
use crate::dedup::trail::Track;
use crate::dedup::{Time, Trails, Window, Windows};

/// More gaps than this are read in one sweep with the proxy's own records between them, since each fetch
/// takes a round trip.
const FETCHED_APART_MAX: usize = 8;

pub struct Reading<'a, L, S> {
    pub source: &'a L,
    pub store: &'a S,
    pub window: &'a Window,
    pub gauge: &'a Gauge,
    pub index: i32,
    pub partition: &'a mut Partition,
    pub last_stable: i64,
    /// What this reading adds to the trail.
    pub seen: Track,
}

impl<L: Source, S: Windows + Trails> Reading<'_, L, S> {
    pub async fn read_to(&mut self, high_watermark: i64) -> Result<(), LogError> {
        let Some((from, looked_to)) = self.partition.read_to.zip(self.partition.looked_to) else {
            return Ok(());
        };
        let end = high_watermark.min(looked_to.offset);
        // Their transactions were open when they were first read. Only the trail knows how old they can be.
        let (waited_since, is_filling) = (self.track().first_gap().at, self.window.believed_from().is_some());
        if !is_filling {
            self.read_gaps(0..from.offset.min(self.last_stable), waited_since, Copies::None).await?;
        }

        // Under `observe` the proxy's own records may be among them, and would pass for their own copies.
        let may_be_own = !self.window.rule.enforces() && self.partition.unplaced.0 > 0;
        let copies = if may_be_own { Copies::None } else { Copies::Bypassed };
        let mut unread = from.offset..end;
        let may_be_markers =
            end == looked_to.offset && count(&self.gaps(unread.clone())) <= self.partition.markers.awaited();
        // Reading the last few shows which transactions have ended, and then the rest can be counted.
        if let Some(tail) = self.partition.markers.first_in_question().filter(|_| may_be_markers) {
            unread.end = tail.clamp(from.offset, end.max(from.offset));
            self.read_gaps(unread.end..end, from.at, copies).await?;
        }
        if may_be_markers && count(&self.gaps(unread.clone())) == self.partition.markers.ended() {
            self.seen.add(unread);
        } else {
            self.read_gaps(unread, from.at, copies).await?;
        }
        self.partition.finish(end, &mut self.seen);
        self.seen.read_to = if is_filling { 0 } else { self.partition.fetched_to };
        if is_filling || !self.gaps(0..looked_to.offset).is_empty() {
            self.seen.gaps_after = None;
        }
        Ok(())
    }

    fn track(&self) -> Track {
        self.store.track(self.window.id, self.index)
    }

    fn gaps(&self, within: Range<i64>) -> Vec<Range<i64>> {
        self.track().gaps(within).into_iter().flat_map(|gap| self.seen.gaps(gap)).collect()
    }

    /// All in `within` was written after `not_before`.
    async fn read_gaps(
        &mut self,
        within: Range<i64>,
        not_before: Time,
        copies: Copies,
    ) -> Result<(), LogError> {
        let mut spans = self.gaps(within);
        if let [first, .., last] = &spans[..]
            && spans.len() > FETCHED_APART_MAX
        {
            spans = Vec::from_iter(Some(first.start..last.end));
        }
        for span in spans {
            let (source, mut at) = (self.source, span.start);
            let mut pages = pin!(source.pages_around(self.index, span, self.last_stable));
            while let Some(page) = pages.try_next().await? {
                let offsets = at..at + page.offsets as i64;
                at = offsets.end;
                self.take(page, offsets, not_before, copies).await?;
            }
        }
        Ok(())
    }

    async fn take(
        &mut self,
        mut page: Sifted,
        offsets: Range<i64>,
        not_before: Time,
        copies: Copies,
    ) -> Result<(), LogError> {
        let (store, window, now) = (self.store, self.window, self.source.now());
        // Asked for only now, since answers have come in during the fetch.
        let own = self.track();
        let forgotten_below = window.forgotten_below(self.index, Some(not_before));
        page.records.retain(|seen| !own.has(seen.offset) && Some(seen.offset) >= forgotten_below);
        let dating = Dating { not_before: Some(not_before), ..Dating::new(self.source, Duration::ZERO) };
        let dating = forgotten_below.map(|_| dating);
        let mut absorber =
            Absorber { store, window, partition: self.index, dating, copies, latest: now, claimed: 0 };
        absorber.take(&page, now).await?;

        if self.partition.read_to.is_some_and(|read_to| offsets.start >= read_to.offset) {
            let others = (page.records.len() as u64).saturating_sub(absorber.claimed);
            let unplaced = others.min(self.partition.unplaced.0);
            self.partition.unplaced.0 -= unplaced;
            self.gauge.add(0, others - unplaced, now);
            for marker in page.markers.iter().filter(|marker| !own.has(marker.offset)) {
                self.partition.markers.found(marker.producer_id, marker.offset);
            }
        }
        // Records of transactions that may be open stay a gap, and are read again once those have ended.
        let mut open = page.records.iter().filter(|seen| !seen.committed).map(|seen| seen.offset);
        let open = open
            .next()
            .map_or(offsets.end..offsets.end, |first| first..open.next_back().unwrap_or(first) + 1);
        self.seen.add(offsets.start..open.start);
        self.seen.add(open.end..offsets.end);
        self.partition.fetched_to = self.partition.fetched_to.max(offsets.end);
        Ok(())
    }
}
