//! Writes JSON in a canonical form: equal texts mean equal values, whoever reads them.
//!
//! Spacing goes, strings are escaped one way and members are sorted by name. Numbers keep their
//! digits, since `1` and `1.0` differ to some readers and no float holds every id. Members that
//! share a name keep their order, since readers disagree on which one counts.

use std::io::Write;

use jiter::{Jiter, JiterError, Peek};

use super::pointer::{Pointer, Step};

/// A value with more arrays and objects inside each other has no identity.
const DEPTH_MAX: usize = 128;
/// Nor has one with more members in the objects that are open at once: each takes memory to sort.
const MEMBERS_MAX: usize = 100_000;
const BYTE_ORDER_MARK: &[u8] = b"\xef\xbb\xbf";
/// Stands for an array element that is left out, so that the others keep their places.
const LEFT_OUT: u8 = b'*';

/// The value is not JSON or is too deep or wide, or the field is missing, empty or ambiguous.
pub struct NoIdentity;

impl From<JiterError> for NoIdentity {
    fn from(_: JiterError) -> Self {
        Self
    }
}

type Outcome = Result<(), NoIdentity>;

/// Space that is reused from record to record.
#[derive(Default)]
pub struct Canonicalizer {
    /// The members of every object that is open, outermost first.
    members: Vec<Member>,
    unsorted: Vec<u8>,
    tape: Vec<u8>,
}

/// Positions in the output.
struct Member {
    start: usize,
    name_end: usize,
    end: usize,
}

impl Canonicalizer {
    /// Appends the field at `path`, less the fields below it that `except` names.
    pub fn write(&mut self, value: &[u8], path: &[Step], except: &[Pointer], out: &mut Vec<u8>) -> Outcome {
        let (schema_id, text) = match value {
            [0, a, b, c, d, text @ ..] => (Some(u32::from_be_bytes([*a, *b, *c, *d])), text),
            _ => (None, value),
        };
        let text = text.strip_prefix(BYTE_ORDER_MARK).unwrap_or(text);
        let start = out.len();
        let except: Vec<&[Step]> = except.iter().map(|pointer| &pointer.0[..]).collect();
        self.members.clear();
        let mut walk =
            Walk { json: Jiter::with_tape(text, std::mem::take(&mut self.tape)), space: self, out };
        let walked = walk.document(path, &except);
        self.tape = walk.json.into_tape();
        walked?;
        if matches!(&out[start..], b"null" | b"\"\"" | b"[]" | b"{}") {
            return Err(NoIdentity);
        }
        // Two kinds of event can have the same fields and differ only in their schema. A chosen
        // field is the same field under a newer schema.
        if let Some(schema_id) = schema_id.filter(|_| path.is_empty()) {
            write!(out, " schema {schema_id}").map_err(|_| NoIdentity)?;
        }
        Ok(())
    }
}

struct Walk<'a> {
    json: Jiter<'a>,
    space: &'a mut Canonicalizer,
    out: &'a mut Vec<u8>,
}

