//! The decisions and the embedded store without Kafka: a very large window, its restart, two threads.

use std::path::Path;
use std::time::{Duration, Instant};

use kdedup::store::Store;

use crate::figures::{Rounds, Table};
use crate::load::{self, Shape, Source};
use crate::rig::Rig;
use crate::support::process;
use crate::support::proxy::Proxy;
use crate::support::wait_until;
use crate::writer::{self, DAY, MILLION, Writer, drive};

fn with_store<T>(dir: &Path, window: Duration, work: impl FnOnce(&Store) -> T) -> T {
    writer::with_store(dir, (2400 << 20, None), window, work)
}

pub fn measure(rig: &Rig, table: &mut Table) {
    let kdedup =
        Proxy::to(&rig.direct()).args(&["--topic", drive::TOPIC, "--window", "24h", "--memory", "2400MiB"]);
    let (small, large, growing) = with_store(&kdedup.state_dir(), DAY, |store| {
        let mut writer = Writer::new(store, 1);
        // Each span is one doubling, so both include the same share of growth.
        let [_, small, _, large] = [5, 10, 50, 100].map(|millions| writer.fill_to(millions * MILLION));
        (small, large, writer.worst)
    });
    let expiring = with_store(&process::scratch("expiry"), Duration::from_secs(2), |store| {
        let mut writer = Writer::new(store, 1);
        writer.fill_to(40 * MILLION);
        writer.worst
    });
    let growth = 100.0 * (large / small - 1.0);
    let figures = format!("{small:.0} then {large:.0} ns a record, {growth:+.0}%");
    table.row("From 10 to 100 million identities", &figures);
    let millis = |span: Duration| span.as_secs_f64() * 1e3;
    let (cpu, wall) = (millis(growing.0.max(expiring.0)), millis(growing.1.max(expiring.1)));
    let figures = format!("{cpu:.1} ms of CPU; {wall:.1} ms by the clock, with the disk and the scheduler");
    table.row("The slowest batch during growth and expiry", &figures);
    restart(rig, kdedup, table);
}

fn restart(rig: &Rig, mut kdedup: Proxy, table: &mut Table) {
    let (mut relaying, mut rates) = <(Rounds, Rounds)>::default();
    for round in 1..=rig.rounds.min(3) {
        let (topic, mut source) = (rig.topic("relay"), Source::new(Shape::of(100)));
        let started = Instant::now();
        kdedup.spawn();
        kdedup.wait_for_route("/livez");
        load::Producer::new(&kdedup.bootstrap(), &topic).produce(&mut source, 1);
        relaying.0.push(started.elapsed().as_secs_f64());
        wait_until("the window", || kdedup.log().matches("windows restored").count() == round);
        let took = started.elapsed().as_secs_f64();
        let keys = kdedup.metrics().sum("kdedup_window_keys", &[("topic", drive::TOPIC)]);
        assert!(keys >= 100e6, "{keys} identities are back");
        rates.0.push(keys / 1e6 / took);
        kdedup.kill();
        source.check(&rig.cluster, &topic, false);
    }
    std::fs::remove_dir_all(kdedup.state_dir()).unwrap();
    let figures =
        format!("the first write is relayed after {relaying} s; {rates:.1} million identities a second");
    table.row("Restart with 100 million identities", &figures);
}

pub fn measure_threads(rig: &Rig, table: &mut Table) {
    // With a store for each thread nothing is shared, which shows what the machine itself allows.
    let rate = |stores: i64, threads_each: i64| {
        let started = Instant::now();
        let fill = |store: &Store| {
            std::thread::scope(|scope| {
                for id in 0..threads_each {
                    scope.spawn(move || {
                        Writer::new(store, id).fill_to(12 * MILLION / (stores * threads_each) as u64)
                    });
                }
            });
            started.elapsed()
        };
        let took = std::thread::scope(|scope| {
            let run = |_| {
                scope.spawn(|| with_store(tempfile::tempdir_in(&rig.cluster.dir).unwrap().path(), DAY, fill))
            };
            (0..stores).map(run).collect::<Vec<_>>().into_iter().map(|run| run.join().unwrap()).max()
        });
        12.0 / took.unwrap().as_secs_f64()
    };
    let [mut one, mut two, mut apart] = <[Rounds; 3]>::default();
    for _ in 0..rig.rounds {
        one.0.push(rate(1, 1));
        two.0.push(rate(1, 2));
        apart.0.push(rate(2, 1));
    }
    let ratio = two.over(&one);
    let figures = format!(
        "{ratio} times one thread's {:.1} million identities a second; two that share nothing reach {:.2}",
        one.median(),
        apart.over(&one).median()
    );
    table.row("Two threads on one hot topic, without Kafka", &figures);
}
