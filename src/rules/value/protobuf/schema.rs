//! A Protobuf file and its imports as lists of messages and enums.
//!
//! protox parses, and names are resolved here. Its own linker wants every import, and registries leave
//! out those that come with a serializer, such as `confluent/meta.proto`. A type that cannot be found is
//! compared as bytes.

use std::collections::{BTreeMap, HashMap};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use prost::Message as _;
use prost_types::field_descriptor_proto::{Label, Type};
use prost_types::{DescriptorProto, EnumDescriptorProto, FieldDescriptorProto, FileDescriptorProto};
use protox::file::{File, FileResolver, GoogleFileResolver};

use crate::rules::value::schema::NAME_BYTES_MAX;
use crate::rules::value::{Document, SchemaError};

#[derive(Debug, Default)]
pub struct Schema {
    pub(super) messages: Vec<Message>,
    pub(super) enums: Vec<Enum>,
    /// The file's own messages, in order.
    top_level: Vec<usize>,
    /// The message of values that name none.
    pub chosen: Option<usize>,
}

#[derive(Debug)]
pub(super) struct Message {
    pub name: String,
    /// Ascending by number.
    pub fields: Vec<Field>,
    pub is_map_entry: bool,
    nested: Vec<usize>,
}

#[derive(Debug)]
pub(super) struct Field {
    pub number: u32,
    pub name: String,
    pub kind: Kind,
    pub is_repeated: bool,
    /// Whether its default differs from its absence.
    pub has_presence: bool,
    pub oneof: Option<i32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Scalar(Type),
    Enum(usize),
    Message(usize),
    /// A group, or a type that no file defines.
    Opaque,
}

#[derive(Debug)]
pub(super) struct Enum {
    pub name: String,
    pub symbols: BTreeMap<i32, String>,
}

#[derive(Default)]
struct Linker<'f> {
    schema: Schema,
    types: HashMap<String, Kind>,
    /// For each message, its descriptor and whether it is in proto3.
    sources: Vec<(&'f DescriptorProto, bool)>,
}

impl Schema {
    pub fn compile(own: &Document, others: &[Document]) -> Result<Self, SchemaError> {
        let mut files = std::iter::once(own).chain(others).map(parse).collect::<Result<Vec<_>, _>>()?;
        let mut imported: Vec<_> = files.iter().flat_map(|file| file.dependency.clone()).collect();
        imported.sort();
        imported.dedup();
        let well_known = imported.iter().filter_map(|name| GoogleFileResolver::new().open_file(name).ok());
        files.extend(well_known.map(|file| file.file_descriptor_proto().clone()));

        let mut linker = Linker::default();
        for (index, file) in files.iter().enumerate() {
            let messages = linker.declare(
                file.package(),
                &file.message_type,
                &file.enum_type,
                file.syntax() == "proto3",
            )?;
            if index == 0 {
                linker.schema.top_level = messages;
            }
        }
        for (at, (source, is_proto3)) in std::mem::take(&mut linker.sources).into_iter().enumerate() {
            source.field.iter().try_for_each(|field| checked(field.name().to_owned()).map(drop))?;
            let mut fields: Vec<_> =
                source.field.iter().map(|field| linker.field(at, field, is_proto3)).collect();
            fields.sort_by_key(|field| field.number);
            if fields.windows(2).any(|pair| pair[0].number == pair[1].number) {
                return Err(SchemaError::new(format!("{} uses a field number twice", source.name())));
            }
            linker.schema.messages[at].fields = fields;
        }
        Ok(linker.schema)
    }

    pub fn name_bytes(&self) -> usize {
        let names = self.messages.iter().map(|message| &message.name);
        names.chain(self.enums.iter().map(|known| &known.name)).map(String::len).sum()
    }

    /// By its name, with or without the package. No name will do for a file that has one message.
    pub fn choose(&mut self, name: Option<&str>) -> Result<(), SchemaError> {
        let exact = |name: &str| self.messages.iter().position(|message| message.name == name);
        self.chosen = match (name, &self.top_level[..]) {
            (Some(name), _) => exact(name.trim_start_matches('.')).or(self.top_level_named(name.as_bytes())),
            (None, &[only]) => Some(only),
            (None, _) => None,
        };
        let names: Vec<_> = self.top_level.iter().map(|&at| self.messages[at].name.as_str()).collect();
        let problem = format!("set `message` to the one that the values are: it has {}", names.join(", "));
        self.chosen.map(drop).ok_or(SchemaError::new(if names.is_empty() {
            "it has no message"
        } else {
            &problem
        }))
    }

    #[inline]
    pub fn top_level(&self, index: usize) -> Option<usize> {
        self.top_level.get(index).copied()
    }

    pub fn top_level_named(&self, name: &[u8]) -> Option<usize> {
        let is_named =
            |&at: &usize| self.messages[at].name.rsplit('.').next().map(str::as_bytes) == Some(name);
        self.top_level.iter().copied().find(is_named)
    }

