//! What is written past a running proxy reaches its window, and nothing else is fetched.

use std::time::Instant;

use kafka_protocol::messages::create_partitions_request::CreatePartitionsTopic;
use kafka_protocol::messages::elect_leaders_request::TopicPartitions;
use kafka_protocol::messages::{ApiKey, CreatePartitionsRequest, ElectLeadersRequest};

use super::{MINUTE_MS, passed, slow_committer, write, write_numbered};
use crate::support::admin::Topic;
use crate::support::cluster::{Cluster, PLAINTEXT, RELAYED};
use crate::support::driver::{Client, Driver, Message, Options};
use crate::support::fleet::Fleet;
use crate::support::network::Network;
use crate::support::process::Signal;
use crate::support::proxy::Proxy;
use crate::support::raw::{Batch, Connection, Record, now_ms, produce_request, text};
use crate::support::relay::Fault;
use crate::support::valkey::Servers;
use crate::support::{retry, unique, wait_until};

const NONE: [&str; 0] = [];

struct Scene {
    cluster: &'static Cluster,
    topic: Topic,
    proxy: Proxy,
    _store: Option<Servers>,
}

impl Scene {
    fn new(args: &[&str]) -> Self {
        Self::with(Proxy::to(&Cluster::shared().bootstrap()), None, args)
    }

    /// The embedded store, and then Valkey.
    fn on_each_store(args: &[&str]) -> impl Iterator<Item = Self> {
        [false, true].into_iter().map(move |is_shared| {
            let Some(store) = is_shared.then(Servers::single) else { return Self::new(args) };
            Self::with(Proxy::on_valkey(&Cluster::shared().bootstrap(), &store.url()), Some(store), args)
        })
    }

    fn with(proxy: Proxy, store: Option<Servers>, args: &[&str]) -> Self {
        let cluster = Cluster::shared();
        let topic = cluster.topic("follow", 1);
        let proxy = proxy.args(&["--topic", &topic.name]).args(args).started();
        proxy.wait_until_warm(&topic);
        Self { cluster, topic, proxy, _store: store }
    }

    fn through(&self, records: impl IntoIterator<Item = Record>) {
        write(&self.proxy.bootstrap(), &self.topic, 0, &Batch::of(records));
    }

    fn past(&self, records: impl IntoIterator<Item = Record>) {
        write(&self.cluster.bootstrap(), &self.topic, 0, &Batch::of(records));
    }

    fn follow(&self) {
        self.proxy.wait_until_followed(&self.topic);
    }

    fn passed(&self, keys: &[&str]) -> Vec<String> {
        passed(self.cluster, &self.proxy, &self.topic, keys)
    }

    /// `-` is a tombstone.
    fn values(&self) -> Vec<String> {
        let log = self.cluster.log(&self.topic);
        log.iter()
            .map(|record| if record.value.is_some() { record.value() } else { "-" }.to_owned())
            .collect()
    }
}

fn metric(proxy: &Proxy, name: &str, topic: &Topic) -> f64 {
    proxy.metrics().sum(name, &[("topic", &topic.name)])
}

fn version(value: &str) -> Record {
    Record::new("k", value)
}

#[test]
fn a_tombstone_past_the_proxy_lets_the_keys_next_value_through() {
    for scene in Scene::on_each_store(&[]) {
        scene.through([version("1")]);
        scene.past([Record::tombstone("k")]);
        scene.follow();
        scene.through([version("2")]);
        scene.through([version("3")]);
        assert_eq!(scene.values(), ["1", "-", "2"]);
    }
}

#[test]
fn a_tombstone_that_just_misses_a_slow_first_backfill_is_followed() {
    let cluster = Cluster::shared();
    let topic = cluster.topic("follow", 1);
    let past = |record| write(&cluster.bootstrap(), &topic, 0, &Batch::of([record]));
    past(version("1"));
    let trap = cluster.relay.trap(ApiKey::Fetch, topic.id.as_bytes(), Fault::HoldResponse);
    let mut proxy = Proxy::to(&cluster.bootstrap_of(RELAYED)).args(&["--topic", &topic.name]);
    proxy.spawn();
    trap.wait();
    past(Record::tombstone("k"));
    proxy.wait_until_followed(&topic);
    trap.release();
    proxy.wait_until_warm(&topic);
    let scene = Scene { cluster, topic, proxy, _store: None };
    scene.follow();
    scene.through([version("2")]);
    assert_eq!(scene.values(), ["1", "-", "2"]);
}

