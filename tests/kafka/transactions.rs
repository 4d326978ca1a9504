//! Transactions: version 2 with Java and franz-go, version 1 with librdkafka, all read at `read_committed`.

use kafka_protocol::messages::add_partitions_to_txn_request::AddPartitionsToTxnTopic;
use kafka_protocol::messages::offset_fetch_request::OffsetFetchRequestTopic;
use kafka_protocol::messages::{
    AddPartitionsToTxnRequest, EndTxnRequest, InitProducerIdRequest, OffsetFetchRequest,
};

use crate::support::admin::Topic;
use crate::support::cluster::Cluster;
use crate::support::driver::{Client, Driver, Options};
use crate::support::log::Isolation;
use crate::support::process::{self, Process};
use crate::support::proxy::Proxy;
use crate::support::raw::{Batch, Connection, Coordinator, Numbering, produce_request, text};
use crate::support::{assert_same_keys, numbered, retry, test_each, unique, wait_until};

struct Stage {
    cluster: &'static Cluster,
    topic: Topic,
    proxy: Proxy,
}

impl Stage {
    fn new() -> Self {
        let cluster = Cluster::shared();
        let topic = cluster.topic("transactions", 1);
        Self { proxy: Proxy::deduplicating(cluster, &topic), cluster, topic }
    }

    fn producer(&self, client: Client, id: &str) -> Driver {
        Driver::producer(client, &self.proxy.bootstrap(), &Options::transactional(id))
    }

    /// Opens a transaction and sends each key in a batch of its own.
    #[track_caller]
    fn write(&self, driver: &mut Driver, keys: &[&str]) {
        driver.begin().unwrap();
        for key in keys {
            driver.produce(&self.topic, [key]);
        }
    }

    #[track_caller]
    fn commit(&self, driver: &mut Driver, keys: &[&str]) {
        self.write(driver, keys);
        driver.commit().unwrap();
    }

    fn keys(&self) -> Vec<String> {
        self.cluster.keys(&self.topic)
    }
}

test_each!(a_commit_drops_duplicates_and_is_remembered);
fn a_commit_drops_duplicates_and_is_remembered(client: Client) {
    let stage = Stage::new();
    let mut driver = stage.producer(client, &unique("id"));
    stage.commit(&mut driver, &["a", "b", "a"]);
    driver.begin().unwrap();
    driver.produce(&stage.topic, ["b", "c", "c", "d"]);
    driver.commit().unwrap();
    stage.proxy.connect(&stage.topic, 0).produce(&stage.topic, 0, &Batch::keys(["d", "e"]));
    stage.commit(&mut driver, &["e", "f"]);
    assert_eq!(stage.keys(), ["a", "b", "c", "d", "e", "f"]);
}

test_each!(an_abort_leaves_no_trace);
fn an_abort_leaves_no_trace(client: Client) {
    let stage = Stage::new();
    let mut driver = stage.producer(client, &unique("id"));
    stage.commit(&mut driver, &["a"]);
    for keys in [&["a", "b", "c", "b"][..], &["a"]] {
        stage.write(&mut driver, keys);
        driver.abort().unwrap();
    }
    stage.commit(&mut driver, &["c", "a", "b"]);
    assert_eq!(stage.keys(), ["a", "c", "b"]);
}

test_each!(a_fenced_transaction_leaves_no_trace);
fn a_fenced_transaction_leaves_no_trace(client: Client) {
    let (stage, id) = (Stage::new(), unique("id"));
    let mut zombie = stage.producer(client, &id);
    stage.write(&mut zombie, &["a", "b"]);
    let mut successor = stage.producer(client, &id);
    stage.commit(&mut successor, &["b"]);
    zombie.commit().unwrap_err();
    stage.commit(&mut successor, &["a", "b"]);
    assert_eq!(stage.keys(), ["b", "a"]);
}

