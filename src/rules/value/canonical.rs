//! The form in which values are compared: equal texts mean equal values, whoever reads them.
//!
//! It is JSON with no spacing, strings escaped one way, and members sorted by name. Members that share
//! a name keep their order, since readers disagree on which one counts. What JSON has no word for is
//! a string that begins with `\/`, an escape that no text is given: `"\/date 19000"`, or the member
//! `"\/":"shop.Order"` for a record's type. Fingerprints are hashes of it, so it is a stored format.

use std::fmt::Display;
use std::io::Write;

use crate::rules::pointer::{Pointer, Step};

/// A value with more arrays and objects inside each other has no identity.
const DEPTH_MAX: usize = 128;
/// Nor has one with more members in the objects that are open at once: each takes memory to sort.
const MEMBERS_MAX: usize = 100_000;
/// A schema's names are repeated for each of an array's records, so a short value can have a long text.
const GROWTH_MAX: usize = 128;
const GROWTH_BYTES: std::ops::RangeInclusive<usize> = 16 << 10..=64 << 20;
/// Stands for an array element that is left out, so that the others keep their places.
const LEFT_OUT: u8 = b'*';

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flaw {
    /// The field is missing, empty or ambiguous.
    NoField,
    /// The value is not in its format, or exceeds a limit.
    Malformed,
}

pub type Outcome<T = ()> = Result<T, Flaw>;

/// Memory that is reused from record to record.
#[derive(Default)]
pub struct Space {
    /// The members of every object that is open, outermost first.
    members: Vec<Member>,
    unsorted: Vec<u8>,
}

/// Positions in the output.
pub struct Member {
    start: usize,
    name_end: usize,
    end: usize,
}

pub struct Object {
    start: usize,
    first_member: usize,
}

pub struct Writer<'a> {
    space: &'a mut Space,
    out: &'a mut Vec<u8>,
    start: usize,
    end_max: usize,
}

impl Space {
    /// Appends what `walk` makes of the payload, unless that is empty.
    pub fn write(
        &mut self,
        payload: &[u8],
        out: &mut Vec<u8>,
        walk: impl FnOnce(Writer) -> Outcome,
    ) -> Outcome {
        self.members.clear();
        let growth = (payload.len() * GROWTH_MAX).clamp(*GROWTH_BYTES.start(), *GROWTH_BYTES.end());
        let start = out.len();
        walk(Writer { space: self, out, start, end_max: start + payload.len() + growth })?;
        match &out[start..] {
            b"" | b"null" | b"\"\"" | b"[]" | b"{}" | br#""\/0x""# => Err(Flaw::NoField),
            _ => Ok(()),
        }
    }
}

