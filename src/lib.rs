//! kdedup is a Kafka proxy that drops duplicate records before they reach the log.
//!
//! The product is the `kdedup` binary. A module imports only from those listed above it, and the
//! first three know nothing of tokio, sockets or the clock.

// Private, so that unused code is reported, unless the tests' feature opens it below.
#[path = ""]
mod layers {
    pub mod wire;

    pub mod rules;

    pub mod dedup;

    pub mod report;

    pub mod store;

    pub mod cluster;

    pub mod proxy;

    pub mod admin;

    pub mod cli;
}

#[doc(hidden)]
pub use layers::cli::main;
#[cfg(not(feature = "internals"))]
use layers::*;
#[cfg(feature = "internals")]
#[doc(hidden)]
pub use layers::*;
