//! Values whose schema is not to be had, or does not fit. They pass, are counted, and leave no key stale.

use std::fs;

use serde_json::json;

use super::{by_event_id, event, ids, register, schema, send};
use crate::support::cluster::Cluster;
use crate::support::fake_registry::FakeRegistry;
use crate::support::process::Signal;
use crate::support::proxy::Proxy;
use crate::support::raw::Record;
use crate::support::valkey::Servers;
use crate::support::wait_until;
use crate::tables::test_cases;

const AWAY: &str = "503 Service Unavailable";

#[test]
fn each_cause_passes_its_records_and_has_a_counter() {
    let (registry, topic) = (FakeRegistry::start(), Cluster::shared().topic("causes", 1));
    let (known, later) = (register(&registry, 1), register(&registry, 2));
    let broken = registry.register("broken", json!({"schema": "{\"type\": \"secret\"}"}));
    let proxy = by_event_id(&topic, &registry.url).started();
    proxy.wait_until_warm(&topic);
    let twice = |record: Record| (0..2).for_each(|_| send(&proxy.bootstrap(), &topic, [record.clone()]));
    twice(event(&known, "a", "ok"));
    twice(event(b"\0\0\0\0\x63", "b", "u1"));
    twice(event(&broken, "c", "b1"));
    twice(event(&[&known[..], &[2]].concat(), "d", "m1"));
    // Both are acknowledged although the registry never answers.
    registry.state().hangs = true;
    twice(event(&later, "e", "h1"));
    twice(event(&known, "a", "ok"));

    assert_eq!(ids(&topic), "ok u1 u1 b1 b1 m1 m1 h1 h1");
    let reasons = ["unknown_schema", "unusable_schema", "schema_mismatch", "registry_away"];
    assert_eq!(reasons.map(|reason| proxy.unsure(&topic, reason)), [2; 4]);
    assert_eq!(
        ["forwarded", "dropped", "no_identity"].map(|outcome| proxy.records(&topic, outcome)),
        [1, 3, 8]
    );
    assert!(registry.state().asked.values().all(|&times| times == 1));
}

test_cases!(a_record_that_passed_unread_leaves_its_key_right_after_a_replay: embedded(false), valkey(true));
fn a_record_that_passed_unread_leaves_its_key_right_after_a_replay(on_valkey: bool) {
    let (cluster, registry) = (Cluster::shared(), FakeRegistry::start());
    let (topic, valkey) = (cluster.topic("unread", 1), on_valkey.then(Servers::single));
    let (known, later) = (register(&registry, 1), register(&registry, 2));
    let proxy = match &valkey {
        Some(valkey) => Proxy::on_valkey(&cluster.bootstrap(), &valkey.url()),
        None => Proxy::to(&cluster.bootstrap()),
    };
    let rule = ["--topic", &topic.name, "--identity", "field:/event_id", "--schema-registry", &registry.url];
    let proxy = proxy.args(&rule).started();
    proxy.wait_until_warm(&topic);
    let write = |prefix: &[u8], key, id| send(&proxy.bootstrap(), &topic, [event(prefix, key, id)]);
    write(&known, "other", "o1");
    registry.state().fails_with = Some(AWAY.to_owned());
    write(&later, "k", "v1");
    write(&known, "k", "v2");
    registry.state().fails_with = None;
    wait_until("the schema", || {
        send(&proxy.bootstrap(), &topic, [Record { key: None, ..event(&later, "", "..") }]);
        proxy.records(&topic, "dropped") > 0
    });

    // The window never learnt v1, so it looks new.
    write(&later, "k", "v1");
    write(&known, "k", "v2");
    write(&known, "other", "o1");
    assert_eq!(ids(&topic).replace(" ..", ""), "o1 v1 v2 v1 v2");
}

#[test]
fn a_value_that_does_not_match_its_schema_leaves_its_key_right_when_it_is_sent_again_mended() {
    let (registry, topic) = (FakeRegistry::start(), Cluster::shared().topic("mismatch", 1));
    let (prefix, proxy) = (register(&registry, 1), by_event_id(&topic, &registry.url).started());
    proxy.wait_until_warm(&topic);
    let garbled = [&prefix[..], &[2]].concat();
    for (prefix, id) in [(&garbled, "v1"), (&prefix, "v2"), (&prefix, "v1"), (&prefix, "v2")] {
        send(&proxy.bootstrap(), &topic, [event(prefix, "k", id)]);
    }
    assert_eq!(ids(&topic), "v1 v2 v1 v2");
}

#[test]
fn warming_waits_for_a_registry_that_is_away_and_minds_a_schema_that_it_lacks() {
    let (cluster, registry) = (Cluster::shared(), FakeRegistry::start());
    let (topic, prefix, missing) = (cluster.topic("warming", 1), register(&registry, 1), b"\0\0\0\0\x02");
    let log = || [event(&prefix, "a", "a1"), event(missing, "k", "v1"), event(&prefix, "k", "v2")];
    send(&cluster.bootstrap(), &topic, log());
    registry.state().fails_with = Some(AWAY.to_owned());
    let mut proxy = by_event_id(&topic, &registry.url);
    proxy.spawn();
    proxy.wait_for_log("warming has failed and will be tried again: the schema registry cannot be used");
    registry.state().fails_with = None;
    proxy.wait_until_warm(&topic);

    // A reload forgets the misses.
    assert_eq!(register(&registry, 2), missing);
    proxy.signal(Signal::HUP);
    proxy.wait_for_log("reloaded");
    send(&proxy.bootstrap(), &topic, [event(missing, "k", "v1")]);
    send(&proxy.bootstrap(), &topic, [event(&prefix, "k", "v2"), event(&prefix, "a", "a1")]);
    assert_eq!((ids(&topic).as_str(), proxy.unsure(&topic, "unknown_schema")), ("a1 v1 v2 v1 v2", 0));
}

#[test]
fn a_rule_with_a_schema_file_keeps_its_window_until_the_file_changes() {
    let (cluster, topic) = (Cluster::shared(), Cluster::shared().topic("file", 1));
    let rule =
        format!("[[rule]]\ntopics = ['{}']\nidentity = 'field:/event_id'\nschema = 'e.avsc'", topic.name);
    let toml = format!("[warm]\nenabled = false\n[audit]\nfile = 'audit'\nidentity = true\n{rule}");
    let mut proxy = Proxy::to(&cluster.bootstrap()).config(&toml);
    fs::write(proxy.dir.join("e.avsc"), schema(1)).unwrap();
    proxy.start();
    send(&proxy.bootstrap(), &topic, ["e1", "e2", "e1"].map(|id| event(b"", "k", id)));
    assert!(proxy.terminate().success());
    proxy.start();
    send(&proxy.bootstrap(), &topic, ["e2", "e3"].map(|id| event(b"", "k", id)));
    assert_eq!(ids(&topic), "e1 e2 e3");
    assert!(fs::read_to_string(proxy.dir.join("audit")).unwrap().contains(r#""identity":"\"e1\"""#));

    // The newer file may find identities in records that had none, and the window lacks those.
    let newer = schema(2).replace(r#""fields":["#, r#""fields":[{"name":"added","type":"int"},"#);
    fs::write(proxy.dir.join("e.avsc"), newer).unwrap();
    proxy.signal(Signal::HUP);
    proxy.wait_for_log("reloaded");
    send(&proxy.bootstrap(), &topic, ["e3", "e3"].map(|id| event(b"\0", "k", id)));
    assert_eq!(ids(&topic), "e1 e2 e3 e3");
}
