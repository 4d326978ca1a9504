//! What has happened to a topic and its window.

use std::ops::Range;
use std::time::Duration;

use kdedup::dedup::{Time, TopicId};
use kdedup::rules::Action;

use super::model::Terms;

/// The window's dates are rounded down to this.
pub const TICK: Duration = Duration::from_millis(10);

/// A topic's rule from some time on.
pub type Ruling = (Time, Option<Action>, Terms);

#[derive(Default)]
pub struct History {
    pub rules: Vec<Ruling>,
    pub forgotten: Vec<Time>,
    /// Those of them at which the log's ends could not be asked for.
    pub forgotten_blind: Vec<Time>,
    /// When the latest round of the follower began that found all records stable, and ended.
    pub read_whole_at: Time,
    /// When each incarnation ended.
    pub deleted: Vec<Time>,
    /// When the proxy began to take the topic for the one with this id. Noted from the first deletion on.
    pub met: Vec<(Time, TopicId)>,
    /// Times across which the window is not expected to remember.
    pub lapses: Vec<Range<Time>>,
}

impl History {
    pub(super) fn new(action: Option<Action>, terms: Terms) -> Self {
        Self { rules: vec![(Time(0), action, terms)], ..Self::default() }
    }

    pub fn reload(&mut self, action: Option<Action>, terms: Terms, now: Time) {
        if self.rules.last().is_some_and(|rule| (rule.1, rule.2) != (action, terms)) {
            self.rules.push((now, action, terms));
        }
    }

    /// When another window may have taken the place of the topic's.
    pub(super) fn replacements(&self) -> impl Iterator<Item = Time> {
        let (rules, met) = (self.rules.iter().map(|rule| rule.0), self.met.iter().map(|met| met.0));
        rules.skip(1).chain(met.skip(1)).chain(self.forgotten.iter().copied())
    }

    /// The rules that were in force at some moment between the two.
    pub(super) fn in_force(&self, from: Time, to: Time) -> impl Iterator<Item = &Ruling> + Clone {
        let first = self.rules.iter().rposition(|rule| rule.0 < from).unwrap_or(0);
        self.rules[first..].iter().take_while(move |rule| rule.0 <= to)
    }

    /// The terms of the window, if one enforcing rule and one window reach from the one time to the other.
    pub(super) fn window_over(&self, from: Time, to: Time) -> Option<&Terms> {
        let (since, action, terms) = self.rules.iter().rfind(|rule| rule.0 <= to)?;
        let unbroken = matches!(action, Some(Action::Drop | Action::Tag))
            && *since < from
            && to + TICK < from + terms.window
            && !self.forgotten.iter().any(|at| (from..=to).contains(at))
            && !self.lapses.iter().any(|lapse| lapse.start <= to && from <= lapse.end + TICK);
        unbroken.then_some(terms)
    }
}
