//! Duplicates near the window's edge. The proxy learns of twins from the log, so that they can be of any age.

use super::{command, status, write};
use crate::support::admin::Topic;
use crate::support::cluster::Cluster;
use crate::support::proxy::Proxy;
use crate::support::raw::{Batch, Connection, now_ms};
use crate::support::wait_until;

const MINUTE_MS: i64 = 60_000;

/// Writes `keys` records straight to the broker for each age in minutes, with keys such as `57-0`.
fn write_aged(cluster: &Cluster, topic: &Topic, minutes: impl IntoIterator<Item = i64>, keys: u32) {
    let (mut connection, now) = (Connection::to_leader(&cluster.bootstrap(), topic, 0), now_ms());
    for age in minutes {
        let batch = Batch::keys((0..keys).map(|key| format!("{age}-{key}")));
        write(&mut connection, topic, &Batch { timestamp: now - age * MINUTE_MS, ..batch });
    }
}

fn near_edge(proxy: &Proxy, topic: &Topic) -> u64 {
    proxy.metrics().sum("kdedup_duplicates_near_edge_total", &[("topic", &topic.name)]) as u64
}

#[test]
fn a_duplicate_whose_twin_is_in_the_oldest_tenth_is_counted_and_warned_of() {
    let cluster = Cluster::shared();
    let topic = cluster.topic("edge", 1);
    write_aged(cluster, &topic, [570, 500], 1);
    let proxy = Proxy::to(&cluster.bootstrap()).args(&["--topic", &topic.name, "--window", "10h"]).started();
    let mut connection = proxy.connect(&topic, 0);

    write(&mut connection, &topic, &Batch::keys(["500-0"]));
    assert_eq!((near_edge(&proxy, &topic), status(&proxy)["warnings"].get(0)), (0, None));
    write(&mut connection, &topic, &Batch::keys(["570-0", "500-0"]));
    assert_eq!(cluster.keys(&topic), ["570-0", "500-0"]);
    assert_eq!(near_edge(&proxy, &topic), 1);
    assert_eq!(status(&proxy)["topics"][0]["duplicates_near_edge"], 1);
    let text = command(&proxy, &["status"]);
    assert!(text.contains("1 of its duplicates since the start had a twin in the oldest tenth"), "{text}");
}

#[test]
fn the_edge_is_where_the_memory_limit_has_cut_the_window() {
    let cluster = Cluster::shared();
    let topic = cluster.topic("edge", 1);
    let ages = || (1..=100).rev().map(|step| step * 10);
    write_aged(cluster, &topic, ages(), 1000);
    let proxy = Proxy::to(&cluster.bootstrap())
        .args(&["--topic", &topic.name, "--window", "7d", "--memory", "1MiB"])
        .started();
    let held_minutes = || status(&proxy)["topics"][0]["window_held_seconds"].as_f64().unwrap() / 60.0;
    wait_until("the memory limit to cut the window", || held_minutes() < 1000.0);

    write(&mut proxy.connect(&topic, 0), &topic, &Batch::keys(ages().map(|age| format!("{age}-0"))));
    let passed = cluster.log(&topic).len() as u64 - 100_000;
    let (dropped, near_edge) = (100 - passed, near_edge(&proxy, &topic));
    assert!(passed > 0 && (1..dropped / 4).contains(&near_edge), "{near_edge} of {dropped}");
    let text = command(&proxy, &["status"]);
    assert!(
        text.lines().any(|line| line.contains(" evicted ") && line.contains("forgotten early")),
        "{text}"
    );
}
