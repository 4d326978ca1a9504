//! What each proxy adds to a one-record request. The four ways take turns at a fixed rate.

use std::time::{Duration, Instant};

use crate::contest::Contest;
use crate::figures::{Rounds, Table};
use crate::load::{Producer, Shape, Source};
use crate::rig::Rig;

const REQUESTS: u32 = 2_000;
/// For each of the four ways.
const INTERVAL: Duration = Duration::from_millis(2);

pub fn measure(rig: &Rig, table: &mut Table) {
    let contest = Contest::plain(rig);
    // A dropped record would be answered without the broker, and flatter the proxy.
    let shape = Shape { batch_bytes: 0, duplicate_percent: 0, ..Shape::of(100) };
    let mut lanes = [0, 1, 2, 3].map(|way| {
        let (bootstrap, topic) = (&contest.ways[way].address, rig.topic(contest.ways[way].prefix));
        let mut source = Source::new(shape);
        let mut producer = Producer::new(bootstrap, &topic);
        producer.produce(&mut source, 10_000);
        (producer, source, topic)
    });
    let (mut all, mut medians) = <([Rounds; 4], [Rounds; 4])>::default();
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..rig.rounds {
        let (started, mut round) = (Instant::now(), <[Rounds; 4]>::default());
        // In a fixed order, each way's time would depend on the one before it.
        let mut order = [0, 1, 2, 3];
        for turn in 0..4 * REQUESTS {
            if turn % 4 == 0 {
                random.shuffle(&mut order);
            }
            let way = order[turn as usize % 4];
            let (producer, source, _) = &mut lanes[way];
            let request = producer.request(source);
            std::thread::sleep((INTERVAL * turn / 4).saturating_sub(started.elapsed()));
            let sent = Instant::now();
            producer.send([request]);
            round[way].0.push(sent.elapsed().as_secs_f64() * 1e6);
        }
        for (way, times) in round.into_iter().enumerate() {
            medians[way].0.push(times.median());
            all[way].0.extend(times.0);
        }
    }
    lanes.iter().for_each(|(_, source, topic)| source.check(&rig.cluster, topic, true));
    let [haproxy, ours, released] =
        [1, 2, 3].map(|way| medians[way].with(&medians[0], |through, direct| through - direct));
    let ratio = ours.over(&haproxy);
    let tail = |share| all.each_ref().map(|times| format!("{:.0}", times.quantile(share))).join(" / ");
    let figures = format!(
        "{ratio} times what HAProxy adds; {:.0} against {:.0} µs, and the release {:.0}. Direct / HAProxy / kdedup / release at 500 a second each: \
         p50 {}, p99 {}, p99.9 {} µs",
        ours.median(),
        haproxy.median(),
        released.median(),
        tail(0.5),
        tail(0.99),
        tail(0.999)
    );
    table.row("Latency added to a one-record request", &figures);
}
