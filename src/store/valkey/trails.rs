//! Windows' trails. Each replica appends its own writes to a list. The one that follows the log takes
//! them from there, merges them, and saves the result for its successor.
//!
//! None of this is fenced. What is lost of a trail is read from the log again, and a store that has lost
//! what was learnt is backfilled.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::catalog::decode;
use super::keys::HOME;
use super::link::Fault;
use super::session::View;
use super::{LEASE, Valkey};
use crate::dedup::trail::{Following, OwnWrite, OwnWrites, Track, Trail};
use crate::dedup::{StoreError, Trails, WindowId};
use crate::store::format::valkey::{TrailNews, encode};

/// Well within the time for which the follower lets writes be reported.
const NEWS_EVERY: Duration = Duration::from_millis(50);
/// While nobody takes them, the oldest go.
const NEWS_MAX: isize = 4096;
/// A window that the catalog lacks may be newer than this replica's copy of it.
const UNLISTED_KEPT_FOR: Duration = Duration::from_secs(30);
/// So that `status` shows a lag that grows once the follower has died.
const FOLLOWING_KEPT_FOR: Duration = Duration::from_secs(3600);

type News = Vec<(WindowId, TrailNews)>;

#[derive(Default)]
pub struct Shared {
    unsent: Mutex<HashMap<WindowId, TrailNews>>,
    /// `None` unless this replica follows the log.
    followed: Mutex<Option<HashMap<WindowId, Followed>>>,
    exchanged_at: Mutex<Option<Instant>>,
}

struct Followed {
    trail: Trail,
    own_writes: OwnWrites,
    following: Option<Following>,
    is_saved: bool,
    listed_at: Instant,
}

impl Default for Followed {
    fn default() -> Self {
        let (trail, own_writes) = Default::default();
        Self { trail, own_writes, following: None, is_saved: true, listed_at: Instant::now() }
    }
}

impl Followed {
    fn extend(&mut self, seen: &Trail) {
        self.is_saved &= self.trail.news_in(seen).tracks.is_empty();
        self.trail.merge(seen);
    }
}

impl Valkey {
    pub(super) fn add_own(&self, window: WindowId, write: &OwnWrite) {
        let mut unsent = self.trails.unsent.lock();
        let news = unsent.entry(window).or_default();
        news.own_writes.add(write);
        news.trail.track(write.partition).add(write.offsets().unwrap_or_default());
    }

    pub(super) async fn keep_sending_news(self: Arc<Self>) {
        loop {
            tokio::time::sleep(NEWS_EVERY).await;
            // The heartbeat reports a store that is away.
            self.send_news().await.ok();
        }
    }

    pub(super) async fn send_news(&self) -> Result<(), Fault> {
        let news = News::from_iter(self.trails.unsent.lock().drain());
        if news.is_empty() {
            return Ok(());
        }
        self.push(&news).await.inspect_err(|_| {
            let (view, mut unsent) = (self.view.load(), self.trails.unsent.lock());
            for (window, earlier) in news.into_iter().filter(|(id, _)| view.catalog.windows.contains_key(id))
            {
                let later = unsent.entry(window).or_default();
                later.trail.merge(&earlier.trail);
                later.own_writes.merge(earlier.own_writes);
            }
        })
    }

    pub async fn send_trail(&self, window: WindowId, trail: Trail) -> Result<(), Fault> {
        self.push(&vec![(window, TrailNews { trail, ..TrailNews::default() })]).await
    }

    async fn push(&self, news: &News) -> Result<(), Fault> {
        let (view, [list, _], mut pushing) = (self.session().await?, self.keys.trails(), redis::pipe());
        view.groups[HOME].pipeline(pushing.rpush(&list, encode(news)).ltrim(&list, -NEWS_MAX, -1)).await
    }

    /// Returns whether this replica is the one to follow the log: of those that are live, the first by id.
    pub async fn exchange_trails(&self) -> Result<bool, Fault> {
        let (view, now) = (self.session().await?, self.clock.now());
        let mut replicas = view.catalog.head.replicas.keys();
        if replicas.any(|&other| other < self.id && view.beats.is_live(other, now)) {
            *self.trails.followed.lock() = None;
            return Ok(false);
        }
        let ([list, hash], link) = (self.keys.trails(), &view.groups[HOME]);
        // Another replica may have followed meanwhile, and have taken the news.
        let exchanged_at = *self.trails.exchanged_at.lock();
        if self.trails.followed.lock().is_none() || exchanged_at.is_none_or(|at| at.elapsed() >= LEASE) {
            let stored: Vec<(Vec<u8>, Vec<u8>)> = link.query(redis::cmd("HGETALL").arg(hash)).await?;
            let mut all = self.trails.followed.lock();
            let all = all.get_or_insert_default();
            for (id, trail) in stored {
                all.entry(decode(&id)?).or_default().trail.merge(&decode(&trail)?);
            }
        }
        *self.trails.exchanged_at.lock() = Some(Instant::now());
        self.send_news().await?;
        let taken: Option<Vec<Vec<u8>>> = link.query(redis::cmd("LPOP").arg(list).arg(NEWS_MAX)).await?;
        for news in taken.unwrap_or_default() {
            for (window, news) in decode::<News>(&news)? {
                self.change_followed(window, |followed| {
                    followed.extend(&news.trail);
                    followed.own_writes.merge(news.own_writes);
                });
            }
        }
        self.save_trails(&view).await.map(|()| true)
    }

