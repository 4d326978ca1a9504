//! The real follower on the model cluster, driven as src/cluster/log/warmer/following.rs drives it.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;

use kdedup::cluster::log::follow::{ANSWERS_AWAITED_FOR, Follower, Gauge, LOOK_EVERY, Look, Readable};
use kdedup::cluster::log::{At, LogError, Source};
use kdedup::dedup::trail::Trail;
use kdedup::dedup::{Time, Trails, Window, WindowId};
use kdedup::rules::Action;
use kdedup::store::memory::Memory;
use tokio::sync::Semaphore;

use super::at_once;
use super::reader::{Task, Topic, poll_all};
use crate::kafka::{Fate, PARTITIONS, TOPICS};
use crate::world::client::Scene;

/// It dies with its process.
#[derive(Default)]
pub struct Following {
    followed: BTreeMap<WindowId, Followed>,
    rounds: Vec<Task>,
    ended: Rc<RefCell<Vec<Ended>>>,
    look_due: Time,
    /// The entries whose truncation has been dealt with.
    truncated: Vec<usize>,
}

struct Followed {
    /// `None` during a round.
    follower: Option<Follower>,
    gauge: Arc<Gauge>,
}

struct Ended {
    window: WindowId,
    follower: Follower,
    seen: Trail,
    /// The records that were replicated at its look, each with whether it was stable. None if it failed.
    due: Vec<(usize, bool)>,
    /// Its topic and start, if all records were stable then.
    whole: Option<(usize, Time)>,
}

impl Following {
    pub fn is_busy(&self) -> bool {
        !self.rounds.is_empty()
    }

    pub fn is_due(&self, now: Time) -> bool {
        self.is_busy() || now >= self.look_due
    }

    pub fn upkeep(
        &mut self,
        (memory, topic): (&Arc<Memory>, impl Fn(Window) -> Topic),
        scene: &mut Scene,
        save_learnt: impl FnOnce(),
    ) {
        let windows: Vec<_> = memory.windows();
        if scene.now >= self.look_due {
            self.look_due = scene.now + LOOK_EVERY;
            windows.iter().for_each(|window| self.begin_round(memory, topic(window.clone()), scene));
        }
        poll_all(&mut self.rounds);
        let ended = self.ended.take();
        if ended.iter().any(|ended| !ended.seen.tracks.is_empty()) {
            save_learnt();
        }
        for Ended { window, follower, seen, due, whole } in ended {
            memory.extend_trail(window, &seen);
            scene.judge.followed(&due, scene.now);
            whole.into_iter().for_each(|(topic, at)| scene.judge.topics[topic].read_whole_at = at);
            windows
                .iter()
                .filter(|open| open.id == window)
                .for_each(|open| publish(memory, open, &follower.gauge(), scene));
            self.followed.entry(window).and_modify(|followed| followed.follower = Some(follower));
        }
    }

    fn begin_round(&mut self, memory: &Arc<Memory>, topic: Topic, scene: &mut Scene) {
        if self.is_cut(memory, &topic, scene) {
            note!("the log of {} is cut back", topic.window.topic);
            scene.judge.topics[topic.index].lapses.push(scene.now..scene.now);
            return memory.start_over(topic.window.id, scene.now);
        }
        let followed = self.followed.entry(topic.window.id).or_insert_with(|| {
            let follower = Follower::new(&memory.trail(topic.window.id), scene.now);
            Followed { gauge: follower.gauge(), follower: Some(follower) }
        });
        let Some(mut follower) = followed.follower.take() else {
            return publish(memory, &topic.window, &followed.gauge, scene);
        };
        let (memory, ended, mut due) = (memory.clone(), self.ended.clone(), topic.replicated());
        let mut whole = topic.is_stable().then_some((topic.index, scene.now));
        // What came before its first look is the backfill's to read.
        if topic.window.believed_from().is_some() {
            (due, whole) = (Vec::new(), None);
        }
        self.rounds.push(Box::pin(async move {
            let mut seen = Trail::default();
            if let Err(error) = round(&mut follower, &memory, &topic, &mut seen).await {
                note!("following fails: {error}");
                (due, whole) = (Vec::new(), None);
            }
            ended.borrow_mut().push(Ended { window: topic.window.id, follower, seen, due, whole });
        }));
    }

    /// Stands for the question of where a leader's epoch has ended. Only what `observe` left unreplicated is lost here.
    fn is_cut(&mut self, memory: &Memory, topic: &Topic, scene: &Scene) -> bool {
        let mut is_cut = false;
        for (at, entry) in scene.cluster.entries.iter().enumerate() {
            if entry.fate == Fate::Truncated
                && entry.place.topic == topic.index
                && !self.truncated.contains(&at)
            {
                self.truncated.push(at);
                let track = memory.track(topic.window.id, entry.place.partition as i32);
                let was_observed = scene.judge.topics[topic.index]
                    .rules
                    .iter()
                    .any(|rule| rule.1 == Some(Action::Observe) && rule.0 <= entry.appended_at);
                is_cut |= was_observed && track.end() > entry.offset;
            }
        }
        is_cut
    }
}

fn publish(memory: &Memory, window: &Window, gauge: &Gauge, scene: &mut Scene) {
    let is_behind = gauge.is_behind(window.is_behind, scene.now);
    if is_behind != window.is_behind {
        at_once(memory.set_behind(&[(window.id, is_behind)])).ok();
        scene.judge.behind.extend(is_behind.then_some(scene.now));
    }
}

async fn round(
    follower: &mut Follower,
    memory: &Memory,
    topic: &Topic,
    seen: &mut Trail,
) -> Result<(), LogError> {
    let (window, mut look) =
        (&topic.window, Look { at: topic.now(), partitions: PARTITIONS as i32, ..Look::default() });
    if !follower.awaits_markers(memory, window, look.at).is_empty() {
        look.last_stable = topic.offsets(At::LastStable).await?;
    }
    look.leader_ends = topic.offsets(At::LeaderEnd).await?;
    topic.pause(ANSWERS_AWAITED_FOR).await;
    let unread = follower.review(memory, window, &look);
    if unread.is_empty() {
        return Ok(());
    }
    note!("partitions {unread:?} of {} are read, up to {:?}", TOPICS[topic.index], look.leader_ends);
    let last_stable = topic.offsets(At::LastStable).await?;
    let mut high_watermarks = topic.offsets(At::HighWatermark).await?;
    high_watermarks.retain(|partition, _| unread.contains(partition));
    let readable = Readable { last_stable, high_watermarks };
    let outcome;
    (*seen, outcome) = follower.read((topic, memory), window, (&readable, &Semaphore::new(1))).await;
    outcome
}
