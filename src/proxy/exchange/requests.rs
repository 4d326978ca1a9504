//! Takes up each request in turn. Most are only relayed.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::Bytes;

use super::setbacks::BatchKey;
use super::transactions::{End, transaction_name};
use super::write::Write;
use super::{Exchange, ExchangeError, Received, Turn};
use crate::dedup::{Store, Time};
use crate::wire::WireError;
use crate::wire::batch::Numbering;
use crate::wire::own_requests::{self, TopicRef};
use crate::wire::produce::ProduceRequest;
use crate::wire::request::{self, Api, InitProducerId, RequestHeader};

/// A request that the broker has yet to answer.
pub enum Awaited {
    Relayed {
        api: Api,
        correlation_id: i32,
        note: Note,
    },
    /// Some partitions of the oldest `Write`.
    Partitions {
        parts: Vec<usize>,
        acks: i16,
    },
    Topics {
        topics: Vec<TopicRef>,
        version: i16,
        asked_at: Time,
        after_request: u64,
    },
    FreshId,
    AddedPartition,
}

impl Awaited {
    pub fn is_end(&self) -> bool {
        matches!(self, Self::Relayed { note: Note::End(_), .. })
    }
}

/// What to learn from a relayed response.
pub enum Note {
    None,
    Versions,
    /// After version 0 of the handshake, tokens follow without a header.
    RawSasl {
        plain: bool,
    },
    Produce(Vec<(BatchKey, Numbering)>),
    Issue {
        transactional: Option<(u64, Option<Duration>)>,
        asked_at: Time,
    },
    End(Box<End>),
}

#[derive(Default)]
pub struct RawSasl {
    expected: Option<Tokens>,
    unanswered: usize,
}

#[derive(Clone, Copy)]
enum Tokens {
    /// PLAIN's only token may start like a request.
    One,
    /// Every other mechanism's tokens start with another byte than a request, whose key is small.
    UntilRequest,
}

impl RawSasl {
    pub fn begin(&mut self, plain: bool) {
        self.expected = Some(if plain { Tokens::One } else { Tokens::UntilRequest });
    }

    fn takes(&mut self, frame: &[u8]) -> bool {
        let like_request = RequestHeader::parse(frame).is_ok_and(|header| (0..256).contains(&header.api.key));
        match self.expected.take() {
            Some(Tokens::UntilRequest) if !like_request => self.expected = Some(Tokens::UntilRequest),
            Some(Tokens::One) => {}
            _ => return false,
        }
        self.unanswered += 1;
        true
    }

    /// Whether a frame that answers no request can answer a token. Kerberos's last gets no answer.
    pub fn answered(&mut self) -> bool {
        self.unanswered.checked_sub(1).map(|left| self.unanswered = left).is_some()
    }
}

impl<S: Store> Exchange<S> {
    /// Returns whether anything moved, so that another call may do more.
    pub(super) async fn dispatch_next(&mut self, now: Time) -> Result<bool, ExchangeError> {
        self.retry_at = None;
        if self.ending.is_some() {
            return self.prepare_end(now).await;
        }
        match self.turns.back() {
            // A write that may have to be sent again with the client's own acks must not be overtaken.
            Some(Turn::Write(write)) if write.upgraded_in_flight => return Ok(false),
            Some(Turn::Write(write)) if !write.is_dispatched() => return self.dispatch_write(now).await,
            _ => {}
        }
        if matches!(self.awaited.back(), Some(Awaited::Relayed { note: Note::RawSasl { .. }, .. })) {
            return Ok(false);
        }
        self.admission.trim();
        let Some(received) = self.requests.pop_front() else { return Ok(false) };
        self.take_request(received, now).map_err(ExchangeError::ClientFrame)?;
        Ok(true)
    }

    fn take_request(&mut self, received: Received, now: Time) -> Result<(), WireError> {
        let frame = received.frame.clone();
        if self.raw_sasl.takes(&frame) {
            self.to_broker.push_back(frame);
            return Ok(());
        }
        let header = RequestHeader::parse(&frame)?;
        let Api { key, version } = header.api;
        self.began_login |= key == request::SASL_HANDSHAKE;
        let note = match key {
            request::PRODUCE => return self.take_produce(header, &received),
            request::END_TXN => {
                self.ending = Some(Box::new(End::parse(header, frame, now)?));
                return Ok(());
            }
            request::INIT_PRODUCER_ID => {
                let init = InitProducerId::parse(&frame, version)?;
                let timeout = u64::try_from(init.timeout_ms).ok().map(Duration::from_millis);
                let transactional = init.transactional_id.map(|id| (transaction_name(id), timeout));
                Note::Issue { transactional, asked_at: now }
            }
            request::API_VERSIONS => {
                self.is_java |= request::software_name(&frame, version) == Some(b"apache-kafka-java");
                Note::Versions
            }
            request::SASL_HANDSHAKE if version == 0 => {
                Note::RawSasl { plain: request::sasl_mechanism(&frame)? == b"PLAIN" }
            }
            _ => Note::None,
        };
        self.relay(header, frame, note);
        Ok(())
    }

    fn take_produce(&mut self, header: RequestHeader, received: &Received) -> Result<(), WireError> {
        let request = ProduceRequest::parse(received.frame.clone(), header.api.version)?;
        let history = self.shared.store.history();
        // With other acks than these a broker writes nothing.
        let may_write = (-1..=1).contains(&request.acks);
        let number = self.admission.next_request();
        if may_write
            && !history.is_blank()
            && self.admission.may_concern(&request, &history, &self.shared.report)
        {
            if request.repeats_a_partition() {
                return Err(WireError::Invalid("it names a partition twice"));
            }
            self.turns.push_back(Turn::Write(Box::new(Write::new(header, request, number, received))));
        } else if request.acks == 0 {
            self.to_broker.push_back(request.frame);
        } else {
            let batches = self.setbacks.passed_unread(&request);
            self.relay(header, request.frame, Note::Produce(batches));
        }
        Ok(())
    }

    pub(super) fn relay(&mut self, header: RequestHeader, frame: Bytes, note: Note) {
        self.turns.push_back(Turn::Relayed);
        self.send(frame, Awaited::Relayed { api: header.api, correlation_id: header.correlation_id, note });
    }

    pub(super) fn send(&mut self, frame: Bytes, awaited: Awaited) {
        self.to_broker.push_back(frame);
        self.awaited.push_back(awaited);
    }

    /// Has the broker show that the client is logged in: it answers, or else it closes. For a
    /// frame that is not part of a login, once all before it have been dispatched.
    pub fn prove_login(&mut self) {
        if !self.logged_in && self.requests.is_empty() && self.awaited.is_empty() {
            self.ask_topics(Vec::new(), b"kdedup", Time(0)).ok();
        }
    }

    /// Does nothing while an earlier question is unanswered.
    pub(super) fn ask_topics(
        &mut self,
        topics: Vec<TopicRef>,
        client_id: &[u8],
        now: Time,
    ) -> Result<bool, ExchangeError> {
        if self.awaited.iter().any(|awaited| matches!(awaited, Awaited::Topics { .. })) {
            return Ok(false);
        }
        let version = self.shared.metadata_version.load(Relaxed);
        let frame =
            own_requests::ask_topics(&topics, version, client_id).map_err(ExchangeError::ClientFrame)?;
        let after_request = self.admission.latest_request();
        self.send(frame, Awaited::Topics { topics, version, asked_at: now, after_request });
        Ok(true)
    }
}
