//! What one producer sends, the way that it takes to the brokers, and the check of the log afterwards.

use std::collections::HashMap;
use std::time::Duration;

use crate::support::admin::Topic;
use crate::support::cluster::Cluster;
use crate::support::log::Isolation;
use crate::support::network::Network;
use crate::support::proxy::Proxy;
use crate::support::{topics, unique};

/// A delaying network before the brokers, with or without kdedup on the producer's side of it.
pub struct Way {
    proxy: Option<Proxy>,
    pub network: Network,
}

impl Way {
    /// `rules` are the proxy's `[[rule]]` tables. Without them there is no proxy.
    pub fn new(cluster: &Cluster, round_trip: Duration, rules: Option<String>) -> Self {
        let network = Network::delayed(&cluster.bootstrap(), round_trip);
        Self { proxy: rules.map(|rules| Proxy::to(&network.bootstrap()).config(&rules).started()), network }
    }

    pub fn bootstrap(&self) -> String {
        self.proxy.as_ref().map_or_else(|| self.network.bootstrap(), Proxy::bootstrap)
    }
}

/// Numbered records for some topics. Record N has the key `NAME/N`, and goes to the topic `N % topics`.
#[derive(Clone)]
pub struct Lane {
    pub name: String,
    pub prefix: String,
    pub topics: Vec<Topic>,
    /// Whether its way leads through kdedup.
    pub is_proxied: bool,
    /// How often each number has been sent.
    copies: Vec<usize>,
    random: fastrand::Rng,
}

impl Lane {
    pub fn new(cluster: &Cluster, topics: usize, is_proxied: bool) -> Self {
        let prefix = unique("delay");
        let names: Vec<_> = (0..topics).map(|index| format!("{prefix}-{index}")).collect();
        Self::on(topics::create(&cluster.bootstrap(), &names), prefix, is_proxied)
    }

    pub fn on(topics: Vec<Topic>, prefix: String, is_proxied: bool) -> Self {
        Self {
            name: unique("lane"),
            prefix,
            topics,
            is_proxied,
            copies: vec![],
            random: fastrand::Rng::with_seed(1),
        }
    }

    /// Other keys for the same topics.
    pub fn sibling(&self) -> Self {
        Self::on(self.topics.clone(), self.prefix.clone(), self.is_proxied)
    }

    pub fn rule(&self, identity: &str) -> Option<String> {
        let rule = format!("[[rule]]\ntopics = ['{}-*']\nidentity = '{identity}'\n", self.prefix);
        self.is_proxied.then_some(rule)
    }

    /// The numbers of the next records. With `duplicates`, every tenth repeats any earlier one.
    pub fn plan(&mut self, count: usize, duplicates: bool) -> Vec<usize> {
        let next = |index| {
            let number = if duplicates && index % 10 == 5 {
                self.random.usize(..self.copies.len())
            } else {
                self.copies.push(0);
                self.copies.len() - 1
            };
            self.copies[number] += 1;
            number
        };
        (0..count).map(next).collect()
    }

    /// The records that the log has once all that was planned is written.
    pub fn expected_records(&self) -> usize {
        if self.is_proxied { self.copies.len() } else { self.copies.iter().sum() }
    }
}

/// Reads the log straight from the brokers, and deletes the topics, which all of `lanes` share.
/// It must have every key: once through kdedup, and otherwise as often as it was sent.
pub fn check(cluster: &Cluster, lanes: &[Lane]) {
    let topics = &lanes[0].topics;
    let mut found: HashMap<_, _> =
        lanes.iter().map(|lane| (&*lane.name, vec![0; lane.copies.len()])).collect();
    for (index, topic) in topics.iter().enumerate() {
        cluster.read(topic, Isolation::Committed, |record| {
            let (name, number) = record.key().split_once('/').unwrap();
            let number: usize = number.parse().unwrap();
            assert_eq!(number % topics.len(), index);
            found.get_mut(name).unwrap()[number] += 1;
        });
    }
    for lane in lanes {
        let expected = lane.copies.iter().map(|&sent| if lane.is_proxied { 1 } else { sent });
        let wrong =
            expected.zip(&found[&*lane.name]).enumerate().find(|(_, (expected, found))| expected != *found);
        assert_eq!(wrong, None, "a number of {} with its expected and actual copies", lane.name);
    }
    topics::delete(&cluster.bootstrap(), topics);
}
