//! `kdedup status`.

use std::time::Duration;

use super::output::{self, printable, table};
use crate::admin::status::RuleStatus;

pub fn rules_table(rules: &[RuleStatus]) -> String {
    let rows = rules.iter().map(|rule| {
        [
            rule.number.to_string(),
            rule.topics.join(", "),
            rule.identity.clone(),
            seconds(rule.window_seconds),
            rule.window_from.label().to_owned(),
            rule.scope.label().to_owned(),
            rule.action.label().to_owned(),
        ]
    });
    table(["RULE", "TOPICS", "IDENTITY", "WINDOW", "FROM", "SCOPE", "ACTION"], rows)
}

pub fn warning_lines(warnings: &[String]) -> String {
    warnings.iter().map(|warning| format!("warning: {}\n", printable(warning))).collect()
}

fn seconds(seconds: f64) -> String {
    output::duration(Duration::from_millis((seconds * 1000.0).round() as u64))
}
