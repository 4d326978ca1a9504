//! The image's unpacked root runs the main job with nothing of this machine's.

use std::os::unix::fs::PermissionsExt;

use crate::support::cluster::Cluster;
use crate::support::driver::{Client, Driver, Options};
use crate::support::process::{self, checkout};
use crate::support::proxy::{Proxy, binary_under_test};

#[test]
fn the_image_deduplicates_from_its_own_root() {
    let (cluster, dir) = (Cluster::shared(), process::scratch("image"));
    process::tool("packages");
    let image = process::run(
        process::command(checkout("scripts/image")).arg(binary_under_test()).arg(dir.join("oci")),
    );
    process::run(
        process::command("umoci")
            .args(["unpack", "--rootless", "--image", image.trim()])
            .arg(dir.join("bundle")),
    );
    let config: serde_json::Value =
        serde_json::from_slice(&std::fs::read(dir.join("bundle/config.json")).unwrap()).unwrap();
    let (started, root) = (&config["process"], dir.join("bundle/rootfs"));
    assert_eq!((&started["user"]["uid"], &started["args"][1]), (&10001.into(), &"run".into()));
    assert!(!root.join("bin").exists() && root.join("etc/ssl/certs/ca-certificates.crt").exists());

    // A runtime adds this file. The broker is named by it, to show that names resolve.
    std::fs::write(root.join("etc/hosts"), "127.0.0.1 kafka.test\n").unwrap();
    let [program, working_dir] = [&started["args"][0], &started["cwd"]].map(|text| text.as_str().unwrap());
    let inside = format!("--user --map-user 10001 --map-group 10001 --root {root:?} --wd {working_dir}");
    let launcher = dir.join("launcher");
    std::fs::write(&launcher, format!("#!/bin/sh\nexec unshare {inside} {program} \"$@\"\n")).unwrap();
    std::fs::set_permissions(&launcher, std::fs::Permissions::from_mode(0o755)).unwrap();

    let topic = cluster.topic("image", 1);
    let mut proxy = Proxy::to(&cluster.bootstrap().replace("127.0.0.1", "kafka.test")).args(&[
        "--topic",
        &topic.name,
        "--warm",
        "false",
    ]);
    proxy.binary = launcher;
    for keys in [["a", "b", "a"], ["b", "c", "a"]] {
        proxy.start();
        Driver::producer(Client::FranzGo, &proxy.bootstrap(), &Options::idempotent()).produce(&topic, keys);
        assert!(proxy.terminate().success());
    }
    assert_eq!(cluster.keys(&topic), ["a", "b", "c"]);
    assert!(root.join("var/lib/kdedup/state/catalog").exists());
}
