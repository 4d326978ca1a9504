//! The decisions: which records to drop, and which sequence numbers the broker sees.

mod reasons;
mod time;

pub(crate) use reasons::labels;
pub use reasons::{Refusal, Unsure};
pub use time::Time;
