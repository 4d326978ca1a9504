//! SIGHUP changes everything at once or nothing, and disturbs no client.

use std::collections::HashSet;
use std::io::Write;
use std::net::TcpStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use kdedup::cluster::tls::UpstreamTls;
use rustls::{ClientConfig, ClientConnection, StreamOwned};

use super::{json_lines, reload, rule, status, write};
use crate::support::admin::Topic;
use crate::support::cluster::Cluster;
use crate::support::driver::{Client, Driver, Message, Options};
use crate::support::proxy::Proxy;
use crate::support::raw::{Batch, Connection, Record, read_frame};
use crate::support::{unique, wait_until};

const NEW_KEYS_A_ROUND: usize = 20;

/// Sends each key twice, to a partition of its own, and reports how many rounds it has done.
struct Load {
    client: Client,
    options: Options,
    rounds: AtomicUsize,
}

impl Load {
    fn key(&self, n: usize) -> String {
        format!("{:?}-{n}", self.client)
    }

    fn run(&self, bootstrap: &str, topic: &Topic, partition: i32, is_done: &AtomicBool) {
        let mut producer = Driver::producer(self.client, bootstrap, &self.options);
        let is_transactional = self.options.transactional_id.is_some();
        while !is_done.load(Relaxed) {
            if is_transactional {
                producer.begin().unwrap();
            }
            let first = self.rounds.load(Relaxed) * NEW_KEYS_A_ROUND;
            for n in (first..first + NEW_KEYS_A_ROUND).flat_map(|n| [n, n.saturating_sub(7)]) {
                producer.send(topic, &Message::new(self.key(n), self.key(n)).partition(partition));
            }
            producer.deliver();
            if is_transactional {
                producer.commit().unwrap();
            }
            self.rounds.fetch_add(1, Relaxed);
        }
    }
}

/// Stops the load also when the test fails.
struct SetOnDrop<'a>(&'a AtomicBool);

impl Drop for SetOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}

#[test]
fn fifty_reloads_under_load_cause_no_error_and_no_loss() {
    let cluster = Cluster::shared();
    let (changing, steady) = (cluster.topic("changing", 3), cluster.topic("steady", 1));
    let proxy = Proxy::to(&cluster.bootstrap()).config(&rule(&steady, "")).started();
    let mut bystander = proxy.connect(&steady, 0);
    write(&mut bystander, &steady, &Batch::keys(["once"]));

    let versions = [
        Some(""),
        Some("window = '1h'"),
        None,
        Some("identity = 'value'"),
        Some("action = 'tag'"),
        Some("action = 'observe'"),
        Some("scope = 'partition'\nwindow_from = 'seen'"),
        None,
    ];
    let loads = [
        (Client::Java, Options::idempotent()),
        (Client::Librdkafka, Options::default()),
        (Client::FranzGo, Options::transactional(&unique("reload"))),
    ]
    .map(|(client, options)| Load { client, options, rounds: AtomicUsize::new(0) });
    let (is_done, bootstrap) = (AtomicBool::new(false), proxy.bootstrap());
    std::thread::scope(|scope| {
        let _stop = SetOnDrop(&is_done);
        let (bootstrap, changing, is_done) = (&bootstrap, &changing, &is_done);
        let start = |(partition, load): (i32, _)| {
            scope.spawn(move || Load::run(load, bootstrap, changing, partition, is_done))
        };
        let running: Vec<_> = (0..).zip(&loads).map(start).collect();
        for version in versions.iter().cycle().take(50) {
            let before = loads.each_ref().map(|load| load.rounds.load(Relaxed));
            wait_until("each producer to finish a round", || {
                assert!(!running.iter().any(|thread| thread.is_finished()), "a producer has failed");
                loads.iter().zip(before).all(|(load, before)| load.rounds.load(Relaxed) > before)
            });
            reload(
                &proxy,
                &(version.map(|settings| rule(changing, settings)).unwrap_or_default() + &rule(&steady, "")),
            );
            write(&mut bystander, &steady, &Batch::keys(["once"]));
        }
    });

    assert_eq!(proxy.metrics().sum("kdedup_reloads_total", &[("result", "applied")]), 50.0);
    assert_eq!(cluster.keys(&steady), ["once"]);
    let mut seen = HashSet::new();
    let firsts: Vec<_> = cluster.keys(&changing).into_iter().filter(|key| seen.insert(key.clone())).collect();
    let sent =
        loads.iter().flat_map(|load| (0..load.rounds.load(Relaxed) * NEW_KEYS_A_ROUND).map(|n| load.key(n)));
    assert!(firsts == sent.collect::<Vec<_>>(), "a key is lost or out of order");
    for outcome in ["dropped", "tagged", "observed"] {
        assert!(proxy.records(&changing, outcome) > 0, "nothing was {outcome}");
    }
}

