//! Brings a store back from its journal, and writes it into a new one.

use std::borrow::Cow;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::Memory;
use super::census::Census;
use super::disk::OnDisk;
use super::spot::Entry;
use crate::dedup::floor::WRITE_MAY_LINGER;
use crate::dedup::{Backfill, ClaimState, Probe, Time, Trails};
use crate::rules::{Fingerprint, Identified};
use crate::store::format::directory::{Change, Fact, Segment};
use crate::store::format::frames::{self, Damage};

const RECOVERY_AWAITED_FOR: Duration = Duration::from_secs(10);

/// What the journal said besides the store's contents.
#[derive(Debug, Default)]
pub struct Replayed {
    pub segments: Vec<Segment>,
    pub archive_is_partial: bool,
    /// How many files have ended their snapshot.
    pub complete: usize,
    pub latest: Time,
}

impl Replayed {
    /// Whether the windows lack floors. With slices they may still have the twins below those.
    pub fn lacks_archive(&self) -> bool {
        self.archive_is_partial || self.complete == 0
    }
}

/// How far what was replayed can be believed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Verdict {
    /// No change can be missing.
    pub whole: bool,
    /// Saved dates can be compared with the clock.
    pub dates_hold: bool,
}

impl Memory {
    /// Applies a journal file up to its end or its first damage. Comes before the store has a sink.
    pub fn replay(&self, file: &[u8], replayed: &mut Replayed) -> Result<(), Damage> {
        for entry in frames::read(file) {
            let (change, keys) = entry?;
            self.apply(change, &keys, replayed);
            // Applying a change journals it again, and there is no sink to take that yet.
            self.journal.flush().ok();
        }
        Ok(())
    }

    fn apply(&self, change: Change<'_>, keys: &[Fingerprint], replayed: &mut Replayed) {
        replayed.latest = replayed.latest.max(match &change {
            Change::Claimed { claim, .. } | Change::HoldsKeys(claim) => claim.made_at,
            // A mark may be dated ahead.
            Change::Fact(fact) if matches!(**fact, Fact::Written { .. }) => fact.about().1,
            Change::Erased { at, .. }
            | Change::Slices { at, .. }
            | Change::Settled { at, .. }
            | Change::Producer { at, .. }
            | Change::Ledgers { at, .. }
            | Change::LedgersChanged { at, .. } => *at,
            Change::Archived { segments, .. } => {
                segments.iter().map(|file| file.newest - WRITE_MAY_LINGER).max().unwrap_or_default()
            }
            _ => Time(0),
        });
        match change {
            Change::Window(saved) => drop(self.add_window(saved.into_owned(), replayed.latest)),
            Change::WindowClosed(id) => self.close_window(id),
            Change::Claimed { claim, look_from } => {
                let Some(window) = self.window_by_id(claim.window) else { return };
                self.note_joined(
                    &claim,
                    claim.state == ClaimState::Joined && self.state_of(claim.id).is_none(),
                );
                self.enter(&claim, &window, look_from);
                self.hold(&claim, (keys, &OnDisk::NOTHING), Probe::All, replayed.latest);
            }
            Change::HoldsKeys(claim) => self.hold_floors(&claim, keys),
            Change::Fact(fact) => {
                let Some(window) = self.window_by_id(fact.about().0) else { return };
                match *fact {
                    Fact::Written { date, replicated, .. } => {
                        let entry = Entry::written(replicated, date);
                        self.enter_where(&window, (keys, &OnDisk::NOTHING), entry, |_| true);
                    }
                    _ => {
                        self.restore(&fact, keys, replayed.latest);
                        self.record(&window, &fact, keys);
                    }
                }
            }
            Change::Erased { window, claim, at } => {
                self.window_by_id(window).inspect(|window| self.erase(window, keys, at));
                let keys: Vec<_> = keys.iter().copied().map(Identified::key_of).collect();
                claim.inspect(|claim| self.hold_floors(claim, &keys));
            }
            Change::Settled { claim, settlement, at } => self.settle_claim(claim, settlement, at),
            Change::Producer { id, producer, at } => self.replay_producer(id, producer.into_owned(), at),
            Change::ProducerGone(id) => drop(self.producers.remove(&id)),
            Change::Ledgers { id, partition, ledgers, at } => {
                self.replay_ledgers(id, &partition, at, |_| Some(ledgers.into_owned()));
            }
            Change::LedgersChanged { id, partition, change, at } => {
                self.replay_ledgers(id, &partition, at, |before| Some(change.applied_to(before?)));
            }
            Change::Archived { segments, horizon, partial } => {
                (replayed.segments, replayed.archive_is_partial) = (segments.into_owned(), partial);
                self.table.raise_horizon(horizon);
            }
            Change::Wrote { window, partition, offsets } => {
                self.change_open(window, |state| state.trail.track(partition).add(offsets));
            }
            Change::Trail(window, trail) => self.extend_trail(window, &trail),
            Change::TrailEmptied(window) => self.empty_trail(window),
            Change::Slices { listed, horizon, at } => {
                self.disk.replay(listed.into_owned(), at);
                self.table.raise_horizon(horizon);
            }
            Change::Frozen(window, groups) => {
                self.change_open(window, |state| state.frozen_census = Census::of(groups.into_owned()));
            }
            Change::Complete => replayed.complete += 1,
        }
    }

