//! One idempotent Java producer, as fast as it will go.

use std::io::{BufRead, BufReader, Write};

use crate::figures::{Rounds, Table};
use crate::load;
use crate::rig::Rig;
use crate::support::process::Process;

const RECORDS: u64 = 100_000;

pub fn measure(rig: &Rig, table: &mut Table) {
    let kdedup = rig.kdedup(&[]);
    let mut pump = Process::spawn_piped(rig.java("Pump"), &rig.cluster.dir.join("pump.log"));
    let mut orders = pump.child.stdin.take().unwrap();
    let mut results = BufReader::new(pump.child.stdout.take().unwrap()).lines();
    let mut rates = <[Rounds; 2]>::default();
    // The first round warms the JVM.
    for round in 0..=rig.rounds {
        for (way, bootstrap) in [rig.through_haproxy(), kdedup.bootstrap()].iter().enumerate() {
            let topic = rig.topic(["relay", "dedup"][way]);
            writeln!(orders, "{bootstrap} {} {RECORDS}", topic.name).unwrap();
            let result = results.next().expect("the producer has failed").unwrap();
            let [nanos, distinct] =
                result.split(' ').map(|number| number.parse::<u64>().unwrap()).collect::<Vec<_>>()[..]
            else {
                panic!("unexpected: {result}")
            };
            load::check(&rig.cluster, &topic, distinct, if way == 1 { distinct } else { RECORDS });
            rates[way].0.extend((round > 0).then_some(RECORDS as f64 * 1e9 / nanos as f64));
        }
    }
    let ratio = rates[1].over(&rates[0]);
    let figures = format!(
        "{ratio} of the rate through HAProxy; {:.0} against {:.0} records a second",
        rates[1].median(),
        rates[0].median()
    );
    table.row("One idempotent Java producer, 1 KiB records", &figures);
}
