//! `match = "latest"` drops only what repeats its key's last record.

use super::Match::Latest;
use super::Store::{self, Directory, Valkey};
use super::{Table, events, test_cases};
use crate::support::cluster::Cluster;
use crate::support::raw::{Batch, Numbering, Record, produce_request};

const SENT: &str = "A A B B A A";
const CHANGES: &str = "A B A";

test_cases!(changes_are_kept_and_repeats_dropped: in_a_directory(Directory), on_valkey(Valkey));
fn changes_are_kept_and_repeats_dropped(store: Store) {
    let table = Table::new("value", Latest, store);
    table.send_singly(events("singly", SENT));
    table.send_together(events("together", SENT));
    send_pipelined(&table, None, events("pipelined", SENT));
    let producer = table.proxy.connect(&table.topic, 0).init_producer();
    send_pipelined(&table, Some(producer), events("idempotent", "A A B A A"));

    let keys = ["singly", "together", "pipelined", "idempotent"];
    assert_eq!(keys.map(|key| table.history(key)), [CHANGES; 4]);
    assert_eq!(table.proxy.records(&table.topic, "dropped"), 3 + 3 + 3 + 2);
    assert_eq!(table.proxy.metrics().sum("kdedup_unsure_total", &[]), 0.0);
}

/// A request for each record, all sent before any answer is read.
fn send_pipelined(table: &Table, producer: Option<Numbering>, records: Vec<Record>) {
    let mut broker = table.proxy.connect(&table.topic, 0);
    let send = |(sequence, record)| {
        let mut batch = Batch::of([record]);
        if let Some(producer) = producer {
            batch = batch.numbered(producer, sequence);
        }
        broker.send(9, &produce_request(-1, &[(&table.topic, 0, batch.encode())])).unwrap()
    };
    let requests: Vec<_> = (0..).zip(records).map(send).collect();
    for request in requests {
        assert_eq!(broker.receive(request).unwrap().responses[0].partition_responses[0].error_code, 0);
    }
}

test_cases!(the_last_record_is_known_after_a_kill:
    in_a_directory(Directory, "true"),
    in_a_directory_without_the_log(Directory, "false"),
    on_valkey(Valkey, "true"),
);
fn the_last_record_is_known_after_a_kill(store: Store, warm: &str) {
    let mut table = Table::with(1, Latest, store, &["--identity", "value", "--warm", warm]);
    for record in events("row", SENT) {
        table.send_together([record]);
        table.proxy.restart();
        table.proxy.wait_until_alone();
        table.proxy.wait_until_warm(&table.topic);
    }
    assert_eq!(table.history("row"), CHANGES);
}

#[test]
fn the_last_record_is_learnt_from_the_log() {
    let mut table = Table::new("value", Latest, Directory);
    table.send_singly(
        [events("repeated", "A B"), events("changed", "A B"), events("deleted", "A -")].concat(),
    );
    table.proxy.restart_without_state();
    table.proxy.wait_until_warm(&table.topic);
    table.send_singly([events("repeated", "B"), events("changed", "A"), events("deleted", "A")].concat());
    assert_eq!(["repeated", "changed", "deleted"].map(|key| table.history(key)), ["A B", "A B A", "A - A"]);
}

#[test]
fn only_a_record_of_the_same_key_is_a_twin() {
    let cluster = Cluster::shared();
    let topic = cluster.topic("table", 1);
    let (proxy, valkey) = super::start_proxy(&topic.name, Latest, Directory, &["--identity", "value"]);
    let table = Table { topic, proxy, valkey };
    table.send_singly(["a", "b", "a", "b"].map(|key| Record::new(key, "on")));
    table.send_singly([Record::keyless("on"), Record::keyless("on")]);
    assert_eq!(cluster.keys(&table.topic), ["a", "b", "", ""]);
}

#[test]
fn a_record_without_an_identity_is_a_change() {
    let table = Table::new("header:id", Latest, Directory);
    let mut records = events("row", "A B A");
    records[1].headers.clear();
    table.send_singly(records);
    assert_eq!(table.history("row"), "A B A");
}
