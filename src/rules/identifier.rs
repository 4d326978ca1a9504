//! Finds a record's identity and hashes it.

use super::identity::Part;
use super::json::Canonicalizer;
use super::{Fingerprint, Rule, Scope};
use crate::wire::record::Record;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Identified {
    Identity(Fingerprint),
    /// A tombstone under the `key` identity: it passes, and the window forgets this key.
    Tombstone(Fingerprint),
    /// The record always passes.
    Nothing,
}

/// Applies one rule to the records of one partition. Make one for each batch.
pub struct Identifier<'r> {
    parts: &'r [Part],
    /// A header names the event, so a tombstone that carries one can be a duplicate.
    tombstones_are_events: bool,
    seed: u64,
    salt: u128,
    joined: Vec<u8>,
    json: Canonicalizer,
}

impl<'r> Identifier<'r> {
    pub fn new(rule: &'r Rule, partition: i32, seed: u64) -> Self {
        let salt = match rule.scope {
            Scope::Topic => 0,
            Scope::Partition => Fingerprint::of(&partition.to_be_bytes(), !seed).bits(),
        };
        Self {
            parts: rule.identity.parts(),
            tombstones_are_events: rule.identity.has_header(),
            seed,
            salt,
            joined: Vec::new(),
            json: Canonicalizer::default(),
        }
    }

    #[inline]
    pub fn identify(&mut self, record: &Record) -> Identified {
        let (seed, salt) = (self.seed, self.salt);
        let fingerprint = |identity| Fingerprint::of(identity, seed).salted(salt);
        let identity = match self.parts {
            [Part::Key] => match (filled(record.key), record.value) {
                (Some(key), None) => return Identified::Tombstone(fingerprint(key)),
                (key, _) => key,
            },
            [Part::Value] => filled(record.value),
            [Part::Header(name)] => last_header(record, name),
            _ if record.value.is_none() && !self.tombstones_are_events => None,
            _ => self.join(record),
        };
        identity.map_or(Identified::Nothing, |identity| Identified::Identity(fingerprint(identity)))
    }

    /// The identity for people to read: JSON in canonical form, and ` + ` between parts.
    pub fn identity_bytes(&mut self, record: &Record) -> Option<Vec<u8>> {
        let mut shown = Vec::new();
        for (index, part) in self.parts.iter().enumerate() {
            if index > 0 {
                shown.extend_from_slice(b" + ");
            }
            append_part(part, record, &mut self.json, &mut shown)?;
        }
        Some(shown)
    }

    /// Each part is followed by its length, so that no bytes can move from one part to the next.
    fn join(&mut self, record: &Record) -> Option<&[u8]> {
        self.joined.clear();
        for part in self.parts {
            let start = self.joined.len();
            append_part(part, record, &mut self.json, &mut self.joined)?;
            let len = (self.joined.len() - start) as u64;
            self.joined.extend_from_slice(&len.to_le_bytes());
        }
        Some(&self.joined)
    }
}

fn append_part(part: &Part, record: &Record, json: &mut Canonicalizer, out: &mut Vec<u8>) -> Option<()> {
    match part {
        Part::Key => out.extend_from_slice(filled(record.key)?),
        Part::Value => out.extend_from_slice(filled(record.value)?),
        Part::Header(name) => out.extend_from_slice(last_header(record, name)?),
        Part::Json(pointer) => json.write(record.value?, &pointer.0, &[], out).ok()?,
        Part::JsonExcept(pointers) => json.write(record.value?, &[], pointers, out).ok()?,
    }
    Some(())
}

#[inline]
fn last_header<'a>(record: &Record<'a>, name: &str) -> Option<&'a [u8]> {
    filled(record.headers().filter(|(found, _)| *found == name.as_bytes()).last()?.1)
}

#[inline]
fn filled(field: Option<&[u8]>) -> Option<&[u8]> {
    field.filter(|bytes| !bytes.is_empty())
}
