//! The Kafka error codes that the proxy acts on.

pub const NONE: i16 = 0;
pub const UNKNOWN_TOPIC_OR_PARTITION: i16 = 3;
pub const LEADER_NOT_AVAILABLE: i16 = 5;
pub const REQUEST_TIMED_OUT: i16 = 7;
pub const COORDINATOR_LOAD_IN_PROGRESS: i16 = 14;
pub const COORDINATOR_NOT_AVAILABLE: i16 = 15;
pub const NOT_COORDINATOR: i16 = 16;
pub const INVALID_TOPIC: i16 = 17;
/// The one Produce error that every client retries.
pub const NOT_ENOUGH_REPLICAS: i16 = 19;
pub const NOT_ENOUGH_REPLICAS_AFTER_APPEND: i16 = 20;
pub const TOPIC_AUTHORIZATION_FAILED: i16 = 29;
pub const OUT_OF_ORDER_SEQUENCE_NUMBER: i16 = 45;
pub const INVALID_PRODUCER_EPOCH: i16 = 47;
pub const INVALID_PRODUCER_ID_MAPPING: i16 = 49;
pub const CONCURRENT_TRANSACTIONS: i16 = 51;
pub const TRANSACTIONAL_ID_AUTHORIZATION_FAILED: i16 = 53;
pub const UNKNOWN_PRODUCER_ID: i16 = 59;
pub const UNKNOWN_TOPIC_ID: i16 = 100;

/// Whether a broker gives this Produce error only before it appends. Any other leaves the write
/// in doubt.
pub fn means_nothing_written(code: i16) -> bool {
    use kafka_protocol::ResponseError as Error;
    matches!(
        Error::try_from_code(code),
        Some(
            Error::CorruptMessage
                | Error::MessageTooLarge
                | Error::InvalidTopicException
                | Error::RecordListTooLarge
                | Error::NotEnoughReplicas
                | Error::InvalidRequiredAcks
                | Error::TopicAuthorizationFailed
                | Error::ClusterAuthorizationFailed
                | Error::InvalidTimestamp
                | Error::UnsupportedForMessageFormat
                | Error::OutOfOrderSequenceNumber
                | Error::InvalidProducerEpoch
                | Error::InvalidTxnState
                | Error::InvalidProducerIdMapping
                | Error::ConcurrentTransactions
                | Error::TransactionalIdAuthorizationFailed
                | Error::UnknownProducerId
                | Error::UnsupportedCompressionType
                | Error::InvalidRecord
                | Error::ProducerFenced
                | Error::TransactionAbortable
        )
    )
}
