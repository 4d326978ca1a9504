//! The walkers of Avro and Protobuf against apache-avro and prost-reflect. An input is a value, and then the
//! texts of a schema. Without texts the value is of a fixed schema, which the library judges too.

use std::sync::LazyLock;

use kdedup::rules::value::{Fault, SchemaError, SchemaFile};
use prost_reflect::MessageDescriptor;
use serde_json::Value;

use crate::oracle::{self, PROTO};
use crate::{joined, pieces};

const AVSC: &str = r#"{"type": "record", "name": "shop.Order", "fields": [
    {"name": "id", "type": "string"},
    {"name": "at", "type": {"type": "long", "logicalType": "timestamp-micros"}},
    {"name": "state", "type": {"type": "enum", "name": "State", "symbols": ["NEW", "PAID"]}},
    {"name": "lines", "type": {"type": "array", "items": ["null", "int", "double", "bytes", "Order",
        {"type": "fixed", "name": "Code", "size": 2}, {"type": "map", "values": ["boolean", "float"]}]}}]}"#;

pub fn check_avro(input: &[u8]) {
    static FIXED: LazyLock<(SchemaFile, apache_avro::Schema)> = LazyLock::new(|| {
        (oracle::file(&[("own.avsc", AVSC)], None), apache_avro::Schema::parse_str(AVSC).unwrap())
    });
    if let Some((value, whole)) = walk(input, "own.avsc", &FIXED.0) {
        let expected = oracle::decode_avro(&FIXED.1, value).expect("the library refuses what was read");
        // A key that a map has twice is no identity, and the library keeps the last.
        match whole.len() == serde_json::to_string(&expected).unwrap().replace("\"/", "\"\\/").len() {
            true => oracle::assert_agrees(&FIXED.0, value, &expected, false),
            false => assert_eq!(serde_json::from_str::<Value>(&whole).unwrap(), expected),
        }
    }
}

pub fn check_protobuf(input: &[u8]) {
    static FIXED: LazyLock<(SchemaFile, MessageDescriptor)> = LazyLock::new(|| {
        (oracle::file(&[("own.proto", PROTO)], None), oracle::descriptor(PROTO, "shop.Order"))
    });
    // The library also refuses flaws in what a later occurrence replaces, which the walker does not read.
    if let Some((value, whole)) = walk(input, "own.proto", &FIXED.0)
        && !whole.contains("\\/wire ")
        && let Some(expected) = oracle::decode_protobuf(&FIXED.1, value)
    {
        oracle::assert_agrees(&FIXED.0, value, &expected, true);
    }
}

/// Returns a value of the fixed schema with its canonical form, if it has one.
fn walk<'a>(input: &'a [u8], name: &str, fixed: &SchemaFile) -> Option<(&'a [u8], String)> {
    let mut pieces = pieces(input);
    let value = pieces.next()?;
    let texts: Vec<_> = pieces.map(|text| Some((name, str::from_utf8(text).ok()?))).collect::<Option<_>>()?;
    let file = if texts.is_empty() { fixed.clone() } else { oracle::file(&texts, None) };
    // The whole message is compared, because any other may quote the input.
    assert_ne!(file.compiled().err(), Some(&SchemaError::new("its parser has failed")));
    let whole = oracle::read(&file, "field:", value);
    for identity in ["field:/id", "field:/lines/0/id", "field-except:/at,/lines/1"] {
        let part = oracle::read(&file, identity, value);
        assert!(whole.is_err() || part != Err(Some(Fault::Mismatch)), "{identity}");
    }
    let whole = whole.ok()?;
    (texts.is_empty() && serde_json::from_str::<Value>(&whole).is_ok()).then_some((value, whole))
}

pub fn avro_seeds() -> Vec<Vec<u8>> {
    let value = b"\x04e1\x0a\x02\x0a\0\x02\x54\x08\0\0\0\0\x0aab\x0c\x02\x02k\0\x01\0\0";
    vec![
        joined([value]),
        joined([&value[..], AVSC.as_bytes()]),
        joined(["\x02", "[\"null\",\"shop.Order\"]", AVSC]),
    ]
}

pub fn protobuf_seeds() -> Vec<Vec<u8>> {
    let value = b"\x0a\x02e1\x10\x07\x80\x01\x01\x92\x01\x07\x0a\x01a\x12\x02\x01\x02\xb2\x01\x05\x0a\x01k\x12\0\xd0\x01\0";
    vec![joined([value]), joined([&value[..], PROTO.as_bytes()])]
}
