//! One client's exchange with one broker, without the sockets: frames go in, and frames come out.
//!
//! Requests are dispatched in order, and one that has to wait holds up all behind it. So the
//! broker's next response always belongs to the oldest request that is still unanswered.

mod admission;
mod answers;
mod dispatch;
mod inspect;
mod requests;
mod responses;
mod setbacks;
mod tally;
mod transactions;
mod write;

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::AtomicI16;
use std::time::{Duration, Instant};

use bytes::Bytes;
use tokio::sync::{Notify, Semaphore};

use self::admission::Admission;
use self::requests::{Awaited, Note, RawSasl};
use self::setbacks::Setbacks;
use self::tally::Tally;
use self::transactions::End;
use self::write::Write;
use crate::dedup::{Safeguard, Store, StoreError, Time};
use crate::report::Report;
use crate::wire::WireError;
use crate::wire::own_requests::METADATA_BY_ID;
pub use crate::wire::request::Api;

/// Bounds the memory that decompression takes, over all connections.
const HEAVY_JOBS_MAX: usize = 2;
/// What one call of `advance` may read on the runtime's own thread.
const INLINE_BYTES: usize = 2 << 20;

/// What all of a process's exchanges have in common.
pub struct Shared<S> {
    pub store: S,
    pub report: Arc<Report>,
    limits: ExchangeLimits,
    settled: Arc<Notify>,
    heavy_jobs: Arc<Semaphore>,
    /// For the proxy's own requests: some clients send no ApiVersions on a given connection.
    metadata_version: AtomicI16,
}

#[derive(Clone, Copy, Debug)]
pub struct ExchangeLimits {
    pub decompressed_bytes: usize,
}

#[derive(Debug)]
pub struct Reply {
    /// `None` for a raw SASL token.
    pub api: Option<Api>,
    pub frame: Bytes,
}

#[derive(Debug, thiserror::Error)]
pub enum ExchangeError {
    #[error("the client sent a malformed request: {0}")]
    ClientFrame(WireError),
    #[error("the broker sent a malformed response: {0}")]
    BrokerFrame(WireError),
    #[error("a producer's sequences are unknown and an earlier batch failed, so it must resend in order")]
    ResendInOrder,
    #[error("{0}")]
    Unsaved(StoreError),
}

pub struct Exchange<S> {
    shared: Arc<Shared<S>>,
    requests: VecDeque<Received>,
    responses: VecDeque<Bytes>,
    /// Dispatched requests that are yet to be answered. Only the last can be partly dispatched.
    turns: VecDeque<Turn>,
    /// An EndTxn request that is being prepared.
    ending: Option<Box<End>>,
    awaited: VecDeque<Awaited>,
    to_broker: VecDeque<Bytes>,
    to_client: VecDeque<Reply>,
    admission: Admission,
    setbacks: Setbacks,
    /// Batches whose acknowledgement may yet come through a later one's.
    uncounted: VecDeque<(u64, Tally)>,
    raw_sasl: RawSasl,
    /// Set while the last turn waits for something other than the broker.
    retry_at: Option<Time>,
    inline_bytes_left: usize,
    store_changed: bool,
    claims_changed: bool,
    is_java: bool,
    /// In the middle of a login a broker answers any request, with an error, before it closes. So
    /// only the proxy's own question can show that this one has succeeded.
    began_login: bool,
    logged_in: bool,
    client_gone: bool,
    hurried: bool,
    wants_client_closed: bool,
}

struct Received {
    frame: Bytes,
    at: Time,
    /// For the latency histogram only, which needs more than milliseconds.
    instant: Instant,
}

enum Turn {
    Relayed,
    Write(Box<Write>),
}

impl<S> Shared<S> {
    pub fn new(store: S, report: Arc<Report>, limits: ExchangeLimits) -> Self {
        Self {
            store,
            report,
            limits,
            settled: Arc::default(),
            heavy_jobs: Arc::new(Semaphore::new(HEAVY_JOBS_MAX)),
            metadata_version: AtomicI16::new(METADATA_BY_ID),
        }
    }

    /// Wakes the requests that wait for a twin.
    pub fn claims_settled(&self) {
        self.settled.notify_waiters();
    }
}

impl<S: Store> Exchange<S> {
    pub fn new(shared: Arc<Shared<S>>) -> Self {
        Self {
            shared,
            requests: VecDeque::new(),
            responses: VecDeque::new(),
            turns: VecDeque::new(),
            ending: None,
            awaited: VecDeque::new(),
            to_broker: VecDeque::new(),
            to_client: VecDeque::new(),
            admission: Admission::default(),
            setbacks: Setbacks::default(),
            uncounted: VecDeque::new(),
            raw_sasl: RawSasl::default(),
            retry_at: None,
            inline_bytes_left: INLINE_BYTES,
            store_changed: false,
            claims_changed: false,
            is_java: false,
            began_login: false,
            logged_in: false,
            client_gone: false,
            hurried: false,
            wants_client_closed: false,
        }
    }

    /// Queues a client's frame, length prefix included.
    pub fn handle_request(&mut self, frame: Bytes, now: Time) {
        self.requests.push_back(Received { frame, at: now, instant: Instant::now() });
    }

    pub fn handle_response(&mut self, frame: Bytes) {
        self.responses.push_back(frame);
    }

