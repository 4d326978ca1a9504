//! Brokers that say less than Kafka 4: real ones of Kafka 2, and Kafka 4 in disguise. docs/brokers.md lists them.

use std::time::Duration;

use crate::support::admin::Topic;
use crate::support::cluster::Cluster;
use crate::support::disguise::Disguise;
use crate::support::driver::{Client, Driver, Options};
use crate::support::network::Network;
use crate::support::old_kafka::OldKafka;
use crate::support::proxy::Proxy;
use crate::support::topics::{self, write};
use crate::support::{numbered, unique};

/// Longer than the proxy trusts anything that a broker has told it.
const PAUSE: Duration = Duration::from_millis(1_100);

/// Makes a module for each broker, with a test of each scenario.
macro_rules! test_brokers {
    ($($name:ident = $broker:expr;)+) => {$(
        mod $name {
            use super::*;
            test_brokers!(@each $broker,
                a_client_that_sends_no_api_versions_is_deduplicated,
                new_records_cost_no_request,
                real_clients_are_deduplicated,
                a_window_is_read_from_the_log,
                a_topic_that_is_created_again_starts_empty,
                a_topic_that_is_created_again_is_noticed_though_it_has_grown,
                check_and_scan_work);
        }
    )+};
    (@each $broker:expr, $($scenario:ident),+) => {$(
        #[test]
        fn $scenario() {
            let broker = $broker;
            super::$scenario(&broker);
            assert_eq!(broker.network.traffic().unsupported_requests, 0);
        }
    )+};
}

test_brokers! {
    kafka_2_8 = Broker::old(OldKafka::v2_8());
    kafka_2_7 = Broker::old(OldKafka::v2_7());
    no_cluster_id = Broker::disguised(Disguise::NO_CLUSTER_ID);
    like_redpanda = Broker::disguised(Disguise::REDPANDA);
    like_event_hubs_with_old_metadata = Broker::without_rights(Disguise::EVENT_HUBS_OLD_METADATA);
    like_event_hubs_with_absent_operations = Broker::without_rights(Disguise::EVENT_HUBS_ABSENT_OPERATIONS);
    like_event_hubs_with_zero_operations = Broker::without_rights(Disguise::EVENT_HUBS_ZERO_OPERATIONS);
}

struct Broker {
    /// The way past the network and its disguise.
    direct: String,
    network: Network,
    topic: Topic,
    /// Whether Metadata says what a client may do. If not, only a write that succeeded shows it.
    reports_rights: bool,
}

impl Broker {
    fn old(kafka: &OldKafka) -> Self {
        Self::new(kafka.address.clone(), Disguise::NONE)
    }

    fn disguised(disguise: Disguise) -> Self {
        Self::new(Cluster::shared().bootstrap(), disguise)
    }

    fn without_rights(disguise: Disguise) -> Self {
        Self { reports_rights: false, ..Self::disguised(disguise) }
    }

    fn new(direct: String, disguise: Disguise) -> Self {
        let topic = topics::create(&direct, &[unique("brokers")]).remove(0);
        Self { network: Network::disguised(&direct, disguise), direct, topic, reports_rights: true }
    }

    fn proxy(&self) -> Proxy {
        Proxy::to(&self.network.bootstrap()).args(&["--topic", &self.topic.name]).started()
    }

    fn keys(&self) -> Vec<String> {
        topics::read(&self.direct, &self.topic, "%k")
    }

    fn create_topic_again(&self) {
        topics::delete(&self.direct, std::slice::from_ref(&self.topic));
        topics::create(&self.direct, std::slice::from_ref(&self.topic.name));
        std::thread::sleep(PAUSE);
    }
}

fn a_client_that_sends_no_api_versions_is_deduplicated(broker: &Broker) {
    let (proxy, topic) = (broker.proxy(), &broker.topic);
    let mut producer = topics::leader(&proxy.bootstrap(), topic);
    for keys in [&["a"][..], &["a"], &["a"], &["a", "b"]] {
        write(&mut producer, topic, keys);
    }
    assert_eq!(broker.keys(), ["a", "b"]);
    assert_eq!(proxy.records(topic, "dropped"), 3);

    // A connection that starts with a duplicate has not yet shown its right to write.
    write(&mut topics::leader(&proxy.bootstrap(), topic), topic, &["a"]);
    let passed = usize::from(!broker.reports_rights);
    assert_eq!(broker.keys(), ["a", "b", "a"][..2 + passed]);
    assert_eq!(proxy.unsure(topic, "unverified"), passed as u64);
}

fn new_records_cost_no_request(broker: &Broker) {
    let (proxy, topic) = (broker.proxy(), &broker.topic);
    let mut producer = topics::leader(&proxy.bootstrap(), topic);
    write(&mut producer, topic, &["first"]);
    let before = broker.network.producers_traffic().other_requests;
    assert!(before <= 3, "{before} requests came before the first write");
    std::thread::sleep(PAUSE);
    numbered(0..20).for_each(|key| _ = write(&mut producer, topic, &[&key]));
    assert_eq!(broker.network.producers_traffic().other_requests, before);
    assert_eq!(broker.keys().len(), 21);
}

