//! Requests stay in flight side by side. No response gets back meanwhile, so none of them waits for a round trip.

use std::time::Duration;

use kafka_protocol::messages::ApiKey;

use super::Stage;
use crate::support::driver::{Client, Driver, Options};
use crate::support::raw::{Batch, Numbering, produce_request};
use crate::support::relay::Fault;
use crate::support::topics::{self, PRODUCE};
use crate::support::{numbered, test_each, wait_until};

const IN_FLIGHT: usize = 5;

#[test]
fn five_requests_are_in_flight_under_any_acks_and_action() {
    for action in ["drop", "tag", "observe"] {
        let stage = Stage::new(&["--action", action], "");
        let mut producer = stage.producer();
        let idempotent = producer.init_producer();
        // A broker takes any sequence for a producer's first, so that batch goes alone.
        let first = Batch::keys(["idempotent"]).numbered(idempotent, 0);
        assert_eq!(producer.produce(&stage.topic, 0, &first).error_code, 0);
        // What the proxy was told at the first write is stale by now, and a new record does not need it.
        std::thread::sleep(Duration::from_millis(1_100));
        let mut written = vec!["idempotent".to_owned()];
        for (acks, numbering) in [(-1, None), (-1, Some(idempotent)), (1, None), (0, None)] {
            let keys: Vec<_> = numbered(written.len()..written.len() + IN_FLIGHT).collect();
            let before = stage.network.producers_traffic();
            stage.network.hold_responses();
            let send = |(sequence, key)| {
                let numbering = numbering.map_or(Numbering::NONE, |first| Numbering { sequence, ..first });
                let batch = Batch { numbering, ..Batch::keys([key]) }.encode();
                producer.send(PRODUCE, &produce_request(acks, &[(&stage.topic, 0, batch)])).unwrap()
            };
            let sent: Vec<_> = (1..).zip(&keys).map(send).collect();
            stage.network.wait_for_produce_requests(before.produce_requests + IN_FLIGHT);
            let added = stage.network.producers_traffic().other_requests - before.other_requests;
            assert_eq!(added, 0, "{action}, acks={acks}");
            stage.network.release();

            for (offset, sent) in (1 + written.len() as i64..).zip(sent).filter(|_| acks != 0) {
                let answer = &producer.receive(sent).unwrap().responses[0].partition_responses[0];
                assert_eq!((answer.error_code, answer.base_offset), (0, offset), "{action}, acks={acks}");
            }
            written.extend(keys);
        }
        wait_until("every record to land", || stage.later_keys() == written);
    }
}

test_each!(a_real_client_keeps_five_requests_in_flight: java = Java, librdkafka = Librdkafka);
fn a_real_client_keeps_five_requests_in_flight(client: Client) {
    let mut driver = Driver::spawn(client);
    for acks in [-1, 1, 0] {
        let stage = Stage::new(&[], "");
        let one_record_a_batch = if client == Client::Java { "batch.size" } else { "batch.num.messages" };
        let options = Options { acks: Some(acks), ..Options::default() }.property(one_record_a_batch, "1");
        driver.open(&stage.proxy.bootstrap(), &options).unwrap();
        driver.produce(&stage.topic, ["first"]);
        wait_until("the first write's answer", || stage.proxy.records(&stage.topic, "forwarded") == 1);

        let before = stage.network.traffic().produce_requests;
        stage.network.hold_responses();
        driver.send_keys(&stage.topic, numbered(0..20));
        driver.submit();
        stage.network.wait_for_produce_requests(before + IN_FLIGHT);
        stage.network.release();
        driver.deliver();
        wait_until("every record to land", || stage.later_keys().into_iter().eq(numbered(0..20)));
    }
}

#[test]
fn batches_that_lose_records_share_one_question_and_stay_in_flight() {
    for acks in [-1, 1] {
        let stage = Stage::new(&[], "");
        let mut producer = stage.producer();
        std::thread::sleep(Duration::from_millis(1_100));
        let before = stage.network.producers_traffic();
        let held = stage.cluster.relay.trap(ApiKey::Produce, &stage.topic.name, Fault::HoldResponse);
        let keys: Vec<_> = numbered(0..IN_FLIGHT).collect();
        let send = |key: &String| {
            producer.send(PRODUCE, &topics::request(acks, &stage.topic, &["first", key])).unwrap()
        };
        let sent: Vec<_> = keys.iter().map(send).collect();
        stage.network.wait_for_produce_requests(before.produce_requests + IN_FLIGHT);
        held.release();
        for sent in sent {
            assert_eq!(producer.receive(sent).unwrap().responses[0].partition_responses[0].error_code, 0);
        }
        let added = stage.network.producers_traffic().other_requests - before.other_requests;
        assert!((1..IN_FLIGHT).contains(&added), "{added} questions");
        assert_eq!(stage.later_keys(), keys);
    }
}
