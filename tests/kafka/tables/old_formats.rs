//! Message formats 0 and 1, which Kafka 3.9 still takes. They are never dropped, and they move their keys on.

use std::io::Write;

use bytes::{Buf, BufMut};

use super::Match::{Any, Latest};
use super::{events, history};
use crate::support::admin::Topic;
use crate::support::cluster::Cluster;
use crate::support::proxy::Proxy;
use crate::support::raw::{Batch, Record, now_ms, read_frame};

const GZIP: u8 = 1;
const FORMATS: [Format; 4] = [
    Format { magic: 1, gzip: false },
    Format { magic: 1, gzip: true },
    Format { magic: 0, gzip: false },
    Format { magic: 0, gzip: true },
];

#[derive(Clone, Copy, Debug)]
struct Format {
    magic: u8,
    gzip: bool,
}

#[test]
fn a_record_in_an_old_format_makes_the_next_value_of_its_key_pass() {
    let cluster = Cluster::with_nodes(1).kafka_3().start();
    for (identity, matching, before, old, after) in [
        ("key", Any, "e1", "-", "e2"),
        ("key", Latest, "e1", "-", "e2"),
        ("json:/id", Any, "e1", "-", "e1"),
        ("json:/id", Any, "e1 e2", "e1", "e2"),
        ("json:/id", Latest, "e1", "e2", "e1"),
    ] {
        let topic = cluster.topic("old-format", 1);
        let rule = ["--topic", &topic.name, "--identity", identity];
        let proxy = Proxy::to(&cluster.bootstrap()).args(&rule).args(matching.args()).started();
        let send = |records| {
            assert_eq!(proxy.connect(&topic, 0).produce(&topic, 0, &Batch::of(records)).error_code, 0)
        };
        for format in FORMATS {
            let key = format!("{format:?}");
            send(events(&key, before));
            format.produce(&proxy, &topic, &events(&key, old));
            send(events(&key, after));
            let found = history(&cluster.log(&topic), &key);
            assert_eq!(found, [before, old, after].join(" "), "{identity}, {matching:?}, {format:?}");
        }
    }
}

#[test]
fn each_record_of_a_message_set_is_written_and_counted() {
    let cluster = Cluster::with_nodes(1).kafka_3().start();
    let topic = cluster.topic("old-format", 1);
    let proxy = Proxy::deduplicating(&cluster, &topic);
    for (format, sets) in FORMATS.into_iter().zip(1..) {
        format.produce(&proxy, &topic, &vec![Record::new("a", "value"); 10]);
        assert_eq!(cluster.keys(&topic), vec!["a"; 10 * sets], "{format:?}");
        assert_eq!(proxy.unsure(&topic, "unreadable"), 10 * sets as u64, "{format:?}");
    }
}

impl Format {
    /// Writes to partition 0 with Produce v0 or v2, which kafka-protocol no longer has.
    fn produce(self, proxy: &Proxy, topic: &Topic, records: &[Record]) {
        const PRODUCE: i16 = 0;
        let (version, correlation_id, acks, timeout_ms) = (2 * i16::from(self.magic), 1, -1, 60_000);
        let mut request = Vec::new();
        request.put_i16(PRODUCE);
        request.put_i16(version);
        request.put_i32(correlation_id);
        put_string(&mut request, "old-client");
        request.put_i16(acks);
        request.put_i32(timeout_ms);
        let (topics, partitions, partition) = (1, 1, 0);
        request.put_i32(topics);
        put_string(&mut request, &topic.name);
        request.put_i32(partitions);
        request.put_i32(partition);
        put_bytes(&mut request, Some(&self.message_set(records)));

        let (mut broker, mut frame) = (proxy.connect(topic, 0), Vec::new());
        put_bytes(&mut frame, Some(&request));
        broker.stream.write_all(&frame).unwrap();
        let response = read_frame(&mut broker.stream).unwrap();
        // The length, the correlation id, a count, the topic, a count and the partition come first.
        let error_code = (&response[4 + 4 + 4 + 2 + topic.name.len() + 4 + 4..]).get_i16();
        assert_eq!(error_code, 0, "{self:?}");
    }

    /// A compressed set is one message whose value is the plain set.
    fn message_set(self, records: &[Record]) -> Vec<u8> {
        let plain = (0..).zip(records).flat_map(|(offset, record)| self.message(offset, 0, record)).collect();
        if !self.gzip {
            return plain;
        }
        let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
        gzip.write_all(&plain).unwrap();
        self.message(records.len() as i64 - 1, GZIP, &Record::keyless(gzip.finish().unwrap()))
    }

    fn message(self, offset: i64, attributes: u8, record: &Record) -> Vec<u8> {
        let mut body = vec![self.magic, attributes];
        if self.magic == 1 {
            body.put_i64(now_ms());
        }
        put_bytes(&mut body, record.key.as_deref());
        put_bytes(&mut body, record.value.as_deref());
        let mut crc = flate2::Crc::new();
        crc.update(&body);
        let mut message = offset.to_be_bytes().to_vec();
        put_bytes(&mut message, Some(&[&crc.sum().to_be_bytes()[..], &body].concat()));
        message
    }
}

fn put_string(out: &mut Vec<u8>, text: &str) {
    out.put_i16(text.len() as i16);
    out.put_slice(text.as_bytes());
}

fn put_bytes(out: &mut Vec<u8>, bytes: Option<&[u8]>) {
    out.put_i32(bytes.map_or(-1, |bytes| bytes.len() as i32));
    out.put_slice(bytes.unwrap_or_default());
}
