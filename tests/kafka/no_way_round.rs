//! No way round: consumers, groups and tools work through the proxy, and never learn a broker's address.

use std::collections::HashSet;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use crate::support::admin::Topic;
use crate::support::cluster::{Cluster, PLAINTEXT, RELAYED};
use crate::support::driver::Client::{self, FranzGo, Java, Librdkafka};
use crate::support::driver::{Driver, Options};
use crate::support::process::{self, scratch};
use crate::support::proxy::Proxy;
use crate::support::{RaiseOnDrop, assert_same_keys, numbered, unique, wait_until};

#[test]
fn leader_moves_and_a_killed_broker_lose_nothing_and_show_no_client_the_way_round() {
    let cluster = Cluster::with_nodes(3).quick_failover().start();
    let topic = cluster.topic("failover", 3);
    let mut proxy = Proxy::to(&cluster.bootstrap_of(RELAYED)).args(&["--topic", &topic.name]).started();
    cluster.configure_group("share-Java", "share.auto.offset.reset", "earliest");
    let bootstrap = proxy.bootstrap();
    let start = |client, group_protocol| {
        let mut driver = Driver::spawn(client);
        cluster.relay.watch(driver.process.pid());
        driver.open(&bootstrap, &Options { group_protocol, ..Options::idempotent() }).unwrap();
        driver
    };
    let mut producers = Client::MAIN.map(|client| start(client, None));
    let mut consumers = [(Java, "share"), (Java, "consumer"), (Librdkafka, "classic"), (FranzGo, "classic")]
        .map(|(client, protocol)| (start(client, Some(protocol)), format!("{protocol}-{client:?}")));

    let (stop, total) = (AtomicBool::new(false), OnceLock::new());
    let (produced, consumed) = ([0; 3].map(AtomicUsize::new), [0; 4].map(AtomicUsize::new));
    let all_advance = || {
        for count in produced.iter().chain(&consumed) {
            let before = count.load(SeqCst);
            wait_until("every client to go on", || count.load(SeqCst) > before);
        }
    };
    std::thread::scope(|scope| {
        for ((driver, group), count) in consumers.iter_mut().zip(&consumed) {
            scope.spawn(|| consume_all(driver, &topic, group, count, &total));
        }
        std::thread::scope(|scope| {
            let _stop = RaiseOnDrop(&stop);
            for (driver, count) in producers.iter_mut().zip(&produced) {
                scope.spawn(|| produce_until(driver, &topic, count, &stop));
            }
            for partition in [0, 1, 2, 0] {
                all_advance();
                cluster.move_leader(&topic, partition);
            }
            all_advance();
            cluster.kill(cluster.leader(&topic, 0));
            cluster.wait_for_in_sync(&topic, 2);
            all_advance();
        });
        // One more record wakes the consumers that had already read all the others.
        let end = produced.iter().map(|count| count.load(SeqCst)).max().unwrap();
        total.set(end + 1).unwrap();
        producers[0].produce(&topic, numbered(end..end + 1));
    });

    let keys = cluster.keys(&topic);
    let distinct: HashSet<_> = keys.iter().cloned().collect();
    let unsure = proxy.metrics().sum("kdedup_unsure_total", &[]) as usize;
    assert!(keys.len() - distinct.len() <= unsure, "{} duplicates", keys.len() - distinct.len());
    assert_same_keys(distinct, numbered(0..*total.get().unwrap()));
    for driver in producers.iter().chain(consumers.iter().map(|(driver, _)| driver)) {
        assert_eq!(
            cluster.relay.connections_from(driver.process.pid()),
            0,
            "{:?} dialled a broker",
            driver.client
        );
    }
    assert!(proxy.is_running());
}

/// Every producer sends the same keys, each at its own pace.
fn produce_until(driver: &mut Driver, topic: &Topic, count: &AtomicUsize, stop: &AtomicBool) {
    while !stop.load(SeqCst) {
        let first = count.load(SeqCst);
        driver.produce(topic, numbered(first..first + 100));
        count.store(first + 100, SeqCst);
        std::thread::sleep(Duration::from_millis(50));
    }
}

fn consume_all(
    driver: &mut Driver,
    topic: &Topic,
    group: &str,
    count: &AtomicUsize,
    total: &OnceLock<usize>,
) {
    let mut seen = HashSet::new();
    while total.get() != Some(&seen.len()) {
        seen.extend(driver.consume(topic, group, 1));
        count.store(seen.len(), SeqCst);
    }
}

#[test]
fn classic_and_new_groups_resume_from_their_committed_offsets() {
    let cluster = Cluster::shared();
    for (client, protocol) in
        [(Java, "classic"), (Java, "consumer"), (Librdkafka, "classic"), (Librdkafka, "consumer")]
    {
        let topic = cluster.topic("groups", 3);
        let proxy = Proxy::deduplicating(cluster, &topic);
        let options = Options { group_protocol: Some(protocol), ..Options::default() };
        let mut driver = Driver::spawn(client);
        for keys in [numbered(0..30), numbered(30..60)] {
            driver.open(&proxy.bootstrap(), &options).unwrap();
            driver.produce(&topic, keys.clone().chain(keys.clone()));
            assert_same_keys(driver.consume(&topic, &topic.name, 30), keys);
        }
    }
}

#[test]
fn command_line_tools_work_and_show_only_the_proxy() {
    let cluster = Cluster::shared();
    let name = unique("tools");
    let proxy = Proxy::to(&cluster.bootstrap()).args(&["--topic", &name]).started();
    let input = scratch("tools").join("input");
    std::fs::write(&input, "a\t1\nb\t2\na\t3\n").unwrap();
    let tool = |line: &str| {
        let mut java = process::java(&["kafka"]);
        java.args(format!("{line} --bootstrap-server {}", proxy.bootstrap()).split(' '));
        process::run(java.stdin(std::fs::File::open(&input).unwrap()))
    };
    let tools = "org.apache.kafka.tools";

    tool(&format!("{tools}.TopicCommand --create --topic {name} --config retention.ms=86400000"));
    let described = tool(&format!("{tools}.TopicCommand --describe --topic {name}"));
    assert!(described.contains("retention.ms=86400000"), "{described}");
    tool(&format!("{tools}.ConsoleProducer --topic {name} --reader-property parse.key=true"));
    let consumer = format!("{tools}.consumer.ConsoleConsumer --topic {name} --group {name} --from-beginning");
    assert_eq!(tool(&format!("{consumer} --max-messages 2")), "1\n2\n");
    assert_eq!(tool(&format!("{tools}.GetOffsetShell --topic {name}")), format!("{name}:0:2\n"));

    let listings = [
        tool(&format!("{tools}.consumer.group.ConsumerGroupCommand --describe --state --group {name}")),
        tool(&format!("{tools}.BrokerApiVersionsCommand")),
        tool(&format!("{tools}.ClusterTool list-endpoints")),
        process::run(process::command("kcat").args(["-L", "-t", &name, "-b", &proxy.bootstrap()])),
    ];
    for listing in listings {
        let shows = |port: &str| listing.split([' ', ':', '\n']).any(|word| word == port);
        let own_port = |node| cluster.address(node, PLAINTEXT).rsplit(':').next().unwrap().to_owned();
        assert!(!cluster.node_ids().any(|node| shows(&own_port(node))), "{listing}");
        assert!(
            cluster.node_ids().any(|node| shows(&proxy.ports.port(1 + node as u16).to_string())),
            "{listing}"
        );
    }
}
