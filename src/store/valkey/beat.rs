//! The heartbeat: renews the replica's lease, and mends the store after it has lost writes.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use futures_util::future::try_join_all;
use tracing::{error, info, warn};

use super::catalog::Catalog;
use super::keys::{Group, HOME};
use super::link::Fault;
use super::roster::{self, Beats};
use super::scripts::{BEAT, PROBE};
use super::session::{RACES_MAX, View};
use super::topology::{Groups, check_server, primaries};
use super::{ABSENCE_MAX, LEASE, QUARANTINE, Valkey, random};
use crate::dedup::{Backfill, Time};
use crate::store::format::FORMAT;
use crate::store::format::valkey::{Generation, Replica, Sharded, digest};

pub const BEAT_EVERY: Duration = Duration::from_millis(200);
const AT_A_BARRIER_EVERY: Duration = Duration::from_millis(20);
const CLOCK_SLACK: Duration = Duration::from_millis(5);

impl Valkey {
    /// Ends only if the replica cannot go on.
    pub(super) async fn keep_beating(self: Arc<Self>) {
        let mut complaint = None;
        loop {
            let view = self.view.load_full();
            let at_barrier = view.fault.is_none() && view.passed != view.catalog.head.barrier;
            tokio::time::sleep(if at_barrier { AT_A_BARRIER_EVERY } else { BEAT_EVERY }).await;
            let fault = self.beat().await.err();
            match (view.fault.is_some(), &fault) {
                (false, Some(fault)) => warn!("the shared store is away: {}", fault.text),
                (true, None) => info!("the shared store is back"),
                _ => {}
            }
            if let Some(cause) = self.fatal.borrow().as_ref() {
                return error!("{cause}");
            }
            let catalog = self.view.load().catalog.clone();
            if catalog.head.history.revision() != view.catalog.head.history.revision() {
                info!("the new rules are in force on all replicas");
            }
            let disagreement = roster::disagreement(&catalog);
            if let Some(text) = disagreement.as_ref().filter(|_| disagreement != complaint) {
                warn!("{text}");
            }
            complaint = disagreement;
        }
    }

    pub(super) async fn beat(&self) -> Result<(), Fault> {
        let beating = async {
            for _ in 0..RACES_MAX {
                if self.try_beat().await? {
                    return Ok(());
                }
            }
            Err(Fault::other("the catalog is being changed by many replicas at once"))
        };
        let Err(fault) = beating.await else { return Ok(()) };
        self.update_view(|view| view.fault = Some(fault.clone()));
        Err(fault)
    }

