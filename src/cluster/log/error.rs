//! Why the log could not be read, and whether trying again can help.

use kafka_protocol::error::ResponseError;

use crate::cluster::{ClusterError, RegistryError};
use crate::dedup::StoreError;

#[derive(Clone, Debug, thiserror::Error)]
pub enum LogError {
    #[error(transparent)]
    Cluster(#[from] ClusterError),
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error(transparent)]
    Registry(#[from] RegistryError),
    #[error("not allowed to read topic {0:?}; grant Read and Describe on it")]
    Denied(String),
    #[error("topic {0:?} does not exist")]
    Missing(String),
    #[error("topic {0:?} was deleted and created again")]
    Replaced(String),
    #[error("partition {partition} of topic {topic:?} has no leader")]
    NoLeader { topic: String, partition: i32 },
    #[error("partition {partition} of topic {topic:?} was truncated below offset {offset}")]
    Truncated { topic: String, partition: i32, offset: i64 },
    #[error("partition {partition} of topic {topic:?} yields nothing at offset {offset}, before its end")]
    Stalled { topic: String, partition: i32, offset: i64 },
    #[error("topic {0:?} has records that are not yet replicated, which may raise floors")]
    Unreplicated(String),
    #[error("the broker answered {error} for topic {topic:?}")]
    Broker { topic: String, error: ResponseError },
}

impl LogError {
    pub(super) fn check(code: i16, topic: &str) -> Result<(), Self> {
        match ResponseError::try_from_code(code) {
            None => Ok(()),
            Some(ResponseError::TopicAuthorizationFailed) => Err(Self::Denied(topic.to_owned())),
            Some(error) => Err(Self::Broker { topic: topic.to_owned(), error }),
        }
    }

    /// Only a change of settings or ACLs will help.
    pub fn is_lack_of_access(&self) -> bool {
        use ClusterError::{Login, WantsLogin, WantsTls};
        matches!(self, Self::Denied(_) | Self::Cluster(WantsLogin { .. } | Login { .. } | WantsTls { .. }))
    }

    /// The kind of thing that a leader move or a broker's restart causes.
    pub(super) fn is_passing(&self) -> bool {
        match self {
            Self::Cluster(_) => !self.is_lack_of_access(),
            Self::NoLeader { .. } | Self::Stalled { .. } | Self::Unreplicated(_) => true,
            Self::Broker { error, .. } => error.is_retriable(),
            Self::Store(_)
            | Self::Registry(_)
            | Self::Denied(_)
            | Self::Missing(_)
            | Self::Replaced(_)
            | Self::Truncated { .. } => false,
        }
    }
}
