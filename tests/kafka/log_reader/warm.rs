//! A window is filled from the log: with all that is committed, and with nothing else.

use std::io::Write;

use kafka_protocol::messages::ApiKey;
use serde_json::Value;

use super::{MINUTE_MS, delete_below, passed, slow_committer, write, write_numbered};
use crate::support::admin::Topic;
use crate::support::cluster::{Cluster, RELAYED};
use crate::support::driver::{Client, Driver, Options};
use crate::support::process::{self, Signal};
use crate::support::proxy::Proxy;
use crate::support::raw::{Batch, Record, now_ms};
use crate::support::relay::Fault;
use crate::support::{unique, wait_until};

const NONE: [&str; 0] = [];
const PROBES: usize = 600;

fn aged(minutes: i64, batch: Batch) -> Batch {
    Batch { timestamp: now_ms() - minutes * MINUTE_MS, ..batch }
}

fn tombstone(key: &str) -> Batch {
    Batch::of([Record::tombstone(key)])
}

fn gauge(proxy: &Proxy, name: &str, topic: &Topic) -> u64 {
    proxy.metrics().sum(name, &[("topic", &topic.name)]) as u64
}

/// `/readyz` alone would not do on a slow machine, as it gives up waiting.
fn wait_until_warm(proxy: &Proxy, topic: &Topic) {
    wait_until("warming to end", || {
        let status: Value = serde_json::from_str(&proxy.get("/api/status").unwrap()).unwrap();
        let is_warm = |entry: &Value| entry["topic"] == topic.name && entry["log_read"]["active"] == false;
        status["topics"].as_array().unwrap().iter().any(is_warm)
    });
}

fn warmed(topic: &Topic, args: &[&str]) -> Proxy {
    let proxy =
        Proxy::to(&Cluster::shared().bootstrap()).args(&["--topic", &topic.name]).args(args).started();
    wait_until_warm(&proxy, topic);
    proxy
}

#[test]
fn without_its_state_a_ready_proxy_drops_a_replay_but_not_what_was_aborted() {
    let cluster = Cluster::shared();
    let topic = cluster.topic("warm", 3);
    let keys = |kind: &'static str| (0..2000).map(move |number| format!("{kind}-{number}"));
    let mut proxy = Proxy::deduplicating(cluster, &topic);
    let mut producer =
        Driver::producer(Client::Java, &proxy.bootstrap(), &Options::transactional(&unique("warm")));
    for (kind, commits) in [("aborted", false), ("committed", true)] {
        producer.begin().unwrap();
        producer.produce(&topic, keys(kind));
        if commits { producer.commit() } else { producer.abort() }.unwrap();
    }
    producer.open(&proxy.bootstrap(), &Options { codec: Some("zstd"), ..Options::default() }).unwrap();
    producer.produce(&topic, keys("plain"));
    let before = cluster.log(&topic);
    assert_eq!(before.len(), 4000);

    proxy.kill();
    std::fs::remove_dir_all(proxy.state_dir()).unwrap();
    proxy.start();
    producer.open(&proxy.bootstrap(), &Options::default()).unwrap();
    producer.produce(&topic, keys("plain").chain(keys("committed")).rev());
    assert!(cluster.log(&topic) == before, "the replay added records");
    producer.produce(&topic, keys("aborted"));
    assert_eq!(cluster.keys(&topic).iter().filter(|key| key.starts_with("aborted")).count(), 2000);
}

#[test]
fn only_timestamps_inside_the_window_justify_drops() {
    let cluster = Cluster::shared();
    for (args, expected) in [
        (&[][..], &["ancient", "old", "future", "late"][..]),
        (&["--warm-lookback", "1h"], &["ancient", "future"]),
        (&["--warm", "false"], &["ancient", "old", "future", "recent", "late"]),
    ] {
        let topic = cluster.topic("warm", 1);
        for (key, minutes) in [("ancient", 90), ("old", 30), ("future", -30), ("recent", 2), ("late", 30)] {
            write(&cluster.bootstrap(), &topic, 0, &aged(minutes, Batch::keys([key])));
        }
        let proxy = Proxy::to(&cluster.bootstrap()).args(&["--topic", &topic.name]).args(args).started();
        assert_eq!(
            passed(cluster, &proxy, &topic, &["ancient", "old", "future", "recent", "late"]),
            expected
        );
        if args.is_empty() {
            proxy.wait_for_log("--warm-lookback");
        }
    }
}

