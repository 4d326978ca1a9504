//! Finds a field in Protobuf's binary encoding, as a parser would: of a scalar or a `oneof` the last
//! occurrence counts, and those of a message merge.

mod schema;
mod wire;

use std::collections::BTreeMap;

use prost_types::field_descriptor_proto::Type;
use schema::{Field, Kind, Message};
pub use schema::{Schema, imports};
use smallvec::SmallVec;
use wire::{Wire, elements, scan};

use super::Selection;
use super::canonical::{Except, Flaw, Hex, Outcome, Writer, deeper};
use super::cursor::unzigzag;
use crate::rules::pointer::Step;

/// The occurrences of fields that one value may have in what is compared. Each takes memory.
const OCCURRENCES_MAX: usize = 1_000_000;

type Wires<'a> = SmallVec<[Wire<'a>; 1]>;

pub fn write(
    (schema, message): (&Schema, usize),
    bytes: &[u8],
    selection: Selection,
    out: Writer,
) -> Outcome {
    let mut walk = Walk { schema, occurrences: 0, out };
    let wanted = Wanted { path: selection.path, except: &Except::new(selection.except), depth: 0 };
    walk.single(Kind::Message(message), &[Wire { bytes, ..Wire::default() }], wanted)
}

struct Walk<'a> {
    schema: &'a Schema,
    occurrences: usize,
    out: Writer<'a>,
}

/// What is to be written of one place in the value.
#[derive(Clone, Copy)]
struct Wanted<'w> {
    path: &'w [Step],
    except: &'w Except<'w>,
    depth: usize,
}

impl<'w> Wanted<'w> {
    /// The next step of the path, and what is wanted of the place that it leads to.
    fn step(self) -> Option<(&'w Step, Self)> {
        self.path.split_first().map(|(step, path)| (step, Self { path, ..self }))
    }
}

impl<'a> Walk<'a> {
    fn single(&mut self, kind: Kind, wires: &[Wire<'a>], wanted: Wanted) -> Outcome {
        let wanted = Wanted { depth: deeper(wanted.depth)?, ..wanted };
        match (kind, wanted.step()) {
            (Kind::Message(at), Some((step, below))) => {
                self.find(&self.schema.messages[at], wires, step, below)
            }
            (Kind::Message(at), None) => self.copy(&self.schema.messages[at], wires, wanted),
            (_, Some(_)) => Err(Flaw::NoField),
            (Kind::Opaque, None) => self.opaque(wires),
            (_, None) => self.scalar(kind, wires.last().copied().unwrap_or_default()),
        }
    }

    fn find(&mut self, message: &'a Message, parts: &[Wire<'a>], step: &Step, below: Wanted) -> Outcome {
        let field = message.fields.iter().find(|field| field.name == step.name);
        let (number, oneof) = field.map_or((0, None), |field| (field.number, field.oneof));
        let mut wires = Wires::new();
        for part in parts {
            scan(message, part.bytes, |found, other, wire| {
                if found == number {
                    self.count()?;
                    wires.push(wire);
                } else if oneof.is_some() && other.is_some_and(|other| other.oneof == oneof) {
                    wires.clear();
                }
                Ok(())
            })?;
        }
        // A producer that forgot to set its id would otherwise have every record dropped but one.
        match field.zip(wires.last()) {
            Some((field, last)) if field.is_repeated || !field.kind.is_default(last) => {
                self.field(field, &wires, below)
            }
            _ => Err(Flaw::NoField),
        }
    }

