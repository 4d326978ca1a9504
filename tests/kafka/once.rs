//! Once per window: with racing producers, lost responses and clients that go away.

use std::sync::Barrier;
use std::time::{Duration, Instant};

use kafka_protocol::messages::ApiKey;

use crate::support::cluster::{Cluster, RELAYED};
use crate::support::driver::Client::{self, FranzGo, Java, Librdkafka, Sarama};
use crate::support::driver::{Driver, Message, Options};
use crate::support::proxy::Proxy;
use crate::support::raw::{Batch, produce_request};
use crate::support::relay::Fault;
use crate::support::{assert_same_keys, numbered, test_each, unique, wait_until};

#[test]
fn eight_racing_producers_leave_one_copy_of_each_key() {
    const KEYS: usize = 100_000;
    let cluster = Cluster::shared();
    let topic = cluster.topic("race", 6);
    let proxy = Proxy::deduplicating(cluster, &topic);
    let racers = [Java, Librdkafka, FranzGo, Sarama].map(|client| [(client, true), (client, false)]).concat();
    let drivers = racers.into_iter().map(|(client, idempotent)| {
        let options = Options { idempotent: Some(idempotent), linger_ms: Some(5), ..Options::default() };
        Driver::producer(client, &proxy.bootstrap(), &options)
    });
    let mut drivers: Vec<_> = drivers.collect();
    let mut rng = fastrand::Rng::with_seed(1);
    // In step, so that no producer runs ahead and leaves the others only settled keys.
    for first in (0..KEYS).step_by(10_000) {
        let start = Barrier::new(drivers.len());
        std::thread::scope(|scope| {
            for driver in &mut drivers {
                for key in numbered(first..first + 10_000) {
                    driver.send(&topic, &Message::new(key, "value").partition(rng.i32(0..topic.partitions)));
                }
                scope.spawn(|| {
                    start.wait();
                    driver.deliver();
                });
            }
        });
    }
    assert_same_keys(cluster.keys(&topic), numbered(0..KEYS));
    assert_eq!(proxy.records(&topic, "dropped"), 7 * KEYS as u64);
}

test_each!(a_response_lost_on_the_way_to_the_client_adds_nothing);
fn a_response_lost_on_the_way_to_the_client_adds_nothing(client: Client) {
    let cluster = Cluster::shared();
    let mut driver = Driver::spawn(client);
    for idempotent in [false, true] {
        let topic = cluster.topic("unanswered", 1);
        let proxy = Proxy::to(&cluster.bootstrap()).args(&["--topic", &topic.name]).behind_relay().started();
        let options = Options { idempotent: Some(idempotent), linger_ms: Some(50), ..Options::default() };
        driver.open(&proxy.bootstrap(), &options).unwrap();
        driver.produce(&topic, ["a", "a"]);
        let trap = proxy.relay.trap(ApiKey::Produce, "", Fault::LoseResponse);
        driver.produce(&topic, ["b", "a", "c"]);
        trap.wait();
        driver.produce(&topic, ["d"]);
        assert_eq!(cluster.keys(&topic), ["a", "b", "c", "d"]);
    }
}

test_each!(an_idempotent_batch_lands_once_whatever_the_broker_connection_loses);
fn an_idempotent_batch_lands_once_whatever_the_broker_connection_loses(client: Client) {
    let cluster = Cluster::shared();
    let topic = cluster.topic("in-doubt", 1);
    let proxy = Proxy::to(&cluster.bootstrap_of(RELAYED)).args(&["--topic", &topic.name]).started();
    let id = unique("in-doubt-client");
    let options = Options { client_id: Some(id.clone()), linger_ms: Some(50), ..Options::idempotent() };
    let mut driver = Driver::producer(client, &proxy.bootstrap(), &options);
    driver.produce(&topic, ["a", "a"]);
    for (fault, keys) in [(Fault::LoseResponse, ["b", "a", "c"]), (Fault::LoseRequest, ["d", "b", "e"])] {
        let trap = cluster.relay.trap(ApiKey::Produce, &id, fault);
        driver.produce(&topic, keys);
        trap.wait();
    }
    driver.produce(&topic, ["e", "f"]);
    assert_eq!(cluster.keys(&topic), ["a", "b", "c", "d", "e", "f"]);
}

#[test]
fn a_client_that_hangs_up_and_retries_adds_nothing() {
    let cluster = Cluster::shared();
    let topic = cluster.topic("hang-up", 1);
    let proxy = Proxy::to(&cluster.bootstrap_of(RELAYED)).args(&["--topic", &topic.name]).started();
    let request = produce_request(-1, &[(&topic, 0, Batch::keys(["a", "b"]).encode())]);
    let trap = cluster.relay.trap(ApiKey::Produce, &topic.name, Fault::HoldRequest);
    let mut first = proxy.connect(&topic, 0);
    first.send(9, &request).unwrap();
    trap.wait();
    drop(first);

    let mut second = proxy.connect(&topic, 0);
    let retry = second.send(9, &request).unwrap();
    second.assert_silent();
    trap.release();
    assert_eq!(second.receive(retry).unwrap().responses[0].partition_responses[0].error_code, 0);
    assert_eq!(cluster.keys(&topic), ["a", "b"]);
}

/// A broker that is overloaded, or throttles the client, takes longer to answer than its answers are kept.
#[test]
fn a_slow_broker_lets_no_duplicate_pass() {
    let cluster = Cluster::shared();
    let topic = cluster.topic("slow", 1);
    let proxy = Proxy::to(&cluster.bootstrap_of(RELAYED)).args(&["--topic", &topic.name]).started();
    let mut broker = proxy.connect(&topic, 0);
    broker.client_id = unique("slow-client");
    for _ in 0..10 {
        cluster.relay.trap(
            ApiKey::Metadata,
            &broker.client_id,
            Fault::DelayResponse(Duration::from_millis(1_200)),
        );
    }
    for keys in [["a", "b"], ["b", "c"]] {
        assert_eq!(broker.produce(&topic, 0, &Batch::keys(keys)).error_code, 0);
    }
    assert_eq!(cluster.keys(&topic), ["a", "b", "c"]);
}

#[test]
fn a_key_passes_again_after_its_window() {
    let cluster = Cluster::shared();
    let topic = cluster.topic("window", 1);
    let proxy = Proxy::to(&cluster.bootstrap()).args(&["--topic", &topic.name, "--window", "3s"]).started();
    let mut broker = proxy.connect(&topic, 0);
    let start = Instant::now();
    assert_eq!(broker.produce(&topic, 0, &Batch::keys(["a"])).base_offset, 0);
    wait_until("the key to pass", || broker.produce(&topic, 0, &Batch::keys(["a"])).base_offset == 1);
    assert!(start.elapsed() >= Duration::from_secs(3), "it passed after {:?}", start.elapsed());
    assert_eq!(cluster.keys(&topic), ["a", "a"]);
}
