//! The rule that each topic gets, and where a rule and its topic do not suit each other.

use kafka_protocol::messages::metadata_response::MetadataResponseTopic;
use serde::Serialize;

use super::Findings;
use crate::admin::status::RuleStatus;
use crate::cli::compaction;
use crate::cli::output::duration;
use crate::cli::settings::values::nearest;
use crate::cli::topic_configs::{self, TopicConfigs};
use crate::cluster::{Client, ClusterError};
use crate::rules::{Pattern, Rule, Rules, WindowFrom};

#[derive(Serialize)]
pub struct Topic {
    topic: String,
    partitions: usize,
    rule: Option<RuleStatus>,
}

impl Topic {
    pub fn name(&self) -> &str {
        &self.topic
    }

    pub fn row(&self) -> [String; 3] {
        let rule = self.rule.as_ref().map(|RuleStatus { number, action, identity, matching, .. }| {
            format!("{number}: {} by {identity}, match {}", action.into_str(), matching.into_str())
        });
        [self.topic.clone(), self.partitions.to_string(), rule.unwrap_or("none".to_owned())]
    }
}

pub async fn check(
    client: &mut Client,
    existing: &[MetadataResponseTopic],
    rules: &Rules,
    findings: &mut Findings,
) -> Result<(), ClusterError> {
    let described = existing.iter().filter_map(|topic| {
        let name = topic.name.as_ref()?.as_str();
        let rule = RuleStatus::of_topic(rules, name);
        let is_of_interest = rule.is_some() || !topic.is_internal;
        is_of_interest.then(|| Topic { topic: name.to_owned(), partitions: topic.partitions.len(), rule })
    });
    findings.topics = described.collect();
    findings.topics.sort_by(|a, b| a.topic.cmp(&b.topic));
    let names: Vec<&str> = findings.topics.iter().map(|topic| topic.topic.as_str()).collect();
    findings.warnings.extend(unused_rules(rules, &names));

    let with_rule = names.iter().copied().filter(|name| rules.find(name).is_some());
    for (topic, configs) in topic_configs::describe(client, with_rule).await? {
        match (rules.find(&topic), configs) {
            (Some(rule), Ok(configs)) => findings.warnings.extend(mismatches(&topic, rule, &configs)),
            (Some(_), Err(error)) => {
                findings
                    .warnings
                    .push(format!("{topic}: its retention and compaction were not checked: {error}"));
            }
            (None, _) => {}
        }
    }
    Ok(())
}

fn unused_rules(rules: &Rules, topics: &[&str]) -> Vec<String> {
    let mut warnings = Vec::new();
    for (index, rule) in rules.iter().enumerate() {
        let number = index + 1;
        let is_idle = |pattern: &&Pattern| !topics.iter().any(|topic| pattern.matches(topic));
        let idle: Vec<_> = rule.topics.iter().filter(is_idle).collect();
        for pattern in &idle {
            let likely = nearest(&pattern.to_string(), topics.iter().copied());
            let hint = likely.map(|likely| format!("; did you mean {likely}?")).unwrap_or_default();
            warnings.push(format!("rule {number}: {pattern} matches no topic{hint}"));
        }
        if idle.len() < rule.topics.len() && !topics.iter().any(|topic| rules.position(topic) == Some(index))
        {
            warnings
                .push(format!("rule {number} gets no topic, because earlier rules take all that it matches"));
        }
    }
    warnings
}

fn mismatches(topic: &str, rule: &Rule, configs: &TopicConfigs) -> Vec<String> {
    let mut warnings = Vec::new();
    if let Some(retention) = configs.retention
        && (retention < rule.window || rule.window_from == WindowFrom::Seen)
    {
        let excess = if retention < rule.window {
            "is longer than"
        } else {
            "is extended by each duplicate, even beyond"
        };
        warnings.push(format!(
            "{topic}: the window of {} {excess} its retention of {}, so a record can be dropped for a twin \
             that Kafka has deleted",
            duration(rule.window),
            duration(retention),
        ));
    }
    if configs.compacted {
        warnings.extend(compaction::warning(topic, rule));
    }
    warnings
}
