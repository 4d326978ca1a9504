//! One run: model clients, the real exchanges and store, and a model cluster, on one thread and one
//! imaginary clock. A step is whatever is due first.

mod bypass;
mod chance;
mod client;
mod connection;
mod faults;
pub mod host;
mod judge;
mod plan;
mod workload;

use std::sync::Arc;
use std::time::Duration;

use kdedup::dedup::{Time, Unsure};
use kdedup::proxy::exchange::{Exchange, Reply};
use kdedup::report::Report;
use kdedup::wire::addresses::Addressed;
use strum::VariantArray;

use self::bypass::Bypasser;
pub use self::chance::Chance;
use self::client::{Client, Scene};
use self::connection::Connection;
use self::host::Host;
pub use self::judge::{Broken, Promise};
use self::judge::{Excused, Judge};
pub use self::plan::{Plan, Tombstones};
use self::workload::Workload;
use crate::kafka::{BROKER_HOST, Cluster, Mishap, NODES, Response, TOPICS};
use crate::trace::TELLING;

const START: Time = Time(1_800_000_000_000);
/// Once faults have stopped, every client must finish within so many steps.
const CALM_STEPS_MAX: usize = 20_000;
const UPKEEP_EVERY: Duration = Duration::from_millis(100);
/// Just longer than the wait for a retry, and than a transaction's timeout.
const CLAIMS_RUN_OUT: [Duration; 2] = [Duration::from_secs(11), Duration::from_secs(75)];
/// A look-up waits twice for a transaction to end.
const LOOK_UP_LASTS: Duration = Duration::from_secs(6);
/// Longer than any claim lasts.
const AFTERMATH: Duration = Duration::from_secs(20 * 60);

/// What a run that kept every promise went through.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Summary {
    pub steps: u64,
    pub faults: u64,
    pub written: u64,
    /// Acknowledged for a twin's sake.
    pub dropped: u64,
    /// Each covered by a counter.
    pub duplicates: u64,
    pub excused: Excused,
}

impl std::ops::AddAssign for Summary {
    fn add_assign(&mut self, other: Self) {
        self.steps += other.steps;
        self.faults += other.faults;
        self.written += other.written;
        self.dropped += other.dropped;
        self.duplicates += other.duplicates;
        self.excused += other.excused;
    }
}

struct World<H: Host> {
    scene: Scene,
    host: H,
    report: Arc<Report>,
    clients: Vec<Client>,
    bypasser: Bypasser,
    connections: Vec<Connection<H::Store>>,
    upkeep_at: Time,
    summary: Summary,
}

#[derive(Clone, Copy)]
enum Step {
    Client(usize),
    /// These three name a connection.
    Proxy(usize),
    Broker(usize),
    Reply(usize),
}

pub fn run<H: Host>(mut chance: Chance) -> Result<Summary, Broken> {
    run_plan::<H>(Plan::choose(&mut chance), chance)
}

pub fn run_plan<H: Host>(plan: Plan, mut chance: Chance) -> Result<Summary, Broken> {
    note!("{plan:?}");
    let mut cluster = Cluster::new(START);
    if plan.long_silences {
        cluster.producer_expiry = Duration::from_secs(120);
    }
    for topic in &mut cluster.topics {
        topic.compacted = chance.one_in(3);
        topic.partitions.iter_mut().for_each(|partition| partition.leader = chance.below(NODES));
    }
    let report = Arc::new(Report::new());
    let mut judge = Judge::new(&plan, &report);
    judge.disturbed = plan.incomplete && cluster.topics.iter().any(|topic| topic.compacted);
    let workload = Workload::default();
    let mut scene = Scene { now: START, judge, plan, chance, cluster, workload, stormy: true };
    let world = World {
        host: H::start(report.clone(), &mut scene),
        clients: (0..scene.plan.clients).map(|id| Client::new(id, &mut scene)).collect(),
        bypasser: Bypasser::new(&mut scene),
        scene,
        report,
        connections: Vec::new(),
        upkeep_at: START,
        summary: Summary::default(),
    };
    world.run()
}

