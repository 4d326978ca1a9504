use base64::Engine;
use fastrand::Rng;
use kdedup::rules::value::SchemaFile;
use prost::Message;
use prost::encoding::encode_varint;
use prost_reflect::{Kind, MessageDescriptor};

use crate::oracle::{self, PROTO, assert_agrees, decode_protobuf, descriptor};
use crate::shown;

fn file(text: &str) -> SchemaFile {
    oracle::file(&[("own.proto", text)], None)
}

fn varint(number: u64) -> Vec<u8> {
    let mut bytes = Vec::new();
    encode_varint(number, &mut bytes);
    bytes
}

pub fn number(field: u32, value: u64) -> Vec<u8> {
    [varint(u64::from(field) << 3), varint(value)].concat()
}

pub fn sized(field: u32, bytes: impl AsRef<[u8]>) -> Vec<u8> {
    [varint(u64::from(field) << 3 | 2), varint(bytes.as_ref().len() as u64), bytes.as_ref().into()].concat()
}

/// Fields in any order and any number of times, packed or not, with defaults written out.
fn random_message(rng: &mut Rng, message: &MessageDescriptor, depth: u8) -> Vec<u8> {
    let mut bytes = Vec::new();
    for _ in 0..rng.usize(..=message.fields().len() * usize::from(depth.min(2))) {
        let field = rng.choice(message.fields()).unwrap();
        let scalar = |rng: &mut Rng| match (
            field.kind(),
            rng.choice([0, 1, 2, 1 << 31, 1 << 32, u64::MAX]).unwrap(),
        ) {
            (Kind::Float | Kind::Fixed32 | Kind::Sfixed32, bits) => (5, (bits as u32).to_le_bytes().into()),
            (Kind::Double | Kind::Fixed64 | Kind::Sfixed64, bits) => (1, bits.to_le_bytes().into()),
            (_, bits) => (0, varint(bits)),
        };
        bytes.extend(match field.kind() {
            Kind::Message(inner) => sized(field.number(), random_message(rng, &inner, depth - 1)),
            Kind::String | Kind::Bytes => sized(field.number(), rng.choice(["", "a", "b", "é\"\n"]).unwrap()),
            _ if field.is_list() && rng.bool() => {
                sized(field.number(), Vec::from_iter((0..rng.u8(..3)).flat_map(|_| scalar(rng).1)))
            }
            _ => {
                let (wire_type, value) = scalar(rng);
                [varint(u64::from(field.number()) << 3 | wire_type), value].concat()
            }
        });
    }
    bytes
}

#[test]
fn random_messages_read_as_prost_reflect_reads_them() {
    let (rng, message) = (&mut Rng::with_seed(1), descriptor(PROTO, "shop.Order"));
    let registered = base64::prelude::BASE64_STANDARD
        .encode(message.parent_file().file_descriptor_proto().encode_to_vec());
    for file in [file(PROTO), file(&registered)] {
        for _ in 0..60 {
            let value = random_message(rng, &message, 2);
            assert_agrees(&file, &value, &decode_protobuf(&message, &value).unwrap(), true);
        }
    }
}

