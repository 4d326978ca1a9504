//! Bounded: the window keeps to its memory, and neither bad frames nor a missing cluster stop the proxy.

use std::io::Write;

use crate::support::cluster::{Cluster, PLAINTEXT};
use crate::support::ports::Ports;
use crate::support::proxy::Proxy;
use crate::support::raw::{Batch, Codec, Record, produce_request};
use crate::support::relay::Relay;
use crate::support::{numbered, retry};

#[test]
fn at_the_memory_limit_old_keys_go_and_no_new_record_is_dropped() {
    const MIB: u64 = 1 << 20;
    // Their fingerprints alone are 24 MB.
    const KEYS: usize = 2_000_000;
    const BATCH: usize = 5_000;
    let cluster = Cluster::shared();
    let topic = cluster.topic("memory", 1);
    let mut proxy =
        Proxy::to(&cluster.bootstrap()).args(&["--topic", &topic.name, "--memory", "8MiB"]).started();
    let mut broker = proxy.connect(&topic, 0);
    let mut send =
        |keys| broker.produce(&topic, 0, &Batch { codec: Codec::Lz4, ..Batch::keys(numbered(keys)) });
    send(0..BATCH);
    let base = proxy.process().memory_bytes("VmHWM");
    for first in (BATCH..KEYS).step_by(BATCH) {
        assert_eq!(send(first..first + BATCH).base_offset, first as i64);
    }
    let grown = proxy.process().memory_bytes("VmHWM") - base;
    assert!(grown < 8 * MIB + 6 * MIB, "it grew by {grown} bytes, more than the window and some buffers");

    assert!(send(KEYS - BATCH..KEYS).base_offset < 0, "the newest keys are still known");
    assert_eq!(send(0..BATCH).base_offset, KEYS as i64, "the oldest are not");
    let metrics = proxy.metrics();
    assert!((100_000.0..700_000.0).contains(&metrics.sum("kdedup_window_keys", &[])));
    assert!(metrics.sum("kdedup_window_held_seconds", &[]) < 600.0);
}

#[test]
fn with_a_disk_keys_and_tombstones_outlast_the_memory_limit_and_a_kill() {
    // Twice what the memory holds.
    const KEYS: usize = 1_500_000;
    const BATCH: usize = 5_000;
    let cluster = Cluster::shared();
    let topic = cluster.topic("disk", 1);
    let limits = ["--topic", &topic.name, "--window", "1h", "--memory", "16MiB", "--disk", "1GiB"];
    // The log cannot then make up for what the disk has lost.
    let mut proxy = Proxy::to(&cluster.bootstrap()).args(&limits).args(&["--warm", "false"]).started();
    let send = |proxy: &Proxy, batch| {
        let batch = Batch { codec: Codec::Lz4, ..batch };
        assert_eq!(proxy.connect(&topic, 0).produce(&topic, 0, &batch).error_code, 0);
    };
    send(&proxy, Batch::keys(["kept", "deleted", "forgotten"]));
    send(&proxy, Batch::of([Record::tombstone("deleted")]));
    (0..KEYS).step_by(BATCH).for_each(|first| send(&proxy, Batch::keys(numbered(first..first + BATCH))));
    send(&proxy, Batch::keys(numbered(0..KEYS).step_by(100)));
    let metrics = proxy.metrics();
    assert_eq!(metrics.sum("kdedup_window_keys", &[]), KEYS as f64 + 3.0);
    assert_eq!(metrics.sum("kdedup_window_held_seconds", &[]), 3600.0);
    let admin = proxy.admin();
    let forget = proxy.cli(&["forget", "--admin", &admin, "--topic", &topic.name, "--id", "forgotten"]);
    assert!(forget.status.success(), "{forget:?}");

    proxy.kill();
    proxy.start();
    proxy.wait_until_warm(&topic);
    send(&proxy, Batch::keys(numbered(1..KEYS).step_by(100)));
    send(&proxy, Batch::keys(["kept", "deleted", "forgotten"]));
    let log = cluster.keys(&topic);
    assert_eq!(log[4 + KEYS..], ["deleted", "forgotten"]);
}

#[test]
fn a_bad_frame_closes_its_own_connection_and_the_log_names_the_cause() {
    let cluster = Cluster::shared();
    let topic = cluster.topic("frames", 1);
    let proxy = Proxy::deduplicating(cluster, &topic);
    let mut bystander = proxy.connect(&topic, 0);
    let whole = bystander.frame(7, &produce_request(-1, &[(&topic, 0, Batch::keys(["a"]).encode())]));
    let framed = |body: &[u8]| [&(body.len() as u32).to_be_bytes(), body].concat();
    let frames = [
        ((-5i32).to_be_bytes().to_vec(), "negative"),
        (i32::MAX.to_be_bytes().to_vec(), "2147483647"),
        (framed(&whole[4..7]), "ends in the middle"),
        (framed(&whole[4..whole.len() - 10]), "ends in the middle"),
    ];
    for (frame, cause) in frames {
        let mut broken = proxy.connect(&topic, 0);
        // Any answered request shows the proxy that this listener needs no login.
        broken.metadata(&[]).unwrap();
        broken.stream.write_all(&frame).unwrap();
        broken.assert_closed();
        let peer = broken.stream.local_addr().unwrap().to_string();
        let line = retry("a log line about the client", || {
            proxy.log().lines().find(|line| line.contains(&peer)).map(str::to_owned).ok_or(&peer)
        });
        assert!(line.contains(cause), "{line}");
    }
    assert_eq!(bystander.produce(&topic, 0, &Batch::keys(["a"])).base_offset, 0);
}

#[test]
fn an_unreachable_cluster_is_reported_and_retried() {
    let cluster = Cluster::shared();
    let topic = cluster.topic("late", 1);
    let ports = Ports::reserve();
    let mut proxy = Proxy::to(&ports.address(0)).args(&["--topic", &topic.name]);
    proxy.spawn();
    proxy.wait_for_route("/livez");
    proxy.wait_for_log("refused");
    assert!(proxy.log().lines().any(|line| line.contains("refused") && line.contains(&ports.address(0))));

    let relay = Relay::default();
    relay.route(&ports.address(0), &cluster.address(1, PLAINTEXT));
    proxy.wait_for_route("/readyz");
    proxy.connect(&topic, 0).produce(&topic, 0, &Batch::keys(["a", "a"]));
    assert_eq!(cluster.keys(&topic), ["a"]);
}
