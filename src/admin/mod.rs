//! The HTTP routes and the status page.

pub mod guard;
pub mod status;

pub use guard::Token;

use crate::cluster::Address;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AdminSettings {
    pub address: Address,
    pub token: Option<Token>,
}
