//! Nine producers write while the proxy and the brokers are killed, paused and cut off. Then the
//! log is checked against what each producer was told.

mod changelog;
mod checker;
mod faults;
mod history;
mod replicas;
mod rules;
mod schedule;
mod watch;
mod workload;

use std::sync::atomic::AtomicBool;
use std::time::Instant;

use fastrand::Rng;

use self::checker::{Checker, Excuse, Findings};
use self::faults::{Brokers, OneProxy, Victim};
use self::history::{Effect, History, Kind, Timeline, Unsure};
use self::schedule::Schedule;
use self::watch::Watch;
use self::workload::Workload;
use crate::support::RaiseOnDrop;
use crate::support::cluster::Cluster;
use crate::support::driver::Client;

/// What stands between the producers and the brokers.
trait Front: Victim {
    fn bootstrap(&self) -> String;
    fn admins(&self) -> Vec<String>;
    fn unsure(&self) -> Unsure;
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
    /// one: its duplicates must be counted, and only a record that is in the log twice may come late.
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

#[test]
fn one_proxy() {
    let cluster = Cluster::with_nodes(3).quick_failover().start();
    let (_, findings) = run(&cluster, &mut OneProxy::start(&cluster), &Settings::read(16, 180_000));
    let total = findings.iter().fold(Findings::default(), Findings::add);
    for excuse in [Excuse::Expired, Excuse::Evicted, Excuse::FloorInLog, Excuse::ReplayBeganOutsideWindow] {
        assert!(total.excuses.contains_key(&excuse), "the run never came to {excuse:?}");
    }
}

fn run(cluster: &Cluster, front: &mut dyn Front, settings: &Settings) -> (Vec<History>, Vec<Findings>) {
    println!("{settings:?}");
    let (start, mut rng) = (Instant::now(), Rng::with_seed(settings.seed));
    let workload = Workload::new(cluster, front.bootstrap(), start);
    let watch = Watch::new(start, front.admins());
    let (stop, stopped) = (AtomicBool::new(false), AtomicBool::new(false));
    cluster.relay.note_write_errors();
    let schedule = Schedule::new(settings, &workload, &watch);

    let mut histories: Vec<History> = std::thread::scope(|scope| {
        let (workload, watch, stop) = (&workload, &watch, &stop);
        // The last rounds can evict too, so the watch outlasts them.
        let (_watch_stopper, stopper) = (RaiseOnDrop(&stopped), RaiseOnDrop(stop));
        scope.spawn(|| watch.poll(&stopped));
        let mut producers = Vec::new();
        watch.during("first warming", Effect::Window, || {
            let roles = Kind::ALL.into_iter().flat_map(|kind| Client::MAIN.map(|client| (kind, client)));
            for (index, (kind, client)) in roles.enumerate() {
                let rng = rng.fork();
                producers.push(scope.spawn(move || workload.produce(index, kind, client, rng, stop)));
            }
            workload.send_briskly(2_000);
        });

        let mut brokers = Brokers { cluster, topics: &workload.topics };
        let (front_rng, broker_rng) = (rng.fork(), rng.fork());
        std::thread::scope(|scope| {
            if settings.breaks_brokers {
                scope.spawn(|| schedule.torment(&mut brokers, broker_rng));
            }
            schedule.torment(front, front_rng);
        });
        schedule.finish(front);
        drop(stopper);
        producers.into_iter().map(|producer| producer.join().unwrap()).collect()
    });

    for history in
        histories.iter_mut().filter(|history| settings.loses_state && history.kind == Kind::Idempotent)
    {
        history.kind = Kind::Plain;
    }
    let tally = schedule.into_tally();
    println!("{} faults in {} s: {tally:?}", tally.values().sum::<u64>(), start.elapsed().as_secs());
    let timeline = watch.into_timeline(cluster.relay.take_write_errors());
    let findings = judge(cluster, &workload, &histories, &timeline, &front.unsure());
    (histories, findings)
}

fn judge(
    cluster: &Cluster,
    workload: &Workload,
    histories: &[History],
    timeline: &Timeline,
    unsure: &Unsure,
) -> Vec<Findings> {
    println!("{} records sent", workload.sent());
    for history in histories {
        let slowest =
            history.sends.iter().map(|send| (send.round.to - send.round.from, send.round.from)).max();
        let (pause, from) = slowest.unwrap_or_default();
        let (name, records, errors) = (&history.name, history.sends.len(), &history.errors);
        println!(
            "{name}: {records} records, the slowest round {pause:.1?} from {from:.1?}, errors {errors:?}"
        );
    }
    let mut all = Vec::new();
    for (topic, rule) in workload.rules.iter().enumerate() {
        let reasons = unsure.get(&rule.topic).cloned().unwrap_or_default();
        let checker = Checker { rule, topic, histories, timeline };
        let findings = checker.check(&workload.read(cluster, topic), &reasons);
        println!("{}: {findings}\n  unsure {reasons:?}", rule.topic);
        all.push(findings);
    }
    let total = all.iter().fold(Findings::default(), Findings::add);
    println!("all topics: {total}");
    assert!(total.violations.is_empty(), "a promise was broken");
    assert!(
        total.required_drops_at_the_end > 0,
        "every duplicate had an excuse, so the run proves too little"
    );
    for history in histories.iter().filter(|history| history.kind != Kind::Transactional) {
        // franz-go fails its records if a connection's first request goes unanswered, by a broker too.
        let mut errors = history.errors.keys().filter(|error| !error.contains("is SASL missing?"));
        assert_eq!(errors.next(), None, "{} saw an error", history.name);
    }
    all
}
