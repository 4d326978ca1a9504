//! The proxy reads the log with credentials of its own, and does without if it has none.

use super::{DESCRIBE, LOGIN, MUTUAL, PASSWORD, READ, SECURE, connect_as, secured};
use crate::support::admin::Topic;
use crate::support::proxy::Proxy;
use crate::support::raw::{Batch, Connection};
use crate::support::wait_until;

const NO_ACCESS: &str = "cannot read the log";

/// A topic that Alice may write, and that holds the key `logged` before any proxy starts.
pub fn topic_with_a_record() -> Topic {
    let secured = secured();
    let topic = secured.cluster.topic("log-access", 2);
    secured.allow("alice", super::WRITE, &topic);
    let mut leader = Connection::to_leader(&secured.cluster.bootstrap(), &topic, 1);
    assert_eq!(leader.produce(&topic, 1, &Batch::keys(["logged"])).error_code, 0);
    topic
}

fn proxy(listener: &str, topic: &Topic, upstream: &str) -> Proxy {
    let proxy = Proxy::to(&secured().cluster.bootstrap_of(listener));
    let proxy = proxy.args(&["--topic", &topic.name]).config(&format!("[upstream]\n{upstream}"));
    std::fs::write(proxy.dir.join("secret"), PASSWORD).unwrap();
    std::fs::write(proxy.dir.join("wrong"), "not the password").unwrap();
    proxy.started()
}

fn login(mechanism: &str, user: &str, file: &str) -> String {
    format!("sasl = {{ mechanism = {mechanism:?}, username = {user:?}, password_file = {file:?} }}")
}

#[test]
fn warming_and_scan_work_over_tls_with_each_login() {
    let secured = secured();
    let topic = topic_with_a_record();
    secured.allow("alice", READ, &topic);
    secured.allow("CN=kdedup", READ, &topic);
    let certificate = format!("tls = {{ ca = {:?}, {} }}", secured.authority.ca, secured.identity.toml());
    let logins = ["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"]
        .map(|mechanism| (SECURE, format!("{}\n{}", secured.trust(), login(mechanism, "alice", "secret"))));
    for (listener, upstream) in logins.into_iter().chain([(MUTUAL, certificate)]) {
        let proxy = proxy(listener, &topic, &upstream);
        assert_eq!(proxy.metrics().sum("kdedup_window_keys", &[]), 1.0, "{upstream}");
        let upstream = secured.cluster.bootstrap_of(listener);
        let scan = proxy.cli(&[
            "scan",
            "--json",
            "-c",
            "kdedup.toml",
            "--upstream",
            &upstream,
            "--topic",
            &topic.name,
        ]);
        assert!(String::from_utf8_lossy(&scan.stdout).contains("\"records\": 1,"), "{scan:?}");
    }
}

#[test]
fn without_read_access_the_proxy_says_so_once_and_works_as_before() {
    let secured = secured();
    for (upstream, cause) in [
        (String::new(), "set upstream.sasl"),
        (login("PLAIN", "mallory", "wrong"), "login at"),
        (login("PLAIN", "mallory", "secret"), "grant Read"),
    ] {
        let topic = topic_with_a_record();
        secured.allow("mallory", DESCRIBE, &topic);
        let proxy = proxy(LOGIN, &topic, &upstream);
        let mut alice = connect_as("alice", &proxy);
        for _ in 0..2 {
            assert_eq!(alice.produce(&topic, 0, &Batch::keys(["logged", "new"])).error_code, 0);
        }
        assert_eq!(secured.sorted_keys(&topic), ["logged", "logged", "new"]);
        let mut leader = Connection::to_leader(&secured.cluster.bootstrap(), &topic, 1);
        assert_eq!(leader.produce(&topic, 1, &Batch::keys(["past"])).error_code, 0);
        wait_until("following to stop", || proxy.status()["topics"][0]["follow_lag_seconds"].is_null());
        let explain = ["explain", "--json", "--admin", &proxy.admin(), "--topic", &topic.name, "--id", "new"];
        let answer: serde_json::Value = serde_json::from_slice(&proxy.cli(&explain).stdout).unwrap();
        let is_bare = answer["first_copy"].is_null() && answer["log_problem"].is_string();
        assert!(answer["in_window"] == true && answer["since"].is_string() && is_bare, "{answer}");
        let log = proxy.log();
        let said: Vec<_> = log.lines().filter(|line| line.contains(NO_ACCESS)).collect();
        assert!(matches!(said[..], [line] if line.contains(cause)), "{log}");

        let upstream = secured.cluster.bootstrap_of(LOGIN);
        let scan = proxy.cli(&["scan", "-c", "kdedup.toml", "--upstream", &upstream, "--topic", &topic.name]);
        assert!(
            scan.status.code() == Some(1) && String::from_utf8_lossy(&scan.stderr).contains(cause),
            "{scan:?}"
        );
    }
}
