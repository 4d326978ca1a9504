//! Fills one window's gap from the log.
//!
//! What the store learns justifies drops at once. So each partition is read backwards, a chunk at a
//! time, and an identity is learnt only when every tombstone that follows it has been.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::sync::Semaphore;
use tokio_util::task::AbortOnDropHandle;

use super::progress::Meter;
use super::sieve::{Dating, Sieve};
use super::{At, Isolation, Log, LogError, Topic, joined};
use crate::dedup::{Gap, Position, Store as _, Time, WindowInfo};
use crate::rules::{OldIdentified, Rule};
use crate::store::Store;

/// At 24 bytes a record, a chunk takes 6 MiB at most.
const CHUNK_OFFSETS: i64 = 1 << 18;
const REPLICATION_POLL: Duration = Duration::from_millis(50);
const REPLICATION_POLLS: u32 = 40;
const STABLE_POLL: Duration = Duration::from_secs(1);

pub struct Fill {
    store: Store,
    window: WindowInfo,
    topic: Arc<Topic>,
    stretches: Vec<Stretch>,
    /// When the partitions ended where the stretches do.
    ended_at: Time,
    /// The log has records from before the stretches.
    pub leaves_older_records: bool,
}

/// What to read of one partition.
#[derive(Clone)]
struct Stretch {
    sieve: Sieve,
    from: i64,
    last_stable: i64,
    end: i64,
    /// `None` if only its tombstones count.
    dating: Option<Dating>,
    started: Time,
}

struct Chunk {
    records: Vec<(OldIdentified, Time)>,
    voids_earlier: bool,
}

impl Fill {
    pub async fn plan(
        log: &Arc<Log>,
        store: &Store,
        window: WindowInfo,
        rule: Arc<Rule>,
        lookback: Duration,
    ) -> Result<Self, LogError> {
        let topic = log.same_topic(&window.topic, window.topic_id).await?;
        if rule.identity.is_key() {
            await_replication(log, &topic).await?;
        }
        let ended_at = store.clock().now();
        let stable = log.offsets(&topic, At::LastStable).await?;
        let ends = log.offsets(&topic, At::HighWatermark).await?;
        let starts = log.offsets(&topic, At::Start).await?;
        let dating = Dating::new(store.clock().now(), lookback);
        let recent = log.offsets(&topic, At::Timestamp(dating.oldest_timestamp(rule.window))).await?;

        let mut stretches = Vec::new();
        for (&partition, &end) in &ends {
            let by_time = recent.get(&partition).copied().unwrap_or(end);
            let (from, own_dating) = starting_point(&window, rule.window, partition, by_time..end, dating);
            let from = from.max(starts[&partition]).min(end);
            let sieve = Sieve {
                log: log.clone(),
                topic: topic.clone(),
                partition,
                rule: rule.clone(),
                seed: store.seed(),
            };
            let last_stable = stable[&partition].clamp(from, end);
            stretches.push(Stretch {
                sieve,
                from,
                last_stable,
                end,
                dating: own_dating,
                started: dating.now,
            });
        }
        let leaves_older_records =
            stretches.iter().any(|stretch| stretch.from > starts[&stretch.sieve.partition]);
        Ok(Self { store: store.clone(), window, topic, stretches, ended_at, leaves_older_records })
    }

    pub fn offsets(&self) -> u64 {
        self.stretches.iter().map(|stretch| stretch.end.abs_diff(stretch.from)).sum()
    }

    pub fn positions(&self) -> BTreeMap<i32, Position> {
        let position = |stretch: &Stretch| Position { offset: stretch.end, at: self.ended_at };
        self.stretches.iter().map(|stretch| (stretch.sieve.partition, position(stretch))).collect()
    }

    /// A partition is read while it holds one of `turns`.
    pub async fn read(&self, turns: &Semaphore, meter: &Arc<Meter>) -> Result<(), LogError> {
        let read = async |stretch: &Stretch| {
            let _turn = turns.acquire().await;
            let unstable = chunks(stretch.last_stable..stretch.end, Isolation::Uncommitted);
            let stable = chunks(stretch.from..stretch.last_stable, Isolation::Committed);
            self.learn(stretch, unstable.chain(stable).collect(), meter).await
        };
        futures_util::future::try_join_all(self.stretches.iter().map(read)).await.map(drop)
    }

    /// Waits for the transactions that were open during `read`, and learns those that commit.
    /// Tombstones written since have passed the proxy, and have left their marks.
    pub async fn follow_transactions(mut self, log: &Log, turns: &Semaphore) -> Result<(), LogError> {
        let mut waiting = std::mem::take(&mut self.stretches);
        loop {
            let now = self.store.clock().now();
            waiting.retain(|stretch| {
                stretch.last_stable < stretch.end && now.since(stretch.started) < stretch.sieve.rule.window
            });
            if waiting.is_empty() {
                return Ok(());
            }
            tokio::time::sleep(STABLE_POLL).await;
            let stable = log.offsets(&self.topic, At::LastStable).await?;
            for stretch in
                waiting.iter_mut().filter(|stretch| stable[&stretch.sieve.partition] >= stretch.end)
            {
                let _turn = turns.acquire().await;
                let ended = chunks(stretch.last_stable..stretch.end, Isolation::Committed);
                self.learn(stretch, ended.collect(), &Arc::default()).await?;
                stretch.last_stable = stretch.end;
            }
        }
    }

