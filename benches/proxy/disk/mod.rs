//! `--disk`: beside RocksDB and fjall, with a billion identities, and through a real broker.

mod baselines;

use std::fs::{self, File};
use std::path::Path;
use std::time::{Duration, Instant};

use kdedup::store::Store;
use kdedup::wire::batch::Numbering;
use rustix::time::ClockId;

use self::baselines::{Baseline, Fjall, RocksDb};
use crate::figures::{Rounds, Table};
use crate::load::{Producer, Shape, Source};
use crate::rig::Rig;
use crate::support::process;
use crate::writer::{BATCH, DAY, MILLION, Writer, cpu_time, drive, with_store, write_key};

const GIB: u64 = 1 << 30;
/// As many as the baselines take in a few minutes.
const COMPARED: u64 = 30 * MILLION;
const REPLAYED: u64 = 200 * BATCH as u64;

/// So that the next reads come from the device.
fn empty_page_cache(dir: &Path) {
    for path in fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path()) {
        if path.is_dir() {
            empty_page_cache(&path);
        } else if let Ok(file) = File::open(path) {
            file.sync_all().unwrap();
            rustix::fs::fadvise(&file, 0, None, rustix::fs::Advice::DontNeed).unwrap();
        }
    }
}

fn bytes_in(dir: &Path) -> u64 {
    let size = |entry: fs::DirEntry| match entry.path().is_dir() {
        true => bytes_in(&entry.path()),
        false => entry.metadata().map_or(0, |metadata| metadata.len()),
    };
    fs::read_dir(dir).unwrap().flatten().map(size).sum()
}

/// Sends a stretch of old records again, and returns how many a second were dropped.
fn replay(store: &Store, first: u64, count: u64) -> f64 {
    let (started, mut keys) = (Instant::now(), [[b'k'; 36]; BATCH]);
    for first in (first..first + count).step_by(BATCH) {
        (first..).zip(&mut keys).for_each(|(number, key)| write_key(key, 1, number));
        let (batch, now) = (drive::batch(&keys, Numbering::NONE, false), store.clock().now());
        let attempt = drive::attempt(drive::offer_batch(store, &batch, None, now));
        assert_eq!(attempt.kept, 0, "a duplicate has passed");
        drive::acknowledge(store, &attempt, now);
    }
    count as f64 / started.elapsed().as_secs_f64()
}

/// Nanoseconds of CPU for each new record: in the decisions, and with the store's own threads as well.
fn cost(writer: &mut Writer, millions: u64) -> (f64, f64) {
    let others = || cpu_time(ClockId::ProcessCPUTime).saturating_sub(cpu_time(ClockId::ThreadCPUTime));
    let (before, others_before) = (writer.distinct, others());
    writer.duplicate_percent = 0;
    let own = writer.fill_to(millions * MILLION);
    (own, own + (others() - others_before).as_nanos() as f64 / (writer.distinct - before) as f64)
}

/// Since the last call.
fn slowest(writer: &mut Writer) -> String {
    let [cpu, wall] = <[_; 2]>::from(std::mem::take(&mut writer.worst)).map(|span| span.as_secs_f64() * 1e3);
    format!("the slowest batch takes {cpu:.0} ms of CPU, and {wall:.0} by the clock")
}

/// Waits for the merges, so that they take nothing from what is measured next.
fn settle() {
    let mut before = Duration::ZERO;
    while cpu_time(ClockId::ProcessCPUTime) - before > Duration::from_millis(100) {
        before = cpu_time(ClockId::ProcessCPUTime);
        std::thread::sleep(Duration::from_secs(2));
    }
}

pub fn measure(rig: &Rig, table: &mut Table) {
    let (dirs, limits) = (["kdedup", "rocksdb", "fjall"].map(process::scratch), (128 << 20, Some(4 * GIB)));
    let ours = with_store(&dirs[0], limits, DAY, |store| {
        let started = Instant::now();
        cost(&mut Writer::new(store, 1), COMPARED / MILLION);
        let rate = COMPARED as f64 / started.elapsed().as_secs_f64();
        settle();
        rate
    });
    let baselines: [&dyn Baseline; 2] = [&RocksDb(rig, &dirs[1]), &Fjall(&dirs[2])];
    let mut rates = vec![ours];
    rates.extend(baselines.map(|baseline| baseline.run(0..COMPARED, COMPARED)));
    let mut replays = <[Rounds; 3]>::default();
    for first in (0..rig.rounds as u64).map(|round| round * MILLION) {
        replays[0].0.push(with_store(&dirs[0], limits, DAY, |store| {
            empty_page_cache(&dirs[0]);
            replay(store, first, REPLAYED)
        }));
        for (at, baseline) in (1..).zip(baselines) {
            empty_page_cache(&dirs[at]);
            replays[at].0.push(baseline.run(first..first + REPLAYED, 0));
        }
    }
    for (at, name) in ["kdedup", "RocksDB", "fjall"].into_iter().enumerate() {
        let (bytes, rate) = (bytes_in(&dirs[at]) as f64 / COMPARED as f64, rates[at]);
        let (times, replay_times) = (ours / rate, replays[0].over(&replays[at]));
        let figures = format!(
            "{rate:.0} new a second, kdedup {times:.1} times that; {:.0} replayed a second, kdedup {replay_times} \
             times that; {bytes:.1} bytes of disk each",
            replays[at].median()
        );
        table.row(&format!("30 million identities in {name}"), &figures);
        fs::remove_dir_all(&dirs[at]).unwrap();
    }
}

