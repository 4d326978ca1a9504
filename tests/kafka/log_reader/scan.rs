//! `kdedup scan`, judged by a count that shares no code with it.

use std::collections::{BTreeSet, HashMap};

use serde_json::{Value, json};

use super::{MINUTE_MS, write, write_numbered};
use crate::support::cluster::Cluster;
use crate::support::driver::{Client, Driver, Message, Options};
use crate::support::log::{CODECS, Isolation};
use crate::support::raw::{Batch, Record, now_ms};
use crate::support::scan::{scan, scanned};
use crate::support::{unique, wait_until};

fn counts(scanned: &Value) -> [u64; 5] {
    ["records", "duplicates", "conflicts", "no_identity", "tombstones"]
        .map(|name| scanned[name].as_u64().unwrap())
}

#[test]
fn it_agrees_with_an_independent_count() {
    let cluster = Cluster::shared();
    let topic = cluster.topic("scan", 3);
    let mut random = fastrand::Rng::with_seed(7);
    let mut timestamp = now_ms() - 60 * MINUTE_MS;
    // Java frames snappy in one way and librdkafka in the other, and their transactions differ too.
    let mut drivers = [Client::Java, Client::Librdkafka].map(Driver::spawn);
    for codec in CODECS {
        for driver in &mut drivers {
            let options = Options { codec: Some(codec), ..Options::transactional(&unique("scan")) };
            driver.open(&cluster.bootstrap(), &options).unwrap();
        }
        for commits in [[true, false], [false, true], [true, true]] {
            for driver in &mut drivers {
                driver.begin().unwrap();
                for _ in 0..400 {
                    timestamp += 1;
                    let key = (random.u8(..20) > 0).then(|| format!("k{}", random.u32(..3000)));
                    let value = (random.u8(..10) > 0).then(|| format!("{:0100}", random.u8(..3)));
                    let partition = random.i32(0..3);
                    driver.send(&topic, &Message { key, value, partition, timestamp, headers: vec![] });
                }
                driver.deliver();
            }
            for (driver, commit) in drivers.iter_mut().zip(commits) {
                if commit { driver.commit() } else { driver.abort() }.unwrap();
            }
        }
    }

    let mut log = cluster.log(&topic);
    let mut written = 0;
    cluster.read(&topic, Isolation::Uncommitted, |_| written += 1);
    assert_eq!((written, log.len()), (12_000, 8000));
    assert_eq!(log.iter().map(|record| record.codec).collect::<BTreeSet<_>>(), CODECS.into());
    log.sort_by_key(|record| record.timestamp);
    for scope in ["topic", "partition"] {
        let mut first_values = HashMap::new();
        let [mut duplicates, mut conflicts, mut no_identity, mut tombstones] = [0; 4];
        for record in &log {
            let identity = (record.key(), (scope == "partition").then_some(record.partition));
            if record.key.is_none() {
                no_identity += 1;
            } else if record.value.is_none() {
                tombstones += 1;
                first_values.remove(&identity);
            } else if let Some(&first) = first_values.get(&identity) {
                duplicates += 1;
                conflicts += u64::from(first != record.value());
            } else {
                first_values.insert(identity, record.value());
            }
        }
        let expected = [8000, duplicates, conflicts, no_identity, tombstones];
        assert!(expected.iter().all(|&count| count > 100), "{expected:?}");
        assert_eq!(counts(&scanned(&topic, &["--scope", scope])), expected);
    }

    let mut last_values = HashMap::new();
    let keyed = log.iter().filter(|record| record.key.is_some());
    let repeats = keyed.filter(|record| {
        last_values.insert(&record.key, &record.value) == Some(&record.value) && record.value.is_some()
    });
    let repeats = repeats.count();
    let latest = scanned(&topic, &["--identity", "value", "--match", "latest"]);
    assert!(repeats > 100, "{repeats}");
    assert_eq!((&latest["duplicates"], &latest["match"]), (&json!(repeats), &json!("latest")));
}

