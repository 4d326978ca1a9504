//! Finds a record's identity and hashes it.

use super::identity::Part;
use super::value::{Fault, Registry, Selection, Values};
use super::{Fingerprint, Match, Rule, Scope, schema_headers};
use crate::wire::record::Record;

/// Keeps the fingerprints of keys apart from those of identities. It is part of the stored formats.
const KEY_SALT: u128 = 0x6b65_795f_666c_6f6f_725f_7631;
/// The same for keys under any identity but `key`. With one salt, a record whose value or header
/// happened to equal its key would be taken for one whose identity is its key.
const OTHER_KEY_SALT: u128 = 0x6b65_795f_6f74_6865_725f_7631;

/// What a rule makes of one record.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Identified {
    /// Without one the record always passes.
    pub identity: Option<Fingerprint>,
    /// The key as compaction compares it: its bytes alone.
    pub key: Option<Fingerprint>,
    pub tombstone: bool,
    /// Why its identity is unknown, if it may have one.
    pub fault: Option<Fault>,
}

impl Identified {
    /// The key of a record whose identity is its key and nothing else.
    #[inline]
    pub fn key_of(identity: Fingerprint) -> Fingerprint {
        identity.salted(KEY_SALT)
    }

    /// `None` unless it has both.
    #[inline]
    pub fn key_and_identity(&self) -> Option<(Fingerprint, Fingerprint)> {
        self.key.zip(self.identity)
    }

    /// If so, any two values of the key are twins, so none can set the key back.
    #[inline]
    pub fn is_only_its_key(&self) -> bool {
        self.identity.is_some_and(|identity| self.key == Some(Self::key_of(identity)))
    }

    /// Whether it raises its key's floor even if the window has never seen it.
    #[inline]
    pub fn always_raises_floor(&self, matching: Match) -> bool {
        let is_unidentified = (self.tombstone && self.identity.is_none()) || self.fault.is_some();
        self.key.is_some() && (matching == Match::Latest || is_unidentified)
    }
}

/// Applies one rule to the records of one partition. Make one for each batch.
pub struct Identifier<'r> {
    rule: &'r Rule,
    parts: &'r [Part],
    /// A header names the event, so a tombstone that carries one can be a duplicate.
    tombstones_are_events: bool,
    matching: Match,
    seed: u64,
    salt: u128,
    joined: Vec<u8>,
    values: Values<'r>,
}

impl<'r> Identifier<'r> {
    pub fn new(rule: &'r Rule, registry: &'r dyn Registry, partition: i32, seed: u64) -> Self {
        let salt = match rule.scope {
            Scope::Topic => 0,
            Scope::Partition => Fingerprint::of(&partition.to_be_bytes(), !seed).bits(),
        };
        Self {
            rule,
            parts: rule.identity.parts(),
            tombstones_are_events: rule.identity.has_header(),
            matching: rule.matching,
            seed,
            salt,
            joined: Vec::new(),
            values: Values::new(rule.schema.as_ref(), registry),
        }
    }

