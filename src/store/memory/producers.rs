//! Producers and their ledgers. A producer is only ever forgotten whole, with its trust.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::Memory;
use crate::dedup::{
    Attempted, Changed, Decision, Edited, Ledger, Ledgers, Mode, Producer, ProducerState,
    RETRY_EXPECTED_WITHIN, Settlement, Time, TopicPartition,
};
use crate::report::Limit;
use crate::store::RenumberedProducer;
use crate::store::format::directory::{Change, DecisionChange, LedgersChange};

/// A transactional producer that has been idle this long since its last transaction has most
/// likely gone: Flink takes a new one at every checkpoint.
const FINISHED_AFTER: Duration = Duration::from_secs(60);
/// Longer than clients retry a batch by default.
const QUIET_AFTER: Duration = Duration::from_secs(300);
/// Unacknowledged records weigh on the limit too: this many take about as much memory as a ledger.
const RECORDS_A_LEDGER: usize = 128;

#[derive(Default)]
pub struct Kept {
    producer: Producer,
    version: u64,
    ledgers: BTreeMap<TopicPartition, (Ledgers, u64)>,
    used_at: Time,
    /// Its latest change came from the coordinator, not from a batch.
    between_transactions: bool,
}

impl Memory {
    pub(super) fn load_producer(&self, id: i64, partition: Option<&TopicPartition>) -> ProducerState {
        let mut state = ProducerState { unsaved: !self.journal.is_saving(), ..ProducerState::default() };
        if let Some(kept) = self.producers.get(&id) {
            state.producer = kept.producer.clone();
            state.versions.0 = kept.version;
            if let Some((ledgers, version)) = partition.and_then(|partition| kept.ledgers.get(partition)) {
                (state.ledgers, state.versions.1) = (ledgers.clone(), *version);
            }
        }
        state.lost_until = Time(self.lost_until.load(Relaxed));
        state
    }

    pub(super) fn save_producer(
        &self,
        id: i64,
        partition: Option<&TopicPartition>,
        state: ProducerState,
        changed: Changed,
        at: Time,
    ) -> bool {
        let mut kept = match self.producers.entry(id) {
            dashmap::Entry::Vacant(_) if state.versions != (0, 0) => return false,
            entry => entry.or_default(),
        };
        let stored = partition.and_then(|partition| kept.ledgers.get(partition));
        if state.versions != (kept.version, stored.map_or(0, |(_, version)| *version)) {
            return false;
        }
        let change = LedgersChange::of(&state.ledgers, &changed.ledgers).filter(|_| stored.is_some());
        if kept.version == 0 || changed.producer {
            self.journal.append(&Change::Producer { id, producer: Cow::Borrowed(&state.producer), at }, &[]);
            kept.set_producer(state.producer, self.next_unique(), at);
        }
        if let Some(key) = partition {
            let partition = Cow::Borrowed(key);
            let change = match change {
                Some(change) => Change::LedgersChanged { id, partition, change, at },
                None => Change::Ledgers { id, partition, ledgers: Cow::Borrowed(&state.ledgers), at },
            };
            self.journal.append(&change, &[]);
            kept.set_ledgers(key, state.ledgers, self.next_unique(), at);
        }
        true
    }

    pub(super) fn replay_producer(&self, id: i64, producer: Producer, at: Time) {
        self.producers.entry(id).or_default().set_producer(producer, self.next_unique(), at);
    }

    /// A change whose producer or ledger is unknown precedes their turn in a snapshot.
    pub(super) fn replay_ledgers(
        &self,
        id: i64,
        partition: &TopicPartition,
        at: Time,
        change: impl FnOnce(Option<&Ledgers>) -> Option<Ledgers>,
    ) {
        let Some(mut kept) = self.producers.get_mut(&id) else { return };
        if let Some(ledgers) = change(kept.ledgers.get(partition).map(|(ledgers, _)| ledgers)) {
            kept.set_ledgers(partition, ledgers, self.next_unique(), at);
        }
    }

