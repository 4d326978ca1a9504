use fastrand::Rng;
use kdedup::rules::value::SchemaFile;
use prost::encoding::encode_varint;
use serde_json::{Value, json};

use crate::oracle::{self, assert_agrees, decode_avro};
use crate::shown;

fn record(name: &str, fields: &[(&str, Value)]) -> Value {
    let fields = fields.iter().map(|(name, schema)| json!({"name": name, "type": schema}));
    json!({"type": "record", "name": name, "fields": Vec::from_iter(fields)})
}

fn file(schema: &Value) -> SchemaFile {
    oracle::file(&[("own.avsc", &schema.to_string())], None)
}

fn long(number: i64) -> Vec<u8> {
    let mut bytes = Vec::new();
    encode_varint((number << 1 ^ number >> 63) as u64, &mut bytes);
    bytes
}

fn sized(bytes: impl AsRef<[u8]>) -> Vec<u8> {
    [&long(bytes.as_ref().len() as i64), bytes.as_ref()].concat()
}

/// `named` gets each named type, which later fields may use again.
fn random_schema(rng: &mut Rng, depth: u8, named: &mut Vec<Value>) -> Value {
    let name = format!("n{}.T{}", rng.u8(..2), rng.u32(..));
    let schema = match rng.u8(if depth == 3 {
        9..10
    } else if depth == 0 {
        0..6
    } else {
        0..10
    }) {
        0 | 1 => json!(rng.choice(["null", "boolean", "int", "long", "float", "double", "string", "bytes"])),
        2 if rng.bool() => json!({"type": "int", "logicalType": "date"}),
        2 => json!({"type": "long", "logicalType": "timestamp-micros"}),
        3 => json!({"type": "enum", "name": name, "symbols": ["A", "B", "C"]}),
        4 => json!({"type": "fixed", "name": name, "size": rng.u8(1..4)}),
        5 => return rng.choice(&*named).map_or(json!("string"), |known| known["name"].clone()),
        6 => json!({"type": "array", "items": random_schema(rng, depth - 1, named)}),
        7 => json!({"type": "map", "values": random_schema(rng, depth - 1, named)}),
        8 => match random_schema(rng, depth - 1, named) {
            branch if branch.is_array() || branch == "null" => branch,
            branch => json!(["null", branch]),
        },
        _ => {
            let names = ["z", "id", "B", "a_1", "m"].into_iter().take(rng.usize(..=5));
            record(&name, &Vec::from_iter(names.map(|field| (field, random_schema(rng, depth - 1, named)))))
        }
    };
    named.extend((schema["name"] == name).then(|| schema.clone()));
    schema
}

fn random_value(rng: &mut Rng, schema: &Value, named: &[Value]) -> Vec<u8> {
    let inner = |rng: &mut Rng, schema| random_value(rng, schema, named);
    if let Some(branches) = schema.as_array() {
        let at = rng.usize(..branches.len());
        return [long(at as i64), inner(rng, &branches[at])].concat();
    }
    match schema.get("type").unwrap_or(schema).as_str().unwrap() {
        "null" => Vec::new(),
        "boolean" => vec![rng.u8(..2)],
        "int" => long((rng.i32(..) >> rng.u8(..32)).into()),
        "long" => long(rng.i64(..) >> rng.u8(..64)),
        "float" => rng.u32(..).to_le_bytes().into(),
        "double" => rng.u64(..).to_le_bytes().into(),
        "string" | "bytes" => sized(rng.choice(["", "a", "é\"\\\n", "/0x00", "null"]).unwrap()),
        "enum" => long(rng.i64(0..3)),
        "fixed" => (0..schema["size"].as_u64().unwrap()).map(|_| rng.u8(..)).collect(),
        "record" => {
            schema["fields"].as_array().unwrap().iter().flat_map(|field| inner(rng, &field["type"])).collect()
        }
        kind @ ("array" | "map") => {
            let mut bytes = Vec::new();
            for block in 0..rng.u8(..3) {
                let count = rng.i64(1..3);
                let item = |index| match kind {
                    "map" => {
                        [sized(format!("k{}_{index}", 9 - block)), inner(rng, &schema["values"])].concat()
                    }
                    _ => inner(rng, &schema["items"]),
                };
                let items: Vec<_> = (0..count).flat_map(item).collect();
                bytes.extend(
                    if rng.bool() { [long(count), items] } else { [long(-count), sized(items)] }.concat(),
                );
            }
            [bytes, long(0)].concat()
        }
        name => inner(rng, named.iter().find(|known| known["name"] == name).unwrap()),
    }
}

