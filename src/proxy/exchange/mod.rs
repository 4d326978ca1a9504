//! One client's exchange with one broker, without the sockets: frames go in, and frames come out.
//!
//! Requests are taken up in order, and one that has to wait holds up all behind it. Most are only
//! relayed. This file passes each request and response to the part that it concerns:
//!
//! | Part | Job |
//! |---|---|
//! | `login` | Whether the client has logged in, before which nothing may touch the store |
//! | `admission` | Each topic's rule, and what the broker says of its id and the client's rights |
//! | `writes` | Produce requests that a rule concerns |
//! | `transactions` | InitProducerId and EndTxn |
//! | `upstream`, `replies` | The order of the broker's responses, and that of the client's replies |

mod admission;
mod context;
mod login;
mod replies;
#[cfg(test)]
mod tests;
mod transactions;
mod upstream;
mod writes;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;

use self::admission::Admission;
use self::context::{Context, Received};
pub use self::context::{ExchangeError, ExchangeLimits, Shared};
use self::login::Login;
use self::replies::Replies;
pub use self::replies::Reply;
use self::transactions::{End, Issue};
use self::upstream::{Awaited, Note, Upstream};
use self::writes::Writes;
use crate::dedup::{Store, Time};
use crate::wire::WireError;
use crate::wire::produce::ProduceRequest;
pub use crate::wire::request::Api;
use crate::wire::request::{self, RequestHeader};

/// A client without acknowledgements counts as delivered whatever has been read from it, and a
/// crash loses that. This many keep a broker busy across a long round trip.
const REQUESTS_WITHOUT_ACKS_MAX: usize = 64;

pub struct Exchange<S> {
    context: Context<S>,
    requests: VecDeque<Received>,
    responses: VecDeque<Bytes>,
    login: Login,
    admission: Admission,
    writes: Writes,
    /// An EndTxn request that is being prepared.
    ending: Option<Box<End>>,
    upstream: Upstream,
    replies: Replies,
}

impl<S: Store> Exchange<S> {
    pub fn new(shared: Arc<Shared<S>>) -> Self {
        let (requests, responses, login, admission, writes, upstream, replies) = Default::default();
        Self {
            context: Context::new(shared),
            requests,
            responses,
            login,
            admission,
            writes,
            ending: None,
            upstream,
            replies,
        }
    }

    /// Queues a client's frame, length prefix included.
    pub fn handle_request(&mut self, frame: Bytes, now: Time) {
        let without_acks = ProduceRequest::expects_no_reply(&frame);
        self.requests.push_back(Received { frame, at: now, instant: Instant::now(), without_acks });
    }

    pub fn handle_response(&mut self, frame: Bytes) {
        self.responses.push_back(frame);
    }

    /// Does all that can be done, and saves it. Not cancel-safe. After an error, the replies that
    /// are ready may still be sent.
    pub async fn advance(&mut self, now: Time) -> Result<(), ExchangeError> {
        self.context.begin(now);
        let worked = self.work().await;
        // Nothing leaves the process unless the decisions behind it would survive the process.
        let saved = self.context.save().inspect_err(|_| (self.upstream, self.replies) = Default::default());
        saved.and(worked)
    }

    async fn work(&mut self) -> Result<(), ExchangeError> {
        if !self.responses.is_empty() {
            self.take_responses().await?;
        }
        while self.take_next_request().await? {}
        Ok(())
    }

    /// Returns whether anything moved, so that another call may do more.
    async fn take_next_request(&mut self) -> Result<bool, ExchangeError> {
        let Self { context, login, admission, writes, upstream, replies, .. } = self;
        if let Some(end) = &mut self.ending {
            if !end.prepare(context, login, admission, upstream).await? {
                return Ok(false);
            }
            let end = self.ending.take().expect("it is being prepared");
            upstream.relay(end.header, end.frame.clone(), replies.reserve(), Note::End(end));
            return Ok(true);
        }
        if !writes.is_empty() {
            let dispatched = writes.dispatch(context, login, admission, upstream).await;
            writes.reply(context, replies).await;
            if !dispatched? {
                return Ok(false);
            }
        }
        if upstream.awaits_raw_handshake() {
            return Ok(false);
        }
        admission.trim();
        let Some(received) = self.requests.pop_front() else { return Ok(false) };
        self.take_request(received).map(|()| true).map_err(ExchangeError::ClientFrame)
    }

