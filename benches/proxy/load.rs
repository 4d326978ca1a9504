//! The load: an idempotent producer with 16 KB batches, 36-byte keys and five requests in flight.

use std::collections::VecDeque;
use std::io::Write;

use kdedup::wire::batch::{self, Numbering};
use kdedup::wire::codec::Codec;
use kdedup::wire::produce_response::ProduceResponse;
use kdedup::wire::record;

use crate::support::admin::Topic;
use crate::support::cluster::Cluster;
use crate::support::log::Isolation;
use crate::support::raw::{Connection, now_ms, produce_request, read_frame};

pub const BATCH_BYTES: usize = 16 * 1024;
const IN_FLIGHT: usize = 5;
const VERSION: i16 = 12;
const KEY_BYTES: usize = 36;

#[derive(Clone, Copy)]
pub struct Shape {
    pub value_bytes: usize,
    pub codec: Codec,
    pub duplicate_percent: u8,
    pub batch_bytes: usize,
}

impl Shape {
    pub const fn of(value_bytes: usize) -> Self {
        Self { value_bytes, codec: Codec::None, duplicate_percent: 10, batch_bytes: BATCH_BYTES }
    }

    pub fn records_a_batch(&self) -> usize {
        (self.batch_bytes / (self.value_bytes + KEY_BYTES + 9)).max(1)
    }
}

/// Makes records. Keys are numbered, and a duplicate repeats any earlier one.
pub struct Source {
    shape: Shape,
    random: fastrand::Rng,
    text: Vec<u8>,
    pub distinct: u64,
    pub records: u64,
}

impl Source {
    pub fn new(shape: Shape) -> Self {
        // Text like JSON, which the codecs shrink to between a third and a half.
        let mut random = fastrand::Rng::with_seed(1);
        let names = ["order", "customer", "amount", "currency", "status", "created", "warehouse", "item"];
        let field = |_| format!("\"{}\":{},", names[random.usize(..names.len())], random.u32(..100_000));
        let text = (0..100_000).map(field).collect::<String>().into_bytes();
        Self { shape, random, text, distinct: 0, records: 0 }
    }

    /// One batch's records, uncompressed.
    pub fn plain(&mut self) -> Vec<u8> {
        let mut plain = Vec::with_capacity(self.shape.batch_bytes);
        let mut key = *b"00000000-0000-4000-8000-000000000000";
        for index in 0..self.shape.records_a_batch() {
            let repeats = self.distinct > 0 && self.random.u8(..100) < self.shape.duplicate_percent;
            let number = if repeats { self.random.u64(..self.distinct) } else { self.distinct };
            self.distinct += u64::from(!repeats);
            self.records += 1;
            write!(&mut key[24..], "{number:012}").unwrap();
            let value = &self.text[self.random.usize(..self.text.len() / 2)..][..self.shape.value_bytes];
            record::encode(index as i32, Some(&key), Some(value), &[], &mut plain);
        }
        plain
    }

    /// Reads the log straight from the broker: it has every key, and once if `deduplicated`.
    pub fn check(&self, cluster: &Cluster, topic: &Topic, deduplicated: bool) {
        check(cluster, topic, self.distinct, if deduplicated { self.distinct } else { self.records });
    }
}

pub fn check(cluster: &Cluster, topic: &Topic, distinct: u64, records: u64) {
    let (mut seen, mut count) = (vec![false; distinct as usize], 0);
    cluster.read(topic, Isolation::Committed, |record| {
        seen[record.key()[24..].parse::<usize>().unwrap()] = true;
        count += 1;
    });
    assert!(!seen.contains(&false), "a key is missing");
    assert_eq!(count, records);
    cluster.delete_topic(topic);
}

pub struct Producer {
    pub connection: Connection,
    topic: Topic,
    numbering: Numbering,
}

impl Producer {
    pub fn new(bootstrap: &str, topic: &Topic) -> Self {
        let mut connection = Connection::to_leader(bootstrap, topic, 0);
        Self { numbering: connection.init_producer(), connection, topic: topic.clone() }
    }

    /// The next request, ready to be written.
    pub fn request(&mut self, source: &mut Source) -> Vec<u8> {
        let count = source.shape.records_a_batch() as i32;
        let batch =
            batch::encode(&source.plain(), count, source.shape.codec, self.numbering, false, now_ms())
                .unwrap();
        self.numbering.sequence += count;
        self.connection.frame(VERSION, &produce_request(-1, &[(&self.topic, 0, batch)]))
    }

    pub fn requests(&mut self, source: &mut Source, batches: usize) -> VecDeque<Vec<u8>> {
        (0..batches).map(|_| self.request(source)).collect()
    }

    /// Returns once all are acknowledged.
    pub fn send(&mut self, requests: impl IntoIterator<Item = Vec<u8>>) {
        let mut in_flight = 0;
        for request in requests {
            if in_flight == IN_FLIGHT {
                self.await_acknowledgement();
                in_flight -= 1;
            }
            self.connection.stream.write_all(&request).unwrap();
            in_flight += 1;
        }
        (0..in_flight).for_each(|_| self.await_acknowledgement());
    }

    pub fn produce(&mut self, source: &mut Source, batches: usize) {
        for start in (0..batches).step_by(500) {
            let requests = self.requests(source, (batches - start).min(500));
            self.send(requests);
        }
    }

    fn await_acknowledgement(&mut self) {
        let frame = read_frame(&mut self.connection.stream).unwrap();
        let response = ProduceResponse::parse(&frame, VERSION).unwrap();
        assert_eq!(response.answers[0].2.error, 0, "{response:?}");
    }
}
