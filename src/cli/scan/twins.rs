//! Decides which records a proxy would drop, had they been sent to it in the order of the scan.
//!
//! Fingerprints are spread over shards. At the memory limit whole shards are given up, so what
//! remains is a count over a fair sample of the identities.

use super::entry::Entry;
use super::table::{Kept, Table};
use crate::rules::{Fingerprint, Rule};

const SHARDS: usize = 256;

pub struct Twins {
    /// Whether a record's only possible twin is its key's last record, as under `latest` and under
    /// the `key` identity. One entry for each key is then enough, and there are no floors.
    by_key: bool,
    /// By identity, the copy that was last written, marked with its position. Or by key, the
    /// key's last record, marked with its identity.
    written: Shards,
    /// By key, the position below which a twin justifies no drop. Most keys have none.
    floors: Shards,
    /// Counts the records of all partitions, since a twin can be in any.
    position: u64,
    /// How many keys `written` has taken in.
    keys: u64,
    bytes_max: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Verdict {
    /// It has no twin or no identity, or its shard has been given up.
    Passes,
    /// It has a twin, but one from before its key's floor.
    BelowFloor,
    Duplicate {
        twin: Kept,
        /// How many duplicates it stands for: 1 until shards are given up.
        weight: f64,
    },
}

impl Twins {
    pub fn new(rule: &Rule, bytes_max: usize) -> Self {
        let by_key = !rule.can_leave_a_key_stale();
        Self { by_key, written: Shards::new(), floors: Shards::new(), position: 0, keys: 0, bytes_max }
    }

    /// Starts fetching what `decide` will need for this entry.
    #[inline]
    pub fn expect(&mut self, entry: &Entry) {
        let wanted = if self.by_key { entry.identified.key } else { entry.identified.identity };
        if let Some(wanted) = wanted
            && let Some(table) = self.written.of(wanted)
        {
            table.expect(wanted);
        }
    }

    #[inline]
    pub fn decide(&mut self, entry: &Entry) -> Verdict {
        self.position += 1;
        let verdict =
            if self.by_key { self.against_last_record(entry) } else { self.against_any_twin(entry) };
        while self.written.bytes + self.floors.bytes > self.bytes_max {
            let larger =
                if self.floors.bytes > self.written.bytes { &mut self.floors } else { &mut self.written };
            larger.give_up_one();
        }
        verdict.unwrap_or(Verdict::Passes)
    }

    /// The share of all identities that were followed to the end.
    pub fn followed(&self) -> f64 {
        self.written.share() * self.floors.share()
    }

    /// An upper estimate, where only a key's last record is a twin.
    pub fn keys(&self) -> u64 {
        (self.keys as f64 / self.written.share()) as u64
    }

    #[inline]
    fn against_last_record(&mut self, entry: &Entry) -> Option<Verdict> {
        let key = entry.identified.key?;
        let Some(identity) = entry.identified.identity else {
            self.written.of(key)?.remove(key);
            return None;
        };
        // It is compared with one other identity only, so 64 bits are plenty.
        let mark = identity.bits() as u64;
        match self.written.of(key)?.get(key) {
            Some(twin) if twin.mark == mark => {
                Some(Verdict::Duplicate { twin, weight: 1.0 / self.written.share() })
            }
            last => {
                self.keys += u64::from(last.is_none());
                self.written.put(key, entry.kept(mark));
                None
            }
        }
    }

    #[inline]
    fn against_any_twin(&mut self, entry: &Entry) -> Option<Verdict> {
        let (key, here) = (entry.identified.key, entry.kept(self.position));
        let Some(identity) = entry.identified.identity else {
            self.floors.put(key.filter(|_| entry.identified.tombstone)?, here);
            return None;
        };
        let Some(twin) = self.written.of(identity)?.get(identity) else {
            self.written.put(identity, here);
            return None;
        };
        let Some(key) = key else {
            return Some(Verdict::Duplicate { twin, weight: 1.0 / self.written.share() });
        };
        if self.floors.of(key)?.get(key).is_none_or(|floor| twin.mark >= floor.mark) {
            return Some(Verdict::Duplicate { twin, weight: 1.0 / self.followed() });
        }
        // It sets its key back, so whatever followed its twin has to be written again too.
        self.written.put(identity, here);
        self.floors.put(key, here);
        Some(Verdict::BelowFloor)
    }
}

struct Shards {
    tables: Vec<Table>,
    bytes: usize,
}

impl Shards {
    fn new() -> Self {
        let tables: Vec<_> = std::iter::repeat_with(Table::default).take(SHARDS).collect();
        Self { bytes: tables.iter().map(Table::bytes).sum(), tables }
    }

    /// `None` if the fingerprint's shard has been given up.
    #[inline]
    fn of(&mut self, fingerprint: Fingerprint) -> Option<&mut Table> {
        self.tables.get_mut(usize::from(fingerprint.as_bytes()[Fingerprint::LEN - 1]))
    }

