//! An Avro schema as a list of nodes that refer to each other by position.

use std::collections::HashMap;

use apache_avro::Schema as Parsed;
use apache_avro::schema::{InnerDecimalSchema, Name, UuidSchema};
use serde_json::Value;

use crate::rules::value::schema::NAME_BYTES_MAX;
use crate::rules::value::{Document, SchemaError};

/// Those that describe a writer's bytes. Defaults and aliases are a reader's business, and registries take
/// ones that the parser would refuse.
const ATTRIBUTES: &str = "type name namespace fields symbols items values size logicalType precision scale";
/// Of all files together, since the parser follows a reference from wherever it stands.
const DEPTH_MAX: usize = 1024;

#[derive(Debug)]
pub struct Schema {
    pub(super) nodes: Vec<Node>,
    pub(super) root: usize,
}

#[derive(Debug)]
pub(super) enum Node {
    Null,
    Boolean,
    /// With its logical type.
    Int(Option<&'static str>),
    Long(Option<&'static str>),
    Float,
    Double,
    String,
    /// Of a fixed size if one is given.
    Bytes(Option<usize>, Meaning),
    Enum {
        name: String,
        symbols: Vec<String>,
    },
    Array(usize),
    Map(usize),
    Union(Vec<usize>),
    Record {
        name: String,
        fields: Vec<(String, usize)>,
    },
}

#[derive(Debug)]
pub(super) enum Meaning {
    Plain,
    Uuid,
    Decimal { scale: usize },
    Named(String),
}

#[derive(Default)]
struct Compiler {
    /// `None` for a name that has been used, and not yet defined.
    nodes: Vec<Option<Node>>,
    named: HashMap<Name, usize>,
}

impl Schema {
    pub fn compile(own: &Document, others: &[Document]) -> Result<Self, SchemaError> {
        let mut depth = 0;
        let mut plain = |document: &Document| {
            let mut schema = serde_json::from_str(&document.text).map_err(SchemaError::new)?;
            depth += prune(&mut schema)?;
            if depth <= DEPTH_MAX {
                Ok(schema.to_string())
            } else {
                Err(SchemaError::new("it nests too deep"))
            }
        };
        let others = others.iter().map(&mut plain).collect::<Result<Vec<_>, _>>()?;
        let (own, others) = Parsed::parse_str_with_list(&plain(own)?, &others).map_err(SchemaError::new)?;
        let mut compiler = Compiler::default();
        others.iter().for_each(|other| _ = compiler.add(other));
        let root = compiler.add(&own);
        let nodes = compiler.nodes.into_iter().collect::<Option<_>>();
        Ok(Self { nodes: nodes.ok_or(SchemaError::new("it uses a type that it does not define"))?, root })
    }

    pub fn name_bytes(&self) -> usize {
        let name = |node: &Node| match node {
            Node::Record { name, .. } | Node::Enum { name, .. } | Node::Bytes(_, Meaning::Named(name)) => {
                name.len()
            }
            _ => 0,
        };
        self.nodes.iter().map(name).sum()
    }
}

/// Returns the depth of what is left.
fn prune(value: &mut Value) -> Result<usize, SchemaError> {
    let deepest = |depth: usize, inner: &mut Value| Ok(depth.max(1 + prune(inner)?));
    match value {
        Value::Array(items) => items.iter_mut().try_fold(1, deepest),
        Value::Object(members) => {
            members.retain(|name, _| ATTRIBUTES.split(' ').any(|used| used == name));
            members.values_mut().try_fold(1, deepest)
        }
        Value::String(name) if name.len() > NAME_BYTES_MAX => {
            Err(SchemaError::new("it has a name of over 1,000 bytes"))
        }
        _ => Ok(0),
    }
}

impl Compiler {
    fn add(&mut self, parsed: &Parsed) -> usize {
        let node = match parsed {
            Parsed::Ref { name } => return self.place_of(name),
            Parsed::Null => Node::Null,
            Parsed::Boolean => Node::Boolean,
            Parsed::Int => Node::Int(None),
            Parsed::Date => Node::Int(Some("date")),
            Parsed::TimeMillis => Node::Int(Some("time-millis")),
            Parsed::Long => Node::Long(None),
            Parsed::TimeMicros => Node::Long(Some("time-micros")),
            Parsed::TimestampMillis => Node::Long(Some("timestamp-millis")),
            Parsed::TimestampMicros => Node::Long(Some("timestamp-micros")),
            Parsed::TimestampNanos => Node::Long(Some("timestamp-nanos")),
            Parsed::LocalTimestampMillis => Node::Long(Some("local-timestamp-millis")),
            Parsed::LocalTimestampMicros => Node::Long(Some("local-timestamp-micros")),
            Parsed::LocalTimestampNanos => Node::Long(Some("local-timestamp-nanos")),
            Parsed::Float => Node::Float,
            Parsed::Double => Node::Double,
            Parsed::String | Parsed::Uuid(UuidSchema::String) => Node::String,
            Parsed::Bytes => Node::Bytes(None, Meaning::Plain),
            Parsed::Uuid(UuidSchema::Bytes) => Node::Bytes(None, Meaning::Uuid),
            Parsed::Uuid(UuidSchema::Fixed(fixed)) => Node::Bytes(Some(fixed.size), Meaning::Uuid),
            Parsed::BigDecimal => Node::Bytes(None, Meaning::Named("big-decimal".to_owned())),
            Parsed::Fixed(fixed) | Parsed::Duration(fixed) => {
                Node::Bytes(Some(fixed.size), Meaning::Named(fixed.name.to_string()))
            }
            Parsed::Decimal(decimal) => {
                let size = if let InnerDecimalSchema::Fixed(fixed) = &decimal.inner {
                    Some(fixed.size)
                } else {
                    None
                };
                Node::Bytes(size, Meaning::Decimal { scale: decimal.scale })
            }
            Parsed::Enum(parsed) => {
                Node::Enum { name: parsed.name.to_string(), symbols: parsed.symbols.clone() }
            }
            Parsed::Array(array) => Node::Array(self.add(&array.items)),
            Parsed::Map(map) => Node::Map(self.add(&map.types)),
            Parsed::Union(union) => {
                Node::Union(union.variants().iter().map(|branch| self.add(branch)).collect())
            }
            Parsed::Record(record) => Node::Record {
                name: record.name.to_string(),
                fields: record
                    .fields
                    .iter()
                    .map(|field| (field.name.clone(), self.add(&field.schema)))
                    .collect(),
            },
        };
        // Should a name be defined twice, each definition still describes the bytes at its own place.
        let named = parsed.name().map(|name| self.place_of(name)).filter(|&at| self.nodes[at].is_none());
        let at = named.unwrap_or_else(|| self.new_place());
        self.nodes[at] = Some(node);
        at
    }

    fn place_of(&mut self, name: &Name) -> usize {
        let at = self.named.get(name).copied().unwrap_or_else(|| self.new_place());
        *self.named.entry(name.clone()).or_insert(at)
    }

    fn new_place(&mut self) -> usize {
        self.nodes.push(None);
        self.nodes.len() - 1
    }
}
