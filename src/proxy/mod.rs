//! Listeners, and one client's exchange with one broker.

pub mod exchange;
mod limits;
mod listen;
pub mod upkeep;

pub use limits::Limits;
pub use listen::{Listen, ListenError, NoPort, NodeRange};