    #[inline]
    fn put(&mut self, fingerprint: Fingerprint, kept: Kept) {
        let Some(table) = self.of(fingerprint) else { return };
        let before = table.bytes();
        table.put(fingerprint, kept);
        let after = table.bytes();
        self.bytes = self.bytes + after - before;
    }

    fn give_up_one(&mut self) {
        self.bytes -= self.tables.pop().map_or(0, |table| table.bytes());
    }

    fn share(&self) -> f64 {
        self.tables.len() as f64 / SHARDS as f64
    }
}

#[cfg(test)]
mod tests {
    use strum::VariantArray;

    use super::*;
    use crate::cluster::log::Logged;
    use crate::rules::value::NoRegistry;
    use crate::rules::{Identifier, Match};
    use crate::wire::record::{Records, encode};

    fn rule(identity: &str, matching: Match) -> Rule {
        Rule { identity: identity.parse().unwrap(), matching, ..Rule::default() }
    }

    /// Reads `key=value`. An empty key is none, `-` is a tombstone, and `#id` adds a header.
    fn entry(rule: &Rule, text: &str) -> Entry {
        let (text, id) = text.split_once('#').map_or((text, None), |(text, id)| (text, Some(id.as_bytes())));
        let (key, value) = text.split_once('=').unwrap();
        let (key, value) = ((!key.is_empty()).then_some(key), (value != "-").then_some(value));
        let mut bytes = Vec::new();
        encode(0, key.map(str::as_bytes), value.map(str::as_bytes), &[(b"id", id)], &mut bytes);
        let record = Records::new(&bytes).next().unwrap().unwrap();
        let logged = Logged { offset: 0, timestamp: 0, producer: None, transactional: false, record };
        Entry::new(0, &logged, Identifier::new(rule, &NoRegistry, 0, 0).identify(&record))
    }

    #[test]
    fn verdicts_follow_the_rule() {
        // A dot passes, D is a duplicate, and f passes because its twin is below the floor.
        for (identity, matching, sent, expected) in [
            ("value", Match::Any, "k=A k=A k=B k=A j=B =A", ".D.DDD"),
            ("value", Match::Any, "k=1 k=- k=3 k=1 k=- k=3 k=3", "...f.fD"),
            ("value", Match::Any, "k=1 k=- k=3 k=3 k=1 k=1 k=3", "...DfDf"),
            ("value", Match::Any, "k=1 j=2 k=- j=2 j=1 k=1", "...DDf"),
            ("value", Match::Any, "k=1 k= k=1", "..D"),
            ("header:id", Match::Any, "k=a#1 k=-#2 k=a#1 k=-#2", "..DD"),
            ("header:id", Match::Any, "k=a#1 k=- k=a#1", "..f"),
            ("value", Match::Latest, "k=A k=A k=B k=A j=A k=A =A =A", ".D...D.."),
            ("value", Match::Latest, "k=A k=- k=- k=A k= k=A", "......"),
            ("header:id", Match::Latest, "k=a#1 k=-#2 k=-#2 k=a#1", "..D."),
            ("key", Match::Any, "k=A k=B k=- k=A k=B", ".D..D"),
            ("key", Match::Latest, "k=A k=B k=- k=A k=B", ".D..D"),
        ] {
            let rule = rule(identity, matching);
            let mut twins = Twins::new(&rule, 1 << 20);
            let verdicts = sent.split(' ').map(|text| match twins.decide(&entry(&rule, text)) {
                Verdict::Passes => '.',
                Verdict::BelowFloor => 'f',
                Verdict::Duplicate { .. } => 'D',
            });
            assert_eq!(verdicts.collect::<String>(), expected, "{identity}, {matching:?}: {sent}");
        }
    }

    #[test]
    fn beyond_the_limit_a_sample_gives_an_estimate_and_floors_still_hold() {
        for &matching in Match::VARIANTS {
            let rule = rule("value", matching);
            let mut twins = Twins::new(&rule, 2 << 20);
            let mut estimate = |keys: std::ops::Range<u32>, is_tombstone: bool| -> f64 {
                let texts = keys.map(|n| if is_tombstone { format!("k{n}=-") } else { format!("k{n}=v{n}") });
                let weights = texts.map(|text| match twins.decide(&entry(&rule, &text)) {
                    Verdict::Duplicate { weight, .. } => weight,
                    _ => 0.0,
                });
                weights.sum()
            };
            assert_eq!(estimate(0..100_000, false) + estimate(0..50_000, true), 0.0);
            assert_eq!(estimate(0..50_000, false), 0.0, "{matching:?}: these keys were deleted");
            let repeated = estimate(50_000..100_000, false);
            assert!((46_000.0..54_000.0).contains(&repeated), "{matching:?}: {repeated}");
            let tables = twins.written.tables.iter().chain(&twins.floors.tables);
            assert!(tables.map(Table::bytes).sum::<usize>() <= 2 << 20 && twins.followed() < 0.5);
        }
    }
}
