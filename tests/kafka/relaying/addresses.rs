//! Every address that a client is given is the proxy's, and leads to the right broker.

use std::io::Write;
use std::net::TcpListener;

use kafka_protocol::messages::fetch_request::FetchPartition;
use kafka_protocol::messages::{
    ApiVersionsRequest, DescribeClusterRequest, FindCoordinatorRequest, MetadataRequest,
};

use super::fill;
use crate::support::admin::Topic;
use crate::support::cluster::Cluster;
use crate::support::driver::{Client, Driver, Options};
use crate::support::hosts::Hosts;
use crate::support::ports::Ports;
use crate::support::proxy::Proxy;
use crate::support::raw::{Batch, Connection, fetch_request, produce_request, read_frame, text};
use crate::support::{retry, wait_until};

const NOT_LEADER_OR_FOLLOWER: i16 = 6;

/// Each broker that Metadata lists, with the distance of its port from the bootstrap port.
fn listed(proxy: &Proxy) -> Vec<(i32, i32)> {
    let brokers = Connection::open(&proxy.bootstrap()).metadata(&[]).unwrap().brokers;
    let mut listed: Vec<_> =
        brokers.iter().map(|broker| (broker.node_id.0, broker.port - i32::from(proxy.ports.first))).collect();
    listed.sort();
    listed
}

#[test]
fn every_response_names_the_proxy_in_every_version() {
    let cluster = Cluster::shared();
    let topic = cluster.topic("addresses", 2);
    let proxy = Proxy::to(&cluster.bootstrap())
        .args(&["--topic", &topic.name, "--advertise", "proxy.test"])
        .started();
    let mut first = Connection::open(&proxy.ports.address(2));
    let mut checked = 0;
    let mut check = |node: i32, host: &str, port: i32| {
        assert_eq!((host, port), ("proxy.test", i32::from(proxy.ports.first) + 1 + node));
        checked += 1;
    };
    for version in 0..=13 {
        let none = MetadataRequest::default().with_topics(Some(vec![]));
        first.call(version, &none).brokers.iter().for_each(|b| check(b.node_id.0, &b.host, b.port));
    }
    for version in 0..=2 {
        let brokers = first.call(version, &DescribeClusterRequest::default()).brokers;
        brokers.iter().for_each(|b| check(b.broker_id.0, &b.host, b.port));
    }
    let find = FindCoordinatorRequest::default().with_key(text("group"));
    wait_until("a coordinator", || first.call(3, &find).error_code == 0);
    for version in 0..=3 {
        let found = first.call(version, &find);
        check(found.node_id.0, &found.host, found.port);
    }
    for version in 4..=6 {
        let find = FindCoordinatorRequest::default().with_coordinator_keys(vec![text("one"), text("two")]);
        first.call(version, &find).coordinators.iter().for_each(|c| check(c.node_id.0, &c.host, c.port));
    }
    for version in 10..=13 {
        let misdirected =
            first.call(version, &produce_request(-1, &[(&topic, 1, Batch::keys(["a"]).encode())]));
        assert_eq!(misdirected.responses[0].partition_responses[0].error_code, NOT_LEADER_OR_FOLLOWER);
        misdirected.node_endpoints.iter().for_each(|e| check(e.node_id.0, &e.host, e.port));
    }
    let mut fetch = fetch_request(&topic, 0);
    fetch.topics[0].partitions = vec![with_stale_epoch(&topic, 1)];
    for version in 16..=18 {
        first.call(version, &fetch).node_endpoints.iter().for_each(|e| check(e.node_id.0, &e.host, e.port));
    }
    assert_eq!(checked, 17 * 3 + 4 + 3 * 2 + 4 + 3);
}

/// A broker names a partition's leader to a consumer whose leader epoch is behind.
fn with_stale_epoch(topic: &Topic, partition: i32) -> FetchPartition {
    let cluster = Cluster::shared();
    cluster.move_leader(topic, partition);
    let mut fetch = fetch_request(topic, 0);
    let stale = FetchPartition::default().with_partition(partition).with_current_leader_epoch(0);
    fetch.topics[0].partitions = vec![stale.clone()];
    wait_until("the new epoch", || !cluster.connect(1).unwrap().call(16, &fetch).node_endpoints.is_empty());
    stale
}

#[test]
fn a_large_fetch_streams_through_unchanged_but_for_its_endpoints() {
    let cluster = Cluster::shared();
    let topic = cluster.topic("streamed", 2);
    fill(cluster, &topic, 40);
    let mut proxy = Proxy::to(&cluster.bootstrap()).config("[limits]\nframe = \"2MiB\"").started();
    let (mut proxied, mut direct) = (proxy.connect(&topic, 0), cluster.connect(1).unwrap());
    let peak_before = proxy.process().memory_bytes("VmHWM");

    let mut fetch = fetch_request(&topic, 0);
    for version in [4, 12, 15, 16, 18] {
        let (sent, behind) = (
            proxied.send(version, &fetch).unwrap(),
            proxied.send(2, &ApiVersionsRequest::default()).unwrap(),
        );
        let response = proxied.receive(sent).unwrap();
        assert!(response.responses[0].partitions[0].records.as_ref().unwrap().len() > 40_000_000);
        assert!(response == direct.call(version, &fetch), "version {version} differs");
        proxied.receive(behind).unwrap();
    }

    fetch.topics[0].partitions.push(with_stale_epoch(&topic, 1));
    let (response, original) = (proxied.call(18, &fetch), direct.call(18, &fetch));
    assert_eq!((original.node_endpoints.len(), response.node_endpoints.len()), (1, 0));
    assert!(response.unknown_tagged_fields.values().flatten().all(|&byte| byte == 0));
    assert!(response.responses == original.responses);
    let grown = proxy.process().memory_bytes("VmHWM") - peak_before;
    assert!(grown < 16 << 20, "the proxy grew by {grown} bytes");
}

