//! `kdedup scan`: reads topics and reports the duplicates already in them.

mod arguments;
mod copies;
mod entry;
mod merge;
mod sizing;
mod suggest;
mod summary;
mod table;
mod tally;
mod twins;

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
pub use arguments::Arguments;
use arguments::Plan;
use indicatif::{ProgressBar, ProgressStyle};
use merge::Merge;
use summary::{Sample, Summary, TopicSummary};
use tally::Tally;

use super::output;
use crate::cluster::log::{At, Log, LogError, Topic};
use crate::cluster::{Api, Dialer, SchemaRegistry};
use crate::rules::Rule;

/// Long enough for a cluster to replace a dead leader.
const PATIENCE: Duration = Duration::from_secs(60);
/// Fixed, so that a scan that runs out of memory samples the same identities each time.
const SEED: u64 = 0;

/// One topic, and all that it takes to read it.
#[derive(Clone)]
struct Source {
    log: Arc<Log>,
    registry: Arc<SchemaRegistry>,
    topic: Arc<Topic>,
    rule: Arc<Rule>,
}

pub fn main(arguments: &Arguments) -> anyhow::Result<()> {
    let plan = arguments.plan()?;
    let runtime = tokio::runtime::Runtime::new()?;
    let summary = runtime.block_on(scan(&plan));
    runtime.shutdown_background();
    let summary = summary?;
    if arguments.json {
        output::print_json(&summary)?;
    } else {
        output::print(&summary.to_string())?;
    }
    if arguments.fail_on_duplicates {
        let duplicates = summary.topics.iter().map(|topic| topic.counts.duplicates).sum();
        ensure!(duplicates == 0, "duplicates found: {}", output::count(duplicates));
        let partial = summary.topics.iter().any(|topic| topic.partial);
        ensure!(!partial, "no duplicates were found, but the result is partial");
    }
    Ok(())
}

async fn scan(plan: &Plan) -> anyhow::Result<Summary> {
    let log = Arc::new(Log::new(Arc::new(Dialer::new(plan.upstream.clone())?), PATIENCE));
    let registry = Arc::new(SchemaRegistry::new(plan.registry.as_ref().map(Api::new).transpose()?));
    let mut topics = Vec::new();
    for (topic, rule) in matching_topics(&log, plan).await? {
        let source = Source { log: log.clone(), registry: registry.clone(), topic, rule };
        topics.push(
            scan_topic(&source, plan).await.with_context(|| format!("cannot scan {}", source.topic.name))?,
        );
    }
    Ok(Summary { topics })
}

async fn matching_topics(log: &Log, plan: &Plan) -> anyhow::Result<Vec<(Arc<Topic>, Arc<Rule>)>> {
    let mut topics = log.listing().await?.topics;
    // A topic that is named must not go unscanned without a word, so ask why it is not listed.
    for name in plan.rules.iter().flat_map(|rule| &rule.topics).filter_map(|pattern| pattern.literal()) {
        if !topics.iter().any(|topic| topic.name == name) {
            topics.push(log.topic(name).await?);
        }
    }
    topics.sort_by(|a, b| a.name.cmp(&b.name));
    let with_rule = |topic: Arc<Topic>| plan.rules.find(&topic.name).map(|rule| (topic, rule.clone()));
    let matching: Vec<_> = topics.into_iter().filter_map(with_rule).collect();
    if matching.is_empty() {
        bail!("no topic matches, of those that this user may describe");
    }
    Ok(matching)
}

async fn scan_topic(source: &Source, plan: &Plan) -> Result<TopicSummary, LogError> {
    let Source { log, topic, rule, .. } = source;
    // Asked in this order, records that arrive in between do not look as if they were held back.
    let watermarks = log.offsets(topic, At::HighWatermark).await?;
    let ends = log.offsets(topic, At::LastStable).await?;
    let held_back = ends.iter().map(|(partition, end)| (watermarks[partition] - end).max(0) as u64).sum();
    let starts = log.offsets(topic, plan.since.map_or(At::Start, At::Timestamp)).await?;
    let mut ranges: Vec<(i32, Range<i64>)> = starts
        .iter()
        .filter_map(|(&partition, &start)| Some((partition, start..*ends.get(&partition)?)))
        .collect();
    let mut advice = None;
    if let Some(records) = plan.suggest_from {
        if let Some(until) = plan.until {
            let ends = log.offsets(topic, At::Timestamp(until)).await?;
            for (partition, range) in &mut ranges {
                range.end = ends.get(partition).map_or(range.end, |&end| end.min(range.end));
            }
        }
        suggest::narrow(&mut ranges, records);
        advice = Some(suggest::advise(source, &ranges, plan).await?);
    }

    let bar = progress_bar(
        &topic.name,
        ranges.iter().map(|(_, range)| (range.end - range.start).max(0) as u64).sum(),
    );
    let mut merge = Merge::start(source, ranges, plan, &bar).await?;
    let mut tally = Tally::new(rule, plan.memory_bytes / 4 * 3, plan.samples);
    while let Some(entries) = merge.next_run().await? {
        entries.iter().for_each(|entry| tally.add(entry));
    }
    tally.flush();
    bar.finish_and_clear();

    let mut identities = copies::identities(source, &tally.samples).await?;
    let samples =
        tally.samples.iter().map(|found| Sample::new(*found, identities.remove(&found.place))).collect();
    let differences = copies::differences(source, &tally.conflicts).await?;
    let summary = TopicSummary::new(source, &tally, (&merge.unreadable, held_back), samples, differences);
    Ok(summary.with_advice(advice))
}

/// Drawn on standard error, and only if that is a terminal.
fn progress_bar(topic: &str, offsets: u64) -> ProgressBar {
    let style = ProgressStyle::with_template("{msg} {wide_bar} {human_pos}/{human_len} offsets, {eta} left");
    ProgressBar::new(offsets)
        .with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()))
        .with_message(output::printable(topic))
        .with_finish(indicatif::ProgressFinish::AndClear)
}
