//! A client's stream of frames into an exchange, before a broker that answers whatever reaches it.
//!
//! Each piece of an input is one byte that steers the broker and the clock, and then a request.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use kafka_protocol::messages::api_versions_response::ApiVersion;
use kafka_protocol::messages::metadata_response::MetadataResponseTopic;
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use kafka_protocol::messages::{
    self, AddPartitionsToTxnRequest, ApiKey, ApiVersionsRequest, ApiVersionsResponse, EndTxnRequest,
    InitProducerIdRequest, MetadataRequest, MetadataResponse, SaslHandshakeRequest,
};
use kdedup::dedup::{RuleHistory, Time};
use kdedup::proxy::exchange::{Exchange, ExchangeLimits, Shared};
use kdedup::rules::{Action, Rule, Rules};
use kdedup::store::memory::journal::Sink;
use kdedup::store::memory::{Memory, MemoryLimits};
use kdedup::wire::batch::{Batch, Numbering};
use kdedup::wire::own_requests::CORRELATION_ID;
use kdedup::wire::produce::ProduceRequest;
use kdedup::wire::produce_response::{Answer, ProduceResponse};
use kdedup::wire::request::{self, RequestHeader};
use kdedup::wire::write::FrameWriter;

use crate::kafka::frames::{Record, Value, encode_batch, encode_request, serve, text};
use crate::kafka::{TOPICS, code};
use crate::world::host::at_once;

pub const START: Time = Time(1_800_000_000_000);
const HOLD_ANSWERS: u8 = 0x80;
const LET_TIME_PASS: u8 = 0x40;
const ERRORS: [i16; 4] =
    [code::NONE, code::NOT_ENOUGH_REPLICAS, code::REQUEST_TIMED_OUT, code::INVALID_RECORD];

pub fn check(input: &[u8]) {
    play(input, None);
}

pub fn memory() -> Memory {
    let limits =
        MemoryLimits { window_bytes: 1 << 18, ledgers: 100, producer_idle: Duration::from_secs(600) };
    Memory::new(limits, (1, 2), Default::default(), Arc::default())
}

pub fn history() -> RuleHistory {
    let rule = |topic: &str, action| Rule { topics: vec![topic.parse().unwrap()], action, ..Rule::default() };
    let mut history = RuleHistory::default();
    history.advance(Rules::new(vec![rule(TOPICS[0], Action::Drop), rule("e*", Action::Tag)]));
    history
}

pub fn play(input: &[u8], journal: Option<Box<dyn Sink>>) -> Arc<Shared<Memory>> {
    let memory = memory();
    memory.set_history(history(), START);
    journal.into_iter().for_each(|sink| memory.journal.switch_to(sink).unwrap());
    memory.journal.resume(|| Ok(())).unwrap();
    let shared =
        Arc::new(Shared::new(memory, Arc::default(), ExchangeLimits { decompressed_bytes: 64 << 10 }));
    let (mut exchange, mut now) = (Exchange::new(shared.clone()), START);
    let (mut sent, mut unanswered) = (Vec::new(), VecDeque::new());
    'connection: for (&steer, body) in crate::pieces(input).filter_map(<[u8]>::split_first) {
        let frame = with_checksums(crate::framed(body));
        unanswered.extend(RequestHeader::parse(&frame).map(|header| (header.api, header.correlation_id)));
        sent.push(frame.clone());
        exchange.handle_request(frame, now);
        now = now + Duration::from_millis(if steer & LET_TIME_PASS == 0 { 1 } else { 20_000 });
        loop {
            if at_once(exchange.advance(now)).is_err() {
                break 'connection;
            }
            while let Some(reply) = exchange.poll_to_client() {
                let Some(api) = reply.api else { continue };
                // Requests without acknowledgements, and tokens, get no reply.
                let answers = (api, request::response_correlation_id(&reply.frame).unwrap());
                while unanswered.pop_front().expect("a reply comes out of turn") != answers {}
            }
            let forwarded = std::iter::from_fn(|| exchange.poll_to_broker());
            let forwarded: Vec<_> =
                forwarded.take(if steer & HOLD_ANSWERS == 0 { usize::MAX } else { 0 }).collect();
            if forwarded.is_empty() {
                break;
            }
            let error = ERRORS[usize::from(steer) % ERRORS.len()];
            forwarded
                .iter()
                .filter_map(|frame| answer(frame, &sent, error))
                .for_each(|frame| exchange.handle_response(frame));
        }
    }
    at_once(exchange.broker_closed(now));
    shared
}

fn with_checksums(frame: Vec<u8>) -> Bytes {
    let header = RequestHeader::parse(&frame).ok().filter(|header| header.api.key == request::PRODUCE);
    let request =
        header.and_then(|header| ProduceRequest::parse(frame.clone().into(), header.api.version).ok());
    let Some(request) = request else { return frame.into() };
    let mut sealed = frame;
    for (batch, _) in request.partitions.iter().filter_map(|data| Batch::split(request.records(data))) {
        let start = batch.as_ptr().addr() - request.frame.as_ptr().addr();
        crate::seal(&mut sealed[start..start + batch.len()]);
    }
    sealed.into()
}

