//! Topics and their leaders, managed straight on the brokers.

use anyhow::{Context, ensure};
use kafka_protocol::messages::alter_partition_reassignments_request::{
    ReassignablePartition, ReassignableTopic,
};
use kafka_protocol::messages::create_topics_request::{
    CreatableReplicaAssignment, CreatableTopic, CreatableTopicConfig,
};
use kafka_protocol::messages::elect_leaders_request::TopicPartitions;
use kafka_protocol::messages::incremental_alter_configs_request::{AlterConfigsResource, AlterableConfig};
use kafka_protocol::messages::metadata_response::MetadataResponsePartition;
use kafka_protocol::messages::{
    AlterPartitionReassignmentsRequest, BrokerId, CreateTopicsRequest, DeleteTopicsRequest,
    ElectLeadersRequest, IncrementalAlterConfigsRequest,
};
use uuid::Uuid;

use super::cluster::Cluster;
use super::raw::{Connection, text};
use super::{retry, unique};

const TIMEOUT_MS: i32 = 60_000;

#[derive(Clone, Debug)]
pub struct Topic {
    pub name: String,
    pub id: Uuid,
    pub partitions: i32,
}

impl Cluster {
    /// A new topic with a unique name. Partition P starts out led by node 1 + P % nodes.
    pub fn topic(&self, prefix: &str, partitions: i32) -> Topic {
        self.create_topic(&unique(prefix), partitions, &[])
    }

    /// Returns once every broker knows the topic and every leader serves it.
    pub fn create_topic(&self, name: &str, partitions: i32, configs: &[(&str, &str)]) -> Topic {
        let nodes = *self.node_ids().end();
        let replicas = |partition| (0..self.replicas()).map(|rank| 1 + (partition + rank) % nodes).collect();
        self.create_assigned(name, partitions, replicas, configs)
    }

    /// One partition, led by the first of these nodes.
    pub fn create_topic_on(&self, name: &str, nodes: &[i32], configs: &[(&str, &str)]) -> Topic {
        self.create_assigned(name, 1, |_| nodes.to_vec(), configs)
    }

    fn create_assigned(
        &self,
        name: &str,
        partitions: i32,
        replicas: impl Fn(i32) -> Vec<i32>,
        configs: &[(&str, &str)],
    ) -> Topic {
        let assignment = |partition| {
            let replicas = replicas(partition).into_iter().map(BrokerId);
            CreatableReplicaAssignment::default()
                .with_partition_index(partition)
                .with_broker_ids(replicas.collect())
        };
        let config = |&(name, value)| {
            CreatableTopicConfig::default().with_name(text(name)).with_value(Some(text(value)))
        };
        let wanted = CreatableTopic::default()
            .with_name(text(name))
            .with_num_partitions(-1)
            .with_replication_factor(-1)
            .with_assignments((0..partitions).map(assignment).collect())
            .with_configs(configs.iter().map(config).collect());
        let request = CreateTopicsRequest::default().with_timeout_ms(TIMEOUT_MS).with_topics(vec![wanted]);
        let created = self.any_broker().call(7, &request).topics.remove(0);
        assert_eq!(created.error_code, 0, "{created:?}");
        let topic = Topic { name: name.into(), id: created.topic_id, partitions };
        self.wait_for_partitions(&topic, |partition| partition.leader_id.0 > 0);
        topic
    }

    pub fn delete_topic(&self, topic: &Topic) {
        let request = DeleteTopicsRequest::default()
            .with_timeout_ms(TIMEOUT_MS)
            .with_topic_names(vec![text(&topic.name)]);
        assert_eq!(self.any_broker().call(5, &request).responses[0].error_code, 0);
        for node in self.live_nodes() {
            retry("the topic to go", || {
                ensure!(self.connect(node)?.metadata(&[&topic.name])?.topics[0].error_code != 0);
                Ok(())
            });
        }
    }

    /// Brokers apply the change a moment after this returns.
    pub fn configure_group(&self, group: &str, name: &str, value: &str) {
        const GROUP: i8 = 32;
        let resource = AlterConfigsResource::default()
            .with_resource_type(GROUP)
            .with_resource_name(text(group))
            .with_configs(vec![
                AlterableConfig::default().with_name(text(name)).with_value(Some(text(value))),
            ]);
        let request = IncrementalAlterConfigsRequest::default().with_resources(vec![resource]);
        let response = self.any_broker().call(1, &request);
        assert_eq!(response.responses[0].error_code, 0, "{response:?}");
    }

    pub fn leader(&self, topic: &Topic, partition: i32) -> i32 {
        retry("a leader", || self.try_leader(topic, partition))
    }

    pub fn try_leader(&self, topic: &Topic, partition: i32) -> anyhow::Result<i32> {
        let leader = describe(&mut self.any_broker(), topic, partition)?.leader_id.0;
        ensure!(self.live_nodes().contains(&leader), "the leader is {leader}");
        Ok(leader)
    }

    /// Hands a partition to another of its replicas, and returns that node.
    pub fn move_leader(&self, topic: &Topic, partition: i32) -> i32 {
        assert!(self.replicas() > 1, "a single node has nowhere to move a leader");
        let old = self.leader(topic, partition);
        retry("the leader to move", || {
            let mut broker = self.any_broker();
            let now = describe(&mut broker, topic, partition)?;
            if now.leader_id.0 != old && now.leader_id.0 > 0 {
                return Ok(now.leader_id.0);
            }
            let next =
                *now.isr_nodes.iter().find(|node| node.0 != old).context("no other replica is in sync")?;
            let mut replicas = now.replica_nodes;
            replicas.sort_by_key(|&node| node != next);
            let order = ReassignablePartition::default()
                .with_partition_index(partition)
                .with_replicas(Some(replicas));
            let order =
                ReassignableTopic::default().with_name(text(&topic.name)).with_partitions(vec![order]);
            broker.try_call(0, &AlterPartitionReassignmentsRequest::default().with_topics(vec![order]))?;
            let which =
                TopicPartitions::default().with_topic(text(&topic.name)).with_partitions(vec![partition]);
            let elected = broker
                .try_call(2, &ElectLeadersRequest::default().with_topic_partitions(Some(vec![which])))?;
            anyhow::bail!("node {old} still leads after {elected:?}")
        })
    }

    /// Waits until each partition has exactly this many replicas in sync.
    pub fn wait_for_in_sync(&self, topic: &Topic, replicas: usize) {
        self.wait_for_partitions(topic, |partition| partition.isr_nodes.len() == replicas);
    }

    fn wait_for_partitions(&self, topic: &Topic, wanted: impl Fn(&MetadataResponsePartition) -> bool) {
        for node in self.live_nodes() {
            retry("the partitions to settle", || {
                let mut broker = self.connect(node)?;
                for partition in 0..topic.partitions {
                    let now = describe(&mut broker, topic, partition)?;
                    ensure!(wanted(&now), "{now:?}");
                    if now.leader_id.0 == node {
                        broker.log_end(topic, partition)?;
                    }
                }
                Ok(())
            });
        }
    }

    fn any_broker(&self) -> Connection {
        retry("a broker", || self.connect(fastrand::choice(self.live_nodes()).context("none is live")?))
    }
}

fn describe(
    broker: &mut Connection,
    topic: &Topic,
    partition: i32,
) -> anyhow::Result<MetadataResponsePartition> {
    let found = broker.metadata(&[&topic.name])?.topics.remove(0);
    ensure!(found.topic_id == topic.id, "{found:?}");
    found.partitions.into_iter().find(|found| found.partition_index == partition).context("no such partition")
}
