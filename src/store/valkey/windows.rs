//! Windows, and their backfills.

use std::sync::atomic::Ordering::Relaxed;

use futures_util::future::try_join_all;

use super::catalog::{Catalog, decode, new_window_id};
use super::keys::HOME;
use super::link::Fault;
use super::scripts::{COVER, READ};
use super::session::View;
use super::topology::primaries;
use super::{Valkey, random};
use crate::dedup::trail::Trail;
use crate::dedup::{
    Backfill, Catalog as _, Ends, Forgotten, Position, Positions, Time, TopicId, Window, WindowId,
    keep_earlier,
};
use crate::rules::{Fingerprint, Rule};
use crate::store::format::valkey::{Sharded, encode};

/// More spread a hot topic more evenly, and leave room to grow. Each costs a call for each batch.
const SHARDS_A_PRIMARY: usize = 2;
const IDS_TRIED: usize = 8;

/// What one replica knows of a window beyond the catalog.
#[derive(Default)]
pub struct Local {
    pub used_at: Time,
    pub positions: Positions,
    /// As `positions`, but not standing still during a backfill.
    pub written_to: Positions,
    /// No write of a window that it has replaced is in flight any more.
    pub follows_no_write: bool,
}

impl Valkey {
    pub(super) async fn open_window(
        &self,
        topic: &str,
        id: TopicId,
        rule: &Rule,
        now: Time,
    ) -> Result<WindowId, Fault> {
        if let Some((window, _)) = self.current_window(topic, rule, now).filter(|&(_, current)| current == id)
        {
            return Ok(window);
        }
        let opening = self.amend(|catalog| {
            // The others belong to a topic of this name that has been deleted.
            catalog
                .windows_of(topic)
                .iter()
                .filter(|old| old.topic_id != id)
                .for_each(|old| catalog.close_window(old.id));
            if let Some(window) =
                catalog.windows_of(topic).iter().find(|window| window.rule.has_same_twins_as(rule))
            {
                return Ok(window.id);
            }
            self.add_window(catalog, (topic, id), rule, now)
                .ok_or_else(|| Fault::other("the topic's rule has just changed"))
        });
        opening.await.inspect(|_| self.window_opened.notify_one()).inspect_err(|_| self.miss(topic))
    }

    /// `None` if `rule` is no longer in force.
    pub(super) fn add_window(
        &self,
        catalog: &mut Catalog,
        (topic, id): (&str, TopicId),
        rule: &Rule,
        now: Time,
    ) -> Option<WindowId> {
        let groups = self.view.load().groups.clone();
        let shards = (primaries(&groups).len() * SHARDS_A_PRIMARY).min(groups.len()) as u8;
        // The id places the shards. Where groups do not divide evenly, a few ids crowd one primary.
        let crowding = |&id: &WindowId| {
            let links =
                || (0..shards.into()).map(|shard| &groups[self.keys.shard_group(id, shard, shards.into())]);
            links().map(|link| links().filter(|other| other.is(link)).count()).max()
        };
        let window_id = (0..IDS_TRIED).map(|_| new_window_id()).min_by_key(crowding).expect("some are tried");
        let (rules, forgotten) = ((rule, &*catalog.head.history), catalog.head.forgotten.get(topic).cloned());
        catalog.add_window(Window::open(window_id, (topic, id), rules, forgotten, now)?, shards);
        Some(window_id)
    }

    /// Returns once no replica uses the old windows.
    pub async fn forget(&self, topic: &str, ends: Option<Ends>) -> Result<(), Fault> {
        let record = Forgotten { at: self.clock.now(), ends };
        self.amend(|catalog| {
            catalog.forget(topic, &record);
            Ok(())
        })
        .await?;
        let view = self.session().await?;
        // Without the log's ends, the catalog's positions are those of the last backfill.
        for window in view.by_topic.get(topic).into_iter().flatten().filter(|_| record.ends.is_some()) {
            self.send_trail(window.id, Trail::up_to(&window.positions)).await.ok();
        }
        Ok(())
    }

