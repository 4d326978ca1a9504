//! Identities in Avro and Protobuf values, and choosing an identity.

mod choosing;
mod outages;
mod serializers;

use serde_json::json;

use crate::support::admin::Topic;
use crate::support::cluster::Cluster;
use crate::support::fake_registry::FakeRegistry;
use crate::support::proxy::Proxy;
use crate::support::raw::{Batch, Connection, Record};

/// `version` only makes it another schema.
fn schema(version: u8) -> String {
    let fields = json!([{"name": "sent_at", "type": "long"}, {"name": "event_id", "type": "string"}]);
    json!({"type": "record", "name": "Event", "doc": version.to_string(), "fields": fields}).to_string()
}

/// Returns the prefix.
fn register(registry: &FakeRegistry, version: u8) -> Vec<u8> {
    registry.register("events", json!({"schema": schema(version)}))
}

/// With a new `sent_at` each time.
fn event(prefix: &[u8], key: &str, id: &str) -> Record {
    let mut value = prefix.to_vec();
    prost::encoding::encode_varint(fastrand::u64(..), &mut value);
    Record::new(key, [&value, &[2 * id.len() as u8][..], id.as_bytes()].concat())
}

fn by_event_id(topic: &Topic, registry_url: &str) -> Proxy {
    let rule = ["--topic", &topic.name, "--identity", "field:/event_id", "--schema-registry", registry_url];
    Proxy::to(&Cluster::shared().bootstrap()).args(&rule)
}

#[track_caller]
fn send(bootstrap: &str, topic: &Topic, records: impl IntoIterator<Item = Record>) {
    assert_eq!(
        Connection::to_leader(bootstrap, topic, 0).produce(topic, 0, &Batch::of(records)).error_code,
        0
    );
}

/// The ids in the log, all of which have two characters.
fn ids(topic: &Topic) -> String {
    let id = |value: &[u8]| String::from_utf8_lossy(&value[value.len() - 2..]).into_owned();
    Vec::from_iter(Cluster::shared().log(topic).iter().map(|record| id(record.value.as_ref().unwrap())))
        .join(" ")
}
