//! Floors and identities leave together at the memory limit.

use crate::support::cluster::Cluster;
use crate::support::driver::{Client, Driver, Message, Options};
use crate::support::proxy::Proxy;
use crate::support::{numbered, wait_until};

#[test]
fn an_open_transaction_keeps_its_floors_at_the_memory_limit() {
    let cluster = Cluster::shared();
    let (table, filler) = (cluster.topic("table", 1), cluster.topic("filler", 1));
    let flags = ["--topic", "*", "--identity", "value", "--match", "latest", "--memory", "1MiB"];
    let proxy = Proxy::to(&cluster.bootstrap()).args(&flags).started();
    let options = Options::slow_transactional(&table.name);
    let mut open = Driver::producer(Client::FranzGo, &proxy.bootstrap(), &options);
    open.begin().unwrap();
    for value in ["A", "B"] {
        open.send(&table, &Message::new("k", value));
        open.deliver();
    }
    let mut other = Driver::producer(Client::FranzGo, &proxy.bootstrap(), &Options::idempotent());
    for round in 0..6 {
        other.produce(&filler, numbered(round * 10_000..(round + 1) * 10_000));
        std::thread::sleep(std::time::Duration::from_secs(1));
    }
    wait_until("eviction", || proxy.metrics().sum("kdedup_evictions_total", &[]) > 0.0);
    open.send(&table, &Message::new("k", "A"));
    open.deliver();
    open.commit().unwrap();
    let values: Vec<_> = cluster.log(&table).iter().map(|record| record.value().to_owned()).collect();
    assert_eq!(values, ["A", "B", "A"]);
}
