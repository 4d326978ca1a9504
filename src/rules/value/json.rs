//! Finds a field in JSON as producers really write it.
//!
//! What is compared must be flawless. Of the rest only the structure matters, as that is what puts a field
//! beyond doubt: a lone surrogate, bad UTF-8, a raw line break or `NaN` there costs nothing. Numbers keep
//! their digits, since `1` and `1.0` differ to some readers and no float holds every id.

use std::borrow::Cow;

use jiter::Jiter;

use super::Selection;
use super::canonical::{Except, Flaw, Outcome, Writer, deeper};
use crate::rules::pointer::Step;

const BYTE_ORDER_MARK: &[u8] = b"\xef\xbb\xbf";

pub fn write(text: &[u8], selection: Selection, out: Writer) -> Outcome {
    let mut walk = Walk { rest: text.strip_prefix(BYTE_ORDER_MARK).unwrap_or(text), out };
    // A short Avro or Protobuf value can pass for a bare number with spaces around it.
    if !matches!(walk.peek()?, b'{' | b'[') {
        return Err(Flaw::Malformed);
    }
    let is_found = walk.find(selection.path, &Except::new(selection.except), 0)?;
    // A C program may send its string's terminator too.
    if !walk.rest.iter().all(|&byte| is_space(byte) || byte == 0) {
        return Err(Flaw::Malformed);
    }
    if is_found { Ok(()) } else { Err(Flaw::NoField) }
}

struct Walk<'a> {
    rest: &'a [u8],
    out: Writer<'a>,
}

impl<'a> Walk<'a> {
    /// Reads on past the field: the rest may repeat its name, or not be JSON.
    fn find(&mut self, path: &[Step], except: &Except, depth: usize) -> Outcome<bool> {
        let Some((step, below)) = path.split_first() else {
            return self.copy(except, depth).map(|()| true);
        };
        let (mut places, mut is_found) = (0, false);
        let mut visit = |walk: &mut Self, is_wanted: bool| {
            places += usize::from(is_wanted);
            match is_wanted {
                true => walk.find(below, except, deeper(depth)?).map(|found| is_found = found),
                false => walk.skip(deeper(depth)?),
            }
        };
        match self.peek()? {
            b'{' => self.members(|walk, name| visit(walk, spells(name, &step.name)))?,
            b'[' => self.items(b']', |walk, index| visit(walk, step.index == Some(index)))?,
            _ => self.skip(depth)?,
        }
        Ok(places == 1 && is_found)
    }

    fn skip(&mut self, depth: usize) -> Outcome {
        match self.peek()? {
            b'{' => deeper(depth).and_then(|depth| self.members(|walk, _| walk.skip(depth))),
            b'[' => deeper(depth).and_then(|depth| self.items(b']', |walk, _| walk.skip(depth))),
            b'"' => self.string().map(drop),
            _ => self.word().map(drop),
        }
    }

    fn copy(&mut self, except: &Except, depth: usize) -> Outcome {
        match self.peek()? {
            b'{' => self.copy_object(except, deeper(depth)?),
            b'[' => self.copy_array(except, deeper(depth)?),
            b'"' => {
                let text = unquoted(self.string()?)?;
                self.out.text(&text)
            }
            _ => {
                let word = self.word()?;
                let mut strict = Jiter::new(word);
                strict.next_skip().and_then(|()| strict.finish()).map_err(|_| Flaw::Malformed)?;
                self.out.literal(word)
            }
        }
    }

    fn copy_array(&mut self, except: &Except, depth: usize) -> Outcome {
        self.out.literal(b"[")?;
        self.items(b']', |walk, index| match walk.out.element(index, except)? {
            Some(below) => walk.copy(&below, depth),
            None => walk.skip(depth),
        })?;
        self.out.literal(b"]")
    }