#[test]
fn a_record_past_the_proxy_stops_its_copy_whatever_its_timestamp() {
    for scene in Scene::on_each_store(&[]) {
        scene.follow();
        for (key, minutes) in [("now", 0), ("old", -600), ("future", 30)] {
            let batch = Batch { timestamp: now_ms() + minutes * MINUTE_MS, ..Batch::keys([key]) };
            write(&scene.cluster.bootstrap(), &scene.topic, 0, &batch);
        }
        assert_eq!(scene.passed(&["own"]), ["own"]);
        scene.follow();
        assert_eq!(scene.passed(&["now", "old", "future", "own"]), NONE);
        assert_eq!(metric(&scene.proxy, "kdedup_bypassed_records_total", &scene.topic), 3.0);
        let share = metric(&scene.proxy, "kdedup_bypass_ratio", &scene.topic);
        assert!((0.5..0.9).contains(&share), "{share}");
    }
}

#[test]
fn without_following_nothing_is_learnt_and_no_lag_is_shown() {
    for args in [["--follow", "false"], ["--warm", "false"]] {
        let cluster = Cluster::shared();
        let topic = cluster.topic("unfollowed", 1);
        let start = |args: &[&str]| {
            Proxy::to(&cluster.bootstrap()).args(&["--topic", &topic.name]).args(args).started()
        };
        let (unfollowing, following) = (start(&args), start(&["--warm", "false", "--follow"]));
        following.wait_until_followed(&topic);
        write(&cluster.bootstrap(), &topic, 0, &Batch::keys(["a"]));
        following.wait_until_followed(&topic);
        following.wait_until_followed(&topic);
        assert_eq!(passed(cluster, &following, &topic, &["a"]), NONE);
        assert_eq!(passed(cluster, &unfollowing, &topic, &["a"]), ["a"]);
        assert!(unfollowing.status()["topics"][0]["follow_lag_seconds"].is_null());
    }
}

#[test]
fn a_replay_past_the_proxy_does_not_leave_its_key_on_an_old_value() {
    for scene in Scene::on_each_store(&["--identity", "value"]) {
        scene.through([version("1"), version("2")]);
        scene.past([version("1")]);
        scene.follow();
        scene.through([version("1"), version("2")]);
        assert_eq!(scene.values(), ["1", "2", "1", "2"]);
    }
}

#[test]
fn an_idempotent_write_that_is_read_before_its_answer_is_no_second_copy() {
    let cluster = Cluster::shared();
    let scene = Scene::with(Proxy::to(&cluster.bootstrap_of(RELAYED)), None, &["--identity", "value"]);
    scene.through([version("1")]);
    let mut connection = Connection::to_leader(&scene.proxy.bootstrap(), &scene.topic, 0);
    let (slow, topic) = (unique("slow"), &scene.topic);
    let batch = Batch::of([version(&slow)]).numbered(connection.init_producer(), 0);
    let answer = cluster.relay.trap(ApiKey::Produce, &slow, Fault::HoldResponse);
    std::thread::scope(|scope| {
        scope.spawn(|| assert_eq!(connection.produce(topic, 0, &batch).error_code, 0));
        answer.wait();
        scene.follow();
        answer.release();
    });
    scene.through([version("1"), version(&slow)]);
    assert_eq!(scene.values(), ["1", &slow]);
}

/// The replay's first half passes as new, since the follower has yet to read its twin.
#[test]
fn a_replay_that_overtakes_the_follower_is_not_dropped_in_part() {
    let cluster = Cluster::shared();
    let scene = Scene::with(Proxy::to(&cluster.bootstrap_of(RELAYED)), None, &["--identity", "value"]);
    let fetch = cluster.relay.trap(ApiKey::Fetch, scene.topic.id.as_bytes(), Fault::HoldRequest);
    scene.past([version("1"), version("2")]);
    fetch.wait();
    scene.through([version("1")]);
    fetch.release();
    scene.follow();
    scene.through([version("2")]);
    assert_eq!(scene.values(), ["1", "2", "1", "2"]);
}

