//! A write whose outcome the proxy never heard is looked up in the log before its twin is decided.

use std::sync::Arc;

use kafka_protocol::messages::ApiKey;

use super::{passed, write};
use crate::support::admin::Topic;
use crate::support::cluster::{Cluster, RELAYED};
use crate::support::driver::{Client, Driver, Options};
use crate::support::proxy::Proxy;
use crate::support::raw::{Batch, Connection, Record, produce_request};
use crate::support::relay::{Fault, Trap};
use crate::support::{unique, wait_until};

struct Scene {
    cluster: &'static Cluster,
    topic: Topic,
    proxy: Proxy,
}

impl Scene {
    fn new(args: &[&str]) -> Self {
        let cluster = Cluster::shared();
        let topic = cluster.topic("doubt", 1);
        let proxy =
            Proxy::to(&cluster.bootstrap_of(RELAYED)).args(&["--topic", &topic.name]).args(args).started();
        Self { cluster, topic, proxy }
    }

    fn write(&self, batch: &Batch) {
        write(&self.proxy.bootstrap(), &self.topic, 0, batch);
    }

    /// Returns once the fault has struck, between the proxy and the broker.
    fn write_into(&self, fault: Fault, keys: &[&str]) -> (Arc<Trap>, Connection) {
        self.send_into(fault, &Batch::keys(keys))
    }

    fn send_into(&self, fault: Fault, batch: &Batch) -> (Arc<Trap>, Connection) {
        let trap = self.cluster.relay.trap(ApiKey::Produce, &self.topic.name, fault);
        let mut connection = self.proxy.connect(&self.topic, 0);
        connection.send(9, &produce_request(-1, &[(&self.topic, 0, batch.encode())])).unwrap();
        trap.wait();
        (trap, connection)
    }

    fn write_and_lose(&self, fault: Fault, keys: &[&str]) {
        self.write_into(fault, keys).1.assert_closed();
    }

    fn passed(&self, keys: &[&str]) -> Vec<String> {
        passed(self.cluster, &self.proxy, &self.topic, keys)
    }

    fn unsure(&self) -> u64 {
        self.proxy.metrics().sum("kdedup_unsure_total", &[("reason", "in_doubt")]) as u64
    }
}

#[test]
fn a_write_whose_response_was_lost_is_found() {
    let scene = Scene::new(&[]);
    scene.write_and_lose(Fault::LoseResponse, &["a", "b"]);
    assert_eq!(scene.passed(&["a", "b", "c"]), ["c"]);
    assert_eq!(scene.unsure(), 0);
}

#[test]
fn a_write_that_never_arrived_is_not() {
    let scene = Scene::new(&[]);
    scene.write_and_lose(Fault::LoseRequest, &["a", "b"]);
    assert_eq!(scene.passed(&["a", "b"]), ["a", "b"]);
    assert_eq!(scene.unsure(), 2);
}

#[test]
fn a_write_in_flight_at_a_crash_is_found_without_warming() {
    let mut scene = Scene::new(&["--warm", "false"]);
    let (trap, _connection) = scene.write_into(Fault::HoldResponse, &["a"]);
    scene.proxy.restart();
    trap.release();
    assert_eq!(scene.passed(&["a", "b"]), ["b"]);
}

#[test]
fn a_copy_from_before_a_tombstone_is_not_taken_for_the_write() {
    for (fault, expected) in [(Fault::LoseRequest, &["a"][..]), (Fault::LoseResponse, &[])] {
        let scene = Scene::new(&[]);
        // Past the proxy, so that its position stays behind and the look-up reads this copy.
        write(&scene.cluster.bootstrap(), &scene.topic, 0, &Batch::keys(["a"]));
        write(&scene.cluster.bootstrap(), &scene.topic, 0, &Batch::of([Record::tombstone("a")]));
        scene.write_and_lose(fault, &["a"]);
        assert_eq!(scene.passed(&["a"]), expected);

        scene.write(&Batch::of([Record::tombstone("a")]));
        scene.write_and_lose(fault, &["a"]);
        assert_eq!(scene.passed(&["a"]), expected);
    }
}

