//! 1 KiB records in 16 KB batches to one partition, as fast as they will go.

use std::time::{Duration, Instant};

use super::lane::{self, Lane, Way};
use super::{Bench, Case};
use crate::support::PATIENCE;
use crate::support::raw::Connection;

const VALUE_BYTES: usize = 1024;
const RECORDS: usize = 4_500;
/// With acks=0 or a short round trip, `RECORDS` would be gone too soon to time.
const RECORDS_WHEN_FAST: usize = 12_000;

pub fn measure(bench: &mut Bench) {
    // Warms the JVMs of the brokers and of the producer.
    for client in [0, 0, 1] {
        run(bench, Case { delay: 1, client, duplicates: false }, -1, false);
    }
    for _ in 0..bench.rounds {
        for (acks, name) in [(-1, "all"), (1, "1"), (0, "0")] {
            for (case, is_proxied) in Case::all().flat_map(|case| [(case, false), (case, true)]) {
                let (rate, most_in_flight) = run(bench, case, acks, is_proxied);
                bench.note(
                    &format!("Thousand records a second, `acks={name}`"),
                    case,
                    is_proxied,
                    rate / 1000.0,
                );
                if acks == 0 && is_proxied {
                    bench.note(
                        "Most `acks=0` requests awaiting the broker",
                        case,
                        true,
                        most_in_flight as f64,
                    );
                }
            }
        }
    }
}

/// The records sent in a second, and the most requests that were in flight.
fn run(bench: &mut Bench, case: Case, acks: i16, is_proxied: bool) -> (f64, usize) {
    let (cluster, pump) = (bench.cluster, &mut bench.pumps[case.client]);
    let mut lane = Lane::new(cluster, 1, is_proxied);
    let way = Way::new(cluster, case.round_trip(), lane.rule("key"));
    let mut leader = Connection::to_leader(&cluster.bootstrap(), &lane.topics[0], 0);
    pump.open(&way.bootstrap(), acks, 5, &lane);
    let mut send = |count| {
        let plan = lane.plan(count, case.duplicates);
        let started = Instant::now();
        pump.send(Duration::ZERO, VALUE_BYTES, &[plan]);
        pump.finish();
        // With acks=0 the client is done long before the broker is.
        while leader.log_end(&lane.topics[0], 0).unwrap() < lane.expected_records() as i64 {
            assert!(started.elapsed() < PATIENCE, "records are missing");
            std::thread::sleep(Duration::from_millis(1));
        }
        count as f64 / started.elapsed().as_secs_f64()
    };
    // Connects, and leaves earlier records for duplicates to repeat.
    send(300);
    let rate = send(if acks != 0 && case.delay == 0 { RECORDS } else { RECORDS_WHEN_FAST });
    pump.close();
    lane::check(cluster, &[lane]);
    (rate, way.network.producers_traffic().most_in_flight)
}
