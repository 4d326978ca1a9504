//! Reading and rewriting a broker's response. An input is an API, a version, the size of the pieces
//! in which the response arrives, and the response.

use bytes::Bytes;
use kafka_protocol::messages::api_versions_response::ApiVersion;
use kafka_protocol::messages::describe_cluster_response::DescribeClusterBroker;
use kafka_protocol::messages::find_coordinator_response::Coordinator;
use kafka_protocol::messages::metadata_response::MetadataResponseBroker;
use kafka_protocol::messages::{self as kafka, ResponseHeader};
use kafka_protocol::protocol::{Encodable, HeaderVersion};
use kdedup::wire::addresses::Addressed;
use kdedup::wire::fetch_stream::ResponseStream;
use kdedup::wire::produce_response::ProduceResponse;
use kdedup::wire::request::{self, Api, EndTxn, InitProducerId};
use kdedup::wire::{WireError, own_requests, versions};

use crate::kafka::BROKER_HOST;
use crate::kafka::frames::text;

const PROXY: (&str, u16) = ("proxy.example", 19092);

pub fn check(input: &[u8]) {
    let Some((&[key, version, piece_bytes], body)) = input.split_first_chunk() else { return };
    let (api, frame) = (Api { key: key.into(), version: version.into() }, crate::framed(body));
    if let Ok(Some(addressed)) = Addressed::find(api, &frame) {
        let advertised = |node| (node % 2 == 0).then_some(PROXY);
        let rewritten = addressed.rewrite(advertised);
        assert_eq!(rewritten[..], crate::framed(&rewritten[4..]));
        let expected = addressed.brokers().filter(|(node, ..)| advertised(*node).is_some()).count();
        let brokers = brokers(api, &rewritten).expect("the rewritten response is well formed");
        assert!(brokers.len() >= expected && brokers.iter().all(|(host, port)| (&**host, *port) == PROXY));
    }
    if let Some(whole) = stream(api, &frame, frame.len()) {
        let in_pieces = stream(api, &frame, usize::from(piece_bytes) + 1).unwrap();
        assert_eq!(whole.as_ref().ok(), in_pieces.as_ref().ok());
        if let Ok(passed) = whole {
            assert_eq!(passed.len(), frame.len());
            // A stream is more lenient than the whole frame's reader, but only where it changes nothing.
            match brokers(api, &passed) {
                Ok(brokers) => assert_eq!(brokers, []),
                Err(_) => assert_eq!(passed, frame),
            }
        }
    }
    match api.key {
        request::PRODUCE => {
            let Ok(response) = ProduceResponse::parse(&frame, api.version) else { return };
            let encoded = response.encode(api.version, 0);
            assert_eq!(ProduceResponse::parse(&encoded, api.version).unwrap().answers, response.answers);
        }
        request::API_VERSIONS => {
            own_requests::metadata_version_offered(&frame, api.version);
            let Ok(capped) = versions::cap(api.version, &frame) else { return };
            assert_eq!(capped.len(), frame.len());
            assert_eq!(versions::cap(api.version, &capped), Ok(capped));
        }
        request::INIT_PRODUCER_ID => drop(InitProducerId::parse_response(&frame, api.version)),
        request::END_TXN => drop(EndTxn::parse_response(&frame, api.version)),
        _ => {}
    }
}

fn brokers(api: Api, frame: &[u8]) -> Result<Vec<(String, u16)>, WireError> {
    let addressed = Addressed::find(api, frame)?;
    Ok(addressed.iter().flat_map(Addressed::brokers).map(|(_, host, port)| (host.to_owned(), port)).collect())
}

/// `None` if the response is not one that is streamed.
fn stream(api: Api, frame: &[u8], piece_bytes: usize) -> Option<Result<Vec<u8>, WireError>> {
    let mut stream = ResponseStream::new(api, frame.len())?;
    Some(frame.chunks(piece_bytes).try_fold(Vec::new(), |mut passed, mut received| {
        let piece = stream.pass(&mut received)?;
        passed.extend(piece.unchanged.iter().chain(piece.ending.iter().flatten()));
        Ok(passed)
    }))
}

fn seed<R: Encodable + HeaderVersion>(key: i16, version: i16, response: &R) -> Vec<u8> {
    let mut seed = vec![key as u8, version as u8, 6];
    ResponseHeader::default().encode(&mut seed, R::header_version(version)).unwrap();
    response.encode(&mut seed, version).unwrap();
    seed
}

pub fn seeds() -> Vec<Vec<u8>> {
    macro_rules! brokers {
        ($kind:ty) => {
            vec![<$kind>::default().with_host(text(BROKER_HOST)).with_port(9092); 2]
        };
    }
    let records = Some(Bytes::from_static(b"records"));
    let produced = kafka::produce_response::TopicProduceResponse::default()
        .with_partition_responses(vec![Default::default()]);
    let produce = kafka::ProduceResponse::default().with_responses(vec![produced]);
    let fetched = kafka::fetch_response::PartitionData::default().with_records(records.clone());
    let fetch = kafka::FetchResponse::default()
        .with_responses(vec![
            kafka::fetch_response::FetchableTopicResponse::default().with_partitions(vec![fetched]),
        ])
        .with_node_endpoints(brokers!(kafka::fetch_response::NodeEndpoint));
    let shared = kafka::share_fetch_response::PartitionData::default().with_records(records);
    let shared =
        kafka::share_fetch_response::ShareFetchableTopicResponse::default().with_partitions(vec![shared]);
    let share_fetch = kafka::ShareFetchResponse::default()
        .with_responses(vec![shared])
        .with_node_endpoints(brokers!(kafka::share_fetch_response::NodeEndpoint));
    let acknowledge = kafka::ShareAcknowledgeResponse::default()
        .with_node_endpoints(brokers!(kafka::share_acknowledge_response::NodeEndpoint));
    let metadata = kafka::MetadataResponse::default().with_brokers(brokers!(MetadataResponseBroker));
    let cluster = kafka::DescribeClusterResponse::default().with_brokers(brokers!(DescribeClusterBroker));
    let coordinator = kafka::FindCoordinatorResponse::default();
    let offers =
        kafka::ApiVersionsResponse::default().with_api_keys(vec![ApiVersion::default().with_max_version(99)]);
    let mut seeds = vec![
        seed(request::FETCH, 17, &fetch),
        seed(request::SHARE_FETCH, 1, &share_fetch),
        seed(request::SHARE_ACKNOWLEDGE, 1, &acknowledge),
        seed(request::DESCRIBE_CLUSTER, 1, &cluster),
        seed(request::FIND_COORDINATOR, 2, &coordinator.clone().with_host(text(BROKER_HOST))),
        seed(request::FIND_COORDINATOR, 4, &coordinator.with_coordinators(brokers!(Coordinator))),
        seed(request::INIT_PRODUCER_ID, 4, &kafka::InitProducerIdResponse::default()),
        seed(request::END_TXN, 5, &kafka::EndTxnResponse::default()),
        seed(request::PRODUCE, 8, &produce),
    ];
    let produce = produce.with_node_endpoints(brokers!(kafka::produce_response::NodeEndpoint));
    seeds.extend([10, 13].map(|version| seed(request::PRODUCE, version, &produce)));
    seeds.extend([0, 8, 13].map(|version| seed(request::METADATA, version, &metadata)));
    seeds.extend([0, 3].map(|version| seed(request::API_VERSIONS, version, &offers)));
    seeds
}
