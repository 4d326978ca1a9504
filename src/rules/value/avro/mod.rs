//! Finds a field in Avro's binary encoding.
//!
//! The bytes say nothing of themselves, so under a wrong schema any of them could pass for the field.
//! The walk therefore always goes to the end, which must be the value's.

mod schema;

pub use schema::Schema;
use schema::{Meaning, Node};

use super::Selection;
use super::canonical::{Except, Flaw, Hex, Outcome, Writer, deeper};
use super::cursor::Cursor;
use crate::rules::pointer::Step;

/// Nulls and empty records take no bytes, so a few bytes could declare any amount of work.
const STEPS_A_BYTE: usize = 16;
const STEPS_MIN: usize = 1024;

pub fn write(schema: &Schema, payload: &[u8], selection: Selection, out: Writer) -> Outcome {
    let steps_left = STEPS_MIN + STEPS_A_BYTE * payload.len();
    let mut walk = Walk { nodes: &schema.nodes, bytes: Cursor(payload), steps_left, out };
    match walk.find(schema.root, selection.path, &Except::new(selection.except), 0)? {
        _ if !walk.bytes.0.is_empty() => Err(Flaw::Malformed),
        true => Ok(()),
        false => Err(Flaw::NoField),
    }
}

struct Walk<'a> {
    nodes: &'a [Node],
    bytes: Cursor<'a>,
    steps_left: usize,
    out: Writer<'a>,
}

impl<'a> Walk<'a> {
    fn find(&mut self, node: usize, path: &[Step], except: &Except, depth: usize) -> Outcome<bool> {
        let Some((step, below)) = path.split_first() else {
            return self.copy(node, except, depth).map(|()| true);
        };
        let (mut places, mut is_found) = (0, false);
        let mut visit = |walk: &mut Self, node, is_wanted: bool| {
            places += usize::from(is_wanted);
            match is_wanted {
                true => walk.find(node, below, except, deeper(depth)?).map(|found| is_found = found),
                false => walk.skip(node, deeper(depth)?),
            }
        };
        match &self.nodes[node] {
            Node::Union(branches) => {
                let branch = *self.choose(branches)?;
                return self.find(branch, path, except, deeper(depth)?);
            }
            Node::Record { fields, .. } => {
                self.spend(fields.len())?;
                fields.iter().try_for_each(|(name, node)| visit(self, *node, *name == step.name))?;
            }
            &Node::Array(item) => self.items(|walk, index| visit(walk, item, step.index == Some(index)))?,
            &Node::Map(value) => self.items(|walk, _| {
                let is_wanted = walk.sized(None)? == step.name.as_bytes();
                visit(walk, value, is_wanted)
            })?,
            _ => self.skip(node, depth)?,
        }
        Ok(places == 1 && is_found)
    }

    #[inline(always)]
    fn skip(&mut self, node: usize, depth: usize) -> Outcome {
        match &self.nodes[node] {
            Node::Null => Ok(()),
            Node::Boolean => self.boolean().map(drop),
            Node::Int(_) => self.int().map(drop),
            Node::Long(_) => self.bytes.varint().map(drop),
            Node::Float => self.bytes.take(4).map(drop),
            Node::Double => self.bytes.take(8).map(drop),
            Node::String => self.sized(None).map(drop),
            Node::Bytes(size, _) => self.sized(*size).map(drop),
            Node::Enum { symbols, .. } => self.choose(symbols).map(drop),
            node => self.skip_nested(node, deeper(depth)?),
        }
    }

    fn skip_nested(&mut self, node: &'a Node, depth: usize) -> Outcome {
        match node {
            Node::Union(branches) => self.choose(branches).and_then(|&branch| self.skip(branch, depth)),
            Node::Record { fields, .. } => {
                self.spend(fields.len())?;
                fields.iter().try_for_each(|&(_, node)| self.skip(node, depth))
            }
            &Node::Array(item) => self.items(|walk, _| walk.skip(item, depth)),
            &Node::Map(value) => self.items(|walk, _| walk.sized(None).and_then(|_| walk.skip(value, depth))),
            _ => unreachable!("`skip` takes the rest"),
        }
    }

