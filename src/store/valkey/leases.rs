//! The end of a claim: its settlement, its transaction's, or its lease running out.

use std::time::Duration;

use futures_util::future::{join, try_join_all};
use futures_util::{StreamExt, stream};

use super::Valkey;
use super::catalog::{damaged, decode};
use super::link::Fault;
use super::scripts::{LEASE, SETTLE};
use super::session::View;
use super::shards::listed;
use crate::dedup::{Claim, ClaimId, ClaimState, Expired, Position, Serial, Settlement, Time, WindowId};
use crate::store::format::valkey::{Described, Parts, encode};
use crate::store::format::{date_bytes, date_from};

/// Longer than a look-up in the log takes.
const HANDED_OVER_FOR: Duration = Duration::from_secs(30);
const HANDED_OVER_MAX: &[u8] = b"256";
/// A claim that is still open this long after its lease may have lost that lease in a failover.
const OVERDUE_AFTER: Duration = Duration::from_secs(1);
const SETTLED_AT_ONCE: usize = 32;
const STATES: [ClaimState; 3] = [ClaimState::InFlight, ClaimState::InDoubt, ClaimState::Joined];

fn state_bytes(state: ClaimState, expires_at: Time) -> Vec<u8> {
    let number = STATES.iter().take_while(|&&other| other != state).count() as u8;
    [&[number][..], &date_bytes(expires_at)].concat()
}

impl Described {
    fn bytes(&self) -> Vec<u8> {
        [state_bytes(self.claim.state, self.claim.expires_at), encode(self)].concat()
    }

    pub fn read(bytes: &[u8]) -> Result<Self, Fault> {
        let (&[state, expires_at @ ..], rest) = bytes.split_first_chunk::<7>().ok_or_else(damaged)?;
        let mut described: Self = decode(rest)?;
        described.claim.state = *STATES.get(usize::from(state)).ok_or_else(damaged)?;
        described.claim.expires_at = date_from(expires_at);
        Ok(described)
    }

    /// What a script needs to open the claim in a shard.
    pub fn arguments(&self) -> [Vec<u8>; 3] {
        [self.claim.id.to_be_bytes().into(), self.claim.made_at.0.to_string().into(), self.bytes()]
    }
}

impl Valkey {
    async fn on_lease(
        &self,
        view: &View,
        action: &[u8],
        claim: ClaimId,
        rest: &[&[u8]],
    ) -> Result<(), Fault> {
        let group = self.keys.lease_group(claim);
        view.groups[group]
            .run(&LEASE, &self.keys.leases(group), &[&[action, &claim.to_be_bytes()], rest].concat())
            .await
    }

    pub(super) async fn open_lease(&self, view: &View, described: &Described) -> Result<(), Fault> {
        let Claim { id, expires_at, .. } = described.claim;
        self.on_lease(view, b"open", id, &[&described.bytes(), expires_at.0.to_string().as_bytes()]).await
    }

    pub(super) async fn lease_if_overdue(
        &self,
        view: &View,
        described: &Described,
        now: Time,
    ) -> Result<(), Fault> {
        match now > described.claim.expires_at + OVERDUE_AFTER {
            true => self.open_lease(view, described).await,
            false => Ok(()),
        }
    }

    pub(super) async fn leased(&self, view: &View, claim: ClaimId) -> Result<Option<Claim>, Fault> {
        let group = self.keys.lease_group(claim);
        let [claims, _] = self.keys.leases(group);
        let found: Option<Vec<u8>> =
            view.groups[group].query(redis::cmd("HGET").arg(claims).arg(&claim.to_be_bytes()[..])).await?;
        found.map(|bytes| Ok(Described::read(&bytes)?.claim)).transpose()
    }

    pub(super) async fn all_leased(&self, view: &View) -> Result<Vec<Claim>, Fault> {
        let list = async |group: usize| {
            let [claims, _] = self.keys.leases(group);
            view.groups[group].query::<Vec<Vec<u8>>>(redis::cmd("HVALS").arg(claims)).await
        };
        let descriptions = try_join_all(self.keys.lease_groups().map(list)).await?.concat();
        descriptions.iter().map(|description| Ok(Described::read(description)?.claim)).collect()
    }

