//! Writes go on, and an operator stays in charge, while the shared store is away.

use std::sync::Arc;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::{ApiKey, ProduceRequest};

use super::fleet::{NOT_ENOUGH_REPLICAS, produce, rule, start};
use crate::support::admin::Topic;
use crate::support::cluster::{Cluster, RELAYED};
use crate::support::driver::{Client, Driver, Options};
use crate::support::fleet::Fleet;
use crate::support::process::{self, Signal};
use crate::support::proxy::Proxy;
use crate::support::raw::{Batch, Connection, Record, Sent, produce_request};
use crate::support::relay::{Fault, Trap};
use crate::support::valkey::{Servers, balance};
use crate::support::{unique, wait_until};

/// Where a replica reaches the store through a balancer of its own.
const DETOUR: &str = "127.0.0.22";

fn status_text(proxy: &Proxy) -> String {
    String::from_utf8(proxy.cli(&["status", "--admin", &proxy.admin()]).stdout).unwrap()
}

fn wait_until_away(fleet: &Fleet) {
    for replica in &fleet.replicas {
        wait_until("the store to be missed", || replica.status()["store"]["unknown"] == true);
    }
}

#[test]
fn records_flow_while_the_store_is_down_and_the_log_fills_the_hole() {
    let (topic, mut servers, mut fleet) = start(1, "");
    let producer = fleet.connect(0).init_producer();
    assert_eq!(produce(&fleet, 0, &topic, &Batch::keys(["a", "b", "b"]).numbered(producer, 0)), 0);
    servers.call::<()>(0, &["SAVE"]);
    servers.process(0).kill();

    assert_eq!(produce(&fleet, 1, &topic, &Batch::keys(["b", "c"])), 0);
    assert_eq!(fleet.sum("kdedup_unsure_total", &topic, ("reason", "store_away")), 2);
    // A producer that has been elsewhere is recognised.
    for (replica, key, sequence) in [(2, "d", 3), (0, "e", 4), (2, "f", 5)] {
        assert_eq!(produce(&fleet, replica, &topic, &Batch::keys([key]).numbered(producer, sequence)), 0);
    }

    // The replica that knew of `c` is gone, so only the log can tell.
    fleet.replicas.remove(1);
    servers.boot(0);
    fleet.wait_until_warm(&topic);
    assert_eq!(produce(&fleet, 2, &topic, &Batch::keys(["c", "g", "e"]).numbered(producer, 6)), 0);
    assert_eq!(Cluster::shared().keys(&topic), ["a", "b", "b", "c", "d", "e", "f", "g"]);
}

#[test]
fn no_replica_trusts_a_ledger_that_its_producer_has_left_behind() {
    let (topic, mut servers, mut fleet) = start(1, "");
    let producer = fleet.connect(0).init_producer();
    assert_eq!(produce(&fleet, 0, &topic, &Batch::keys(["a", "a"]).numbered(producer, 0)), 0);
    servers.process(0).signal(Signal::STOP);
    wait_until_away(&fleet);
    assert_eq!(produce(&fleet, 1, &topic, &Batch::keys(["b"]).numbered(producer, 2)), 0);
    // It never gets to tell the store, which has lost nothing.
    fleet.replicas.remove(1);
    servers.process(0).signal(Signal::CONT);
    fleet.wait_until_warm(&topic);
    assert_eq!(produce(&fleet, 2, &topic, &Batch::keys(["c", "a"]).numbered(producer, 3)), 0);
    assert_eq!(produce(&fleet, 0, &topic, &Batch::keys(["d"]).numbered(producer, 5)), 0);
    assert_eq!(Cluster::shared().keys(&topic), ["a", "b", "c", "d"]);
}

