//! Judges one identity by the records that it would take for copies.
//!
//! Copies may differ in what a producer makes anew for each try: a time, a UUID, a trace. If they differ in
//! anything else they are different events. But different events can be alike too, such as two clicks on
//! one button, so copies must also come the way that a replay or a retry brings them.

use foldhash::HashMap;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::roles::Look;
use super::sample::{ABSENT, Cells, EMPTY, Sample};
use crate::cli::fields::Column;

/// An event that is in the log more often than this, on average, is more likely an entity's heartbeat.
const COPIES_MAX: usize = 5;
/// The same for a field that is called an event's id.
const NAMED_COPIES_MAX: usize = 20;
/// A replay repeats a stretch of the log. Chance gives shorter runs, unless nearly everything repeats.
const RUN_MIN: usize = 10;
/// A retry follows its first try within so many records.
const RETRY_WITHIN: usize = 3;
/// Enough to name the fields that differ.
const CONFLICTS_COMPARED: usize = 5000;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Part {
    Column(usize),
    /// The value but for these columns.
    Value(Vec<usize>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Verdict {
    /// It finds no copies, or only true ones.
    Safe,
    /// Its copies look like retries or a crash loop. So would an entity that does the same again.
    Likely,
    /// Its copies are alike, but may be so by chance.
    Unclear,
    DifferentEvents,
}

pub struct Evidence {
    pub parts: Vec<Part>,
    pub verdict: Verdict,
    pub copies: usize,
    /// The copies that are different events.
    pub conflicts: usize,
    /// The columns in which copies differ, with how often: the payload's first, and of those the most often.
    pub differing: Vec<(usize, usize)>,
}

pub struct Judge<'s> {
    pub sample: &'s Sample,
    pub order: Vec<usize>,
    pub distinct: Vec<usize>,
    /// By row, a hash of all columns that are not made for each try.
    payloads: Vec<u64>,
    /// Whether some id tells the payload: no two rows share it and differ.
    has_id: bool,
    /// Whether an entity's does, so that its repeated events would be alike.
    has_entity: bool,
}

impl<'s> Judge<'s> {
    pub fn new(sample: &'s Sample) -> Self {
        let (order, distinct) = (sample.order(), sample.columns.iter().map(Cells::distinct).collect());
        let mut judge =
            Self { sample, order, distinct, payloads: Vec::new(), has_id: false, has_entity: false };
        let payload: Vec<_> = judge.columns().filter(|&at| !judge.may_be_per_try(at)).collect();
        judge.payloads = (0..sample.rows.len()).map(|row| judge.hash(&payload, row)).collect();
        let tells_payload = |at: usize| {
            let (cells, mut payloads) = (&sample.columns[at], HashMap::default());
            let mut agrees =
                |row| *payloads.entry(cells.at(row)).or_insert(judge.payloads[row]) == judge.payloads[row];
            cells.filled * 2 > sample.rows.len()
                && (2..cells.filled).contains(&judge.distinct[at])
                && (0..sample.rows.len()).all(|row| cells.at(row) <= EMPTY || agrees(row))
        };
        let any = |is_it: fn(&Cells) -> bool| {
            judge.columns().any(|at| is_it(&sample.columns[at]) && tells_payload(at))
        };
        (judge.has_id, judge.has_entity) = (
            any(|cells| cells.name.is_id() || cells.column == Column::Key),
            any(|cells| cells.name.is_of_an_entity()),
        );
        judge
    }

    pub fn columns(&self) -> std::ops::Range<usize> {
        0..self.sample.columns.len()
    }

    pub fn may_be_per_try(&self, column: usize) -> bool {
        let cells = &self.sample.columns[column];
        cells.name.is_of_one_try() || cells.look().is_some()
    }

    /// A UUID that ever comes twice is not made for each try.
    pub fn is_repeated_uuid(&self, column: usize) -> bool {
        let cells = &self.sample.columns[column];
        cells.look() == Some(Look::Uuid)
            && !cells.name.is_of_one_try()
            && self.distinct[column] < cells.filled
    }

    /// By row, as a rule would find them.
    pub fn identities(&self, parts: &[Part]) -> Vec<Option<u64>> {
        let columns = &self.sample.columns;
        let has_header =
            parts.iter().any(|part| matches!(part, &Part::Column(at) if is_header(&columns[at])));
        let mut identities = Vec::from_iter(
            self.sample.rows.iter().map(|row| (has_header || row.value.is_some()).then_some(0)),
        );
        for part in parts {
            let is_kept = |at: &usize| !matches!(part, Part::Value(except) if except.contains(at));
            let kept: Vec<_> =
                self.columns().filter(|&at| is_of_value(&columns[at])).filter(is_kept).collect();
            for (row, identity) in identities.iter_mut().enumerate() {
                let hash = match part {
                    &Part::Column(at) => columns[at].at(row),
                    Part::Value(except) if except.is_empty() => self.sample.rows[row].value.unwrap_or(ABSENT),
                    Part::Value(_) => {
                        let is_field = |&at: &usize| matches!(columns[at].column, Column::Field(_));
                        let has_field = kept.iter().any(|at| is_field(at) && columns[*at].at(row) != ABSENT);
                        if has_field { self.hash(&kept, row) } else { ABSENT }
                    }
                };
                *identity = identity.filter(|_| hash > EMPTY).map(|so_far| joined(so_far, hash));
            }
        }
        identities
    }

    pub fn judge(&self, parts: Vec<Part>) -> Evidence {
        let (identities, columns) = (self.identities(&parts), &self.sample.columns);
        let (mut last_rows, mut pairs) = (HashMap::default(), Vec::new());
        for &row in &self.order {
            pairs.extend(
                identities[row].and_then(|identity| last_rows.insert(identity, row)).map(|twin| (row, twin)),
            );
        }
        let is_event_id = matches!(parts[..], [Part::Column(at)] if columns[at].name.is_event_id());
        let differs = |at: usize, &(row, twin): &(usize, usize)| columns[at].at(row) != columns[at].at(twin);

        // What most copies agree in belongs to the event, whatever it looks like: the time at which it happened.
        let (mut per_try, mut of_the_event) = (Vec::new(), Vec::new());
        for at in self.columns().filter(|&at| self.may_be_per_try(at)) {
            let differing = pairs.iter().filter(|pair| differs(at, pair)).count();
            let filled = pairs.iter().filter(|&&(row, _)| columns[at].at(row) > EMPTY).count();
            match (is_event_id || differing * 2 >= filled) && !self.is_repeated_uuid(at) {
                true => per_try.extend((differing > 0).then_some((at, differing))),
                false => of_the_event.push(at),
            }
        }
        let is_conflict = |pair: &&(usize, usize)| {
            self.payloads[pair.0] != self.payloads[pair.1] || of_the_event.iter().any(|&at| differs(at, pair))
        };
        let conflicts: Vec<_> = pairs.iter().filter(is_conflict).collect();
        let compared = || conflicts.iter().step_by(conflicts.len() / CONFLICTS_COMPARED + 1);
        let payload = self.columns().filter(|at| !self.may_be_per_try(*at) || of_the_event.contains(at));
        let counts = payload.map(|at| (at, compared().filter(|pair| differs(at, pair)).count()));
        let mut differing: Vec<_> = counts.filter(|&(_, count)| count > 0).collect();
        differing.sort_by_key(|&(_, count)| std::cmp::Reverse(count));
        differing.extend(&per_try);

        let repeated = pairs.iter().map(|&(row, _)| identities[row]).collect::<foldhash::HashSet<_>>().len();
        // Two events seldom agree in a time or a UUID of their own.
        let is_stamp = |&at: &usize| {
            let is_own = columns[at].column != Column::Key && !columns[at].name.is_of_an_entity();
            is_own && self.distinct[at] * 10 >= last_rows.len() * 9
        };
        let copies_max = if is_event_id { NAMED_COPIES_MAX } else { COPIES_MAX };
        // A poll sends everything again and again, each time with a new time.
        let may_be_a_poll = !per_try.is_empty() && (self.has_entity || pairs.len() > last_rows.len());
        let verdict = match conflicts.len() {
            1.. => Verdict::DifferentEvents,
            _ if pairs.len() > repeated * (copies_max - 1) => Verdict::Unclear,
            _ if pairs.is_empty() || is_event_id || of_the_event.iter().any(is_stamp) => Verdict::Safe,
            _ if self.come_in_runs(&pairs, &identities) && may_be_a_poll => Verdict::Likely,
            _ if self.come_in_runs(&pairs, &identities) => Verdict::Safe,
            _ => self.judge_scattered(&pairs),
        };
        Evidence { parts, verdict, copies: pairs.len(), conflicts: conflicts.len(), differing }
    }

    fn come_in_runs(&self, pairs: &[(usize, usize)], identities: &[Option<u64>]) -> bool {
        let mut is_copy = vec![false; identities.len()];
        pairs.iter().for_each(|&(row, _)| is_copy[row] = true);
        let rows = self.sample.rows.iter().zip(identities).zip(is_copy);
        let marks: Vec<_> = rows
            .filter_map(|((row, identity), is_copy)| identity.and(Some((row.place.partition, is_copy))))
            .collect();
        let runs: Vec<_> =
            marks.chunk_by(|a, b| a == b).map(|run| run[0]).filter(|&(_, is_copy)| is_copy).collect();
        // A short replay is one run in each partition.
        let is_one_replay = runs.windows(2).all(|pair| pair[0] != pair[1]) && pairs.len() >= 3 * runs.len();
        is_one_replay || pairs.len() >= RUN_MIN * runs.len()
    }

    /// Retries share an id. They follow at once, or at least agree in more than the id.
    fn judge_scattered(&self, pairs: &[(usize, usize)]) -> Verdict {
        let at_once = pairs.iter().filter(|(row, twin)| row.abs_diff(*twin) <= RETRY_WITHIN).count();
        let varying = self.columns().filter(|&at| self.distinct[at] > 1);
        let shared = varying.filter(|&at| !self.may_be_per_try(at) || self.is_repeated_uuid(at));
        match self.has_id && !self.has_entity {
            true if at_once * 10 >= pairs.len() * 9 => Verdict::Safe,
            true if shared.count() > 1 => Verdict::Likely,
            _ => Verdict::Unclear,
        }
    }

    fn hash(&self, columns: &[usize], row: usize) -> u64 {
        columns.iter().fold(0, |so_far, &at| joined(so_far, self.sample.columns[at].at(row)))
    }
}

fn is_header(cells: &Cells) -> bool {
    matches!(cells.column, Column::Header(_))
}

fn is_of_value(cells: &Cells) -> bool {
    cells.column != Column::Key && !is_header(cells)
}

fn joined(so_far: u64, hash: u64) -> u64 {
    xxh3_64_with_seed(&hash.to_le_bytes(), so_far).max(EMPTY + 1)
}