impl Walk<'_> {
    fn document(&mut self, path: &[Step], except: &[&[Step]]) -> Outcome {
        let peek = self.json.peek()?;
        // A short Avro or Protobuf value can pass for a bare number with spaces around it.
        if !matches!(peek, Peek::Object | Peek::Array) {
            return Err(NoIdentity);
        }
        if path.is_empty() {
            self.copy(peek, except, 0)?
        } else {
            self.find(peek, path, 0)?
        }
        Ok(self.json.finish()?)
    }

    /// Reads on past the field: the rest may repeat its name, or not be JSON.
    fn find(&mut self, peek: Peek, path: &[Step], depth: usize) -> Outcome {
        let Some((step, below)) = path.split_first() else {
            return self.copy(peek, &[], depth);
        };
        let depth = deeper(depth)?;
        let mut found = 0;
        let mut visit = |walk: &mut Self, peek, is_wanted: bool| {
            found += usize::from(is_wanted);
            if is_wanted { walk.find(peek, below, depth) } else { walk.skip(peek, depth) }
        };
        match peek {
            Peek::Object => {
                let mut next = self.json.known_object()?.map(|name| name == step.name);
                while let Some(is_wanted) = next {
                    let peek = self.json.peek()?;
                    visit(self, peek, is_wanted)?;
                    next = self.json.next_key()?.map(|name| name == step.name);
                }
            }
            Peek::Array => self.elements(|walk, peek, index| visit(walk, peek, step.index == Some(index)))?,
            _ => {}
        }
        if found == 1 { Ok(()) } else { Err(NoIdentity) }
    }

    fn skip(&mut self, peek: Peek, depth: usize) -> Outcome {
        match peek {
            Peek::Object => {
                let depth = deeper(depth)?;
                let mut has_more = self.json.known_object()?.is_some();
                while has_more {
                    let peek = self.json.peek()?;
                    self.skip(peek, depth)?;
                    has_more = self.json.next_key()?.is_some();
                }
                Ok(())
            }
            Peek::Array => {
                let depth = deeper(depth)?;
                self.elements(|walk, peek, _| walk.skip(peek, depth))
            }
            _ => Ok(self.json.known_skip(peek)?),
        }
    }

    fn copy(&mut self, peek: Peek, except: &[&[Step]], depth: usize) -> Outcome {
        match peek {
            Peek::Object => self.copy_object(except, deeper(depth)?),
            Peek::Array => self.copy_array(except, deeper(depth)?),
            Peek::String => write_string(self.json.known_str()?, self.out),
            _ => {
                let start = self.json.current_index();
                self.json.known_skip(peek)?;
                self.out.extend_from_slice(self.json.slice_to_current(start));
                Ok(())
            }
        }
    }

    fn copy_array(&mut self, except: &[&[Step]], depth: usize) -> Outcome {
        self.out.push(b'[');
        self.elements(|walk, peek, index| {
            if index > 0 {
                walk.out.push(b',');
            }
            match narrow(except, |step| step.index == Some(index)) {
                Some(below) => walk.copy(peek, &below, depth),
                None => {
                    walk.out.push(LEFT_OUT);
                    walk.skip(peek, depth)
                }
            }
        })?;
        self.out.push(b']');
        Ok(())
    }

    fn copy_object(&mut self, except: &[&[Step]], depth: usize) -> Outcome {
        let (object_start, first_member) = (self.out.len(), self.space.members.len());
        let mut next = self.json.known_object()?;
        while let Some(name) = next {
            if let Some(below) = narrow(except, |step| step.name == name) {
                let start = self.out.len();
                write_string(name, self.out)?;
                let name_end = self.out.len();
                self.out.push(b':');
                let peek = self.json.peek()?;
                self.copy(peek, &below, depth)?;
                if self.space.members.len() == MEMBERS_MAX {
                    return Err(NoIdentity);
                }
                self.space.members.push(Member { start, name_end, end: self.out.len() });
            } else {
                let peek = self.json.peek()?;
                self.skip(peek, depth)?;
            }
            next = self.json.next_key()?;
        }
        self.close_object(object_start, first_member);
        Ok(())
    }

    /// Turns the members written since `object_start` into a sorted object.
    fn close_object(&mut self, object_start: usize, first_member: usize) {
        let Canonicalizer { members, unsorted, .. } = self.space;
        let out = &mut *self.out;
        members[first_member..].sort_by_key(|member| &out[member.start..member.name_end]);
        unsorted.clear();
        unsorted.extend_from_slice(&out[object_start..]);
        out.truncate(object_start);
        out.push(b'{');
        for (index, member) in members.drain(first_member..).enumerate() {
            if index > 0 {
                out.push(b',');
            }
            out.extend_from_slice(&unsorted[member.start - object_start..member.end - object_start]);
        }
        out.push(b'}');
    }

    fn elements(&mut self, mut visit: impl FnMut(&mut Self, Peek, usize) -> Outcome) -> Outcome {
        let (mut next, mut index) = (self.json.known_array()?, 0);
        while let Some(peek) = next {
            visit(self, peek, index)?;
            (next, index) = (self.json.array_step()?, index + 1);
        }
        Ok(())
    }
}

fn deeper(depth: usize) -> Result<usize, NoIdentity> {
    if depth < DEPTH_MAX { Ok(depth + 1) } else { Err(NoIdentity) }
}

/// What to leave out below one member or element, or `None` if it is left out whole.
fn narrow<'p>(except: &[&'p [Step]], leads_here: impl Fn(&Step) -> bool) -> Option<Vec<&'p [Step]>> {
    let here = except.iter().filter_map(|path| path.split_first()).filter(|(step, _)| leads_here(step));
    here.map(|(_, below)| (!below.is_empty()).then_some(below)).collect()
}

fn write_string(text: &str, out: &mut Vec<u8>) -> Outcome {
    serde_json::to_writer(out, text).map_err(|_| NoIdentity)
}
