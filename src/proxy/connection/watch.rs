//! Time limits: one timer for each connection, touched as seldom as possible.

use std::pin::Pin;
use std::task::Context;
use std::time::Duration;

use tokio::time::{Instant, Sleep, sleep};

use super::receive::Reading;
use super::{Connection, Phase};
use crate::dedup::Time;
use crate::proxy::failure::{Failure, Side};

/// How often a connection that waits for a peer looks at its limits.
const TICK: Duration = Duration::from_millis(250);
const RETRY_FOR_ROOM: Duration = Duration::from_millis(50);

/// While others wait for room, a peer that holds more than a little must move a stride in this time.
const CLIENT_GRACE: Duration = Duration::from_secs(2);
const BROKER_GRACE: Duration = Duration::from_secs(5);
const STRIDE_BYTES: u64 = 64 << 10;
const A_LITTLE_BYTES: usize = 4 << 10;

/// Rings no later than asked, and maybe earlier: it is left alone when a deadline moves away.
pub struct Alarm {
    sleep: Pin<Box<Sleep>>,
    set_for: Option<Time>,
}

impl Alarm {
    pub fn new() -> Self {
        Self { sleep: Box::pin(sleep(Duration::ZERO)), set_for: None }
    }

    /// True if it has rung, in which case the caller looks at the time again.
    pub fn poll(&mut self, cx: &mut Context, deadline: Option<Time>, now: Time) -> bool {
        let Some(deadline) = deadline else { return false };
        if self.set_for.is_none_or(|set_for| deadline < set_for) {
            self.sleep.as_mut().reset(Instant::now() + deadline.since(now));
            self.set_for = Some(deadline);
        }
        let has_rung = self.sleep.as_mut().poll(cx).is_ready();
        if has_rung {
            self.set_for = None;
        }
        has_rung
    }
}

/// A wait for a peer to move bytes.
#[derive(Default)]
pub struct Wait(Option<Marks>);

struct Marks {
    last_byte: (u64, Time),
    last_stride: (u64, Time),
}

/// The time since the peer moved at all, and since it moved a stride.
#[derive(Default)]
pub struct Waited {
    pub still: Duration,
    pub slow: Duration,
}

impl Wait {
    pub fn observe(&mut self, waiting: bool, bytes: u64, now: Time) -> Waited {
        if !waiting {
            self.0 = None;
            return Waited::default();
        }
        let marks = self.0.get_or_insert(Marks { last_byte: (bytes, now), last_stride: (bytes, now) });
        if bytes != marks.last_byte.0 {
            marks.last_byte = (bytes, now);
        }
        if bytes >= marks.last_stride.0 + STRIDE_BYTES {
            marks.last_stride = (bytes, now);
        }
        Waited { still: now.since(marks.last_byte.1), slow: now.since(marks.last_stride.1) }
    }
}

#[derive(Default)]
pub struct Waits {
    request: Wait,
    reply_read: Wait,
    response: Wait,
    request_read: Wait,
    answer: Wait,
    room: Wait,
    login: Wait,
    pub last_call: Wait,
}

impl Connection {
    /// Fails if the client has used up its time.
    pub(super) fn watch_client(&mut self) -> Result<(), Failure> {
        let Self { client, waits, now, relay, .. } = self;
        let (limits, now) = (&relay.limits, *now);
        let mid_frame = self.requests == Reading::Willing && !client.inbox.is_empty();
        let request = waits.request.observe(mid_frame, client.bytes_received, now);
        let unread = waits.reply_read.observe(!client.is_flushed(), client.bytes_sent, now);
        let login = waits.login.observe(self.requests == Reading::NeedsLogin, 0, now);
        let wants_room = self.requests == Reading::NeedsRoom || self.responses == Reading::NeedsRoom;
        let room = waits.room.observe(wants_room, client.bytes_received + client.bytes_sent, now);

        let hoards = (request.slow >= CLIENT_GRACE && client.inbox.weight() > A_LITTLE_BYTES)
            || (unread.slow >= CLIENT_GRACE && client.queued_bytes() > A_LITTLE_BYTES)
            || login.still >= CLIENT_GRACE;
        Err(if hoards && relay.budget.is_contended(now) {
            Failure::Hoarding(Side::Client)
        } else if request.still >= limits.stall_timeout {
            Failure::Stalled(Side::Client, limits.stall_timeout)
        } else if login.still >= limits.stall_timeout {
            Failure::LargeBeforeLogin
        } else if room.still >= limits.stall_timeout {
            Failure::NoRoom(limits.stall_timeout)
        } else if unread.still >= limits.idle_timeout {
            Failure::NotReading(Side::Client, limits.idle_timeout)
        } else if unread.still >= limits.stall_timeout && self.exchange.has_unsettled_writes() {
            // Other producers may be waiting to learn how those writes ended.
            Failure::NotReadingWhileWriting(limits.stall_timeout)
        } else if self.first_request_due().is_some_and(|due| now >= due) {
            Failure::Silent(self.relay.limits.idle_timeout)
        } else {
            return Ok(());
        })
    }

    /// Fails if the broker has.
    pub(super) fn watch_broker(&mut self) -> Result<(), Failure> {
        let Self { broker, waits, now, relay, .. } = self;
        let (limits, now) = (&relay.limits, *now);
        let mid_frame =
            self.responses == Reading::Willing && (!broker.inbox.is_empty() || self.streaming.is_some());
        let response = waits.response.observe(mid_frame, broker.bytes_received, now);
        let unread = waits.request_read.observe(!broker.is_flushed(), broker.bytes_sent, now);
        // Watched only when memory is short, so that ordinary requests set no timer.
        let holds = self.held_bytes > A_LITTLE_BYTES && !relay.budget.has_plenty_for(0);
        let answer = waits.answer.observe(holds, broker.bytes_sent, now);

        Err(if unread.slow.max(answer.slow) >= BROKER_GRACE && relay.budget.is_contended(now) {
            Failure::Hoarding(Side::Broker)
        } else if response.still >= limits.stall_timeout {
            Failure::Stalled(Side::Broker, limits.stall_timeout)
        } else if unread.still >= limits.idle_timeout {
            Failure::NotReading(Side::Broker, limits.idle_timeout)
        } else {
            return Ok(());
        })
    }

    /// When to look again if no socket stirs.
    pub(super) fn next_deadline(&self) -> Option<Time> {
        let Waits { request, reply_read, response, request_read, answer, room, login, last_call } =
            &self.waits;
        let is_waiting = [request, reply_read, response, request_read, answer, login, last_call]
            .iter()
            .any(|wait| wait.0.is_some());
        let deadlines = [
            room.0.is_some().then(|| self.now + RETRY_FOR_ROOM),
            is_waiting.then(|| self.now + TICK),
            self.exchange.wake_at(),
            self.first_request_due(),
            self.close_by,
        ];
        deadlines.into_iter().flatten().min()
    }

    /// From the first request on, it is for the broker to close an idle connection.
    fn first_request_due(&self) -> Option<Time> {
        (self.phase == Phase::Serving && !self.broker.is_attached())
            .then(|| self.opened_at + self.relay.limits.idle_timeout)
    }
}
