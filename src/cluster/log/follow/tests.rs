//! What a review leaves to be read. The simulation and the tests on Kafka do the reading.

use futures_util::FutureExt;

use super::*;
use crate::dedup::trail::OwnWrite;
use crate::dedup::{Catalog, RuleHistory};
use crate::rules::{Action, Rule, Rules};
use crate::store::memory::{Memory, MemoryLimits};

const START: Time = Time(1_000_000_000);

/// One partition, which was empty when its window was backfilled.
struct Scene {
    store: Memory,
    window: Window,
    follower: Follower,
    now: Time,
}

impl Scene {
    fn new(action: Action) -> Self {
        let rule = Rule { topics: vec!["t".parse().unwrap()], action, ..Rule::default() };
        let limits = MemoryLimits { window_bytes: 1 << 20, ledgers: 1, producer_idle: Duration::MAX };
        let (store, mut history) =
            (Memory::new(limits, (1, 2), <_>::default(), <_>::default()), RuleHistory::default());
        history.advance(Rules::new(vec![rule.clone()]));
        store.set_history(history, START);
        let id = store.window("t", [1; 16], &rule, START).now_or_never().unwrap().unwrap();
        let positions = [(0, Position { offset: 0, at: START })].into();
        store.extend_trail(id, &Trail::up_to(&positions));
        store.advance(id, &positions, true);
        let follower = Follower::new(&store.trail(id), START);
        Self { window: store.windows().remove(0), store, follower, now: START }
    }

    fn write(&self, offsets: Range<i64>, transaction: Option<(i64, u64)>) {
        let (count, base_offset) = (offsets.clone().count() as u32, Some(offsets.start));
        self.store.note_own(self.window.id, &OwnWrite { partition: 0, count, base_offset, transaction });
    }

    fn needs_reading(&mut self, last_stable: i64, end: i64) -> bool {
        self.now = self.now + LOOK_EVERY;
        let (last_stable, leader_ends) = ([(0, last_stable)].into(), [(0, end)].into());
        let look = Look { at: self.now, partitions: 1, last_stable, leader_ends };
        let needs_reading = self.follower.review(&self.store, &self.window, &look) == [0];
        assert_eq!(self.follower.gauge().following().read_at == self.now, !needs_reading);
        needs_reading
    }
}

#[test]
fn only_what_lies_between_or_beyond_own_writes_is_read() {
    for (writes, end, needs_reading) in [
        (&[(3, 5), (0, 3)][..], 5, false),
        (&[(0, 3), (3, 5), (9, 12)], 5, false),
        (&[(0, 3), (4, 5)], 5, true),
        (&[(0, 3), (3, 5)], 6, true),
        (&[(1, 3), (3, 5)], 5, true),
    ] {
        let mut scene = Scene::new(Action::Drop);
        writes.iter().for_each(|&(start, end)| scene.write(start..end, None));
        assert_eq!(scene.needs_reading(end, end), needs_reading, "{writes:?} to {end}");
    }
}

#[test]
fn a_gap_passes_for_a_marker_only_if_a_transaction_is_known_to_have_ended() {
    // Producer 1 has ended a transaction and begun another, behind one of producer 2.
    for (last_stable, end, needs_reading) in
        [(0, 7, false), (0, 8, true), (5, 8, false), (9, 9, false), (10, 10, true)]
    {
        let mut scene = Scene::new(Action::Drop);
        for (offsets, transaction) in [(0..2, (2, 20)), (2..4, (1, 10)), (5..7, (1, 11))] {
            scene.write(offsets, Some(transaction));
        }
        assert_eq!(scene.needs_reading(last_stable, end), needs_reading, "stable to {last_stable} of {end}");
    }
}

#[test]
fn a_marker_is_counted_once() {
    let mut scene = Scene::new(Action::Drop);
    scene.write(0..2, Some((1, 10)));
    assert!(!scene.needs_reading(0, 2) && !scene.needs_reading(3, 3));
    assert!(scene.needs_reading(4, 4));
}

#[test]
fn a_marker_that_a_backfill_has_read_is_not_expected_again() {
    for is_watched in [false, true] {
        let mut scene = Scene::new(Action::Drop);
        scene.write(0..2, Some((1, 10)));
        assert!(!is_watched || !scene.needs_reading(0, 2));
        scene
            .store
            .extend_trail(scene.window.id, &Trail::up_to(&[(0, Position { offset: 3, at: START })].into()));
        assert!(scene.needs_reading(4, 4));
    }
}

#[test]
fn writes_without_offsets_stand_for_gaps_only_under_a_rule_that_drops_nothing() {
    for (action, end, needs_reading) in
        [(Action::Observe, 3, false), (Action::Observe, 4, true), (Action::Drop, 3, true)]
    {
        let mut scene = Scene::new(action);
        let write = OwnWrite { partition: 0, count: 3, base_offset: None, transaction: None };
        scene.store.note_own(scene.window.id, &write);
        assert_eq!(scene.needs_reading(end, end), needs_reading, "{action:?} to {end}");
    }
}

#[test]
fn a_track_is_the_set_of_its_offsets() {
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..500 {
        let (mut track, mut has) = (Track::default(), [false; 48]);
        for _ in 0..random.usize(..12) {
            let start = random.usize(..42);
            let end = start + random.usize(..6);
            track.add(start as i64..end as i64);
            has[start..end].fill(true);
        }
        let within = random.i64(0..48)..random.i64(0..48);
        let lacking = Vec::from_iter(within.clone().filter(|&offset| !has[offset as usize]));
        assert_eq!(Vec::from_iter(track.gaps(within).into_iter().flatten()), lacking);
        assert!((0..48).all(|offset| track.has(offset) == has[offset as usize]));
        assert!(track.runs.windows(2).all(|pair| pair[0].end < pair[1].start), "{track:?}");
    }
}
