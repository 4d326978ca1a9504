//! Real Kafka clients, each in a process of its own. `tests/clients/README.md` has the protocol.

use std::io::{BufRead, BufReader, Write};
use std::path::PathBuf;
use std::sync::mpsc;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::PATIENCE;
use super::admin::Topic;
use super::log::CODECS;
use super::process::{self, Process};
use super::raw::now_ms;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub enum Client {
    Java,
    Librdkafka,
    FranzGo,
    Sarama,
    KafkaGo,
    KafkaJs,
    KafkaPython,
    Aiokafka,
}

impl Client {
    /// The clients whose drivers also have transactions, consumers, TLS, SASL and `timeout_ms`.
    pub const MAIN: [Self; 3] = [Self::Java, Self::Librdkafka, Self::FranzGo];

    pub fn codecs(self) -> &'static [&'static str] {
        if self == Self::KafkaJs { &CODECS[..2] } else { &CODECS }
    }

    fn command(self) -> std::process::Command {
        let mut command;
        match self {
            Self::Java => {
                command = process::java(&["kafka", "java"]);
                command.arg("Driver");
            }
            Self::Librdkafka | Self::KafkaPython | Self::Aiokafka => {
                command = process::command(process::tool("python").join("bin/python"));
                command.arg(process::checkout("tests/clients/python/driver.py"));
            }
            Self::FranzGo | Self::Sarama | Self::KafkaGo => {
                command = process::command(process::tool("go").join("driver"));
            }
            Self::KafkaJs => {
                command = process::command("node");
                command.env("NODE_PATH", process::tool("node").join("node_modules"));
                command.arg(process::checkout("tests/clients/node/driver.js"));
            }
        }
        command
    }
}

/// `None` leaves the client's own default.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Options {
    pub codec: Option<&'static str>,
    pub idempotent: Option<bool>,
    pub acks: Option<i16>,
    pub linger_ms: Option<u32>,
    pub client_id: Option<String>,
    /// How long a record may take to be delivered.
    pub timeout_ms: Option<u32>,
    pub transactional_id: Option<String>,
    pub transaction_timeout_ms: Option<u32>,
    /// `classic`, `consumer` (Java and librdkafka) or `share` (Java).
    pub group_protocol: Option<&'static str>,
    pub tls: Option<Tls>,
    pub sasl: Option<Sasl>,
    /// Settings under their own names, for Java and librdkafka.
    pub properties: Vec<(String, String)>,
}

impl Options {
    pub fn idempotent() -> Self {
        Self { idempotent: Some(true), ..Self::default() }
    }

    pub fn transactional(id: &str) -> Self {
        Self { transactional_id: Some(id.into()), ..Self::default() }
    }

    /// Its transactions stay open for as long as a test takes.
    pub fn slow_transactional(id: &str) -> Self {
        Self { transaction_timeout_ms: Some(600_000), ..Self::transactional(id) }
    }

    pub fn property(mut self, name: &str, value: &str) -> Self {
        self.properties.push((name.into(), value.into()));
        self
    }
}

#[derive(Clone, Debug, Serialize)]
pub struct Tls {
    pub ca: PathBuf,
    /// A certificate and its PKCS#8 key.
    pub identity: Option<(PathBuf, PathBuf)>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Sasl {
    /// With `OAUTHBEARER` the token is an unsecured one whose subject is `username`.
    pub mechanism: &'static str,
    pub username: String,
    pub password: String,
}

#[derive(Clone, Debug, Serialize)]
pub struct Message {
    pub key: Option<String>,
    pub value: Option<String>,
    pub partition: i32,
    pub timestamp: i64,
    pub headers: Vec<(String, String)>,
}

impl Message {
    pub fn new(key: impl Into<String>, value: impl Into<String>) -> Self {
        Self {
            key: Some(key.into()),
            value: Some(value.into()),
            partition: 0,
            timestamp: now_ms(),
            headers: vec![],
        }
    }

    pub fn partition(self, partition: i32) -> Self {
        Self { partition, ..self }
    }

