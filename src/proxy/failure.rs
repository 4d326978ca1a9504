//! Why a connection was closed, in the log and in the counters.

use std::collections::HashMap;
use std::mem::{Discriminant, discriminant};
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tracing::{info, warn};

use super::exchange::ExchangeError;
use crate::cluster::ClusterError;
use crate::cluster::tls::looks_like_tls;
use crate::report::{ConnectionFailure, Limit, Report};
use crate::wire::WireError;
use crate::wire::request::Api;

/// For each kind of failure, so that a flood of one hides no other.
const LINES_PER_SECOND: u32 = 20;

#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error("{0} are open already (limits.connections)")]
    TooManyConnections(usize),
    #[error("the client sent plaintext to a TLS port; give it security.protocol SSL or SASL_SSL")]
    Plaintext,
    #[error(
        "the client sent no valid PROXY protocol header (listen.proxy_protocol); it must come through the balancer"
    )]
    NoProxyHeader,
    #[error("TLS with the client failed: {0}")]
    ClientTls(String),
    #[error("the client did not finish its TLS handshake in {0:?} (limits.handshake_timeout)")]
    SlowHandshake(Duration),
    #[error("the {0} {1}")]
    Frame(Side, FrameError),
    #[error("the {0} stalled in mid-frame for {1:?} (limits.stall_timeout)")]
    Stalled(Side, Duration),
    #[error("the client sent a large frame without having logged in (limits.stall_timeout)")]
    LargeBeforeLogin,
    #[error("the {0} read nothing for {1:?} (limits.idle_timeout)")]
    NotReading(Side, Duration),
    #[error("the client read nothing for {0:?} with writes in flight (limits.stall_timeout)")]
    NotReadingWhileWriting(Duration),
    #[error("the client sent no request in {0:?} (limits.idle_timeout)")]
    Silent(Duration),
    #[error("the {0} sat on buffers while other connections waited for room (limits.buffered)")]
    Hoarding(Side),
    #[error("there was no room for a frame in {0:?} (limits.buffered)")]
    NoRoom(Duration),
    #[error("{0} records that were sent with acks=0 may not have reached the log")]
    UnwrittenWithoutAcks(u64),
    #[error(transparent)]
    Cluster(#[from] ClusterError),
    #[error("the broker's response to API {} v{} is not relayed: {}", .0.key, .0.version, .1)]
    Response(Api, WireError),
    #[error("{0}")]
    Exchange(#[from] ExchangeError),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Side {
    #[error("client")]
    Client,
    #[error("broker")]
    Broker,
}

/// What is wrong with a frame's first four bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum FrameError {
    #[error("sent TLS where plaintext was expected; see listen.tls for clients, upstream.tls for brokers")]
    Tls,
    #[error("sent HTTP where Kafka's protocol was expected; HTTP is served on the admin address")]
    Http,
    #[error("sent a PROXY protocol header; turn that off in the load balancer, or set listen.proxy_protocol")]
    ProxyProtocol,
    #[error("declared a negative frame length, {0}")]
    Negative(i32),
    #[error("declared a frame of {declared} bytes, too large for the limit of {limit} (limits.frame)")]
    TooLarge { declared: usize, limit: usize },
}

impl FrameError {
    /// The other protocol that starts with these bytes, if any.
    pub fn other_protocol(start: &[u8]) -> Option<Self> {
        match start.get(..4)? {
            start if looks_like_tls(start) => Some(Self::Tls),
            b"GET " | b"HEAD" | b"POST" | b"PUT " | b"DELE" | b"OPTI" | b"PATC" | b"CONN" | b"PRI "
            | b"HTTP" => Some(Self::Http),
            b"PROX" | b"\r\n\r\n" => Some(Self::ProxyProtocol),
            _ => None,
        }
    }
}

impl Failure {
    fn count(&self, report: &Report) {
        match self {
            Self::TooManyConnections(_) => report.limit_reached(Limit::Connections),
            Self::SlowHandshake(_) => report.limit_reached(Limit::HandshakeTimeout),
            Self::Frame(_, FrameError::TooLarge { .. }) => report.limit_reached(Limit::FrameBytes),
            Self::Stalled(..) | Self::LargeBeforeLogin | Self::NotReadingWhileWriting(_) => {
                report.limit_reached(Limit::StallTimeout);
            }
            Self::NotReading(..) | Self::Silent(_) => report.limit_reached(Limit::IdleTimeout),
            Self::Hoarding(_) | Self::NoRoom(_) => report.limit_reached(Limit::BufferedBytes),
            Self::Plaintext | Self::ClientTls(_) => report.connection_failed(ConnectionFailure::ClientTls),
            Self::NoProxyHeader
            | Self::Frame(Side::Client, _)
            | Self::Exchange(ExchangeError::ClientFrame(_)) => {
                report.connection_failed(ConnectionFailure::ClientFrame)
            }
            Self::Frame(Side::Broker, _)
            | Self::Response(..)
            | Self::Exchange(ExchangeError::BrokerFrame(_)) => {
                report.connection_failed(ConnectionFailure::BrokerFrame);
            }
            Self::UnwrittenWithoutAcks(_) => {
                report.connection_failed(ConnectionFailure::UnwrittenWithoutAcks)
            }
            Self::Cluster(_) => report.connection_failed(ConnectionFailure::BrokerUnreachable),
            Self::Exchange(ExchangeError::ResendInOrder | ExchangeError::Unsaved(_)) => {}
        }
    }
}

type Kind = (Discriminant<Failure>, Option<Discriminant<FrameError>>);

/// Counts every failure, and logs them at a bounded rate.
#[derive(Default)]
pub struct FailureLog(Mutex<HashMap<Kind, Second>>);

struct Second {
    began: Instant,
    failures: u32,
}

impl FailureLog {
    pub fn record(&self, report: &Report, client: SocketAddr, failure: &Failure) {
        failure.count(report);
        let frame_error =
            if let Failure::Frame(_, error) = failure { Some(discriminant(error)) } else { None };
        let fresh = || Second { began: Instant::now(), failures: 0 };
        let mut kinds = self.0.lock();
        let second = kinds.entry((discriminant(failure), frame_error)).or_insert_with(fresh);
        if second.began.elapsed() >= Duration::from_secs(1) {
            *second = fresh();
        }
        second.failures += 1;
        let failures = second.failures;
        drop(kinds);
        match failures {
            ..LINES_PER_SECOND if matches!(failure, Failure::Exchange(ExchangeError::ResendInOrder)) => {
                info!(%client, "closing a connection: {failure}");
            }
            ..LINES_PER_SECOND => warn!(%client, "closing a connection: {failure}"),
            LINES_PER_SECOND => {
                warn!(%client, "closing a connection: {failure}; more like it are only counted")
            }
            _ => {}
        }
    }
}
