//! Counts a window's identities by date, so that expiry and eviction need not be told of each.

use std::collections::BTreeMap;
use std::time::Duration;

use super::slot::TICK_MS;
use crate::dedup::Time;

/// A group spans at most this fraction of the time held, which is the count's greatest error.
const GROUPS: u64 = 256;

#[derive(Clone, Debug, Default)]
pub struct Census {
    /// By the date at which each group starts.
    groups: BTreeMap<Time, u64>,
}

impl Census {
    pub fn of(groups: BTreeMap<Time, u64>) -> Self {
        Self { groups }
    }

    pub fn groups(&self) -> &BTreeMap<Time, u64> {
        &self.groups
    }

    pub fn add(&mut self, date: Time, count: u64, now: Time) {
        if count == 0 {
            return;
        }
        let date = Time(date.0 - date.0 % TICK_MS);
        let oldest = self.groups.first_key_value().map_or(date, |(&oldest, _)| oldest.min(date));
        let width = (now.0.saturating_sub(oldest.0) / GROUPS / TICK_MS).max(1).next_power_of_two() * TICK_MS;
        let in_the_past = self.groups.last_key_value().is_some_and(|(&newest, _)| date < newest);
        match self.groups.range_mut(..=date).next_back() {
            Some((start, group)) if date.0 - start.0 < width => *group += count,
            // What is learnt comes newest first, so a group that opens in the past reaches back.
            _ if in_the_past => {
                *self.groups.entry(Time(date.0 - date.0 % width)).or_default() += count;
            }
            _ => drop(self.groups.insert(date, count)),
        }
    }

    pub fn remove(&mut self, date: Time) {
        if let Some((_, group)) = self.groups.range_mut(..=date).rev().find(|(_, group)| **group > 0) {
            *group -= 1;
        }
    }

    /// Drops the groups that start before `cutoff`, and returns their total.
    pub fn drop_before(&mut self, cutoff: Time) -> u64 {
        let kept = self.groups.split_off(&cutoff);
        std::mem::replace(&mut self.groups, kept).into_values().sum()
    }

    /// The most time that a group of a window of this length spans.
    pub fn group_span(window: Duration) -> Duration {
        window / (GROUPS / 2) as u32 + Duration::from_millis(TICK_MS)
    }

    pub fn total(&self) -> u64 {
        self.groups.values().sum()
    }
}
