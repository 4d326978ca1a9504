//! ACLs and quotas hold as they do without the proxy. Alice may write; Mallory may not.

use std::time::Duration;

use kafka_protocol::messages::alter_client_quotas_request::{EntityData, EntryData, OpData};
use kafka_protocol::messages::{
    AlterClientQuotasRequest, EndTxnRequest, FindCoordinatorRequest, InitProducerIdRequest, ProduceRequest,
};

use super::*;
use crate::support::raw::{Batch, Numbering, Record, produce_request};
use crate::support::unique;

const TOPIC_AUTHORIZATION_FAILED: i16 = 29;
const TRANSACTIONAL_ID_AUTHORIZATION_FAILED: i16 = 53;

fn setting() -> (&'static Secured, Topic, Proxy) {
    let secured = secured();
    (secured, secured.topic_for("alice"), secured.proxy(LOGIN, "", "").started())
}

fn request(topic: &Topic, batch: &Batch) -> ProduceRequest {
    produce_request(-1, &[(topic, 0, batch.encode())])
}

fn connect_directly_as(user: &str, node: i32) -> Connection {
    let mut connection = Connection::open(&secured().cluster.address(node, LOGIN));
    log_in(&mut connection, user);
    connection
}

#[test]
fn a_denied_client_gets_the_brokers_answer_for_known_and_unknown_keys_alike() {
    let (secured, topic, proxy) = setting();
    let mut alice = connect_as("alice", &proxy);
    assert_eq!(alice.produce(&topic, 0, &Batch::keys(["known"])).error_code, 0);
    let producer = alice.init_producer();

    for may_describe in [false, true] {
        if may_describe {
            secured.allow("mallory", DESCRIBE, &topic);
        }
        let (mut proxied, mut direct) = (connect_as("mallory", &proxy), connect_directly_as("mallory", 1));
        for (version, numbering) in
            [(7, Numbering::NONE), (13, Numbering::NONE), (9, producer), (13, producer)]
        {
            let [known, unknown] =
                ["known", "unknown"].map(|key| request(&topic, &Batch { numbering, ..Batch::keys([key]) }));
            let answer = proxied.call(version, &known);
            assert_eq!(answer, proxied.call(version, &unknown));
            let code = |answer: kafka_protocol::messages::ProduceResponse| {
                answer.responses[0].partition_responses[0].error_code
            };
            assert_eq!(code(direct.call(version, &known)), TOPIC_AUTHORIZATION_FAILED);
            assert_eq!(code(answer), TOPIC_AUTHORIZATION_FAILED, "v{version} {numbering:?} {may_describe}");
        }
    }
    assert_eq!(secured.cluster.keys(&topic), ["known"]);
    assert_eq!(proxy.records(&topic, "dropped"), 0);
}

#[test]
fn a_denied_client_neither_fills_the_window_nor_holds_up_a_producer() {
    let (secured, topic, proxy) = setting();
    secured.allow("mallory", DESCRIBE, &topic);
    let keys: Vec<_> = (0..500).map(|n| format!("{n:03}")).collect();
    let mut mallory = connect_as("mallory", &proxy);
    assert_eq!(mallory.produce(&topic, 0, &Batch::keys(&keys)).error_code, TOPIC_AUTHORIZATION_FAILED);
    assert_eq!(proxy.metrics().sum("kdedup_window_keys", &[]), 0.0);

    // The broker answers a connection's requests in turn, so this write stays in flight behind a long poll.
    let readable = secured.cluster.topic("secured", 1);
    secured.allow("mallory", READ, &readable);
    mallory.send(12, &crate::support::raw::fetch_request(&readable, i32::MAX)).unwrap();
    mallory.send(9, &request(&topic, &Batch::keys(&keys))).unwrap();

    let mut alice = connect_as("alice", &proxy);
    assert_eq!(alice.produce(&topic, 0, &Batch::keys(&keys)).error_code, 0);
    assert_eq!(secured.cluster.keys(&topic), keys);
}

#[test]
fn naming_anothers_producer_id_changes_nothing_for_that_producer() {
    let (secured, topic, proxy) = setting();
    let own_topic = secured.topic_for("mallory");
    let mut alice = connect_as("alice", &proxy);
    let producer = alice.init_producer();
    assert_eq!(alice.produce(&topic, 0, &Batch::keys(["a", "a", "b"]).numbered(producer, 0)).error_code, 0);

    let mut mallory = connect_as("mallory", &proxy);
    let later = Numbering { epoch: producer.epoch + 1, ..producer };
    for (numbering, sequence) in [(producer, 0), (producer, 3), (producer, 9), (later, 0)] {
        let forged = Batch::keys(["c", "c", "x"]).numbered(numbering, sequence);
        assert_eq!(mallory.produce(&topic, 0, &forged).error_code, TOPIC_AUTHORIZATION_FAILED);
        // The broker keeps a producer's epoch for each partition, so this harms nobody there either.
        mallory.produce(&own_topic, 0, &forged);
    }
    let bump =
        InitProducerIdRequest::default().with_transactional_id(None).with_producer_epoch(producer.epoch);
    mallory.call(4, &bump.with_producer_id(producer.producer_id.into()));

    assert_eq!(alice.produce(&topic, 0, &Batch::keys(["a", "a", "b"]).numbered(producer, 0)).error_code, 0);
    assert_eq!(alice.produce(&topic, 0, &Batch::keys(["b", "c", "d"]).numbered(producer, 3)).error_code, 0);
    assert_eq!(secured.cluster.keys(&topic), ["a", "b", "c", "d"]);
}

