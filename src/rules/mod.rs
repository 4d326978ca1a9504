//! Which topics are deduplicated, and what makes two records the same.

mod fingerprint;

pub use fingerprint::Fingerprint;
