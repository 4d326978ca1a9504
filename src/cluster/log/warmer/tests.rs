//! The warmer before a broker that has no topic ids and no cluster id, and whose records have all expired.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use kafka_protocol::error::ResponseError;
use kafka_protocol::messages::api_versions_response::ApiVersion;
use kafka_protocol::messages::list_offsets_response::{
    ListOffsetsPartitionResponse, ListOffsetsTopicResponse,
};
use kafka_protocol::messages::metadata_response::{
    MetadataResponseBroker, MetadataResponsePartition, MetadataResponseTopic,
};
use kafka_protocol::messages::{
    ApiVersionsResponse, ListOffsetsRequest, ListOffsetsResponse, MetadataRequest, MetadataResponse,
    RequestHeader, TopicName,
};
use kafka_protocol::protocol::{Decodable, Encodable, Request};
use parking_lot::Mutex;
use tempfile::TempDir;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::{WarmSettings, Warmer};
use crate::cluster::{Address, Confirmation, Dialer, Upstream};
use crate::dedup::{Catalog as _, TopicId, Window};
use crate::report::Report;
use crate::rules::{Rule, Rules};
use crate::store::{Clock, Store, StoreSettings};

const VERSION: i16 = 4;
/// Less than the minute after which all topics are listed anyway.
const PATIENCE: Duration = Duration::from_secs(45);

/// Where each partition ends.
type Topics = Arc<Mutex<BTreeMap<&'static str, Vec<i64>>>>;

async fn serve(mut socket: TcpStream, topics: Topics) -> anyhow::Result<()> {
    loop {
        let mut request = vec![0; socket.read_u32().await? as usize];
        socket.read_exact(&mut request).await?;
        let answer = answer(request.into(), socket.local_addr()?.port(), &topics.lock())?;
        socket.write_all(&[&(answer.len() as u32).to_be_bytes(), &answer[..]].concat()).await?;
    }
}

fn answer(mut request: Bytes, port: u16, topics: &BTreeMap<&str, Vec<i64>>) -> anyhow::Result<Vec<u8>> {
    let header = RequestHeader::decode(&mut request, 1)?;
    let mut out = header.correlation_id.to_be_bytes().to_vec();
    let unknown = ResponseError::UnknownTopicOrPartition.code();
    match header.request_api_key {
        MetadataRequest::KEY => {
            let names: Vec<_> = match MetadataRequest::decode(&mut request, VERSION)?.topics {
                Some(asked) => asked.into_iter().filter_map(|topic| topic.name).collect(),
                None => topics.keys().map(|name| TopicName(name.to_string().into())).collect(),
            };
            let describe = |name: TopicName| {
                let count = topics.get(name.as_str()).map_or(0, Vec::len) as i32;
                let partition = |index| MetadataResponsePartition::default().with_partition_index(index);
                MetadataResponseTopic::default()
                    .with_name(Some(name))
                    .with_error_code(if count == 0 { unknown } else { 0 })
                    .with_partitions((0..count).map(partition).collect())
            };
            let broker =
                MetadataResponseBroker::default().with_host("127.0.0.1".into()).with_port(port.into());
            MetadataResponse::default()
                .with_brokers(vec![broker])
                .with_topics(names.into_iter().map(describe).collect())
                .encode(&mut out, VERSION)?;
        }
        ListOffsetsRequest::KEY => {
            let asked = ListOffsetsRequest::decode(&mut request, VERSION)?.topics.remove(0);
            let found = asked.partitions.iter().map(|partition| {
                let index = partition.partition_index;
                let found = ListOffsetsPartitionResponse::default().with_partition_index(index);
                match topics.get(asked.name.as_str()).and_then(|ends| ends.get(index as usize)) {
                    Some(&end) => found.with_offset(end),
                    None => found.with_error_code(unknown),
                }
            });
            let topic = ListOffsetsTopicResponse::default()
                .with_name(asked.name.clone())
                .with_partitions(found.collect());
            ListOffsetsResponse::default().with_topics(vec![topic]).encode(&mut out, VERSION)?;
        }
        _ => {
            let offer = |key| ApiVersion::default().with_api_key(key).with_max_version(VERSION);
            let offered = [MetadataRequest::KEY, ListOffsetsRequest::KEY].map(offer);
            ApiVersionsResponse::default().with_api_keys(offered.into()).encode(&mut out, 0)?;
        }
    }
    Ok(out)
}

