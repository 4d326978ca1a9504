//! Every shape of Produce request, sent by hand.

use kafka_protocol::ResponseError;
use kafka_protocol::messages::{ApiVersionsRequest, ProduceResponse};

use crate::support::admin::Topic;
use crate::support::cluster::Cluster;
use crate::support::proxy::Proxy;
use crate::support::raw::{Batch, Codec, Connection, Record, produce_request, text};
use crate::support::{unique, wait_until};

/// The error code and base offset of each partition, with any negative offset as `None`.
fn answers(response: &ProduceResponse, topic: &Topic) -> Vec<(i16, Option<i64>)> {
    let entry = response
        .responses
        .iter()
        .find(|entry| entry.name.as_str() == topic.name || entry.topic_id == topic.id);
    let mut partitions = entry.expect("the topic has no answer").partition_responses.clone();
    partitions.sort_by_key(|answer| answer.index);
    partitions
        .iter()
        .map(|answer| (answer.error_code, Some(answer.base_offset).filter(|&base| base >= 0)))
        .collect()
}

#[test]
fn every_version_is_deduplicated_in_every_codec() {
    let cluster = Cluster::shared();
    let topic = cluster.topic("versions", 1);
    let proxy = Proxy::deduplicating(cluster, &topic);
    let mut broker = proxy.connect(&topic, 0);
    let producer = broker.init_producer();
    let (mut expected, mut sequence) = (Vec::new(), 0);
    for version in 3..=13 {
        let codecs =
            [Codec::None, Codec::Gzip, Codec::SnappyRaw, Codec::SnappyXerial, Codec::Lz4, Codec::Zstd];
        for codec in codecs.into_iter().filter(|&codec| codec != Codec::Zstd || version >= 7) {
            let [a, b, c] = ["a", "b", "c"].map(|key| format!("v{version}-{codec:?}-{key}"));
            let base = expected.len() as i64;
            for (keys, offset) in [([&a, &b], Some(base)), ([&a, &c], None), ([&c, &b], None)] {
                let batch = Batch { codec, ..Batch::keys(keys) }.numbered(producer, sequence);
                let response = broker.call(version, &produce_request(-1, &[(&topic, 0, batch.encode())]));
                assert_eq!(answers(&response, &topic), [(0, offset)], "v{version} in {codec:?}");
                sequence += 2;
            }
            expected.extend([a, b, c]);
        }
    }
    assert_eq!(cluster.keys(&topic), expected);
    assert!(cluster.log(&topic).iter().map(|record| record.offset).eq(0..expected.len() as i64));
}

#[test]
fn each_partition_of_a_request_gets_its_own_answer() {
    let cluster = Cluster::shared();
    for version in [3, 9, 13] {
        // Partitions 0, 3, 6 and 9 share a leader, and partition 1 has another.
        let [wide, known, unruled] =
            [("wide", 10), ("known", 1), ("unruled", 1)].map(|(name, n)| cluster.topic(name, n));
        let proxy =
            Proxy::to(&cluster.bootstrap()).args(&["--topic", &wide.name, "--topic", &known.name]).started();
        let mut broker = proxy.connect(&wide, 0);
        broker.produce(&wide, 9, &Batch::keys(["old"]));
        broker.produce(&known, 0, &Batch::keys(["old"]));
        let batches = [
            (&wide, 0, &["a", "b"][..]),
            (&wide, 1, &["misdirected"]),
            (&wide, 3, &["old", "c"]),
            (&wide, 6, &["old"]),
            (&known, 0, &["old", "old"]),
            (&unruled, 0, &["old", "old"]),
        ];
        let batches = batches.map(|(topic, partition, keys)| (topic, partition, Batch::keys(keys).encode()));
        let response = broker.call(version, &produce_request(-1, &batches));

        let not_leader = ResponseError::NotLeaderOrFollower.code();
        assert_eq!(answers(&response, &wide), [(0, Some(0)), (not_leader, None), (0, None), (0, None)]);
        assert_eq!(answers(&response, &known), [(0, None)]);
        assert_eq!(answers(&response, &unruled), [(0, Some(0))]);
        if version >= 10 {
            let leader = &response.node_endpoints[0];
            assert_eq!(leader.port, i32::from(proxy.ports.first) + 1 + leader.node_id.0);
        }
        assert_eq!(proxy.connect(&wide, 1).produce(&wide, 1, &Batch::keys(["misdirected"])).base_offset, 0);
        assert_eq!(cluster.keys(&wide), ["a", "b", "misdirected", "c", "old"]);
        assert_eq!(cluster.keys(&known), ["old"]);
        assert_eq!(cluster.keys(&unruled), ["old", "old"]);
    }
}

