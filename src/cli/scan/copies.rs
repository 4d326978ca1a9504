//! Reads duplicates and their first copies again, so that the scan itself holds no contents.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::entry::Place;
use super::tally::Duplicate;
use super::{SEED, Source};
use crate::cli::fields::Columns;
use crate::cluster::log::{Isolation, LogError, Reader};
use crate::rules::Identifier;
use crate::rules::value::Values;
use crate::wire::record::Record;

/// Places further apart than this are fetched apart.
const GAP_MAX: i64 = 256;

/// What differs between conflicts and their first copies.
#[derive(Default)]
pub struct Differences {
    pub compared: u64,
    /// Each with the number of conflicts in which it differs, most first.
    pub fields: Vec<(String, u64)>,
}

/// The identity of each duplicate that the log still has.
pub async fn identities(
    source: &Source,
    duplicates: &[Duplicate],
) -> Result<HashMap<Place, Vec<u8>>, LogError> {
    let registry = source.registry.patient();
    let mut identifier = Identifier::new(&source.rule, &registry, 0, SEED);
    read(source, duplicates.iter().map(|found| found.place).collect(), |record| {
        identifier.identity_bytes(record)
    })
    .await
}

pub async fn differences(source: &Source, conflicts: &[Duplicate]) -> Result<Differences, LogError> {
    let (registry, mut text) = (source.registry.patient(), Vec::new());
    let mut values = Values::new(source.rule.schema.as_ref(), &registry);
    let places = conflicts.iter().flat_map(|conflict| [conflict.place, conflict.first_copy]).collect();
    let records =
        read(source, places, |record| Some(Columns::of(record, &mut values, &mut text).hashes())).await?;

    let (mut compared, mut counts) = (0, BTreeMap::<_, u64>::new());
    for conflict in conflicts {
        let Some((one, other)) = records.get(&conflict.place).zip(records.get(&conflict.first_copy)) else {
            continue;
        };
        compared += 1;
        for column in BTreeSet::from_iter(one.keys().chain(other.keys())) {
            *counts.entry(column).or_default() += u64::from(one.get(column) != other.get(column));
        }
    }
    let differing = counts.into_iter().filter(|&(_, count)| count > 0);
    let mut fields: Vec<_> = differing.map(|(column, count)| (column.to_string(), count)).collect();
    fields.sort_by_key(|&(_, count)| std::cmp::Reverse(count));
    Ok(Differences { compared, fields })
}

async fn read<T>(
    source: &Source,
    places: BTreeSet<Place>,
    mut take: impl FnMut(&Record) -> Option<T>,
) -> Result<HashMap<Place, T>, LogError> {
    let (places, mut found) = (Vec::from_iter(places), HashMap::new());
    for near in places.chunk_by(|a, b| a.partition == b.partition && b.offset - a.offset <= GAP_MAX) {
        let (partition, offsets) = (near[0].partition, near[0].offset..near[near.len() - 1].offset + 1);
        let mut reader = Reader::new(&source.log, &source.topic, partition, offsets, Isolation::Committed);
        while let Some(page) = reader.next().await? {
            page.visit(|logged| {
                let place = Place { partition, offset: logged.offset };
                if near.binary_search(&place).is_ok() {
                    found.extend(take(&logged.record).map(|taken| (place, taken)));
                }
            });
        }
    }
    Ok(found)
}
