//! The requests that reading takes, sent to the right broker and retried across leader moves.

use std::collections::{BTreeMap, HashMap};
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use kafka_protocol::error::ResponseError;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::fetch_response::PartitionData;
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::metadata_response::MetadataResponseTopic;
use kafka_protocol::messages::{FetchRequest, MetadataRequest, MetadataResponse, TopicName};
use kafka_protocol::protocol::{Request, StrBytes};
use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep};
use uuid::Uuid;

use super::LogError;
use super::connections::{Connections, IDLE_MAX};
use crate::cluster::{Address, ClusterError, Dialer, cluster_id};
use crate::dedup::TopicId;

/// Bounds the connections to each broker, and the responses that are arriving at once.
const FETCHES_MAX: usize = 8;
/// For what a broker has in memory. A frozen broker must not use up a look-up's time.
pub(super) const QUICK_ANSWER: Duration = Duration::from_secs(5);
pub(super) const SLOW_ANSWER: Duration = Duration::from_secs(30);
/// How long a broker may hold a fetch that has nothing to return yet. Kafka 3.7 gives up on a read
/// from tiered storage after this. Only offsets that exist are fetched, so no other read waits.
const FETCH_WAIT_MS: i32 = 10_000;

/// An offset for each partition.
pub type Offsets = BTreeMap<i32, i64>;

pub struct Log {
    connections: Arc<Connections>,
    /// How long one request is retried.
    patience: Duration,
    is_in_haste: bool,
    fetches: Semaphore,
}

pub struct Listing {
    pub cluster_id: Option<String>,
    /// Every topic that the proxy may describe.
    pub topics: Vec<Arc<Topic>>,
}

/// One incarnation of a topic: reading fails if it is deleted and created again.
#[derive(Debug)]
pub struct Topic {
    pub name: String,
    /// Zero on a cluster that has no topic ids.
    pub id: TopicId,
    pub partitions: i32,
    leaders: Mutex<HashMap<i32, Leader>>,
    /// The leader epochs of the partitions that had no leader when it was described.
    pub(super) unled: HashMap<i32, i32>,
}