#[test]
fn the_brokers_time_counts_where_a_topic_keeps_it() {
    let cluster = Cluster::shared();
    let topic = cluster.create_topic(&unique("warm"), 1, &[("message.timestamp.type", "LogAppendTime")]);
    write(&cluster.bootstrap(), &topic, 0, &aged(90, Batch::keys(["replayed"])));
    assert_eq!(passed(cluster, &warmed(&topic, &[]), &topic, &["replayed"]), NONE);
}

#[test]
fn a_tombstone_outweighs_all_before_it_whatever_its_timestamp() {
    let cluster = Cluster::shared();
    let topic = cluster.topic("warm", 1);
    let direct = |batch| write(&cluster.bootstrap(), &topic, 0, &batch);
    direct(Batch::keys(["far", "far-and-old", "far-and-future", "kept"]));
    // More than the reader takes at once.
    write_numbered(&cluster.bootstrap(), &topic, 0, 0..270_000);
    direct(tombstone("far"));
    direct(aged(90, tombstone("far-and-old")));
    direct(aged(-30, tombstone("far-and-future")));
    direct(Batch::keys(["near", "back"]));
    direct(Batch::of([Record::tombstone("near"), Record::tombstone("back"), Record::new("back", "again")]));

    let proxy = warmed(&topic, &[]);
    // The four deleted keys stay in the window, below their floors.
    assert_eq!(gauge(&proxy, "kdedup_window_keys", &topic), 270_006);
    let keys = ["far", "far-and-old", "far-and-future", "near", "back", "kept", "k0", "k269999"];
    assert_eq!(passed(cluster, &proxy, &topic, &keys), keys[..4]);
}

#[test]
fn a_restart_catches_up_from_its_position() {
    let cluster = Cluster::shared();
    let topic = cluster.topic("warm", 1);
    let direct = |batch| write(&cluster.bootstrap(), &topic, 0, &batch);
    let mut proxy = warmed(&topic, &[]);
    write(&proxy.bootstrap(), &topic, 0, &Batch::keys(["saved", "deleted"]));
    proxy.kill();
    direct(Batch::keys(["expired"]));
    direct(aged(90, Batch::keys(["missed"])));
    direct(aged(90, tombstone("deleted")));
    // The saved position now lies below the start of the log.
    delete_below(cluster, &topic, 3);
    proxy.start();
    wait_until_warm(&proxy, &topic);
    assert_eq!(
        passed(cluster, &proxy, &topic, &["saved", "missed", "deleted", "expired"]),
        ["deleted", "expired"]
    );
}

#[test]
fn a_topic_recreated_while_the_proxy_was_down_is_read_afresh() {
    let cluster = Cluster::shared();
    let old = cluster.topic("warm", 1);
    let mut proxy = warmed(&old, &[]);
    write(&proxy.bootstrap(), &old, 0, &Batch::keys(["old", "older", "oldest"]));
    assert!(proxy.terminate().success());
    cluster.delete_topic(&old);
    let new = cluster.create_topic(&old.name, 1, &[]);
    write(&cluster.bootstrap(), &new, 0, &Batch::keys(["new"]));
    proxy.start();
    assert_eq!(passed(cluster, &proxy, &new, &["old", "new"]), ["old"]);
}

#[test]
fn what_was_forgotten_is_not_read_back() {
    let cluster = Cluster::shared();
    let topic = cluster.topic("warm", 1);
    write(&cluster.bootstrap(), &topic, 0, &Batch::keys(["a", "b"]));
    let mut proxy = warmed(&topic, &[]);
    assert!(proxy.cli(&["forget", "--topic", &topic.name, "--admin", &proxy.admin()]).status.success());
    proxy.kill();
    write(&cluster.bootstrap(), &topic, 0, &Batch::keys(["later"]));
    proxy.start();
    assert_eq!(passed(cluster, &proxy, &topic, &["a", "later"]), ["a"]);

    // Another scope makes another window, which is read from nothing.
    proxy.kill();
    let proxy = proxy.args(&["--scope", "partition"]).started();
    assert_eq!(passed(cluster, &proxy, &topic, &["a", "b", "later"]), ["b"]);
}

