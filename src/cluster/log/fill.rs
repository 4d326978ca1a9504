//! Backfills one window from the log.
//!
//! Each partition is read forwards. Until all are read, what is learnt drops no keyed record: a
//! later record may yet put it below its key's floor.

use std::ops::Range;
use std::pin::pin;
use std::time::Duration;

use futures_util::TryStreamExt;
use tokio::sync::Semaphore;

use super::absorb::{Absorber, Copies};
use super::dating::Dating;
use super::progress::Meter;
use super::{At, LogError, Source};
use crate::dedup::trail::Trail;
use crate::dedup::{Backfill, Position, Positions, Time, Window, Windows};

const REPLICATION_POLL: Duration = Duration::from_millis(50);
const REPLICATION_POLLS: u32 = 40;
const STABLE_POLL: Duration = Duration::from_secs(1);

pub struct Fill<L> {
    source: L,
    window: Window,
    stretches: Vec<Stretch>,
    /// What the window has although its trail has a gap before it.
    ahead: Trail,
    /// When the partitions ended where the stretches do.
    ended_at: Time,
    /// The log has records from before the stretches.
    pub leaves_older_records: bool,
}

/// What to read of one partition.
#[derive(Clone, Copy)]
struct Stretch {
    partition: i32,
    from: i64,
    last_stable: i64,
    end: i64,
    /// `None` if only floors count.
    dating: Option<Dating>,
}

impl<L: Source> Fill<L> {
    pub async fn plan(
        source: L,
        mut window: Window,
        trail: Trail,
        lookback: Duration,
    ) -> Result<Self, LogError> {
        let ahead = go_back_to_gaps(&mut window, trail);
        await_replication(&source, &window).await?;
        let ended_at = source.now();
        let stable = source.offsets(At::LastStable).await?;
        let ends = source.offsets(At::HighWatermark).await?;
        let starts = source.offsets(At::Start).await?;
        let dating = Dating::new(&source, lookback);
        let recent = source.offsets(At::Timestamp(dating.oldest_timestamp(window.rule.window))).await?;

        let stretch = |(&partition, &end): (&i32, &i64)| {
            let by_time = recent.get(&partition).copied().unwrap_or(end);
            let (from, dating) = starting_point(&window, partition, by_time..end, dating);
            let from = from.max(starts[&partition]).min(end);
            Stretch { partition, from, last_stable: stable[&partition].clamp(from, end), end, dating }
        };
        let stretches: Vec<_> = ends.iter().map(stretch).collect();
        let leaves_older_records = stretches.iter().any(|stretch| stretch.from > starts[&stretch.partition]);
        Ok(Self { source, window, stretches, ahead, ended_at, leaves_older_records })
    }

    pub fn offsets(&self) -> u64 {
        self.stretches.iter().map(|stretch| stretch.end.abs_diff(stretch.from)).sum()
    }

    pub fn positions(&self) -> Positions {
        let position = |stretch: &Stretch| Position { offset: stretch.end, at: self.ended_at };
        self.stretches.iter().map(|stretch| (stretch.partition, position(stretch))).collect()
    }

    /// What `read` has seen for good. Open transactions stay a gap, which outlasts this process.
    pub fn trail(&self) -> Trail {
        let mut trail = Trail::default();
        // Unless records were missed, this has not looked for second copies among those of others.
        for stretch in self.stretches.iter().filter(|_| self.window.believed_from().is_some()) {
            let track = trail.track(stretch.partition);
            track.add(0..stretch.last_stable);
            track.read_to = stretch.end;
            let open_since = self
                .window
                .positions
                .get(&stretch.partition)
                .filter(|saved| saved.offset <= stretch.last_stable);
            let is_stable = stretch.last_stable == stretch.end;
            track.gaps_after =
                Some(if is_stable { self.ended_at } else { open_since.map_or(Time(0), |saved| saved.at) });
        }
        trail
    }

    /// A partition is read while it holds one of `turns`.
    pub async fn read(&self, store: &impl Windows, turns: &Semaphore, meter: &Meter) -> Result<(), LogError> {
        let mut readings = Vec::new();
        for stretch in &self.stretches {
            readings.push(async move {
                let _turn = turns.acquire().await;
                self.absorb(self.absorber(store, stretch), stretch, meter).await
            });
        }
        futures_util::future::try_join_all(readings).await.map(drop)
    }

