//! The log reader's connections to the brokers.

use std::collections::HashMap;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use kafka_protocol::protocol::Request;
use parking_lot::Mutex;
use tokio::time::{Instant, timeout};

use super::joined;
use crate::cluster::{Address, Client, ClusterError, Dialer};

/// Far below the ten minutes after which a broker hangs up.
pub const IDLE_MAX: Duration = Duration::from_secs(60);
/// A call in haste waits this long, and twice as long as that broker's answers have lately taken.
const HASTE: Duration = Duration::from_millis(500);

/// `None` stands for any broker.
type Broker = Option<Address>;
/// With the time of its last use.
type IdleClient = (Client, Instant);

pub struct Connections {
    pub dialer: Arc<Dialer>,
    idle: Mutex<HashMap<Broker, Vec<IdleClient>>>,
    paces: Mutex<HashMap<Broker, Pace>>,
}

/// Of the calls that are made in haste.
#[derive(Default)]
struct Pace {
    took: Duration,
    is_awaited: bool,
}

impl Connections {
    pub fn new(dialer: Arc<Dialer>) -> Self {
        Self { dialer, idle: Mutex::default(), paces: Mutex::default() }
    }

    pub async fn call<R: Request>(
        &self,
        broker: Broker,
        versions: RangeInclusive<i16>,
        request: &R,
        timeout: Duration,
    ) -> Result<R::Response, ClusterError> {
        let mut pooled = self.take_idle(&broker);
        loop {
            let reused = pooled.is_some();
            let mut client = match (pooled.take(), &broker) {
                (Some(client), _) => client,
                (None, Some(address)) => self.dialer.connect(address).await?,
                (None, None) => self.dialer.bootstrap().await?,
            };
            client.timeout = timeout;
            match client.call(versions.clone(), request).await {
                Ok(response) => {
                    self.idle.lock().entry(broker).or_default().push((client, Instant::now()));
                    return Ok(response);
                }
                // The broker may have restarted since this connection was last used.
                Err(ClusterError::Lost { .. }) if reused => {}
                Err(error) => return Err(error),
            }
        }
    }

    /// For a caller whom one silent broker must not hold up. A late call goes on by itself, so that it leaves
    /// a connection and a pace behind, and until it ends that broker is not asked again.
    pub async fn call_in_haste<R: Request<Response: Send> + Send + Sync + 'static>(
        self: &Arc<Self>,
        broker: Broker,
        versions: RangeInclusive<i16>,
        request: R,
        limit: Duration,
    ) -> Result<R::Response, ClusterError> {
        let address = broker.clone().unwrap_or_else(|| Address::new("any broker", 0));
        let (patience, was_awaited) = {
            let mut paces = self.paces.lock();
            let pace = paces.entry(broker.clone()).or_default();
            (HASTE + 2 * pace.took, std::mem::replace(&mut pace.is_awaited, true))
        };
        let late = ClusterError::TimedOut { address, waited: patience };
        if was_awaited {
            return Err(late);
        }
        let (this, began) = (self.clone(), Instant::now());
        let calling = tokio::spawn(async move {
            let outcome = this.call(broker.clone(), versions, &request, limit).await;
            let mut paces = this.paces.lock();
            let pace = paces.entry(broker).or_default();
            let took = if outcome.is_ok() { began.elapsed() } else { Duration::ZERO };
            *pace = Pace { took: took.max(pace.took * 3 / 4), is_awaited: false };
            outcome
        });
        timeout(patience, joined(calling)).await.unwrap_or(Err(late))
    }

    fn take_idle(&self, broker: &Broker) -> Option<Client> {
        let mut idle = self.idle.lock();
        idle.retain(|_, clients| {
            clients.retain(|(_, since)| since.elapsed() < IDLE_MAX);
            !clients.is_empty()
        });
        idle.get_mut(broker)?.pop().map(|(client, _)| client)
    }
}
