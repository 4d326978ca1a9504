//! `kdedup status`: what a running proxy is doing, topic by topic.

use std::time::Duration;

use super::admin_client::Target;
use super::output::{self, count, printable, table};
use crate::admin::status::{RenumberedProducer, RuleStatus, Status, TopicStatus};
use crate::report::Outcome;

const CLIENTS_SHOWN: usize = 5;
const PRODUCERS_SHOWN: usize = 10;
const TOPICS_SHOWN_A_PRODUCER: usize = 3;

const EXAMPLES: &str = "\
Examples:
  kdedup status
  kdedup status --admin kdedup.example.com:9644 --json

Counts are since the proxy started, and rates are over the last minute.

NEAR EDGE  Duplicates whose earlier copy was in the oldest tenth of the window
UNSURE     Records that were written although they may be duplicates
BYPASS     The share of recent records that did not come through a proxy
LAG        How long ago the window last had all that others wrote
REMEMBERS  How far back the window reaches, of what the rule asks for";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Arguments {
    /// Print the status as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    target: Target,
}

pub fn main(arguments: &Arguments) -> anyhow::Result<()> {
    let status: Status = arguments.target.call("/api/status", None)?;
    if arguments.json { output::print_json(&status) } else { output::print(&text(&status)) }
}

fn text(status: &Status) -> String {
    let mut sections = vec![format!(
        "kdedup {} is {}. Up for {}; connections: {}.\n",
        printable(&status.version),
        if status.ready { "ready" } else { "not ready" },
        seconds(status.uptime_seconds as f64),
        count(status.connections),
    )];
    if !status.replicas.is_empty() {
        let rows = status.replicas.iter().map(|replica| {
            [
                replica.name.clone(),
                known(status, if replica.live { "live" } else { "not heard from" }.to_owned()),
            ]
        });
        sections.push(table(["REPLICA", "STATE"], rows));
    }
    if !status.rules.is_empty() {
        sections.push(rules_table(&status.rules));
    }
    sections.push(topics_table(status));
    if status.topics.iter().any(|topic| !topic.clients.is_empty()) {
        sections.push(format!("Who sends the duplicates:\n{}", clients_table(&status.topics)));
    }
    sections.extend(unsure_table(status));
    sections.push(match status.store.unknown {
        true => "Which producers are renumbered is unknown while the store is away.\n".to_owned(),
        false => renumbered_table(&status.shifted_producers, status.shifted_producers_total),
    });
    sections.push(warning_lines(&status.warnings));
    sections.join("\n")
}

pub fn rules_table(rules: &[RuleStatus]) -> String {
    let rows = rules.iter().map(|rule| {
        [
            rule.number.to_string(),
            rule.topics.join(", "),
            rule.identity.clone(),
            rule.matching.into_str().to_owned(),
            seconds(rule.window_seconds),
            rule.window_from.into_str().to_owned(),
            rule.scope.into_str().to_owned(),
            rule.action.into_str().to_owned(),
            rule.offsets.into_str().to_owned(),
        ]
    });
    table(["RULE", "TOPICS", "IDENTITY", "MATCH", "WINDOW", "FROM", "SCOPE", "ACTION", "OFFSETS"], rows)
}

/// For what only the store can tell.
fn known(status: &Status, text: String) -> String {
    if status.store.unknown { "unknown".to_owned() } else { text }
}

