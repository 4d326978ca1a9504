//! What `check` and `run` say about a rule for a compacted topic, where a key's last record is all
//! that remains of it.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use kafka_protocol::messages::MetadataRequest;
use tokio::sync::watch;
use tracing::{debug, warn};

use super::topic_configs;
use crate::cluster::{ClusterError, Dialer};
use crate::report::{Outcome, Report};
use crate::rules::{Rule, Rules};

/// How often to look among the proxy's own counters for new topics. This asks nothing of the cluster.
const LOOK_EVERY: Duration = Duration::from_secs(2);

/// What can go wrong on a compacted topic under this rule, if anything.
pub fn warning(topic: &str, rule: &Rule) -> Option<String> {
    if rule.identity.is_key() {
        return Some(format!(
            "{topic} is compacted, and the `key` identity drops every update to a key inside the window, so \
             the key is left on its first value; to drop only repeats, use identity = \"value\" with \
             match = \"latest\""
        ));
    }
    rule.can_leave_a_key_stale().then(|| {
        format!(
            "{topic} is compacted, and under match = \"any\" a key can be left on an old value if it goes \
             back to an earlier one (A, B, A) or a replay begins before the window; match = \"latest\" \
             prevents both"
        )
    })
}

/// Logs the warning once for each compacted topic on which `latest` would be safer: at the start,
/// after each reload, and when a topic that was created later is first written to.
pub async fn watch(dialer: Arc<Dialer>, report: Arc<Report>, mut rules: watch::Receiver<Rules>) {
    let mut warned = BTreeSet::new();
    loop {
        let in_force = rules.borrow_and_update().clone();
        tokio::select! {
            _ = warn_under(&in_force, &dialer, &report, &mut warned) => {}
            changed = rules.changed() => if changed.is_err() { return },
        }
    }
}

/// Never ends. The advice is not worth a retry, so a topic that cannot be described gets none.
async fn warn_under(rules: &Rules, dialer: &Dialer, report: &Report, warned: &mut BTreeSet<String>) {
    if !rules.iter().any(|rule| rule.can_leave_a_key_stale()) {
        return std::future::pending().await;
    }
    let is_at_risk = |topic: &String| rules.find(topic).is_some_and(|rule| rule.can_leave_a_key_stale());
    let mut asked = BTreeSet::new();
    let mut topics = existing_topics(dialer).await.inspect_err(not_checked).unwrap_or_default();
    loop {
        topics.retain(|topic| is_at_risk(topic) && !warned.contains(topic) && asked.insert(topic.clone()));
        for topic in compacted(dialer, &topics).await.inspect_err(not_checked).unwrap_or_default() {
            if let Some(warning) = rules.find(&topic).and_then(|rule| warning(&topic, rule)) {
                warn!("{warning}");
                warned.insert(topic);
            }
        }
        tokio::time::sleep(LOOK_EVERY).await;
        let written =
            report.topics().into_iter().filter(|(_, topic)| topic.record_count(Outcome::Forwarded) > 0);
        topics = written.map(|(name, _)| name).collect();
    }
}

async fn existing_topics(dialer: &Dialer) -> Result<Vec<String>, ClusterError> {
    let all_topics = MetadataRequest::default().with_topics(None).with_allow_auto_topic_creation(false);
    let metadata = dialer.bootstrap().await?.call(4..=12, &all_topics).await?;
    Ok(metadata.topics.iter().filter_map(|topic| Some(topic.name.as_ref()?.to_string())).collect())
}

async fn compacted(dialer: &Dialer, topics: &[String]) -> Result<Vec<String>, ClusterError> {
    if topics.is_empty() {
        return Ok(Vec::new());
    }
    let mut client = dialer.bootstrap().await?;
    let described = topic_configs::describe(&mut client, topics.iter().map(String::as_str)).await?;
    let is_compacted = |(topic, configs): topic_configs::Described| configs.ok()?.compacted.then_some(topic);
    Ok(described.into_iter().filter_map(is_compacted).collect())
}

fn not_checked(error: &ClusterError) {
    debug!(%error, "topics were not checked for compaction");
}
