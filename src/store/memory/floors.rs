//! Reading, raising and sweeping floors.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::Memory;
use super::marks::Floors;
use super::windows::Open;
use crate::dedup::Time;
use crate::dedup::floor::{KeyState, Mark, Marking};
use crate::rules::Fingerprint;
use crate::store::format::PackedMark;
use crate::store::format::directory::Fact;

/// A mark, its address, and the map's own byte and spare eighth.
pub(super) const BYTES_A_SLOT: usize = (size_of::<(Fingerprint, PackedMark)>() + 1) * 8 / 7;
/// Marks that take more than this part of the memory limit get their room from the identities, up to half.
const SHARE_UNNOTICED: usize = 64;
const SWEEPS_A_WINDOW: u32 = 8;
const SWEEP_PAUSE_MIN: Duration = Duration::from_secs(1);
const SAMPLE: usize = 1024;

impl Memory {
    pub(super) async fn read_keys(
        &self,
        open: &Open,
        records: &[(Fingerprint, Fingerprint)],
        now: Time,
    ) -> Vec<KeyState> {
        let mut states = self.keys_in_memory(open, records);
        if !self.disk.has_had_marks() {
            return states;
        }
        let addresses = records.iter().flat_map(|&(key, identity)| KeyState::addresses(key, identity));
        let on_disk = self.marks_on_disk(open, addresses, now).await;
        // Read last, so that it covers a slice that has just been deleted.
        let swept_before = self.terms(open, now).oldest.max(self.disk.swept_before());
        for (first, state) in (0..).step_by(KeyState::MARKS).zip(&mut states) {
            (first..)
                .zip(state.marks_mut())
                .for_each(|(position, mark)| *mark = on_disk.merged(position, *mark));
            state.swept_before = state.swept_before.max(swept_before);
            if (first..first + KeyState::MARKS).any(|position| on_disk.is_unreadable(position)) {
                (state.floor, state.place) = (Some(Mark::unplaced(Time(u64::MAX))), None);
            }
        }
        states
    }

    fn keys_in_memory(&self, open: &Open, records: &[(Fingerprint, Fingerprint)]) -> Vec<KeyState> {
        let Some(floors) = open.floors.get() else { return vec![KeyState::default(); records.len()] };
        let state = |&(key, identity): &(Fingerprint, Fingerprint)| {
            let holders = floors.holders.get(&key).map(|holders| holders.clone()).unwrap_or_default();
            // One that has ended since has raised the floor first.
            let holders = holders.into_iter().filter_map(|id| self.claim_by_id(id)).collect();
            let mut state = KeyState { holders, ..KeyState::default() };
            for (mark, address) in state.marks_mut().into_iter().zip(KeyState::addresses(key, identity)) {
                *mark = floors.get(address);
            }
            // Read last, so that it covers a sweep of any of those marks.
            KeyState { swept_before: floors.swept_before(), ..state }
        };
        records.iter().map(state).collect()
    }

    /// The caller holds the window's order.
    pub(super) fn put_marks(&self, open: &Open, markings: impl Iterator<Item = Marking> + Clone) {
        let (mut addresses, mut marks, mut newest) = (Vec::new(), Vec::new(), Time(0));
        // A floor that is frozen just now is missed, which costs that record its place and its drops.
        let frozen = self.disk.may_have_marks(open, markings.clone().map(|marking| marking.key));
        for (position, Marking { key, at, mark, needs_floor }) in (0..).zip(markings) {
            let floors = open.floors.get_or_init(|| Floors::new(self.spread_seed));
            if !needs_floor || floors.marks.contains_key(&key) || frozen.binary_search(&position).is_ok() {
                if at == key || mark.place.is_none() {
                    floors.expect_floors();
                }
                floors.merge(at, mark);
                addresses.push(at);
                marks.push(mark.into());
                newest = newest.max(mark.date);
            }
        }
        if self.disk.is_on() {
            self.marks_held.fetch_add(marks.len(), Relaxed);
        }
        self.record(open, &Fact::Marked { window: open.id, newest, marks }, &addresses);
    }

    pub(super) fn count_marks(&self) {
        let held = self.all_windows().iter().filter_map(|open| Some(open.floors.get()?.marks.len())).sum();
        self.marks_held.store(held, Relaxed);
    }

    /// Sweeps out the marks that no twin is below any more, and keeps the rest within the memory limit.
    pub(super) fn tidy_floors(&self, now: Time) {
        let windows = self.all_windows();
        self.keep_shares(&windows);
        let with_floors = || windows.iter().filter_map(|open| Some((open, open.floors.get()?)));
        let bytes = || with_floors().map(|(_, floors)| floors.marks.capacity() * BYTES_A_SLOT).sum::<usize>();
        let (limit, mut evicting) = (self.limits.window_bytes, false);
        // A map doubles as it grows, so the marks are cut back well before their half is full.
        if bytes() > limit / 2 {
            let samples = with_floors().flat_map(|(_, floors)| {
                let dates: Vec<_> = floors.marks.iter().take(SAMPLE).map(|mark| mark.date()).collect();
                let weight = floors.marks.len() / dates.len().max(1);
                dates.into_iter().map(move |date| (date, weight.max(1)))
            });
            let mut samples: Vec<_> = samples.collect();
            samples.sort_unstable();
            let mut room = (limit / 4 / BYTES_A_SLOT) as isize;
            let newest_to_go = samples.iter().rev().find(|(_, weight)| {
                room -= *weight as isize;
                room < 0
            });
            // One horizon for marks and identities, so that no twin outlasts the floor that it is below.
            newest_to_go.into_iter().for_each(|(date, _)| self.table.raise_horizon(Time(date.0 + 1)));
            evicting = true;
        }
        for (open, floors) in with_floors() {
            let mut state = open.state.lock();
            // A memory limit can make a window much shorter than its rule says.
            let held = state.window.rule.window.min(now.since(self.table.horizon().max(state.horizon)));
            let pause = (held / SWEEPS_A_WINDOW).max(SWEEP_PAUSE_MIN);
            if evicting || now >= state.swept_at + pause {
                state.swept_at = now;
                let oldest = state.terms(self.table.horizon(), now).oldest;
                drop(state);
                floors.sweep(oldest);
            }
        }
        let bytes = bytes();
        self.mark_bytes.store(bytes, Relaxed);
        if self.disk.is_on() {
            return self.count_marks();
        }
        // Room for the maps to double. It moves in few steps, as each makes the table resize every shard.
        let room = if bytes > limit / SHARE_UNNOTICED { (2 * bytes).next_power_of_two() } else { 0 };
        self.table.leave_free(room.min(limit / 2));
    }
}
