//! The real log reader on the model cluster, driven as src/cluster/log/warmer.rs and
//! src/proxy/upkeep.rs drive it. Its work is spread over rounds, so that traffic and faults fall inside it.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use futures_util::{Stream, StreamExt, stream};
use kdedup::cluster::log::{
    At, Fill, Found, Isolation, LogError, Marker, Meter, Seen, Sifted, Source, look_up, positions,
};
use kdedup::dedup::trail::Trail;
use kdedup::dedup::{Catalog, Expired, Positions, Time, Trails, Unsure, Window, WindowId};
use kdedup::report::Report;
use kdedup::rules::Identifier;
use kdedup::rules::value::NoRegistry;
use kdedup::store::memory::Memory;
use kdedup::wire::batch::{Batch, Numbering};
use kdedup::wire::codec::Codec;
use kdedup::wire::record::Records;
use tokio::sync::Semaphore;

use super::at_once;
use super::following::Following;
use crate::kafka::frames::encode_batch;
use crate::kafka::{Entry, Fate, PARTITIONS, Place, TOPICS};
use crate::world::client::Scene;

const PAGE_OFFSETS: i64 = 5;
const POSITIONS_EVERY: Duration = Duration::from_secs(10);

pub type Task = Pin<Box<dyn Future<Output = ()>>>;

/// It dies with its process.
pub struct Reader {
    memory: Arc<Memory>,
    report: Arc<Report>,
    log: Rc<RefCell<Log>>,
    tasks: Vec<Task>,
    following: Following,
    filling: Rc<RefCell<BTreeSet<WindowId>>>,
    /// Backfills that have been read, and are closed once what was learnt is saved.
    filled: Rc<RefCell<Vec<(Window, Positions, Trail)>>>,
    positions_due: Time,
}

/// The cluster as of the latest round.
#[derive(Default)]
struct Log {
    now: Time,
    topic_ids: [[u8; 16]; TOPICS.len()],
    /// Each partition's records, high watermark and end.
    partitions: BTreeMap<(usize, i32), (Vec<Entry>, i64, i64)>,
    markers: BTreeMap<(usize, i32), Vec<Marker>>,
    /// Calls that are answered before the next round.
    answers_left: usize,
}

pub struct Topic {
    log: Rc<RefCell<Log>>,
    pub index: usize,
    pub window: Window,
    seed: u64,
}

impl Reader {
    pub fn new(memory: Arc<Memory>, report: Arc<Report>, scene: &Scene) -> Self {
        if !scene.plan.reads_log {
            memory.do_without_log();
        }
        let (log, tasks, following, filling, filled) = Default::default();
        Self { memory, report, log, tasks, following, filling, filled, positions_due: scene.now }
    }

    pub fn is_busy(&self) -> bool {
        !self.tasks.is_empty() || self.following.is_busy()
    }

    /// `save_learnt` comes before anything says that the log has been read.
    pub fn upkeep(&mut self, scene: &mut Scene, mut save_learnt: impl FnMut()) {
        let mut expired = self.memory.take_expired(scene.now);
        expired.sort_by_key(|expired| (expired.claim.window, expired.claim.partition));
        let place = |expired: &Expired| (expired.claim.window, expired.claim.partition);
        for claims in expired.chunk_by(|a, b| place(a) == place(b)) {
            self.tasks.push(Box::pin(self.look_up(claims.to_vec(), scene.plan.reads_log)));
        }
        let reads = scene.plan.reads_log && !self.memory.is_restoring();
        let mut windows = if reads { self.memory.windows() } else { Vec::new() };
        for window in windows.extract_if(.., |window| window.backfill.is_some()) {
            if self.filling.borrow_mut().insert(window.id) {
                self.tasks.push(Box::pin(self.fill(window)));
            }
        }
        let renews_positions = reads && scene.now >= self.positions_due;
        let follows = reads && scene.plan.follows && self.following.is_due(scene.now);
        for window in self.memory.windows() {
            if window.is_behind {
                scene.judge.behind.push(scene.now);
            }
            if !scene.plan.follows {
                self.memory.empty_trail(window.id);
            }
        }
        if self.tasks.is_empty() && !renews_positions && !follows {
            return;
        }
        self.look_at(scene);
        poll_all(&mut self.tasks);
        let filled = self.filled.take();
        if !filled.is_empty() {
            save_learnt();
        }
        for (window, positions, trail) in filled {
            // A backfill that has widened meanwhile is read again.
            if self.memory.windows().iter().any(|now| (now.id, now.backfill) == (window.id, window.backfill))
            {
                note!("the backfill of {} is closed", window.topic);
                self.memory.extend_trail(window.id, &trail);
                self.memory.advance(window.id, &positions, true);
            }
        }
        if follows {
            let mut following = std::mem::take(&mut self.following);
            following.upkeep((&self.memory, |window| self.topic(window)), scene, save_learnt);
            self.following = following;
        }
        if renews_positions {
            self.positions_due = scene.now + POSITIONS_EVERY;
            self.log.borrow_mut().answers_left = usize::MAX;
            for window in windows {
                let topic = self.topic(window);
                let [ends, replicated] = [At::LeaderEnd, At::HighWatermark]
                    .map(|at| at_once(topic.offsets(at)).unwrap_or_default());
                self.memory.advance(topic.window.id, &positions(&ends, &replicated, scene.now), false);
            }
        }
    }

