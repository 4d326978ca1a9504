//! The proxy is killed, stopped, or loses its state, while clients keep running.

use kafka_protocol::messages::{ApiKey, ApiVersionsRequest};

use crate::support::cluster::{Cluster, RELAYED};
use crate::support::driver::{Client, Driver, Options};
use crate::support::process::Signal;
use crate::support::proxy::Proxy;
use crate::support::raw::{Batch, Connection, produce_request};
use crate::support::relay::Fault;
use crate::support::{assert_same_keys, numbered, test_each, unique, wait_until};

test_each!(after_a_kill_clients_carry_on_and_a_replay_adds_nothing);
fn after_a_kill_clients_carry_on_and_a_replay_adds_nothing(client: Client) {
    let cluster = Cluster::shared();
    let topic = cluster.topic("killed", 3);
    let mut proxy = Proxy::deduplicating(cluster, &topic);
    let mut driver = Driver::producer(client, &proxy.bootstrap(), &Options::idempotent());
    driver.produce(&topic, numbered(0..3_000).chain(numbered(0..1_000)));
    let mut consumed = driver.consume(&topic, &topic.name, 3_000);

    driver.send_keys(&topic, numbered(2_000..20_000));
    driver.submit();
    proxy.restart();
    driver.deliver();
    consumed.extend(driver.consume(&topic, &topic.name, 17_000));
    assert_same_keys(consumed, numbered(0..20_000));

    proxy.restart();
    Driver::producer(client, &proxy.bootstrap(), &Options::default()).produce(&topic, numbered(0..20_000));
    assert_same_keys(cluster.keys(&topic), numbered(0..20_000));
}

test_each!(a_batch_written_but_unanswered_at_the_kill_is_not_written_twice);
fn a_batch_written_but_unanswered_at_the_kill_is_not_written_twice(client: Client) {
    let cluster = Cluster::shared();
    let topic = cluster.topic("unanswered", 1);
    let mut proxy = Proxy::to(&cluster.bootstrap_of(RELAYED)).args(&["--topic", &topic.name]).started();
    let id = unique("unanswered-client");
    let options = Options { client_id: Some(id.clone()), linger_ms: Some(50), ..Options::idempotent() };
    let mut driver = Driver::producer(client, &proxy.bootstrap(), &options);
    driver.produce(&topic, ["a", "a"]);
    let trap = cluster.relay.trap(ApiKey::Produce, &id, Fault::HoldResponse);
    driver.send_keys(&topic, ["b", "a", "c"]);
    driver.submit();
    trap.wait();
    proxy.restart();
    trap.release();
    driver.deliver();
    driver.produce(&topic, ["c", "d"]);
    assert_eq!(cluster.keys(&topic), ["a", "b", "c", "d"]);
}

test_each!(an_idempotent_producer_outlives_the_loss_of_the_state:
    java = Java, librdkafka = Librdkafka, franz_go = FranzGo, kafka_python = KafkaPython);
fn an_idempotent_producer_outlives_the_loss_of_the_state(client: Client) {
    let cluster = Cluster::shared();
    let topic = cluster.topic("forgetful", 1);
    let mut proxy = Proxy::deduplicating(cluster, &topic);
    let mut driver = Driver::producer(client, &proxy.bootstrap(), &Options::idempotent());
    for keys in [numbered(0..1_000), numbered(1_000..2_000), numbered(2_000..3_000)] {
        driver.produce(&topic, keys.clone().chain(keys));
        proxy.restart_without_state();
    }
    assert_same_keys(cluster.keys(&topic), numbered(0..3_000));
    // franz-go can send a batch on a new connection before it learns that the one ahead has failed on
    // the old. With no ledger the proxy cannot tell.
    if client != Client::FranzGo {
        assert_eq!(cluster.keys(&topic), numbered(0..3_000).collect::<Vec<_>>());
    }
}

/// A proxy that guessed would send the third batch under the first one's sequences, and the broker
/// would acknowledge it without writing it.
#[test]
fn a_retry_from_sequence_0_after_the_loss_of_the_state_loses_nothing() {
    let cluster = Cluster::shared();
    let topic = cluster.topic("sequence-0", 1);
    let mut proxy = Proxy::deduplicating(cluster, &topic);
    let mut broker = proxy.connect(&topic, 0);
    let producer = broker.init_producer();
    let batches =
        [0, 10, 20].map(|first| Batch::keys(numbered(first..first + 10)).numbered(producer, first as i32));
    for batch in &batches[..2] {
        assert_eq!(broker.produce(&topic, 0, batch).error_code, 0);
    }
    proxy.restart_without_state();
    let mut broker = proxy.connect(&topic, 0);
    // Whether or not the log has been read back, the window now knows the retried keys.
    broker.produce(&topic, 0, &Batch::keys(numbered(0..20)));
    for batch in &batches {
        assert_eq!(broker.produce(&topic, 0, batch).error_code, 0);
    }
    assert!(cluster.keys(&topic).ends_with(&numbered(20..30).collect::<Vec<_>>()));
}

/// A dead broker refuses connections. The proxy has accepted one by the time it finds that out.
#[test]
fn a_broker_that_is_away_does_not_look_like_wrong_settings() {
    let cluster = Cluster::shared();
    let topic = cluster.topic("away", 1);
    let proxy = Proxy::to(&cluster.bootstrap_of(RELAYED)).args(&["--topic", &topic.name]).started();
    let mut broker = proxy.connect(&topic, 0);
    broker.client_id = unique("away-client");
    cluster.relay.trap(ApiKey::ApiVersions, &broker.client_id, Fault::LoseRequest);
    let error = broker.try_call(3, &ApiVersionsRequest::default()).unwrap_err();
    assert_eq!(error.downcast::<std::io::Error>().unwrap().kind(), std::io::ErrorKind::ConnectionReset);
}

#[test]
fn sigterm_answers_what_is_in_flight_saves_it_and_exits_with_0() {
    let cluster = Cluster::shared();
    let topic = cluster.topic("drained", 1);
    let mut proxy = Proxy::to(&cluster.bootstrap_of(RELAYED)).args(&["--topic", &topic.name]).started();
    let (mut busy, mut idle) = (proxy.connect(&topic, 0), proxy.connect(&topic, 0));
    idle.metadata(&[]).unwrap();
    let trap = cluster.relay.trap(ApiKey::Produce, &topic.name, Fault::HoldResponse);
    let sent = busy.send(9, &produce_request(-1, &[(&topic, 0, Batch::keys(["a"]).encode())])).unwrap();
    trap.wait();
    proxy.signal(Signal::TERM);
    wait_until("the listener to close", || Connection::try_open(&proxy.bootstrap()).is_err());
    trap.release();

    assert_eq!(busy.receive(sent).unwrap().responses[0].partition_responses[0].base_offset, 0);
    busy.assert_closed();
    idle.assert_closed();
    drop((busy, idle));
    assert_eq!(proxy.process().wait().code(), Some(0));
    proxy.start();
    proxy.connect(&topic, 0).produce(&topic, 0, &Batch::keys(["a", "b"]));
    assert_eq!(cluster.keys(&topic), ["a", "b"]);
}
