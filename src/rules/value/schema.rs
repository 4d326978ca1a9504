//! A writer's schema, compiled once into what a walk over its values needs.

use super::{avro, protobuf};

/// Names are repeated as they nest, so long ones would make a schema far larger than its text.
pub(super) const NAME_BYTES_MAX: usize = 1000;
const PARSER_STACK_BYTES: usize = 64 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::Display)]
pub enum Format {
    #[strum(to_string = "JSON")]
    Json,
    Avro,
    Protobuf,
}

/// A schema's text, under the name by which others refer to it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Document {
    pub name: String,
    pub text: String,
}

#[derive(Debug)]
pub enum Schema {
    /// JSON names its own fields, and is not validated.
    Json,
    Avro(avro::Schema),
    Protobuf(protobuf::Schema),
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct SchemaError(String);

impl SchemaError {
    /// A parser's message may quote the whole schema.
    pub fn new(problem: impl ToString) -> Self {
        Self(problem.to_string().chars().take(300).collect())
    }
}

impl Document {
    /// Over a schema and all that it refers to.
    pub const BYTES_MAX: usize = 2 << 20;
    pub const COUNT_MAX: usize = 100;
}

impl Schema {
    /// The first document is the schema, and the rest are those that it refers to.
    pub fn compile(format: Format, documents: &[Document]) -> Result<Self, SchemaError> {
        let (own, others) = documents.split_first().ok_or(SchemaError::new("it is empty"))?;
        let text_bytes: usize = documents.iter().map(|document| document.text.len()).sum();
        if text_bytes > Document::BYTES_MAX || documents.len() > Document::COUNT_MAX {
            return Err(SchemaError::new("with its references it has over 2 MiB, or over 100 files"));
        }
        let compile = || match format {
            Format::Json => Ok(Self::Json),
            Format::Avro => avro::Schema::compile(own, others).map(Self::Avro),
            Format::Protobuf => protobuf::Schema::compile(own, others).map(Self::Protobuf),
        };
        // The parsers are not written for a peer's input. They recurse, and may panic.
        let schema = std::thread::scope(|scope| {
            let parser =
                std::thread::Builder::new().stack_size(PARSER_STACK_BYTES).spawn_scoped(scope, compile);
            parser.map_err(SchemaError::new)?.join().map_err(|_| SchemaError::new("its parser has failed"))?
        })?;
        // A cache counts a schema by its text.
        let name_bytes = match &schema {
            Self::Json => 0,
            Self::Avro(schema) => schema.name_bytes(),
            Self::Protobuf(schema) => schema.name_bytes(),
        };
        match name_bytes <= 4 * text_bytes + (16 << 10) {
            true => Ok(schema),
            false => Err(SchemaError::new("its types' full names are far longer than its text")),
        }
    }

    pub fn format(&self) -> Format {
        match self {
            Self::Json => Format::Json,
            Self::Avro(_) => Format::Avro,
            Self::Protobuf(_) => Format::Protobuf,
        }
    }
}
