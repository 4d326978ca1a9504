//! Lets go of claims whose outcome never became known, so that their twins can be decided.

use std::sync::Arc;
use std::time::Duration;

use super::exchange::Shared;
use crate::dedup::{Settlement, Store as _, Unsure};
use crate::store::Store;

const EVERY: Duration = Duration::from_millis(100);

/// Runs until it is dropped.
pub async fn run(shared: Arc<Shared<Store>>) {
    let store = &shared.store;
    loop {
        tokio::time::sleep(EVERY).await;
        for expired in store.take_expired().await.unwrap_or_default() {
            shared.report.topic(&expired.topic).unsure(Unsure::InDoubt, expired.identities.len() as u64);
            store.settle(expired.claim.id, Settlement::Release, store.clock().now()).await.ok();
            shared.claims_settled();
        }
    }
}
