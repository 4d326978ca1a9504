//! Why a duplicate may have passed, and why a batch was refused. The names are metric labels.

use strum::{IntoStaticStr, VariantArray};

use crate::rules::value::Fault;

/// A way in which a duplicate can pass. Each is counted in records, as an upper bound.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, IntoStaticStr, VariantArray)]
#[strum(serialize_all = "snake_case")]
pub enum Unsure {
    /// The outcome of a write never became known, so its identities were let go.
    InDoubt,
    /// The twin is in another producer's open transaction.
    OpenTransaction,
    /// The twin was still in flight when a request that cannot be refused had waited long enough.
    TwinInFlight,
    /// Too few replicas were in sync, so only the leader is known to hold the record.
    UnderReplicated,
    /// The broker did not say whether the client may write the topic, or which topic it is.
    Unverified,
    /// The batch's records could not be read, or exceed a limit.
    Unreadable,
    /// The producer's sequences were unknown, so it went on under a new id or untouched.
    UnknownProducer,
    /// A retry had to repeat its first decision, although a twin had been written since.
    #[strum(serialize = "replayed")]
    Retried,
    /// Its key has been deleted or set back since the twin, so a drop could leave the key wrong.
    BelowFloor,
    /// The identity left the window early, at the memory limit.
    Evicted,
    /// The window was still being restored or read from the log.
    Warming,
    /// The shared store could not be reached.
    StoreAway,
    /// The record's schema was not known yet, and the registry did not give it in time.
    RegistryAway,
    /// The registry does not have the record's schema, or none is set.
    UnknownSchema,
    UnusableSchema,
    /// The value is not what its schema describes, or exceeds a limit.
    SchemaMismatch,
    /// This replica was told to stop enforcing a rule that is still in force.
    Braked,
}

impl From<Fault> for Unsure {
    fn from(fault: Fault) -> Self {
        match fault {
            Fault::Awaited | Fault::RegistryAway => Self::RegistryAway,
            Fault::NoRegistry | Fault::UnknownSchema => Self::UnknownSchema,
            Fault::UnusableSchema => Self::UnusableSchema,
            Fault::Mismatch => Self::SchemaMismatch,
        }
    }
}

/// Why the proxy told a producer to retry a batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, IntoStaticStr, VariantArray)]
#[strum(serialize_all = "snake_case")]
pub enum Refusal {
    TwinInFlight,
    /// An earlier batch of the same producer and partition is not acknowledged.
    EarlierBatch,
    /// The broker did not issue a new producer id in time.
    NoProducerId,
    /// No longer a reason: such a batch goes to the broker. Its label is kept for what reads it.
    Unverified,
    /// The decision could not be saved.
    Store,
}

/// Counts of records for which a duplicate may pass.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Doubts(pub Vec<(Unsure, u32)>);

impl Doubts {
    pub fn add(&mut self, reason: Unsure, records: u32) {
        match self.0.iter_mut().find(|(other, _)| *other == reason) {
            Some((_, count)) => *count += records,
            None if records > 0 => self.0.push((reason, records)),
            None => {}
        }
    }
}
