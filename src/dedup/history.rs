//! The rules in force, and what earlier rules mean for producers that are still running.

use crate::rules::{Action, Rule, Rules};

const REVISIONS_MAX: usize = 128;
const RETIRED_MAX: usize = 4096;

/// Numbers the sets of rules, in the order in which they came into force.
pub type Revision = u64;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct RuleHistory {
    pub(crate) current: Rules,
    pub(crate) revision: Revision,
    /// The revisions just before the current one, oldest first.
    pub(crate) earlier: Vec<Rules>,
    /// The dropping rules of revisions before those.
    pub(crate) retired: Vec<Rule>,
    pub(crate) doubted: bool,
}

/// What the history says about one topic.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct DropHistory {
    /// The revision since which the topic has had a dropping rule without a break, if it has one now.
    pub dropping_since: Option<Revision>,
    /// The same for a rule with any action. Before that, batches passed unrecorded.
    pub ruled_since: Option<Revision>,
    /// If so, a producer's sequences on this topic may be renumbered.
    pub ever_dropped: bool,
}

impl RuleHistory {
    pub fn rules(&self) -> &Rules {
        &self.current
    }

    pub fn revision(&self) -> Revision {
        self.revision
    }

    /// Whether there has never been a rule, so that no Produce request needs a second look.
    pub fn is_blank(&self) -> bool {
        self.revision == 0 && !self.doubted
    }

    /// For a replica that may have missed a change of rules. Another may be shifting sequences on
    /// any topic.
    pub fn doubted(&self) -> Self {
        Self { doubted: true, ..self.clone() }
    }

    pub fn is_doubted(&self) -> bool {
        self.doubted
    }

    /// Returns whether the rules differ from those in force.
    pub fn advance(&mut self, rules: Rules) -> bool {
        if rules == self.current {
            return false;
        }
        self.revision += 1;
        self.earlier.push(std::mem::replace(&mut self.current, rules));
        if self.earlier.len() > REVISIONS_MAX {
            for rule in self.earlier.remove(0).iter().filter(|rule| rule.action == Action::Drop) {
                self.retired.retain(|retired| retired.topics != rule.topics);
                self.retired.push(Rule::clone(rule));
            }
            self.retired.drain(..self.retired.len().saturating_sub(RETIRED_MAX));
        }
        true
    }

    pub fn drop_history(&self, topic: &str) -> DropHistory {
        let drops = |rules: &Rules| rules.find(topic).is_some_and(|rule| rule.action == Action::Drop);
        DropHistory {
            dropping_since: self.since(drops),
            ruled_since: self.since(|rules| rules.find(topic).is_some()),
            ever_dropped: self.doubted
                || self.newest_first().any(drops)
                || self.retired.iter().any(|rule| rule.topics.iter().any(|pattern| pattern.matches(topic))),
        }
    }

    /// The topic's rule, if every rule that it has had since `revision` has the same idea of a twin.
    /// Otherwise what was remembered in that revision means something else, or has missed what raised floors.
    pub fn rule_unchanged_since(&self, topic: &str, revision: Revision) -> Option<&Rule> {
        let rule = self.current.find(topic)?;
        let since = self.since(|rules| rules.find(topic).is_some_and(|old| old.has_same_twins_as(rule)))?;
        (since..=self.revision).contains(&revision).then_some(rule)
    }

    /// The revision since which this has held without a break, if it holds now.
    fn since(&self, holds: impl Fn(&Rules) -> bool) -> Option<Revision> {
        let unbroken = self.newest_first().take_while(|rules| holds(rules)).count() as u64;
        (unbroken > 0).then(|| self.revision + 1 - unbroken)
    }

    fn newest_first(&self) -> impl Iterator<Item = &Rules> {
        std::iter::once(&self.current).chain(self.earlier.iter().rev())
    }
}
