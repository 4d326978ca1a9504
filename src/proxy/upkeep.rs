//! Settles claims whose outcome never became known, so that their twins can be decided.

use std::sync::Arc;
use std::time::Duration;

use super::exchange::Shared;
use crate::cluster::log::Warmer;
use crate::dedup::{Expired, Unsure};
use crate::report::Outcome;
use crate::store::Store;

const EVERY: Duration = Duration::from_millis(100);

/// Runs until it is dropped.
pub async fn run(shared: Arc<Shared<Store>>, warmer: Arc<Warmer>) {
    let place = |expired: &Expired| (expired.claim.window, expired.claim.partition);
    loop {
        tokio::time::sleep(EVERY).await;
        let mut expired = shared.store.take_expired().await.unwrap_or_default();
        expired.sort_by_key(place);
        // A task for each partition, so that one without a leader holds up no other.
        for claims in expired.chunk_by(|a, b| place(a) == place(b)) {
            tokio::spawn(settle(shared.clone(), warmer.clone(), claims.to_vec()));
        }
    }
}

async fn settle(shared: Arc<Shared<Store>>, warmer: Arc<Warmer>, claims: Vec<Expired>) {
    let store = &shared.store;
    let found = warmer.look_up(&claims).await;
    for (expired, unsure) in claims.iter().zip(found.settle(store, &claims, store.clock().now()).await) {
        let report = shared.report.topic(&expired.topic);
        report.unsure(Unsure::InDoubt, unsure);
        // An idempotent batch is counted when its retry is acknowledged, but a plain one has none.
        if expired.claim.owner.is_none() {
            report.records(Outcome::Forwarded, expired.identities.len() as u64 - unsure);
        }
    }
    shared.claims_settled();
}
