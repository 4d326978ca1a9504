//! How a model broker answers each request.

use std::time::Duration;

use bytes::Bytes;
use kafka_protocol::messages::add_partitions_to_txn_response::{
    AddPartitionsToTxnPartitionResult, AddPartitionsToTxnTopicResult,
};
use kafka_protocol::messages::api_versions_response::ApiVersion;
use kafka_protocol::messages::metadata_response::{MetadataResponseBroker, MetadataResponseTopic};
use kafka_protocol::messages::produce_response::{
    BatchIndexAndErrorMessage, NodeEndpoint, PartitionProduceResponse, TopicProduceResponse,
};
use kafka_protocol::messages::{
    AddPartitionsToTxnRequest, AddPartitionsToTxnResponse, ApiKey, ApiVersionsRequest, ApiVersionsResponse,
    EndTxnRequest, EndTxnResponse, InitProducerIdRequest, InitProducerIdResponse, MetadataRequest,
    MetadataResponse, ProduceRequest, ProduceResponse,
};
use kdedup::dedup::Time;
use kdedup::wire::batch::Header;

use super::code::*;
use super::frames::{Record, decode_batch, serve, text};
use super::partition::Sequenced;
use super::{Cluster, Entry, Fate, Place, Producer, TOPICS};

pub const BROKER_HOST: &str = "broker.internal";
const DESCRIBE: i32 = 1 << 8;
const WRITE: i32 = 1 << 4;

/// Trouble that strikes one request, or one partition of it.
#[derive(Clone, Copy, Debug)]
pub enum Mishap {
    /// The number chooses among the errors that the request can get before it takes effect.
    Before(usize),
    /// And among those that it can get afterwards.
    After(usize),
}

pub enum Response {
    Frame(Bytes),
    Nothing,
    /// How a broker tells a producer without acknowledgements of a failure.
    Close,
}

const BEFORE_APPEND: &[i16] = &[
    NOT_ENOUGH_REPLICAS,
    NOT_LEADER_OR_FOLLOWER,
    REQUEST_TIMED_OUT,
    UNKNOWN_TOPIC_OR_PARTITION,
    CORRUPT_MESSAGE,
    NETWORK_EXCEPTION,
    KAFKA_STORAGE_ERROR,
    MESSAGE_TOO_LARGE,
    RECORD_LIST_TOO_LARGE,
    INVALID_TIMESTAMP,
    UNKNOWN_SERVER_ERROR,
];
const AFTER_APPEND: &[i16] = &[
    REQUEST_TIMED_OUT,
    NOT_ENOUGH_REPLICAS_AFTER_APPEND,
    NOT_LEADER_OR_FOLLOWER,
    UNKNOWN_TOPIC_OR_PARTITION,
    KAFKA_STORAGE_ERROR,
    UNKNOWN_SERVER_ERROR,
];
const BEFORE_COORDINATING: &[i16] =
    &[CONCURRENT_TRANSACTIONS, COORDINATOR_LOAD_IN_PROGRESS, COORDINATOR_NOT_AVAILABLE];
const AFTER_COORDINATING: &[i16] = &[COORDINATOR_NOT_AVAILABLE, NOT_COORDINATOR];

/// One partition's share of a Produce request.
struct Append<'a> {
    place: Place,
    header: Header,
    records: Vec<Record>,
    request: &'a ProduceRequest,
    version: i16,
}

impl Cluster {
    pub fn handle(
        &mut self,
        (client, node): (usize, usize),
        frame: &Bytes,
        now: Time,
        mut mishap: impl FnMut() -> Option<Mishap>,
    ) -> Response {
        self.now = now;
        self.time_transactions_out();
        let mut unanswered = None;
        let response = match ApiKey::try_from(i16::from_be_bytes([frame[4], frame[5]])).unwrap() {
            ApiKey::Produce => serve(frame, |request: ProduceRequest, version| {
                let response = self.produce((client, node), &request, version, &mut mishap);
                let mut answers = response.responses.iter().flat_map(|topic| &topic.partition_responses);
                let failed = answers.any(|answer| answer.error_code != NONE);
                unanswered =
                    (request.acks == 0).then_some(if failed { Response::Close } else { Response::Nothing });
                response
            }),
            ApiKey::Metadata => serve(frame, |request, _| self.metadata(client, request)),
            ApiKey::ApiVersions => serve(frame, |_: ApiVersionsRequest, _| {
                let metadata =
                    ApiVersion::default().with_api_key(ApiKey::Metadata as i16).with_max_version(13);
                ApiVersionsResponse::default().with_api_keys(vec![metadata])
            }),
            ApiKey::InitProducerId => serve(frame, |request: InitProducerIdRequest, _| {
                let current =
                    Some((request.producer_id.0, request.producer_epoch)).filter(|(id, _)| *id >= 0);
                let name = request.transactional_id.as_ref().map(|name| name.as_str());
                let timeout = Duration::from_millis(request.transaction_timeout_ms as u64);
                let (error, (id, epoch)) =
                    coordinate(mishap(), || self.init_producer(name, current, timeout));
                let response = InitProducerIdResponse::default().with_error_code(error);
                response.with_producer_id(id.into()).with_producer_epoch(epoch)
            }),
            ApiKey::AddPartitionsToTxn => {
                serve(frame, |request, _| self.add_partitions(client, request, mishap()))
            }
            ApiKey::EndTxn => serve(frame, |request: EndTxnRequest, version| {
                let (name, producer) =
                    (&request.transactional_id, (request.producer_id.0, request.producer_epoch));
                let (error, (id, epoch)) = coordinate(mishap(), || {
                    self.end_transaction(name, producer, request.committed, version >= 5)
                });
                EndTxnResponse::default()
                    .with_error_code(error)
                    .with_producer_id(id.into())
                    .with_producer_epoch(epoch)
            }),
            other => panic!("the model has no {other:?}"),
        };
        unanswered.unwrap_or(Response::Frame(response))
    }

