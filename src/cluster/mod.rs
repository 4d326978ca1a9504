//! Talking to brokers and the schema registry: where they are, TLS, and reading the log.

mod address;
mod bearer;
mod client;
mod connect;
mod dial;
mod directory;
mod error;
pub mod log;
mod registry;
mod sasl;
mod stream;
pub mod tls;
mod topics;
mod web;

pub use address::Address;
pub use bearer::{Bearer, TokenSource};
pub use client::{Client, cluster_id};
pub use dial::{Dialer, Upstream};
pub use directory::Directory;
pub use error::ClusterError;
pub use registry::{
    Api, RegistryError, RegistryLogin, RegistrySettings, RegistryUrl, SCHEMA_WAIT, SchemaRegistry,
};
pub use sasl::{Mechanism, Password, Sasl};
pub use stream::{Stream, tune};
pub use topics::{Check, Confirmation, TopicWatch};
