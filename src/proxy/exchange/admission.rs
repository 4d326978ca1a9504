//! What this connection knows of each topic: its rule, its id, and whether the client may write it.
//!
//! The proxy answers by itself only a client that may write the topic, or anyone could find out which
//! keys exist; and only by the window of that very topic, not of a deleted one of the same name. A
//! Metadata request on the client's own connection tells both. It is made only when that matters:
//! a batch that goes to the broker whole gets the broker's own answer.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;

use super::context::{Context, ExchangeError};
use super::upstream::{Awaited, Question, Upstream};
use crate::cluster::Confirmation;
use crate::dedup::{Access, DropHistory, Revision, RuleHistory, Store, Time, TopicId};
use crate::report::TopicReport;
use crate::rules::Rule;
use crate::wire::WireError;
use crate::wire::error_code::{
    INVALID_TOPIC, LEADER_NOT_AVAILABLE, NONE, TOPIC_AUTHORIZATION_FAILED, UNKNOWN_TOPIC_ID,
    UNKNOWN_TOPIC_OR_PARTITION,
};
use crate::wire::own_requests::{self, TopicFacts, TopicRef};
use crate::wire::produce::{ProduceRequest, TOPIC_ID_FROM};

/// How soon a revoked ACL, or a topic's deletion, takes effect.
const ANSWER_LASTS: Duration = Duration::from_secs(1);
const RENEW_AFTER: Duration = Duration::from_millis(500);
const TOPICS_MAX: usize = 4096;
const NAME_BYTES_MAX: usize = 249;
/// What a broker without topic ids gives for one.
pub const NO_TOPIC_ID: TopicId = [0; 16];

#[derive(Default)]
pub struct Admission {
    /// By name, and by id.
    known: [HashMap<Box<[u8]>, Known, foldhash::fast::RandomState>; 2],
    requests: u64,
    /// The newest that this broker offers. Some clients send no ApiVersions on a given connection.
    metadata_version: Option<i16>,
    /// The client has been shown to be a producer: it may write some topic, and none was denied it since.
    is_producer: bool,
}

/// The revision of the rules, and whether their history is doubted.
type Edition = (Revision, bool);

struct Known {
    reference: TopicRef,
    name: Option<Arc<str>>,
    topic: Option<(Edition, Option<Arc<Topic>>)>,
    /// Until the topic is known to exist, what is counted for it is thrown away.
    is_reported: bool,
    answer: Option<Answered>,
    /// When a write last succeeded, which shows the right to write where Metadata does not tell.
    written_at: Option<Time>,
    /// The answer has been needed since it was asked for, and so is likely to be needed again.
    is_in_use: bool,
}

#[derive(Clone, Copy)]
struct Answered {
    facts: Facts,
    asked_at: Time,
    arrived_at: Time,
    after_request: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Facts {
    Writable(TopicId),
    /// The broker does not say who may write it.
    Exists(TopicId),
    /// With the error that the broker would give a Produce request.
    Denied(i16),
    Unknown,
}

/// A topic that has a rule, or has had one under which producers were renumbered.
#[derive(Clone)]
pub struct Topic {
    pub name: Arc<str>,
    pub rule: Option<Arc<Rule>>,
    pub drop_history: DropHistory,
    pub report: Arc<TopicReport>,
}

/// What is to be done with a batch for one topic.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Admitted {
    NoConcern,
    Decide(Access),
    Denied(i16),
    /// It waits for the broker's answer about this topic.
    Ask(TopicRef),
    /// It waits for the topic's offsets to be checked, on a broker without topic ids.
    AwaitsOffsets,
}

