//! A disk that fills, and state that is damaged, under running producers.

use std::fs;

use rustix::process::{Pid, Resource, Rlimit, prlimit};

use crate::support::cluster::Cluster;
use crate::support::driver::{Client, Driver, Message, Options};
use crate::support::proxy::Proxy;
use crate::support::raw::Batch;
use crate::support::wait_until;

/// Makes every write to a file beyond that many bytes fail, as on a full disk.
fn limit_files(proxy: &mut Proxy, bytes: Option<u64>) {
    let pid = Pid::from_child(&proxy.process().child);
    prlimit(Some(pid), Resource::Fsize, Rlimit { current: bytes, maximum: None }).unwrap();
}

#[test]
fn a_full_disk_holds_idempotent_producers_back_and_loses_nothing() {
    for killed_meanwhile in [false, true] {
        let cluster = Cluster::shared();
        let topic = cluster.topic("full-disk", 1);
        let mut proxy = Proxy::deduplicating(cluster, &topic);
        let mut java = Driver::producer(Client::Java, &proxy.bootstrap(), &Options::default());
        java.produce(&topic, ["a", "a", "b"]);

        limit_files(&mut proxy, Some(0));
        let mut plain = proxy.connect(&topic, 0);
        assert_eq!(plain.produce(&topic, 0, &Batch::keys(["b", "c"])).error_code, 0);
        for key in ["c", "d"] {
            java.send(&topic, &Message::new(key, key));
        }
        std::thread::scope(|scope| {
            let flushed = scope.spawn(|| java.flush());
            wait_until("a refusal", || {
                proxy.metrics().sum("kdedup_refusals_total", &[("reason", "store")]) > 0.0
            });
            assert_eq!(cluster.keys(&topic), ["a", "b", "c"]);
            if killed_meanwhile {
                proxy.restart();
                proxy.wait_for_log("running producers go on under new ids");
            } else {
                limit_files(&mut proxy, None);
                proxy.wait_for_log("state is being saved again");
            }
            assert!(flushed.join().unwrap().iter().all(Result::is_ok));
        });
        let unsure = proxy.metrics().sum("kdedup_unsure_total", &[("reason", "warming")]) as usize;
        proxy.restart();
        java.produce(&topic, ["a", "d", "e"]);
        let mut keys = cluster.keys(&topic);
        assert!(keys.len() <= 5 + usize::from(killed_meanwhile) * unsure, "{keys:?}");
        keys.dedup();
        assert_eq!(keys, ["a", "b", "c", "d", "e"]);
    }
}

#[test]
fn a_producer_carries_on_after_its_journal_is_torn() {
    let cluster = Cluster::shared();
    let topic = cluster.topic("torn", 1);
    let mut proxy = Proxy::deduplicating(cluster, &topic);
    let mut java = Driver::producer(Client::Java, &proxy.bootstrap(), &Options::default());
    java.produce(&topic, ["a", "a", "b"]);
    proxy.kill();
    let files = fs::read_dir(proxy.state_dir()).unwrap().map(|file| file.unwrap().path());
    let journal = files.filter(|path| path.to_string_lossy().contains("journal-")).max().unwrap();
    let contents = fs::read(&journal).unwrap();
    fs::write(&journal, &contents[..contents.len() - 3]).unwrap();

    proxy.start();
    proxy.wait_for_log("the journal is damaged (it is cut short after byte");
    java.produce(&topic, ["b", "c", "a"]);
    assert_eq!(cluster.keys(&topic), ["a", "b", "c"]);
}
