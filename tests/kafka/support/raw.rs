//! A client that sends exactly what a test tells it to.

use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::ensure;
use bytes::Bytes;
use kafka_protocol::messages::list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic};
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use kafka_protocol::messages::produce_response::PartitionProduceResponse;
use kafka_protocol::messages::{
    BrokerId, FindCoordinatorRequest, InitProducerIdRequest, ListOffsetsRequest, MetadataRequest,
    MetadataResponse, ProduceRequest, RequestHeader, ResponseHeader,
};
use kafka_protocol::protocol::{Decodable, Encodable, HeaderVersion, Request, StrBytes};
pub use kdedup::wire::batch::Numbering;
pub use kdedup::wire::codec::Codec;

use super::admin::Topic;
use super::{PATIENCE, retry};

pub struct Connection {
    pub stream: TcpStream,
    pub client_id: String,
    last_correlation_id: i32,
}

#[derive(Clone, Copy)]
pub enum Coordinator {
    Group,
    Transaction,
}

/// A request that awaits its response.
pub struct Sent<R> {
    correlation_id: i32,
    version: i16,
    request: std::marker::PhantomData<R>,
}

impl Connection {
    #[track_caller]
    pub fn open(address: &str) -> Self {
        retry(address, || Self::try_open(address))
    }

