//! Produce requests: read in place, and written again with some of their partitions.

use std::ops::Range;

use bytes::{BufMut, Bytes};

use super::WireError;
use super::batch::Batch;
use super::read::Reader;
use super::request::{PRODUCE, RequestHeader, request_body};
use super::write::FrameWriter;

pub const VERSION_MAX: i16 = 13;
pub const FLEXIBLE_FROM: i16 = 9;
/// From this version on, a partition joins a transaction by being written to (KIP-890).
pub const JOINS_TRANSACTION_FROM: i16 = 12;
pub const TOPIC_ID_FROM: i16 = 13;
pub const ACKS_ALL: i16 = -1;
/// A partition costs more to track than to send, so their number needs a limit of its own.
const PARTITIONS_MAX: usize = 100_000;

type Span = Range<usize>;

#[derive(Debug)]
pub struct ProduceRequest {
    pub frame: Bytes,
    pub version: i16,
    pub acks: i16,
    pub timeout_ms: i32,
    pub partitions: Vec<PartitionData>,
    client_id: Span,
    transactional_id: Option<Span>,
    acks_at: usize,
    tags: Span,
}

#[derive(Debug)]
pub struct PartitionData {
    pub index: i32,
    topic: Span,
    topic_tags: Span,
    records: Span,
    tags: Span,
}

impl ProduceRequest {
    /// Whether the frame is a Produce request with `acks=0`. A client sends every other request again
    /// if it gets no reply.
    pub fn expects_no_reply(frame: &[u8]) -> bool {
        let acks = |version| {
            let (_, mut body) = request_body(frame, version >= FLEXIBLE_FROM)?;
            if version >= 3 {
                body.string()?;
            }
            body.i16()
        };
        RequestHeader::parse(frame)
            .is_ok_and(|RequestHeader { api, .. }| api.key == PRODUCE && acks(api.version) == Ok(0))
    }

    /// How many records a Produce request says it has, with one for each run of older messages.
    pub fn records_in(frame: &Bytes) -> u64 {
        let request =
            RequestHeader::parse(frame).and_then(|header| Self::parse(frame.clone(), header.api.version));
        let count = |records| Batch::parse(records).map_or(1, |batch| batch.header.count.max(0) as u64);
        request
            .as_ref()
            .map_or(0, |request| request.partitions.iter().map(|data| count(request.records(data))).sum())
    }

    pub fn parse(frame: Bytes, version: i16) -> Result<Self, WireError> {
        if !(0..=VERSION_MAX).contains(&version) {
            return Err(WireError::Invalid("its Produce version was not offered"));
        }
        let (client_id, mut body) = request_body(&frame, version >= FLEXIBLE_FROM)?;
        let span = |part: &[u8]| span_in(&frame, part);
        let transactional_id = if version >= 3 { body.string()?.map(span) } else { None };
        let acks_at = frame.len() - body.rest().len();
        let (acks, timeout_ms) = (body.i16()?, body.i32()?);
        let mut partitions: Vec<PartitionData> = Vec::new();
        for _ in 0..body.count()? {
            let topic = span(read_topic(&mut body, version)?);
            let first = partitions.len();
            for _ in 0..body.count()? {
                if partitions.len() == PARTITIONS_MAX {
                    return Err(WireError::Invalid("it names more than 100,000 partitions"));
                }
                partitions.push(PartitionData {
                    index: body.i32()?,
                    topic: topic.clone(),
                    topic_tags: 0..0,
                    records: span(body.bytes()?.unwrap_or_default()),
                    tags: span(body.tags()?),
                });
            }
            let topic_tags = span(body.tags()?);
            partitions.iter_mut().skip(first).for_each(|partition| partition.topic_tags = topic_tags.clone());
        }
        let (client_id, tags) = (span(client_id.unwrap_or_default()), span(body.tags()?));
        Ok(Self { frame, version, acks, timeout_ms, partitions, client_id, transactional_id, acks_at, tags })
    }

    pub fn client_id(&self) -> &[u8] {
        self.at(&self.client_id)
    }

    pub fn transactional_id(&self) -> Option<&[u8]> {
        self.transactional_id.as_ref().map(|span| self.at(span))
    }

    /// The topic's name, or from version 13 its id.
    pub fn topic(&self, partition: &PartitionData) -> &[u8] {
        self.at(&partition.topic)
    }

    pub fn records(&self, partition: &PartitionData) -> &[u8] {
        self.at(&partition.records)
    }

    /// A broker acknowledges a partition that is named twice, but writes only one of its batches.
    pub fn repeats_a_partition(&self) -> bool {
        if self.partitions.len() < 2 {
            return false;
        }
        let mut named: Vec<_> = self.partitions.iter().map(|data| (data.index, self.topic(data))).collect();
        named.sort_unstable();
        named.dedup();
        named.len() < self.partitions.len()
    }

    /// The same request with other acks and timeout, and only the given partitions, each with the given records.
    pub fn rebuild(&self, acks: i16, timeout_ms: i32, chosen: &[(&PartitionData, &[u8])]) -> Bytes {
        let size: usize = chosen.iter().map(|(data, records)| data.topic.len() + records.len() + 32).sum();
        let mut frame = FrameWriter::new(self.version >= FLEXIBLE_FROM, self.acks_at + size + 16);
        frame.out.put_slice(self.at(&(4..self.acks_at)));
        frame.out.put_i16(acks);
        frame.out.put_i32(timeout_ms);
        let topics = || chosen.chunk_by(|(a, _), (b, _)| a.topic == b.topic);
        frame.count(topics().count());
        for partitions in topics() {
            let Some((first, _)) = partitions.first() else { continue };
            write_topic(&mut frame, self.topic(first), self.version);
            frame.count(partitions.len());
            for (data, records) in partitions {
                frame.out.put_i32(data.index);
                frame.count(records.len());
                frame.out.put_slice(records);
                frame.tags(self.at(&data.tags));
            }
            frame.tags(self.at(&first.topic_tags));
        }
        frame.tags(self.at(&self.tags));
        frame.finish()
    }

    fn at(&self, span: &Span) -> &[u8] {
        self.frame.get(span.clone()).unwrap_or_default()
    }
}

pub(super) fn read_topic<'a>(fields: &mut Reader<'a>, version: i16) -> Result<&'a [u8], WireError> {
    if version >= TOPIC_ID_FROM {
        return fields.take(16);
    }
    fields.string()?.ok_or(WireError::Invalid("a topic's name is null"))
}

pub(super) fn write_topic(frame: &mut FrameWriter, topic: &[u8], version: i16) {
    if version >= TOPIC_ID_FROM { frame.out.put_slice(topic) } else { frame.string(Some(topic)) }
}

/// Where `part`, which is empty or borrowed from `whole`, lies in it.
fn span_in(whole: &[u8], part: &[u8]) -> Span {
    if part.is_empty() {
        return 0..0;
    }
    let start = part.as_ptr().addr() - whole.as_ptr().addr();
    start..start + part.len()
}
