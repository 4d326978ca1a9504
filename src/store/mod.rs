//! Where decisions last: in the state directory, or in Valkey.

mod clock;

pub use clock::Clock;
