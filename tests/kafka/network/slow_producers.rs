//! A producer that writes seldom, or to many topics, costs its broker no more than it would without the proxy.

use std::time::Duration;

use super::Stage;
use crate::support::cluster::Cluster;
use crate::support::driver::{Client, Driver, Options};
use crate::support::network::Network;
use crate::support::proxy::Proxy;
use crate::support::{numbered, process, topics};

/// Longer than the proxy trusts anything that a broker has told it.
const PAUSE: Duration = Duration::from_millis(1_100);
const ROUNDS: usize = 2;

/// Runs `write` once to get acquainted, and then after each pause. It makes `writes` requests each time.
#[track_caller]
fn assert_few_requests_added(network: &Network, writes: usize, mut write: impl FnMut(usize)) {
    write(0);
    let before = network.producers_traffic();
    for round in 1..=ROUNDS {
        std::thread::sleep(PAUSE);
        write(round);
    }
    let after = network.producers_traffic();
    assert_eq!(after.produce_requests - before.produce_requests, ROUNDS * writes);
    let added = after.other_requests - before.other_requests;
    assert!(added * 20 <= ROUNDS * writes, "{added} requests were added to {}", ROUNDS * writes);
}

#[test]
fn slow_connections_add_two_requests_each_at_first_and_then_next_to_none() {
    const CONNECTIONS: usize = 50;
    process::allow_open_files();
    for action in ["drop", "observe"] {
        let Stage { cluster, topic, proxy, network } = &Stage::new(&["--action", action], "");
        let mut producers: Vec<_> = (0..CONNECTIONS).map(|_| proxy.connect(topic, 0)).collect();
        assert_few_requests_added(network, CONNECTIONS, |round| {
            for (producer, key) in producers.iter_mut().zip(numbered(round * CONNECTIONS..usize::MAX)) {
                topics::write(producer, topic, &[&key]);
            }
            // ApiVersions, which these clients do not send, and Metadata.
            let traffic = network.producers_traffic();
            assert!(round > 0 || traffic.other_requests <= 2 * CONNECTIONS, "{action}: {traffic:?}");
        });
        assert!(cluster.keys(topic).into_iter().eq(numbered(0..(1 + ROUNDS) * CONNECTIONS)));
    }
}

#[test]
fn librdkafka_on_300_quiet_topics_adds_next_to_no_requests() {
    // So many topics would slow down every test that shares a cluster.
    let cluster = Cluster::with_nodes(1).start();
    let names: Vec<_> = (0..300).map(|number| format!("quiet-{number}")).collect();
    let quiet = topics::create(&cluster.bootstrap(), &names);
    let mut driver = Driver::spawn(Client::Librdkafka);
    let mut written = Vec::new();
    for action in ["drop", "observe"] {
        let network = Network::to(&cluster.bootstrap());
        let proxy =
            Proxy::to(&network.bootstrap()).args(&["--topic", "quiet-*", "--action", action]).started();
        driver.open(&proxy.bootstrap(), &Options::default()).unwrap();
        assert_few_requests_added(&network, quiet.len(), |round| {
            let key = format!("{action}-{round}");
            quiet.iter().for_each(|topic| driver.send_keys(topic, [&key]));
            driver.deliver();
            written.push(key);
        });
        // Each of those writes was remembered, though the broker was not asked about it.
        quiet.iter().for_each(|topic| driver.send_keys(topic, written.last()));
        driver.deliver();
        let outcome = if action == "drop" { "dropped" } else { "observed" };
        assert_eq!(proxy.metrics().sum("kdedup_records_total", &[("outcome", outcome)]), quiet.len() as f64);
    }
    written.push(written.last().unwrap().clone());
    for topic in &quiet {
        assert_eq!(cluster.keys(topic), written);
    }
}
