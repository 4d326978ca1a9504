//! The store that replicas share, on Valkey or Redis. docs/scaling.md gives the protocol.

mod beat;
mod catalog;
mod claims;
mod floors;
mod keys;
mod leases;
mod link;
mod missed;
mod orphans;
mod producers;
mod roster;
mod scripts;
mod session;
mod shards;
mod topology;
mod trails;
mod upkeep;
mod url;
mod windows;

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::{Duration, Instant};

use arc_swap::ArcSwap;
use dashmap::DashMap;
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio::task::JoinSet;

use self::catalog::Catalog;
use self::keys::{HOME, Keys};
use self::link::{Fault, FaultKind};
use self::session::View;
use self::topology::Topology;
pub use self::url::Url;
use super::format::valkey::{Parts, Replica, ReplicaId, digest};
use super::{Broker, Clock};
use crate::dedup::floor::{KeyState, Marking};
use crate::dedup::trail::OwnWrite;
use crate::dedup::{
    self, Changed, Claim, ClaimId, ClaimState, Findings, Known, Probe, ProducerState, Producers, RuleHistory,
    Serial, Settlement, Stopgap, StoreError, Time, TopicId, TopicPartition, Unclaimed, WindowId, Windows,
};
use crate::rules::{Action, Fingerprint, Rule, Rules};

/// How long a call may go unanswered.
const CALL_MAX: Duration = Duration::from_secs(2);
/// How long a replica may use the store after it last confirmed the primaries and the catalog.
const LEASE: Duration = Duration::from_secs(3);
/// Outlasts every lease. A group that may have lost writes is not used for this long.
const QUARANTINE: Duration = Duration::from_millis(3200);
/// How long the others reckon with a silent replica. From then on it is to them as a producer that bypasses them.
const ABSENCE_MAX: Duration = Duration::from_secs(310);
/// How long a replica that starts waits for the store.
const AWAITED_FOR: Duration = Duration::from_secs(15);

#[derive(Clone, PartialEq, Eq)]
pub struct ValkeySettings {
    pub url: Url,
    pub password: Option<String>,
    pub ca: Option<PathBuf>,
    /// Keeps one Kafka cluster's keys apart from another's. The cluster's id if absent.
    pub namespace: Option<String>,
    pub on_outage: OnOutage,
    /// Start although the running replicas have other rules.
    pub changes_rules: bool,
}

/// What happens to records while the shared store cannot be reached.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::IntoStaticStr, strum::VariantArray)]
#[strum(serialize_all = "snake_case")]
pub enum OnOutage {
    Forward,
    Refuse,
}

impl std::fmt::Debug for ValkeySettings {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("ValkeySettings").field("url", &self.url).finish_non_exhaustive()
    }
}

/// Who joins the store.
pub struct Applicant {
    pub namespace: String,
    /// No other running replica has it. A restarted one takes its predecessor's place by it.
    pub name: String,
    pub rules: Rules,
    pub producer_idle: Duration,
}

pub struct Valkey {
    id: ReplicaId,
    name: String,
    on_outage: OnOutage,
    changes_rules: bool,
    producer_idle: Duration,
    clock: Clock,
    topology: Topology,
    keys: Keys,
    /// Those in the settings, which may not be in force yet.
    rules: ArcSwap<Rules>,
    view: ArcSwap<View>,
    view_changed: Notify,
    pub(super) window_opened: Notify,
    /// Held while the catalog is read or written, so that the view only moves forward.
    amending: tokio::sync::Mutex<()>,
    joined: AtomicBool,
    probe_all: AtomicBool,
    reads_log: AtomicBool,
    unique: AtomicU64,
    own_claims: DashMap<ClaimId, Parts>,
    orphans: Mutex<orphans::Orphans>,
    local: DashMap<WindowId, windows::Local>,
    missed: Mutex<missed::Missed>,
    stopgap: Stopgap,
    trails: trails::Shared,
    fatal: watch::Sender<Option<String>>,
    tasks: Mutex<JoinSet<()>>,
}

fn random() -> u64 {
    getrandom::u64().expect("the system gives random numbers")
}

