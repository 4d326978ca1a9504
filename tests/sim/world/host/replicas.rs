//! Several processes on one shared store.
//!
//! The Valkey store's logic is in scripts that run on the server, so it cannot run here. This is a
//! model of what that store promises the decisions, with a `Memory` in the server's place:
//!
//! - any call may fail, having taken effect or not, and replicas' calls interleave freely;
//! - after a failover or a flush every call fails for a while. Then windows and claims are in some
//!   earlier state, all producers are unknown, and older entries drop no keyed record until the log is read;
//! - a replica that has been cut off for a while passes records unseen, and raises their floors on its
//!   return. The others drop no keyed record meanwhile. Its idempotent producers go on by its stopgap.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use kdedup::dedup::floor::{KeyState, Marking};
use kdedup::dedup::trail::OwnWrite;
use kdedup::dedup::{
    Backfill, Catalog, Changed, Claim, ClaimId, ClaimState, Coverage, Edited, Ends, Findings, Forgotten,
    Known, Probe, ProducerState, Producers, RuleHistory, Serial, Settlement, Stopgap, StoreError, Time,
    TopicId, TopicPartition, Unclaimed, Unsure, WindowId, Windows,
};
use kdedup::proxy::exchange::Shared;
use kdedup::report::Report;
use kdedup::rules::{Fingerprint, Rule};
use kdedup::store::format::directory::Fact;
use kdedup::store::format::frames;
use kdedup::store::memory::replay::{Replayed, Verdict};
use kdedup::store::memory::{Memory, MemoryLimits};
use parking_lot::Mutex;

use super::disk::{Disk, JournalFile};
use super::interleaved::Interleaved;
use super::reader::Reader;
use super::{Host, at_once, evict_producer, limits, next_forget};
use crate::world::client::Scene;
use crate::world::faults::STALL_MS_MAX;

const REPLICAS: usize = 3;
const QUARANTINE: Duration = Duration::from_secs(3);
const LIMITS: MemoryLimits =
    MemoryLimits { window_bytes: 1 << 18, ledgers: 1000, producer_idle: Duration::from_secs(9999) };

pub struct Replicas {
    report: Arc<Report>,
    server: Arc<Mutex<Server>>,
    replicas: [Arc<Shared<Interleaved<Link>>>; REPLICAS],
    down_until: [Time; REPLICAS],
    awake_at: [Time; REPLICAS],
    /// All that the server has been told, of which a failover keeps the start.
    stream: Arc<Mutex<Disk>>,
    /// The entries and marks that have survived earlier failovers. A stream's snapshot lacks them.
    survivors: Vec<u8>,
    forgotten: BTreeMap<String, Forgotten>,
    reader: Option<Reader>,
}

struct Server {
    memory: Arc<Memory>,
    now: Time,
    /// Set from a failover or a flush until the replicas use the store again.
    quarantined_until: Option<Time>,
    cut_off_until: [Time; REPLICAS],
    /// Until then a replica that is cut off passes nothing unseen.
    vouched_until: [Time; REPLICAS],
    /// What each replica has to make up for, by topic.
    missed: Vec<(usize, String, Unclaimed)>,
    /// When a replica last used its stopgap.
    unseen_until: Time,
    /// What each has yet to add to the trails.
    unsent: Vec<(usize, WindowId, OwnWrite)>,
    /// Whether the catalog says that the topics have had a tombstone.
    has_floors: bool,
    /// One call in so many fails.
    failure_odds: Option<u32>,
    has_failed: bool,
    has_refused: bool,
    rng: fastrand::Rng,
}

/// One replica's way to the server.
pub struct Link {
    server: Arc<Mutex<Server>>,
    replica: usize,
    refuses_when_away: bool,
    stopgap: Stopgap,
}

#[derive(Clone, Copy, Debug)]
enum Trouble {
    Kill,
    Pause,
    CutOff,
    FailCalls,
    Failover,
    Flush,
    EvictProducer,
}

const TROUBLES: [Trouble; 8] = [
    Trouble::Kill,
    Trouble::Pause,
    Trouble::Pause,
    Trouble::CutOff,
    Trouble::FailCalls,
    Trouble::Failover,
    Trouble::Flush,
    Trouble::EvictProducer,
];

impl Host for Replicas {
    type Store = Interleaved<Link>;
    const REPLICAS: usize = REPLICAS;

