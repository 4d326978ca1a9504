//! A model producer and the application that feeds it.

mod answers;
mod application;
pub mod habits;
mod sending;

use std::collections::VecDeque;
use std::time::Duration;

use bytes::Bytes;
use kafka_protocol::protocol::Request;
use kdedup::dedup::Time;
use kdedup::proxy::exchange::Api;
use kdedup::wire::batch::Numbering;

use self::habits::{Delivery, Habits};
use super::chance::Chance;
use super::judge::Judge;
use super::plan::Plan;
use super::workload::{Replay, Workload};
use crate::kafka::frames::{Record, encode_request};
use crate::kafka::{Cluster, NODES, Place, Producer, sequence_after};

const BACKOFF_MIN: Duration = Duration::from_millis(20);
const BACKOFF_MAX: Duration = Duration::from_secs(2);

/// All that a client sees and touches besides its connections.
pub struct Scene {
    pub now: Time,
    pub plan: Plan,
    pub chance: Chance,
    pub cluster: Cluster,
    pub workload: Workload,
    pub judge: Judge,
    /// Whether faults still come.
    pub stormy: bool,
}

pub struct Client {
    pub id: usize,
    habits: Habits,
    delivery: Delivery,
    /// Frames for each node, and `None` to close the connection.
    pub outbox: Vec<(usize, Option<Bytes>)>,
    pub wake_at: Option<Time>,
    /// What each open connection has yet to answer.
    lines: [Option<VecDeque<Awaited>>; NODES],
    correlation_id: i32,
    backoff: Duration,
    backoff_until: Time,
    batches_left: usize,
    next_batch_at: Time,
    replay: Replay,
    /// The application is done only when its latest work has succeeded.
    succeeded: bool,
    run: Run,
}

/// What lasts until the application restarts.
struct Run {
    id: usize,
    producer: Option<Producer>,
    /// The producer is to ask for its next epoch.
    needs_epoch: bool,
    asking_coordinator: bool,
    lanes: Vec<Lane>,
    transaction: Option<Transaction>,
    /// An EndTxn request of this epoch went unanswered, and may yet end a later transaction.
    stray_ending: bool,
}

struct Transaction {
    sends: Vec<usize>,
    batches_left: usize,
    commit: bool,
    failed: bool,
}

/// The batches of one partition, in order.
struct Lane {
    place: Place,
    leader: usize,
    topic_id: uuid::Uuid,
    batches: VecDeque<Batch>,
    epoch: i16,
    next_sequence: i32,
    enlisted: bool,
    /// Its leader and topic id are to be looked up once nothing is in flight.
    stale: bool,
    /// Whether a batch of this epoch has been acknowledged.
    established: bool,
    /// Batches went to two leaders at once, or one was acknowledged ahead of an earlier one.
    scattered: bool,
    /// A batch was given up in this epoch, so a broker may find the next out of order.
    broken: bool,
    /// Sequences before this one are used again, and may have been written. Kafka itself can lose
    /// records then.
    reused_until: Option<i32>,
}

struct Batch {
    records: Vec<Record>,
    numbering: Option<Numbering>,
    /// The correlation id of the attempt in flight.
    in_flight: Option<i32>,
    /// An earlier batch was unacknowledged when this one was last sent.
    sent_behind: bool,
    may_be_written: bool,
}

struct Awaited {
    api: Api,
    correlation_id: i32,
    deadline: Time,
    /// For AddPartitionsToTxn.
    lane: usize,
}

impl Client {
    pub fn new(id: usize, scene: &mut Scene) -> Self {
        let (habits, delivery) = (scene.chance.pick(Habits::ALL), scene.chance.pick(Delivery::ALL));
        note!("client {id} is {delivery:?} {habits:?}");
        Self {
            id,
            habits,
            delivery,
            outbox: Vec::new(),
            wake_at: Some(scene.now),
            lines: Default::default(),
            correlation_id: 0,
            backoff: BACKOFF_MIN,
            backoff_until: scene.now,
            batches_left: 3 + scene.chance.below(if scene.plan.clients == 1 { 24 } else { 10 }),
            next_batch_at: scene.now,
            replay: Replay::new(),
            succeeded: false,
            run: Run::new(scene),
        }
    }

    /// Does what is due. Follows everything that happens to the client.
    pub fn act(&mut self, scene: &mut Scene) {
        for node in 0..NODES {
            if self.deadline(node).is_some_and(|deadline| deadline <= scene.now) {
                note!("client {} times out on node {node}", self.id);
                self.outbox.push((node, None));
                self.disconnected(node, scene);
            }
        }
        for lane in self.run.lanes.iter_mut().filter(|lane| lane.stale) {
            lane.refresh(&mut scene.cluster, false);
        }
        self.feed(scene);
        if scene.now >= self.backoff_until && !self.coordinate(scene) {
            while (0..NODES).filter(|&node| self.produce(node, scene)).count() > 0 {}
        }
        let timers = [self.backoff_until, self.next_batch_at].into_iter().filter(|&at| at > scene.now);
        let ready = self.wants_batch().then_some(scene.now.max(self.next_batch_at));
        self.wake_at = timers.chain(ready).chain((0..NODES).filter_map(|node| self.deadline(node))).min();
    }

