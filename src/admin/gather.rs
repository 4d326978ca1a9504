//! Puts the report's counts and the store's state together.

use std::collections::{BTreeMap, BTreeSet};

use strum::VariantArray;

use super::history::Counts;
use super::status::{
    ClientStatus, RenumberedProducer, ReplicaStatus, RuleStatus, Status, StoreSummary, TopicStatus,
};
use super::{Admin, reasons};
use crate::dedup::{Catalog as _, Refusal, Unsure};
use crate::report::{Outcome, TopicReport};
use crate::rules::{Action, Pattern};
use crate::store::{self, WindowStatus};

const PRODUCERS_LISTED: usize = 100;
/// In seconds. A broker that dies is replaced sooner.
const LAG_WARNED_ABOVE: f64 = 30.0;

impl Admin {
    pub(super) async fn status(&self) -> Status {
        let store = self.store.status().await;
        self.note_cut_windows(&store.windows);
        let mut status = Status {
            version: env!("CARGO_PKG_VERSION").to_owned(),
            uptime_seconds: self.started.elapsed().as_secs(),
            ready: self.is_ready(),
            connections: self.report.connections_open(),
            buffered_bytes: self.proxy.load().as_ref().map_or(0, |proxy| proxy.buffered_bytes() as u64),
            store: StoreSummary {
                healthy: store.failure.is_none(),
                unknown: store.is_unknown,
                memory_bytes: store.memory_bytes,
                disk_bytes: store.disk_bytes,
                ledgers: store.ledgers,
                claims: store.claims,
                evicted: store.evicted,
            },
            replicas: store.replicas.into_iter().map(|(name, live)| ReplicaStatus { name, live }).collect(),
            rules: self.rules_in_force(),
            topics: self.topics(&store.windows),
            shifted_producers_total: store.renumbered.len() as u64,
            shifted_producers: store
                .renumbered
                .into_iter()
                .take(PRODUCERS_LISTED)
                .map(renumbered_producer)
                .collect(),
            unsure_meanings: by_label(Unsure::VARIANTS, Unsure::into, |reason| {
                reasons::meaning(reason).to_owned()
            }),
            reloads: self.reloads.lock().clone(),
            warnings: Vec::new(),
        };
        status.warnings = self.warnings(&status, store.failure);
        status.warnings.extend(store.disagreement);
        status
    }

    fn rules_in_force(&self) -> Vec<RuleStatus> {
        let (history, own) = (self.store.history(), self.rules.load());
        let mut shown = RuleStatus::all(history.rules());
        for (shown, rule) in shown.iter_mut().zip(history.rules().iter()) {
            if own.iter().any(|own| own.topics == rule.topics && own.action.does_less_than(rule.action)) {
                shown.action = Action::Observe;
            }
        }
        shown
    }

    /// Tells each topic's report where the memory limit has moved its window's edge to.
    pub(super) fn note_cut_windows(&self, windows: &[WindowStatus]) {
        let rules = self.rules.load();
        let is_cut =
            |window: &&WindowStatus| rules.find(&window.topic).is_some_and(|rule| window.held < rule.window);
        let cut: BTreeMap<_, _> =
            windows.iter().filter(is_cut).map(|window| (&window.topic, window.held)).collect();
        for (name, report) in self.report.topics() {
            report.set_window_cut_to(cut.get(&name).copied());
        }
    }

    fn topics(&self, windows: &[WindowStatus]) -> Vec<TopicStatus> {
        // Counters that start at zero let Prometheus see their first increase.
        let rules = self.rules.load();
        let named = rules.iter().flat_map(|rule| &rule.topics).filter_map(Pattern::literal);
        let windows: BTreeMap<_, _> = windows.iter().map(|window| (window.topic.as_str(), window)).collect();
        named.chain(windows.keys().copied()).for_each(|topic| drop(self.report.topic(topic)));
        let topics = self.report.topics();
        topics
            .iter()
            .map(|(name, report)| self.topic(name, report, windows.get(name.as_str()).copied()))
            .collect()
    }

    fn topic(&self, name: &str, report: &TopicReport, window: Option<&WindowStatus>) -> TopicStatus {
        let rule = RuleStatus::of_topic(self.store.history().rules(), name).map(|rule| RuleStatus {
            action: if self.store.is_braked(name) { Action::Observe } else { rule.action },
            ..rule
        });
        let (totals, following) = (Counts::of(report), window.and_then(|window| window.following));
        let (recent, seconds) = self.history.lock().last_minute(name);
        let asked_seconds = rule.as_ref().map_or(0.0, |rule| rule.window_seconds);
        let clients = report
            .senders()
            .into_iter()
            .map(|(client_id, duplicates)| ClientStatus { client_id, duplicates });
        TopicStatus {
            topic: name.to_owned(),
            rule,
            records: by_label(Outcome::VARIANTS, Outcome::into, |outcome| report.record_count(outcome)),
            duplicates: totals.duplicates,
            duplicates_near_edge: report.duplicates_near_edge(),
            duplicate_share: totals.duplicates as f64 / totals.total().max(1) as f64,
            records_per_second: recent.total() as f64 / seconds,
            duplicates_per_second: recent.duplicates as f64 / seconds,
            window_keys: window.map_or(0, |window| window.keys),
            window_held_seconds: window.map_or(asked_seconds, |window| window.held.as_secs_f64()),
            warming: window.is_some_and(|window| window.warming),
            log_read: self.warmer.progress(name),
            follow_lag_seconds: following
                .map(|found| self.store.clock().now().since(found.read_at).as_secs_f64()),
            follower_behind: window.is_some_and(|window| window.is_behind),
            bypass_share: following.map(|found| found.bypass_share),
            bypassed: report.bypassed_count(),
            unsure: by_label(Unsure::VARIANTS, Unsure::into, |reason| report.unsure_count(reason)),
            refusals: by_label(Refusal::VARIANTS, Refusal::into, |reason| report.refusal_count(reason)),
            duplicate_ages: report.duplicate_ages(),
            clients: clients.collect(),
        }
    }

