//! `kdedup scan --suggest`: proposes an identity from a sample of a topic.

mod advice;
mod evidence;
mod roles;
mod sample;
mod search;
#[cfg(test)]
mod tests;

use std::ops::{Range, RangeBounds};

pub use advice::Advice;
use sample::Sample;

use super::Source;
use super::arguments::Plan;
use crate::cluster::log::{Isolation, LogError, Reader};
use crate::rules::value::Values;

/// Cuts the ranges down to their last `offsets` in all. Copies are found only together with their firsts, so
/// a sample is one stretch, and not records from here and there.
pub fn narrow(ranges: &mut [(i32, Range<i64>)], offsets: usize) {
    let len = |range: &Range<i64>| (range.end - range.start).max(0) as f64;
    let share = offsets as f64 / ranges.iter().map(|(_, range)| len(range)).sum::<f64>();
    if share < 1.0 {
        ranges.iter_mut().for_each(|(_, range)| range.start = range.end - (len(range) * share).ceil() as i64);
    }
}

pub async fn advise(source: &Source, ranges: &[(i32, Range<i64>)], plan: &Plan) -> Result<Advice, LogError> {
    let (registry, mut sample) = (source.registry.patient(), Sample::default());
    let mut values = Values::new(source.rule.schema.as_ref(), &registry);
    for (partition, offsets) in ranges.iter().cloned() {
        let mut reader = Reader::new(&source.log, &source.topic, partition, offsets, Isolation::Committed);
        while sample.bytes() < plan.memory_bytes
            && let Some(page) = reader.next().await?
        {
            page.visit(|logged| {
                if plan.times().contains(&logged.timestamp) && sample.bytes() < plan.memory_bytes {
                    sample.add(partition, logged, &mut values);
                }
            });
            registry.outcome()?;
        }
    }
    let mut advice = Advice::new(&sample, &source.topic.name, &source.rule);
    if sample.bytes() >= plan.memory_bytes {
        advice.notes.push("The sample ended early, at --memory.".to_owned());
    }
    Ok(advice)
}
