//! Producers that leave each topic alone for a second or more between two 100-byte records, with acks=all.

use std::time::Duration;

use super::lane::{self, Lane, Way};
use super::{Bench, Case};

const VALUE_BYTES: usize = 100;
const SECONDS: usize = 20;
const TOPICS: usize = 300;

/// They load the machine so little that all cases run at once, each with its own network and proxy.
pub fn measure_slow_producers(bench: &mut Bench) {
    let cluster = bench.cluster;
    // In the order of the clients, and for each case the direct one first.
    let mut cases: Vec<_> = Case::all().collect();
    cases.sort_by_key(|case| case.client);
    let open = |(case, is_proxied): (Case, bool)| {
        let lane = Lane::new(cluster, 1, is_proxied);
        let way = Way::new(cluster, case.round_trip(), lane.rule("key"));
        bench.pumps[case.client].open(&way.bootstrap(), -1, 0, &lane);
        (case, lane, way)
    };
    let mut lanes: Vec<_> =
        cases.into_iter().flat_map(|case| [(case, false), (case, true)]).map(open).collect();
    let half = lanes.len() / 2;
    // The first turn only connects.
    for round in 0..=bench.rounds {
        let requests = |way: &Way| {
            [way.network.producers_traffic(), way.network.traffic()].map(|sum| sum.other_requests)
        };
        let before: Vec<_> = lanes.iter().map(|(.., way)| requests(way)).collect();
        for (pump, lanes) in bench.pumps.iter_mut().zip(lanes.chunks_mut(half)) {
            let count = if round == 0 { 2 } else { SECONDS };
            let plans: Vec<_> =
                lanes.iter_mut().map(|(case, lane, _)| lane.plan(count, case.duplicates)).collect();
            pump.send(Duration::from_secs(1), VALUE_BYTES, &plans);
            // Keeps one client's records from setting out at the same moments as the other's.
            std::thread::sleep(Duration::from_secs(1) / lanes.len() as u32 / 2);
        }
        let latencies: Vec<_> = bench.pumps.iter_mut().flat_map(|pump| pump.finish()).collect();
        for (index, (case, lane, way)) in lanes.iter().enumerate().filter(|_| round > 0) {
            bench.note("Median ms at one record a second", *case, lane.is_proxied, latencies[index].median());
            if lane.is_proxied {
                let added = |kind: usize| {
                    let direct = requests(&lanes[index - 1].2)[kind] - before[index - 1][kind];
                    ((requests(way)[kind] - before[index][kind]) as f64 - direct as f64) / SECONDS as f64
                };
                bench.note("Requests added for each Produce of that producer", *case, true, added(0));
                bench.note("The same, with those on kdedup's own connections", *case, true, added(1));
            }
        }
    }
    bench.pumps.iter_mut().for_each(|pump| pump.close());
    lanes.into_iter().for_each(|(_, lane, _)| lane::check(cluster, &[lane]));
}

/// 200 records a second. The direct producer and kdedup's run side by side, each on its own topics.
pub fn measure_quiet_topics(bench: &mut Bench) {
    let cluster = bench.cluster;
    let mut used = [false, true].map(|is_proxied| vec![Lane::new(cluster, TOPICS, is_proxied)]);
    for _ in 0..bench.rounds {
        for cases in Case::all().collect::<Vec<_>>().chunks(2) {
            let mut lanes = used.each_ref().map(|used| used[0].sibling());
            let ways =
                lanes.each_ref().map(|lane| Way::new(cluster, cases[0].round_trip(), lane.rule("key")));
            let pump = &mut bench.pumps[cases[0].client];
            ways.iter().zip(&lanes).for_each(|(way, lane)| pump.open(&way.bootstrap(), -1, 0, lane));
            // The client finds each topic's leader.
            pump.send(Duration::ZERO, VALUE_BYTES, &lanes.each_mut().map(|lane| lane.plan(TOPICS, false)));
            pump.finish();
            for &case in cases {
                let plans = lanes.each_mut().map(|lane| lane.plan(2 * TOPICS, case.duplicates));
                let pump = &mut bench.pumps[case.client];
                pump.send(Duration::from_millis(5), VALUE_BYTES, &plans);
                for (lane, latencies) in lanes.iter().zip(pump.finish()) {
                    bench.note("Median ms over 300 quiet topics", case, lane.is_proxied, latencies.median());
                }
            }
            bench.pumps[cases[0].client].close();
            used.iter_mut().zip(lanes).for_each(|(used, lane)| used.push(lane));
        }
    }
    used.iter().for_each(|lanes| lane::check(cluster, lanes));
}