    /// Has a claim that is in flight handed over before its lease is out.
    pub(super) async fn hasten(&self, view: &View, claim: ClaimId, now: Time) -> Result<(), Fault> {
        self.on_lease(view, b"hasten", claim, &[now.0.to_string().as_bytes()]).await
    }

    /// Whether a write that was claimed in a closed window may still land. None is claimed there after
    /// the barrier, so one look that finds none is enough.
    pub(super) async fn may_be_overtaken(&self, view: &View, window: WindowId) -> Result<bool, Fault> {
        if self.local.get(&window).is_some_and(|local| local.follows_no_write) {
            return Ok(false);
        }
        let is_straggler = |claim: &Claim| {
            claim.state == ClaimState::InFlight && !view.catalog.windows.contains_key(&claim.window)
        };
        if self.all_leased(view).await?.iter().any(is_straggler) {
            return Ok(true);
        }
        self.local.entry(window).or_default().follows_no_write = true;
        Ok(false)
    }

    /// What fails is tried again when the store is back, so that twins need not wait for the lease.
    pub(super) async fn settle_claim(
        &self,
        id: ClaimId,
        settlement: Settlement,
        now: Time,
    ) -> Result<(), Fault> {
        let own = match settlement {
            Settlement::Unplaced => self.own_claims.get(&id).map(|parts| *parts),
            _ => self.own_claims.remove(&id).map(|(_, parts)| parts),
        };
        let settling = async {
            let view = self.session().await?;
            let parts = match own {
                Some(parts) => Some(parts),
                None => self.leased(&view, id).await?.map(|claim| Parts { claim, shards: u64::MAX }),
            };
            let Some(parts) = parts else { return Ok(()) };
            if let (Settlement::Join { expires_at, .. }, Some(serial)) =
                (settlement, parts.claim.transaction.serial())
            {
                let (group, key) = self.keys.transaction(serial);
                let lifetime = (expires_at.since(now) + HANDED_OVER_FOR).as_millis() as i64;
                let mut joining = redis::pipe();
                view.groups[group]
                    .pipeline::<()>(joining.atomic().sadd(&key, encode(&parts)).pexpire(&key, lifetime))
                    .await?;
            }
            self.settle_parts(&view, &parts, settlement, None, now).await
        };
        settling.await.inspect_err(|_| {
            self.own_claims.remove(&id);
            // After `Unplaced` has failed, no other settlement follows.
            let in_doubt = Settlement::Doubt { expires_at: now };
            self.miss_settlement(id, if settlement == Settlement::Unplaced { in_doubt } else { settlement });
        })
    }

    async fn settle_parts(
        &self,
        view: &View,
        parts: &Parts,
        settlement: Settlement,
        only_in: Option<ClaimState>,
        now: Time,
    ) -> Result<(), Fault> {
        let (claim, window) = (&parts.claim, view.catalog.windows.get(&parts.claim.window));
        if let Some((offset, window)) = settlement.end_offset().zip(window) {
            self.share_end(view, window, claim.partition, offset).await?;
        }
        let action = match settlement {
            Settlement::Remember { replicated: false, .. } => "unreplicated",
            Settlement::Remember { .. } => "remember",
            Settlement::Found { .. } => "found",
            Settlement::Release => "release",
            Settlement::Join { .. } => "join",
            Settlement::Doubt { .. } => "doubt",
            Settlement::Unplaced => {
                return self.on_parts(view, parts, [b"unplaced", b"", b""], now).await.map(drop);
            }
        };
        let next = settlement.next();
        let state = match settlement {
            Settlement::Found { date } => date_bytes(date).into(),
            _ => next.map(|(state, expires_at)| state_bytes(state, expires_at)).unwrap_or_default(),
        };
        let only_in = only_in.map(|state| state_bytes(state, now)[..1].to_vec()).unwrap_or_default();
        let lease = async {
            match next {
                Some((_, at)) => {
                    self.on_lease(view, b"change", claim.id, &[&state, at.0.to_string().as_bytes()]).await
                }
                None => self.on_lease(view, b"close", claim.id, &[]).await,
            }
        };
        let arguments = [action.as_bytes(), &state, &only_in];
        // A lease that ends goes last, so that a failure leaves it to find the parts by.
        if next.is_some() {
            let (settled, leased) = join(self.on_parts(view, parts, arguments, now), lease).await;
            settled.and(leased)?;
        } else {
            self.on_parts(view, parts, arguments, now).await?;
            lease.await?;
        }
        if let Some((offset, window)) = settlement.end_offset().zip(window) {
            self.note_position(window, claim.partition, Position { offset, at: claim.made_at });
        }
        Ok(())
    }

