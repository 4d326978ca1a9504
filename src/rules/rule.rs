//! A rule, and the ordered list of them.

use std::hash::BuildHasher;
use std::sync::Arc;
use std::time::Duration;

use strum::{IntoStaticStr, VariantArray};

use super::value::SchemaFile;
use super::{Identity, Pattern};

/// The first rule that matches a topic wins.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Rules(Vec<Arc<Rule>>);

impl Rules {
    pub fn new(rules: Vec<Rule>) -> Self {
        Self(rules.into_iter().map(Arc::new).collect())
    }

    pub fn iter(&self) -> std::slice::Iter<'_, Arc<Rule>> {
        self.0.iter()
    }

    /// Whether they are `others`, but for actions that do less.
    pub fn ask_no_more_than(&self, others: &Self) -> bool {
        let is_within = |(own, other): (&Arc<Rule>, &Arc<Rule>)| {
            !other.action.does_less_than(own.action)
                && Rule { action: other.action, ..Rule::clone(own) } == **other
        };
        self.0.len() == others.0.len() && self.iter().zip(others.iter()).all(is_within)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn find(&self, topic: &str) -> Option<&Arc<Rule>> {
        self.0.get(self.position(topic)?)
    }

    pub fn position(&self, topic: &str) -> Option<usize> {
        self.iter().position(|rule| rule.topics.iter().any(|pattern| pattern.matches(topic)))
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rule {
    pub topics: Vec<Pattern>,
    pub identity: Identity,
    pub matching: Match,
    /// At most [`Rule::WINDOW_MAX`].
    pub window: Duration,
    pub window_from: WindowFrom,
    pub scope: Scope,
    pub action: Action,
    pub offsets: Offsets,
    /// Of values that name none themselves. Another may find identities where this one finds none.
    pub schema: Option<SchemaFile>,
    /// The most that its topics together may take of the embedded store's memory.
    pub memory_bytes: Option<u64>,
}

impl Rule {
    pub const WINDOW_MAX: Duration = Duration::from_secs(365 * 24 * 3600);

    /// Whether a window that was filled under one means the same under the other.
    pub fn has_same_twins_as(&self, other: &Self) -> bool {
        self.twin_terms() == other.twin_terms()
    }

    /// Equal for rules that have the same twins. It is never stored.
    pub fn twins_digest(&self) -> u64 {
        foldhash::quality::FixedState::default().hash_one(self.twin_terms())
    }

    fn twin_terms(&self) -> (&Identity, Match, Scope, Option<u128>) {
        let schema = self.schema.as_ref().filter(|_| self.identity.uses_schemas());
        (&self.identity, self.matching, self.scope, schema.map(SchemaFile::digest))
    }

    /// Under the `key` identity all values of a key are twins, so only a tombstone raises its floor.
    pub fn values_can_set_keys_back(&self) -> bool {
        !self.identity.is_key() || self.matching == Match::Latest
    }

    /// Whether it drops or tags duplicates, rather than only counts them.
    pub fn enforces(&self) -> bool {
        self.action != Action::Observe
    }

    /// Whether `latest` would protect a key's last record where this rule does not. The `key`
    /// identity behaves alike under both kinds of match.
    pub fn can_leave_a_key_stale(&self) -> bool {
        self.matching == Match::Any && !self.identity.is_key()
    }
}

/// Matches no topic; the other fields are what a user gets by leaving them out.
impl Default for Rule {
    fn default() -> Self {
        Self {
            topics: Vec::new(),
            identity: Identity::default(),
            matching: Match::Any,
            window: Duration::from_secs(600),
            window_from: WindowFrom::Written,
            scope: Scope::Topic,
            action: Action::Drop,
            offsets: Offsets::Exact,
            schema: None,
            memory_bytes: None,
        }
    }
}

/// Which twins justify a drop.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, IntoStaticStr, VariantArray)]
#[strum(serialize_all = "snake_case", const_into_str)]
pub enum Match {
    /// One anywhere in the window.
    #[default]
    Any,
    /// Only the last record of the same key.
    Latest,
}

/// When an identity's window starts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, IntoStaticStr, VariantArray)]
#[strum(serialize_all = "snake_case", const_into_str)]
pub enum WindowFrom {
    Written,
    /// Each duplicate extends the window.
    Seen,
}

/// Where a record's twin may be.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, IntoStaticStr, VariantArray)]
#[strum(serialize_all = "snake_case", const_into_str)]
pub enum Scope {
    Topic,
    Partition,
}

/// What happens to a duplicate.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, IntoStaticStr, VariantArray)]
#[strum(serialize_all = "snake_case", const_into_str)]
pub enum Action {
    Drop,
    Tag,
    Observe,
}

impl Action {
    pub fn does_less_than(self, other: Self) -> bool {
        matches!((self, other), (Self::Tag, Self::Drop) | (Self::Observe, Self::Drop | Self::Tag))
    }
}

/// What a batch that has lost records is told about its offsets. No base offset is true for all of them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, IntoStaticStr, VariantArray)]
#[strum(serialize_all = "snake_case", const_into_str)]
pub enum Offsets {
    /// A negative base, which clients show as no offset.
    #[default]
    Exact,
    /// The base that puts its last record on the partition's last written offset, and at least 0.
    Aligned,
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rule(topic: &str, identity: &str) -> Rule {
        Rule { topics: vec![topic.parse().unwrap()], identity: identity.parse().unwrap(), ..Rule::default() }
    }

    #[test]
    fn the_first_matching_rule_wins() {
        let rules = Rules::new(vec![rule("orders", "value"), rule("*", "key")]);
        assert_eq!(rules.find("orders").unwrap().identity.to_string(), "value");
        assert_eq!(rules.find("other").unwrap().identity.to_string(), "key");
        assert!(rules.find("__consumer_offsets").is_none());
    }
}