#[test]
fn a_bad_file_leaves_the_old_rules_in_force_and_says_why() {
    let cluster = Cluster::shared();
    let topic = cluster.topic("bad-file", 1);
    let proxy = Proxy::to(&cluster.bootstrap()).config(&rule(&topic, "")).started();
    let mut connection = proxy.connect(&topic, 0);
    write(&mut connection, &topic, &Batch::keys(["a"]));
    let observing = rule(&topic, "action = 'observe'");
    for (flaw, cause) in [
        ("windwo = '1m'", "kdedup.toml:4: rule.windwo: unknown key; did you mean `window`?"),
        ("[audit]\nfile = 'no/such/folder'", "cannot open the audit file no/such/folder"),
        ("[listen.tls]\ncert = 'kdedup.toml'\nkey = 'kdedup.toml'", "it is not PEM"),
    ] {
        reload(&proxy, &format!("{observing}{flaw}"));
        write(&mut connection, &topic, &Batch::keys(["a"]));
        assert_eq!(cluster.keys(&topic), ["a"]);
        assert!(proxy.log().contains(cause));
        assert!(status(&proxy)["warnings"][0].as_str().unwrap().contains(cause));
        assert_eq!(proxy.metrics().sum("kdedup_last_reload_successful", &[]), 0.0);
    }

    reload(&proxy, &format!("{observing}[state]\nmemory = '2GiB'"));
    write(&mut connection, &topic, &Batch::keys(["a"]));
    assert_eq!((cluster.keys(&topic).len(), proxy.records(&topic, "observed")), (2, 1));
    assert_eq!(proxy.metrics().sum("kdedup_last_reload_successful", &[]), 1.0);
    assert!(proxy.log().contains("the change to [state] takes effect at the next restart"));
}

#[test]
fn a_new_identity_does_not_meet_the_old_ones_window() {
    let cluster = Cluster::shared();
    let topic = cluster.topic("new-identity", 1);
    let proxy = Proxy::to(&cluster.bootstrap()).args(&["--warm=false"]).config(&rule(&topic, "")).started();
    let mut connection = proxy.connect(&topic, 0);
    write(&mut connection, &topic, &Batch::of([Record::new("same", "other")]));
    reload(&proxy, &rule(&topic, "identity = 'value'"));
    write(&mut connection, &topic, &Batch::of([Record::new("second", "same")]));
    assert_eq!(cluster.keys(&topic), ["same", "second"]);
}

#[test]
fn the_audit_file_is_reopened_even_if_the_reload_fails() {
    let cluster = Cluster::shared();
    let topic = cluster.topic("rotation", 1);
    let good = rule(&topic, "") + "[audit]\nfile = 'audit'\nidentity = true";
    let mut proxy = Proxy::to(&cluster.bootstrap()).config(&good).started();
    let mut connection = proxy.connect(&topic, 0);
    for (key, toml) in [("first", good.as_str()), ("second", "not TOML")] {
        write(&mut connection, &topic, &Batch::keys([key, key]));
        std::fs::rename(proxy.dir.join("audit"), proxy.dir.join(key)).unwrap();
        reload(&proxy, toml);
    }
    write(&mut connection, &topic, &Batch::keys(["audit", "audit"]));
    assert!(proxy.terminate().success());
    for name in ["first", "second", "audit"] {
        let lines = json_lines(&std::fs::read_to_string(proxy.dir.join(name)).unwrap());
        assert_eq!(Vec::from_iter(lines.iter().map(|line| &line["identity"])), [name]);
    }
}

#[test]
fn a_new_certificate_serves_new_connections_but_only_with_the_rest_of_its_reload() {
    let cluster = Cluster::shared();
    let good = "[listen.tls]\ncert = 'proxy.pem'\nkey = 'proxy.pem'\n";
    let proxy = Proxy::to(&cluster.bootstrap()).config(good);
    let file = proxy.dir.join("proxy.pem");
    let issue = || {
        let issued = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
        std::fs::write(&file, issued.cert.pem() + &issued.signing_key.serialize_pem()).unwrap();
        UpstreamTls { ca: Some(file.clone()), identity: None }.load().unwrap()
    };
    let trusting_old = issue();
    let proxy = proxy.started();
    let connect = |trust: &Arc<ClientConfig>| {
        let session = ClientConnection::new(trust.clone(), "127.0.0.1".try_into().unwrap()).unwrap();
        StreamOwned::new(session, Connection::open(&proxy.bootstrap()).stream)
    };
    let is_answered = |stream: &mut StreamOwned<ClientConnection, TcpStream>| {
        const API_VERSIONS: &[u8] = b"\0\0\0\x0a\0\x12\0\0\0\0\0\x01\xff\xff";
        stream.write_all(API_VERSIONS).and_then(|()| read_frame(stream)).is_ok()
    };
    let mut established = connect(&trusting_old);
    assert!(is_answered(&mut established));

    let trusting_new = issue();
    let accepted = || [&trusting_old, &trusting_new].map(|trust| is_answered(&mut connect(trust)));
    reload(&proxy, &format!("{good}[audit]\nfile = 'no/such/folder'"));
    assert_eq!(accepted(), [true, false]);
    reload(&proxy, good);
    assert_eq!(accepted(), [false, true]);
    assert!(is_answered(&mut established));
}