#[test]
fn what_was_unread_at_a_crash_is_read_although_own_writes_have_followed_it() {
    let cluster = Cluster::shared();
    let mut scene = Scene::with(Proxy::to(&cluster.bootstrap_of(RELAYED)), None, &["--identity", "value"]);
    let (other, keyless) = (|value| Record::new("other", value), Record::keyless("past"));
    scene.through([version("1")]);
    let fetch = cluster.relay.trap(ApiKey::Fetch, scene.topic.id.as_bytes(), Fault::HoldRequest);
    scene.past([Record::tombstone("k"), keyless.clone()]);
    fetch.wait();
    scene.through([other("a"), other("b")]);
    scene.proxy.restart();
    fetch.release();
    scene.proxy.wait_until_warm(&scene.topic);
    scene.through([version("1"), keyless, other("a"), other("b")]);
    assert_eq!(scene.values(), ["1", "-", "past", "a", "b", "1"]);
}

#[test]
fn while_the_follower_is_behind_other_producers_no_keyed_record_is_dropped() {
    let cluster = Cluster::shared();
    let scene = Scene::with(Proxy::to(&cluster.bootstrap_of(RELAYED)), None, &[]);
    scene.past([Record::new("a", "1"), Record::new("b", "1"), version("1")]);
    scene.follow();
    let fetch = cluster.relay.trap(ApiKey::Fetch, scene.topic.id.as_bytes(), Fault::HoldRequest);
    scene.past([Record::tombstone("k")]);
    fetch.wait();
    wait_until("drops to stop", || scene.passed(&["a"]) == ["a"]);
    assert_eq!(
        (scene.passed(&["k"]), scene.proxy.unsure(&scene.topic, "below_floor")),
        (vec!["k".into()], 2)
    );
    fetch.release();
    scene.follow();
    wait_until("drops to resume", || scene.passed(&["b"]).is_empty());
}

#[test]
fn a_first_bypass_that_cannot_be_fetched_stops_keyed_drops_too() {
    let cluster = Cluster::shared();
    let scene = Scene::with(Proxy::to(&cluster.bootstrap_of(RELAYED)), None, &[]);
    scene.through([Record::new("a", "1")]);
    scene.follow();
    let fetch = cluster.relay.trap(ApiKey::Fetch, scene.topic.id.as_bytes(), Fault::HoldRequest);
    scene.past([Record::tombstone("k")]);
    wait_until("drops to stop", || scene.passed(&["a"]) == ["a"]);
    assert_eq!(metric(&scene.proxy, "kdedup_bypassed_records_total", &scene.topic), 0.0);
    fetch.release();
}

#[test]
fn it_follows_while_a_backfill_reads() {
    let cluster = Cluster::shared();
    let topic = cluster.topic("follow", 1);
    write(&cluster.bootstrap(), &topic, 0, &Batch::keys(["earlier"]));
    let backfill = cluster.relay.trap(ApiKey::Fetch, topic.id.as_bytes(), Fault::HoldRequest);
    let mut proxy = Proxy::to(&cluster.bootstrap_of(RELAYED)).args(&["--topic", &topic.name]);
    proxy.spawn();
    backfill.wait();
    proxy.wait_for_log("clients can connect");
    let scene = Scene { cluster, topic, proxy, _store: None };
    scene.follow();
    scene.through([version("1")]);
    scene.past([Record::tombstone("k")]);
    scene.follow();
    scene.through([version("2")]);
    assert_eq!(scene.values(), ["value", "1", "-", "2"]);
    backfill.release();
    scene.proxy.wait_until_warm(&scene.topic);
    scene.follow();
    assert_eq!(scene.passed(&["earlier", "k"]), NONE);
}

