//! What a batch that lost records is told: offsets under `offsets = "aligned"`, and the broker's append time.

use std::time::Duration;

use crate::support::admin::Topic;
use crate::support::cluster::Cluster;
use crate::support::driver::{Client, Driver, Options};
use crate::support::process::{self, Process};
use crate::support::proxy::Proxy;
use crate::support::raw::{Batch, Connection};
use crate::support::{assert_same_keys, numbered, test_each, topics, unique, wait_until};

fn with_offsets(topic: &Topic, offsets: &str) -> Proxy {
    Proxy::to(&Cluster::shared().bootstrap()).args(&["--topic", &topic.name, "--offsets", offsets]).started()
}

#[track_caller]
fn base(producer: &mut Connection, topic: &Topic, partition: i32, batch: &Batch) -> i64 {
    let answer = producer.produce(topic, partition, batch);
    assert_eq!(answer.error_code, 0, "{answer:?}");
    answer.base_offset
}

#[test]
fn an_aligned_batch_ends_on_the_partitions_last_offset() {
    let cluster = Cluster::shared();
    for is_idempotent in [false, true] {
        let topic = cluster.topic("aligned", 1);
        let proxy = with_offsets(&topic, "aligned");
        let mut producer = proxy.connect(&topic, 0);
        let (numbering, mut sequence) = (producer.init_producer(), 0);
        for (keys, expected) in [
            // The log is shorter than this batch.
            ("a a a", 0),
            ("b c d", 1),
            ("a e b", 2),
            ("f a", 4),
            ("a g", 5),
            // Nothing is written for these.
            ("a b", 5),
            ("c", 6),
            ("a b c d e f g a", 0),
            ("h", 7),
        ] {
            let mut batch = Batch::keys(keys.split(' '));
            if is_idempotent {
                batch = batch.numbered(numbering, sequence);
                sequence += batch.records.len() as i32;
            }
            assert_eq!(
                base(&mut producer, &topic, 0, &batch),
                expected,
                "{keys}, idempotent: {is_idempotent}"
            );
            if is_idempotent {
                assert_eq!(base(&mut producer, &topic, 0, &batch), expected, "a retry of {keys}");
            }
        }
        assert_eq!(cluster.keys(&topic), ["a", "b", "c", "d", "e", "f", "g", "h"]);
    }
}

#[test]
fn a_wholly_dropped_batch_is_aligned_with_its_own_partition_on_any_connection_and_after_a_restart() {
    let topic = Cluster::shared().topic("aligned", 2);
    let mut proxy = with_offsets(&topic, "aligned");
    base(&mut proxy.connect(&topic, 0), &topic, 0, &Batch::keys(numbered(0..100)));
    base(&mut proxy.connect(&topic, 1), &topic, 1, &Batch::keys(numbered(100..110)));
    let known = Batch::keys(numbered(50..52));
    for restart in [false, true] {
        if restart {
            proxy.restart();
        }
        let bases =
            [0, 1].map(|partition| base(&mut proxy.connect(&topic, partition), &topic, partition, &known));
        assert_eq!(bases, [98, 8], "after a restart: {restart}");
    }
    assert_eq!(Cluster::shared().keys(&topic).len(), 110);
}

#[test]
fn no_aligned_offset_comes_from_a_topic_that_was_deleted() {
    let cluster = Cluster::shared();
    let topic = cluster.topic("aligned", 1);
    let proxy = with_offsets(&topic, "aligned");
    let mut producer = proxy.connect(&topic, 0);
    base(&mut producer, &topic, 0, &Batch::keys(numbered(0..100)));
    cluster.delete_topic(&topic);
    let topic = cluster.create_topic(&topic.name, 1, &[]);
    // The proxy may trust a topic's id for this long.
    std::thread::sleep(Duration::from_secs(1));
    assert_eq!(base(&mut producer, &topic, 0, &Batch::keys(numbered(0..3))), 0);
    assert_eq!(base(&mut producer, &topic, 0, &Batch::keys(numbered(0..1))), 2);
    assert_eq!(cluster.keys(&topic).len(), 3);
}

test_each!(every_record_gets_an_aligned_offset_inside_the_log);
fn every_record_gets_an_aligned_offset_inside_the_log(client: Client) {
    let cluster = Cluster::shared();
    let topic = cluster.topic("aligned", 1);
    let proxy = with_offsets(&topic, "aligned");
    let mut driver = Driver::producer(client, &proxy.bootstrap(), &Options::default());
    driver.produce(&topic, numbered(0..2_000));
    for round in 1..=3 {
        let end = 2_000 + round * 990;
        let mut keys: Vec<_> = numbered(end - 990..end).collect();
        (0..10).zip(numbered(0..10)).for_each(|(index, known)| keys.insert(index * 100, known));
        let offsets: Vec<_> = driver.produce(&topic, keys).iter().map(|delivered| delivered.offset).collect();
        assert_eq!(offsets.iter().find(|offset| !(0..end as i64).contains(offset)), None);
        assert_eq!(offsets.last(), Some(&(end as i64 - 1)));
        assert!(cluster.keys(&topic).into_iter().eq(numbered(0..end)));
    }
}

#[test]
fn kafka_streams_warns_of_missing_offsets_unless_they_are_aligned() {
    let cluster = Cluster::shared();
    let mut source = Driver::producer(Client::Librdkafka, &cluster.bootstrap(), &Options::default());
    for (offsets, warns) in [("exact", true), ("aligned", false)] {
        let [input, output, totals] = ["input", "output", "totals"].map(|prefix| cluster.topic(prefix, 1));
        let proxy = with_offsets(&output, offsets);
        let (dir, mut java) = (process::scratch("streams"), process::java(&["kafka", "java"]));
        java.arg("StreamsApp").arg(proxy.bootstrap()).arg(&dir).args([
            &input.name,
            &output.name,
            &totals.name,
        ]);
        let mut streams = Process::spawn(java, &dir.join("streams.log"));
        // Batches that lose some of their records, and then batches that lose all.
        let (partly, wholly) = (numbered(0..500).flat_map(|key| [key.clone(), key]), numbered(0..500));
        for (keys, total) in [(partly.collect::<Vec<_>>(), "1000"), (wholly.collect(), "1500")] {
            source.produce(&input, keys);
            wait_until("the total", || {
                assert!(streams.is_running(), "the application failed");
                cluster.log(&totals).last().is_some_and(|record| record.value() == total)
            });
        }
        assert_same_keys(cluster.keys(&output), numbered(0..500));
        assert_eq!(streams.log().contains("in produce response"), warns, "{offsets}");
    }
}

#[test]
fn a_batch_that_lost_records_is_told_the_brokers_append_time() {
    let cluster = Cluster::shared();
    for offsets in ["exact", "aligned"] {
        let topic =
            cluster.create_topic(&unique("appended"), 1, &[("message.timestamp.type", "LogAppendTime")]);
        let proxy = with_offsets(&topic, offsets);
        let mut producer = proxy.connect(&topic, 0);
        let told = [&["a"][..], &["a", "b"]]
            .map(|keys| topics::write(&mut producer, &topic, keys).log_append_time_ms);
        let expected = [format!("a {}", told[0]), format!("b {}", told[1])];
        assert_eq!(topics::read(&cluster.bootstrap(), &topic, "%k %T"), expected, "{offsets}");
    }
}