    fn find_topic(&self, client: usize, name: &str, id: uuid::Uuid) -> Result<(usize, bool), i16> {
        let topic = (0..TOPICS.len()).find(|&topic| TOPICS[topic] == name || self.topic_id(topic) == id);
        topic.map(|topic| (topic, !self.denied.contains(&(client, topic)))).ok_or(UNKNOWN_TOPIC_ID)
    }

    fn metadata(&self, client: usize, request: MetadataRequest) -> MetadataResponse {
        let topics = request.topics.unwrap_or_default().into_iter().map(|asked| {
            let answer = MetadataResponseTopic::default();
            match self.find_topic(client, asked.name.as_ref().map_or("", |name| name), asked.topic_id) {
                Ok((topic, writable)) => answer
                    .with_name(Some(text(TOPICS[topic])))
                    .with_topic_id(self.topic_id(topic))
                    .with_topic_authorized_operations(if writable { DESCRIBE | WRITE } else { DESCRIBE }),
                Err(error) => answer.with_error_code(error).with_name(None).with_topic_id(asked.topic_id),
            }
        });
        MetadataResponse::default()
            .with_brokers(vec![
                MetadataResponseBroker::default().with_host(text(BROKER_HOST)).with_port(9092),
            ])
            .with_cluster_id(Some(text("model")))
            .with_topics(topics.collect())
    }

    fn add_partitions(
        &mut self,
        client: usize,
        request: AddPartitionsToTxnRequest,
        mishap: Option<Mishap>,
    ) -> AddPartitionsToTxnResponse {
        let producer = (request.v3_and_below_producer_id.0, request.v3_and_below_producer_epoch);
        let [asked] = &request.v3_and_below_topics[..] else { panic!("model clients add one at a time") };
        let (topic, writable) = self.find_topic(client, &asked.name, uuid::Uuid::nil()).unwrap();
        let place = Place { topic, partition: asked.partitions[0] as usize };
        let (error, _) = coordinate(mishap, || match writable {
            true => {
                self.add_partition(&request.v3_and_below_transactional_id, producer, place).map(|()| producer)
            }
            false => Err(TOPIC_AUTHORIZATION_FAILED),
        });
        let result = AddPartitionsToTxnPartitionResult::default()
            .with_partition_index(asked.partitions[0])
            .with_partition_error_code(error);
        let result = AddPartitionsToTxnTopicResult::default()
            .with_name(asked.name.clone())
            .with_results_by_partition(vec![result]);
        AddPartitionsToTxnResponse::default().with_results_by_topic_v3_and_below(vec![result])
    }

    fn produce(
        &mut self,
        (client, node): (usize, usize),
        request: &ProduceRequest,
        version: i16,
        mishap: &mut impl FnMut() -> Option<Mishap>,
    ) -> ProduceResponse {
        let mut response = ProduceResponse::default();
        // Brokers answer in an order of their own.
        for data in request.topic_data.iter().rev() {
            let found = self.find_topic(client, &data.name, data.topic_id);
            let mut answers = Vec::new();
            for batch in &data.partition_data {
                let mut answer = PartitionProduceResponse::default().with_index(batch.index);
                let (header, records) = decode_batch(batch.records.as_ref().unwrap());
                let written = found.and_then(|(topic, writable)| {
                    let place = Place { topic, partition: batch.index as usize };
                    let append = Append { place, header, records, request, version };
                    let written = match writable {
                        false => Err(TOPIC_AUTHORIZATION_FAILED),
                        true if self.partition(place).leader != node => Err(NOT_LEADER_OR_FOLLOWER),
                        true => self.write(&append, mishap(), &mut answer.record_errors),
                    };
                    note!("broker {node} {place:?} {:?} {:?}: {written:?}", header.numbering, append.records);
                    written
                });
                if written == Err(NOT_LEADER_OR_FOLLOWER) && version >= 10 {
                    response.node_endpoints = vec![NodeEndpoint::default().with_host(text(BROKER_HOST))];
                }
                (answer.error_code, answer.base_offset) =
                    (written.err().unwrap_or(NONE), written.unwrap_or(-1));
                answers.push(answer);
            }
            let topic =
                TopicProduceResponse::default().with_name(data.name.clone()).with_topic_id(data.topic_id);
            response.responses.push(topic.with_partition_responses(answers));
        }
        response
    }