#[test]
fn a_silent_broker_does_not_keep_the_others_from_being_followed() {
    let cluster = Cluster::shared();
    let topics = [2, 1]
        .map(|leader| cluster.create_topic_on(&unique("follow"), &[leader], &[("min.insync.replicas", "1")]));
    let names = ["--topic", &topics[0].name, "--topic", &topics[1].name];
    let proxy = Proxy::to(&cluster.bootstrap_of(RELAYED)).args(&names).started();
    topics.iter().for_each(|topic| proxy.wait_until_followed(topic));
    // Each is given up after 5 s. Rounds that waited for that would meet one each.
    let traps =
        [(); 6].map(|()| cluster.relay.trap(ApiKey::ListOffsets, &topics[0].name, Fault::HoldRequest));
    wait_until("a trap to spring", || traps.iter().any(|trap| trap.has_sprung()));
    (1..traps.len()).for_each(|_| proxy.wait_until_followed(&topics[1]));
    assert!(!traps.iter().all(|trap| trap.has_sprung()));
    traps.iter().for_each(|trap| trap.release());
    proxy.wait_until_followed(&topics[0]);
}

#[test]
fn a_transaction_past_the_proxy_raises_floors_at_once_and_stops_copies_once_committed() {
    for scene in Scene::on_each_store(&[]) {
        let options = Options::transactional(&unique("past"));
        let mut producer = Driver::producer(Client::Java, &scene.cluster.bootstrap(), &options);
        producer.begin().unwrap();
        producer.produce(&scene.topic, ["aborted"]);
        producer.abort().unwrap();
        scene.through([version("1")]);
        producer.begin().unwrap();
        producer.send(&scene.topic, &Message { value: None, ..Message::new("k", "") });
        producer.produce(&scene.topic, ["open", "committed"]);
        scene.past([Record::new("plain", "1")]);
        scene.follow();
        assert_eq!(scene.passed(&["aborted", "k", "open", "plain"]), ["aborted", "k", "open"]);
        producer.commit().unwrap();
        wait_until("the commit's marker", || scene.cluster.keys(&scene.topic).contains(&"committed".into()));
        scene.follow();
        assert_eq!(scene.passed(&["committed"]), NONE);
        // The aborted record counts if it was read before its abort.
        assert!((4.0..=5.0).contains(&metric(&scene.proxy, "kdedup_bypassed_records_total", &scene.topic)));
    }
}

#[test]
fn it_follows_a_leader_that_moves_and_a_partition_that_is_added() {
    let scene = Scene::new(&[]);
    scene.through([Record::new("own", "1")]);
    scene.follow();
    scene.cluster.move_leader(&scene.topic, 0);
    scene.past([Record::new("moved", "1")]);
    let more = CreatePartitionsTopic::default()
        .with_name(text(&scene.topic.name))
        .with_count(2)
        .with_assignments(None);
    let request = CreatePartitionsRequest::default().with_timeout_ms(60_000).with_topics(vec![more]);
    assert_eq!(scene.cluster.connect(1).unwrap().call(2, &request).results[0].error_code, 0);
    scene.cluster.wait_for_in_sync(&Topic { partitions: 2, ..scene.topic.clone() }, 3);
    write(&scene.cluster.bootstrap(), &scene.topic, 1, &Batch::keys(["added"]));
    wait_until("both to be read", || {
        metric(&scene.proxy, "kdedup_bypassed_records_total", &scene.topic) == 2.0
    });
    scene.follow();
    assert_eq!(scene.passed(&["own", "moved", "added"]), NONE);
    assert!(!scene.proxy.log().contains("gone back"), "{}", scene.proxy.log());
}

