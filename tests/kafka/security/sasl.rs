//! Clients' logins pass through, and the proxy's own is optional.

use std::io::Write;
use std::time::{Duration, Instant};

use kafka_protocol::messages::ApiVersionsRequest;

use super::*;
use crate::support::driver::Client;
use crate::support::raw::{Batch, Record, produce_request, read_frame};

#[test]
fn clients_deduplicate_with_each_mechanism() {
    let secured = secured();
    let proxy = secured.tls_proxy(SECURE).started();
    for client in Client::MAIN {
        let mut driver = Driver::spawn(client);
        for mechanism in MECHANISMS {
            let options = secured.sasl_options(mechanism, PASSWORD);
            secured.assert_deduplicates(&mut driver, &proxy.bootstrap(), &options, "alice");
        }
    }
    assert!(!proxy.log().contains(PASSWORD));
}

#[test]
fn clients_deduplicate_across_reauthentication_under_load() {
    let secured = secured();
    let proxy = secured.tls_proxy(SECURE).started();
    let run = |(client, mechanism)| {
        let topic = secured.topic_for("alice");
        let mut driver =
            Driver::producer(client, &proxy.bootstrap(), &secured.sasl_options(mechanism, PASSWORD));
        let keys = |round: u32| (round * 100..round * 100 + 200).map(|n| format!("{n:08}"));
        driver.produce(&topic, keys(0));
        let (began, mut rounds) = (Instant::now(), 0);
        while began.elapsed() < Duration::from_millis(3 * SESSION_MS) {
            rounds += 1;
            driver.produce(&topic, keys(rounds));
        }
        let expected: Vec<_> = (0..rounds * 100 + 200).map(|n| format!("{n:08}")).collect();
        let found = secured.sorted_keys(&topic);
        assert!(found == expected, "{client:?} wrote {} keys for {}", found.len(), expected.len());
    };
    std::thread::scope(|scope| {
        for case in Client::MAIN.into_iter().zip(["SCRAM-SHA-512", "OAUTHBEARER", "SCRAM-SHA-256"]) {
            scope.spawn(move || run(case));
        }
    });
}

#[test]
fn one_connection_outlives_its_session_by_logging_in_between_pipelined_writes() {
    let secured = secured();
    let topic = secured.topic_for("alice");
    let proxy = secured.proxy(SECURE, "", &secured.trust()).started();
    let mut alice = connect_as("alice", &proxy);
    let (began, mut round) = (Instant::now(), 0);
    while began.elapsed() < Duration::from_millis(SESSION_MS + 1000) {
        let batch = Batch::keys([round, round + 1].map(|n| format!("{n:08}")));
        let write = alice.send(9, &produce_request(-1, &[(&topic, 0, batch.encode())])).unwrap();
        let handshake = alice.send(1, &plain_handshake()).unwrap();
        assert_eq!(alice.receive(write).unwrap().responses[0].partition_responses[0].error_code, 0);
        assert_eq!(alice.receive(handshake).unwrap().error_code, 0);
        let token = SaslAuthenticateRequest::default().with_auth_bytes(plain_token("alice").into());
        assert_eq!(alice.call(2, &token).session_lifetime_ms, SESSION_MS as i64);
        round += 1;
        // The broker takes one re-authentication a second at most.
        std::thread::sleep(Duration::from_millis(1100));
    }
    assert_eq!(secured.cluster.keys(&topic), (0..=round).map(|n| format!("{n:08}")).collect::<Vec<_>>());
}

#[test]
fn raw_tokens_follow_handshake_v0() {
    let secured = secured();
    let topic = secured.topic_for("alice");
    let proxy = secured.proxy(LOGIN, "", "").started();
    connect_as("alice", &proxy);

    let mut old = Connection::open(&proxy.ports.address(2));
    assert_eq!(old.call(0, &plain_handshake()).error_code, 0);
    let token = plain_token("alice");
    old.stream.write_all(&[&(token.len() as u32).to_be_bytes()[..], &token].concat()).unwrap();
    assert_eq!(read_frame(&mut old.stream).unwrap(), [0; 4]);
    for keys in [["a", "b"], ["b", "c"]] {
        assert_eq!(old.produce(&topic, 0, &Batch::keys(keys)).error_code, 0);
    }
    assert_eq!(secured.cluster.keys(&topic), ["a", "b", "c"]);
}

