//! A record as named columns: its key, its headers and the fields of its value.

use std::collections::BTreeMap;
use std::fmt;

use jiter::{Jiter, JiterError, Peek};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use crate::rules::value::{Fault, Format, Selection, Values};
use crate::wire::record::Record;

const NAME_BYTES_MAX: usize = 64;
const COLUMNS_MAX: usize = 400;
/// What the canonical form calls a record's type.
const TYPE_MEMBER: &[u8] = br#""\/":"#;
const PROTOBUF_TIME: &[u8] = br#"{"\/":"google.protobuf.Timestamp""#;

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Column {
    Key,
    Header(String),
    /// By its pointer. An array is one field.
    Field(String),
    /// A value that has no fields, or whose fields cannot be read.
    Value,
    /// What no identity can name, such as a type, or the entries of a map.
    Other(String),
}

/// A record's columns, each with its bytes or its canonical text. One may be listed more than once.
pub struct Columns<'a> {
    pub cells: Vec<(Column, &'a [u8])>,
    /// Without a fault, the value is null, empty or in no known format.
    pub format: Result<Format, Option<Fault>>,
}

impl<'a> Columns<'a> {
    /// `text` is room for the value's canonical form.
    pub fn of(record: &Record<'a>, values: &mut Values, text: &'a mut Vec<u8>) -> Self {
        text.clear();
        let format = values.write(record, Selection::default(), text);
        let headers: BTreeMap<_, _> = record.headers().collect();
        let headers = headers.into_iter().map(|(name, value)| {
            let name = str::from_utf8(name).ok().filter(|name| !is_data(name));
            (
                name.map_or(Column::other("header:*"), |name| Column::Header(name.into())),
                value.unwrap_or_default(),
            )
        });
        let mut cells: Vec<_> = record.key.map(|key| (Column::Key, key)).into_iter().chain(headers).collect();
        let mut walk =
            Walk { json: Jiter::new(text), text, has_types: format != Ok(Format::Json), cells: Vec::new() };
        if format.is_ok() && text.starts_with(b"{") && walk.value("").is_ok() {
            let schema = text[walk.json.current_index()..].trim_ascii();
            cells.append(&mut walk.cells);
            cells.extend((!schema.is_empty()).then(|| (Column::other("(schema)"), schema)));
        } else {
            cells.extend(record.value.map(|value| (Column::Value, value)));
        }
        cells.iter_mut().skip(COLUMNS_MAX).for_each(|(column, _)| *column = Column::rest());
        Self { cells, format }
    }

    pub fn hashes(&self) -> BTreeMap<Column, u64> {
        let mut hashes = BTreeMap::new();
        for (column, bytes) in &self.cells {
            let hash = hashes.entry(column.clone()).or_insert(xxh3_64(b""));
            *hash = xxh3_64_with_seed(bytes, *hash);
        }
        hashes
    }
}

impl Column {
    fn other(name: &str) -> Self {
        Self::Other(name.to_owned())
    }

    /// Stands for all columns beyond a limit.
    pub fn rest() -> Self {
        Self::other("(further fields)")
    }
}

struct Walk<'a> {
    json: Jiter<'a>,
    text: &'a [u8],
    /// If so, an object without a type is a map, whose keys are contents.
    has_types: bool,
    cells: Vec<(Column, &'a [u8])>,
}

impl Walk<'_> {
    fn value(&mut self, pointer: &str) -> Result<(), JiterError> {
        let (peek, start) = (self.json.peek()?, self.json.current_index());
        if peek != Peek::Object
            || self.text[start..].starts_with(PROTOBUF_TIME)
            || self.cells.len() > COLUMNS_MAX
        {
            self.json.known_skip(peek)?;
            self.cells
                .push((Column::Field(pointer.to_owned()), &self.text[start..self.json.current_index()]));
            return Ok(());
        }
        let (first, mut is_map, mut member_start) = (self.cells.len(), self.has_types, start + 1);
        let mut next = self.json.known_object()?.map(str::to_owned);
        while let Some(name) = next {
            let is_type = self.text[member_start..].starts_with(TYPE_MEMBER);
            if is_type || is_data(&name) || name.starts_with('/') {
                self.json.next_skip()?;
                let column = Column::Other(format!("{pointer}/{}", if is_type { "(type)" } else { "*" }));
                self.cells.push((column, &self.text[member_start..self.json.current_index()]));
                is_map &= !is_type;
            } else {
                self.value(&format!("{pointer}/{}", name.replace('~', "~0").replace('/', "~1")))?;
            }
            member_start = self.json.current_index() + 1;
            next = self.json.next_key()?.map(str::to_owned);
        }
        if is_map || self.cells.len() == first {
            self.cells.truncate(first);
            self.cells
                .push((Column::Field(pointer.to_owned()), &self.text[start..self.json.current_index()]));
        }
        Ok(())
    }
}

/// JSON does not tell a field from a map's key. A name like an address or an id is taken for contents.
fn is_data(name: &str) -> bool {
    let digits = name.bytes().filter(u8::is_ascii_digit).count();
    name.len() > NAME_BYTES_MAX || name.rfind('@') > Some(0) || digits > 3 || digits == name.len()
}

impl fmt::Display for Column {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Key => f.write_str("key"),
            Self::Header(name) => write!(f, "header:{name}"),
            Self::Field(name) | Self::Other(name) if !name.is_empty() => f.write_str(name),
            _ => f.write_str("value"),
        }
    }
}

/// The first few, and how many more there are.
pub fn listed(names: &[String], most: usize) -> String {
    let more = names.len().checked_sub(most).filter(|&more| more > 0).map(|more| format!(" and {more} more"));
    names[..names.len().min(most)].join(", ") + &more.unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::rules::value::{Document, NoRegistry, SchemaFile};
    use crate::wire::record::{Records, encode};

    fn names(file: Option<&SchemaFile>, value: &[u8]) -> Vec<String> {
        let mut bytes = Vec::new();
        encode(0, Some(b"k"), Some(value), &[(b"id", Some(b"1")), (b"user-20481", None)], &mut bytes);
        let (record, mut text) = (Records::new(&bytes).next().unwrap().unwrap(), Vec::new());
        let columns = Columns::of(&record, &mut Values::new(file, &NoRegistry), &mut text);
        columns.hashes().keys().map(Column::to_string).filter(|name| !name.contains(['k', ':'])).collect()
    }

    #[test]
    fn fields_are_named_and_what_may_be_contents_is_not() {
        let json = br#"{"a/b":[{"c":1}],"e":{},"by":{"ann@example.com":1,"17":2,"@type":3}}"#;
        assert_eq!(names(None, json), ["/a~1b", "/by/@type", "/e", "/by/*"]);
        assert_eq!(names(None, b"text"), ["value"]);
        let text =
            r#"{"type":"record","name":"R","fields":[{"name":"m","type":{"type":"map","values":"int"}}]}"#;
        let file = SchemaFile::new(vec![Document { name: "r.avsc".into(), text: text.into() }], None);
        assert_eq!(names(Some(&file), b"\x04\x06ann\x02\x02/\x02\0"), ["/m", "/(type)"]);
    }
}
