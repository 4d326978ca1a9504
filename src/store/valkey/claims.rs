//! Claims and tombstones. Each shard keeps its own part of a claim, and is settled by itself.

use std::time::Instant;

use futures_util::future::{join, try_join_all};

use super::Valkey;
use super::catalog::{Window, damaged};
use super::leases::{Described, Place};
use super::link::Fault;
use super::scripts::{BURY, CLAIM};
use super::session::View;
use super::shards::{IDENTITIES_A_CALL, date_from, deal, list};
use crate::dedup::{Claim, ClaimState, Findings, Probe, Time, Twin};
use crate::rules::Fingerprint;

impl Valkey {
    pub(super) async fn hold(
        &self,
        claim: &Claim,
        identities: &[Fingerprint],
        probe: Probe,
        now: Time,
    ) -> Result<Findings, Fault> {
        let holding = async { self.hold_in(&*self.session().await?, claim, identities, probe, now).await };
        holding.await.inspect_err(|_| {
            if let Some(window) = self.view.load().catalog.windows.get(&claim.window) {
                self.miss(&window.info.topic, &[]);
            }
        })
    }

    async fn hold_in(
        &self,
        view: &View,
        claim: &Claim,
        identities: &[Fingerprint],
        probe: Probe,
        now: Time,
    ) -> Result<Findings, Fault> {
        // With its window closed, nothing says whether the batch has twins in the next one.
        let Some(window) = view.catalog.windows.get(&claim.window) else {
            return Ok(Findings { warming: true, ..Findings::default() });
        };
        let probe: &[u8] = match probe {
            Probe::Strict { extend: false } => b"",
            Probe::Strict { extend: true } => b"e",
            Probe::Lenient { extend: false } => b"l",
            Probe::Lenient { extend: true } => b"le",
            Probe::Forced => b"f",
        };
        let described = Described { claim: *claim, look_from: self.position(window, claim.partition) };
        let [id, made_at, description] = &described.arguments();
        let in_shard = async |(shard, positions): &(usize, Vec<u32>)| {
            let mut twins = Vec::new();
            for positions in positions.chunks(IDENTITIES_A_CALL) {
                let arguments = [&id[..], made_at, description, probe, &list(positions, |at| identities[at])];
                let reply: Vec<Vec<u8>> =
                    self.on_shard(view, &CLAIM, (window, *shard), &arguments, now).await?;
                self.read_twins(view, window, &reply, (positions, &mut twins), now).await?;
            }
            Ok::<_, Fault>(twins)
        };
        let shards = deal(window, identities.iter().copied());
        let mut calls = Vec::with_capacity(shards.len());
        for shard in &shards {
            calls.push(in_shard(shard));
        }
        let (leased, twins) = join(self.enter(view, &described, &shards), try_join_all(calls)).await;
        let mut twins = leased.and(twins)?.concat();
        twins.sort_by_key(|&(position, _)| position);
        Ok(Findings { twins, warming: window.info.gap.is_some(), unheld: 0 })
    }

    /// Notes where the claim has parts before any is made, and lists it if it is new.
    async fn enter(
        &self,
        view: &View,
        described: &Described,
        shards: &[(usize, Vec<u32>)],
    ) -> Result<(), Fault> {
        let shards = shards.iter().fold(0, |all, (shard, _)| all | 1 << shard);
        let mut is_new = true;
        let place = self.own_claims.entry(described.claim.id).and_modify(|_| is_new = false);
        place.or_insert(Place { claim: described.claim, shards: 0 }).shards |= shards;
        if is_new { self.open_lease(view, described).await } else { Ok(()) }
    }

    async fn read_twins(
        &self,
        view: &View,
        window: &Window,
        reply: &[Vec<u8>],
        (positions, twins): (&[u32], &mut Vec<(u32, Twin)>),
        now: Time,
    ) -> Result<(), Fault> {
        let (found, descriptions) = reply.split_first().ok_or_else(damaged)?;
        let mut claims = Vec::with_capacity(descriptions.len());
        for description in descriptions {
            let described = Described::read(description)?;
            self.lease_if_overdue(view, &described, now).await?;
            let claim = described.claim;
            // Its own transaction's tombstone may be among the writes that the store has lost.
            let unsound = claim.state == ClaimState::Joined && claim.made_at < window.sound_from();
            claims.push(if unsound {
                Claim { transaction: Some(0), state: ClaimState::InDoubt, ..claim }
            } else {
                claim
            });
        }
        for &[high, low, kind, value @ ..] in found.as_chunks::<9>().0 {
            let twin = match kind {
                0 => Twin::Written { age: now.since(date_from(value)) },
                1 => Twin::SameBatch,
                _ => Twin::Claimed(*claims.get(date_from(value).0 as usize).ok_or_else(damaged)?),
            };
            let position = positions.get(usize::from(u16::from_be_bytes([high, low]))).ok_or_else(damaged)?;
            twins.push((*position, twin));
        }
        Ok(())
    }

    /// While no replica can use the store, this succeeds, and is made up for before any can again.
    pub(super) async fn bury_keys(
        &self,
        topic: &str,
        keys: &[Fingerprint],
        claim: Option<&Claim>,
        now: Time,
    ) -> Result<(), Fault> {
        let burying = async {
            loop {
                // In a quarantine or at a barrier, another replica may still drop by the old primary or window.
                let mut view = self.session().await?;
                if claim.is_none() && !view.by_topic.contains_key(topic) {
                    // Another replica may have opened the topic's window just now.
                    let _in_order = self.amending.lock().await;
                    self.refresh_catalog(&self.view_to_amend()).await?;
                    view = self.view.load_full();
                }
                self.bury_in_topic(&view, topic, keys, claim, now.max(self.clock.now())).await?;
                if self.view.load().catalog.head.barrier == view.catalog.head.barrier {
                    return Ok(());
                }
            }
        };
        burying.await.or_else(|fault| {
            self.miss(topic, keys);
            let down =
                self.view.load().down_for_all.as_ref().is_some_and(|down| down.contains(&Instant::now()));
            if down { Ok(()) } else { Err(fault) }
        })
    }

    pub(super) async fn bury_in_topic(
        &self,
        view: &View,
        topic: &str,
        keys: &[Fingerprint],
        claim: Option<&Claim>,
        now: Time,
    ) -> Result<(), Fault> {
        for window in view.by_topic.get(topic).into_iter().flatten() {
            let shards = deal(window, keys.iter().copied());
            let mut holder = Vec::new();
            if let Some(&claim) = claim.filter(|claim| claim.window == window.info.id) {
                let described = Described { claim, look_from: None };
                self.enter(view, &described, &shards).await?;
                holder.extend(described.arguments());
            }
            let in_shard = async |(shard, positions): (usize, Vec<u32>)| {
                for positions in positions.chunks(IDENTITIES_A_CALL) {
                    let list = list(positions, |at| keys[at]);
                    let mut arguments = vec![&list[..], b""];
                    arguments.extend(holder.iter().map(Vec::as_slice));
                    self.on_shard::<()>(view, &BURY, (window, shard), &arguments, now).await?;
                }
                Ok::<_, Fault>(())
            };
            try_join_all(shards.into_iter().map(in_shard)).await?;
        }
        Ok(())
    }
}
