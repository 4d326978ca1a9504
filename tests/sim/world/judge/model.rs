//! The reference model: when a record may be left out of the log. It is written from the promises,
//! and shares no code with the proxy.
//!
//! With no proxy, an acknowledged record is appended at some point in its *turn*: after it was first
//! sent and its producer's earlier records were written, and before its acknowledgement. So to
//! compare a log with the one that the same sends give with no proxy, put each dropped record back
//! in its turn, and see what that does to its key.

use std::ops::RangeInclusive;
use std::time::Duration;

use kdedup::rules::{Match, Scope};

use crate::kafka::Place;
use crate::kafka::frames::Record;

/// What a rule says, apart from its action.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Terms {
    pub identity: Identity,
    pub matching: Match,
    pub scope: Scope,
    pub window: Duration,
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

/// A change that an application sends, once or many times.
#[derive(Clone, Copy, Debug)]
pub struct Event {
    /// Later changes have higher versions. A replay keeps its original's.
    pub version: usize,
    pub place: Place,
    pub record: Record,
}

impl Terms {
    pub fn identity_of(&self, Event { record, .. }: &Event) -> Option<(Option<u8>, u16, u8)> {
        let (key, id, time) = match self.identity {
            Identity::Key => (Some(record.key?), record.value.and(Some(0))?, 0),
            Identity::Value => (None, record.value?.id, record.value?.time),
            Identity::Header => (None, record.header?, 0),
            Identity::Json | Identity::JsonExcept => (None, record.value?.id, 0),
            Identity::KeyAndJson => (Some(record.key?), record.value?.id, 0),
            Identity::KeyAndHeader => (Some(record.key?), record.header?, 0),
        };
        Some((if self.matching == Match::Latest { Some(record.key?) } else { key }, id, time))
    }

    /// No loss: only a twin can stand for a record.
    pub fn are_twins(&self, a: &Event, b: &Event) -> bool {
        self.in_scope(a, b) && self.identity_of(a).is_some_and(|id| Some(id) == self.identity_of(b))
    }

    pub fn same_key(&self, a: &Event, b: &Event) -> bool {
        a.record.key == b.record.key && a.record.key.is_some() && self.in_scope(a, b)
    }

    /// Whether the only twin that counts is the last record of the key.
    pub fn only_last_counts(&self) -> bool {
        self.matching == Match::Latest || self.identity == Identity::Key
    }

    /// Tables stay right: the first point in its turn at which a dropped record would have changed
    /// nothing, or under `any` would only have set its key back. `history` is what consumers get of
    /// that key, each record with its position in the log.
    pub fn needless_at(
        &self,
        dropped: &Event,
        mut turn: RangeInclusive<usize>,
        history: &[(usize, Event)],
    ) -> Option<usize> {
        turn.find(|&point| {
            last_before(point, history).is_some_and(|(_, last)| {
                self.are_twins(last, dropped) || (!self.only_last_counts() && last.version >= dropped.version)
            })
        })
    }

    fn in_scope(&self, a: &Event, b: &Event) -> bool {
        if self.scope == Scope::Topic { a.place.topic == b.place.topic } else { a.place == b.place }
    }
}

pub fn last_before(point: usize, history: &[(usize, Event)]) -> Option<&(usize, Event)> {
    history.iter().rfind(|(position, _)| *position < point)
}
