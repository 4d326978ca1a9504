//! Reading from both sides, as far as back-pressure and the budget allow.

use std::io;
use std::task::{Context, Poll};

use super::peer::{Peer, READ_BYTES_MAX, with_scratch};
use super::{Connection, Phase};
use crate::cluster::ClusterError;
use crate::cluster::tls::explain;
use crate::proxy::budget::Standing;
use crate::proxy::failure::{Failure, Side};
use crate::report::Limit;
use crate::wire::fetch_stream::ResponseStream;
use crate::wire::produce::ProduceRequest;
use crate::wire::request::{self, RequestHeader};

/// All that a client may have buffered before it has logged in. The largest Kerberos tokens are half that.
const BEFORE_LOGIN_BYTES: usize = 128 << 10;
/// A side is not read while this much waits to be written.
const QUEUED_BYTES_MAX: usize = 256 << 10;
/// Nor is a client while its unanswered requests hold this much.
const HELD_BYTES_MAX: usize = 16 << 20;
/// A shorter response is read whole, and keeps its node endpoints.
const STREAM_FROM_BYTES: usize = 32 << 10;

/// Why a side's socket was, or was not, last read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reading {
    Willing,
    HeldBack,
    NeedsLogin,
    NeedsRoom,
}

impl Connection {
    /// True if anything happened.
    pub(super) fn receive_requests(&mut self, cx: &mut Context) -> Result<bool, Failure> {
        if !self.client.inbox.is_empty() && self.feed_requests(&[])? {
            return Ok(true);
        }
        let Some(allowed) = self.request_allowance()? else { return Ok(false) };
        with_scratch(|scratch| match self.client.poll_receive(cx, &mut scratch[..allowed]) {
            Poll::Pending => Ok(false),
            Poll::Ready(Ok(fresh)) => self.feed_requests(fresh).map(|_| true),
            Poll::Ready(Err(error)) if error.kind() == io::ErrorKind::InvalidData => {
                Err(Failure::ClientTls(explain(&error)))
            }
            Poll::Ready(Err(_)) => Ok(true),
        })
    }

    /// True if any frame was taken.
    fn feed_requests(&mut self, mut fresh: &[u8]) -> Result<bool, Failure> {
        let mut took = false;
        while self.takes_requests()
            && let Some(len) = self.next_request_len(fresh)?
            && let Some(frame) = self.client.inbox.take_frame(len, &mut fresh)
        {
            took = true;
            if self.phase == Phase::Serving || ProduceRequest::expects_no_reply(&frame) {
                self.has_work = true;
                self.has_produced |=
                    RequestHeader::parse(&frame).is_ok_and(|header| header.api.key == request::PRODUCE);
                self.held_bytes += frame.len();
                self.exchange.handle_request(frame, self.now);
                if self.exchange.open_requests() == self.relay.limits.requests_in_flight {
                    self.relay.report().limit_reached(Limit::OpenRequests);
                }
            }
        }
        self.client.inbox.keep(fresh);
        Ok(took)
    }

    fn next_request_len(&self, fresh: &[u8]) -> Result<Option<usize>, Failure> {
        let len = self.client.inbox.next_len(fresh, self.relay.limits.frame_bytes);
        len.map_err(|error| Failure::Frame(Side::Client, error))
    }

    fn takes_requests(&self) -> bool {
        matches!(self.phase, Phase::Serving | Phase::LastCall)
            && self.exchange.open_requests() < self.relay.limits.requests_in_flight
            && !self.exchange.is_full()
    }

    /// How many bytes to read from the client now, if any.
    fn request_allowance(&mut self) -> Result<Option<usize>, Failure> {
        let held = self.held_bytes;
        if self.client.ended
            || !self.takes_requests()
            || self.broker.queued_bytes().max(self.client.queued_bytes()) >= QUEUED_BYTES_MAX
            || held >= HELD_BYTES_MAX
        {
            self.requests = Reading::HeldBack;
            return Ok(None);
        }
        let frame_len = self.next_request_len(&[])?;
        let mut most = READ_BYTES_MAX;
        if !self.exchange.logged_in() {
            most = BEFORE_LOGIN_BYTES
                .saturating_sub(held + self.client.inbox.len() + self.broker.queued_bytes());
            if most == 0 || frame_len.is_some_and(|len| len > BEFORE_LOGIN_BYTES) {
                if self.exchange.is_idle() {
                    self.exchange.prove_login();
                    self.has_work = true;
                }
                self.requests = Reading::NeedsLogin;
                return Ok(None);
            }
        }
        let standing = if self.is_established { Standing::Established } else { Standing::Newcomer };
        let room = self.room(Side::Client, frame_len, standing);
        self.requests = self.note_room(self.requests, room);
        Ok(room.map(|room| room.min(most)))
    }