#[test]
fn real_idempotent_producers_go_on_through_an_outage_with_no_error() {
    let (topic, mut servers, fleet) = start(1, "");
    let mut drivers =
        Client::MAIN.map(|client| Driver::producer(client, &fleet.bootstrap(), &Options::idempotent()));
    let (mut wanted, mut round) = (Vec::new(), 0);
    let mut send_all = |copies| {
        for driver in &mut drivers {
            round += 1;
            driver.produce(&topic, vec![format!("key-{round}"); copies]);
            wanted.push(format!("key-{round}"));
        }
    };
    send_all(2);
    servers.process(0).signal(Signal::STOP);
    wait_until_away(&fleet);
    send_all(1);
    servers.process(0).signal(Signal::CONT);
    fleet.wait_until_warm(&topic);
    send_all(2);
    servers.process(0).kill();
    send_all(1);
    servers.boot(0);
    fleet.wait_until_warm(&topic);
    send_all(2);
    assert_eq!(Cluster::shared().keys(&topic), wanted);
}

#[test]
fn a_full_store_stops_no_idempotent_producer() {
    let (topic, servers, fleet) = start(1, "");
    let producer = fleet.connect(0).init_producer();
    assert_eq!(produce(&fleet, 0, &topic, &Batch::keys(["a", "a"]).numbered(producer, 0)), 0);
    servers.call::<()>(0, &["CONFIG", "SET", "maxmemory", "1"]);
    assert_eq!(produce(&fleet, 1, &topic, &Batch::keys(["b"]).numbered(producer, 2)), 0);
    let ids: Vec<_> = Cluster::shared().log(&topic).iter().map(|record| record.producer_id).collect();
    assert_eq!(ids, [producer.producer_id; 2]);
}

#[test]
fn a_refused_connection_is_not_taken_for_an_outage_of_all() {
    let (cluster, servers) = (Cluster::shared(), Servers::single());
    let [plain, table] = ["plain", "table"].map(|name| cluster.topic(name, 1));
    let detour = balance(DETOUR, servers.port(0)..=servers.port(0), &["127.0.0.1"]);
    let [cut_off, other] = [servers.url().replace("127.0.0.1", DETOUR), servers.url()].map(|url| {
        Proxy::on_valkey(&cluster.bootstrap(), &url)
            .config(&(rule(&plain) + &rule(&table)))
            .args(&["--warm", "false"])
            .started()
    });
    let send = |proxy: &Proxy, topic, record| {
        let request =
            produce_request(-1, &[(topic, 0, Batch::of([record]).encode())]).with_timeout_ms(10_000);
        proxy.connect(topic, 0).call(9, &request).responses[0].partition_responses[0].error_code
    };
    assert_eq!(send(&cut_off, &table, Record::tombstone("earlier")), 0);
    for topic in [&plain, &table] {
        assert_eq!(send(&other, topic, Record::new("k", "1")), 0);
    }
    let head = || {
        let catalog: Vec<String> = servers.call(0, &["KEYS", "*:catalog"]);
        String::from_utf8_lossy(&servers.call::<Vec<u8>>(0, &["HGET", &catalog[0], "head"])).into_owned()
    };
    // Once for its rule, and once as a topic with tombstones.
    wait_until("the catalog to know of the tombstone", || head().matches(&table.name).count() == 2);
    let beats: Vec<String> = servers.call(0, &["KEYS", "*:beats2"]);
    let beats = || servers.call::<Vec<Vec<u8>>>(0, &["HVALS", &beats[0]]);
    for _ in 0..3 {
        let before = beats();
        wait_until("a heartbeat of each", || beats().iter().all(|beat| !before.contains(beat)));
    }
    drop(detour);

    assert_eq!(send(&cut_off, &table, Record::tombstone("k")), 0);
    assert_eq!(send(&other, &table, Record::new("k", "2")), 0);
    assert_eq!(cluster.log(&table).last().unwrap().value(), "2");
    // The others go on dropping on a topic that has never had a tombstone.
    assert_eq!(send(&cut_off, &plain, Record::tombstone("k")), NOT_ENOUGH_REPLICAS);
    assert_eq!(send(&other, &plain, Record::new("k", "2")), 0);
    assert_eq!(cluster.keys(&plain), ["k"]);
    assert!(status_text(&cut_off).contains("1 batches were refused in the last minute"));
}

