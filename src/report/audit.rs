//! The audit trail: a line of JSON for each duplicate.

use std::io;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Serialize;

use super::audit_file::{AuditFile, AuditLines};
use crate::rules::value::Registry;
use crate::rules::{Action, Fingerprint, Identifier, Match, Rule};
use crate::wire::record::Record;

/// Goes up when a field of a line is removed or changes its meaning.
const FORMAT_VERSION: u8 = 1;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct AuditSettings {
    pub file: PathBuf,
    /// Write the identity itself.
    pub identity: bool,
    /// Write the whole record.
    pub record: bool,
    /// Also write the duplicates that `observe` only counts.
    pub observed: bool,
}

#[derive(Debug)]
pub struct Audit {
    settings: AuditSettings,
    file: AuditFile,
}

#[derive(Clone, Copy)]
pub struct AuditEntry<'a> {
    pub topic: &'a str,
    pub partition: i32,
    pub client_id: &'a str,
    pub action: Action,
    pub fingerprint: Fingerprint,
    pub twin_age: Duration,
    /// The record's own, in Unix milliseconds.
    pub timestamp: i64,
    pub record: &'a Record<'a>,
    pub rule: &'a Rule,
    /// From 1, in the order of the settings. `None` if the rule has been removed since the decision.
    pub rule_number: Option<usize>,
    pub registry: &'a dyn Registry,
}

impl Audit {
    pub fn open(settings: &AuditSettings, lines: &AuditLines) -> io::Result<Self> {
        Ok(Self { settings: settings.clone(), file: AuditFile::open(&settings.file, lines)? })
    }

    /// Never waits for the disk: a line that finds the queue full is counted as lost.
    pub fn record(&self, entry: AuditEntry) {
        if entry.action != Action::Observe || self.settings.observed {
            let line = Line::new(&entry, &self.settings, SystemTime::now());
            self.file.append(&serde_json::to_vec(&line).expect("strings and numbers always serialize"));
        }
    }

    /// Blocks until every line so far is written or lost. False if `patience` runs out first.
    pub fn flush(&self, patience: Duration) -> bool {
        self.file.flush(patience)
    }
}

#[derive(Serialize)]
struct Line<'a> {
    version: u8,
    time: String,
    topic: &'a str,
    partition: i32,
    client_id: &'a str,
    action: Action,
    #[serde(rename = "match")]
    matching: Match,
    rule: NamedRule,
    fingerprint: String,
    twin_age_ms: u128,
    #[serde(skip_serializing_if = "Option::is_none")]
    identity: Option<Field>,
    #[serde(skip_serializing_if = "Option::is_none")]
    record: Option<WholeRecord>,
}

#[derive(Serialize)]
struct NamedRule {
    number: Option<usize>,
    identity: String,
    window_seconds: f64,
}

#[derive(Serialize)]
struct WholeRecord {
    timestamp: i64,
    key: Option<Field>,
    value: Option<Field>,
    headers: Vec<(Field, Option<Field>)>,
}

/// A string where the bytes are UTF-8, so that people can read and search it.
#[derive(Serialize)]
#[serde(untagged)]
enum Field {
    Text(String),
    Binary { base64: String },
}

impl<'a> Line<'a> {
    fn new(entry: &AuditEntry<'a>, settings: &AuditSettings, now: SystemTime) -> Self {
        let AuditEntry { topic, partition, client_id, action, timestamp, record, .. } = *entry;
        let identity = || Identifier::new(entry.rule, entry.registry, partition, 0).identity_bytes(record);
        Self {
            version: FORMAT_VERSION,
            time: humantime::format_rfc3339_millis(now.max(SystemTime::UNIX_EPOCH)).to_string(),
            topic,
            partition,
            client_id,
            action,
            matching: entry.rule.matching,
            rule: NamedRule {
                number: entry.rule_number,
                identity: entry.rule.identity.to_string(),
                window_seconds: entry.rule.window.as_secs_f64(),
            },
            fingerprint: entry.fingerprint.to_string(),
            twin_age_ms: entry.twin_age.as_millis(),
            identity: settings.identity.then(identity).flatten().as_deref().map(Field::new),
            record: settings.record.then(|| WholeRecord {
                timestamp,
                key: record.key.map(Field::new),
                value: record.value.map(Field::new),
                headers: record
                    .headers()
                    .map(|(name, value)| (Field::new(name), value.map(Field::new)))
                    .collect(),
            }),
        }
    }
}

impl Field {
    fn new(bytes: &[u8]) -> Self {
        match str::from_utf8(bytes) {
            Ok(text) => Self::Text(text.to_owned()),
            Err(_) => Self::Binary { base64: BASE64_STANDARD.encode(bytes) },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::record::{Records, encode};

    #[test]
    fn a_line_has_its_documented_form_and_contents_only_by_opt_in() {
        let mut bytes = Vec::new();
        encode(0, Some(b"k\n1"), Some(b"\xff\x00"), &[(b"h", None), (b"h", Some(b""))], &mut bytes);
        let entry = AuditEntry {
            topic: "orders",
            partition: 2,
            client_id: "a\"b",
            action: Action::Drop,
            fingerprint: Fingerprint::from_bits(0xabc),
            twin_age: Duration::from_millis(1500),
            timestamp: 7,
            record: &Records::new(&bytes).next().unwrap().unwrap(),
            rule: &Rule::default(),
            rule_number: Some(2),
            registry: &crate::rules::value::NoRegistry,
        };
        let line =
            |settings| serde_json::to_string(&Line::new(&entry, &settings, SystemTime::UNIX_EPOCH)).unwrap();
        let start = concat!(
            r#"{"version":1,"time":"1970-01-01T00:00:00.000Z","topic":"orders","partition":2,"client_id":"a\"b","#,
            r#""action":"drop","match":"any","rule":{"number":2,"identity":"key","window_seconds":600.0},"#,
            r#""fingerprint":"000000000000000000000abc","twin_age_ms":1500"#,
        );
        let contents = concat!(
            r#","identity":"k\n1","record":{"timestamp":7,"key":"k\n1","value":{"base64":"/wA="},"#,
            r#""headers":[["h",null],["h",""]]}"#,
        );
        assert_eq!(line(AuditSettings::default()), format!("{start}}}"));
        let everything = AuditSettings { identity: true, record: true, ..AuditSettings::default() };
        assert_eq!(line(everything), format!("{start}{contents}}}"));
    }
}
