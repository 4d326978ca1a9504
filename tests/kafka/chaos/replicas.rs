//! Three replicas behind HAProxy, and the store that they share.

use std::thread::sleep;
use std::time::Duration;

use fastrand::Rng;

use super::faults::{Named, Victim, add_unsure};
use super::history::{Effect, Kind, Unsure};
use super::rules::Rule;
use super::{Front, Settings, run};
use crate::support::cluster::Cluster;
use crate::support::fleet::Fleet;
use crate::support::process::Signal;
use crate::support::proxy::Proxy;
use crate::support::valkey::{self, Form, Servers};
use crate::support::wait_until;

const STOP_REPLICA: Named = ("stop replica", Effect::Process);
const FAULTS: &[Named] = &[
    ("kill replica", Effect::Process),
    ("pause replica", Effect::Window),
    STOP_REPLICA,
    ("kill store", Effect::Window),
    ("restart store from a snapshot", Effect::Window),
    ("flush store", Effect::Window),
    ("depose store", Effect::Window),
    ("pause store", Effect::Window),
];

#[test]
#[ignore = "takes minutes and needs a quiet machine: run it with scripts/chaos"]
fn on_sentinel() {
    chaos(Servers::start(Form::Sentinel, valkey::redis(), ""));
}

#[test]
#[ignore = "takes minutes and needs a quiet machine: run it with scripts/chaos"]
fn on_cluster() {
    chaos(Servers::start(Form::Cluster, valkey::newest(), ""));
}

fn chaos(servers: Servers) {
    let cluster = Cluster::with_nodes(1).start();
    let settings = Settings { breaks_brokers: false, loses_state: true, ..Settings::read(8, 50_000) };
    run(&cluster, &mut Replicas::start(&cluster, servers, FAULTS), &settings);
}

/// No application sees an error, and no duplicate is added.
#[test]
#[ignore = "takes minutes and needs a quiet machine: run it with scripts/chaos"]
fn rolling_restart() {
    let cluster = Cluster::with_nodes(1).start();
    let mut replicas = Replicas::start(&cluster, Servers::single(), &[STOP_REPLICA]);
    let settings = Settings { breaks_brokers: false, ..Settings::read(6, 50_000) };
    let (histories, findings) = run(&cluster, &mut replicas, &settings);
    assert!(histories.iter().all(|history| history.errors.is_empty()));
    let duplicated = [Kind::Plain, Kind::Idempotent].map(|kind| findings[kind as usize].duplicated);
    assert_eq!(duplicated, [0, 0]);
    // Racing transactions and floors let twins pass with one proxy too, and new topics are warmed.
    let mut unsure = replicas.unsure();
    unsure.retain(|topic, reasons| {
        reasons
            .retain(|reason, _| !["open_transaction", "below_floor", "warming"].contains(&reason.as_str()));
        // So does the floor of an aborted write, which has no offset.
        let has_transactions = !["race-plain", "race-idempotent"].contains(&topic.as_str());
        reasons.retain(|reason, _| !(has_transactions && reason == "in_doubt"));
        !reasons.is_empty()
    });
    assert_eq!(unsure, Unsure::new());
}

struct Replicas {
    fleet: Fleet,
    servers: Servers,
    faults: &'static [Named],
    turn: usize,
    /// From the lives that have ended.
    unsure: Unsure,
}

impl Replicas {
    fn start(cluster: &Cluster, servers: Servers, faults: &'static [Named]) -> Self {
        let fleet = Fleet::start(&cluster.bootstrap(), &servers.url(), &Rule::config(&Rule::all()));
        Self { fleet, servers, faults, turn: 0, unsure: Unsure::new() }
    }

    fn next_replica(&mut self) -> usize {
        self.turn += 1;
        self.turn % self.fleet.replicas.len()
    }

    fn restart(&mut self, stop: impl FnOnce(&mut Proxy)) {
        let next = self.next_replica();
        let replica = &mut self.fleet.replicas[next];
        add_unsure(&mut self.unsure, replica);
        stop(replica);
        replica.spawn();
        replica.wait_for_route("/livez");
    }

    fn break_store(&mut self, fault: &str, rng: &mut Rng) {
        let servers = &mut self.servers;
        servers.wait_until_whole();
        let primary = rng.choice(servers.primaries()).unwrap();
        match fault {
            "kill store" => {
                servers.process(primary).kill();
                servers.wait_for_successor(primary);
                servers.boot(primary);
            }
            "restart store from a snapshot" => {
                servers.call::<()>(primary, &["SAVE"]);
                sleep(Duration::from_millis(rng.u64(200..2_000)));
                servers.process(primary).kill();
                servers.boot(primary);
            }
            "flush store" => _ = servers.try_call::<()>(primary, &["FLUSHALL"]),
            "depose store" => servers.fail_over(primary),
            "pause store" => {
                servers.process(primary).signal(Signal::STOP);
                sleep(Duration::from_millis(rng.u64(500..6_000)));
                servers.process(primary).signal(Signal::CONT);
            }
            _ => unreachable!("{fault}"),
        }
    }
}

impl Victim for Replicas {
    fn faults(&self) -> Vec<Named> {
        self.faults.into()
    }

    fn inject(&mut self, fault: &str, rng: &mut Rng) {
        match fault {
            "kill replica" => self.restart(Proxy::kill),
            "stop replica" => self.restart(|replica| assert!(replica.terminate().success())),
            "pause replica" => {
                let next = self.next_replica();
                self.fleet.replicas[next].signal(Signal::STOP);
                // As often as not, for longer than its lease.
                sleep(Duration::from_millis(rng.u64(200..7_000)));
                self.fleet.replicas[next].signal(Signal::CONT);
            }
            _ => self.break_store(fault, rng),
        }
        // Idempotent producers give up if the store is never there, and nothing would be dropped.
        sleep(Duration::from_millis(500));
        for replica in &self.fleet.replicas {
            wait_until("the store", || replica.metrics().sum("kdedup_store_healthy", &[]) == 1.0);
        }
    }

    fn recover(&mut self, rng: &mut Rng) {
        sleep(Duration::from_millis(rng.u64(0..2_000)));
        self.servers.wait_until_whole();
    }
}

impl Front for Replicas {
    fn bootstrap(&self) -> String {
        self.fleet.bootstrap()
    }

    fn admins(&self) -> Vec<String> {
        self.fleet.replicas.iter().map(Proxy::admin).collect()
    }

    fn unsure(&self) -> Unsure {
        let mut unsure = self.unsure.clone();
        self.fleet.replicas.iter().for_each(|replica| add_unsure(&mut unsure, replica));
        unsure
    }
}
