//! The reader itself, with the log changing under it between two pages.

use std::ops::Range;
use std::sync::Arc;

use kdedup::cluster::log::{Isolation, Log, LogError, Reader};
use kdedup::cluster::{Address, Dialer, Upstream};
use tokio::runtime::Runtime;

use super::{delete_below, write, write_numbered};
use crate::support::admin::Topic;
use crate::support::cluster::Cluster;
use crate::support::raw::{Batch, Record};
use crate::support::{PATIENCE, wait_until};

const RECORDS: i64 = 50_000;

/// Calls `meanwhile` after the first page. Pages are so small that each holds one batch.
fn read(
    cluster: &Cluster,
    topic: &Topic,
    offsets: Range<i64>,
    meanwhile: impl FnOnce(),
) -> Result<Vec<i64>, LogError> {
    let upstream =
        Upstream { bootstrap: Address::parse_list(&cluster.bootstrap()).unwrap(), ..Upstream::default() };
    let log = Arc::new(Log::new(Arc::new(Dialer::new(upstream).unwrap()), PATIENCE));
    Runtime::new().unwrap().block_on(async {
        let topic = log.topic(&topic.name).await?;
        let mut reader = Reader::new(&log, &topic, 0, offsets, Isolation::Committed).with_page_bytes(0);
        let (mut found, mut meanwhile) = (Vec::new(), Some(meanwhile));
        while let Some(page) = reader.next().await? {
            assert_eq!(page.visit(|logged| found.push(logged.offset)), []);
            if let Some(disturb) = meanwhile.take() {
                disturb();
            }
        }
        Ok(found)
    })
}

fn filled_topic(cluster: &Cluster) -> Topic {
    let topic = cluster.topic("reading", 1);
    write_numbered(&cluster.bootstrap(), &topic, 0, 0..RECORDS as usize);
    topic
}

#[test]
fn a_leader_move_loses_and_repeats_nothing() {
    let cluster = Cluster::shared();
    let topic = filled_topic(cluster);
    let found = read(cluster, &topic, 7..RECORDS - 7, || _ = cluster.move_leader(&topic, 0));
    assert!(found.unwrap().into_iter().eq(7..RECORDS - 7));
}

#[test]
fn offsets_that_retention_takes_are_passed_over() {
    let cluster = Cluster::shared();
    let topic = filled_topic(cluster);
    let found = read(cluster, &topic, 0..RECORDS, || delete_below(cluster, &topic, 30_001)).unwrap();
    assert!(found.into_iter().skip_while(|&offset| offset < 10_000).eq(30_001..RECORDS));
}

#[test]
fn a_recreated_topic_is_not_taken_for_the_old_one() {
    let cluster = Cluster::shared();
    let topic = filled_topic(cluster);
    let found = read(cluster, &topic, 0..RECORDS, || {
        cluster.delete_topic(&topic);
        let again = cluster.create_topic(&topic.name, 1, &[]);
        write_numbered(&cluster.bootstrap(), &again, 0, 0..RECORDS as usize);
    });
    assert!(
        matches!(found, Err(LogError::Replaced(_) | LogError::Missing(_))),
        "{:?}",
        found.map(|all| all.len())
    );
}

#[test]
fn a_compacted_log_is_read_across_its_gaps() {
    let cluster = Cluster::with_nodes(1).properties("log.cleaner.backoff.ms=100").start();
    let configs = [("cleanup.policy", "compact"), ("segment.ms", "100"), ("min.cleanable.dirty.ratio", "0")];
    let topic = cluster.create_topic("compacted", 1, &configs);
    for numbers in [0..10_000, 2000..7000, 9990..10_000] {
        write_numbered(&cluster.bootstrap(), &topic, 0, numbers);
    }
    let offsets = || cluster.log(&topic).iter().map(|record| record.offset).collect::<Vec<_>>();
    wait_until("the log to be compacted", || {
        write(&cluster.bootstrap(), &topic, 0, &Batch::of([Record::new("roll", "the segment")]));
        offsets().iter().filter(|&&offset| offset < 15_010).count() == 10_000
    });
    for range in [0..15_010, 2500..6000, 1999..7001, 9995..10_001] {
        let expected: Vec<_> = offsets().into_iter().filter(|offset| range.contains(offset)).collect();
        assert_eq!(read(&cluster, &topic, range, || ()).unwrap(), expected);
    }
}