    /// As `Window::forget_ids`. Returns once every replica knows.
    pub async fn forget_ids(&self, id: WindowId, identities: &[Fingerprint]) -> Result<bool, Fault> {
        let forgetting = self.amend(|catalog| {
            catalog.still_open(id)?;
            catalog.head_mut().barrier = random();
            let now = self.clock.now();
            Ok(catalog.window_mut(id).is_some_and(|sharded| sharded.window.forget_ids(identities, now)))
        });
        let fits = forgetting.await?;
        self.session().await.map(|_| fits)
    }

    pub async fn windows(&self) -> Result<Vec<Window>, Fault> {
        let view = self.session().await?;
        let info = |window: &Sharded| Window { positions: self.positions(window), ..window.window.clone() };
        Ok(view.catalog.windows.values().map(|window| info(window)).collect())
    }

    pub async fn window_without_id(&self, topic: &str) -> Result<Option<Window>, Fault> {
        let view = self.session().await?;
        let mut windows = view.by_topic.get(topic).into_iter().flatten();
        let Some(window) = windows.find(|window| window.topic_id == TopicId::default()) else {
            return Ok(None);
        };
        let mut asking = redis::cmd("ZRANGE");
        let ends: Vec<(i32, f64)> = view.groups[HOME]
            .query(asking.arg(self.keys.ends(window.id)).arg(0).arg(-1).arg("WITHSCORES"))
            .await?;
        let mut positions = self.positions(window);
        for (partition, end) in ends {
            Position { offset: end as i64, at: Time(0) }.advance(partition, &mut positions);
        }
        Ok(Some(Window { positions, ..window.window.clone() }))
    }

    /// Without a topic id, only its offsets show a replica that a twin was in a topic that is gone. So
    /// all replicas learn of a write's offset before they can find its records.
    pub(super) async fn share_end(
        &self,
        view: &View,
        window: &Sharded,
        partition: i32,
        end: i64,
    ) -> Result<(), Fault> {
        if window.topic_id != TopicId::default() {
            return Ok(());
        }
        let (key, mut sharing) = (self.keys.ends(window.id), redis::pipe());
        sharing.atomic().cmd("ZADD").arg(&key).arg("GT").arg(end).arg(partition);
        view.groups[HOME].pipeline(sharing.pexpire(&key, window.rule.window.as_millis() as i64)).await
    }

    /// Replaces each window by an empty one that lacks the whole log. Returns once no replica uses the old ones.
    pub async fn start_over(&self, ids: &[WindowId]) -> Result<(), Fault> {
        let backfill = Backfill { cold: true, ..Backfill::after_positions(true, self.clock.now()) };
        self.amend(|catalog| {
            for id in ids {
                let Some(old) = catalog.windows.get(id) else { continue };
                let Sharded { mut window, shards, .. } = Sharded::clone(old);
                window.open_backfill(backfill);
                catalog.close_window(*id);
                if let Some(next) = window.started_over(new_window_id) {
                    catalog.add_window(next, shards);
                }
            }
            Ok(())
        })
        .await?;
        self.window_opened.notify_one();
        self.session().await.map(drop)
    }

    pub(super) fn positions(&self, window: &Sharded) -> Positions {
        let mut positions = window.positions.clone();
        if let Some(local) = self.local.get(&window.id).filter(|_| window.backfill.is_none()) {
            local
                .positions
                .iter()
                .for_each(|(&partition, &position)| position.advance(partition, &mut positions));
        }
        positions
    }

    pub(super) fn position(&self, window: &Sharded, partition: i32) -> Option<Position> {
        let local = self.local.get(&window.id).and_then(|local| local.positions.get(&partition).copied());
        local.into_iter().chain(window.positions.get(&partition).copied()).max_by_key(|known| known.offset)
    }

