//! A stretch of a topic as a table of hashes, with a row for each record.

use std::collections::{BTreeMap, HashMap};

use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::roles::{Look, Name};
use crate::cli::fields::{Column, Columns};
use crate::cli::scan::entry::Place;
use crate::cluster::log::Logged;
use crate::rules::value::{Fault, Format, Values};

const COLUMNS_MAX: usize = 400;
/// In place of a hash. Neither is an identity, but they differ from each other.
pub const ABSENT: u64 = 0;
pub const EMPTY: u64 = 1;

#[derive(Default)]
pub struct Sample {
    pub rows: Vec<Row>,
    pub columns: Vec<Cells>,
    by_column: HashMap<Column, usize>,
    /// How many values there were of each, tombstones aside.
    pub formats: BTreeMap<Result<Format, Option<Fault>>, u64>,
    text: Vec<u8>,
}

#[derive(Clone, Copy)]
pub struct Row {
    pub place: Place,
    pub timestamp: i64,
    /// The hashes of their bytes.
    pub key: Option<u64>,
    pub value: Option<u64>,
}

pub struct Cells {
    pub column: Column,
    pub name: Name,
    /// By row, as far as the last that has one.
    hashes: Vec<u64>,
    pub filled: usize,
    times: usize,
    uuids: usize,
}

impl Sample {
    /// A partition's records must come together, and in order.
    pub fn add(&mut self, partition: i32, logged: &Logged, values: &mut Values) {
        let (record, row, mut text) = (&logged.record, self.rows.len(), std::mem::take(&mut self.text));
        let Columns { cells, format } = Columns::of(record, values, &mut text);
        for (column, bytes) in cells {
            let is_field = matches!(column, Column::Field(_));
            let is_empty =
                bytes.is_empty() || (is_field && matches!(bytes, b"null" | b"\"\"" | b"[]" | b"{}"));
            self.cells_of(column).add(row, (!is_empty).then_some(bytes), logged.timestamp);
        }
        *self.formats.entry(format).or_default() += u64::from(record.value.is_some());
        let (place, timestamp) = (Place { partition, offset: logged.offset }, logged.timestamp);
        let value = record.value.map(|value| if value.is_empty() { EMPTY } else { xxh3_64(value) });
        self.rows.push(Row { place, timestamp, key: record.key.map(xxh3_64), value });
        self.text = text;
    }

    /// At most, with what judging one identity takes.
    pub fn bytes(&self) -> usize {
        self.rows.len() * (16 * self.columns.len() + 256)
    }

    /// The rows as a scan merges them: by timestamp, each partition keeping its order.
    pub fn order(&self) -> Vec<usize> {
        let mut times = Vec::new();
        for partition in self.rows.chunk_by(|a, b| a.place.partition == b.place.partition) {
            let mut latest = i64::MIN;
            times.extend(partition.iter().map(|row| {
                latest = latest.max(row.timestamp);
                latest
            }));
        }
        let mut order = Vec::from_iter(0..self.rows.len());
        order.sort_by_key(|&row| times[row]);
        order
    }

    fn cells_of(&mut self, column: Column) -> &mut Cells {
        let has_room = self.columns.len() < COLUMNS_MAX || self.by_column.contains_key(&column);
        let column = if has_room { column } else { Column::rest() };
        let at = *self.by_column.entry(column).or_insert_with_key(|column| {
            let (name, hashes) = (Name::of(column), Vec::new());
            self.columns.push(Cells { column: column.clone(), name, hashes, filled: 0, times: 0, uuids: 0 });
            self.columns.len() - 1
        });
        &mut self.columns[at]
    }
}

impl Cells {
    fn add(&mut self, row: usize, bytes: Option<&[u8]>, timestamp: i64) {
        self.hashes.resize(row + 1, ABSENT);
        let earlier = self.hashes[row];
        self.hashes[row] =
            bytes.map_or(earlier.max(EMPTY), |bytes| xxh3_64_with_seed(bytes, earlier).max(EMPTY + 1));
        if let Some(bytes) = bytes.filter(|_| earlier <= EMPTY) {
            let look = self.name.look(bytes, timestamp);
            self.filled += 1;
            self.times += usize::from(look == Some(Look::Time));
            self.uuids += usize::from(look == Some(Look::Uuid));
        }
    }

    pub fn at(&self, row: usize) -> u64 {
        self.hashes.get(row).copied().unwrap_or(ABSENT)
    }

    pub fn distinct(&self) -> usize {
        self.hashes.iter().filter(|&&hash| hash > EMPTY).collect::<foldhash::HashSet<_>>().len()
    }

    /// What nine in ten of its values look like.
    pub fn look(&self) -> Option<Look> {
        let looks = [(Look::Time, self.times), (Look::Uuid, self.uuids)];
        let usual = looks.into_iter().find(|&(_, count)| count * 10 > self.filled * 9);
        usual.map(|(look, _)| look).filter(|_| !matches!(self.column, Column::Value | Column::Other(_)))
    }
}
