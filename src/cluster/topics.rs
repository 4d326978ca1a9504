//! What all connections know about topics: the name behind an id and, on a cluster that has no
//! topic ids, whether a name still means the topic that its window was filled from.
//!
//! A topic that is deleted and created again starts at offset 0. So the warmer checks that no
//! partition ends below the window's position, and empties the window if one does.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Mutex, RwLock};
use tokio::sync::Notify;

use crate::dedup::{Time, TopicId};

/// How long the result of a check stands.
const FRESH_FOR: Duration = Duration::from_secs(1);
/// So that a steady stream of duplicates never waits.
const RENEWED_AFTER: Duration = Duration::from_millis(500);
/// Longer than a request waits for a result.
const KEPT_FOR: Duration = Duration::from_secs(60);
const NAMES_MAX: usize = 200_000;

#[derive(Default)]
pub struct TopicWatch {
    checks: Mutex<Checks>,
    wake: Notify,
    names: RwLock<HashMap<TopicId, Arc<str>>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Confirmation {
    /// The window that the topic has *now* was filled from this very topic. The check may have
    /// replaced it, so a twin that was found before this answer must be looked for again.
    Confirmed,
    /// Ask again shortly, with the same time.
    Pending,
    Impossible,
}

/// A check that the warmer has taken on. It ends with `TopicWatch::end_check`.
#[derive(Debug)]
pub struct Check {
    pub topic: Arc<str>,
    /// The window is to be emptied wherever the partitions end.
    pub went_back: bool,
}

#[derive(Default)]
struct Checks {
    log_is_unreadable: bool,
    topics: HashMap<Arc<str>, Watched>,
}

#[derive(Default)]
struct Watched {
    last: Option<Outcome>,
    running_since: Option<Time>,
    wanted: bool,
    /// Since the running check began, if there is one.
    went_back: bool,
}

#[derive(Clone, Copy)]
enum Outcome {
    Passed { began: Time },
    Failed { ended: Time },
}

impl TopicWatch {
    /// Whether a request that arrived at `asked_at` may lose records to the topic's window.
    pub fn confirmation(&self, topic: &str, asked_at: Time) -> Confirmation {
        let mut checks = self.checks.lock();
        if checks.log_is_unreadable {
            return Confirmation::Impossible;
        }
        let watched = checks.watched(topic);
        let (answer, is_due) = match watched.last {
            Some(Outcome::Passed { began }) if asked_at.since(began) <= FRESH_FOR => {
                (Confirmation::Confirmed, asked_at.since(began) > RENEWED_AFTER)
            }
            Some(Outcome::Failed { ended }) if asked_at.since(ended) <= FRESH_FOR => {
                (Confirmation::Impossible, false)
            }
            _ => (Confirmation::Pending, true),
        };
        let is_under_way = watched.running_since.is_some_and(|began| asked_at.since(began) <= FRESH_FOR);
        if is_due && !is_under_way && !std::mem::replace(&mut watched.wanted, true) {
            self.wake.notify_one();
        }
        answer
    }

    /// A write was acknowledged below the window's position.
    pub fn offsets_went_back(&self, topic: &str) {
        self.note_gone(topic);
        self.checks.lock().watched(topic).wanted = true;
        self.wake.notify_one();
    }

    pub fn name_of(&self, id: TopicId) -> Option<Arc<str>> {
        self.names.read().get(&id).cloned()
    }

    /// An id never changes its name, so nothing here goes stale.
    pub fn learn_name(&self, id: TopicId, name: &str) {
        if id == TopicId::default() || name.is_empty() || self.names.read().contains_key(&id) {
            return;
        }
        let mut names = self.names.write();
        if names.len() >= NAMES_MAX {
            // Any half will do: a name that is missed is asked for again.
            let mut keep = [true, false].into_iter().cycle();
            names.retain(|_, _| keep.next() == Some(true));
        }
        names.insert(id, name.into());
    }
}

/// The warmer's side.
impl TopicWatch {
    /// Resolves when `begin_checks` may have something to return.
    pub async fn wanted(&self) {
        self.wake.notified().await;
    }