    /// Makes a replayed store fit to serve.
    /// `cold` if it lacks its archive.
    pub fn recover(&self, verdict: Verdict, cold: bool, now: Time) {
        if !verdict.dates_hold {
            self.close_all_windows();
        }
        if !verdict.whole {
            self.producers.clear();
            self.doubt_transactions(now);
        }
        self.transactions.retain(|_, claims| {
            claims.retain(|&claim| self.state_of(claim) == Some(ClaimState::Joined));
            !claims.is_empty()
        });
        // They are empty until they are restored, and would be taken for those of deleted topics.
        for window in self.all_windows() {
            let state = &mut *window.state.lock();
            state.used_at = now;
            state
                .frozen_census
                .groups()
                .iter()
                .for_each(|(&date, &count)| state.census.add(date, count, now));
        }
        self.abandon_attempts(now);
        self.doubt_claims(now);
        self.open_backfills(Backfill { cold, ..Backfill::after_positions(cold || !verdict.whole, now) }, now);
        self.awaited_until.store((now + RECOVERY_AWAITED_FOR).0, Relaxed);
    }

    pub fn close_all_windows(&self) {
        self.all_windows().iter().for_each(|window| self.close_window(window.id));
        self.table.reset_horizon();
        self.archive.take();
        self.drop_slices();
    }

    /// Forgets everything, as for another cluster.
    pub fn clear(&self, now: Time) {
        self.close_all_windows();
        self.forgotten.lock().clear();
        for id in self.producer_ids() {
            self.evict_producer(id, Time(u64::MAX));
        }
        self.doubt_claims(now);
    }

    /// Starts a new journal file's story with the windows, which every other change refers to.
    pub fn snapshot_windows(&self) {
        for window in self.all_windows() {
            let _no_other_change = window.order.write();
            self.amend_window(&window, |_| {});
        }
    }

    /// Journals all that the store holds but for the windows' entries, while it goes on serving.
    /// Each part is written under its own lock, so it falls in order with that part's changes.
    pub fn snapshot(&self, now: Time) {
        self.snapshot_windows();
        self.snapshot_slices();
        self.snapshot_trails();
        self.snapshot_producers();
        self.snapshot_claims(now);
        // Waits for claims that left before their turn to reach the archive's queue.
        self.snapshot_windows();
    }

    fn snapshot_slices(&self) {
        self.change_slices(|_| {});
        for open in self.all_windows() {
            let state = open.state.lock();
            if state.frozen_census.total() > 0 {
                self.journal
                    .append(&Change::Frozen(open.id, Cow::Borrowed(state.frozen_census.groups())), &[]);
            }
        }
    }

    pub fn note_archive(&self, segments: &[Segment], partial: bool) {
        let (segments, horizon) = (Cow::Borrowed(segments), self.table.horizon());
        self.journal.append(&Change::Archived { segments, horizon, partial }, &[]);
    }

    pub fn note_complete(&self) {
        self.journal.append(&Change::Complete, &[]);
    }
}
