//! The run's topics with their rules, and how an event is written under each identity.

use std::time::Duration;

use super::history::{Body, Event, Kind};
use crate::support::driver::Message;

const LONG_WINDOW: Duration = Duration::from_secs(24 * 3_600);
const SHORT_WINDOW: Duration = Duration::from_secs(4);

#[derive(Clone, Debug)]
pub struct Rule {
    pub topic: String,
    pub identity: Identity,
    pub matching: Match,
    pub window: Duration,
    pub traffic: Traffic,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Identity {
    Key,
    Value,
    Header,
    Json,
    JsonExcept,
    KeyAndJson,
    KeyAndHeader,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Match {
    Any,
    Latest,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Traffic {
    /// A key has one event, and the producers of one kind, or all of them, race to write it.
    Race(Option<Kind>),
    /// A key has many events, all from one producer and to one partition, so their order is known.
    Changelog,
}

impl Rule {
    /// `KDEDUP_CHAOS_MATCH=any` leaves out `latest`, for a build that does not have it.
    pub fn all() -> Vec<Self> {
        use Match::{Any, Latest};
        let race = |topic: &str, identity, matching, kind| Self {
            topic: topic.into(),
            identity,
            matching,
            window: LONG_WINDOW,
            traffic: Traffic::Race(kind),
        };
        let mut rules = vec![
            race("race-plain", Identity::Key, Any, Some(Kind::Plain)),
            race("race-idempotent", Identity::Key, Any, Some(Kind::Idempotent)),
            race("race-transactional", Identity::Key, Any, Some(Kind::Transactional)),
            race("race-all", Identity::Key, Any, None),
            race("race-all-header", Identity::Header, Any, None),
            race("race-all-latest", Identity::Header, Latest, None),
        ];
        for (matching, prefix) in [(Any, "any"), (Latest, "latest")] {
            let changelog = |name, identity, window| Self {
                topic: format!("{prefix}-{name}"),
                identity,
                matching,
                window,
                traffic: Traffic::Changelog,
            };
            rules.extend(Identity::ALL.map(|(name, identity)| changelog(name, identity, LONG_WINDOW)));
            rules.push(changelog("short-window", Identity::Header, SHORT_WINDOW));
        }
        if let Ok(only) = std::env::var("KDEDUP_CHAOS_MATCH") {
            assert_eq!(only, "any", "KDEDUP_CHAOS_MATCH");
            rules.retain(|rule| rule.matching == Any);
        }
        rules
    }

    pub fn config(rules: &[Self]) -> String {
        let table = |rule: &Self| {
            let (topic, identity, seconds) = (&rule.topic, rule.identity.setting(), rule.window.as_secs());
            let matching = if rule.matching == Match::Latest { "match = 'latest'\n" } else { "" };
            format!(
                "[[rule]]\ntopics = ['{topic}']\nidentity = '{identity}'\nwindow = '{seconds}s'\n{matching}"
            )
        };
        rules.iter().map(table).collect()
    }

    /// Whether a twin must be its key's last record. Under `key`, only a tombstone can come between.
    pub fn only_the_last_counts(&self) -> bool {
        self.matching == Match::Latest || self.identity == Identity::Key
    }

    /// An event's identity among those of its key.
    pub fn identify(&self, event: Event) -> Option<u32> {
        match (self.identity, event.body) {
            (Identity::Key, Body::Value) => Some(0),
            (_, Body::Value) | (Identity::Header | Identity::KeyAndHeader, Body::TombstoneWithHeader) => {
                Some(event.version)
            }
            _ => None,
        }
    }

    /// `attempt` goes wherever the identity does not look, so that twins differ in their bytes.
    pub fn message(&self, event: Event, attempt: usize) -> Message {
        let Event { key, version, body } = event;
        // Where the key is compared too, different keys share their ids.
        let id = match (self.identity, self.matching) {
            (Identity::KeyAndJson | Identity::KeyAndHeader, _) | (_, Match::Latest) => version.to_string(),
            _ => format!("{key}.{version}"),
        };
        let value = match self.identity {
            Identity::Value => id.clone(),
            Identity::Key | Identity::Header | Identity::KeyAndHeader => (attempt % 3).to_string(),
            Identity::Json | Identity::JsonExcept | Identity::KeyAndJson => {
                format!(r#"{{"try":{attempt},"id":"{id}"}}"#)
            }
        };
        let mut message = Message::new(key.to_string(), value);
        message.value.take_if(|_| body != Body::Value);
        let compares_header = matches!(self.identity, Identity::Header | Identity::KeyAndHeader);
        match body {
            Body::TombstoneWithHeader => message.header("id", id),
            Body::Value if compares_header => message.header("id", id),
            _ => message,
        }
    }
}

impl Identity {
    const ALL: [(&str, Self); 7] = [
        ("key", Self::Key),
        ("value", Self::Value),
        ("header", Self::Header),
        ("json", Self::Json),
        ("json-except", Self::JsonExcept),
        ("key-json", Self::KeyAndJson),
        ("key-header", Self::KeyAndHeader),
    ];

    fn setting(self) -> &'static str {
        match self {
            Self::Key => "key",
            Self::Value => "value",
            Self::Header => "header:id",
            Self::Json => "json:/id",
            Self::JsonExcept => "json-except:/try",
            Self::KeyAndJson => "key+json:/id",
            Self::KeyAndHeader => "key+header:id",
        }
    }
}
