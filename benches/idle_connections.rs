//! What an idle connection costs the proxy: `cargo bench --bench idle_connections`.

#[path = "../tests/kafka/support/mod.rs"]
#[expect(unused, reason = "shared with the tests, which use the rest")]
mod support;

use support::cluster::Cluster;
use support::proxy::Proxy;
use support::raw::{Batch, Connection, Record};

const CONNECTIONS: u64 = 5000;
const BYTES_EACH_MAX: u64 = 32 << 10;

fn main() {
    support::process::allow_open_files();
    let cluster = Cluster::with_nodes(1).start();
    let topic = cluster.topic("idle", 1);
    let mut proxy = Proxy::deduplicating(&cluster, &topic);

    // Each has written first, so that whatever a connection keeps of its traffic is counted.
    let batch = Batch::of([Record::keyless([0; 16_000])]);
    let broker_port = proxy.ports.address(2);
    let open = |_| {
        let mut connection = Connection::open(&broker_port);
        connection.metadata(&[&topic.name]).unwrap();
        assert_eq!(connection.produce(&topic, 0, &batch).error_code, 0);
        connection
    };
    let _warming = open(0);
    let before = proxy.process().memory_bytes("VmRSS");
    let mut connections: Vec<_> = (0..CONNECTIONS).map(open).collect();
    let each = (proxy.process().memory_bytes("VmRSS") - before) / CONNECTIONS;

    for connection in &mut connections {
        connection.metadata(&[]).expect("a connection was closed");
    }
    println!("{CONNECTIONS} idle connections: {each} bytes of resident memory each");
    assert!(each <= BYTES_EACH_MAX, "the target is {BYTES_EACH_MAX} bytes");
}
