//! What a replica makes of the store that it is given.

use crate::support::cluster::Cluster;
use crate::support::pki::Authority;
use crate::support::proxy::Proxy;
use crate::support::raw::Batch;
use crate::support::valkey::{self, Form, Servers};

/// Both `check` and `run` must fail, and say this.
#[track_caller]
fn assert_turned_down(mut proxy: Proxy, cause: &str) {
    let check: Vec<_> = ["check"].into_iter().chain(proxy.args.iter().map(String::as_str)).collect();
    let check = proxy.cli(&check);
    proxy.spawn();
    assert_eq!((check.status.code(), proxy.process().wait().code()), (Some(1), Some(1)));
    for said in [String::from_utf8(check.stderr).unwrap(), proxy.log()] {
        assert!(said.contains(cause) && !said.contains("hunter"), "{said}");
    }
}

#[test]
fn a_store_that_evicts_is_turned_down() {
    let servers =
        Servers::start(Form::Single, valkey::newest(), "maxmemory 100mb\nmaxmemory-policy volatile-lru");
    assert_turned_down(
        Proxy::to(&Cluster::shared().bootstrap()).args(&["--valkey", &servers.url()]),
        "noeviction",
    );
}

#[test]
fn a_user_without_info_or_time_is_told_which_it_lacks() {
    let servers = Servers::single();
    for (denied, cause) in [("-time", "scripts call TIME"), ("-info", "'info' command")] {
        servers.call::<()>(
            0,
            &["ACL", "SETUSER", "narrow", "reset", "on", ">hunter2", "~kdedup1:*", "+@all", denied],
        );
        let url = servers.url().replace("//", "//narrow:hunter2@");
        assert_turned_down(Proxy::to(&Cluster::shared().bootstrap()).args(&["--valkey", &url]), cause);
    }
}

#[test]
fn tls_and_a_password_from_a_file() {
    let (cluster, authority) = (Cluster::shared(), Authority::new());
    let (topic, issued) = (cluster.topic("secure", 1), authority.issue("store", &["127.0.0.1"]));
    let settings = format!(
        "tls-port {{spare}}\ntls-cert-file {:?}\ntls-key-file {:?}\ntls-auth-clients no\nrequirepass hunter2",
        issued.cert, issued.key
    );
    let servers = Servers::start(Form::Single, valkey::redis(), &settings);
    let proxy = |password, authority: &Authority| {
        let proxy = Proxy::to(&cluster.bootstrap()).args(&["--topic", &topic.name]).config(&format!(
            "[state]\nvalkey = \"rediss://127.0.0.1:{}\"\nvalkey_password_file = \"password\"\nvalkey_ca = {:?}",
            servers.spare_port(),
            authority.ca
        ));
        std::fs::write(proxy.dir.join("password"), password).unwrap();
        proxy
    };
    assert_turned_down(proxy("hunter3\n", &authority), "WRONGPASS");
    assert_turned_down(proxy("hunter2\n", &Authority::new()), "certificate");
    let proxy = proxy("hunter2\n", &authority).started();
    assert_eq!(proxy.connect(&topic, 0).produce(&topic, 0, &Batch::keys(["a", "a"])).error_code, 0);
    assert_eq!(cluster.keys(&topic), ["a"]);
}

#[test]
fn two_clusters_share_one_store() {
    let (servers, second) = (Servers::single(), Cluster::with_nodes(1).start());
    let clusters = [Cluster::shared(), &second];
    let name = crate::support::unique("twice");
    let topics = clusters.map(|cluster| cluster.create_topic(&name, 1, &[]));
    let proxy = |cluster: &Cluster| {
        Proxy::to(&cluster.bootstrap()).args(&["--valkey", &servers.url(), "--topic", &name])
    };
    let proxies = [proxy(clusters[0]).started(), proxy(clusters[1]).args(&["--window", "1m"]).started()];
    for ((cluster, topic), proxy) in clusters.into_iter().zip(&topics).zip(&proxies) {
        assert_eq!(proxy.connect(topic, 0).produce(topic, 0, &Batch::keys(["a", "a"])).error_code, 0);
        assert_eq!(cluster.keys(topic), ["a"]);
    }

    let named = |cluster| proxy(cluster).config("[state]\nvalkey_namespace = \"same\"");
    let (_first, mut intruder) = (named(clusters[0]).started(), named(clusters[1]));
    intruder.spawn();
    assert_eq!(intruder.process().wait().code(), Some(1));
    assert!(intruder.log().contains("belongs to the Kafka cluster"));
}
