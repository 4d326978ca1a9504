//! What is proposed for each kind of topic, and when the data cannot tell.

use fastrand::Rng;
use serde_json::{Value, json};

use super::*;
use crate::cluster::log::Logged;
use crate::rules::Rule;
use crate::rules::value::NoRegistry;
use crate::wire::record::{Records, encode};

const NOW_MS: i64 = 1_800_000_000_000;

#[derive(Default)]
struct Sent {
    key: Option<String>,
    header: Option<(&'static str, String)>,
    /// Null is a tombstone.
    value: Value,
}

/// What a producer makes for one try.
struct Try {
    ms: i64,
    uuid: String,
    dice: u64,
}

fn uuid(seed: u64) -> String {
    uuid::Uuid::from_u128(Rng::with_seed(seed).u128(..)).to_string()
}

fn keyed(key: impl ToString, value: Value) -> Sent {
    Sent { key: Some(key.to_string()), header: None, value }
}

fn unkeyed(value: Value) -> Sent {
    Sent { value, ..Sent::default() }
}

fn advice(events: impl IntoIterator<Item = u64>, send: impl Fn(u64, Try) -> Sent) -> Advice {
    let (mut sample, mut values) = (Sample::default(), Values::new(None, &NoRegistry));
    for (offset, event) in (0..).zip(events) {
        let (timestamp, dice) = (NOW_MS + offset * 7, Rng::with_seed(event).u64(..));
        let sent = send(event, Try { ms: timestamp, uuid: uuid(!offset as u64), dice });
        let (value, mut bytes) = ((!sent.value.is_null()).then(|| sent.value.to_string()), Vec::new());
        let headers =
            Vec::from_iter(sent.header.iter().map(|(name, value)| (name.as_bytes(), Some(value.as_bytes()))));
        encode(
            0,
            sent.key.as_deref().map(str::as_bytes),
            value.as_deref().map(str::as_bytes),
            &headers,
            &mut bytes,
        );
        let record = Records::new(&bytes).next().unwrap().unwrap();
        sample.add(
            0,
            &Logged { offset, timestamp, producer: None, transactional: false, record },
            &mut values,
        );
    }
    Advice::new(&sample, "t", &Rule::default())
}

/// 2,000 events, of which 500 come again.
fn replay() -> impl Iterator<Item = u64> {
    (0..1500).chain(1000..2000)
}

/// 2,000 events, of which 500 come twice in a row.
fn retries() -> impl Iterator<Item = u64> {
    (0..2000).flat_map(|event| vec![event; if event % 4 == 0 { 2 } else { 1 }])
}

#[track_caller]
fn assert_proposes(advice: Advice, identity: &str, differing: &[&str]) {
    let best = advice.suggestions.first().unwrap_or_else(|| panic!("{advice}"));
    assert_eq!((&*best.identity, best.duplicates), (identity, 500), "{advice}");
    assert_eq!(best.differing_fields, differing, "{advice}");
    assert!(advice.conclusive && advice.suggestions.iter().all(|other| other.duplicates <= 500), "{advice}");
    let rule = advice.suggested_rule.unwrap();
    assert_eq!(rule, format!("[[rule]]\ntopics = [\"t\"]\nidentity = \"{identity}\"\nwindow = \"1h\"\n"));
}

#[track_caller]
fn assert_cannot_tell(advice: Advice) {
    assert!(!advice.conclusive && advice.notes[0].starts_with("The data cannot tell"), "{advice}");
    assert!(advice.suggestions.iter().all(|found| found.duplicates == 0), "{advice}");
    assert!(advice.suggested_rule.iter().all(|rule| rule.ends_with("action = \"observe\"\n")), "{advice}");
}

#[test]
fn an_events_id_comes_first_in_a_replay_and_in_retries() {
    let send = |event: u64, at: Try| {
        keyed(event % 50, json!({"eventId": uuid(event), "sent": at.ms, "n": at.dice % 9}))
    };
    assert_proposes(advice(replay(), send), "json:/eventId", &["/sent"]);
    assert_proposes(advice(retries(), send), "json:/eventId", &["/sent"]);
    let outbox = |event: u64, _| Sent {
        header: Some(("event-id", uuid(event))),
        ..keyed(event % 50, json!({"n": event}))
    };
    assert_proposes(advice(replay(), outbox), "header:event-id", &[]);
}

#[test]
fn an_id_that_is_made_for_each_try_is_left_out() {
    let send = |event, at: Try| unkeyed(json!({"event_id": at.uuid, "emitted_at": at.ms, "order_id": event}));
    for events in [Vec::from_iter(replay()), retries().collect()] {
        assert_proposes(
            advice(events, send),
            "json-except:/emitted_at,/event_id",
            &["/emitted_at", "/event_id"],
        );
    }
    assert_proposes(advice(replay(), |event, at| keyed(at.uuid, json!({"n": event}))), "value", &["key"]);
}

#[test]
fn the_time_of_the_event_stays_in_the_identity() {
    let send = |event: u64, at: Try| {
        keyed(event % 5, json!({"level": at.dice % 3, "read_at": NOW_MS as u64 + event, "sent_at": at.ms}))
    };
    assert_proposes(advice(replay(), send), "key+json-except:/sent_at", &["/sent_at"]);
    let clicks = |event, at: Try| {
        unkeyed(json!({"click": uuid(event), "user_id": at.dice % 40_000, "sent_at": at.ms}))
    };
    assert_proposes(advice(replay(), clicks), "json-except:/sent_at", &["/sent_at"]);
}

#[test]
fn the_key_of_an_entity_is_refused_and_one_that_may_be_is_not_first() {
    let entities = advice(replay(), |event, _| keyed(event % 700, json!({"state": event / 700})));
    let key = entities.rejected.iter().find(|found| found.identity == "key").unwrap();
    assert_eq!((key.reason, &key.differing_fields[..]), ("different_events", &["/state".to_owned()][..]));
    assert!(entities.suggestions.iter().all(|found| found.identity != "key"));
    assert_proposes(entities, "key+value", &[]);
    assert_proposes(advice(replay(), |event, _| keyed(event, json!({"state": "new"}))), "key+value", &[]);
}

#[test]
fn an_lsn_is_never_proposed_alone_even_if_no_rows_share_one() {
    for (rows_an_lsn, has_key) in [(1, true), (100, true), (1, false)] {
        let found = advice(replay(), |event, at| {
            let source =
                json!({"lsn": 5000 + event / rows_an_lsn, "txId": event, "ts_ms": NOW_MS as u64 + event});
            let value = json!({"after": {"n": event % 300}, "op": "u", "source": source, "ts_ms": at.ms});
            Sent { key: has_key.then(|| json!({"id": event % 300}).to_string()), ..unkeyed(value) }
        });
        let is_narrow = |identity: &str| identity.starts_with("json:") && !identity.contains('+');
        assert!(!found.suggestions.iter().any(|other| is_narrow(&other.identity)), "{found}");
        let best = if has_key { "key+json:/source/lsn+json:/op" } else { "json-except:/ts_ms" };
        assert_proposes(found, best, &["/ts_ms"]);
    }
}

#[test]
fn events_that_are_alike_by_chance_are_no_replay() {
    assert_cannot_tell(advice(0..3000, |event, at| keyed(event % 20, json!({"ok": true, "ts": at.ms}))));
    for users in [30, 600, 1000, 3000, 50_000] {
        let user = move |at: &Try| at.dice % users;
        assert_cannot_tell(advice(0..3000, |_, at| {
            unkeyed(json!({"user_id": user(&at), "id": at.uuid, "ts": at.ms}))
        }));
        assert_cannot_tell(advice(0..3000, |_, at| unkeyed(json!({"price": user(&at)}))));
        assert_cannot_tell(advice(0..3000, |_, at| {
            keyed(user(&at), json!({"page": at.dice / users % 4, "ts": at.ms}))
        }));
    }
    assert_cannot_tell(advice(0..3000, |event, at| keyed("meter", json!({"kwh": event / 2, "ts": at.ms}))));
}

#[test]
fn an_entity_that_does_the_same_again_is_no_retry() {
    assert_cannot_tell(advice(0..3000, |_, at| {
        let user = at.dice % 3000;
        keyed(user, json!({"user_id": user, "country": user % 7, "ts": at.ms}))
    }));
    assert_cannot_tell(advice(0..1000, |_, at| {
        keyed(uuid(at.dice % 500), json!({"open": at.dice / 500 % 2}))
    }));
    let scans =
        advice(0..3000, |event, at| unkeyed(json!({"event_id": event / 10, "fan": uuid(at.dice % 2000)})));
    assert!(scans.suggestions.iter().all(|found| found.identity != "json:/event_id"), "{scans}");
}

#[test]
fn scattered_retries_and_polls_get_a_rule_that_only_observes() {
    let scattered =
        (0..2000).flat_map(|event| [Some(event), (event % 4 == 0).then_some(event / 2)]).flatten();
    let retries =
        advice(scattered, |event, at| unkeyed(json!({"id": event, "cents": at.dice % 900, "ts": at.ms})));
    let polls = advice(0..40, |event, at| keyed(event % 10, json!({"ok": true, "ts": at.ms})));
    for (found, identity) in [(retries, "json-except:/ts"), (polls, "key+json-except:/ts")] {
        assert_eq!((&*found.suggestions[0].identity, found.conclusive), (identity, false), "{found}");
        assert!(found.suggested_rule.unwrap().ends_with("action = \"observe\"\n"));
    }
}

#[test]
fn a_header_that_only_gives_tombstones_an_identity_does_not_come_first() {
    let found = advice(0..1500, |sent, _| {
        let (event, header) = (sent % 1000, |op: &str| Some(("__op", op.to_owned())));
        match event < 900 {
            true => Sent { header: header("c"), ..keyed(event, json!({"state": event})) },
            false => Sent { header: header("d"), ..keyed(event - 400, Value::Null) },
        }
    });
    assert_proposes(found, "key+value", &[]);
}

#[test]
fn without_copies_an_id_is_proposed_only_to_be_observed() {
    let found = advice(0..500, |event, at| unkeyed(json!({"event_id": event, "amount": at.dice})));
    assert_eq!(found.suggestions[0].identity, "json:/event_id");
    assert!(found.suggestions.iter().all(|other| other.identity != "json:/amount"));
    assert_cannot_tell(found);
    assert_cannot_tell(advice([], |_, _| Sent::default()));
    assert_cannot_tell(advice(0..9, |event, _| keyed(event, Value::Null)));
}

#[test]
fn an_id_that_different_events_share_is_refused_whatever_its_name() {
    let found = advice(replay(), |event, _| unkeyed(json!({"event_id": event.max(1), "seat": event})));
    let refused = found.rejected.iter().find(|found| found.identity == "json:/event_id").unwrap();
    assert_eq!((refused.records, &refused.differing_fields[0][..]), (1, "/seat"));
    assert_proposes(found, "value", &[]);
}

#[test]
fn a_sample_is_the_end_of_every_partition() {
    let mut ranges = [(0, 0..900), (1, 50..150), (2, 7..7)];
    narrow(&mut ranges, 1000);
    assert_eq!(ranges, [(0, 0..900), (1, 50..150), (2, 7..7)]);
    narrow(&mut ranges, 250);
    assert_eq!(ranges, [(0, 675..900), (1, 125..150), (2, 7..7)]);
}
