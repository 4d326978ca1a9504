//! The counters, the audit trail and the log tell one story.

use kafka_protocol::messages::ApiKey;
use serde_json::Value;

use super::{json_lines, rule, status, write};
use crate::support::cluster::{Cluster, RELAYED};
use crate::support::driver::{Client, Driver, Message, Options};
use crate::support::process;
use crate::support::proxy::Proxy;
use crate::support::raw::{Batch, Record, now_ms, produce_request};
use crate::support::relay::Fault;
use crate::support::{unique, wait_until};

const ROUNDS: usize = 8;
const RECORDS_A_ROUND: usize = 40;

fn sorted<'a>(values: impl IntoIterator<Item = &'a str>) -> Vec<&'a str> {
    let mut values = Vec::from_iter(values);
    values.sort_unstable();
    values
}

#[test]
fn counters_audit_lines_and_the_log_agree_after_a_mixed_run_with_retries() {
    let cluster = Cluster::shared();
    let actions = [("drop", "dropped"), ("tag", "tagged"), ("observe", "observed")];
    let topics = actions.map(|(action, _)| cluster.topic(action, 3));
    let rules =
        topics.iter().zip(actions).map(|(topic, (action, _))| rule(topic, &format!("action = '{action}'")));
    let toml = rules.collect::<String>() + "[audit]\nfile = 'audit.jsonl'\nrecord = true";
    let mut proxy = Proxy::to(&cluster.bootstrap_of(RELAYED)).config(&toml).behind_relay().started();
    let named = |name: &str| Options { client_id: Some(name.into()), ..Options::idempotent() };
    let mut producers = [(Client::Java, "java"), (Client::Librdkafka, "librdkafka")]
        .map(|(client, name)| Driver::producer(client, &proxy.bootstrap(), &named(name)));

    // Every record has a value of its own, so each can be followed to where it ended.
    let (mut sent, mut rng) = (Vec::new(), fastrand::Rng::with_seed(6));
    for round in 0..ROUNDS {
        let marker = unique("round");
        let messages = (0..RECORDS_A_ROUND).map(|n| {
            let key = (n % 10 != 9).then(|| format!("key-{}", rng.usize(..150)));
            Message { key, ..Message::new("", format!("{marker}-{n}")).partition(rng.i32(0..3)) }
        });
        let messages: Vec<_> = messages.collect();
        let (relay, fault) = match round / 2 {
            0 => (&proxy.relay, Fault::LoseResponse),
            1 => (&cluster.relay, Fault::LoseResponse),
            2 => (&cluster.relay, Fault::LoseRequest),
            _ => (&proxy.relay, Fault::LoseRequest),
        };
        let trap = relay.trap(ApiKey::Produce, &marker, fault);
        let producer = &mut producers[round % 2];
        topics.iter().for_each(|topic| messages.iter().for_each(|message| producer.send(topic, message)));
        producer.deliver();
        trap.wait();
        sent.extend(messages);
    }

    let keyless = sent.iter().filter(|message| message.key.is_none()).count();
    let distinct = sent
        .iter()
        .filter_map(|message| message.key.as_ref())
        .collect::<std::collections::HashSet<_>>()
        .len();
    let duplicates = sent.len() - keyless - distinct;
    let (metrics, status) = (proxy.metrics(), status(&proxy));
    assert!(proxy.terminate().success());
    let audit = json_lines(&std::fs::read_to_string(proxy.dir.join("audit.jsonl")).unwrap());

    for (topic, (action, outcome)) in topics.iter().zip(actions) {
        let sum = |name, labels: &[_]| {
            metrics.sum(name, &[labels, &[("topic", topic.name.as_str())]].concat()) as usize
        };
        let counted = |outcome| sum("kdedup_records_total", &[("outcome", outcome)]);
        assert_eq!(
            (sum("kdedup_records_total", &[]), counted("no_identity")),
            (sent.len(), keyless),
            "{action}"
        );
        assert_eq!(sum("kdedup_duplicate_age_seconds_count", &[]), counted(outcome));
        let entry =
            status["topics"].as_array().unwrap().iter().find(|entry| entry["topic"] == topic.name).unwrap();
        let by_client =
            entry["clients"].as_array().unwrap().iter().map(|client| client["duplicates"].as_u64().unwrap());
        assert_eq!(by_client.sum::<u64>(), counted(outcome) as u64);

        let lines: Vec<&Value> = audit.iter().filter(|line| line["topic"] == topic.name).collect();
        let audited = sorted(lines.iter().map(|line| line["record"]["value"].as_str().unwrap()));
        let log = cluster.log(topic);
        let logged = sorted(log.iter().map(|record| record.value()));
        let all = sorted(sent.iter().map(|message| message.value.as_deref().unwrap()));
        if action == "observe" {
            // It never waits for a twin that is in flight, so it may miss a duplicate, and says so.
            let (observed, unsure) = (counted(outcome), sum("kdedup_unsure_total", &[]));
            assert!(
                (observed..=observed + unsure).contains(&duplicates),
                "{observed} + {unsure}, {duplicates}"
            );
            assert_eq!((logged, audited), (all, vec![]));
            continue;
        }
        assert_eq!(
            (counted("forwarded"), counted(outcome), lines.len()),
            (distinct, duplicates, duplicates),
            "{action}"
        );
        if action == "drop" {
            assert_eq!(sorted([logged, audited].concat()), all);
        } else {
            let tagged =
                sorted(log.iter().filter(|record| !record.headers.is_empty()).map(|record| record.value()));
            assert_eq!((logged, tagged), (all, audited));
        }
        for line in lines {
            let index = sent
                .iter()
                .position(|message| line["record"]["value"] == *message.value.as_ref().unwrap())
                .unwrap();
            assert_eq!(
                (&line["action"], &line["partition"]),
                (&action.into(), &sent[index].partition.into())
            );
            assert_eq!(line["client_id"], ["java", "librdkafka"][index / RECORDS_A_ROUND % 2]);
            assert_eq!(line["record"]["timestamp"], sent[index].timestamp);
        }
    }
    assert_eq!(audit.len(), 2 * duplicates);
}

