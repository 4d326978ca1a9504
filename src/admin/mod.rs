//! The HTTP routes and the status page.

mod accept;
mod exposition;
mod gather;
mod guard;
mod history;
mod identity;
mod metrics;
mod reasons;
mod routes;
mod service;
mod start;
pub mod status;

pub use guard::Token;
pub use service::{Admin, AdminSettings};