/// Tries until it works, proves unfit, or has had its time.
async fn persist<T, F: Future<Output = Result<T, Fault>>>(attempt: impl Fn() -> F) -> Result<T, Fault> {
    let deadline = Instant::now() + AWAITED_FOR;
    loop {
        match attempt().await {
            Err(fault) if fault.kind != FaultKind::Unfit && Instant::now() < deadline => {}
            outcome => return outcome,
        }
        tokio::time::sleep(beat::BEAT_EVERY).await;
    }
}

impl Valkey {
    /// Returns once the replica may decide. It works until `close`.
    pub async fn open(
        settings: &ValkeySettings,
        applicant: Applicant,
        clock: Clock,
    ) -> Result<Arc<Self>, StoreError> {
        let topology = persist(|| Topology::new(settings)).await?;
        let groups = persist(|| topology.confirm()).await?;
        let id = random();
        let this = Arc::new(Self {
            id,
            name: applicant.name,
            on_outage: settings.on_outage,
            changes_rules: settings.changes_rules,
            producer_idle: applicant.producer_idle,
            clock,
            keys: Keys::new(&applicant.namespace, topology.group_count()),
            topology,
            rules: ArcSwap::from_pointee(applicant.rules),
            view: ArcSwap::from_pointee(View::new(groups)),
            view_changed: Notify::new(),
            window_opened: Notify::new(),
            amending: tokio::sync::Mutex::default(),
            joined: false.into(),
            probe_all: true.into(),
            reads_log: true.into(),
            unique: orphans::first_unique(id).into(),
            own_claims: DashMap::new(),
            orphans: Mutex::default(),
            local: DashMap::new(),
            missed: Mutex::default(),
            stopgap: Stopgap::default(),
            trails: trails::Shared::default(),
            fatal: watch::Sender::new(None),
            tasks: Mutex::default(),
        });
        persist(|| this.try_to_join()).await?;
        let mut tasks = this.tasks.lock();
        tasks.spawn(this.clone().keep_beating());
        tasks.spawn(this.clone().keep_up());
        tasks.spawn(this.clone().keep_sending_news());
        drop(tasks);
        Ok(this)
    }

    async fn try_to_join(&self) -> Result<(), Fault> {
        self.beat().await?;
        let view = self.view.load();
        // Its own predecessor must go first, if only that keeps the old rules in force.
        let others =
            || view.catalog.head.replicas.values().filter(|other| other.wants != digest(&self.rules.load()));
        let awaits_itself = others().next().is_some() && others().all(|other| other.name == self.name);
        match self.joined.load(Relaxed) && view.passed == view.catalog.head.barrier && !awaits_itself {
            true => Ok(()),
            false => Err(Fault::other("the store keeps restarting, or another replica has this one's name")),
        }
    }

    /// What would keep this replica from starting, or else what to warn of. Changes nothing.
    pub async fn check(
        settings: &ValkeySettings,
        applicant: Option<Applicant>,
    ) -> Result<Option<String>, StoreError> {
        let topology = Topology::new(settings).await?;
        let groups = topology.confirm().await?;
        for group in topology::primaries(&groups) {
            topology::check_server(&groups[group]).await?;
        }
        let Some(Applicant { namespace, name, rules, .. }) = applicant else { return Ok(None) };
        let (keys, mut asking) = (Keys::new(&namespace, groups.len()), redis::pipe());
        asking.hgetall(keys.catalog()).hgetall(keys.beats()).cmd("TIME");
        let (fields, beats, (seconds, _)): (_, Vec<Vec<u8>>, (u64, u64)) =
            groups[HOME].pipeline(&asking).await?;
        let (catalog, beats) = (
            Catalog::read(fields, Time(seconds * 1000))?.unwrap_or_default(),
            roster::Beats::read(&beats.concat()),
        );
        match roster::admit(&catalog, &Replica { name, wants: digest(&rules) }, &beats, Time(seconds * 1000))
        {
            Err(fault) if settings.changes_rules => Ok(Some(fault.text)),
            Err(fault) => Err(fault.into()),
            Ok(()) => Ok(roster::disagreement(&catalog)),
        }
    }

