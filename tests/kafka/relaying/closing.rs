//! How connections end: by either peer, or because the proxy is told to stop.

use std::io::{ErrorKind, Read, Write};
use std::net::Shutdown;

use kafka_protocol::messages::{ApiKey, ApiVersionsRequest};

use crate::support::cluster::{Cluster, RELAYED};
use crate::support::process::Signal;
use crate::support::proxy::Proxy;
use crate::support::raw::{Batch, Connection, fetch_request, produce_request};
use crate::support::relay::Fault;
use crate::support::wait_until;

fn numbers(count: usize) -> Vec<String> {
    (0..count).map(|number| number.to_string()).collect()
}

#[test]
fn a_close_by_either_peer_frees_both_sockets() {
    let cluster = Cluster::shared();
    let mut proxy = Proxy::to(&cluster.bootstrap()).started();
    let mut client = Connection::open(&proxy.bootstrap());
    client.metadata(&[]).unwrap();
    let with_one = proxy.process().descriptors();

    // The broker hangs up on an API that it does not know, after answering what came before.
    let sent = client.send(2, &ApiVersionsRequest::default()).unwrap();
    client.stream.write_all(&[0, 0, 0, 10, 0x7f, 0x7f, 0, 0, 0, 0, 0, 9, 0, 0]).unwrap();
    client.receive(sent).unwrap();
    client.assert_closed();
    wait_until("the broker's close", || proxy.process().descriptors() <= with_one - 2);

    Connection::open(&proxy.bootstrap()).metadata(&[]).unwrap();
    wait_until("the client's close", || proxy.process().descriptors() <= with_one - 2);
}

#[test]
fn what_a_client_sent_before_it_left_is_delivered() {
    let cluster = Cluster::shared();
    let (ruled, relayed) = (cluster.topic("ruled", 1), cluster.topic("relayed", 1));
    let proxy = Proxy::deduplicating(cluster, &ruled);
    for topic in [&ruled, &relayed] {
        let mut client = proxy.connect(topic, 0);
        for key in numbers(300) {
            client.send(9, &produce_request(0, &[(topic, 0, Batch::keys([key]).encode())])).unwrap();
        }
        drop(client);
        wait_until("every write", || cluster.keys(topic) == numbers(300));
    }
}

#[test]
fn a_client_that_closes_only_its_writing_side_is_answered() {
    let cluster = Cluster::shared();
    let proxy = Proxy::to(&cluster.bootstrap()).started();
    let mut client = Connection::open(&proxy.bootstrap());
    let sent = [(); 3].map(|()| client.send(2, &ApiVersionsRequest::default()).unwrap());
    client.stream.shutdown(Shutdown::Write).unwrap();
    for sent in sent {
        assert_eq!(client.receive(sent).unwrap().error_code, 0);
    }
    client.assert_closed();
}

#[test]
fn sigterm_answers_what_is_in_flight_and_forwards_only_what_will_not_be_retried() {
    let cluster = Cluster::shared();
    let topic = cluster.topic("drained", 1);
    let settings = "[limits]\ndrain_timeout = \"3m\"";
    let mut proxy =
        Proxy::to(&cluster.bootstrap_of(RELAYED)).args(&["--topic", &topic.name]).config(settings).started();
    let (mut client, mut idle) = (proxy.connect(&topic, 0), proxy.connect(&topic, 0));
    idle.metadata(&[]).unwrap();
    let write = |acks, key| produce_request(acks, &[(&topic, 0, Batch::keys([key]).encode())]);

    let held = cluster.relay.trap(ApiKey::Produce, &topic.name, Fault::HoldResponse);
    let in_flight = client.send(9, &write(-1, "in flight")).unwrap();
    held.wait();
    proxy.signal(Signal::TERM);
    idle.assert_closed();
    wait_until("the port to close", || Connection::try_open(&proxy.bootstrap()).is_err());
    client.send(9, &write(-1, "will be retried")).unwrap();
    client.send(9, &write(0, "will not")).unwrap();
    held.release();

    assert_eq!(client.receive(in_flight).unwrap().responses[0].partition_responses[0].error_code, 0);
    client.assert_closed();
    assert!(proxy.process().wait().success());
    wait_until("the last write", || cluster.keys(&topic) == ["in flight", "will not"]);
}

#[test]
fn sigterm_does_not_wait_for_ever() {
    let cluster = Cluster::shared();
    let topic = cluster.topic("polled", 1);
    let mut proxy =
        Proxy::to(&cluster.bootstrap_of(RELAYED)).config("[limits]\ndrain_timeout = \"200ms\"").started();
    let mut client = proxy.connect(&topic, 0);
    let held = cluster.relay.trap(ApiKey::Fetch, &topic.name, Fault::HoldRequest);
    client.send(12, &fetch_request(&topic, 0)).unwrap();
    held.wait();
    assert!(proxy.terminate().success());
    client.assert_closed();
    assert!(!proxy.log().contains("did not close in time"));
    held.release();
}

/// To franz-go an orderly close before the first reply means wrong TLS settings, and it fails its records.
#[test]
fn a_stop_resets_a_connection_that_has_had_no_reply() {
    let mut proxy = Proxy::to(&Cluster::shared().bootstrap()).started();
    let mut newcomer = Connection::open(&proxy.bootstrap());
    // Connections are accepted in order.
    Connection::open(&proxy.bootstrap()).call(3, &ApiVersionsRequest::default());
    assert!(proxy.terminate().success());
    assert_eq!(newcomer.stream.read(&mut [0]).map_err(|error| error.kind()), Err(ErrorKind::ConnectionReset));
}
