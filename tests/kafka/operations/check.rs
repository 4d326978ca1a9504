//! `kdedup check` against a cluster.

use serde_json::{Value, json};

use crate::support::cluster::Cluster;
use crate::support::proxy::Proxy;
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
        ".compacted is compacted",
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
