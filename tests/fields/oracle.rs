//! Compares the walkers with apache-avro and prost-reflect. The fuzz targets use it too.

use std::collections::HashMap;

use apache_avro::Schema;
use apache_avro::reader::datum::GenericDatumReader;
use apache_avro::schema::{Name, ResolvedSchema};
use apache_avro::types::Value as Avro;
use kdedup::rules::value::{Document, Fault, NoRegistry, Registry, SchemaFile};
use kdedup::rules::{Identifier, Rule};
use kdedup::wire::record::{self, Records};
use prost_reflect::{DynamicMessage, Kind, MapKey, MessageDescriptor, ReflectMessage, Value as Proto};
use protox::file::{ChainFileResolver, File, FileResolver, GoogleFileResolver};
use serde_json::{Value, json};

pub const PROTO: &str = r#"
syntax = "proto3";
package shop;
import "google/protobuf/timestamp.proto";
message Order {
  enum State { NEW = 0; PAID = 1; }
  message Line { string sku = 1; repeated sint32 sizes = 2; optional uint32 count = 3; Order parent = 4; }
  string id = 1;
  int32 i32 = 2; int64 i64 = 3; uint32 u32 = 4; uint64 u64 = 5; sint32 s32 = 6; sint64 s64 = 7;
  fixed32 f32 = 8; fixed64 f64 = 9; sfixed32 sf32 = 10; sfixed64 sf64 = 11;
  bool flag = 12; float ratio = 13; double total = 14; bytes blob = 15;
  State state = 16;
  Line first = 17;
  repeated Line lines = 18;
  repeated string tags = 19;
  repeated fixed32 codes = 20;
  repeated State history = 21;
  map<string, Line> by_name = 22;
  map<sint32, string> by_number = 23;
  oneof payment { string card = 24; Line voucher = 25; int64 points = 26; }
  google.protobuf.Timestamp at = 3000;
}"#;

pub fn file(documents: &[(&str, &str)], message: Option<&str>) -> SchemaFile {
    let documents = documents.iter().map(|&(name, text)| Document { name: name.into(), text: text.into() });
    SchemaFile::new(documents.collect(), message.map(str::to_owned))
}

pub fn read(file: &SchemaFile, identity: &str, value: &[u8]) -> Result<String, Option<Fault>> {
    let rule = Rule { identity: identity.parse().unwrap(), schema: Some(file.clone()), ..Rule::default() };
    read_by(&rule, &NoRegistry, value, &[])
}

pub fn read_by(
    rule: &Rule,
    registry: &dyn Registry,
    value: &[u8],
    headers: &[(&[u8], Option<&[u8]>)],
) -> Result<String, Option<Fault>> {
    let (mut bytes, mut identifier) = (Vec::new(), Identifier::new(rule, registry, 0, 0));
    record::encode(0, Some(b"key"), Some(value), headers, &mut bytes);
    let record = Records::new(&bytes).next().unwrap().unwrap();
    let (identified, shown) = (identifier.identify(&record), identifier.identity_bytes(&record));
    assert_eq!(identified.identity.is_some(), shown.is_some());
    shown.map(|bytes| String::from_utf8(bytes).unwrap()).ok_or(identified.fault)
}

/// The whole value, each of its fields, and the rest of each must read back as the library has them.
/// `has_defaults` is for Protobuf, where a zero is no identity.
pub fn assert_agrees(file: &SchemaFile, value: &[u8], expected: &Value, has_defaults: bool) {
    let check = |identity: &str, wanted: &Value| match read(file, identity, value) {
        Ok(text) => assert_eq!(&serde_json::from_str::<Value>(&text).unwrap(), wanted, "{identity}"),
        Err(fault) => {
            let is_typed_only = wanted.as_object().is_some_and(|members| members.keys().eq(["/"]));
            let is_empty = [json!(null), json!(""), json!([]), json!({}), json!("/0x")].contains(wanted);
            let is_default =
                [json!(0), json!(0.0), json!(false), json!("/shop.Order.State NEW")].contains(wanted);
            assert!(fault.is_none(), "{identity}: {fault:?}");
            assert!(is_typed_only || is_empty || (has_defaults && is_default), "{identity} misses {wanted}");
        }
    };
    for pointer in pointers(expected, "").into_iter().take(200) {
        check(&format!("field:{pointer}"), expected.pointer(&pointer).unwrap());
        let (mut rest, Some((parent, name))) = (expected.clone(), pointer.rsplit_once('/')) else { continue };
        if let Some(members) = rest.pointer_mut(parent).and_then(Value::as_object_mut) {
            members.remove(name);
            check(&format!("field-except:{pointer}"), &rest);
        }
    }
}

fn pointers(value: &Value, at: &str) -> Vec<String> {
    let inner: Vec<(String, &Value)> = match value {
        Value::Object(members) => members.iter().map(|(name, value)| (name.clone(), value)).collect(),
        Value::Array(items) => (0..).map(|index: u32| index.to_string()).zip(items).collect(),
        _ => Vec::new(),
    };
    let is_plain = |name: &str| name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
    let inner = inner.into_iter().filter(|(name, _)| is_plain(name));
    [at.to_owned()]
        .into_iter()
        .chain(inner.flat_map(|(name, value)| pointers(value, &format!("{at}/{name}"))))
        .collect()
}

/// `None` if the library refuses the value, or leaves bytes over.
pub fn decode_avro(schema: &Schema, mut bytes: &[u8]) -> Option<Value> {
    let value = GenericDatumReader::builder(schema).build().ok()?.read_value(&mut bytes).ok()?;
    bytes.is_empty().then(|| of_avro(&value, schema, ResolvedSchema::try_from(schema).unwrap().get_names()))
}

