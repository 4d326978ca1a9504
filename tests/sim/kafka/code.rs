//! Error codes beyond those that the proxy names.

pub use kdedup::wire::error_code::*;

pub const UNKNOWN_SERVER_ERROR: i16 = -1;
pub const CORRUPT_MESSAGE: i16 = 2;
pub const NOT_LEADER_OR_FOLLOWER: i16 = 6;
pub const MESSAGE_TOO_LARGE: i16 = 10;
pub const NETWORK_EXCEPTION: i16 = 13;
pub const RECORD_LIST_TOO_LARGE: i16 = 18;
pub const INVALID_TIMESTAMP: i16 = 32;
pub const INVALID_TXN_STATE: i16 = 48;
pub const KAFKA_STORAGE_ERROR: i16 = 56;
pub const INVALID_RECORD: i16 = 87;
pub const PRODUCER_FENCED: i16 = 90;
pub const TRANSACTION_ABORTABLE: i16 = 120;
