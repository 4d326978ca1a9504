//! Windows, and their gaps.

use std::sync::atomic::Ordering::Relaxed;

use futures_util::future::try_join_all;

use super::Valkey;
use super::catalog::{Positions, Window, decode, encode, keep_earlier};
use super::link::Fault;
use super::scripts::{BURY, COVER, LEARN, READ, Script};
use super::session::View;
use super::shards::{date_bytes, deal, list};
use super::topology::primaries;
use crate::dedup::{Floors, Forgotten, Position, Time, TopicId, WindowId, WindowInfo};
use crate::rules::{Fingerprint, OldIdentified, Rule};

/// More spread a hot topic more evenly, and leave room to grow. Each costs a call for each batch.
const SHARDS_A_PRIMARY: usize = 2;
const LEARNT_A_CALL: usize = 500;

/// What one replica knows of a window beyond the catalog.
#[derive(Default)]
pub struct Local {
    pub used_at: Time,
    pub positions: Positions,
}

fn advance(known: &mut Positions, partition: i32, position: Position) {
    let known = known.entry(partition).or_insert(position);
    *known = Position { offset: known.offset.max(position.offset), at: known.at.max(position.at) };
}

impl Valkey {
    pub(super) async fn open_window(
        &self,
        topic: &str,
        id: TopicId,
        rule: &Rule,
        now: Time,
    ) -> Result<WindowId, Fault> {
        let fits = |other: &Rule| other.identity == rule.identity && other.scope == rule.scope;
        let is_it = |window: &Window| window.info.topic_id == id && fits(&window.rule);
        let known =
            self.view.load().by_topic.get(topic).into_iter().flatten().find(|window| is_it(window)).cloned();
        if let Some(window) = known {
            self.local.entry(window.info.id).or_default().used_at = now;
            return Ok(window.info.id);
        }
        let lanes = self.view.load().lanes.clone();
        let shards = (primaries(&lanes).len() * SHARDS_A_PRIMARY).min(lanes.len()) as u8;
        let opening = self.amend(|catalog| {
            if let Some(window) = catalog.windows_of(topic).iter().find(|window| is_it(window)) {
                return Ok(window.info.id);
            }
            let rule = catalog.head.history.rules().find(topic).filter(|current| fits(current));
            let rule = Rule::clone(rule.ok_or_else(|| Fault::other("the topic's rule has just changed"))?);
            Ok(catalog.open_window(topic, id, rule, shards))
        });
        opening.await.inspect_err(|_| self.miss(topic, &[]))
    }

    /// Returns once no replica uses the old windows.
    pub async fn forget(&self, topic: &str, floors: Option<Floors>) -> Result<(), Fault> {
        let record = Forgotten { at: self.clock.now(), floors };
        self.amend(|catalog| {
            catalog.forget(topic, &record);
            Ok(())
        })
        .await?;
        self.session().await.map(drop)
    }

    pub async fn windows(&self) -> Result<Vec<WindowInfo>, Fault> {
        let view = self.session().await?;
        let info = |window: &Window| WindowInfo { positions: self.positions(window), ..window.info.clone() };
        Ok(view.catalog.windows.values().map(|window| info(window)).collect())
    }

    pub(super) fn positions(&self, window: &Window) -> Positions {
        let mut positions = window.info.positions.clone();
        if let Some(local) = self.local.get(&window.info.id).filter(|_| window.info.gap.is_none()) {
            local
                .positions
                .iter()
                .for_each(|(&partition, &position)| advance(&mut positions, partition, position));
        }
        positions
    }

    pub(super) fn position(&self, window: &Window, partition: i32) -> Option<Position> {
        let local =
            self.local.get(&window.info.id).and_then(|local| local.positions.get(&partition).copied());
        local
            .into_iter()
            .chain(window.info.positions.get(&partition).copied())
            .max_by_key(|known| known.offset)
    }

    pub(super) fn note_position(&self, window: &Window, partition: i32, position: Position) {
        if window.info.gap.is_none() {
            advance(&mut self.local.entry(window.info.id).or_default().positions, partition, position);
        }
    }

    /// The positions that every shard has. Empty if one has none.
    pub(super) async fn covered(&self, view: &View, window: &Window) -> Result<Positions, Fault> {
        let ask = async |lane| {
            let [shard, _] = self.keys.shard(lane, window.info.id);
            let stored: Option<Vec<u8>> =
                self.fenced(view, (&READ, lane), &[shard], &[b"HGET", b"P"]).await?;
            stored.map_or(Ok(Positions::new()), |stored| decode(&stored))
        };
        let mut shards = try_join_all(self.lanes_of(window).map(ask)).await?;
        let mut covered = shards.pop().unwrap_or_default();
        shards.iter().for_each(|other| keep_earlier(&mut covered, other));
        Ok(covered)
    }

