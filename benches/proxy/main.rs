//! kdedup against HAProxy, its last release and a Kafka Streams job, in turns, on a real Kafka. `scripts/bench` runs it.
//!
//! The broker and the producer share the cores with the proxy, so the figure of merit is the proxy's
//! own CPU time. Every run's log is read back, so that no figure comes from skipped work.

mod cases;
mod contest;
mod cpu;
mod delay;
#[cfg(feature = "baselines")]
mod disk;
mod figures;
mod latency;
mod load;
mod memory;
mod rig;
mod scale;
mod soak;
#[path = "../../tests/kafka/support/mod.rs"]
#[allow(unused, reason = "the tests use the rest")]
mod support;
mod throughput;
mod writer;

use figures::Table;
use rig::Rig;

type Part = fn(&Rig, &mut Table);

const PARTS: &[(&str, Part)] = &[
    ("cpu", cpu::measure),
    ("streams", cpu::measure_streams),
    ("cases", cases::measure),
    ("codecs", cpu::measure_codecs),
    ("latency", latency::measure),
    ("java", throughput::measure),
    ("memory", memory::measure),
    ("scale", scale::measure),
    ("threads", scale::measure_threads),
    ("delay", delay::measure),
    ("soak", soak::measure),
    #[cfg(feature = "baselines")]
    ("disk", disk::measure),
    #[cfg(feature = "baselines")]
    ("billion", disk::measure_billion),
    #[cfg(feature = "baselines")]
    ("disk-kafka", disk::measure_through_kafka),
];
/// These run only if they are named.
const LONG: [&str; 5] = ["delay", "soak", "disk", "billion", "disk-kafka"];

fn main() {
    let named: Vec<String> = std::env::args().skip(1).filter(|argument| argument != "--bench").collect();
    if let Some(unknown) = named.iter().find(|name| PARTS.iter().all(|(part, _)| part != name)) {
        eprintln!(
            "no part is called {unknown:?}; the parts are {:?}",
            Vec::from_iter(PARTS.iter().map(|(part, _)| part))
        );
        std::process::exit(2);
    }
    let (rig, mut table) = (Rig::start(), Table::default());
    for &(name, measure) in PARTS {
        if named.iter().any(|named| named == name) || (named.is_empty() && !LONG.contains(&name)) {
            measure(&rig, &mut table);
        }
    }
    table.print();
    let is_this_checkout = std::env::var_os("KDEDUP_TEST_BINARY").is_none();
    if is_this_checkout && (named.is_empty() || named.iter().any(|name| name == "cpu")) {
        std::fs::write(support::process::checkout("docs/performance.svg"), table.chart()).unwrap();
    }
}