    /// Returns the lists that the shards answer with.
    async fn on_parts(
        &self,
        view: &View,
        parts: &Parts,
        arguments: [&[u8]; 3],
        now: Time,
    ) -> Result<Vec<Vec<u8>>, Fault> {
        let Some(window) = view.catalog.windows.get(&parts.claim.window) else { return Ok(Vec::new()) };
        let id = parts.claim.id.to_be_bytes();
        let arguments = [&id[..], arguments[0], arguments[1], arguments[2]];
        let mut calls = Vec::new();
        for shard in (0..window.shards.into()).filter(|shard| parts.shards >> shard & 1 == 1) {
            calls.push(self.on_shard::<Vec<Vec<u8>>>(view, &SETTLE, (window, shard), &arguments, now));
        }
        Ok(try_join_all(calls).await?.concat())
    }

    pub(super) async fn finish_transaction(
        &self,
        serial: Serial,
        settlement: Settlement,
        now: Time,
    ) -> Result<(), Fault> {
        let view = &*self.session().await?;
        let (group, key) = self.keys.transaction(serial);
        let (members,): (Vec<Vec<u8>>,) =
            view.groups[group].pipeline(redis::pipe().atomic().smembers(&key).del(&key).ignore()).await?;
        let settle = async |member: Vec<u8>| {
            self.settle_parts(view, &decode(&member)?, settlement, Some(ClaimState::Joined), now).await
        };
        let mut settled = stream::iter(members).map(settle).buffer_unordered(SETTLED_AT_ONCE);
        while let Some(outcome) = settled.next().await {
            outcome?;
        }
        Ok(())
    }

    /// Hands each expired claim to one replica, and to another if it is not settled in time.
    pub async fn take_expired(&self) -> Result<Vec<Expired>, Fault> {
        let (view, now) = (&*self.session().await?, self.clock.now());
        let times = &[now, now + HANDED_OVER_FOR].map(|time| time.0.to_string());
        let take = async |group: usize| {
            let arguments = [b"take", times[0].as_bytes(), times[1].as_bytes(), HANDED_OVER_MAX];
            view.groups[group].run::<Vec<Vec<u8>>>(&LEASE, &self.keys.leases(group), &arguments).await
        };
        let mut expired = Vec::new();
        for description in try_join_all(self.keys.lease_groups().map(take)).await?.concat() {
            let Described { claim, look_from } = Described::read(&description)?;
            let Some(window) = view.catalog.windows.get(&claim.window) else {
                self.on_lease(view, b"close", claim.id, &[]).await?;
                continue;
            };
            let (state, again_at) = (state_bytes(ClaimState::InDoubt, claim.expires_at), times[1].as_bytes());
            let lists = self
                .on_parts(view, &Parts { claim, shards: u64::MAX }, [b"expire", &state, b""], now)
                .await?;
            self.on_lease(view, b"change", claim.id, &[&state, again_at]).await?;
            // Each shard answers with its list of identities, and then with that of keys.
            let [identities, keys] = [0, 1]
                .map(|first| lists.iter().skip(first).step_by(2).flat_map(|list| listed(list)).collect());
            expired.push(Expired {
                claim,
                topic: window.topic.clone(),
                look_from,
                identities,
                keys,
                may_grow: now < claim.expires_at,
            });
        }
        Ok(expired)
    }
}
