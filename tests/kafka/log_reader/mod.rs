//! What kdedup reads from the log by itself: `scan`, warm start, what bypasses it, writes in doubt and `explain`.

mod doubt;
mod explain;
mod follow;
mod follow_speed;
mod reading;
mod scan;
mod speed;
mod warm;

use std::ops::Range;

use kafka_protocol::messages::DeleteRecordsRequest;
use kafka_protocol::messages::delete_records_request::{DeleteRecordsPartition, DeleteRecordsTopic};

use crate::support::admin::Topic;
use crate::support::cluster::Cluster;
use crate::support::driver::{Client, Driver, Options};
use crate::support::proxy::Proxy;
use crate::support::raw::{Batch, Connection, text};
use crate::support::unique;

const MINUTE_MS: i64 = 60_000;

/// Writes a batch through `bootstrap`, which may be a proxy's or the cluster's own.
#[track_caller]
fn write(bootstrap: &str, topic: &Topic, partition: i32, batch: &Batch) {
    assert_eq!(
        Connection::to_leader(bootstrap, topic, partition).produce(topic, partition, batch).error_code,
        0
    );
}

/// Writes the keys `k0`, `k1`, ... in batches of 5,000.
fn write_numbered(bootstrap: &str, topic: &Topic, partition: i32, numbers: Range<usize>) {
    for start in numbers.clone().step_by(5000) {
        let keys = (start..numbers.end.min(start + 5000)).map(|number| format!("k{number}"));
        write(bootstrap, topic, partition, &Batch::keys(keys));
    }
}

/// A producer that bypasses the proxy.
fn slow_committer(cluster: &Cluster) -> Driver {
    Driver::producer(Client::Librdkafka, &cluster.bootstrap(), &Options::slow_transactional(&unique("slow")))
}

/// Moves the start of partition 0 forward, as retention does.
fn delete_below(cluster: &Cluster, topic: &Topic, offset: i64) {
    let partitions = vec![DeleteRecordsPartition::default().with_offset(offset)];
    let topics = vec![DeleteRecordsTopic::default().with_name(text(&topic.name)).with_partitions(partitions)];
    let request = DeleteRecordsRequest::default().with_timeout_ms(60_000).with_topics(topics);
    let response = Connection::to_leader(&cluster.bootstrap(), topic, 0).call(2, &request);
    assert_eq!(response.topics[0].partitions[0].error_code, 0);
}

/// Writes these keys to partition 0 through the proxy, and returns those that made the log grow.
#[track_caller]
fn passed(cluster: &Cluster, proxy: &Proxy, topic: &Topic, keys: &[&str]) -> Vec<String> {
    let mut leader = Connection::to_leader(&cluster.bootstrap(), topic, 0);
    let grows = |key: &&&str| {
        let end = leader.log_end(topic, 0).unwrap();
        write(&proxy.bootstrap(), topic, 0, &Batch::keys([key]));
        leader.log_end(topic, 0).unwrap() > end
    };
    keys.iter().filter(grows).map(|&key| key.to_owned()).collect()
}
