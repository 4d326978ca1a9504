//! Stores a list of hashes as one run of bytes. Varints would make them longer, and slower.

use std::fmt;

use serde::de::{Error, Visitor};
use serde::{Deserializer, Serializer};

pub fn serialize<S: Serializer>(hashes: &[u64], serializer: S) -> Result<S::Ok, S::Error> {
    if cfg!(target_endian = "little") {
        return serializer.serialize_bytes(bytemuck::cast_slice(hashes));
    }
    serializer.serialize_bytes(&hashes.iter().flat_map(|hash| hash.to_le_bytes()).collect::<Vec<_>>())
}

pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<u64>, D::Error> {
    struct Hashes;

    impl Visitor<'_> for Hashes {
        type Value = Vec<u64>;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("eight bytes for each hash")
        }

        fn visit_bytes<E: Error>(self, bytes: &[u8]) -> Result<Vec<u64>, E> {
            match bytes.as_chunks() {
                (hashes, []) => Ok(hashes.iter().copied().map(u64::from_le_bytes).collect()),
                _ => Err(E::invalid_length(bytes.len(), &self)),
            }
        }
    }

    deserializer.deserialize_bytes(Hashes)
}