    /// The checks that are wanted. A topic has one at a time.
    pub fn begin_checks(&self, now: Time) -> Vec<Check> {
        let mut begun = Vec::new();
        self.checks.lock().topics.retain(|topic, watched| {
            if watched.running_since.is_none() && std::mem::take(&mut watched.wanted) {
                watched.running_since = Some(now);
                begun.push(Check { topic: topic.clone(), went_back: std::mem::take(&mut watched.went_back) });
            }
            let is_recent =
                |(Outcome::Passed { began: at } | Outcome::Failed { ended: at })| now.since(at) < KEPT_FOR;
            watched.running_since.is_some() || watched.went_back || watched.last.is_some_and(is_recent)
        });
        begun.sort_by(|one, other| one.topic.cmp(&other.topic));
        begun
    }

    pub fn end_check(&self, check: Check, passed: bool, now: Time) {
        let mut checks = self.checks.lock();
        let watched = checks.watched(&check.topic);
        let began = watched.running_since.take();
        if passed {
            watched.last = began.filter(|_| !watched.went_back).map(|began| Outcome::Passed { began });
        } else {
            watched.went_back |= check.went_back;
            (watched.last, watched.wanted) = (Some(Outcome::Failed { ended: now }), false);
        }
        if watched.wanted {
            self.wake.notify_one();
        }
    }

    /// The next check is to empty the window, whenever one is wanted.
    pub fn note_gone(&self, topic: &str) {
        let mut checks = self.checks.lock();
        let watched = checks.watched(topic);
        watched.last.take_if(|last| matches!(last, Outcome::Passed { .. }));
        watched.went_back = true;
    }

    pub fn set_log_readable(&self, readable: bool) {
        self.checks.lock().log_is_unreadable = !readable;
    }
}

impl Checks {
    fn watched(&mut self, topic: &str) -> &mut Watched {
        let name = self.topics.get_key_value(topic).map_or_else(|| topic.into(), |(name, _)| name.clone());
        self.topics.entry(name).or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::Confirmation::{Confirmed, Impossible, Pending};
    use super::*;

    fn begin(watch: &TopicWatch, at: u64) -> Check {
        let mut checks = watch.begin_checks(Time(at));
        assert_eq!(checks.len(), 1);
        checks.remove(0)
    }

    #[test]
    fn a_check_stands_for_a_second_from_its_beginning_and_is_renewed_ahead() {
        let watch = TopicWatch::default();
        assert_eq!(watch.confirmation("t", Time(5000)), Pending);
        let check = begin(&watch, 5000);
        assert_eq!(watch.confirmation("t", Time(5100)), Pending);
        watch.end_check(check, true, Time(5400));
        assert_eq!(watch.confirmation("t", Time(5500)), Confirmed);
        assert!(watch.begin_checks(Time(5500)).is_empty());
        assert_eq!(watch.confirmation("t", Time(6000)), Confirmed);
        begin(&watch, 6000);
        assert_eq!(watch.confirmation("t", Time(6001)), Pending);
        assert_eq!(watch.confirmation("other", Time(5500)), Pending);
    }

    #[test]
    fn offsets_that_go_back_void_even_a_running_check_until_the_window_is_emptied() {
        let watch = TopicWatch::default();
        watch.confirmation("t", Time(5000));
        let check = begin(&watch, 5000);
        watch.offsets_went_back("t");
        watch.end_check(check, true, Time(5010));
        assert_eq!(watch.confirmation("t", Time(5000)), Pending);

        let check = begin(&watch, 5020);
        assert!(check.went_back);
        watch.end_check(check, false, Time(5030));
        assert_eq!(watch.confirmation("t", Time(6030)), Impossible);
        assert!(watch.begin_checks(Time(6030)).is_empty(), "a failure is followed by a pause");

        assert_eq!(watch.confirmation("t", Time(6031)), Pending);
        let check = begin(&watch, 6031);
        assert!(check.went_back);
        watch.end_check(check, true, Time(6040));
        assert_eq!(watch.confirmation("t", Time(6031)), Confirmed);
        watch.set_log_readable(false);
        assert_eq!(watch.confirmation("t", Time(6031)), Impossible);
    }

    #[test]
    fn names_are_bounded_and_the_zero_id_has_none() {
        let watch = TopicWatch::default();
        let last = NAMES_MAX as u128 + 1;
        (0..=last).for_each(|id| watch.learn_name(id.to_be_bytes(), "t"));
        assert_eq!(watch.name_of(TopicId::default()), None);
        assert_eq!(watch.name_of(last.to_be_bytes()).as_deref(), Some("t"));
        assert!(watch.names.read().len() <= NAMES_MAX);
    }
}
