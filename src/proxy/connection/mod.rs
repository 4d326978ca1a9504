//! One client's connection and its connection to a broker, driven by one task.
//!
//! The task moves bytes until the exchange has something to do, lets it do that, and starts over.

mod inbox;
mod peer;
mod receive;
mod watch;

use std::future::poll_fn;
use std::net::SocketAddr;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use tokio::time::timeout;

use self::peer::Peer;
use self::receive::Reading;
use self::watch::{Alarm, Waits};
use super::budget::Share;
use super::exchange::Exchange;
use super::failure::Failure;
use super::relay::Relay;
use crate::cluster::{Address, Stream};
use crate::dedup::Time;
use crate::store::Store;
use crate::wire::fetch_stream::ResponseStream;
use crate::wire::request::Api;

/// A client that has been told to go has sent all that it will once it is silent for this long.
const LAST_CALL_SILENCE: Duration = Duration::from_millis(200);
const LAST_CALL_TIME_MAX: Duration = Duration::from_secs(2);
/// How long a client gets to close its end after ours.
const LINGER: Duration = Duration::from_secs(1);

pub struct Connection {
    relay: Arc<Relay>,
    client_address: SocketAddr,
    /// The broker that the client means. None on the bootstrap address.
    node: Option<i32>,
    dialed: Option<Address>,
    directory_changes: u64,

    client: Peer,
    broker: Peer,
    requests: Reading,
    responses: Reading,
    streaming: Option<(Api, Box<ResponseStream>)>,
    exchange: Exchange<Store>,
    /// The exchange has been given something since it last advanced.
    has_work: bool,
    /// What the exchange holds, which is costly to ask.
    held_bytes: usize,
    is_established: bool,
    has_produced: bool,
    share: Share,

    phase: Phase,
    now: Time,
    opened_at: Time,
    last_call_ends: Time,
    close_by: Option<Time>,
    waits: Waits,
    alarm: Alarm,
}

/// A connection only moves down this list, and may skip entries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    Serving,
    /// No new request is read, and those in flight are answered.
    Draining,
    /// The client will get no more replies. Its acks=0 writes are still forwarded, since it will not
    /// send them again.
    LastCall,
    /// The client has gone. What it sent is delivered and settled, since it may retry elsewhere.
    Settling,
}

enum Next {
    Advance,
    Close,
}

impl Connection {
    pub fn new(relay: Arc<Relay>, stream: Stream, client_address: SocketAddr, node: Option<i32>) -> Self {
        let mut client = Peer::default();
        client.attach(stream);
        client.reset_unless_answered();
        let now = relay.now();
        Self {
            client_address,
            node,
            dialed: None,
            directory_changes: 0,
            client,
            broker: Peer::default(),
            requests: Reading::Willing,
            responses: Reading::Willing,
            streaming: None,
            exchange: Exchange::new(relay.shared.clone()),
            has_work: false,
            held_bytes: 0,
            is_established: false,
            has_produced: false,
            share: relay.budget.share(),
            phase: Phase::Serving,
            now,
            opened_at: now,
            last_call_ends: now,
            close_by: None,
            waits: Waits::default(),
            alarm: Alarm::new(),
            relay,
        }
    }

    pub async fn run(mut self) {
        if let Err(failure) = self.serve().await {
            self.relay.record(self.client_address, &failure);
        }
        let is_owed_a_reset = self.is_owed_a_reset();
        let Self {
            relay, mut client, client_address, mut broker, exchange, mut share, close_by, phase, ..
        } = self;
        broker.abandon();
        match exchange.broker_closed(relay.now()).await {
            0 => {}
            records => relay.record(client_address, &Failure::UnwrittenWithoutAcks(records)),
        }
        if is_owed_a_reset {
            return;
        }

        share.set(client.queued_bytes() + client.inbox.weight());
        let time_to_read = close_by.map_or(relay.limits.stall_timeout, |due| due.since(relay.now()));
        let _ = timeout(time_to_read, poll_fn(|cx| client.poll_finish(cx))).await;
        if phase != Phase::Settling {
            let _ = timeout(LINGER, poll_fn(|cx| client.poll_linger(cx))).await;
        }
    }