    fn start(report: Arc<Report>, scene: &mut Scene) -> Self {
        let seeds = (scene.chance.bits(), scene.chance.bits());
        let server = Arc::new(Mutex::new(Server {
            memory: Arc::new(Memory::new(LIMITS, seeds, BTreeMap::new(), report.clone())),
            now: scene.now,
            quarantined_until: None,
            cut_off_until: Default::default(),
            vouched_until: [scene.now + QUARANTINE; REPLICAS],
            missed: Vec::new(),
            unseen_until: Time(0),
            unsent: Vec::new(),
            has_floors: scene.chance.one_in(2),
            failure_odds: None,
            has_failed: false,
            has_refused: false,
            rng: fastrand::Rng::with_seed(scene.chance.bits()),
        }));
        let refuses_when_away = scene.chance.one_in(4);
        let replicas = std::array::from_fn(|replica| {
            let inner = Arc::new(Link {
                server: server.clone(),
                replica,
                refuses_when_away,
                stopgap: Stopgap::default(),
            });
            Arc::new(Shared::new(Interleaved { inner, yields: true }, report.clone(), limits(scene)))
        });
        let (down_until, awake_at, stream, survivors, forgotten) = Default::default();
        let mut host = Self {
            report,
            server,
            replicas,
            down_until,
            awake_at,
            stream,
            survivors,
            forgotten,
            reader: None,
        };
        host.reload(scene);
        host.serve(host.memory(), scene);
        host
    }

    fn replica(&self, replica: usize) -> Option<Arc<Shared<Self::Store>>> {
        (self.down_until[replica] <= self.server.lock().now).then(|| self.replicas[replica].clone())
    }

    fn inspect<T>(&self, look: impl FnOnce(&Memory) -> T) -> Option<T> {
        let serving = self.server.lock().quarantined_until.is_none();
        serving.then(|| look(&self.memory()))
    }

    fn awake_at(&self, replica: usize) -> Time {
        self.awake_at[replica]
    }

    fn upkeep(&mut self, scene: &mut Scene) {
        let mut server = self.server.lock();
        if std::mem::take(&mut server.has_failed) {
            scene.judge.store_failed.push(scene.now);
        }
        if std::mem::take(&mut server.has_refused) {
            scene.judge.store_refused.push(server.now);
        }
        server.now = scene.now;
        let ended = server.quarantined_until.take_if(|until| *until <= scene.now);
        drop(server);
        if let Some(until) = ended {
            scene.judge.topics.iter_mut().for_each(|topic| topic.lapses.push(until - QUARANTINE..scene.now));
            self.promote(scene);
        }
        if self.inspect(|_| ()).is_some() {
            self.beat(scene.now);
            if self.server.lock().vouched_until.iter().any(|&until| until <= scene.now) {
                scene.judge.replica_silent.push(scene.now);
            }
            self.reader.as_mut().unwrap().upkeep(scene, || ());
        }
    }

    fn is_reading(&self) -> bool {
        self.reader.as_ref().is_some_and(Reader::is_busy)
    }

    fn reload(&mut self, scene: &mut Scene) {
        let mut history = RuleHistory::clone(&self.memory().history());
        if history.advance(scene.plan.rules()) {
            self.memory().set_history(history, scene.now);
        }
    }

    fn forget(&mut self, topic: &str, ends: Option<Ends>, now: Time) -> bool {
        if self.inspect(|_| ()).is_none() {
            return false;
        }
        self.memory().forget(topic, next_forget(&mut self.forgotten, topic, ends, now));
        true
    }

    fn inject(&mut self, kind: usize, scene: &mut Scene) -> Option<usize> {
        let (chance, now) = (&mut scene.chance, scene.now);
        let (replica, span_max) = (chance.below(REPLICAS), chance.pick(&[500, STALL_MS_MAX]));
        let (until, mut server) = (now + chance.millis(span_max), self.server.lock());
        note!("{:?} of replica {replica} for {:?}", TROUBLES[kind], until.since(now));
        match TROUBLES[kind] {
            Trouble::Kill => {
                self.down_until[replica] = until;
                server.unsent.retain(|unsent| unsent.0 != replica);
                return Some(replica);
            }
            Trouble::Pause if self.awake_at[replica] > now => {}
            Trouble::Pause => self.awake_at[replica] = until,
            Trouble::CutOff => server.cut_off_until[replica] = until,
            Trouble::FailCalls => server.failure_odds = chance.pick(&[None, Some(5), Some(20)]),
            Trouble::Failover | Trouble::Flush if server.quarantined_until.is_some() => {}
            Trouble::Failover | Trouble::Flush => {
                server
                    .memory
                    .journal
                    .switch_to(Box::new(JournalFile { disk: Arc::default(), number: None }))
                    .unwrap();
                (server.quarantined_until, self.reader) = (Some(now + QUARANTINE), None);
                if matches!(TROUBLES[kind], Trouble::Flush) {
                    self.survivors.clear();
                }
                for stream in self.stream.lock().journals.values_mut() {
                    let lost = if matches!(TROUBLES[kind], Trouble::Flush) {
                        usize::MAX
                    } else {
                        chance.below(2000)
                    };
                    stream.truncate(stream.len().saturating_sub(lost));
                }
            }
            Trouble::EvictProducer => evict_producer(&server.memory, scene),
        }
        // A call that fails can leave a producer unknown too.
        scene.judge.ledgers_lost |= !matches!(TROUBLES[kind], Trouble::Pause);
        None
    }

