//! What `--suggest` answers, as JSON and as text.

use std::cmp::Reverse;
use std::fmt;
use std::time::Duration;

use serde::Serialize;

use super::evidence::{Evidence, Judge, Part, Verdict};
use super::sample::Sample;
use super::search::{Kind, search};
use crate::cli::fields::{Column, listed};
use crate::cli::output::{count, duration, printable, table};
use crate::cli::scan::entry::Entry;
use crate::cli::scan::sizing::round_window_ms;
use crate::cli::scan::tally::Tally;
use crate::rules::value::{Fault, Format};
use crate::rules::{Fingerprint, Identified, Identity, Rule};

const LISTED_MAX: usize = 5;
/// Copies that carry their first's timestamp show no gap, and the next outage may be longer than the last.
const WINDOW_MIN_MS: u64 = 3_600_000;

#[derive(Serialize)]
pub struct Advice {
    sampled_records: u64,
    /// Whether the first suggestion finds duplicates, and they are clearly a replay or retries.
    pub conclusive: bool,
    pub suggestions: Vec<Suggestion>,
    pub rejected: Vec<Rejection>,
    /// The first suggestion, for a settings file.
    pub suggested_rule: Option<String>,
    #[serde(rename = "suggestion_notes")]
    pub notes: Vec<String>,
}

#[derive(Debug, Serialize)]
pub struct Suggestion {
    pub identity: String,
    pub duplicates: u64,
    pub no_identity: u64,
    pub differing_fields: Vec<String>,
    pub window_ms: u64,
    #[serde(skip)]
    kind: Kind,
    #[serde(skip)]
    verdict: Verdict,
}

#[derive(Debug, Serialize)]
pub struct Rejection {
    pub identity: String,
    pub reason: &'static str,
    /// The records that it would drop wrongly, or may.
    pub records: u64,
    pub differing_fields: Vec<String>,
}

impl Advice {
    /// `rule` has the topic, and the schema file if there is one.
    pub fn new(sample: &Sample, topic: &str, rule: &Rule) -> Self {
        let judge = Judge::new(sample);
        let mut tried = search(&judge);
        let mut seen = Vec::<Vec<Part>>::new();
        tried.retain(|(kind, Evidence { parts, .. })| {
            let is_new = !seen
                .iter()
                .any(|other| other.len() == parts.len() && parts.iter().all(|part| other.contains(part)));
            seen.extend(kind.map(|_| parts.clone()));
            is_new
        });

        let safe = tried.iter().filter(|(_, evidence)| evidence.verdict <= Verdict::Likely);
        let mut suggestions: Vec<_> =
            safe.filter_map(|(kind, evidence)| Suggestion::new(&judge, (*kind)?, evidence)).collect();
        suggestions.sort_by_key(|found| {
            // A header gives tombstones an identity, and so finds more. That makes no few fields safer.
            let class = (found.duplicates == 0, found.kind > Kind::Whole, found.verdict);
            (class, Reverse(found.duplicates), found.no_identity, found.kind, found.identity.len())
        });
        let has_copies = suggestions.first().is_some_and(|best| best.duplicates > 0);
        let conclusive = has_copies && suggestions[0].verdict == Verdict::Safe;
        // A field that is new in every record is no id, but a name or the whole record can vouch for itself.
        suggestions.retain(|found| found.duplicates > 0 || (!has_copies && found.kind <= Kind::Whole));
        suggestions.truncate(LISTED_MAX);

        tried.retain(|(kind, evidence)| evidence.verdict > Verdict::Likely && *kind != Some(Kind::Fields));
        tried.sort_by_key(|(kind, evidence)| (kind.is_none(), evidence.copies));
        let is_unclear =
            tried.iter().any(|(kind, evidence)| kind.is_some() && evidence.verdict == Verdict::Unclear);
        let rejected =
            tried.iter().filter_map(|(_, evidence)| Rejection::new(&judge, evidence)).take(LISTED_MAX);
        Self {
            sampled_records: sample.rows.len() as u64,
            conclusive,
            rejected: rejected.collect(),
            suggested_rule: suggestions.first().map(|best| best.rule(topic, rule, conclusive)),
            notes: notes(&judge, suggestions.first(), is_unclear),
            suggestions,
        }
    }
}

impl Suggestion {
    /// Counts as a scan would. `None` if most values lack the identity.
    fn new(judge: &Judge, kind: Kind, evidence: &Evidence) -> Option<Self> {
        let (rows, identities) = (&judge.sample.rows, judge.identities(&evidence.parts));
        let rule = Rule { identity: identity(judge.sample, &evidence.parts)?, ..Rule::default() };
        let fingerprint = |hash: u64| Fingerprint::of(&hash.to_le_bytes(), 0);
        let mut tally = Tally::new(&rule, usize::MAX, 0);
        for &at in &judge.order {
            let (row, identity) = (rows[at], identities[at].map(fingerprint));
            let (key, tombstone) = (row.key.map(fingerprint), row.value.is_none());
            let identified = Identified { identity, key, tombstone, fault: None };
            tally.add(&Entry { timestamp: row.timestamp, identified, place: row.place, value_hash: 0 });
        }
        tally.flush();
        let values = rows.iter().filter(|row| row.value.is_some()).count();
        (identities.iter().flatten().count() * 2 > values).then(|| Self {
            identity: rule.identity.to_string(),
            duplicates: tally.counts.duplicates,
            no_identity: tally.counts.no_identity,
            differing_fields: differing_fields(judge.sample, evidence),
            window_ms: round_window_ms(tally.gaps.longest_ms.saturating_mul(2).max(WINDOW_MIN_MS)),
            kind,
            verdict: evidence.verdict,
        })
    }