    async fn serve(&mut self) -> Result<(), Failure> {
        let relay = self.relay.clone();
        // Polled once, to be woken. From then on a flag is read, so that connections share no lock.
        let mut stopped = pin!(relay.stop.cancelled());
        poll_fn(|cx| Poll::Ready(stopped.as_mut().poll(cx).is_ready())).await;
        loop {
            let next = {
                let mut settled = pin!(self.exchange.settled());
                poll_fn(|cx| self.poll_next(cx, settled.as_mut())).await?
            };
            match next {
                Next::Advance => self.advance().await?,
                Next::Close => return Ok(()),
            }
        }
    }

    async fn advance(&mut self) -> Result<(), Failure> {
        // Each step below may wait, with the new frames in hand.
        self.charge();
        if self.dialed.is_none() {
            // Not before there is something to say, so that probes and stray bytes cost the broker nothing.
            self.directory_changes = self.relay.directory.changes();
            let (stream, address) = Box::pin(self.relay.directory.dial(self.node)).await?;
            self.broker.attach(stream);
            self.dialed = Some(address);
            self.now = self.relay.now();
        }
        self.has_work = false;
        let advanced = self.exchange.advance(self.now).await;
        self.held_bytes = self.exchange.held_bytes();
        while let Some(frame) = self.exchange.poll_to_broker() {
            self.broker.queue(frame);
        }
        while let Some(reply) = self.exchange.poll_to_client() {
            self.client.queue(self.relay.routes.rewrite(reply).await?);
            self.is_established = self.exchange.logged_in();
        }
        Ok(advanced?)
    }

    fn poll_next(
        &mut self,
        cx: &mut Context,
        mut settled: Pin<&mut Option<impl Future>>,
    ) -> Poll<Result<Next, Failure>> {
        loop {
            self.broker.flush(cx);
            self.client.flush(cx);
            self.now = self.relay.now();
            if self.update_phase() {
                continue;
            }
            let mut stirred = self.receive_responses(cx)?;
            if !self.broker.ended {
                stirred |=
                    self.receive_requests(cx).unwrap_or_else(|failure| self.turn_client_away(&failure));
            }
            self.has_work |= self.exchange.wake_at().is_some_and(|due| self.now >= due)
                || settled.as_mut().as_pin_mut().is_some_and(|settled| settled.poll(cx).is_ready());
            if self.has_work && (self.dialed.is_some() || !self.exchange.is_idle()) {
                return Poll::Ready(Ok(Next::Advance));
            }
            if self.is_over() {
                return Poll::Ready(Ok(Next::Close));
            }
            if stirred {
                continue;
            }

            self.charge();
            self.watch_broker()?;
            if let Err(failure) = self.watch_client() {
                self.turn_client_away(&failure);
                self.client.abandon();
            } else if !self.alarm.poll(cx, self.next_deadline(), self.now) {
                return Poll::Pending;
            }
        }
    }

    /// Reads no more from it. Its earlier requests are still seen through. Always true.
    fn turn_client_away(&mut self, failure: &Failure) -> bool {
        self.relay.record(self.client_address, failure);
        self.client.inbox = Default::default();
        if self.phase == Phase::Settling {
            // It is gone already, so there is only the broker's side left to give up.
            self.close_by = Some(self.now);
        }
        self.client.ended = true;
        true
    }

