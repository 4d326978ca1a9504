//! Protobuf's tags, and the values that follow them.

use prost_types::field_descriptor_proto::Type;

use super::schema::{Field, Kind, Message};
use crate::rules::value::canonical::{Flaw, Outcome, deeper};
use crate::rules::value::cursor::Cursor;

const VARINT: u8 = 0;
const FIXED_64: u8 = 1;
const DELIMITED: u8 = 2;
const GROUP_START: u8 = 3;
const GROUP_END: u8 = 4;
const FIXED_32: u8 = 5;

/// One occurrence of a field. The default is that of every type.
#[derive(Clone, Copy, Debug, Default)]
pub struct Wire<'a> {
    pub wire_type: u8,
    pub number: u64,
    pub bytes: &'a [u8],
}

/// Gives `each` the number of every field in the bytes, what the schema says of it, and its value.
#[inline(always)]
pub fn scan<'a>(
    message: &'a Message,
    bytes: &'a [u8],
    mut each: impl FnMut(u32, Option<&'a Field>, Wire<'a>) -> Outcome,
) -> Outcome {
    let mut bytes = Cursor(bytes);
    while !bytes.0.is_empty() {
        let (number, wire_type) = tag(&mut bytes)?;
        let field = message.numbered(number);
        let fits = |field: &Field| {
            field.kind.wire_type().is_none_or(|own| own == wire_type)
                || field.is_repeated && wire_type == DELIMITED
        };
        if !field.is_none_or(fits) {
            return Err(Flaw::Malformed);
        }
        each(number, field, read(&mut bytes, (number, wire_type), 0)?)?;
    }
    Ok(())
}

/// Gives `each` the elements of a repeated field, which may be packed, or not, or both.
pub fn elements<'a>(
    kind: Kind,
    wires: &[Wire<'a>],
    mut each: impl FnMut(usize, Wire<'a>) -> Outcome,
) -> Outcome {
    let mut indexes = 0..;
    let mut each = |wire| each(indexes.next().unwrap_or_default(), wire);
    for &wire in wires {
        match kind.wire_type().filter(|&own| own != wire.wire_type) {
            None => each(wire)?,
            Some(own) => {
                let mut packed = Cursor(wire.bytes);
                while !packed.0.is_empty() {
                    each(read(&mut packed, (0, own), 0)?)?;
                }
            }
        }
    }
    Ok(())
}

#[inline(always)]
fn tag(bytes: &mut Cursor) -> Outcome<(u32, u8)> {
    let tag = u32::try_from(bytes.varint()?).ok().filter(|tag| tag >> 3 > 0).ok_or(Flaw::Malformed)?;
    Ok((tag >> 3, tag as u8 & 7))
}

#[inline(always)]
fn read<'a>(bytes: &mut Cursor<'a>, (field, wire_type): (u32, u8), depth: usize) -> Outcome<Wire<'a>> {
    let (number, bytes) = match wire_type {
        VARINT => (bytes.varint()?, &[][..]),
        FIXED_64 => (u64::from_le_bytes(bytes.array()?), &[][..]),
        FIXED_32 => (u32::from_le_bytes(bytes.array()?).into(), &[][..]),
        DELIMITED => (0, bytes.varint().and_then(|len| bytes.take(len))?),
        GROUP_START => (0, group(bytes, field, deeper(depth)?)?),
        _ => return Err(Flaw::Malformed),
    };
    Ok(Wire { wire_type, number, bytes })
}

#[cold]
fn group<'a>(bytes: &mut Cursor<'a>, field: u32, depth: usize) -> Outcome<&'a [u8]> {
    let start = bytes.0;
    loop {
        let inside = &start[..start.len() - bytes.0.len()];
        match tag(bytes)? {
            (number, GROUP_END) if number == field => return Ok(inside),
            tag => read(bytes, tag, depth)?,
        };
    }
}

impl Kind {
    #[inline(always)]
    fn wire_type(self) -> Option<u8> {
        Some(match self {
            Self::Opaque => return None,
            Self::Message(_) | Self::Scalar(Type::String | Type::Bytes) => DELIMITED,
            Self::Scalar(Type::Double | Type::Fixed64 | Type::Sfixed64) => FIXED_64,
            Self::Scalar(Type::Float | Type::Fixed32 | Type::Sfixed32) => FIXED_32,
            Self::Enum(_) | Self::Scalar(_) => VARINT,
        })
    }

    /// Whether the value is zero, false or empty. A 32-bit type takes the low half of a varint.
    pub fn is_default(self, wire: &Wire) -> bool {
        match self {
            Self::Message(_) => false,
            Self::Enum(_) | Self::Scalar(Type::Int32 | Type::Uint32 | Type::Sint32) => {
                wire.number as u32 == 0
            }
            _ => wire.number == 0 && wire.bytes.is_empty(),
        }
    }
}
