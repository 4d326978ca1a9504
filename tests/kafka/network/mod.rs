//! Producers do not notice the proxy. These tests count requests and round trips; `scripts/bench delay` has times.

mod acks_0;
mod in_flight;
mod offsets;
mod short_of_replicas;
mod slow_producers;

use crate::support::admin::Topic;
use crate::support::cluster::{Cluster, RELAYED};
use crate::support::network::Network;
use crate::support::proxy::Proxy;
use crate::support::raw::Connection;
use crate::support::topics;

/// A proxy with a network of its own between it and the shared cluster, whose relay can set traps too.
struct Stage {
    cluster: &'static Cluster,
    topic: Topic,
    proxy: Proxy,
    network: Network,
}

impl Stage {
    fn new(args: &[&str], settings: &str) -> Self {
        let cluster = Cluster::shared();
        let (topic, network) = (cluster.topic("network", 1), Network::to(&cluster.bootstrap_of(RELAYED)));
        let proxy = Proxy::to(&network.bootstrap()).args(&["--topic", &topic.name]).args(args);
        Self { proxy: proxy.config(settings).started(), cluster, topic, network }
    }

    /// A connection that has written the key "first", and so is past what the proxy asks only once.
    fn producer(&self) -> Connection {
        let mut producer = self.proxy.connect(&self.topic, 0);
        topics::write(&mut producer, &self.topic, &["first"]);
        producer
    }

    /// The keys in the log behind "first".
    fn later_keys(&self) -> Vec<String> {
        self.cluster.keys(&self.topic).split_off(1)
    }
}