    /// Proposes rules. They come into force once every replica has them, and brake this one at once.
    pub fn set_rules(&self, rules: Rules) {
        self.rules.store(Arc::new(rules));
    }

    /// Resolves, with the reason, if the replica must be restarted.
    pub async fn failed(&self) -> String {
        let mut fatal = self.fatal.subscribe();
        fatal.wait_for(Option::is_some).await.ok().and_then(|cause| cause.clone()).unwrap_or_default()
    }

    fn give_up(&self, cause: &str) {
        self.update_view(|view| {
            (view.fault, view.rules_until) = (Some(Fault::other(cause)), Some(Instant::now()))
        });
        self.fatal.send_replace(Some(cause.to_owned()));
    }

    /// Stops the heartbeat and the upkeep without a word to the store, as a crash would.
    pub async fn stop(&self) {
        let mut tasks = std::mem::take(&mut *self.tasks.lock());
        tasks.shutdown().await;
    }

    /// Makes up for what it can, and leaves. A store that is away strikes the replica off in time.
    pub async fn close(&self) {
        self.stop().await;
        let leaving = async {
            self.beat().await?;
            self.send_news().await.ok();
            self.save_trails(&self.view.load_full()).await.ok();
            self.amend(|catalog| Ok(catalog.head_mut().replicas.remove(&self.id))).await
        };
        if self.fatal.borrow().is_none()
            && let Err(fault) = leaving.await
        {
            tracing::warn!("cannot tell the shared store that this replica has stopped: {}", fault.text);
        }
    }

    pub fn brokers(&self) -> Vec<Broker> {
        self.view.load().catalog.head.brokers.clone()
    }

    pub async fn save_brokers(&self, brokers: Vec<Broker>) -> Result<(), Fault> {
        self.amend(|catalog| {
            catalog.head_mut().brokers.clone_from(&brokers);
            Ok(())
        })
        .await
    }
}

impl dedup::Catalog for Valkey {
    fn seed(&self) -> u64 {
        self.view.load().catalog.head.seed
    }

    fn unique(&self) -> u64 {
        self.unique.fetch_add(1, Relaxed)
    }

    fn history(&self) -> Arc<RuleHistory> {
        let view = self.view.load();
        match view.knows_the_rules() {
            true => view.catalog.head.history.clone(),
            false => view.doubted_history.clone(),
        }
    }

    fn refuses_when_away(&self) -> bool {
        self.on_outage == OnOutage::Refuse
    }

    fn stopgap(&self) -> Option<&Stopgap> {
        Some(&self.stopgap)
    }

    fn may_use_stopgap(&self, topic: &str) -> bool {
        self.go_unseen(topic)
    }

    fn is_braked(&self, topic: &str) -> bool {
        let action = |rules: &Rules| rules.find(topic).map_or(Action::Observe, |rule| rule.action);
        action(&self.rules.load()).does_less_than(action(self.view.load().catalog.head.history.rules()))
    }

    fn is_recovering(&self, _: &str, _: Time) -> bool {
        false
    }

    fn current_window(&self, topic: &str, rule: &Rule, now: Time) -> Option<(WindowId, TopicId)> {
        let view = self.view.load();
        let [window] = view.by_topic.get(topic)?.as_slice() else { return None };
        self.local.entry(window.id).or_default().used_at = now;
        window.rule.has_same_twins_as(rule).then_some((window.id, window.topic_id))
    }

    fn log_end(&self, topic: &str, partition: i32) -> Option<i64> {
        let view = self.view.load();
        let window = view.by_topic.get(topic)?.last()?;
        let written_to =
            self.local.get(&window.id).and_then(|local| local.written_to.get(&partition).copied());
        written_to.into_iter().chain(self.position(window, partition)).map(|known| known.offset).max()
    }

    async fn bind_cluster(&self, cluster_id: &str) -> Result<(), StoreError> {
        let known = self.view.load().catalog.head.cluster_id.clone();
        let bound = match known {
            Some(bound) => bound,
            None => {
                self.amend(|catalog| {
                    Ok(catalog.head_mut().cluster_id.get_or_insert_with(|| cluster_id.into()).clone())
                })
                .await?
            }
        };
        if bound == cluster_id {
            return Ok(());
        }
        let cause = format!(
            "the shared store's namespace belongs to the Kafka cluster {bound:?}, not to {cluster_id:?}. Give each \
             cluster its own state.valkey_namespace, or leave that out"
        );
        self.give_up(&cause);
        Err(StoreError(cause.into()))
    }