impl<H: Host> World<H> {
    fn run(mut self) -> Result<Summary, Broken> {
        let stormy_steps = self.scene.plan.stormy_steps;
        for count in 0..stormy_steps + CALM_STEPS_MAX {
            let Some((at, step)) = self.next_step() else { break };
            if count == stormy_steps {
                self.calm_down();
            }
            self.pass_time(at);
            self.take(step);
            self.summary.steps += 1;
            let Scene { plan, chance, stormy, .. } = &mut self.scene;
            if *stormy && !plan.faults.is_empty() && chance.one_in(plan.fault_odds) {
                let fault = chance.pick(&plan.faults);
                self.inject(fault);
                self.summary.faults += 1;
            }
            let Scene { plan, chance, stormy, .. } = &mut self.scene;
            if *stormy && plan.bypass_odds.is_some_and(|odds| chance.one_in(odds)) {
                self.bypasser.act(&mut self.scene);
            }
            if self.scene.plan.pretends {
                Unsure::VARIANTS.iter().for_each(|&reason| self.report.topic(TOPICS[0]).unsure(reason, 4));
            }
            self.note_new_topics();
            self.scene.judge.observe(self.scene.now);
            self.scene.judge.verdict.take().map_or(Ok(()), Err)?;
        }
        self.conclude()
    }

    fn note_new_topics(&mut self) {
        let Scene { judge, now, .. } = &mut self.scene;
        for (history, name) in
            judge.topics.iter_mut().zip(TOPICS).filter(|(topic, _)| !topic.deleted.is_empty())
        {
            let windows = self.host.inspect(|memory| memory.windows()).unwrap_or_default();
            let id = windows.iter().find(|window| *window.topic == *name).map(|window| window.topic_id);
            let is_new = |id: &_| history.met.last().is_none_or(|(_, last)| last != id);
            history.met.extend(id.filter(is_new).map(|id| (*now, id)));
        }
    }

    fn conclude(mut self) -> Result<Summary, Broken> {
        let stuck = self.clients.iter().position(|client| !client.is_done());
        if stuck.is_some() || !self.connections.iter().all(Connection::holds_nothing) {
            let how = format!("the run does not come to rest; unfinished client: {stuck:?}");
            return Err(Broken { promise: Promise::Bounded, how });
        }
        self.calm_down();
        self.pass_time(self.scene.now + UPKEEP_EVERY);
        self.host.settle_down(&mut self.scene);
        self.scene.judge.observe(self.scene.now);
        self.pass_time(self.scene.now + AFTERMATH);
        let deadline = self.scene.now + Duration::from_secs(10);
        while self.host.is_reading() && self.scene.now < deadline {
            self.pass_time(self.scene.now + UPKEEP_EVERY);
        }
        let Scene { judge, cluster, now, .. } = &mut self.scene;
        if self.host.inspect(|memory| memory.status(*now).claims) != Some(0) {
            judge.broken(Promise::Bounded, "claims are never let go".into());
        }
        let duplicates = judge.conclude(cluster);
        let (written, dropped, excused) = (cluster.entries.len() as u64, judge.dropped, judge.excused);
        judge
            .verdict
            .take()
            .map_or(Ok(Summary { written, dropped, duplicates, excused, ..self.summary }), Err)
    }

    fn next_step(&mut self) -> Option<(Time, Step)> {
        self.connections.retain(|connection| !connection.is_over());
        let mut next: Option<(Time, Step)> = None;
        let mut offer = |at: Option<Time>, step| {
            if let Some(at) = at.filter(|&at| next.is_none_or(|(earliest, _)| at < earliest)) {
                next = Some((at, step));
            }
        };
        for (at, connection) in self.connections.iter().enumerate() {
            let awake_at = self.host.awake_at(connection.replica);
            offer(connection.proxy_due_at().map(|due| due.max(awake_at)), Step::Proxy(at));
            offer(connection.to_broker.due_at(), Step::Broker(at));
            offer(connection.to_client.due_at(), Step::Reply(at));
        }
        self.clients.iter().for_each(|client| offer(client.wake_at, Step::Client(client.id)));
        next
    }

    fn pass_time(&mut self, until: Time) {
        self.let_reader_work(until);
        if until > self.upkeep_at + UPKEEP_EVERY {
            // Of the rounds in a quiet spell few can find anything new: the first, the last, and
            // those after a claim has run out.
            self.pass_time(self.upkeep_at);
            let quiet_since = self.scene.now;
            self.let_reader_work(until);
            for at in CLAIMS_RUN_OUT.map(|span| quiet_since + span).into_iter().filter(|&at| at < until) {
                self.upkeep_at = at;
                self.pass_time(at);
                self.let_reader_work(until);
            }
        }
        let now = self.scene.now.max(until);
        self.scene.now = now;
        TELLING.set(TELLING.get().map(|_| now.0 - START.0));
        if now >= self.upkeep_at {
            self.upkeep_at = now + UPKEEP_EVERY;
            self.host.upkeep(&mut self.scene);
            self.scene.judge.observe(now);
        }
    }