    fn calm_down(&mut self) {
        self.server.lock().failure_odds = None;
    }

    fn settle_down(&mut self, scene: &mut Scene) {
        scene.now = scene.now + QUARANTINE;
        self.upkeep(scene);
    }
}

impl Replicas {
    fn memory(&self) -> Arc<Memory> {
        self.server.lock().memory.clone()
    }

    fn promote(&mut self, scene: &mut Scene) {
        note!("the store is back");
        let (old, now) = (self.memory(), scene.now);
        scene.judge.recoveries.push((now, true));
        scene.judge.ledgers_lost = true;
        let memory = Memory::new(
            LIMITS,
            (old.seed(), scene.chance.bits()),
            self.forgotten.clone(),
            self.report.clone(),
        );
        for stream in std::mem::take(&mut self.stream.lock().journals).values() {
            memory.replay(stream, &mut Replayed::default()).ok();
        }
        for (fact, keys) in
            frames::read::<Fact>(&[&frames::header()[..], &self.survivors].concat()).map(Result::unwrap)
        {
            memory.restore(&fact, &keys, now);
        }
        self.survivors.extend(memory.archive.take().by_span.into_values().flat_map(|(facts, _)| facts));
        memory.recover(Verdict { whole: false, dates_hold: true }, false, now);
        memory.set_history(RuleHistory::clone(&old.history()), now);
        // Evicting a producer is how a `Memory` learns that it may have lost some.
        let changed = Changed { producer: true, ledgers: Edited::All };
        at_once(memory.save(0, None, ProducerState::default(), changed, now)).unwrap();
        memory.evict_producer(0, now);
        self.serve(Arc::new(memory), scene);
    }

    /// Each replica that reaches the store makes up for what it has missed, and vouches anew.
    fn beat(&self, now: Time) {
        let Server { memory, cut_off_until, vouched_until, missed, unsent, .. } = &mut *self.server.lock();
        for replica in (0..REPLICAS).filter(|&replica| cut_off_until[replica] <= now) {
            for (_, topic, batch) in missed.extract_if(.., |missed| missed.0 == replica) {
                at_once(memory.note_unclaimed(&topic, &batch, now)).unwrap();
                memory.open_backfills(Backfill::after_positions(false, now), now);
            }
            for (_, window, write) in unsent.extract_if(.., |unsent| unsent.0 == replica) {
                memory.note_own(window, &write);
            }
            vouched_until[replica] = now + QUARANTINE;
        }
    }

    fn serve(&mut self, memory: Arc<Memory>, scene: &Scene) {
        let now = scene.now;
        self.reader = Some(Reader::new(memory.clone(), self.report.clone(), scene));
        self.server.lock().memory = memory.clone();
        let number = Some(self.stream.lock().create_journal());
        memory.journal.switch_to(Box::new(JournalFile { disk: self.stream.clone(), number })).unwrap();
        memory.snapshot(now);
        memory.journal.resume(|| Ok(())).unwrap();
    }
}

impl Link {
    fn memory(&self) -> Arc<Memory> {
        self.server.lock().memory.clone()
    }

    /// The request and its answer can each be lost.
    fn travel(&self) -> Result<(), StoreError> {
        let server = &mut *self.server.lock();
        let away = server.quarantined_until.is_some() || server.now < server.cut_off_until[self.replica];
        if away || server.failure_odds.is_some_and(|odds| server.rng.u32(..2 * odds) == 0) {
            note!("a call of replica {} fails", self.replica);
            server.has_failed = true;
            return Err(StoreError("the store is away".into()));
        }
        Ok(())
    }

    async fn call<T>(
        &self,
        call: impl AsyncFnOnce(&Memory) -> Result<T, StoreError>,
    ) -> Result<T, StoreError> {
        self.travel()?;
        let value = call(&self.memory()).await.inspect_err(|error| {
            note!("the store refuses a call: {error}");
            self.server.lock().has_refused = true;
        })?;
        self.travel().map(|()| value)
    }
}

macro_rules! over_the_link {
    ($($method:ident($($argument:ident: $kind:ty),*) -> $value:ty;)*) => {$(
        async fn $method(&self, $($argument: $kind),*) -> Result<$value, StoreError> {
            self.call(async |memory| memory.$method($($argument),*).await).await
        }
    )*};
}

impl Catalog for Link {
    fn seed(&self) -> u64 {
        self.memory().seed()
    }

