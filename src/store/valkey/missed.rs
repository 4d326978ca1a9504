//! What a replica could not tell the store, and makes up for on its return.
//!
//! A floor must rise before its record is sent, or else no replica may drop for that key. So each
//! heartbeat vouches that for a few seconds its replica will pass nothing unseen. While one has let
//! that run out, the others drop no keyed record.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::catalog::Catalog;
use super::link::Fault;
use super::scripts::MARK_WHEN_FULL;
use super::session::View;
use super::{QUARANTINE, Valkey};
use crate::dedup::{Backfill, ClaimId, Positions, Settlement, Time, Unclaimed, Window, WindowId};

/// Records beyond this are left to the log reader.
const RECORDS_MAX: usize = 100_000;
/// A heartbeat that outlasts its lease counts for nothing.
const RECORDS_A_BEAT: usize = 10_000;
/// Replicas follow the store's clock, each to within a round trip.
const CLOCKS_DIFFER: Duration = Duration::from_millis(200);
/// Claims beyond this are left to run out.
const SETTLEMENTS_MAX: usize = 100_000;

#[derive(Default)]
pub struct Missed {
    topics: HashMap<Arc<str>, Hole>,
    records: usize,
    settlements: Vec<(ClaimId, Settlement)>,
    vouched_until: Time,
    /// The catalog as it was then. Once that has run out, all others have had it for a lease.
    vouched_with: Arc<Catalog>,
    /// How often the stopgap was used since the catalog was last told.
    unseen: u64,
    /// Topics with floors, which the catalog may not know of.
    floored: HashSet<Arc<str>>,
}

/// Records of a topic that may have gone to the broker without the window.
#[derive(Clone, Default)]
pub struct Hole {
    /// Where each window stood before the first of them.
    from: HashMap<WindowId, Positions>,
    batches: Vec<Arc<Unclaimed>>,
    /// Some are not among `batches`.
    overflowed: bool,
    /// Tells whether more were missed while these were made up for.
    calls: u64,
}

impl Hole {
    fn lacks_floors(&self) -> bool {
        !self.batches.is_empty() || self.overflowed
    }
}

impl Valkey {
    pub(super) fn miss(&self, topic: &str) {
        self.hole(&mut self.missed.lock(), topic);
    }

    /// If so, the next heartbeat opens a backfill.
    pub(super) fn has_missed(&self, topic: &str) -> bool {
        self.missed.lock().topics.contains_key(topic)
    }