    /// The log reader has a round at a time, until it is done or can only be waiting for something.
    fn let_reader_work(&mut self, until: Time) {
        let patience = self.scene.now + LOOK_UP_LASTS;
        while self.host.is_reading() && self.upkeep_at < until.min(patience) {
            self.pass_time(self.upkeep_at);
        }
    }

    fn take(&mut self, step: Step) {
        match step {
            Step::Client(client) => self.run_client(client),
            Step::Proxy(at) => self.connections[at].run_proxy(&mut self.scene),
            Step::Broker(at) => self.run_broker(at),
            Step::Reply(at) => {
                let Connection { client, node, to_client, to_proxy, .. } = &mut self.connections[at];
                let (client, node) = (*client, *node);
                match to_client.receive(self.scene.now).flatten() {
                    Some(reply) => {
                        let reply = rewrite_addresses(reply, &mut self.scene.judge);
                        self.clients[client].receive(node, &reply, &mut self.scene);
                    }
                    None => {
                        note!("client {client} loses node {node}");
                        to_proxy.send(None, &mut self.scene);
                        self.clients[client].disconnected(node, &mut self.scene);
                    }
                }
                self.run_client(client);
            }
        }
    }

    fn run_client(&mut self, client: usize) {
        let scene = &mut self.scene;
        self.clients[client].act(scene);
        for (node, frame) in self.clients[client].outbox.drain(..) {
            let open = self.connections.iter().position(|connection| {
                (connection.client, connection.node) == (client, node)
                    && connection.to_client.is_listened_to()
            });
            if open.is_none() && frame.is_some() {
                let replica = scene.chance.below(H::REPLICAS);
                let exchange = self.host.replica(replica).map(Exchange::new);
                note!("client {client} reaches node {node} through replica {replica}");
                self.connections.push(Connection::new(client, node, replica, exchange, scene));
            }
            let Some(at) = open.or(frame.as_ref().map(|_| self.connections.len() - 1)) else { continue };
            if frame.is_none() {
                self.connections[at].to_client.discard();
            }
            self.connections[at].to_proxy.send(frame, scene);
        }
    }

    fn run_broker(&mut self, at: usize) {
        let (connection, scene) = (&mut self.connections[at], &mut self.scene);
        let Some(frame) = connection.to_broker.receive(scene.now).flatten() else {
            return connection.from_broker.send(None, scene);
        };
        let Scene { cluster, chance, plan, stormy, judge, now, .. } = scene;
        let mishap = || {
            plan.mishap_odds.filter(|&odds| *stormy && chance.one_in(odds))?;
            self.summary.faults += 1;
            judge.disturbed = true;
            Some(chance.pick(&[Mishap::Before, Mishap::After])(chance.below(66)))
        };
        let before = cluster.entries.len();
        let response = cluster.handle((connection.client, connection.node), &frame, *now, mishap);
        judge.strays.extend(connection.closed_at.map(|at| (before..cluster.entries.len(), at)));
        match response {
            Response::Frame(frame) => connection.from_broker.send(Some(frame), scene),
            Response::Nothing => {}
            Response::Close => {
                connection.to_broker.discard();
                connection.from_broker.send(None, scene);
            }
        }
    }
}

/// What the connection task does to every reply, by the API that the exchange names.
fn rewrite_addresses(mut reply: Reply, judge: &mut Judge) -> Reply {
    let addressed = reply.api.and_then(|api| Addressed::find(api, &reply.frame).unwrap());
    if let Some(frame) = addressed.map(|addressed| addressed.rewrite(|_| Some(("proxy", 19092)))) {
        reply.frame = frame;
    }
    if reply.frame.windows(BROKER_HOST.len()).any(|bytes| bytes == BROKER_HOST.as_bytes()) {
        judge.broken(Promise::NoWayRound, "a broker's address reaches a client".into());
    }
    reply
}
