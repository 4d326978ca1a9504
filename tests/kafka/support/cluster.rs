//! A real Kafka cluster: KRaft nodes that are each a broker and a controller.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::LazyLock;

use base64::Engine;
use parking_lot::Mutex;

use super::ports::Ports;
use super::process::{self, Process, Signal};
use super::raw::Connection;
use super::relay::Relay;
use super::retry;

/// For the brokers' own traffic and for the tests' view of the log. It never has faults or logins.
pub const PLAINTEXT: &str = "PLAINTEXT";
/// Advertises the addresses of `Cluster::relay`, so all of its traffic can be given faults.
pub const RELAYED: &str = "RELAYED";
const CONTROLLER: &str = "CONTROLLER";

const PROPERTIES: &str = "
process.roles=broker,controller
controller.listener.names=CONTROLLER
inter.broker.listener.name=PLAINTEXT
auto.create.topics.enable=false
offsets.topic.num.partitions=1
transaction.state.log.num.partitions=1
share.coordinator.state.topic.num.partitions=1
group.initial.rebalance.delay.ms=0
transaction.abort.timed.out.transaction.cleanup.interval.ms=500
auto.leader.rebalance.enable=false
log.cleaner.dedupe.buffer.size=4194304
log.index.size.max.bytes=1048576
num.network.threads=1
num.io.threads=3
background.threads=2
replica.fetch.backoff.ms=100
";

pub struct ClusterBuilder {
    nodes: i32,
    part: &'static str,
    listeners: Vec<Listener>,
    properties: Vec<String>,
    format_args: Vec<String>,
}

struct Listener {
    name: String,
    protocol: String,
    advertised_host: String,
}

pub struct Cluster {
    /// Stands in front of the listener `RELAYED` of every node.
    pub relay: Relay,
    pub dir: PathBuf,
    settings: ClusterBuilder,
    nodes: BTreeMap<i32, Node>,
}

struct Node {
    ports: Ports,
    process: Mutex<Option<Process>>,
    paused: Mutex<bool>,
}

impl ClusterBuilder {
    /// Kafka 3.9 in place of the newest release.
    pub fn kafka_3(mut self) -> Self {
        self.part = "kafka-3";
        self
    }

    /// Another listener on 127.0.0.1, such as `("SECURE", "SASL_SSL", "localhost")`.
    pub fn listener(mut self, name: &str, protocol: &str, advertised_host: &str) -> Self {
        let (name, protocol, advertised_host) = (name.into(), protocol.into(), advertised_host.into());
        self.listeners.push(Listener { name, protocol, advertised_host });
        self
    }

    /// Lines for every node's properties file. They override the defaults.
    pub fn properties(mut self, lines: &str) -> Self {
        self.properties.push(lines.into());
        self
    }

    /// More arguments for formatting the storage, such as `--add-scram`.
    pub fn format_args(mut self, args: &[&str]) -> Self {
        self.format_args.extend(args.iter().map(|&arg| arg.into()));
        self
    }

    /// A dead broker loses its partitions within seconds. A starved one does too, so this is not the default.
    pub fn quick_failover(self) -> Self {
        self.properties(
            "broker.heartbeat.interval.ms=400\nbroker.session.timeout.ms=3000\nreplica.lag.time.max.ms=5000",
        )
    }

    pub fn start(self) -> Cluster {
        let node = |id| (id, Node { ports: Ports::reserve(), process: None.into(), paused: false.into() });
        let cluster = Cluster {
            nodes: (1..=self.nodes).map(node).collect(),
            relay: Relay::default(),
            dir: process::scratch("cluster"),
            settings: self,
        };
        for id in cluster.node_ids() {
            let direct = cluster.nodes[&id].ports.address(cluster.listener_index(RELAYED));
            cluster.relay.route(&cluster.address(id, RELAYED), &direct);
        }
        // A first byte of zero keeps the text from starting with a dash.
        let cluster_id = (fastrand::u128(..) >> 8).to_be_bytes();
        let cluster_id = base64::prelude::BASE64_URL_SAFE_NO_PAD.encode(cluster_id);
        std::thread::scope(|scope| {
            for id in cluster.node_ids() {
                let (cluster, cluster_id) = (&cluster, &cluster_id);
                scope.spawn(move || cluster.format(id, cluster_id));
            }
        });
        cluster.node_ids().for_each(|id| cluster.boot(id));
        cluster.wait_until_whole();
        cluster
    }
}

impl Cluster {
    /// Node ids count from 1.
    pub fn with_nodes(nodes: i32) -> ClusterBuilder {
        ClusterBuilder { nodes, part: "kafka", listeners: vec![], properties: vec![], format_args: vec![] }
            .listener(PLAINTEXT, PLAINTEXT, "127.0.0.1")
            .listener(RELAYED, PLAINTEXT, "127.0.0.1")
            .listener(CONTROLLER, PLAINTEXT, "127.0.0.1")
    }