#[test]
fn anothers_end_of_transaction_leaves_it_as_it_was() {
    let (secured, topic, proxy) = setting();
    let (id, own_id) = (unique("transaction"), unique("transaction"));
    secured.allow_on("alice", WRITE, Acl::TRANSACTIONAL_ID, &id);
    secured.allow_on("mallory", WRITE, Acl::TRANSACTIONAL_ID, &own_id);
    let mut leader = connect_as("alice", &proxy);
    let find = FindCoordinatorRequest::default().with_key_type(1).with_key(text(&id));
    let connect_to_coordinator = |user, leader: &mut Connection| {
        let found = retry("a coordinator", || {
            Some(leader.call(3, &find)).filter(|found| found.error_code == 0).ok_or(())
        });
        let mut coordinator = Connection::open(&format!("{}:{}", found.host, found.port));
        log_in(&mut coordinator, user);
        coordinator
    };
    let mut alice = connect_to_coordinator("alice", &mut leader);
    let mut mallory = connect_to_coordinator("mallory", &mut leader);
    let init = InitProducerIdRequest::default()
        .with_transactional_id(Some(text(&id)))
        .with_transaction_timeout_ms(600_000);
    let given =
        retry("a producer id", || Some(alice.call(4, &init)).filter(|given| given.error_code == 0).ok_or(()));
    let producer = Numbering { producer_id: given.producer_id.0, epoch: given.producer_epoch, sequence: 0 };
    let mut write = |keys: [&str; 2], sequence| {
        let batch = Batch { transactional: true, ..Batch::keys(keys).numbered(producer, sequence) };
        let request = request(&topic, &batch).with_transactional_id(Some(text(&id)));
        wait_until("the write", || {
            leader.call(12, &request).responses[0].partition_responses[0].error_code == 0
        });
    };
    let end = |id: &str, committed| {
        let request = EndTxnRequest::default().with_transactional_id(text(id)).with_committed(committed);
        request.with_producer_id(given.producer_id).with_producer_epoch(given.producer_epoch)
    };

    write(["a", "b"], 0);
    for committed in [true, false] {
        assert_eq!(mallory.call(5, &end(&id, committed)).error_code, TRANSACTIONAL_ID_AUTHORIZATION_FAILED);
        assert_ne!(mallory.call(5, &end(&own_id, committed)).error_code, 0);
    }
    write(["b", "c"], 2);
    assert_eq!(alice.call(5, &end(&id, true)).error_code, 0);
    assert_eq!(leader.produce(&topic, 0, &Batch::keys(["a", "c", "d"])).error_code, 0);
    assert_eq!(secured.cluster.keys(&topic), ["a", "b", "c", "d"]);
}

#[test]
fn a_revoked_acl_takes_effect_within_a_second_and_a_granted_one_too() {
    let (secured, topic, proxy) = setting();
    let mut alice = connect_as("alice", &proxy);
    let known = Batch::keys(["known"]);
    for _ in 0..2 {
        assert_eq!(alice.produce(&topic, 0, &known).error_code, 0);
    }
    secured.revoke("alice", WRITE, &topic.name);
    std::thread::sleep(Duration::from_millis(1010));
    assert_eq!(alice.produce(&topic, 0, &known).error_code, TOPIC_AUTHORIZATION_FAILED);

    secured.allow("alice", WRITE, &topic);
    std::thread::sleep(Duration::from_millis(1010));
    assert_eq!(alice.produce(&topic, 0, &known).error_code, 0);
    assert_eq!(secured.cluster.keys(&topic), ["known"]);
}

#[test]
fn quota_throttling_reaches_the_client_of_a_rewritten_request() {
    let (secured, _, proxy) = setting();
    let topic = secured.topic_for("hasty");
    let quota = EntryData::default()
        .with_entity(vec![
            EntityData::default().with_entity_type(text("user")).with_entity_name(Some(text("hasty"))),
        ])
        .with_ops(vec![OpData::default().with_key(text("producer_byte_rate")).with_value(10_000.0)]);
    let set = secured
        .cluster
        .connect(1)
        .unwrap()
        .call(1, &AlterClientQuotasRequest::default().with_entries(vec![quota]));
    assert_eq!(set.entries[0].error_code, 0);

    let mut hasty = connect_as("hasty", &proxy);
    let mut written = 0;
    wait_until("a throttle time", || {
        written += 1;
        let twice = vec![Record::new(written.to_string(), vec![0; 20_000]); 2];
        hasty.call(9, &request(&topic, &Batch::of(twice))).throttle_time_ms > 0
    });
    assert_eq!(secured.cluster.keys(&topic).len(), written);
}
