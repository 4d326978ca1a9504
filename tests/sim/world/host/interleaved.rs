//! A store that lets other connections run between any two of its calls, as threads would.

use std::sync::Arc;
use std::task::Poll;

use kdedup::dedup::floor::{KeyState, Marking};
use kdedup::dedup::trail::OwnWrite;
use kdedup::dedup::{
    Catalog, Changed, Claim, ClaimId, ClaimState, Findings, Known, Probe, ProducerState, Producers,
    RuleHistory, Serial, Settlement, Stopgap, Store, StoreError, Time, TopicId, TopicPartition, Unclaimed,
    WindowId, Windows,
};
use kdedup::rules::{Fingerprint, Rule};

pub struct Interleaved<S> {
    pub inner: Arc<S>,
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
    ($(fn $method:ident($($argument:ident: $kind:ty),*) -> $value:ty;)*) => {$(
        fn $method(&self, $($argument: $kind),*) -> $value {
            self.inner.$method($($argument),*)
        }
    )*};
    ($(async fn $method:ident($($argument:ident: $kind:ty),*) -> $value:ty;)*) => {$(
        async fn $method(&self, $($argument: $kind),*) -> Result<$value, StoreError> {
            self.turn().await.$method($($argument),*).await
        }
    )*};
}

impl<S: Store> Catalog for Interleaved<S> {
    in_turn! {
        fn seed() -> u64;
        fn unique() -> u64;
        fn history() -> Arc<RuleHistory>;
        fn refuses_when_away() -> bool;
        fn stopgap() -> Option<&Stopgap>;
        fn may_use_stopgap(topic: &str) -> bool;
        fn is_braked(topic: &str) -> bool;
        fn is_recovering(topic: &str, now: Time) -> bool;
        fn current_window(topic: &str, rule: &Rule, now: Time) -> Option<(WindowId, TopicId)>;
        fn log_end(topic: &str, partition: i32) -> Option<i64>;
        fn flush() -> Result<(), StoreError>;
    }
    in_turn! {
        async fn bind_cluster(cluster_id: &str) -> ();
        async fn window(topic: &str, id: TopicId, rule: &Rule, now: Time) -> WindowId;
    }
}

impl<S: Store> Producers for Interleaved<S> {
    in_turn! {
        async fn load(id: i64, partition: Option<&TopicPartition>, now: Time) -> ProducerState;
        async fn save(id: i64, partition: Option<&TopicPartition>, state: ProducerState, changed: Changed, now: Time) -> bool;
    }
}

impl<S: Store> Windows for Interleaved<S> {
    in_turn! {
        fn is_open(window: WindowId) -> bool;
        fn may_have_floors(window: WindowId) -> bool;
        fn note_own(window: WindowId, write: &OwnWrite) -> ();
    }
    in_turn! {
        async fn claim(claim: &Claim, identities: &[Fingerprint], probe: Probe, now: Time) -> Findings;
        async fn hold_keys(claim: &Claim, keys: &[Fingerprint], now: Time) -> ();
        async fn claim_state(claim: ClaimId) -> Option<ClaimState>;
        async fn settle(claim: ClaimId, settlement: Settlement, now: Time) -> ();
        async fn finish(transaction: Serial, settlement: Settlement, now: Time) -> ();
        async fn learn(window: WindowId, identities: &[(Fingerprint, Time)], replicated: bool, now: Time) -> Vec<Known>;
        async fn extend(window: WindowId, identities: &[Fingerprint], now: Time) -> ();
        async fn key_states(window: WindowId, records: &[(Fingerprint, Fingerprint)], now: Time) -> Vec<KeyState>;
        async fn mark(window: WindowId, markings: &[Marking], now: Time) -> ();
        async fn note_unclaimed(topic: &str, batch: &Unclaimed, now: Time) -> ();
    }
}
