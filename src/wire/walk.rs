//! Passes over the fields of a flexible message as its bytes arrive, holding none of them.

use super::WireError;

/// What a field looks like to someone who only wants to get past it.
#[derive(Clone, Copy, Debug)]
pub enum Field {
    Fixed(usize),
    /// A string, bytes or records.
    Compact,
    Array(&'static [Field]),
    Tags,
    TagNumber,
    TagValue,
}

/// The message, its topics, their partitions, an array in those, and its elements' tags.
const DEPTH_MAX: usize = 5;

#[derive(Debug)]
pub struct Walk {
    levels: [Level; DEPTH_MAX],
    depth: usize,
    bytes_to_skip: usize,
    /// A varint that has only partly arrived.
    varint: u64,
    varint_bits: u32,
}

#[derive(Clone, Copy, Debug, Default)]
struct Level {
    element: &'static [Field],
    elements_left: u32,
    fields_left: &'static [Field],
}

impl Walk {
    pub fn new(fields: &'static [Field]) -> Self {
        let levels = [Level { fields_left: fields, ..Level::default() }; DEPTH_MAX];
        Self { levels, depth: 0, bytes_to_skip: 0, varint: 0, varint_bits: 0 }
    }

    /// Goes on through the next bytes. If the last field ends among them, returns those after it.
    pub fn advance<'a>(&mut self, mut bytes: &'a [u8]) -> Result<Option<&'a [u8]>, WireError> {
        loop {
            let Some(rest) = bytes.get(self.bytes_to_skip..) else {
                self.bytes_to_skip -= bytes.len();
                return Ok(None);
            };
            (bytes, self.bytes_to_skip) = (rest, 0);

            let level = self.levels.get_mut(self.depth).ok_or(WireError::Invalid("it nests too deeply"))?;
            let Some((&field, later)) = level.fields_left.split_first() else {
                if level.elements_left > 0 {
                    level.elements_left -= 1;
                    level.fields_left = level.element;
                } else if self.depth > 0 {
                    self.depth -= 1;
                } else {
                    return Ok(Some(bytes));
                }
                continue;
            };
            if let Field::Fixed(len) = field {
                level.fields_left = later;
                self.bytes_to_skip = len;
                continue;
            }

            let Some((&byte, rest)) = bytes.split_first() else { return Ok(None) };
            bytes = rest;
            self.varint |= u64::from(byte & 0x7f) << self.varint_bits;
            self.varint_bits += 7;
            if self.varint_bits > 35 {
                return Err(WireError::Invalid("a varint is too long"));
            }
            if byte < 0x80 {
                level.fields_left = later;
                let number = std::mem::take(&mut self.varint) as u32;
                self.varint_bits = 0;
                self.enter(field, number);
            }
        }
    }

    /// Acts on the varint that starts this field.
    fn enter(&mut self, field: Field, number: u32) {
        let (element, elements_left): (&[Field], _) = match field {
            Field::Array(element) => (element, number.saturating_sub(1)),
            Field::Tags => (&[Field::TagNumber, Field::TagValue], number),
            Field::Compact => return self.bytes_to_skip = number.saturating_sub(1) as usize,
            Field::TagValue => return self.bytes_to_skip = number as usize,
            Field::Fixed(_) | Field::TagNumber => return,
        };
        if elements_left > 0 {
            self.depth += 1;
            if let Some(level) = self.levels.get_mut(self.depth) {
                *level = Level { element, elements_left, fields_left: &[] };
            }
        }
    }
}
