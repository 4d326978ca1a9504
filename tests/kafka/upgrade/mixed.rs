//! A replica of each version on one Valkey, as in a rolling upgrade.
//!
//! Either may refuse a write. But once a key's tombstone is acknowledged, its next value must not be dropped.

use std::time::Duration;

use super::{released, rule, send};
use crate::support::admin::Topic;
use crate::support::cluster::Cluster;
use crate::support::proxy::{Proxy, binary_under_test};
use crate::support::raw::Batch;
use crate::support::valkey::Servers;
use crate::support::{numbered, wait_until};
use crate::tables::{events, history, test_cases};

const NOT_ENOUGH_REPLICAS: i16 = 19;
const ROWS: usize = 2_000;

struct Mix {
    topic: Topic,
    old: Proxy,
    /// Not yet started.
    new: Proxy,
    _valkey: Servers,
}

impl Mix {
    /// The released replica has written `e1` for each row.
    fn new(identity: &str) -> Self {
        let (cluster, valkey) = (Cluster::shared(), Servers::single());
        let topic = cluster.topic("mixed", 1);
        let replica =
            || Proxy::on_valkey(&cluster.bootstrap(), &valkey.url()).config(&rule(&topic, identity));
        let (mut old, new) = (replica(), replica());
        old.binary = released();
        old.start();
        old.wait_until_warm(&topic);
        let rows = Batch::of(numbered(0..ROWS).flat_map(|row| events(&row, "e1")));
        for _ in 0..2 {
            assert_eq!(old.connect(&topic, 0).produce(&topic, 0, &rows).error_code, 0);
        }
        assert_eq!(cluster.log(&topic).len(), ROWS);
        Self { topic, old, new, _valkey: valkey }
    }

    /// Whether the event was acknowledged.
    fn offer(&self, replica: &Proxy, row: &str, name: &str) -> bool {
        let answer = replica.connect(&self.topic, 0).produce(&self.topic, 0, &Batch::of(events(row, name)));
        assert!([0, NOT_ENOUGH_REPLICAS].contains(&answer.error_code), "{answer:?}");
        answer.error_code == 0
    }

    /// Sends a row's tombstone through one replica, and if that is acknowledged, its value through the other.
    fn delete_and_insert(&self, row: &str, deleting: &Proxy, inserting: &Proxy) -> bool {
        let deleted = self.offer(deleting, row, "-");
        if deleted {
            self.insert(inserting, row);
        }
        deleted
    }

    /// Retries as a producer does: the old replica cannot settle what it had in flight at the migration.
    fn insert(&self, replica: &Proxy, row: &str) {
        wait_until("the value to be acknowledged", || self.offer(replica, row, "e1"));
    }

    #[track_caller]
    fn assert_inserted_again(&self, rows: &[String]) {
        let log = Cluster::shared().log(&self.topic);
        for row in rows {
            assert_eq!(history(&log, row), "e1 - e1", "{row}");
        }
    }
}

#[test]
fn tombstones_through_the_old_replica_while_the_new_one_starts_lose_no_value() {
    let mut mix = Mix::new("key");
    let mut rows = numbered(0..ROWS);
    let first = rows.next().unwrap();
    assert!(mix.offer(&mix.old, &first, "-"));
    let mut deleted = vec![first];

    mix.new.spawn();
    for row in rows.take_while(|_| mix.new.get("/readyz").is_err()) {
        if mix.offer(&mix.old, &row, "-") {
            deleted.push(row);
        }
        std::thread::sleep(Duration::from_millis(10));
    }
    mix.new.wait_until_warm(&mix.topic);
    deleted.iter().for_each(|row| mix.insert(&mix.new, row));
    mix.assert_inserted_again(&deleted);
}

test_cases!(a_tombstone_through_one_version_lets_the_value_through_the_other_pass:
    key("key"),
    json("json:/id"),
);
fn a_tombstone_through_one_version_lets_the_value_through_the_other_pass(identity: &str) {
    let mut mix = Mix::new(identity);
    let (mut rows, mut reinserted) = (numbered(0..ROWS), Vec::new());
    let mut each_way = |mix: &Mix| {
        [(&mix.new, &mix.old), (&mix.old, &mix.new)].map(|(deleting, inserting)| {
            let row = rows.next().unwrap();
            let deleted = mix.delete_and_insert(&row, deleting, inserting);
            reinserted.extend(deleted.then_some(row));
            deleted
        })
    };

    // From the first moment at which the new replica takes a write.
    mix.new.spawn();
    mix.new.wait_for_route("/livez");
    wait_until("the new replica to take a tombstone", || each_way(&mix)[0]);
    mix.new.wait_until_warm(&mix.topic);
    for _ in 0..20 {
        assert!(each_way(&mix)[0], "the new replica refused a tombstone");
    }
    mix.assert_inserted_again(&reinserted);

    // Once the old replica is upgraded too, what it wrote justifies drops again.
    assert!(mix.old.terminate().success());
    mix.old.binary = binary_under_test();
    mix.old.start();
    wait_until("a duplicate to be dropped", || {
        let row = rows.next().unwrap();
        send(&mix.new, &mix.topic, events(&row, "e1"));
        history(&Cluster::shared().log(&mix.topic), &row) == "e1"
    });
}
