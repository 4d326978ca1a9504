//! Every byte that outlasts the process: in the state directory, and in Valkey.
//!
//! Values are [postcard](https://docs.rs/postcard), which goes by position. So the order of the
//! fields and variants in this folder is the format, and that of the domain's types means nothing.
//! A field that a domain type gains or loses fails to compile here. The way on is then a new
//! format, with the old layout kept in a file like `v1.rs`, and a fixture in the tests.

pub mod directory;
pub mod frames;
mod packed;
mod producers;
pub mod slice;
pub mod v1;
pub mod valkey;
mod windows;

pub use windows::{PackedMark, date_bytes, date_from};

/// The format that is written. All earlier ones are read.
pub const FORMAT: u32 = 2;

/// Stores each domain type as the fields or variants listed here, in this order.
macro_rules! layouts {
    ($($kind:ident $name:ident $body:tt)*) => {$(
        const _: () = {
            type Domain = $name;

            #[derive(serde::Serialize, serde::Deserialize)]
            // The names are not stored. They show in the JSON of `status`.
            #[serde(remote = "Domain", rename_all = "lowercase")]
            $kind Layout $body

            impl serde::Serialize for $name {
                fn serialize<S: serde::Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
                    Layout::serialize(self, out)
                }
            }

            impl<'de> serde::Deserialize<'de> for $name {
                fn deserialize<D: serde::Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
                    Layout::deserialize(input)
                }
            }
        };
    )*};
}

/// Stores each domain type as another, by the two conversions.
macro_rules! stored_as {
    ($($name:ty: $stored:ty = $into:expr, $from:expr;)*) => {$(
        impl serde::Serialize for $name {
            fn serialize<S: serde::Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
                let into: fn(&Self) -> $stored = $into;
                serde::Serialize::serialize(&into(self), out)
            }
        }

        impl<'de> serde::Deserialize<'de> for $name {
            fn deserialize<D: serde::Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
                <$stored as serde::Deserialize>::deserialize(input).map($from)
            }
        }
    )*};
}

use {layouts, stored_as};
