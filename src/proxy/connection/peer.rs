//! One side's socket, and the bytes on their way in and out of it.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::{Buf, Bytes};
use socket2::SockRef;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::inbox::Inbox;
use crate::cluster::Stream;

pub const READ_BYTES_MAX: usize = 256 << 10;
const FRAMES_PER_WRITE: usize = 64;

thread_local! {
    /// Every connection of a thread reads into this, so it stays in cache and idle ones hold no buffer.
    static SCRATCH: RefCell<Box<[u8]>> = RefCell::new(vec![0; READ_BYTES_MAX].into());
}

pub fn with_scratch<T>(use_it: impl FnOnce(&mut [u8]) -> T) -> T {
    SCRATCH.with_borrow_mut(|scratch| use_it(scratch))
}

#[derive(Default)]
pub struct Peer {
    stream: Option<Stream>,
    pub inbox: Inbox,
    outbox: VecDeque<Bytes>,
    queued_bytes: usize,
    /// TLS has taken bytes that the socket has not.
    unflushed: bool,
    writing: Writing,
    resets_on_close: bool,
    /// Nothing more will be read.
    pub ended: bool,
    /// The latest read found nothing waiting.
    pub is_caught_up: bool,
    pub bytes_received: u64,
    pub bytes_sent: u64,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Writing {
    #[default]
    Open,
    /// Shuts once the outbox is empty.
    Shutting,
    Shut,
    /// The peer has gone, or has been given up.
    Broken,
}

impl Peer {
    pub fn attach(&mut self, stream: Stream) {
        self.stream = Some(stream);
    }

    /// Until the peer is sent something, closing resets the connection, even if this process is killed.
    /// That is the nearest thing to the refusal that a dead broker gives. To franz-go an orderly close
    /// before the first reply means wrong TLS settings, and it fails its records.
    pub fn reset_unless_answered(&mut self) {
        self.set_resets_on_close(true);
    }

    pub fn resets_on_close(&self) -> bool {
        self.resets_on_close
    }

    fn set_resets_on_close(&mut self, resets: bool) {
        if let Some(stream) = self.stream.as_ref().filter(|_| self.resets_on_close != resets) {
            SockRef::from(stream.socket()).set_linger(resets.then_some(Duration::ZERO)).ok();
            self.resets_on_close = resets;
        }
    }

    pub fn is_attached(&self) -> bool {
        self.stream.is_some()
    }

    /// Closes the socket at once, and frees what was held for it.
    pub fn abandon(&mut self) {
        *self = Self { ended: true, writing: Writing::Broken, ..Self::default() };
    }

    pub fn queued_bytes(&self) -> usize {
        self.queued_bytes
    }

    pub fn is_flushed(&self) -> bool {
        self.outbox.is_empty() && !self.unflushed && self.writing != Writing::Shutting
    }

    pub fn is_writable(&self) -> bool {
        self.writing == Writing::Open
    }

    pub fn is_broken(&self) -> bool {
        self.writing == Writing::Broken
    }

    /// Empty at the end of the stream. The caller decides what an error means.
    pub fn poll_receive<'b>(&mut self, cx: &mut Context, buffer: &'b mut [u8]) -> Poll<io::Result<&'b [u8]>> {
        let Some(stream) = &mut self.stream else { return Poll::Pending };
        let mut filled = ReadBuf::new(buffer);
        let polled = Pin::new(stream).poll_read(cx, &mut filled);
        self.is_caught_up = polled.is_pending();
        let outcome = ready!(polled);
        let len = filled.filled().len();
        self.bytes_received += len as u64;
        self.ended = len == 0;
        Poll::Ready(outcome.map(|()| &buffer[..len]))
    }

    /// Discards the bytes if the peer can no longer be written to.
    pub fn queue(&mut self, bytes: Bytes) {
        if self.is_writable() && !bytes.is_empty() {
            self.set_resets_on_close(false);
            self.queued_bytes += bytes.len();
            self.outbox.push_back(bytes);
        }
    }

    /// Writes straight from `bytes`, and copies only what the socket does not take.
    pub fn send(&mut self, cx: &mut Context, mut bytes: &[u8]) {
        self.set_resets_on_close(false);
        self.flush(cx);
        if let Some(stream) = &mut self.stream
            && self.writing == Writing::Open
            && self.outbox.is_empty()
            && !bytes.is_empty()
            && let Poll::Ready(Ok(len)) = Pin::new(stream).poll_write(cx, bytes)
        {
            self.bytes_sent += len as u64;
            self.unflushed = true;
            bytes.advance(len);
        }
        self.queue(Bytes::copy_from_slice(bytes));
    }

    /// Tells the peer that nothing follows what is queued.
    pub fn shut(&mut self) {
        if self.is_writable() {
            self.writing = if self.is_attached() { Writing::Shutting } else { Writing::Shut };
        }
    }

    /// Writes as much as the socket takes. A failure ends only the writing: what the peer sent before
    /// it went is still to be read.
    pub fn flush(&mut self, cx: &mut Context) {
        if !self.is_flushed()
            && let Poll::Ready(Err(_)) = self.poll_flush(cx)
        {
            (self.outbox, self.queued_bytes) = (VecDeque::new(), 0);
            (self.unflushed, self.writing) = (false, Writing::Broken);
        }
    }

    fn poll_flush(&mut self, cx: &mut Context) -> Poll<io::Result<()>> {
        let Some(stream) = &mut self.stream else { return Poll::Pending };
        let mut stream = Pin::new(stream);
        while let Some(first) = self.outbox.front() {
            let mut len = ready!(if self.outbox.len() == 1 {
                stream.as_mut().poll_write(cx, first)
            } else {
                let mut slices = [IoSlice::new(&[]); FRAMES_PER_WRITE];
                slices.iter_mut().zip(&self.outbox).for_each(|(slice, bytes)| *slice = IoSlice::new(bytes));
                stream.as_mut().poll_write_vectored(cx, &slices[..self.outbox.len().min(FRAMES_PER_WRITE)])
            })?;
            if len == 0 {
                return Poll::Ready(Err(io::ErrorKind::WriteZero.into()));
            }
            self.unflushed = true;
            self.bytes_sent += len as u64;
            self.queued_bytes -= len;
            while let Some(first) = self.outbox.front_mut() {
                if len < first.len() {
                    first.advance(len);
                    break;
                }
                len -= first.len();
                self.outbox.pop_front();
            }
        }
        self.outbox.shrink_to(FRAMES_PER_WRITE);
        ready!(stream.as_mut().poll_flush(cx))?;
        self.unflushed = false;
        if self.writing == Writing::Shutting {
            ready!(stream.poll_shutdown(cx))?;
            self.writing = Writing::Shut;
        }
        Poll::Ready(Ok(()))
    }

    /// Sends what is queued, and then the end of the stream.
    pub fn poll_finish(&mut self, cx: &mut Context) -> Poll<()> {
        self.shut();
        self.flush(cx);
        if self.is_flushed() { Poll::Ready(()) } else { Poll::Pending }
    }

    /// Discards input until the peer closes. Closing with input unread would reset the connection,
    /// which can destroy the last replies on their way.
    pub fn poll_linger(&mut self, cx: &mut Context) -> Poll<()> {
        while self.is_attached() && !self.ended {
            ready!(with_scratch(|scratch| self.poll_receive(cx, scratch).map(drop)));
        }
        Poll::Ready(())
    }
}