    fn hole<'a>(&self, missed: &'a mut Missed, topic: &str) -> &'a mut Hole {
        let hole = missed.topics.entry(topic.into()).or_insert_with(|| {
            let view = self.view.load();
            let windows = view.by_topic.get(topic).into_iter().flatten();
            Hole {
                from: windows.map(|window| (window.id, self.positions(window))).collect(),
                ..Hole::default()
            }
        });
        hole.calls += 1;
        hole
    }

    /// Whether the others have noticed by now that this replica vouches for nothing.
    fn is_silent(&self, missed: &Missed) -> bool {
        self.clock.now() > missed.vouched_until + CLOCKS_DIFFER
    }

    /// Whether the stopgap may be used. If so, this replica vouches again only once the catalog says that it was.
    pub(super) fn go_unseen(&self, topic: &str) -> bool {
        let mut missed = self.missed.lock();
        let is_silent = self.is_silent(&missed);
        if is_silent {
            missed.unseen += 1;
            self.hole(&mut missed, topic);
        }
        is_silent
    }

    /// As `ProducerState::unseen_until`.
    pub(super) fn unseen_until(&self, view: &View, now: Time) -> Time {
        match view.catalog.head.unseen_until {
            _ if now >= view.vouched_until || self.missed.lock().unseen > 0 => now,
            until if now.since(until) > self.producer_idle => Time(0),
            until => until,
        }
    }

    pub(super) fn note_floors(&self, view: &View, window: &Window) {
        if !view.catalog.needs_every_replica(&window.topic, &window.rule) {
            self.missed.lock().floored.insert(window.topic.clone());
        }
    }

    /// Returns what `has_told` takes once the catalog is written.
    pub(super) fn tell_catalog(&self, catalog: &mut Catalog) -> u64 {
        let mut missed = self.missed.lock();
        missed.floored.retain(|topic| !catalog.head.floored.contains(topic));
        missed.floored.iter().for_each(|topic| _ = catalog.head_mut().floored.insert(topic.clone()));
        if missed.unseen > 0 {
            catalog.head_mut().unseen_until = self.clock.now();
        }
        missed.unseen
    }

    pub(super) fn has_told(&self, unseen: u64) {
        self.missed.lock().unseen -= unseen;
    }

    /// Keeps a batch for the store's return, and returns true, if it may be sent meanwhile.
    pub(super) fn put_off(&self, topic: &str, batch: &Unclaimed) -> bool {
        let (view, missed) = (self.view.load(), &mut *self.missed.lock());
        let rule = view.catalog.head.history.rules().find(topic);
        let is_reckoned_with = rule.is_some_and(|rule| missed.vouched_with.needs_every_replica(topic, rule));
        if !(batch.goes_anyway || (is_reckoned_with && self.is_silent(missed) && view.knows_the_rules())) {
            return false;
        }
        let fits = missed.records + batch.markings.len() <= RECORDS_MAX;
        missed.records += if fits { batch.markings.len() } else { 0 };
        let hole = self.hole(missed, topic);
        hole.batches.extend(fits.then(|| Arc::new(batch.clone())));
        hole.overflowed |= !fits;
        true
    }

    /// Whether a replica that is cut off may be passing records whose floors it cannot raise, or this
    /// one has yet to make up for some.
    pub(super) fn may_miss_floors(&self, view: &View, window: &Window) -> bool {
        (view.catalog.needs_every_replica(&window.topic, &window.rule)
            && self.clock.now() >= view.vouched_until)
            || self.missed.lock().topics.get(&window.topic).is_some_and(Hole::lacks_floors)
    }

    /// For a heartbeat. It vouches for no longer than before while the store lacks something, or
    /// cannot be told: in a quarantine, but for its end.
    pub(super) fn vouch(&self, view: &View) -> Time {
        let mut missed = self.missed.lock();
        let is_up_to_date = missed.unseen == 0 && !missed.topics.values().any(Hole::lacks_floors);
        if is_up_to_date
            && view.fault.is_none()
            && self.clock.now() + QUARANTINE / 4 >= view.catalog.head.ready_at
        {
            (missed.vouched_until, missed.vouched_with) =
                (self.clock.now() + QUARANTINE, view.catalog.clone());
        }
        missed.vouched_until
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
    pub(super) fn open_missed_backfills(
        &self,
        before: &View,
        catalog: &mut Catalog,
        was_struck_off: bool,
    ) -> Vec<(Arc<str>, Hole)> {
        let now = self.clock.now();
        let holes: Vec<_> = self.missed.lock().topics.clone().into_iter().collect();
        for (topic, hole) in &holes {
            let topic_id = hole.batches.iter().rev().find_map(|batch| batch.topic_id);
            if let Some((id, rule)) = topic_id.zip(catalog.head.history.rules().find(topic).cloned())
                && catalog.windows_of(topic).is_empty()
            {
                self.add_window(catalog, (topic, id), &rule, now);
            }
            for id in catalog.windows_of(topic).iter().map(|window| window.id) {
                let from = hole.from.get(&id).cloned().unwrap_or_default();
                catalog.open_backfill(id, from, Backfill::after_positions(hole.overflowed, now));
            }
        }
        // Under outdated rules it has not even looked for what raises the floors of the new ones.
        let history = &before.catalog.head.history;
        if self.joined.load(Relaxed)
            && (!before.knows_the_rules() || was_struck_off)
            && history.revision() != catalog.head.history.revision()
        {
            for (id, window) in catalog.windows.clone() {
                if catalog.head.history.rule_unchanged_since(&window.topic, history.revision()).is_none() {
                    catalog.open_backfill(id, Positions::new(), Backfill::after_positions(true, now));
                }
            }
        }
        holes
    }

    /// Raises the floors that were missed, since the log may not have their records yet when it is read.
    pub(super) async fn make_up_for(&self, view: &View, holes: Vec<(Arc<str>, Hole)>) -> Result<(), Fault> {
        let mut room = RECORDS_A_BEAT;
        for (topic, hole) in holes {
            let has_room = |batch: &&Arc<Unclaimed>| {
                let left = room;
                room = left.saturating_sub(batch.markings.len());
                left > 0
            };
            let batches: Vec<_> = hole.batches.iter().take_while(has_room).collect();
            let markings: Vec<_> = batches.iter().flat_map(|batch| batch.markings.clone()).collect();
            let identities: Vec<_> = batches.iter().flat_map(|batch| batch.identities.clone()).collect();
            for window in view.by_topic.get(&topic).into_iter().flatten() {
                self.put_marks(view, (&MARK_WHEN_FULL, window), &markings, self.clock.now()).await?;
                self.put_unproven(view, window, &identities, self.clock.now()).await?;
            }
            let mut missed = self.missed.lock();
            missed.records -= markings.len();
            match missed.topics.get_mut(&topic) {
                Some(latest) if latest.calls != hole.calls || batches.len() < hole.batches.len() => {
                    drop(latest.batches.drain(..batches.len()))
                }
                _ => drop(missed.topics.remove(&topic)),
            }
        }
        Ok(())
    }
}
