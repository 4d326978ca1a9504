//! Topics that are tables: after a replay, each key's last record is what it would be with no proxy.

mod eviction;
mod latest;
mod old_formats;
mod replays;
mod schemas;

use crate::support::admin::Topic;
use crate::support::cluster::Cluster;
use crate::support::log::Logged;
use crate::support::proxy::Proxy;
use crate::support::raw::{Batch, Record};
use crate::support::unique;
use crate::support::valkey::Servers;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Match {
    Any,
    Latest,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Store {
    Directory,
    Valkey,
}

/// A compacted topic behind a proxy of its own. It never fills a segment, so the cleaner leaves it whole.
struct Table {
    topic: Topic,
    proxy: Proxy,
    valkey: Option<Servers>,
}

impl Table {
    fn new(identity: &str, matching: Match, store: Store) -> Self {
        Self::with(1, matching, store, &["--identity", identity])
    }

    fn with(partitions: i32, matching: Match, store: Store, args: &[&str]) -> Self {
        let topic = compacted(&unique("table"), partitions);
        let (proxy, valkey) = start_proxy(&topic.name, matching, store, args);
        if store == Store::Valkey {
            proxy.wait_until_warm(&topic);
        }
        Self { topic, proxy, valkey }
    }

    #[track_caller]
    fn send_together(&self, records: impl IntoIterator<Item = Record>) {
        let answer = self.proxy.connect(&self.topic, 0).produce(&self.topic, 0, &Batch::of(records));
        assert_eq!(answer.error_code, 0, "{answer:?}");
    }

    /// Sends each record once the one before it is acknowledged.
    #[track_caller]
    fn send_singly(&self, records: impl IntoIterator<Item = Record>) {
        for record in records {
            self.send_together([record]);
        }
    }

    /// One key's events in the log, written as for `events`.
    fn history(&self, key: &str) -> String {
        history(&Cluster::shared().log(&self.topic), key)
    }
}

fn compacted(name: &str, partitions: i32) -> Topic {
    Cluster::shared().create_topic(name, partitions, &[("cleanup.policy", "compact")])
}

fn start_proxy(topics: &str, matching: Match, store: Store, args: &[&str]) -> (Proxy, Option<Servers>) {
    let upstream = Cluster::shared().bootstrap();
    let valkey = (store == Store::Valkey).then(Servers::single);
    let proxy = match &valkey {
        Some(valkey) => Proxy::on_valkey(&upstream, &valkey.url()),
        None => Proxy::to(&upstream),
    };
    (proxy.args(&["--topic", topics]).args(matching.args()).args(args).started(), valkey)
}

impl Match {
    /// `any` is the default.
    fn args(self) -> &'static [&'static str] {
        match self {
            Self::Any => &[],
            Self::Latest => &["--match", "latest"],
        }
    }
}

/// One key's records, from text such as `"e1 - e3"`, in which `-` is a tombstone with no header.
///
/// An event's id is in the field `id` and in the header `id`, and no two keys share one.
pub fn events(key: &str, names: &str) -> Vec<Record> {
    let record = |name| match name {
        "-" => Record::tombstone(key),
        _ => {
            let id = format!("{key}/{name}");
            Record::new(key, serde_json::json!({"id": id, "name": name, "at": 0}).to_string())
                .header("id", id)
        }
    };
    names.split(' ').map(record).collect()
}

/// The reverse of `events`.
pub fn history(log: &[Logged], key: &str) -> String {
    let name = |record: &Logged| match &record.value {
        Some(value) => {
            serde_json::from_slice::<serde_json::Value>(value).unwrap()["name"].as_str().unwrap().to_owned()
        }
        None => "-".to_owned(),
    };
    log.iter().filter(|record| record.key() == key).map(name).collect::<Vec<_>>().join(" ")
}

/// Makes a test of each call, in a module of the scenario's name.
macro_rules! test_cases {
    ($scenario:ident: $($name:ident($($argument:expr),*)),+ $(,)?) => {
        mod $scenario {
            use super::*;
            $(#[test]
            fn $name() {
                $scenario($($argument),*);
            })+
        }
    };
}
pub(crate) use test_cases;
