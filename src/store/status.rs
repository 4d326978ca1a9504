//! What a store says about itself, for metrics and `status`.

use std::time::Duration;

use crate::dedup::trail::Following;
use crate::dedup::{Ledgers, Producer, TopicPartition};

#[derive(Clone, Debug, Default)]
pub struct StoreStatus {
    /// Why changes cannot be saved just now.
    pub failure: Option<String>,
    /// The store could not be asked, so all else is empty or out of date.
    pub is_unknown: bool,
    /// By topic.
    pub windows: Vec<WindowStatus>,
    /// The most recently active first.
    pub renumbered: Vec<RenumberedProducer>,
    pub ledgers: u64,
    pub claims: u64,
    /// Identities that have left a window early since the start.
    pub evicted: u64,
    pub memory_bytes: u64,
    pub disk_bytes: u64,
    /// Those that share the store, each with whether it has been heard from lately.
    pub replicas: Vec<(String, bool)>,
    /// What keeps a change of rules from coming into force.
    pub disagreement: Option<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct WindowStatus {
    pub topic: String,
    pub keys: u64,
    /// The rule's window, or less if eviction has cut into it.
    pub held: Duration,
    pub warming: bool,
    /// `None` if the log is not followed.
    pub following: Option<Following>,
    pub is_behind: bool,
}

/// A producer whose sequences differ from those that the broker has seen. It cannot bypass the
/// proxy until it is restarted.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RenumberedProducer {
    pub producer_id: i64,
    pub client_id: String,
    pub transactional: bool,
    pub partitions: Vec<TopicPartition>,
    pub idle: Duration,
}

impl RenumberedProducer {
    pub fn of<'a>(
        producer_id: i64,
        producer: &Producer,
        ledgers: impl Iterator<Item = (&'a TopicPartition, &'a Ledgers)>,
        idle: Duration,
    ) -> Option<Self> {
        let renumbered = ledgers.filter(|(_, ledgers)| {
            ledgers
                .by_epoch
                .last()
                .is_some_and(|ledger| ledger.epoch >= producer.epoch && ledger.is_renumbered(producer_id))
        });
        let partitions: Vec<_> = renumbered.map(|(partition, _)| partition.clone()).collect();
        (!partitions.is_empty()).then(|| Self {
            producer_id,
            client_id: producer.client_id.as_deref().unwrap_or_default().to_owned(),
            transactional: producer.transaction.is_some(),
            partitions,
            idle,
        })
    }
}