#[test]
fn one_key_in_two_partitions_of_a_request_lands_once_even_if_the_first_fails() {
    let cluster = Cluster::shared();
    let topic = cluster.create_topic(&unique("twice"), 4, &[("max.message.bytes", "4096")]);
    let proxy = Proxy::deduplicating(cluster, &topic);
    let mut broker = proxy.connect(&topic, 0);
    let mut send = |key: &str, first_value: &str| {
        let batch = |value| Batch::of([Record::new(key, value)]).encode();
        let request = produce_request(-1, &[(&topic, 0, batch(first_value)), (&topic, 3, batch("second"))]);
        answers(&broker.call(9, &request), &topic)
    };
    assert_eq!(send("a", "first"), [(0, Some(0)), (0, None)]);
    assert_eq!(send("b", &"x".repeat(5_000)), [(ResponseError::MessageTooLarge.code(), None), (0, Some(0))]);
    let log = cluster.log(&topic);
    let log: Vec<_> = log.iter().map(|record| (record.key(), record.value())).collect();
    assert_eq!(log, [("a", "first"), ("b", "second")]);
}

#[test]
fn pipelined_replies_keep_their_order_and_acks_0_gets_none() {
    let cluster = Cluster::shared();
    let topic = cluster.topic("acks", 1);
    let proxy = Proxy::deduplicating(cluster, &topic);
    let mut broker = proxy.connect(&topic, 0);
    let mut awaited = Vec::new();
    for acks in [0, 1, -1] {
        // New, partly known, and wholly known, which the proxy answers by itself.
        for keys in [["a", "b"], ["b", "c"], ["c", "a"]] {
            let batch = Batch::keys(keys.map(|key| format!("{key}{acks}")));
            let produce = broker.send(9, &produce_request(acks, &[(&topic, 0, batch.encode())])).unwrap();
            awaited.push((
                (acks != 0).then_some(produce),
                broker.send(0, &ApiVersionsRequest::default()).unwrap(),
            ));
        }
    }
    for (produce, other) in awaited {
        if let Some(produce) = produce {
            assert_eq!(answers(&broker.receive(produce).unwrap(), &topic)[0].0, 0);
        }
        broker.receive(other).unwrap();
    }
    assert_eq!(cluster.keys(&topic), ["a0", "b0", "c0", "a1", "b1", "c1", "a-1", "b-1", "c-1"]);
}

#[test]
fn acks_0_lands_after_its_client_has_gone_and_a_failure_closes_the_connection() {
    let cluster = Cluster::shared();
    let topic = cluster.create_topic(&unique("unacknowledged"), 1, &[("max.message.bytes", "4096")]);
    let proxy = Proxy::deduplicating(cluster, &topic);
    let send = |record: Record| {
        let mut broker = proxy.connect(&topic, 0);
        broker.send(9, &produce_request(0, &[(&topic, 0, Batch::of([record]).encode())])).unwrap();
        broker
    };
    send(Record::new("a", "x".repeat(5_000))).assert_closed();
    drop(send(Record::new("a", "small")));
    wait_until("the record to land", || cluster.keys(&topic) == ["a"]);
}