    /// Returns false if another replica changed the catalog first.
    async fn try_beat(&self) -> Result<bool, Fault> {
        let began = Instant::now();
        let groups = self.topology.confirm().await?;
        let _in_order = self.amending.lock().await;
        let before = self.view.load_full();
        let moved =
            before.fault.is_some() || groups.iter().zip(&*before.groups).any(|(new, old)| !new.is(old));
        if moved || before.catalog.version.is_empty() {
            try_join_all(primaries(&groups).into_iter().map(|group| check_server(&groups[group]))).await?;
        }
        let (now, version, beats) = self.announce(&groups, &before).await?;
        let stored = match version == before.catalog.version {
            true => Catalog::clone(&before.catalog),
            false => {
                let fields = groups[HOME].query(redis::cmd("HGETALL").arg(self.keys.catalog())).await?;
                Catalog::read(fields, now)?.unwrap_or_default()
            }
        };
        let tokens = self.tokens(&groups, &stored, moved).await?;
        let mut view = View { groups, lease_until: began + LEASE, ..self.view_to_amend() };
        view.back_at =
            if before.fault.is_some() || before.catalog.version.is_empty() { now } else { view.back_at };
        let mut catalog = self.mended(&stored, &mut view, &tokens).await?;

        let rules = self.rules.load_full();
        if !self.joined.load(Relaxed) && now >= catalog.head.ready_at && !self.changes_rules {
            let newcomer = Replica { name: self.name.clone(), wants: digest(&rules) };
            roster::admit(&catalog, &newcomer, &beats, now)?;
        }
        let attends = self.joined.load(Relaxed) || now >= catalog.head.ready_at;
        if attends {
            let listed: Vec<_> = catalog.head.replicas.keys().copied().collect();
            roster::attend(&mut catalog, (self.id, &self.name), &rules, &beats, (now, view.back_at));
            let gone: Vec<_> =
                listed.into_iter().filter(|id| !catalog.head.replicas.contains_key(id)).collect();
            // One that is struck off may have been cut off first, and have passed records unseen.
            if gone.iter().any(|&id| beats.may_have_passed_unseen(id, &catalog)) {
                catalog.head_mut().unseen_until = now;
                let concerns = |catalog: &Catalog, window: &Sharded| {
                    catalog.needs_every_replica(&window.topic, &window.rule)
                };
                self.open_backfills(&view, &mut catalog, concerns, Backfill::after_positions(true, now))
                    .await?;
            }
        }
        if !rules.ask_no_more_than(before.catalog.head.history.rules()) {
            // From the next write on, others may put these rules in force.
            self.update_view(|view| view.rules_until = view.rules_until.or(Some(view.lease_until)));
        }
        let untold = self.tell_catalog(&mut catalog);
        let missed =
            self.open_missed_backfills(&before, &mut catalog, !stored.head.replicas.contains_key(&self.id));
        if !self.write_catalog(&view, &stored, &mut catalog).await? {
            return Ok(false);
        }
        self.joined.fetch_or(attends, Relaxed);
        view.set_catalog(&catalog);
        self.has_told(untold);
        self.note_predecessors(&stored, &catalog);
        self.make_up_for(&view, missed).await?;

        // Only beats that were read after the barrier was set can show who has passed it.
        if before.catalog.head.barrier == catalog.head.barrier && beats.have_passed(&catalog, now) {
            view.passed = catalog.head.barrier;
        }
        view.rules_until = (!rules.ask_no_more_than(catalog.head.history.rules())).then_some(began + LEASE);
        view.vouched_until = beats.vouched_until(&catalog, self.id);
        (view.beats, view.fault) = (Arc::new(beats), None);
        self.update_view(|old| *old = View { holds_up_beats: false, ..view.clone() });
        Ok(true)
    }

    /// Returns the store's time, the catalog's version and all replicas' beats.
    async fn announce(&self, groups: &Groups, view: &View) -> Result<(Time, Vec<u8>, Beats), Fault> {
        let (keys, kept) = (
            [self.keys.catalog(), self.keys.beats(), self.keys.format_1_beats()],
            (2 * ABSENCE_MAX).as_millis().to_string(),
        );
        let asked_at = self.clock.now();
        let announced = [view.catalog.head.barrier, self.vouch(view).0].map(u64::to_be_bytes);
        let arguments = [&self.id.to_be_bytes()[..], announced.as_flattened(), kept.as_bytes()];
        let (now, version, beats, old_beats): (u64, Vec<u8>, Vec<u8>, Vec<u8>) =
            groups[HOME].run(&BEAT, &keys, &arguments).await?;
        // A slow answer must not move a clock that is right.
        if !(asked_at - CLOCK_SLACK..=self.clock.now() + CLOCK_SLACK).contains(&Time(now)) {
            self.clock.set(Time(now));
        }
        Ok((Time(now), version, Beats::read(&beats).with_format_1(&old_beats)))
    }