    /// Does all that can be done, and saves it. Not cancel-safe. After an error, the replies that
    /// are ready may still be sent.
    pub async fn advance(&mut self, now: Time) -> Result<(), ExchangeError> {
        self.inline_bytes_left = INLINE_BYTES;
        let worked = self.work(now).await;
        self.save().and(worked)
    }

    async fn work(&mut self, now: Time) -> Result<(), ExchangeError> {
        while let Some(frame) = self.responses.pop_front() {
            self.take_response(frame, now).await?;
            self.reply_in_turn(now).await;
        }
        loop {
            let moved_on = self.dispatch_next(now).await?;
            self.reply_in_turn(now).await;
            if !moved_on {
                return Ok(());
            }
        }
    }

    /// Nothing leaves the process unless the decisions behind it would survive the process.
    fn save(&mut self) -> Result<(), ExchangeError> {
        if std::mem::take(&mut self.claims_changed) {
            self.shared.claims_settled();
        }
        if !std::mem::take(&mut self.store_changed) || !Safeguard::SaveFirst.holds() {
            return Ok(());
        }
        self.shared.store.flush().map_err(|error| {
            self.to_broker.clear();
            self.to_client.clear();
            ExchangeError::Unsaved(error)
        })
    }

    pub fn poll_to_broker(&mut self) -> Option<Bytes> {
        self.to_broker.pop_front()
    }

    /// In request order. Brokers' addresses are still in them.
    pub fn poll_to_client(&mut self) -> Option<Reply> {
        self.to_client.pop_front()
    }

    /// The API of the broker's next response, if that needs no reading here and is the client's
    /// next reply. The caller may then stream it, and call `response_streamed`.
    pub fn streamable(&self) -> Option<Api> {
        match self.awaited.front()? {
            Awaited::Relayed { api, note: Note::None, .. }
                if self.responses.is_empty() && api.needs_login() =>
            {
                Some(*api)
            }
            _ => None,
        }
    }

    pub fn response_streamed(&mut self) {
        self.logged_in |= !self.began_login;
        self.awaited.pop_front();
        self.turns.pop_front();
    }

    /// When to call `advance` if nothing else happens.
    pub fn wake_at(&self) -> Option<Time> {
        self.retry_at
    }

    /// While a request waits for a twin, resolves when some claim has settled. Cancel-safe.
    pub fn settled(&self) -> Option<impl Future<Output = ()> + Send + use<S>> {
        self.retry_at.map(|_| self.shared.settled.clone().notified_owned())
    }

    /// Whether the broker has answered something that it answers only after a login.
    pub fn logged_in(&self) -> bool {
        self.logged_in
    }

    pub fn open_requests(&self) -> usize {
        self.requests.len() + self.turns.len() + usize::from(self.ending.is_some())
    }

    pub fn held_bytes(&self) -> usize {
        let queued = self.requests.iter().map(|request| request.frame.len());
        queued.chain(self.writes().map(Write::held_bytes)).sum()
    }

    pub fn is_idle(&self) -> bool {
        self.open_requests() == 0 && self.awaited.is_empty()
    }

    /// Whether it is worth going on after the client has gone: its retry on a new connection is
    /// the commonest duplicate there is.
    pub fn has_unsettled_writes(&self) -> bool {
        let ends = self.awaited.iter().any(Awaited::is_end);
        !self.requests.is_empty() || self.ending.is_some() || self.writes().next().is_some() || ends
    }

    /// A write without acknowledgements has failed, and a broker tells that by closing.
    pub fn wants_client_closed(&self) -> bool {
        self.wants_client_closed
    }

    pub fn client_closed(&mut self) {
        self.client_gone = true;
    }

    /// Whether it holds a write that the client will not send again.
    pub fn holds_writes_without_acks(&self) -> bool {
        self.writes().any(|write| write.request.acks == 0)
    }

    /// The connection must close soon. Writes without acknowledgements no longer wait for each
    /// other's replication, and so are not remembered.
    pub fn hurry(&mut self) {
        self.hurried = true;
    }

    /// Always the last call. Unanswered writes are in doubt.
    pub async fn broker_closed(mut self, now: Time) {
        while let Some(frame) = self.responses.pop_front() {
            if self.take_response(frame, now).await.is_err() {
                break;
            }
            self.reply_in_turn(now).await;
        }
        for turn in std::mem::take(&mut self.turns) {
            if let Turn::Write(write) = turn {
                self.abandon(&write, now).await;
            }
        }
        self.save().ok();
    }

    fn writes(&self) -> impl Iterator<Item = &Write> {
        self.turns.iter().filter_map(|turn| if let Turn::Write(write) = turn { Some(&**write) } else { None })
    }

    /// Polls sooner at first. Another replica's claim sends no wake-up, and the jitter parts two
    /// requests that keep finding each other's claims.
    fn retry_soon(&mut self, waiting_since: Time, now: Time) {
        let pause = (now.since(waiting_since) / 4).clamp(Duration::from_millis(2), Duration::from_millis(50));
        let jitter = xxhash_rust::xxh3::xxh3_64(&self.shared.store.unique().to_le_bytes()) % 4;
        self.retry_at = Some(now + pause + Duration::from_millis(jitter));
    }
}
