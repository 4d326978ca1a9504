//! Keeps idempotent producers going while the shared store, and so their ledgers, are away.
//!
//! Each goes on under a fresh producer id, by a ledger that only this process has. Nothing is dropped by it,
//! and the broker's sequences under the stored ledger's id stay as they were. `sequence` starts that ledger over
//! when it finds that the client has gone on without it.

use std::num::NonZeroUsize;
use std::time::Duration;

use lru::LruCache;
use parking_lot::Mutex;

use super::apply::{self, Applied, Decided};
use super::sequence::{self, Course};
use super::{
    DropHistory, FreshId, InLedger, Ledgers, Offer, ProducerState, Stop, Time, TopicPartition, Verdicts,
};

/// One that is forgotten takes another fresh id.
const LEDGERS_MAX: NonZeroUsize = NonZeroUsize::new(100_000).unwrap();
const KEPT_IDLE_FOR: Duration = Duration::from_secs(300);

pub struct Stopgap(Mutex<LruCache<(i64, TopicPartition), Ledgers>>);

impl Default for Stopgap {
    fn default() -> Self {
        Self(Mutex::new(LruCache::sparse(LEDGERS_MAX)))
    }
}

impl Stopgap {
    /// What keeps the batch from being sent, if anything. It changes nothing.
    pub(super) fn hindrance(&self, offer: &Offer<'_>, now: Time) -> Option<Stop> {
        match self.amend(offer.numbering.producer_id, offer.partition, |state| classify(state, offer, now)) {
            Course::Stop(stop) if !matches!(stop, Stop::Pass(_)) => Some(stop),
            _ => None,
        }
    }

    /// `ids` are new.
    pub(super) fn number(&self, offer: &Offer<'_>, ids: [u64; 2], now: Time) -> Result<Applied, Stop> {
        self.amend(offer.numbering.producer_id, offer.partition, |state| {
            let (retried, changed) = match classify(state, offer, now) {
                Course::Stop(stop) => return Err(stop),
                Course::LeftToBroker(numbering) => return Err(Stop::Pass(numbering)),
                course => apply::course(state, offer, course, ids[0]),
            };
            let keeping_all = || Verdicts { digests: offer.contents.digests.clone(), ..Verdicts::default() };
            let decided = retried.map_or_else(|| Decided::Now(ids[1], keeping_all()), Decided::Earlier);
            let (applied, _) = apply::attempt(state, offer, (decided, None), changed, now);
            Ok(Applied {
                ledger: applied.ledger.decision().map_or(InLedger::No, InLedger::Stopgap),
                ..applied
            })
        })
    }

    pub(super) fn amend<T>(
        &self,
        producer_id: i64,
        partition: &TopicPartition,
        change: impl FnOnce(&mut ProducerState) -> T,
    ) -> T {
        let mut all = self.0.lock();
        let ledgers = all.get_or_insert_mut((producer_id, partition.clone()), Ledgers::default);
        // The client may have gone on at another replica, or by the store, at any time.
        let mut state = ProducerState {
            ledgers: std::mem::take(ledgers),
            unseen_until: Time(u64::MAX),
            ..<_>::default()
        };
        let result = change(&mut state);
        *ledgers = state.ledgers;
        result
    }
}

fn classify(state: &mut ProducerState, offer: &Offer<'_>, now: Time) -> Course {
    // Since an earlier outage, the client's sequences may have come round to the ledger's past.
    state.ledgers.by_epoch.retain(|ledger| ledger.confirmed_at.is_none_or(|at| now < at + KEPT_IDLE_FOR));
    let drop_history = DropHistory { ever_dropped: true, ..DropHistory::default() };
    let fresh_id = match offer.fresh_id {
        FreshId::IssuedForStopgap(producer_id, epoch) => FreshId::Issued(producer_id, epoch),
        FreshId::Issued(..) => FreshId::Unasked,
        other => other,
    };
    match sequence::classify(state, &Offer { drop_history, fresh_id, ..*offer }, now) {
        Course::Stop(Stop::NeedsFreshId) => Course::Stop(Stop::NeedsFreshIdForStopgap),
        course => course,
    }
}
