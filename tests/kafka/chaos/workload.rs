//! The producers. Each kind has a topic of its own, so that its duplicates are counted apart, and all
//! write a further topic together.

use std::collections::HashSet;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use fastrand::Rng;
use parking_lot::Mutex;

use super::checker::{Entry, Fate, History, Kind, Send};
use crate::support::admin::Topic;
use crate::support::cluster::Cluster;
use crate::support::driver::{Client, Driver, Message, Options};
use crate::support::log::{CODECS, Isolation};
use crate::support::{retry, wait_until};

const TOPICS: [&str; 4] = ["plain", "idempotent", "transactional", "mixed"];
const MIXED: usize = 3;
const DUPLICATE_PERCENT: u32 = 30;
const ABORT_PERCENT: u32 = 10;

pub struct Workload {
    pub topics: Vec<Topic>,
    bootstrap: String,
    /// Keys are numbers. This is each topic's next new one.
    next_keys: [AtomicU32; TOPICS.len()],
    sent: AtomicU64,
    /// Producers go flat out below this count, and at a walk above it.
    due: AtomicU64,
    succeeded: Mutex<HashSet<usize>>,
}

impl Workload {
    pub fn new(cluster: &Cluster, bootstrap: String) -> Self {
        Self {
            topics: TOPICS.iter().map(|name| cluster.create_topic(name, 3, &[])).collect(),
            bootstrap,
            next_keys: Default::default(),
            sent: 0.into(),
            due: 0.into(),
            succeeded: Mutex::default(),
        }
    }

    pub fn sent(&self) -> u64 {
        self.sent.load(SeqCst)
    }

    pub fn hurry_to(&self, due: u64) {
        self.due.fetch_max(due, SeqCst);
    }

    /// Waits until every producer has had another round succeed.
    pub fn wait_for_each(&self, producers: usize) {
        self.succeeded.lock().clear();
        wait_until("every producer to succeed", || self.succeeded.lock().len() == producers);
    }

    pub fn produce(
        &self,
        index: usize,
        kind: Kind,
        client: Client,
        mut rng: Rng,
        stop: &AtomicBool,
    ) -> History {
        let name = format!("{kind:?}-{client:?}");
        let options = options(&name, kind, CODECS[index % CODECS.len()]);
        let mut driver = Driver::producer(client, &self.bootstrap, &options);
        let mut history = History { name, kind, sends: vec![], errors: Default::default() };
        while !stop.load(SeqCst) {
            let first = history.sends.len();
            // Small rounds make batches that are wholly duplicates, and large ones fill the pipeline.
            let hurried = self.sent() < self.due.load(SeqCst);
            let large = if hurried { 500..3_000 } else { 50..300 };
            let count = if rng.bool() { rng.usize(1..10) } else { rng.usize(large) };
            for sequence in first..first + count {
                let topic = if rng.u32(0..4) == 0 { MIXED } else { kind as usize };
                let (key, partition) =
                    (self.pick_key(topic, &mut rng), rng.i32(0..self.topics[topic].partitions));
                let message =
                    Message::new(key.to_string(), format!("{index} {sequence}")).partition(partition);
                driver.send(&self.topics[topic], &message);
                history.sends.push(Send { topic, partition, key, fate: Fate::Unknown });
            }
            let sends = &mut history.sends[first..];
            let outcome = match kind {
                Kind::Transactional => transact(&mut driver, sends, rng.u32(0..100) >= ABORT_PERCENT),
                _ => flush(&mut driver, sends),
            };
            match outcome {
                Ok(()) => _ = self.succeeded.lock().insert(index),
                Err(error) => {
                    *history.errors.entry(error).or_default() += 1;
                    driver = Driver::spawn(client);
                    retry("the producer to restart", || driver.open(&self.bootstrap, &options));
                }
            }
            self.sent.fetch_add(count as u64, SeqCst);
            if !hurried {
                std::thread::sleep(Duration::from_millis(count as u64 * 2));
            }
        }
        history
    }

    /// A duplicate is of a key that is probably still in flight, of a recent one, or of any.
    fn pick_key(&self, topic: usize, rng: &mut Rng) -> u32 {
        let next = self.next_keys[topic].load(SeqCst);
        if next == 0 || rng.u32(0..100) >= DUPLICATE_PERCENT {
            return self.next_keys[topic].fetch_add(1, SeqCst);
        }
        let reach = [2_000, 50_000, u32::MAX][rng.usize(0..3)];
        rng.u32(next.saturating_sub(reach)..next)
    }

    pub fn read(&self, cluster: &Cluster, topic: usize) -> Vec<Entry> {
        let mut log = Vec::new();
        cluster.read(&self.topics[topic], Isolation::Committed, |record| {
            let (producer, sequence) = record.value().split_once(' ').unwrap();
            log.push(Entry {
                partition: record.partition,
                offset: record.offset,
                key: record.key().parse().unwrap(),
                producer: producer.parse().unwrap(),
                sequence: sequence.parse().unwrap(),
            });
        });
        log
    }
}

fn options(name: &str, kind: Kind, codec: &'static str) -> Options {
    let options = match kind {
        // With more requests in flight, Kafka itself reorders a plain producer's retries.
        Kind::Plain => Options { idempotent: Some(false), acks: Some(-1), ..Options::default() }
            .property("max.in.flight.requests.per.connection", "1"),
        Kind::Idempotent => Options::idempotent(),
        Kind::Transactional => Options::transactional(name),
    };
    Options { codec: Some(codec), client_id: Some(name.into()), ..options }
        .property("reconnect.backoff.max.ms", "500")
}

fn flush(driver: &mut Driver, sends: &mut [Send]) -> Result<(), String> {
    let (results, mut outcome) = (driver.flush(), Ok(()));
    assert_eq!(results.len(), sends.len());
    for (send, result) in sends.iter_mut().zip(results) {
        match result {
            Ok(delivered) => send.fate = Fate::Acknowledged { offset: delivered.offset },
            Err(error) => outcome = outcome.and(Err(error)),
        }
    }
    outcome
}

fn transact(driver: &mut Driver, sends: &mut [Send], commit: bool) -> Result<(), String> {
    let written = driver.begin().and_then(|()| flush(driver, sends));
    let (fate, outcome) = match written {
        Ok(()) if commit => match driver.commit() {
            Ok(()) => return Ok(()),
            Err(error) => (Fate::Unknown, Err(error)),
        },
        Ok(()) => (Fate::Aborted, driver.abort()),
        Err(error) => (Fate::Aborted, Err(error)),
    };
    sends.iter_mut().for_each(|send| send.fate = fate);
    outcome
}