    fn take_request(&mut self, received: Received) -> Result<(), WireError> {
        let (frame, now) = (received.frame.clone(), self.context.now);
        if self.login.takes_token(&frame) {
            self.upstream.send_unanswered(frame);
            return Ok(());
        }
        let header = RequestHeader::parse(&frame)?;
        let Api { key, version } = header.api;
        let note = match key {
            request::PRODUCE => {
                let request = ProduceRequest::parse(frame.clone(), version)?;
                if self.admission.concerns(&request, &self.context) {
                    return self.writes.push(
                        (header, request),
                        &received,
                        &self.admission,
                        self.replies.reserve(),
                    );
                }
                if received.without_acks {
                    self.upstream.send_unanswered(frame);
                    return Ok(());
                }
                Note::Produce(self.writes.passed_unread(&request))
            }
            request::END_TXN => {
                self.ending = Some(Box::new(End::parse(header, frame, now)?));
                return Ok(());
            }
            request::INIT_PRODUCER_ID => Note::Issue(Issue::parse(&frame, version, now)?),
            request::API_VERSIONS => {
                self.writes.introduced_as(request::software_name(&frame, version));
                Note::Versions
            }
            request::SASL_HANDSHAKE => {
                self.login.begin(&frame, version)?.map_or(Note::None, Note::RawHandshake)
            }
            _ => Note::None,
        };
        self.upstream.relay(header, frame, self.replies.reserve(), note);
        Ok(())
    }

    async fn take_responses(&mut self) -> Result<(), ExchangeError> {
        while let Some(frame) = self.responses.pop_front() {
            self.take_response(frame).await?;
            if !self.writes.is_empty() {
                self.writes.reply(&self.context, &mut self.replies).await;
            }
        }
        Ok(())
    }

    async fn take_response(&mut self, frame: Bytes) -> Result<(), ExchangeError> {
        let Self { context, login, admission, writes, upstream, replies, .. } = self;
        let Some(awaited) = upstream.answered_by(&frame) else {
            if !login.takes_token_answer() {
                return Err(ExchangeError::BrokerFrame(WireError::Invalid("it answers no request")));
            }
            replies.push(Reply { api: None, frame });
            return Ok(());
        };
        match awaited {
            Awaited::Relayed { api, slot, note } => {
                login.answered(api);
                match note {
                    Note::None => {}
                    Note::Versions => admission.learn_versions(&frame, api.version),
                    Note::RawHandshake(tokens) => login.handshake_answered(tokens, &frame),
                    Note::Produce(batches) => writes.answered_unread(&batches, &frame, api.version)?,
                    Note::Issue(issue) => issue.answered(context, &frame, api.version).await?,
                    Note::End(end) => end.answered(context, &frame).await?,
                }
                replies.fill(slot, Some(Reply { api: Some(api), frame }));
                if api.needs_login() {
                    self.prove_login();
                }
            }
            Awaited::Written(sending) => writes.answered(context, admission, &sending, frame).await?,
            Awaited::Versions => {
                admission.learn_own_versions(&frame)?;
                if writes.is_empty() && self.ending.is_none() {
                    self.prove_login();
                }
            }
            Awaited::Topics(question) => {
                admission.learn(context, &question, frame).await.map(|()| login.shown())?
            }
            Awaited::FreshId => writes.fresh_id_answered(&frame, context.now)?,
            Awaited::AddedPartition => {
                if let Some(end) = &mut self.ending {
                    end.partition_added(frame, context.now)?;
                }
            }
        }
        Ok(())
    }

