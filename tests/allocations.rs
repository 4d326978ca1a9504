//! Counts the allocations that one batch takes, from the client's frame to its reply.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use kafka_protocol::messages::api_versions_response::ApiVersion;
use kafka_protocol::messages::metadata_response::{MetadataResponseBroker, MetadataResponseTopic};
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use kafka_protocol::messages::produce_response::{PartitionProduceResponse, TopicProduceResponse};
use kafka_protocol::messages::{
    ApiKey, ApiVersionsResponse, InitProducerIdRequest, InitProducerIdResponse, MetadataResponse,
    ProduceRequest, ProduceResponse, RequestHeader, ResponseHeader, TopicName,
};
use kafka_protocol::protocol::{
    Encodable, HeaderVersion, Request, StrBytes, decode_request_header_from_buffer,
};
use kdedup::dedup::{RuleHistory, Time};
use kdedup::proxy::exchange::{Exchange, ExchangeLimits, Shared};
use kdedup::rules::{Rule, Rules};
use kdedup::store::memory::{Memory, MemoryLimits};
use kdedup::wire::batch::{self, Batch, Numbering};
use kdedup::wire::codec::Codec;
use kdedup::wire::{produce, record};

const NOW: Time = Time(1_800_000_000_000);
const RULED: &str = "orders";
const PRODUCER_ID: i64 = 7;
const VERSION: i16 = 12;
const BATCHES: u32 = 101;

/// An idempotent producer's connection, to a broker that writes everything.
struct Connection {
    exchange: Exchange<Memory>,
    topic: TopicName,
    log_end: i64,
    allocations: u64,
}

fn framed(header: &impl Encodable, header_version: i16, body: &impl Encodable, version: i16) -> Bytes {
    let mut frame = Vec::new();
    header.encode(&mut frame, header_version).unwrap();
    body.encode(&mut frame, version).unwrap();
    [&(frame.len() as u32).to_be_bytes(), &frame[..]].concat().into()
}

fn response<R: Encodable + HeaderVersion>(to: &RequestHeader, body: R) -> Bytes {
    let header = ResponseHeader::default().with_correlation_id(to.correlation_id);
    framed(&header, R::header_version(to.request_api_version), &body, to.request_api_version)
}

impl Connection {
    fn open(topic: &'static str) -> Self {
        let limits = MemoryLimits { window_bytes: 64 << 20, ledgers: 10, producer_idle: Duration::MAX };
        let (memory, mut history) =
            (Memory::new(limits, (1, 2), <_>::default(), <_>::default()), RuleHistory::default());
        history.advance(Rules::new(vec![Rule { topics: vec![RULED.parse().unwrap()], ..Rule::default() }]));
        memory.set_history(history, NOW);
        memory.do_without_log();
        memory.journal.resume(|| Ok(())).unwrap();
        // So that the table's growth is not counted.
        memory.reserve(200_000, NOW);
        let shared = Shared::new(memory, Arc::default(), ExchangeLimits { decompressed_bytes: 1 << 20 });
        let topic = StrBytes::from_static_str(topic).into();
        let mut this = Self { exchange: Exchange::new(Arc::new(shared)), topic, log_end: 0, allocations: 0 };
        this.call(4, &InitProducerIdRequest::default().with_transactional_id(None));
        this
    }

    fn call<R: Request>(&mut self, version: i16, request: &R) {
        let header = RequestHeader::default().with_request_api_key(R::KEY).with_request_api_version(version);
        let frame = framed(&header, R::header_version(version), request, version);
        self.counting(|exchange| exchange.handle_request(frame, NOW));
        while let Some(frame) = self.exchange.poll_to_broker() {
            let answer = self.answer(frame);
            self.counting(|exchange| exchange.handle_response(answer));
        }
        assert!(self.exchange.poll_to_client().is_some());
    }

    fn counting(&mut self, hand_over: impl FnOnce(&mut Exchange<Memory>)) {
        let counted = allocation_counter::measure(|| {
            hand_over(&mut self.exchange);
            self.exchange.advance(NOW).now_or_never().unwrap().unwrap();
        });
        self.allocations += counted.count_total;
    }

    fn answer(&mut self, frame: Bytes) -> Bytes {
        let to = &decode_request_header_from_buffer(&mut frame.slice(4..)).unwrap();
        match ApiKey::try_from(to.request_api_key).unwrap() {
            ApiKey::InitProducerId => {
                response(to, InitProducerIdResponse::default().with_producer_id(PRODUCER_ID.into()))
            }
            ApiKey::ApiVersions => {
                let metadata =
                    ApiVersion::default().with_api_key(ApiKey::Metadata as i16).with_max_version(13);
                response(to, ApiVersionsResponse::default().with_api_keys(vec![metadata]))
            }
            ApiKey::Metadata => {
                let topic = MetadataResponseTopic::default().with_name(Some(self.topic.clone()));
                let topic = topic.with_topic_id(uuid::Uuid::max()).with_topic_authorized_operations(-1);
                let brokers = vec![MetadataResponseBroker::default()];
                response(to, MetadataResponse::default().with_brokers(brokers).with_topics(vec![topic]))
            }
            _ => {
                let request = produce::ProduceRequest::parse(frame, VERSION).unwrap();
                let written = vec![PartitionProduceResponse::default().with_base_offset(self.log_end)];
                self.log_end +=
                    i64::from(Batch::parse(request.records(&request.partitions[0])).unwrap().header.count);
                let topic = TopicProduceResponse::default().with_name(self.topic.clone());
                response(
                    to,
                    ProduceResponse::default().with_responses(vec![topic.with_partition_responses(written)]),
                )
            }
        }
    }
}

/// The median over many batches of so many records. With `repeats`, each but the first repeats one of the one before it.
fn allocations(topic: &'static str, records: u32, repeats: bool) -> u64 {
    let (mut connection, mut counts) = (Connection::open(topic), Vec::new());
    for first in (0..BATCHES * records).step_by(records as usize) {
        let mut plain = Vec::new();
        for index in 0..records {
            let key = if repeats && index == 0 { first.saturating_sub(1) } else { first + index };
            record::encode(index as i32, Some(&key.to_be_bytes()), Some(b"value"), &[], &mut plain);
        }
        let numbering = Numbering { producer_id: PRODUCER_ID, epoch: 0, sequence: first as i32 };
        let batch =
            batch::encode(&plain, records as i32, Codec::None, numbering, false, NOW.0 as i64).unwrap();
        let partition = PartitionProduceData::default().with_records(Some(batch.into()));
        let data = TopicProduceData::default()
            .with_name(connection.topic.clone())
            .with_partition_data(vec![partition]);
        connection.allocations = 0;
        connection.call(
            VERSION,
            &ProduceRequest::default().with_acks(-1).with_timeout_ms(30_000).with_topic_data(vec![data]),
        );
        counts.push(connection.allocations);
    }
    let dropped = if repeats { BATCHES - 1 } else { 0 };
    assert_eq!(connection.log_end, i64::from(BATCHES * records - dropped));
    counts.sort_unstable();
    counts[counts.len() / 2]
}

#[test]
fn a_batch_takes_few_allocations_however_many_records_it_has() {
    for records in [10, 1000] {
        let relayed = allocations("other", records, false);
        let (whole, rewritten) = (allocations(RULED, records, false), allocations(RULED, records, true));
        assert!(
            relayed <= 4 && whole <= 22 && rewritten <= 29,
            "{records} records: {relayed}, {whole}, {rewritten}"
        );
    }
}