    /// True if it changed anything.
    fn update_phase(&mut self) -> bool {
        let limits = &self.relay.limits;
        let drain_timeout = limits.drain_timeout;
        if self.relay.is_stopping() {
            self.close_within(drain_timeout);
        }
        if self.close_by.is_some_and(|due| self.now + drain_timeout / 2 >= due) {
            self.exchange.hurry();
        }
        let phase = self.phase;
        if phase == Phase::LastCall && self.client.is_writable() && !self.is_owed_a_reset() {
            self.client.shut();
            return true;
        }
        let next = match phase {
            Phase::Settling => {
                let is_settled =
                    self.broker.is_writable() && !self.has_work && !self.exchange.has_unsettled_writes();
                if is_settled {
                    self.broker.shut();
                }
                return is_settled;
            }
            _ if self.client.ended => Phase::Settling,
            Phase::Serving | Phase::Draining
                if self.exchange.wants_client_closed() || self.client.is_broken() =>
            {
                Phase::LastCall
            }
            Phase::Serving if self.relay.is_stopping() || self.broker_has_moved() => Phase::Draining,
            Phase::Draining if self.exchange.is_idle() => Phase::LastCall,
            Phase::LastCall if self.last_call_is_over() => Phase::Settling,
            _ => return false,
        };
        match next {
            Phase::Serving | Phase::Draining => self.close_within(drain_timeout),
            Phase::LastCall => {
                self.last_call_ends = self.now + LAST_CALL_TIME_MAX;
                self.close_within(self.time_to_settle());
            }
            Phase::Settling => {
                self.client.inbox = Default::default();
                self.waits.last_call.observe(false, 0, self.now);
                self.exchange.client_closed();
                self.has_work = true;
                self.close_within(self.time_to_settle());
            }
        }
        self.phase = next;
        true
    }

    /// Whether the client, which has had no reply, must not see an orderly close. One that writes without
    /// acknowledgements needs that close, to learn that it should stop.
    fn is_owed_a_reset(&self) -> bool {
        let is_turned_out = self.relay.is_stopping() && !self.has_produced;
        self.client.resets_on_close() && (self.phase == Phase::Serving || is_turned_out)
    }

    /// A broker would have taken acks=0 writes at once. Here each waits for the one before it to be
    /// replicated, which one stalled follower can hold up for longer than `stall_timeout`.
    fn time_to_settle(&self) -> Duration {
        let limits = &self.relay.limits;
        match self.exchange.holds_writes_without_acks() {
            true => limits.idle_timeout.max(limits.stall_timeout),
            false => limits.stall_timeout,
        }
    }

    fn last_call_is_over(&mut self) -> bool {
        let waited = self.waits.last_call.observe(true, self.client.bytes_received, self.now);
        let is_silent = waited.still >= LAST_CALL_SILENCE;
        // After a failed write a broker reads no more either. Otherwise a backlog is read to its end.
        let has_had_its_turn = match self.exchange.wants_client_closed() {
            true => is_silent || self.now >= self.last_call_ends,
            false => self.client.is_caught_up && (is_silent || waited.slow >= LAST_CALL_TIME_MAX),
        };
        self.requests == Reading::Willing && has_had_its_turn
    }

    fn close_within(&mut self, span: Duration) {
        let due = self.now + span;
        self.close_by = Some(self.close_by.map_or(due, |earlier| earlier.min(due)));
    }

    /// A client cannot tell, since the address that it was given stays the same.
    fn broker_has_moved(&mut self) -> bool {
        let (Some(node), Some(dialed)) = (self.node, &self.dialed) else { return false };
        let changes = self.relay.directory.changes();
        std::mem::replace(&mut self.directory_changes, changes) != changes
            && self.relay.directory.address(node).is_some_and(|address| address != *dialed)
    }

    fn is_over(&self) -> bool {
        let is_done = self.phase == Phase::Settling && self.exchange.is_idle() && self.broker.is_flushed();
        // A producer's broker must read to the end first: closing on unread responses would cut it short.
        let is_pointless =
            self.client.is_broken() && !self.has_produced && !self.exchange.has_unsettled_writes();
        is_done || is_pointless || self.broker.ended || self.close_by.is_some_and(|due| self.now >= due)
    }
}