#[test]
fn random_values_of_random_schemas_read_as_apache_avro_reads_them() {
    let rng = &mut Rng::with_seed(1);
    for _ in 0..300 {
        let named = &mut Vec::new();
        let schema = random_schema(rng, 3, named);
        let (file, parsed) = (file(&schema), apache_avro::Schema::parse(schema.clone()).unwrap());
        for _ in 0..4 {
            let value = random_value(rng, &schema, named);
            assert_agrees(&file, &value, &decode_avro(&parsed, &value).unwrap(), false);
            let cut = value.len().checked_sub(1 + rng.usize(..2)).map(|len| value[..len].to_vec());
            for wrong in cut.into_iter().chain([[&value[..], &[0]].concat()]) {
                assert_eq!(shown(&file, "field:/id", &wrong), "Mismatch", "{schema}");
            }
        }
    }
}

#[test]
fn a_field_is_the_same_when_its_schema_evolves() {
    let first = record("Order", &[("id", json!("int")), ("note", json!("string"))]);
    let moved = record("Order", &[("note", json!("string")), ("id", json!(["null", "long"]))]);
    let (old, new) = ([long(7), sized("x")].concat(), [sized("x"), long(1), long(7)].concat());
    for (identity, expected) in
        [("field:/id", "7"), ("field-except:/at", r#"{"\/":"Order","id":7,"note":"x"}"#)]
    {
        assert_eq!(
            [shown(&file(&first), identity, &old), shown(&file(&moved), identity, &new)],
            [expected; 2]
        );
    }
    assert_eq!(shown(&file(&moved), "field:/id", &[sized("x"), long(0)].concat()), "-");
}

#[test]
fn record_types_with_equal_fields_differ() {
    let kinds = json!(["Frozen", "Unfrozen"].map(|name| record(name, &[("account", json!("int"))])));
    let read = |identity, branch| shown(&file(&kinds), identity, &[long(branch), long(7)].concat());
    assert_ne!(read("field-except:/at", 0), read("field-except:/at", 1));
    assert_eq!(read("field-except:/account", 0), "-", "a type alone is no identity");
}

#[test]
fn logical_types_are_compared_by_what_they_mean() {
    let decimal = |scale| json!({"type": "bytes", "logicalType": "decimal", "precision": 9, "scale": scale});
    let fixed = json!({"type": "fixed", "name": "F", "size": 3, "logicalType": "decimal", "precision": 5, "scale": 2});
    let uuid = json!({"type": "fixed", "name": "U", "size": 16, "logicalType": "uuid"});
    for (schema, value, expected) in [
        (decimal(2), sized([0, 0x80]), r#""\/decimal 0x0080 scale 2""#),
        (fixed.clone(), vec![0, 0, 0x80], r#""\/decimal 0x0080 scale 2""#),
        (fixed, vec![0xff, 0xff, 0x80], r#""\/decimal 0x80 scale 2""#),
        (decimal(3), sized([0, 0x80]), r#""\/decimal 0x0080 scale 3""#),
        (uuid, vec![0xab; 16], r#""abababab-abab-abab-abab-abababababab""#),
        (json!({"type": "long", "logicalType": "timestamp-millis"}), long(5), r#""\/timestamp-millis 5""#),
        (json!({"type": "string", "logicalType": "varchar", "maxLength": 9}), sized("a"), r#""a""#),
        (json!("bytes"), sized("a"), r#""\/0x61""#),
        (json!("string"), sized("/0x61"), r#""/0x61""#),
        (json!("string"), sized([0xff]), "Mismatch"),
        (json!("int"), long(1 << 31), "Mismatch"),
        (json!("boolean"), vec![2], "Mismatch"),
    ] {
        assert_eq!(
            shown(&file(&record("R", &[("id", schema.clone())])), "field:/id", &value),
            expected,
            "{schema}"
        );
    }
    let shared = json!({"type": "fixed", "name": "D", "size": 1, "logicalType": "decimal", "precision": 2});
    let twice = file(&record("R", &[("a", shared), ("id", json!("D"))]));
    assert_eq!(shown(&twice, "field:/id", &[1, 2]), r#""\/decimal 0x02 scale 0""#);
}

#[test]
fn a_key_that_a_map_has_twice_is_no_identity() {
    let schema = file(&record("R", &[("m", json!({"type": "map", "values": "int"}))]));
    let value = [long(2), sized("id"), long(1), sized("id"), long(2), long(0)].concat();
    assert_eq!(shown(&schema, "field:/m/id", &value), "-");
    assert_eq!(shown(&schema, "field:/m", &value), r#"{"id":1,"id":2}"#);
}

#[test]
fn schemas_are_taken_as_registries_hold_them() {
    let order = r#"{"type": "record", "name": "Order", "namespace": "shop", "doc": 5, "fields": [
        {"name": "note", "type": "string", "default": null, "aliases": ["not a name"]},
        {"name": "price", "type": "money.Money"}, {"name": "kind", "type": "Kind"}]}"#;
    let money = r#"{"type": "record", "name": "money.Money", "fields": [{"name": "cents", "type": "long"},
        {"name": "kind", "type": "shop.Kind"}]}"#;
    let kind = r#"{"type": "enum", "name": "Kind", "namespace": "shop", "symbols": ["A", "B"]}"#;
    let value = [sized(""), long(250), long(0), long(1)].concat();
    let whole = oracle::file(&[("o", order), ("m", money), ("k", kind)], None);
    assert_eq!(shown(&whole, "field:/price/cents+field:/kind", &value), r#"250 + "\/shop.Kind B""#);
    let union = oracle::file(
        &[("u", r#"["shop.Kind", "shop.Order"]"#), ("o", order), ("m", money), ("k", kind)],
        None,
    );
    assert_eq!(shown(&union, "field:/price/cents", &[long(1), value.clone()].concat()), "250");
    assert_eq!(shown(&oracle::file(&[("o", order)], None), "field:/note", &value), "UnusableSchema");
}

#[test]
fn no_schema_or_value_asks_for_unbounded_work() {
    let array = |items: Value| json!({"type": "array", "items": items});
    let mut doubling = record("E0", &[]);
    for level in 1..40 {
        doubling = record(&format!("E{level}"), &[("a", doubling), ("b", json!(format!("E{}", level - 1)))]);
    }
    let long_names = array(record("N", &[(&"n".repeat(1000), json!("boolean"))]));
    for (schema, value) in [
        (array(json!("null")), [long(i64::MAX), long(0)].concat()),
        (array(json!("null")), [long(i64::MIN), long(0), long(0)].concat()),
        (json!("string"), long(i64::MAX)),
        (json!("bytes"), long(-1)),
        (json!("long"), vec![0xff; 11]),
        (json!({"type": "fixed", "name": "F", "size": 1u64 << 60}), vec![0]),
        (record("Endless", &[("again", json!("Endless"))]), vec![]),
        (record("List", &[("next", json!(["null", "List"]))]), [vec![2; 1 << 20], vec![0]].concat()),
        (doubling, vec![]),
        (long_names, [long(10_000), vec![0; 10_001]].concat()),
    ] {
        let file = file(&record("R", &[("id", schema.clone())]));
        for identity in ["field:/id", "field-except:/other"] {
            assert_eq!(shown(&file, identity, &value), "Mismatch", "{:.80}", schema.to_string());
        }
    }
    let link = |at: usize, depth| {
        let last = if at == 99 { json!("int") } else { json!(format!("R{}", at + 1)) };
        record(&format!("R{at}"), &[("id", (0..depth).fold(last, |items, _| array(items)))]).to_string()
    };
    for (depth, is_usable) in [(7, true), (120, false)] {
        let texts: Vec<_> = (0..100).map(|at| link(at, depth)).collect();
        let chain = oracle::file(&Vec::from_iter(texts.iter().map(|text| ("r", text.as_str()))), None);
        assert_eq!(chain.compiled().is_ok(), is_usable);
    }
    for text in
        ["", "[".repeat(1 << 20).as_str(), &record(&"n".repeat(1001), &[]).to_string(), &" ".repeat(3 << 20)]
    {
        assert!(oracle::file(&[("r", text)], None).compiled().is_err());
    }
}
