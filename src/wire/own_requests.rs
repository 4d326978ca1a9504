//! The requests that the proxy slips into a client's connection, and their responses.

use bytes::{BufMut, Bytes};
use kafka_protocol::messages::add_partitions_to_txn_request::AddPartitionsToTxnTopic;
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::{
    AddPartitionsToTxnRequest, AddPartitionsToTxnResponse, ApiVersionsRequest, InitProducerIdRequest,
    MetadataRequest, MetadataResponse, RequestHeader, ResponseHeader, TopicName, TransactionalId,
};
use kafka_protocol::protocol::{Decodable, HeaderVersion, Request, StrBytes};

use super::WireError;
use super::read::Reader;
use super::request::{EndTxn, response_body};
use super::write::FrameWriter;

/// The first version that tells what the client may do, and the newest that is of use here.
const METADATA_WITH_RIGHTS: i16 = 8;
const METADATA_MAX: i16 = 12;
pub const INIT_PRODUCER_ID_VERSION: i16 = 1;
/// Later versions are for brokers only.
const ADD_PARTITIONS_VERSION: i16 = 3;
/// Clients count up from zero.
pub const CORRELATION_ID: i32 = -0x6b64;
const WRITE_OPERATION: i32 = 1 << 4;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum TopicRef {
    Name(std::sync::Arc<str>),
    Id([u8; 16]),
}

#[derive(Clone, Debug)]
pub struct ClusterFacts {
    pub cluster_id: Option<String>,
    pub brokers: usize,
    pub topics: Vec<TopicFacts>,
}

#[derive(Clone, Debug)]
pub struct TopicFacts {
    pub error: i16,
    pub name: Option<String>,
    /// All zero if the broker has no ids.
    pub id: [u8; 16],
    /// `None` if the broker does not say.
    pub writable: Option<bool>,
}

/// Asks what the connection's principal may do with topics. Never creates one.
pub fn ask_topics(topics: &[TopicRef], version: i16, client_id: &[u8]) -> Result<Bytes, WireError> {
    let topics = topics.iter().map(|topic| match topic {
        TopicRef::Name(name) => MetadataRequestTopic::default().with_name(Some(topic_name(name))),
        TopicRef::Id(id) => {
            MetadataRequestTopic::default().with_name(None).with_topic_id(uuid::Uuid::from_bytes(*id))
        }
    });
    let request = MetadataRequest::default()
        .with_topics(Some(topics.collect()))
        // Before version 4 there is no way to say so.
        .with_allow_auto_topic_creation(version < 4)
        .with_include_topic_authorized_operations(version >= METADATA_WITH_RIGHTS);
    encode(&request, version, client_id)
}

pub fn read_topics(frame: Bytes, version: i16) -> Result<ClusterFacts, WireError> {
    let response: MetadataResponse = decode(frame, version)?;
    let topics = response.topics.into_iter().map(|topic| TopicFacts {
        error: topic.error_code,
        name: topic.name.map(|name| name.to_string()).filter(|name| !name.is_empty()),
        id: topic.topic_id.into_bytes(),
        // Whoever is shown a topic may describe it, so a broker that lists nothing has not looked.
        writable: (![i32::MIN, 0].contains(&topic.topic_authorized_operations))
            .then_some(topic.topic_authorized_operations & WRITE_OPERATION != 0),
    });
    let cluster_id = response.cluster_id.map(|id| id.to_string());
    Ok(ClusterFacts { cluster_id, brokers: response.brokers.len(), topics: topics.collect() })
}

/// In version 0, which every broker answers.
pub fn ask_versions(client_id: &[u8]) -> Result<Bytes, WireError> {
    encode(&ApiVersionsRequest::default(), 0, client_id)
}

pub fn ask_producer_id(client_id: &[u8]) -> Result<Bytes, WireError> {
    let request =
        InitProducerIdRequest::default().with_transactional_id(None).with_transaction_timeout_ms(i32::MAX);
    encode(&request, INIT_PRODUCER_ID_VERSION, client_id)
}

/// Adds a partition to the transaction that `end` is about to end.
pub fn add_partition(end: &EndTxn<'_>, topic: &str, partition: i32) -> Result<Bytes, WireError> {
    let topic =
        AddPartitionsToTxnTopic::default().with_name(topic_name(topic)).with_partitions(vec![partition]);
    let request = AddPartitionsToTxnRequest::default()
        .with_v3_and_below_transactional_id(TransactionalId(text(end.transactional_id)))
        .with_v3_and_below_producer_id(end.producer_id.into())
        .with_v3_and_below_producer_epoch(end.epoch)
        .with_v3_and_below_topics(vec![topic]);
    encode(&request, ADD_PARTITIONS_VERSION, end.client_id)
}

/// The error code for the one partition.
pub fn read_added_partition(frame: Bytes) -> Result<i16, WireError> {
    let response: AddPartitionsToTxnResponse = decode(frame, ADD_PARTITIONS_VERSION)?;
    let mut results =
        response.results_by_topic_v3_and_below.iter().flat_map(|topic| &topic.results_by_partition);
    Ok(results.next().map_or(0, |result| result.partition_error_code))
}

/// The newest Metadata version of use that a broker's ApiVersions response offers.
pub fn metadata_version_offered(frame: &[u8], version: i16) -> Option<i16> {
    let mut body = Reader::new(response_body(frame, false).ok()?.rest(), version >= 3);
    body.i16().ok().filter(|&error| error == 0)?;
    for _ in 0..body.count().ok()? {
        let (key, _min, max) = (body.i16().ok()?, body.i16().ok()?, body.i16().ok()?);
        if key == MetadataRequest::KEY {
            return Some(max.min(METADATA_MAX));
        }
        body.tags().ok()?;
    }
    None
}

/// Carries the client's own id, so that quotas charge the client whom it is for.
fn encode<R: Request>(request: &R, version: i16, client_id: &[u8]) -> Result<Bytes, WireError> {
    use kafka_protocol::protocol::Encodable;
    let header = RequestHeader::default()
        .with_request_api_key(R::KEY)
        .with_request_api_version(version)
        .with_correlation_id(CORRELATION_ID)
        .with_client_id(Some(text(client_id)));
    let mut body = bytes::BytesMut::new();
    header
        .encode(&mut body, R::header_version(version))
        .and_then(|()| request.encode(&mut body, version))
        .map_err(|_| WireError::Invalid("a request on its behalf cannot be encoded"))?;
    let mut frame = FrameWriter::new(false, body.len());
    frame.out.put_slice(&body);
    Ok(frame.finish())
}

fn decode<R: Decodable + HeaderVersion>(frame: Bytes, version: i16) -> Result<R, WireError> {
    let mut body = frame.slice(frame.len().min(4)..);
    ResponseHeader::decode(&mut body, R::header_version(version))
        .and_then(|_| R::decode(&mut body, version))
        .map_err(|_| WireError::Invalid("it does not match its request's version"))
}

fn topic_name(name: &str) -> TopicName {
    TopicName(StrBytes::from_string(name.to_owned()))
}

fn text(bytes: &[u8]) -> StrBytes {
    StrBytes::from_string(String::from_utf8_lossy(bytes).into_owned())
}