#[test]
fn a_broker_with_no_port_is_hidden_and_the_log_names_the_setting() {
    let cluster = Cluster::shared();
    let proxy = Proxy::to(&cluster.bootstrap()).config("[listen]\nnodes = [\"100001-100002\", \"2-3\"]");
    let taken = TcpListener::bind(proxy.ports.address(4)).unwrap();
    let proxy = proxy.started();
    assert_eq!(listed(&proxy), [(2, 3)]);
    proxy.wait_for_log("broker 1 fits no port; add its id to listen.nodes");
    proxy.wait_for_log(&format!("cannot listen on port {} for broker 3", proxy.ports.port(4)));
    drop(taken);
    wait_until("the freed port to be served", || listed(&proxy) == [(2, 3), (3, 4)]);
}

#[test]
fn clients_work_over_ipv6() {
    let cluster = Cluster::shared();
    let topic = cluster.topic("ipv6", 3);
    let settings = format!(
        "[listen]\naddress = \"[::1]:PORT\"\n[admin]\naddress = \"{{admin}}\"\n[[rule]]\ntopics = [{:?}]",
        topic.name
    );
    let proxy = Proxy::unconfigured().args(&["--upstream", &cluster.bootstrap()]);
    let port = proxy.ports.first.to_string();
    let _proxy = proxy.config(&settings.replace("PORT", &port)).started();
    for client in [Client::Librdkafka, Client::FranzGo] {
        Driver::producer(client, &format!("[::1]:{port}"), &Options::default())
            .produce(&topic, ["a", "b", "c"]);
    }
    assert_eq!(cluster.keys(&topic), ["a", "b", "c"]);
}

#[test]
fn brokers_join_move_and_change_address_behind_their_names() {
    let cluster = Cluster::with_nodes(3).listener("NAMED", "PLAINTEXT", "broker.test").start();
    let topic = cluster.topic("moving", 3);
    cluster.stop(3);
    let hosts = Hosts::new("127.0.0.3 broker.test");
    let mut proxy = Proxy::to(&cluster.address(1, "NAMED"));
    for (name, value) in hosts.env() {
        proxy = proxy.env(name, value);
    }
    proxy.spawn();
    proxy.wait_for_log("the cluster is unreachable");
    assert!(Connection::open(&proxy.bootstrap()).metadata(&[]).is_err());
    hosts.set("127.0.0.1 broker.test moved.test");
    proxy.wait_for_log("the cluster answers");
    wait_until("the third to have left", || listed(&proxy) == [(1, 2), (2, 3)]);

    cluster.boot(3);
    wait_until("the third to join", || listed(&proxy).len() == 3);
    // Its port was bound before the reply that named it.
    Connection::try_open(&proxy.ports.address(4)).unwrap();
    // A broker is listed a moment before it listens.
    cluster.wait_until_whole();
    Connection::open(&proxy.ports.address(4)).metadata(&[]).unwrap();

    cluster.stop(3);
    let (file, elsewhere) = (cluster.dir.join("node-3.properties"), Ports::reserve());
    let old_port = cluster.address(3, "NAMED").replace("broker.test", "");
    let properties = std::fs::read_to_string(&file).unwrap().replace("broker.test", "moved.test");
    std::fs::write(file, properties.replace(&old_port, &format!(":{}", elsewhere.first))).unwrap();
    cluster.boot(3);
    retry("the third's new address", || Connection::open(&proxy.ports.address(4)).log_end(&topic, 2));
    proxy.wait_for_log("broker 3 has moved");

    // With the only bootstrap broker gone, the other members let new clients in.
    cluster.wait_until_whole();
    cluster.kill(1);
    assert!(Connection::open(&proxy.bootstrap()).metadata(&[]).is_ok());
    proxy.kill();
    proxy.spawn();
    assert!(Connection::open(&proxy.ports.address(4)).metadata(&[]).is_ok());
}

/// No released broker is newer than the proxy, so this one is made up.
#[test]
fn a_response_too_new_to_read_is_not_relayed() {
    let ports = Ports::reserve();
    let broker = TcpListener::bind(ports.address(0)).unwrap();
    std::thread::spawn(move || {
        for mut stream in broker.incoming().flatten() {
            while let Ok(request) = read_frame(&mut stream)
                && request[4..8] == [0, 3, 0, 14]
            {
                stream.write_all(&[&[0, 0, 0, 12], &request[8..12], b"internal"].concat()).unwrap();
            }
        }
    });
    let mut proxy = Proxy::to(&ports.address(0));
    proxy.spawn();
    let mut client = Connection::open(&proxy.bootstrap());
    client.stream.write_all(&[0, 0, 0, 11, 0, 3, 0, 14, 0, 0, 0, 1, 0, 0, 0]).unwrap();
    client.assert_closed();
    proxy.wait_for_log("API 3 v14 is not relayed");
}
