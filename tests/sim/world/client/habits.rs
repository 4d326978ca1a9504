//! How the real client libraries differ when a write goes wrong.

use kdedup::wire::codec::Codec;

#[derive(Clone, Copy, Debug)]
pub struct Habits {
    pub library: Library,
    pub produce_version: i16,
    /// Batches in flight for one partition.
    pub in_flight_max: usize,
    pub codec: Codec,
    pub after_failure: AfterFailure,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Library {
    /// Splits a batch that is too large, and retries one batch at a time.
    Java,
    /// Takes a later batch's success as proof of all earlier ones.
    Librdkafka,
    /// Resends the batches behind a failed one, even if they succeeded.
    FranzGo,
    /// Raises its epoch by the number of records that failed.
    Sarama,
    /// Resends a whole request if any partition fails.
    KafkaJs,
    Aiokafka,
}

/// What becomes of the sequences of a batch that is given up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AfterFailure {
    NewEpoch,
    Reuse,
    LeaveGap,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Delivery {
    Plain { acks: i16 },
    Idempotent,
    Transactional,
}

/// Every other producer writes records so old that a broker may expire it at any time.
pub fn backdates(producer_id: i64) -> bool {
    producer_id % 2 == 0
}

impl Habits {
    pub const ALL: &[Self] = &[
        Self::new(Library::Java, 13, 5, Codec::None, AfterFailure::NewEpoch),
        Self::new(Library::Java, 11, 5, Codec::SnappyXerial, AfterFailure::NewEpoch),
        Self::new(Library::Librdkafka, 10, 5, Codec::None, AfterFailure::NewEpoch),
        Self::new(Library::FranzGo, 13, 5, Codec::SnappyRaw, AfterFailure::Reuse),
        Self::new(Library::Sarama, 9, 1, Codec::None, AfterFailure::NewEpoch),
        Self::new(Library::KafkaJs, 7, 1, Codec::None, AfterFailure::Reuse),
        Self::new(Library::Aiokafka, 7, 1, Codec::None, AfterFailure::LeaveGap),
    ];

    const fn new(
        library: Library,
        produce_version: i16,
        in_flight_max: usize,
        codec: Codec,
        after_failure: AfterFailure,
    ) -> Self {
        Self { library, produce_version, in_flight_max, codec, after_failure }
    }

    pub fn transactions_v2(self) -> bool {
        self.produce_version >= 12
    }
}

impl Delivery {
    pub const ALL: &[Self] = &[
        Self::Idempotent,
        Self::Idempotent,
        Self::Idempotent,
        Self::Idempotent,
        Self::Transactional,
        Self::Transactional,
        Self::Transactional,
        Self::Plain { acks: -1 },
        Self::Plain { acks: 1 },
        Self::Plain { acks: 0 },
    ];

    pub fn acks(self) -> i16 {
        if let Self::Plain { acks } = self { acks } else { -1 }
    }

    pub fn is_numbered(self) -> bool {
        !matches!(self, Self::Plain { .. })
    }
}
