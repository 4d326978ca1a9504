//! What can go wrong. Each fault is over when `inject` returns.

use std::thread::sleep;
use std::time::Duration;

use fastrand::Rng;
use kafka_protocol::messages::ApiKey;

use super::Front;
use super::history::{Effect, Unsure};
use super::rules::Rule;
use crate::support::admin::Topic;
use crate::support::cluster::{Cluster, RELAYED};
use crate::support::process::Signal;
use crate::support::proxy::Proxy;
use crate::support::relay::Fault;

pub type Named = (&'static str, Effect);

const LOWER_MEMORY: Named = ("restart proxy with 1 MiB", Effect::Process);

pub trait Victim {
    fn faults(&self) -> Vec<Named>;
    fn inject(&mut self, fault: &str, rng: &mut Rng);

    /// A fault that lasts, and so comes once, late in the run.
    fn lasting_fault(&self) -> Option<Named> {
        None
    }

    /// Waits until it can take the next fault. Producers are no longer disturbed meanwhile.
    fn recover(&mut self, _: &mut Rng) {}
}

/// Each can move a partition's leader.
pub const OF_BROKERS: [&str; 3] = ["kill broker", "pause broker", "move leaders"];

/// One broker at a time, so that Kafka itself loses nothing.
pub struct Brokers<'a> {
    pub cluster: &'a Cluster,
    pub topics: &'a [Topic],
}

impl Victim for Brokers<'_> {
    fn faults(&self) -> Vec<Named> {
        OF_BROKERS.map(|fault| (fault, Effect::Writes)).into()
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
                for topic in rng.choose_multiple(self.topics.iter(), 5) {
                    cluster.move_leader(topic, rng.i32(0..topic.partitions));
                }
            }
            _ => unreachable!("{fault}"),
        }
    }

    fn recover(&mut self, _: &mut Rng) {
        self.topics.iter().for_each(|topic| self.cluster.wait_for_in_sync(topic, 3));
    }
}

pub struct OneProxy<'a> {
    cluster: &'a Cluster,
    proxy: Proxy,
    /// From the lives that have ended.
    unsure: Unsure,
}

impl<'a> OneProxy<'a> {
    pub fn start(cluster: &'a Cluster) -> Self {
        let proxy = Proxy::to(&cluster.bootstrap_of(RELAYED)).config(&Rule::config(&Rule::all()));
        Self { cluster, proxy: proxy.behind_relay().started(), unsure: Unsure::new() }
    }

    fn restart(&mut self, stop: impl FnOnce(&mut Proxy)) {
        // What is counted between this reading and the end is missed, and the checker allows for that.
        self.unsure = self.unsure();
        stop(&mut self.proxy);
        self.proxy.spawn();
        self.proxy.wait_for_route("/livez");
    }
}

impl Victim for OneProxy<'_> {
    fn faults(&self) -> Vec<Named> {
        let of_writes = [
            "pause proxy",
            "cut clients",
            "cut brokers",
            "lose response to client",
            "lose response from broker",
            "lose request to broker",
            "lose answer to commit",
        ];
        let kills = [("kill proxy", Effect::Process); 2];
        of_writes.map(|fault| (fault, Effect::Writes)).into_iter().chain(kills).collect()
    }

    /// The limit is shared by all topics, so from the start it would leave no old twin in any.
    fn lasting_fault(&self) -> Option<Named> {
        Some(LOWER_MEMORY)
    }

    fn inject(&mut self, fault: &str, rng: &mut Rng) {
        let (clients, brokers) = (&self.proxy.relay, &self.cluster.relay);
        match fault {
            "kill proxy" => self.restart(Proxy::kill),
            _ if fault == LOWER_MEMORY.0 => {
                self.proxy.args.extend(["--memory".into(), "1MiB".into()]);
                self.restart(|proxy| assert!(proxy.terminate().success()));
            }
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

    fn admins(&self) -> Vec<String> {
        vec![self.proxy.admin()]
    }

    fn unsure(&self) -> Unsure {
        let mut unsure = self.unsure.clone();
        add_unsure(&mut unsure, &self.proxy);
        unsure
    }
}

pub fn add_unsure(unsure: &mut Unsure, proxy: &Proxy) {
    for sample in proxy.metrics().0.into_iter().filter(|sample| sample.name == "kdedup_unsure_total") {
        if sample.value > 0.0 {
            let reasons = unsure.entry(sample.labels["topic"].clone()).or_default();
            *reasons.entry(sample.labels["reason"].clone()).or_default() += sample.value as u64;
        }
    }
}
