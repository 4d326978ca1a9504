//! Fingerprints are a stored format. If one changes, windows on disk and in Valkey no longer match it.

use super::tests::{Field, identify_with};
use super::value::NoRegistry;
use super::*;

const SCHEMAS: [(&[u8], Field); 3] = [
    (b"__key_schema_id", Some(b"\x01key")),
    (b"__value_schema_id", Some(b"\x01value")),
    (b"apicurio.value.globalId", Some(b"\0\0\0\0\0\0\0\x07")),
];

/// The identity and the key of one record that has a schema prefix and a header.
fn fingerprints(identity: &str, matching: Match, scope: Scope, more: &[(&[u8], Field)]) -> [String; 2] {
    let rule = Rule { identity: identity.parse().unwrap(), matching, scope, ..Rule::default() };
    let value = b"\0\0\0\0\x09{\"id\": \"e1\", \"at\": 5, \"n\": [1.0, null]}";
    let headers = [&[(&b"id"[..], Some(&b"h1"[..]))], more].concat();
    let mut identifier = Identifier::new(&rule, &NoRegistry, 3, 0x0123_4567_89ab_cdef);
    let found = identify_with(&mut identifier, Some(b"k1"), Some(value), &headers);
    [found.identity, found.key].map(|fingerprint| fingerprint.unwrap().to_string())
}

/// As the first release made them.
const UNDER_ANY: &[(&str, Scope, &str)] = &[
    ("key", Scope::Topic, "182750b1675ce07e7db68d4d"),
    ("key", Scope::Partition, "d8f90bae482b2830d11c3a2d"),
    ("value", Scope::Topic, "ea6a57baf615106ba54606c6"),
    ("value", Scope::Partition, "2ab40ca5d962d82509ecb1a6"),
    ("header:id", Scope::Topic, "593c3ad3c0d30763a6a95a93"),
    ("header:id", Scope::Partition, "99e261ccefa4cf2d0a03edf3"),
    ("json:/id", Scope::Topic, "d0c55f65bc1208a5f49c75b1"),
    ("json:/id", Scope::Partition, "101b047a9365c0eb5836c2d1"),
    ("json:", Scope::Topic, "fc5d5e53903953ba8f04ac49"),
    ("json:", Scope::Partition, "3c83054cbf4e9bf423ae1b29"),
    ("json-except:/at", Scope::Topic, "6edd10e2c793b79adbf1ab66"),
    ("json-except:/at", Scope::Partition, "ae034bfde8e47fd4775b1c06"),
    ("key+header:id+json:/id", Scope::Topic, "1ab8c84361075882e31a462f"),
    ("key+header:id+json:/id", Scope::Partition, "da66935c4e7090cc4fb0f14f"),
];

/// Under `any`. tests/fields pins the text that is hashed for each type of Avro and Protobuf.
const FIELDS: &[(&str, Scope, &str)] = &[
    ("field:/id", Scope::Topic, "d0c55f65bc1208a5f49c75b1"),
    ("field-except:/at", Scope::Topic, "721730731da08a4a4cb64033"),
];

/// The same records under `latest`.
const UNDER_LATEST: &[(&str, Scope, &str)] = &[
    ("key", Scope::Topic, "182750b1675ce07e7db68d4d"),
    ("key", Scope::Partition, "d8f90bae482b2830d11c3a2d"),
    ("value", Scope::Topic, "39e0f02f99b66224340e3a34"),
    ("value", Scope::Partition, "8c8e8c25305e408deeb1b33a"),
    ("header:id", Scope::Topic, "18d2d8c1bbe65b33b84ace2e"),
    ("json:/id", Scope::Topic, "4e765beedcb3b94a1a18d1f7"),
    ("json:", Scope::Topic, "4aea5d15c7b11414e96e2136"),
    ("json-except:/at", Scope::Topic, "c3f73ef2242d36c43b5a7c7d"),
    ("key+header:id+json:/id", Scope::Topic, "c2fc76de4bd1ee8c91267007"),
];

/// Under `any`, with `SCHEMAS` too.
const WITH_SCHEMA_HEADERS: &[(&str, Scope, &str)] = &[
    ("key", Scope::Topic, "af210de387d84e8a7ef5a5c8"),
    ("key", Scope::Partition, "6fff56fca8af86c4d25f12a8"),
    ("value", Scope::Topic, "e93d78af439878f8cb7b237a"),
    ("value", Scope::Partition, "29e323b06cefb0b667d1941a"),
    ("header:id", Scope::Topic, "593c3ad3c0d30763a6a95a93"),
    ("json:/id", Scope::Topic, "d0c55f65bc1208a5f49c75b1"),
    ("json:", Scope::Topic, "ff0a714625b43b29e13989f5"),
    ("json-except:/at", Scope::Topic, "6d8a3ff7721edf09b5cc8eda"),
    ("key+header:id+json:/id", Scope::Topic, "adbe95118183f676e0596eaa"),
];

/// The same under both kinds of match, and with any headers.
const KEYS: &[(&str, Scope, &str)] = &[
    ("key", Scope::Topic, "734229ee01308f110fe9fb7c"),
    ("key", Scope::Partition, "b39c72f12e47475fa3434c1c"),
    ("value", Scope::Topic, "734229ee0828881b0fe9fb7c"),
    ("value", Scope::Partition, "b39c72f1275f4055a3434c1c"),
    ("json:/id", Scope::Topic, "734229ee0828881b0fe9fb7c"),
];

#[test]
fn identities_keep_their_fingerprints() {
    for (pinned, matching, headers) in [
        (UNDER_ANY, Match::Any, &[][..]),
        (FIELDS, Match::Any, &[]),
        (UNDER_LATEST, Match::Latest, &[]),
        (WITH_SCHEMA_HEADERS, Match::Any, &SCHEMAS),
    ] {
        for &(identity, scope, expected) in pinned {
            let [found, _] = fingerprints(identity, matching, scope, headers);
            assert_eq!(found, expected, "{identity}, {scope:?}, {matching:?}");
        }
    }
}

#[test]
fn keys_keep_their_fingerprints() {
    for &(identity, scope, expected) in KEYS {
        for (matching, headers) in [(Match::Any, &[][..]), (Match::Latest, &[]), (Match::Any, &SCHEMAS)] {
            let [_, found] = fingerprints(identity, matching, scope, headers);
            assert_eq!(found, expected, "{identity}, {scope:?}, {matching:?}");
        }
    }
}
