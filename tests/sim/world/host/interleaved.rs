//! A store that lets other connections run between any two of its calls, as threads would.

use std::sync::Arc;
use std::task::Poll;

use kdedup::dedup::{
    Claim, ClaimId, ClaimState, Findings, Probe, ProducerState, RuleHistory, Serial, Settlement, Store,
    StoreError, Time, TopicId, TopicPartition, WindowId,
};
use kdedup::rules::{Fingerprint, Rule};

pub struct Interleaved<S> {
    pub inner: S,
    pub yields: bool,
}

impl<S> Interleaved<S> {
    async fn turn(&self) -> &S {
        let mut yields = self.yields;
        std::future::poll_fn(|_| if std::mem::take(&mut yields) { Poll::Pending } else { Poll::Ready(()) })
            .await;
        &self.inner
    }
}

macro_rules! in_turn {
    ($($method:ident($($argument:ident: $kind:ty),*) -> $value:ty;)*) => {$(
        async fn $method(&self, $($argument: $kind),*) -> Result<$value, StoreError> {
            self.turn().await.$method($($argument),*).await
        }
    )*};
}

impl<S: Store> Store for Interleaved<S> {
    fn seed(&self) -> u64 {
        self.inner.seed()
    }

    fn unique(&self) -> u64 {
        self.inner.unique()
    }

    fn history(&self) -> Arc<RuleHistory> {
        self.inner.history()
    }

    fn refuses_when_away(&self) -> bool {
        self.inner.refuses_when_away()
    }

    fn flush(&self) -> Result<(), StoreError> {
        self.inner.flush()
    }

    in_turn! {
        bind_cluster(cluster_id: &str) -> ();
        load(id: i64, partition: Option<&TopicPartition>, now: Time) -> ProducerState;
        save(id: i64, partition: Option<&TopicPartition>, state: ProducerState, now: Time) -> bool;
        window(topic: &str, id: TopicId, rule: &Rule, now: Time) -> WindowId;
        claim(claim: &Claim, identities: &[Fingerprint], probe: Probe, now: Time) -> Findings;
        bury(topic: &str, keys: &[Fingerprint], claim: Option<&Claim>, now: Time) -> ();
        claim_state(claim: ClaimId) -> Option<ClaimState>;
        settle(claim: ClaimId, settlement: Settlement, now: Time) -> ();
        finish(transaction: Serial, settlement: Settlement, now: Time) -> ();
    }
}
