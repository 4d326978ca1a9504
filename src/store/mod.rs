//! Where decisions last: in the state directory, or in Valkey.

mod clock;
pub mod embedded;
pub mod format;
mod handle;
pub mod memory;
mod status;
pub mod valkey;

use std::path::PathBuf;
use std::time::Duration;

pub use clock::Clock;
pub use format::directory::Broker;
pub use handle::{Store, joined};
pub use status::{RenumberedProducer, StoreStatus, WindowStatus};

use crate::dedup::StoreError;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StoreSettings {
    pub dir: PathBuf,
    /// The windows' limit, in bytes.
    pub memory: usize,
    /// The limit of what is kept on disk when memory is full. Without one, it is evicted.
    pub disk: Option<u64>,
    pub ledgers: usize,
    pub producer_idle: Duration,
}

#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    #[error("another kdedup is using the state directory {path:?}; give each its own with --state-dir")]
    Locked { path: PathBuf },
    #[error("cannot use {path:?} for state: {source}")]
    Directory { path: PathBuf, source: std::io::Error },
    #[error("cannot read {path:?}: {damage}. Run the newer kdedup, or choose another --state-dir")]
    Format { path: PathBuf, damage: format::frames::Damage },
    #[error(transparent)]
    Store(StoreError),
}