/// A batch that asks for admission.
#[derive(Clone, Copy)]
pub struct Applicant<'a> {
    /// Its name or id, as in a Produce request of this version.
    pub topic: (&'a [u8], i16),
    /// The request's number, and when it arrived.
    pub request: (u64, Time),
    pub need: Need,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Need {
    /// Its claims hold up others until the broker refuses it, so the client must be a producer.
    Producer,
    /// The broker's refusal may come late, or not undo its traces. So the client must have been shown to
    /// have the right to write this very topic, however long ago.
    Writer,
    Access,
    /// The broker has been asked in vain, or there is no time to.
    Hopeless,
}

impl Admission {
    /// Whether a rule may concern the request. Numbers the connection's Produce requests.
    pub fn concerns(&mut self, request: &ProduceRequest, context: &Context<impl Store>) -> bool {
        self.requests += 1;
        let history = context.history();
        // With other acks than these a broker writes nothing.
        (-1..=1).contains(&request.acks)
            && !history.is_blank()
            && request.partitions.iter().any(|data| {
                self.look_up((request.topic(data), request.version), &history, context)
                    .is_some_and(|known| known.concerns())
            })
    }

    pub fn latest_request(&self) -> u64 {
        self.requests
    }

    /// One request may name far more topics than a connection keeps. For when none awaits admission.
    pub fn trim(&mut self) {
        for known in self.known.iter_mut().filter(|known| known.len() > TOPICS_MAX) {
            *known = HashMap::default();
        }
    }

    /// The topic is `None` if it is of no concern, or is named by an id that nobody has resolved.
    /// Adds it to `renewals` if its answer should be renewed ahead of time.
    pub fn admit(
        &mut self,
        applicant: Applicant<'_>,
        (history, context): (&RuleHistory, &Context<impl Store>),
        renewals: &mut Vec<TopicRef>,
    ) -> (Admitted, Option<Arc<Topic>>) {
        let (Applicant { request: (number, arrived_at), need, .. }, now) = (applicant, context.now);
        let is_producer = self.is_producer;
        let Some(known) = self.look_up(applicant.topic, history, context).filter(|known| known.concerns())
        else {
            return (Admitted::NoConcern, None);
        };
        let topic = known.topic.as_ref().and_then(|(_, topic)| topic.clone());
        let current = known.answer.filter(|answer| match answer.facts {
            // The topic may have been created, or the right granted, just before the request.
            Facts::Denied(_) => answer.after_request >= number,
            // A slow broker's answer is old on arrival, but still newer than the request that prompted it.
            _ if answer.after_request >= number => now < answer.arrived_at + ANSWER_LASTS,
            _ => now < answer.asked_at + ANSWER_LASTS,
        });
        if known.is_in_use && current.is_some_and(|answer| now >= answer.asked_at + RENEW_AFTER) {
            renewals.push(known.reference.clone());
        }
        let was_denied = known.answer.is_some_and(|answer| matches!(answer.facts, Facts::Denied(_)));
        let is_writer = known.written_at.is_some()
            || known.answer.is_some_and(|answer| matches!(answer.facts, Facts::Writable(_)));
        let is_shown = match need {
            Need::Producer => is_producer,
            Need::Writer => is_writer,
            Need::Access | Need::Hopeless => false,
        };
        let must_know = !is_shown || was_denied || topic.is_none() || !known.is_reported;
        let unchecked =
            Access::Unchecked(if let TopicRef::Id(id) = known.reference { Some(id) } else { None });
        let id = match current.map(|answer| answer.facts) {
            Some(Facts::Denied(error)) => return (Admitted::Denied(error), topic),
            Some(Facts::Writable(id)) => id,
            Some(Facts::Exists(id)) if known.written_at.is_some_and(|at| now < at + ANSWER_LASTS) => id,
            None if need == Need::Hopeless => return (Admitted::Decide(Access::Unverified), topic),
            None if must_know => return (Admitted::Ask(known.reference.clone()), topic),
            None => return (Admitted::Decide(unchecked), topic),
            Some(Facts::Exists(_) | Facts::Unknown) => return (Admitted::Decide(Access::Unverified), topic),
        };
        let admitted = match topic.as_ref().filter(|topic| id == NO_TOPIC_ID && topic.rule.is_some()) {
            None => Admitted::Decide(Access::Confirmed(id)),
            Some(_) if matches!(need, Need::Producer | Need::Writer) => Admitted::Decide(unchecked),
            Some(topic) => {
                match context.shared.topics.confirmation(&topic.name, arrived_at.max(now - ANSWER_LASTS)) {
                    Confirmation::Confirmed => Admitted::Decide(Access::Confirmed(id)),
                    Confirmation::Pending if need == Need::Access => Admitted::AwaitsOffsets,
                    _ => Admitted::Decide(Access::Unverified),
                }
            }
        };
        (admitted, topic)
    }

    /// A batch has had duplicates.
    pub fn note_use(&mut self, topic: (&[u8], i16)) {
        self.known_mut(topic).into_iter().for_each(|known| known.is_in_use = true);
    }

    /// Takes in the broker's answer to a write.
    pub fn note_answer(&mut self, topic: (&[u8], i16), error: i16, now: Time) {
        let denies =
            matches!(error, TOPIC_AUTHORIZATION_FAILED | UNKNOWN_TOPIC_ID | UNKNOWN_TOPIC_OR_PARTITION);
        self.is_producer = error == NONE || (self.is_producer && error != TOPIC_AUTHORIZATION_FAILED);
        let Some(known) = self.known_mut(topic) else { return };
        known.written_at = if error == NONE { Some(now) } else { known.written_at.filter(|_| !denies) };
        if denies {
            // It is current for no request, and has the next one ask.
            known.answer = Some(Answered {
                facts: Facts::Denied(error),
                asked_at: now,
                arrived_at: now,
                after_request: 0,
            });
        }
    }

    fn known_mut(&mut self, (topic, version): (&[u8], i16)) -> Option<&mut Known> {
        self.known[usize::from(version >= TOPIC_ID_FROM)].get_mut(topic)
    }

    /// `None` for a name that no topic can have.
    fn look_up(
        &mut self,
        (topic, version): (&[u8], i16),
        history: &RuleHistory,
        context: &Context<impl Store>,
    ) -> Option<&Known> {
        let (by_id, shared) = (version >= TOPIC_ID_FROM, &context.shared);
        let known = &mut self.known[usize::from(by_id)];
        if !known.contains_key(topic) {
            let (reference, name) = if by_id {
                let id = topic.try_into().ok().filter(|id| *id != NO_TOPIC_ID)?;
                (TopicRef::Id(id), shared.topics.name_of(id))
            } else {
                let name: Arc<str> =
                    str::from_utf8(topic).ok().filter(|name| name.len() <= NAME_BYTES_MAX)?.into();
                (TopicRef::Name(name.clone()), Some(name))
            };
            known.insert(
                topic.into(),
                Known {
                    reference,
                    name,
                    topic: None,
                    is_reported: true,
                    answer: None,
                    written_at: None,
                    is_in_use: false,
                },
            );
        }
        let (known, edition) = (known.get_mut(topic)?, (history.revision(), history.is_doubted()));
        if let Some(name) = known
            .name
            .as_ref()
            .filter(|_| !known.is_reported || known.topic.as_ref().is_none_or(|(then, _)| *then != edition))
        {
            let (rule, drop_history) = (history.rules().find(name).cloned(), history.drop_history(name));
            known.is_reported = true;
            let topic = (rule.is_some() || drop_history.ever_dropped).then(|| {
                // A name that no broker has confirmed must not take up one of the metrics' labels.
                let exists = by_id
                    || known.answer.is_some_and(|answer| !matches!(answer.facts, Facts::Denied(_)))
                    || rule
                        .as_ref()
                        .is_some_and(|rule| shared.store.current_window(name, rule, context.now).is_some());
                known.is_reported = exists;
                let report = if exists { shared.report.topic(name) } else { Arc::default() };
                Arc::new(Topic { name: name.clone(), rule, drop_history, report })
            });
            known.topic = Some((edition, topic));
        }
        Some(known)
    }

    /// Asks about these topics, or with none only whether the client is logged in. Returns whether it
    /// did: nothing is asked while an earlier question is unanswered, and the broker's versions come first.
    pub fn ask(
        &mut self,
        topics: Vec<TopicRef>,
        client_id: &[u8],
        upstream: &mut Upstream,
        now: Time,
    ) -> Result<bool, ExchangeError> {
        if upstream.awaited().any(|awaited| matches!(awaited, Awaited::Topics(_) | Awaited::Versions)) {
            return Ok(false);
        }
        let Some(version) = self.metadata_version else {
            upstream.ask(
                own_requests::ask_versions(client_id).map_err(ExchangeError::ClientFrame)?,
                Awaited::Versions,
            );
            return Ok(false);
        };
        let frame =
            own_requests::ask_topics(&topics, version, client_id).map_err(ExchangeError::ClientFrame)?;
        upstream.ask(
            frame,
            Awaited::Topics(Question { topics, version, asked_at: now, after_request: self.requests }),
        );
        Ok(true)
    }

    pub fn learn_versions(&mut self, frame: &[u8], version: i16) {
        self.metadata_version =
            own_requests::metadata_version_offered(frame, version).or(self.metadata_version);
    }

    pub fn learn_own_versions(&mut self, frame: &[u8]) -> Result<(), ExchangeError> {
        self.learn_versions(frame, 0);
        let none =
            WireError::Invalid("it offers no version of Metadata; is the client in the middle of a login?");
        self.metadata_version.map(drop).ok_or(ExchangeError::BrokerFrame(none))
    }

    /// Takes in the broker's answer. Unless this fails, the client is logged in.
    pub async fn learn(
        &mut self,
        context: &Context<impl Store>,
        question: &Question,
        frame: Bytes,
    ) -> Result<(), ExchangeError> {
        let answer =
            own_requests::read_topics(frame, question.version).map_err(ExchangeError::BrokerFrame)?;
        if let Some(cluster_id) = &answer.cluster_id {
            // A store that is away fails the decisions that follow too.
            context.shared.store.bind_cluster(cluster_id).await.ok();
        }
        let by_name = answer.topics.iter().filter_map(|facts| Some((facts.name.as_ref()?.as_bytes(), facts)));
        let by_id = answer.topics.iter().map(|facts| (facts.id.as_slice(), facts));
        let answers: [HashMap<_, _>; 2] = [by_name.collect(), by_id.collect()];
        for reference in &question.topics {
            let (kind, key) = match reference {
                TopicRef::Name(name) => (0, name.as_bytes()),
                TopicRef::Id(id) => (1, id.as_slice()),
            };
            let Some(known) = self.known[kind].get_mut(key) else { continue };
            let found = answers[kind].get(key);
            if let Some((name, id)) = found.and_then(|facts| Some((facts.name.as_deref()?, facts.id))) {
                context.shared.topics.learn_name(id, name);
                known.name.get_or_insert_with(|| name.into());
            }
            let facts = found.map_or(Facts::Unknown, |facts| Facts::from(*facts));
            known.topic.take_if(|_| known.answer.is_none_or(|answer| answer.facts != facts));
            let Question { asked_at, after_request, .. } = *question;
            (known.answer, known.is_in_use) =
                (Some(Answered { facts, asked_at, arrived_at: context.now, after_request }), false);
            self.is_producer |= matches!(facts, Facts::Writable(_));
        }
        // In the middle of a login a broker answers too, with nothing, before it closes.
        if answer.brokers == 0 && answer.cluster_id.is_none() {
            return Err(ExchangeError::BrokerFrame(WireError::Invalid(
                "it names no broker; is the client in the middle of a login?",
            )));
        }
        Ok(())
    }
}

impl Topic {
    pub fn is_only_observed(&self) -> bool {
        !self.drop_history.ever_dropped && self.rule.as_ref().is_some_and(|rule| !rule.enforces())
    }
}

impl Known {
    /// An id whose name is not yet known may be any topic's.
    fn concerns(&self) -> bool {
        self.topic.as_ref().is_none_or(|(_, topic)| topic.is_some())
    }
}

impl From<&TopicFacts> for Facts {
    fn from(facts: &TopicFacts) -> Self {
        match (facts.error, facts.writable) {
            (NONE, Some(true)) => Self::Writable(facts.id),
            (NONE, Some(false)) => Self::Denied(TOPIC_AUTHORIZATION_FAILED),
            (NONE, None) => Self::Exists(facts.id),
            (
                TOPIC_AUTHORIZATION_FAILED | UNKNOWN_TOPIC_OR_PARTITION | UNKNOWN_TOPIC_ID | INVALID_TOPIC,
                _,
            ) => Self::Denied(facts.error),
            (LEADER_NOT_AVAILABLE, _) => Self::Denied(UNKNOWN_TOPIC_OR_PARTITION),
            _ => Self::Unknown,
        }
    }
}
