//! Reads a topic straight from the brokers. This is the judge, so it shares no code with kdedup.

use std::collections::HashSet;
use std::io::Read;

use anyhow::ensure;
use bytes::{Buf, Bytes};
use kafka_protocol::messages::FetchRequest;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::fetch_response::PartitionData;

use super::admin::Topic;
use super::cluster::Cluster;
use super::raw::{Connection, text};
use super::retry;

const TRANSACTIONAL: i16 = 0x10;
const CONTROL: i16 = 0x20;
pub const CODECS: [&str; 5] = ["none", "gzip", "snappy", "lz4", "zstd"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Isolation {
    /// Waits for open transactions to end, and leaves out the aborted ones.
    Committed,
    Uncommitted,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Logged {
    pub partition: i32,
    pub offset: i64,
    pub timestamp: i64,
    pub key: Option<Bytes>,
    pub value: Option<Bytes>,
    pub headers: Vec<(String, Option<Bytes>)>,
    pub producer_id: i64,
    /// One of `CODECS`.
    pub codec: &'static str,
}

impl Logged {
    /// Empty for a null key.
    pub fn key(&self) -> &str {
        std::str::from_utf8(self.key.as_deref().unwrap_or_default()).unwrap()
    }

    /// Empty for a tombstone.
    pub fn value(&self) -> &str {
        std::str::from_utf8(self.value.as_deref().unwrap_or_default()).unwrap()
    }
}

impl Cluster {
    /// The committed records, by partition and then by offset.
    pub fn log(&self, topic: &Topic) -> Vec<Logged> {
        let mut log = Vec::new();
        self.read(topic, Isolation::Committed, |record| log.push(record));
        log
    }

    /// The keys of `log`.
    pub fn keys(&self, topic: &Topic) -> Vec<String> {
        self.log(topic).iter().map(|record| record.key().to_owned()).collect()
    }

    /// Visits all that each leader holds at the call, once it has been replicated.
    pub fn read(&self, topic: &Topic, isolation: Isolation, mut visit: impl FnMut(Logged)) {
        for partition in 0..topic.partitions {
            let leader = || self.connect(self.try_leader(topic, partition)?);
            let (mut next, mut end) = (0, i64::MAX);
            while next < end {
                let fetched = retry("the log to be readable", || {
                    let mut leader = leader()?;
                    end = end.min(leader.log_end(topic, partition)?);
                    let fetched = fetch(&mut leader, topic, partition, next, isolation)?;
                    let readable = match isolation {
                        Isolation::Committed => fetched.last_stable_offset,
                        Isolation::Uncommitted => fetched.high_watermark,
                    };
                    ensure!(readable >= end, "{}/{partition} is readable to {readable} of {end}", topic.name);
                    Ok(fetched)
                });
                next = visit_batches(fetched, next, &mut visit);
            }
        }
    }
}

fn fetch(
    leader: &mut Connection,
    topic: &Topic,
    partition: i32,
    offset: i64,
    isolation: Isolation,
) -> anyhow::Result<PartitionData> {
    let wanted = FetchPartition::default()
        .with_partition(partition)
        .with_fetch_offset(offset)
        .with_partition_max_bytes(8 << 20);
    let request = FetchRequest::default()
        .with_isolation_level((isolation == Isolation::Committed).into())
        .with_topics(vec![FetchTopic::default().with_topic(text(&topic.name)).with_partitions(vec![wanted])]);
    let fetched = leader.try_call(12, &request)?.responses.remove(0).partitions.remove(0);
    ensure!(fetched.error_code == 0, "{fetched:?}");
    Ok(fetched)
}

/// Returns the offset to fetch next.
fn visit_batches(fetched: PartitionData, mut next: i64, visit: &mut impl FnMut(Logged)) -> i64 {
    let mut aborts = fetched.aborted_transactions.unwrap_or_default();
    let mut aborting = HashSet::new();
    let mut batches = fetched.records.unwrap_or_default();
    while batches.len() >= 12 {
        let (base_offset, len) = (batches.get_i64(), batches.get_u32() as usize);
        if batches.len() < len {
            break;
        }
        let mut batch = batches.split_to(len);
        let (_leader_epoch, magic, _crc) = (batch.get_i32(), batch.get_u8(), batch.get_u32());
        assert_eq!(magic, 2);
        let (attributes, last_offset_delta) = (batch.get_i16(), batch.get_i32());
        let (base_timestamp, _max_timestamp) = (batch.get_i64(), batch.get_i64());
        let (producer_id, _epoch, _sequence) = (batch.get_i64(), batch.get_i16(), batch.get_i32());
        let count = batch.get_i32();
        next = base_offset + i64::from(last_offset_delta) + 1;

        let begun = aborts.extract_if(.., |abort| abort.first_offset < next);
        aborting.extend(begun.map(|abort| abort.producer_id.0));
        if attributes & CONTROL != 0 {
            aborting.remove(&producer_id);
            continue;
        }
        if attributes & TRANSACTIONAL != 0 && aborting.contains(&producer_id) {
            continue;
        }
        let codec = CODECS[attributes as usize & 7];
        let mut records = decompress(codec, batch);
        for _ in 0..count {
            let mut record = field(&mut records).unwrap();
            record.advance(1);
            visit(Logged {
                timestamp: base_timestamp + varint(&mut record),
                offset: base_offset + varint(&mut record),
                key: field(&mut record),
                value: field(&mut record),
                headers: (0..varint(&mut record)).map(|_| header(&mut record)).collect(),
                partition: fetched.partition_index,
                producer_id,
                codec,
            });
        }
        assert!(records.is_empty(), "the batch at {base_offset} holds more than its count");
    }
    next
}

fn decompress(codec: &str, mut payload: Bytes) -> Bytes {
    let unsnap = |block: &[u8]| snap::raw::Decoder::new().decompress_vec(block).unwrap();
    let mut plain = Vec::new();
    match codec {
        "none" => return payload,
        "gzip" => _ = flate2::read::GzDecoder::new(&payload[..]).read_to_end(&mut plain).unwrap(),
        "lz4" => _ = lz4_flex::frame::FrameDecoder::new(&payload[..]).read_to_end(&mut plain).unwrap(),
        "zstd" => plain = zstd::decode_all(&payload[..]).unwrap(),
        _ if payload.starts_with(b"\x82SNAPPY") => {
            payload.advance(16);
            while !payload.is_empty() {
                let len = payload.get_u32() as usize;
                plain.extend(unsnap(&payload.split_to(len)));
            }
        }
        _ => plain = unsnap(&payload),
    }
    plain.into()
}

fn header(record: &mut Bytes) -> (String, Option<Bytes>) {
    (String::from_utf8_lossy(&field(record).unwrap()).into_owned(), field(record))
}

fn field(bytes: &mut Bytes) -> Option<Bytes> {
    usize::try_from(varint(bytes)).ok().map(|len| bytes.split_to(len))
}

fn varint(bytes: &mut Bytes) -> i64 {
    let (mut zigzag, mut shift) = (0, 0);
    loop {
        let byte = bytes.get_u8();
        zigzag |= u64::from(byte & 0x7f) << shift;
        shift += 7;
        if byte < 0x80 {
            return (zigzag >> 1) as i64 ^ -((zigzag & 1) as i64);
        }
    }
}