    fn write(
        &mut self,
        append: &Append<'_>,
        mishap: Option<Mishap>,
        record_errors: &mut Vec<BatchIndexAndErrorMessage>,
    ) -> Result<i64, i16> {
        let &Append { place, header, ref records, request, .. } = append;
        let (numbering, acks_all) = (header.numbering, request.acks == -1);
        if let Some(Mishap::Before(choice)) = mishap {
            return Err(BEFORE_APPEND[choice % BEFORE_APPEND.len()]);
        }
        if header.is_transactional() {
            self.join(append)
                .map_err(|error| if error == PRODUCER_FENCED { INVALID_PRODUCER_EPOCH } else { error })?;
        }
        let joined = |entry: &Entry| {
            (entry.fate, entry.producer_id, entry.place) == (Fate::Open, numbering.producer_id, place)
        };
        if header.is_transactional() && !self.entries.iter().any(joined) {
            self.partition(place).verified(numbering);
        }
        if acks_all && self.partition(place).under_min_isr {
            return Err(NOT_ENOUGH_REPLICAS);
        }
        let topic = &self.topics[place.topic];
        if topic.batch_records_max.is_some_and(|max| records.len() > max) {
            return Err(MESSAGE_TOO_LARGE);
        }
        let invalid = (0..).zip(records).filter(|(_, record)| topic.compacted && record.key.is_none());
        record_errors
            .extend(invalid.map(|(index, _)| BatchIndexAndErrorMessage::default().with_batch_index(index)));
        if records.is_empty() || !record_errors.is_empty() {
            return Err(INVALID_RECORD);
        }
        let (idle, now) = (self.producer_expiry, self.now);
        let expired =
            !header.is_transactional() && self.partition(place).expire(numbering.producer_id, idle, now);
        if let Some(ahead) = self.partition(place).locked_out_by(numbering, records.len()) {
            self.locked_out.push((now, records[0].send, ahead));
        }
        let offset = match self.partition(place).check(numbering, records.len())? {
            Sequenced::Repeats(offset) => {
                self.swallowed.extend(records.iter().map(|record| (numbering, record.send)));
                offset
            }
            sequenced => {
                if matches!(sequenced, Sequenced::Unchecked) && (expired || numbering.sequence != 0) {
                    self.unchecked.push((now, records[0]));
                }
                self.append(
                    place,
                    numbering,
                    records,
                    if header.is_transactional() { Fate::Open } else { Fate::Visible },
                )
            }
        };
        match mishap {
            Some(Mishap::After(choice)) if acks_all => return Err(AFTER_APPEND[choice % AFTER_APPEND.len()]),
            _ if acks_all => self.replicate(place, offset),
            _ => {}
        }
        Ok(offset)
    }

    fn join(&mut self, append: &Append<'_>) -> Result<(), i16> {
        let name = append.request.transactional_id.as_ref().unwrap();
        let producer = (append.header.numbering.producer_id, append.header.numbering.epoch);
        match append.version {
            12.. => self.add_partition(name, producer, append.place),
            version => self.verify_partition(name, producer, append.place).map_err(|error| {
                if version >= 11 && error == INVALID_TXN_STATE { TRANSACTION_ABORTABLE } else { error }
            }),
        }
    }
}

fn coordinate(mishap: Option<Mishap>, act: impl FnOnce() -> Result<Producer, i16>) -> (i16, Producer) {
    let result = match mishap {
        None => act(),
        Some(Mishap::Before(choice)) => Err(BEFORE_COORDINATING[choice % BEFORE_COORDINATING.len()]),
        Some(Mishap::After(choice)) => act().and(Err(AFTER_COORDINATING[choice % AFTER_COORDINATING.len()])),
    };
    note!("coordinator: {result:?}, {mishap:?}");
    (result.err().unwrap_or(NONE), result.unwrap_or((-1, -1)))
}