    /// Reads the next chunk while the store takes in the last.
    async fn learn(
        &self,
        stretch: &Stretch,
        chunks: Vec<(Range<i64>, Isolation)>,
        meter: &Arc<Meter>,
    ) -> Result<(), LogError> {
        let read = |(offsets, isolation)| {
            joined(AbortOnDropHandle::new(tokio::spawn(stretch.clone().chunk(
                offsets,
                isolation,
                meter.clone(),
            ))))
        };
        let mut chunks = stream::iter(chunks).map(read).buffered(2);
        let mut voided = false;
        while let Some(mut chunk) = chunks.try_next().await? {
            if voided {
                chunk.records.retain(is_tombstone);
            }
            voided |= chunk.voids_earlier;
            if !self.store.learn(self.window.id, &chunk.records).await? {
                break;
            }
        }
        Ok(())
    }
}

impl Stretch {
    async fn chunk(
        self,
        offsets: Range<i64>,
        isolation: Isolation,
        meter: Arc<Meter>,
    ) -> Result<Chunk, LogError> {
        let mut chunk = Chunk { records: Vec::new(), voids_earlier: false };
        let oldest = self.started - self.sieve.rule.window;
        let sifting = self.sieve.sift(offsets, isolation, |page| {
            if page.voids_earlier {
                chunk.voids_earlier = true;
                chunk.records.retain(is_tombstone);
            }
            let (before, words) = (chunk.records.len(), page.words.len());
            chunk.records.extend(page.words.into_iter().filter_map(|(word, timestamp)| match word {
                // Its timestamp may be older than a saved entry that it must remove.
                OldIdentified::Tombstone(_) => Some((word, self.started)),
                _ => Some((word, self.dating?.date(timestamp).filter(|&date| date > oldest)?)),
            }));
            meter.add_page(page.offsets, (before + words - chunk.records.len()) as u64, page.unreadable);
        });
        sifting.await?;
        keep_last_words(&mut chunk.records);
        Ok(chunk)
    }
}

/// Only what is replicated can be read, and the rest may hold tombstones that have left no mark.
async fn await_replication(log: &Log, topic: &Topic) -> Result<(), LogError> {
    let written = log.offsets(topic, At::LeaderEnd).await?;
    for _ in 0..REPLICATION_POLLS {
        let readable = log.offsets(topic, At::HighWatermark).await?;
        if written.iter().all(|(partition, &end)| readable[partition] >= end) {
            return Ok(());
        }
        tokio::time::sleep(REPLICATION_POLL).await;
    }
    Err(LogError::Unreplicated(topic.name.clone()))
}

/// Where to start in a partition, and how to date what is there. `by_time` runs from the first
/// record whose timestamp is in the window to the partition's end.
fn starting_point(
    window: &WindowInfo,
    span: Duration,
    partition: i32,
    by_time: Range<i64>,
    dating: Dating,
) -> (i64, Option<Dating>) {
    // A position beyond the end is of a log that has been truncated since.
    let saved = window.positions.get(&partition).filter(|saved| saved.offset <= by_time.end);
    let (from, not_before) = match (window.gap, saved) {
        (Some(Gap::Since { suspect }), Some(saved)) if suspect || dating.now.since(saved.at) < span => {
            (saved.offset, Some(saved.at))
        }
        (Some(Gap::Since { .. }), Some(saved)) => (saved.offset.max(by_time.start), Some(saved.at)),
        // With no position, a tombstone that was missed could be anywhere.
        (Some(Gap::Since { suspect: true }), None) => (0, None),
        _ => (by_time.start, None),
    };
    let dating = Dating { not_before, ..dating };
    let Some(forgotten) = &window.forgotten else { return (from, Some(dating)) };
    match &forgotten.floors {
        Some(floors) if floors.topic_id != window.topic_id => (from, Some(dating)),
        Some(floors) => (from.max(floors.offsets.get(&partition).copied().unwrap_or(0)), Some(dating)),
        // No offset tells what was forgotten, so a record counts only if it is known to be newer.
        None if not_before > Some(forgotten.at) => (from, Some(dating)),
        None => {
            (from, (dating.now.since(forgotten.at) > span.saturating_add(dating.lookback)).then_some(dating))
        }
    }
}

/// From the end backwards.
fn chunks(offsets: Range<i64>, isolation: Isolation) -> impl Iterator<Item = (Range<i64>, Isolation)> {
    let Range { start, end } = offsets;
    let ends =
        std::iter::successors(Some(end), |end| Some(end - CHUNK_OFFSETS)).take_while(move |&end| end > start);
    ends.map(move |end| (start.max(end - CHUNK_OFFSETS)..end, isolation))
}