#[derive(Clone, Debug)]
pub(super) struct Leader {
    pub address: Address,
    /// Sent with each request, so that a deposed leader does not answer from its stale log.
    pub epoch: i32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum At {
    Start,
    /// The first record with this timestamp or a later one. Partitions that have none are left out.
    Timestamp(i64),
    /// Where the oldest open transaction starts, or else the high watermark.
    LastStable,
    HighWatermark,
    /// The end of what the leader has, replicated or not.
    LeaderEnd,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Isolation {
    Uncommitted = 0,
    Committed = 1,
}

impl Log {
    pub fn new(dialer: Arc<Dialer>, patience: Duration) -> Self {
        let fetches = Semaphore::new(FETCHES_MAX);
        Self { connections: Arc::new(Connections::new(dialer)), patience, is_in_haste: false, fetches }
    }

    /// The same log for one caller, whom a broker that is slower than usual does not hold up.
    pub(super) fn in_haste(&self) -> Self {
        let (connections, fetches) = (self.connections.clone(), Semaphore::new(FETCHES_MAX));
        Self { connections, patience: Duration::ZERO, is_in_haste: true, fetches }
    }

    /// It is asked for once, so that a wrong address fails fast.
    pub async fn listing(&self) -> Result<Listing, LogError> {
        let metadata = self.metadata(None).await?;
        let described = metadata.topics.iter().filter(|topic| topic.error_code == 0);
        let topics = described.map(|topic| Arc::new(Topic::new(topic, &metadata))).collect();
        Ok(Listing { cluster_id: cluster_id(&metadata).map(str::to_owned), topics })
    }

    /// A broker tells this without a login.
    pub(super) async fn predates_topic_ids(&self) -> bool {
        self.connections.dialer.bootstrap().await.is_ok_and(|client| client.predates_topic_ids())
    }

    /// Asked once, as `listing` is. It never creates the topic.
    pub async fn topic(&self, name: &str) -> Result<Arc<Topic>, LogError> {
        self.topics(&[name]).await?.remove(0)
    }

    /// In the order of `names`.
    pub(super) async fn topics(&self, names: &[&str]) -> Result<Vec<Result<Arc<Topic>, LogError>>, LogError> {
        let metadata = self.metadata(Some(names)).await?;
        let named = metadata.topics.iter().filter_map(|topic| Some((topic.name.as_ref()?.as_str(), topic)));
        let named: HashMap<_, _> = named.collect();
        let describe = |&name: &&str| {
            let exists = |topic: &&&MetadataResponseTopic| {
                topic.error_code != ResponseError::UnknownTopicOrPartition.code()
            };
            let topic = named.get(name).filter(exists).ok_or_else(|| LogError::Missing(name.to_owned()))?;
            LogError::check(topic.error_code, name)?;
            Ok(Arc::new(Topic::new(topic, &metadata)))
        };
        Ok(names.iter().map(describe).collect())
    }

    pub(super) async fn same_topic(&self, name: &str, id: TopicId) -> Result<Arc<Topic>, LogError> {
        self.topic(name).await?.if_same(id)
    }

    /// As `same_topic`, but patient.
    pub(super) async fn await_topic(&self, name: &str, id: TopicId) -> Result<Arc<Topic>, LogError> {
        let unknown = Topic {
            name: name.to_owned(),
            id,
            partitions: 0,
            leaders: Mutex::default(),
            unled: HashMap::new(),
        };
        self.retrying(&unknown, || self.same_topic(name, id)).await
    }

    /// One request to each leader.
    pub async fn offsets(&self, topic: &Topic, at: At) -> Result<Offsets, LogError> {
        let partitions: Vec<_> = (0..topic.partitions).collect();
        self.retrying(topic, || self.try_offsets(topic, &partitions, at)).await
    }

    pub async fn offset(&self, topic: &Topic, partition: i32, at: At) -> Result<Option<i64>, LogError> {
        let partitions = [partition];
        Ok(self.retrying(topic, || self.try_offsets(topic, &partitions, at)).await?.remove(&partition))
    }

    /// Fetches about `bytes`, and at least one batch. An offset out of range is left to the caller.
    pub(super) async fn try_fetch(
        &self,
        topic: &Topic,
        partition: i32,
        offset: i64,
        isolation: Isolation,
        bytes: i32,
    ) -> Result<PartitionData, LogError> {
        let _turn = self.fetches.acquire().await;
        let leader = topic.leader(partition)?;
        let wanted = FetchPartition::default()
            .with_partition(partition)
            .with_current_leader_epoch(leader.epoch)
            .with_fetch_offset(offset)
            .with_partition_max_bytes(bytes);
        let wanted = FetchTopic::default()
            .with_topic(topic_name(&topic.name))
            .with_topic_id(Uuid::from_bytes(topic.id))
            .with_partitions(vec![wanted]);
        let request = FetchRequest::default()
            .with_max_wait_ms(FETCH_WAIT_MS)
            .with_min_bytes(1)
            .with_max_bytes(bytes)
            .with_isolation_level(isolation as i8)
            .with_topics(vec![wanted]);
        // From version 13 on a topic is named by its id.
        let versions = if topic.id == TopicId::default() { 4..=12 } else { 4..=17 };
        let response = self.call(Some(leader.address), versions, request, SLOW_ANSWER).await?;
        LogError::check(response.error_code, &topic.name)?;
        let fetched = response.responses.into_iter().flat_map(|topic| topic.partitions).next();
        // A client over its quota is answered with nothing, and told how long to wait.
        if response.throttle_time_ms > 0 {
            sleep(Duration::from_millis(response.throttle_time_ms.unsigned_abs().into()).min(IDLE_MAX)).await;
        }
        let fetched = fetched.unwrap_or_default();
        if fetched.error_code != ResponseError::OffsetOutOfRange.code() {
            LogError::check(fetched.error_code, &topic.name)?;
        }
        Ok(fetched)
    }

    /// Tries until the outcome is final or patience runs out, looking the leaders up in between.
    pub(super) async fn retrying<T, F: Future<Output = Result<T, LogError>>>(
        &self,
        topic: &Topic,
        attempt: impl Fn() -> F,
    ) -> Result<T, LogError> {
        let mut failing_since = None;
        let mut pause = Duration::from_millis(10);
        loop {
            match attempt().await {
                Err(error) if error.is_passing() => {
                    if failing_since.get_or_insert_with(Instant::now).elapsed() >= self.patience {
                        return Err(error);
                    }
                    tracing::debug!(%error, "retrying a read of the log");
                }
                outcome => return outcome,
            }
            sleep(pause).await;
            pause = (pause * 2).min(Duration::from_secs(1));
            match self.same_topic(&topic.name, topic.id).await {
                Ok(fresh) => *topic.leaders.lock() = std::mem::take(&mut fresh.leaders.lock()),
                Err(error) if error.is_passing() => {}
                Err(error) => return Err(error),
            }
        }
    }

    async fn try_offsets(&self, topic: &Topic, partitions: &[i32], at: At) -> Result<Offsets, LogError> {
        let listed = self.list_offsets(&[(topic, partitions.to_vec())], at).await.remove(0);
        let missing = partitions.iter().find(|partition| !listed.offsets.contains_key(partition));
        match (listed.error, missing) {
            (Some(error), _) => Err(error),
            (None, Some(&partition)) if !matches!(at, At::Timestamp(_)) => Err(topic.no_leader(partition)),
            (None, _) => Ok(listed.offsets),
        }
    }

    async fn metadata(&self, names: Option<&[&str]>) -> Result<MetadataResponse, ClusterError> {
        let topic = |name: &&str| MetadataRequestTopic::default().with_name(Some(topic_name(name)));
        let topics = names.map(|names| names.iter().map(topic).collect());
        let request = MetadataRequest::default().with_topics(topics).with_allow_auto_topic_creation(false);
        self.call(None, 4..=12, request, if names.is_some() { QUICK_ANSWER } else { SLOW_ANSWER }).await
    }

    pub(super) async fn call<R: Request<Response: Send> + Send + Sync + 'static>(
        &self,
        broker: Option<Address>,
        versions: RangeInclusive<i16>,
        request: R,
        timeout: Duration,
    ) -> Result<R::Response, ClusterError> {
        match self.is_in_haste {
            true => self.connections.call_in_haste(broker, versions, request, timeout).await,
            false => self.connections.call(broker, versions, &request, timeout).await,
        }
    }
}

impl Topic {
    fn new(topic: &MetadataResponseTopic, metadata: &MetadataResponse) -> Self {
        let leaders = topic.partitions.iter().filter_map(|partition| {
            let broker = metadata.brokers.iter().find(|broker| broker.node_id == partition.leader_id)?;
            let address = Address::new(broker.host.as_str(), u16::try_from(broker.port).ok()?);
            Some((partition.partition_index, Leader { address, epoch: partition.leader_epoch }))
        });
        let unled = topic.partitions.iter().filter(|partition| partition.leader_id.0 < 0);
        Self {
            unled: unled.map(|partition| (partition.partition_index, partition.leader_epoch)).collect(),
            name: topic.name.as_ref().map(|name| name.to_string()).unwrap_or_default(),
            id: topic.topic_id.into_bytes(),
            partitions: topic.partitions.len() as i32,
            leaders: Mutex::new(leaders.collect()),
        }
    }

    /// Fails if the name has come to mean another topic.
    pub(super) fn if_same(self: Arc<Self>, id: TopicId) -> Result<Arc<Self>, LogError> {
        if self.id == id { Ok(self) } else { Err(LogError::Replaced(self.name.clone())) }
    }

    pub(super) fn leader(&self, partition: i32) -> Result<Leader, LogError> {
        self.leaders.lock().get(&partition).cloned().ok_or_else(|| self.no_leader(partition))
    }

    fn no_leader(&self, partition: i32) -> LogError {
        LogError::NoLeader { topic: self.name.clone(), partition }
    }
}

pub(super) fn topic_name(name: &str) -> TopicName {
    TopicName(StrBytes::from_string(name.to_owned()))
}
