//! Reads the fields of a record's value, be it JSON, Avro or Protobuf, into one canonical form.

mod avro;
mod canonical;
mod cursor;
mod file;
mod framing;
mod json;
mod protobuf;
mod schema;

use std::collections::BTreeMap;
use std::io::Write;
use std::sync::Arc;

use canonical::{Flaw, Space, Writer};
pub use file::SchemaFile;
use framing::Framed;
pub use framing::SchemaName;
pub use schema::{Document, Format, Schema, SchemaError};

use super::pointer::{Pointer, Step};
use super::schema_headers;
use crate::wire::record::Record;

/// Gives the schemas that records name.
pub trait Registry: Sync {
    fn schema(&self, name: SchemaName) -> Result<Arc<Schema>, Fault>;
}

pub struct NoRegistry;

impl Registry for NoRegistry {
    fn schema(&self, _: SchemaName) -> Result<Arc<Schema>, Fault> {
        Err(Fault::NoRegistry)
    }
}

/// Why a value that names a schema could not be read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, thiserror::Error)]
pub enum Fault {
    /// The registry is being asked, and is worth waiting for.
    #[error("the schema registry has not answered yet")]
    Awaited,
    #[error("the schema registry is down, is slow or refuses the login")]
    RegistryAway,
    #[error("the value names a schema, and no schema registry is set")]
    NoRegistry,
    #[error("the schema registry does not have the value's schema")]
    UnknownSchema,
    #[error("the value's schema cannot be parsed")]
    UnusableSchema,
    #[error("the value does not match its schema")]
    Mismatch,
}

/// The field at `path`, less the fields below it that `except` names.
#[derive(Clone, Copy, Default)]
pub struct Selection<'a> {
    pub path: &'a [Step],
    pub except: &'a [Pointer],
}

/// Reads the values of one batch.
pub struct Values<'r> {
    file: Option<&'r SchemaFile>,
    registry: &'r dyn Registry,
    /// The registry is asked once a batch, so that copies within it are read alike.
    schemas: BTreeMap<SchemaName, Result<Arc<Schema>, Fault>>,
    space: Space,
}

impl<'r> Values<'r> {
    pub fn new(file: Option<&'r SchemaFile>, registry: &'r dyn Registry) -> Self {
        Self { file, registry, schemas: BTreeMap::new(), space: Space::default() }
    }

    /// Appends a selection of a value that is JSON, with or without a prefix. `None` if it is no identity.
    pub fn write_json(&mut self, value: &[u8], selection: Selection, out: &mut Vec<u8>) -> Option<()> {
        let (schema_id, text) = match value {
            [0, a, b, c, d, text @ ..] => (Some(u32::from_be_bytes([*a, *b, *c, *d])), text),
            _ => (None, value),
        };
        self.space.write(text, out, |writer| json::write(text, selection, writer)).ok()?;
        // Two kinds of event can have the same fields and differ only in their schema. A chosen
        // field is the same field under a newer schema.
        schema_id.filter(|_| selection.path.is_empty()).map_or(Ok(()), |id| write!(out, " schema {id}")).ok()
    }

    /// Appends a selection of a value in any format. It fails without a fault if that is missing or empty.
    pub fn write(
        &mut self,
        record: &Record,
        selection: Selection,
        out: &mut Vec<u8>,
    ) -> Result<Format, Option<Fault>> {
        let value = record.value.ok_or(None)?;
        let (framed, schema) = match self.file {
            Some(file) => (Framed::bare(value), Some(file.compiled().map_err(|_| Fault::UnusableSchema)?)),
            None => {
                let framed = Framed::of(record, value).ok_or(Fault::Mismatch)?;
                let named = framed.schema.map(|name| {
                    let known = self.schemas.entry(name).or_insert_with(|| self.registry.schema(name));
                    known.as_deref().map_err(|fault| *fault)
                });
                // JSON needs no schema, so without a registry it is read all the same.
                (framed, named.filter(|named| !matches!(named, Err(Fault::NoRegistry))).transpose()?)
            }
        };
        let payload = framed.payload;
        let write = |writer: Writer| match schema {
            Some(Schema::Avro(schema)) => avro::write(schema, payload, selection, writer),
            Some(Schema::Protobuf(schema)) => {
                let (message, payload) = framed.message(schema).ok_or(Flaw::Malformed)?;
                protobuf::write((schema, message), payload, selection, writer)
            }
            Some(Schema::Json) | None => json::write(payload, selection, writer),
        };
        self.space.write(payload, out, write).map_err(|flaw| match flaw {
            Flaw::Malformed if schema.is_some() => Some(Fault::Mismatch),
            Flaw::Malformed if framed.schema.is_some() => Some(Fault::NoRegistry),
            _ => None,
        })?;
        let format = schema.map_or(Format::Json, Schema::format);
        // Avro and Protobuf name their types. Two kinds of JSON event may differ only in their schema.
        if format == Format::Json && selection.path.is_empty() {
            let prefix = &value[..value.len() - payload.len()];
            write!(out, " {}", prefix.escape_ascii()).map_err(|_| None)?;
            schema_headers::show(record, schema_headers::OF_VALUE, out);
        }
        Ok(format)
    }
}
