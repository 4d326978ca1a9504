//! This version starts on the state and the ports of the released one, while producers keep running.

use super::{released, rule, send};
use crate::support::admin::Topic;
use crate::support::cluster::Cluster;
use crate::support::driver::{Client, Driver, Options};
use crate::support::proxy::{Proxy, binary_under_test};
use crate::support::valkey::Servers;
use crate::support::{unique, wait_until};
use crate::tables::{events, history, test_cases};

const EVENT_IDENTITIES: [&str; 5] = ["header:id", "json:/id", "key+json:/id", "value", "json-except:/at"];

#[derive(Clone, Copy)]
enum Stop {
    Sigterm,
    Kill,
}

#[derive(Clone, Copy)]
enum Warm {
    FromTheLog,
    /// The log cannot then make up for a window that the migration lost.
    Off,
}

test_cases!(a_state_directory:
    after_sigterm(Stop::Sigterm, Warm::FromTheLog),
    after_sigterm_without_the_log(Stop::Sigterm, Warm::Off),
    after_a_kill(Stop::Kill, Warm::FromTheLog),
    after_a_kill_without_the_log(Stop::Kill, Warm::Off),
);
fn a_state_directory(stop: Stop, warm: Warm) {
    everything_carries_on(Proxy::to(&Cluster::shared().bootstrap()), stop, warm);
}

test_cases!(valkey:
    after_sigterm(Stop::Sigterm, Warm::FromTheLog),
    after_sigterm_without_the_log(Stop::Sigterm, Warm::Off),
    after_a_kill(Stop::Kill, Warm::FromTheLog),
    after_a_kill_without_the_log(Stop::Kill, Warm::Off),
);
fn valkey(stop: Stop, warm: Warm) {
    let valkey = Servers::single();
    everything_carries_on(Proxy::on_valkey(&Cluster::shared().bootstrap(), &valkey.url()), stop, warm);
}

fn everything_carries_on(proxy: Proxy, stop: Stop, warm: Warm) {
    let cluster = Cluster::shared();
    let topics = Topics::create();
    let mut proxy =
        proxy.config(&topics.all().map(|(topic, identity)| rule(topic, identity)).collect::<String>());
    let wait_until_warm = |proxy: &Proxy| topics.all().for_each(|(topic, _)| proxy.wait_until_warm(topic));
    proxy.binary = released();
    proxy.start();
    topics.all().for_each(|(topic, _)| wait_until_read(&proxy, topic));

    topics.fill_windows(&proxy);
    let mut renumbered = Driver::producer(Client::Java, &proxy.bootstrap(), &Options::idempotent());
    renumbered.produce(&topics.idempotent, ["a", "a", "b"]);
    renumbered.produce(&topics.idempotent, ["b", "a"]);
    assert_eq!(cluster.keys(&topics.idempotent), ["a", "b"]);
    let options = Options::slow_transactional(&unique("id"));
    let mut transactional = Driver::producer(Client::Java, &proxy.bootstrap(), &options);
    transactional.begin().unwrap();
    transactional.produce(&topics.transactional, ["a", "a", "b"]);

    match stop {
        Stop::Sigterm => assert!(proxy.terminate().success()),
        Stop::Kill => proxy.kill(),
    }
    proxy.binary = binary_under_test();
    if let Warm::Off = warm {
        proxy = proxy.args(&["--warm", "false"]);
    }
    proxy.spawn();
    renumbered.send_keys(&topics.idempotent, ["c"]);
    renumbered.submit();
    proxy.wait_for_route("/readyz");
    wait_until_warm(&proxy);

    topics.check_windows(&proxy);
    renumbered.deliver();
    renumbered.produce(&topics.idempotent, ["b", "d", "c"]);
    transactional.produce(&topics.transactional, ["b", "c"]);
    transactional.commit().unwrap();

    // What was migrated has been stored again, and not only loaded.
    match proxy.status()["replicas"].as_array().unwrap().is_empty() {
        true => proxy.kill(),
        // A replica that is killed may have passed records unseen, which costs duplicates.
        false => assert!(proxy.terminate().success()),
    }
    proxy.start();
    wait_until_warm(&proxy);
    topics.check_windows(&proxy);
    topics.check_floors(&proxy);
    renumbered.produce(&topics.idempotent, ["a", "e", "d"]);
    transactional.begin().unwrap();
    transactional.produce(&topics.transactional, ["a", "b", "c", "d"]);
    transactional.commit().unwrap();

    assert_eq!(cluster.keys(&topics.transactional), ["a", "b", "c", "d"]);
    assert_eq!(cluster.keys(&topics.idempotent), ["a", "b", "c", "d", "e"]);
    // A producer whose ledger was lost would go on too, but under a new id.
    let ids: Vec<_> = cluster.log(&topics.idempotent).iter().map(|record| record.producer_id).collect();
    assert_eq!(ids, [ids[0]; 5]);
}

