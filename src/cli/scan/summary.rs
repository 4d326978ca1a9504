//! The result of a scan, as JSON and as text.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use bytesize::ByteSize;
use serde::Serialize;

use super::Source;
use super::copies::Differences;
use super::merge::Skipped;
use super::sizing::{disk_bytes, index_bytes, memory_bytes};
use super::suggest::Advice;
use super::tally::{Counts, Duplicate, Tally};
use crate::cli::output::{count, duration, printable, table};
use crate::rules::value::Fault;

const SHOWN_BYTES_MAX: usize = 200;
const BAR_WIDTH: u64 = 30;
const FIELDS_SHOWN: usize = 12;

#[derive(Serialize)]
pub struct Summary {
    pub topics: Vec<TopicSummary>,
}

#[derive(Serialize)]
pub struct TopicSummary {
    topic: String,
    identity: String,
    #[serde(rename = "match")]
    matching: &'static str,
    scope: &'static str,
    #[serde(flatten)]
    pub counts: Counts,
    /// There may be more duplicates than were counted.
    pub partial: bool,
    identities_followed: f64,
    estimated_duplicates: Option<u64>,
    unreadable_batches: u64,
    offsets_behind_open_transactions: u64,
    gaps: Vec<Bucket>,
    longest_gap_ms: Option<u64>,
    windows: Vec<Window>,
    /// Between conflicts and their first copies, the most often first.
    differing_fields: Vec<String>,
    conflicts_compared: u64,
    conflicts_by_field: BTreeMap<String, u64>,
    samples: Vec<Sample>,
    notes: Vec<String>,
    #[serde(flatten)]
    advice: Option<Advice>,
}

#[derive(Serialize)]
struct Bucket {
    /// `None` beyond the longest window.
    below_ms: Option<u64>,
    duplicates: u64,
}

#[derive(Serialize)]
struct Window {
    catches_percent: u64,
    window_ms: u64,
    identities: u64,
    memory_bytes: u64,
    disk_bytes: u64,
    index_bytes: u64,
}

#[derive(Serialize)]
pub struct Sample {
    #[serde(flatten)]
    duplicate: Duplicate,
    /// `None` if the record has been removed since it was counted.
    identity: Option<String>,
}

impl Sample {
    pub fn new(duplicate: Duplicate, identity: Option<Vec<u8>>) -> Self {
        let text = |bytes: Vec<u8>| {
            let shown = &bytes[..bytes.len().min(SHOWN_BYTES_MAX)];
            let chunks = shown
                .utf8_chunks()
                .map(|chunk| format!("{}{}", chunk.valid(), chunk.invalid().escape_ascii()));
            chunks.chain((shown.len() < bytes.len()).then(|| "...".to_owned())).collect()
        };
        Self { duplicate, identity: identity.map(text) }
    }
}

impl TopicSummary {
    pub fn new(
        Source { topic, rule, .. }: &Source,
        tally: &Tally,
        (unreadable, held_back): (&Skipped, u64),
        samples: Vec<Sample>,
        differences: Differences,
    ) -> Self {
        let window = |catches_percent| {
            let window_ms = tally.gaps.window_ms(catches_percent)?;
            let identities = tally.arrivals.peak(window_ms);
            let floors = tally.floors(rule.matching, identities);
            Some(Window {
                catches_percent,
                window_ms,
                identities,
                memory_bytes: memory_bytes(identities, floors),
                disk_bytes: disk_bytes(identities, floors),
                index_bytes: index_bytes(identities, floors),
            })
        };
        Self {
            topic: topic.name.clone(),
            identity: rule.identity.to_string(),
            matching: rule.matching.into_str(),
            scope: rule.scope.into_str(),
            counts: tally.counts,
            partial: tally.followed() < 1.0
                || unreadable.batches > 0
                || tally.faults.keys().any(|&fault| fault != Fault::Mismatch),
            identities_followed: tally.followed(),
            estimated_duplicates: tally.estimated_duplicates(),
            unreadable_batches: unreadable.batches,
            offsets_behind_open_transactions: held_back,
            gaps: tally
                .gaps
                .histogram()
                .map(|(below_ms, duplicates)| Bucket { below_ms, duplicates })
                .collect(),
            longest_gap_ms: (tally.counts.duplicates > 0).then_some(tally.gaps.longest_ms),
            windows: [99, 100].into_iter().filter_map(window).collect(),
            differing_fields: differences.fields.iter().map(|(name, _)| name.clone()).collect(),
            conflicts_compared: differences.compared,
            conflicts_by_field: differences.fields.into_iter().collect(),
            samples,
            notes: notes(tally, unreadable, held_back),
            advice: None,
        }
    }

    pub fn with_advice(self, advice: Option<Advice>) -> Self {
        Self { advice, ..self }
    }

    fn share(&self, part: u64) -> String {
        format!("{:.2}%", 100.0 * part as f64 / self.counts.records.max(1) as f64)
    }
}