fn topics_table(status: &Status) -> String {
    let topics = &status.topics;
    if topics.is_empty() {
        return "Nothing has been produced to a topic with a rule.\n".to_owned();
    }
    let rows = topics.iter().map(|topic| {
        let held = match topic.log_read.as_ref().filter(|read| read.active) {
            Some(read) => format!("warming, {}%", read.percent()),
            None if topic.warming => "warming".to_owned(),
            None => seconds(topic.window_held_seconds),
        };
        [
            topic.topic.clone(),
            topic.rule.as_ref().map_or("no rule", |rule| rule.action.into_str()).to_owned(),
            count(topic.records.values().sum()),
            format!("{:.1}", topic.records_per_second),
            count(topic.duplicates),
            format!("{:.1}", topic.duplicates_per_second),
            format!("{:.1}%", 100.0 * topic.duplicate_share),
            count(topic.duplicates_near_edge),
            count(topic.records.get(Outcome::NoIdentity.into_str()).copied().unwrap_or(0)),
            count(topic.unsure.values().sum()),
            known(status, count(topic.window_keys)),
            topic.bypass_share.map_or("-".to_owned(), |share| format!("{:.1}%", 100.0 * share)),
            topic.follow_lag_seconds.map_or("-".to_owned(), |lag| format!("{lag:.1}s")),
            topic.rule.as_ref().map_or(String::new(), |rule| {
                format!("{} of {}", known(status, held), seconds(rule.window_seconds))
            }),
        ]
    });
    let headings = [
        "TOPIC",
        "ACTION",
        ">RECORDS",
        ">/S",
        ">DUPLICATES",
        ">/S",
        ">SHARE",
        ">NEAR EDGE",
        ">NO IDENTITY",
        ">UNSURE",
        ">IDENTITIES",
        ">BYPASS",
        ">LAG",
        "REMEMBERS",
    ];
    table(headings, rows)
}

fn clients_table(topics: &[TopicStatus]) -> String {
    let rows = topics.iter().flat_map(|topic| {
        let busiest = topic.clients.iter().take(CLIENTS_SHOWN);
        busiest.map(|client| [topic.topic.clone(), client.client_id.clone(), count(client.duplicates)])
    });
    table(["TOPIC", "CLIENT ID", ">DUPLICATES"], rows)
}

fn unsure_table(status: &Status) -> Option<String> {
    let rows = status.topics.iter().flat_map(|topic| {
        let reasons = topic.unsure.iter().filter(|(_, records)| **records > 0);
        reasons.map(|(reason, records)| {
            let meaning = status.unsure_meanings.get(reason).cloned().unwrap_or_default();
            [topic.topic.clone(), reason.clone(), count(*records), meaning]
        })
    });
    let rows: Vec<_> = rows.collect();
    let headings = ["TOPIC", "REASON", ">RECORDS", "MEANING"];
    (!rows.is_empty()).then(|| format!("Why duplicates may have passed:\n{}", table(headings, rows)))
}

fn renumbered_table(producers: &[RenumberedProducer], total: u64) -> String {
    if producers.is_empty() {
        return "No producer's batches are renumbered, so all can bypass the proxy as they are.\n".to_owned();
    }
    let rows = producers.iter().take(PRODUCERS_SHOWN).map(|producer| {
        let topics = match producer.topics.split_at_checked(TOPICS_SHOWN_A_PRODUCER) {
            Some((shown, rest @ [_, ..])) => format!("{} and {} more", shown.join(", "), rest.len()),
            _ => producer.topics.join(", "),
        };
        [
            producer.client_id.clone(),
            topics,
            producer.producer_id.to_string(),
            seconds(producer.idle_seconds as f64),
        ]
    });
    let table = table(["CLIENT ID", "TOPICS", ">PRODUCER ID", ">IDLE FOR"], rows);
    // An older proxy lists them all, and gives no total.
    let rest = match total.max(producers.len() as u64).saturating_sub(PRODUCERS_SHOWN as u64) {
        0 => String::new(),
        rest => format!("and {} more that have been idle for longer\n", count(rest)),
    };
    format!(
        "The proxy renumbers these producers' batches to make up for dropped records. \
         Restart them if they are to bypass it:\n{table}{rest}"
    )
}

pub fn warning_lines(warnings: &[String]) -> String {
    warnings.iter().map(|warning| format!("warning: {}\n", printable(warning))).collect()
}

fn seconds(seconds: f64) -> String {
    output::duration(Duration::from_millis((seconds * 1000.0).round() as u64))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fifty_thousand_renumbered_producers_fit_one_screen() {
        let producer = |producer_id| RenumberedProducer {
            producer_id,
            client_id: "job".to_owned(),
            transactional: false,
            topics: (0..300).map(|number| format!("topic-{number}")).collect(),
            idle_seconds: 1,
        };
        let text = renumbered_table(&Vec::from_iter((0..100).map(producer)), 50_000);
        assert_eq!(text.lines().count(), 13, "{text}");
        assert!(text.contains("topic-2 and 297 more") && text.contains("and 49,990 more"), "{text}");
        assert!(!renumbered_table(&Vec::from_iter((0..10).map(producer)), 10).contains("idle for longer"));
    }
}
