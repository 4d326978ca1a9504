//! kdedup is a Kafka proxy that drops duplicate records before they reach the log.
//!
//! The product is the `kdedup` binary. A module imports only from those listed above it, and the
//! first three know nothing of tokio, sockets or the clock.

#[cfg(feature = "internals")]
#[doc(hidden)]
pub mod wire;
#[cfg(not(feature = "internals"))]
mod wire;

#[cfg(feature = "internals")]
#[doc(hidden)]
pub mod rules;
#[cfg(not(feature = "internals"))]
mod rules;

#[cfg(feature = "internals")]
#[doc(hidden)]
pub mod dedup;
#[cfg(not(feature = "internals"))]
mod dedup;

#[cfg(feature = "internals")]
#[doc(hidden)]
pub mod report;
#[cfg(not(feature = "internals"))]
mod report;

#[cfg(feature = "internals")]
#[doc(hidden)]
pub mod store;
#[cfg(not(feature = "internals"))]
mod store;

#[cfg(feature = "internals")]
#[doc(hidden)]
pub mod cluster;
#[cfg(not(feature = "internals"))]
mod cluster;

#[cfg(feature = "internals")]
#[doc(hidden)]
pub mod proxy;
#[cfg(not(feature = "internals"))]
mod proxy;

#[cfg(feature = "internals")]
#[doc(hidden)]
pub mod admin;
#[cfg(not(feature = "internals"))]
mod admin;

#[cfg(feature = "internals")]
#[doc(hidden)]
pub mod cli;
#[cfg(not(feature = "internals"))]
mod cli;

#[doc(hidden)]
pub use cli::main;
