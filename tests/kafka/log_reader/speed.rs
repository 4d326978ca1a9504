//! Times `scan` and warming against `kcat -C`, in turns on one topic. It asserts no speed.

use std::io::{BufWriter, Write};
use std::process::Stdio;
use std::time::Instant;

use crate::support::admin::Topic;
use crate::support::cluster::Cluster;
use crate::support::process;
use crate::support::proxy::{Proxy, kdedup};

const ROUNDS: usize = 3;
/// With its defaults, kcat spends most of its time pausing between fetches.
const KCAT_TUNING: [&str; 4] = [
    "queued.min.messages=10000000",
    "queued.max.messages.kbytes=2000000",
    "fetch.wait.max.ms=10",
    "max.partition.fetch.bytes=2097152",
];

#[test]
#[ignore = "a benchmark: run scripts/bench-reader"]
fn against_kcat() {
    let cluster = Cluster::with_nodes(1).start();
    println!("\n| Topic | kcat | kcat, tuned | scan | warming | tuned kcat / scan | tuned kcat / warming |");
    for (records, value_bytes, codec) in [(3_000_000, 100, "none"), (500_000, 1000, "zstd")] {
        let topic = cluster.topic("speed", 6);
        fill(&cluster, &topic, records, value_bytes, codec);
        let contenders: [&dyn Fn() -> f64; 4] = [
            &|| kcat(&cluster, &topic, records, &[]),
            &|| kcat(&cluster, &topic, records, &KCAT_TUNING),
            &|| scan(&cluster, &topic, records),
            &|| warm(&cluster, &topic, records),
        ];
        let rounds: Vec<_> = (0..ROUNDS).map(|_| contenders.map(|contender| contender())).collect();
        let [plain, tuned, scan, warm] = std::array::from_fn(|contender| {
            let mut seconds: Vec<_> = rounds.iter().map(|round| round[contender]).collect();
            seconds.sort_by(f64::total_cmp);
            seconds[ROUNDS / 2]
        });
        println!(
            "| {records} x {value_bytes} B, {codec} | {plain:.2} s | {tuned:.2} s | {scan:.2} s | {warm:.2} s | {:.1} | {:.1} |",
            tuned / scan,
            tuned / warm
        );
        cluster.delete_topic(&topic);
    }
}

/// Every key differs, which is the most work for kdedup. Values compress about as JSON does.
fn fill(cluster: &Cluster, topic: &Topic, records: usize, value_bytes: usize, codec: &str) {
    let mut random = fastrand::Rng::with_seed(1);
    let words: Vec<_> = (0..256).map(|_| format!("\"{:06x}\",", random.u32(..1 << 24))).collect();
    let text: String = (0..100_000).map(|_| words[random.usize(..words.len())].as_str()).collect();
    let mut kcat = process::command("kcat");
    kcat.args([
        "-P",
        "-K",
        "\t",
        "-b",
        &cluster.bootstrap(),
        "-t",
        &topic.name,
        "-z",
        codec,
        "-X",
        "linger.ms=50",
    ]);
    let mut producer = kcat.args(["-X", "enable.idempotence=true"]).stdin(Stdio::piped()).spawn().unwrap();
    let mut lines = BufWriter::new(producer.stdin.take().unwrap());
    for number in 0..records {
        let start = random.usize(..text.len() - value_bytes);
        writeln!(lines, "order-{number}\t{}", &text[start..start + value_bytes]).unwrap();
    }
    drop(lines);
    assert!(producer.wait().unwrap().success());
}

fn kcat(cluster: &Cluster, topic: &Topic, records: usize, settings: &[&str]) -> f64 {
    let mut kcat = process::command("kcat");
    kcat.args([
        "-C",
        "-q",
        "-f",
        ".",
        "-c",
        &records.to_string(),
        "-b",
        &cluster.bootstrap(),
        "-t",
        &topic.name,
    ]);
    kcat.args(settings.iter().flat_map(|setting| ["-X", setting]));
    let started = Instant::now();
    assert_eq!(process::run(&mut kcat).len(), records);
    started.elapsed().as_secs_f64()
}

fn scan(cluster: &Cluster, topic: &Topic, records: usize) -> f64 {
    let started = Instant::now();
    let result = process::run(kdedup().args([
        "scan",
        "--json",
        "--upstream",
        &cluster.bootstrap(),
        "--topic",
        &topic.name,
    ]));
    assert!(result.contains(&format!("\"records\": {records},")) && result.contains("\"partial\": false"));
    started.elapsed().as_secs_f64()
}

/// From the start of the process to `/readyz`.
fn warm(cluster: &Cluster, topic: &Topic, records: usize) -> f64 {
    let mut proxy = Proxy::to(&cluster.bootstrap()).args(&["--topic", &topic.name, "--window", "1h"]);
    let started = Instant::now();
    proxy.start();
    let seconds = started.elapsed().as_secs_f64();
    assert_eq!(proxy.metrics().sum("kdedup_window_keys", &[]), records as f64);
    proxy.kill();
    std::fs::remove_dir_all(proxy.state_dir()).unwrap();
    seconds
}