    /// Waits for the transactions that were open during `read`, and learns those that commit.
    pub async fn follow_transactions(&self, store: &impl Windows, turns: &Semaphore) -> Result<(), LogError> {
        let mut waiting = self.stretches.clone();
        loop {
            waiting.retain(|stretch| stretch.last_stable < stretch.end);
            if waiting.is_empty() || self.source.now().since(self.ended_at) >= self.window.rule.window {
                return Ok(());
            }
            self.source.pause(STABLE_POLL).await;
            let stable = self.source.offsets(At::LastStable).await?;
            for stretch in &mut waiting {
                if stable[&stretch.partition] >= stretch.end {
                    let _turn = turns.acquire().await;
                    // They have raised their floors already.
                    let absorber = Absorber { copies: Copies::None, ..self.absorber(store, stretch) };
                    (stretch.from, stretch.last_stable) = (stretch.last_stable, stretch.end);
                    self.absorb(absorber, stretch, &Meter::default()).await?;
                }
            }
        }
    }

    fn absorber<'a, S>(&'a self, store: &'a S, stretch: &Stretch) -> Absorber<'a, S> {
        let (window, &Stretch { partition, dating, end, .. }) = (&self.window, stretch);
        let saved = window.positions.get(&partition).filter(|saved| saved.offset <= end);
        let missed_until = window.backfill.and_then(|backfill| backfill.missed_until);
        let copies =
            missed_until.map_or(Copies::None, |_| Copies::From(saved.map_or(0, |saved| saved.offset)));
        let latest = match saved {
            None if window.backfill.is_some_and(|backfill| !backfill.cold) => self.ended_at,
            saved => saved.map_or(Time(0), |saved| saved.at),
        };
        Absorber { store, window, partition, dating, copies, latest, claimed: 0 }
    }

    async fn absorb<S: Windows>(
        &self,
        mut absorber: Absorber<'_, S>,
        &Stretch { partition, from, last_stable, end, .. }: &Stretch,
        meter: &Meter,
    ) -> Result<(), LogError> {
        let mut pages = pin!(self.source.pages_around(partition, from..end, last_stable));
        let ahead = self.ahead.tracks.get(&partition);
        while let Some(mut page) = pages.try_next().await? {
            page.records.retain(|seen| ahead.is_none_or(|ahead| !ahead.has(seen.offset)));
            let older_than_window = absorber.take(&page, self.source.now()).await?;
            meter.add_page(page.offsets, older_than_window, page.unreadable);
        }
        Ok(())
    }
}

/// Takes the window's positions back to what others wrote just before them, and the follower had yet to read.
/// Returns the runs in between, which need no second reading.
fn go_back_to_gaps(window: &mut Window, mut trail: Trail) -> Trail {
    let saved = window.positions.clone();
    trail.hold_back(&mut window.positions);
    if !trail.is_followed() || window.backfill.is_none_or(|backfill| backfill.cold) {
        return Trail::default();
    }
    for (partition, track) in &mut trail.tracks {
        let end = saved.get(partition).map_or(0, |saved| saved.offset);
        track.runs.retain_mut(|run| {
            run.end = run.end.min(end);
            run.start > 0 && !run.is_empty()
        });
    }
    trail
}

/// Only what is replicated can be read, and the rest may raise floors.
async fn await_replication(source: &impl Source, window: &Window) -> Result<(), LogError> {
    let written = source.offsets(At::LeaderEnd).await?;
    for _ in 0..REPLICATION_POLLS {
        let readable = source.offsets(At::HighWatermark).await?;
        if written.iter().all(|(partition, &end)| readable[partition] >= end) {
            return Ok(());
        }
        source.pause(REPLICATION_POLL).await;
    }
    Err(LogError::Unreplicated(window.topic.to_string()))
}

