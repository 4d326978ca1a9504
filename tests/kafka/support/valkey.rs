//! Shared stores in each of their three forms, and a load balancer.

use std::path::PathBuf;
use std::time::Duration;

use redis::{FromRedisValue, RedisResult};

use super::ports::Ports;
use super::process::{self, Process};
use super::{retry, wait_until};

const SERVICE: &str = "kdedup";
const SENTINELS: std::ops::Range<usize> = 2..5;
/// A Cluster node's second port is this far from its first.
const BUS_PORT_AFTER: u16 = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    Single,
    /// A primary, a replica and three sentinels.
    Sentinel,
    /// Three primaries with a replica each.
    Cluster,
}

pub struct Servers {
    pub form: Form,
    program: PathBuf,
    dir: PathBuf,
    ports: Ports,
    processes: Vec<Process>,
}

pub fn redis() -> PathBuf {
    "redis-server".into()
}

/// Valkey where `scripts/setup` could install it, and otherwise Redis.
pub fn newest() -> PathBuf {
    let folder = process::tool("valkey");
    if folder.as_os_str().is_empty() { redis() } else { folder.join("env/bin/valkey-server") }
}

impl Servers {
    pub fn single() -> Self {
        Self::start(Form::Single, newest(), "")
    }

    /// `settings` are further lines for each server's file, with `{spare}` for a free port.
    pub fn start(form: Form, program: PathBuf, settings: &str) -> Self {
        let (dir, ports) = (process::scratch("valkey"), Ports::reserve());
        let mut this = Self { form, program, dir, ports, processes: Vec::new() };
        for node in 0..[1, 5, 6][form as usize] {
            let (port, first) = (this.port(node), this.port(0));
            let own = match form {
                Form::Sentinel if SENTINELS.contains(&node) => format!(
                    "sentinel monitor {SERVICE} 127.0.0.1 {first} 2\n\
                     sentinel down-after-milliseconds {SERVICE} 2000\nsentinel failover-timeout {SERVICE} 5000"
                ),
                Form::Sentinel if node == 1 => format!("replicaof 127.0.0.1 {first}"),
                Form::Cluster => format!(
                    "cluster-enabled yes\ncluster-port {}\ncluster-config-file {node}.nodes\n\
                     cluster-node-timeout 3000\ncluster-replica-validity-factor 0\ncluster-allow-replica-migration no",
                    port + BUS_PORT_AFTER
                ),
                _ => String::new(),
            };
            let data = format!("save \"\"\ndbfilename {node}.rdb\nrepl-diskless-sync-delay 0\n{settings}");
            let data = if this.is_sentinel(node) {
                String::new()
            } else {
                data.replace("{spare}", &this.spare_port().to_string())
            };
            let text = format!("bind 127.0.0.1\nport {port}\ndir {:?}\n{own}\n{data}\n", this.dir);
            std::fs::write(this.dir.join(format!("{node}.conf")), text).unwrap();
            this.processes.push(this.spawn(node));
        }
        if form == Form::Cluster {
            this.form_cluster();
        }
        this.wait_until_whole();
        this
    }

    fn is_sentinel(&self, node: usize) -> bool {
        self.form == Form::Sentinel && SENTINELS.contains(&node)
    }

    fn spawn(&self, node: usize) -> Process {
        let mut command = process::command(&self.program);
        command
            .arg(self.dir.join(format!("{node}.conf")))
            .args(self.is_sentinel(node).then_some("--sentinel"));
        let process = Process::spawn(command, &self.dir.join(format!("{node}.log")));
        let answers =
            |answer: RedisResult<()>| answer.err().is_none_or(|error| error.code() == Some("NOAUTH"));
        wait_until("the server", || answers(self.try_call(node, &["PING"])));
        process
    }

    fn form_cluster(&self) {
        let (port, bus_port) = (self.port(0).to_string(), (self.port(0) + BUS_PORT_AFTER).to_string());
        for (node, [first, last]) in
            [["0", "5460"], ["5461", "10922"], ["10923", "16383"]].into_iter().enumerate()
        {
            self.call::<()>(node, &["CLUSTER", "ADDSLOTSRANGE", first, last]);
            self.call::<()>(node, &["CLUSTER", "SET-CONFIG-EPOCH", &(node + 1).to_string()]);
        }
        (1..6).for_each(|node| self.call(node, &["CLUSTER", "MEET", "127.0.0.1", &port, &bus_port]));
        for node in 0..3 {
            let id: String = self.call(node, &["CLUSTER", "MYID"]);
            self.call::<()>(node + 3, &["CLUSTER", "REPLICATE", &id]);
        }
    }