    pub(super) async fn save_trails(&self, view: &View) -> Result<(), Fault> {
        let ([_, hash], mut saving, mut following) = (self.keys.trails(), redis::pipe(), Vec::new());
        match &mut *self.trails.followed.lock() {
            None => return Ok(()),
            Some(all) => all.retain(|id, followed| {
                if view.catalog.windows.contains_key(id) {
                    followed.listed_at = Instant::now();
                }
                let stays = followed.listed_at.elapsed() < UNLISTED_KEPT_FOR;
                if !stays {
                    saving.hdel(&hash, encode(id));
                } else if !std::mem::replace(&mut followed.is_saved, true) {
                    saving.hset(&hash, encode(id), encode(&followed.trail));
                }
                following.extend(followed.following.map(|found| (*id, found)));
                stays
            }),
        }
        saving.pset_ex(self.keys.following(), encode(&following), FOLLOWING_KEPT_FOR.as_millis() as u64);
        view.groups[HOME].pipeline(&saving).await.inspect_err(|_| {
            let mut all = self.trails.followed.lock();
            all.iter_mut().flatten().for_each(|(_, followed)| followed.is_saved = false);
        })
    }

    /// With what the follower has yet to take from the list.
    pub async fn read_trail(&self, window: WindowId) -> Result<Trail, Fault> {
        self.send_news().await?;
        let (view, [list, _]) = (self.session().await?, self.keys.trails());
        let listed: Vec<Vec<u8>> =
            view.groups[HOME].query(redis::cmd("LRANGE").arg(list).arg(0).arg(-1)).await?;
        let mut trail = self.saved_trail(&view, window).await?;
        for news in listed {
            let news = decode::<News>(&news)?;
            news.iter().filter(|(id, _)| *id == window).for_each(|(_, news)| trail.merge(&news.trail));
        }
        Ok(trail)
    }

    pub(super) async fn saved_trail(&self, view: &View, window: WindowId) -> Result<Trail, Fault> {
        let ([_, hash], mut trail) = (self.keys.trails(), self.trail(window));
        let stored: Option<Vec<u8>> =
            view.groups[HOME].query(redis::cmd("HGET").arg(hash).arg(encode(&window))).await?;
        trail.merge(&stored.map_or(Ok(Trail::default()), |stored| decode(&stored))?);
        Ok(trail)
    }

    pub(super) async fn read_following(&self, view: &View) -> Result<HashMap<WindowId, Following>, Fault> {
        let stored: Option<Vec<u8>> =
            view.groups[HOME].query(redis::cmd("GET").arg(self.keys.following())).await?;
        stored.map_or(Ok(HashMap::new()), |stored| decode(&stored))
    }

    fn change_followed<T: Default>(&self, window: WindowId, change: impl FnOnce(&mut Followed) -> T) -> T {
        let mut all = self.trails.followed.lock();
        all.as_mut().map(|all| change(all.entry(window).or_default())).unwrap_or_default()
    }
}

impl Trails for Valkey {
    fn trail(&self, window: WindowId) -> Trail {
        self.change_followed(window, |followed| followed.trail.clone())
    }

    fn track(&self, window: WindowId, partition: i32) -> Track {
        self.change_followed(window, |followed| followed.trail.track(partition).clone())
    }

    fn take_own_writes(&self, window: WindowId) -> OwnWrites {
        self.change_followed(window, |followed| std::mem::take(&mut followed.own_writes))
    }

    fn extend_trail(&self, window: WindowId, seen: &Trail) {
        self.change_followed(window, |followed| followed.extend(seen));
    }

    fn empty_trail(&self, window: WindowId) {
        self.change_followed(window, |followed| {
            followed.is_saved &= std::mem::take(&mut followed.trail) == Trail::default();
            followed.own_writes = OwnWrites::default();
        });
    }

    fn set_following(&self, window: WindowId, following: Option<Following>) {
        self.change_followed(window, |followed| followed.following = following);
    }

    async fn set_behind(&self, windows: &[(WindowId, bool)]) -> Result<(), StoreError> {
        let amending = self.amend(|catalog| {
            for &(id, is_behind) in windows {
                catalog.window_mut(id).into_iter().for_each(|sharded| sharded.window.is_behind = is_behind);
            }
            Ok(())
        });
        Ok(amending.await?)
    }
}
