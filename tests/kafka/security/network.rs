//! The proxy asks about a client's rights only before it drops. A client without them still learns nothing.

use std::time::Duration;

use kafka_protocol::ResponseError::TopicAuthorizationFailed;
use kafka_protocol::messages::MetadataRequest;

use super::*;
use crate::support::disguise::Disguise;
use crate::support::network::Network;
use crate::support::topics::{self, PRODUCE};

const DISGUISES: [Disguise; 5] = [
    Disguise::NONE,
    Disguise::REDPANDA,
    Disguise::EVENT_HUBS_OLD_METADATA,
    Disguise::EVENT_HUBS_ABSENT_OPERATIONS,
    Disguise::EVENT_HUBS_ZERO_OPERATIONS,
];

fn behind(disguise: Disguise) -> (Network, Proxy) {
    let network = Network::disguised(&secured().cluster.bootstrap_of(LOGIN), disguise);
    let proxy = Proxy::to(&network.bootstrap()).args(&["--topic", "secured-*", "--offsets", "aligned"]);
    // Without topic ids the proxy has to read offsets, for which it needs a login of its own.
    std::fs::write(proxy.dir.join("password"), PASSWORD).unwrap();
    let login = "[upstream]\nsasl = { mechanism = 'PLAIN', username = 'alice', password_file = 'password' }";
    (network, proxy.config(login).started())
}

/// Like `connect_as`, in a version of Metadata that every disguise has.
fn connect(user: &str, proxy: &Proxy) -> Connection {
    let mut bootstrap = Connection::open(&proxy.bootstrap());
    log_in(&mut bootstrap, user);
    let brokers = bootstrap.call(4, &MetadataRequest::default()).brokers;
    let first = brokers.iter().find(|broker| broker.node_id.0 == 1).unwrap();
    let mut connection = Connection::open(&format!("{}:{}", first.host, first.port));
    log_in(&mut connection, user);
    connection
}

#[test]
fn a_client_that_may_write_elsewhere_gets_one_answer_for_known_and_unknown_keys() {
    let secured = secured();
    for disguise in DISGUISES {
        let (topic, own) = (secured.topic_for("alice"), secured.topic_for("mallory"));
        secured.allow("mallory", DESCRIBE, &topic);
        secured.allow("alice", READ, &topic);
        let (_network, proxy) = behind(disguise);
        proxy.wait_until_warm(&topic);
        let mut alice = connect("alice", &proxy);
        for _ in 0..2 {
            topics::write(&mut alice, &topic, &["known"]);
        }

        let mut mallory = connect("mallory", &proxy);
        topics::write(&mut mallory, &own, &["own"]);
        let batches = [&["unknown"][..], &["known"], &["known", "unknown"], &["unknown", "unknown"]];
        let requests =
            [-1, 1].into_iter().flat_map(|acks| batches.map(|keys| topics::request(acks, &topic, keys)));
        let sent: Vec<_> = requests.map(|request| mallory.send(PRODUCE, &request).unwrap()).collect();
        let answers: Vec<_> = sent.into_iter().map(|sent| mallory.receive(sent).unwrap()).collect();
        assert_eq!(
            answers[0].responses[0].partition_responses[0].error_code,
            TopicAuthorizationFailed.code()
        );
        assert!(answers.iter().all(|answer| *answer == answers[0]), "{disguise:?}: {answers:#?}");

        // A broker's only answer to an acks=0 write that fails is to hang up.
        for key in ["known", "unknown"] {
            let mut mallory = connect("mallory", &proxy);
            mallory.send(PRODUCE, &topics::request(0, &topic, &[key])).unwrap();
            mallory.assert_closed();
        }
        topics::write(&mut alice, &topic, &["unknown"]);
        assert_eq!(secured.cluster.keys(&topic), ["known", "unknown"], "{disguise:?}");
    }
}

#[test]
fn a_write_that_succeeded_does_not_outlast_a_revoked_acl() {
    let secured = secured();
    let topic = secured.topic_for("alice");
    secured.allow("alice", DESCRIBE, &topic);
    let mut stages = DISGUISES.map(|disguise| {
        let (network, proxy) = behind(disguise);
        let mut alice = connect("alice", &proxy);
        topics::write(&mut alice, &topic, &["known"]);
        (disguise, alice, proxy, network)
    });
    secured.revoke("alice", WRITE, &topic.name);
    std::thread::sleep(Duration::from_millis(1_010));
    for (disguise, alice, ..) in &mut stages {
        let answer = alice.call(PRODUCE, &topics::request(-1, &topic, &["known"]));
        let error = answer.responses[0].partition_responses[0].error_code;
        assert_eq!(error, TopicAuthorizationFailed.code(), "{disguise:?}");
    }
}

#[test]
fn without_topic_ids_or_a_login_of_its_own_the_proxy_drops_nothing_and_says_so() {
    const CAUSE: &str = "has no topic ids";
    let secured = secured();
    let topic = secured.topic_for("alice");
    let network = Network::disguised(&secured.cluster.bootstrap_of(LOGIN), Disguise::REDPANDA);
    let proxy = Proxy::to(&network.bootstrap()).args(&["--topic", &topic.name]).started();
    let mut alice = connect("alice", &proxy);
    for _ in 0..3 {
        topics::write(&mut alice, &topic, &["a"]);
    }
    assert_eq!(secured.cluster.keys(&topic), ["a"; 3]);
    assert!(proxy.unsure(&topic, "unverified") >= 2);
    proxy.wait_for_log(CAUSE);

    let checked = proxy.cli(&["check", "--json", "--upstream", &network.bootstrap(), "--topic", &topic.name]);
    assert!(
        !checked.status.success() && String::from_utf8_lossy(&checked.stdout).contains(CAUSE),
        "{checked:?}"
    );
}
