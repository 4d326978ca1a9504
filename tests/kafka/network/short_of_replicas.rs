//! Pipelined acks=1 writes, which go upstream as acks=all, while a partition loses and regains `min.insync.replicas`.

use std::collections::{BTreeSet, VecDeque};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use kafka_protocol::messages::{ApiKey, ProduceRequest};

use crate::support::admin::Topic;
use crate::support::cluster::Cluster;
use crate::support::network::Network;
use crate::support::old_kafka::OldKafka;
use crate::support::proxy::Proxy;
use crate::support::raw::{Connection, Sent};
use crate::support::relay::Fault;
use crate::support::topics::{self, PRODUCE};
use crate::support::{RaiseOnDrop, numbered, wait_until};

const IN_FLIGHT: usize = 5;

#[test]
fn a_follower_that_leaves_and_returns_costs_no_error_and_no_order() {
    let cluster = Cluster::with_nodes(3).start();
    let topic = cluster.create_topic("fragile", 1, &[("min.insync.replicas", "3")]);
    let network = Network::to(&cluster.bootstrap());
    let proxy = Proxy::to(&network.bootstrap()).args(&["--topic", &topic.name]).started();
    let mut producer = proxy.connect(&topic, 0);
    let written = under_load(&mut producer, &topic, |write_some| {
        write_some();
        cluster.stop(3);
        cluster.wait_for_in_sync(&topic, 2);
        write_some();
        cluster.boot(3);
        cluster.wait_for_in_sync(&topic, 3);
        write_some();
    });
    assert_in_order(&cluster.keys(&topic), written, 1);
    assert!(proxy.unsure(&topic, "under_replicated") > 0);
    assert_pipelined_and_deduplicated(&mut producer, &network, &topic);
    assert_eq!(cluster.keys(&topic).iter().filter(|key| key.starts_with("again")).count(), IN_FLIGHT);
}

#[test]
fn a_partition_that_keeps_falling_short_and_recovering_keeps_its_order() {
    const RECOVERIES: usize = 10;
    let kafka = OldKafka::v2_8();
    let (topic, network) =
        (kafka.topic("flapping"), Network::delayed(&kafka.address, Duration::from_millis(10)));
    let proxy = Proxy::to(&network.bootstrap()).args(&["--topic", &topic.name]).started();
    let mut producer = topics::leader(&proxy.bootstrap(), &topic);
    let written = under_load(&mut producer, &topic, |write_some| {
        for is_short in [true, false].repeat(RECOVERIES) {
            kafka.set_short_of_replicas(&topic, is_short);
            write_some();
        }
    });
    assert_in_order(&topics::read(&kafka.address, &topic, "%k"), written, RECOVERIES);
    assert!(proxy.unsure(&topic, "under_replicated") > 0);
    assert_pipelined_and_deduplicated(&mut producer, &network, &topic);
}

#[test]
fn a_batch_that_overtook_a_refused_one_is_written_again_behind_it() {
    let kafka = OldKafka::v2_8();
    let (topic, relay) = (kafka.topic("overtaken"), &kafka.relay);
    let proxy = Proxy::to(&kafka.relayed).args(&["--topic", &topic.name]).started();
    let mut producer = topics::leader(&proxy.bootstrap(), &topic);
    topics::write(&mut producer, &topic, &["first"]);

    kafka.set_short_of_replicas(&topic, true);
    let refusal = relay.trap(ApiKey::Produce, "earlier", Fault::HoldResponse);
    let later = relay.trap(ApiKey::Produce, "later", Fault::HoldRequest);
    let sent =
        ["earlier", "later"].map(|key| producer.send(PRODUCE, &topics::request(1, &topic, &[key])).unwrap());
    refusal.wait();
    later.wait();
    kafka.set_short_of_replicas(&topic, false);
    later.release();
    wait_until("the later batch to land", || {
        topics::read(&kafka.address, &topic, "%k") == ["first", "later"]
    });
    refusal.release();

    let offsets = sent.map(|sent| acknowledged(&mut producer, sent));
    assert_eq!(topics::read(&kafka.address, &topic, "%k"), ["first", "later", "earlier", "later"]);
    assert_eq!(offsets, [2, 3]);
    assert!(proxy.metrics().sum("kdedup_unsure_total", &[]) >= 1.0, "the second copy is not counted");
}

