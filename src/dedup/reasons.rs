//! Why a duplicate may have passed, and why a batch was refused. The names are metric labels.

macro_rules! labels {
    ($(#[$doc:meta])* $name:ident { $($(#[$variant_doc:meta])* $variant:ident = $label:literal,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum $name { $($(#[$variant_doc])* $variant,)* }

        impl $name {
            /// In the order of `self as usize`.
            pub const ALL: &[Self] = &[$(Self::$variant,)*];

            pub fn label(self) -> &'static str {
                match self { $(Self::$variant => $label,)* }
            }
        }
    };
}

pub(crate) use labels;

labels! {
    /// A way in which a duplicate can pass. Each is counted in records, as an upper bound.
    Unsure {
        /// The outcome of a write never became known, so its identities were let go.
        InDoubt = "in_doubt",
        /// The twin is in another producer's open transaction.
        OpenTransaction = "open_transaction",
        /// The twin was still in flight when a request that cannot be refused had waited long enough.
        TwinInFlight = "twin_in_flight",
        /// Too few replicas were in sync, so only the leader is known to hold the record.
        UnderReplicated = "under_replicated",
        /// The broker did not say whether the client may write the topic, or which topic it is.
        Unverified = "unverified",
        /// The batch's records could not be read, or exceed a limit.
        Unreadable = "unreadable",
        /// The producer's sequences were unknown, so it went on under a new id or untouched.
        UnknownProducer = "unknown_producer",
        /// A retry had to repeat its first decision, although a twin had been written since.
        Replayed = "replayed",
        /// Its key has been deleted or set back since the twin, so a drop could leave the key wrong.
        BelowFloor = "below_floor",
        /// The identity left the window early, at the memory limit.
        Evicted = "evicted",
        /// The window was still being restored or read from the log.
        Warming = "warming",
        /// The shared store could not be reached.
        StoreAway = "store_away",
    }
}

labels! {
    /// Why the proxy told a producer to retry a batch.
    Refusal {
        TwinInFlight = "twin_in_flight",
        /// An earlier batch of the same producer and partition is not acknowledged.
        EarlierBatch = "earlier_batch",
        /// The broker did not issue a new producer id in time.
        NoProducerId = "no_producer_id",
        /// Only the proxy can answer the batch, and the broker did not say that the client may write.
        Unverified = "unverified",
        /// The decision could not be saved.
        Store = "store",
    }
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