    async fn cover(&self, view: &View, window: &Window, positions: &Positions) -> Result<(), Fault> {
        let (positions, now) = (encode(positions), self.clock.now());
        let arguments = [&positions[..]];
        let cover = |shard| self.on_shard::<()>(view, &COVER, (window, shard), &arguments, now);
        try_join_all((0..window.shards.into()).map(cover)).await.map(drop)
    }

    pub async fn advance(&self, id: WindowId, positions: Positions) -> Result<(), Fault> {
        let view = self.session().await?;
        let Some(window) = view.catalog.windows.get(&id).filter(|window| window.info.gap.is_none()) else {
            return Ok(());
        };
        positions
            .into_iter()
            .for_each(|(partition, position)| self.note_position(window, partition, position));
        self.cover(&view, window, &self.positions(window)).await
    }

    /// Whether this replica is the one to fill the window's gap.
    pub async fn take_turn(&self, id: WindowId) -> Result<bool, Fault> {
        self.amend(|catalog| {
            let is_busy = |other| other != self.id && self.view.load().beats.is_live(other, self.clock.now());
            let is_free = |window: &Window| window.info.gap.is_some() && !window.warmer.is_some_and(is_busy);
            let free = catalog.windows.get(&id).is_some_and(|window| is_free(window));
            if let Some(window) = catalog.window_mut(id).filter(|_| free) {
                window.warmer = Some(self.id);
            }
            Ok(free)
        })
        .await
    }

    /// False once the gap has been opened again since `take_turn`, or another replica has taken over.
    pub fn has_turn(&self, id: WindowId) -> bool {
        self.view.load().catalog.windows.get(&id).is_some_and(|window| window.warmer == Some(self.id))
    }

    /// Does nothing unless this replica still has its turn.
    pub async fn close_gap(&self, id: WindowId, positions: Positions) -> Result<(), Fault> {
        let view = self.session().await?;
        let Some(window) = view.catalog.windows.get(&id).filter(|window| window.warmer == Some(self.id))
        else {
            return Ok(());
        };
        self.cover(&view, window, &positions).await?;
        self.amend(|catalog| {
            if let Some(window) = catalog.window_mut(id).filter(|window| window.warmer == Some(self.id)) {
                window.close_gap();
                window.info.positions = positions.clone();
            }
            Ok(())
        })
        .await
    }

    pub async fn leave_gap(&self, id: WindowId) -> Result<(), Fault> {
        self.amend(|catalog| {
            catalog.window_mut(id).map(Window::leave_gap);
            Ok(())
        })
        .await
    }

    pub async fn do_without_log(&self) -> Result<(), Fault> {
        self.reads_log.store(false, Relaxed);
        self.amend(|_| Ok(())).await
    }

    /// Returns false if the window is closed.
    pub async fn learn(&self, id: WindowId, records: &[(OldIdentified, Time)]) -> Result<bool, Fault> {
        let (view, now) = (self.session().await?, self.clock.now());
        let Some(window) = view.catalog.windows.get(&id) else { return Ok(false) };
        let (mut identities, mut keys) = (Vec::new(), Vec::new());
        for &(identified, date) in records {
            match identified {
                OldIdentified::Identity(identity) if (window.oldest(now)..=now).contains(&date) => {
                    identities.push((identity, date));
                }
                OldIdentified::Tombstone(key) => keys.push((key, date)),
                OldIdentified::Identity(_) | OldIdentified::Nothing => {}
            }
        }
        self.put_dated(&view, &BURY, window, &keys, now).await?;
        self.put_dated(&view, &LEARN, window, &identities, now).await?;
        Ok(true)
    }

    async fn put_dated(
        &self,
        view: &View,
        script: &Script,
        window: &Window,
        records: &[(Fingerprint, Time)],
        now: Time,
    ) -> Result<(), Fault> {
        let in_shard = async |(shard, positions): (usize, Vec<u32>)| {
            let link = &view.lanes[self.keys.shard_lane(window.info.id, shard, window.shards.into())];
            for positions in positions.chunks(LEARNT_A_CALL) {
                let _turn = link.turn_to_learn().await;
                let dates: Vec<_> =
                    positions.iter().flat_map(|&at| date_bytes(records[at as usize].1)).collect();
                let arguments = [&list(positions, |at| records[at].0)[..], &dates];
                self.on_shard::<()>(view, script, (window, shard), &arguments, now).await?;
            }
            Ok::<_, Fault>(())
        };
        let shards = deal(window, records.iter().map(|&(identity, _)| identity));
        try_join_all(shards.into_iter().map(in_shard)).await.map(drop)
    }
}
