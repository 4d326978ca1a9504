//! One real broker of Kafka 2, with its ZooKeeper.

use std::sync::LazyLock;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::incremental_alter_configs_request::{AlterConfigsResource, AlterableConfig};
use kafka_protocol::messages::{IncrementalAlterConfigsRequest, MetadataRequest};

use super::admin::Topic;
use super::ports::Ports;
use super::process::{self, Process};
use super::raw::{Batch, Connection, Record, produce_request, text};
use super::relay::Relay;
use super::{retry, topics, unique, wait_until};

const PROPERTIES: &str = "
broker.id=1
log.dirs=data
listener.security.protocol.map=PLAINTEXT:PLAINTEXT,RELAYED:PLAINTEXT
auto.create.topics.enable=false
offsets.topic.replication.factor=1
transaction.state.log.replication.factor=1
transaction.state.log.min.isr=1
transaction.state.log.num.partitions=1
zookeeper.connection.timeout.ms=180000
zookeeper.session.timeout.ms=60000
log.cleaner.enable=false
log.index.size.max.bytes=1048576
num.network.threads=1
num.io.threads=3
background.threads=2
";

pub struct OldKafka {
    pub address: String,
    /// The address of a second listener, which leads through `relay`.
    pub relayed: String,
    pub relay: Relay,
    _processes: [Process; 2],
    _ports: Ports,
}

impl OldKafka {
    /// Kafka 2.8.2, which has topic ids. Tests share it, each with topics of its own.
    pub fn v2_8() -> &'static Self {
        static SHARED: LazyLock<OldKafka> = LazyLock::new(|| OldKafka::start("kafka-2.8"));
        &SHARED
    }

    /// Kafka 2.7.2, which has none.
    pub fn v2_7() -> &'static Self {
        static SHARED: LazyLock<OldKafka> = LazyLock::new(|| OldKafka::start("kafka-2.7"));
        &SHARED
    }

    fn start(part: &str) -> Self {
        let (dir, ports) = (process::scratch(part), Ports::reserve());
        let run = |name: &str, class: &str, properties: String| {
            let file = dir.join(format!("{name}.properties"));
            std::fs::write(&file, properties).unwrap();
            let mut java = process::java(&[part]);
            java.arg(class).arg(file).current_dir(&dir);
            Process::spawn(java, &dir.join(format!("{name}.log")))
        };
        let zookeeper = run(
            "zookeeper",
            "org.apache.zookeeper.server.ZooKeeperServerMain",
            format!(
                "dataDir=zookeeper\nclientPortAddress=127.0.0.1\nclientPort={}\n\
                 admin.enableServer=false\nforceSync=no\npreAllocSize=1024",
                ports.port(1)
            ),
        );
        let [address, zookeeper_address, relayed, behind_relay] =
            [0, 1, 2, 3].map(|index| ports.address(index));
        let relay = Relay::default();
        relay.route(&relayed, &behind_relay);
        let own = format!(
            "listeners=PLAINTEXT://{address},RELAYED://{behind_relay}\n\
             advertised.listeners=PLAINTEXT://{address},RELAYED://{relayed}\n\
             zookeeper.connect={zookeeper_address}"
        );
        let mut processes = [run("broker", "kafka.Kafka", format!("{PROPERTIES}{own}")), zookeeper];
        retry("the broker to lead its cluster", || {
            for process in &mut processes {
                assert!(process.is_running(), "it ended:\n{}", process.log());
            }
            let metadata = Connection::try_open(&address)?.try_call(4, &MetadataRequest::default())?;
            anyhow::ensure!(metadata.controller_id.0 == 1 && metadata.brokers.len() == 1, "{metadata:?}");
            Ok(())
        });
        Self { address, relayed, relay, _processes: processes, _ports: ports }
    }

    pub fn topic(&self, prefix: &str) -> Topic {
        topics::create(&self.address, &[unique(prefix)]).remove(0)
    }

    /// Puts the topic below `min.insync.replicas`, or back. Kafka 2 lets that exceed the replicas that exist.
    pub fn set_short_of_replicas(&self, topic: &Topic, is_short: bool) {
        const TOPIC: i8 = 2;
        let (minimum, error) = if is_short {
            ("2", ResponseError::NotEnoughReplicas)
        } else {
            ("1", ResponseError::MessageTooLarge)
        };
        let config =
            AlterableConfig::default().with_name(text("min.insync.replicas")).with_value(Some(text(minimum)));
        let resource = AlterConfigsResource::default().with_resource_type(TOPIC).with_configs(vec![config]);
        let request = IncrementalAlterConfigsRequest::default()
            .with_resources(vec![resource.with_resource_name(text(&topic.name))]);
        let mut broker = Connection::open(&self.address);
        assert_eq!(broker.call(1, &request).responses[0].error_code, 0);

        // A broker counts replicas before it checks a batch's size, so this shows the change and writes nothing.
        let probe =
            produce_request(-1, &[(topic, 0, Batch::of([Record::keyless(vec![0; 1_100_000])]).encode())]);
        wait_until("the setting to apply", || {
            broker.call(topics::PRODUCE, &probe).responses[0].partition_responses[0].error_code
                == error.code()
        });
    }
}