/// Keeps five requests of numbered keys in flight while `events` runs, and returns how many were written.
/// `events` is given a way to wait for some more acknowledgements.
fn under_load(producer: &mut Connection, topic: &Topic, events: impl FnOnce(&dyn Fn())) -> usize {
    let (stop, count) = (AtomicBool::new(false), AtomicUsize::new(0));
    std::thread::scope(|scope| {
        let load = scope.spawn(|| {
            let (mut in_flight, mut last_offset) = (VecDeque::new(), -1);
            let mut keys = numbered(0..usize::MAX).take_while(|_| !stop.load(SeqCst));
            loop {
                for key in keys.by_ref().take(IN_FLIGHT - in_flight.len()) {
                    in_flight.push_back(producer.send(PRODUCE, &topics::request(1, topic, &[&key])).unwrap());
                }
                let Some(sent) = in_flight.pop_front() else { break };
                let offset = acknowledged(producer, sent);
                // A write that lost its replicas after it was appended is told no offset.
                assert!(offset < 0 || offset > last_offset, "offset {offset} was given after {last_offset}");
                last_offset = last_offset.max(offset);
                count.fetch_add(1, SeqCst);
                // Leaves the cores to the brokers.
                std::thread::sleep(Duration::from_millis(2));
            }
        });
        let _stop = RaiseOnDrop(&stop);
        events(&|| {
            let wanted = count.load(SeqCst) + 4 * IN_FLIGHT;
            wait_until("more acknowledgements", || {
                assert!(!load.is_finished(), "the producer has failed");
                count.load(SeqCst) >= wanted
            });
        });
    });
    count.into_inner()
}

#[track_caller]
fn acknowledged(producer: &mut Connection, sent: Sent<ProduceRequest>) -> i64 {
    let answer = &producer.receive(sent).unwrap().responses[0].partition_responses[0];
    assert_eq!(answer.error_code, 0, "{answer:?}");
    answer.base_offset
}

/// The last copies are in the order of sending. Only what was in flight at a recovery can have an earlier copy.
#[track_caller]
fn assert_in_order(log: &[String], written: usize, recoveries: usize) {
    let mut seen = BTreeSet::new();
    let mut last_copies: Vec<_> = log.iter().rev().filter(|key| seen.insert(*key)).cloned().collect();
    last_copies.reverse();
    assert_eq!(last_copies.into_iter().zip(numbered(0..written)).find(|(found, sent)| found != sent), None);
    assert_eq!(seen.len(), written);
    assert!(log.len() - written <= recoveries * (IN_FLIGHT - 1), "{} records for {written}", log.len());
}

#[track_caller]
fn assert_pipelined_and_deduplicated(producer: &mut Connection, network: &Network, topic: &Topic) {
    // For this long after the last refusal, writes still go one at a time.
    std::thread::sleep(Duration::from_millis(2_100));
    let keys: Vec<_> = (0..IN_FLIGHT).map(|number| format!("again-{number}")).collect();
    let before = network.traffic().produce_requests;
    network.hold_responses();
    let sent: Vec<_> =
        keys.iter().map(|key| producer.send(PRODUCE, &topics::request(1, topic, &[key])).unwrap()).collect();
    network.wait_for_produce_requests(before + IN_FLIGHT);
    network.release();
    for sent in sent {
        acknowledged(producer, sent);
    }
    for key in &keys {
        assert!(topics::write(producer, topic, &[key]).base_offset < 0, "{key} was written twice");
    }
}
