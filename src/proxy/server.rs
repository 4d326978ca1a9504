//! Starting and stopping the proxy.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustls::{ClientConfig, ServerConfig};
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use super::bind::Binder;
use super::exchange::Shared;
use super::relay::Relay;
use super::{Limits, Listen, accept, trim};
use crate::cluster::tls::{ListenTls, TlsError};
use crate::cluster::{Address, Dialer, Upstream};
use crate::store::Store;

/// Saved addresses may be stale, so clients wait this long at most for the cluster's own word.
const FIRST_ANSWER_TIME: Duration = Duration::from_millis(500);
const RECALL_EVERY: Duration = Duration::from_secs(1);
/// For connections to put their unanswered writes in doubt, after the drain's own time.
const CLOSING_TIME: Duration = Duration::from_secs(2);
/// Descriptors for listeners, the store and the admin routes.
const SPARE_FILES: u64 = 256;

pub struct Proxy {
    relay: Arc<Relay>,
}

/// Read from their files, and not yet in use.
pub struct Certificates {
    listen: Option<Arc<ServerConfig>>,
    upstream: Option<Arc<ClientConfig>>,
}

#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error("cannot listen on {address}: {cause}")]
    Listen { address: Address, cause: io::Error },
    #[error("the upstream {0} is the proxy's own listen address")]
    OwnUpstream(Address),
    #[error(transparent)]
    Tls(#[from] TlsError),
}

impl Proxy {
    /// Returns once the listeners are bound. The cluster need not be up.
    pub async fn start(
        listen: Listen,
        limits: Limits,
        dialer: Arc<Dialer>,
        shared: Arc<Shared<Store>>,
    ) -> Result<Self, StartError> {
        let address = listen.address().clone();
        let cannot_listen = |cause| StartError::Listen { address: address.clone(), cause };
        let mut interfaces: Vec<_> = tokio::net::lookup_host((address.host.as_str(), address.port))
            .await
            .map_err(cannot_listen)?
            .collect();
        interfaces.sort();
        interfaces.dedup();
        if let Some(own) = dialer.upstream().bootstrap.iter().find(|entry| is_own(entry, &interfaces)) {
            return Err(StartError::OwnUpstream(own.clone()));
        }
        let tls = listen.tls().map(ListenTls::load).transpose()?;
        warn_of_settings(&listen, dialer.upstream());
        raise_open_files_limit(limits.connections);

        let (binder, listeners) = Binder::new(interfaces);
        binder.listen(address.port, None).map_err(cannot_listen)?;
        let relay = Arc::new(Relay::new(listen, binder, limits, dialer, shared));
        relay.tls.store(tls);
        relay.spawn_until_stopped(accept::accept_on_all(relay.clone(), listeners));
        let mut recalled = Vec::new();
        relay.routes.recall_brokers(&mut recalled);
        relay.listen.listed_nodes().into_iter().for_each(|node| relay.routes.open_route(node));

        let follower = relay.clone();
        relay.spawn_until_stopped(async move { follower.routes.follow_cluster(&follower.opened).await });
        relay.spawn_until_stopped(trim::keep_trimming(relay.budget.clone()));
        let recaller = relay.clone();
        relay.spawn_until_stopped(async move {
            loop {
                sleep(RECALL_EVERY).await;
                recaller.routes.recall_brokers(&mut recalled);
            }
        });
        let _ = timeout(FIRST_ANSWER_TIME, relay.opened.cancelled()).await;
        relay.opened.cancel();
        Ok(Self { relay })
    }

    /// Changes nothing, so that a reload can still be called off.
    pub fn load_certificates(&self, listen: &Listen, upstream: &Upstream) -> Result<Certificates, TlsError> {
        Ok(Certificates {
            listen: listen.tls().map(ListenTls::load).transpose()?,
            upstream: upstream.load_tls()?,
        })
    }

    /// For new connections. Turning TLS on or off takes a restart.
    pub fn use_certificates(&self, certificates: Certificates) {
        let dialer = self.relay.directory.dialer();
        if certificates.listen.is_some() && self.relay.listen.tls().is_some() {
            self.relay.tls.store(certificates.listen);
        }
        if certificates.upstream.is_some() && dialer.upstream().tls.is_some() {
            dialer.set_tls(certificates.upstream);
        }
    }

    /// Over all connections.
    pub fn buffered_bytes(&self) -> usize {
        self.relay.budget.used()
    }

    /// Stops accepting and reading, answers the requests in flight, and closes every connection.
    pub async fn drain(&self) {
        let relay = &self.relay;
        info!("draining {} connections", relay.report().connections_open());
        relay.begin_stopping();
        relay.tasks.close();
        if timeout(relay.limits.drain_timeout + CLOSING_TIME, relay.tasks.wait()).await.is_err() {
            warn!(
                "{} connections did not close in time (limits.drain_timeout)",
                relay.report().connections_open()
            );
        }
    }
}

/// Such a proxy would dial itself without end.
fn is_own(upstream: &Address, interfaces: &[SocketAddr]) -> bool {
    let ip =
        if upstream.host == "localhost" { "127.0.0.1" } else { &upstream.host }.parse::<std::net::IpAddr>();
    interfaces.iter().any(|own| {
        own.port() == upstream.port
            && ip.as_ref().is_ok_and(|ip| *ip == own.ip() || (ip.is_loopback() && own.ip().is_unspecified()))
    })
}

fn warn_of_settings(listen: &Listen, upstream: &Upstream) {
    let has_identity = upstream.tls.as_ref().is_some_and(|tls| tls.identity.is_some());
    if has_identity || listen.tls().is_some_and(|tls| tls.client_ca.is_some()) {
        warn!(
            "brokers see the proxy's certificate, not the client's: every client that does not log in with SASL \
             has the proxy's rights, so ACLs need SASL"
        );
    }
    if upstream.tls.is_some() && listen.tls().is_none() {
        info!("clients talk to the proxy in plaintext, passwords included; listen.tls encrypts that leg too");
    }
    if let Some((tls, example)) = listen.tls().zip(listen.advertised(1).ok())
        && !tls.covers(&example.host)
    {
        warn!("clients are sent to {}, which the certificate in listen.tls does not name", example.host);
    }
}

/// Each connection takes two descriptors, and the usual soft limit is 1,024.
fn raise_open_files_limit(connections: usize) {
    let wanted = (connections as u64).saturating_mul(2).saturating_add(SPARE_FILES);
    let Rlimit { current: Some(current), maximum } = getrlimit(Resource::Nofile) else { return };
    let raised = wanted.min(maximum.unwrap_or(u64::MAX));
    let is_raised =
        raised > current && setrlimit(Resource::Nofile, Rlimit { current: Some(raised), maximum }).is_ok();
    let allowed = if is_raised { raised } else { current };
    let room = allowed.saturating_sub(SPARE_FILES) / 2;
    if room < connections as u64 * 9 / 10 {
        warn!(
            "the limit of {allowed} open files leaves room for about {room} connections; raise it (LimitNOFILE)"
        );
    }
}