    fn copy(&mut self, node: usize, except: &Except, depth: usize) -> Outcome {
        match &self.nodes[node] {
            Node::Null => self.out.literal(b"null"),
            Node::Boolean => self.boolean().and_then(|flag| self.out.number(flag)),
            Node::Int(logical) => self.int().and_then(|number| self.whole(number.into(), *logical)),
            Node::Long(logical) => self.bytes.zigzag().and_then(|number| self.whole(number, *logical)),
            Node::Float => self.out.float(f32::from_le_bytes(self.bytes.array()?).into()),
            Node::Double => self.out.float(f64::from_le_bytes(self.bytes.array()?)),
            Node::String => self.sized(None).and_then(|text| self.out.utf8(text)),
            Node::Bytes(size, meaning) => self.sized(*size).and_then(|bytes| self.binary(bytes, meaning)),
            Node::Enum { name, symbols } => {
                self.choose(symbols).and_then(|symbol| self.out.typed(name, symbol))
            }
            Node::Union(branches) => {
                self.choose(branches).and_then(|&branch| self.copy(branch, except, deeper(depth)?))
            }
            Node::Record { name, fields } => {
                self.spend(fields.len())?;
                let object = self.out.open();
                fields
                    .iter()
                    .try_for_each(|(name, node)| self.member(name, *node, except, deeper(depth)?))?;
                self.out.close_record(object, name)
            }
            &Node::Array(item) => {
                self.out.literal(b"[")?;
                self.items(|walk, index| match walk.out.element(index, except)? {
                    Some(below) => walk.copy(item, &below, deeper(depth)?),
                    None => walk.skip(item, deeper(depth)?),
                })?;
                self.out.literal(b"]")
            }
            &Node::Map(value) => {
                let object = self.out.open();
                self.items(|walk, _| {
                    let name = str::from_utf8(walk.sized(None)?).map_err(|_| Flaw::Malformed)?;
                    walk.member(name, value, except, deeper(depth)?)
                })?;
                self.out.close(object)
            }
        }
    }

    fn member(&mut self, name: &str, node: usize, except: &Except, depth: usize) -> Outcome {
        let Some(below) = except.below(name) else { return self.skip(node, depth) };
        let member = self.out.member(name)?;
        self.copy(node, &below, depth)?;
        self.out.end_member(member)
    }

    fn whole(&mut self, number: i64, logical: Option<&str>) -> Outcome {
        match logical {
            Some(logical) => self.out.typed(logical, number),
            None => self.out.number(number),
        }
    }

    fn binary(&mut self, bytes: &[u8], meaning: &Meaning) -> Outcome {
        match (meaning, uuid::Uuid::from_slice(bytes)) {
            (Meaning::Uuid, Ok(uuid)) => self.out.text(&uuid.to_string()),
            (Meaning::Named(name), _) if !bytes.is_empty() => self.out.typed(name, Hex(bytes)),
            (Meaning::Decimal { scale }, _) if !bytes.is_empty() => {
                // Writers pad two's complement to different lengths.
                let is_padding = |pair: &&[u8]| matches!(pair, [0, ..0x80] | [0xff, 0x80..=0xff]);
                let digits = &bytes[bytes.windows(2).take_while(is_padding).count()..];
                self.out.typed("decimal", format_args!("{} scale {scale}", Hex(digits)))
            }
            _ => self.out.bytes(bytes),
        }
    }

    /// Reads the blocks of an array or a map. A negative count is followed by the block's size.
    #[inline(always)]
    fn items(&mut self, mut visit: impl FnMut(&mut Self, usize) -> Outcome) -> Outcome {
        let mut first = 0;
        loop {
            let count = self.bytes.zigzag()?;
            if count == 0 {
                return Ok(());
            } else if count < 0 {
                self.bytes.varint()?;
            }
            let count = usize::try_from(count.unsigned_abs()).map_err(|_| Flaw::Malformed)?;
            self.spend(count)?;
            (first..first + count).try_for_each(|index| visit(self, index))?;
            first += count;
        }
    }

    #[inline(always)]
    fn choose<T>(&mut self, choices: &'a [T]) -> Outcome<&'a T> {
        usize::try_from(self.bytes.zigzag()?).ok().and_then(|index| choices.get(index)).ok_or(Flaw::Malformed)
    }

    #[inline(always)]
    fn sized(&mut self, size: Option<usize>) -> Outcome<&'a [u8]> {
        match size {
            Some(size) => self.bytes.take(size),
            None => self.bytes.zigzag().and_then(|len| self.bytes.take(len)),
        }
    }

    #[inline(always)]
    fn int(&mut self) -> Outcome<i32> {
        self.bytes.zigzag()?.try_into().map_err(|_| Flaw::Malformed)
    }

    #[inline(always)]
    fn boolean(&mut self) -> Outcome<bool> {
        match self.bytes.array()? {
            [byte @ (0 | 1)] => Ok(byte == 1),
            _ => Err(Flaw::Malformed),
        }
    }

    #[inline(always)]
    fn spend(&mut self, steps: usize) -> Outcome {
        self.steps_left = self.steps_left.checked_sub(steps).ok_or(Flaw::Malformed)?;
        Ok(())
    }
}
