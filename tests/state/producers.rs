//! Which producers the store forgets when it is over `limits.ledgers`.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use kdedup::dedup::{Changed, Edited, Producers as _, Time, TopicPartition, producer};
use kdedup::report::Report;
use kdedup::store::memory::{Memory, MemoryLimits};

use crate::support::{TOPIC, ready};

const LIMIT: i64 = 100;
const START: Time = Time(1_800_000_000_000);
const HOUR: Duration = Duration::from_secs(3600);

struct Cluster {
    memory: Memory,
    now: Time,
}

impl Cluster {
    fn new() -> Self {
        let limits =
            MemoryLimits { window_bytes: 1 << 20, ledgers: LIMIT as usize, producer_idle: 24 * HOUR };
        Self { memory: Memory::new(limits, (1, 2), BTreeMap::new(), Arc::new(Report::new())), now: START }
    }

    fn issue(&self, id: i64, transactional: bool) {
        let transaction = transactional.then_some((id as u64, Some(HOUR)));
        ready(producer::issued(&self.memory, (id, 0), transaction, self.now, self.now)).unwrap();
    }

    /// Returns whether the store still knew the producer.
    fn write(&mut self, id: i64) -> bool {
        self.now = self.now + Duration::from_millis(100);
        let partition = TopicPartition { topic: TOPIC.into(), partition: 0 };
        let state = ready(self.memory.load(id, Some(&partition), self.now)).unwrap();
        let known = state.versions.0 != 0;
        let changed = Changed { producer: true, ledgers: Edited::All };
        assert!(ready(self.memory.save(id, Some(&partition), state, changed, self.now)).unwrap());
        known
    }

    /// Each writes once a round, and the limit is applied each second. Returns those that were ever forgotten.
    fn write_in_turn(&mut self, ids: std::ops::Range<i64>, rounds: usize) -> BTreeSet<i64> {
        let mut forgotten = BTreeSet::new();
        for id in std::iter::repeat_n(ids, rounds).flatten() {
            if !self.write(id) {
                forgotten.insert(id);
            }
            if id % 10 == 9 {
                self.memory.expire_producers(self.now);
            }
        }
        forgotten
    }

    fn start(&mut self, ids: std::ops::Range<i64>) {
        for id in ids {
            self.issue(id, false);
            self.write(id);
        }
    }
}

#[test]
fn a_tenth_over_the_limit_affects_the_same_tenth_of_the_producers() {
    let mut cluster = Cluster::new();
    cluster.start(0..110);
    let forgotten = cluster.write_in_turn(0..110, 20);
    assert_eq!(forgotten.len(), 10, "{forgotten:?}");
}

#[test]
fn so_it_does_when_none_of_them_was_seen_to_start() {
    let mut cluster = Cluster::new();
    (0..110).for_each(|id| _ = cluster.write(id));
    let forgotten = cluster.write_in_turn(0..110, 20);
    assert!((10..=20).contains(&forgotten.len()), "{forgotten:?}");
}

#[test]
fn an_open_transaction_is_forgotten_last_however_quiet_it_is() {
    let mut cluster = Cluster::new();
    cluster.issue(1000, true);
    cluster.write(1000);
    cluster.now = cluster.now + HOUR / 2;
    cluster.start(0..110);
    cluster.write_in_turn(0..110, 20);
    assert!(cluster.write(1000));
}

#[test]
fn producers_that_have_left_go_before_any_live_one() {
    let mut cluster = Cluster::new();
    cluster.start(1000..1000 + LIMIT);
    cluster.now = cluster.now + HOUR;
    (0..LIMIT).for_each(|id| _ = cluster.write(id));
    assert_eq!(cluster.write_in_turn(0..LIMIT, 3), BTreeSet::new());
    assert!(!cluster.write(1000));
}
