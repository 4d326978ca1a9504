//! Tries each rule on its topics' latest records.

use std::collections::BTreeSet;
use std::sync::Arc;

use futures_util::{StreamExt, stream};

use super::Findings;
use crate::cli::fields::{Column, Columns, listed};
use crate::cluster::SchemaRegistry;
use crate::cluster::log::{At, Isolation, Log, LogError, Reader};
use crate::rules::value::{Fault, Format, Values};
use crate::rules::{Identifier, Rule, Rules};
use crate::wire::record::Record;

const RECORDS_A_PARTITION: i64 = 50;
const PARTITIONS_MAX: usize = 4;
const TOPICS_AT_ONCE: usize = 8;
const NAMES_SHOWN: usize = 12;

/// What the records are like, up to the first that has an identity.
#[derive(Default)]
struct Seen {
    has_identity: bool,
    values: usize,
    has_key: bool,
    formats: BTreeSet<String>,
    names: BTreeSet<Column>,
    faults: BTreeSet<Fault>,
    has_schemas: bool,
}

pub async fn check(log: &Arc<Log>, registry: &SchemaRegistry, rules: &Rules, findings: &mut Findings) {
    let topics =
        findings.topics.iter().filter_map(|topic| Some((topic.name().to_owned(), rules.find(topic.name())?)));
    let reads = stream::iter(Vec::from_iter(topics))
        .map(async |(topic, rule)| (read(log, registry, &topic, rule).await, topic, rule))
        .buffered(TOPICS_AT_ONCE);
    for (seen, topic, rule) in reads.collect::<Vec<_>>().await {
        match seen {
            Ok(seen) if seen.has_identity || seen.values == 0 => {}
            Ok(seen) => findings.errors.push(seen.problem(&topic, rule)),
            Err(error) => {
                findings.warnings.push(format!("{topic}: its rule was not tried on its records: {error}"))
            }
        }
    }
}

async fn read(log: &Arc<Log>, registry: &SchemaRegistry, name: &str, rule: &Rule) -> Result<Seen, LogError> {
    let topic = log.topic(name).await?;
    let (starts, ends) = (log.offsets(&topic, At::Start).await?, log.offsets(&topic, At::LastStable).await?);
    let ranges = starts.iter().filter_map(|(&partition, &start)| {
        let end = *ends.get(&partition).filter(|&&end| end > start)?;
        Some((partition, start.max(end - RECORDS_A_PARTITION)..end))
    });
    let (registry, mut seen) = (registry.patient(), Seen::default());
    let (mut identifier, mut values) =
        (Identifier::new(rule, &registry, 0, 0), Values::new(rule.schema.as_ref(), &registry));
    for (partition, offsets) in ranges.take(PARTITIONS_MAX) {
        let mut reader = Reader::new(log, &topic, partition, offsets, Isolation::Committed);
        while !seen.has_identity
            && let Some(page) = reader.next().await?
        {
            page.visit(|logged| {
                seen.has_identity =
                    seen.has_identity || identifier.identify(&logged.record).identity.is_some();
                if !seen.has_identity {
                    seen.describe(&logged.record, &mut values);
                }
            });
        }
    }
    Ok(seen)
}

impl Seen {
    fn describe(&mut self, record: &Record, values: &mut Values) {
        let (Some(value), mut text) = (record.value, Vec::new()) else { return };
        let Columns { cells, format } = Columns::of(record, values, &mut text);
        self.values += 1;
        self.has_key |= record.key.is_some();
        self.has_schemas |= !matches!(format, Err(None) | Ok(Format::Json));
        self.faults.extend(format.err().flatten());
        self.names.extend(cells.into_iter().map(|(column, _)| column));
        self.formats.insert(match format {
            Ok(format) => format.to_string(),
            Err(Some(Fault::NoRegistry)) => "Avro or Protobuf, framed for a schema registry".to_owned(),
            Err(None) if value.is_empty() => "empty".to_owned(),
            Err(None) if str::from_utf8(value).is_ok() => "text without fields".to_owned(),
            Err(_) => "binary".to_owned(),
        });
    }

    fn problem(&self, topic: &str, rule: &Rule) -> String {
        let mut problem = format!(
            "{topic}: none of its latest {} records has the identity {}. Their values are {}",
            self.values,
            rule.identity,
            Vec::from_iter(self.formats.iter().cloned()).join(", or "),
        );
        let names = self.names.iter().filter(|column| matches!(column, Column::Field(_) | Column::Header(_)));
        let names: Vec<_> = names.map(Column::to_string).collect();
        problem
            .extend((!names.is_empty()).then(|| format!(", and they have {}", listed(&names, NAMES_SHOWN))));
        problem.extend((!self.has_key).then_some(". They have no key"));
        problem.extend(self.faults.iter().map(|fault| format!("; {fault}")));
        if self.has_schemas && rule.identity.parses_value() && !rule.identity.uses_schemas() {
            problem += ". json: reads only JSON; use field: with --schema-registry";
        }
        problem + ". `kdedup scan --suggest` proposes an identity"
    }
}
