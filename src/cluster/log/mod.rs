//! Reading the log with the proxy's own credentials: for `scan`, to warm the window and keep it
//! whole, and to learn what became of a write in doubt. It joins no group and commits no offset.

mod absorb;
mod access;
mod connections;
mod dating;
mod error;
mod fill;
mod first_copy;
pub mod follow;
mod look_up;
mod offsets;
mod page;
mod progress;
mod reader;
mod sieve;
mod source;
mod warmer;

pub use access::{At, Isolation, Log, Topic};
pub use error::LogError;
pub use fill::Fill;
pub use look_up::{Found, look_up};
pub use page::{Logged, Marker, Page, Unreadable};
pub use progress::{Meter, Progress};
pub use reader::Reader;
pub use source::{Seen, Sifted, Source, positions};
pub use warmer::{WarmSettings, Warmer};

/// What `check` and `run` say when they cannot, before the cause.
pub const NEEDS_THE_LOG: &str = "this cluster has no topic ids, so duplicates are dropped or tagged only where the proxy \
                                 can read a topic's offsets, and it cannot";

/// A task's result. Its panic becomes the caller's.
pub async fn joined<T>(task: impl Future<Output = Result<T, tokio::task::JoinError>>) -> T {
    match task.await.map_err(tokio::task::JoinError::try_into_panic) {
        Ok(result) => result,
        Err(Ok(panic)) => std::panic::resume_unwind(panic),
        // The runtime is shutting down, and the caller is about to be dropped too.
        Err(Err(_)) => std::future::pending().await,
    }
}
