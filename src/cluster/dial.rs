//! How to reach the cluster, and clients of its brokers.

use std::sync::Arc;

use arc_swap::ArcSwapOption;
use rustls::ClientConfig;

use super::connect::{self, first_success};
use super::tls::{TlsError, UpstreamTls};
use super::{Address, Client, ClusterError, Sasl, Stream};

/// How to reach the cluster.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Upstream {
    pub bootstrap: Vec<Address>,
    pub tls: Option<UpstreamTls>,
    /// For the proxy's own requests. Clients' connections never use it.
    pub sasl: Option<Sasl>,
}

impl Upstream {
    /// Reads the certificates, for `Dialer::set_tls`.
    pub fn load_tls(&self) -> Result<Option<Arc<ClientConfig>>, TlsError> {
        self.tls.as_ref().map(UpstreamTls::load).transpose()
    }
}

pub struct Dialer {
    upstream: Upstream,
    tls: ArcSwapOption<ClientConfig>,
}

impl Dialer {
    pub fn new(upstream: Upstream) -> Result<Self, TlsError> {
        Ok(Self { tls: upstream.load_tls()?.into(), upstream })
    }

    pub fn upstream(&self) -> &Upstream {
        &self.upstream
    }

    /// Takes effect for new connections.
    pub fn set_tls(&self, tls: Option<Arc<ClientConfig>>) {
        self.tls.store(tls);
    }

    /// A client of this broker, logged in if the proxy has credentials.
    pub async fn connect(&self, address: &Address) -> Result<Client, ClusterError> {
        Client::start(address.clone(), self.tls.load_full(), self.upstream.sasl.clone()).await
    }

    /// A client of whichever bootstrap broker answers first.
    pub async fn bootstrap(&self) -> Result<Client, ClusterError> {
        let connect = |address| async move { self.connect(&address).await };
        first_success(self.upstream.bootstrap.clone(), connect).await.map_err(ClusterError::most_telling)
    }

    /// A connection on which nothing has been said. The name is resolved afresh.
    pub async fn dial(&self, address: &Address) -> Result<Stream, ClusterError> {
        connect::open(address, self.tls.load_full()).await
    }
}