/// What the figures alone could mislead about.
fn notes(tally: &Tally, unreadable: &Skipped, held_back: u64) -> Vec<String> {
    let mut notes = Vec::new();
    if tally.followed() < 1.0 {
        let estimate = tally
            .estimated_duplicates()
            .map(|all| format!(", which suggests {} duplicates in all", count(all)));
        notes.push(format!(
            "The result is partial: --memory held {:.0}% of the identities{}. Raise it, or narrow the time range.",
            tally.followed() * 100.0,
            estimate.unwrap_or_default()
        ));
    }
    if let Some(cause) = unreadable.first_cause {
        let batches = count(unreadable.batches);
        notes.push(format!(
            "The result is partial: {batches} batches could not be read, the first because {cause}."
        ));
    }
    for (fault, &values) in &tally.faults {
        notes.push(format!("{} records have no identity because {fault}.", count(values)));
    }
    if held_back > 0 {
        notes.push(format!("{} offsets lie behind open transactions and were not read.", count(held_back)));
    }
    if tally.counts.conflicts > 0 {
        notes.push(
            "A conflict has another value than its first copy, and kdedup would drop it. Unless only fields such \
             as a timestamp differ, this identity is the wrong one."
                .to_owned(),
        );
    }
    if tally.counts.below_floor > 0 {
        notes.push(
            "A record below the floor has a twin, but its key has been deleted or set back since. kdedup would let \
             it pass to keep the key right, so it is not counted as a duplicate."
                .to_owned(),
        );
    }
    if tally.counts.no_identity > tally.counts.records / 2 {
        notes.push(
            "Most records lack this identity, and kdedup would let them pass. --suggest proposes others."
                .to_owned(),
        );
    }
    if tally.gaps.zero > tally.counts.duplicates / 2 {
        notes.push(
            "Most duplicates have the timestamp of their first copy. If the producer replays timestamps, as Flink \
             does, they were written further apart than this shows, and need a longer window."
                .to_owned(),
        );
    }
    notes
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.topics.iter().try_for_each(|topic| writeln!(f, "{topic}"))
    }
}

impl fmt::Display for TopicSummary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(advice) = &self.advice {
            return write!(f, "{}: {advice}", printable(&self.topic));
        }
        let time = |millis| duration(Duration::from_millis(millis));
        writeln!(
            f,
            "{} (identity {}, match {}, scope {})\n",
            printable(&self.topic),
            printable(&self.identity),
            self.matching,
            self.scope
        )?;
        let counts = [
            ("all", self.counts.records),
            ("duplicates", self.counts.duplicates),
            ("conflicts", self.counts.conflicts),
            ("below floor", self.counts.below_floor),
            ("no identity", self.counts.no_identity),
            ("tombstones", self.counts.tombstones),
        ];
        let rows = counts.map(|(name, n)| [name.to_owned(), count(n), self.share(n)]);
        write!(f, "{}", table(["RECORDS", ">COUNT", ">SHARE"], rows))?;
        if !self.differing_fields.is_empty() {
            let (shown, more) = self.differing_fields.split_at(self.differing_fields.len().min(FIELDS_SHOWN));
            let rows = shown.iter().map(|name| [name.clone(), count(self.conflicts_by_field[name])]);
            let more = (!more.is_empty()).then(|| [format!("and {} more", more.len()), String::new()]);
            let heading = format!(">OF {} COMPARED", count(self.conflicts_compared));
            write!(f, "\n{}", table(["CONFLICTS DIFFER IN", &heading], rows.chain(more)))?;
        }
        if self.counts.duplicates > 0 {
            let rows = self.gaps.iter().map(|bucket| {
                let gap =
                    bucket.below_ms.map_or("longer".to_owned(), |below| format!("under {}", time(below)));
                let bar =
                    "#".repeat((bucket.duplicates * BAR_WIDTH).div_ceil(self.counts.duplicates) as usize);
                [gap, count(bucket.duplicates), bar]
            });
            write!(f, "\n{}", table(["AFTER FIRST COPY", ">DUPLICATES", ""], rows))?;
        }
        if !self.windows.is_empty() {
            let rows = self.windows.iter().map(|window| {
                let size = |bytes| ByteSize(bytes).to_string();
                [
                    format!("{}%", window.catches_percent),
                    time(window.window_ms),
                    count(window.identities),
                    size(window.memory_bytes),
                    size(window.disk_bytes),
                    size(window.index_bytes),
                ]
            });
            write!(
                f,
                "\n{}",
                table(["TO CATCH", "WINDOW", ">IDENTITIES", ">MEMORY", ">OR DISK", ">WITH INDEX"], rows)
            )?;
        }
        if !self.samples.is_empty() {
            let rows = self.samples.iter().map(|Sample { duplicate, identity }| {
                let value = if duplicate.conflict { "differs" } else { "same" };
                let identity = identity.clone().unwrap_or_default();
                [
                    duplicate.place.partition.to_string(),
                    duplicate.place.offset.to_string(),
                    format!("{}@{}", duplicate.first_copy.partition, duplicate.first_copy.offset),
                    time(duplicate.gap_ms),
                    value.to_owned(),
                    identity,
                ]
            });
            write!(
                f,
                "\n{}",
                table([">PARTITION", ">OFFSET", ">FIRST COPY", "AFTER", "VALUE", "IDENTITY"], rows)
            )?;
        }
        self.notes.iter().try_for_each(|note| writeln!(f, "\n{note}"))
    }
}