    fn copy_object(&mut self, except: &Except, depth: usize) -> Outcome {
        let object = self.out.open();
        self.members(|walk, name| {
            let name = unquoted(name)?;
            let Some(below) = except.below(&name) else { return walk.skip(depth) };
            let member = walk.out.member(&name)?;
            walk.copy(&below, depth)?;
            walk.out.end_member(member)
        })?;
        self.out.close(object)
    }

    /// `visit` gets each name with its quotes, and reads the value.
    #[inline(always)]
    fn members(&mut self, mut visit: impl FnMut(&mut Self, &'a [u8]) -> Outcome) -> Outcome {
        self.items(b'}', |walk, _| {
            let name = walk.string()?;
            if walk.eat(b':')? { visit(walk, name) } else { Err(Flaw::Malformed) }
        })
    }

    /// Reads from the opening bracket to `close`. A comma may follow the last item.
    #[inline(always)]
    fn items(&mut self, close: u8, mut visit: impl FnMut(&mut Self, usize) -> Outcome) -> Outcome {
        self.rest = &self.rest[1..];
        let mut index = 0;
        while !self.eat(close)? {
            visit(self, index)?;
            if !self.eat(b',')? && self.peek()? != close {
                return Err(Flaw::Malformed);
            }
            index += 1;
        }
        Ok(())
    }

    /// With its quotes. Every reader ends a string at the same place, whatever else is wrong with it.
    #[inline(always)]
    fn string(&mut self) -> Outcome<&'a [u8]> {
        let mut end = if self.rest.first() == Some(&b'"') { 1 } else { return Err(Flaw::Malformed) };
        loop {
            let found = self.rest.get(end..).and_then(|rest| memchr::memchr2(b'"', b'\\', rest));
            end += found.ok_or(Flaw::Malformed)? + 1;
            if self.rest[end - 1] == b'"' {
                return self.rest.split_off(..end).ok_or(Flaw::Malformed);
            }
            end += 1;
        }
    }

    /// What stands in place of a number, `true`, `false` or `null`.
    #[inline(always)]
    fn word(&mut self) -> Outcome<&'a [u8]> {
        let is_part = |byte: &&u8| byte.is_ascii_alphanumeric() || matches!(byte, b'+' | b'-' | b'.');
        let len = self.rest.iter().take_while(is_part).count();
        self.rest.split_off(..len).filter(|_| len > 0).ok_or(Flaw::Malformed)
    }

    #[inline(always)]
    fn eat(&mut self, wanted: u8) -> Outcome<bool> {
        let is_next = self.peek()? == wanted;
        self.rest = &self.rest[usize::from(is_next)..];
        Ok(is_next)
    }

    #[inline(always)]
    fn peek(&mut self) -> Outcome<u8> {
        while let [byte, rest @ ..] = self.rest {
            if !is_space(*byte) {
                return Ok(*byte);
            }
            self.rest = rest;
        }
        Err(Flaw::Malformed)
    }
}

fn is_space(byte: u8) -> bool {
    matches!(byte, b' ' | b'\t' | b'\n' | b'\r')
}

#[inline(always)]
fn spells(quoted: &[u8], name: &str) -> bool {
    let inside = &quoted[1..quoted.len() - 1];
    // Escapes only make a name longer.
    match inside.len() >= name.len() && inside.contains(&b'\\') {
        true => unquoted(quoted).is_ok_and(|text| text == name),
        false => inside == name.as_bytes(),
    }
}

fn unquoted(quoted: &[u8]) -> Outcome<Cow<'_, str>> {
    let inside = &quoted[1..quoted.len() - 1];
    match inside.iter().fold(true, |is_plain, &byte| is_plain & (byte >= b' ') & (byte != b'\\')) {
        true => str::from_utf8(inside).map(Cow::Borrowed).map_err(|_| Flaw::Malformed),
        false => {
            Jiter::new(quoted).next_str().map(|text| text.to_owned().into()).map_err(|_| Flaw::Malformed)
        }
    }
}