/// kafka-protocol trusts its input, so it reads only the proxy's own requests.
fn answer(frame: &Bytes, sent: &[Bytes], error: i16) -> Option<Bytes> {
    let RequestHeader { api, correlation_id } = RequestHeader::parse(frame).ok()?;
    let own = correlation_id == CORRELATION_ID && !sent.contains(frame);
    let mut response = FrameWriter::new(api.version >= if api.key == request::END_TXN { 3 } else { 2 }, 64);
    response.out.extend(correlation_id.to_be_bytes());
    match ApiKey::try_from(api.key) {
        Ok(ApiKey::Produce) => {
            let request =
                ProduceRequest::parse(frame.clone(), api.version).ok().filter(|request| request.acks != 0)?;
            let answer = if error == code::NONE { Answer::success(7) } else { Answer::failure(error, None) };
            let answers =
                request.partitions.iter().map(|data| (request.topic(data), data.index, answer.clone()));
            let response = ProduceResponse { answers: answers.collect(), throttle_ms: 0, tags: &[] };
            return Some(response.encode(api.version, correlation_id));
        }
        Ok(ApiKey::ApiVersions) if own => {
            let metadata = ApiVersion::default().with_api_key(ApiKey::Metadata as i16).with_max_version(13);
            let offer = |_: ApiVersionsRequest, _| {
                ApiVersionsResponse::default().with_api_keys(vec![metadata.clone()])
            };
            return Some(serve(frame, offer));
        }
        Ok(ApiKey::Metadata) if own => return Some(serve(frame, describe)),
        Ok(ApiKey::AddPartitionsToTxn) if own => {
            return Some(serve(frame, |_: AddPartitionsToTxnRequest, _| Default::default()));
        }
        Ok(ApiKey::InitProducerId | ApiKey::EndTxn) => {
            response.tags(&[]);
            // No throttling and no error, then producer id 1 and epoch 0.
            response.out.extend([0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 0, 0, 0]);
        }
        _ => response.out.extend([0; 8]),
    }
    Some(response.finish())
}

fn describe(request: MetadataRequest, _: i16) -> MetadataResponse {
    let topics = request.topics.unwrap_or_default().into_iter().map(|asked| {
        MetadataResponseTopic::default()
            .with_name(asked.name.or(Some(text(TOPICS[0]))))
            .with_topic_id(if asked.topic_id.is_nil() { uuid::Uuid::max() } else { asked.topic_id })
            .with_topic_authorized_operations(-1)
    });
    MetadataResponse::default().with_cluster_id(Some(text("fuzz"))).with_topics(topics.collect())
}

pub fn seeds() -> Vec<Vec<u8>> {
    let record = |key, id: Option<u16>| {
        let value = id.map(|id| Value { id, time: 0 });
        Record { send: 0, key, value, header: id, tagged: false }
    };
    let records =
        [record(Some(1), Some(1)), record(None, Some(2)), record(Some(1), Some(3)), record(Some(2), None)];
    let mut seeds = Vec::new();
    for (version, codec) in [3, 7, 9, 11, 12, 13].into_iter().zip(crate::batches::CODECS) {
        for (producer_id, name) in [(-1, None), (1, None), (1, Some("txn"))] {
            let produce = |sequence, acks| {
                let numbering = Numbering { producer_id, epoch: 0, sequence };
                let batch = encode_batch(&records, codec, numbering, name.is_some(), 0);
                let topics = (1..).zip(TOPICS).map(|(id, topic)| {
                    let data = PartitionProduceData::default().with_records(Some(batch.clone()));
                    let topic = TopicProduceData::default().with_name(text(topic));
                    topic.with_topic_id(uuid::Uuid::from_u128(id)).with_partition_data(vec![data])
                });
                let request = messages::ProduceRequest::default().with_acks(acks).with_timeout_ms(30_000);
                let request = request.with_transactional_id(name.map(text)).with_topic_data(topics.collect());
                encode_request(version, sequence, &request)
            };
            let end = EndTxnRequest::default().with_transactional_id(text("txn")).with_producer_id(1.into());
            let frames = [
                encode_request(3, 1, &ApiVersionsRequest::default()),
                encode_request(4, 2, &InitProducerIdRequest::default().with_transactional_id(name.map(text))),
                produce(0, -1),
                produce(4, if producer_id < 0 { version % 2 } else { -1 }),
                encode_request(5, 3, &end.with_committed(true)),
            ];
            seeds.push(crate::joined(frames.map(|frame| [&[0], &frame[4..]].concat())));
        }
    }
    let handshake = encode_request(0, 1, &SaslHandshakeRequest::default().with_mechanism(text("PLAIN")));
    seeds.push(crate::joined([&[&[0], &handshake[4..]].concat()[..], b"\0\0user\0password"]));
    seeds
}
