//! Each limit has a setting, a counter and a line in the log, and touches one connection only.

use std::io::Write;

use kafka_protocol::messages::ApiVersionsRequest;

use super::{fill, unfinished_frame};
use crate::support::cluster::Cluster;
use crate::support::proxy::Proxy;
use crate::support::raw::{Batch, Connection, Record, fetch_request, produce_request};
use crate::support::{retry, wait_until};

fn limited(limits: &str) -> Proxy {
    let proxy = Proxy::to(&Cluster::shared().bootstrap()).args(&["--topic", "limited-*"]);
    proxy.config(&format!("[limits]\n{limits}")).started()
}

#[track_caller]
fn assert_reached(proxy: &Proxy, label: &str, setting: &str) {
    proxy.wait_for_log(setting);
    assert!(proxy.limit_count(label) > 0);
    retry("another connection", || Connection::open(&proxy.bootstrap()).metadata(&[]));
}

#[test]
fn a_frame_that_is_too_large_or_malformed_closes_its_connection_after_earlier_replies() {
    let proxy = limited("frame = \"64KiB\"");
    let cases = [(unfinished_frame(65_537, 0), "65537 bytes"), (vec![0xff; 4], "negative frame length")];
    for (bytes, cause) in cases {
        let mut client = Connection::open(&proxy.bootstrap());
        let earlier = client.send(2, &ApiVersionsRequest::default()).unwrap();
        client.stream.write_all(&bytes).unwrap();
        client.receive(earlier).unwrap();
        client.assert_closed();
        proxy.wait_for_log(cause);
    }
    for shorter_than_a_header in [0, 3] {
        let mut client = Connection::open(&proxy.bootstrap());
        client
            .stream
            .write_all(&unfinished_frame(shorter_than_a_header, shorter_than_a_header as usize))
            .unwrap();
        client.assert_closed();
    }
    proxy.wait_for_log("malformed request: it ends in the middle");
    assert_reached(&proxy, "frame_bytes", "limits.frame");
}

#[test]
fn connections_beyond_the_limit_are_closed() {
    let proxy = limited("connections = 3");
    let mut three = [(); 3].map(|()| Connection::open(&proxy.bootstrap()));
    three.iter_mut().for_each(|client| drop(client.metadata(&[]).unwrap()));
    Connection::open(&proxy.bootstrap()).assert_closed();
    drop(three);
    assert_reached(&proxy, "connections", "limits.connections");
}

#[test]
fn requests_beyond_the_limit_wait_their_turn() {
    let proxy = limited("requests_in_flight = 2");
    let topic = Cluster::shared().topic("limited", 1);
    let mut client = proxy.connect(&topic, 0);
    let write = |n: i32| produce_request(-1, &[(&topic, 0, Batch::keys([(n / 2).to_string()]).encode())]);
    let sent: Vec<_> = (0..200).map(|n| client.send(9, &write(n)).unwrap()).collect();
    for sent in sent {
        assert_eq!(client.receive(sent).unwrap().responses[0].partition_responses[0].error_code, 0);
    }
    assert_eq!(Cluster::shared().keys(&topic).len(), 100);
    assert!(proxy.limit_count("open_requests") > 0);
}

#[test]
fn a_stalled_frame_times_out_but_an_idle_connection_does_not() {
    let proxy = limited("stall_timeout = \"1s\"");
    let (mut idle, mut stalled) =
        (Connection::open(&proxy.bootstrap()), Connection::open(&proxy.bootstrap()));
    idle.metadata(&[]).unwrap();
    stalled.stream.write_all(&unfinished_frame(100, 50)).unwrap();
    stalled.assert_closed();
    assert_reached(&proxy, "stall_timeout", "limits.stall_timeout");
    idle.metadata(&[]).unwrap();
}

#[test]
fn a_client_that_never_speaks_or_never_reads_times_out() {
    let proxy = limited("idle_timeout = \"1s\"");
    Connection::open(&proxy.bootstrap()).assert_closed();
    proxy.wait_for_log("sent no request");

    let topic = Cluster::shared().topic("limited", 1);
    fill(Cluster::shared(), &topic, 2);
    let mut deaf = proxy.connect(&topic, 0);
    for _ in 0..30 {
        deaf.send(12, &fetch_request(&topic, 0)).unwrap();
    }
    proxy.wait_for_log("client read nothing");
    assert_reached(&proxy, "idle_timeout", "limits.idle_timeout");
    wait_until("its connection to end", || proxy.metrics().sum("kdedup_connections_open", &[]) == 0.0);
}

#[test]
fn producers_that_together_exceed_the_buffers_are_slowed_and_all_get_through() {
    let proxy = limited("frame = \"1MiB\"\nbuffered = \"3MiB\"");
    let topic = Cluster::shared().topic("limited", 1);
    std::thread::scope(|scope| {
        for producer in 0..12 {
            let (proxy, topic) = (&proxy, &topic);
            scope.spawn(move || {
                for round in 0..3 {
                    let batch = Batch::of([Record::new(format!("{producer}-{round}"), vec![0; 900_000])]);
                    let request = produce_request(-1, &[(topic, 0, batch.encode())]);
                    // On a loaded machine a thread can pause for long enough to be taken for stalled.
                    retry("a write", || proxy.connect(topic, 0).try_call(9, &request));
                }
            });
        }
    });
    let mut keys = Cluster::shared().keys(&topic);
    keys.sort();
    keys.dedup();
    assert_eq!(keys.len(), 36);
    assert!(proxy.limit_count("buffered_bytes") > 0);
}

#[test]
fn stalled_clients_give_way_when_others_wait_for_room() {
    let proxy = limited("frame = \"1MiB\"\nbuffered = \"3MiB\"\nstall_timeout = \"1h\"");
    let topic = Cluster::shared().topic("limited", 1);
    let stall = |_| {
        let mut client = Connection::open(&proxy.bootstrap());
        client.metadata(&[]).unwrap();
        client.stream.write_all(&unfinished_frame(1 << 20, 50_000)).unwrap();
        client
    };
    let _stalled: Vec<_> = (0..20).map(stall).collect();
    let large = Batch::of([Record::new("large", vec![0; 900_000])]);
    assert_eq!(proxy.connect(&topic, 0).produce(&topic, 0, &large).error_code, 0);
    assert_reached(&proxy, "buffered_bytes", "limits.buffered");
}

#[test]
fn a_batch_that_decompresses_beyond_the_limit_keeps_its_records() {
    let proxy = limited("decompressed = \"100KiB\"");
    let topic = Cluster::shared().topic("limited", 1);
    let twice = Batch {
        codec: crate::support::raw::Codec::Zstd,
        ..Batch::of(vec![Record::new("a", [0; 60_000]); 2])
    };
    assert_eq!(proxy.connect(&topic, 0).produce(&topic, 0, &twice).error_code, 0);
    assert_eq!(Cluster::shared().keys(&topic), ["a", "a"]);
    assert_eq!(proxy.limit_count("decompressed_bytes"), 1);
}
