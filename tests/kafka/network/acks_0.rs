//! A client counts an acks=0 write as delivered once it has left. So the proxy holds few, and loses none in silence.

use std::io::Write;
use std::time::Duration;

use kafka_protocol::messages::ApiKey;

use super::Stage;
use crate::support::process::Signal;
use crate::support::raw::{Batch, Connection, Record, produce_request};
use crate::support::relay::Fault;
use crate::support::topics::{self, PRODUCE};
use crate::support::{numbered, wait_until};

const HELD_MAX: usize = 64;

/// Small enough that all fit into the sockets' buffers, so they have arrived when this returns.
fn send_small_writes(stage: &Stage, producer: &mut Connection, count: usize) {
    let frame = |key: String| producer.frame(PRODUCE, &topics::request(0, &stage.topic, &[&key]));
    let frames: Vec<_> = numbered(0..count).flat_map(frame).collect();
    producer.stream.write_all(&frames).unwrap();
}

#[test]
fn a_client_is_read_no_faster_than_the_broker_answers() {
    const WRITES: usize = 600;
    const BYTES: usize = 50_000;
    let stage = Stage::new(&[], "");
    let mut producer = stage.producer();
    stage.network.hold_responses();
    std::thread::scope(|scope| {
        let sender = scope.spawn(|| {
            for key in numbered(0..WRITES) {
                let batch = Batch::of([Record::new(key, vec![0; BYTES])]).encode();
                producer.send(PRODUCE, &produce_request(0, &[(&stage.topic, 0, batch)])).unwrap();
            }
        });
        stage.network.wait_for_produce_requests(1 + HELD_MAX / 2);
        // Time for a proxy that would read on to do so.
        std::thread::sleep(Duration::from_secs(1));
        let (is_blocked, traffic) = (!sender.is_finished(), stage.network.traffic());
        let buffered = stage.proxy.metrics().sum("kdedup_buffered_bytes", &[]) as usize;
        stage.network.release();
        assert!(is_blocked, "the client got rid of all its writes");
        assert!(traffic.produce_requests <= 1 + HELD_MAX, "{traffic:?}");
        assert!(buffered <= HELD_MAX * BYTES + (1 << 20), "{buffered} bytes are held");
    });
    wait_until("every record to land", || stage.later_keys().into_iter().eq(numbered(0..WRITES)));
}

#[test]
fn a_stop_writes_out_all_that_has_arrived() {
    const WRITES: usize = 4 * HELD_MAX;
    let mut stage = Stage::new(&[], "[limits]\ndrain_timeout = \"3m\"");
    let mut producer = stage.producer();
    let held = stage.cluster.relay.trap(ApiKey::Produce, &stage.topic.name, Fault::HoldRequest);
    send_small_writes(&stage, &mut producer, WRITES);
    held.wait();
    stage.proxy.signal(Signal::TERM);
    wait_until("the port to close", || Connection::try_open(&stage.proxy.bootstrap()).is_err());
    held.release();

    assert!(stage.proxy.process().wait().success());
    wait_until("every record to land", || stage.later_keys().into_iter().eq(numbered(0..WRITES)));
    assert_eq!(reported_lost(&stage.proxy.log()), 0);
}

#[test]
fn a_broken_connection_says_how_many_writes_the_broker_did_not_take() {
    const WRITES: usize = HELD_MAX / 2;
    let stage = Stage::new(&[], "");
    let mut producer = stage.producer();
    let held = stage.cluster.relay.trap(ApiKey::Produce, &stage.topic.name, Fault::HoldRequest);
    send_small_writes(&stage, &mut producer, WRITES);
    stage.network.wait_for_produce_requests(1 + WRITES);
    drop(stage.network);

    producer.assert_closed();
    assert_eq!(reported_lost(&stage.proxy.log()), WRITES, "{}", stage.proxy.log());
    let reason = [("reason", "unwritten_without_acks")];
    assert_eq!(stage.proxy.metrics().sum("kdedup_connection_failures_total", &reason), 1.0);
    held.release();
}

#[test]
fn a_stop_says_how_many_writes_the_broker_did_not_take() {
    const WRITES: usize = HELD_MAX / 2;
    let mut stage = Stage::new(&[], "[limits]\ndrain_timeout = \"1s\"");
    let mut producer = stage.producer();
    let held = stage.cluster.relay.trap(ApiKey::Produce, &stage.topic.name, Fault::HoldRequest);
    send_small_writes(&stage, &mut producer, WRITES);
    stage.network.wait_for_produce_requests(1 + WRITES);
    assert!(stage.proxy.terminate().success());

    assert_eq!(stage.later_keys(), [""; 0]);
    assert_eq!(reported_lost(&stage.proxy.log()), WRITES, "{}", stage.proxy.log());
    held.release();
}

/// The sum of the counts in the log's warnings about acks=0 records.
fn reported_lost(log: &str) -> usize {
    let before_count = log.lines().filter_map(|line| line.split_once(" records that were sent with acks=0"));
    before_count.map(|(start, _)| start.rsplit(' ').next().unwrap().parse::<usize>().unwrap()).sum()
}
