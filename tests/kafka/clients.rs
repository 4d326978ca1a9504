//! One scenario for every client: each key once, intact and in order, and no false offset.

use std::collections::HashSet;

use crate::support::admin::Topic;
use crate::support::cluster::Cluster;
use crate::support::driver::{Client, Delivered, Driver, Message, Options};
use crate::support::proxy::Proxy;
use crate::support::raw::now_ms;
use crate::support::{test_each, unique, wait_until};

/// No duplicate; one first, in the middle and last; only duplicates; copies of each other; none again.
const BATCHES: [&str; 7] = ["abc", "ade", "fbg", "hic", "adf", "jjkj", "l"];

test_each!(writes_each_key_once:
    java = Java, librdkafka = Librdkafka, franz_go = FranzGo, sarama = Sarama,
    kafka_go = KafkaGo, kafkajs = KafkaJs, kafka_python = KafkaPython, aiokafka = Aiokafka);

fn writes_each_key_once(client: Client) {
    let mut scenario = Scenario::new(Cluster::shared(), client);
    scenario.play(&Options::default());
    for &codec in client.codecs() {
        let plain = Options {
            codec: Some(codec),
            idempotent: Some(false),
            acks: Some(1),
            linger_ms: Some(20),
            ..Options::default()
        };
        scenario.play(&plain);
        if client != Client::KafkaGo {
            scenario.play(&Options { idempotent: Some(true), acks: Some(-1), ..plain });
        }
    }
}

#[test]
fn kafka_3_serves_as_well() {
    let cluster = Cluster::with_nodes(1).kafka_3().start();
    for client in Client::MAIN {
        let mut scenario = Scenario::new(&cluster, client);
        scenario.play(&Options::default());
        scenario.play(&Options { codec: Some("zstd"), linger_ms: Some(20), ..Options::idempotent() });
    }
}

struct Scenario<'a> {
    cluster: &'a Cluster,
    topic: Topic,
    proxy: Proxy,
    driver: Driver,
    /// What the log must hold.
    first_copies: Vec<Message>,
    duplicates: u64,
}

impl<'a> Scenario<'a> {
    fn new(cluster: &'a Cluster, client: Client) -> Self {
        let topic = cluster.topic("scenario", 1);
        let proxy = Proxy::deduplicating(cluster, &topic);
        Self { cluster, topic, proxy, driver: Driver::spawn(client), first_copies: vec![], duplicates: 0 }
    }

    /// Sends the batches, restarts the producer, sends them all again, and ends on a new key.
    fn play(&mut self, options: &Options) {
        println!("{:?} with {options:?}", self.driver.client);
        let (prefix, start) = (unique("key"), self.first_copies.len());
        let (mut seen, mut told) = (HashSet::new(), Vec::new());
        for batches in [&BATCHES[..], &[&BATCHES.concat(), "m"]] {
            self.driver.open(&self.proxy.bootstrap(), options).unwrap();
            for batch in batches {
                let messages: Vec<_> =
                    (0..).zip(batch.chars()).map(|(at, key)| message(&prefix, key, at)).collect();
                for message in &messages {
                    self.driver.send(&self.topic, message);
                    if seen.insert(message.key.clone()) {
                        self.first_copies.push(message.clone());
                    } else {
                        self.duplicates += 1;
                    }
                }
                told.extend(messages.into_iter().zip(self.driver.deliver()));
            }
            // With acks=0 a client does not wait for its records.
            wait_until("the records to land", || {
                self.cluster.log(&self.topic).len() >= self.first_copies.len()
            });
        }
        self.judge(options, start, &told);
    }

    fn judge(&self, options: &Options, start: usize, told: &[(Message, Delivered)]) {
        let log = self.cluster.log(&self.topic);
        let keys: Vec<_> = self.first_copies.iter().map(|message| message.key.as_deref().unwrap()).collect();
        assert_eq!(log.iter().map(|record| record.key()).collect::<Vec<_>>(), keys);
        for (offset, (record, sent)) in log.iter().zip(&self.first_copies).enumerate().skip(start) {
            let headers = sent.headers.iter().map(|(name, value)| (name.clone(), Some(value.clone().into())));
            assert_eq!(record.offset, offset as i64);
            assert_eq!((Some(record.value()), record.timestamp), (sent.value.as_deref(), sent.timestamp));
            assert_eq!(record.headers, headers.collect::<Vec<_>>());
            assert_eq!(record.codec, options.codec.unwrap_or(record.codec));
        }
        for (sent, delivered) in told.iter().filter(|(_, delivered)| delivered.offset >= 0) {
            assert_eq!(Some(log[delivered.offset as usize].value()), sent.value.as_deref(), "a false offset");
        }
        if options.acks.is_some() {
            assert_eq!(told[0].1.offset, start as i64, "a batch that lost nothing keeps its offsets");
        }
        assert_eq!(self.proxy.records(&self.topic, "dropped"), self.duplicates);
    }
}

/// No two messages are alike but in their keys. The values compress well, or clients would not compress them.
fn message(prefix: &str, key: char, index: i64) -> Message {
    let mut message = Message::new(format!("{prefix}-{key}"), unique("value").repeat(40));
    message.timestamp = now_ms() - 1_000 * (index % 3);
    message.header("trace", unique("trace")).header("source", "test")
}