fn is_tombstone((word, _): &(OldIdentified, Time)) -> bool {
    matches!(word, OldIdentified::Tombstone(_))
}

/// Of a key that has a tombstone, leaves only the last record.
fn keep_last_words(records: &mut Vec<(OldIdentified, Time)>) {
    let mut last = foldhash::HashMap::default();
    for (index, (word, _)) in records.iter().enumerate() {
        match word {
            OldIdentified::Tombstone(key) => _ = last.insert(*key, index),
            OldIdentified::Identity(key) => _ = last.get_mut(key).map(|last| *last = index),
            OldIdentified::Nothing => {}
        }
    }
    let mut indexes = 0..;
    records.retain(|(word, _)| {
        let index = indexes.next();
        match word {
            OldIdentified::Tombstone(key) | OldIdentified::Identity(key) => {
                last.get(key).is_none_or(|&last| Some(last) == index)
            }
            OldIdentified::Nothing => false,
        }
    });
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::dedup::{Floors, Forgotten, WindowId};
    use crate::rules::Fingerprint;

    const SPAN: Duration = Duration::from_secs(10);
    const NOW: Dating = Dating { now: Time(100_000), wall_ms: 0, lookback: Duration::ZERO, not_before: None };
    const CATCH_UP: Gap = Gap::Since { suspect: false };
    const SUSPECT: Gap = Gap::Since { suspect: true };

    /// The window starts at offset 500 by timestamps, and the log ends at 1,000.
    fn start(gap: Gap, saved: Option<(i64, u64)>, forgotten: Option<Forgotten>) -> (i64, bool) {
        let positions =
            saved.map(|(offset, at)| (0, Position { offset, at: Time(at) })).into_iter().collect();
        let window = WindowInfo {
            id: WindowId(1),
            topic: "t".into(),
            topic_id: [1; 16],
            gap: Some(gap),
            positions,
            forgotten,
        };
        let (from, dating) = starting_point(&window, SPAN, 0, 500..1000, NOW);
        (from, dating.is_some())
    }

    #[test]
    fn a_saved_position_is_used_unless_it_is_stale_or_false() {
        for (gap, saved, from) in [
            (Gap::Cold, Some((900, 99_000)), 500),
            (CATCH_UP, Some((900, 99_000)), 900),
            (CATCH_UP, Some((100, 99_000)), 100),
            (CATCH_UP, Some((100, 1000)), 500),
            (SUSPECT, Some((100, 1000)), 100),
            (CATCH_UP, Some((1001, 99_000)), 500),
            (CATCH_UP, None, 500),
            (SUSPECT, None, 0),
        ] {
            assert_eq!(start(gap, saved, None), (from, true), "{gap:?} {saved:?}");
        }
    }

    #[test]
    fn what_was_forgotten_is_not_learnt() {
        let forgotten = |at, floors| Some(Forgotten { at: Time(at), floors });
        let floors = |id| Some(Floors { topic_id: [id; 16], offsets: [(0, 700)].into() });
        assert_eq!(start(Gap::Cold, None, forgotten(95_000, floors(1))), (700, true));
        assert_eq!(start(Gap::Cold, None, forgotten(95_000, floors(2))), (500, true));
        assert_eq!(start(Gap::Cold, None, forgotten(95_000, None)), (500, false));
        assert_eq!(start(Gap::Cold, None, forgotten(80_000, None)), (500, true));
        assert_eq!(start(CATCH_UP, Some((600, 94_000)), forgotten(95_000, None)), (600, false));
        assert_eq!(start(CATCH_UP, Some((800, 96_000)), forgotten(95_000, None)), (800, true));
    }

    #[test]
    fn chunks_cover_a_range_from_its_end() {
        let of = |range| chunks(range, Isolation::Committed).map(|(chunk, _)| chunk).collect::<Vec<_>>();
        assert_eq!(of(3..CHUNK_OFFSETS + 5), [5..CHUNK_OFFSETS + 5, 3..5]);
        assert_eq!((of(0..CHUNK_OFFSETS).len(), of(7..7).len()), (1, 0));
    }

    #[test]
    fn a_key_with_a_tombstone_keeps_only_its_last_word() {
        use OldIdentified::{Identity, Tombstone};
        let [a, b, c] = [1, 2, 3].map(Fingerprint::from_bits);
        let words =
            [Identity(a), Identity(b), Tombstone(a), Tombstone(b), Identity(c), Identity(b), Identity(c)];
        let mut records: Vec<_> = words.into_iter().zip((0..).map(Time)).collect();
        keep_last_words(&mut records);
        assert_eq!(records.iter().map(|(_, date)| date.0).collect::<Vec<_>>(), [2, 4, 5, 6]);
    }
}