#[test]
fn status_says_what_it_cannot_know_and_replicas_stay_ready() {
    let (topic, mut servers, fleet) = start(1, "");
    assert_eq!(produce(&fleet, 0, &topic, &Batch::keys(["a"])), 0);
    servers.process(0).kill();
    wait_until_away(&fleet);
    let text = status_text(&fleet.replicas[0]);
    for part in ["renumbered is unknown", "unknown of 1h", "transactional writes"] {
        assert!(text.contains(part) && !text.contains("can bypass"), "{text}");
    }
    fleet.replicas.iter().for_each(|replica| drop(replica.get("/readyz").unwrap()));
}

#[test]
fn a_reload_to_observe_stops_that_replicas_drops_at_once() {
    let (topic, mut servers, mut fleet) = start(1, "");
    let brake = |proxy: &Proxy| {
        proxy.write_config(&(rule(&topic) + "action = \"observe\""));
        proxy.signal(Signal::HUP);
        proxy.wait_for_log("reloaded");
    };
    let actions = |proxy: &Proxy| {
        let status = proxy.status();
        [&status["rules"][0], &status["topics"][0]["rule"]]
            .map(|rule| rule["action"].as_str().unwrap().to_owned())
    };
    fleet.replicas.remove(2);
    brake(&fleet.replicas[0]);
    assert_eq!(produce(&fleet, 0, &topic, &Batch::keys(["a", "a"])), 0);
    assert_eq!(produce(&fleet, 1, &topic, &Batch::keys(["a", "b", "b"])), 0);
    assert_eq!([0, 1].map(|replica| actions(&fleet.replicas[replica])), [["observe"; 2], ["drop"; 2]]);
    assert_eq!(fleet.replicas[0].unsure(&topic, "braked"), 1);

    servers.process(0).signal(Signal::STOP);
    wait_until_away(&fleet);
    brake(&fleet.replicas[1]);
    servers.process(0).signal(Signal::CONT);
    fleet.wait_until_warm(&topic);
    assert_eq!(produce(&fleet, 1, &topic, &Batch::keys(["b"])), 0);
    assert_eq!(Cluster::shared().keys(&topic), ["a", "a", "b", "b"]);
}

#[test]
fn a_backup_is_no_failover() {
    let (topic, servers, fleet) = start(1, "");
    let options = Options::transactional(&unique("id"));
    let mut driver = Driver::producer(Client::Java, &fleet.bootstrap(), &options);
    driver.begin().unwrap();
    driver.produce(&topic, ["a", "a"]);
    let replication_id = || {
        let info: String = servers.call(0, &["INFO", "replication"]);
        info.lines().find(|line| line.starts_with("master_replid:")).unwrap().to_owned()
    };
    let before = replication_id();
    servers.call::<()>(0, &["CONFIG", "SET", "repl-diskless-sync-delay", "0"]);
    let port = servers.port(0).to_string();
    process::run(
        process::command("redis-cli")
            .args(["-p", &port, "--rdb"])
            .arg(process::scratch("backup").join("rdb")),
    );
    assert_ne!(replication_id(), before);
    driver.produce(&topic, ["a", "b"]);
    driver.commit().unwrap();
    assert_eq!(Cluster::shared().keys(&topic), ["a", "b"]);
    assert!(fleet.replicas.iter().all(|replica| !replica.log().contains("failed over")));
}