#[test]
fn while_all_writes_pass_through_it_fetches_nothing_and_asks_each_broker_once_a_round() {
    let cluster = Cluster::shared();
    let (network, began) = (Network::to(&cluster.bootstrap()), Instant::now());
    let topics = [cluster.topic("own", 60), cluster.topic("own", 3), cluster.topic("observed", 1)];
    let rule =
        |topic: &Topic, action| format!("[[rule]]\ntopics = [{:?}]\naction = {action:?}\n", topic.name);
    let rules = [rule(&topics[0], "drop"), rule(&topics[1], "tag"), rule(&topics[2], "observe")].concat();
    let proxy = Proxy::to(&network.bootstrap()).config(&rules).started();
    topics.iter().for_each(|topic| proxy.wait_until_followed(topic));
    let before = network.traffic();
    let mut producer = Driver::producer(Client::Librdkafka, &proxy.bootstrap(), &Options::idempotent());
    let mut unacknowledged = proxy.connect(&topics[2], 0);
    for round in 0..3 {
        for topic in &topics[..2] {
            for number in 0..300 {
                let message = Message::new(format!("k{}", round * 200 + number), "v");
                producer.send(topic, &message.partition(number % topic.partitions));
            }
        }
        producer.deliver();
        unacknowledged
            .send(9, &produce_request(0, &[(&topics[2], 0, Batch::keys(["a", "b"]).encode())]))
            .unwrap();
        proxy.wait_until_followed(&topics[0]);
    }
    assert_eq!(proxy.records(&topics[0], "dropped"), 200);
    let (traffic, rounds) = (network.traffic(), began.elapsed().as_secs() as usize + 1);
    assert_eq!(traffic.fetch_requests, 0);
    // Three brokers, each asked twice more in a round that finds a write unanswered.
    let asked = traffic.offset_requests - before.offset_requests;
    assert!((9..=3 * (rounds + 4)).contains(&asked), "{asked} requests in {rounds} s");
    assert_eq!(proxy.metrics().sum("kdedup_bypassed_records_total", &[]), 0.0);
}

#[test]
fn the_markers_of_its_own_transactions_are_counted_and_hide_no_other_record() {
    let cluster = Cluster::shared();
    let network = Network::to(&cluster.bootstrap());
    let scene = Scene::with(Proxy::to(&network.bootstrap()), None, &[]);
    scene.through([version("1")]);
    scene.follow();
    let mut producer =
        Driver::producer(Client::Java, &scene.proxy.bootstrap(), &Options::transactional(&unique("own")));
    let mut transact = |numbers: std::ops::Range<usize>| {
        for number in numbers {
            producer.begin().unwrap();
            producer.produce(&scene.topic, [format!("t{number}")]);
            if number % 5 == 0 { producer.abort() } else { producer.commit() }.unwrap();
        }
    };
    transact(0..100);
    scene.follow();
    // A round fetches one marker if it looks between that marker's write and its replication.
    let fetches = network.traffic().fetch_requests;
    assert!(fetches < 25, "{fetches} fetches for 100 markers");
    transact(100..105);
    scene.past([Record::tombstone("k")]);
    transact(105..110);
    scene.follow();
    assert_eq!(scene.passed(&["k", "t101", "t109", "t105"]), ["k", "t105"]);
    assert_eq!(metric(&scene.proxy, "kdedup_bypassed_records_total", &scene.topic), 1.0);
}

#[test]
fn a_flood_past_the_proxy_is_learnt_within_the_memory_limit() {
    let scene = Scene::new(&["--memory", "16MiB"]);
    write_numbered(&scene.cluster.bootstrap(), &scene.topic, 0, 0..1_000_000);
    scene.follow();
    assert_eq!(metric(&scene.proxy, "kdedup_bypassed_records_total", &scene.topic), 1e6);
    assert!(scene.proxy.metrics().sum("kdedup_store_memory_bytes", &[]) <= f64::from(16 << 20));
    wait_until("drops to resume", || scene.passed(&["k999999"]).is_empty());
    assert_eq!(scene.passed(&["k0"]), ["k0"]);
}