fn real_clients_are_deduplicated(broker: &Broker) {
    let (proxy, topic) = (broker.proxy(), &broker.topic);
    let clients = [
        (Client::Java, Options::idempotent()),
        (Client::Librdkafka, Options::default()),
        (Client::FranzGo, Options::idempotent()),
    ];
    for (start, (client, options)) in (0..).step_by(200).zip(&clients) {
        let mut driver = Driver::producer(*client, &proxy.bootstrap(), options);
        driver.produce(topic, numbered(start..start + 100));
        driver.produce(topic, numbered(0..start + 200));
    }
    assert_eq!(broker.keys(), numbered(0..200 * clients.len()).collect::<Vec<_>>());
}

fn a_window_is_read_from_the_log(broker: &Broker) {
    let topic = &broker.topic;
    write(&mut topics::leader(&broker.direct, topic), topic, &["before"]);
    let mut proxy = broker.proxy();
    for key in ["new", "after a restart"] {
        proxy.wait_until_warm(topic);
        let mut producer = topics::leader(&proxy.bootstrap(), topic);
        write(&mut producer, topic, &[key]);
        write(&mut producer, topic, &["before", "new"]);
        proxy.restart();
    }
    assert_eq!(broker.keys(), ["before", "new", "after a restart"]);
}

fn a_topic_that_is_created_again_starts_empty(broker: &Broker) {
    let (mut proxy, topic) = (broker.proxy(), &broker.topic);
    let mut producer = topics::leader(&proxy.bootstrap(), topic);
    write(&mut producer, topic, &["a", "b", "c"]);
    write(&mut producer, topic, &["a"]);

    broker.create_topic_again();
    // The new topic may have another leader.
    let mut producer = topics::leader(&proxy.bootstrap(), topic);
    write(&mut producer, topic, &["a"]);
    assert_eq!(broker.keys(), ["a"]);
    if !broker.reports_rights {
        // That write went unverified, so the new window has to learn it from the log.
        proxy.wait_for_log("offsets have gone back");
        proxy.wait_until_warm(topic);
    }
    write(&mut producer, topic, &["a", "b"]);
    assert_eq!(broker.keys(), ["a", "b"]);

    proxy.kill();
    broker.create_topic_again();
    proxy.start();
    let mut producer = topics::leader(&proxy.bootstrap(), topic);
    write(&mut producer, topic, &["b"]);
    proxy.wait_until_warm(topic);
    write(&mut producer, topic, &["a", "b"]);
    assert_eq!(broker.keys(), ["b", "a"]);
}

/// New records go upstream unquestioned, so the log is longer than ever by the time that a twin is found.
fn a_topic_that_is_created_again_is_noticed_though_it_has_grown(broker: &Broker) {
    let (proxy, topic) = (broker.proxy(), &broker.topic);
    write(&mut topics::leader(&proxy.bootstrap(), topic), topic, &["a", "b"]);
    broker.create_topic_again();
    let mut producer = topics::leader(&proxy.bootstrap(), topic);
    write(&mut producer, topic, &["c", "d", "e"]);
    write(&mut producer, topic, &["a"]);
    assert_eq!(broker.keys(), ["c", "d", "e", "a"]);
}

/// The first duplicate empties the window once more, and must wait until the log has refilled it.
#[test]
fn a_topic_without_an_id_that_was_seen_to_be_gone_is_deduplicated_on_its_return() {
    let broker = Broker::old(OldKafka::v2_7());
    let (mut proxy, topic) = (broker.proxy(), &broker.topic);
    write(&mut topics::leader(&proxy.bootstrap(), topic), topic, &["a", "b"]);
    proxy.kill();
    topics::delete(&broker.direct, std::slice::from_ref(topic));
    std::thread::sleep(PAUSE);
    proxy.start();
    proxy.wait_for_log("offsets have gone back");
    std::thread::sleep(PAUSE);

    topics::create(&broker.direct, std::slice::from_ref(&topic.name));
    std::thread::sleep(PAUSE);
    let mut producer = topics::leader(&proxy.bootstrap(), topic);
    write(&mut producer, topic, &["a"]);
    write(&mut producer, topic, &["a", "b"]);
    assert_eq!(broker.keys(), ["a", "b"]);
}

fn check_and_scan_work(broker: &Broker) {
    let topic = &broker.topic;
    write(&mut topics::leader(&broker.direct, topic), topic, &["a", "b", "a"]);
    let run = |command: &str| -> serde_json::Value {
        let args = [command, "--json", "--upstream", &broker.network.bootstrap(), "--topic", &topic.name];
        let output = Proxy::unconfigured().cli(&args);
        assert!(output.status.success(), "{output:?}");
        serde_json::from_slice(&output.stdout).unwrap()
    };
    assert_eq!(run("check")["errors"], serde_json::json!([]));
    let scanned = run("scan");
    assert_eq!(scanned["topics"][0]["duplicates"], 1, "{scanned}");
}