#[test]
fn a_retry_does_not_wait_for_the_claim_of_a_write_whose_outcome_was_not_saved() {
    let (cluster, servers) = (Cluster::shared(), Servers::single());
    let topic = cluster.topic("unsaved", 1);
    let upstream = cluster.bootstrap_of(RELAYED);
    let proxy = Proxy::on_valkey(&upstream, &servers.url()).config(&rule(&topic)).started();
    proxy.wait_until_warm(&topic);
    let mut connection = proxy.connect(&topic, 0);
    let batch = Batch::keys(["a"]).numbered(connection.init_producer(), 0);
    // Its claim then lasts for a minute, and a retry that waits for it is refused sooner.
    let request = produce_request(-1, &[(&topic, 0, batch.encode())]).with_timeout_ms(600_000);
    let trap = cluster.relay.trap(ApiKey::Produce, &topic.name, Fault::HoldResponse);
    let sent = connection.send(9, &request).unwrap();
    trap.wait();
    // To the replicas this is a failover that has lost nothing.
    servers.call::<()>(0, &["DEL", &servers.call::<Vec<String>>(0, &["KEYS", "*:fence"])[0]]);
    proxy.wait_for_log("failed over");
    trap.release();
    assert_eq!(
        connection.receive(sent).unwrap().responses[0].partition_responses[0].error_code,
        ResponseError::RequestTimedOut.code()
    );
    proxy.wait_until_warm(&topic);
    assert_eq!(proxy.connect(&topic, 0).produce(&topic, 0, &batch).error_code, 0);
    assert_eq!(cluster.keys(&topic), ["a"]);
}

/// A replica whose write of "a" is in the log, and unanswered until the trap is released. Its claim lasts for
/// a minute, and a retry that waits for it is refused sooner.
fn with_write_in_flight(servers: &Servers) -> (Topic, Proxy, Connection, Sent<ProduceRequest>, Arc<Trap>) {
    let cluster = Cluster::shared();
    let (topic, upstream) = (cluster.topic("orphan", 1), cluster.bootstrap_of(RELAYED));
    // The claim then holds the key too, so that not even the copy in the log settles a retry.
    let rule = rule(&topic) + "match = \"latest\"";
    let proxy = Proxy::on_valkey(&upstream, &servers.url()).config(&rule).started();
    proxy.wait_until_warm(&topic);
    let request = produce_request(-1, &[(&topic, 0, Batch::keys(["a"]).encode())]).with_timeout_ms(600_000);
    let (trap, mut connection) =
        (cluster.relay.trap(ApiKey::Produce, &topic.name, Fault::HoldResponse), proxy.connect(&topic, 0));
    let sent = connection.send(9, &request).unwrap();
    trap.wait();
    (topic, proxy, connection, sent, trap)
}

fn assert_a_retry_is_not_refused(proxy: &Proxy, topic: &Topic) {
    proxy.wait_until_warm(topic);
    assert_eq!(proxy.connect(topic, 0).produce(topic, 0, &Batch::keys(["a"])).error_code, 0);
    let copies = Cluster::shared().keys(topic).len() as f64;
    let unsure = proxy.metrics().sum("kdedup_unsure_total", &[("topic", &topic.name)]);
    assert!((1.0..=1.0 + unsure).contains(&copies), "{copies} copies, of which {unsure} were counted");
}

#[test]
fn a_retry_does_not_wait_for_the_claim_of_a_replica_that_has_been_replaced() {
    let servers = Servers::single();
    let (topic, mut proxy, _connection, _, trap) = with_write_in_flight(&servers);
    proxy.restart();
    trap.release();
    proxy.wait_until_alone();
    assert_a_retry_is_not_refused(&proxy, &topic);
}

#[test]
fn a_twin_does_not_wait_for_a_claim_whose_end_the_store_has_lost() {
    let mut servers = Servers::single();
    let (topic, proxy, mut connection, sent, trap) = with_write_in_flight(&servers);
    servers.call::<()>(0, &["SAVE"]);
    trap.release();
    assert_eq!(connection.receive(sent).unwrap().responses[0].partition_responses[0].error_code, 0);
    servers.process(0).kill();
    servers.boot(0);
    proxy.wait_for_log("failed over");
    assert_a_retry_is_not_refused(&proxy, &topic);
}
