//! Where each broker is. It learns from responses, so it needs no credentials.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};

use dashmap::DashMap;
use kafka_protocol::messages::{MetadataRequest, MetadataResponse};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tracing::info;

use super::connect::first_success;
use super::{Address, ClusterError, Dialer, Stream};

pub struct Directory {
    dialer: Arc<Dialer>,
    /// Brokers that have left stay, since they may come back.
    brokers: DashMap<i32, Address>,
    /// The brokers that the cluster last listed. A departed one's address may by now be a stranger's.
    members: Mutex<Vec<i32>>,
    changes: AtomicU64,
    turn: AtomicUsize,
    doubted: Notify,
}

impl Directory {
    pub fn new(dialer: Arc<Dialer>) -> Self {
        Self {
            dialer,
            brokers: DashMap::new(),
            members: Mutex::default(),
            changes: AtomicU64::new(0),
            turn: AtomicUsize::new(0),
            doubted: Notify::new(),
        }
    }

    pub fn dialer(&self) -> &Dialer {
        &self.dialer
    }

    pub fn learn(&self, node: i32, host: &str, port: u16) {
        if self.brokers.get(&node).is_some_and(|known| known.host == host && known.port == port) {
            return;
        }
        let address = Address::new(host, port);
        let former = self.brokers.insert(node, address.clone());
        self.changes.fetch_add(1, Ordering::Release);
        if let Some(former) = former.filter(|former| *former != address) {
            info!("broker {node} has moved from {former} to {address}");
        }
    }

    pub fn set_members(&self, nodes: Vec<i32>) {
        *self.members.lock() = nodes;
    }

    /// Rises whenever a broker joins or moves.
    pub fn changes(&self) -> u64 {
        self.changes.load(Ordering::Acquire)
    }

    pub fn address(&self, node: i32) -> Option<Address> {
        self.brokers.get(&node).map(|known| known.clone())
    }

    /// In the order of their ids.
    pub fn brokers(&self) -> Vec<(i32, Address)> {
        let mut brokers: Vec<_> =
            self.brokers.iter().map(|entry| (*entry.key(), entry.value().clone())).collect();
        brokers.sort();
        brokers
    }

    /// Dials this broker. With none, or one that is not known yet, any will do: the client then asks
    /// it for Metadata, from which the directory learns.
    pub async fn dial(&self, node: Option<i32>) -> Result<(Stream, Address), ClusterError> {
        let candidates = match node.and_then(|node| self.address(node)) {
            Some(address) => vec![address],
            None => self.entrances(),
        };
        let dial = |address| async move { Ok((self.dialer.dial(&address).await?, address)) };
        first_success(candidates, dial).await.map_err(|errors| {
            self.doubted.notify_one();
            ClusterError::most_telling(errors)
        })
    }

    /// Resolves when a dial has failed, so that the cluster is worth asking again.
    pub async fn doubted(&self) {
        self.doubted.notified().await;
    }

    /// Asks the cluster for its brokers, as the proxy itself.
    pub async fn ask(&self) -> Result<MetadataResponse, ClusterError> {
        let no_topics = &MetadataRequest::default().with_topics(Some(Vec::new()));
        let ask = |address| async move { self.dialer.connect(&address).await?.call(1..=13, no_topics).await };
        first_success(self.entrances(), ask).await.map_err(ClusterError::most_telling)
    }

    /// The bootstrap brokers, each first in turn, and then the other members.
    fn entrances(&self) -> Vec<Address> {
        let mut addresses = self.dialer.upstream().bootstrap.clone();
        let first = self.turn.fetch_add(1, Ordering::Relaxed) % addresses.len().max(1);
        addresses.rotate_left(first);
        let members = self.members.lock().clone();
        for address in members.into_iter().filter_map(|node| self.address(node)) {
            if !addresses.contains(&address) {
                addresses.push(address);
            }
        }
        addresses
    }
}
