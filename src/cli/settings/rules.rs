//! The `[[rule]]` tables, and the flags that make or change a rule.

use strum::VariantArray;

use super::sources::{Sources, Value};
use super::values::{self, choice};
use crate::rules::{Action, Identity, Match, Offsets, Pattern, Rule, Rules, Scope, WindowFrom};

/// The rule flags go in this table. A file cannot fill it: its `rule` has to be a list.
pub const FLAGS: &str = "rule.flags";

/// `--topic` makes one rule that replaces the file's. Without it, the other rule flags change
/// every rule of the file, so `--action observe` is a dry run of any settings.
pub fn read(sources: &mut Sources, warnings: &mut Vec<String>) -> Rules {
    let count = sources.value("rule", |value| match value {
        Value::Tables(count) => Ok(count),
        Value::List(items) if items.is_empty() => Ok(0),
        _ => Err("start each rule with [[rule]], in double brackets".to_owned()),
    });
    let mut rules = Vec::new();
    for table in (0..count.unwrap_or(0)).map(|index| format!("rule.{index}")) {
        sources.require(&table, &["topics"]);
        rules.push(changed(Rule::default(), &table, sources));
    }
    let from_flags = changed(Rule::default(), FLAGS, sources);
    if from_flags.topics.is_empty() {
        rules = rules.into_iter().map(|rule| changed(rule, FLAGS, sources)).collect();
    } else {
        if !rules.is_empty() {
            warnings.push("--topic or KDEDUP_TOPIC is set, so the file's rules are not used".to_owned());
        }
        rules = vec![from_flags];
    }
    let rules = Rules::new(rules);
    warnings.extend(shadowed(&rules));
    for (index, _) in
        rules.iter().enumerate().filter(|(_, rule)| rule.schema.is_some() && !rule.identity.uses_schemas())
    {
        warnings.push(format!("rule {}: its schema is used only by field: and field-except:", index + 1));
    }
    rules
}

fn changed(rule: Rule, table: &str, sources: &mut Sources) -> Rule {
    let key = |name| format!("{table}.{name}");
    let topics = sources.list(&key("topics"));
    if topics.as_ref().is_some_and(Vec::is_empty) {
        sources.reject(&key("topics"), "name at least one topic");
    }
    let window_from = choice(WindowFrom::VARIANTS, WindowFrom::into);
    Rule {
        topics: topics.unwrap_or(rule.topics),
        identity: sources.value(&key("identity"), identity).unwrap_or(rule.identity),
        matching: sources.get(&key("match"), choice(Match::VARIANTS, Match::into)).unwrap_or(rule.matching),
        window: sources.get(&key("window"), values::window).unwrap_or(rule.window),
        offsets: sources
            .get(&key("offsets"), choice(Offsets::VARIANTS, Offsets::into))
            .unwrap_or(rule.offsets),
        window_from: sources.get(&key("window_from"), window_from).unwrap_or(rule.window_from),
        scope: sources.get(&key("scope"), choice(Scope::VARIANTS, Scope::into)).unwrap_or(rule.scope),
        action: sources.get(&key("action"), choice(Action::VARIANTS, Action::into)).unwrap_or(rule.action),
        memory_bytes: sources.get(&key("memory"), values::size_or_off).unwrap_or(rule.memory_bytes),
        schema: super::schemas::file(rule.schema, table, sources),
    }
}

fn identity(value: Value) -> Result<Identity, String> {
    let identity = match value {
        Value::List(parts) => Identity::from_parts(parts),
        other => other.joined()?.parse(),
    };
    identity.map_err(|error| error.to_string())
}

/// A topic that a rule names, but an earlier rule takes.
fn shadowed(rules: &Rules) -> impl Iterator<Item = String> {
    rules.iter().enumerate().flat_map(move |(index, rule)| {
        rule.topics.iter().filter_map(Pattern::literal).filter_map(move |topic| {
            let first = rules.position(topic).filter(|&first| first < index)?;
            Some(format!(
                "rule {} names {topic}, but rule {} matches it first and wins",
                index + 1,
                first + 1
            ))
        })
    })
}
