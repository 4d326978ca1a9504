//! The counts of the whole process.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::RwLock;
use strum::VariantArray;

use super::histogram::{BUCKETS, Distribution, Histogram, LATENCY_BOUNDS};
use super::{Audit, AuditLines, ConnectionFailure, Counter, Limit, TopicReport};

/// Further topics share one report, so that a wildcard cannot make labels without end.
const TOPICS_MAX: usize = 1000;
/// No topic can have this name.
const OTHER_TOPICS: &str = "(other)";

#[derive(Debug, Default)]
pub struct Report {
    topics: RwLock<BTreeMap<String, Arc<TopicReport>>>,
    added_latency: Histogram<BUCKETS>,
    limits: [Counter; Limit::VARIANTS.len()],
    failures: [Counter; ConnectionFailure::VARIANTS.len()],
    connections_opened: Counter,
    connections_closed: Counter,
    audit: RwLock<Option<Arc<Audit>>>,
    pub audit_lines: AuditLines,
}

impl Report {
    pub fn new() -> Self {
        Self::default()
    }

    /// Takes a lock, so keep the result.
    pub fn topic(&self, name: &str) -> Arc<TopicReport> {
        if let Some(topic) = self.topics.read().get(name) {
            return topic.clone();
        }
        let mut topics = self.topics.write();
        let name = if topics.len() < TOPICS_MAX || topics.contains_key(name) { name } else { OTHER_TOPICS };
        topics.entry(name.to_owned()).or_default().clone()
    }

    /// In the order of their names.
    pub fn topics(&self) -> Vec<(String, Arc<TopicReport>)> {
        self.topics.read().iter().map(|(name, topic)| (name.clone(), topic.clone())).collect()
    }

    /// The time for which the proxy itself held a Produce request.
    pub fn added_latency(&self, latency: Duration) {
        self.added_latency.observe(&LATENCY_BOUNDS, [latency]);
    }

    pub fn added_latencies(&self) -> Distribution {
        self.added_latency.read(&LATENCY_BOUNDS)
    }

    pub fn limit_reached(&self, limit: Limit) {
        self.limits[limit as usize].add(1);
    }

    pub fn limit_count(&self, limit: Limit) -> u64 {
        self.limits[limit as usize].get()
    }

    /// Counts a client's connection as open until the result is dropped.
    pub fn connection_opened(self: &Arc<Self>) -> OpenConnection {
        self.connections_opened.add(1);
        OpenConnection(self.clone())
    }

    pub fn connections_total(&self) -> u64 {
        self.connections_opened.get()
    }

    pub fn connections_open(&self) -> u64 {
        let closed = self.connections_closed.get();
        self.connections_opened.get().saturating_sub(closed)
    }

    pub fn connection_failed(&self, failure: ConnectionFailure) {
        self.failures[failure as usize].add(1);
    }

    pub fn failure_count(&self, failure: ConnectionFailure) -> u64 {
        self.failures[failure as usize].get()
    }

    /// Ask again for each batch: a reload replaces it.
    pub fn audit(&self) -> Option<Arc<Audit>> {
        self.audit.read().clone()
    }

    /// Returns the one that it replaces, which still writes out what it was given.
    pub fn set_audit(&self, audit: Option<Audit>) -> Option<Arc<Audit>> {
        std::mem::replace(&mut self.audit.write(), audit.map(Arc::new))
    }
}

#[derive(Debug)]
#[must_use = "the connection counts as closed when this is dropped"]
pub struct OpenConnection(Arc<Report>);

impl Drop for OpenConnection {
    fn drop(&mut self) {
        self.0.connections_closed.add(1);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::report::Outcome;

    #[test]
    fn topics_past_the_bound_share_one_label_and_lose_no_count() {
        let report = Report::new();
        for n in (0..TOPICS_MAX + 50).chain([0]) {
            report.topic(&format!("t{n}")).records(Outcome::Dropped, 1);
        }
        assert_eq!(report.topics().len(), TOPICS_MAX + 1);
        assert_eq!(report.topic(OTHER_TOPICS).record_count(Outcome::Dropped), 50);
        assert_eq!(report.topic("t0").record_count(Outcome::Dropped), 2);
    }
}
