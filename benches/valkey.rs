//! The server's CPU time and memory for each identity: kdedup's store, and `SET NX PX`.
//!
//! Both get new identities at one steady rate for two windows' time. In the first the store fills.
//! In the second as many leave as come, which is the state that it spends its life in.

use std::net::TcpListener;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use kdedup::dedup::{Catalog as _, Claim, ClaimState, Probe, Settlement, Windows as _};
use kdedup::rules::{Fingerprint, Rule, Rules};
use kdedup::store::valkey::{Applicant, OnOutage, ValkeySettings};
use kdedup::store::{Clock, Store};
use redis::aio::MultiplexedConnection;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::Instant;

/// Slow enough for both servers, and a build without optimisation, to keep up.
const IDENTITIES_A_SECOND: u64 = 20_000;

struct Server {
    process: Child,
    url: String,
    connection: Option<MultiplexedConnection>,
}

#[derive(Clone, Copy)]
struct Usage {
    cpu_seconds: f64,
    bytes: f64,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).filter(|argument| argument != "--bench").collect();
    let [identities, batch, programs @ ..] = &arguments[..] else {
        anyhow::bail!("run scripts/bench-valkey")
    };
    let (identities, batch): (u64, u64) = (identities.parse()?, batch.parse()?);
    ensure!((1..=identities).contains(&batch), "a batch must be no larger than the window");
    println!(
        "| Server | Phase | SET NX PX, a CPU second | kdedup | Ratio | SET NX PX, bytes | kdedup | Ratio |"
    );
    println!("|---|---|--:|--:|--:|--:|--:|--:|");
    for program in programs {
        compare(program, identities, batch).await?;
    }
    Ok(())
}

/// Two servers of one build run side by side, so that the machine's noise is the same for both.
async fn compare(program: &str, identities: u64, batch: u64) -> Result<()> {
    let window = Duration::from_millis(identities * 1000 / IDENTITIES_A_SECOND);
    let (mut plain, mut ours) = (Server::start(program).await?, Server::start(program).await?);
    let rule = Rule { topics: vec!["*".parse()?], window, ..Rule::default() };
    let store = ours.join(&rule).await?;
    let id = store.window("bench", [1; 16], &rule, store.clock().now()).await?;
    let mut pipeline = TcpStream::connect(plain.url.trim_start_matches("redis://")).await?;
    pipeline.set_nodelay(true)?;
    let info = plain.info().await?;
    let name = match info.get::<String>("valkey_version") {
        Some(version) => format!("Valkey {version}"),
        None => format!("Redis {}", info.get::<String>("redis_version").unwrap_or_default()),
    };
    let (empty, began) = ([plain.usage().await?, ours.usage().await?], Instant::now());
    let mut before = empty;
    for (phase, first) in [("filling", 0), ("steady", identities)] {
        for from in (first..first + identities).step_by(batch as usize) {
            tokio::time::sleep_until(began + Duration::from_micros(from * 1_000_000 / IDENTITIES_A_SECOND))
                .await;
            let numbers = from..(from + batch).min(first + identities);
            let keys: Vec<_> = numbers.map(|number| Fingerprint::of(&number.to_le_bytes(), 0)).collect();
            let now = store.clock().now();
            let claim = Claim {
                id: store.unique(),
                window: id,
                partition: 0,
                owner: None,
                transaction: None,
                made_at: now,
                state: ClaimState::InFlight,
                expires_at: now + window,
            };
            let claiming = async {
                let findings = store.claim(&claim, &keys, Probe::Strict, now).await?;
                ensure!(findings.twins.is_empty(), "a new identity had a twin");
                Ok(store
                    .settle(claim.id, Settlement::Remember { replicated: true, end_offset: None }, now)
                    .await?)
            };
            tokio::try_join!(claiming, set_each(&mut pipeline, &keys, window))?;
        }
        let late = began.elapsed().saturating_sub(window * (1 + (first / identities) as u32));
        ensure!(late < window / 10, "the machine fell {late:?} behind, so the windows are not full");
        let after = [plain.usage().await?, ours.usage().await?];
        let rates = [0, 1].map(|at| identities as f64 / (after[at].cpu_seconds - before[at].cpu_seconds));
        let sizes = [0, 1].map(|at| (after[at].bytes - empty[at].bytes) / identities as f64);
        let [rate, size] = [rates, sizes].map(|[plain, ours]| ours / plain);
        println!(
            "| {name} | {phase} | {:.0} | {:.0} | {rate:.2} | {:.1} | {:.1} | {size:.2} |",
            rates[0], rates[1], sizes[0], sizes[1]
        );
        before = after;
    }
    Ok(store.close().await?)
}

