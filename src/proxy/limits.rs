//! What peers may make the proxy hold, and for how long.

use std::time::Duration;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Limits {
    /// One request, or one response that cannot be streamed.
    pub frame_bytes: usize,
    /// The records of one batch, decompressed.
    pub decompressed_bytes: usize,
    pub connections: usize,
    /// Over all connections.
    pub buffered_bytes: usize,
    /// Unanswered on one connection.
    pub requests_in_flight: usize,
    pub ledgers: usize,
    /// How long a silent producer's ledgers are kept.
    pub producer_idle: Duration,
    /// For a TLS handshake.
    pub handshake_timeout: Duration,
    /// How long a peer may stop in mid-frame.
    pub stall_timeout: Duration,
    /// How long a peer may leave what is sent to it unread, or a new client may say nothing.
    pub idle_timeout: Duration,
    /// How long requests in flight may take once the proxy is told to stop.
    pub drain_timeout: Duration,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            // The broker's own socket.request.max.bytes.
            frame_bytes: 100 << 20,
            decompressed_bytes: 64 << 20,
            connections: 10_000,
            buffered_bytes: 256 << 20,
            requests_in_flight: 1024,
            ledgers: 100_000,
            producer_idle: Duration::from_secs(24 * 3600),
            handshake_timeout: Duration::from_secs(10),
            stall_timeout: Duration::from_secs(30),
            // The broker's connections.max.idle.ms. Java consumers read only inside poll(), minutes apart.
            idle_timeout: Duration::from_secs(600),
            drain_timeout: Duration::from_secs(10),
        }
    }
}

impl Limits {
    /// Names the settings that cannot work together.
    pub fn check(&self) -> Result<(), &'static str> {
        let times = [self.producer_idle, self.handshake_timeout, self.stall_timeout, self.idle_timeout];
        if self.frame_bytes < 1024 || self.frame_bytes > i32::MAX as usize {
            Err("limits.frame must be from 1 KiB to under 2 GiB")
        } else if self.buffered_bytes / 2 < self.frame_bytes.max(1 << 20) {
            Err("limits.buffered must be at least 2 MiB, and at least twice limits.frame")
        } else if [self.decompressed_bytes, self.connections, self.requests_in_flight, self.ledgers]
            .contains(&0)
            || times.iter().any(Duration::is_zero)
        {
            Err("only limits.drain_timeout may be zero")
        } else if times.iter().chain([&self.drain_timeout]).any(|time| time.as_secs() > 366 * 24 * 3600) {
            Err("no time under [limits] may be longer than a year")
        } else {
            Ok(())
        }
    }
}