#[test]
fn a_default_is_no_identity_but_an_element_that_is_zero_is_one() {
    let order = file(PROTO);
    for (identity, value, expected) in [
        ("field:/id", vec![], "-"),
        ("field:/id", [sized(1, "a"), sized(1, "")].concat(), "-"),
        ("field:/i32", number(2, 0), "-"),
        ("field:/i32", number(2, 1 << 32), "-"),
        ("field:/state", number(16, 0), "-"),
        ("field:/points", number(26, 0), "-"),
        ("field:/first", sized(17, ""), "-"),
        ("field:/card", [sized(24, "visa"), number(26, 5)].concat(), "-"),
        ("field-except:/id", [sized(1, "a"), number(2, 0)].concat(), "-"),
        ("field-except:/id", number(26, 0), r#"{"\/":"shop.Order","points":0}"#),
        ("field:/codes/0", sized(20, [0; 4]), "0"),
        ("field:/at/seconds", sized(3000, number(1, 9)), "9"),
    ] {
        assert_eq!(shown(&order, identity, &value), expected, "{identity}");
    }
}

#[test]
fn a_field_is_the_same_when_its_schema_evolves_and_unknown_fields_count() {
    let first = file("syntax = 'proto3'; message Order { int32 id = 1; }");
    let later = file("syntax = 'proto3'; message Order { string note = 1; sint64 id = 9; }");
    for identity in ["field:/id", "field-except:/at"] {
        assert_eq!(shown(&first, identity, &number(1, 7)), shown(&later, identity, &number(9, 14)));
    }
    let with = |extra: Vec<u8>| shown(&first, "field-except:/at", &[number(1, 7), extra].concat());
    assert_eq!(with(sized(2, "a")), r#"{"\/":"Order","\/2":["\/wire 2 0 0x61"],"id":7}"#);
    assert_eq!(with(vec![0x13, 0x08, 1, 0x14]), r#"{"\/":"Order","\/2":["\/wire 3 0 0x0801"],"id":7}"#);
}

#[test]
fn imports_are_followed_and_one_that_a_registry_leaves_out_is_compared_as_bytes() {
    let order = r#"syntax = "proto3"; package shop.v1;
        import "money.proto"; import "confluent/meta.proto"; import "confluent/type/decimal.proto";
        message Other {}
        message Order {
          message Money { string own = 1; }
          common.Money price = 1 [(confluent.field_meta) = { tags: ["PII"] }];
          Money local = 2;
          .confluent.type.Decimal tax = 3;
          repeated TagsEntry tags = 4;
          message TagsEntry { option map_entry = true; string key = 1; string value = 2; }
        }"#;
    let money = "syntax = 'proto2'; package shop.common; message Money { optional int64 cents = 1; }";
    let file = oracle::file(&[("order.proto", order), ("money.proto", money)], Some("Order"));
    let tags = sized(4, [sized(1, "id"), sized(2, "e1")].concat());
    let value = [sized(1, number(1, 250)), sized(2, sized(1, "x")), sized(3, "ab"), tags].concat();
    assert_eq!(
        shown(&file, "field:/price/cents+field:/local/own+field:/tax+field:/tags/id", &value),
        r#"250 + "x" + ["\/wire 2 0 0x6162"] + "e1""#
    );
    let unchosen = oracle::file(&[("order.proto", order)], None);
    assert!(unchosen.compiled().unwrap_err().to_string().contains("shop.v1.Other, shop.v1.Order"));
}

#[test]
fn what_is_malformed_or_endless_is_a_mismatch() {
    let order = file(PROTO);
    let endless = (0..200).fold(Vec::new(), |inner, _| sized(17, sized(4, inner)));
    for flaw in [
        number(1, 5),
        number(0, 5),
        vec![0x0a, 5, b'a'],
        [vec![0x0a], varint(u64::MAX)].concat(),
        vec![0x0f],
        vec![0xf4, 0x01],
        [0xf3, 0x01].repeat(1 << 19),
        sized(1, "").repeat(1_000_001),
    ] {
        for identity in ["field:/id", "field-except:/at"] {
            assert_eq!(
                shown(&order, identity, &[flaw.clone(), sized(1, "a")].concat()),
                "Mismatch",
                "{identity}"
            );
        }
    }
    assert_eq!(shown(&order, "field:/first", &endless), "Mismatch");
    assert_eq!(shown(&order, "field:/id", &[endless, sized(1, "a"), sized(19, [0xff])].concat()), r#""a""#);
    let long = |len| "n".repeat(len);
    let many: String = (0..1000).map(|number| format!("message a{number} {{}}")).collect();
    for text in [
        format!("message M {{ optional M {} = 1; }}", long(1001)),
        format!("message {} {{ {many} }}", long(900)),
    ] {
        assert!(file(&text).compiled().is_err());
    }
    let twice = "syntax = 'proto3'; message A { int32 a = 1; int32 b = 1; }";
    for text in
        [twice, &"message A {".repeat(100_000), &format!("option (a) = {}", "{a:".repeat(100_000)), "AAAA"]
    {
        assert!(file(text).compiled().is_err());
    }
}
