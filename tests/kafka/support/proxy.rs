//! The kdedup binary, running on ports and in a folder of its own.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus, Output};
use std::time::Instant;

use super::admin::Topic;
use super::cluster::Cluster;
use super::ports::Ports;
use super::process::{self, Process, Signal};
use super::raw::Connection;
use super::relay::Relay;
use super::{PATIENCE, retry, wait_until};

/// Where `Proxy::relay` listens, on the proxy's own port numbers.
const RELAY_HOST: &str = "127.0.0.2";

pub struct Proxy {
    /// The working directory. It holds `kdedup.toml`, `kdedup.log` and `state`.
    pub dir: PathBuf,
    /// The bootstrap port is the first and the admin port the last.
    pub ports: Ports,
    /// Between the clients and the proxy, after `behind_relay`.
    pub relay: Relay,
    /// The arguments of `kdedup run`. Changes apply from the next start.
    pub args: Vec<String>,
    /// The program to run. A change applies from the next start.
    pub binary: PathBuf,
    host: &'static str,
    env: Vec<(String, String)>,
    process: Option<Process>,
}

impl Proxy {
    /// Not yet started. Like `to`, with a shared store in place of the state folder.
    pub fn on_valkey(upstream: &str, url: &str) -> Self {
        let proxy = Self::unconfigured();
        let (listen, admin) = (proxy.bootstrap(), proxy.admin());
        proxy.args(&["--upstream", upstream, "--listen", &listen, "--admin", &admin, "--valkey", url])
    }

    /// A running proxy that drops the repeated keys of one topic.
    pub fn deduplicating(cluster: &Cluster, topic: &Topic) -> Self {
        Self::to(&cluster.bootstrap()).args(&["--topic", &topic.name]).started()
    }

    /// Not yet started. The addresses and the state folder are given as flags.
    pub fn to(upstream: &str) -> Self {
        let proxy = Self::unconfigured();
        let (listen, admin) = (proxy.bootstrap(), proxy.admin());
        proxy.args(&["--upstream", upstream, "--listen", &listen, "--admin", &admin, "--state-dir", "state"])
    }

    /// Not yet started, and with no arguments.
    pub fn unconfigured() -> Self {
        Self {
            dir: process::scratch("proxy"),
            ports: Ports::reserve(),
            relay: Relay::default(),
            args: vec![],
            binary: binary_under_test(),
            host: "127.0.0.1",
            env: vec![],
            process: None,
        }
    }

    pub fn args(mut self, args: &[&str]) -> Self {
        self.args.extend(args.iter().map(|&arg| arg.into()));
        self
    }

    pub fn env(mut self, name: &str, value: &str) -> Self {
        self.env.push((name.into(), value.into()));
        self
    }

    pub fn config(self, toml: &str) -> Self {
        self.write_config(toml);
        self.args(&["--config", "kdedup.toml"])
    }

    /// Writes the settings file, with `{listen}` and `{admin}` replaced by this proxy's addresses.
    pub fn write_config(&self, toml: &str) {
        let toml = toml.replace("{listen}", &self.ports.address(0)).replace("{admin}", &self.admin());
        std::fs::write(self.dir.join("kdedup.toml"), toml).unwrap();
    }

    /// Makes clients reach the proxy through `relay`.
    pub fn behind_relay(mut self) -> Self {
        for index in 0..8 {
            self.relay.route(&format!("{RELAY_HOST}:{}", self.ports.port(index)), &self.ports.address(index));
        }
        self.host = RELAY_HOST;
        self.args(&["--advertise", RELAY_HOST])
    }

    #[track_caller]
    pub fn started(mut self) -> Self {
        self.start();
        self
    }

    /// Starts the proxy and waits until it is ready.
    #[track_caller]
    pub fn start(&mut self) {
        self.spawn();
        self.wait_for_route("/readyz");
    }

    /// Starts the proxy without waiting for it.
    pub fn spawn(&mut self) {
        assert!(!self.is_running(), "the proxy is running");
        let mut command = command_for(&self.binary);
        command.arg("run").args(&self.args).envs(self.env.iter().cloned()).current_dir(&self.dir);
        self.process = Some(Process::spawn(command, &self.dir.join("kdedup.log")));
    }

