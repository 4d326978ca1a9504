//! Each identity, action, scope and window mode.

use std::io::Write;
use std::thread::sleep;
use std::time::{Duration, Instant};

use kafka_protocol::messages::ApiKey;

use super::{rule, status, write};
use crate::support::cluster::{Cluster, RELAYED};
use crate::support::driver::{Client, Driver, Message, Options};
use crate::support::proxy::Proxy;
use crate::support::raw::{Batch, Codec, Record, produce_request, read_frame};
use crate::support::relay::Fault;
use crate::support::{retry, unique};

const KEPT: bool = true;
const DROPPED: bool = false;

fn message(key: &str, value: &str) -> Message {
    Message::new(key, value)
}

fn tombstone(key: &str) -> Message {
    Message { value: None, ..Message::new(key, "") }
}

fn cases() -> Vec<(&'static str, Vec<(Message, bool)>)> {
    vec![
        (
            "identity = 'key'",
            vec![
                (message("a", "1"), KEPT),
                (message("a", "2"), DROPPED),
                (message("a", "3").partition(1), DROPPED),
                (message("", "1"), KEPT),
                (message("", "1"), KEPT),
                (tombstone("a"), KEPT),
                (message("a", "4"), KEPT),
                (message("a", "5"), DROPPED),
            ],
        ),
        (
            "identity = 'value'",
            vec![
                (message("a", "1"), KEPT),
                (message("b", "1"), DROPPED),
                (message("a", "2"), KEPT),
                (tombstone("a"), KEPT),
                (tombstone("a"), KEPT),
                (message("b", "2"), DROPPED),
                (message("a", "1"), KEPT),
                (message("a", "1"), DROPPED),
                (message("c", "3").header("__value_schema_id", "frozen"), KEPT),
                (message("c", "3").header("__value_schema_id", "unfrozen"), KEPT),
                (message("c", "3").header("__value_schema_id", "unfrozen"), DROPPED),
            ],
        ),
        (
            "identity = 'value'\nmatch = 'latest'",
            vec![
                (message("a", "1"), KEPT),
                (message("a", "1"), DROPPED),
                (message("b", "1"), KEPT),
                (message("a", "a"), KEPT),
                (message("a", "1"), KEPT),
                (tombstone("a"), KEPT),
                (message("a", "1"), KEPT),
                (message("b", "1"), DROPPED),
            ],
        ),
        (
            "identity = 'header:id'",
            vec![
                (message("a", "1").header("id", "x"), KEPT),
                (message("b", "2").header("id", "y").header("id", "x"), DROPPED),
                (message("a", "1").header("ID", "x"), KEPT),
                (tombstone("a").header("id", "y"), KEPT),
                (tombstone("a").header("id", "y"), DROPPED),
            ],
        ),
        (
            "identity = 'json:/event/id'",
            vec![
                (message("a", r#"{"event":{"id":9007199254740992}}"#), KEPT),
                (message("b", r#"{"n":1, "event": {"id": 9007199254740992}}"#), DROPPED),
                (message("c", "\0\0\0\0\x07{\"event\":{\"id\":9007199254740992}}"), DROPPED),
                (message("a", r#"{"event":{"id":9007199254740993}}"#), KEPT),
                (message("a", r#"{"event":{"id":"9007199254740992"}}"#), KEPT),
                (message("a", "not JSON"), KEPT),
                (message("a", "not JSON"), KEPT),
            ],
        ),
        (
            "identity = 'json-except:/uuid,/at'",
            vec![
                (message("a", r#"{"uuid":"x","at":1,"n":1}"#), KEPT),
                (message("a", "\u{feff}{\"n\":1,\"at\":2,\"uuid\":\"y\"}"), DROPPED),
                (message("a", r#"{"uuid":"x","at":1,"n":2}"#), KEPT),
            ],
        ),
        (
            "identity = ['key', 'header:id']",
            vec![
                (message("ab", "1").header("id", "c"), KEPT),
                (message("ab", "2").header("id", "c"), DROPPED),
                (message("a", "3").header("id", "bc"), KEPT),
                (message("ab", "4"), KEPT),
                (message("ab", "4"), KEPT),
            ],
        ),
        (
            "scope = 'partition'",
            vec![
                (message("a", "1"), KEPT),
                (message("a", "2"), DROPPED),
                (message("a", "3").partition(1), KEPT),
                (message("a", "4").partition(1), DROPPED),
            ],
        ),
    ]
}

fn each_identity_and_scope(client: Client, options: &Options) {
    let cluster = Cluster::shared();
    let cases: Vec<_> = cases().into_iter().map(|case| (cluster.topic("identity", 2), case)).collect();
    let rules: String = cases.iter().map(|(topic, (settings, _))| rule(topic, settings)).collect();
    let proxy = Proxy::to(&cluster.bootstrap()).config(&rules).started();
    let mut producer = Driver::producer(client, &proxy.bootstrap(), options);
    for (topic, (settings, messages)) in &cases {
        for (message, _) in messages {
            producer.send(topic, message);
            producer.deliver();
        }
        let kept = messages.iter().filter(|(_, is_kept)| *is_kept).map(|(message, _)| message);
        let expected: Vec<_> =
            kept.map(|kept| (kept.key.as_deref().unwrap(), kept.value.as_deref().unwrap_or(""))).collect();
        let log = cluster.log(topic);
        assert_eq!(
            Vec::from_iter(log.iter().map(|record| (record.key(), record.value()))),
            expected,
            "{settings}"
        );
    }
}

#[test]
fn each_identity_and_scope_with_an_idempotent_producer() {
    each_identity_and_scope(Client::Java, &Options::idempotent());
}

#[test]
fn each_identity_and_scope_with_a_plain_producer() {
    each_identity_and_scope(Client::Librdkafka, &Options { codec: Some("lz4"), ..Options::default() });
}

#[test]
fn tag_marks_each_duplicate_and_observe_changes_nothing_so_both_can_be_bypassed() {
    let cluster = Cluster::shared();
    let (tagged, observed) = (cluster.topic("tag", 1), cluster.topic("observe", 1));
    let rules = rule(&tagged, "action = 'tag'") + &rule(&observed, "action = 'observe'");
    let proxy = Proxy::to(&cluster.bootstrap()).config(&rules).started();
    for (topic, outcome, mark) in
        [(&tagged, "tagged", "own=1 kdedup-duplicate=true"), (&observed, "observed", "own=1")]
    {
        let batch =
            |keys: &[&str]| Batch::of(keys.iter().map(|key| Record::new(key, "v").header("own", "1")));
        let mut connection = proxy.connect(topic, 0);
        let producer = connection.init_producer();
        write(&mut connection, topic, &batch(&["a", "b", "a"]).numbered(producer, 0));
        let reply = connection.produce(topic, 0, &batch(&["b", "c"]).numbered(producer, 3));
        assert_eq!((reply.error_code, reply.base_offset), (0, 3));
        write(
            &mut cluster.connect(cluster.leader(topic, 0)).unwrap(),
            topic,
            &batch(&["d"]).numbered(producer, 5),
        );

        let headers = cluster.log(topic).into_iter().map(|record| {
            let shown = record
                .headers
                .into_iter()
                .map(|(name, value)| format!("{name}={}", value.unwrap().escape_ascii()));
            shown.collect::<Vec<_>>().join(" ")
        });
        assert_eq!(headers.collect::<Vec<_>>(), ["own=1", "own=1", mark, mark, "own=1", "own=1"]);
        assert_eq!((proxy.records(topic, outcome), proxy.records(topic, "forwarded")), (2, 3));
    }
    assert_eq!(status(&proxy)["shifted_producers"], serde_json::json!([]));
}

#[test]
fn each_duplicate_extends_a_window_from_seen_but_not_one_from_written() {
    const WINDOW: Duration = Duration::from_secs(3);
    // Entries may be dated by the second.
    const SLACK: Duration = Duration::from_millis(1500);
    let cluster = Cluster::shared();
    let (written, seen) = (cluster.topic("written", 1), cluster.topic("seen", 1));
    let rules = rule(&written, "window = '3s'") + &rule(&seen, "window = '3s'\nwindow_from = 'seen'");
    let proxy = Proxy::to(&cluster.bootstrap()).config(&rules).started();
    let mut connections = [&written, &seen].map(|topic| (topic, proxy.connect(topic, 0)));
    let mut send =
        |key: &str| connections.iter_mut().for_each(|(topic, to)| write(to, topic, &Batch::keys([key])));
    let copies = |topic, key: &str| cluster.keys(topic).iter().filter(|found| *found == key).count();

    let key = retry("a run of duplicates with no long pause in it", || {
        let (key, started) = (unique("key"), Instant::now());
        let mut previous = started;
        while started.elapsed() < WINDOW + SLACK {
            let sent = Instant::now();
            send(&key);
            if std::mem::replace(&mut previous, sent).elapsed() > WINDOW - SLACK {
                return Err("the machine stalled");
            }
            sleep(Duration::from_millis(100));
        }
        Ok(key)
    });
    assert_eq!((copies(&written, &key), copies(&seen, &key)), (2, 1));
    sleep(WINDOW + SLACK);
    send(&key);
    assert_eq!((copies(&written, &key), copies(&seen, &key)), (3, 2));
}

#[test]
fn a_rule_that_finds_no_identity_is_warned_of() {
    let cluster = Cluster::shared();
    let topic = cluster.topic("anonymous", 1);
    let proxy = Proxy::to(&cluster.bootstrap()).config(&rule(&topic, "identity = 'header:id'")).started();
    write(&mut proxy.connect(&topic, 0), &topic, &Batch::keys(["a", "a"]));
    let warning = format!("{}: no recent record has the identity \"header:id\"", topic.name);
    proxy.wait_for_log(&warning);
    assert!(status(&proxy)["warnings"][0].as_str().unwrap().starts_with(&warning));
    assert_eq!((proxy.records(&topic, "no_identity"), cluster.keys(&topic).len()), (2, 2));
}

#[test]
fn observe_forwards_a_request_byte_for_byte_with_its_own_acks() {
    let cluster = Cluster::shared();
    let topic = cluster.topic("untouched", 1);
    let proxy =
        Proxy::to(&cluster.bootstrap_of(RELAYED)).config(&rule(&topic, "action = 'observe'")).started();
    let mut connection = proxy.connect(&topic, 0);
    for (acks, codec) in [(1, Codec::Gzip), (0, Codec::None), (-1, Codec::Lz4)] {
        let batch = Batch { codec, ..Batch::keys(["a", "a", "b"]) };
        let frame = connection.frame(9, &produce_request(acks, &[(&topic, 0, batch.encode())]));
        let same_bytes = cluster.relay.trap(ApiKey::Produce, &frame, Fault::HoldRequest);
        connection.stream.write_all(&frame).unwrap();
        same_bytes.wait();
        same_bytes.release();
        if acks != 0 {
            read_frame(&mut connection.stream).unwrap();
        }
    }
    assert_eq!(cluster.keys(&topic).len(), 9);
    assert_eq!(proxy.records(&topic, "observed"), 7);
}