    pub(super) fn note_position(&self, window: &Sharded, partition: i32, position: Position) {
        let mut local = self.local.entry(window.id).or_default();
        position.advance(partition, &mut local.written_to);
        if window.backfill.is_none() {
            position.advance(partition, &mut local.positions);
        }
    }

    /// The positions that every shard has. Empty if one has none.
    pub(super) async fn covered(&self, view: &View, window: &Sharded) -> Result<Positions, Fault> {
        let ask = async |group| {
            let [shard, ..] = self.keys.shard(group, window.id);
            let stored: Option<Vec<u8>> =
                self.fenced(view, (&READ, group), &[shard], &[b"HGET", b"P"]).await?;
            stored.map_or(Ok(Positions::new()), |stored| decode(&stored))
        };
        let mut shards = try_join_all(self.groups_of(window).map(ask)).await?;
        let mut covered = shards.pop().unwrap_or_default();
        shards.iter().for_each(|other| keep_earlier(&mut covered, other));
        Ok(covered)
    }

    async fn cover(&self, view: &View, window: &Sharded, positions: &Positions) -> Result<(), Fault> {
        // What a silent replica passes is read from the log when it is struck off, from these positions.
        if self.may_miss_floors(view, window) {
            return Ok(());
        }
        let (positions, now) = (encode(positions), self.clock.now());
        let arguments = [&positions[..]];
        let cover = |shard| self.on_shard::<()>(view, &COVER, (window, shard), &arguments, now);
        try_join_all((0..window.shards.into()).map(cover)).await.map(drop)
    }

    pub async fn advance(&self, id: WindowId, positions: Positions) -> Result<(), Fault> {
        let view = self.session().await?;
        let Some(window) = view.catalog.windows.get(&id).filter(|window| window.backfill.is_none()) else {
            return Ok(());
        };
        positions
            .into_iter()
            .for_each(|(partition, position)| self.note_position(window, partition, position));
        let mut positions = self.positions(window);
        self.saved_trail(&view, id).await?.hold_back(&mut positions);
        self.cover(&view, window, &positions).await
    }

    /// Whether this replica is the one to run the window's backfill.
    pub async fn take_turn(&self, id: WindowId) -> Result<bool, Fault> {
        self.amend(|catalog| {
            let is_busy = |other| other != self.id && self.view.load().beats.is_live(other, self.clock.now());
            let is_free = |window: &Sharded| window.backfill.is_some() && !window.warmer.is_some_and(is_busy);
            let free = catalog.windows.get(&id).is_some_and(|window| is_free(window));
            if let Some(window) = catalog.window_mut(id).filter(|_| free) {
                window.warmer = Some(self.id);
            }
            Ok(free)
        })
        .await
    }

    /// False once the backfill has been opened again since `take_turn`, or another replica has taken over.
    pub fn has_turn(&self, id: WindowId) -> bool {
        self.view.load().catalog.windows.get(&id).is_some_and(|window| window.warmer == Some(self.id))
    }

    /// Does nothing unless this replica still has its turn.
    pub async fn finish_backfill(&self, id: WindowId, positions: Positions) -> Result<(), Fault> {
        let view = self.session().await?;
        let Some(window) = view.catalog.windows.get(&id).filter(|window| window.warmer == Some(self.id))
        else {
            return Ok(());
        };
        self.cover(&view, window, &positions).await?;
        self.amend(|catalog| {
            if let Some(Sharded { window, warmer, .. }) = catalog.window_mut(id)
                && *warmer == Some(self.id)
            {
                (window.backfill, window.positions, *warmer) = (None, positions.clone(), None);
            }
            Ok(())
        })
        .await
    }

    pub async fn skip_backfill(&self, id: WindowId) -> Result<(), Fault> {
        self.amend(|catalog| {
            catalog.skip_backfill(id);
            Ok(())
        })
        .await
    }

    pub async fn do_without_log(&self) -> Result<(), Fault> {
        self.reads_log.store(false, Relaxed);
        self.amend(|_| Ok(())).await
    }
}
