//! Replays of which some records must pass, and so all of the key's later ones too.

use std::collections::BTreeMap;
use std::time::Duration;

use super::Match::{self, Any, Latest};
use super::Store::{self, Directory, Valkey};
use super::{Table, compacted, events, history, start_proxy, test_cases};
use crate::support::cluster::Cluster;
use crate::support::driver::{Client, Driver, Message, Options};
use crate::support::process::Signal;
use crate::support::raw::Record;
use crate::support::{unique, wait_until};

test_cases!(a_replayed_tombstone_does_not_delete_the_value_after_it:
    json("json:/id", Directory),
    json_on_valkey("json:/id", Valkey),
    value("value", Directory),
    json_except("json-except:/at", Directory),
    key_and_json("key+json:/id", Directory),
    header("header:id", Directory),
);
fn a_replayed_tombstone_does_not_delete_the_value_after_it(identity: &str, store: Store) {
    for (matching, counted_for_each_key) in [(Any, 2), (Latest, 0)] {
        let table = Table::new(identity, matching, store);
        for _ in 0..2 {
            table.send_singly(events("singly", "e1 - e3"));
            table.send_together(events("together", "e1 - e3"));
        }
        table.send_together(events("with-its-replay", "e1 - e3 e1 - e3"));
        let keys = ["singly", "together", "with-its-replay"];
        assert_eq!(keys.map(|key| table.history(key)), ["e1 - e3 e1 - e3"; 3], "{matching:?}");
        assert_eq!(table.proxy.unsure(&table.topic, "below_floor"), 3 * counted_for_each_key);

        // The last record is at the floor, not below it.
        table.send_singly(keys.into_iter().flat_map(|key| events(key, "e3")));
        assert_eq!(keys.map(|key| table.history(key)), ["e1 - e3 e1 - e3"; 3], "{matching:?}");
    }
}

#[test]
fn a_tombstone_with_an_identity_is_dropped_like_any_record() {
    let with_id = |mut records: Vec<Record>| {
        records[1] = records[1].clone().header("id", "deletion");
        records
    };
    let table = Table::new("header:id", Any, Directory);
    table.send_singly(with_id(events("row", "e1 - e3")));
    table.send_singly(with_id(events("row", "e1 - e3")));
    assert_eq!(table.history("row"), "e1 - e3");
}

test_cases!(a_replayed_changelog_leaves_every_key_right:
    any(Any, Directory),
    any_on_valkey(Any, Valkey),
    latest(Latest, Directory),
    latest_on_valkey(Latest, Valkey),
);
fn a_replayed_changelog_leaves_every_key_right(matching: Match, store: Store) {
    let table = Table::with(3, matching, store, &["--identity", "json:/id"]);
    let mut random = fastrand::Rng::with_seed(1);
    let mut change = |number| {
        let name = if random.u8(..100) < 5 { "-".to_owned() } else { format!("e{number}") };
        (random.i32(0..500), name)
    };
    let changelog: Vec<_> = (0..5_000).map(&mut change).collect();
    for _ in 0..2 {
        let mut java = Driver::producer(Client::Java, &table.proxy.bootstrap(), &Options::idempotent());
        for (row, name) in &changelog {
            let value = events(&row.to_string(), name).remove(0).value;
            let value = value.map(|value| String::from_utf8(value).unwrap());
            java.send(
                &table.topic,
                &Message { value, ..Message::new(row.to_string(), "").partition(row % 3) },
            );
        }
        java.deliver();
    }

    let mut rows = BTreeMap::<_, Vec<_>>::new();
    changelog.iter().for_each(|(row, name)| rows.entry(row.to_string()).or_default().push(name.as_str()));
    let log = Cluster::shared().log(&table.topic);
    let is_wrong =
        |(row, sent): &(&String, &Vec<&str>)| history(&log, row).rsplit(' ').next() != sent.last().copied();
    assert_eq!(rows.iter().filter(is_wrong).count(), 0, "keys have the wrong last record");

    for (row, sent) in &rows {
        let mut wanted = sent.repeat(2);
        match matching {
            Latest => wanted.dedup_by(|next, last| next == last && *next != "-"),
            Any if !sent.contains(&"-") => wanted.truncate(sent.len()),
            // Each event up to the last tombstone is below the floor, and each after it follows one that was.
            Any => {}
        }
        assert_eq!(history(&log, row), wanted.join(" "), "row {row}");
    }
}

