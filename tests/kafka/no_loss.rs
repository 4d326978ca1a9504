//! No loss: only a twin that is in the log justifies a drop.

use std::time::Duration;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::ApiKey;

use crate::support::admin::Topic;
use crate::support::cluster::{Cluster, RELAYED};
use crate::support::driver::{Client, Driver, Message, Options};
use crate::support::proxy::Proxy;
use crate::support::raw::{Batch, Connection, Record, produce_request};
use crate::support::relay::Fault;
use crate::support::{numbered, test_each, unique, wait_until};

fn topic_of_small_batches(cluster: &Cluster) -> Topic {
    cluster.create_topic(&unique("small"), 1, &[("max.message.bytes", "4096")])
}

test_each!(a_record_turned_down_as_too_large_is_not_remembered);
fn a_record_turned_down_as_too_large_is_not_remembered(client: Client) {
    let cluster = Cluster::shared();
    let mut driver = Driver::spawn(client);
    for idempotent in [false, true] {
        let topic = topic_of_small_batches(cluster);
        let proxy = Proxy::deduplicating(cluster, &topic);
        let options = Options { idempotent: Some(idempotent), codec: Some("none"), ..Options::default() };
        driver.open(&proxy.bootstrap(), &options).unwrap();
        driver.produce(&topic, ["a", "a"]);
        driver.send(&topic, &Message::new("b", "x".repeat(5_000)));
        let error = driver.flush().remove(0).unwrap_err();
        assert!(error.to_lowercase().contains("large"), "{error}");
        driver.produce(&topic, ["b", "a", "c"]);
        assert_eq!(cluster.keys(&topic), ["a", "b", "c"]);
    }
}

#[test]
fn java_splitting_a_too_large_batch_loses_nothing() {
    let cluster = Cluster::shared();
    let topic = topic_of_small_batches(cluster);
    let proxy = Proxy::deduplicating(cluster, &topic);
    let options = Options { linger_ms: Some(1_000), ..Options::default() };
    let mut driver = Driver::producer(Client::Java, &proxy.bootstrap(), &options);
    driver.produce(&topic, numbered(0..300).step_by(3));
    // A third are known, and each of the others comes twice, so a split can part a pair.
    for key in numbered(0..300) {
        driver.send(&topic, &Message::new(&key, "x".repeat(150)));
        driver.send(&topic, &Message::new(&key, "y".repeat(150)));
    }
    driver.deliver();

    assert!(driver.log().contains("splitting and retrying"), "no batch was split");
    let others = numbered(0..300).enumerate().filter(|(index, _)| index % 3 != 0).map(|(_, key)| key);
    assert_eq!(cluster.keys(&topic), numbered(0..300).step_by(3).chain(others).collect::<Vec<_>>());
    assert!(cluster.log(&topic).iter().all(|record| !record.value().starts_with('y')));
}

#[test]
fn a_record_that_waited_for_its_twin_lands_when_the_twin_fails() {
    let cluster = Cluster::shared();
    let topic = topic_of_small_batches(cluster);
    let proxy = Proxy::to(&cluster.bootstrap_of(RELAYED)).args(&["--topic", &topic.name]).started();
    let request =
        |value: &str| produce_request(-1, &[(&topic, 0, Batch::of([Record::new("a", value)]).encode())]);
    let (mut first, mut second) = (proxy.connect(&topic, 0), proxy.connect(&topic, 0));
    let trap = cluster.relay.trap(ApiKey::Produce, &topic.name, Fault::HoldResponse);
    let doomed = first.send(9, &request(&"x".repeat(5_000))).unwrap();
    trap.wait();
    let waiting = second.send(9, &request("small")).unwrap();
    second.assert_silent();
    trap.release();

    let doomed = first.receive(doomed).unwrap();
    assert_eq!(doomed.responses[0].partition_responses[0].error_code, ResponseError::MessageTooLarge.code());
    assert_eq!(second.receive(waiting).unwrap().responses[0].partition_responses[0].base_offset, 0);
    assert_eq!(cluster.log(&topic)[0].value(), "small");
}

