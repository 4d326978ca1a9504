//! Gives each broker that the cluster names a way through the proxy, before any client hears of it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use dashmap::DashMap;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use tracing::{debug, error, info, warn};

use super::Listen;
use super::bind::Binder;
use super::exchange::Reply;
use super::failure::Failure;
use crate::cluster::{Address, ClusterError, Directory, cluster_id};
use crate::dedup::Catalog as _;
use crate::store::Store;
use crate::wire::addresses::Addressed;
use crate::wire::request::{API_VERSIONS, METADATA};
use crate::wire::versions;

const COMPLAIN_EVERY: Duration = Duration::from_secs(60);
const ASK_EVERY: Duration = Duration::from_secs(30);
const RETRY_AFTER: Duration = Duration::from_secs(1);
/// Each try leaves a failed login in the broker's log.
const RETRY_LOGIN_AFTER: Duration = Duration::from_secs(600);

pub struct Routes {
    listen: Listen,
    binder: Binder,
    directory: Arc<Directory>,
    store: Store,
    nodes: DashMap<i32, Route>,
    saving: tokio::sync::Mutex<()>,
}

enum Route {
    Open(Address),
    Blocked { complained: Instant },
}

impl Routes {
    pub fn new(listen: Listen, binder: Binder, directory: Arc<Directory>, store: Store) -> Self {
        Self { listen, binder, directory, store, nodes: DashMap::new(), saving: Default::default() }
    }

    /// The frame as the client may see it.
    pub async fn rewrite(&self, Reply { api, frame }: Reply) -> Result<Bytes, Failure> {
        let Some(api) = api else { return Ok(frame) };
        let unreadable = |error| Failure::Response(api, error);
        if api.key == API_VERSIONS {
            return versions::cap(api.version, &frame).map_err(unreadable);
        }
        let Some(addressed) = Addressed::find(api, &frame).map_err(unreadable)? else { return Ok(frame) };
        // These list all of the brokers.
        if api.key == METADATA || addressed.cluster_id.is_some() {
            self.directory.set_members(addressed.brokers().map(|(node, ..)| node).collect());
        }
        Box::pin(self.learn(addressed.cluster_id, addressed.brokers().collect())).await;
        Ok(addressed.rewrite(|node| match self.nodes.get(&node).as_deref()? {
            Route::Open(Address { host, port }) => Some((host.clone(), *port)),
            Route::Blocked { .. } => None,
        }))
    }

    async fn learn(&self, cluster_id: Option<&str>, brokers: Vec<(i32, &str, u16)>) {
        if let Some(cluster_id) = cluster_id {
            // A store that is away must not stop the relaying. It is told again by the next response.
            if let Err(error) = self.store.bind_cluster(cluster_id).await {
                debug!("cannot tell the store the cluster's id: {error}");
            }
        }
        for &(node, host, port) in &brokers {
            self.directory.learn(node, host, port);
            self.open_route(node);
        }
        self.save(&brokers).await;
    }

    /// After a restart clients dial a broker's port without bootstrapping, so it is saved before they know it.
    async fn save(&self, named: &[(i32, &str, u16)]) {
        let is_saved = || {
            let stored = self.store.brokers();
            named
                .iter()
                .all(|&named| stored.iter().any(|(node, host, port)| (*node, &**host, *port) == named))
        };
        if is_saved() {
            return;
        }
        let _one_at_a_time = self.saving.lock().await;
        let known = self.directory.brokers().into_iter().map(|(node, at)| (node, at.host, at.port));
        if let Err(error) = self.store.save_brokers(known.collect()).await {
            debug!("cannot save the brokers' addresses: {error}");
        }
    }

    /// Tried again each time that the broker is named, until it works.
    pub fn open_route(&self, node: i32) {
        let route = self.nodes.entry(node);
        let complained = match &route {
            dashmap::Entry::Occupied(route) => match route.get() {
                Route::Open(_) => return,
                Route::Blocked { complained } => Some(*complained),
            },
            dashmap::Entry::Vacant(_) => None,
        };
        match self.serve_node(node) {
            Ok(advertised) => {
                info!("broker {node} is served at {advertised}");
                route.insert(Route::Open(advertised));
            }
            Err(_) if complained.is_some_and(|at| at.elapsed() < COMPLAIN_EVERY) => {}
            Err(problem) => {
                error!("{problem}. Until then it is hidden from clients");
                route.insert(Route::Blocked { complained: Instant::now() });
            }
        }
    }

    fn serve_node(&self, node: i32) -> Result<Address, Box<dyn std::error::Error>> {
        let port = self.listen.port(node)?;
        if port != self.listen.address().port {
            self.binder.listen(port, Some(node)).map_err(|error| {
                format!("cannot listen on port {port} for broker {node}: {error}; free it, or change listen.address")
            })?;
        }
        Ok(self.listen.advertised(node)?)
    }

    /// Takes in the brokers that the store has gained since `seen`: those of an earlier run, or of other replicas.
    pub fn recall_brokers(&self, seen: &mut Vec<(i32, String, u16)>) {
        let stored = self.store.brokers();
        for (node, host, port) in stored.iter().filter(|broker| !seen.contains(broker)) {
            self.directory.learn(*node, host, *port);
            self.open_route(*node);
        }
        *seen = stored;
    }

    /// Asks the cluster for its brokers now and then. Clients' own requests would do, but only once they come.
    /// `asked` fires after the first try.
    pub async fn follow_cluster(&self, asked: &CancellationToken) {
        let mut complaint: Option<(String, Instant)> = None;
        loop {
            let outcome = self.ask_cluster().await;
            asked.cancel();
            let Err(failure) = outcome else {
                if complaint.take().is_some() {
                    info!("the cluster answers");
                }
                sleep(RETRY_AFTER).await;
                let _ = tokio::time::timeout(ASK_EVERY, self.directory.doubted()).await;
                continue;
            };
            let text = failure.to_string();
            let is_news = complaint.as_ref().is_none_or(|(_, at)| at.elapsed() >= COMPLAIN_EVERY);
            let is_repeat = complaint.as_ref().is_some_and(|(last, _)| *last == text);
            let pause = match failure {
                ClusterError::WantsLogin { .. } => {
                    if !is_repeat {
                        info!("the cluster wants a SASL login, so brokers are learned from clients' traffic");
                    }
                    RETRY_LOGIN_AFTER
                }
                ClusterError::Login { .. } => {
                    warn!("{text}; brokers are learned from clients' traffic");
                    RETRY_LOGIN_AFTER
                }
                _ if is_news => {
                    warn!("the cluster is unreachable, retrying: {text}");
                    RETRY_AFTER
                }
                _ => {
                    sleep(RETRY_AFTER).await;
                    continue;
                }
            };
            complaint = Some((text, Instant::now()));
            sleep(pause).await;
        }
    }

    async fn ask_cluster(&self) -> Result<(), ClusterError> {
        let metadata = self.directory.ask().await?;
        let brokers = (metadata.brokers.iter()).filter_map(|broker| {
            Some((broker.node_id.0, broker.host.as_str(), broker.port.try_into().ok()?))
        });
        self.directory.set_members(metadata.brokers.iter().map(|broker| broker.node_id.0).collect());
        self.learn(cluster_id(&metadata), brokers.collect()).await;
        Ok(())
    }
}
