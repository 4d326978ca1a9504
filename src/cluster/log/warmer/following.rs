//! Runs every window's follower. One round asks each broker once, for all topics together.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until};

use super::Warmer;
use super::followed::Followed;
use crate::cluster::log::follow::{ANSWERS_AWAITED_FOR, Follower, LOOK_EVERY, Look, Readable};
use crate::cluster::log::offsets::Wanted;
use crate::cluster::log::{At, LogError, Topic, joined};
use crate::dedup::trail::Trail;
use crate::dedup::{StoreError, Trails, Window, WindowId};

/// This is how a new partition is noticed. A leader that has moved is asked for at once.
const METADATA_EVERY: Duration = Duration::from_secs(5);

/// What lasts from round to round.
#[derive(Default)]
struct Rounds {
    followed: BTreeMap<WindowId, Followed>,
    reads: JoinSet<(WindowId, Follower, Result<(), LogError>)>,
    /// `None` if the next round is to ask for Metadata.
    described_at: Option<Instant>,
}

/// A window that takes part in a round.
pub(super) struct Looked<'a> {
    pub window: &'a Window,
    pub topic: Arc<Topic>,
    /// From before anything was asked.
    pub trail: Trail,
    pub look: Look,
    pub leader_epochs: BTreeMap<i32, i32>,
}

impl Warmer {
    /// It also runs if the log is not to be followed, to keep the trails empty.
    pub(super) async fn follow_logs(self: &Arc<Self>) {
        let mut rounds = Rounds::default();
        loop {
            let began = Instant::now();
            // The store reports its own failures.
            self.round(&mut rounds).await.ok();
            sleep_until(began + LOOK_EVERY).await;
        }
    }

    async fn round(self: &Arc<Self>, rounds: &mut Rounds) -> Result<(), StoreError> {
        while let Some(ended) = rounds.reads.try_join_next() {
            let (id, follower, outcome) = joined(std::future::ready(ended)).await;
            let Some(followed) = rounds.followed.get_mut(&id) else { continue };
            followed.follower = Some(follower);
            match outcome {
                Ok(()) => followed.note_success(),
                Err(error) => self.note_failure(rounds, id, &error),
            }
        }
        // In this order, a backfill that has ended is on the trail.
        let windows = self.store.windows().await?;
        if self.store.is_restoring() || !self.store.exchange_trails().await? {
            *rounds = Rounds::default();
            return Ok(());
        }
        let open: HashSet<_> = windows.iter().map(|window| window.id).collect();
        rounds.followed.retain(|id, _| open.contains(id));
        if self.follows {
            self.look_and_read(rounds, &windows).await?;
        }
        self.publish(rounds, &windows).await
    }

    async fn look_and_read(
        self: &Arc<Self>,
        rounds: &mut Rounds,
        windows: &[Window],
    ) -> Result<(), StoreError> {
        let trails: Vec<_> = windows.iter().map(|window| (window, self.store.trail(window.id))).collect();
        let is_fresh = self.describe_if_due(rounds, &trails).await;
        let mut all = self.look(rounds, trails).await;
        self.start_over_where_cut(&mut all, is_fresh).await?;
        if all.is_empty() {
            return Ok(());
        }
        sleep(ANSWERS_AWAITED_FOR).await;
        if !self.store.exchange_trails().await? {
            return Ok(());
        }
        let mut unread = Vec::new();
        for looked in &all {
            let followed = rounds.followed.get_mut(&looked.window.id);
            let partitions = followed.and_then(|followed| {
                let partitions = followed.follower.as_mut()?.review(&self.store, looked.window, &looked.look);
                if partitions.is_empty() && followed.topic.is_some() {
                    followed.note_success();
                }
                Some(partitions)
            });
            unread.push((&*looked.topic, partitions.unwrap_or_default()));
        }
        let last_stable = self.hasty_log.list_offsets(&unread, At::LastStable).await;
        let high_watermarks = self.hasty_log.list_offsets(&unread, At::HighWatermark).await;
        for ((looked, stable), readable) in all.iter().zip(last_stable).zip(high_watermarks) {
            let followed =
                rounds.followed.get_mut(&looked.window.id).filter(|_| !readable.offsets.is_empty());
            if let Some(follower) = followed.and_then(|followed| followed.follower.take()) {
                let readable = Readable { last_stable: stable.offsets, high_watermarks: readable.offsets };
                rounds.reads.spawn(self.clone().read(
                    follower,
                    looked.window.clone(),
                    looked.topic.clone(),
                    readable,
                ));
            }
        }
        Ok(())
    }