    fn unique(&self) -> u64 {
        self.memory().unique()
    }

    fn history(&self) -> Arc<RuleHistory> {
        self.memory().history()
    }

    fn refuses_when_away(&self) -> bool {
        self.refuses_when_away
    }

    fn stopgap(&self) -> Option<&Stopgap> {
        Some(&self.stopgap)
    }

    fn may_use_stopgap(&self, _: &str) -> bool {
        let server = &mut *self.server.lock();
        let is_silent = server.vouched_until[self.replica] <= server.now;
        server.unseen_until = if is_silent { server.now } else { server.unseen_until };
        is_silent
    }

    fn is_braked(&self, _: &str) -> bool {
        false
    }

    fn is_recovering(&self, _: &str, _: Time) -> bool {
        false
    }

    fn current_window(&self, topic: &str, rule: &Rule, now: Time) -> Option<(WindowId, TopicId)> {
        self.memory().current_window(topic, rule, now)
    }

    fn log_end(&self, topic: &str, partition: i32) -> Option<i64> {
        self.memory().log_end(topic, partition)
    }

    fn flush(&self) -> Result<(), StoreError> {
        Ok(())
    }

    async fn bind_cluster(&self, _: &str) -> Result<(), StoreError> {
        Ok(())
    }

    over_the_link! {
        window(topic: &str, id: TopicId, rule: &Rule, now: Time) -> WindowId;
    }
}

impl Producers for Link {
    async fn load(
        &self,
        id: i64,
        at: Option<&TopicPartition>,
        now: Time,
    ) -> Result<ProducerState, StoreError> {
        let state = self.call(async |memory| memory.load(id, at, now).await).await?;
        Ok(ProducerState { unseen_until: self.server.lock().unseen_until, ..state })
    }

    async fn save(
        &self,
        id: i64,
        at: Option<&TopicPartition>,
        state: ProducerState,
        changed: Changed,
        now: Time,
    ) -> Result<bool, StoreError> {
        self.call(async |memory| {
            let same_generation = memory.load(id, None, now).await?.lost_until == state.lost_until;
            Ok(same_generation && memory.save(id, at, state, changed, now).await?)
        })
        .await
    }
}

impl Windows for Link {
    over_the_link! {
        hold_keys(claim: &Claim, keys: &[Fingerprint], now: Time) -> ();
        claim_state(claim: ClaimId) -> Option<ClaimState>;
        settle(claim: ClaimId, settlement: Settlement, now: Time) -> ();
        finish(transaction: Serial, settlement: Settlement, now: Time) -> ();
        learn(window: WindowId, identities: &[(Fingerprint, Time)], replicated: bool, now: Time) -> Vec<Known>;
        extend(window: WindowId, identities: &[Fingerprint], now: Time) -> ();
        key_states(window: WindowId, records: &[(Fingerprint, Fingerprint)], now: Time) -> Vec<KeyState>;
        mark(window: WindowId, markings: &[Marking], now: Time) -> ();
    }

    fn is_open(&self, window: WindowId) -> bool {
        self.memory().is_open(window)
    }

    fn note_own(&self, window: WindowId, write: &OwnWrite) {
        self.server.lock().unsent.push((self.replica, window, *write));
    }

    fn may_have_floors(&self, _: WindowId) -> bool {
        true
    }

    async fn claim(
        &self,
        claim: &Claim,
        keys: &[Fingerprint],
        probe: Probe,
        now: Time,
    ) -> Result<Findings, StoreError> {
        let mut findings = self.call(async |memory| memory.claim(claim, keys, probe, now).await).await?;
        let server = self.server.lock();
        let window = || server.memory.windows().into_iter().find(|window| window.id == claim.window);
        if server.vouched_until.iter().any(|&until| until <= server.now)
            && window().is_some_and(|window| server.has_floors || window.rule.values_can_set_keys_back())
        {
            findings.coverage = Coverage { lacks: Some(Unsure::StoreAway), ..Coverage::NONE };
        }
        Ok(findings)
    }

    async fn note_unclaimed(&self, topic: &str, batch: &Unclaimed, now: Time) -> Result<(), StoreError> {
        let Err(error) = self.call(async |memory| memory.note_unclaimed(topic, batch, now).await).await
        else {
            return Ok(());
        };
        let (history, mut server) = (self.history(), self.server.lock());
        let others_refrain = history
            .rules()
            .find(topic)
            .is_some_and(|rule| server.has_floors || rule.values_can_set_keys_back())
            && server.vouched_until[self.replica] <= server.now;
        if !(batch.goes_anyway || others_refrain) {
            return Err(error);
        }
        server.missed.push((self.replica, topic.to_owned(), batch.clone()));
        Ok(())
    }
}
