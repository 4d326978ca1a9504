//! A Produce request that the proxy has a say in, and how far each of its partitions has come.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;

use super::Received;
use super::admission::Topic;
use super::inspect::Inspected;
use super::setbacks::{BatchKey, batch_key};
use crate::dedup::{self, Attempt, ClaimId, ClaimState, Outcome, Settled, Store, StoreError, Time};
use crate::wire::batch::{Batch, Header, Numbering};
use crate::wire::message_set::is_message_set;
use crate::wire::produce::ProduceRequest;
use crate::wire::produce_response::Answer;
use crate::wire::request::RequestHeader;

const WAIT_MAX: Duration = Duration::from_secs(30);
/// A request without acknowledgements has no timeout that means anything.
const WAIT_WITHOUT_ACKS: Duration = Duration::from_secs(15);
const LEASE_MIN: Duration = Duration::from_secs(5);
const LEASE_MAX: Duration = Duration::from_secs(60);
const FRESH_ID_EVERY: Duration = Duration::from_millis(100);

pub struct Write {
    pub header: RequestHeader,
    pub request: ProduceRequest,
    /// Its place among the connection's Produce requests.
    pub number: u64,
    pub received_at: Time,
    pub instant: Instant,
    pub waiting_since: Option<Time>,
    /// One for each of the request's partitions.
    pub parts: Vec<Part>,
    pub questions: u32,
    pub fresh: FreshId,
    pub upgraded_in_flight: bool,
    /// The connection must close soon.
    pub hurried: bool,
    pub throttle_ms: i32,
    /// The tagged fields of the latest response that had any.
    pub tags: Vec<u8>,
    /// The broker's response, if it is all that the client needs to hear.
    pub verbatim: Option<Bytes>,
}

pub struct Part {
    pub key: BatchKey,
    pub topic: Option<Arc<Topic>>,
    /// The batch, if there is one that a broker would accept.
    pub batch: Option<(Header, Bytes)>,
    pub inspected: Option<Inspected>,
    pub given_up_earlier: bool,
    pub stage: Stage,
}

pub enum Stage {
    Unseen,
    /// For a claim to leave a state, if one is named.
    Waiting(Option<(ClaimId, Option<ClaimState>)>),
    Sent(Sent),
    /// Dropped whole. It is answered when the reply is due.
    Dropped(Attempt),
    Answered(Answer),
}

pub struct Sent {
    pub kind: SentKind,
    /// The records, if they are not the client's.
    pub rewritten: Option<Vec<u8>>,
}

pub enum SentKind {
    Attempt(Attempt),
    /// The broker is expected to turn it down. If it does not, the batch is accounted for then.
    Unadmitted,
    Passed,
}

/// A producer id for the request's partitions that start over.
#[derive(Default)]
pub struct FreshId {
    /// The client's producer id and epoch that it is for.
    pub client: Option<(i64, i16)>,
    pub issued: Option<(i64, i16)>,
    pub ask_at: Time,
}

impl FreshId {
    pub fn for_batch(&self, batch: Numbering) -> Option<(i64, i16)> {
        self.issued.filter(|_| self.client == Some((batch.producer_id, batch.epoch)))
    }

    pub fn answered(&mut self, issued: Option<(i64, i16)>, now: Time) {
        self.issued = issued;
        self.ask_at = if issued.is_some() { now } else { now + FRESH_ID_EVERY };
    }
}

impl Write {
    pub(super) fn new(
        header: RequestHeader,
        request: ProduceRequest,
        number: u64,
        received: &Received,
    ) -> Self {
        let parts = request.partitions.iter().map(|data| Part {
            key: batch_key(request.topic(data), data.index),
            topic: None,
            batch: acceptable_batch(request.records(data))
                .map(|batch| (batch.header, request.frame.slice_ref(batch.bytes))),
            inspected: None,
            given_up_earlier: false,
            stage: Stage::Unseen,
        });
        Self {
            header,
            parts: parts.collect(),
            request,
            number,
            received_at: received.at,
            instant: received.instant,
            waiting_since: None,
            questions: 0,
            fresh: FreshId::default(),
            upgraded_in_flight: false,
            hurried: false,
            throttle_ms: 0,
            tags: Vec::new(),
            verbatim: None,
        }
    }

    pub fn is_dispatched(&self) -> bool {
        !self.parts.iter().any(Part::is_undecided)
    }

    pub fn is_answerable(&self) -> bool {
        self.parts.iter().all(|part| matches!(part.stage, Stage::Dropped(_) | Stage::Answered(_)))
    }

    /// Half the timeout is left for the broker.
    pub fn may_wait(&self, now: Time) -> bool {
        match self.request.acks {
            0 => !self.hurried && self.waiting_since.is_none_or(|since| now < since + WAIT_WITHOUT_ACKS),
            _ => now < self.received_at + (self.timeout() / 2).min(WAIT_MAX),
        }
    }

    pub fn lease(&self) -> Duration {
        (self.timeout() + LEASE_MIN).min(LEASE_MAX)
    }

    fn timeout(&self) -> Duration {
        Duration::from_millis(self.request.timeout_ms.try_into().unwrap_or(0))
    }

    pub fn held_bytes(&self) -> usize {
        let part_bytes = |part: &Part| {
            let rewritten = if let Stage::Sent(sent) = &part.stage { sent.rewritten.as_ref() } else { None };
            size_of::<Part>()
                + rewritten.map_or(0, Vec::len)
                + part.inspected.as_ref().map_or(0, Inspected::bytes)
        };
        self.request.frame.len() + self.parts.iter().map(part_bytes).sum::<usize>()
    }
}

impl Part {
    pub fn is_undecided(&self) -> bool {
        matches!(self.stage, Stage::Unseen | Stage::Waiting(_))
    }

    /// Whether it was read under a rule that drops or tags.
    pub fn is_enforced(&self) -> bool {
        self.inspected.as_ref().and_then(|read| read.rule.as_ref()).is_some_and(|rule| rule.enforces())
    }

    pub async fn settle(
        &self,
        store: &impl Store,
        attempt: &Attempt,
        outcome: Outcome,
        now: Time,
    ) -> Result<Settled, StoreError> {
        let contents = &self.inspected.as_ref().expect("a batch is read before it is attempted").contents;
        dedup::settle(store, (attempt, contents), self.is_transactional(), outcome, now).await
    }

    pub fn numbering(&self) -> Numbering {
        self.batch.as_ref().map_or(Numbering::NONE, |(header, _)| header.numbering)
    }

    pub fn is_transactional(&self) -> bool {
        self.batch.as_ref().is_some_and(|(header, _)| header.is_transactional())
    }
}

/// A broker takes one batch for a partition, and ignores bytes after it that are less than another.
fn acceptable_batch(records: &[u8]) -> Option<Batch<'_>> {
    if is_message_set(records) {
        return Some(Batch { header: Header::OF_MESSAGE_SET, bytes: records });
    }
    let (bytes, _) = Batch::split(records).filter(|(_, rest)| Batch::split(rest).is_none())?;
    Batch::parse(bytes).ok().filter(|Batch { header, .. }| {
        let numbered = header.numbering.producer_id < 0 || header.numbering.sequence >= 0;
        header.count > 0 && header.last_offset_delta == header.count - 1 && !header.is_control() && numbered
    })
}