#[test]
fn a_wrong_password_reaches_each_client_as_such() {
    let secured = secured();
    let topic = secured.topic_for("alice");
    let proxy = secured.tls_proxy(SECURE).started();
    for (client, mechanism) in Client::MAIN.into_iter().zip(MECHANISMS) {
        let options = secured.sasl_options(mechanism, "wrong-word");
        assert_fails(&mut Driver::spawn(client), &proxy.bootstrap(), &options, &topic, |said| {
            said.contains("Authentication failed")
        });
    }
    assert!(!proxy.log().contains("wrong-word"));
}

#[test]
fn the_proxys_own_login_finds_the_brokers_or_says_why_not() {
    let secured = secured();
    let with = |mechanism: &str, password: &str| {
        let sasl = format!(
            "sasl = {{ mechanism = {mechanism:?}, username = \"alice\", password_file = \"secret\" }}"
        );
        let mut proxy = secured.proxy(SECURE, "", &format!("{}\n{sasl}", secured.trust()));
        std::fs::write(proxy.dir.join("secret"), format!("{password}\n")).unwrap();
        proxy.spawn();
        proxy
    };
    for mechanism in &MECHANISMS[..3] {
        with(mechanism, PASSWORD).wait_for_log("broker 2 is served");
        let refused = with(mechanism, "wrong-word");
        refused.wait_for_log("user \"alice\": Authentication failed");
        assert!(!refused.log().contains("wrong-word"));
    }
}

#[test]
fn a_brokers_port_answers_after_a_restart_without_credentials() {
    let secured = secured();
    let topic = secured.topic_for("alice");
    let mut saved = secured.proxy(LOGIN, "", "").started();
    connect_as("alice", &saved);
    saved.restart();
    // This one has never heard of a broker, but is told which ids to expect.
    let listed = secured.proxy(LOGIN, "nodes = [\"1-2\"]", "").started();

    for port_of_second in [saved.ports.address(3), listed.ports.address(2)] {
        retry("the leader", || {
            let mut alice = Connection::try_open(&port_of_second).unwrap();
            log_in(&mut alice, "alice");
            alice.metadata(&[])?;
            let request = produce_request(-1, &[(&topic, 1, Batch::keys([&port_of_second]).encode())]);
            anyhow::ensure!(alice.try_call(9, &request)?.responses[0].partition_responses[0].error_code == 0);
            Ok(())
        });
    }
    assert_eq!(secured.cluster.keys(&topic).len(), 2);
}

#[test]
fn before_login_a_client_gets_no_answer_of_the_proxys_and_no_large_buffer() {
    let secured = secured();
    let topic = secured.topic_for("alice");
    let mut proxy = secured.proxy(LOGIN, "", "").started();
    let mut alice = connect_as("alice", &proxy);
    assert_eq!(alice.produce(&topic, 0, &Batch::keys(["known"])).error_code, 0);

    let mut stranger = Connection::open(&proxy.ports.address(2));
    stranger.call(0, &ApiVersionsRequest::default());
    stranger.send(9, &produce_request(-1, &[(&topic, 0, Batch::keys(["known"]).encode())])).unwrap();
    stranger.assert_closed();

    let peak_before = proxy.process().memory_bytes("VmHWM");
    let huge = [&(90_u32 << 20).to_be_bytes()[..], &vec![0; 80 << 20]].concat();
    for is_mid_login in [false, true] {
        let mut stranger = Connection::open(&proxy.ports.address(2));
        if is_mid_login {
            stranger.call(1, &plain_handshake());
            stranger.stream.set_write_timeout(Some(Duration::from_secs(1))).unwrap();
        }
        let _ = stranger.stream.write_all(&huge);
    }
    let grown = proxy.process().memory_bytes("VmHWM") - peak_before;
    assert!(grown < 16 << 20, "the proxy grew by {grown} bytes");

    // A login is enough, even if the large frame is the first request after it.
    let mut alice = Connection::open(&proxy.ports.address(2));
    log_in(&mut alice, "alice");
    assert_eq!(alice.produce(&topic, 0, &Batch::of([Record::new("large", vec![0; 900_000])])).error_code, 0);
    assert_eq!(secured.cluster.keys(&topic), ["known", "large"]);
}
