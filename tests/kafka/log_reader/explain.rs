//! `kdedup explain` and `kdedup forget --id`.

use serde_json::{Value, json};

use super::{MINUTE_MS, delete_below, passed, slow_committer, write, write_numbered};
use crate::support::admin::Topic;
use crate::support::cluster::Cluster;
use crate::support::fleet::Fleet;
use crate::support::proxy::Proxy;
use crate::support::raw::{Batch, Record, now_ms};
use crate::support::valkey::Servers;
use crate::support::wait_until;

const NONE: [&str; 0] = [];

/// What a command prints, or the error with which it fails.
fn run(proxy: &Proxy, command: &str, topic: &Topic, args: &[&str]) -> Result<String, String> {
    let output = proxy.cli(&[&[command, "--admin", &proxy.admin(), "--topic", &topic.name], args].concat());
    let text = |bytes| String::from_utf8(bytes).unwrap();
    if output.status.success() { Ok(text(output.stdout)) } else { Err(text(output.stderr)) }
}

#[track_caller]
fn explain(proxy: &Proxy, topic: &Topic, args: &[&str]) -> Value {
    serde_json::from_str(&run(proxy, "explain", topic, &[args, &["--json"]].concat()).unwrap()).unwrap()
}

/// The state, and the partition and offset of the first copy.
#[track_caller]
fn found(proxy: &Proxy, topic: &Topic, args: &[&str]) -> Value {
    let answer = explain(proxy, topic, args);
    assert_eq!(
        answer["in_window"],
        answer["state"] == "written" || answer["state"] == "below_floor",
        "{answer}"
    );
    json!([answer["state"], answer["first_copy"]["partition"], answer["first_copy"]["offset"]])
}

fn started(topic: &Topic, args: &[&str]) -> Proxy {
    let proxy =
        Proxy::to(&Cluster::shared().bootstrap()).args(&["--topic", &topic.name]).args(args).started();
    proxy.wait_until_warm(topic);
    proxy
}

#[test]
fn a_dropped_record_leads_from_the_audit_trail_to_its_first_copy() {
    let cluster = Cluster::shared();
    let topic = cluster.topic("explain", 3);
    let proxy = started(&topic, &["--audit", "audit.jsonl"]);
    let first = Batch::keys(["a", "b", "-c"]);
    write(&proxy.bootstrap(), &topic, 2, &first);
    write(&proxy.bootstrap(), &topic, 0, &Batch::keys(["x", "b"]));
    let audit = || std::fs::read_to_string(proxy.dir.join("audit.jsonl")).unwrap();
    wait_until("the audit line", || audit().ends_with('\n'));
    let line: Value = serde_json::from_str(&audit()).unwrap();
    assert_eq!(line["rule"], json!({"number": 1, "identity": "key", "window_seconds": 600.0}));

    for args in [
        &["--id", "b"][..],
        &["--id", "Yg==", "--base64"],
        &["--fingerprint", line["fingerprint"].as_str().unwrap()],
    ] {
        assert_eq!(found(&proxy, &topic, args), json!(["written", 2, 1]), "{args:?}");
    }
    assert_eq!(found(&proxy, &topic, &["--id", "-c"]), json!(["written", 2, 2]));
    assert_eq!(found(&proxy, &topic, &["--id", "d"]), json!(["absent", null, null]));
    let answer = explain(&proxy, &topic, &["--id", "b"]);
    let millis = |time: &Value| {
        let time = humantime::parse_rfc3339(time.as_str().unwrap()).unwrap();
        time.duration_since(std::time::UNIX_EPOCH).unwrap().as_millis() as i64
    };
    assert_eq!(millis(&answer["first_copy"]["time"]), first.timestamp);
    assert!((first.timestamp - 100..=now_ms()).contains(&millis(&answer["since"])), "{answer}");
    assert_eq!((&answer["rule"]["number"], &answer["fingerprint"]), (&json!(1), &line["fingerprint"]));
    let text = run(&proxy, "explain", &topic, &["--id", "b"]).unwrap();
    assert!(text.contains("is a duplicate") && text.contains("partition 2, offset 1"), "{text}");

    write(&proxy.bootstrap(), &topic, 2, &Batch::of([Record::tombstone("b")]));
    assert_eq!(found(&proxy, &topic, &["--id", "b"]), json!(["superseded", null, null]));
}

