//! A replica's right to use the store, and the calls that rest on it.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use redis::FromRedisValue;

use super::catalog::Catalog;
use super::keys::{Group, HOME};
use super::link::{Fault, FaultKind};
use super::roster::Beats;
use super::scripts::{AMEND, READ, Script};
use super::topology::Groups;
use super::{CALL_MAX, QUARANTINE, Valkey, random};
use crate::dedup::{RuleHistory, Time};
use crate::store::format::FORMAT;
use crate::store::format::valkey::Sharded;

pub const RACES_MAX: usize = 16;

/// What the replica last learnt. Replaced whole.
#[derive(Clone)]
pub struct View {
    pub catalog: Arc<Catalog>,
    pub by_topic: Arc<HashMap<Arc<str>, Vec<Arc<Sharded>>>>,
    pub groups: Groups,
    pub beats: Arc<Beats>,
    /// Why the latest beat failed.
    pub fault: Option<Fault>,
    /// Until then no other replica can be using another primary, or have passed a later barrier.
    pub lease_until: Instant,
    /// The latest barrier that every replica is known to have passed.
    pub passed: u64,
    /// From then on the rules that this replica has proposed may have come into force without it.
    pub rules_until: Option<Instant>,
    pub doubted_history: Arc<RuleHistory>,
    /// Until then no other replica passes a record without raising its floor.
    pub vouched_until: Time,
    /// Its user holds `amending`, and so cannot wait for a beat.
    pub holds_up_beats: bool,
    /// When this replica first reached the store, or last got it back. Others may have been without it for as long.
    pub back_at: Time,
}

impl View {
    pub fn new(groups: Groups) -> Self {
        Self {
            catalog: Arc::default(),
            by_topic: Arc::default(),
            groups,
            beats: Arc::default(),
            fault: None,
            lease_until: Instant::now(),
            passed: 0,
            rules_until: Some(Instant::now()),
            doubted_history: Arc::default(),
            vouched_until: Time(0),
            holds_up_beats: false,
            back_at: Time(0),
        }
    }

    pub fn knows_the_rules(&self) -> bool {
        self.rules_until.is_none_or(|until| Instant::now() < until)
    }

    pub fn set_catalog(&mut self, catalog: &Catalog) {
        if catalog.version == self.catalog.version {
            return;
        }
        let mut by_topic = HashMap::<_, Vec<_>>::new();
        for window in catalog.windows.values() {
            by_topic.entry(window.topic.clone()).or_default().push(window.clone());
        }
        if catalog.head.revision_ids != self.catalog.head.revision_ids || !self.doubted_history.is_doubted() {
            self.doubted_history = Arc::new(catalog.head.history.doubted());
        }
        (self.catalog, self.by_topic) = (Arc::new(catalog.clone()), Arc::new(by_topic));
    }
}

impl Valkey {
    pub(super) fn update_view(&self, change: impl Fn(&mut View)) {
        self.view.rcu(|view| {
            let mut view = View::clone(view);
            change(&mut view);
            view
        });
        self.view_changed.notify_waiters();
    }

    /// A view that decisions may rest on. Fails at once while the store is away, and waits only for
    /// a barrier or for a beat that is late.
    pub(super) async fn session(&self) -> Result<Arc<View>, Fault> {
        self.session_where(|view| {
            if self.clock.now() < view.catalog.head.ready_at {
                return Err(Fault::other(
                    "the store is new, or has just restarted, failed over or been flushed",
                ));
            }
            Ok(view.passed == view.catalog.head.barrier)
        })
        .await
    }

    /// Waits for a view with a lease, of which `is_fit` holds.
    pub(super) async fn session_where(
        &self,
        is_fit: impl Fn(&View) -> Result<bool, Fault>,
    ) -> Result<Arc<View>, Fault> {
        let mut deadline = None;
        loop {
            let changed = self.view_changed.notified();
            let (view, now) = (self.view.load_full(), Instant::now());
            if let Some(fault) = &view.fault {
                return Err(fault.clone());
            }
            if is_fit(&view)? && now < view.lease_until {
                return Ok(view);
            }
            let deadline = *deadline.get_or_insert(now + QUARANTINE + CALL_MAX);
            if tokio::time::timeout_at(deadline.into(), changed).await.is_err() {
                return Err(Fault::other("the replicas did not catch up with each other in time"));
            }
        }
    }

