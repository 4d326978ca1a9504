//! Why a broker could not be used.

use std::time::Duration;

use super::Address;

/// Each message is complete: none has a source to be printed after it.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ClusterError {
    #[error("cannot reach {address}: {cause}")]
    Unreachable { address: Address, cause: String },
    #[error("TLS with {address} failed: {cause}")]
    Tls { address: Address, cause: String },
    #[error("{address} answered with TLS; set upstream.tls")]
    WantsTls { address: Address },
    #[error("{address} wants a SASL login; set upstream.sasl")]
    WantsLogin { address: Address },
    #[error("login at {address} failed: {cause}")]
    Login { address: Address, cause: String },
    #[error("there is no token to log in with: {0}")]
    NoToken(String),
    #[error("lost the connection to {address}: {cause}")]
    Lost { address: Address, cause: String },
    #[error("{address} did not answer in {waited:?}")]
    TimedOut { address: Address, waited: Duration },
    #[error("cannot talk Kafka with {address}: {cause}")]
    Protocol { address: Address, cause: String },
}

impl ClusterError {
    /// Of several brokers' errors, one from a broker that was reached says more.
    pub fn most_telling(errors: Vec<Self>) -> Self {
        errors.into_iter().min_by_key(|error| matches!(error, Self::Unreachable { .. })).unwrap_or_else(
            || Self::Unreachable { address: Address::new("", 0), cause: "no broker is known".to_owned() },
        )
    }
}