#[test]
fn an_identity_is_typed_part_by_part_and_a_mistake_is_named() {
    let topic = Cluster::shared().topic("explain", 2);
    let proxy = started(
        &topic,
        &["--identity", "header:tenant+json:/n", "--scope", "partition", "--match", "latest"],
    );
    let event = |key, n: &str| Record::new(key, format!(r#"{{"n": {n}}}"#)).header("tenant", "t");
    write(&proxy.bootstrap(), &topic, 1, &Batch::of([event("j", "\"7\""), event("k", "7"), event("k", "8")]));
    let typed = |n, key| ["--id", "t", "--id", n, "--key", key];
    assert_eq!(found(&proxy, &topic, &typed("7", "j")), json!(["written", 1, 0]));
    assert_eq!(found(&proxy, &topic, &typed("8", "k")), json!(["written", 1, 2]));
    assert_eq!(found(&proxy, &topic, &typed("7", "k"))[0], "superseded");
    assert_eq!(found(&proxy, &topic, &[&typed("8", "k")[..], &["--partition", "0"]].concat())[0], "absent");
    for (args, cause) in [
        (&["--id", "t"][..], "has 2 part(s), and 1 were given"),
        (&["--id", "t", "--id", "7"], "add --key"),
        (&["--id", "*", "--id", "*", "--base64"], "not base64"),
        (&["--fingerprint", "abc"], "24 hexadecimal digits"),
        (&[], "--id"),
    ] {
        let error = run(&proxy, "explain", &topic, args).unwrap_err();
        assert!(error.contains(cause), "{error}");
    }
    // Neither may be taken for a wish to forget the whole topic.
    assert!(run(&proxy, "forget", &topic, &["--key", "k"]).is_err());
    assert!(run(&proxy, "forget", &topic, &["--id", "", "--id", "", "--key", "k"]).is_err());
    assert_eq!(found(&proxy, &topic, &typed("8", "k"))[0], "written");
}

#[test]
fn the_first_copy_is_found_under_any_timestamp_and_the_window_answers_without_it() {
    let cluster = Cluster::shared();
    let topic = cluster.topic("explain", 1);
    let proxy = started(&topic, &["--identity", "value", "--action", "observe"]);
    for (value, minutes) in
        [("gone", 0), ("old", -600), ("now", 0), ("old", -600), ("now", 0), ("future", 50)]
    {
        let batch =
            Batch { timestamp: now_ms() + minutes * MINUTE_MS, ..Batch::of([Record::new("k", value)]) };
        write(&proxy.bootstrap(), &topic, 0, &batch);
    }
    delete_below(cluster, &topic, 1);
    for (value, offset) in [("now", 2), ("future", 5), ("old", 1)] {
        assert_eq!(found(&proxy, &topic, &["--id", value]), json!(["written", 0, offset]), "{value}");
    }
    let gone = explain(&proxy, &topic, &["--id", "gone"]);
    assert_eq!(json!([gone["in_window"], gone["first_copy"]]), json!([true, null]));
    assert_eq!(gone["log_problem"], "the log has no committed copy");
}

#[test]
fn the_first_copy_is_found_behind_an_open_transaction_and_not_in_it() {
    let topic = Cluster::shared().topic("explain", 1);
    let proxy = started(&topic, &[]);
    let mut hanging = slow_committer(Cluster::shared());
    hanging.begin().unwrap();
    hanging.produce(&topic, ["k"]);
    write(&proxy.bootstrap(), &topic, 0, &Batch::keys(["k"]));
    assert_eq!(explain(&proxy, &topic, &["--id", "k"])["first_copy"]["offset"], 1);
}

#[test]
fn in_a_long_window_the_search_begins_near_the_identitys_date() {
    let cluster = Cluster::shared();
    let topic = cluster.topic("explain", 1);
    let proxy = started(&topic, &["--window", "1h", "--follow", "false"]);
    // Read from the start, the log would give this copy, which the window never had.
    let earlier = Batch { timestamp: now_ms() - 30 * MINUTE_MS, ..Batch::keys(["wanted"]) };
    write(&cluster.bootstrap(), &topic, 0, &earlier);
    write(&proxy.bootstrap(), &topic, 0, &Batch::keys(["wanted"]));
    write_numbered(&cluster.bootstrap(), &topic, 0, 0..1 << 20);
    assert_eq!(found(&proxy, &topic, &["--id", "wanted"]), json!(["written", 0, 1]));
}

#[test]
fn one_identity_is_forgotten_for_good_and_can_be_sent_once_more() {
    let cluster = Cluster::shared();
    let topic = cluster.topic("forget-one", 1);
    let mut proxy = started(&topic, &["--warm-lookback", "1h"]);
    write(&proxy.bootstrap(), &topic, 0, &Batch::keys(["a", "b", "c", "d"]));
    for key in ["a", "b", "c"] {
        assert!(run(&proxy, "forget", &topic, &["--id", key]).unwrap().contains("is forgotten"));
    }
    assert!(run(&proxy, "forget", &topic, &["--id", "z"]).unwrap().contains("did not have"));
    assert_eq!(found(&proxy, &topic, &["--id", "a"]), json!(["forgotten", null, null]));
    assert_eq!(passed(cluster, &proxy, &topic, &["a", "a", "d"]), ["a"]);
    assert_eq!(found(&proxy, &topic, &["--id", "a"]), json!(["written", 0, 4]));

    proxy.restart();
    assert_eq!(passed(cluster, &proxy, &topic, &["a", "b", "b", "d"]), ["b"]);
    // A change from `observe` reads the whole window from the log again.
    for args in [&["--action", "observe"][..], &[]] {
        proxy.terminate();
        proxy.args.truncate(proxy.args.iter().position(|arg| arg == "1h").unwrap() + 1);
        proxy = proxy.args(args).started();
        proxy.wait_until_warm(&topic);
    }
    assert_eq!(passed(cluster, &proxy, &topic, &["c", "c", "d"]), ["c"]);
    assert!(!proxy.log().contains("\"c\""), "an identity is in the log");
}

#[test]
fn an_old_event_that_is_sent_again_does_not_hold_its_key() {
    let cluster = Cluster::shared();
    let topic = cluster.topic("forget-one", 1);
    let proxy = started(&topic, &["--identity", "value"]);
    let versions = Batch::of(["1", "2"].map(|value| Record::new("k", value)));
    write(&proxy.bootstrap(), &topic, 0, &versions);
    run(&proxy, "forget", &topic, &["--id", "1"]).unwrap();
    write(&proxy.bootstrap(), &topic, 0, &Batch::of([Record::new("k", "1")]));
    assert_eq!(found(&proxy, &topic, &["--id", "2"]), json!(["below_floor", 0, 1]));
    write(&proxy.bootstrap(), &topic, 0, &versions);
    assert_eq!(cluster.log(&topic).iter().map(|record| record.value()).collect::<String>(), "1212");
}

#[test]
fn every_replica_explains_and_forgets_alike() {
    let (cluster, store) = (Cluster::shared(), Servers::single());
    let topic = cluster.topic("forget-fleet", 1);
    let fleet =
        Fleet::start(&cluster.bootstrap(), &store.url(), &format!("[[rule]]\ntopics = [{:?}]", topic.name));
    fleet.wait_until_warm(&topic);
    let send = |replica| {
        assert_eq!(fleet.connect(replica).produce(&topic, 0, &Batch::keys(["a", "b"])).error_code, 0)
    };
    send(0);
    assert_eq!(found(&fleet.replicas[1], &topic, &["--id", "b"]), json!(["written", 0, 1]));
    run(&fleet.replicas[1], "forget", &topic, &["--id", "b"]).unwrap();
    [2, 0, 1].into_iter().for_each(send);
    assert_eq!(cluster.keys(&topic), ["a", "b", "b"]);
    assert_eq!(found(&fleet.replicas[0], &topic, &["--id", "b"]), json!(["written", 0, 2]));
}

#[test]
fn both_need_the_token() {
    let cluster = Cluster::shared();
    let topic = cluster.topic("explain", 1);
    let proxy = Proxy::to(&cluster.bootstrap()).args(&["--topic", &topic.name]);
    std::fs::write(proxy.dir.join("token"), "secret").unwrap();
    let proxy = proxy.args(&["--admin-token-file", "token"]).started();
    write(&proxy.bootstrap(), &topic, 0, &Batch::keys(["a"]));
    for command in ["explain", "forget"] {
        assert!(run(&proxy, command, &topic, &["--id", "a"]).unwrap_err().contains("needs the token"));
    }
    assert_eq!(passed(cluster, &proxy, &topic, &["a"]), NONE);
    assert_eq!(
        found(&proxy, &topic, &["--id", "a", "--admin-token-file", "token"]),
        json!(["written", 0, 0])
    );
}