#[test]
fn two_copies_are_observed_as_one_duplicate_although_the_first_is_turned_down_and_sent_again() {
    let cluster = Cluster::shared();
    let topic = cluster.create_topic(&unique("observed"), 1, &[("max.message.bytes", "1000")]);
    let toml = rule(&topic, "action = 'observe'");
    let proxy = Proxy::to(&cluster.bootstrap_of(RELAYED)).config(&toml).started();
    let (mut first, mut second) = (proxy.connect(&topic, 0), proxy.connect(&topic, 0));
    let too_large = Batch::of([Record::new("a", "first"), Record::new("b", "x".repeat(5_000))]);
    let trap = cluster.relay.trap(ApiKey::Produce, &topic.name, Fault::HoldResponse);
    let doomed = first.send(9, &produce_request(-1, &[(&topic, 0, too_large.encode())])).unwrap();
    trap.wait();
    write(&mut second, &topic, &Batch::keys(["a"]));
    trap.release();
    assert_ne!(first.receive(doomed).unwrap().responses[0].partition_responses[0].error_code, 0);
    write(&mut first, &topic, &Batch::keys(["a"]));

    assert_eq!(cluster.keys(&topic), ["a", "a"]);
    assert_eq!(proxy.metrics().sum("kdedup_records_total", &[("outcome", "observed")]), 1.0);
}

#[test]
fn a_full_audit_disk_stops_no_producer_and_its_lost_lines_are_counted() {
    let cluster = Cluster::shared();
    let topic = cluster.topic("full-disk", 1);
    let proxy =
        Proxy::to(&cluster.bootstrap()).args(&["--topic", &topic.name, "--audit", "/dev/full"]).started();
    write(&mut proxy.connect(&topic, 0), &topic, &Batch::keys(["a", "a", "a", "b"]));
    assert_eq!(cluster.keys(&topic), ["a", "b"]);
    wait_until("the lines to be lost", || {
        proxy.metrics().sum("kdedup_audit_lines_total", &[("result", "lost")]) == 2.0
    });
    proxy.wait_for_log("cannot write the audit file");
}

#[test]
fn a_wrong_rule_can_be_undone_from_the_audit_trail() {
    let cluster = Cluster::shared();
    let topic = cluster.topic("undo", 1);
    let toml = rule(&topic, "") + "[audit]\nfile = 'audit.jsonl'\nrecord = true";
    let mut proxy = Proxy::to(&cluster.bootstrap()).config(&toml).started();
    let second_order = Record::new(b"\xffcustomer", b"\x00\xfe\n").header("h", "é").header("h", b"\x80");
    let batch = Batch {
        timestamp: now_ms() - 5000,
        ..Batch::of([Record::new(b"\xffcustomer", "first"), second_order])
    };
    write(&mut proxy.connect(&topic, 0), &topic, &batch);
    assert!(proxy.terminate().success());
    assert_eq!(cluster.log(&topic).len(), 1);

    let mut restore = process::command(process::tool("python").join("bin/python"));
    restore
        .arg(process::checkout("packaging/restore.py"))
        .arg(format!("bootstrap.servers={}", cluster.bootstrap()));
    let said = process::run(restore.stdin(std::fs::File::open(proxy.dir.join("audit.jsonl")).unwrap()));
    assert_eq!(said, "1 records restored, 0 failed\n");
    let restored = cluster.log(&topic).remove(1);
    let headers = restored.headers.into_iter().map(|(name, value)| (name, value.map(Vec::from))).collect();
    let record = Record { key: restored.key.map(Vec::from), value: restored.value.map(Vec::from), headers };
    assert_eq!((&record, restored.timestamp), (&batch.records[1], batch.timestamp));
}
