//! What this connection knows of each topic: its rule, its id, and whether the client may write it.
//!
//! The proxy answers by itself only a client that may write the topic. Otherwise anyone could find
//! out which keys exist.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use crate::dedup::{Era, RuleHistory, Standing, Time, TopicId};
use crate::report::{Report, TopicReport};
use crate::rules::Rule;
use crate::wire::error_code::{
    INVALID_TOPIC, LEADER_NOT_AVAILABLE, NONE, TOPIC_AUTHORIZATION_FAILED, UNKNOWN_TOPIC_ID,
    UNKNOWN_TOPIC_OR_PARTITION,
};
use crate::wire::own_requests::{TopicFacts, TopicRef};
use crate::wire::produce::{ProduceRequest, TOPIC_ID_FROM};

/// How soon a revoked ACL, or a topic's deletion, takes effect.
const PROOF_LASTS: Duration = Duration::from_secs(1);
const RENEW_AFTER: Duration = Duration::from_millis(500);
const TOPICS_MAX: usize = 4096;
const NAME_BYTES_MAX: usize = 249;

#[derive(Default)]
pub struct Admission {
    /// By name, and by id.
    known: [HashMap<Box<[u8]>, Known, foldhash::fast::RandomState>; 2],
    requests: u64,
}

/// A history's era, and whether it is doubted.
type Edition = (Era, bool);

struct Known {
    reference: TopicRef,
    name: Option<Arc<str>>,
    topic: Option<(Edition, Option<Arc<Topic>>)>,
    answer: Option<Answered>,
}

#[derive(Clone, Copy)]
struct Answered {
    access: Access,
    asked_at: Time,
    arrived_at: Time,
    after_request: u64,
}

/// A topic that has a rule, or has had one that shifted sequences.
#[derive(Clone)]
pub struct Topic {
    pub name: Arc<str>,
    pub rule: Option<Arc<Rule>>,
    pub standing: Standing,
    pub report: Arc<TopicReport>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    Writable(TopicId),
    /// With the error that the broker would give a Produce request.
    Denied(i16),
    /// Asking has failed.
    Unknown,
}

pub struct Admitted {
    /// `None` if the topic is of no concern, or is named by an id that the broker did not resolve.
    pub topic: Option<Arc<Topic>>,
    /// `None` if it is of no concern.
    pub access: Option<Access>,
    /// Set if the broker should be asked: now if `stale`, and otherwise ahead of time.
    pub ask: Option<TopicRef>,
    pub stale: bool,
}

impl Admission {
    /// Numbers the connection's Produce requests.
    pub fn next_request(&mut self) -> u64 {
        self.requests += 1;
        self.requests
    }

    /// One request may name far more topics than a connection keeps. For when none awaits admission.
    pub fn trim(&mut self) {
        for known in self.known.iter_mut().filter(|known| known.len() > TOPICS_MAX) {
            *known = HashMap::default();
        }
    }

    pub fn latest_request(&self) -> u64 {
        self.requests
    }

    pub fn may_concern(&mut self, request: &ProduceRequest, history: &RuleHistory, report: &Report) -> bool {
        request.partitions.iter().any(|data| {
            self.look_up(request.topic(data), request.version, history, report)
                .is_some_and(|known| known.concerns())
        })
    }

    pub fn admit(
        &mut self,
        (topic, version): (&[u8], i16),
        request: u64,
        (history, report): (&RuleHistory, &Report),
        now: Time,
    ) -> Admitted {
        let Some(known) = self.look_up(topic, version, history, report).filter(|known| known.concerns())
        else {
            return Admitted { topic: None, access: None, ask: None, stale: false };
        };
        let current = known.answer.filter(|answer| match answer.access {
            // The topic may have been created, or the right granted, just before the request.
            Access::Denied(_) => answer.after_request >= request,
            // A slow broker's answer is old on arrival, but still newer than the request that prompted it.
            _ if answer.after_request >= request => now < answer.arrived_at + PROOF_LASTS,
            _ => now < answer.asked_at + PROOF_LASTS,
        });
        let renew = current.is_none_or(|answer| now >= answer.asked_at + RENEW_AFTER);
        Admitted {
            topic: known.topic.as_ref().and_then(|(_, topic)| topic.clone()),
            access: Some(current.map_or(Access::Unknown, |answer| answer.access)),
            ask: renew.then(|| known.reference.clone()),
            stale: current.is_none(),
        }
    }

