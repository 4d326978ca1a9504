//! Three replicas behind a load balancer, between real clients and real Kafka.

use std::sync::Barrier;

use crate::support::admin::Topic;
use crate::support::cluster::Cluster;
use crate::support::driver::{Client, Driver, Message, Options};
use crate::support::fleet::Fleet;
use crate::support::process::Signal;
use crate::support::raw::Batch;
use crate::support::valkey::Servers;
use crate::support::{assert_same_keys, numbered, unique, wait_until};

pub const NOT_ENOUGH_REPLICAS: i16 = 19;

pub fn rule(topic: &Topic) -> String {
    format!("[[rule]]\ntopics = [{:?}]\nwindow = \"1h\"\n", topic.name)
}

pub fn start(partitions: i32, settings: &str) -> (Topic, Servers, Fleet) {
    let (topic, servers) = (Cluster::shared().topic("fleet", partitions), Servers::single());
    let fleet = Fleet::start(
        &Cluster::shared().bootstrap(),
        &servers.url(),
        &format!("{settings}\n{}", rule(&topic)),
    );
    fleet.wait_until_warm(&topic);
    (topic, servers, fleet)
}

pub fn produce(fleet: &Fleet, replica: usize, topic: &Topic, batch: &Batch) -> i16 {
    fleet.connect(replica).produce(topic, 0, batch).error_code
}

#[test]
fn racing_producers_leave_one_copy_of_each_key() {
    const ROUND: usize = 1500;
    let (topic, _servers, fleet) = start(3, "");
    let open = |options: &dyn Fn() -> Options| {
        Client::MAIN.map(|client| Driver::producer(client, &fleet.bootstrap(), &options()))
    };
    let mut idempotent = open(&Options::idempotent);
    let mut transactional = open(&|| Options::transactional(&unique("id")));
    let send = |driver: &mut Driver, keys: std::ops::Range<usize>| {
        for key in numbered(keys) {
            driver.send(&topic, &Message::new(key, "value").partition(fastrand::i32(0..topic.partitions)));
        }
    };
    let transact = |driver: &mut Driver, keys, end: fn(&mut Driver) -> Result<(), String>| {
        driver.begin().unwrap();
        send(driver, keys);
        driver.deliver();
        end(driver).unwrap();
    };
    // A twin in another open transaction justifies no drop. So the transactions take turns at new
    // keys, and race with everybody on those that are settled.
    for first in (0..6 * ROUND).step_by(2 * ROUND) {
        transact(&mut transactional[first / ROUND / 2], first..first + 2 * ROUND, Driver::abort);
        for (driver, share) in transactional.iter_mut().zip(1..) {
            transact(driver, first..first + share * ROUND / 3, Driver::commit);
        }
        let start = Barrier::new(6);
        std::thread::scope(|scope| {
            for driver in &mut idempotent {
                scope.spawn(|| {
                    send(driver, first..first + 2 * ROUND);
                    start.wait();
                    driver.deliver();
                });
            }
            for driver in &mut transactional {
                scope.spawn(|| {
                    start.wait();
                    transact(driver, first..first + ROUND, Driver::commit);
                });
            }
        });
    }
    assert_same_keys(Cluster::shared().keys(&topic), numbered(0..6 * ROUND));
    assert!(fleet.replicas.iter().all(|replica| replica.records(&topic, "dropped") > 0));
}

#[test]
fn a_producer_may_go_on_at_any_replica_and_every_replica_reports_and_forgets_for_all() {
    let (topic, _servers, fleet) = start(1, "");
    let producer = fleet.connect(0).init_producer();
    let batches = [(["a", "a"], 0), (["b", "a"], 2), (["b", "a"], 2), (["c", "b"], 4)];
    for ((keys, sequence), replica) in batches.into_iter().zip([1, 2, 0, 1]) {
        assert_eq!(produce(&fleet, replica, &topic, &Batch::keys(keys).numbered(producer, sequence)), 0);
    }
    assert_eq!(Cluster::shared().keys(&topic), ["a", "b", "c"]);

    let asked = &fleet.replicas[0];
    let status = asked.cli(&["status", "--json", "--admin", &asked.admin()]);
    let status: serde_json::Value = serde_json::from_slice(&status.stdout).unwrap();
    assert_eq!(status["replicas"].as_array().unwrap().len(), 3);
    assert_eq!(status["shifted_producers"][0]["producer_id"], producer.producer_id);
    assert_eq!(status["topics"][0]["window_keys"], 3);

    assert!(asked.cli(&["forget", "--topic", &topic.name, "--admin", &asked.admin()]).status.success());
    for (replica, keys) in [(2, ["a", "b"]), (1, ["b", "c"])] {
        assert_eq!(produce(&fleet, replica, &topic, &Batch::keys(keys)), 0);
    }
    assert_eq!(Cluster::shared().keys(&topic), ["a", "b", "c"].repeat(2));
}

#[test]
fn with_refuse_producers_retry_until_the_store_is_back() {
    let (topic, mut servers, fleet) = start(1, "[state]\non_outage = \"refuse\"");
    assert_eq!(produce(&fleet, 0, &topic, &Batch::keys(["a"])), 0);
    servers.process(0).signal(Signal::STOP);
    assert_eq!(produce(&fleet, 1, &topic, &Batch::keys(["a", "b"])), NOT_ENOUGH_REPLICAS);
    servers.process(0).signal(Signal::CONT);
    wait_until("the store", || produce(&fleet, 1, &topic, &Batch::keys(["a", "b"])) == 0);
    assert_eq!(Cluster::shared().keys(&topic), ["a", "b"]);
}

#[test]
fn rules_change_once_every_replica_has_them() {
    let cluster = Cluster::shared();
    let added = cluster.topic("added", 1);
    let (topic, _servers, mut fleet) = start(1, "");
    fleet.replicas.iter().for_each(|replica| replica.write_config(&(rule(&topic) + &rule(&added))));

    let first = &mut fleet.replicas[0];
    assert!(first.terminate().success());
    let check: Vec<_> = ["check"].into_iter().chain(first.args.iter().map(String::as_str)).collect();
    let check = first.cli(&check);
    assert!(
        check.status.code() == Some(1) && String::from_utf8_lossy(&check.stderr).contains("rules disagree")
    );
    first.spawn();
    assert_eq!(first.process().wait().code(), Some(1));
    assert!(first.log().contains("--change-rules"));
    first.args.push("--change-rules".into());
    first.start();
    fleet.replicas[1].signal(Signal::HUP);
    fleet.replicas[1].wait_for_log("reloaded");
    fleet.replicas[2].wait_for_log("the old ones stay in force");
    assert_eq!(produce(&fleet, 0, &added, &Batch::keys(["a", "a"])), 0);

    fleet.replicas[2].signal(Signal::HUP);
    fleet.replicas.iter().for_each(|replica| replica.wait_for_log("the new rules are in force"));
    fleet.wait_until_warm(&added);
    for replica in 0..3 {
        assert_eq!(produce(&fleet, replica, &added, &Batch::keys(["a", "b"])), 0);
    }
    assert_eq!(cluster.keys(&added), ["a", "a", "b"]);
}