    fn copy(&mut self, message: &'a Message, parts: &[Wire<'a>], wanted: Wanted) -> Outcome {
        let object = self.out.open();
        for (number, wires) in self.gather(message, parts)? {
            // What the schema does not know may still tell two events apart.
            let Some(field) = message.numbered(number) else {
                let member = self.out.own_member(number)?;
                self.opaque(&wires)?;
                self.out.end_member(member)?;
                continue;
            };
            let is_absent = match field.kind {
                Kind::Opaque | Kind::Message(_) => false,
                _ if field.is_repeated => elements(field.kind, &wires, |_, _| Err(Flaw::NoField)).is_ok(),
                kind => !field.has_presence && wires.last().is_none_or(|last| kind.is_default(last)),
            };
            if let Some(except) = &wanted.except.below(&field.name).filter(|_| !is_absent) {
                let member = self.out.member(&field.name)?;
                self.field(field, &wires, Wanted { except, ..wanted })?;
                self.out.end_member(member)?;
            }
        }
        self.out.close_record(object, &message.name)
    }

    /// The occurrences that count, by field number.
    fn gather(&mut self, message: &'a Message, parts: &[Wire<'a>]) -> Outcome<BTreeMap<u32, Wires<'a>>> {
        let (mut fields, mut oneofs) = (BTreeMap::<u32, Wires>::new(), BTreeMap::new());
        for part in parts {
            scan(message, part.bytes, |number, field, wire| {
                let earlier = field.and_then(|field| oneofs.insert(field.oneof?, number));
                if let Some(earlier) = earlier.filter(|&earlier| earlier != number) {
                    fields.remove(&earlier);
                }
                fields.entry(number).or_default().push(wire);
                self.count()
            })?;
        }
        Ok(fields)
    }

    fn field(&mut self, field: &Field, wires: &[Wire<'a>], wanted: Wanted) -> Outcome {
        match (field.kind, wanted.step()) {
            (kind, _) if !field.is_repeated || kind == Kind::Opaque => self.single(kind, wires, wanted),
            (Kind::Message(at), _) if self.schema.messages[at].is_map_entry => {
                self.map(&self.schema.messages[at], wires, wanted)
            }
            (kind, Some((step, below))) => {
                let mut found = None;
                elements(kind, wires, |index, wire| {
                    found = found.or((step.index == Some(index)).then_some(wire));
                    Ok(())
                })?;
                self.single(kind, &[found.ok_or(Flaw::NoField)?], below)
            }
            (kind, None) => {
                self.out.literal(b"[")?;
                elements(kind, wires, |index, wire| match &self.out.element(index, wanted.except)? {
                    Some(except) => self.single(kind, &[wire], Wanted { except, ..wanted }),
                    None => Ok(()),
                })?;
                self.out.literal(b"]")
            }
        }
    }

    fn map(&mut self, entry: &'a Message, wires: &[Wire<'a>], wanted: Wanted) -> Outcome {
        let (key, value) = entry.numbered(1).zip(entry.numbered(2)).ok_or(Flaw::Malformed)?;
        let mut entries = BTreeMap::new();
        for &wire in wires {
            let mut fields = self.gather(entry, &[wire])?;
            let name = fields.remove(&1).and_then(|mut wires| wires.pop()).unwrap_or_default();
            let name = match key.kind {
                Kind::Scalar(Type::String) => str::from_utf8(name.bytes).ok().map(str::to_owned),
                Kind::Scalar(Type::Bool) => Some((name.number != 0).to_string()),
                Kind::Scalar(scalar) => integer(scalar, name.number).map(|number| number.to_string()),
                _ => None,
            };
            entries.insert(name.ok_or(Flaw::Malformed)?, fields.remove(&2).unwrap_or_default());
        }
        if let Some((step, below)) = wanted.step() {
            return self.single(value.kind, entries.get(&step.name).ok_or(Flaw::NoField)?, below);
        }
        let object = self.out.open();
        for (name, wires) in &entries {
            if let Some(except) = &wanted.except.below(name) {
                let member = self.out.member(name)?;
                self.single(value.kind, wires, Wanted { except, ..wanted })?;
                self.out.end_member(member)?;
            }
        }
        self.out.close(object)
    }

    fn scalar(&mut self, kind: Kind, Wire { number, bytes, .. }: Wire) -> Outcome {
        match kind {
            // By name: a symbol that is renamed may have changed its meaning.
            Kind::Enum(at) => match (&self.schema.enums[at], number as i32) {
                (known, number) if known.symbols.contains_key(&number) => {
                    self.out.typed(&known.name, &known.symbols[&number])
                }
                (known, number) => self.out.typed(&known.name, number),
            },
            Kind::Scalar(Type::String) => self.out.utf8(bytes),
            Kind::Scalar(Type::Bytes) => self.out.bytes(bytes),
            Kind::Scalar(Type::Bool) => self.out.number(number != 0),
            Kind::Scalar(Type::Float) => self.out.float(f32::from_bits(number as u32).into()),
            Kind::Scalar(Type::Double) => self.out.float(f64::from_bits(number)),
            Kind::Scalar(scalar) => self.out.number(integer(scalar, number).ok_or(Flaw::Malformed)?),
            Kind::Message(_) | Kind::Opaque => Err(Flaw::Malformed),
        }
    }

    fn opaque(&mut self, wires: &[Wire]) -> Outcome {
        self.out.literal(b"[")?;
        for (index, Wire { wire_type, number, bytes }) in wires.iter().enumerate() {
            self.out.element(index, &Except::default())?;
            self.out.typed("wire", format_args!("{wire_type} {number} {}", Hex(bytes)))?;
        }
        self.out.literal(b"]")
    }

    #[inline]
    fn count(&mut self) -> Outcome {
        self.occurrences += 1;
        if self.occurrences <= OCCURRENCES_MAX { Ok(()) } else { Err(Flaw::Malformed) }
    }
}

fn integer(scalar: Type, bits: u64) -> Option<i128> {
    Some(match scalar {
        Type::Int32 | Type::Sfixed32 => (bits as i32).into(),
        Type::Uint32 | Type::Fixed32 => (bits as u32).into(),
        Type::Int64 | Type::Sfixed64 => (bits as i64).into(),
        Type::Uint64 | Type::Fixed64 => bits.into(),
        Type::Sint32 => unzigzag((bits as u32).into()).into(),
        Type::Sint64 => unzigzag(bits).into(),
        _ => return None,
    })
}