    /// Returns whether it asked.
    async fn describe_if_due(&self, rounds: &mut Rounds, trails: &[(&Window, Trail)]) -> bool {
        let mut is_due = rounds.described_at.is_none_or(|at| at.elapsed() >= METADATA_EVERY);
        let (now, mut windows) = (self.store.clock().now(), Vec::new());
        for (window, trail) in trails {
            let followed = rounds.followed.entry(window.id);
            let followed = followed.or_insert_with(|| Followed::new(Follower::new(trail, now)));
            if self.locked_out.load(Relaxed) {
                followed.refuse();
            } else if followed.may_ask() {
                let is_outgrown =
                    |topic: &Arc<Topic>| trail.tracks.range(topic.partitions..).next().is_some();
                is_due |= followed.topic.as_ref().map_or(followed.can_read(), is_outgrown);
                windows.push(window);
            }
        }
        if !is_due || windows.is_empty() {
            return false;
        }
        let names: Vec<_> = windows.iter().map(|window| &*window.topic).collect();
        let topics = self.hasty_log.topics(&names).await;
        let is_fresh = topics.is_ok();
        rounds.described_at = Some(Instant::now());
        for (window, topic) in
            windows.iter().zip(topics.unwrap_or_else(|error| vec![Err(error); names.len()]))
        {
            match topic.and_then(|topic| topic.if_same(window.topic_id)) {
                Ok(topic) => _ = rounds.followed.entry(window.id).and_modify(|it| it.topic = Some(topic)),
                Err(error) => self.note_failure(rounds, window.id, &error),
            }
        }
        is_fresh
    }

    async fn look<'a>(&self, rounds: &mut Rounds, trails: Vec<(&'a Window, Trail)>) -> Vec<Looked<'a>> {
        let (at, mut all, mut awaiting) = (self.store.clock().now(), Vec::new(), Vec::new());
        for (window, trail) in trails {
            let Some(Followed { follower, topic: Some(topic), .. }) = rounds.followed.get_mut(&window.id)
            else {
                continue;
            };
            let awaits = follower.as_mut().map(|follower| follower.awaits_markers(&self.store, window, at));
            awaiting.push(awaits.unwrap_or_default());
            let look = Look { at, partitions: topic.partitions, ..Look::default() };
            all.push(Looked { window, topic: topic.clone(), trail, look, leader_epochs: BTreeMap::new() });
        }
        let mut wanted: Vec<Wanted> = all.iter().map(|looked| &*looked.topic).zip(awaiting).collect();
        let last_stable = self.hasty_log.list_offsets(&wanted, At::LastStable).await;
        wanted.iter_mut().for_each(|wanted| *wanted = wanted.0.whole());
        let ends = self.hasty_log.list_offsets(&wanted, At::LeaderEnd).await;
        for ((looked, stable), ends) in all.iter_mut().zip(last_stable).zip(ends) {
            (looked.look.last_stable, looked.look.leader_ends) = (stable.offsets, ends.offsets);
            looked.leader_epochs = ends.leader_epochs;
            ends.error.inspect(|error| self.note_failure(rounds, looked.window.id, error));
        }
        all
    }

    async fn read(
        self: Arc<Self>,
        mut follower: Follower,
        window: Window,
        topic: Arc<Topic>,
        readable: Readable,
    ) -> (WindowId, Follower, Result<(), LogError>) {
        let source = self.sieve(topic, &window);
        let (seen, outcome) =
            follower.read((&source, &self.store), &window, (&readable, &self.follow_turns)).await;
        self.store.save_learnt().await;
        self.store.extend_trail(window.id, &seen);
        self.report.topic(&window.topic).bypassed(follower.gauge().take_bypassed());
        outcome.iter().for_each(|()| self.store.set_following(window.id, Some(follower.gauge().following())));
        (window.id, follower, outcome)
    }

    async fn publish(&self, rounds: &mut Rounds, windows: &[Window]) -> Result<(), StoreError> {
        let (now, mut changed) = (self.store.clock().now(), Vec::new());
        for window in windows {
            let followed = rounds.followed.get(&window.id);
            let gauge = followed.filter(|followed| followed.can_read()).map(|followed| &*followed.gauge);
            self.store.set_following(window.id, gauge.map(|gauge| gauge.following()));
            if let Some(bypassed @ 1..) = gauge.map(|gauge| gauge.take_bypassed()) {
                self.report.topic(&window.topic).bypassed(bypassed);
            }
            if followed.is_none_or(|followed| !followed.keeps_trail()) {
                self.store.empty_trail(window.id);
            }
            let is_behind = gauge.is_some_and(|gauge| gauge.is_behind(window.is_behind, now));
            changed.extend((is_behind != window.is_behind).then_some((window.id, is_behind)));
        }
        if changed.is_empty() { Ok(()) } else { self.store.set_behind(&changed).await }
    }

    fn note_failure(&self, rounds: &mut Rounds, id: WindowId, error: &LogError) {
        self.note(error);
        if rounds.followed.get_mut(&id).is_some_and(|followed| !followed.note_refusal(error)) {
            rounds.described_at = None;
        }
    }
}
