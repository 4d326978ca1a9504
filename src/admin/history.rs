//! The last few minutes of each topic's counts, for rates and charts.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use serde::Serialize;

use crate::dedup::Refusal;
use crate::report::{Outcome, Report, TopicReport};

pub const INTERVAL: Duration = Duration::from_secs(2);
const INTERVALS_KEPT: usize = 150;
const INTERVALS_IN_A_MINUTE: usize = 30;

#[derive(Default)]
pub struct History {
    topics: BTreeMap<String, TopicHistory>,
    intervals: usize,
    /// How many of the last minute's intervals may hold counts from before the rules changed.
    outdated: usize,
}

#[derive(Default)]
struct TopicHistory {
    totals: Counts,
    /// Newest first.
    intervals: VecDeque<Counts>,
    /// The totals of batches refused for the store's sake, over the last minute and oldest first.
    refused: VecDeque<u64>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Counts {
    pub forwarded: u64,
    /// Dropped, tagged or observed.
    pub duplicates: u64,
    pub no_identity: u64,
}

/// What `/api/history` answers.
#[derive(Serialize)]
pub struct Chart {
    interval_seconds: u64,
    intervals_max: usize,
    /// Newest first.
    intervals: Vec<Counts>,
}

impl History {
    /// To be called once each `INTERVAL`.
    pub fn sample(&mut self, report: &Report) {
        self.intervals = INTERVALS_KEPT.min(self.intervals + 1);
        self.outdated = self.outdated.saturating_sub(1);
        for (name, topic) in report.topics() {
            let history = self.topics.entry(name).or_default();
            let before = std::mem::replace(&mut history.totals, Counts::of(&topic));
            history.refused.resize(history.refused.len().max(INTERVALS_IN_A_MINUTE), 0);
            history.refused.pop_front();
            history.refused.push_back(topic.refusal_count(Refusal::Store));
            history.intervals.truncate(INTERVALS_KEPT - 1);
            history.intervals.push_front(history.totals.combine(before, u64::saturating_sub));
        }
    }

    /// The topic's counts over the last minute, or since the start, and the seconds that this is.
    pub fn last_minute(&self, topic: &str) -> (Counts, f64) {
        let intervals = self.intervals.clamp(1, INTERVALS_IN_A_MINUTE);
        (self.newest(topic, intervals), INTERVAL.as_secs_f64() * intervals as f64)
    }

    pub fn refused_lately(&self, name: &str, topic: &TopicReport) -> u64 {
        let before = self.topics.get(name).and_then(|history| history.refused.front());
        topic.refusal_count(Refusal::Store).saturating_sub(before.copied().unwrap_or(0))
    }

    pub fn note_new_rules(&mut self) {
        // The interval now running is mixed too.
        self.outdated = INTERVALS_IN_A_MINUTE + 1;
    }

    /// Whether the topic has had records lately, under today's rules, and none had an identity.
    pub fn finds_no_identity(&self, topic: &str) -> bool {
        let recent = self.newest(topic, INTERVALS_IN_A_MINUTE.saturating_sub(self.outdated));
        recent.no_identity > 0 && recent.no_identity == recent.total()
    }

    fn newest(&self, topic: &str, intervals: usize) -> Counts {
        self.topics.get(topic).into_iter().flat_map(|topic| &topic.intervals).take(intervals).copied().sum()
    }

    /// Of one topic, or of all together.
    pub fn chart(&self, topic: Option<&str>) -> Chart {
        let chosen = self.topics.iter().filter(|(name, _)| topic.is_none_or(|topic| topic == *name));
        let interval = |age| chosen.clone().filter_map(|(_, topic)| topic.intervals.get(age).copied()).sum();
        Chart {
            interval_seconds: INTERVAL.as_secs(),
            intervals_max: INTERVALS_KEPT,
            intervals: (0..self.intervals).map(interval).collect(),
        }
    }
}

impl Counts {
    pub fn of(topic: &TopicReport) -> Self {
        let count = |outcome| topic.record_count(outcome);
        Self {
            forwarded: count(Outcome::Forwarded),
            duplicates: count(Outcome::Dropped) + count(Outcome::Tagged) + count(Outcome::Observed),
            no_identity: count(Outcome::NoIdentity),
        }
    }

    pub fn total(self) -> u64 {
        self.forwarded + self.duplicates + self.no_identity
    }

    fn combine(self, other: Self, operation: fn(u64, u64) -> u64) -> Self {
        Self {
            forwarded: operation(self.forwarded, other.forwarded),
            duplicates: operation(self.duplicates, other.duplicates),
            no_identity: operation(self.no_identity, other.no_identity),
        }
    }
}

impl std::iter::Sum for Counts {
    fn sum<I: Iterator<Item = Self>>(counts: I) -> Self {
        counts.fold(Self::default(), |sum, counts| sum.combine(counts, u64::saturating_add))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_rule_is_not_blamed_for_the_old_ones_records() {
        let (report, mut history) = (Report::new(), History::default());
        let after = |history: &mut History, outcome| {
            report.topic("t").records(outcome, 1);
            history.sample(&report);
            history.finds_no_identity("t")
        };
        assert!(after(&mut history, Outcome::NoIdentity));
        history.note_new_rules();
        let outcomes = [Outcome::NoIdentity, Outcome::NoIdentity, Outcome::Forwarded];
        assert_eq!(outcomes.map(|outcome| after(&mut history, outcome)), [false, true, false]);
    }

    #[test]
    fn rates_cover_the_last_minute_and_charts_stay_bounded() {
        let (report, mut history) = (Report::new(), History::default());
        report.topic("early").records(Outcome::Dropped, 1000);
        for _ in 0..200 {
            report.topic("early").records(Outcome::Forwarded, 4);
            history.sample(&report);
        }
        report.topic("late").records(Outcome::Tagged, 6);
        history.sample(&report);

        assert_eq!(history.last_minute("early"), (Counts { forwarded: 29 * 4, ..Counts::default() }, 60.0));
        assert_eq!(history.last_minute("late"), (Counts { duplicates: 6, ..Counts::default() }, 60.0));
        let totals =
            |topic| history.chart(topic).intervals.iter().map(|counts| counts.total()).collect::<Vec<_>>();
        assert_eq!(totals(None), [vec![6], vec![4; INTERVALS_KEPT - 1]].concat());
        assert_eq!(totals(Some("late"))[..2], [6, 0]);
    }
}
