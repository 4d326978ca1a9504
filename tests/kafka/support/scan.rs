//! Runs `kdedup scan` on the shared cluster, and puts what it proposes to the test.

use std::process::Output;

use serde_json::Value;

use super::admin::Topic;
use super::cluster::Cluster;
use super::log::Logged;
use super::proxy::{Proxy, kdedup};
use super::raw::{Batch, Record};

pub fn scan(topic: &str, flags: &[&str]) -> Output {
    let upstream = Cluster::shared().bootstrap();
    kdedup().args(["scan", "--upstream", &upstream, "--topic", topic]).args(flags).output().unwrap()
}

pub fn scanned(topic: &Topic, flags: &[&str]) -> Value {
    let output = scan(&topic.name, &[flags, &["--json"]].concat());
    assert!(output.status.success(), "{output:?}");
    serde_json::from_slice::<Value>(&output.stdout).unwrap()["topics"][0].take()
}

/// Pastes the rule that `--suggest` prints into a proxy's settings, and sends the topic's records through it to
/// a new topic. Returns the findings and what was written.
pub fn through_the_suggested_rule(topic: &Topic, flags: &[&str]) -> (Value, Vec<Logged>) {
    let (cluster, found) = (Cluster::shared(), scanned(topic, &[flags, &["--suggest"]].concat()));
    println!("{}", String::from_utf8_lossy(&scan(&topic.name, &[flags, &["--suggest"]].concat()).stdout));
    let (copy, rule) = (cluster.topic("suggested", 1), found["suggested_rule"].as_str().expect("a rule"));
    let proxy = Proxy::to(&cluster.bootstrap()).config(&rule.replace(&topic.name, &copy.name));
    let proxy = proxy.args(&["--action", "drop"]).args(flags).started();
    proxy.wait_until_warm(&copy);
    let mut connection = proxy.connect(&copy, 0);
    for logged in cluster.log(topic).chunks(200) {
        let records = logged.iter().cloned().map(|Logged { key, value, headers, .. }| Record {
            key: key.map(Vec::from),
            value: value.map(Vec::from),
            headers: headers.into_iter().map(|(name, value)| (name, value.map(Vec::from))).collect(),
        });
        assert_eq!(connection.produce(&copy, 0, &Batch::of(records)).error_code, 0);
    }
    assert_eq!(found["suggestions"][0]["duplicates"], proxy.records(&copy, "dropped"));
    (found, cluster.log(&copy))
}