#[test]
fn an_earlier_tombstone_is_not_taken_for_one_that_may_yet_land() {
    let (scene, tombstone) = (Scene::new(&[]), Batch::of([Record::tombstone("a")]));
    scene.write(&Batch::keys(["other"]));
    // Past the proxy, so that its position stays behind and the look-up reads this copy.
    write(&scene.cluster.bootstrap(), &scene.topic, 0, &tombstone);
    scene.send_into(Fault::LoseRequest, &tombstone).1.assert_closed();
    // The claim has been looked up by then, so it no longer holds the key.
    std::thread::sleep(std::time::Duration::from_secs(3));
    assert_eq!(scene.passed(&["a"]), ["a"]);
    assert_eq!(scene.passed(&["a"]), ["a"], "the tombstone may land between the two");
}

#[test]
fn a_copy_that_is_older_than_the_window_is_not_taken_for_the_write() {
    let scene = Scene::new(&["--window", "2s"]);
    write(&scene.cluster.bootstrap(), &scene.topic, 0, &Batch::keys(["a"]));
    std::thread::sleep(std::time::Duration::from_millis(2100));
    scene.write_and_lose(Fault::LoseRequest, &["a"]);
    assert_eq!(scene.passed(&["a"]), ["a"]);
}

#[test]
fn a_copy_from_before_forget_is_not_taken_for_the_write() {
    let mut scene = Scene::new(&["--warm", "false"]);
    write(&scene.cluster.bootstrap(), &scene.topic, 0, &Batch::keys(["a"]));
    let forget = ["forget", "--topic", &scene.topic.name, "--admin", &scene.proxy.admin()];
    assert!(scene.proxy.cli(&forget).status.success());
    // Another identity opens another window, which has no positions of its own yet.
    scene.proxy.kill();
    scene.proxy.args.extend(["--identity".into(), "key+value".into()]);
    scene.proxy.start();
    scene.write_and_lose(Fault::LoseRequest, &["a"]);
    assert_eq!(scene.passed(&["a"]), ["a"]);
}

#[test]
fn a_real_plain_producer_that_retries_adds_nothing() {
    let scene = Scene::new(&[]);
    let options = Options { client_id: Some(unique("doubt")), ..Options::default() };
    let mut producer = Driver::producer(Client::Librdkafka, &scene.proxy.bootstrap(), &options);
    for round in 0..3 {
        let trap = scene.cluster.relay.trap(ApiKey::Produce, &scene.topic.name, Fault::LoseResponse);
        producer.produce(&scene.topic, (0..500).map(|number| format!("{round}-{number}")));
        trap.wait();
    }
    let mut keys = scene.cluster.keys(&scene.topic);
    assert_eq!(keys.len(), 1500);
    keys.sort();
    keys.dedup();
    assert_eq!(keys.len(), 1500);
}

#[test]
fn a_commit_whose_response_was_lost_is_found() {
    let mut scene = Scene::new(&["--warm", "false"]);
    let id = unique("doubt");
    let mut producer =
        Driver::producer(Client::Librdkafka, &scene.proxy.bootstrap(), &Options::transactional(&id));
    producer.begin().unwrap();
    producer.produce(&scene.topic, ["a", "b"]);
    let trap = scene.cluster.relay.trap(ApiKey::EndTxn, &id, Fault::HoldResponse);
    producer.commit_without_waiting();
    trap.wait();
    // The producer dies too, so it never repeats the commit, and its successor fences it.
    drop(producer);
    scene.proxy.restart();
    trap.release();
    Driver::producer(Client::Librdkafka, &scene.proxy.bootstrap(), &Options::transactional(&id));
    wait_until("the commit to be found", || scene.proxy.metrics().sum("kdedup_window_keys", &[]) == 2.0);
    assert_eq!(scene.passed(&["a", "b", "c"]), ["c"]);
}
