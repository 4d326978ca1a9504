//! Runs every window's follower. One round asks each broker once, for all topics together.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until};

use super::Warmer;
use crate::cluster::log::follow::{ANSWERS_AWAITED_FOR, Follower, Gauge, LOOK_EVERY, Look, Readable};
use crate::cluster::log::offsets::Wanted;
use crate::cluster::log::{At, LogError, Topic, joined};
use crate::dedup::trail::Trail;
use crate::dedup::{StoreError, Trails, Window, WindowId};

/// This is how a new partition is noticed. A leader that has moved is asked for at once.
const METADATA_EVERY: Duration = Duration::from_secs(5);
const DENIAL_LASTS: Duration = Duration::from_secs(60);
/// A broker that has just started may not know a topic yet.
const MISSING_BELIEVED_AFTER: Duration = Duration::from_secs(10);

/// What lasts from round to round.
#[derive(Default)]
struct Rounds {
    followed: BTreeMap<WindowId, Followed>,
    reads: JoinSet<(WindowId, Follower, Result<(), LogError>)>,
    /// `None` if the next round is to ask for Metadata.
    described_at: Option<Instant>,
}

struct Followed {
    /// `None` while it reads.
    follower: Option<Follower>,
    gauge: Arc<Gauge>,
    topic: Described,
}

