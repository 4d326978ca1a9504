//! What `/metrics` answers.

use std::collections::BTreeMap;

use strum::VariantArray;

use super::exposition::Value::{self, Counter, Gauge, Histogram};
use super::exposition::{Exposition, Labels};
use super::status::{Status, TopicStatus};
use crate::report::{ConnectionFailure, Limit, Report};

pub fn text(status: &Status, report: &Report) -> String {
    let mut out = Exposition::default();
    topics(&mut out, &status.topics);
    store(&mut out, status);
    connections(&mut out, status, report);
    process(&mut out, status, report);
    out.text()
}

fn label(name: &'static str, value: &str) -> Labels {
    vec![(name, value.to_owned())]
}

fn topics(out: &mut Exposition, topics: &[TopicStatus]) {
    let each = |value: fn(&TopicStatus) -> Option<Value>| {
        topics.iter().filter_map(move |topic| Some((label("topic", &topic.topic), value(topic)?)))
    };
    let split = |by: &'static str, counts: fn(&TopicStatus) -> &BTreeMap<String, u64>| {
        topics.iter().flat_map(move |topic| {
            let labels = move |value: &str| [label("topic", &topic.topic), label(by, value)].concat();
            counts(topic).iter().map(move |(value, &n)| (labels(value), Counter(n)))
        })
    };
    out.many(
        "records",
        "Records of topics with a rule, by what became of them.",
        split("outcome", |t| &t.records),
    );
    out.many("unsure", "Records for which a duplicate may have passed.", split("reason", |t| &t.unsure));
    out.many("refusals", "Batches that a producer was told to retry.", split("reason", |t| &t.refusals));
    out.many(
        "duplicates_near_edge",
        "Duplicates whose twin was in the oldest tenth of what the window held.",
        each(|t| Some(Counter(t.duplicates_near_edge))),
    );
    out.many("window_keys", "Identities in the window.", each(|t| Some(Gauge(t.window_keys as f64))));
    out.many(
        "window_held_seconds",
        "How far back the window reaches: the rule's length, or less at the memory or disk limit.",
        each(|t| Some(Gauge(t.window_held_seconds))),
    );
    out.many(
        "window_seconds",
        "The window that the topic's rule asks for.",
        each(|t| Some(Gauge(t.rule.as_ref()?.window_seconds))),
    );
    out.many(
        "warming_offsets_left",
        "Offsets of the log that have yet to be read into the window.",
        each(|t| Some(Gauge(t.log_read.as_ref().map_or(0, |read| read.offsets_left()) as f64))),
    );
    out.many(
        "follow_lag_seconds",
        "How long ago the window last had all that was committed to the log.",
        each(|t| t.follow_lag_seconds.map(Gauge)),
    );
    out.many(
        "bypassed_records",
        "Records that were read from the log, and had not come through a proxy.",
        each(|t| Some(Counter(t.bypassed))),
    );
    out.many(
        "bypass_ratio",
        "The part of the topic's recent records that did not come through a proxy.",
        each(|t| t.bypass_share.map(Gauge)),
    );
    out.many(
        "duplicate_age_seconds",
        "The age of each duplicate's twin.",
        each(|t| Some(Histogram(t.duplicate_ages.clone()))),
    );
}

fn store(out: &mut Exposition, status: &Status) {
    let (store, gauge) = (&status.store, |n: u64| Gauge(n as f64));
    out.one("store_healthy", "1 while decisions can be saved.", Value::flag(store.healthy));
    out.one("store_memory_bytes", "Memory that the windows take.", gauge(store.memory_bytes));
    out.one("store_disk_bytes", "The size of the state folder.", gauge(store.disk_bytes));
    out.one(
        "evictions",
        "Identities that left a window early, at the memory or disk limit.",
        Counter(store.evicted),
    );
    out.one("ledgers", "Sequence ledgers kept for producers' partitions.", gauge(store.ledgers));
    out.one("claims", "Batches whose identities are held until their outcome is known.", gauge(store.claims));
    out.one(
        "shifted_producers",
        "Producers whose batches the proxy renumbers. They must be restarted if they are to bypass it.",
        gauge(status.shifted_producers_total),
    );
}

fn connections(out: &mut Exposition, status: &Status, report: &Report) {
    out.one(
        "buffered_bytes",
        "Requests and responses held, over all connections.",
        Gauge(status.buffered_bytes as f64),
    );
    out.one(
        "added_latency_seconds",
        "How long the proxy itself held each Produce request that it read.",
        Histogram(report.added_latencies()),
    );
    out.one("connections_open", "Clients connected now.", Gauge(status.connections as f64));
    out.one("connections", "Clients' connections accepted.", Counter(report.connections_total()));
    out.many(
        "connection_failures",
        "Connections that ended in a fault.",
        ConnectionFailure::VARIANTS
            .iter()
            .map(|&why| (label("reason", why.into_str()), Counter(report.failure_count(why)))),
    );
    out.many(
        "limit_reached",
        "Times that a limit held back or turned away a peer.",
        Limit::VARIANTS
            .iter()
            .map(|&limit| (label("limit", limit.into_str()), Counter(report.limit_count(limit)))),
    );
}

fn process(out: &mut Exposition, status: &Status, report: &Report) {
    out.many("build_info", "The running version.", [(label("version", &status.version), Gauge(1.0))]);
    out.one("ready", "1 while /readyz answers 200.", Value::flag(status.ready));
    let by_result =
        |counts: [(&str, u64); 2]| counts.map(|(result, n)| (label("result", result), Counter(n)));
    out.many(
        "audit_lines",
        "Lines for the audit file.",
        by_result([("written", report.audit_lines.written.get()), ("lost", report.audit_lines.lost.get())]),
    );
    let reloads = &status.reloads;
    out.many(
        "reloads",
        "Reloads of the settings.",
        by_result([("applied", reloads.applied), ("failed", reloads.failed)]),
    );
    out.one(
        "last_reload_successful",
        "0 from a failed reload until the next good one.",
        Value::flag(reloads.last_error.is_none()),
    );
}
