//! Prefixes and headers, with a registry that has each schema at hand.

use std::sync::Arc;

use kdedup::rules::Rule;
use kdedup::rules::value::{Document, Fault, Format, NoRegistry, Registry, Schema, SchemaName};

use crate::as_text;
use crate::oracle::read_by;
use crate::protobuf::{number, sized};

const AVRO: &str = r#"{"type": "record", "name": "R", "fields": [{"name": "id", "type": "string"}]}"#;
const PROTO: &str = "syntax = 'proto3'; package p;
    message First { string id = 1; }
    message Second { message A { string id = 3; } map<int32, int32> m = 9; message B { string id = 4; }
                     message C { string id = 5; } string id = 2; }";

type Headers<'a> = &'a [(&'a str, &'a [u8])];

/// Schema 1 is Avro, 2 is Protobuf and 3 and 4 are JSON, by any kind of name.
struct Numbered;

impl Registry for Numbered {
    fn schema(&self, name: SchemaName) -> Result<Arc<Schema>, Fault> {
        let (format, text) = match name.to_string().chars().last() {
            Some('1') => (Format::Avro, AVRO),
            Some('2') => (Format::Protobuf, PROTO),
            Some('3' | '4') => (Format::Json, ""),
            _ => return Err(Fault::UnknownSchema),
        };
        Ok(Schema::compile(format, &[Document { name: "s".into(), text: text.into() }]).unwrap().into())
    }
}

fn shown(registry: &dyn Registry, identity: &str, headers: Headers, parts: &[&[u8]]) -> String {
    let rule = Rule { identity: identity.parse().unwrap(), ..Rule::default() };
    let headers: Vec<_> = headers.iter().map(|&(name, value)| (name.as_bytes(), Some(value))).collect();
    as_text(read_by(&rule, registry, &parts.concat(), &headers))
}

#[test]
fn every_way_of_naming_a_schema_gives_the_same_identity() {
    let (avro, json, first, second) = (b"\x04e1", br#"{"id":"e1"}"#, &sized(1, "e1"), &sized(2, "e1"));
    let guid = |last: u8, indexes: &[u8]| [&[1; 16][..], &[last], indexes].concat();
    let ([one, two], named) = ([1u64, 2].map(u64::to_be_bytes), b"\x08\x0a\x06Second");
    let (confluent, global, content) =
        ("__value_schema_id", "apicurio.value.globalId", "apicurio.value.contentId");
    let forms: [(Headers, &[&[u8]]); 18] = [
        (&[], &[json]),
        (&[], &[b"\0\0\0\0\x03", json]),
        (&[("other", b"x")], &[b"\0\0\0\0\x01", avro]),
        (&[], &[&guid(1, &[]), avro]),
        (&[], &[b"\0", &one, avro]),
        (&[(confluent, &guid(1, &[]))], &[avro]),
        (&[(confluent, b"\0\0\0\0\x01")], &[avro]),
        (&[(global, &two), (global, &one), ("apicurio.value.encoding", b"BINARY")], &[avro]),
        (&[(content, &one)], &[avro]),
        (&[(content, &one), ("apicurio.value.encoding", b"JSON")], &[json]),
        (&[], &[b"\0\0\0\0\x02\0", first]),
        (&[], &[b"\0\0\0\0\x02\x02\x02", second]),
        (&[], &[b"\0\0\0\0\x02\x04\x02\0", &sized(3, "e1")]),
        (&[], &[b"\0\0\0\0\x02\x04\x02\x06", &sized(5, "e1")]),
        (&[(confluent, &guid(2, &[2, 2]))], &[second]),
        (&[], &[b"\0", &two, named, second]),
        (&[(global, &two), ("apicurio.protobuf.type", b"Second")], &[second]),
        (&[(content, &two), ("apicurio.protobuf.type", b"Second")], &[named, second]),
    ];
    for (headers, parts) in forms {
        assert_eq!(shown(&Numbered, "field:/id", headers, parts), r#""e1""#, "{headers:?} {parts:?}");
    }
}

#[test]
fn what_is_unclear_has_no_identity_and_a_cause() {
    let (one, avro) = (&1u64.to_be_bytes(), b"\x04e1");
    let forms: [(Headers, &[&[u8]], &str); 9] = [
        (&[], &[b"\0\0\0\0\x09", avro], "UnknownSchema"),
        (&[], &[b"\0\0\0\0\x01", avro, b"more"], "Mismatch"),
        (&[], &[b"\0\0\0\0\x03", avro], "Mismatch"),
        (&[], &[b"\0\0\0\0\x02\x02\x0e", &sized(1, "e1")], "Mismatch"),
        // Message B if a map's entry type takes an index, and C if not.
        (&[], &[b"\0\0\0\0\x02\x04\x02\x04", &sized(4, "e1"), &sized(5, "e2")], "Mismatch"),
        (&[("apicurio.value.globalId", b"1")], &[avro], "Mismatch"),
        (&[("apicurio.value.globalId", one), ("apicurio.value.contentId", one)], &[avro], "Mismatch"),
        (&[], &[b"\0\0\0\0\x02\0", &number(7, 1)], "-"),
        (&[], &[avro], "-"),
    ];
    for (headers, parts, expected) in forms {
        assert_eq!(shown(&Numbered, "field:/id", headers, parts), expected, "{headers:?} {parts:?}");
    }
    assert_eq!(shown(&NoRegistry, "field:/id", &[], &[b"\0\0\0\0\x01", avro]), "NoRegistry");
    assert_eq!(shown(&NoRegistry, "field:/id", &[], &[b"\0\0\0\0\x03{\"id\":1}"]), "1");
}

#[test]
fn whole_values_differ_by_their_type_or_in_json_by_their_schema() {
    let rest = |headers: Headers, parts: &[&[u8]]| shown(&Numbered, "field-except:/at", headers, parts);
    assert_eq!(
        rest(&[], &[b"\0\0\0\0\x01\x02a"]),
        rest(&[], &[b"\0\0\0\0\x0b\x02a"]),
        "both ids have one type"
    );
    assert_ne!(
        rest(&[], &[b"\0\0\0\0\x02\0", &sized(1, "a")]),
        rest(&[], &[b"\0\0\0\0\x02\x02\x02", &sized(2, "a")])
    );
    let json = br#"{"id":1}"#;
    assert_eq!(rest(&[], &[b"\0\0\0\0\x03", json]), r#"{"id":1} \x00\x00\x00\x00\x03"#);
    let by_header = |id: &[u8]| rest(&[("__value_schema_id", id)], &[json]);
    assert_ne!(by_header(b"\0\0\0\0\x03"), by_header(b"\0\0\0\0\x04"));
}
