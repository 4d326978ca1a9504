//! What a replica could not tell the store, and makes up for on its return.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use super::Valkey;
use super::catalog::{Catalog, Positions};
use super::link::Fault;
use super::session::View;
use crate::dedup::{ClaimId, Settlement, Unsure, WindowId};
use crate::rules::Fingerprint;

/// Tombstones beyond this are left to the log reader.
const GRAVES_MAX: usize = 100_000;
/// Claims beyond this are left to run out.
const SETTLEMENTS_MAX: usize = 100_000;

#[derive(Default)]
pub struct Missed {
    topics: HashMap<Arc<str>, Hole>,
    graves: usize,
    settlements: Vec<(ClaimId, Settlement)>,
}

/// Records of a topic that may have gone to the broker without the window.
#[derive(Clone, Default)]
pub struct Hole {
    /// Where each window stood before the first of them.
    from: HashMap<WindowId, Positions>,
    has_tombstones: bool,
    graves: Vec<Fingerprint>,
    /// Tells whether more were missed while these were made up for.
    calls: u64,
}

impl Valkey {
    pub(super) fn miss(&self, topic: &str, graves: &[Fingerprint]) {
        let view = self.view.load();
        let mut missed = self.missed.lock();
        let graves_kept = &graves[..graves.len().min(GRAVES_MAX - missed.graves)];
        missed.graves += graves_kept.len();
        let hole = missed.topics.entry(topic.into()).or_insert_with(|| {
            let windows = view.by_topic.get(topic).into_iter().flatten();
            Hole {
                from: windows.map(|window| (window.info.id, self.positions(window))).collect(),
                ..Hole::default()
            }
        });
        hole.has_tombstones |= !graves.is_empty();
        hole.graves.extend(graves_kept);
        hole.calls += 1;
    }

    pub(super) fn miss_settlement(&self, claim: ClaimId, settlement: Settlement) {
        let mut missed = self.missed.lock();
        if missed.settlements.len() < SETTLEMENTS_MAX {
            missed.settlements.push((claim, settlement));
        }
    }

    pub(super) fn take_missed_settlements(&self) -> Vec<(ClaimId, Settlement)> {
        std::mem::take(&mut self.missed.lock().settlements)
    }

    /// Returns the holes, for `make_up_for` once the catalog is written.
    pub(super) fn open_missed_gaps(&self, before: &View, catalog: &mut Catalog) -> Vec<(Arc<str>, Hole)> {
        let now = self.clock.now();
        let holes: Vec<_> = self.missed.lock().topics.clone().into_iter().collect();
        for (topic, hole) in &holes {
            for id in catalog.windows_of(topic).iter().map(|window| window.info.id) {
                let from = hole.from.get(&id).cloned().unwrap_or_default();
                catalog.open_gap(id, from, hole.has_tombstones.then_some(now));
            }
        }
        // Under outdated rules it has not even looked for the tombstones of the new ones.
        let history = &before.catalog.head.history;
        if self.joined.load(Relaxed)
            && Instant::now() > before.rules_until
            && history.era() != catalog.head.history.era()
        {
            for (id, window) in catalog.windows.clone() {
                if catalog.head.history.rule_unchanged_since(&window.info.topic, history.era()).is_none() {
                    catalog.open_gap(id, Positions::new(), Some(now));
                }
            }
        }
        holes
    }

    /// Buries what was missed, since the log may not have those tombstones yet when it is read.
    pub(super) async fn make_up_for(&self, view: &View, holes: Vec<(Arc<str>, Hole)>) -> Result<(), Fault> {
        for (topic, hole) in holes {
            if !hole.graves.is_empty() {
                self.bury_in_topic(view, &topic, &hole.graves, None, self.clock.now()).await?;
                // A record that was written after its tombstone is forgotten too.
                self.report.topic(&topic).unsure(Unsure::StoreAway, hole.graves.len() as u64);
            }
            let mut missed = self.missed.lock();
            missed.graves -= hole.graves.len();
            match missed.topics.get_mut(&topic) {
                Some(latest) if latest.calls != hole.calls => drop(latest.graves.drain(..hole.graves.len())),
                _ => drop(missed.topics.remove(&topic)),
            }
        }
        Ok(())
    }
}