    fn rule(&self, topic: &str, rule: &Rule, conclusive: bool) -> String {
        let line = |key: &str, text: &str| format!("{key} = {}\n", serde_json::Value::from(text));
        let mut text = format!("[[rule]]\ntopics = [{}]\n", serde_json::Value::from(topic));
        text += &line("identity", &self.identity);
        if let Some((documents, message)) = rule.schema.as_ref().map(|file| file.parts()) {
            text.extend(documents.first().map(|document| line("schema", &document.name)));
            text.extend(message.map(|message| line("message", message)));
        }
        text += &line("window", &duration(Duration::from_millis(self.window_ms)));
        text.extend((!conclusive).then(|| line("action", "observe")));
        text
    }
}

impl Rejection {
    fn new(judge: &Judge, evidence: &Evidence) -> Option<Self> {
        let (reason, records) = match evidence.verdict {
            Verdict::DifferentEvents => ("different_events", evidence.conflicts),
            _ => ("may_be_chance", evidence.copies),
        };
        Some(Self {
            identity: identity(judge.sample, &evidence.parts)?.to_string(),
            reason,
            records: records as u64,
            differing_fields: differing_fields(judge.sample, evidence),
        })
    }
}

fn identity(sample: &Sample, parts: &[Part]) -> Option<Identity> {
    let has_schemas =
        sample.formats.keys().any(|format| matches!(format, Ok(Format::Avro | Format::Protobuf)));
    let form = if has_schemas { "field" } else { "json" };
    let name = |at: &usize| sample.columns[*at].column.to_string();
    let texts = parts.iter().map(|part| match part {
        Part::Column(at) if matches!(sample.columns[*at].column, Column::Field(_)) => {
            format!("{form}:{}", name(at))
        }
        Part::Column(at) => name(at),
        Part::Value(except) if except.is_empty() => "value".to_owned(),
        Part::Value(except) => format!("{form}-except:{}", Vec::from_iter(except.iter().map(name)).join(",")),
    });
    Identity::from_parts(texts).ok()
}

fn differing_fields(sample: &Sample, evidence: &Evidence) -> Vec<String> {
    evidence.differing.iter().map(|&(at, _)| sample.columns[at].column.to_string()).collect()
}

fn notes(judge: &Judge, best: Option<&Suggestion>, is_unclear: bool) -> Vec<String> {
    let (sample, mut notes) = (judge.sample, Vec::new());
    notes.push(match best {
        _ if sample.rows.is_empty() => "The data cannot tell: there are no records.".to_owned(),
        Some(best) if best.verdict == Verdict::Likely => {
            "The data cannot tell for sure: the copies may be events that were sent again, or things that did the \
             same again. Look at some with --identity and --show before you drop them."
                .to_owned()
        }
        Some(best) if best.duplicates > 0 && best.kind == Kind::Whole => {
            let but = Some(listed(&best.differing_fields, LISTED_MAX)).filter(|fields| !fields.is_empty());
            let but = but.map(|fields| format!(" but for {fields}")).unwrap_or_default();
            format!("The copies look like a replay. Should two real events ever be equal{but}, this rule drops the second.")
        }
        Some(best) if best.duplicates > 0 && best.kind > Kind::Whole => {
            "This identity has one event each in the sample. It is wrong if it names something that can have more."
                .to_owned()
        }
        Some(best) if best.duplicates > 0 => "The copies differ in no more than what a replay changes.".to_owned(),
        _ if is_unclear => "The data cannot tell: some records are alike, but they do not come as a replay or a retry \
                            does, and may be different events. Have the producer give each event an id that a replay keeps."
            .to_owned(),
        _ => "The data cannot tell: it shows no replay, so no identity is proven to survive one. Sample a time when \
              a producer restarted, with --since and --until."
            .to_owned(),
    });
    for (format, &values) in sample.formats.iter().filter(|(_, values)| **values > 0) {
        let cause = match format {
            Ok(_) => continue,
            Err(Some(fault @ Fault::NoRegistry)) => format!("{fault}. Give --schema-registry"),
            Err(Some(fault)) => fault.to_string(),
            Err(None) => {
                "they are not JSON and name no schema. For Avro or Protobuf, give --schema".to_owned()
            }
        };
        notes.push(format!("{} values were compared only as bytes: {cause}.", count(values)));
    }
    let is_table = sample.rows.iter().any(|row| row.key.is_some() && row.value.is_none());
    if is_table && best.is_some() {
        notes.push(
            "The topic has tombstones. If it is read as a table and a replay could begin before the window, add \
             match = \"latest\"."
                .to_owned(),
        );
    }
    notes
}

impl fmt::Display for Advice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{} records sampled", count(self.sampled_records))?;
        if !self.suggestions.is_empty() {
            let rows = self.suggestions.iter().map(|found| {
                let differing = listed(&found.differing_fields, 3);
                [found.identity.clone(), count(found.duplicates), count(found.no_identity), differing]
            });
            write!(f, "\n{}", table(["IDENTITY", ">DUPLICATES", ">NO IDENTITY", "COPIES DIFFER IN"], rows))?;
        }
        if !self.rejected.is_empty() {
            let rows = self.rejected.iter().map(|found| {
                let reason = found.reason.replace('_', " ");
                [found.identity.clone(), count(found.records), reason, listed(&found.differing_fields, 3)]
            });
            write!(f, "\n{}", table(["NOT THIS", ">RECORDS", "WHY", "THEY DIFFER IN"], rows))?;
        }
        if let Some(rule) = &self.suggested_rule {
            writeln!(f)?;
            rule.lines().try_for_each(|line| writeln!(f, "{}", printable(line)))?;
        }
        self.notes.iter().try_for_each(|note| writeln!(f, "\n{}", printable(note)))
    }
}
