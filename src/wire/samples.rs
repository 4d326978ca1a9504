//! Responses that name brokers, encoded by an independent library, for tests.

use bytes::{Buf, Bytes};
use kafka_protocol::messages::*;
use kafka_protocol::protocol::{Decodable, Encodable, HeaderVersion, StrBytes};

use super::request::{self, Api};
use super::write::FrameWriter;

pub type Brokers<'a> = &'a [(i32, &'a str, u16)];

pub const HIDDEN: &str = "internal";
pub const OWN: Brokers = &[(1, "kafka-1.internal", 9092), (100_001, "internal", 9093)];
/// Long enough that a tag's size takes another byte.
pub const PROXIED: Brokers = &[
    (1, "b1.a-name-that-is-a-good-deal-longer-than-the-one-it-stands-for.example.com", 19094),
    (100_001, "b100001.a-name-that-is-a-good-deal-longer-than-the-one-it-stands-for.example.com", 443),
];

pub fn leaks(frame: &[u8]) -> bool {
    frame.windows(HIDDEN.len()).any(|window| window == HIDDEN.as_bytes())
}

pub fn addressed_apis() -> impl Iterator<Item = Api> {
    let versions = [
        (request::METADATA, 0..=13),
        (request::FIND_COORDINATOR, 0..=6),
        (request::DESCRIBE_CLUSTER, 0..=2),
        (request::PRODUCE, 10..=13),
        (request::FETCH, 16..=18),
        (request::SHARE_FETCH, 1..=2),
        (request::SHARE_ACKNOWLEDGE, 1..=2),
    ];
    versions.into_iter().flat_map(|(key, versions)| versions.map(move |version| Api { key, version }))
}

pub fn frame<R: Encodable + HeaderVersion>(response: &R, version: i16) -> Bytes {
    let mut frame = FrameWriter::new(false, 0);
    let header = ResponseHeader::default().with_correlation_id(7);
    header.encode(&mut frame.out, R::header_version(version)).unwrap();
    response.encode(&mut frame.out, version).unwrap();
    frame.finish()
}

pub fn decode<R: Decodable + HeaderVersion>(frame: Vec<u8>, version: i16) -> R {
    let mut body = Bytes::from(frame).slice(4..);
    ResponseHeader::decode(&mut body, R::header_version(version)).unwrap();
    let response = R::decode(&mut body, version).unwrap();
    assert!(!body.has_remaining());
    response
}

/// Each message has a type of its own for the same four fields.
macro_rules! list {
    ($brokers:expr, $entry:expr, $with_id:ident) => {
        ($brokers.iter())
            .map(|&(node, host, port)| {
                let host = StrBytes::from_string(host.to_owned());
                $entry.$with_id(node.into()).with_host(host).with_port(port.into())
            })
            .collect::<Vec<_>>()
    };
}

/// With every kind of field that comes before or after the addresses filled in.
pub fn response(api: Api, brokers: Brokers, records_len: usize) -> Bytes {
    let records = Some(Bytes::from(vec![0xff; records_len]));
    match api.key {
        request::METADATA => metadata(api.version, brokers),
        request::FIND_COORDINATOR => coordinators(api.version, brokers),
        request::DESCRIBE_CLUSTER => cluster(api.version, brokers),
        request::PRODUCE => produce(api.version, brokers),
        request::FETCH => fetch(api.version, brokers, records),
        request::SHARE_FETCH => share_fetch(brokers, records),
        _ => share_acknowledge(api.version, brokers),
    }
}

fn text() -> Option<StrBytes> {
    Some("some text".into())
}

fn metadata(version: i16, brokers: Brokers) -> Bytes {
    use metadata_response::*;
    let topic = MetadataResponseTopic::default().with_partitions(vec![Default::default(); 2]);
    let response = MetadataResponse::default()
        .with_brokers(list!(brokers, MetadataResponseBroker::default().with_rack(text()), with_node_id))
        .with_cluster_id(Some("the-cluster".into()))
        .with_topics(vec![topic]);
    frame(&response, version)
}

fn coordinators(version: i16, brokers: Brokers) -> Bytes {
    let response = FindCoordinatorResponse::default();
    if version < 4 {
        return frame(&list!(brokers, response.clone(), with_node_id)[0], version);
    }
    let coordinator = find_coordinator_response::Coordinator::default().with_key("group".into());
    frame(&response.with_coordinators(list!(brokers, coordinator.clone(), with_node_id)), version)
}

fn cluster(version: i16, brokers: Brokers) -> Bytes {
    let broker = describe_cluster_response::DescribeClusterBroker::default().with_is_fenced(version >= 2);
    let response = DescribeClusterResponse::default()
        .with_error_message(text())
        .with_cluster_id("the-cluster".into())
        .with_brokers(list!(brokers, broker.clone().with_rack(text()), with_broker_id));
    frame(&response, version)
}

fn produce(version: i16, brokers: Brokers) -> Bytes {
    use produce_response::*;
    let error = BatchIndexAndErrorMessage::default().with_batch_index_error_message(text());
    let partition = PartitionProduceResponse::default()
        .with_record_errors(vec![error.with_unknown_tagged_field(9, "tag".into()); 2])
        .with_error_message(text())
        .with_current_leader(LeaderIdAndEpoch::default().with_leader_id(1.into()));
    let topic = TopicProduceResponse::default()
        .with_name(TopicName("orders".into()))
        .with_partition_responses(vec![partition, Default::default()]);
    let response = ProduceResponse::default()
        .with_responses(vec![topic; 2])
        .with_node_endpoints(list!(brokers, NodeEndpoint::default().with_rack(text()), with_node_id))
        .with_unknown_tagged_field(5, "tag".into());
    frame(&response, version)
}

fn fetch(version: i16, brokers: Brokers, records: Option<Bytes>) -> Bytes {
    use fetch_response::*;
    let partition = PartitionData::default()
        .with_aborted_transactions(Some(vec![Default::default(); 2]))
        .with_current_leader(LeaderIdAndEpoch::default().with_leader_id(1.into()))
        .with_records(records);
    let empty = PartitionData::default().with_aborted_transactions(None).with_records(None);
    let response = FetchResponse::default()
        .with_responses(vec![FetchableTopicResponse::default().with_partitions(vec![partition, empty]); 2])
        .with_node_endpoints(list!(brokers, NodeEndpoint::default(), with_node_id))
        .with_unknown_tagged_field(5, "tag".into());
    frame(&response, version)
}

/// The library has version 1, and version 2 changed only the request.
fn share_fetch(brokers: Brokers, records: Option<Bytes>) -> Bytes {
    use share_fetch_response::*;
    let partition = PartitionData::default()
        .with_error_message(text())
        .with_acknowledge_error_message(text())
        .with_records(records)
        .with_acquired_records(vec![Default::default(); 2]);
    let response = ShareFetchResponse::default()
        .with_error_message(text())
        .with_responses(vec![ShareFetchableTopicResponse::default().with_partitions(vec![partition; 2])])
        .with_node_endpoints(list!(brokers, NodeEndpoint::default(), with_node_id));
    frame(&response, 1)
}

fn share_acknowledge(version: i16, brokers: Brokers) -> Bytes {
    use share_acknowledge_response::*;
    let partition = PartitionData::default().with_error_message(text());
    let response = ShareAcknowledgeResponse::default()
        .with_responses(vec![ShareAcknowledgeTopicResponse::default().with_partitions(vec![partition; 2])])
        .with_node_endpoints(list!(brokers, NodeEndpoint::default(), with_node_id));
    let first = frame(&response, 1);
    if version < 2 {
        return first;
    }
    // The library lacks version 2, which has a lock timeout after the null error message.
    let mut second = FrameWriter::new(true, 0);
    second.out.extend([&first[4..16], &30_000_i32.to_be_bytes(), &first[16..]].concat());
    second.finish()
}