    /// Runs a script behind the group's fence. If the lease has run out meanwhile, the answer counts
    /// only once a beat has found the group in the same generation.
    pub(super) async fn fenced<T: FromRedisValue>(
        &self,
        view: &View,
        (script, group): (&Script, Group),
        keys: &[String],
        arguments: &[&[u8]],
    ) -> Result<T, Fault> {
        let generation = view.catalog.head.generations[group];
        let keys = [&[self.keys.fence(group)], keys].concat();
        let answer =
            view.groups[group].run(script, &keys, &[&[&generation.token[..]], arguments].concat()).await;
        let answer = answer
            .inspect_err(|fault| _ = self.probe_all.fetch_or(fault.kind == FaultKind::Fenced, Relaxed))?;
        if Instant::now() < view.lease_until {
            return Ok(answer);
        }
        let latest = match view.holds_up_beats {
            true => self.view.load_full(),
            false => self.session_where(|_| Ok(true)).await?,
        };
        match Instant::now() < latest.lease_until
            && latest.catalog.head.generations.get(group) == Some(&generation)
        {
            true => Ok(answer),
            false => Err(Fault::other("the store's answer came too late to be trusted")),
        }
    }

    /// The view for one who holds `amending`.
    pub(super) fn view_to_amend(&self) -> View {
        View { holds_up_beats: true, ..View::clone(&self.view.load()) }
    }

    /// Changes the catalog. `change` may be called again, with what others have made of it since.
    pub(super) async fn amend<T>(
        &self,
        change: impl Fn(&mut Catalog) -> Result<T, Fault>,
    ) -> Result<T, Fault> {
        self.session().await?;
        for _ in 0..RACES_MAX {
            let _in_order = self.amending.lock().await;
            let view = self.view_to_amend();
            if let Some(fault) = &view.fault {
                return Err(fault.clone());
            }
            let mut catalog = Catalog::clone(&view.catalog);
            let result = change(&mut catalog)?;
            if self.write_catalog(&view, &view.catalog, &mut catalog).await? {
                self.update_view(|view| view.set_catalog(&catalog));
                return Ok(result);
            }
            self.refresh_catalog(&view).await?;
        }
        Err(Fault::other("the catalog is being changed by many replicas at once"))
    }

    /// The caller holds `amending`.
    pub(super) async fn refresh_catalog(&self, view: &View) -> Result<(), Fault> {
        let fields = self.fenced(view, (&READ, HOME), &[self.keys.catalog()], &[b"HGETALL"]).await?;
        let stored = Catalog::read(fields, self.clock.now())?
            .filter(|stored| stored.head.seed == view.catalog.head.seed && stored.format == FORMAT);
        let stored = stored.ok_or_else(|| Fault::other("the store has lost its catalog"))?;
        self.update_view(|view| view.set_catalog(&stored));
        Ok(())
    }

    /// Returns false if the store no longer has `stored`.
    pub(super) async fn write_catalog(
        &self,
        view: &View,
        stored: &Catalog,
        catalog: &mut Catalog,
    ) -> Result<bool, Fault> {
        catalog.review_backfills(self.reads_log.load(Relaxed));
        let changes = catalog.changes_from(stored);
        if changes.is_empty() {
            return Ok(true);
        }
        (catalog.version, catalog.format) = (random().to_be_bytes().into(), FORMAT);
        let mut arguments = vec![&stored.version[..], b"version", &catalog.version];
        arguments.extend(changes.iter().map(Vec::as_slice));
        self.fenced(view, (&AMEND, HOME), &[self.keys.catalog()], &arguments).await
    }
}