    /// The three brokers that most tests share, each with topics of its own. Never break these.
    pub fn shared() -> &'static Self {
        static SHARED: LazyLock<Cluster> = LazyLock::new(|| {
            let nodes = std::env::var("KDEDUP_TEST_NODES").map_or(3, |nodes| nodes.parse().unwrap());
            Cluster::with_nodes(nodes).start()
        });
        &SHARED
    }

    pub fn node_ids(&self) -> std::ops::RangeInclusive<i32> {
        1..=self.settings.nodes
    }

    /// The nodes that are neither killed nor paused.
    pub fn live_nodes(&self) -> Vec<i32> {
        let is_live = |node: &Node| node.process.lock().is_some() && !*node.paused.lock();
        self.node_ids().filter(|id| is_live(&self.nodes[id])).collect()
    }

    pub fn bootstrap(&self) -> String {
        self.bootstrap_of(PLAINTEXT)
    }

    pub fn bootstrap_of(&self, listener: &str) -> String {
        self.node_ids().map(|id| self.address(id, listener)).collect::<Vec<_>>().join(",")
    }

    /// The address that a node advertises for a listener.
    pub fn address(&self, node: i32, listener: &str) -> String {
        let index = self.listener_index(listener);
        let port = self.nodes[&node].ports.port(if listener == RELAYED { Ports::COUNT - 1 } else { index });
        format!("{}:{port}", self.settings.listeners[usize::from(index)].advertised_host)
    }

    pub fn connect(&self, node: i32) -> anyhow::Result<Connection> {
        Connection::try_open(&self.address(node, PLAINTEXT))
    }

    /// As `kill -9` does.
    pub fn kill(&self, node: i32) {
        self.nodes[&node].process.lock().take().expect("the node is not running");
    }

    /// A controlled shutdown, which hands over the node's partitions first.
    pub fn stop(&self, node: i32) {
        let mut process = self.nodes[&node].process.lock().take().expect("the node is not running");
        process.signal(Signal::TERM);
        process.wait();
    }

    /// Starts a node that was killed or stopped, without waiting for it.
    pub fn boot(&self, node: i32) {
        let mut java = process::java(&[self.settings.part]);
        java.arg("kafka.Kafka").arg(self.file(node, "properties"));
        let old = self.nodes[&node].process.lock().replace(Process::spawn(java, &self.file(node, "log")));
        assert!(old.is_none(), "the node was running");
    }

    pub fn pause(&self, node: i32) {
        *self.nodes[&node].paused.lock() = true;
        self.signal(node, Signal::STOP);
    }

    pub fn resume(&self, node: i32) {
        self.signal(node, Signal::CONT);
        *self.nodes[&node].paused.lock() = false;
    }

    /// Waits until every live node lists exactly the live nodes.
    pub fn wait_until_whole(&self) {
        let live = self.live_nodes();
        for &id in &live {
            retry("the brokers to see each other", || {
                let mut process = self.nodes[&id].process.lock();
                let process = process.as_mut().unwrap();
                assert!(process.is_running(), "node {id} ended:\n{}", process.log());
                let brokers = self.connect(id)?.metadata(&[])?.brokers;
                anyhow::ensure!(brokers.len() == live.len(), "node {id} lists {brokers:?}");
                Ok(())
            });
        }
    }

    /// Runs one of Kafka's command-line tools, such as `org.apache.kafka.tools.TopicCommand`.
    #[track_caller]
    pub fn run_tool(&self, class: &str, args: &[&str]) -> String {
        process::run(process::java(&[self.settings.part]).arg(class).args(args))
    }

    fn signal(&self, node: i32, signal: Signal) {
        self.nodes[&node].process.lock().as_ref().expect("the node is not running").signal(signal);
    }

    fn format(&self, node: i32, cluster_id: &str) {
        let file = self.file(node, "properties");
        std::fs::write(&file, self.properties(node)).unwrap();
        let mut args = vec!["format", "-t", cluster_id, "-c", file.to_str().unwrap()];
        args.extend(self.settings.format_args.iter().map(String::as_str));
        self.run_tool("kafka.tools.StorageTool", &args);
    }

    fn properties(&self, node: i32) -> String {
        let (mut bound, mut advertised, mut protocols) = (vec![], vec![], vec![]);
        for (index, Listener { name, protocol, .. }) in (0..).zip(&self.settings.listeners) {
            bound.push(format!("{name}://{}", self.nodes[&node].ports.address(index)));
            advertised.push(format!("{name}://{}", self.address(node, name)));
            protocols.push(format!("{name}:{protocol}"));
        }
        let voters: Vec<_> =
            self.node_ids().map(|id| format!("{id}@{}", self.address(id, CONTROLLER))).collect();
        let replicas = self.replicas();
        let in_sync = replicas / 2 + 1;
        [
            PROPERTIES.to_owned(),
            format!("node.id={node}"),
            format!("log.dirs={}", self.file(node, "data").display()),
            format!("listeners={}", bound.join(",")),
            format!("advertised.listeners={}", advertised.join(",")),
            format!("listener.security.protocol.map={}", protocols.join(",")),
            format!("controller.quorum.voters={}", voters.join(",")),
            format!("default.replication.factor={replicas}"),
            format!("min.insync.replicas={in_sync}"),
            format!("offsets.topic.replication.factor={replicas}"),
            format!("transaction.state.log.replication.factor={replicas}"),
            format!("transaction.state.log.min.isr={in_sync}"),
            format!("share.coordinator.state.topic.replication.factor={replicas}"),
            format!("share.coordinator.state.topic.min.isr={in_sync}"),
            self.settings.properties.join("\n"),
        ]
        .join("\n")
    }

    pub fn replicas(&self) -> i32 {
        self.settings.nodes.min(3)
    }

    fn listener_index(&self, name: &str) -> u16 {
        let index = self.settings.listeners.iter().position(|listener| listener.name == name);
        index.expect("no such listener") as u16
    }

    fn file(&self, node: i32, extension: &str) -> PathBuf {
        self.dir.join(format!("node-{node}.{extension}"))
    }
}
