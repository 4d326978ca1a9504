//! Makes Kafka look like a broker that says less about itself. `Network` applies it.
//!
//! Only ApiVersions and Metadata change. Writes, reads and rights are still Kafka's.

use kafka_protocol::messages::{ApiKey, MetadataResponse};
use uuid::Uuid;

#[derive(Clone, Copy, Debug)]
pub struct Disguise {
    /// The newest version on offer, for each API that has fewer than Kafka.
    versions: &'static [(ApiKey, i16)],
    has_cluster_id: bool,
    has_topic_ids: bool,
    /// Replaces the authorized operations of every topic.
    operations: Option<i32>,
}

/// What Metadata holds in place of authorized operations that it does not report.
const ABSENT: i32 = i32::MIN;

impl Disguise {
    pub const NONE: Self =
        Self { versions: &[], has_cluster_id: true, has_topic_ids: true, operations: None };

    pub const NO_CLUSTER_ID: Self = Self { has_cluster_id: false, ..Self::NONE };

    /// Like Redpanda before 25.3. Metadata stops short of version 10, which brought topic ids.
    pub const REDPANDA: Self = Self {
        versions: &[
            (ApiKey::Metadata, 8),
            (ApiKey::Produce, 7),
            (ApiKey::Fetch, 11),
            (ApiKey::ListOffsets, 4),
        ],
        ..Self::NONE
    };

    /// Like Event Hubs, if its Metadata stops short of version 8, which brought authorized operations.
    pub const EVENT_HUBS_OLD_METADATA: Self = Self {
        versions: &[
            (ApiKey::Metadata, 5),
            (ApiKey::Produce, 7),
            (ApiKey::Fetch, 11),
            (ApiKey::ListOffsets, 4),
        ],
        ..Self::NONE
    };

    /// Like Event Hubs, if it has the fields for topic ids and authorized operations but leaves them unset.
    pub const EVENT_HUBS_ABSENT_OPERATIONS: Self = Self {
        versions: &[(ApiKey::Produce, 9), (ApiKey::Fetch, 12)],
        has_topic_ids: false,
        operations: Some(ABSENT),
        ..Self::NONE
    };

    /// The same, with a zero that read literally would allow nothing.
    pub const EVENT_HUBS_ZERO_OPERATIONS: Self =
        Self { operations: Some(0), ..Self::EVENT_HUBS_ABSENT_OPERATIONS };

    pub fn newest_version(&self, key: i16) -> i16 {
        self.versions.iter().find(|(api, _)| *api as i16 == key).map_or(i16::MAX, |(_, newest)| *newest)
    }

    pub fn change_metadata(&self, metadata: &mut MetadataResponse) {
        metadata.cluster_id.take_if(|_| !self.has_cluster_id);
        for topic in &mut metadata.topics {
            if !self.has_topic_ids {
                topic.topic_id = Uuid::nil();
            }
            if topic.topic_authorized_operations != ABSENT {
                topic.topic_authorized_operations =
                    self.operations.unwrap_or(topic.topic_authorized_operations);
            }
        }
    }
}
