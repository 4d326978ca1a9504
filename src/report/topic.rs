//! The counts of one topic.

use std::time::Duration;

use parking_lot::Mutex;
use strum::VariantArray;

use super::histogram::{AGE_BOUNDS, BUCKETS, Distribution, Histogram};
use super::{Counter, Outcome};
use crate::dedup::{Refusal, Unsure};

/// Clients choose their own ids, so only so many are kept, and only so much of each.
const CLIENTS_MAX: usize = 32;
const CLIENT_ID_CHARS_MAX: usize = 200;

#[derive(Debug, Default)]
pub struct TopicReport {
    records: [Counter; Outcome::VARIANTS.len()],
    unsure: [Counter; Unsure::VARIANTS.len()],
    refusals: [Counter; Refusal::VARIANTS.len()],
    duplicate_ages: Histogram<BUCKETS>,
    near_edge: Counter,
    bypassed: Counter,
    /// What the memory limit has left of the window, if that is less than the rule asks for.
    window_cut_to: Mutex<Option<Duration>>,
    senders: Mutex<Vec<Sender>>,
}

/// A client that has sent duplicates.
#[derive(Debug)]
struct Sender {
    client_id: String,
    duplicates: u64,
    /// Also counts the senders that it displaced, so that a busy newcomer keeps its place
    /// (the Space-Saving algorithm).
    weight: u64,
}

impl TopicReport {
    #[inline]
    pub fn records(&self, outcome: Outcome, n: u64) {
        self.records[outcome as usize].add(n);
    }

    pub fn unsure(&self, reason: Unsure, n: u64) {
        self.unsure[reason as usize].add(n);
    }

    /// Counts records that were read from the log, and had not come through a proxy.
    pub fn bypassed(&self, n: u64) {
        self.bypassed.add(n);
    }

    pub fn bypassed_count(&self) -> u64 {
        self.bypassed.get()
    }

    /// Counts one batch.
    pub fn refused(&self, reason: Refusal) {
        self.refusals[reason as usize].add(1);
    }

    /// Notes the duplicates of one batch: who sent them, and how old their twins were. `window` is the
    /// rule's, unless the rule has been removed since.
    pub fn duplicates(
        &self,
        client_id: &str,
        ages: impl Iterator<Item = Duration>,
        window: Option<Duration>,
    ) {
        let held = window.map(|window| window.min(self.window_cut_to().unwrap_or(window)));
        let oldest_tenth = held.map(|held| held - held / 10);
        let (mut count, mut near_edge) = (0, 0);
        let ages = ages.inspect(|&age| {
            count += 1;
            near_edge += u64::from(oldest_tenth.is_some_and(|start| age >= start));
        });
        self.duplicate_ages.observe(&AGE_BOUNDS, ages);
        self.near_edge.add(near_edge);
        if count == 0 {
            return;
        }
        let client_id =
            client_id.char_indices().nth(CLIENT_ID_CHARS_MAX).map_or(client_id, |(end, _)| &client_id[..end]);
        let newcomer = |weight| Sender { client_id: client_id.to_owned(), duplicates: count, weight };
        let mut senders = self.senders.lock();
        if let Some(sender) = senders.iter_mut().find(|sender| sender.client_id == client_id) {
            sender.duplicates += count;
            sender.weight += count;
        } else if senders.len() < CLIENTS_MAX {
            senders.push(newcomer(count));
        } else if let Some(lightest) = senders.iter_mut().min_by_key(|sender| sender.weight) {
            *lightest = newcomer(lightest.weight + count);
        }
    }

    pub fn set_window_cut_to(&self, held: Option<Duration>) {
        *self.window_cut_to.lock() = held;
    }

    pub fn window_cut_to(&self) -> Option<Duration> {
        *self.window_cut_to.lock()
    }

    /// Duplicates whose twin was in the oldest tenth of what the window held. Where there are
    /// some, others are likely to come just too late, and pass.
    pub fn duplicates_near_edge(&self) -> u64 {
        self.near_edge.get()
    }

    pub fn record_count(&self, outcome: Outcome) -> u64 {
        self.records[outcome as usize].get()
    }

    pub fn unsure_count(&self, reason: Unsure) -> u64 {
        self.unsure[reason as usize].get()
    }

    pub fn refusal_count(&self, reason: Refusal) -> u64 {
        self.refusals[reason as usize].get()
    }

    pub fn duplicate_ages(&self) -> Distribution {
        self.duplicate_ages.read(&AGE_BOUNDS)
    }

    /// Client ids and their duplicates, most first. With many clients the counts are lower bounds.
    pub fn senders(&self) -> Vec<(String, u64)> {
        let mut senders: Vec<_> =
            self.senders.lock().iter().map(|sender| (sender.client_id.clone(), sender.duplicates)).collect();
        senders.sort_by(|a, b| b.1.cmp(&a.1).then_with(|| a.0.cmp(&b.0)));
        senders
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_edge_is_the_oldest_tenth_of_what_the_window_holds() {
        for (window, cut_to, near_edge) in
            [(Some(100), None, 2), (Some(100), Some(50), 4), (Some(50), Some(100), 4), (None, Some(50), 0)]
        {
            let topic = TopicReport::default();
            topic.set_window_cut_to(cut_to.map(Duration::from_secs));
            let ages = [0, 44, 45, 89, 90, 100].map(Duration::from_secs);
            topic.duplicates("client", ages.into_iter(), window.map(Duration::from_secs));
            assert_eq!(topic.duplicates_near_edge(), near_edge, "{window:?} cut to {cut_to:?}");
        }
    }

    #[test]
    fn a_busy_sender_stays_listed_among_endless_client_ids() {
        let topic = TopicReport::default();
        let send =
            |client_id: &str, n| topic.duplicates(client_id, std::iter::repeat_n(Duration::ZERO, n), None);
        for n in 0..1000 {
            send(&format!("{n}{}", "é".repeat(500)), 2);
            if n >= 100 {
                send("busy", 1);
            }
        }
        send("innocent", 0);
        let senders = topic.senders();
        assert_eq!(senders.len(), CLIENTS_MAX);
        assert_eq!(senders[0], ("busy".to_owned(), 900));
        assert!(senders[1..].iter().all(|(id, _)| id.chars().count() == CLIENT_ID_CHARS_MAX));
    }
}
