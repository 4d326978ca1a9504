//! What following the log costs, and how soon it learns. It asserts no speed.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::thread::{scope, sleep};
use std::time::{Duration, Instant};

use super::write;
use crate::support::RaiseOnDrop;
use crate::support::admin::Topic;
use crate::support::cluster::Cluster;
use crate::support::network::Network;
use crate::support::process::allow_open_files;
use crate::support::proxy::Proxy;
use crate::support::raw::{Batch, Connection};
use crate::support::valkey::Servers;

const SAMPLES: usize = 40;
const WATCHED_FOR: Duration = Duration::from_secs(20);
const FLOOD_BATCH: usize = 2000;

#[test]
#[ignore = "a benchmark: run scripts/bench-reader"]
fn following() {
    allow_open_files();
    let (cluster, store) = (Cluster::with_nodes(1).start(), Servers::single());
    println!("\n| Store | From a direct write to its being learnt: median | slowest |");
    for (name, proxy) in [
        ("Embedded", Proxy::to(&cluster.bootstrap())),
        ("Valkey", Proxy::on_valkey(&cluster.bootstrap(), &store.url())),
    ] {
        let seconds = sorted(learning_times(&cluster, proxy));
        println!("| {name} | {:.2} s | {:.2} s |", seconds[SAMPLES / 2], seconds[SAMPLES - 1]);
    }
    println!("\n| Flood, records a second | Following | Write: median | p99 | Peak memory | Most lag |");
    for rate in [100_000, usize::MAX, 100_000, usize::MAX] {
        ["false", "true"].into_iter().for_each(|follows| flood(&cluster, rate, follows));
    }
    println!("\n| Topics x partitions | Requests a second | Of them fetches | The proxy's CPU |");
    for (topics, partitions) in [(1, 10), (100, 100)] {
        idle_cost(&cluster, topics, partitions);
    }
}

fn sorted(mut values: Vec<f64>) -> Vec<f64> {
    values.sort_by(f64::total_cmp);
    values
}

fn bypassed(proxy: &Proxy) -> f64 {
    proxy.metrics().sum("kdedup_bypassed_records_total", &[])
}

fn learning_times(cluster: &Cluster, proxy: Proxy) -> Vec<f64> {
    let topic = cluster.topic("learnt", 1);
    let proxy = proxy.args(&["--topic", &topic.name]).started();
    proxy.wait_until_followed(&topic);
    let sample = |number: usize| {
        // Spread evenly over the second between two looks.
        sleep(Duration::from_secs(1).mul_f64(number as f64 / SAMPLES as f64));
        write(&cluster.bootstrap(), &topic, 0, &Batch::keys([number.to_string()]));
        let written = Instant::now();
        while bypassed(&proxy) <= number as f64 {
            assert!(written.elapsed() < WATCHED_FOR, "it was never learnt");
            sleep(Duration::from_millis(5));
        }
        written.elapsed().as_secs_f64()
    };
    (0..SAMPLES).map(sample).collect()
}

/// One producer writes a record every 2 ms through the proxy, while another floods the same topic past it.
fn flood(cluster: &Cluster, rate: usize, follows: &str) {
    let topic = cluster.topic("flooded", 2);
    let settings = ["--topic", &topic.name, "--memory", "64MiB", "--follow", follows];
    let mut proxy = Proxy::to(&cluster.bootstrap()).args(&settings).started();
    proxy.wait_until_warm(&topic);
    let (done, began, mut lag) = (AtomicBool::new(false), Instant::now(), 0f64);
    let (millis, flooded) = scope(|scope| {
        let flooding = scope.spawn(|| write_past(cluster, &topic, rate, &done));
        let writing = scope.spawn(|| {
            let (_stop, mut connection, mut millis) =
                (RaiseOnDrop(&done), proxy.connect(&topic, 0), Vec::new());
            while began.elapsed() < WATCHED_FOR {
                let (batch, sent) = (Batch::keys([format!("own-{}", millis.len())]), Instant::now());
                assert_eq!(connection.produce(&topic, 0, &batch).error_code, 0);
                millis.push(sent.elapsed().as_secs_f64() * 1000.0);
                sleep(Duration::from_millis(2));
            }
            sorted(millis)
        });
        while !done.load(SeqCst) {
            lag = lag.max(proxy.metrics().sum("kdedup_follow_lag_seconds", &[]));
            sleep(Duration::from_millis(250));
        }
        (writing.join().unwrap(), flooding.join().unwrap())
    });
    println!(
        "| {:.0} | {follows} | {:.2} ms | {:.2} ms | {} MiB | {lag:.1} s |",
        flooded as f64 / WATCHED_FOR.as_secs_f64(),
        millis[millis.len() / 2],
        millis[millis.len() * 99 / 100],
        proxy.process().memory_bytes("VmHWM") >> 20,
    );
    proxy.kill();
    cluster.delete_topic(&topic);
}

fn write_past(cluster: &Cluster, topic: &Topic, rate: usize, done: &AtomicBool) -> usize {
    let (mut leader, began, mut written) =
        (Connection::to_leader(&cluster.bootstrap(), topic, 1), Instant::now(), 0);
    while !done.load(SeqCst) {
        let batch = Batch::keys((written..written + FLOOD_BATCH).map(usize::to_be_bytes));
        assert_eq!(leader.produce(topic, 1, &batch).error_code, 0);
        written += FLOOD_BATCH;
        sleep(Duration::from_secs_f64(written as f64 / rate as f64).saturating_sub(began.elapsed()));
    }
    written
}

fn idle_cost(cluster: &Cluster, topics: usize, partitions: i32) {
    let prefix = format!("idle{topics}");
    let all: Vec<_> = (0..topics).map(|_| cluster.topic(&prefix, partitions)).collect();
    let network = Network::to(&cluster.bootstrap());
    let mut proxy = Proxy::to(&network.bootstrap()).args(&["--topic", &format!("{prefix}-*")]).started();
    all.iter().for_each(|topic| proxy.wait_until_warm(topic));
    proxy.wait_until_followed(&all[0]);
    let (before, cpu_before) = (network.traffic(), cpu_seconds(proxy.process().pid()));
    sleep(WATCHED_FOR);
    let (after, seconds) = (network.traffic(), WATCHED_FOR.as_secs_f64());
    println!(
        "| {topics} x {partitions} | {:.2} | {} | {:.1}% of a core |",
        (after.other_requests - before.other_requests) as f64 / seconds,
        after.fetch_requests - before.fetch_requests,
        100.0 * (cpu_seconds(proxy.process().pid()) - cpu_before) / seconds,
    );
}

fn cpu_seconds(pid: u32) -> f64 {
    let stat = std::fs::read_to_string(format!("/proc/{pid}/stat")).unwrap();
    let ticks = stat
        .rsplit_once(") ")
        .unwrap()
        .1
        .split(' ')
        .skip(11)
        .take(2)
        .map(|ticks| ticks.parse::<f64>().unwrap());
    ticks.sum::<f64>() / 100.0
}
