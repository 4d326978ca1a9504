//! Nine producers write while the proxy and the brokers are killed, paused and cut off. Then the
//! log is checked against what each producer was told.

mod checker;
mod faults;
mod replicas;
mod workload;

use std::collections::BTreeMap;
use std::sync::atomic::AtomicBool;
use std::time::Instant;

use fastrand::Rng;
use parking_lot::Mutex;

use self::checker::{Findings, History, Kind};
use self::faults::{Brokers, OneProxy, Victim};
use self::workload::Workload;
use crate::support::cluster::Cluster;
use crate::support::driver::Client;
use crate::support::{RaiseOnDrop, wait_until};

/// What stands between the producers and the brokers.
trait Front: Victim {
    fn bootstrap(&self) -> String;

    /// `kdedup_unsure_total` by topic and reason, summed over every process that has run.
    fn unsure(&self) -> BTreeMap<(String, String), u64>;
}

#[derive(Debug)]
struct Settings {
    faults: u64,
    records: u64,
    seed: u64,
    /// A machine too slow for the records in this time still gets all of the faults.
    seconds: u64,
    breaks_brokers: bool,
    /// An idempotent producer's retry is then decided afresh, as a plain one's is. So it is judged as
    /// one: its duplicates must be counted, and only a key that is in the log twice may come late.
    loses_state: bool,
}

impl Settings {
    /// The counts are for when no variable sets them.
    fn read(faults: u64, records: u64) -> Self {
        let setting = |name, default| std::env::var(name).map_or(default, |text| text.parse().expect(name));
        Self {
            faults: setting("KDEDUP_CHAOS_FAULTS", faults),
            records: setting("KDEDUP_CHAOS_RECORDS", records),
            seed: setting("KDEDUP_CHAOS_SEED", 1),
            seconds: setting("KDEDUP_CHAOS_SECONDS", 3_600),
            breaks_brokers: true,
            loses_state: false,
        }
    }
}

/// The faults so far, by name.
type Tally = Mutex<BTreeMap<&'static str, u64>>;

#[test]
fn one_proxy() {
    let cluster = Cluster::with_nodes(3).quick_failover().start();
    run(&cluster, &mut OneProxy::start(&cluster), &Settings::read(16, 200_000));
}

fn run(cluster: &Cluster, front: &mut dyn Front, settings: &Settings) -> (Vec<History>, Vec<Findings>) {
    println!("{settings:?}");
    let (start, mut rng) = (Instant::now(), Rng::with_seed(settings.seed));
    let workload = Workload::new(cluster, front.bootstrap());
    let (tally, stop) = (Tally::default(), AtomicBool::new(false));

    let mut histories: Vec<History> = std::thread::scope(|scope| {
        let stopper = RaiseOnDrop(&stop);
        let (workload, stop) = (&workload, &stop);
        let roles = Kind::ALL.into_iter().flat_map(|kind| Client::MAIN.map(|client| (kind, client)));
        let producers = roles.enumerate().map(|(index, (kind, client))| {
            let rng = rng.fork();
            scope.spawn(move || workload.produce(index, kind, client, rng, stop))
        });
        let producers: Vec<_> = producers.collect();
        workload.wait_for_each(producers.len());

        let mut brokers = Brokers { cluster, topics: &workload.topics };
        let (front_rng, broker_rng) = (rng.fork(), rng.fork());
        std::thread::scope(|scope| {
            if settings.breaks_brokers {
                scope.spawn(|| torment(&mut brokers, broker_rng, settings, workload, &tally));
            }
            torment(front, front_rng, settings, workload, &tally);
        });
        workload.wait_for_each(producers.len());
        drop(stopper);
        producers.into_iter().map(|producer| producer.join().unwrap()).collect()
    });

    for history in
        histories.iter_mut().filter(|history| settings.loses_state && history.kind == Kind::Idempotent)
    {
        history.kind = Kind::Plain;
    }
    let tally = tally.into_inner();
    println!("{} faults in {} s: {tally:?}", tally.values().sum::<u64>(), start.elapsed().as_secs());
    let findings = judge(cluster, &workload, &histories, &front.unsure());
    (histories, findings)
}

/// Injects faults in shuffled rounds of every kind, with records flowing between any two.
fn torment(victim: &mut dyn Victim, mut rng: Rng, settings: &Settings, workload: &Workload, tally: &Tally) {
    let (start, mut done) = (Instant::now(), 0);
    let is_late = |faults: u64| start.elapsed().as_secs() * settings.faults >= settings.seconds * faults;
    loop {
        let mut round = victim.faults();
        rng.shuffle(&mut round);
        for (kinds, fault) in round.iter().map(|&fault| (round.len(), fault)) {
            let total: u64 = tally.lock().values().sum();
            let sent = workload.sent();
            if done >= kinds
                && total >= settings.faults
                && (sent >= settings.records || is_late(settings.faults))
            {
                return;
            }
            let due = settings.records * total.min(settings.faults) / settings.faults;
            workload.hurry_to(due);
            wait_until("the producers to go on", || {
                workload.sent() > sent && (workload.sent() >= due || is_late(total))
            });
            println!("fault {} after {} records: {fault}", total + 1, workload.sent());
            victim.inject(fault, &mut rng);
            *tally.lock().entry(fault).or_default() += 1;
            done += 1;
        }
    }
}

fn judge(
    cluster: &Cluster,
    workload: &Workload,
    histories: &[History],
    unsure: &BTreeMap<(String, String), u64>,
) -> Vec<Findings> {
    println!("{} records sent", workload.sent());
    for history in histories {
        println!("{}: {} records, errors {:?}", history.name, history.sends.len(), history.errors);
    }
    let findings: Vec<Findings> = (0..workload.topics.len())
        .map(|topic| checker::check(histories, topic, &workload.read(cluster, topic)))
        .collect();
    let mut uncounted = 0;
    for (topic, findings) in workload.topics.iter().zip(&findings) {
        let reasons = unsure.iter().filter(|((name, _), count)| *name == topic.name && **count > 0);
        let reasons: BTreeMap<_, _> = reasons.map(|((_, reason), &count)| (reason, count)).collect();
        println!("{}: {findings}; unsure {reasons:?}", topic.name);
        uncounted += findings.duplicated.saturating_sub(reasons.values().sum());
    }
    assert!(findings.iter().all(|findings| findings.violations.is_empty()), "a promise was broken");
    assert_eq!(uncounted, 0, "duplicates passed that no counter covers");
    for history in histories.iter().filter(|history| history.kind != Kind::Transactional) {
        // franz-go fails its records if a connection's first request goes unanswered, by a broker too.
        let mut errors = history.errors.keys().filter(|error| !error.contains("is SASL missing?"));
        assert_eq!(errors.next(), None, "{} saw an error", history.name);
    }
    findings
}
