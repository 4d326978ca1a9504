//! One connection to one server, shared by all callers and pipelined.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use redis::aio::MultiplexedConnection;
use redis::io::tcp::TcpSettings;
use redis::{
    AsyncConnectionConfig, Client, Cmd, ConnectionAddr, FromRedisValue, IntoConnectionInfo, Pipeline,
    RedisConnectionInfo, RedisError, RedisResult, Script, TlsCertificates,
};

use tokio::sync::{Mutex, MutexGuard, Semaphore, SemaphorePermit};

use super::CALL_MAX;
use super::url::Node;
use crate::dedup::StoreError;

/// About 4,000 identities. Further work waits in the proxy, where it delays no heartbeat, and is
/// not done by a busy server after its caller has given up.
const LISTED_BYTES_IN_FLIGHT: usize = 64 << 10;
const ROOM_AWAITED_FOR: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub struct Link(Arc<Connected>);

struct Connected {
    node: Node,
    connection: MultiplexedConnection,
    broken: AtomicBool,
    room: Semaphore,
    learning: Mutex<()>,
}

#[derive(Clone, Debug)]
pub struct Fault {
    pub kind: FaultKind,
    pub text: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FaultKind {
    Fenced,
    /// The server has reached its `maxmemory`.
    Full,
    /// Trying again will not help.
    Unfit,
    Other,
}

impl Fault {
    pub fn other(text: impl Into<String>) -> Self {
        Self { kind: FaultKind::Other, text: text.into() }
    }

    pub fn unfit(text: impl Into<String>) -> Self {
        Self { kind: FaultKind::Unfit, text: text.into() }
    }

    fn of(node: &Node, error: &RedisError) -> Self {
        let kind = match error.code() {
            Some("FENCED") => FaultKind::Fenced,
            Some("OOM") => FaultKind::Full,
            Some("NOAUTH" | "WRONGPASS" | "NOPERM") => FaultKind::Unfit,
            _ if error.kind() == redis::ErrorKind::AuthenticationFailed => FaultKind::Unfit,
            _ => FaultKind::Other,
        };
        Self { kind, text: format!("{node}: {}", error.to_string().replace(char::is_control, " ")) }
    }
}

impl From<Fault> for StoreError {
    fn from(fault: Fault) -> Self {
        Self(fault.text.into())
    }
}

impl Link {
    /// `tls` holds the CA's certificates, or none for the system's.
    pub async fn connect(
        node: &Node,
        login: RedisConnectionInfo,
        tls: Option<&Option<Vec<u8>>>,
    ) -> Result<Self, Fault> {
        let (host, port) = (node.host.clone(), node.port);
        let connecting = async {
            let address = match tls {
                Some(_) => ConnectionAddr::TcpTls { host, port, insecure: false, tls_params: None },
                None => ConnectionAddr::Tcp(host, port),
            };
            let info = address.into_connection_info()?.set_redis_settings(login);
            let info = info.set_tcp_settings(TcpSettings::default().set_nodelay(true));
            let client = match tls {
                Some(ca) => {
                    Client::build_with_tls(info, TlsCertificates { client_tls: None, root_cert: ca.clone() })?
                }
                None => Client::open(info)?,
            };
            // Each call has a deadline of its own, which also covers the wait for room in the queue.
            let config = AsyncConnectionConfig::new()
                .set_connection_timeout(Some(CALL_MAX))
                .set_response_timeout(None);
            client.get_multiplexed_async_connection_with_config(&config).await
        };
        let connection = connecting.await.map_err(|error| Fault::of(node, &error))?;
        Ok(Self(Arc::new(Connected {
            node: node.clone(),
            connection,
            broken: false.into(),
            room: Semaphore::new(LISTED_BYTES_IN_FLIGHT),
            learning: Mutex::new(()),
        })))
    }

    pub fn node(&self) -> &Node {
        &self.0.node
    }

    /// Whether it should be replaced. A name that now stands for another server is then looked up again.
    pub fn is_broken(&self) -> bool {
        self.0.broken.load(Relaxed)
    }

    pub fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// What is read from the log goes one call at a time, so that a claim waits behind no more than that.
    /// Claims that time out open backfills, and so make more to read.
    pub async fn turn_to_learn(&self) -> MutexGuard<'_, ()> {
        self.0.learning.lock().await
    }

    /// To be held while a script works through a list of this size.
    pub async fn room_for(&self, bytes: usize) -> Result<SemaphorePermit<'_>, Fault> {
        let room = self.0.room.acquire_many(bytes.min(LISTED_BYTES_IN_FLIGHT) as u32);
        match tokio::time::timeout(ROOM_AWAITED_FOR, room).await {
            Ok(Ok(room)) if !self.is_broken() => Ok(room),
            _ => Err(Fault::other(format!("{}: the server does not keep up", self.node()))),
        }
    }

    pub async fn query<T: FromRedisValue>(&self, command: &Cmd) -> Result<T, Fault> {
        self.bounded(command.query_async(&mut self.0.connection.clone())).await
    }

    pub async fn pipeline<T: FromRedisValue>(&self, commands: &Pipeline) -> Result<T, Fault> {
        self.bounded(commands.query_async(&mut self.0.connection.clone())).await
    }

    pub async fn run<T: FromRedisValue>(
        &self,
        script: &Script,
        keys: &[String],
        arguments: &[&[u8]],
    ) -> Result<T, Fault> {
        let mut call = script.key(keys);
        arguments.iter().for_each(|argument| _ = call.arg(argument));
        self.bounded(call.invoke_async(&mut self.0.connection.clone())).await
    }

    /// The value of each field in these sections of INFO.
    pub async fn info(&self, sections: &[&str]) -> Result<redis::InfoDict, Fault> {
        self.query(redis::cmd("INFO").arg(sections)).await
    }

    async fn bounded<T>(&self, call: impl Future<Output = RedisResult<T>>) -> Result<T, Fault> {
        let (fault, broken) = match tokio::time::timeout(CALL_MAX, call).await {
            Ok(Ok(value)) => return Ok(value),
            Ok(Err(error)) => {
                let broken = error.is_io_error() || error.is_unrecoverable_error();
                (Fault::of(self.node(), &error), broken || error.code() == Some("READONLY"))
            }
            Err(_) => (Fault::other(format!("{}: no answer in {CALL_MAX:?}", self.node())), true),
        };
        self.0.broken.fetch_or(broken, Relaxed);
        Err(fault)
    }
}