#[test]
fn a_rule_added_by_reload_is_warmed() {
    let cluster = Cluster::shared();
    let topic = cluster.topic("warm", 2);
    write(&cluster.bootstrap(), &topic, 1, &Batch::keys(["a"]));
    let proxy = Proxy::to(&cluster.bootstrap()).config("").started();
    proxy.write_config(&format!("[[rule]]\ntopics = [\"{}*\"]", topic.name));
    proxy.signal(Signal::HUP);
    wait_until_warm(&proxy, &topic);
    assert_eq!(passed(cluster, &proxy, &topic, &["a", "b"]), ["b"]);
}

#[test]
fn an_open_transaction_counts_only_once_it_commits() {
    let cluster = Cluster::shared();
    let topic = cluster.topic("warm", 1);
    write(&cluster.bootstrap(), &topic, 0, &Batch::keys(["deleted"]));
    let [mut committing, mut aborting] = [["open", "committed"], ["open too", "aborted"]].map(|keys| {
        let mut producer = slow_committer(cluster);
        producer.begin().unwrap();
        producer.produce(&topic, keys);
        producer.produce(&topic, (0..PROBES).map(|number| format!("{}-{number}", keys[1])));
        producer
    });
    write(
        &cluster.bootstrap(),
        &topic,
        0,
        &Batch::of([Record::tombstone("deleted"), Record::new("plain", "v")]),
    );

    let proxy = warmed(&topic, &[]);
    assert_eq!(passed(cluster, &proxy, &topic, &["open", "deleted", "plain"]), ["open", "deleted"]);
    aborting.abort().unwrap();
    committing.commit().unwrap();
    // A probe that passes is in the window from then on, so each is good for one try.
    let is_learnt = |number| {
        std::thread::sleep(std::time::Duration::from_millis(100));
        passed(cluster, &proxy, &topic, &[&format!("committed-{number}")]).is_empty()
    };
    assert!((0..PROBES).any(is_learnt), "the commit was never learnt");
    assert_eq!(passed(cluster, &proxy, &topic, &["committed", "aborted"]), ["aborted"]);
}

#[test]
fn a_committed_transaction_counts_behind_another_producers_open_one() {
    let cluster = Cluster::shared();
    let topic = cluster.topic("warm", 1);
    let [mut hanging, mut busy] = [(); 2].map(|()| slow_committer(cluster));
    hanging.begin().unwrap();
    hanging.produce(&topic, ["hanging"]);
    for (key, commits) in [("aborted", false), ("committed", true), ("aborted later", false)] {
        busy.begin().unwrap();
        busy.produce(&topic, [key]);
        if commits { busy.commit() } else { busy.abort() }.unwrap();
    }
    // The broker takes this only once the earlier markers are written.
    busy.begin().unwrap();
    busy.produce(&topic, ["open"]);

    let keys = ["hanging", "aborted", "committed", "aborted later", "open"];
    let passed = passed(cluster, &warmed(&topic, &[]), &topic, &keys);
    assert_eq!(passed, ["hanging", "aborted", "aborted later", "open"]);
}