/// Where to start in a partition, and how to date what is there. `by_time` runs from the first
/// record whose timestamp is in the window to the partition's end.
fn starting_point(
    window: &Window,
    partition: i32,
    by_time: Range<i64>,
    dating: Dating,
) -> (i64, Option<Dating>) {
    // A position beyond the end is of a log that has been truncated since.
    let saved = window.positions.get(&partition).filter(|saved| saved.offset <= by_time.end);
    let (span, backfill) =
        (window.rule.window, window.backfill.unwrap_or(Backfill::after_positions(false, dating.now)));
    let (from, not_before) = match saved {
        Some(saved) if backfill.cold => (saved.offset.min(by_time.start), None),
        Some(saved) if backfill.suspect || dating.now.since(saved.at) < span => {
            (saved.offset, Some(saved.at))
        }
        // All that the window had has expired, so no floor matters that is older than the window.
        Some(saved) => (saved.offset.max(by_time.start), Some(saved.at)),
        // With no position, what was missed could be anywhere.
        None if backfill.suspect && !backfill.cold => (0, None),
        None => (by_time.start, None),
    };
    let dating = Dating { not_before, ..dating };
    if let Some(offset) = window.forgotten_below(partition, not_before) {
        return (from.max(offset), Some(dating));
    }
    // No offset tells what was forgotten, so records count only if none of that can be dated inside the window.
    let forgotten_at = window.forgotten.as_ref().map_or(Time(0), |forgotten| forgotten.at);
    (from, (dating.now.since(forgotten_at) > span.saturating_add(dating.lookback)).then_some(dating))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::dedup::{Ends, Forgotten, RuleHistory, WindowId};
    use crate::rules::{Rule, Rules};

    const NOW: Dating = Dating { now: Time(100_000), wall_ms: 0, lookback: Duration::ZERO, not_before: None };
    const CATCH_UP: Backfill =
        Backfill { cold: false, missed_until: Some(NOW.now), suspect: false, opened_at: NOW.now };
    const SUSPECT: Backfill = Backfill { suspect: true, ..CATCH_UP };
    const COLD: Backfill = Backfill { cold: true, ..CATCH_UP };

    /// The window starts at offset 500 by timestamps, and the log ends at 1,000.
    fn start(backfill: Backfill, saved: Option<(i64, u64)>, forgotten: Option<Forgotten>) -> (i64, bool) {
        let rule =
            Rule { topics: vec!["t".parse().unwrap()], window: Duration::from_secs(10), ..Rule::default() };
        let mut history = RuleHistory::default();
        history.advance(Rules::new(vec![rule.clone()]));
        let mut window =
            Window::open(WindowId(1), ("t", [1; 16]), (&rule, &history), forgotten, NOW.now).unwrap();
        window.positions.extend(saved.map(|(offset, at)| (0, Position { offset, at: Time(at) })));
        window.backfill = Some(backfill);
        let (from, dating) = starting_point(&window, 0, 500..1000, NOW);
        (from, dating.is_some())
    }

    #[test]
    fn a_saved_position_is_used_unless_it_is_stale_or_false() {
        for (backfill, saved, from) in [
            (COLD, Some((900, 99_000)), 500),
            (COLD, Some((100, 99_000)), 100),
            (CATCH_UP, Some((900, 99_000)), 900),
            (CATCH_UP, Some((100, 99_000)), 100),
            (CATCH_UP, Some((100, 1000)), 500),
            (SUSPECT, Some((100, 1000)), 100),
            (CATCH_UP, Some((1001, 99_000)), 500),
            (CATCH_UP, None, 500),
            (SUSPECT, None, 0),
        ] {
            assert_eq!(start(backfill, saved, None), (from, true), "{backfill:?} {saved:?}");
        }
    }

    #[test]
    fn what_was_forgotten_is_not_learnt() {
        let forgotten = |at, ends| Some(Forgotten { at: Time(at), ends });
        let ends = |id| Some(Ends { topic_id: [id; 16], offsets: [(0, 700)].into() });
        assert_eq!(start(COLD, None, forgotten(95_000, ends(1))), (700, true));
        assert_eq!(start(COLD, None, forgotten(95_000, ends(2))), (500, true));
        assert_eq!(start(COLD, None, forgotten(95_000, None)), (500, false));
        assert_eq!(start(COLD, None, forgotten(80_000, None)), (500, true));
        assert_eq!(start(CATCH_UP, Some((600, 94_000)), forgotten(95_000, None)), (600, false));
        assert_eq!(start(CATCH_UP, Some((800, 96_000)), forgotten(95_000, None)), (800, true));
    }
}
