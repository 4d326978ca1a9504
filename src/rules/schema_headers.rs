//! The headers in which serializers name a schema, in place of a prefix to the key or value.
//!
//! Two kinds of event can have equal bytes and differ only in their schema. A prefix is part of
//! those bytes, so it tells them apart by itself; a header has to be taken in.

use crate::wire::record::Record;

/// Confluent's header, then Apicurio's. Names and order are part of the stored formats.
macro_rules! names {
    ($side:literal) => {
        [
            concat!("__", $side, "_schema_id"),
            concat!("apicurio.", $side, ".globalId"),
            concat!("apicurio.", $side, ".contentId"),
            concat!("apicurio.", $side, ".contentHash"),
            concat!("apicurio.", $side, ".groupId"),
            concat!("apicurio.", $side, ".artifactId"),
            concat!("apicurio.", $side, ".version"),
            concat!("apicurio.", $side, ".msgType"),
            concat!("apicurio.", $side, ".encoding"),
            concat!("apicurio.", $side, ".schema"),
            concat!("apicurio.", $side, ".schemaType"),
        ]
    };
}

const COUNT: usize = 11;
pub type Names = [&'static str; COUNT];

pub const OF_KEY: &Names = &names!("key");
pub const OF_VALUE: &Names = &names!("value");

/// Calls `visit` for each of `names` that the record has, in the order of `names`. As for a
/// deserializer, the last header of a name counts. One that is null or empty names nothing.
pub fn visit<'a>(record: &Record<'a>, names: &Names, mut visit: impl FnMut(&str, &'a [u8])) {
    let may_name_a_schema = |name: &[u8]| name.starts_with(b"__") || name.starts_with(b"apicurio.");
    let mut values = None;
    for (name, value) in record.headers().filter(|(name, _)| may_name_a_schema(name)) {
        if let Some(index) = names.iter().position(|known| known.as_bytes() == name) {
            values.get_or_insert([None; COUNT])[index] = value.filter(|value| !value.is_empty());
        }
    }
    let Some(values) = values else { return };
    for (name, value) in names.iter().zip(values) {
        if let Some(value) = value {
            visit(name, value);
        }
    }
}

/// Appends those headers as text.
pub fn show(record: &Record, names: &Names, out: &mut Vec<u8>) {
    visit(record, names, |name, value| {
        out.extend_from_slice(format!(" {name}={}", value.escape_ascii()).as_bytes());
    });
}