    /// True if anything happened.
    pub(super) fn receive_responses(&mut self, cx: &mut Context) -> Result<bool, Failure> {
        if !self.broker.inbox.is_empty() && self.feed_responses(cx, &[])? {
            return Ok(true);
        }
        // The next response may be one to stream, which shows once the exchange has caught up.
        let Some(allowed) = self.response_allowance()?.filter(|_| !self.has_work) else { return Ok(false) };
        with_scratch(|scratch| match self.broker.poll_receive(cx, &mut scratch[..allowed]) {
            Poll::Pending => Ok(false),
            Poll::Ready(Ok(fresh)) => self.feed_responses(cx, fresh).map(|_| true),
            Poll::Ready(Err(error)) => match &self.dialed {
                // Under TLS 1.3 a broker's verdict on our certificate comes after the handshake.
                Some(address) if error.kind() == io::ErrorKind::InvalidData => {
                    Err(ClusterError::Tls { address: address.clone(), cause: explain(&error) }.into())
                }
                _ => Ok(true),
            },
        })
    }

    /// True if any bytes were taken.
    fn feed_responses(&mut self, cx: &mut Context, mut fresh: &[u8]) -> Result<bool, Failure> {
        let mut took = false;
        loop {
            if self.streaming.is_some() {
                self.stream(cx, &mut fresh)?;
                if self.streaming.is_some() {
                    return Ok(true);
                }
                took = true;
            }
            let Some(len) = self.next_response_len(fresh, usize::MAX)? else { break };
            if len >= STREAM_FROM_BYTES {
                if self.has_work {
                    break;
                }
                let streamable = self.exchange.streamable();
                self.streaming =
                    streamable.and_then(|api| Some((api, Box::new(ResponseStream::new(api, len)?))));
                if self.streaming.is_some() {
                    let mut kept = &self.broker.inbox.take_all()[..];
                    self.stream(cx, &mut kept)?;
                    self.broker.inbox.keep(kept);
                    took = true;
                    continue;
                }
            }
            self.next_response_len(fresh, self.relay.limits.frame_bytes)?;
            let Some(frame) = self.broker.inbox.take_frame(len, &mut fresh) else { break };
            (took, self.has_work) = (true, true);
            self.exchange.handle_response(frame);
        }
        self.broker.inbox.keep(fresh);
        Ok(took)
    }

    fn stream(&mut self, cx: &mut Context, received: &mut &[u8]) -> Result<(), Failure> {
        let Some((api, response)) = &mut self.streaming else { return Ok(()) };
        let piece = response.pass(received).map_err(|error| Failure::Response(*api, error))?;
        self.client.send(cx, piece.unchanged);
        if let Some(ending) = piece.ending {
            self.client.queue(ending.into());
            self.exchange.response_streamed();
            (self.streaming, self.has_work) = (None, true);
        }
        Ok(())
    }

    fn next_response_len(&self, fresh: &[u8], limit: usize) -> Result<Option<usize>, Failure> {
        self.broker.inbox.next_len(fresh, limit).map_err(|error| Failure::Frame(Side::Broker, error))
    }

    fn response_allowance(&mut self) -> Result<Option<usize>, Failure> {
        let queued_max = if self.streaming.is_some() { 1 } else { QUEUED_BYTES_MAX };
        if self.broker.ended || self.client.queued_bytes() >= queued_max {
            self.responses = Reading::HeldBack;
            return Ok(None);
        }
        let room = if self.streaming.is_none() {
            self.room(Side::Broker, self.next_response_len(&[], usize::MAX)?, Standing::Response)
        } else if self.has_plenty(&self.broker) {
            Some(READ_BYTES_MAX)
        } else {
            self.share
                .try_add(STREAM_FROM_BYTES, Standing::Established, self.now)
                .then_some(STREAM_FROM_BYTES)
        };
        self.responses = self.note_room(self.responses, room);
        Ok(room)
    }

    /// How many bytes of this side's next frame the budget has room for.
    fn room(&mut self, side: Side, frame_len: Option<usize>, standing: Standing) -> Option<usize> {
        self.charge();
        if self.has_plenty(if side == Side::Client { &self.client } else { &self.broker }) {
            return Some(READ_BYTES_MAX);
        }
        let inbox = if side == Side::Client { &mut self.client.inbox } else { &mut self.broker.inbox };
        let Some(frame_len) = frame_len else { return Some(size_of::<i32>() - inbox.len()) };
        let more = frame_len.saturating_sub(inbox.weight());
        (more == 0 || self.share.try_add(more, standing, self.now)).then(|| {
            inbox.set_aside(frame_len);
            frame_len.saturating_sub(inbox.len()).clamp(1, READ_BYTES_MAX)
        })
    }

    /// An inbox may double in one read.
    fn has_plenty(&self, peer: &Peer) -> bool {
        self.relay.budget.has_plenty_for(peer.inbox.weight() + 2 * READ_BYTES_MAX)
    }

    fn note_room(&self, before: Reading, room: Option<usize>) -> Reading {
        if room.is_some() {
            return Reading::Willing;
        }
        if before != Reading::NeedsRoom {
            self.relay.report().limit_reached(Limit::BufferedBytes);
        }
        Reading::NeedsRoom
    }

    pub(super) fn charge(&mut self) {
        let inboxes = self.client.inbox.weight() + self.broker.inbox.weight();
        // A request that is forwarded as it came is one allocation, though both have it.
        let requests = self.held_bytes.max(self.broker.queued_bytes());
        self.share.set(inboxes + requests + self.client.queued_bytes());
    }
}
