//! What `scan` and `check` say of an identity. The pipelines and Debezium put `--suggest` to the test.

use serde_json::{Value, json};

use super::{event, register, send};
use crate::support::admin::Topic;
use crate::support::cluster::Cluster;
use crate::support::fake_registry::FakeRegistry;
use crate::support::proxy::kdedup;
use crate::support::raw::Record;
use crate::support::scan::{scan, scanned};

fn topic_of(records: impl IntoIterator<Item = Record>) -> Topic {
    let topic = Cluster::shared().topic("choosing", 1);
    send(&Cluster::shared().bootstrap(), &topic, records);
    topic
}

/// The errors, of which there are some only if it fails.
fn check(topic: &Topic, flags: &[&str]) -> String {
    let upstream = Cluster::shared().bootstrap();
    let output = kdedup()
        .args(["check", "--json", "--upstream", &upstream, "--topic", &topic.name])
        .args(flags)
        .output();
    let output = output.unwrap();
    let errors = serde_json::from_slice::<Value>(&output.stdout).unwrap()["errors"].take();
    assert_eq!(output.status.code(), Some(i32::from(errors != json!([]))));
    errors.as_array().unwrap().iter().map(|error| error.as_str().unwrap()).collect()
}

#[test]
fn check_fails_a_rule_that_finds_no_identity_and_names_the_format() {
    let registry = FakeRegistry::start();
    let avro = topic_of([event(&register(&registry, 1), "k", "secret")]);
    let json = topic_of([Record::keyless(r#"{"eventId": "secret"}"#).header("trace", "secret")]);
    let (text, deleted) = (topic_of([Record::new("k", "secret")]), topic_of([Record::tombstone("k")]));
    let with = |identity| vec!["--identity", identity, "--schema-registry", &registry.url];
    for (topic, flags, said) in [
        (&avro, vec!["--identity", "json:/event_id"], "Avro or Protobuf, framed for a schema registry"),
        (&avro, with("json:/event_id"), "are Avro, and they have /event_id, /sent_at. json: reads only JSON"),
        (&avro, vec!["--identity", "field:/event_id"], "no schema registry is set"),
        (&avro, with("field:/id"), "are Avro, and they have /event_id, /sent_at."),
        (&json, with("field:/event_id"), "are JSON, and they have header:trace, /eventId"),
        (&json, vec![], "They have no key"),
        (&text, with("json:/id"), "are text without fields"),
    ] {
        let errors = check(topic, &flags);
        assert!(errors.contains(said) && !errors.contains("secret"), "{flags:?}: {errors}");
    }
    let empty = Cluster::shared().topic("choosing", 1);
    for topic in [&avro, &deleted, &empty] {
        assert_eq!(check(topic, &with("field:/event_id")), "");
    }
    registry.state().wants_authorization = Some("a login".to_owned());
    assert!(check(&empty, &with("field:/event_id")).contains("401 Unauthorized; check the login"));
}

#[test]
fn a_scan_names_the_fields_behind_its_conflicts_and_the_place_of_the_first_copy() {
    let change = |row: u32, ts: u32| {
        let value = json!({"after": {"name": format!("secret{row}")}, "source": {"lsn": 7}, "ts_ms": ts});
        Record::new(format!("secret{row}"), value.to_string())
    };
    let topic = topic_of([change(1, 1), change(2, 1), change(1, 2), change(2, 2), Record::tombstone("gone")]);
    let safe = scanned(&topic, &["--identity", "key+json:/source/lsn", "--show", "2"]);
    assert_eq!((&safe["differing_fields"], &safe["tombstones"]), (&json!(["/ts_ms"]), &json!(1)));
    assert_eq!(safe["samples"][1]["first_copy"], json!({"partition": 0, "offset": 1}));
    let wrong = scanned(&topic, &["--identity", "json:/source/lsn"]);
    assert_eq!(wrong["conflicts_by_field"], json!({"key": 2, "/after/name": 2, "/ts_ms": 2}));
    for flags in [&["--identity", "json:/source/lsn"][..], &["--suggest"], &["--suggest", "--json"]] {
        let text = String::from_utf8(scan(&topic.name, flags).stdout).unwrap();
        assert!(text.contains("/ts_ms") && !text.contains("secret"), "{text}");
    }
}

#[test]
fn a_scan_says_when_it_lacks_schemas() {
    let registry = FakeRegistry::start();
    let prefix = register(&registry, 1);
    let topic = topic_of((0..40).map(|sent| event(&prefix, "k", &(sent % 20).to_string())));
    let blind = scanned(&topic, &["--suggest", "--identity", "field:/event_id"]);
    assert_eq!((&blind["conclusive"], &blind["partial"]), (&json!(false), &json!(true)));
    assert!(blind["suggestion_notes"][1].as_str().unwrap().contains("Give --schema-registry"), "{blind}");

    let flags = ["--suggest", "--schema-registry", &registry.url];
    let best = scanned(&topic, &[&flags[..], &["--sample", "30"]].concat())["suggestions"][0].take();
    let fields = ["identity", "duplicates", "no_identity", "differing_fields"].map(|name| best[name].clone());
    assert_eq!(fields, [json!("field:/event_id"), json!(10), json!(0), json!(["/sent_at"])]);
    registry.state().fails_with = Some("500 Internal Server Error".to_owned());
    let failed = scan(&topic.name, &flags);
    assert!(!failed.status.success() && String::from_utf8_lossy(&failed.stderr).contains("it answers 500"));
}
