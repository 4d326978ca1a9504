//! Several proxies with one shared store. The first four modules need no Kafka.

mod comparison;
mod contract;
mod failures;
mod format;

mod fleet;
mod outage;
mod pauses;
mod settings;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use kdedup::dedup::floor::{Marking, Place};
use kdedup::dedup::{
    Catalog as _, Changed, Claim, ClaimState, Edited, InTransaction, Position, Probe, Settlement, StoreError,
    Time, Twin, Unclaimed, Window, WindowId, Windows as _,
};
use kdedup::report::Report;
use kdedup::rules::{Fingerprint, Identified, Rule, Rules};
use kdedup::store::valkey::{Applicant, OnOutage, ValkeySettings};
use kdedup::store::{Clock, Store, StoreSettings};

use crate::support::process::scratch;
use crate::support::{PATIENCE, unique};

const WINDOW: Duration = Duration::from_secs(3600);
const ALL_CHANGED: Changed = Changed { producer: true, ledgers: Edited::All };
const STRICT: Probe = Probe::Strict;
const REMEMBER: Settlement = Settlement::Remember { replicated: true, end_offset: None };

fn rules(topics: &str) -> Rules {
    Rules::new(vec![Rule { topics: vec![topics.parse().unwrap()], window: WINDOW, ..Rule::default() }])
}

async fn embedded() -> Store {
    let settings = StoreSettings {
        dir: scratch("state"),
        memory: 1 << 28,
        disk: None,
        ledgers: 1000,
        producer_idle: WINDOW,
    };
    Store::open(&settings, rules("*"), Clock::start(), Arc::new(Report::new())).await.unwrap()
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
    Store::join(&settings, applicant, Clock::start()).await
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

    /// With its backfill finished at offset 100 of partition 0.
    async fn warm(store: &Store, topic: &str) -> Self {
        let desk = Self::open(store, topic).await;
        desk.finish_backfill(100).await;
        desk
    }

    /// The same window at another replica, once that has heard of all that this one has.
    async fn at(&self, store: &Store) -> Self {
        let (other, own) = (Self { store: store.clone(), ..self.clone() }, self.info().await.unwrap());
        eventually("the window", async || other.info().await.filter(|info| info.backfill == own.backfill))
            .await;
        other
    }

    fn after(&self, span: Duration) -> Self {
        Self { now: self.now + span, ..self.clone() }
    }

    async fn info(&self) -> Option<Window> {
        self.store.windows().await.ok()?.into_iter().find(|info| info.id == self.window)
    }

    fn positions(&self, offset: i64) -> BTreeMap<i32, Position> {
        [(0, Position { offset, at: self.now })].into()
    }

    async fn finish_backfill(&self, offset: i64) {
        assert!(self.store.take_turn(self.window).await.unwrap());
        self.store.finish_backfill(self.window, self.positions(offset)).await.unwrap();
    }

    fn new_claim(&self) -> Claim {
        Claim {
            id: self.store.unique(),
            window: self.window,
            partition: 0,
            owner: None,
            transaction: InTransaction::No,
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

    /// Tombstones of these keys under the `key` identity, sent without a claim.
    async fn delete(&self, keys: &[Fingerprint]) -> Result<(), StoreError> {
        let markings = keys.iter().map(|&key| Marking::unplaced(Identified::key_of(key), self.now)).collect();
        self.store
            .note_unclaimed(&self.topic, &Unclaimed { markings, ..Unclaimed::default() }, self.now)
            .await
    }

    /// A batch of this key without a claim, to a topic that has no window yet.
    async fn pass_first(&self, topic: &str, key: Fingerprint) {
        let markings = vec![Marking::unplaced(Identified::key_of(key), self.now)];
        let (topic_id, identities) = (Some([1; 16]), vec![key]);
        let batch = Unclaimed { topic_id, partition: 0, markings, identities, goes_anyway: true };
        self.store.note_unclaimed(topic, &batch, self.now).await.unwrap();
    }

    /// Whether a replay of the key would be known for one, without being dropped.
    async fn has_unproven(&self, key: Fingerprint) -> bool {
        let now = self.store.clock().now();
        let findings = self.store.claim(&self.new_claim(), &[key], Probe::Look, now).await.unwrap();
        matches!(findings.twins[..], [(0, Twin::Written { replicated: false, .. })])
    }

    /// Such tombstones, as the log has them at this offset.
    async fn learn_deletes(&self, keys: &[Fingerprint], offset: i64) {
        let place = Place { partition: Some(0), offset, date: self.now };
        let tombstone = |&key| Identified {
            identity: None,
            key: Some(Identified::key_of(key)),
            tombstone: true,
            fault: None,
        };
        let markings = keys.iter().filter_map(|key| Marking::placed(&tombstone(key), place, true, self.now));
        self.store.mark(self.window, &markings.collect::<Vec<_>>(), self.now).await.unwrap();
    }

    /// What a batch of these keys would find. It leaves no trace.
    async fn twins(&self, keys: &[Fingerprint]) -> Vec<(u32, Twin)> {
        let claim = self.new_claim();
        let twins = self.claim(&claim, keys, STRICT).await;
        self.settle(&claim, Settlement::Release).await;
        twins
    }

    /// The positions of those keys that would be dropped under the `key` identity.
    async fn written(&self, keys: &[Fingerprint]) -> Vec<u32> {
        let findings = self.store.claim(&self.new_claim(), keys, Probe::Look, self.now).await.unwrap();
        let records: Vec<_> = keys.iter().map(|&key| (Identified::key_of(key), key)).collect();
        let states = self.store.key_states(self.window, &records, self.now).await.unwrap();
        let drops = |&(position, twin): &(u32, Twin)| {
            let Twin::Written { date, replicated: true } = twin else { return false };
            let (identity, key) = (keys[position as usize], &states[position as usize]);
            let above_floor = key.check_order(identity, date).and(key.check_dates(identity, date, true));
            date >= findings.coverage.floor && key.holders.is_empty() && above_floor.is_ok()
        };
        findings.twins.iter().filter(|twin| drops(twin)).map(|twin| twin.0).collect()
    }

    async fn has_suspect_backfill(&self) -> bool {
        self.info()
            .await
            .and_then(|window| window.backfill)
            .is_some_and(|backfill| backfill.suspect && !backfill.cold)
    }
}
