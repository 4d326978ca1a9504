//! Sends the same load through HAProxy, kdedup and kdedup's last release in turns, and takes their CPU time.

use std::time::Instant;

use crate::figures::Rounds;
use crate::load::{Producer, Shape, Source, send_in_turn};
use crate::rig::{Rig, cpu_micros};
use crate::support::process;
use crate::support::proxy::Proxy;
use crate::support::raw::Connection;

/// One way to the broker.
pub struct Way {
    pub address: String,
    /// Of the process that is measured.
    pub pid: u32,
    /// What its topics' names begin with. Each proxy has its own, or it would read the others' into its window.
    pub prefix: &'static str,
}

pub struct Contest {
    /// Straight to the broker, HAProxy, kdedup, and the release if it takes part.
    pub ways: Vec<Way>,
    _proxies: Vec<Proxy>,
}

/// Microseconds for each batch.
#[derive(Default)]
pub struct Costs {
    pub haproxy: Rounds,
    pub kdedup: Rounds,
    pub released: Rounds,
    /// The batches that went by in a second, for each way.
    pub rates: [Rounds; 4],
}

impl Contest {
    /// `configure` is given each kdedup before it starts.
    pub fn new(rig: &Rig, upstream: &str, with_release: bool, configure: impl Fn(Proxy) -> Proxy) -> Self {
        let mut ways = vec![
            Way { address: rig.direct(), pid: std::process::id(), prefix: "relay" },
            Way { address: rig.through_haproxy(), pid: rig.haproxy.pid(), prefix: "relay" },
        ];
        let mut proxies = Vec::new();
        for prefix in ["dedup"].into_iter().chain(with_release.then_some("released")) {
            let mut proxy = configure(Proxy::to(upstream).args(&["--topic", &format!("{prefix}*")]));
            if prefix == "released" {
                proxy.binary = process::tool("released-optimised").join("kdedup");
            }
            proxy.start();
            ways.push(Way { address: proxy.bootstrap(), pid: proxy.process().pid(), prefix });
            proxies.push(proxy);
        }
        Self { ways, _proxies: proxies }
    }

    pub fn plain(rig: &Rig) -> Self {
        Self::new(rig, &rig.direct(), true, |proxy| proxy)
    }

    /// Without `has_rule`, kdedup only relays too.
    pub fn produce(&self, rig: &Rig, has_rule: bool, shape: Shape, batches: usize) -> Costs {
        let send = |producers: &mut [Producer], source: &mut Source, batches, pid| {
            let turns = (0..producers.len()).cycle().take(batches);
            let requests: Vec<_> = turns.map(|turn| producers[turn].request(source)).collect();
            let started = Instant::now();
            let (micros, ()) = cpu_micros(pid, || send_in_turn(producers, requests));
            (micros / batches as f64, batches as f64 / started.elapsed().as_secs_f64())
        };
        let lane = |way: &Way| {
            let (topic, mut source) =
                (rig.topic(if has_rule { way.prefix } else { "relay" }), Source::new(shape));
            // There is one broker, so any address leads to the leader.
            let producer = |_| Producer::on(Connection::open(&way.address), &topic);
            let mut producers: Vec<_> = (0..shape.producers).map(producer).collect();
            send(&mut producers, &mut source, batches / 4, way.pid);
            (producers, source, topic)
        };
        let mut lanes: Vec<_> = self.ways.iter().map(lane).collect();
        let (mut costs, mut rates) = <([Rounds; 4], [Rounds; 4])>::default();
        for _ in 0..rig.rounds {
            for (way, (producers, source, _)) in lanes.iter_mut().enumerate() {
                let (micros, rate) = send(producers, source, batches, self.ways[way].pid);
                costs[way].0.push(micros);
                rates[way].0.push(rate);
            }
        }
        for (_, source, topic) in &lanes {
            source.check(&rig.cluster, topic, !topic.name.starts_with("relay"));
        }
        let [_, haproxy, kdedup, released] = costs;
        Costs { haproxy, kdedup, released, rates }
    }
}

impl Costs {
    pub fn figures(&self, unit: &str) -> String {
        let (ratio, ours, theirs) =
            (self.kdedup.over(&self.haproxy), self.kdedup.median(), self.haproxy.median());
        let mut figures = format!("{ratio} times HAProxy's CPU; {ours:.1} against {theirs:.1} µs a {unit}");
        if !self.released.0.is_empty() {
            let (ratio, theirs) = (self.kdedup.over(&self.released), self.released.median());
            figures += &format!("; {ratio} times the release's {theirs:.1} µs");
        }
        figures
    }
}
