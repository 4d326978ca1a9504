//! Gives memory back, and reports on the store.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::try_join_all;

use super::catalog::damaged;
use super::link::Fault;
use super::scripts::SWEEP;
use super::session::View;
use super::topology::{check_server, primaries};
use super::{Valkey, roster};
use crate::dedup::trail::Following;
use crate::dedup::{Time, WindowId};
use crate::store::format::valkey::{Described, Sharded};
use crate::store::{StoreStatus, WindowStatus};

const EVERY: Duration = Duration::from_millis(250);
const SWEEPS_A_WINDOW: u32 = 16;
const SWEEP_PAUSE_MAX: Duration = Duration::from_secs(30);

/// The windows that the catalog had at the last look, each with when it is next swept.
type Swept = HashMap<WindowId, (Arc<Sharded>, Instant)>;

impl Valkey {
    pub(super) async fn keep_up(self: Arc<Self>) {
        let mut swept = Swept::new();
        loop {
            tokio::time::sleep(EVERY).await;
            // The heartbeat reports a store that is away.
            self.tidy(&mut swept).await.ok();
        }
    }

    async fn tidy(&self, swept: &mut Swept) -> Result<(), Fault> {
        let view = self.session().await?;
        for (claim, settlement) in self.take_missed_settlements() {
            self.settle_claim(claim, settlement, self.clock.now()).await.ok();
        }
        self.expire_orphans(&view).await?;
        let is_closed = |id: &WindowId| !view.catalog.windows.contains_key(id);
        self.local.retain(|id, _| !is_closed(id));
        let closed: Vec<_> = swept.extract_if(|id, _| is_closed(id)).map(|(_, (window, _))| window).collect();
        for window in closed {
            for group in self.groups_of(&window) {
                let keys = self.keys.shard(group, window.id);
                view.groups[group].query::<()>(redis::cmd("UNLINK").arg(&keys[..])).await?;
            }
        }
        for (&id, window) in &view.catalog.windows {
            let (_, due) = swept.entry(id).or_insert_with(|| {
                self.local.entry(id).or_default().used_at = self.clock.now();
                (window.clone(), Instant::now())
            });
            if Instant::now() < *due {
                continue;
            }
            *due = Instant::now() + (window.rule.window / SWEEPS_A_WINDOW).min(SWEEP_PAUSE_MAX);
            let sweeps = (0..window.shards.into()).map(|shard| self.sweep(&view, window, shard));
            let is_empty = try_join_all(sweeps).await?.iter().all(|&entries| entries == 0);
            if is_empty && window.is_unused(self.used_at(id), self.clock.now()) {
                self.amend(|catalog| {
                    catalog.close_window(id);
                    Ok(())
                })
                .await?;
            }
        }
        Ok(())
    }

    fn used_at(&self, id: WindowId) -> Time {
        self.local.get(&id).map_or_else(|| self.clock.now(), |local| local.used_at)
    }

    /// Returns how many entries are left. The shard keeps the pace, however many replicas ask.
    async fn sweep(&self, view: &View, window: &Sharded, shard: usize) -> Result<u64, Fault> {
        let (period, now) = (window.rule.window.max(EVERY).as_millis().to_string(), self.clock.now());
        loop {
            let (entries, more, oldest_claim): (u64, bool, Vec<u8>) =
                self.on_shard(view, &SWEEP, (window, shard), &[period.as_bytes()], now).await?;
            if !more {
                if !oldest_claim.is_empty() {
                    self.lease_if_overdue(view, &Described::read(&oldest_claim)?, now).await?;
                }
                return Ok(entries);
            }
        }
    }

    pub async fn status(&self) -> StoreStatus {
        let asking = async { self.ask_status(&*self.session().await?).await };
        let status = asking.await.unwrap_or_else(|fault| StoreStatus {
            failure: Some(fault.text),
            is_unknown: true,
            ..Default::default()
        });
        let (view, now) = (self.view.load(), self.clock.now());
        let replicas = view.catalog.head.replicas.iter();
        StoreStatus {
            replicas: replicas
                .map(|(&id, replica)| (replica.name.clone(), view.beats.is_live(id, now)))
                .collect(),
            disagreement: roster::disagreement(&view.catalog),
            ..status
        }
    }

    async fn ask_status(&self, view: &View) -> Result<StoreStatus, Fault> {
        let mut status = StoreStatus::default();
        (status.ledgers, status.renumbered) = self.ledger_status(view, self.clock.now()).await?;
        for group in primaries(&view.groups) {
            let (link, node) = (&view.groups[group], view.groups[group].node());
            let memory = link.info(&["memory"]).await?;
            let [used, limit] =
                ["used_memory", "maxmemory"].map(|field| memory.get::<u64>(field).unwrap_or(0));
            status.memory_bytes += used;
            let full = (limit > 0 && used >= limit).then(|| format!("{node} is full; raise its maxmemory"));
            status.failure =
                status.failure.or(full).or(check_server(link).await.err().map(|fault| fault.text));
        }
        for group in self.keys.lease_groups() {
            let [claims, _] = self.keys.leases(group);
            status.claims += view.groups[group].query::<u64>(redis::cmd("HLEN").arg(claims)).await?;
        }
        // A topic that was created again has two windows for a while.
        let latest = view.by_topic.iter().filter_map(|(topic, windows)| {
            Some((topic, windows.iter().max_by_key(|window| self.used_at(window.id))?))
        });
        let (mut windows, mut following) = (Vec::new(), self.read_following(view).await?);
        for window in BTreeMap::from_iter(latest).into_values() {
            windows.push(self.window_status(view, window, following.remove(&window.id)));
        }
        status.windows = try_join_all(windows).await?;
        Ok(status)
    }

    async fn window_status(
        &self,
        view: &View,
        window: &Sharded,
        following: Option<Following>,
    ) -> Result<WindowStatus, Fault> {
        let entries = async |group| {
            let [shard, ..] = self.keys.shard(group, window.id);
            let header: Option<Vec<u8>> =
                view.groups[group].query(redis::cmd("HGET").arg(shard).arg("H")).await?;
            let Some(header) = header else { return Ok::<_, Fault>(0) };
            let count = header.get(..6).ok_or_else(damaged)?;
            Ok(count.iter().fold(0, |count, &byte| count << 8 | u64::from(byte)))
        };
        // Such a window drops no keyed record yet. A lease whose settlement was lost can make that last a minute.
        let is_overtaken =
            view.passed == view.catalog.head.barrier && self.may_be_overtaken(view, window.id).await?;
        Ok(WindowStatus {
            topic: window.topic.to_string(),
            keys: try_join_all(self.groups_of(window).map(entries)).await?.iter().sum(),
            held: window.rule.window,
            warming: window.backfill.is_some() || self.has_missed(&window.topic) || is_overtaken,
            following,
            is_behind: window.is_behind,
        })
    }
}
