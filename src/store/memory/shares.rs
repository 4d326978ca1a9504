//! Keeps the topics of a rule within the memory that the rule allows them, by a horizon of their own.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::Memory;
use super::floors::BYTES_A_SLOT;
use super::slot::TICK_MS;
use super::windows::Open;
use crate::dedup::Time;
use crate::rules::Rule;

/// What an identity takes in a table that is at its limit.
const BYTES_AN_IDENTITY: u64 = 24;

/// Tells the windows of one rule with a limit from all others. Zero if it has none.
pub fn share_of(rule: &Rule) -> u64 {
    let patterns = || Vec::from_iter(rule.topics.iter().map(ToString::to_string)).join(",");
    rule.memory_bytes.map_or(0, |_| xxhash_rust::xxh3::xxh3_64(patterns().as_bytes()) | 1)
}

impl Memory {
    /// With a disk, memory cuts no window short, so there is nothing to share out.
    pub(super) fn keep_shares(&self, windows: &[Arc<Open>]) {
        let mut shares = BTreeMap::<_, (u64, Vec<_>)>::new();
        for open in windows.iter().filter(|_| !self.disk.is_on()) {
            let state = open.state.lock();
            if let Some(limit) = state.window.rule.memory_bytes {
                shares.entry((state.share, state.expiry_class)).or_insert((limit, Vec::new())).1.push(open);
            }
        }
        for ((share, expiry_class), (limit, windows)) in shares {
            let (mut by_date, mut mark_bytes) = (BTreeMap::<Time, u64>::new(), 0);
            for open in &windows {
                self.count_evictions(open);
                open.state
                    .lock()
                    .census
                    .groups()
                    .iter()
                    .for_each(|(&date, count)| *by_date.entry(date).or_default() += count);
                mark_bytes += open.floors.get().map_or(0, |floors| floors.marks.len() * BYTES_A_SLOT) as u64;
            }
            // Marks go with the identities of their time.
            let identities: u64 = by_date.values().sum();
            let mut room =
                limit as f64 / (BYTES_AN_IDENTITY as f64 + mark_bytes as f64 / identities.max(1) as f64);
            let mut horizon = None;
            for (&date, &count) in by_date.iter().rev() {
                room -= count as f64;
                if room < 0.0 {
                    let next_group = by_date.range(Time(date.0 + 1)..).next().map(|(&next, _)| next);
                    horizon = Some(next_group.unwrap_or(Time(date.0 + TICK_MS)));
                    break;
                }
            }
            let Some(horizon) = horizon else { continue };
            for open in windows {
                // Saved, or a restart would bring back twins of records that have passed as new since.
                self.amend_window(open, |window| window.valid_from = window.valid_from.max(horizon));
                let mut state = open.state.lock();
                state.horizon = state.horizon.max(horizon);
                // Its floors are swept at once, and so are not counted against the rule again.
                state.swept_at = Time(0);
            }
            self.table.raise_class_horizon((expiry_class, share), horizon);
        }
    }
}
