//! Kafka's bytes. A client's bytes are only ever read here, with bounds checks and without
//! allocating by a declared count.

#![cfg_attr(not(test), deny(clippy::unwrap_used, clippy::expect_used, clippy::indexing_slicing))]

pub mod addresses;
pub mod batch;
pub mod codec;
pub mod error_code;
pub mod fetch_stream;
mod lz4;
pub mod message_set;
pub mod own_requests;
pub mod produce;
pub mod produce_response;
pub mod read;
pub mod record;
pub mod request;
#[cfg(test)]
mod samples;
pub mod versions;
mod walk;
pub mod write;

/// Bytes that do not follow the protocol. The text never quotes them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum WireError {
    #[error("it ends in the middle of a field")]
    Truncated,
    #[error("{0}")]
    Invalid(&'static str),
    #[error("its records decompress to more than {limit} bytes")]
    TooLarge { limit: usize },
}