test_each!(a_timed_out_transaction_leaves_no_trace);
fn a_timed_out_transaction_leaves_no_trace(client: Client) {
    let stage = Stage::new();
    let options = Options { transaction_timeout_ms: Some(8_000), ..Options::transactional(&unique("id")) };
    let mut slow = Driver::producer(client, &stage.proxy.bootstrap(), &options);
    stage.write(&mut slow, &["a", "a"]);
    // Reading waits for the broker to abort the transaction.
    assert!(stage.keys().is_empty());
    slow.commit().unwrap_err();
    stage.commit(&mut stage.producer(client, &unique("id")), &["a"]);
    assert_eq!(stage.keys(), ["a"]);
}

test_each!(a_transaction_of_only_duplicates_commits_with_its_offsets);
fn a_transaction_of_only_duplicates_commits_with_its_offsets(client: Client) {
    let (stage, group) = (Stage::new(), unique("group"));
    let mut driver = stage.producer(client, &unique("id"));
    stage.commit(&mut driver, &["a", "b"]);
    stage.commit(&mut driver, &["b", "a"]);
    stage.write(&mut driver, &["a"]);
    driver.send_offset(&group, &stage.topic, 2).unwrap();
    driver.commit().unwrap();
    stage.commit(&mut driver, &["c"]);
    assert_eq!(stage.keys(), ["a", "b", "c"]);

    let mut coordinator = Connection::to_coordinator(&stage.cluster.bootstrap(), Coordinator::Group, &group);
    let wanted =
        OffsetFetchRequestTopic::default().with_name(text(&stage.topic.name)).with_partition_indexes(vec![0]);
    let request = OffsetFetchRequest::default().with_group_id(text(&group)).with_topics(Some(vec![wanted]));
    wait_until("the offset", || coordinator.call(7, &request).topics[0].partitions[0].committed_offset == 2);
}

test_each!(a_twin_in_another_open_transaction_justifies_no_drop);
fn a_twin_in_another_open_transaction_justifies_no_drop(client: Client) {
    let stage = Stage::new();
    let [mut first, mut second] = [(); 2].map(|()| stage.producer(client, &unique("id")));
    for (key, first_commits, second_commits) in [("a", false, true), ("b", true, false), ("c", true, true)] {
        stage.write(&mut first, &[key]);
        stage.write(&mut second, &[key]);
        for (driver, commits) in [(&mut first, first_commits), (&mut second, second_commits)] {
            if commits { driver.commit() } else { driver.abort() }.unwrap();
        }
    }
    stage.commit(&mut first, &["a", "b", "c"]);
    assert_eq!(stage.keys(), ["a", "b", "c", "c"]);
    assert_eq!(stage.proxy.metrics().sum("kdedup_unsure_total", &[]), 3.0);
}

test_each!(an_open_transaction_survives_a_killed_proxy);
fn an_open_transaction_survives_a_killed_proxy(client: Client) {
    let mut stage = Stage::new();
    let mut driver = stage.producer(client, &unique("id"));
    stage.write(&mut driver, &["a", "a", "b"]);
    stage.proxy.restart();
    driver.produce(&stage.topic, ["b", "c"]);
    driver.commit().unwrap();
    stage.write(&mut driver, &["a", "c"]);
    stage.proxy.restart();
    driver.commit().unwrap();
    assert_eq!(stage.keys(), ["a", "b", "c"]);
}

test_each!(a_transaction_is_retried_whole_when_the_state_is_lost);
fn a_transaction_is_retried_whole_when_the_state_is_lost(client: Client) {
    let mut stage = Stage::new();
    let mut driver = stage.producer(client, &unique("id"));
    stage.write(&mut driver, &["a", "a"]);
    stage.proxy.restart_without_state();
    driver.send_keys(&stage.topic, ["b"]);
    driver.flush().remove(0).unwrap_err();
    driver.abort().unwrap();
    stage.commit(&mut driver, &["a", "a", "b"]);
    assert_eq!(stage.keys(), ["a", "b"]);
}