    /// Until every primary has a replica in step that could take over.
    pub fn wait_until_whole(&self) {
        let says = |node, command: &[&str], text| {
            self.try_call(node, command).is_ok_and(|reply: String| reply.contains(text))
        };
        let in_step = |nodes: usize| {
            (0..nodes).filter(|&node| says(node, &["INFO", "replication"], "link_status:up")).count()
        };
        wait_until("the store to be whole", || match self.form {
            Form::Single => true,
            Form::Sentinel => {
                let named = |sentinel| {
                    self.try_call(sentinel, &["SENTINEL", "get-master-addr-by-name", SERVICE]).ok()
                };
                let ready = |sentinel| says(sentinel, &["INFO", "sentinel"], "slaves=1,sentinels=3");
                let agreed = |primary| {
                    SENTINELS
                        .into_iter()
                        .all(|sentinel| named(sentinel) == Some(("127.0.0.1".to_owned(), self.port(primary))))
                };
                in_step(2) == 1
                    && SENTINELS.into_iter().all(ready)
                    && self.primaries().into_iter().all(agreed)
            }
            Form::Cluster => {
                let knows_all = |node| {
                    self.try_call(node, &["CLUSTER", "NODES"]).is_ok_and(|nodes: String| {
                        nodes.matches("slave").count() == 3 && !nodes.contains("fail")
                    })
                };
                in_step(6) == 3
                    && (0..6).all(|node| knows_all(node) && says(node, &["CLUSTER", "INFO"], "state:ok"))
            }
        });
    }

    pub fn url(&self) -> String {
        let list = |nodes: std::ops::Range<usize>| {
            nodes.map(|node| self.address(node)).collect::<Vec<_>>().join(",")
        };
        match self.form {
            Form::Single => format!("redis://{}", list(0..1)),
            Form::Sentinel => format!("redis+sentinel://{}/{SERVICE}", list(SENTINELS)),
            Form::Cluster => format!("redis://{}", list(0..3)),
        }
    }

    pub fn port(&self, node: usize) -> u16 {
        self.ports.port(node as u16)
    }

    pub fn spare_port(&self) -> u16 {
        self.ports.port(Ports::COUNT - 1)
    }

    pub fn address(&self, node: usize) -> String {
        self.ports.address(node as u16)
    }

    pub fn primaries(&self) -> Vec<usize> {
        let is_primary = |&node: &usize| {
            self.try_call(node, &["INFO", "replication"])
                .is_ok_and(|info: String| info.contains("role:master"))
        };
        (0..self.processes.len()).filter(is_primary).collect()
    }

    pub fn connect(&self, node: usize) -> RedisResult<redis::Connection> {
        let connection = redis::Client::open(("127.0.0.1", self.port(node)))?.get_connection()?;
        connection.set_read_timeout(Some(Duration::from_secs(10)))?;
        Ok(connection)
    }

    pub fn try_call<T: FromRedisValue>(&self, node: usize, command: &[&str]) -> RedisResult<T> {
        redis::Cmd::new().arg(command).query(&mut self.connect(node)?)
    }

    #[track_caller]
    pub fn call<T: FromRedisValue>(&self, node: usize, command: &[&str]) -> T {
        retry(command[0], || self.try_call(node, command))
    }

    pub fn process(&mut self, node: usize) -> &mut Process {
        &mut self.processes[node]
    }

    /// Starts a server that was killed. It has what it last saved.
    pub fn boot(&mut self, node: usize) {
        self.processes[node] = self.spawn(node);
    }

    /// Promotes the primary's replica while the primary lives on, unaware for a while.
    pub fn fail_over(&self, primary: usize) {
        match self.form {
            Form::Single => unreachable!("a single server has no replica"),
            Form::Sentinel => self.call::<()>(SENTINELS.start, &["SENTINEL", "FAILOVER", SERVICE]),
            Form::Cluster => {
                self.call::<()>(Self::partner(self.form, primary), &["CLUSTER", "FAILOVER", "TAKEOVER"])
            }
        }
        self.wait_for_successor(primary);
    }

    pub fn wait_for_successor(&self, primary: usize) {
        let successor = Self::partner(self.form, primary);
        wait_until("a failover", || {
            self.call::<String>(successor, &["INFO", "replication"]).contains("role:master")
        });
    }

    fn partner(form: Form, node: usize) -> usize {
        if form == Form::Cluster { (node + 3) % 6 } else { 1 - node }
    }
}

/// HAProxy on `host`, dealing each connection to the same port of the next of `backends`.
pub fn balance(host: &str, ports: std::ops::RangeInclusive<u16>, backends: &[&str]) -> Process {
    let (dir, (first, last)) = (process::scratch("haproxy"), ports.into_inner());
    let servers: String = backends.iter().map(|backend| format!("  server {backend} {backend}\n")).collect();
    let text = format!(
        "global\n  maxconn 400\ndefaults\n  mode tcp\n  timeout connect 5s\n  timeout client 15m\n  timeout server 15m\n  \
         retries 3\n  option redispatch 1\nlisten all\n  bind {host}:{first}-{last}\n  balance roundrobin\n{servers}"
    );
    std::fs::write(dir.join("haproxy.cfg"), text).unwrap();
    let mut command = process::command("haproxy");
    command.env("PATH", format!("{}:/usr/sbin", std::env::var("PATH").unwrap()));
    command.args(["-db", "-f"]).arg(dir.join("haproxy.cfg"));
    let process = Process::spawn(command, &dir.join("haproxy.log"));
    retry("HAProxy", || std::net::TcpStream::connect((host, first)));
    process
}
