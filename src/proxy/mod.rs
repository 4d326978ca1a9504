//! Listeners, and one client's exchange with one broker.

mod accept;
mod balancer;
mod bind;
mod budget;
mod connection;
pub mod exchange;
mod failure;
mod limits;
mod listen;
mod relay;
mod routes;
mod server;
mod trim;
pub mod upkeep;

pub use limits::Limits;
pub use listen::Listen;
pub use server::Proxy;