    /// Has the broker show that the client is logged in: it answers, or else it closes. For a
    /// frame that is not part of a login, once all before it have been dispatched.
    pub fn prove_login(&mut self) {
        if !self.login.is_shown() && self.requests.is_empty() && self.upstream.is_idle() {
            self.admission.ask(Vec::new(), b"kdedup", &mut self.upstream, self.context.now).ok();
        }
    }

    pub fn poll_to_broker(&mut self) -> Option<Bytes> {
        self.upstream.poll()
    }

    /// In request order. Brokers' addresses are still in them.
    pub fn poll_to_client(&mut self) -> Option<Reply> {
        self.replies.poll()
    }

    /// The API of the broker's next response, if that needs no reading here and is the client's
    /// next reply. The caller may then stream it, and call `response_streamed`.
    pub fn streamable(&self) -> Option<Api> {
        let (api, slot) = self.upstream.next_plain()?;
        (self.responses.is_empty() && api.needs_login() && self.replies.is_next(slot)).then_some(api)
    }

    pub fn response_streamed(&mut self) {
        if let Some(Awaited::Relayed { api, slot, .. }) = self.upstream.skip() {
            self.login.answered(api);
            self.replies.fill(slot, None);
        }
    }

    /// When to call `advance` if nothing else happens.
    pub fn wake_at(&self) -> Option<Time> {
        self.context.wake_at
    }

    /// While a request waits for a twin, resolves when some claim has settled. Cancel-safe.
    pub fn settled(&self) -> Option<impl Future<Output = ()> + Send + use<S>> {
        self.wake_at().map(|_| self.context.shared.next_settlement())
    }

    /// Whether the broker has answered something that it answers only after a login.
    pub fn logged_in(&self) -> bool {
        self.login.is_shown()
    }

    pub fn open_requests(&self) -> usize {
        self.requests.len() + self.replies.awaited() + usize::from(self.ending.is_some())
    }

    /// Whether no more should be read from the client for now, whatever the limit on open requests.
    pub fn is_full(&self) -> bool {
        self.open_requests() >= REQUESTS_WITHOUT_ACKS_MAX
            && self.requests.back().map_or_else(|| self.writes.lack_acks(), |last| last.without_acks)
    }

    pub fn held_bytes(&self) -> usize {
        self.requests.iter().map(|request| request.frame.len()).sum::<usize>() + self.writes.held_bytes()
    }

    pub fn is_idle(&self) -> bool {
        self.open_requests() == 0 && self.upstream.is_idle()
    }

    /// Whether it is worth going on after the client has gone: its retry on a new connection is
    /// the commonest duplicate there is.
    pub fn has_unsettled_writes(&self) -> bool {
        !self.requests.is_empty()
            || self.ending.is_some()
            || !self.writes.is_empty()
            || self.upstream.awaits_end()
    }

    /// A write without acknowledgements has failed, and a broker tells that by closing.
    pub fn wants_client_closed(&self) -> bool {
        self.writes.have_failed_unheard()
    }

    pub fn client_closed(&mut self) {
        self.writes.client_closed();
    }

    /// Whether it holds a write that the client will not send again.
    pub fn holds_writes_without_acks(&self) -> bool {
        self.writes.lack_acks()
    }

    /// The connection must close soon. Writes without acknowledgements no longer wait for
    /// replication, and so are not remembered.
    pub fn hurry(&mut self) {
        self.writes.hurry();
    }

    /// Always the last call. Unanswered writes are in doubt. Returns how many records that the client
    /// counts as delivered are not known to have reached the broker.
    pub async fn broker_closed(mut self, now: Time) -> u64 {
        self.context.begin(now);
        self.take_responses().await.ok();
        let queued = self.requests.iter().filter(|request| request.without_acks);
        let unsent: u64 = queued.map(|request| ProduceRequest::records_in(&request.frame)).sum();
        let unanswered = self.writes.abandon(&self.context).await;
        self.context.save().ok();
        unsent + unanswered
    }
}
