//! One broker, HAProxy in front of it, and a way to tell what a process has cost.

use std::collections::BTreeMap;
use std::fs;
use std::net::TcpStream;
use std::process::Command;

use crate::support::admin::Topic;
use crate::support::cluster::{Cluster, PLAINTEXT};
use crate::support::pki::Authority;
use crate::support::process::{self, Process};
use crate::support::proxy::Proxy;
use crate::support::{retry, unique};

/// The broker binds this listener on 127.0.0.1 and advertises HAProxy's host, with the same port.
const BEHIND_HAPROXY: &str = "HAPROXY";
const HAPROXY_HOST: &str = "127.0.0.3";
pub const TLS: &str = "TLS";

pub struct Rig {
    pub cluster: Cluster,
    pub haproxy: Process,
    /// It has signed the broker's certificate.
    pub authority: Authority,
    pub rounds: usize,
}

impl Rig {
    pub fn start() -> Self {
        let authority = Authority::new();
        let keystore = authority.issue("broker", &["localhost"]).both;
        let cluster = Cluster::with_nodes(1)
            .listener(BEHIND_HAPROXY, PLAINTEXT, HAPROXY_HOST)
            .listener(TLS, "SSL", "localhost")
            .properties(&format!("ssl.keystore.type=PEM\nssl.keystore.location={}", keystore.display()))
            .properties("log.segment.delete.delay.ms=0\nlog.retention.check.interval.ms=5000")
            .start();
        let front = cluster.address(1, BEHIND_HAPROXY);
        let haproxy = haproxy((&front, ""), (&front.replace(HAPROXY_HOST, "127.0.0.1"), ""));
        let rounds = std::env::var("KDEDUP_BENCH_ROUNDS").map_or(5, |rounds| rounds.parse().unwrap());
        Self { cluster, haproxy, authority, rounds }
    }

    pub fn direct(&self) -> String {
        self.cluster.bootstrap()
    }

    pub fn through_haproxy(&self) -> String {
        self.cluster.bootstrap_of(BEHIND_HAPROXY)
    }

    /// It has a rule for the topics of `topic("dedup")`, and its defaults otherwise.
    pub fn kdedup(&self, args: &[&str]) -> Proxy {
        Proxy::to(&self.direct()).args(&["--topic", "dedup*"]).args(args).started()
    }

    pub fn topic(&self, prefix: &str) -> Topic {
        self.cluster.create_topic(&unique(prefix), 1, &[])
    }

    /// Runs one of the programs in `java/`, with all of the JVM's compilers.
    pub fn java(&self, program: &str) -> Command {
        let mut java = process::command("java");
        java.args(["-Xmx1g", "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn", "-cp"]);
        java.arg(process::tool("kafka").join("*"))
            .arg(process::checkout(&format!("benches/proxy/java/{program}.java")));
        java
    }
}

/// In TCP mode. Each side is an address and its options.
pub fn haproxy((front, bind): (&str, &str), (back, server): (&str, &str)) -> Process {
    let dir = process::scratch("haproxy");
    let timeouts = "timeout connect 5s\n timeout client 1h\n timeout server 1h";
    let settings =
        format!("listen kafka\n mode tcp\n {timeouts}\n bind {front} {bind}\n server one {back} {server}\n");
    fs::write(dir.join("haproxy.cfg"), settings).unwrap();
    let mut command = process::command("haproxy");
    command.arg("-db").arg("-f").arg(dir.join("haproxy.cfg"));
    let haproxy = Process::spawn(command, &dir.join("haproxy.log"));
    retry("HAProxy", || TcpStream::connect(front));
    haproxy
}

/// The microseconds that a process's threads spend on a CPU, in the kernel too, while `work` runs.
pub fn cpu_micros<T>(pid: u32, work: impl FnOnce() -> T) -> (f64, T) {
    let by_thread = || -> BTreeMap<_, f64> {
        let threads = fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten();
        let nanos = |text: String| text.split(' ').next()?.parse().ok();
        let read = |thread: fs::DirEntry| {
            Some((thread.file_name(), nanos(fs::read_to_string(thread.path().join("schedstat")).ok()?)?))
        };
        threads.filter_map(read).collect()
    };
    let before = by_thread();
    let result = work();
    let nanos: f64 = by_thread().iter().map(|(thread, now)| now - before.get(thread).unwrap_or(&0.0)).sum();
    (nanos / 1000.0, result)
}