impl Server {
    async fn start(program: &str) -> Result<Self> {
        let port = TcpListener::bind("127.0.0.1:0")?.local_addr()?.port().to_string();
        let mut command = Command::new(program);
        command.args(["--bind", "127.0.0.1", "--port", &port, "--save", ""]).stdout(Stdio::null());
        let process = command.spawn().with_context(|| format!("cannot run {program}"))?;
        let mut server = Self { process, url: format!("redis://127.0.0.1:{port}"), connection: None };
        let client = redis::Client::open(server.url.as_str())?;
        let patient = redis::AsyncConnectionConfig::new().set_response_timeout(Some(Duration::from_secs(10)));
        for _ in 0..100 {
            server.connection = client.get_multiplexed_async_connection_with_config(&patient).await.ok();
            if server.connection.is_some() {
                break;
            }
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
        Ok(server)
    }

    async fn join(&self, rule: &Rule) -> Result<Store> {
        let settings = ValkeySettings {
            url: self.url.parse().map_err(anyhow::Error::msg)?,
            password: None,
            ca: None,
            namespace: None,
            on_outage: OnOutage::Refuse,
            changes_rules: false,
        };
        let (rules, producer_idle) = (Rules::new(vec![rule.clone()]), rule.window);
        let applicant = Applicant { namespace: "bench".into(), name: "bench".into(), rules, producer_idle };
        Ok(Store::join(&settings, applicant, Clock::start()).await?)
    }

    fn connection(&mut self) -> Result<&mut MultiplexedConnection> {
        self.connection.as_mut().context("the server did not start")
    }

    async fn info(&mut self) -> Result<redis::InfoDict> {
        Ok(redis::cmd("INFO").query_async(self.connection()?).await?)
    }

    async fn usage(&mut self) -> Result<Usage> {
        let info = self.info().await?;
        let field = |name| info.get::<f64>(name).with_context(|| format!("INFO has no {name}"));
        // The interpreter of scripts is accounted for apart.
        let bytes = field("used_memory")? + field("used_memory_lua").unwrap_or(0.0);
        Ok(Usage { cpu_seconds: field("used_cpu_sys")? + field("used_cpu_user")?, bytes })
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.process.kill().ok();
        self.process.wait().ok();
    }
}

/// The key is only the fingerprint, and the value an integer: as small as this way can be.
/// The commands are put together here, because a client library would take longer than the server.
async fn set_each(server: &mut TcpStream, keys: &[Fingerprint], window: Duration) -> Result<()> {
    let millis = window.as_millis().to_string();
    let tail = format!("\r\n$1\r\n1\r\n$2\r\nNX\r\n$2\r\nPX\r\n${}\r\n{millis}\r\n", millis.len());
    let mut commands = Vec::new();
    for key in keys {
        commands.extend_from_slice(b"*6\r\n$3\r\nSET\r\n$12\r\n");
        commands.extend_from_slice(key.as_bytes());
        commands.extend_from_slice(tail.as_bytes());
    }
    server.write_all(&commands).await?;
    let wanted = b"+OK\r\n".repeat(keys.len());
    let mut answers = vec![0; wanted.len()];
    server.read_exact(&mut answers).await?;
    ensure!(answers == wanted, "a new key was not set");
    Ok(())
}
