//! When `kdedup_unsure_total` moved, and which duplicate each of its counts can stand for.

use std::ops::RangeInclusive;
use std::sync::Arc;

use kdedup::dedup::{Time, Unsure};
use kdedup::report::{Report, TopicReport};
use strum::VariantArray;

use crate::kafka::TOPICS;

pub struct Counters {
    topics: [(Arc<TopicReport>, [u64; Unsure::VARIANTS.len()]); TOPICS.len()],
    pub increments: Vec<Increment>,
}

#[derive(Clone, Copy, Debug)]
pub struct Increment {
    pub topic: usize,
    pub reason: Unsure,
    pub at: Time,
    pub records: usize,
}

impl Counters {
    pub fn new(report: &Report) -> Self {
        Self { topics: TOPICS.map(|name| (report.topic(name), Default::default())), increments: Vec::new() }
    }

    pub fn read(&mut self, at: Time) {
        for (topic, (report, seen)) in self.topics.iter_mut().enumerate() {
            for (&reason, seen) in Unsure::VARIANTS.iter().zip(seen) {
                let records = (report.unsure_count(reason) - *seen) as usize;
                if records > 0 {
                    note!("{records} counted as {reason:?} on topic {topic}");
                    *seen += records as u64;
                    self.increments.push(Increment { topic, reason, at, records });
                }
            }
        }
    }

    pub fn moved(&self, topic: usize, reason: Unsure, span: RangeInclusive<Time>) -> bool {
        self.increments
            .iter()
            .any(|count| (count.topic, count.reason) == (topic, reason) && span.contains(&count.at))
    }

    /// Gives each duplicate one count of the increments that fit it, and no count to two. Returns the
    /// duplicates that are left without.
    pub fn unmatched(&self, fitting: &[Vec<usize>]) -> Vec<usize> {
        let mut holders = vec![Vec::new(); self.increments.len()];
        let left = (0..fitting.len())
            .filter(|&duplicate| !self.seat(duplicate, fitting, &mut holders, &mut Vec::new()));
        left.collect()
    }

    /// Takes a free count, or one whose holder can move to another: Kuhn's algorithm.
    fn seat(
        &self,
        duplicate: usize,
        fitting: &[Vec<usize>],
        holders: &mut [Vec<usize>],
        tried: &mut Vec<usize>,
    ) -> bool {
        for &increment in &fitting[duplicate] {
            if tried.contains(&increment) {
                continue;
            }
            tried.push(increment);
            if holders[increment].len() < self.increments[increment].records {
                holders[increment].push(duplicate);
                return true;
            }
            for seat in 0..holders[increment].len() {
                if self.seat(holders[increment][seat], fitting, holders, tried) {
                    holders[increment][seat] = duplicate;
                    return true;
                }
            }
        }
        false
    }
}