#[test]
fn one_replica_follows_for_all_and_another_takes_over() {
    let (cluster, store) = (Cluster::shared(), Servers::single());
    let (topic, network) = (cluster.topic("follow-fleet", 1), Network::to(&cluster.bootstrap()));
    let mut fleet =
        Fleet::start(&network.bootstrap(), &store.url(), &format!("[[rule]]\ntopics = [{:?}]", topic.name));
    fleet.wait_until_warm(&topic);
    let send = |fleet: &Fleet, replica, keys: &[&str]| {
        assert_eq!(fleet.connect(replica).produce(&topic, 0, &Batch::keys(keys)).error_code, 0);
    };
    for (replica, key) in ["a", "b", "c"].into_iter().enumerate() {
        send(&fleet, replica, &[key]);
        fleet.replicas[replica].wait_until_followed(&topic);
    }
    assert_eq!(network.traffic().fetch_requests, 0);

    write(&cluster.bootstrap(), &topic, 0, &Batch::keys(["past"]));
    fleet.replicas[0].wait_until_followed(&topic);
    (0..3).for_each(|replica| send(&fleet, replica, &["past"]));
    assert_eq!(network.traffic().fetch_requests, 1);
    let has_read = |proxy: &Proxy| metric(proxy, "kdedup_bypassed_records_total", &topic) == 1.0;
    let follower = fleet.replicas.iter().position(has_read).unwrap();

    fleet.replicas[follower].kill();
    write(&cluster.bootstrap(), &topic, 0, &Batch::keys(["later"]));
    let survivor = (follower + 1) % 3;
    fleet.replicas[survivor].wait_until_followed(&topic);
    send(&fleet, survivor, &["a", "b", "c", "past", "later"]);
    assert_eq!(cluster.keys(&topic), ["a", "b", "c", "past", "later"]);
    assert_eq!(network.traffic().fetch_requests, 2);
}

/// One log stays shorter than it was. The other has grown past its old end before the proxy can look.
/// The third loses only what others wrote amid an open transaction.
#[test]
fn what_an_unclean_election_has_lost_justifies_no_drop() {
    let cluster = Cluster::with_nodes(3).quick_failover().start();
    let topics = ["short", "regrown", "open"]
        .map(|name| cluster.create_topic_on(name, &[1, 2], &[("min.insync.replicas", "1")]));
    let proxy = Proxy::to(&cluster.bootstrap())
        .args(&["--topic", "short", "--topic", "regrown", "--topic", "open"])
        .started();
    let through = |topic, key| write(&proxy.bootstrap(), topic, 0, &Batch::keys([key]));
    topics.iter().for_each(|topic| through(topic, "kept"));
    cluster.stop(2);
    topics.iter().for_each(|topic| cluster.wait_for_in_sync(topic, 1));
    topics[..2].iter().for_each(|topic| through(topic, "lost"));
    let mut hanging = slow_committer(&cluster);
    hanging.begin().unwrap();
    // So that one fetch brings all three.
    proxy.signal(Signal::STOP);
    hanging.produce(&topics[2], ["before"]);
    write(&cluster.address(1, PLAINTEXT), &topics[2], 0, &Batch::keys(["lost"]));
    hanging.produce(&topics[2], ["after"]);
    proxy.signal(Signal::CONT);
    topics.iter().for_each(|topic| proxy.wait_until_followed(topic));

    proxy.signal(Signal::STOP);
    cluster.kill(1);
    cluster.boot(2);
    cluster.wait_until_whole();
    for topic in &topics {
        let which = TopicPartitions::default().with_topic(text(&topic.name)).with_partitions(vec![0]);
        let unclean =
            ElectLeadersRequest::default().with_election_type(1).with_topic_partitions(Some(vec![which]));
        retry("an unclean election", || {
            cluster.connect(3)?.try_call(2, &unclean)?;
            cluster.try_leader(topic, 0)
        });
        retry("the new leader to serve", || {
            Connection::to_leader(&cluster.address(2, PLAINTEXT), topic, 0).log_end(topic, 0)
        });
    }
    write(&cluster.address(2, PLAINTEXT), &topics[1], 0, &Batch::keys(["x", "y"]));
    proxy.signal(Signal::CONT);

    wait_until("all windows to start over", || proxy.log().matches("unclean election").count() == 3);
    for (topic, expected) in
        topics.iter().zip([&["kept", "lost"][..], &["kept", "x", "y", "lost"], &["kept", "lost"]])
    {
        proxy.wait_until_warm(topic);
        write(&proxy.bootstrap(), topic, 0, &Batch::keys(["kept", "lost"]));
        assert_eq!(cluster.keys(topic), expected);
    }
}