    fn warnings(&self, status: &Status, store_failure: Option<String>) -> Vec<String> {
        let mut warnings =
            Vec::from_iter(store_failure.map(|cause| format!("the store is failing: {cause}")));
        if !status.store.healthy {
            let refused = match (self.store.refuses_when_away(), self.store.stopgap()) {
                (true, _) => "writes to topics with a rule that drops or tags",
                (false, Some(_)) => "transactional writes to topics with a drop rule",
                (false, None) => "idempotent and transactional writes to topics with a drop rule",
            };
            warnings.push(format!("{refused} may be refused until the store works again"));
        }
        for TopicStatus { topic, .. } in &status.topics {
            if let refused @ 1.. = self.history.lock().refused_lately(topic, &self.report.topic(topic)) {
                warnings.push(format!(
                    "{topic}: {refused} batches were refused in the last minute for lack of the store"
                ));
            }
        }
        if let Some(cause) = &status.reloads.last_error {
            warnings.push(format!("the last reload failed, so the old settings are in force: {cause}"));
        }
        if let lost @ 1.. = self.report.audit_lines.lost.get() {
            warnings.push(format!("the audit file has lost {lost} lines since the start"));
        }
        for TopicStatus { topic, rule, window_held_seconds, warming, log_read, .. } in &status.topics {
            if let Some(problem) = log_read.as_ref().and_then(|read| read.problem.as_ref()) {
                warnings.push(format!("{topic}: the window may lack records that are in the log: {problem}"));
            }
            if !warming && rule.as_ref().is_some_and(|rule| *window_held_seconds < 0.9 * rule.window_seconds)
            {
                warnings.push(format!(
                    "{topic}: the window is shorter than its rule asks; raise --memory, or --disk"
                ));
            }
        }
        warnings.extend(status.topics.iter().filter_map(lag_warning));
        warnings.extend(status.topics.iter().filter_map(|topic| self.edge_warning(topic)));
        warnings.extend(self.identity_warnings());
        warnings
    }

    fn edge_warning(&self, status: &TopicStatus) -> Option<String> {
        let TopicStatus { topic, duplicates_near_edge: count @ 1.., .. } = status else { return None };
        let stale = if self.rules.load().find(topic)?.can_leave_a_key_stale() {
            ", and a replay that begins before the window can leave a key on an old value"
        } else {
            ""
        };
        Some(format!(
            "{topic}: {count} of its duplicates since the start had a twin in the oldest tenth of the window, so \
             later ones may be passing{stale}; the window should be longer"
        ))
    }

    pub(super) fn identity_warnings(&self) -> Vec<String> {
        let history = self.history.lock();
        let rules = self.rules.load();
        let warnings = self.report.topics().into_iter().filter_map(|(topic, _)| {
            let rule = history.finds_no_identity(&topic).then(|| rules.find(&topic))??;
            let identity = rule.identity.to_string();
            Some(format!(
                "{topic}: no recent record has the identity {identity:?}, so nothing is deduplicated"
            ))
        });
        warnings.collect()
    }
}

fn lag_warning(status: &TopicStatus) -> Option<String> {
    if status.follower_behind {
        return Some(format!(
            "{}: no keyed record is dropped until what others wrote has been read",
            status.topic
        ));
    }
    let lag = status.follow_lag_seconds.filter(|&lag| lag > LAG_WARNED_ABOVE && !status.warming)?;
    Some(format!("{}: what others wrote in the last {lag:.0} s has not been read from the log", status.topic))
}

fn by_label<T: Copy, V>(
    all: &[T],
    label: fn(T) -> &'static str,
    value: impl Fn(T) -> V,
) -> BTreeMap<String, V> {
    all.iter().map(|&each| (label(each).to_owned(), value(each))).collect()
}

fn renumbered_producer(producer: store::RenumberedProducer) -> RenumberedProducer {
    let topics: BTreeSet<_> =
        producer.partitions.iter().map(|partition| partition.topic.to_string()).collect();
    RenumberedProducer {
        producer_id: producer.producer_id,
        client_id: producer.client_id,
        transactional: producer.transactional,
        topics: topics.into_iter().collect(),
        idle_seconds: producer.idle.as_secs(),
    }
}
