//! The tests' own instruments, tried straight on Kafka: each must be able to show a fault.

use kafka_protocol::messages::ApiKey;

use crate::support::cluster::{Cluster, RELAYED};
use crate::support::driver::Client::{self, *};
use crate::support::driver::{Driver, Options};
use crate::support::log::Isolation;
use crate::support::raw::{Batch, Codec, Connection, Record, produce_request};
use crate::support::relay::Fault;
use crate::support::{unique, wait_until};

#[test]
fn the_log_reader_shows_duplicates_in_every_codec_across_a_leader_move() {
    let cluster = Cluster::shared();
    let topic = cluster.topic("reader", 1);
    let batch = Batch::of([Record::new("a", "1").header("h", "x").header("h", "y"), Record::tombstone("a")]);
    let mut broker = Connection::to_leader(&cluster.bootstrap(), &topic, 0);
    for codec in [Codec::None, Codec::Gzip, Codec::SnappyRaw, Codec::SnappyXerial, Codec::Lz4, Codec::Zstd] {
        assert_eq!(broker.produce(&topic, 0, &Batch { codec, ..batch.clone() }).error_code, 0);
    }
    assert_ne!(cluster.move_leader(&topic, 0), 1);

    let log = cluster.log(&topic);
    let codecs: Vec<_> = log.iter().step_by(2).map(|record| record.codec).collect();
    assert_eq!(codecs, ["none", "gzip", "snappy", "snappy", "lz4", "zstd"]);
    assert!(log.iter().map(|record| record.offset).eq(0..12));
    for pair in log.chunks(2) {
        assert_eq!((pair[0].key(), pair[0].value(), pair[0].timestamp), ("a", "1", batch.timestamp));
        assert_eq!(pair[0].headers, [("h".into(), Some("x".into())), ("h".into(), Some("y".into()))]);
        assert_eq!(pair[1].value, None);
    }
}

#[test]
fn the_relay_loses_what_it_is_told_to_and_knows_who_called() {
    let cluster = Cluster::shared();
    let topic = cluster.topic("relay", 1);
    cluster.relay.watch(std::process::id());
    for (key, fault) in [("unsent", Fault::LoseRequest), ("unanswered", Fault::LoseResponse)] {
        let trap = cluster.relay.trap(ApiKey::Produce, key, fault);
        let mut broker = Connection::to_leader(&cluster.bootstrap_of(RELAYED), &topic, 0);
        broker.send(13, &produce_request(-1, &[(&topic, 0, Batch::keys([key]).encode())])).unwrap();
        broker.assert_closed();
        trap.wait();
    }
    assert_eq!(cluster.keys(&topic), ["unanswered"]);
    assert!(cluster.relay.connections_from(std::process::id()) >= 4);
}

#[test]
fn plain_librdkafka_reorders_across_a_leader_move_with_one_request_in_flight() {
    let cluster = Cluster::shared();
    let topic = cluster.topic("two-leaders", 1);
    let options = Options { idempotent: Some(false), acks: Some(-1), ..Options::default() }
        .property("max.in.flight.requests.per.connection", "1")
        .property("topic.metadata.refresh.interval.ms", "100");
    let mut driver = Driver::producer(Librdkafka, &cluster.bootstrap_of(RELAYED), &options);
    // It asks for Metadata on a connection that is free, so it must have one to the next leader.
    for key in ["a", "b", "c"] {
        driver.produce(&topic, [key]);
        cluster.move_leader(&topic, 0);
    }
    driver.produce(&topic, ["d"]);

    let first = unique("first");
    let trap = cluster.relay.trap(ApiKey::Produce, &first, Fault::HoldRequest);
    driver.send_keys(&topic, [&first]);
    driver.submit();
    trap.wait();
    cluster.move_leader(&topic, 0);
    wait_until("a later record to be written", || {
        driver.send_keys(&topic, ["later"]);
        driver.submit();
        cluster.keys(&topic).len() > 4
    });
    trap.release();
    driver.deliver();
    let log = cluster.keys(&topic);
    assert_eq!(log[4], "later");
    assert!(log[5..].contains(&first), "{log:?}");
}

#[test]
fn every_driver_reports_true_offsets_and_kafka_alone_keeps_duplicates() {
    let cluster = Cluster::shared();
    for client in [Java, Librdkafka, FranzGo, Sarama, KafkaGo, KafkaJs, KafkaPython, Aiokafka] {
        let topic = cluster.topic("direct", 2);
        let options = Options { acks: Some(-1), linger_ms: Some(10), ..Options::default() };
        let delivered =
            Driver::producer(client, &cluster.bootstrap(), &options).produce(&topic, ["a", "b", "a"]);
        let places: Vec<_> = delivered.iter().map(|place| (place.partition, place.offset)).collect();
        assert_eq!(places, [(0, 0), (1, 0), (0, 1)], "{client:?}");
        assert_eq!(cluster.keys(&topic), ["a", "a", "b"], "{client:?}");
    }
}

#[test]
fn the_log_reader_and_real_consumers_agree_on_what_was_committed() {
    let cluster = Cluster::shared();
    for client in Client::MAIN {
        let topic = cluster.topic("isolation", 1);
        let mut driver = Driver::producer(client, &cluster.bootstrap(), &Options::transactional(&topic.name));
        for key in ["kept", "aborted", "kept too"] {
            driver.begin().unwrap();
            driver.produce(&topic, [key]);
            driver.send_offset(&format!("{}-input", topic.name), &topic, 1).unwrap();
            if key == "aborted" { driver.abort() } else { driver.commit() }.unwrap();
        }
        assert_eq!(cluster.keys(&topic), ["kept", "kept too"]);
        assert_eq!(driver.consume(&topic, &topic.name, 2), ["kept", "kept too"]);
        let mut written = 0;
        cluster.read(&topic, Isolation::Uncommitted, |_| written += 1);
        assert_eq!(written, 3);
    }
}
