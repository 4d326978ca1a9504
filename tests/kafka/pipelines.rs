//! The programs in examples/, each run straight to Kafka and then through kdedup.
//!
//! `cargo test --test kafka pipelines -- --nocapture` prints the counts in docs/recipes.md.

use std::collections::BTreeSet;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::{Command, ExitStatus};

use apache_avro::reader::datum::GenericDatumReader;

use crate::support::admin::Topic;
use crate::support::apicurio::Apicurio;
use crate::support::cluster::Cluster;
use crate::support::log::{Isolation, Logged};
use crate::support::process::{self, Process};
use crate::support::proxy::Proxy;
use crate::support::scan::through_the_suggested_rule;

const ORDERS: usize = 3000;
const FLINK_IDENTITY: &str = "json:/order_id";
const KILLED: i32 = 9;

#[test]
fn flink_at_least_once_failing_between_checkpoints() {
    compare("flink-at-least-once", FLINK_IDENTITY, 1000, |run| assert!(run.flink("at-least-once").success()));
}

#[test]
fn flink_without_checkpoints_restarted() {
    compare("flink-no-checkpoints", FLINK_IDENTITY, 2000, |run| {
        assert!(run.flink("no-checkpoints").success())
    });
}

#[test]
fn flink_exactly_once_restored_from_an_older_savepoint() {
    compare("flink-older-savepoint", FLINK_IDENTITY, 1000, |run| {
        assert!(run.flink("older-savepoint").success())
    });
}

#[test]
fn flink_exactly_once_killed_with_the_proxy_before_its_commit() {
    compare("flink-killed-before-commit", FLINK_IDENTITY, 0, |run| {
        assert_eq!(run.flink("die-before-commit").code(), Some(128 + KILLED));
        let mut written = 0;
        Cluster::shared().read(&run.output, Isolation::Uncommitted, |_| written += 1);
        assert_eq!(written, 2000);
        assert_eq!(run.visible_to_consumers(), 1000, "the second thousand must be in an open transaction");
        if let Some(proxy) = &mut run.proxy {
            proxy.restart();
        }
        assert!(run.flink("resume").success());
    });
}

#[test]
fn beam_restarted_with_fresh_ids_and_timestamps() {
    compare("beam", "json-except:/event_id,/emitted_at", 1000, |run| {
        let mut beam = process::java(&["beam"]);
        beam.args(["example.BeamDrill", &run.bootstrap, &run.input.name, &run.output.name]);
        assert!(run.finish(beam).success());
    });
}

#[test]
fn a_service_rebalanced_and_killed_before_its_commit() {
    compare("transform", "key", 2000, |run| {
        let mut service = python("transform.py");
        service.args([&run.bootstrap, &run.input.name, &run.output.name]);
        assert!(run.finish(service).success());
    });
}

#[test]
fn an_outbox_relay_killed_before_marking_its_rows() {
    compare("outbox", "header:event-id", 1000, |run| {
        let mut relay = |flags: &[&str]| {
            let mut relay = python("outbox.py");
            relay.args([&run.bootstrap, &run.output.name, "outbox.db"]).args(flags);
            run.finish(relay)
        };
        assert_eq!(relay(&["--crash"]).signal(), Some(KILLED));
        assert!(relay(&[]).success());
    });
}

#[test]
fn an_avro_publisher_killed_before_noting_its_position() {
    compare("payments", "field:/event_id", 1000, |run| {
        let mut publish = |flags: &[&str]| {
            let mut publisher = python("payments.py");
            publisher
                .args([&run.bootstrap, &run.output.name, &Apicurio::shared().url(), "position"])
                .args(flags);
            run.finish(publisher)
        };
        assert_eq!(publish(&["--crash"]).signal(), Some(KILLED));
        assert!(publish(&[]).success());
    });
}

struct Run {
    bootstrap: String,
    input: Topic,
    output: Topic,
    dir: PathBuf,
    proxy: Option<Proxy>,
    /// Kept, so that a failing test prints their logs.
    ended: Vec<Process>,
}

/// The two runs differ in nothing but the bootstrap address. What the first wrote must also lead
/// `scan --suggest` to a rule that drops its duplicates and nothing else.
fn compare(name: &str, identity: &str, duplicates_without: usize, pipeline: impl Fn(&mut Run)) {
    let cluster = Cluster::shared();
    let registry = identity.starts_with("field:").then(|| Apicurio::shared().url());
    let flags = Vec::from_iter(registry.iter().flat_map(|url| ["--schema-registry", url]));
    for (through_proxy, expected) in [(false, duplicates_without), (true, 0)] {
        let output = cluster.topic(name, 3);
        let rule = ["--topic", &output.name, "--identity", identity, "--window", "1h"];
        let proxy = through_proxy.then(|| Proxy::to(&cluster.bootstrap()).args(&rule).args(&flags).started());
        let bootstrap = proxy.as_ref().map_or(cluster.bootstrap(), Proxy::bootstrap);
        let (input, dir) = (cluster.topic("orders", 1), process::scratch(name));
        let mut run = Run { bootstrap, input, output, dir, proxy, ended: Vec::new() };
        pipeline(&mut run);

        let duplicates = duplicates_among_all_orders(&cluster.log(&run.output));
        println!("{name}: through kdedup {through_proxy}, {ORDERS} orders, {duplicates} duplicates");
        assert_eq!(duplicates, expected);
        if !through_proxy {
            let (found, log) = through_the_suggested_rule(&run.output, &flags);
            assert_eq!(
                (duplicates_among_all_orders(&log), &found["conclusive"]),
                (0, &(expected > 0).into())
            );
        }
    }
}

fn duplicates_among_all_orders(log: &[Logged]) -> usize {
    let payment = std::fs::read_to_string(process::checkout("examples/services/payment.avsc")).unwrap();
    let payment = apache_avro::Schema::parse_str(&payment).unwrap();
    let avro = GenericDatumReader::builder(&payment).build().unwrap();
    let event = |record: &Logged| match record.value.as_deref().unwrap() {
        [0, _, _, _, _, payload @ ..] => avro.read_value(&mut &payload[..]).unwrap().try_into().unwrap(),
        text => serde_json::from_slice::<serde_json::Value>(text).unwrap(),
    };
    let orders: BTreeSet<_> = log.iter().map(|record| event(record)["order_id"].as_u64().unwrap()).collect();
    assert!(orders.into_iter().eq(0..ORDERS as u64), "orders are missing");
    log.len() - ORDERS
}

impl Run {
    fn flink(&mut self, drill: &str) -> ExitStatus {
        let mut flink = process::java(&["flink"]);
        flink.arg(format!("-Djava.io.tmpdir={}", self.dir.display()));
        flink.args([
            "example.FlinkDrill",
            &self.bootstrap,
            &self.input.name,
            &self.output.name,
            "state",
            drill,
        ]);
        self.finish(flink)
    }

    fn finish(&mut self, mut command: Command) -> ExitStatus {
        command.current_dir(&self.dir);
        let mut process = Process::spawn(command, &self.dir.join("pipeline.log"));
        let status = process.wait();
        self.ended.push(process);
        status
    }

    fn visible_to_consumers(&self) -> usize {
        let mut kcat = process::command("kcat");
        kcat.args(["-C", "-e", "-q", "-b", &Cluster::shared().bootstrap(), "-t", &self.output.name]);
        process::run(kcat.args(["-X", "isolation.level=read_committed"])).lines().count()
    }
}

fn python(script: &str) -> Command {
    let mut python = process::command(process::tool("python").join("bin/python"));
    python.arg("-B").arg(process::checkout("examples/services").join(script));
    python
}