    fn flush(&self) -> Result<(), StoreError> {
        Ok(())
    }

    async fn window(&self, topic: &str, id: TopicId, rule: &Rule, now: Time) -> Result<WindowId, StoreError> {
        Ok(self.open_window(topic, id, rule, now).await?)
    }
}

impl Producers for Valkey {
    async fn load(
        &self,
        id: i64,
        partition: Option<&TopicPartition>,
        now: Time,
    ) -> Result<ProducerState, StoreError> {
        Ok(self.load_producer(id, partition, now).await?)
    }

    async fn save(
        &self,
        id: i64,
        partition: Option<&TopicPartition>,
        state: ProducerState,
        _: Changed,
        now: Time,
    ) -> Result<bool, StoreError> {
        Ok(self.save_producer(id, partition, state, now).await?)
    }
}

impl Windows for Valkey {
    async fn claim(
        &self,
        claim: &Claim,
        identities: &[Fingerprint],
        probe: Probe,
        now: Time,
    ) -> Result<Findings, StoreError> {
        Ok(self.hold(claim, identities, probe, now).await?)
    }

    async fn hold_keys(&self, claim: &Claim, keys: &[Fingerprint], now: Time) -> Result<(), StoreError> {
        Ok(self.hold_floors(claim, keys, now).await?)
    }

    async fn claim_state(&self, claim: ClaimId) -> Result<Option<ClaimState>, StoreError> {
        Ok(self.leased(&*self.session().await?, claim).await?.map(|claim| claim.state))
    }

    async fn settle(&self, claim: ClaimId, settlement: Settlement, now: Time) -> Result<(), StoreError> {
        Ok(self.settle_claim(claim, settlement, now).await?)
    }

    async fn finish(&self, transaction: Serial, settlement: Settlement, now: Time) -> Result<(), StoreError> {
        Ok(self.finish_transaction(transaction, settlement, now).await?)
    }

    async fn learn(
        &self,
        window: WindowId,
        identities: &[(Fingerprint, Time)],
        replicated: bool,
        now: Time,
    ) -> Result<Vec<Known>, StoreError> {
        let (view, mode) = (self.session().await?, if replicated { "replicated" } else { "unreplicated" });
        Ok(self.put_dated(&view, view.catalog.still_open(window)?, identities, mode.as_bytes(), now).await?)
    }

    async fn extend(
        &self,
        window: WindowId,
        identities: &[Fingerprint],
        now: Time,
    ) -> Result<(), StoreError> {
        let (view, dated) =
            (self.session().await?, Vec::from_iter(identities.iter().map(|&identity| (identity, now))));
        Ok(self.put_dated(&view, view.catalog.still_open(window)?, &dated, b"seen", now).await.map(drop)?)
    }

    fn is_open(&self, window: WindowId) -> bool {
        self.view.load().catalog.windows.contains_key(&window)
    }

    /// Another replica may have raised one just now.
    fn may_have_floors(&self, _: WindowId) -> bool {
        true
    }

    async fn key_states(
        &self,
        window: WindowId,
        records: &[(Fingerprint, Fingerprint)],
        now: Time,
    ) -> Result<Vec<KeyState>, StoreError> {
        Ok(self.read_keys(window, records, now).await?)
    }

    async fn mark(&self, window: WindowId, markings: &[Marking], now: Time) -> Result<(), StoreError> {
        let view = self.session().await?;
        let window = view.catalog.still_open(window)?;
        Ok(self.put_marks(&view, (&scripts::MARK, window), markings, now).await?)
    }

    async fn note_unclaimed(&self, topic: &str, batch: &Unclaimed, now: Time) -> Result<(), StoreError> {
        Ok(self.pass_unclaimed(topic, batch, now).await?)
    }

    fn note_own(&self, window: WindowId, write: &OwnWrite) {
        self.add_own(window, write);
    }
}