/// As a restored Flink job commits: with a saved id and epoch, and no InitProducerId.
#[test]
fn another_connection_can_commit_after_a_restart_with_or_without_the_state() {
    for keeps_state in [true, false] {
        let (mut stage, id) = (Stage::new(), unique("id"));
        let producer = write_by_hand(&stage, &id, Batch::keys(["a", "a", "b"]));
        if keeps_state {
            stage.proxy.restart()
        } else {
            stage.proxy.restart_without_state()
        };

        let commit = EndTxnRequest::default()
            .with_transactional_id(text(&id))
            .with_producer_id(producer.producer_id.into())
            .with_producer_epoch(producer.epoch)
            .with_committed(true);
        let mut coordinator =
            Connection::to_coordinator(&stage.proxy.bootstrap(), Coordinator::Transaction, &id);
        assert_eq!(coordinator.call(4, &commit).error_code, 0);
        assert_eq!(stage.keys(), ["a", "b"]);
        if keeps_state {
            stage.proxy.connect(&stage.topic, 0).produce(&stage.topic, 0, &Batch::keys(["a", "b", "c"]));
            assert_eq!(stage.keys(), ["a", "b", "c"]);
        }
    }
}

fn write_by_hand(stage: &Stage, id: &str, batch: Batch) -> Numbering {
    let mut coordinator = Connection::to_coordinator(&stage.proxy.bootstrap(), Coordinator::Transaction, id);
    let init = InitProducerIdRequest::default().with_transactional_id(Some(text(id)));
    let producer = coordinator.init_producer_with(&init.with_transaction_timeout_ms(300_000));
    let partition =
        AddPartitionsToTxnTopic::default().with_name(text(&stage.topic.name)).with_partitions(vec![0]);
    let join = AddPartitionsToTxnRequest::default()
        .with_v3_and_below_transactional_id(text(id))
        .with_v3_and_below_producer_id(producer.producer_id.into())
        .with_v3_and_below_producer_epoch(producer.epoch)
        .with_v3_and_below_topics(vec![partition]);
    coordinator.call(3, &join);
    let batch = Batch { transactional: true, ..batch }.numbered(producer, 0);
    let request =
        produce_request(-1, &[(&stage.topic, 0, batch.encode())]).with_transactional_id(Some(text(id)));
    let written = stage.proxy.connect(&stage.topic, 0).call(9, &request);
    assert_eq!(written.responses[0].partition_responses[0].error_code, 0);
    producer
}

#[test]
fn kafka_streams_stays_exactly_once_across_a_killed_proxy() {
    const ROUNDS: usize = 3;
    let mut stage = Stage::new();
    let cluster = stage.cluster;
    let (input, totals) = (cluster.topic("input", 2), cluster.topic("totals", 1));
    let (dir, mut java) = (process::scratch("streams"), process::java(&["kafka", "java"]));
    java.arg("StreamsApp").arg(stage.proxy.bootstrap()).arg(&dir).args([
        &input.name,
        &stage.topic.name,
        &totals.name,
    ]);
    let mut streams = Process::spawn(java, &dir.join("streams.log"));
    let mut source = Driver::producer(Client::FranzGo, &cluster.bootstrap(), &Options::default());

    // Each round repeats half of the last one, and the proxy dies as soon as its output begins.
    for round in 0..ROUNDS {
        source.produce(&input, numbered(round * 5_000..round * 5_000 + 10_000));
        let fresh = numbered(round * 5_000 + 5_000..usize::MAX).next().unwrap();
        wait_until("the round's output", || {
            assert!(streams.is_running(), "the application failed");
            let mut begun = false;
            cluster.read(&stage.topic, Isolation::Uncommitted, |record| begun |= record.key() >= &*fresh);
            begun
        });
        stage.proxy.restart();
    }
    let total = retry("the total", || {
        assert!(streams.is_running(), "the application failed");
        let total = cluster.log(&totals).last().map_or(0, |record| record.value().parse().unwrap());
        if total >= ROUNDS * 10_000 { Ok(total) } else { Err(total) }
    });
    assert_eq!(total, ROUNDS * 10_000);
    assert_same_keys(stage.keys(), numbered(0..ROUNDS * 5_000 + 5_000));
}