    fn look_at(&self, scene: &mut Scene) {
        let (log, cluster) = (&mut *self.log.borrow_mut(), &mut scene.cluster);
        log.now = scene.now;
        log.answers_left = if scene.stormy { scene.chance.pick(&[2, 8, 100, 100]) } else { usize::MAX };
        for (topic, partition) in
            (0..TOPICS.len()).flat_map(|topic| (0..PARTITIONS).map(move |at| (topic, at)))
        {
            let place = Place { topic, partition };
            if !self.tasks.is_empty() && !cluster.partition(place).under_min_isr {
                cluster.replicate(place, i64::MAX);
            }
            let stored = &cluster.topics[topic].partitions[partition];
            let entries = stored.batches.iter().flat_map(|batch| &cluster.entries[batch.entries.clone()]);
            let end = stored.end_offset();
            let watermark = stored.batches.get(stored.replicated).map_or(end, |batch| batch.offset);
            log.partitions.insert((topic, partition as i32), (entries.copied().collect(), watermark, end));
            let markers = stored.batches.iter().filter(|batch| batch.entries.is_empty());
            let markers = markers.map(|marker| Marker {
                offset: marker.offset,
                producer_id: marker.numbering.producer_id,
                commits: marker.is_commit,
            });
            log.markers.insert((topic, partition as i32), markers.collect());
            log.topic_ids[topic] = cluster.topic_id(topic).into_bytes();
        }
    }

    fn topic(&self, window: Window) -> Topic {
        let index = TOPICS.iter().position(|name| **name == *window.topic).unwrap();
        Topic { log: self.log.clone(), index, window, seed: self.memory.seed() }
    }

    fn look_up(&self, claims: Vec<Expired>, reads_log: bool) -> impl Future<Output = ()> + use<> {
        let window = self.memory.windows().into_iter().find(|window| window.id == claims[0].claim.window);
        let topic = window.filter(|_| reads_log).map(|window| self.topic(window));
        let (memory, report, log) = (self.memory.clone(), self.report.clone(), self.log.clone());
        async move {
            let found = match topic {
                Some(topic) => look_up(&topic, &topic.window, &claims).await.unwrap_or_default(),
                None => Found::default(),
            };
            let now = log.borrow().now;
            for (expired, unsure) in claims.iter().zip(found.settle(&*memory, &claims, now).await) {
                note!(
                    "a claim on {} identities has expired; {unsure} are not found",
                    expired.identities.len()
                );
                report.topic(&expired.topic).unsure(Unsure::InDoubt, unsure);
            }
        }
    }

    fn fill(&self, window: Window) -> impl Future<Output = ()> + use<> {
        let (topic, memory) = (self.topic(window.clone()), self.memory.clone());
        let (filling, filled) = (self.filling.clone(), self.filled.clone());
        async move {
            let turns = Semaphore::new(1);
            let reading = async {
                let fill = Fill::plan(topic, window.clone(), memory.trail(window.id), Duration::ZERO).await?;
                fill.read(&*memory, &turns, &Meter::default()).await.map(|()| fill)
            };
            let read = reading.await;
            filling.borrow_mut().remove(&window.id);
            match read {
                Ok(fill) => {
                    filled.borrow_mut().push((window, fill.positions(), fill.trail()));
                    fill.follow_transactions(&*memory, &turns).await.ok();
                }
                Err(error) => note!("warming fails: {error}"),
            }
        }
    }
}

pub fn poll_all(tasks: &mut Vec<Task>) {
    tasks.retain_mut(|task| task.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending());
}

impl Topic {
    pub fn is_stable(&self) -> bool {
        let log = self.log.borrow();
        (0..PARTITIONS as i32)
            .all(|index| self.find(&log, index, At::LastStable) == self.find(&log, index, At::LeaderEnd))
    }