    /// Serializers differ on whether a map's entry type takes an index. `None` where that matters.
    pub fn nested(&self, outer: usize, index: usize) -> Option<usize> {
        let (nested, is_declared) =
            (&self.messages[outer].nested, |at: &&usize| !self.messages[**at].is_map_entry);
        match (nested.get(index).filter(is_declared), nested.iter().filter(is_declared).nth(index)) {
            (Some(one), Some(other)) if one != other => None,
            (one, other) => one.or(other).copied(),
        }
    }
}

impl Message {
    #[inline(always)]
    pub fn numbered(&self, number: u32) -> Option<&Field> {
        // Most messages number their fields from 1 with no gap.
        let usual = self.fields.get((number as usize).wrapping_sub(1)).filter(|field| field.number == number);
        usual.or_else(|| {
            self.fields.get(self.fields.binary_search_by_key(&number, |field| field.number).ok()?)
        })
    }
}

pub fn imports(document: &Document) -> Result<Vec<String>, SchemaError> {
    let is_own = |name: &String| !name.starts_with("google/") && !name.starts_with("confluent/");
    Ok(parse(document)?.dependency.into_iter().filter(is_own).collect())
}

/// Confluent's serializers outside Java register a descriptor in base64, and some registries return it so.
fn parse(document: &Document) -> Result<FileDescriptorProto, SchemaError> {
    if let Ok(descriptor) = BASE64_STANDARD.decode(&document.text) {
        return FileDescriptorProto::decode(&descriptor[..]).map_err(SchemaError::new);
    }
    // Only this form of the error has the line.
    let file = File::from_source(&document.name, &document.text);
    Ok(file.map_err(|error| SchemaError::new(format!("{error:?}")))?.file_descriptor_proto().clone())
}

impl<'f> Linker<'f> {
    fn declare(
        &mut self,
        scope: &str,
        messages: &'f [DescriptorProto],
        enums: &[EnumDescriptorProto],
        is_proto3: bool,
    ) -> Result<Vec<usize>, SchemaError> {
        for source in enums {
            let name = checked(qualified(scope, source.name()))?;
            // Of aliases the first counts.
            let symbols =
                source.value.iter().rev().map(|value| Ok((value.number(), checked(value.name().into())?)));
            self.types.entry(name.clone()).or_insert(Kind::Enum(self.schema.enums.len()));
            self.schema.enums.push(Enum { name, symbols: symbols.collect::<Result<_, SchemaError>>()? });
        }
        let declare = |source: &'f DescriptorProto| {
            let (name, at) = (checked(qualified(scope, source.name()))?, self.schema.messages.len());
            self.types.entry(name.clone()).or_insert(Kind::Message(at));
            self.sources.push((source, is_proto3));
            let (fields, nested, is_map_entry) = (Vec::new(), Vec::new(), is_map_entry(source));
            self.schema.messages.push(Message { name: name.clone(), fields, is_map_entry, nested });
            self.schema.messages[at].nested =
                self.declare(&name, &source.nested_type, &source.enum_type, is_proto3)?;
            Ok(at)
        };
        messages.iter().map(declare).collect()
    }

    fn field(&self, message: usize, source: &FieldDescriptorProto, is_proto3: bool) -> Field {
        let kind = match source.r#type.map(|_| source.r#type()) {
            Some(Type::Group) => Kind::Opaque,
            Some(Type::Message | Type::Enum) | None => {
                self.resolve(&self.schema.messages[message].name, source.type_name()).unwrap_or(Kind::Opaque)
            }
            Some(scalar) => Kind::Scalar(scalar),
        };
        Field {
            number: source.number() as u32,
            name: source.name().to_owned(),
            kind,
            is_repeated: source.label() == Label::Repeated,
            has_presence: !is_proto3 || source.oneof_index.is_some() || source.proto3_optional(),
            oneof: source.oneof_index,
        }
    }

    /// A name that begins with a dot is whole. Any other is looked for from the innermost scope outwards.
    fn resolve(&self, scope: &str, name: &str) -> Option<Kind> {
        if let Some(whole) = name.strip_prefix('.').or((name.len() > NAME_BYTES_MAX).then_some(name)) {
            return self.types.get(whole).copied();
        }
        let outer = scope.rmatch_indices('.').map(|(at, _)| &scope[..at]);
        let mut scopes = [scope].into_iter().chain(outer).chain([""]);
        scopes.find_map(|scope| self.types.get(&qualified(scope, name)).copied())
    }
}

/// Confluent's registry spells a map's entry type out, with this option.
fn is_map_entry(message: &DescriptorProto) -> bool {
    message.options.as_ref().is_some_and(|options| {
        let mut spelt_out =
            options.uninterpreted_option.iter().filter(|option| option.identifier_value() == "true");
        options.map_entry()
            || spelt_out.any(|option| option.name.iter().all(|part| part.name_part == "map_entry"))
    })
}

fn qualified(scope: &str, name: &str) -> String {
    if scope.is_empty() { name.to_owned() } else { format!("{scope}.{name}") }
}

/// A descriptor's names have not been through the parser.
fn checked(name: String) -> Result<String, SchemaError> {
    let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b'.'));
    match is_plain && name.len() <= NAME_BYTES_MAX {
        true => Ok(name),
        false => Err(SchemaError::new("it has a name that is no identifier, or has over 1,000 bytes")),
    }
}
