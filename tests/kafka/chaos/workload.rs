//! The producers. Each races the others for the keys of some topics, and writes changelogs of its own
//! to the rest.

use std::collections::HashSet;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::SeqCst};
use std::time::{Duration, Instant};

use fastrand::Rng;
use parking_lot::Mutex;

use super::changelog::Changelog;
use super::history::{Body, Entry, Event, Fate, History, Kind, Send, Span};
use super::rules::{Identity, Rule, Traffic};
use crate::support::admin::Topic;
use crate::support::cluster::Cluster;
use crate::support::driver::{Client, Driver, Options};
use crate::support::log::{CODECS, Isolation};
use crate::support::{retry, wait_until};

const PRODUCERS: usize = Kind::ALL.len() * Client::MAIN.len();
const DUPLICATE_PERCENT: u32 = 30;
const ABORT_PERCENT: u32 = 10;
/// Names the send that a record came from. No identity looks at it.
const SEND_HEADER: &str = "send";

pub struct Workload {
    pub rules: Vec<Rule>,
    pub topics: Vec<Topic>,
    start: Instant,
    bootstrap: String,
    /// Keys are numbers. This is the next new one in each race.
    next_keys: Vec<AtomicU32>,
    sent: AtomicU64,
    /// Producers go flat out below this count, and at a walk above it.
    due: AtomicU64,
    /// While this is set they do not pause, but keep their rounds short.
    brisk: AtomicBool,
    succeeded: Mutex<HashSet<usize>>,
}

impl Workload {
    pub fn new(cluster: &Cluster, bootstrap: String, start: Instant) -> Self {
        let rules = Rule::all();
        let partitions = |rule: &Rule| if rule.traffic == Traffic::Changelog { 2 } else { 3 };
        Self {
            topics: rules
                .iter()
                .map(|rule| cluster.create_topic(&rule.topic, partitions(rule), &[]))
                .collect(),
            next_keys: rules.iter().map(|_| 0.into()).collect(),
            rules,
            start,
            bootstrap,
            sent: 0.into(),
            due: 0.into(),
            brisk: false.into(),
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
    pub fn wait_for_each(&self) {
        self.succeeded.lock().clear();
        wait_until("every producer to succeed", || self.succeeded.lock().len() == PRODUCERS);
    }

    /// Waits for this many more records, in rounds too short to be taken for a stall.
    pub fn send_briskly(&self, records: u64) {
        self.brisk.store(true, SeqCst);
        self.wait_for_each();
        let due = self.sent() + records;
        wait_until("the producers to go on", || self.sent() >= due);
        self.brisk.store(false, SeqCst);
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
        let mut changelogs: Vec<_> = self.rules.iter().map(|rule| Changelog::new(rule.matching)).collect();
        while !stop.load(SeqCst) {
            let (first, from) = (history.sends.len(), self.start.elapsed());
            // Small rounds make batches that are wholly duplicates, and large ones fill the pipeline.
            let (hurried, brisk) = (self.sent() < self.due.load(SeqCst), self.brisk.load(SeqCst));
            let large = if hurried && !brisk { 500..3_000 } else { 50..300 };
            let count = if rng.bool() { rng.usize(1..10) } else { rng.usize(large) };
            let topics = self.pick_topics(kind, count, &mut rng);
            for sequence in first..first + count {
                let topic = topics[rng.usize(..topics.len())];
                let (event, partition) = self.pick_event(topic, index, &mut changelogs[topic], &mut rng);
                let message = self.rules[topic].message(event, sequence).partition(partition);
                driver.send(&self.topics[topic], &message.header(SEND_HEADER, format!("{index} {sequence}")));
                history.sends.push(Send {
                    topic,
                    partition,
                    event,
                    round: Span::default(),
                    fate: Fate::Unknown,
                });
            }
            let sends = &mut history.sends[first..];
            let outcome = match kind {
                Kind::Transactional => transact(&mut driver, sends, rng.u32(0..100) >= ABORT_PERCENT),
                _ => flush(&mut driver, sends),
            };
            let acknowledged = sends.iter().all(|send| matches!(send.fate, Fate::Acknowledged { .. }));
            changelogs.iter_mut().for_each(|changelog| changelog.end_round(acknowledged));
            match outcome {
                Ok(()) => _ = self.succeeded.lock().insert(index),
                Err(error) => {
                    *history.errors.entry(error).or_default() += 1;
                    driver = Driver::spawn(client);
                    retry("the producer to restart", || driver.open(&self.bootstrap, &options));
                }
            }
            // A failed round lasts until the restart, which is what ends its transaction.
            let round = Span { from, to: self.start.elapsed() };
            sends.iter_mut().for_each(|send| send.round = round);
            self.sent.fetch_add(count as u64, SeqCst);
            if !hurried && !brisk {
                std::thread::sleep(Duration::from_millis(count as u64 * 2));
            }
        }
        history
    }

    /// A few for each round, so that batches stay large. The race of a producer's own kind is always one.
    fn pick_topics(&self, kind: Kind, records: usize, rng: &mut Rng) -> Vec<usize> {
        let with = |traffic| (0..self.rules.len()).filter(move |&topic| self.rules[topic].traffic == traffic);
        let mut topics: Vec<_> = with(Traffic::Race(Some(kind))).collect();
        topics.extend(rng.choose_multiple(with(Traffic::Race(None)), 1 + records / 1_000));
        topics.extend(rng.choose_multiple(with(Traffic::Changelog), 2 + records / 200));
        topics
    }

    /// With its partition.
    fn pick_event(&self, topic: usize, producer: usize, own: &mut Changelog, rng: &mut Rng) -> (Event, i32) {
        let (rule, partitions) = (&self.rules[topic], self.topics[topic].partitions);
        let event = match rule.traffic {
            Traffic::Race(_) => Event { key: self.pick_key(topic, rng), version: 0, body: Body::Value },
            Traffic::Changelog => {
                let event = own.next(rng);
                Event { key: event.key * PRODUCERS as u32 + producer as u32, ..event }
            }
        };
        let is_scattered = rule.traffic != Traffic::Changelog && rule.identity == Identity::Key;
        (event, if is_scattered { rng.i32(0..partitions) } else { event.key as i32 % partitions })
    }

    /// A duplicate is of a key that is probably still in flight, of a recent one, or of any.
    fn pick_key(&self, topic: usize, rng: &mut Rng) -> u32 {
        let next = self.next_keys[topic].load(SeqCst);
        if next == 0 || rng.u32(0..100) >= DUPLICATE_PERCENT {
            return self.next_keys[topic].fetch_add(1, SeqCst);
        }
        let reach = [500, 20_000, u32::MAX][rng.usize(0..3)];
        rng.u32(next.saturating_sub(reach)..next)
    }

    pub fn read(&self, cluster: &Cluster, topic: usize) -> Vec<Entry> {
        let mut log = Vec::new();
        cluster.read(&self.topics[topic], Isolation::Committed, |record| {
            let (_, send) = record.headers.iter().find(|(name, _)| name == SEND_HEADER).unwrap();
            let (producer, sequence) =
                str::from_utf8(send.as_ref().unwrap()).unwrap().split_once(' ').unwrap();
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
