//! Which topics are deduplicated, and what makes two records the same.

mod error;
mod fingerprint;
mod identifier;
mod identity;
mod pattern;
mod pointer;
mod rule;
mod schema_headers;
#[cfg(test)]
mod stored_tests;
#[cfg(test)]
mod tests;
mod typed;
pub mod value;

pub use error::IdentityError;
pub use fingerprint::Fingerprint;
pub use identifier::{Identified, Identifier};
pub use identity::Identity;
pub use pattern::Pattern;
pub use rule::{Action, Match, Offsets, Rule, Rules, Scope, WindowFrom};
pub use typed::Typed;