#[test]
fn it_counts_what_would_be_dropped_of_a_replayed_changelog() {
    let cluster = Cluster::shared();
    let topic = cluster.topic("scan", 1);
    let event = |key, id: u8| Record::new(key, format!(r#"{{"id":{id}}}"#));
    let changelog = [
        event("deleted", 1),
        Record::tombstone("deleted"),
        event("deleted", 2),
        event("updated", 3),
        event("updated", 4),
        event("once", 5),
    ];
    for _ in 0..2 {
        write(&cluster.bootstrap(), &topic, 0, &Batch::of(changelog.clone()));
    }
    for (matching, duplicates, below_floor) in [("any", 3, 2), ("latest", 1, 0)] {
        let found = scanned(&topic, &["--identity", "json:/id", "--match", matching]);
        assert_eq!((counts(&found), &found["below_floor"]), ([12, duplicates, 0, 2, 2], &json!(below_floor)));
    }
}

#[test]
fn it_advises_a_window_and_keeps_to_a_time_range() {
    let cluster = Cluster::shared();
    let topic = cluster.topic("scan", 1);
    let now = now_ms();
    let write_aged = |minutes: i64, keys: std::ops::Range<u32>| {
        let batch = Batch::keys(keys.map(|key| key.to_string()));
        write(&cluster.bootstrap(), &topic, 0, &Batch { timestamp: now - minutes * MINUTE_MS, ..batch });
    };
    write_aged(300, 0..500);
    write_aged(297, 0..199);
    write_aged(200, 499..600);

    let all = scanned(&topic, &[]);
    assert_eq!(counts(&all), [800, 200, 0, 0, 0]);
    let gaps = json!([{"below_ms": 5 * MINUTE_MS, "duplicates": 199}, {"below_ms": 120 * MINUTE_MS, "duplicates": 1}]);
    assert_eq!((&all["gaps"], &all["longest_gap_ms"]), (&gaps, &json!(100 * MINUTE_MS)));
    let advice =
        |index: usize| ["window_ms", "identities"].map(|name| all["windows"][index][name].as_i64().unwrap());
    assert_eq!([advice(0), advice(1)], [[5 * MINUTE_MS, 500], [120 * MINUTE_MS, 600]]);

    assert_eq!(counts(&scanned(&topic, &["--since", "299m"])), [300, 0, 0, 0, 0]);
    assert_eq!(counts(&scanned(&topic, &["--until", "250m"])), [699, 199, 0, 0, 0]);
    assert_eq!(counts(&scanned(&topic, &["--since", "1m"])), [0; 5]);
    assert_eq!(scan(&topic.name, &["--fail-on-duplicates"]).status.code(), Some(1));
    assert_eq!(scan(&topic.name, &["--fail-on-duplicates", "--since", "299m"]).status.code(), Some(0));
}

#[test]
fn it_prints_contents_only_when_asked_and_then_escaped() {
    let cluster = Cluster::shared();
    let topic = cluster.topic("scan", 1);
    let record = Record::new("private-key", "private-value").header("id", b"private-id\x1b[2J\xff");
    write(&cluster.bootstrap(), &topic, 0, &Batch::of([record.clone(), record]));
    let printed = |flags: &[&str]| {
        let output = scan(&topic.name, &[flags, &["--identity", "header:id"]].concat());
        assert!(output.status.success(), "{output:?}");
        String::from_utf8([output.stdout, output.stderr].concat()).unwrap()
    };
    assert!(!printed(&[]).contains("private") && !printed(&["--json"]).contains("private"));
    let shown = printed(&["--show", "5"]);
    assert!(shown.contains(r"private-id\u{1b}[2J\xff") && !shown.contains("private-value"), "{shown}");
}

#[test]
fn a_partial_result_says_so_and_passes_no_audit() {
    let cluster = Cluster::shared();
    let topic = cluster.topic("scan", 1);
    write_numbered(&cluster.bootstrap(), &topic, 0, 0..100_000);
    assert_eq!(scanned(&topic, &[])["partial"], false);
    let audit = scan(&topic.name, &["--memory", "1MiB", "--fail-on-duplicates"]);
    assert_eq!(audit.status.code(), Some(1));
    assert!(String::from_utf8_lossy(&audit.stdout).contains("partial"));

    write_numbered(&cluster.bootstrap(), &topic, 0, 0..20_000);
    let partial = scanned(&topic, &["--memory", "1MiB"]);
    assert_eq!((&partial["partial"], &partial["records"]), (&json!(true), &json!(120_000)));
    assert!((18_000..22_000).contains(&partial["estimated_duplicates"].as_u64().unwrap()), "{partial}");
}

#[test]
fn it_stops_at_an_open_transaction_and_says_so() {
    let cluster = Cluster::shared();
    let topic = cluster.topic("scan", 1);
    write(&cluster.bootstrap(), &topic, 0, &Batch::keys(["a"]));
    let options = Options::transactional(&unique("scan"));
    let mut producer = Driver::producer(Client::Librdkafka, &cluster.bootstrap(), &options);
    producer.begin().unwrap();
    producer.produce(&topic, ["a", "b"]);
    let open = scanned(&topic, &[]);
    assert_eq!((counts(&open), &open["offsets_behind_open_transactions"]), ([1, 0, 0, 0, 0], &json!(2)));
    producer.commit().unwrap();
    wait_until("the commit to show", || counts(&scanned(&topic, &[])) == [3, 1, 0, 0, 0]);
}

#[test]
fn mistakes_get_a_status_and_a_cause() {
    for (topic, flags, status, cause) in [
        ("no-such-topic", &[][..], 1, "does not exist"),
        ("no-such-*", &[], 1, "no topic matches"),
        ("any", &["--identity", "heder:id"], 2, "--identity"),
        ("any", &["--since", "1h", "--until", "2h"], 2, "earlier than"),
        ("any", &["--since", "60"], 2, "no unit"),
    ] {
        let output = scan(topic, flags);
        assert_eq!(output.status.code(), Some(status), "{output:?}");
        assert!(
            output.stdout.is_empty() && String::from_utf8_lossy(&output.stderr).contains(cause),
            "{output:?}"
        );
    }
}
