//! Small producers beside two connections that send 1.9 MB batches of JSON under a `json-except` rule.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

use super::lane::{self, Lane, Way};
use super::{Bench, Case};
use crate::support::raw::{Batch, Connection, Record};
use crate::support::{RaiseOnDrop, unique};

/// Of each small producer: five requests in flight are then enough for the longer round trip.
const INTERVAL: Duration = Duration::from_millis(10);
const SMALL_RECORDS: usize = 250;
/// The same load is offered both ways, although a broker alone could take more.
const LARGE_INTERVAL: Duration = Duration::from_millis(100);
const LARGE_RECORDS: usize = 1_900;

pub fn measure(bench: &mut Bench) {
    for _ in 0..bench.rounds {
        for case in Case::all().filter(|case| case.client == 0) {
            for is_proxied in [false, true] {
                run(bench, case, is_proxied);
            }
        }
    }
}

/// Both clients' small producers run at once.
fn run(bench: &mut Bench, case: Case, is_proxied: bool) {
    let cluster = bench.cluster;
    let mut small = [(); 2].map(|()| Lane::new(cluster, 1, is_proxied));
    let mut large = [(); 2].map(|()| {
        let prefix = unique("large");
        let topic = cluster.create_topic(&format!("{prefix}-0"), 1, &[("max.message.bytes", "2097152")]);
        Lane::on(vec![topic], prefix, is_proxied)
    });
    let rules = small
        .iter()
        .map(|lane| lane.rule("key"))
        .chain(large.iter().map(|lane| lane.rule("json-except:/sent")));
    let way = Way::new(cluster, case.round_trip(), rules.collect());
    for (pump, lane) in bench.pumps.iter_mut().zip(&mut small) {
        pump.open(&way.bootstrap(), -1, 0, lane);
        pump.send(Duration::ZERO, 100, &[lane.plan(10, false)]);
        pump.finish();
    }
    let stop = AtomicBool::new(false);
    let latencies = std::thread::scope(|scope| {
        let _stop = RaiseOnDrop(&stop);
        for lane in &mut large {
            let (connection, stop) = (Connection::to_leader(&way.bootstrap(), &lane.topics[0], 0), &stop);
            scope.spawn(move || send_large_batches(connection, lane, case.duplicates, stop));
        }
        for (pump, lane) in bench.pumps.iter_mut().zip(&mut small) {
            pump.send(INTERVAL, 100, &[lane.plan(SMALL_RECORDS, case.duplicates)]);
        }
        bench.pumps.each_mut().map(|pump| pump.finish().remove(0))
    });
    for (client, latencies) in latencies.iter().enumerate() {
        bench.pumps[client].close();
        let measure = "p99 ms beside two that send 1.9 MB of JSON";
        bench.note(measure, Case { client, ..case }, is_proxied, latencies.quantile(0.99));
    }
    small.into_iter().chain(large).for_each(|lane| lane::check(cluster, &[lane]));
}

fn send_large_batches(mut connection: Connection, lane: &mut Lane, duplicates: bool, stop: &AtomicBool) {
    let fields: String =
        (0..47).map(|index| format!(r#""field-{index:02}":{},"#, 10_000_000 + index)).collect();
    let started = Instant::now();
    for sent in (1..).take_while(|_| !stop.load(SeqCst)) {
        let plan = lane.plan(LARGE_RECORDS, duplicates);
        let record = |number| {
            Record::new(
                format!("{}/{number}", lane.name),
                format!(r#"{{"id":{number},{fields}"sent":{sent}}}"#),
            )
        };
        let answer = connection.produce(&lane.topics[0], 0, &Batch::of(plan.into_iter().map(record)));
        assert_eq!(answer.error_code, 0, "{answer:?}");
        std::thread::sleep((LARGE_INTERVAL * sent).saturating_sub(started.elapsed()));
    }
}