    /// The records below the high watermark, each with whether it is below the last stable offset too.
    pub fn replicated(&self) -> Vec<(usize, bool)> {
        let (log, mut records) = (self.log.borrow(), Vec::new());
        for partition in 0..PARTITIONS as i32 {
            let (entries, watermark, _) = &log.partitions[&(self.index, partition)];
            let stable = self.find(&log, partition, At::LastStable);
            let replicated = entries.iter().filter(|entry| entry.offset < *watermark);
            records.extend(replicated.map(|entry| (entry.record.send, Some(entry.offset) < stable)));
        }
        records
    }

    async fn ask<T>(&self, answer: impl FnOnce(&Log) -> T) -> Result<T, LogError> {
        std::future::poll_fn(|_| {
            let mut log = self.log.borrow_mut();
            let Some(left) = log.answers_left.checked_sub(1) else { return Poll::Pending };
            log.answers_left = left;
            Poll::Ready(())
        })
        .await;
        let log = self.log.borrow();
        match log.topic_ids[self.index] == self.window.topic_id {
            true => Ok(answer(&log)),
            false => Err(LogError::Replaced(self.window.topic.to_string())),
        }
    }

    fn find(&self, log: &Log, partition: i32, at: At) -> Option<i64> {
        let (entries, watermark, end) = &log.partitions[&(self.index, partition)];
        let mut readable = entries.iter().take_while(|entry| entry.offset < *watermark);
        match at {
            At::Start => Some(0),
            At::Timestamp(from) => {
                readable.find(|entry| entry.appended_at.0 as i64 >= from).map(|entry| entry.offset)
            }
            At::LastStable => {
                Some(readable.find(|entry| entry.fate == Fate::Open).map_or(*watermark, |entry| entry.offset))
            }
            At::HighWatermark => Some(*watermark),
            At::LeaderEnd => Some(*end),
        }
    }

    /// A record's timestamp is the time of its append.
    fn sift(&self, log: &Log, partition: i32, offsets: Range<i64>, isolation: Isolation) -> Sifted {
        let mut identifier = Identifier::new(&self.window.rule, &NoRegistry, partition, self.seed);
        let entries =
            log.partitions[&(self.index, partition)].0.iter().filter(|entry| offsets.contains(&entry.offset));
        let entries =
            entries.filter(|entry| isolation == Isolation::Uncommitted || entry.fate == Fate::Visible);
        let records = entries.map(|entry| {
            let bytes = encode_batch(&[entry.record], Codec::None, Numbering::NONE, false, 0);
            let record = Records::new(Batch::parse(&bytes).unwrap().payload()).next().unwrap().unwrap();
            Seen {
                offset: entry.offset,
                timestamp: entry.appended_at.0 as i64,
                producer: (entry.producer_id >= 0).then_some((entry.producer_id, entry.epoch)),
                committed: !entry.transactional || isolation == Isolation::Committed,
                is_tagged: entry.record.tagged,
                record: identifier.identify(&record),
            }
        });
        let markers =
            log.markers[&(self.index, partition)].iter().filter(|marker| offsets.contains(&marker.offset));
        Sifted {
            records: records.collect(),
            markers: markers.copied().collect(),
            offsets: offsets.end.abs_diff(offsets.start),
            unreadable: None,
        }
        .with_commits_noted()
    }
}

impl Source for Topic {
    fn now(&self) -> Time {
        self.log.borrow().now
    }

    fn wall_ms(&self) -> i64 {
        self.now().0 as i64
    }

    async fn pause(&self, span: Duration) {
        let until = self.now() + span;
        std::future::poll_fn(|_| if self.now() < until { Poll::Pending } else { Poll::Ready(()) }).await;
    }

    async fn offsets(&self, at: At) -> Result<BTreeMap<i32, i64>, LogError> {
        let all = |log: &Log| {
            (0..PARTITIONS as i32).filter_map(|index| Some((index, self.find(log, index, at)?))).collect()
        };
        self.ask(all).await
    }

    async fn offset(&self, partition: i32, at: At) -> Result<Option<i64>, LogError> {
        self.ask(|log| self.find(log, partition, at)).await
    }

    fn pages(
        &self,
        partition: i32,
        offsets: Range<i64>,
        isolation: Isolation,
    ) -> impl Stream<Item = Result<Sifted, LogError>> {
        let end = offsets.end;
        stream::iter(offsets.step_by(PAGE_OFFSETS as usize)).then(move |start| {
            self.ask(move |log| self.sift(log, partition, start..end.min(start + PAGE_OFFSETS), isolation))
        })
    }
}