impl Writer<'_> {
    /// A number, `true`, `false` or `null`, or punctuation.
    pub fn literal(&mut self, text: &[u8]) -> Outcome {
        self.out.extend_from_slice(text);
        Ok(())
    }

    pub fn number(&mut self, number: impl Display) -> Outcome {
        write!(self.out, "{number}").map_err(|_| Flaw::Malformed)
    }

    pub fn float(&mut self, number: f64) -> Outcome {
        match number.is_finite() {
            true => self.number(format_args!("{number:?}")),
            false => self.typed("float", format_args!("{:x}", number.to_bits())),
        }
    }

    pub fn text(&mut self, text: &str) -> Outcome {
        serde_json::to_writer(&mut *self.out, text).map_err(|_| Flaw::Malformed)
    }

    pub fn utf8(&mut self, text: &[u8]) -> Outcome {
        self.text(str::from_utf8(text).map_err(|_| Flaw::Malformed)?)
    }

    pub fn bytes(&mut self, bytes: &[u8]) -> Outcome {
        self.number(format_args!(r#""\/{}""#, Hex(bytes)))
    }

    /// Neither may hold anything that JSON escapes.
    pub fn typed(&mut self, kind: &str, value: impl Display) -> Outcome {
        self.number(format_args!(r#""\/{kind} {value}""#))
    }

    /// Begins an array's element. Returns what to leave out of it, or `None` if it is left out whole.
    pub fn element<'p>(&mut self, index: usize, except: &Except<'p>) -> Outcome<Option<Except<'p>>> {
        self.check_length()?;
        self.out.extend((index > 0).then_some(b','));
        let below = except.narrow(|step| step.index == Some(index));
        self.out.extend(below.is_none().then_some(LEFT_OUT));
        Ok(below)
    }

    pub fn open(&mut self) -> Object {
        Object { start: self.out.len(), first_member: self.space.members.len() }
    }

    /// Its value follows, and then `end_member`.
    pub fn member(&mut self, name: &str) -> Outcome<Member> {
        self.named(|writer| writer.text(name))
    }

    /// A member that no field's name can be taken for.
    pub fn own_member(&mut self, name: impl Display) -> Outcome<Member> {
        self.named(|writer| writer.number(format_args!(r#""\/{name}""#)))
    }

    fn named(&mut self, write_name: impl FnOnce(&mut Self) -> Outcome) -> Outcome<Member> {
        let start = self.out.len();
        write_name(self)?;
        let name_end = self.out.len();
        self.out.push(b':');
        self.check_length().map(|()| Member { start, name_end, end: name_end })
    }

    pub fn end_member(&mut self, member: Member) -> Outcome {
        if self.space.members.len() == MEMBERS_MAX {
            return Err(Flaw::Malformed);
        }
        self.space.members.push(Member { end: self.out.len(), ..member });
        self.check_length()
    }

    /// Closes an object that has a type. One that is all there is, and has no members, stays empty.
    pub fn close_record(&mut self, object: Object, type_name: &str) -> Outcome {
        if self.out.len() > self.start {
            let member = self.own_member("")?;
            self.text(type_name)?;
            self.end_member(member)?;
        }
        self.close(object)
    }

    /// Turns the members written since `open` into a sorted object.
    pub fn close(&mut self, Object { start, first_member }: Object) -> Outcome {
        let Space { members, unsorted } = self.space;
        let out = &mut *self.out;
        members[first_member..].sort_by_key(|member| &out[member.start..member.name_end]);
        unsorted.clear();
        unsorted.extend_from_slice(&out[start..]);
        out.truncate(start);
        out.push(b'{');
        for (index, member) in members.drain(first_member..).enumerate() {
            out.extend((index > 0).then_some(b','));
            out.extend_from_slice(&unsorted[member.start - start..member.end - start]);
        }
        out.push(b'}');
        Ok(())
    }

    fn check_length(&self) -> Outcome {
        if self.out.len() <= self.end_max { Ok(()) } else { Err(Flaw::Malformed) }
    }
}

/// The paths that are left out below one place in a value.
#[derive(Default)]
pub struct Except<'p>(Vec<&'p [Step]>);

impl<'p> Except<'p> {
    pub fn new(pointers: &'p [Pointer]) -> Self {
        Self(pointers.iter().map(|pointer| &pointer.0[..]).collect())
    }

    /// What to leave out below one member, or `None` if it is left out whole.
    pub fn below(&self, name: &str) -> Option<Self> {
        self.narrow(|step| step.name == name)
    }

    fn narrow(&self, leads_here: impl Fn(&Step) -> bool) -> Option<Self> {
        let here = self.0.iter().filter_map(|path| path.split_first()).filter(|(step, _)| leads_here(step));
        here.map(|(_, below)| (!below.is_empty()).then_some(below)).collect::<Option<_>>().map(Self)
    }
}

pub fn deeper(depth: usize) -> Outcome<usize> {
    if depth < DEPTH_MAX { Ok(depth + 1) } else { Err(Flaw::Malformed) }
}

pub struct Hex<'a>(pub &'a [u8]);

impl Display for Hex<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("0x")?;
        self.0.iter().try_for_each(|byte| write!(f, "{byte:02x}"))
    }
}
