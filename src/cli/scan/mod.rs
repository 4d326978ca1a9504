//! `kdedup scan`: reads topics and reports the duplicates already in them.

mod arguments;
mod entry;
mod merge;
mod sizing;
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
use tally::{Duplicate, Tally};

use super::output;
use crate::cluster::Dialer;
use crate::cluster::log::{At, Isolation, Log, LogError, Reader, Topic};
use crate::rules::{Identifier, Rule};

/// Long enough for a cluster to replace a dead leader.
const PATIENCE: Duration = Duration::from_secs(60);
/// Fixed, so that a scan that runs out of memory samples the same identities each time.
const SEED: u64 = 0;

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
    let mut topics = Vec::new();
    for (topic, rule) in matching_topics(&log, plan).await? {
        let scanned = scan_topic(&log, &topic, &rule, plan).await;
        topics.push(scanned.with_context(|| format!("cannot scan {}", topic.name))?);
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

async fn scan_topic(
    log: &Arc<Log>,
    topic: &Arc<Topic>,
    rule: &Arc<Rule>,
    plan: &Plan,
) -> Result<TopicSummary, LogError> {
    // Asked in this order, records that arrive in between do not look as if they were held back.
    let watermarks = log.offsets(topic, At::HighWatermark).await?;
    let ends = log.offsets(topic, At::LastStable).await?;
    let held_back = ends.iter().map(|(partition, end)| (watermarks[partition] - end).max(0) as u64).sum();
    let starts = log.offsets(topic, plan.since.map_or(At::Start, At::Timestamp)).await?;
    let ranges: Vec<(i32, Range<i64>)> = starts
        .iter()
        .filter_map(|(&partition, &start)| Some((partition, start..*ends.get(&partition)?)))
        .collect();

    let bar = progress_bar(
        &topic.name,
        ranges.iter().map(|(_, range)| (range.end - range.start).max(0) as u64).sum(),
    );
    let mut merge = Merge::start(log, topic, rule, ranges, plan, &bar).await?;
    let mut tally = Tally::new(rule, plan.memory_bytes / 4 * 3, plan.samples);
    while let Some((partition, entries)) = merge.next_run().await? {
        entries.iter().for_each(|entry| tally.add(partition, entry));
    }
    tally.flush();
    bar.finish_and_clear();

    let mut samples = Vec::new();
    for duplicate in &tally.samples {
        samples.push(sample(log, topic, rule, duplicate).await?);
    }
    Ok(TopicSummary::new(topic, rule, &tally, &merge.unreadable, held_back, samples))
}

/// Reads the record again, so that the scan itself holds no contents.
async fn sample(
    log: &Arc<Log>,
    topic: &Arc<Topic>,
    rule: &Rule,
    duplicate: &Duplicate,
) -> Result<Sample, LogError> {
    let Duplicate { partition, offset, .. } = *duplicate;
    let mut identity = None;
    if let Some(page) =
        Reader::new(log, topic, partition, offset..offset + 1, Isolation::Committed).next().await?
    {
        page.visit(|logged| identity = Identifier::new(rule, partition, SEED).identity_bytes(&logged.record));
    }
    Ok(Sample::new(*duplicate, identity))
}

/// Drawn on standard error, and only if that is a terminal.
fn progress_bar(topic: &str, offsets: u64) -> ProgressBar {
    let style = ProgressStyle::with_template("{msg} {wide_bar} {human_pos}/{human_len} offsets, {eta} left");
    ProgressBar::new(offsets)
        .with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()))
        .with_message(output::printable(topic))
        .with_finish(indicatif::ProgressFinish::AndClear)
}