fn of_avro(value: &Avro, schema: &Schema, names: &HashMap<Name, &Schema>) -> Value {
    let typed = |kind: &dyn ToString, value: &dyn ToString| {
        json!(format!("/{} {}", kind.to_string(), value.to_string()))
    };
    match (value, schema) {
        (_, Schema::Ref { name }) => of_avro(value, names[name], names),
        (Avro::Null, _) => Value::Null,
        (Avro::Boolean(flag), _) => json!(flag),
        (Avro::Int(number), _) => json!(number),
        (Avro::Long(number), _) => json!(number),
        (Avro::Float(number), _) => float((*number).into()),
        (Avro::Double(number), _) => float(*number),
        (Avro::String(text), _) => json!(text),
        (Avro::Uuid(uuid), _) => json!(uuid.to_string()),
        (Avro::Bytes(bytes), _) => json!(format!("/{}", hex(bytes))),
        (Avro::Date(days), _) => typed(&"date", days),
        (Avro::TimestampMicros(micros), _) => typed(&"timestamp-micros", micros),
        (Avro::Fixed(_, bytes), Schema::Fixed(fixed)) => typed(&fixed.name, &hex(bytes)),
        (Avro::Enum(_, symbol), Schema::Enum(known)) => typed(&known.name, symbol),
        (Avro::Union(at, value), Schema::Union(union)) => {
            of_avro(value, &union.variants()[*at as usize], names)
        }
        (Avro::Array(items), Schema::Array(array)) => {
            items.iter().map(|item| of_avro(item, &array.items, names)).collect()
        }
        (Avro::Map(entries), Schema::Map(map)) => {
            entries.iter().map(|(name, value)| (name.clone(), of_avro(value, &map.types, names))).collect()
        }
        (Avro::Record(values), Schema::Record(record)) => {
            let fields = values.iter().zip(&record.fields);
            let fields =
                fields.map(|((name, value), field)| (name.clone(), of_avro(value, &field.schema, names)));
            fields.chain([("/".to_owned(), json!(record.name.to_string()))]).collect()
        }
        other => unimplemented!("{other:?}"),
    }
}

/// As protox's own linker has it.
pub fn descriptor(text: &'static str, message: &str) -> MessageDescriptor {
    struct Text(&'static str);
    impl FileResolver for Text {
        fn open_file(&self, name: &str) -> Result<File, protox::Error> {
            File::from_source(name, self.0)
        }
    }
    let mut files = ChainFileResolver::new();
    files.add(GoogleFileResolver::new());
    files.add(Text(text));
    let mut compiler = protox::Compiler::with_file_resolver(files);
    compiler.open_file("own.proto").unwrap().descriptor_pool().get_message_by_name(message).unwrap()
}

/// `None` if the library refuses the value, or it has fields that the schema lacks.
pub fn decode_protobuf(message: &MessageDescriptor, bytes: &[u8]) -> Option<Value> {
    of_message(&DynamicMessage::decode(message.clone(), bytes).ok()?)
}

fn of_message(message: &DynamicMessage) -> Option<Value> {
    let descriptor = message.descriptor();
    // The library takes -0.0 for the default, which Protobuf's own parsers do not.
    let is_set = |field: &prost_reflect::FieldDescriptor| match *message.get_field(field) {
        Proto::F32(number) => number.to_bits() != 0,
        Proto::F64(number) => number.to_bits() != 0,
        _ => message.has_field(field),
    };
    let fields = descriptor.fields().filter(is_set);
    let fields = fields
        .map(|field| Some((field.name().to_owned(), of_proto(&message.get_field(&field), &field.kind())?)));
    let name = Some(("/".to_owned(), json!(descriptor.full_name())));
    fields.chain([name.filter(|_| message.unknown_fields().next().is_none())]).collect()
}

fn of_proto(value: &Proto, kind: &Kind) -> Option<Value> {
    Some(match value {
        Proto::Bool(flag) => json!(flag),
        Proto::I32(number) => json!(number),
        Proto::I64(number) => json!(number),
        Proto::U32(number) => json!(number),
        Proto::U64(number) => json!(number),
        Proto::F32(number) => float((*number).into()),
        Proto::F64(number) => float(*number),
        Proto::String(text) => json!(text),
        Proto::Bytes(bytes) => json!(format!("/{}", hex(bytes))),
        Proto::EnumNumber(number) => {
            let known = kind.as_enum()?;
            let symbol =
                known.get_value(*number).map_or(number.to_string(), |symbol| symbol.name().to_owned());
            json!(format!("/{} {symbol}", known.full_name()))
        }
        Proto::Message(message) => of_message(message)?,
        Proto::List(items) => items.iter().map(|item| of_proto(item, kind)).collect::<Option<_>>()?,
        Proto::Map(entries) => {
            let kind = kind.as_message()?.map_entry_value_field().kind();
            let name =
                |key: &MapKey| key.as_str().map(str::to_owned).or(key.as_i32().map(|key| key.to_string()));
            entries.iter().map(|(key, value)| name(key).zip(of_proto(value, &kind))).collect::<Option<_>>()?
        }
    })
}

fn float(number: f64) -> Value {
    let not_finite = |_| json!(format!("/float {:x}", number.to_bits()));
    serde_json::from_str(&format!("{number:?}")).unwrap_or_else(not_finite)
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().fold("0x".to_owned(), |text, byte| text + &format!("{byte:02x}"))
}
