//! Real producers with a delay between them and the brokers: straight, and with kdedup on their side of it.

mod lane;
mod neighbours;
mod pump;
mod quiet;
mod throughput;

use std::time::{Duration, Instant};

use self::pump::{CLIENTS, Pump};
use crate::figures::{Rounds, Table};
use crate::rig::Rig;
use crate::support::cluster::Cluster;
use crate::support::process;

const ROUND_TRIPS: [Duration; 2] = [Duration::from_millis(10), Duration::from_millis(1)];

type Part = fn(&mut Bench);

/// What the measurements on one cluster share.
struct Bench<'a> {
    cluster: &'a Cluster,
    pumps: &'a mut [Pump; 2],
    rounds: usize,
    /// For each of `ROUND_TRIPS`.
    tables: [Vec<Row>; 2],
}

/// One of a table's cells.
#[derive(Clone, Copy)]
struct Case {
    /// An index into `ROUND_TRIPS`.
    delay: usize,
    /// An index into `CLIENTS`.
    client: usize,
    duplicates: bool,
}

struct Row {
    measure: String,
    /// For each client, without duplicates and with them: the values when direct, and through kdedup.
    cells: [[[Rounds; 2]; 2]; 2],
}

pub fn measure(rig: &Rig, _: &mut Table) {
    process::allow_open_files();
    let mut pumps = Pump::start(rig);
    measure_on(&rig.cluster, "One broker", &mut pumps, rig.rounds);
    let three = Cluster::with_nodes(3).properties("log.segment.delete.delay.ms=0").start();
    measure_on(&three, "Three brokers with three replicas", &mut pumps, rig.rounds);
}

fn measure_on(cluster: &Cluster, title: &str, pumps: &mut [Pump; 2], rounds: usize) {
    let mut bench = Bench { cluster, pumps, rounds, tables: Default::default() };
    let parts: [(&str, Part); 4] = [
        ("throughput", throughput::measure),
        ("one record a second", quiet::measure_slow_producers),
        ("large neighbours", neighbours::measure),
        // Last, because brokers are still deleting its topics for a while.
        ("quiet topics", quiet::measure_quiet_topics),
    ];
    for (name, measure) in parts {
        let started = Instant::now();
        measure(&mut bench);
        eprintln!("{title}: {name} took {:.0?}", started.elapsed());
    }
    for (round_trip, rows) in ROUND_TRIPS.iter().zip(&bench.tables) {
        let [java, librdkafka] = CLIENTS.map(|client| format!("{client} | {client}, 10% duplicates"));
        println!(
            "### {title}, {round_trip:?} away\n\n| Measure | {java} | {librdkafka} |\n|---|--:|--:|--:|--:|"
        );
        for Row { measure, cells } in rows {
            let cells: Vec<_> = cells.as_flattened().iter().map(cell).collect();
            println!("| {measure} | {} |", cells.join(" | "));
        }
        println!();
    }
}

impl Bench<'_> {
    /// Adds one round's value. A row that has no direct values shows kdedup's alone.
    fn note(&mut self, measure: &str, case: Case, is_proxied: bool, value: f64) {
        let rows = &mut self.tables[case.delay];
        let index = rows.iter().position(|row| row.measure == measure).unwrap_or_else(|| {
            rows.push(Row { measure: measure.to_owned(), cells: Default::default() });
            rows.len() - 1
        });
        rows[index].cells[case.client][usize::from(case.duplicates)][usize::from(is_proxied)].0.push(value);
    }
}

impl Case {
    fn all() -> impl Iterator<Item = Self> {
        (0..8).map(|bits| Self { delay: bits >> 2, client: bits >> 1 & 1, duplicates: bits & 1 == 1 })
    }

    fn round_trip(self) -> Duration {
        ROUND_TRIPS[self.delay]
    }
}

/// Such as "1.04 (12.5 / 12.0)": the ratio, and then kdedup's value and the direct one.
fn cell([direct, ours]: &[Rounds; 2]) -> String {
    if direct.0.is_empty() {
        return format!("{}", (ours.median() * 100.0).round() / 100.0);
    }
    format!("{:.2} ({:.1} / {:.1})", ours.over(direct).median(), ours.median(), direct.median())
}
