//! A connection's way from `accept` to its first frame.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use rustls::ServerConfig;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;
use tracing::warn;

use super::balancer;
use super::bind::Listener;
use super::connection::Connection;
use super::failure::{Failure, FrameError, Side};
use super::relay::Relay;
use crate::cluster::tls::explain;
use crate::cluster::{Stream, tune};

const TLS_HANDSHAKE_RECORD: u8 = 0x16;

/// Accepts on each listener as it is bound.
pub async fn accept_on_all(relay: Arc<Relay>, mut listeners: UnboundedReceiver<Listener>) {
    while let Some(Listener { socket, node }) = listeners.recv().await {
        relay.spawn_until_stopped(accept(relay.clone(), socket, node));
    }
}

async fn accept(relay: Arc<Relay>, listener: TcpListener, node: Option<i32>) {
    relay.opened.cancelled().await;
    loop {
        let (socket, client) = match listener.accept().await {
            Ok(accepted) => accepted,
            Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => continue,
            Err(error) => {
                warn!("cannot accept connections: {error}");
                sleep(Duration::from_millis(500)).await;
                continue;
            }
        };
        let Ok(place) = relay.places.clone().try_acquire_owned() else {
            relay.record(client, &Failure::TooManyConnections(relay.limits.connections));
            continue;
        };
        let serving = serve(relay.clone(), socket, client, node);
        let open = relay.report().connection_opened();
        // Boxed, or each wrapper around it would hold a copy of its state.
        let serving = Box::pin(serving);
        relay.tasks.spawn(async move {
            serving.await;
            drop((place, open));
        });
    }
}

async fn serve(relay: Arc<Relay>, mut socket: TcpStream, mut client: SocketAddr, node: Option<i32>) {
    if tune(&socket).is_err() {
        return;
    }
    if relay.listen.has_proxy_protocol() {
        let reading = timeout(relay.limits.handshake_timeout, balancer::read_client(&mut socket));
        match Box::pin(relay.stop.run_until_cancelled(reading)).await {
            Some(Ok(Ok(named))) => client = named.unwrap_or(client),
            // A health check leaves without a word.
            Some(Ok(Err(error))) if error.kind() != io::ErrorKind::InvalidData => return,
            Some(_) => return relay.record(client, &Failure::NoProxyHeader),
            None => return,
        }
    }
    let (stream, node) = match relay.tls.load_full() {
        None => (Stream::Plain(socket), node),
        Some(config) => {
            let limit = relay.limits.handshake_timeout;
            let handshake =
                Box::pin(relay.stop.run_until_cancelled(timeout(limit, handshake(config, socket))));
            match handshake.await.map(|timed| timed.unwrap_or(Err(Failure::SlowHandshake(limit)))) {
                Some(Ok(Some((stream, name)))) => {
                    (stream, node.or_else(|| relay.listen.node_named(name.as_deref()?)))
                }
                Some(Err(failure)) => return relay.record(client, &failure),
                Some(Ok(None)) | None => return,
            }
        }
    };
    Connection::new(relay, stream, client, node).run().await;
}

/// Also returns the name that the client asked for. None if it left without a word, as health checks do.
async fn handshake(
    config: Arc<ServerConfig>,
    socket: TcpStream,
) -> Result<Option<(Stream, Option<String>)>, Failure> {
    let mut start = [0; 4];
    let Ok(len @ 1..) = socket.peek(&mut start).await else { return Ok(None) };
    if start[0] != TLS_HANDSHAKE_RECORD {
        let other = FrameError::other_protocol(&start[..len]);
        return Err(other.map_or(Failure::Plaintext, |other| Failure::Frame(Side::Client, other)));
    }
    let stream = TlsAcceptor::from(config).accept(socket).await.map_err(|error| {
        Failure::ClientTls(match error.kind() {
            io::ErrorKind::InvalidData => explain(&error),
            _ => format!("it hung up ({error}); it may not accept the proxy's certificate"),
        })
    })?;
    let name = stream.get_ref().1.server_name().map(str::to_owned);
    Ok(Some((Stream::Tls(Box::new(stream.into())), name)))
}
