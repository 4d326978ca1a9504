//! Topics on brokers of any age, by way of requests that all of them have.

use anyhow::{Context, ensure};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::create_topics_request::CreatableTopic;
use kafka_protocol::messages::list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic};
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::produce_response::PartitionProduceResponse;
use kafka_protocol::messages::{
    ApiKey, ApiVersionsRequest, CreateTopicsRequest, DeleteTopicsRequest, ListOffsetsRequest,
    MetadataRequest, MetadataResponse, ProduceRequest,
};

use super::admin::Topic;
use super::raw::{Batch, Connection, produce_request, text};
use super::{process, retry};

/// The newest version of Produce that every broker and disguise in the tests has.
pub const PRODUCE: i16 = 7;
const TIMEOUT_MS: i32 = 120_000;

/// Creates topics of one partition each, all in one request, and waits until they take writes.
pub fn create(bootstrap: &str, names: &[String]) -> Vec<Topic> {
    let wanted = |name: &String| {
        CreatableTopic::default().with_name(text(name)).with_num_partitions(1).with_replication_factor(-1)
    };
    let request = CreateTopicsRequest::default().with_timeout_ms(TIMEOUT_MS);
    let mut broker = first_of(bootstrap);
    // From version 7 the answer has each topic's id.
    let offered = broker.call(0, &ApiVersionsRequest::default()).api_keys;
    let newest = offered.iter().find(|api| api.api_key == ApiKey::CreateTopics as i16).unwrap().max_version;
    let request = request.with_topics(names.iter().map(wanted).collect());
    // With ZooKeeper, a deleted topic's name stays taken for a moment after it has left Metadata.
    let mut created = retry("the names to be free", || {
        let created = broker.call(newest.min(7), &request).topics;
        ensure!(created[0].error_code != ResponseError::TopicAlreadyExists.code(), "{created:?}");
        Ok(created)
    });
    created.sort_by_cached_key(|topic| names.iter().position(|name| name == topic.name.as_str()));
    assert!(created.iter().all(|topic| topic.error_code == 0), "{created:?}");
    let topics: Vec<_> = created
        .iter()
        .map(|topic| Topic { name: topic.name.to_string(), id: topic.topic_id, partitions: 1 })
        .collect();
    for topic in &topics {
        let latest = ListOffsetsPartition::default().with_timestamp(-1);
        let latest = ListOffsetsTopic::default().with_name(text(&topic.name)).with_partitions(vec![latest]);
        let request = ListOffsetsRequest::default().with_replica_id((-1).into()).with_topics(vec![latest]);
        retry("a leader to serve", || {
            let found = leader(bootstrap, topic).try_call(4, &request)?;
            ensure!(found.topics[0].partitions[0].error_code == 0, "{found:?}");
            Ok(())
        });
    }
    topics
}

pub fn delete(bootstrap: &str, topics: &[Topic]) {
    let request = DeleteTopicsRequest::default().with_timeout_ms(TIMEOUT_MS);
    let deleted = first_of(bootstrap)
        .call(5, &request.with_topic_names(topics.iter().map(|topic| text(&topic.name)).collect()));
    assert!(deleted.responses.iter().all(|topic| topic.error_code == 0), "{deleted:?}");
    for (broker, topic) in
        bootstrap.split(',').flat_map(|broker| topics.iter().map(move |topic| (broker, topic)))
    {
        retry("the topic to go", || {
            ensure!(describe(broker, topic)?.topics[0].error_code != 0);
            Ok(())
        });
    }
}

/// A connection to the leader of partition 0. It has sent nothing, not even ApiVersions.
#[track_caller]
pub fn leader(bootstrap: &str, topic: &Topic) -> Connection {
    retry("the leader's address", || {
        let metadata = describe(bootstrap.split(',').next().unwrap(), topic)?;
        let partition = metadata.topics[0].partitions.iter().find(|found| found.partition_index == 0);
        let id = partition.with_context(|| format!("{metadata:?}"))?.leader_id;
        let leader = metadata.brokers.iter().find(|broker| broker.node_id == id).context("no leader")?;
        Connection::try_open(&format!("{}:{}", leader.host, leader.port))
    })
}

/// Writes these keys to partition 0 with acks=all, and requires success.
#[track_caller]
pub fn write(connection: &mut Connection, topic: &Topic, keys: &[&str]) -> PartitionProduceResponse {
    let answer =
        connection.call(PRODUCE, &request(-1, topic, keys)).responses.remove(0).partition_responses.remove(0);
    assert_eq!(answer.error_code, 0, "{answer:?}");
    answer
}

pub fn request(acks: i16, topic: &Topic, keys: &[&str]) -> ProduceRequest {
    produce_request(acks, &[(topic, 0, Batch::keys(keys).encode())])
}

/// A line for each committed record, as kcat reads it straight from the brokers. `format` is kcat's: `%k`, `%T`.
pub fn read(bootstrap: &str, topic: &Topic, format: &str) -> Vec<String> {
    let mut kcat = process::command("kcat");
    kcat.args([
        "-C",
        "-e",
        "-q",
        "-m",
        "120",
        "-X",
        "fetch.wait.max.ms=10",
        "-b",
        bootstrap,
        "-t",
        &topic.name,
    ]);
    process::run(kcat.args(["-f", &format!("{format}\n")])).lines().map(str::to_owned).collect()
}

fn describe(broker: &str, topic: &Topic) -> anyhow::Result<MetadataResponse> {
    let topics = vec![MetadataRequestTopic::default().with_name(Some(text(&topic.name)))];
    let request = MetadataRequest::default().with_topics(Some(topics)).with_allow_auto_topic_creation(false);
    Connection::try_open(broker)?.try_call(4, &request)
}

fn first_of(bootstrap: &str) -> Connection {
    Connection::open(bootstrap.split(',').next().unwrap())
}