test_cases!(a_replay_without_tombstones_is_dropped_whole: in_a_directory(Directory), on_valkey(Valkey));
fn a_replay_without_tombstones_is_dropped_whole(store: Store) {
    let replay = |table: &Table| {
        for _ in 0..3 {
            table.send_together(events("together", "e1 e2 e3"));
            table.send_singly(events("singly", "e1 e2 e3"));
        }
        assert_eq!(["together", "singly"].map(|key| table.history(key)), ["e1 e2 e3"; 2]);
    };
    let prefix = unique("table");
    let topic = compacted(&format!("{prefix}.older"), 1);
    let (proxy, valkey) = start_proxy(&format!("{prefix}.*"), Any, store, &["--identity", "json:/id"]);
    proxy.wait_until_warm(&topic);
    let mut table = Table { topic, proxy, valkey };
    replay(&table);

    // The proxy first hears of this topic from a producer, so its window is opened by the first write.
    table.topic = compacted(&format!("{prefix}.newer"), 1);
    replay(&table);
}

#[derive(Clone, Copy)]
enum Outage {
    Restart,
    Pause,
}

test_cases!(a_replay_across_an_outage_of_the_store_ends_on_its_last_value:
    any_restarted(Any, Outage::Restart),
    any_paused(Any, Outage::Pause),
    latest_restarted(Latest, Outage::Restart),
    latest_paused(Latest, Outage::Pause),
);
fn a_replay_across_an_outage_of_the_store_ends_on_its_last_value(matching: Match, outage: Outage) {
    let mut table = Table::new("header:id", matching, Valkey);
    let mut valkey = table.valkey.take().unwrap();
    let keys = ["at-once", "when-warm"];
    table.send_singly(keys.into_iter().flat_map(|key| events(key, "v1 v2")));
    table.send_singly(events("untouched", "v1"));

    valkey.call::<()>(0, &["SAVE"]);
    match outage {
        Outage::Restart => valkey.process(0).kill(),
        Outage::Pause => valkey.process(0).signal(Signal::STOP),
    }
    table.send_together(keys.into_iter().flat_map(|key| events(key, "v1")));
    assert_eq!(table.proxy.unsure(&table.topic, "store_away"), 2);
    match outage {
        Outage::Restart => valkey.boot(0),
        Outage::Pause => valkey.process(0).signal(Signal::CONT),
    }

    table.send_singly(events("at-once", "v2"));
    table.proxy.wait_until_warm(&table.topic);
    table.send_singly(events("when-warm", "v2"));
    assert_eq!(keys.map(|key| table.history(key)), ["v1 v2 v1 v2"; 2]);
    table.send_singly(events("untouched", "v1"));
    assert_eq!(table.history("untouched"), "v1");
}

#[test]
fn under_latest_a_replay_that_begins_before_the_window_ends_on_its_last_value() {
    let table = Table::with(1, Latest, Directory, &["--identity", "header:id", "--window", "4s"]);
    table.send_singly(events("row", "v1"));
    std::thread::sleep(Duration::from_millis(4_200));
    table.send_singly(events("row", "v2 v1 v2"));
    assert_eq!(table.history("row"), "v1 v2 v1 v2");
}

/// Under `any` the first records of such a replay look new, and the rest are dropped.
#[test]
fn run_and_check_name_latest_for_a_compacted_topic_under_any() {
    let rule = ["--identity", "header:id", "--window", "4s"];
    let warns = |text: &str| text.lines().any(|line| line.contains("compacted") && line.contains("latest"));
    for matching in [Any, Latest] {
        let table = Table::with(1, matching, Directory, &rule);
        table.send_singly(events("row", "v1"));
        let upstream = Cluster::shared().bootstrap();
        let check = ["check", "--upstream", &upstream, "--topic", &table.topic.name];
        let check = table.proxy.cli(&[&check[..], &rule, matching.args()].concat());
        let report = String::from_utf8([check.stdout, check.stderr].concat()).unwrap();
        assert!(check.status.success(), "{report}");
        assert_eq!(warns(&report), matching == Any, "{report}");
        match matching {
            Any => wait_until("a warning in the log", || warns(&table.proxy.log())),
            Latest => assert!(!warns(&table.proxy.log())),
        }
    }
}