#[test]
fn with_too_few_replicas_writes_fare_as_without_the_proxy_and_are_not_remembered() {
    let cluster = Cluster::with_nodes(3).start();
    let topic = cluster.create_topic("fragile", 1, &[("min.insync.replicas", "3")]);
    let deleted = cluster.create_topic("deleted", 1, &[("min.insync.replicas", "3")]);
    Connection::to_leader(&cluster.bootstrap(), &deleted, 0).produce(&deleted, 0, &Batch::keys(["gone"]));
    // A follower would find these writes in the log, at some moment after they are replicated.
    let proxy =
        Proxy::to(&cluster.bootstrap()).args(&["--topic", &topic.name, "--follow", "false"]).started();
    let mut broker = proxy.connect(&topic, 0);
    let producer = broker.init_producer();
    assert_eq!(broker.produce(&topic, 0, &Batch::keys(["old", "old"]).numbered(producer, 0)).error_code, 0);
    cluster.stop(3);
    cluster.wait_for_in_sync(&topic, 2);
    cluster.wait_for_in_sync(&deleted, 2);

    let turned_down = [Batch::keys(["plain"]), Batch::keys(["old", "idempotent"]).numbered(producer, 2)];
    for batch in &turned_down {
        assert_eq!(broker.produce(&topic, 0, batch).error_code, ResponseError::NotEnoughReplicas.code());
    }
    let weak = |acks, keys: &[&str]| produce_request(acks, &[(&topic, 0, Batch::keys(keys).encode())]);
    broker.send(9, &weak(0, &["acks-0"])).unwrap();
    let pipelined = [&["acks-1", "old"][..], &["behind"]].map(|keys| broker.send(9, &weak(1, keys)).unwrap());
    for sent in pipelined {
        assert_eq!(broker.receive(sent).unwrap().responses[0].partition_responses[0].error_code, 0);
    }

    // A tombstone that only the leader has cannot be read yet, so nothing is learnt until it can.
    let mut leader = Connection::to_leader(&cluster.bootstrap(), &deleted, 0);
    let tombstone = produce_request(1, &[(&deleted, 0, Batch::of([Record::tombstone("gone")]).encode())]);
    assert_eq!(leader.call(9, &tombstone).responses[0].partition_responses[0].error_code, 0);
    let mut cold = Proxy::to(&cluster.bootstrap()).args(&["--topic", &deleted.name]);
    cold.spawn();
    cold.wait_for_log("not yet replicated");

    cluster.boot(3);
    cluster.wait_for_in_sync(&topic, 3);
    cluster.wait_for_in_sync(&deleted, 3);
    cold.wait_for_log("the window is warm");
    assert_eq!(cold.connect(&deleted, 0).produce(&deleted, 0, &Batch::keys(["gone"])).base_offset, 2);
    for batch in turned_down.iter().chain(&[Batch::keys(["acks-1"]), Batch::keys(["acks-1"])]) {
        assert_eq!(broker.produce(&topic, 0, batch).error_code, 0);
    }
    // A copy that only the leader held could have vanished, so it is no twin for the next one.
    assert_eq!(cluster.keys(&topic), ["old", "acks-0", "acks-1", "behind", "plain", "idempotent", "acks-1"]);
    assert!(proxy.metrics().sum("kdedup_unsure_total", &[]) >= 1.0);
}

#[test]
fn a_recreated_topic_starts_empty() {
    let cluster = Cluster::shared();
    let topic = cluster.topic("recreated", 1);
    let proxy = Proxy::deduplicating(cluster, &topic);
    let mut by_name = proxy.connect(&topic, 0);
    let mut by_id = Driver::producer(Client::Java, &proxy.bootstrap(), &Options::default());
    by_name.produce(&topic, 0, &Batch::keys(["a"]));
    by_id.produce(&topic, ["a", "b"]);
    assert_eq!(cluster.keys(&topic), ["a", "b"]);

    cluster.delete_topic(&topic);
    let topic = cluster.create_topic(&topic.name, 1, &[]);
    // The proxy may trust a topic's id for this long.
    std::thread::sleep(Duration::from_secs(1));
    assert_eq!(by_name.produce(&topic, 0, &Batch::keys(["a"])).base_offset, 0);
    by_id.produce(&topic, ["a", "b"]);
    assert_eq!(cluster.keys(&topic), ["a", "b"]);
}

#[test]
fn records_without_a_key_pass_and_a_tombstone_makes_its_key_new_again() {
    let cluster = Cluster::shared();
    let topic = cluster.topic("tombstones", 1);
    let proxy = Proxy::deduplicating(cluster, &topic);
    let mut broker = proxy.connect(&topic, 0);
    let (put, delete) = (Record::new, Record::tombstone);
    let batches = [
        vec![Record::keyless("n"), Record::keyless("n"), put("", "e"), put("", "e")],
        vec![put("a", "1")],
        vec![delete("a"), delete("a")],
        vec![put("a", "2"), put("a", "dropped")],
        vec![put("b", "1"), delete("b"), put("b", "2"), put("b", "dropped")],
        vec![put("c", "1"), delete("c")],
        vec![put("a", "dropped"), put("b", "dropped"), put("c", "2")],
    ];
    for batch in batches {
        assert_eq!(broker.produce(&topic, 0, &Batch::of(batch)).error_code, 0);
    }
    let log: Vec<_> =
        cluster.log(&topic).iter().map(|record| format!("{}={}", record.key(), record.value())).collect();
    assert_eq!(log.join(" "), "=n =n =e =e a=1 a= a= a=2 b=1 b= b=2 c=1 c= c=2");
}

