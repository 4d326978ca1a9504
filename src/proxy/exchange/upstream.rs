//! What has been sent to the broker, which answers in order. Beside the client's requests, the
//! proxy slips in a few of its own.

use std::collections::VecDeque;
use std::time::Duration;

use bytes::Bytes;
use smallvec::SmallVec;

use super::login::RawTokens;
use super::replies::Slot;
use crate::dedup::{EndRequest, PartitionKey, Sealed, StoreError, Time};
use crate::wire::batch::Numbering;
use crate::wire::own_requests::{CORRELATION_ID, TopicRef};
use crate::wire::request::{self, Api, RequestHeader};

/// One for each of some partitions of a request, which often has only one.
pub type Few<T> = SmallVec<[T; 1]>;

#[derive(Default)]
pub struct Upstream {
    frames: VecDeque<Bytes>,
    /// Each with its correlation id.
    awaited: VecDeque<(i32, Awaited)>,
}

/// A request that the broker has yet to answer.
pub enum Awaited {
    Relayed { api: Api, slot: Slot, note: Note },
    Written(Sending),
    Versions,
    Topics(Question),
    FreshId,
    AddedPartition,
}

/// What to learn from a relayed response.
pub enum Note {
    None,
    Versions,
    RawHandshake(RawTokens),
    /// The idempotent batches of a request that no rule concerns.
    Produce(Vec<(PartitionKey, Numbering)>),
    Issue(Issue),
    End(Box<End>),
}

/// Some partitions of a Produce request.
pub struct Sending {
    pub slot: Slot,
    pub parts: Few<usize>,
    pub acks: i16,
    /// They are `all` and the client asked for less, or it follows such a request to the same partition.
    pub may_go_again: bool,
}

/// A Metadata request.
pub struct Question {
    pub topics: Vec<TopicRef>,
    pub version: i16,
    pub asked_at: Time,
    /// The number of the latest Produce request by then.
    pub after_request: u64,
}

/// An InitProducerId request.
pub struct Issue {
    /// A hash of the transactional id, and the timeout.
    pub transactional: Option<(u64, Option<Duration>)>,
    pub asked_at: Time,
}

/// An EndTxn request.
pub struct End {
    pub header: RequestHeader,
    pub frame: Bytes,
    pub request: EndRequest,
    pub received_at: Time,
    pub sealed: Option<Result<Sealed, StoreError>>,
    pub enlist_at: Time,
}

impl Upstream {
    pub fn relay(&mut self, header: RequestHeader, frame: Bytes, slot: Slot, note: Note) {
        self.send(frame, header.correlation_id, Awaited::Relayed { api: header.api, slot, note });
    }

    pub fn ask(&mut self, frame: Bytes, awaited: Awaited) {
        self.send(frame, CORRELATION_ID, awaited);
    }

    pub fn send(&mut self, frame: Bytes, correlation_id: i32, awaited: Awaited) {
        self.frames.push_back(frame);
        self.awaited.push_back((correlation_id, awaited));
    }

    pub fn send_unanswered(&mut self, frame: Bytes) {
        self.frames.push_back(frame);
    }

    pub fn poll(&mut self) -> Option<Bytes> {
        self.frames.pop_front()
    }

    /// The oldest request, if the frame is its response.
    pub fn answered_by(&mut self, frame: &[u8]) -> Option<Awaited> {
        let answers = request::response_correlation_id(frame).ok()?;
        self.awaited.pop_front_if(|(id, _)| *id == answers).map(|(_, awaited)| awaited)
    }

    /// The oldest request, if it is the client's and its response needs no reading.
    pub fn next_plain(&self) -> Option<(Api, Slot)> {
        let (_, Awaited::Relayed { api, slot, note: Note::None }) = self.awaited.front()? else {
            return None;
        };
        Some((*api, *slot))
    }

    pub fn skip(&mut self) -> Option<Awaited> {
        self.awaited.pop_front().map(|(_, awaited)| awaited)
    }

    pub fn awaited(&self) -> impl DoubleEndedIterator<Item = &Awaited> {
        self.awaited.iter().map(|(_, awaited)| awaited)
    }

    pub fn is_idle(&self) -> bool {
        self.awaited.is_empty()
    }

    pub fn awaits_end(&self) -> bool {
        self.awaited().any(|awaited| matches!(awaited, Awaited::Relayed { note: Note::End(_), .. }))
    }

    /// Until it is answered, nothing tells whether the client's next frame is a request or a token.
    pub fn awaits_raw_handshake(&self) -> bool {
        matches!(self.awaited().next_back(), Some(Awaited::Relayed { note: Note::RawHandshake(_), .. }))
    }
}
