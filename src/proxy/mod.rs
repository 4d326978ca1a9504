//! Listeners, and one client's exchange with one broker.

mod limits;
mod listen;

pub use limits::Limits;
pub use listen::{Listen, ListenError, NoPort, NodeRange};
