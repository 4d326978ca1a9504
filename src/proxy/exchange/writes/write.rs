//! A Produce request that the proxy has a say in, and how far each of its partitions has come.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;

use super::inspect::Inspected;
use crate::cluster::SCHEMA_WAIT;
use crate::dedup::{
    self, Arrival, Attempt, ClaimId, ClaimState, Outcome, PartitionKey, Settled, Store, StoreError, Time,
    partition_key,
};
use crate::proxy::exchange::admission::Topic;
use crate::proxy::exchange::context::{Context, Received};
use crate::proxy::exchange::replies::Slot;
use crate::rules::Rule;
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
    /// Its place among the connection's Produce requests, and among its replies.
    pub number: u64,
    pub slot: Slot,
    pub received_at: Time,
    pub instant: Instant,
    pub waiting_since: Option<Time>,
    /// One for each of the request's partitions.
    pub parts: Vec<Part>,
    /// How often in a row the broker's answer about its topics was out of date on arrival.
    pub questions: u32,
    pub fresh: Option<WantedId>,
    pub heard: Heard,
}

/// What the broker's responses had beside the partitions' answers.
#[derive(Default)]
pub struct Heard {
    pub throttle_ms: i32,
    /// The tagged fields of the latest response that had any.
    pub tags: Vec<u8>,
    /// The response itself, if it is all that the client needs to hear.
    pub verbatim: Option<Bytes>,
}

pub struct Part {
    pub key: PartitionKey,
    pub topic: Option<Arc<Topic>>,
    /// The batch, if there is one that a broker would accept.
    pub batch: Option<(Header, Bytes)>,
    pub inspected: Option<Inspected>,
    pub arrival: Arrival,
    /// It could not be decided without the broker's word on the topic and the client.
    pub needs_access: bool,
    awaits_schema_since: Option<Time>,
    pub stage: Stage,
}

pub enum Stage {
    /// To be decided, once a claim has left a state if one is named.
    Undecided(Option<(ClaimId, Option<ClaimState>)>),
    Sent(Sent),
    /// Turned down for the `acks=all` that the client did not ask for, or behind a batch that was.
    ToBeResent(Sent),
    /// Dropped whole. It is answered when the reply is due.
    Dropped(Attempt),
    Answered(Answer),
}

pub struct Sent {
    pub kind: SentKind,
    /// The records, if they are not the client's.
    pub rewritten: Option<Vec<u8>>,
    /// An earlier sending may have reached the log.
    pub sent_before: bool,
}

#[expect(
    clippy::large_enum_variant,
    reason = "the large one is the usual one, and a box would cost each batch"
)]
pub enum SentKind {
    Attempt {
        attempt: Attempt,
        /// On a broker without topic ids, the partition's end before a first attempt. An offset below it
        /// shows that the topic was deleted and created again.
        log_end: Option<i64>,
    },
    /// The broker is expected to turn it down. If it does not, the batch is accounted for then.
    Unadmitted,
    Passed,
}

/// A producer id for the request's partitions that start over.
pub struct WantedId {
    /// The client's producer id and epoch that it is for.
    pub client: (i64, i16),
    pub is_for_stopgap: bool,
    pub issued: Option<(i64, i16)>,
    pub ask_at: Time,
}

impl WantedId {
    pub fn answered(&mut self, issued: Option<(i64, i16)>, now: Time) {
        (self.issued, self.ask_at) = (issued, now + FRESH_ID_EVERY);
    }
}

impl Sent {
    pub fn new(kind: SentKind, rewritten: Option<Vec<u8>>) -> Self {
        Self { kind, rewritten, sent_before: false }
    }
}

impl Write {
    pub fn new(
        header: RequestHeader,
        request: ProduceRequest,
        (number, slot): (u64, Slot),
        received: &Received,
    ) -> Self {
        let parts = request.partitions.iter().map(|data| Part {
            key: partition_key(request.topic(data), data.index),
            topic: None,
            batch: acceptable_batch(request.records(data))
                .map(|batch| (batch.header, request.frame.slice_ref(batch.bytes))),
            inspected: None,
            arrival: Arrival::InOrder,
            needs_access: false,
            awaits_schema_since: None,
            stage: Stage::Undecided(None),
        });
        Self {
            header,
            parts: parts.collect(),
            request,
            number,
            slot,
            received_at: received.at,
            instant: received.instant,
            waiting_since: None,
            questions: 0,
            fresh: None,
            heard: Heard::default(),
        }
    }

    /// The name or id of a part's topic, with the version that says which it is.
    pub fn topic_of(&self, at: usize) -> (&[u8], i16) {
        (self.request.topic(&self.request.partitions[at]), self.request.version)
    }

    pub fn is_dispatched(&self) -> bool {
        !self.parts.iter().any(Part::is_undecided)
    }

    pub fn is_answerable(&self) -> bool {
        self.parts.iter().all(|part| matches!(part.stage, Stage::Dropped(_) | Stage::Answered(_)))
    }

    /// Half the timeout is left for the broker.
    pub fn may_wait(&self, hurried: bool, now: Time) -> bool {
        match self.request.acks {
            0 => !hurried && self.waiting_since.is_none_or(|since| now < since + WAIT_WITHOUT_ACKS),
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
            let rewritten = part.sent().and_then(|sent| sent.rewritten.as_ref());
            size_of::<Part>()
                + rewritten.map_or(0, Vec::len)
                + part.inspected.as_ref().map_or(0, Inspected::bytes)
        };
        self.request.frame.len() + self.parts.iter().map(part_bytes).sum::<usize>()
    }
}

impl Part {
    pub fn is_undecided(&self) -> bool {
        matches!(self.stage, Stage::Undecided(_))
    }

    /// Whether to wait for the registry, which has been asked for a schema of the batch.
    pub fn awaits_schema(&mut self, now: Time) -> bool {
        self.inspected.as_ref().is_some_and(|inspected| inspected.contents.awaits_schema())
            && now < *self.awaits_schema_since.get_or_insert(now) + SCHEMA_WAIT
    }

    pub fn sent(&self) -> Option<&Sent> {
        if let Stage::Sent(sent) | Stage::ToBeResent(sent) = &self.stage { Some(sent) } else { None }
    }

    /// One that has yet to be settled.
    pub fn attempt(&self) -> Option<&Attempt> {
        if let SentKind::Attempt { attempt, .. } = &self.sent()?.kind { Some(attempt) } else { None }
    }

    /// The one that it was read under.
    pub fn rule(&self) -> Option<&Rule> {
        self.inspected.as_ref()?.rule.as_deref()
    }

    pub async fn settle(
        &self,
        context: &Context<impl Store>,
        attempt: &Attempt,
        outcome: Outcome,
    ) -> Result<Settled, StoreError> {
        let contents = &self.inspected.as_ref().expect("a batch is read before it is attempted").contents;
        let settled = dedup::settle(context.store(), (attempt, contents), outcome, context.now).await;
        context.shared.claims_settled();
        settled
    }

    pub fn count(&self) -> u32 {
        let declared = || self.batch.as_ref().map_or(0, |(header, _)| header.count as u32);
        self.inspected.as_ref().map_or_else(declared, |inspected| inspected.contents.count)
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