    pub(super) fn snapshot_producers(&self) {
        for id in self.producer_ids() {
            let Some(kept) = self.producers.get(&id) else { continue };
            let at = kept.used_at;
            let head = Change::Producer { id, producer: Cow::Borrowed(&kept.producer), at };
            self.journal.append(&head, &[]);
            for (partition, (ledgers, _)) in &kept.ledgers {
                let (partition, ledgers) = (Cow::Borrowed(partition), Cow::Borrowed(ledgers));
                self.journal.append(&Change::Ledgers { id, partition, ledgers, at }, &[]);
            }
            if kept.between_transactions {
                self.journal.append(&head, &[]);
            }
            drop(kept);
            // Keeps the buffer small. A failure shows when the snapshot is completed.
            self.journal.flush().ok();
        }
    }

    /// After a restart nobody awaits the answers to earlier attempts.
    pub(super) fn abandon_attempts(&self, now: Time) {
        for mut kept in self.producers.iter_mut() {
            let Kept { producer, ledgers, used_at, .. } = &mut *kept;
            producer.restored(now);
            *used_at = now.min(*used_at);
            for ledger in ledgers.values_mut().flat_map(|(ledgers, _)| &mut ledgers.by_epoch) {
                ledger.confirmed_at = ledger.confirmed_at.filter(|&at| at <= now);
                for attempts in ledger.decisions.iter_mut().filter_map(Decision::attempts_mut) {
                    attempts.abandon();
                    if attempts.state == Attempted::InDoubt {
                        producer.in_doubt_until = now + RETRY_EXPECTED_WITHIN;
                    }
                }
            }
        }
    }

    /// Forgets idle producers, and then others in the order of `Rank` down to the limit.
    pub fn expire_producers(&self, now: Time) {
        let rank = |id, kept: &Kept| Rank::of(id, kept, self.limits.producer_idle, now);
        let mut ranked: Vec<_> = (self.producers.iter())
            .map(|kept| (rank(*kept.key(), &kept), *kept.key(), kept.used_at, kept.weight()))
            .collect();
        let mut excess =
            ranked.iter().map(|(.., weight)| weight).sum::<usize>().saturating_sub(self.limits.ledgers);
        ranked.retain(|(rank, ..)| excess > 0 || *rank == Rank::Expired);
        ranked.sort_unstable();
        for (rank, id, used_at, weight) in ranked {
            if rank != Rank::Expired {
                if excess == 0 {
                    break;
                }
                self.report.limit_reached(Limit::Ledgers);
            }
            self.evict_producer(id, used_at);
            excess = excess.saturating_sub(weight);
        }
    }

    /// Does nothing if it has been used since `used_at`.
    pub fn evict_producer(&self, id: i64, used_at: Time) {
        let evicted = self.producers.remove_if(&id, |_, kept| {
            if kept.used_at > used_at {
                return false;
            }
            self.lost_until.fetch_max(kept.used_at.0, Relaxed);
            self.journal.append(&Change::ProducerGone(id), &[]);
            true
        });
        // Nothing will say how its transaction ends, and the claims would hold their keys until its timeout.
        if let Some((_, Kept { producer: Producer { transaction: Some(transaction), .. }, used_at, .. })) =
            evicted
        {
            self.finish_transaction(transaction.serial, Settlement::Doubt { expires_at: used_at }, used_at);
        }
    }

    pub(super) fn producer_ids(&self) -> Vec<i64> {
        let mut ids: Vec<_> = self.producers.iter().map(|kept| *kept.key()).collect();
        ids.sort_unstable();
        ids
    }

    /// The number of ledgers, and the producers that depend on theirs.
    pub(super) fn ledger_status(&self, now: Time) -> (u64, Vec<RenumberedProducer>) {
        let (mut count, mut renumbered) = (0, Vec::new());
        for kept in &self.producers {
            count += kept.ledgers.len() as u64;
            let ledgers = kept.ledgers.iter().map(|(partition, (ledgers, _))| (partition, ledgers));
            renumbered.extend(RenumberedProducer::of(
                *kept.key(),
                &kept.producer,
                ledgers,
                now.since(kept.used_at),
            ));
        }
        renumbered.sort_unstable_by_key(|producer| (producer.idle, producer.producer_id));
        (count, renumbered)
    }
}

impl Kept {
    fn set_producer(&mut self, producer: Producer, version: u64, at: Time) {
        if producer.epoch > self.producer.epoch {
            self.ledgers
                .retain(|_, (ledgers, _)| ledgers.by_epoch.iter().any(|old| old.epoch >= producer.epoch));
        }
        self.between_transactions = producer.transaction.is_some();
        (self.producer, self.version, self.used_at) = (producer, version, at.max(self.used_at));
    }