#[test]
fn only_java_is_told_offset_minus_one() {
    let cluster = Cluster::shared();
    let topic = cluster.topic("offsets", 1);
    let proxy = Proxy::deduplicating(cluster, &topic);
    let answer = |software: &str| {
        let mut broker = proxy.connect(&topic, 0);
        let hello = ApiVersionsRequest::default().with_client_software_name(text(software));
        broker.call(3, &hello.with_client_software_version(text("1")));
        broker.produce(&topic, 0, &Batch::keys(["a", "a"]))
    };
    assert_eq!(answer("apache-kafka-java").base_offset, -1);
    // Other clients add each record's index to the base, whatever it is.
    let other = answer("librdkafka");
    assert!(other.base_offset + i64::from(i32::MAX) < 0, "{other:?}");
    assert_eq!((other.error_code, other.log_append_time_ms), (0, -1));
}

#[test]
fn record_errors_point_into_the_batch_that_the_client_sent() {
    let cluster = Cluster::shared();
    // A compacted topic turns down records without a key.
    let topic = cluster.create_topic(&unique("compacted"), 1, &[("cleanup.policy", "compact")]);
    let proxy = Proxy::deduplicating(cluster, &topic);
    let mut broker = proxy.connect(&topic, 0);
    broker.produce(&topic, 0, &Batch::keys(["old"]));
    let record = |key| if key == "bad" { Record::keyless("value") } else { Record::new(key, "value") };
    let answer =
        broker.produce(&topic, 0, &Batch::of(["old", "bad", "new", "old", "new", "bad"].map(record)));
    assert_eq!(answer.error_code, ResponseError::InvalidRecord.code());
    assert_eq!(answer.record_errors.iter().map(|error| error.batch_index).collect::<Vec<_>>(), [1, 5]);
    broker.produce(&topic, 0, &Batch::keys(["new"]));
    assert_eq!(cluster.keys(&topic), ["old", "new"]);
}

#[test]
fn a_bad_checksum_is_turned_down_and_never_repaired() {
    let cluster = Cluster::shared();
    let topic = cluster.topic("checksum", 1);
    let proxy = Proxy::deduplicating(cluster, &topic);
    let mut broker = proxy.connect(&topic, 0);
    let producer = broker.init_producer();
    broker.produce(&topic, 0, &Batch::keys(["old", "old"]).numbered(producer, 0));
    let next = Batch::keys(["old", "new"]).numbered(producer, 2);
    for batch in [&Batch::keys(["old"]), &Batch::keys(["old", "new"]), &next] {
        let mut bytes = batch.encode();
        let in_last_value = bytes.len() - 2;
        bytes[in_last_value] ^= 1;
        let response = broker.call(9, &produce_request(-1, &[(&topic, 0, bytes)]));
        assert_eq!(answers(&response, &topic), [(ResponseError::CorruptMessage.code(), None)]);
    }
    assert_eq!(broker.produce(&topic, 0, &next).error_code, 0);
    assert_eq!(cluster.keys(&topic), ["old", "new"]);
}

#[test]
fn retries_and_gaps_in_a_shifted_sequence_are_answered_as_a_broker_would() {
    let cluster = Cluster::shared();
    let topic = cluster.topic("sequences", 1);
    let proxy = Proxy::deduplicating(cluster, &topic);
    let mut broker = proxy.connect(&topic, 0);
    let producer = broker.init_producer();
    let send = |broker: &mut Connection, keys: [&str; 2], sequence| {
        let answer = broker.produce(&topic, 0, &Batch::keys(keys).numbered(producer, sequence));
        (answer.error_code, answer.base_offset.max(-1))
    };
    for _ in ["first", "retry on a new connection"] {
        assert_eq!(send(&mut broker, ["a", "a"], 0), (0, -1));
        assert_eq!(send(&mut broker, ["a", "a"], 2), (0, -1));
        assert_eq!(send(&mut broker, ["b", "c"], 4), (0, 1));
        broker = proxy.connect(&topic, 0);
    }
    assert_eq!(send(&mut broker, ["f", "g"], 8).0, ResponseError::OutOfOrderSequenceNumber.code());
    assert_eq!(send(&mut broker, ["d", "e"], 6), (0, 3));
    assert_eq!(send(&mut broker, ["f", "g"], 8), (0, 5));
    assert_eq!(cluster.keys(&topic), ["a", "b", "c", "d", "e", "f", "g"]);
}