    #[track_caller]
    pub fn wait_for_route(&mut self, path: &str) {
        retry(path, || {
            assert!(self.is_running(), "the proxy has ended");
            self.get(path)
        });
    }

    /// Until the store answers, and has the topic's window with nothing left to read from the log.
    /// A follower that was behind says so until its next round, even of a window that was filled afresh.
    #[track_caller]
    pub fn wait_until_warm(&self, topic: &Topic) {
        retry("the window to be warm", || {
            let status = self.status();
            let is_warm = |own: &serde_json::Value| {
                let is_read = own["warming"] == false && own["follower_behind"] != true;
                own["topic"] == *topic.name && is_read && own["window_held_seconds"] != 0.0
            };
            let has_window = status["topics"].as_array().unwrap().iter().any(is_warm);
            if status["store"]["healthy"] == true && has_window { Ok(()) } else { Err(status) }
        });
    }

    /// Until the proxy says that its window has all that the log had at this call.
    #[track_caller]
    pub fn wait_until_followed(&self, topic: &Topic) {
        let called = Instant::now();
        retry("the log to be followed", || {
            let (waited, status) = (called.elapsed().as_secs_f64(), self.status());
            let is_followed = |own: &serde_json::Value| {
                own["topic"] == *topic.name
                    && own["follow_lag_seconds"].as_f64().is_some_and(|lag| lag + 0.01 < waited)
            };
            if status["topics"].as_array().unwrap().iter().any(is_followed) { Ok(()) } else { Err(status) }
        });
    }

    /// Until no other replica is listed. One that was killed stays so for some seconds after its successor
    /// has started, and a silent replica keeps the others from dropping keyed records.
    #[track_caller]
    pub fn wait_until_alone(&self) {
        wait_until("the other replicas to be struck off", || {
            self.status()["replicas"].as_array().unwrap().len() <= 1
        });
    }

    #[track_caller]
    pub fn status(&self) -> serde_json::Value {
        serde_json::from_str(&self.get("/api/status").unwrap()).unwrap()
    }

    /// As `kill -9` does.
    pub fn kill(&mut self) {
        assert!(self.is_running(), "the proxy had ended by itself");
        self.process().kill();
    }

    /// Kills the proxy and starts it again.
    #[track_caller]
    pub fn restart(&mut self) {
        self.kill();
        self.start();
    }

    #[track_caller]
    pub fn restart_without_state(&mut self) {
        self.kill();
        std::fs::remove_dir_all(self.state_dir()).unwrap();
        self.start();
    }

    /// Sends SIGTERM and waits for the end.
    pub fn terminate(&mut self) -> ExitStatus {
        self.signal(Signal::TERM);
        self.process().wait()
    }

    pub fn signal(&self, signal: Signal) {
        self.process.as_ref().expect("the proxy was never started").signal(signal);
    }

    pub fn is_running(&mut self) -> bool {
        self.process.as_mut().is_some_and(Process::is_running)
    }

    pub fn process(&mut self) -> &mut Process {
        self.process.as_mut().expect("the proxy was never started")
    }

    pub fn state_dir(&self) -> PathBuf {
        self.dir.join("state")
    }

    pub fn bootstrap(&self) -> String {
        format!("{}:{}", self.host, self.ports.first)
    }

    pub fn admin(&self) -> String {
        self.ports.address(Ports::COUNT - 1)
    }

    /// A raw connection to a partition's leader, through the proxy.
    #[track_caller]
    pub fn connect(&self, topic: &Topic, partition: i32) -> Connection {
        Connection::to_leader(&self.bootstrap(), topic, partition)
    }

    /// What the proxy has logged, over all of its lives.
    pub fn log(&self) -> String {
        self.process.as_ref().map(Process::log).unwrap_or_default()
    }

    #[track_caller]
    pub fn wait_for_log(&self, text: &str) {
        wait_until(&format!("the proxy to log {text:?}"), || self.log().contains(text));
    }