    pub fn is_done(&self) -> bool {
        self.batches_left == 0 && self.succeeded && self.is_quiet()
    }

    fn is_quiet(&self) -> bool {
        self.run.transaction.is_none() && self.run.lanes.iter().all(|lane| lane.batches.is_empty())
    }

    /// The application is killed, and starts again with a new producer.
    pub fn restart(&mut self, scene: &mut Scene) {
        note!("client {} restarts", self.id);
        self.succeeded &= self.is_quiet();
        for node in (0..NODES).filter(|&node| self.lines[node].take().is_some()) {
            self.outbox.push((node, None));
        }
        self.run = Run::new(scene);
        self.replay = scene.workload.rewind(&scene.plan, &mut scene.chance);
        self.back_off(scene);
    }

    /// Jumps to just before the last sequence on a partition where nothing is under way. Returns
    /// the producer id, the partition and how many records the client is taken to have sent.
    pub fn skip_sequences(&mut self, scene: &mut Scene) -> Option<(i64, Place, usize)> {
        let at = scene.chance.below(self.run.lanes.len());
        let lane = &mut self.run.lanes[at];
        let (producer_id, epoch) = self.run.producer?;
        if !lane.batches.is_empty()
            || lane.broken
            || lane.epoch != epoch
            || !(1..1000).contains(&lane.next_sequence)
        {
            return None;
        }
        // Only a broker that has a batch of this epoch can be moved on with the client.
        let mut stored =
            scene.cluster.partition(lane.place).batches.iter().filter(|stored| !stored.entries.is_empty());
        stored
            .find(|stored| (stored.numbering.producer_id, stored.numbering.epoch) == (producer_id, epoch))?;
        let count = (i32::MAX - lane.next_sequence) as usize - scene.chance.below(4);
        lane.next_sequence = sequence_after(lane.next_sequence, count);
        Some((producer_id, lane.place, count))
    }

    pub fn awaits_nothing(&self) -> bool {
        self.lines.iter().flatten().all(VecDeque::is_empty)
    }

    fn deadline(&self, node: usize) -> Option<Time> {
        Some(self.lines[node].as_ref()?.front()?.deadline)
    }

    fn back_off(&mut self, scene: &mut Scene) {
        let java = self.habits.library == habits::Library::Java;
        self.backoff_until = scene.now + self.backoff;
        self.backoff = (self.backoff * 2).min(BACKOFF_MAX);
        self.run.lanes.iter_mut().for_each(|lane| lane.refresh(&mut scene.cluster, java));
    }

    fn send<R: Request>(&mut self, node: usize, version: i16, request: &R, lane: usize, scene: &Scene) {
        self.correlation_id += 1;
        self.outbox.push((node, Some(encode_request(version, self.correlation_id, request))));
        let line = self.lines[node].get_or_insert_default();
        if R::KEY != 0 || self.delivery.acks() != 0 {
            line.push_back(Awaited {
                api: Api { key: R::KEY, version },
                correlation_id: self.correlation_id,
                deadline: scene.now + scene.plan.request_timeout,
                lane,
            });
        }
    }
}

impl Run {
    fn new(scene: &mut Scene) -> Self {
        let (topics, partitions) = (scene.plan.topics, scene.plan.partitions);
        let lanes = (0..topics * partitions).map(|at| {
            let mut lane = Lane {
                place: Place { topic: at / partitions, partition: at % partitions },
                leader: 0,
                topic_id: uuid::Uuid::nil(),
                batches: VecDeque::new(),
                epoch: 0,
                next_sequence: 0,
                enlisted: false,
                stale: false,
                established: false,
                scattered: false,
                broken: false,
                reused_until: None,
            };
            lane.refresh(&mut scene.cluster, false);
            lane
        });
        Self {
            lanes: lanes.collect(),
            id: scene.judge.next_run(scene.now),
            producer: None,
            needs_epoch: false,
            asking_coordinator: false,
            transaction: None,
            stray_ending: false,
        }
    }
}

impl Lane {
    /// Only Java turns to a new leader while the old one has yet to answer. Doing so with a first
    /// batch would reorder records with no proxy too.
    fn refresh(&mut self, cluster: &mut Cluster, java: bool) {
        let leader = cluster.partition(self.place).leader;
        self.stale = self.in_flight() > 0;
        if !self.stale {
            (self.topic_id, self.leader) = (cluster.topic_id(self.place.topic), leader);
        } else if java && self.established && self.leader != leader {
            (self.leader, self.scattered) = (leader, true);
        }
    }

    fn in_flight(&self) -> usize {
        self.batches.iter().filter(|batch| batch.in_flight.is_some()).count()
    }
}