/// A topic without a window is not warming either. What is written during its backfill lies beyond the
/// saved positions, and is taken for second copies after the upgrade.
fn wait_until_read(proxy: &Proxy, topic: &Topic) {
    wait_until("the topic's log to have been read", || {
        let is_read =
            |own: &serde_json::Value| own["topic"] == *topic.name && own["log_read"]["active"] == false;
        proxy.status()["topics"].as_array().unwrap().iter().any(is_read)
    });
    proxy.wait_until_warm(topic);
}

struct Topics {
    by_event: [(Topic, &'static str); EVENT_IDENTITIES.len()],
    by_key: Topic,
    idempotent: Topic,
    transactional: Topic,
}

impl Topics {
    fn create() -> Self {
        let topic = || Cluster::shared().topic("upgrade", 1);
        let by_event = EVENT_IDENTITIES.map(|identity| (topic(), identity));
        Self { by_event, by_key: topic(), idempotent: topic(), transactional: topic() }
    }

    /// Each with its identity.
    fn all(&self) -> impl Iterator<Item = (&Topic, &'static str)> {
        let by_key = [&self.by_key, &self.idempotent, &self.transactional].map(|topic| (topic, "key"));
        self.by_event.iter().map(|(topic, identity)| (topic, *identity)).chain(by_key)
    }

    fn fill_windows(&self, proxy: &Proxy) {
        for (topic, _) in &self.by_event {
            send(proxy, topic, [events("kept", "e1 e2 e1"), events("reborn", "e1 - e3")].concat());
        }
        let rows = [("kept", "e1 e2"), ("deleted", "e1 -"), ("reborn", "e1 - e3"), ("deleted-later", "e1")];
        send(proxy, &self.by_key, rows.into_iter().flat_map(|(key, names)| events(key, names)));
        self.assert_by_key([("kept", "e1"), ("deleted", "e1 -"), ("reborn", "e1 - e3")]);
    }

    /// A second call finds the same log as the first, since all that it sends is then a duplicate.
    fn check_windows(&self, proxy: &Proxy) {
        for (topic, identity) in &self.by_event {
            send(proxy, topic, events("kept", "e1 e2 e3"));
            assert_eq!(history(&Cluster::shared().log(topic), "kept"), "e1 e2 e3", "{identity}");
        }
        send(
            proxy,
            &self.by_key,
            ["kept", "deleted", "reborn"].into_iter().flat_map(|key| events(key, "e4")),
        );
        self.assert_by_key([("kept", "e1"), ("deleted", "e1 - e4"), ("reborn", "e1 - e3")]);
    }

    /// A new tombstone outranks entries from the released version, which have no offsets.
    fn check_floors(&self, proxy: &Proxy) {
        for (topic, identity) in &self.by_event {
            send(proxy, topic, events("reborn", "e1 - e3"));
            let found = history(&Cluster::shared().log(topic), "reborn");
            assert!(found.ends_with("- e3"), "{identity}: {found}");
        }
        send(proxy, &self.by_key, events("deleted-later", "e2 - e3"));
        self.assert_by_key([("deleted-later", "e1 - e3")]);
    }

    #[track_caller]
    fn assert_by_key<const N: usize>(&self, wanted: [(&str, &str); N]) {
        let log = Cluster::shared().log(&self.by_key);
        for (key, names) in wanted {
            assert_eq!(history(&log, key), names, "{key}");
        }
    }
}
