//! `kdedup check` against a cluster, and the advice that `run` shares with it.

use serde_json::{Value, json};

use super::{reload, rule, write};
use crate::support::cluster::Cluster;
use crate::support::proxy::Proxy;
use crate::support::raw::Batch;
use crate::support::unique;

/// The exit status and the findings.
fn check(upstream: &str, toml: &str) -> (i32, Value) {
    let proxy = Proxy::unconfigured().config(toml);
    let output = proxy.cli(&["check", "--json", "--config", "kdedup.toml", "--upstream", upstream]);
    assert!(!proxy.dir.join("kdedup-state").exists());
    (output.status.code().unwrap(), serde_json::from_slice(&output.stdout).unwrap())
}

#[test]
fn check_shows_ports_and_rules_and_warns_of_what_would_surprise() {
    let cluster = Cluster::shared();
    let prefix = unique("check");
    for (suffix, configs) in [
        ("brief", &[("retention.ms", "60000")][..]),
        ("compacted", &[("cleanup.policy", "compact"), ("retention.ms", "60000")]),
        ("endless", &[("retention.ms", "-1")]),
        ("store-changelog", &[("cleanup.policy", "compact")]),
    ] {
        cluster.create_topic(&format!("{prefix}.{suffix}"), 1, configs);
    }
    let rules =
        ["endless", "*", "absent", "b*"].map(|suffix| format!("[[rule]]\ntopics = ['{prefix}.{suffix}']\n"));
    let (status, findings) = check(&cluster.bootstrap(), &rules.concat());
    assert_eq!((status, &findings["errors"]), (0, &json!([])));

    let brokers = findings["brokers"].as_array().unwrap();
    assert_eq!(brokers.len(), cluster.bootstrap().split(',').count());
    for broker in brokers {
        let port = 19093 + broker["id"].as_i64().unwrap();
        assert_eq!(
            (&broker["reachable"], &broker["advertised"]),
            (&json!(true), &json!(format!("127.0.0.1:{port}")))
        );
    }
    let own = |topic: &&Value| topic["topic"].as_str().unwrap().starts_with(&format!("{prefix}."));
    let numbers = findings["topics"]
        .as_array()
        .unwrap()
        .iter()
        .filter(own)
        .map(|topic| topic["rule"]["number"].as_u64());
    assert_eq!(numbers.collect::<Vec<_>>(), [Some(2), Some(2), Some(1), None]);

    let warnings = findings["warnings"].as_array().unwrap();
    let expected = [
        "but rule 2 matches it first",
        ".absent matches no topic",
        "rule 4 gets no topic",
        ".brief: the window of 10m is longer than its retention of 1m",
        ".compacted is compacted, and the `key` identity drops every update",
    ];
    for part in expected {
        assert!(
            warnings.iter().any(|warning| warning.as_str().unwrap().contains(part)),
            "{part}: {warnings:#?}"
        );
    }
    assert_eq!(warnings.len(), expected.len(), "{warnings:#?}");
}

#[test]
fn check_fails_for_a_broker_with_no_port_and_for_tls_to_a_plain_port() {
    let bootstrap = Cluster::shared().bootstrap();
    for (toml, cause) in [("[listen]\nnodes = ['50-52']", "broker 1 fits no port"), ("[upstream.tls]", "TLS")]
    {
        let (status, findings) = check(&bootstrap, toml);
        assert_eq!((status, &findings["ok"]), (1, &json!(false)));
        assert!(findings["errors"][0].as_str().unwrap().contains(cause), "{findings}");
    }
}

const COMPACTED: &[(&str, &str)] = &[("cleanup.policy", "compact")];
const ANY: &str = "identity = 'value'";
const LATEST: &str = "identity = 'value'\nmatch = 'latest'";

#[test]
fn check_names_latest_for_a_compacted_topic_under_any() {
    let cluster = Cluster::shared();
    let [any, latest] = ["any", "latest"].map(|name| cluster.create_topic(&unique(name), 1, COMPACTED));
    let plain = cluster.topic("plain", 1);
    let toml = rule(&any, ANY) + &rule(&latest, LATEST) + &rule(&plain, ANY);
    let (status, findings) = check(&cluster.bootstrap(), &toml);
    let [warning] = &findings["warnings"].as_array().unwrap()[..] else { panic!("{findings:#}") };
    let warning = warning.as_str().unwrap();
    assert!(warning.starts_with(&format!("{} is compacted", any.name)), "{warning}");
    assert!(warning.contains("an old value") && warning.contains(r#"match = "latest""#), "{warning}");
    assert_eq!((status, &findings["rules"][1]["match"]), (0, &json!("latest")));
}

#[test]
fn run_names_latest_once_a_topic_at_the_start_after_a_reload_and_for_a_new_topic() {
    let cluster = Cluster::shared();
    let [first, reloaded, safe] =
        ["first", "reloaded", "safe"].map(|name| cluster.create_topic(&unique(name), 1, COMPACTED));
    let (plain, later) = (cluster.topic("plain", 1), unique("later"));
    let unchanged = rule(&first, ANY)
        + &rule(&safe, LATEST)
        + &rule(&plain, ANY)
        + &format!("[[rule]]\ntopics = ['{later}*']\n{ANY}\n");
    let proxy = Proxy::to(&cluster.bootstrap()).config(&(rule(&reloaded, LATEST) + &unchanged)).started();
    let said = |topic: &str| format!("{topic} is compacted, and under match");
    proxy.wait_for_log(&said(&first.name));
    assert!(!proxy.log().contains(&said(&reloaded.name)));

    reload(&proxy, &(rule(&reloaded, ANY) + &unchanged));
    proxy.wait_for_log(&said(&reloaded.name));

    let later = cluster.create_topic(&later, 1, COMPACTED);
    for topic in [&first, &safe, &plain, &later] {
        write(&mut proxy.connect(topic, 0), topic, &Batch::keys(["a"]));
    }
    proxy.wait_for_log(&said(&later.name));
    let log = proxy.log();
    let times =
        [&first, &reloaded, &later, &safe, &plain].map(|topic| log.matches(&said(&topic.name)).count());
    assert_eq!(times, [1, 1, 1, 0, 0], "{log}");
}