    /// Each group's token. As a rule one group of each primary speaks for the others.
    async fn tokens(&self, groups: &Groups, stored: &Catalog, moved: bool) -> Result<Vec<[u8; 8]>, Fault> {
        let probe = async |group: Group| {
            let keys = [&[self.keys.fence(group)][..], &self.keys.ledger_indexes(group)].concat();
            let token: Vec<u8> = groups[group].run(&PROBE, &keys, &[&random().to_be_bytes()]).await?;
            Ok::<_, Fault>((group, token.try_into().map_err(|_| super::catalog::damaged())?))
        };
        let known: Vec<_> = stored.head.generations.iter().map(|generation| generation.token).collect();
        if !self.probe_all.swap(false, Relaxed) && !moved && known.len() == groups.len() {
            let sample = try_join_all(primaries(groups).into_iter().map(probe)).await?;
            if sample.iter().all(|&(group, token)| known[group] == token) {
                return Ok(known);
            }
        }
        Ok(try_join_all((0..groups.len()).map(probe)).await?.into_iter().map(|(_, token)| token).collect())
    }

    /// The stored catalog, with what the store has lost put back and a backfill wherever it may have lost
    /// more. Leaves `view` fit for calls behind the fences.
    async fn mended(&self, stored: &Catalog, view: &mut View, tokens: &[[u8; 8]]) -> Result<Catalog, Fault> {
        let (mut catalog, copy, now) = (stored.clone(), view.catalog.clone(), self.clock.now());
        if self.joined.load(Relaxed) {
            if copy.head.generations[HOME].token != tokens[HOME] || copy.head.seed != stored.head.seed {
                catalog.restore(&copy, now).inspect_err(|fault| self.give_up(&fault.text))?;
            }
        } else if stored.version.is_empty() {
            catalog.head_mut().seed = random();
            catalog.put_in_force((**self.rules.load()).clone(), now);
        }
        if (1..FORMAT).contains(&stored.format) {
            info!(
                "the shared store is migrated to format {FORMAT}; replicas of older versions can no longer use it"
            );
            // They know nothing of floors, and go on until their leases run out.
            catalog.head_mut().ready_at = now + QUARANTINE;
        }
        if catalog.head.ready_at > now + 2 * QUARANTINE {
            // The store's clock has been set back.
            catalog.head_mut().ready_at = now + QUARANTINE;
        }
        let old = catalog.head.generations.clone();
        let kept = |group: Group| old.get(group).filter(|old| old.token == tokens[group]);
        if (0..tokens.len()).all(|group| kept(group).is_some()) {
            if catalog.head.generations != copy.head.generations {
                view.set_catalog(&catalog);
            }
            return Ok(catalog);
        }
        if self.joined.load(Relaxed) {
            warn!("the shared store has restarted, failed over or been flushed, and may have lost writes");
        }
        let head = catalog.head_mut();
        let generation = |group| *kept(group).unwrap_or(&Generation { token: tokens[group], since: now });
        (head.generations, head.ready_at) = ((0..tokens.len()).map(generation).collect(), now + QUARANTINE);
        // It has no version yet, so the one that is written replaces it in the view.
        view.catalog =
            Arc::new(Catalog { version: Vec::new(), head: catalog.head.clone(), ..Catalog::default() });
        view.doubted_history = Arc::default();
        // While any primary was down, records passed unseen on every topic.
        self.open_backfills(
            view,
            &mut catalog,
            |_, _| true,
            Backfill::after_positions(true, now + QUARANTINE),
        )
        .await?;
        Ok(catalog)
    }

    /// Each backfill begins where the window's shards are known to have had all of the log.
    async fn open_backfills(
        &self,
        view: &View,
        catalog: &mut Catalog,
        concerns: fn(&Catalog, &Sharded) -> bool,
        backfill: Backfill,
    ) -> Result<(), Fault> {
        let windows: Vec<_> =
            catalog.windows.values().filter(|window| concerns(catalog, window)).cloned().collect();
        let covered = try_join_all(windows.iter().map(|window| self.covered(view, window))).await?;
        windows
            .iter()
            .zip(covered)
            .for_each(|(window, positions)| catalog.open_backfill(window.id, positions, backfill));
        Ok(())
    }
}
