//! The rule that each topic gets, and where a rule and its topic do not suit each other.

use std::time::Duration;

use kafka_protocol::error::ParseResponseErrorCode;
use kafka_protocol::messages::DescribeConfigsRequest;
use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;
use kafka_protocol::messages::describe_configs_response::DescribeConfigsResult;
use kafka_protocol::messages::metadata_response::MetadataResponseTopic;
use kafka_protocol::protocol::StrBytes;
use serde::Serialize;

use super::Findings;
use crate::admin::status::RuleStatus;
use crate::cli::output::duration;
use crate::cli::settings::values::nearest;
use crate::cluster::{Client, ClusterError};
use crate::rules::{Pattern, Rule, Rules, WindowFrom};

const TOPIC_RESOURCE: i8 = 2;
const RETENTION: &str = "retention.ms";
const CLEANUP_POLICY: &str = "cleanup.policy";

#[derive(Serialize)]
pub struct Topic {
    topic: String,
    partitions: usize,
    rule: Option<RuleStatus>,
}

impl Topic {
    pub fn row(&self) -> [String; 3] {
        let rule = self
            .rule
            .as_ref()
            .map(|rule| format!("{}: {} by {}", rule.number, rule.action.label(), rule.identity));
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

    let resources = names.iter().filter(|name| rules.find(name).is_some()).map(|&name| {
        DescribeConfigsResource::default()
            .with_resource_type(TOPIC_RESOURCE)
            .with_resource_name(name.to_owned().into())
            .with_configuration_keys(Some([RETENTION, CLEANUP_POLICY].map(StrBytes::from_static_str).into()))
    });
    let request = DescribeConfigsRequest::default().with_resources(resources.collect());
    if !request.resources.is_empty() {
        for configs in client.call(1..=4, &request).await?.results {
            let rule = rules.find(&configs.resource_name);
            findings.warnings.extend(rule.map(|rule| mismatches(rule, &configs)).unwrap_or_default());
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

fn mismatches(rule: &Rule, configs: &DescribeConfigsResult) -> Vec<String> {
    let topic = &configs.resource_name;
    if let Some(error) = configs.error_code.err() {
        return vec![format!("{topic}: its retention and compaction were not checked: {error}")];
    }
    let config = |name| configs.configs.iter().find(|config| config.name.as_str() == name)?.value.as_deref();
    let policy = config(CLEANUP_POLICY).unwrap_or_default();
    let mut warnings = Vec::new();
    if let Some(retention) = config(RETENTION).and_then(|ms| ms.parse().ok()).map(Duration::from_millis)
        && policy.contains("delete")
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
    if policy.contains("compact") {
        warnings.push(format!(
            "{topic} is compacted: if a key gets the values A, B, A and the second A is dropped, B stays as its \
             latest value{}",
            if rule.identity.is_key() { "; with the `key` identity even B is dropped" } else { "" },
        ));
    }
    warnings
}
