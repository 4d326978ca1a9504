//! How serializers say which schema a value has: in a prefix, or in headers.

use std::fmt;

use super::cursor::Cursor;
use super::protobuf;
use crate::rules::schema_headers;
use crate::wire::record::Record;

/// Apicurio's name of a Protobuf message, within its file's package.
const MESSAGE_HEADER: &[u8] = b"apicurio.protobuf.type";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum SchemaName {
    /// Of four bytes, as Confluent and Apicurio 3 write it.
    Id(u32),
    /// Of eight bytes, in Apicurio 2's prefix.
    LongId(u64),
    Guid([u8; 16]),
    /// Apicurio numbers a schema's text and each version that has it, and a header says which it gives.
    ContentId(u64),
    GlobalId(u64),
}

#[derive(Clone, Copy)]
pub struct Framed<'a> {
    /// `None` for a value that is JSON if it is anything.
    pub schema: Option<SchemaName>,
    pub payload: &'a [u8],
    message: Message<'a>,
}

/// Where to find which of a Protobuf file's messages the payload is.
#[derive(Clone, Copy)]
enum Message<'a> {
    /// The schema says.
    Chosen,
    BeforePayload,
    Indexes(&'a [u8]),
    Named(&'a [u8]),
}

impl<'a> Framed<'a> {
    pub fn bare(payload: &'a [u8]) -> Self {
        Self { schema: None, payload, message: Message::Chosen }
    }

    /// As for a deserializer, a header comes before a prefix. `None` if headers are garbled, or disagree.
    #[inline]
    pub fn of(record: &Record<'a>, value: &'a [u8]) -> Option<Self> {
        if record.has_headers()
            && let Some(framed) = Self::by_headers(record, value)
        {
            return framed;
        }
        Some(match prefix(value) {
            Some((name, payload)) => Self { schema: Some(name), payload, message: Message::BeforePayload },
            None => Self::bare(value),
        })
    }

    fn by_headers(record: &Record<'a>, payload: &'a [u8]) -> Option<Option<Self>> {
        let apicurio = |id: &[u8], name: fn(u64) -> SchemaName| {
            let named = record.headers().filter(|(name, _)| *name == MESSAGE_HEADER).last();
            let message = named.and_then(|(_, name)| name).map_or(Message::BeforePayload, Message::Named);
            Some((name(u64::from_be_bytes(id.try_into().ok()?)), message))
        };
        let (mut found, mut is_json) = (None, false);
        schema_headers::visit(record, schema_headers::OF_VALUE, |header, value| {
            let named = match header {
                "__value_schema_id" => prefix(value).map(|(name, rest)| (name, Message::Indexes(rest))),
                "apicurio.value.globalId" => apicurio(value, SchemaName::GlobalId),
                "apicurio.value.contentId" => apicurio(value, SchemaName::ContentId),
                _ => return is_json |= (header, value) == ("apicurio.value.encoding", b"JSON"),
            };
            found = Some(named.filter(|_| found.is_none()));
        });
        let framed = |(name, message)| Self { schema: Some(name).filter(|_| !is_json), payload, message };
        Some(found?.map(framed))
    }

    /// The message, and its bytes.
    #[inline]
    pub fn message(&self, schema: &protobuf::Schema) -> Option<(usize, &'a [u8])> {
        let mut payload = Cursor(self.payload);
        let message = match (self.message, named_in_front(self.payload, schema)) {
            (Message::Chosen, _) => schema.chosen,
            (Message::Indexes(indexes), _) => by_indexes(&mut Cursor(indexes), schema),
            (_, Some(found)) => return Some(found),
            (Message::Named(name), None) => schema.top_level_named(name),
            (Message::BeforePayload, None) => by_indexes(&mut payload, schema),
        };
        Some((message?, payload.0))
    }
}

#[inline]
fn prefix(bytes: &[u8]) -> Option<(SchemaName, &[u8])> {
    let (name, rest) = match bytes {
        // No registry gives the id 0, so this is the high half of a longer one.
        [0, 0, 0, 0, 0, a, b, c, d, rest @ ..] => {
            (SchemaName::LongId(u32::from_be_bytes([*a, *b, *c, *d]).into()), rest)
        }
        [0, a, b, c, d, rest @ ..] => (SchemaName::Id(u32::from_be_bytes([*a, *b, *c, *d])), rest),
        [1, rest @ ..] => rest.split_first_chunk().map(|(guid, rest)| (SchemaName::Guid(*guid), rest))?,
        _ => return None,
    };
    Some((name, rest))
}

/// Apicurio puts a small message in front, whose one field is the name of the real one.
#[inline]
fn named_in_front<'a>(payload: &'a [u8], schema: &protobuf::Schema) -> Option<(usize, &'a [u8])> {
    let mut payload = Cursor(payload);
    let len = payload.varint().ok()?;
    let mut front = Cursor(payload.take(len).ok()?.strip_prefix(&[0x0a])?);
    let name = (front.varint().ok()? == front.0.len() as u64).then_some(front.0)?;
    Some((schema.top_level_named(name)?, payload.0))
}

/// Confluent gives a count, and the message's index at each level. A count of 0 is the first message.
#[inline]
fn by_indexes(bytes: &mut Cursor, schema: &protobuf::Schema) -> Option<usize> {
    let mut next = || usize::try_from(bytes.zigzag().ok()?).ok();
    let count = next()?;
    let outermost = schema.top_level(if count == 0 { 0 } else { next()? })?;
    (1..count).try_fold(outermost, |outer, _| schema.nested(outer, next()?))
}

impl fmt::Display for SchemaName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Id(id) => write!(f, "id {id}"),
            Self::LongId(id) => write!(f, "id {id}"),
            Self::Guid(guid) => write!(f, "GUID {}", uuid::Uuid::from_bytes(guid)),
            Self::ContentId(id) => write!(f, "content id {id}"),
            Self::GlobalId(id) => write!(f, "global id {id}"),
        }
    }
}
