//! The Produce requests that a rule concerns, from their arrival to their reply.
//!
//! A twin that only a leader holds can vanish, so what may become one is sent with `acks=all`, whatever
//! the client asked for. Such requests stay pipelined. Only below `min.insync.replicas`, where the
//! broker turns down what it would have taken from the client, are they sent again and one at a time.

mod answers;
mod dispatch;
mod inspect;
mod sending;
mod tally;
mod write;

use std::collections::{HashMap, VecDeque};

use self::tally::Uncounted;
use self::write::{Stage, Write};
use super::admission::Admission;
use super::context::{Context, ExchangeError, Received};
use super::replies::Slot;
use crate::dedup::{Failure, Failures, Outcome, PartitionKey, Store, Time, partition_key};
use crate::wire::WireError;
use crate::wire::batch::{Batch, Numbering};
use crate::wire::own_requests::INIT_PRODUCER_ID_VERSION;
use crate::wire::produce::ProduceRequest;
use crate::wire::produce_response::ProduceResponse;
use crate::wire::request::{InitProducerId, RequestHeader};

#[derive(Default)]
pub struct Writes {
    /// Those that have had no reply. Only the last can have undecided parts.
    open: VecDeque<Write>,
    failures: Failures,
    uncounted: Uncounted,
    client: Client,
    /// When a partition was last found short of replicas.
    short_at: Option<Time>,
}

#[derive(Clone, Copy, Default)]
struct Client {
    /// Java knows -1, and only -1, as "no offset".
    is_java: bool,
    presence: Presence,
    /// The connection must close soon.
    hurried: bool,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Presence {
    #[default]
    Connected,
    /// A write without acknowledgements has failed, which only closing can tell it.
    ToBeClosed,
    Gone,
}

impl Writes {
    pub fn push(
        &mut self,
        (header, request): (RequestHeader, ProduceRequest),
        received: &Received,
        admission: &Admission,
        slot: Slot,
    ) -> Result<(), WireError> {
        if request.repeats_a_partition() {
            return Err(WireError::Invalid("it names a partition twice"));
        }
        let mut write = Write::new(header, request, (admission.latest_request(), slot), received);
        for part in &mut write.parts {
            part.arrival = self.failures.arrived(part.key, part.numbering());
        }
        self.open.push_back(write);
        Ok(())
    }

    /// Notes the idempotent batches of a request that no rule concerns, since one may come.
    pub fn passed_unread(&mut self, request: &ProduceRequest) -> Vec<(PartitionKey, Numbering)> {
        let batches = request.partitions.iter().filter_map(|data| {
            let numbering = Batch::parse(request.records(data)).ok()?.header.numbering;
            (numbering.producer_id >= 0).then(|| (partition_key(request.topic(data), data.index), numbering))
        });
        batches.inspect(|&(key, numbering)| _ = self.failures.arrived(key, numbering)).collect()
    }

    pub fn answered_unread(
        &mut self,
        batches: &[(PartitionKey, Numbering)],
        frame: &[u8],
        version: i16,
    ) -> Result<(), ExchangeError> {
        if batches.is_empty() {
            return Ok(());
        }
        let response = ProduceResponse::parse(frame, version).map_err(ExchangeError::BrokerFrame)?;
        let mut failed = response.answers.iter().filter(|(.., answer)| answer.error != 0).peekable();
        let batches: HashMap<_, _> =
            batches.iter().copied().take_while(|_| failed.peek().is_some()).collect();
        for key in failed.map(|(topic, partition, _)| partition_key(topic, *partition)) {
            batches.get(&key).inspect(|&&numbering| self.failures.failed(key, numbering, Failure::Error));
        }
        Ok(())
    }

    pub fn fresh_id_answered(&mut self, frame: &[u8], now: Time) -> Result<(), ExchangeError> {
        let answer = InitProducerId::parse_response(frame, INIT_PRODUCER_ID_VERSION)
            .map_err(ExchangeError::BrokerFrame)?;
        if let Some(fresh) = self.open.back_mut().and_then(|write| write.fresh.as_mut()) {
            fresh.answered(answer.issued, now);
        }
        Ok(())
    }

    /// For when the broker has gone. Returns how many records without acknowledgements it may not have.
    pub async fn abandon(&mut self, context: &Context<impl Store>) -> u64 {
        let mut unanswered = 0;
        for write in std::mem::take(&mut self.open) {
            for part in &write.parts {
                if let Some(attempt) = part.attempt() {
                    part.settle(context, attempt, Outcome::InDoubt).await.ok();
                }
                let is_done = matches!(part.stage, Stage::Answered(_) | Stage::Dropped(_));
                unanswered += if is_done || write.request.acks != 0 { 0 } else { part.count().into() };
            }
        }
        unanswered
    }

    /// The name is that of the client's library.
    pub fn introduced_as(&mut self, name: Option<&[u8]>) {
        self.client.is_java |= name == Some(b"apache-kafka-java");
    }

    pub fn client_closed(&mut self) {
        self.client.presence = Presence::Gone;
    }

    pub fn hurry(&mut self) {
        self.client.hurried = true;
    }

    pub fn have_failed_unheard(&self) -> bool {
        self.client.presence == Presence::ToBeClosed
    }

    pub fn lack_acks(&self) -> bool {
        self.open.iter().any(|write| write.request.acks == 0)
    }

    pub fn is_empty(&self) -> bool {
        self.open.is_empty()
    }

    pub fn held_bytes(&self) -> usize {
        self.open.iter().map(Write::held_bytes).sum()
    }
}