pub fn measure_billion(rig: &Rig, table: &mut Table) {
    let in_memory = |_| {
        with_store(
            tempfile::tempdir_in(&rig.cluster.dir).unwrap().path(),
            (GIB as usize, None),
            DAY,
            |store| {
                let mut writer = Writer::new(store, 1);
                [5, 10].map(|millions| cost(&mut writer, millions))[1]
            },
        )
    };
    let (own, all): (Vec<_>, Vec<_>) = (0..rig.rounds).map(in_memory).unzip();
    let base = (Rounds(own).median(), Rounds(all).median());
    table.row(
        "A new record, 5 to 10 million in memory",
        &format!("{:.0} ns; {:.0} ns in all", base.0, base.1),
    );

    let (dir, limits) = (process::scratch("billion"), (GIB as usize, Some(64 * GIB)));
    let millions = std::env::var("KDEDUP_BENCH_MILLIONS").map_or(1000, |millions| millions.parse().unwrap());
    with_store(&dir, limits, DAY, |store| {
        let (mut writer, memory) = (Writer::new(store, 1), &store.embedded().unwrap().memory);
        for (from, to) in
            [0, 50, 100, 500].into_iter().zip([50, 100, 500, 1000]).filter(|span| span.0 < millions)
        {
            let (own, all) = cost(&mut writer, to.min(millions));
            let (slices, own_times, all_times) = (memory.disk.listed().len(), own / base.0, all / base.1);
            let worst = slowest(&mut writer);
            let figures = format!(
                "{own:.0} ns, {own_times:.2} times; {all:.0} ns in all, {all_times:.2} times; {slices} slices; {worst}"
            );
            table.row(&format!("A new record, {from} to {to} million with a disk"), &figures);
        }
        settle();
        let (status, listed) = (memory.status(store.clock().now()), memory.disk.listed());
        assert_eq!((status.windows[0].keys, status.evicted), (writer.distinct, 0));
        let on_disk = listed.iter().map(|slice| slice.entries).sum::<u64>() as f64;
        let index = listed.iter().map(|slice| slice.index_bytes()).sum::<usize>() as f64 / on_disk;
        let disk = bytes_in(&dir) as f64 / writer.distinct as f64;
        table.row("Each identity on disk", &format!("{index:.2} bytes of memory, {disk:.1} of disk"));
    });
    let (mut restarts, mut replays) = <(Rounds, Rounds)>::default();
    for round in 0..rig.rounds.min(3) as u64 {
        empty_page_cache(&dir);
        let started = Instant::now();
        with_store(&dir, limits, DAY, |store| {
            [0, millions * MILLION - BATCH as u64].into_iter().for_each(|first| _ = replay(store, first, 1));
            restarts.0.push(started.elapsed().as_secs_f64());
            replays.0.push(replay(store, (round + 1) * MILLION, 10 * REPLAYED));
        });
    }
    fs::remove_dir_all(&dir).unwrap();
    table
        .row("Restart with the page cache emptied", &format!("duplicates are dropped after {restarts:.1} s"));
    table.row("A replay after that", &format!("{replays:.0} records a second"));

    let dir = process::scratch("expiry");
    let figures = with_store(&dir, (256 << 20, Some(4 * GIB)), Duration::from_secs(10), |store| {
        let mut writer = Writer::new(store, 1);
        cost(&mut writer, 80);
        slowest(&mut writer)
    });
    fs::remove_dir_all(&dir).unwrap();
    table.row("80 million through a window of 10 s", &figures);
}

pub fn measure_through_kafka(rig: &Rig, table: &mut Table) {
    let mut kdedup = rig.kdedup(&["--window", "7d", "--memory", "256MiB", "--disk", "16GiB"]);
    let (topic, shape, started) = (rig.topic("dedup"), Shape::of(1), Instant::now());
    let (mut source, mut producer) = (Source::new(shape), Producer::new(&kdedup.bootstrap(), &topic));
    while source.distinct < 100 * MILLION {
        producer.produce(&mut source, 500);
    }
    let (rate, peak) =
        (source.records as f64 / started.elapsed().as_secs_f64(), kdedup.process().memory_bytes("VmHWM"));
    source.check(&rig.cluster, &topic, true);
    let figures = format!(
        "each of {} keys is in the log once, of {} sent at {rate:.0} a second; the process peaks at {} MiB",
        source.distinct,
        source.records,
        peak >> 20
    );
    table.row("Through Kafka with 256 MiB and a disk", &figures);
    kdedup.kill();
    fs::remove_dir_all(kdedup.state_dir()).unwrap();
}
