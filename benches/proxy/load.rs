//! The load: an idempotent producer with 16 KB batches, 36-byte keys and five requests in flight.

use std::collections::VecDeque;
use std::io::Write;

use kdedup::wire::batch::{self, Numbering};
use kdedup::wire::codec::Codec;
use kdedup::wire::produce_response::ProduceResponse;
use kdedup::wire::record;
use kdedup::wire::write::put_varint;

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
    pub id: Id,
    /// Each has a connection of its own. Several have one request in flight each.
    pub producers: usize,
}

/// Where a record has its id, which its key has too.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Id {
    Key,
    Header,
    Json,
    /// In the last field of `AVRO_SCHEMA`.
    Avro,
}

pub const AVRO_SCHEMA: &str = r#"{"type": "record", "name": "Event",
    "fields": [{"name": "body", "type": "string"}, {"name": "id", "type": "string"}]}"#;

impl Shape {
    pub const fn of(value_bytes: usize) -> Self {
        Self {
            value_bytes,
            codec: Codec::None,
            duplicate_percent: 10,
            batch_bytes: BATCH_BYTES,
            id: Id::Key,
            producers: 1,
        }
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
            let header = (self.shape.id == Id::Header).then_some((&b"id"[..], Some(&key[..])));
            record::encode(index as i32, Some(&key), Some(&self.value(&key)), header.as_slice(), &mut plain);
        }
        plain
    }

    /// An id in the value comes last, so that all of it is walked.
    fn value(&mut self, id: &[u8]) -> Vec<u8> {
        let (text, bytes) = (&self.text[self.random.usize(..self.text.len() / 2)..], self.shape.value_bytes);
        match self.shape.id {
            Id::Key | Id::Header => text[..bytes].to_vec(),
            Id::Json => {
                let whole_fields = text.split_inclusive(|&byte| byte == b',').skip(1);
                let mut value = b"{".to_vec();
                for field in whole_fields {
                    if value.len() + field.len() + id.len() + 8 > bytes {
                        break;
                    }
                    value.extend_from_slice(field);
                }
                [&value[..], b"\"id\":\"", id, b"\"}"].concat()
            }
            Id::Avro => {
                let mut value = Vec::new();
                for field in [&text[..bytes - id.len() - 3], id] {
                    put_varint(&mut value, field.len() as i32);
                    value.extend_from_slice(field);
                }
                value
            }
        }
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
        Self::on(Connection::to_leader(bootstrap, topic, 0), topic)
    }

    pub fn on(mut connection: Connection, topic: &Topic) -> Self {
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
        send_in_turn(std::slice::from_mut(self), requests);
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

/// The first request is the first producer's, and so on round. Returns once all are acknowledged.
pub fn send_in_turn(producers: &mut [Producer], requests: impl IntoIterator<Item = Vec<u8>>) {
    let (mut in_flight, most) = (VecDeque::<usize>::new(), producers.len().max(IN_FLIGHT));
    for (turn, request) in (0..producers.len()).cycle().zip(requests) {
        if in_flight.len() == most {
            producers[in_flight.pop_front().unwrap()].await_acknowledgement();
        }
        producers[turn].connection.stream.write_all(&request).unwrap();
        in_flight.push_back(turn);
    }
    in_flight.into_iter().for_each(|turn| producers[turn].await_acknowledgement());
}
