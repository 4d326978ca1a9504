//! The PROXY protocol, as HAProxy sends it.

use std::io::Write;
use std::net::TcpStream;

use crate::support::cluster::Cluster;
use crate::support::driver::{Client, Driver, Options, Tls};
use crate::support::pki::Authority;
use crate::support::process::{self, Process};
use crate::support::proxy::Proxy;
use crate::support::retry;

const FRONT: &str = "127.0.0.31";

#[test]
fn a_balancer_names_the_client_in_either_version_and_before_tls() {
    let (cluster, authority) = (Cluster::shared(), Authority::new());
    for (version, has_tls) in [("send-proxy", false), ("send-proxy-v2", true)] {
        let (topic, issued) = (cluster.topic("balanced", 1), authority.issue("proxy", &[FRONT]));
        let tls = if has_tls { format!("listen.tls = {{ {} }}", issued.toml()) } else { String::new() };
        let flags = ["--topic", &topic.name, "--proxy-protocol", "--advertise", FRONT];
        let proxy = Proxy::to(&cluster.bootstrap()).args(&flags).config(&tls).started();
        let (first, last) = (proxy.ports.first, proxy.ports.port(7));
        // It calls from another address than its clients do.
        let settings = format!(
            "listen all\n mode tcp\n timeout connect 5s\n timeout client 1m\n timeout server 1m\n \
             bind {FRONT}:{first}-{last}\n server one 127.0.0.1 source 127.0.0.32 {version}\n"
        );
        std::fs::write(proxy.dir.join("haproxy.cfg"), settings).unwrap();
        let mut haproxy = process::command("/usr/sbin/haproxy");
        haproxy.args(["-db", "-f"]).arg(proxy.dir.join("haproxy.cfg"));
        let _haproxy = Process::spawn(haproxy, &proxy.dir.join("haproxy.log"));

        let mut stray = retry("HAProxy", || TcpStream::connect((FRONT, first)));
        stray.write_all(b"GET / HTTP/1.1\r\n\r\n").unwrap();
        proxy.wait_for_log(&stray.local_addr().unwrap().to_string());
        let tls = has_tls.then(|| Tls { ca: authority.ca.clone(), identity: None });
        let options = Options { tls, ..Options::idempotent() };
        Driver::producer(Client::FranzGo, &format!("{FRONT}:{first}"), &options)
            .produce(&topic, ["a", "b", "a"]);
        assert_eq!(cluster.keys(&topic), ["a", "b"]);

        TcpStream::connect(proxy.bootstrap()).unwrap().write_all(&[0; 32]).unwrap();
        proxy.wait_for_log("no valid PROXY protocol header");
    }
}