struct Running {
    topics: Topics,
    store: Store,
    warmer: Arc<Warmer>,
    _parts: (AbortOnDropHandle<()>, TempDir),
}

async fn eventually<T>(mut found: impl AsyncFnMut() -> Option<T>) -> T {
    let looking = async {
        loop {
            match found().await {
                Some(found) => return found,
                None => sleep(Duration::from_millis(5)).await,
            }
        }
    };
    timeout(PATIENCE, looking).await.unwrap()
}

impl Running {
    async fn with_topic(ends: &[i64]) -> Self {
        let topics = Topics::new(BTreeMap::from([("t", ends.to_vec())]).into());
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let bootstrap = vec![Address::new("127.0.0.1", listener.local_addr().unwrap().port())];
        let served = topics.clone();
        tokio::spawn(async move {
            while let Ok((socket, _)) = listener.accept().await {
                tokio::spawn(serve(socket, served.clone()));
            }
        });
        let dir = TempDir::new().unwrap();
        let settings = StoreSettings {
            dir: dir.path().into(),
            memory: 16 << 20,
            disk: None,
            ledgers: 100,
            producer_idle: PATIENCE,
        };
        let rules = Rules::new(vec![Rule { topics: vec!["*".parse().unwrap()], ..Rule::default() }]);
        let store = Store::open(&settings, rules, Clock::start(), Arc::new(Report::new())).await.unwrap();
        let dialer = Dialer::new(Upstream { bootstrap, ..Upstream::default() }).unwrap();
        let settings = WarmSettings { enabled: true, lookback: Duration::ZERO, follow: false };
        let warmer = Warmer::new(dialer.into(), store.clone(), Arc::default(), &settings);
        Self { _parts: (warmer.start().await, dir), topics, store, warmer }
    }

    async fn warm_window(&self, topic: &str) -> Window {
        eventually(async || {
            self.store.window_without_id(topic).await.unwrap().filter(|window| window.backfill.is_none())
        })
        .await
    }

    /// By a check that begins after this call.
    async fn confirm(&self) -> Confirmation {
        sleep(Duration::from_millis(1010)).await;
        let (watch, asked_at) = (self.warmer.topics(), self.store.clock().now());
        eventually(async || {
            Some(watch.confirmation("t", asked_at)).filter(|&answer| answer != Confirmation::Pending)
        })
        .await
    }

    async fn still_has(&self, window: &Window) -> bool {
        self.store.windows().await.unwrap().iter().any(|other| other.id == window.id)
    }
}

#[tokio::test]
async fn a_topic_is_confirmed_with_its_window_only_while_no_partition_has_gone_back() {
    for (ends, is_kept) in
        [(vec![5, 7], true), (vec![9, 7, 0], true), (vec![9, 6], false), (vec![9], false), (vec![], false)]
    {
        let running = Running::with_topic(&[5, 7]).await;
        let window = running.warm_window("t").await;
        running.topics.lock().insert("t", ends.clone());
        let answer = if ends.is_empty() { Confirmation::Impossible } else { Confirmation::Confirmed };
        assert_eq!(running.confirm().await, answer, "{ends:?}");
        assert_eq!(running.still_has(&window).await, is_kept, "{ends:?}");
    }
}

#[tokio::test]
async fn a_low_acknowledgement_empties_the_window_wherever_the_log_ends_by_then() {
    let running = Running::with_topic(&[5]).await;
    let window = running.warm_window("t").await;
    running.warmer.topics().offsets_went_back("t");
    assert_eq!(running.confirm().await, Confirmation::Confirmed);
    assert!(!running.still_has(&window).await);
}

#[tokio::test]
async fn positions_do_not_move_on_with_a_new_topic() {
    let running = Running::with_topic(&[5, 7]).await;
    let window = running.warm_window("t").await;
    running.topics.lock().insert("t", vec![9, 0]);
    running.warmer.renew_without_id("t").await.unwrap();
    assert!(!running.still_has(&window).await);
}

#[tokio::test]
async fn one_new_topic_brings_the_others_their_windows() {
    let running = Running::with_topic(&[0]).await;
    let rule = running.warm_window("t").await.rule;
    running.topics.lock().extend([("written", vec![0]), ("not-yet", vec![3])]);
    running.store.window("written", TopicId::default(), &rule, running.store.clock().now()).await.unwrap();
    assert_eq!(running.warm_window("not-yet").await.positions[&0].offset, 3);
}
