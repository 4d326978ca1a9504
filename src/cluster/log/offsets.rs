//! Asks about the offsets of many partitions, of any topics, with one request to each leader.

use std::collections::{BTreeMap, HashMap};

use futures_util::future::join_all;
use kafka_protocol::messages::list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic};
use kafka_protocol::messages::offset_for_leader_epoch_request::{
    OffsetForLeaderPartition, OffsetForLeaderTopic,
};
use kafka_protocol::messages::{ListOffsetsRequest, OffsetForLeaderEpochRequest};

use super::access::{Offsets, QUICK_ANSWER, SLOW_ANSWER, topic_name};
use super::{At, Isolation, Log, LogError, Topic};
use crate::cluster::{Address, ClusterError};

/// A topic, and some of its partitions.
pub type Wanted<'a> = (&'a Topic, Vec<i32>);

/// The answers for one topic.
#[derive(Debug, Default)]
pub struct Listed {
    /// A partition that could not be asked is left out, as is one that has no such offset.
    pub offsets: Offsets,
    /// Of the leader that gave each. It is -1 on a cluster that does not tell.
    pub leader_epochs: BTreeMap<i32, i32>,
    /// Why one could not be asked.
    pub error: Option<LogError>,
}

/// For one leader: by each topic's place among those wanted, its partitions and their leader epochs.
type Asked = BTreeMap<usize, BTreeMap<i32, i32>>;
/// A topic's name, a partition, an error code and an offset.
type Answer = (String, i32, i16, i64);

impl Topic {
    pub(super) fn whole(&self) -> Wanted<'_> {
        (self, (0..self.partitions).collect())
    }
}

impl Log {
    /// Asked once. The result is in the order of `wanted`.
    pub(super) async fn list_offsets(&self, wanted: &[Wanted<'_>], at: At) -> Vec<Listed> {
        let (timestamp, isolation) = match at {
            At::Start => (-2, Isolation::Uncommitted),
            At::Timestamp(timestamp) => (timestamp.max(0), Isolation::Uncommitted),
            At::LastStable => (-1, Isolation::Committed),
            At::HighWatermark | At::LeaderEnd => (-1, Isolation::Uncommitted),
        };
        // A "debugging" replica is told where the leader's own copy ends. It needs no further rights.
        let replica_id = if at == At::LeaderEnd { -2 } else { -1 };
        let partition = |(&index, &epoch): (&i32, &i32)| {
            ListOffsetsPartition::default()
                .with_partition_index(index)
                .with_current_leader_epoch(epoch)
                .with_timestamp(timestamp)
        };
        let ask = |address, asked: &Asked| {
            let topics = asked.iter().map(|(&at, partitions)| {
                ListOffsetsTopic::default()
                    .with_name(topic_name(&wanted[at].0.name))
                    .with_partitions(partitions.iter().map(partition).collect())
            });
            let request = ListOffsetsRequest::default()
                .with_replica_id(replica_id.into())
                .with_isolation_level(isolation as i8)
                .with_topics(topics.collect());
            async move {
                let timeout = if timestamp < 0 { QUICK_ANSWER } else { SLOW_ANSWER };
                let mut answers = Vec::new();
                for topic in self.call(Some(address), 2..=7, request, timeout).await?.topics {
                    answers.extend(topic.partitions.iter().map(|found| {
                        (topic.name.to_string(), found.partition_index, found.error_code, found.offset)
                    }));
                }
                Ok(answers)
            }
        };
        ask_leaders(wanted, ask).await
    }

    /// Where an earlier leader epoch ends in each partition's log as it is now (KIP-320).
    pub(super) async fn epoch_ends(
        &self,
        wanted: &[Wanted<'_>],
        earlier_epoch: impl Fn(usize, i32) -> i32,
    ) -> Vec<Listed> {
        let ask = |address, asked: &Asked| {
            let topics = asked.iter().map(|(&at, partitions)| {
                let partitions = partitions.iter().map(|(&index, &epoch)| {
                    OffsetForLeaderPartition::default()
                        .with_partition(index)
                        .with_current_leader_epoch(epoch)
                        .with_leader_epoch(earlier_epoch(at, index))
                });
                OffsetForLeaderTopic::default()
                    .with_topic(topic_name(&wanted[at].0.name))
                    .with_partitions(partitions.collect())
            });
            let request = OffsetForLeaderEpochRequest::default()
                .with_replica_id((-1).into())
                .with_topics(topics.collect());
            async move {
                let mut answers = Vec::new();
                for topic in self.call(Some(address), 3..=4, request, QUICK_ANSWER).await?.topics {
                    answers.extend(topic.partitions.iter().map(|found| {
                        (topic.topic.to_string(), found.partition, found.error_code, found.end_offset)
                    }));
                }
                Ok(answers)
            }
        };
        ask_leaders(wanted, ask).await
    }
}

async fn ask_leaders<F: Future<Output = Result<Vec<Answer>, ClusterError>>>(
    wanted: &[Wanted<'_>],
    ask: impl Fn(Address, &Asked) -> F,
) -> Vec<Listed> {
    let mut listed: Vec<_> = wanted.iter().map(|_| Listed::default()).collect();
    let mut by_leader = HashMap::<Address, Asked>::new();
    for (at, (topic, partitions)) in wanted.iter().enumerate() {
        for &partition in partitions {
            match topic.leader(partition) {
                Ok(leader) => {
                    let asked = by_leader.entry(leader.address).or_default();
                    asked.entry(at).or_default().insert(partition, leader.epoch);
                }
                Err(error) => listed[at].error = Some(error),
            }
        }
    }
    let answers = join_all(by_leader.iter().map(|(address, asked)| ask(address.clone(), asked))).await;
    for (asked, answers) in by_leader.values().zip(answers) {
        let places: HashMap<_, _> = asked.keys().map(|&at| (wanted[at].0.name.as_str(), at)).collect();
        let answers = answers.unwrap_or_else(|error| {
            asked.keys().for_each(|&at| listed[at].error = Some(error.clone().into()));
            Vec::new()
        });
        for (name, partition, error, offset) in answers {
            let Some(&at) = places.get(name.as_str()) else { continue };
            let Some(&epoch) = asked[&at].get(&partition) else { continue };
            match LogError::check(error, &name) {
                Err(error) => listed[at].error = Some(error),
                Ok(()) if offset < 0 => {}
                Ok(()) => {
                    listed[at].offsets.insert(partition, offset);
                    listed[at].leader_epochs.insert(partition, epoch);
                }
            }
        }
    }
    listed
}
