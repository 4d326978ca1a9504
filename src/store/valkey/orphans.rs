//! Claims that are listed as in flight although nobody awaits their answer. Their twins, and their own
//! retries, would wait until the lease runs out.
//!
//! Only a replica itself, or the one that has taken its place, can tell. One that is merely silent may yet send
//! its batch, long after a look-up in the log has given that up.

use super::Valkey;
use super::catalog::Catalog;
use super::link::Fault;
use super::session::View;
use crate::dedup::{Claim, ClaimState, Time};
use crate::store::format::valkey::ReplicaId;

/// More numbers than a replica gives out in years.
const UNIQUES_A_REPLICA: u64 = 1 << 44;

#[derive(Clone, Default)]
pub struct Orphans {
    predecessors: Vec<ReplicaId>,
    /// The end of the last quarantine after which they were looked for.
    sought_after: Time,
}

/// Replicas count up from random places among 2^61, clear of zero and of every complement.
pub fn first_unique(replica: ReplicaId) -> u64 {
    replica >> 3 | 1 << 61
}

impl Valkey {
    /// For when a heartbeat has changed the catalog.
    pub(super) fn note_predecessors(&self, before: &Catalog, after: &Catalog) {
        let gone = before.head.replicas.iter().filter(|(id, _)| !after.head.replicas.contains_key(id));
        self.orphans
            .lock()
            .predecessors
            .extend(gone.filter(|(_, old)| old.name == self.name).map(|(&id, _)| id));
    }

    /// Has them looked up in the log now: a predecessor's, and those whose end the store has lost.
    pub(super) async fn expire_orphans(&self, view: &View) -> Result<(), Fault> {
        let (Orphans { predecessors, sought_after }, ready_at) =
            (self.orphans.lock().clone(), view.catalog.head.ready_at);
        if predecessors.is_empty() && sought_after == ready_at {
            return Ok(());
        }
        let is_orphan = |claim: &Claim| {
            let is_of =
                |&replica: &ReplicaId| claim.id.wrapping_sub(first_unique(replica)) < UNIQUES_A_REPLICA;
            let has_ended =
                is_of(&self.id) && claim.made_at < ready_at && !self.own_claims.contains_key(&claim.id);
            // That of a closed window keeps the next one from dropping what its write may yet follow.
            claim.state == ClaimState::InFlight
                && view.catalog.windows.contains_key(&claim.window)
                && (has_ended || predecessors.iter().any(is_of))
        };
        for claim in self.all_leased(view).await?.into_iter().filter(is_orphan) {
            self.hasten(view, claim.id, self.clock.now()).await?;
        }
        let mut orphans = self.orphans.lock();
        orphans.predecessors.drain(..predecessors.len());
        orphans.sought_after = ready_at;
        Ok(())
    }
}
