//! How long idempotent producers pause at each thing that happens to the store. It asserts no time.

use std::collections::BTreeSet;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::fleet::start;
use crate::support::RaiseOnDrop;
use crate::support::cluster::Cluster;
use crate::support::driver::{Client, Driver, Options};
use crate::support::process::{self, Signal};
use crate::support::valkey::Servers;

/// Longer than half of a request's timeout, for which a batch may wait.
const WATCHED_FOR: Duration = Duration::from_secs(20);
const ROUND: usize = 50;

type Event = (&'static str, fn(&mut Servers));

const EVENTS: [Event; 7] = [
    ("Nothing", |_| {}),
    ("A backup", |servers| {
        let (port, file) = (servers.port(0).to_string(), process::scratch("backup").join("rdb"));
        process::run(process::command("redis-cli").args(["-p", &port, "--rdb"]).arg(file));
    }),
    ("It freezes", |servers| servers.process(0).signal(Signal::STOP)),
    ("It thaws", |servers| servers.process(0).signal(Signal::CONT)),
    ("It restarts from a snapshot, as in a failover", |servers| {
        servers.call::<()>(0, &["SAVE"]);
        servers.process(0).kill();
        servers.boot(0);
    }),
    ("It is killed", |servers| servers.process(0).kill()),
    ("It returns", |servers| servers.boot(0)),
];

#[test]
#[ignore = "a benchmark: see docs/scaling.md"]
fn of_idempotent_producers() {
    let (topic, mut servers, fleet) = start(3, "");
    let (stop, longest) = (AtomicBool::new(false), Mutex::new([Duration::ZERO; Client::MAIN.len()]));
    let produce = |index: usize| {
        let mut driver = Driver::producer(Client::MAIN[index], &fleet.bootstrap(), &Options::idempotent());
        let mut sent = Vec::new();
        while !stop.load(SeqCst) {
            let keys =
                Vec::from_iter((sent.len()..sent.len() + ROUND).map(|number| format!("{index}-{number}")));
            let started = Instant::now();
            driver.produce(&topic, keys.iter().chain(&keys[..ROUND / 10]).cloned());
            let slowest = &mut longest.lock()[index];
            *slowest = started.elapsed().max(*slowest);
            sent.extend(keys);
        }
        sent
    };
    let sent: BTreeSet<_> = std::thread::scope(|scope| {
        let producers = [0, 1, 2].map(|index| scope.spawn(move || produce(index)));
        let stopper = RaiseOnDrop(&stop);
        println!("\n| The store | The slowest round of {:?} |", Client::MAIN);
        for (name, happen) in EVENTS {
            happen(&mut servers);
            std::thread::sleep(WATCHED_FOR);
            println!("| {name} | {:.1?} |", std::mem::take(&mut *longest.lock()));
        }
        drop(stopper);
        producers.into_iter().flat_map(|producer| producer.join().unwrap()).collect()
    });
    assert!(BTreeSet::from_iter(Cluster::shared().keys(&topic)) == sent, "a key is lost");
}