    fn set_ledgers(&mut self, partition: &TopicPartition, ledgers: Ledgers, version: u64, at: Time) {
        match self.ledgers.get_mut(partition) {
            Some(stored) => *stored = (ledgers, version),
            None => drop(self.ledgers.insert(partition.clone(), (ledgers, version))),
        }
        self.between_transactions = false;
        self.used_at = at.max(self.used_at);
    }

    fn weight(&self) -> usize {
        let ledgers = || self.ledgers.values().flat_map(|(ledgers, _)| &ledgers.by_epoch);
        let pending = ledgers().flat_map(|ledger| &ledger.decisions).filter_map(Decision::pending);
        ledgers().count().max(1)
            + pending.map(|(verdicts, _)| verdicts.digests.len()).sum::<usize>() / RECORDS_A_LEDGER
    }
}

/// Who is forgotten first. Of producers that write in turn the least recently used is the next to
/// write, so going by use alone would hit them all. Those that carry an id go in a fixed order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Rank {
    /// Past `limits.producer_idle`.
    Expired,
    Finished(Time),
    Quiet(Time),
    /// It has been forgotten before, or was never seen to start.
    Untrusted(i64),
    Live(Time),
    /// It would have to abort its next transaction, and is trusted again after that.
    BetweenTransactions(i64),
    InTransaction(i64),
}

impl Rank {
    fn of(id: i64, kept: &Kept, idle_max: Duration, now: Time) -> Self {
        let idle = now.since(kept.used_at);
        let is_in_transaction = kept.producer.transaction.as_ref().is_some_and(|transaction| {
            let has_begun = !kept.between_transactions
                || transaction.answered.is_some()
                || !transaction.endings.is_empty();
            has_begun && idle <= transaction.timeout
        });
        match () {
            () if idle > idle_max => Self::Expired,
            () if is_in_transaction => Self::InTransaction(id),
            () if kept.between_transactions && idle > FINISHED_AFTER => Self::Finished(kept.used_at),
            () if idle > QUIET_AFTER => Self::Quiet(kept.used_at),
            () if kept.producer.issued_in.is_none() => Self::Untrusted(id),
            () if kept.producer.transaction.is_some() => Self::BetweenTransactions(id),
            () => Self::Live(kept.used_at),
        }
    }
}

impl LedgersChange {
    /// `None` if the ledgers must be saved whole.
    fn of(ledgers: &Ledgers, edited: &Edited) -> Option<Self> {
        let [ledger] = ledgers.by_epoch.as_slice() else { return None };
        let (dropped, decisions) = match *edited {
            Edited::Nothing => (0, Vec::new()),
            Edited::Attempts(at) => {
                (0, vec![(at, DecisionChange::Attempts(ledger.decisions[at].pending()?.1.clone()))])
            }
            Edited::Decisions(dropped, ref indexes) => (
                dropped,
                indexes.clone().map(|at| (at, DecisionChange::Whole(ledger.decisions[at].clone()))).collect(),
            ),
            Edited::All => return None,
        };
        Some(Self {
            ledger: Ledger { decisions: Vec::new(), ..*ledger },
            dropped,
            len: ledger.decisions.len(),
            decisions,
        })
    }

    /// A change that does not fit leaves a ledger that is not trusted.
    pub(super) fn applied_to(self, before: &Ledgers) -> Ledgers {
        let old = before.by_epoch.first().map_or(&[][..], |ledger| &ledger.decisions);
        let mut decisions: Vec<_> = old.iter().skip(self.dropped).take(self.len).cloned().collect();
        for (at, change) in self.decisions {
            match (decisions.get_mut(at), change) {
                (Some(decision), DecisionChange::Attempts(attempts)) => {
                    decision.attempts_mut().into_iter().zip([attempts]).for_each(|(old, new)| *old = new)
                }
                (Some(decision), DecisionChange::Whole(whole)) => *decision = whole,
                (None, DecisionChange::Whole(whole)) => decisions.push(whole),
                (None, DecisionChange::Attempts(_)) => {}
            }
        }
        let mode = if decisions.len() == self.len { self.ledger.mode } else { Mode::Lost };
        Ledgers {
            by_epoch: vec![Ledger { decisions, mode, ..self.ledger }],
            oldest_epoch: before.oldest_epoch,
        }
    }
}