#[test]
fn traffic_flows_and_progress_shows_while_the_log_is_read() {
    // A Fetch names no topic, so holding one takes a cluster of its own. It may as well be an older one.
    let cluster = Cluster::with_nodes(1).kafka_3().start();
    let topic = cluster.topic("warm", 1);
    write(&cluster.bootstrap(), &topic, 0, &Batch::keys(["early", "deleted", "logged"]));
    let held = cluster.relay.trap(ApiKey::Fetch, "kdedup", Fault::HoldResponse);
    let mut proxy = Proxy::to(&cluster.bootstrap_of(RELAYED)).args(&["--topic", &topic.name]);
    proxy.spawn();
    held.wait();

    assert!(matches!(proxy.get("/readyz"), Err(ureq::Error::StatusCode(503))));
    assert_eq!(gauge(&proxy, "kdedup_warming_offsets_left", &topic), 3);
    let status = proxy.cli(&["status", "--admin", &proxy.admin()]);
    assert!(String::from_utf8_lossy(&status.stdout).contains("warming"), "{status:?}");
    assert_eq!(passed(&cluster, &proxy, &topic, &["early", "early"]), ["early"]);
    assert_eq!(proxy.metrics().sum("kdedup_unsure_total", &[("reason", "warming")]), 1.0);
    write(&proxy.bootstrap(), &topic, 0, &tombstone("deleted"));

    held.release();
    wait_until_warm(&proxy, &topic);
    proxy.wait_for_route("/readyz");
    assert_eq!(gauge(&proxy, "kdedup_warming_offsets_left", &topic), 0);
    assert_eq!(passed(&cluster, &proxy, &topic, &["early", "deleted", "logged"]), ["deleted"]);
}

#[test]
fn a_journal_that_lost_a_tombstone_is_believed_only_after_the_log_is_read() {
    let cluster = Cluster::with_nodes(1).start();
    let topic = cluster.topic("warm", 1);
    let mut proxy = Proxy::to(&cluster.bootstrap_of(RELAYED)).args(&["--topic", &topic.name]).started();
    write(&proxy.bootstrap(), &topic, 0, &Batch::keys(["kept", "deleted", "deleted too"]));
    assert!(proxy.terminate().success());
    let earlier = proxy.dir.join("earlier");
    process::run(process::command("cp").arg("-r").args([&proxy.state_dir(), &earlier]));
    proxy.start();
    let tombstones = Batch::of(["deleted", "deleted too"].map(Record::tombstone));
    write(&proxy.bootstrap(), &topic, 0, &aged(90, tombstones));
    proxy.kill();

    // As after a power cut: the journal's end is gone, and what is left of it is torn.
    std::fs::remove_dir_all(proxy.state_dir()).unwrap();
    std::fs::rename(earlier, proxy.state_dir()).unwrap();
    let files = std::fs::read_dir(proxy.state_dir()).unwrap().map(|entry| entry.unwrap().path());
    let journal = files.filter(|path| path.to_string_lossy().contains("journal-")).max().unwrap();
    std::fs::File::options().append(true).open(journal).unwrap().write_all(&[0xa5; 64]).unwrap();

    let held = cluster.relay.trap(ApiKey::Fetch, "kdedup", Fault::HoldResponse);
    proxy.spawn();
    held.wait();
    proxy.wait_for_log("damaged");
    assert_eq!(passed(&cluster, &proxy, &topic, &["deleted"]), ["deleted"]);
    held.release();
    wait_until_warm(&proxy, &topic);
    assert_eq!(passed(&cluster, &proxy, &topic, &["kept", "deleted too", "deleted"]), ["deleted too"]);
}

#[test]
fn after_a_restart_a_write_waits_for_the_tombstones_that_the_proxy_has_missed() {
    let cluster = Cluster::shared();
    let topic = cluster.topic("missed", 1);
    let mut proxy = Proxy::to(&cluster.bootstrap_of(RELAYED)).args(&["--topic", &topic.name]).started();
    write(&proxy.bootstrap(), &topic, 0, &Batch::keys(["deleted", "kept"]));
    proxy.kill();
    write(&cluster.bootstrap(), &topic, 0, &tombstone("deleted"));
    let slow = Fault::DelayResponse(std::time::Duration::from_secs(2));
    let trap = cluster.relay.trap(ApiKey::ListOffsets, &topic.name, slow);
    // Whichever of the proxy's two tasks asks first.
    cluster.relay.trap(ApiKey::ListOffsets, &topic.name, slow);
    proxy.spawn();
    trap.wait();
    assert_eq!(passed(cluster, &proxy, &topic, &["deleted", "kept"]), ["deleted"]);
}
