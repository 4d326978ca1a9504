//! The schema that a rule gives for values that name none.

use std::hash::Hash;
use std::sync::{Arc, OnceLock};

use xxhash_rust::xxh3::Xxh3Default;

use super::{Document, Format, Schema, SchemaError, protobuf};

/// It holds its texts, so that a stored rule means the same to every replica.
#[derive(Clone, Debug)]
pub struct SchemaFile(Arc<Contents>);

#[derive(Debug)]
struct Contents {
    documents: Vec<Document>,
    message: Option<String>,
    digest: u128,
    compiled: OnceLock<Result<Schema, SchemaError>>,
}

impl SchemaFile {
    /// The first document's name ends in `.proto`, or it is Avro. `message` chooses among a `.proto`'s.
    pub fn new(documents: Vec<Document>, message: Option<String>) -> Self {
        let mut hasher = Xxh3Default::new();
        (&documents, &message).hash(&mut hasher);
        Self(Arc::new(Contents { documents, message, digest: hasher.digest128(), compiled: OnceLock::new() }))
    }

    /// Stands for its parts, which are too long to compare for each batch. It is never stored.
    pub fn digest(&self) -> u128 {
        self.0.digest
    }

    pub fn parts(&self) -> (&[Document], Option<&str>) {
        (&self.0.documents, self.0.message.as_deref())
    }

    /// The files that a document imports, less those that come with Protobuf and with Confluent's serializers.
    pub fn imports(document: &Document) -> Result<Vec<String>, SchemaError> {
        if format_of(document) == Format::Protobuf { protobuf::imports(document) } else { Ok(Vec::new()) }
    }

    pub fn compiled(&self) -> Result<&Schema, &SchemaError> {
        let (documents, message) = self.parts();
        let compile = || {
            let mut schema = Schema::compile(documents.first().map_or(Format::Avro, format_of), documents)?;
            match &mut schema {
                Schema::Protobuf(schema) => schema.choose(message)?,
                _ if message.is_some() => return Err(SchemaError::new("only a .proto file has messages")),
                _ => {}
            }
            Ok(schema)
        };
        self.0.compiled.get_or_init(compile).as_ref()
    }
}

fn format_of(document: &Document) -> Format {
    if document.name.to_ascii_lowercase().ends_with(".proto") { Format::Protobuf } else { Format::Avro }
}

impl PartialEq for SchemaFile {
    fn eq(&self, other: &Self) -> bool {
        self.digest() == other.digest()
    }
}

impl Eq for SchemaFile {}