    /// `None` for a name that no topic can have.
    fn look_up(
        &mut self,
        topic: &[u8],
        version: i16,
        history: &RuleHistory,
        report: &Report,
    ) -> Option<&Known> {
        let by_id = version >= TOPIC_ID_FROM;
        let known = &mut self.known[usize::from(by_id)];
        if !known.contains_key(topic) {
            let (reference, name) = if by_id {
                (TopicRef::Id(topic.try_into().ok().filter(|id| *id != [0; 16])?), None)
            } else {
                let name: Arc<str> =
                    str::from_utf8(topic).ok().filter(|name| name.len() <= NAME_BYTES_MAX)?.into();
                (TopicRef::Name(name.clone()), Some(name))
            };
            known.insert(topic.into(), Known { reference, name, topic: None, answer: None });
        }
        let (known, edition) = (known.get_mut(topic)?, (history.era(), history.is_doubted()));
        if let Some(name) =
            known.name.as_ref().filter(|_| known.topic.as_ref().is_none_or(|(then, _)| *then != edition))
        {
            let (rule, standing) = (history.rules().find(name).cloned(), history.standing(name));
            let topic = (rule.is_some() || standing.ever_dropped).then(|| {
                // A name that no broker has confirmed must not take up one of the metrics' labels.
                let confirmed =
                    known.answer.is_some_and(|answer| !matches!(answer.access, Access::Denied(_)));
                let report = if confirmed { report.topic(name) } else { Arc::default() };
                Arc::new(Topic { name: name.clone(), rule, standing, report })
            });
            known.topic = Some((edition, topic));
        }
        Some(known)
    }

    /// Takes in the broker's answer about `asked`.
    pub fn learn(
        &mut self,
        asked: &[TopicRef],
        facts: Vec<TopicFacts>,
        (asked_at, after_request): (Time, u64),
        now: Time,
    ) {
        let by_name = facts.iter().filter_map(|facts| Some((facts.name.as_ref()?.as_bytes(), facts)));
        let by_id = facts.iter().map(|facts| (facts.id.as_slice(), facts));
        let answers: [HashMap<_, _>; 2] = [by_name.collect(), by_id.collect()];
        for reference in asked {
            let (kind, key) = match reference {
                TopicRef::Name(name) => (0, name.as_bytes()),
                TopicRef::Id(id) => (1, id.as_slice()),
            };
            let Some(known) = self.known[kind].get_mut(key) else { continue };
            let facts = answers[kind].get(key);
            let access = facts.map_or(Access::Unknown, |facts| access_from(facts));
            if known.name.is_none() {
                known.name = facts.and_then(|facts| facts.name.as_deref()).map(Arc::from);
            }
            if known.answer.is_none_or(|answer| answer.access != access) {
                known.topic = None;
            }
            known.answer = Some(Answered { access, asked_at, arrived_at: now, after_request });
        }
    }
}

impl Topic {
    pub fn is_only_observed(&self) -> bool {
        !self.standing.ever_dropped && self.rule.as_ref().is_some_and(|rule| !rule.enforces())
    }
}

impl Known {
    /// An id whose name is not yet known may be any topic's.
    fn concerns(&self) -> bool {
        self.topic.as_ref().is_none_or(|(_, topic)| topic.is_some())
    }
}

fn access_from(facts: &TopicFacts) -> Access {
    match (facts.error, facts.writable) {
        (NONE, Some(true)) if facts.id != [0; 16] => Access::Writable(facts.id),
        (NONE, Some(false)) => Access::Denied(TOPIC_AUTHORIZATION_FAILED),
        (TOPIC_AUTHORIZATION_FAILED | UNKNOWN_TOPIC_OR_PARTITION | UNKNOWN_TOPIC_ID | INVALID_TOPIC, _) => {
            Access::Denied(facts.error)
        }
        (LEADER_NOT_AVAILABLE, _) => Access::Denied(UNKNOWN_TOPIC_OR_PARTITION),
        _ => Access::Unknown,
    }
}
