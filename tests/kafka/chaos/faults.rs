//! What can go wrong. Each fault is healed before `inject` returns.

use std::collections::BTreeMap;
use std::thread::sleep;
use std::time::Duration;

use fastrand::Rng;
use kafka_protocol::messages::ApiKey;

use super::Front;
use crate::support::admin::Topic;
use crate::support::cluster::{Cluster, RELAYED};
use crate::support::process::Signal;
use crate::support::proxy::Proxy;
use crate::support::relay::Fault;

pub trait Victim {
    fn faults(&self) -> Vec<&'static str>;
    fn inject(&mut self, fault: &str, rng: &mut Rng);
}

/// One broker at a time, so that Kafka itself loses nothing.
pub struct Brokers<'a> {
    pub cluster: &'a Cluster,
    pub topics: &'a [Topic],
}

impl Victim for Brokers<'_> {
    fn faults(&self) -> Vec<&'static str> {
        vec!["kill broker", "pause broker", "move leaders"]
    }

    fn inject(&mut self, fault: &str, rng: &mut Rng) {
        let (cluster, node) = (self.cluster, rng.i32(self.cluster.node_ids()));
        // Some outages end before the controller notices, and some after.
        let outage = Duration::from_millis(rng.u64(500..5_000));
        match fault {
            "kill broker" => {
                cluster.kill(node);
                sleep(outage);
                cluster.boot(node);
            }
            "pause broker" => {
                cluster.pause(node);
                sleep(outage);
                cluster.resume(node);
            }
            "move leaders" => {
                for topic in self.topics {
                    cluster.move_leader(topic, rng.i32(0..topic.partitions));
                }
            }
            _ => unreachable!("{fault}"),
        }
        self.topics.iter().for_each(|topic| cluster.wait_for_in_sync(topic, 3));
    }
}

pub struct OneProxy<'a> {
    cluster: &'a Cluster,
    proxy: Proxy,
    /// From the lives that have ended.
    unsure: BTreeMap<(String, String), u64>,
}

impl<'a> OneProxy<'a> {
    pub fn start(cluster: &'a Cluster) -> Self {
        let proxy = Proxy::to(&cluster.bootstrap_of(RELAYED)).args(&["--topic", "*", "--window", "1d"]);
        Self { cluster, proxy: proxy.behind_relay().started(), unsure: BTreeMap::new() }
    }

    fn restart(&mut self, stop: impl FnOnce(&mut Proxy)) {
        // What is counted between this reading and the end is missed, which only makes the check stricter.
        self.unsure = self.unsure();
        stop(&mut self.proxy);
        self.proxy.spawn();
        self.proxy.wait_for_route("/livez");
    }
}

impl Victim for OneProxy<'_> {
    fn faults(&self) -> Vec<&'static str> {
        vec![
            "kill proxy",
            "kill proxy",
            "pause proxy",
            "cut clients",
            "cut brokers",
            "lose response to client",
            "lose response from broker",
            "lose request to broker",
            "lose answer to commit",
        ]
    }

    fn inject(&mut self, fault: &str, rng: &mut Rng) {
        let (clients, brokers) = (&self.proxy.relay, &self.cluster.relay);
        match fault {
            "kill proxy" => self.restart(Proxy::kill),
            "pause proxy" => {
                self.proxy.signal(Signal::STOP);
                sleep(Duration::from_millis(rng.u64(200..3_000)));
                self.proxy.signal(Signal::CONT);
            }
            "cut clients" => _ = clients.cut(),
            "cut brokers" => _ = brokers.cut(),
            "lose response to client" => clients.trap(ApiKey::Produce, "", Fault::LoseResponse).wait(),
            "lose response from broker" => brokers.trap(ApiKey::Produce, "", Fault::LoseResponse).wait(),
            "lose request to broker" => brokers.trap(ApiKey::Produce, "", Fault::LoseRequest).wait(),
            "lose answer to commit" => brokers.trap(ApiKey::EndTxn, "", Fault::LoseResponse).wait(),
            _ => unreachable!("{fault}"),
        }
    }
}

impl Front for OneProxy<'_> {
    fn bootstrap(&self) -> String {
        self.proxy.bootstrap()
    }

    fn unsure(&self) -> BTreeMap<(String, String), u64> {
        let mut unsure = self.unsure.clone();
        add_unsure(&mut unsure, &self.proxy);
        unsure
    }
}

pub fn add_unsure(unsure: &mut BTreeMap<(String, String), u64>, proxy: &Proxy) {
    for sample in proxy.metrics().0.into_iter().filter(|sample| sample.name == "kdedup_unsure_total") {
        let series = (sample.labels["topic"].clone(), sample.labels["reason"].clone());
        *unsure.entry(series).or_default() += sample.value as u64;
    }
}