    pub fn header(mut self, name: &str, value: impl Into<String>) -> Self {
        self.headers.push((name.into(), value.into()));
        self
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Delivered {
    pub partition: i32,
    /// Negative if the client was told none.
    pub offset: i64,
}

pub struct Driver {
    pub client: Client,
    pub process: Process,
    replies: mpsc::Receiver<String>,
    /// Kept back so that they reach the client together.
    queued: Vec<Addressed>,
}

#[derive(Serialize)]
struct Addressed {
    topic: String,
    #[serde(flatten)]
    message: Message,
}

#[derive(Deserialize)]
struct Reply {
    error: Option<String>,
    #[serde(default)]
    results: Vec<Outcome>,
    keys: Option<Vec<String>>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Outcome {
    Delivered(i32, i64),
    Failed(String),
}

impl Driver {
    #[track_caller]
    pub fn producer(client: Client, bootstrap: &str, options: &Options) -> Self {
        let mut driver = Self::spawn(client);
        driver.open(bootstrap, options).unwrap();
        driver
    }

    /// The process, with no client in it yet.
    pub fn spawn(client: Client) -> Self {
        Self::spawn_with(client, &[])
    }

    pub fn spawn_with(client: Client, env: &[(&str, &str)]) -> Self {
        let mut command = client.command();
        command.envs(env.iter().copied());
        let log = process::scratch(&format!("{client:?}")).join("driver.log");
        let mut process = Process::spawn_piped(command, &log);
        let lines = BufReader::new(process.child.stdout.take().unwrap()).lines();
        let (sender, replies) = mpsc::channel();
        std::thread::spawn(move || lines.map_while(Result::ok).try_for_each(|line| sender.send(line)));
        Self { client, process, replies, queued: vec![] }
    }

    /// Replaces the producer with a new one, as a restart of the application would.
    pub fn open(&mut self, bootstrap: &str, options: &Options) -> Result<(), String> {
        let mut command = json!(options);
        command["op"] = json!("open");
        command["client"] = json!(self.client);
        command["bootstrap"] = json!(bootstrap);
        self.order(&command)
    }

    /// Sends a record for each key, to each partition in turn, and requires that all are delivered.
    #[track_caller]
    pub fn produce(
        &mut self,
        topic: &Topic,
        keys: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Vec<Delivered> {
        self.send_keys(topic, keys);
        self.deliver()
    }

    /// The first half of `produce`.
    pub fn send_keys(&mut self, topic: &Topic, keys: impl IntoIterator<Item = impl AsRef<str>>) {
        for (partition, key) in (0..topic.partitions).cycle().zip(keys) {
            self.send(topic, &Message::new(key.as_ref(), "value").partition(partition));
        }
    }

    /// Queues a record until `submit`, `flush` or `commit`.
    pub fn send(&mut self, topic: &Topic, message: &Message) {
        self.queued.push(Addressed { topic: topic.name.clone(), message: message.clone() });
    }

    /// Gives the queued records to the client without waiting for their delivery.
    #[track_caller]
    pub fn submit(&mut self) {
        if !self.queued.is_empty() {
            let records = serde_json::to_string(&std::mem::take(&mut self.queued)).unwrap();
            self.call(format!(r#"{{"op":"send","records":{records}}}"#)).unwrap();
        }
    }

    /// The fate of each record since the last flush.
    #[track_caller]
    pub fn flush(&mut self) -> Vec<Result<Delivered, String>> {
        self.submit();
        let outcomes = self.call(json!({"op": "flush"}).to_string()).unwrap().results;
        let result = |outcome| match outcome {
            Outcome::Delivered(partition, offset) => Ok(Delivered { partition, offset }),
            Outcome::Failed(error) => Err(error),
        };
        outcomes.into_iter().map(result).collect()
    }

    /// A `flush` in which nothing may fail.
    #[track_caller]
    pub fn deliver(&mut self) -> Vec<Delivered> {
        match self.flush().into_iter().collect() {
            Ok(delivered) => delivered,
            Err(error) => panic!("{:?} failed to deliver a record: {error}", self.client),
        }
    }

    pub fn begin(&mut self) -> Result<(), String> {
        self.order(&json!({"op": "begin"}))
    }

    pub fn commit(&mut self) -> Result<(), String> {
        self.submit();
        self.order(&json!({"op": "commit"}))
    }

    /// For a producer that is killed before it hears the outcome.
    pub fn commit_without_waiting(&mut self) {
        writeln!(self.process.child.stdin.as_ref().unwrap(), "{}", json!({"op": "commit"})).unwrap();
    }

    pub fn abort(&mut self) -> Result<(), String> {
        self.order(&json!({"op": "abort"}))
    }

    /// Adds a group's position in partition 0 to the open transaction.
    pub fn send_offset(&mut self, group: &str, topic: &Topic, offset: i64) -> Result<(), String> {
        self.order(&json!({"op": "offsets", "group": group, "topic": topic.name, "offset": offset}))
    }

    /// The next `count` or more keys. Later calls go on with the same consumer.
    #[track_caller]
    pub fn consume(&mut self, topic: &Topic, group: &str, count: usize) -> Vec<String> {
        let command = json!({"op": "consume", "topic": topic.name, "group": group, "count": count});
        self.call(command.to_string()).unwrap().keys.unwrap_or_default()
    }

    pub fn log(&self) -> String {
        self.process.log()
    }

    fn order(&mut self, command: &Value) -> Result<(), String> {
        self.call(command.to_string()).map(drop)
    }

    #[track_caller]
    fn call(&mut self, command: String) -> Result<Reply, String> {
        self.process.child.stdin.as_ref().unwrap().write_all(format!("{command}\n").as_bytes()).unwrap();
        match self.replies.recv_timeout(PATIENCE).map(|line| serde_json::from_str::<Reply>(&line).unwrap()) {
            Ok(Reply { error: Some(error), .. }) => Err(error),
            Ok(reply) => Ok(reply),
            Err(error) => panic!("{:?} did not answer {command:.80}: {error}", self.client),
        }
    }
}