    pub fn rule(&self) -> &'r Rule {
        self.rule
    }

    #[inline(always)]
    pub fn identify(&mut self, record: &Record) -> Identified {
        let (seed, salt, parts) = (self.seed, self.salt, self.parts);
        let fingerprint = |bytes| Fingerprint::of(bytes, seed).salted(salt);
        let (key, tombstone) = (record.key.map(fingerprint), record.value.is_none());
        let mut fault = None;
        let identity = match parts {
            _ if tombstone && !self.tombstones_are_events => None,
            [Part::Key] => filled(record.key).and(key),
            [Part::Value] => filled(record.value).map(fingerprint),
            [Part::Header(name)] => last_header(record, name).map(fingerprint),
            _ => self.join(record).map_err(|cause| fault = cause).ok().map(fingerprint),
        };
        let identity = match identity {
            Some(identity) if record.has_headers() => Some(self.with_schemas(identity, record)),
            identity => identity,
        };
        self.finish(identity, key, tombstone, fault)
    }

    /// For a record that has these bytes for its identity's parts, and no header that names a schema.
    pub(super) fn identify_parts(&self, parts: &[Vec<u8>], key: Option<&[u8]>) -> Identified {
        let fingerprint = |bytes: &[u8]| Fingerprint::of(bytes, self.seed).salted(self.salt);
        let joined = match self.parts {
            [Part::Key | Part::Value | Part::Header(_)] => parts.concat(),
            _ => parts
                .iter()
                .flat_map(|part| [&part[..], &(part.len() as u64).to_le_bytes()].concat())
                .collect(),
        };
        self.finish(Some(fingerprint(&joined)), key.map(fingerprint), false, None)
    }

    #[inline(always)]
    fn finish(
        &self,
        identity: Option<Fingerprint>,
        key: Option<Fingerprint>,
        tombstone: bool,
        fault: Option<Fault>,
    ) -> Identified {
        let (seed, is_key) = (self.seed, matches!(self.parts, [Part::Key]));
        let identity = match self.matching {
            Match::Latest if !(is_key && identity == key) => identity.zip(key).map(|(identity, key)| {
                Fingerprint::of([*identity.as_bytes(), *key.as_bytes()].as_flattened(), seed)
            }),
            _ => identity,
        };
        let key = key.map(|key| if is_key { Identified::key_of(key) } else { key.salted(OTHER_KEY_SALT) });
        Identified { identity, key, tombstone, fault }
    }

    /// Moves the identity into a space of its own for the schemas that headers name, if they name any.
    fn with_schemas(&mut self, identity: Fingerprint, record: &Record) -> Fingerprint {
        let named = &mut self.joined;
        named.clear();
        for names in self.parts.iter().filter_map(Part::schema_headers) {
            schema_headers::visit(record, names, |name, value| {
                for field in [name.as_bytes(), value] {
                    named.extend_from_slice(field);
                    named.extend_from_slice(&(field.len() as u64).to_le_bytes());
                }
            });
        }
        if named.is_empty() { identity } else { identity.salted(Fingerprint::of(named, !self.seed).bits()) }
    }

    /// The identity for people to read: fields in canonical form, each part followed by the headers
    /// that name its schema, and ` + ` between parts.
    pub fn identity_bytes(&mut self, record: &Record) -> Option<Vec<u8>> {
        let mut shown = Vec::new();
        for (index, part) in self.parts.iter().enumerate() {
            if index > 0 {
                shown.extend_from_slice(b" + ");
            }
            append_part(part, record, &mut self.values, &mut shown).ok()?;
            if let Some(names) = part.schema_headers() {
                schema_headers::show(record, names, &mut shown);
            }
        }
        Some(shown)
    }

    /// Each part is followed by its length, so that no bytes can move from one part to the next.
    fn join(&mut self, record: &Record) -> Result<&[u8], Option<Fault>> {
        self.joined.clear();
        for part in self.parts {
            let start = self.joined.len();
            append_part(part, record, &mut self.values, &mut self.joined)?;
            let len = (self.joined.len() - start) as u64;
            self.joined.extend_from_slice(&len.to_le_bytes());
        }
        Ok(&self.joined)
    }
}

pub(super) fn append_part(
    part: &Part,
    record: &Record,
    values: &mut Values,
    out: &mut Vec<u8>,
) -> Result<(), Option<Fault>> {
    let selection = match part {
        Part::Json(pointer) | Part::Field(pointer) => Selection { path: &pointer.0, except: &[] },
        Part::JsonExcept(except) | Part::FieldExcept(except) => Selection { path: &[], except },
        _ => Selection::default(),
    };
    let appended = match part {
        Part::Key => filled(record.key).map(|key| out.extend_from_slice(key)),
        Part::Value => filled(record.value).map(|value| out.extend_from_slice(value)),
        Part::Header(name) => last_header(record, name).map(|value| out.extend_from_slice(value)),
        Part::Json(_) | Part::JsonExcept(_) => {
            record.value.and_then(|value| values.write_json(value, selection, out))
        }
        Part::Field(_) | Part::FieldExcept(_) => return values.write(record, selection, out).map(drop),
    };
    appended.ok_or(None)
}

#[inline]
fn last_header<'a>(record: &Record<'a>, name: &str) -> Option<&'a [u8]> {
    filled(record.headers().filter(|(found, _)| *found == name.as_bytes()).last()?.1)
}

#[inline]
fn filled(field: Option<&[u8]>) -> Option<&[u8]> {
    field.filter(|bytes| !bytes.is_empty())
}