#[test]
fn a_batch_does_not_overtake_one_that_the_proxy_refused() {
    let cluster = Cluster::shared();
    let topic = cluster.topic("overtaking", 1);
    // A proxy that follows the log would find the twin there, and refuse nothing.
    let proxy = Proxy::to(&cluster.bootstrap_of(RELAYED))
        .args(&["--topic", &topic.name, "--action", "tag", "--follow", "false"])
        .started();
    let (mut rival, mut broker) = (proxy.connect(&topic, 0), proxy.connect(&topic, 0));
    let producer = broker.init_producer();
    let trap = cluster.relay.trap(ApiKey::Produce, &topic.name, Fault::HoldResponse);
    let twin = rival.send(9, &produce_request(-1, &[(&topic, 0, Batch::keys(["a"]).encode())])).unwrap();
    trap.wait();

    let batches = [Batch::keys(["a", "b"]).numbered(producer, 0), Batch::keys(["c"]).numbered(producer, 2)];
    let request = |batch: &Batch| produce_request(-1, &[(&topic, 0, batch.encode())]).with_timeout_ms(4_000);
    for sent in batches.each_ref().map(|batch| broker.send(9, &request(batch)).unwrap()) {
        let error = broker.receive(sent).unwrap().responses[0].partition_responses[0].error_code;
        assert_eq!(error, ResponseError::NotEnoughReplicas.code());
    }
    trap.release();
    rival.receive(twin).unwrap();
    batches.iter().for_each(|batch| assert_eq!(broker.produce(&topic, 0, batch).error_code, 0));
    assert_eq!(cluster.keys(&topic), ["a", "a", "b", "c"]);
}

#[test]
fn a_retry_does_not_bring_back_a_key_that_was_deleted_after_its_first_attempt() {
    let cluster = Cluster::shared();
    for first in [vec![], vec![Record::tombstone("a")]] {
        let topic = cluster.topic("retried", 1);
        let proxy = Proxy::to(&cluster.bootstrap_of(RELAYED)).args(&["--topic", &topic.name]).started();
        let mut broker = proxy.connect(&topic, 0);
        let batch =
            Batch::of(first.into_iter().chain([Record::new("a", "old")])).numbered(broker.init_producer(), 0);
        cluster.relay.trap(ApiKey::Produce, &topic.name, Fault::LoseResponse);
        broker.send(9, &produce_request(-1, &[(&topic, 0, batch.encode())])).unwrap();
        broker.assert_closed();

        let mut broker = proxy.connect(&topic, 0);
        for batch in [Batch::of([Record::tombstone("a")]), batch, Batch::of([Record::new("a", "new")])] {
            assert_eq!(broker.produce(&topic, 0, &batch).error_code, 0);
        }
        assert_eq!(cluster.log(&topic).last().unwrap().value(), "new");
    }
}

/// Sends acks=0 writes whose replication takes `delay` each, as with a follower that lags.
fn send_a_backlog(proxy: &Proxy, topic: &Topic, count: usize, delay: Duration) -> (Connection, Vec<String>) {
    let mut broker = proxy.connect(topic, 0);
    broker.client_id = unique("backlog");
    let keys: Vec<_> = (0..=count).map(|number| number.to_string()).collect();
    let batch = |key: &str| Batch::of([Record::new(key, "x".repeat(8_000))]);
    assert_eq!(broker.produce(topic, 0, &batch(&keys[0])).error_code, 0);
    for key in &keys[1..] {
        Cluster::shared().relay.trap(ApiKey::Produce, &broker.client_id, Fault::DelayResponse(delay));
        broker.send(9, &produce_request(0, &[(topic, 0, batch(key).encode())])).unwrap();
    }
    (broker, keys)
}

fn relayed_with_limits(topic: &Topic, limits: &str) -> Proxy {
    let proxy = Proxy::to(&Cluster::shared().bootstrap_of(RELAYED)).args(&["--topic", &topic.name]);
    proxy.config(&format!("[limits]\n{limits}")).started()
}

#[test]
fn a_departed_clients_acks_0_writes_outlast_slow_replication() {
    let cluster = Cluster::shared();
    let topic = cluster.topic("departed", 1);
    let proxy = relayed_with_limits(&topic, "stall_timeout = \"1s\"");
    let (broker, keys) = send_a_backlog(&proxy, &topic, 4, Duration::from_millis(1_500));
    drop(broker);
    wait_until("every record to land", || cluster.keys(&topic) == keys);
}

#[test]
fn a_stop_forwards_acks_0_writes_that_have_no_time_to_replicate_one_by_one() {
    let cluster = Cluster::shared();
    let topic = cluster.topic("stopped", 1);
    let mut proxy = relayed_with_limits(&topic, "drain_timeout = \"30s\"\nrequests_in_flight = 2");
    let (_broker, keys) = send_a_backlog(&proxy, &topic, 120, Duration::from_millis(400));
    assert!(proxy.terminate().success());
    wait_until("every record to land", || cluster.keys(&topic) == keys);
}