    pub fn try_open(address: &str) -> anyhow::Result<Self> {
        let stream = TcpStream::connect(address)?;
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(PATIENCE))?;
        stream.set_write_timeout(Some(PATIENCE))?;
        Ok(Self { stream, client_id: "raw".into(), last_correlation_id: 0 })
    }

    /// Finds a partition's leader by way of `bootstrap`, as a client does.
    #[track_caller]
    pub fn to_leader(bootstrap: &str, topic: &Topic, partition: i32) -> Self {
        retry("the leader's address", || {
            let first = bootstrap.split(',').next().unwrap();
            let metadata = Self::try_open(first)?.metadata(&[&topic.name])?;
            let found = metadata.topics[0].partitions.iter().find(|found| found.partition_index == partition);
            let leader =
                metadata.brokers.iter().find(|broker| Some(broker.node_id) == found.map(|p| p.leader_id));
            let leader = leader.ok_or_else(|| anyhow::anyhow!("{metadata:?}"))?;
            Self::try_open(&format!("{}:{}", leader.host, leader.port))
        })
    }

    #[track_caller]
    pub fn to_coordinator(bootstrap: &str, kind: Coordinator, key: &str) -> Self {
        let request = FindCoordinatorRequest::default().with_key_type(kind as i8).with_key(text(key));
        retry("the coordinator's address", || {
            let found = Self::try_open(bootstrap.split(',').next().unwrap())?.try_call(3, &request)?;
            ensure!(found.error_code == 0, "{found:?}");
            Self::try_open(&format!("{}:{}", found.host, found.port))
        })
    }

    #[track_caller]
    pub fn call<R: Request>(&mut self, version: i16, request: &R) -> R::Response {
        self.try_call(version, request).unwrap()
    }

    pub fn try_call<R: Request>(&mut self, version: i16, request: &R) -> anyhow::Result<R::Response> {
        let sent = self.send(version, request)?;
        self.receive(sent)
    }

    pub fn send<R: Request>(&mut self, version: i16, request: &R) -> anyhow::Result<Sent<R>> {
        let frame = self.frame(version, request);
        self.stream.write_all(&frame)?;
        Ok(Sent { correlation_id: self.last_correlation_id, version, request: std::marker::PhantomData })
    }

    /// Fails unless the next response is the one to `sent`, and is well formed to its last byte.
    pub fn receive<R: Request>(&mut self, sent: Sent<R>) -> anyhow::Result<R::Response> {
        let mut body = Bytes::from(read_frame(&mut self.stream)?).slice(4..);
        let header = ResponseHeader::decode(&mut body, R::Response::header_version(sent.version))?;
        ensure!(header.correlation_id == sent.correlation_id, "a response is out of order: {header:?}");
        let response = R::Response::decode(&mut body, sent.version)?;
        ensure!(body.is_empty(), "{} bytes follow the response", body.len());
        Ok(response)
    }

    /// The bytes that `send` would write, length included.
    pub fn frame<R: Request>(&mut self, version: i16, request: &R) -> Vec<u8> {
        self.last_correlation_id += 1;
        let header = RequestHeader::default()
            .with_request_api_key(R::KEY)
            .with_request_api_version(version)
            .with_correlation_id(self.last_correlation_id)
            .with_client_id(Some(text(&self.client_id)));
        let mut frame = vec![0; 4];
        header.encode(&mut frame, R::header_version(version)).unwrap();
        request.encode(&mut frame, version).unwrap();
        let len = frame.len() as u32 - 4;
        frame[..4].copy_from_slice(&len.to_be_bytes());
        frame
    }

    /// Fails unless the peer closes the connection without sending anything more.
    #[track_caller]
    pub fn assert_closed(&mut self) {
        match self.stream.read(&mut [0]) {
            Ok(0) => {}
            Err(error) if error.kind() == ErrorKind::ConnectionReset => {}
            other => panic!("the connection is still open: {other:?}"),
        }
    }

    /// Fails if the peer sends anything in the next half second.
    #[track_caller]
    pub fn assert_silent(&self) {
        self.stream.set_read_timeout(Some(Duration::from_millis(500))).unwrap();
        assert_eq!(self.stream.peek(&mut [0]).map_err(|error| error.kind()), Err(ErrorKind::WouldBlock));
        self.stream.set_read_timeout(Some(PATIENCE)).unwrap();
    }

    /// Writes one batch with acks=all.
    #[track_caller]
    pub fn produce(&mut self, topic: &Topic, partition: i32, batch: &Batch) -> PartitionProduceResponse {
        let request = produce_request(-1, &[(topic, partition, batch.encode())]);
        self.call(9, &request).responses.remove(0).partition_responses.remove(0)
    }

    /// The numbering of a new idempotent producer's first batch.
    pub fn init_producer(&mut self) -> Numbering {
        self.init_producer_with(&InitProducerIdRequest::default().with_transactional_id(None))
    }

    pub fn init_producer_with(&mut self, request: &InitProducerIdRequest) -> Numbering {
        retry("a producer id", || match self.call(4, request) {
            given if given.error_code != 0 => Err(given),
            given => {
                Ok(Numbering { producer_id: given.producer_id.0, epoch: given.producer_epoch, sequence: 0 })
            }
        })
    }

    pub fn metadata(&mut self, topics: &[&str]) -> anyhow::Result<MetadataResponse> {
        let topics = topics.iter().map(|name| MetadataRequestTopic::default().with_name(Some(text(name))));
        let request = MetadataRequest::default().with_topics(Some(topics.collect()));
        self.try_call(12, &request.with_allow_auto_topic_creation(false))
    }

    /// The end of this broker's copy of a partition, replicated or not.
    pub fn log_end(&mut self, topic: &Topic, partition: i32) -> anyhow::Result<i64> {
        const DEBUGGING_REPLICA: BrokerId = BrokerId(-2);
        let latest = ListOffsetsPartition::default().with_partition_index(partition).with_timestamp(-1);
        let latest = ListOffsetsTopic::default().with_name(text(&topic.name)).with_partitions(vec![latest]);
        let request =
            ListOffsetsRequest::default().with_replica_id(DEBUGGING_REPLICA).with_topics(vec![latest]);
        let found = self.try_call(6, &request)?.topics.remove(0).partitions.remove(0);
        ensure!(found.error_code == 0, "{found:?}");
        Ok(found.offset)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Record {
    pub key: Option<Vec<u8>>,
    pub value: Option<Vec<u8>>,
    pub headers: Vec<(String, Option<Vec<u8>>)>,
}

impl Record {
    pub fn new(key: impl AsRef<[u8]>, value: impl AsRef<[u8]>) -> Self {
        Self { value: Some(value.as_ref().into()), ..Self::tombstone(key) }
    }

    pub fn tombstone(key: impl AsRef<[u8]>) -> Self {
        Self { key: Some(key.as_ref().into()), ..Self::default() }
    }

    pub fn keyless(value: impl AsRef<[u8]>) -> Self {
        Self { value: Some(value.as_ref().into()), ..Self::default() }
    }

    pub fn header(mut self, name: &str, value: impl AsRef<[u8]>) -> Self {
        self.headers.push((name.into(), Some(value.as_ref().into())));
        self
    }
}

#[derive(Clone, Debug)]
pub struct Batch {
    pub records: Vec<Record>,
    pub codec: Codec,
    pub numbering: Numbering,
    pub transactional: bool,
    pub timestamp: i64,
}

impl Batch {
    pub fn of(records: impl IntoIterator<Item = Record>) -> Self {
        let records = records.into_iter().collect();
        Self {
            records,
            codec: Codec::None,
            numbering: Numbering::NONE,
            transactional: false,
            timestamp: now_ms(),
        }
    }

    pub fn keys(keys: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Self {
        Self::of(keys.into_iter().map(|key| Record::new(key, "value")))
    }

    pub fn numbered(self, producer: Numbering, sequence: i32) -> Self {
        Self { numbering: Numbering { sequence, ..producer }, ..self }
    }

    pub fn encode(&self) -> Vec<u8> {
        let mut plain = Vec::new();
        for (index, record) in (0..).zip(&self.records) {
            let headers: Vec<_> =
                record.headers.iter().map(|(name, value)| (name.as_bytes(), value.as_deref())).collect();
            kdedup::wire::record::encode(
                index,
                record.key.as_deref(),
                record.value.as_deref(),
                &headers,
                &mut plain,
            );
        }
        let count = self.records.len() as i32;
        kdedup::wire::batch::encode(
            &plain,
            count,
            self.codec,
            self.numbering,
            self.transactional,
            self.timestamp,
        )
        .unwrap()
    }
}

/// A request that suits every version. Neighbouring batches of one topic share an entry.
pub fn produce_request(acks: i16, batches: &[(&Topic, i32, Vec<u8>)]) -> ProduceRequest {
    let topics = batches.chunk_by(|a, b| a.0.name == b.0.name).map(|batches| {
        let partitions = batches.iter().map(|(_, index, batch)| {
            PartitionProduceData::default().with_index(*index).with_records(Some(batch.clone().into()))
        });
        let topic = batches[0].0;
        let entry = TopicProduceData::default().with_name(text(&topic.name)).with_topic_id(topic.id);
        entry.with_partition_data(partitions.collect())
    });
    ProduceRequest::default().with_acks(acks).with_timeout_ms(60_000).with_topic_data(topics.collect())
}

/// Asks for all of partition 0, in any version.
pub fn fetch_request(topic: &Topic, max_wait_ms: i32) -> kafka_protocol::messages::FetchRequest {
    use kafka_protocol::messages::fetch_request::{FetchPartition, FetchRequest, FetchTopic};
    let partition = FetchPartition::default().with_partition_max_bytes(i32::MAX);
    let topic = FetchTopic::default().with_topic(text(&topic.name)).with_topic_id(topic.id);
    let request = FetchRequest::default().with_min_bytes(1).with_max_wait_ms(max_wait_ms);
    request.with_topics(vec![topic.with_partitions(vec![partition])])
}

/// One frame, length included.
pub fn read_frame(stream: &mut impl Read) -> std::io::Result<Vec<u8>> {
    let mut prefix = [0; 4];
    stream.read_exact(&mut prefix)?;
    let len = u32::from_be_bytes(prefix).into();
    let mut frame = prefix.to_vec();
    if (stream.take(len).read_to_end(&mut frame)? as u64) < len {
        return Err(ErrorKind::UnexpectedEof.into());
    }
    Ok(frame)
}

/// Any of kafka-protocol's string types.
pub fn text<T: From<StrBytes>>(text: &str) -> T {
    StrBytes::from_string(text.to_owned()).into()
}

pub fn now_ms() -> i64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_millis() as i64
}