enum Described {
    NotYet,
    Yes(Arc<Topic>),
    MissingSince(Instant),
    DeniedAt(Instant),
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
            rounds.followed.entry(id).and_modify(|followed| followed.follower = Some(follower));
            outcome.unwrap_or_else(|error| self.note_failure(rounds, id, &error));
        }
        // In this order, a backfill that has ended is on the trail.
        let windows = self.store.windows().await?;
        if self.store.is_restoring() || !self.store.exchange_trails().await? {
            *rounds = Rounds::default();
            return Ok(());
        }
        let open: HashSet<_> = windows.iter().map(|window| window.id).collect();
        rounds.followed.retain(|id, _| open.contains(id));
        let follows = self.follows && !self.locked_out.load(Relaxed);
        if follows {
            self.look_and_read(rounds, &windows).await?;
        }
        for window in windows.iter().filter(|window| window.backfill.is_none() || !follows) {
            let followed = rounds.followed.get(&window.id).filter(|followed| follows && followed.can_read());
            self.publish(window, followed.map(|followed| &*followed.gauge)).await?;
        }
        Ok(())
    }

    async fn look_and_read(
        self: &Arc<Self>,
        rounds: &mut Rounds,
        windows: &[Window],
    ) -> Result<(), StoreError> {
        let filled = windows.iter().filter(|window| window.backfill.is_none());
        let filled: Vec<_> = filled.map(|window| (window, self.store.trail(window.id))).collect();
        let is_fresh = self.describe_if_due(rounds, &filled).await;
        let mut all = self.look(rounds, filled).await;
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
            let follower = rounds.follower(looked.window.id);
            let partitions =
                follower.map(|follower| follower.review(&self.store, looked.window, &looked.look));
            unread.push((&*looked.topic, partitions.unwrap_or_default()));
        }
        let last_stable = self.log.list_offsets(&unread, At::LastStable).await;
        let high_watermarks = self.log.list_offsets(&unread, At::HighWatermark).await;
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
    async fn describe_if_due(&self, rounds: &mut Rounds, filled: &[(&Window, Trail)]) -> bool {
        let (mut is_due, mut windows) =
            (rounds.described_at.is_none_or(|at| at.elapsed() >= METADATA_EVERY), vec![]);
        for (window, trail) in filled {
            let followed = rounds.followed.entry(window.id).or_insert_with(|| self.new_followed(trail));
            match &followed.topic {
                Described::DeniedAt(at) if at.elapsed() < DENIAL_LASTS => continue,
                Described::NotYet => is_due = true,
                Described::Yes(topic) => is_due |= trail.tracks.range(topic.partitions..).next().is_some(),
                _ => {}
            }
            windows.push((window, trail));
        }
        if !is_due || windows.is_empty() {
            return false;
        }
        let names: Vec<_> = windows.iter().map(|(window, _)| &*window.topic).collect();
        let Ok(topics) = self.log.topics(&names).await.inspect_err(|error| self.note(error)) else {
            return false;
        };
        rounds.described_at = Some(Instant::now());
        for ((window, trail), topic) in windows.into_iter().zip(topics) {
            match topic.and_then(|topic| topic.if_same(window.topic_id)) {
                Ok(topic) => rounds.followed.entry(window.id).and_modify(|followed| {
                    if !followed.can_read() && followed.follower.is_some() {
                        *followed = self.new_followed(trail);
                    }
                    followed.topic = Described::Yes(topic);
                }),
                Err(error) => {
                    self.note_failure(rounds, window.id, &error);
                    continue;
                }
            };
        }
        true
    }

    async fn look<'a>(&self, rounds: &mut Rounds, filled: Vec<(&'a Window, Trail)>) -> Vec<Looked<'a>> {
        let (at, mut all, mut awaiting) = (self.store.clock().now(), Vec::new(), Vec::new());
        for (window, trail) in filled {
            let Some(Followed { follower, topic: Described::Yes(topic), .. }) =
                rounds.followed.get_mut(&window.id)
            else {
                continue;
            };
            let awaits = follower.as_mut().map(|follower| follower.awaits_markers(&self.store, window, at));
            awaiting.push(awaits.unwrap_or_default());
            let look = Look { at, partitions: topic.partitions, ..Look::default() };
            all.push(Looked { window, topic: topic.clone(), trail, look, leader_epochs: BTreeMap::new() });
        }
        let mut wanted: Vec<Wanted> = all.iter().map(|looked| &*looked.topic).zip(awaiting).collect();
        let last_stable = self.log.list_offsets(&wanted, At::LastStable).await;
        wanted.iter_mut().for_each(|(topic, partitions)| *partitions = (0..topic.partitions).collect());
        let ends = self.log.list_offsets(&wanted, At::LeaderEnd).await;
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
        self.store.set_following(window.id, Some(follower.gauge().following()));
        (window.id, follower, outcome)
    }

    async fn publish(&self, window: &Window, gauge: Option<&Gauge>) -> Result<(), StoreError> {
        self.store.set_following(window.id, gauge.map(Gauge::following));
        if let Some(bypassed @ 1..) = gauge.map(Gauge::take_bypassed) {
            self.report.topic(&window.topic).bypassed(bypassed);
        }
        let is_behind = gauge.is_some_and(|gauge| gauge.is_behind(self.store.clock().now()));
        if is_behind != window.is_behind { self.store.set_behind(window.id, is_behind).await } else { Ok(()) }
    }

    fn note_failure(&self, rounds: &mut Rounds, id: WindowId, error: &LogError) {
        self.note(error);
        let Some(followed) = rounds.followed.get_mut(&id) else { return };
        match (error, &followed.topic) {
            (LogError::Missing(_) | LogError::Replaced(_), Described::MissingSince(_)) => {}
            (LogError::Missing(_) | LogError::Replaced(_), _) => {
                followed.topic = Described::MissingSince(Instant::now());
            }
            _ if error.is_lack_of_access() => followed.topic = Described::DeniedAt(Instant::now()),
            _ => rounds.described_at = None,
        }
    }

    fn new_followed(&self, trail: &Trail) -> Followed {
        let follower = Follower::new(trail, self.store.clock().now());
        Followed { gauge: follower.gauge(), follower: Some(follower), topic: Described::NotYet }
    }
}

impl Rounds {
    fn follower(&mut self, id: WindowId) -> Option<&mut Follower> {
        self.followed.get_mut(&id)?.follower.as_mut()
    }
}

impl Followed {
    fn can_read(&self) -> bool {
        match self.topic {
            Described::NotYet | Described::Yes(_) => true,
            Described::MissingSince(since) => since.elapsed() < MISSING_BELIEVED_AFTER,
            Described::DeniedAt(_) => false,
        }
    }
}
