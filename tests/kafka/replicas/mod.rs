//! Several proxies with one shared store. The first three modules need no Kafka.

mod contract;
mod failures;
mod format;

mod fleet;
mod settings;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use kdedup::dedup::{
    Claim, ClaimState, Position, Probe, Settlement, Store as _, StoreError, Time, Twin, WindowId, WindowInfo,
};
use kdedup::report::Report;
use kdedup::rules::{Fingerprint, Rule, Rules};
use kdedup::store::valkey::{Applicant, OnOutage, ValkeySettings};
use kdedup::store::{Clock, Store};

use crate::support::{PATIENCE, unique};

const WINDOW: Duration = Duration::from_secs(3600);
const STRICT: Probe = Probe::Strict { extend: false };
const REMEMBER: Settlement = Settlement::Remember { replicated: true, end_offset: None };

fn rules(topics: &str) -> Rules {
    Rules::new(vec![Rule { topics: vec![topics.parse().unwrap()], window: WINDOW, ..Rule::default() }])
}

async fn try_join(url: &str, rules: Rules) -> Result<Store, StoreError> {
    let settings = ValkeySettings {
        url: url.parse().unwrap(),
        password: None,
        ca: None,
        namespace: None,
        on_outage: OnOutage::Forward,
        changes_rules: false,
    };
    let applicant =
        Applicant { namespace: "test".into(), name: unique("replica"), rules, producer_idle: WINDOW };
    Store::join(&settings, applicant, Clock::start(), Arc::new(Report::new())).await
}

async fn join(url: &str) -> Store {
    try_join(url, rules("*")).await.unwrap()
}

fn keys(numbers: impl IntoIterator<Item = u32>) -> Vec<Fingerprint> {
    numbers.into_iter().map(|number| Fingerprint::of(&number.to_le_bytes(), 0)).collect()
}

async fn eventually<T>(what: &str, mut attempt: impl AsyncFnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + PATIENCE;
    loop {
        if let Some(value) = attempt().await {
            return value;
        }
        assert!(Instant::now() < deadline, "gave up waiting for {what}");
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}

/// One topic's window, as one replica uses it.
#[derive(Clone)]
struct Desk {
    store: Store,
    topic: String,
    window: WindowId,
    /// The time that calls are given. The embedded store keeps dates to 10 ms.
    now: Time,
}

impl Desk {
    async fn open(store: &Store, topic: &str) -> Self {
        let (rule, now) = (store.history().rules().find(topic).unwrap().clone(), store.clock().now());
        let window = store.window(topic, [1; 16], &rule, now).await.unwrap();
        Self { store: store.clone(), topic: topic.into(), window, now: Time(now.0 / 10 * 10) }
    }

    /// With its gap closed at offset 100 of partition 0.
    async fn warm(store: &Store, topic: &str) -> Self {
        let desk = Self::open(store, topic).await;
        desk.close_gap(100).await;
        desk
    }

    /// The same window at another replica, once that has heard of all that this one has.
    async fn at(&self, store: &Store) -> Self {
        let (other, own) = (Self { store: store.clone(), ..self.clone() }, self.info().await.unwrap());
        eventually("the window", async || other.info().await.filter(|info| info.gap == own.gap)).await;
        other
    }

    fn after(&self, span: Duration) -> Self {
        Self { now: self.now + span, ..self.clone() }
    }

    async fn info(&self) -> Option<WindowInfo> {
        self.store.windows().await.ok()?.into_iter().find(|info| info.id == self.window)
    }

    fn positions(&self, offset: i64) -> BTreeMap<i32, Position> {
        [(0, Position { offset, at: self.now })].into()
    }

    async fn close_gap(&self, offset: i64) {
        assert!(self.store.take_turn(self.window).await.unwrap());
        self.store.close_gap(self.window, self.positions(offset)).await.unwrap();
    }

    fn new_claim(&self) -> Claim {
        Claim {
            id: self.store.unique(),
            window: self.window,
            partition: 0,
            owner: None,
            transaction: None,
            made_at: self.now,
            state: ClaimState::InFlight,
            expires_at: self.now + WINDOW,
        }
    }

    async fn claim(&self, claim: &Claim, keys: &[Fingerprint], probe: Probe) -> Vec<(u32, Twin)> {
        self.store.claim(claim, keys, probe, self.now).await.unwrap().twins
    }

    async fn settle(&self, claim: &Claim, settlement: Settlement) {
        self.store.settle(claim.id, settlement, self.now).await.unwrap();
    }

    async fn write(&self, keys: &[Fingerprint]) {
        let claim = self.new_claim();
        self.claim(&claim, keys, STRICT).await;
        self.settle(&claim, REMEMBER).await;
    }

    async fn bury(&self, keys: &[Fingerprint]) -> Result<(), StoreError> {
        self.store.bury(&self.topic, keys, None, self.now).await
    }

    /// What a batch of these keys would find. It leaves no trace.
    async fn twins(&self, keys: &[Fingerprint]) -> Vec<(u32, Twin)> {
        let claim = self.new_claim();
        let twins = self.claim(&claim, keys, STRICT).await;
        self.settle(&claim, Settlement::Release).await;
        twins
    }

    /// The positions of those keys that would be dropped.
    async fn written(&self, keys: &[Fingerprint]) -> Vec<u32> {
        let twins = self.twins(keys).await.into_iter();
        twins.filter(|(_, twin)| matches!(twin, Twin::Written { .. })).map(|(position, _)| position).collect()
    }
}