    /// The body of an admin route. Any status but success is an error.
    pub fn get(&self, path: &str) -> Result<String, ureq::Error> {
        let request = ureq::get(format!("http://{}{path}", self.admin()));
        request
            .config()
            .proxy(None)
            .timeout_global(Some(PATIENCE))
            .build()
            .call()?
            .body_mut()
            .read_to_string()
    }

    #[track_caller]
    pub fn metrics(&self) -> Metrics {
        Metrics::parse(&self.get("/metrics").unwrap())
    }

    /// `kdedup_records_total` for one topic and outcome.
    #[track_caller]
    pub fn records(&self, topic: &Topic, outcome: &str) -> u64 {
        self.metrics().sum("kdedup_records_total", &[("topic", &topic.name), ("outcome", outcome)]) as u64
    }

    /// `kdedup_unsure_total` for one topic and reason.
    #[track_caller]
    pub fn unsure(&self, topic: &Topic, reason: &str) -> u64 {
        self.metrics().sum("kdedup_unsure_total", &[("topic", &topic.name), ("reason", reason)]) as u64
    }

    /// `kdedup_limit_reached_total` for one limit.
    #[track_caller]
    pub fn limit_count(&self, limit: &str) -> u64 {
        self.metrics().sum("kdedup_limit_reached_total", &[("limit", limit)]) as u64
    }

    /// Runs another kdedup command in the proxy's folder.
    pub fn cli(&self, args: &[&str]) -> Output {
        command_for(&self.binary).args(args).current_dir(&self.dir).output().unwrap()
    }
}

impl Drop for Proxy {
    /// These counters usually explain why a test found a duplicate.
    fn drop(&mut self) {
        if std::thread::panicking() && self.is_running() {
            self.signal(Signal::CONT);
            let metrics = self.get("/metrics").unwrap_or_default();
            let telling =
                |line: &&str| ["kdedup_unsure", "kdedup_refus"].iter().any(|name| line.starts_with(name));
            metrics
                .lines()
                .filter(telling)
                .filter(|line| !line.ends_with(" 0"))
                .for_each(|line| eprintln!("{line}"));
        }
    }
}

pub fn kdedup() -> Command {
    command_for(&binary_under_test())
}

/// `KDEDUP_TEST_BINARY` names another than this checkout's, such as a release build.
pub fn binary_under_test() -> PathBuf {
    let binary = std::env::var_os("KDEDUP_TEST_BINARY").unwrap_or(env!("CARGO_BIN_EXE_kdedup").into());
    std::path::absolute(binary).unwrap()
}

fn command_for(binary: &Path) -> Command {
    let mut command = process::command(binary);
    for (name, _) in std::env::vars().filter(|(name, _)| name.starts_with("KDEDUP_")) {
        command.env_remove(name);
    }
    command
}

#[derive(Debug, Default)]
pub struct Metrics(pub Vec<Sample>);

#[derive(Debug)]
pub struct Sample {
    pub name: String,
    /// Values are as written, with their escapes.
    pub labels: BTreeMap<String, String>,
    pub value: f64,
}

impl Metrics {
    pub fn parse(text: &str) -> Self {
        let sample = |line: &str| {
            let (series, value) = line.rsplit_once(' ').unwrap();
            let (name, labels) = series.split_once('{').unwrap_or((series, ""));
            let labels = labels.strip_suffix("\"}").unwrap_or_default().split("\",");
            let labels = labels.filter_map(|label| label.split_once("=\""));
            let labels = labels.map(|(name, value)| (name.into(), value.into())).collect();
            Sample { name: name.into(), labels, value: value.parse().unwrap() }
        };
        Self(text.lines().filter(|line| !line.is_empty() && !line.starts_with('#')).map(sample).collect())
    }

    /// The sum of the series that have this name and at least these labels.
    pub fn sum(&self, name: &str, labels: &[(&str, &str)]) -> f64 {
        let has_labels = |sample: &Sample| {
            labels.iter().all(|&(name, value)| sample.labels.get(name).is_some_and(|found| found == value))
        };
        self.0
            .iter()
            .filter(|sample| sample.name == name && has_labels(sample))
            .map(|sample| sample.value)
            .sum()
    }
}
