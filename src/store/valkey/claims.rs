//! Claims, and the identities that come without one. Each shard keeps its own part of a claim, and
//! is settled by itself.

use futures_util::future::{join, try_join_all};

use super::Valkey;
use super::catalog::damaged;
use super::link::Fault;
use super::scripts::{CLAIM, LEARN};
use super::session::View;
use super::shards::{deal, list};
use crate::dedup::{Claim, Coverage, Findings, Known, Probe, Time, Twin, Unsure};
use crate::rules::Fingerprint;
use crate::store::format::valkey::{Described, Parts, Sharded};
use crate::store::format::{date_bytes, date_from};

/// What is learnt goes in small calls, so that a claim waits behind no more than one.
const LEARNT_A_CALL: usize = 500;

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
            if let Some(window) = self.view.load().catalog.windows.get(&claim.window)
                && !claim.is_only_to_look()
            {
                self.miss(&window.topic);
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
            return Ok(Findings { coverage: Coverage::NONE, ..Findings::default() });
        };
        let name: &[u8] = match probe {
            Probe::Strict => b"strict",
            Probe::Lenient => b"lenient",
            Probe::All => b"all",
            Probe::Look => b"look",
        };
        let described = self.describe(window, claim);
        let [id, made_at, description] = &described.arguments();
        // In order, so that the second of two equal identities finds the first.
        let in_shard = async |calls: &[(usize, Vec<u32>)]| {
            let mut twins = Vec::new();
            for (shard, positions) in calls {
                let arguments = [&id[..], made_at, description, name, &list(positions, |at| identities[at])];
                let reply: Vec<Vec<u8>> =
                    self.on_shard(view, &CLAIM, (window, *shard), &arguments, now).await?;
                let (found, descriptions) = reply.split_first().ok_or_else(damaged)?;
                let claims = self.read_claims(view, descriptions, now).await?;
                twins.extend(read_twins(found, positions, &claims).ok_or_else(damaged)?);
            }
            Ok::<_, Fault>(twins)
        };
        let (calls, mut shards) = (deal(window, identities.iter().copied()), Vec::new());
        for calls in calls.chunk_by(|a, b| a.0 == b.0) {
            shards.push(in_shard(calls));
        }
        let entering =
            async { if probe == Probe::Look { Ok(()) } else { self.enter(view, &described, &calls).await } };
        let (leased, twins) = join(entering, try_join_all(shards)).await;
        let mut twins = leased.and(twins)?.concat();
        twins.sort_by_key(|&(position, _)| position);
        window.forgotten_ids.void(identities, &mut twins);
        let mut coverage = window.coverage(now);
        if self.may_miss_floors(view, window) {
            coverage = Coverage { lacks: Some(Unsure::StoreAway), ..Coverage::NONE };
        }
        if !twins.is_empty() && self.may_be_overtaken(view, window.id).await? {
            coverage = coverage.behind_closed_window();
        }
        Ok(Findings { twins, coverage, unheld: 0 })
    }

    pub(super) fn describe(&self, window: &Sharded, claim: &Claim) -> Described {
        Described { claim: *claim, look_from: self.position(window, claim.partition) }
    }

    /// Notes where the claim has parts before any is made, and lists it if it is new.
    pub(super) async fn enter(
        &self,
        view: &View,
        described: &Described,
        calls: &[(usize, Vec<u32>)],
    ) -> Result<(), Fault> {
        let shards = calls.iter().fold(0, |all, (shard, _)| all | 1 << shard);
        let mut is_new = true;
        let parts = self.own_claims.entry(described.claim.id).and_modify(|_| is_new = false);
        parts.or_insert(Parts { claim: described.claim, shards: 0 }).shards |= shards;
        if is_new { self.open_lease(view, described).await } else { Ok(()) }
    }

    pub(super) async fn read_claims(
        &self,
        view: &View,
        descriptions: &[Vec<u8>],
        now: Time,
    ) -> Result<Vec<Claim>, Fault> {
        let mut claims = Vec::with_capacity(descriptions.len());
        for description in descriptions {
            let described = Described::read(description)?;
            self.lease_if_overdue(view, &described, now).await?;
            claims.push(described.claim);
        }
        Ok(claims)
    }

    /// `mode` is as learn.lua takes it.
    pub(super) async fn put_dated(
        &self,
        view: &View,
        window: &Sharded,
        records: &[(Fingerprint, Time)],
        mode: &[u8],
        now: Time,
    ) -> Result<Vec<Known>, Fault> {
        let in_shard = async |calls: &[(usize, Vec<u32>)]| {
            let (mut known, shard) = (Vec::new(), calls[0].0);
            let link = &view.groups[self.keys.shard_group(window.id, shard, window.shards.into())];
            for positions in calls.iter().flat_map(|call| call.1.chunks(LEARNT_A_CALL)).collect::<Vec<_>>() {
                let _turn = link.turn_to_learn().await;
                let dates: Vec<_> =
                    positions.iter().flat_map(|&at| date_bytes(records[at as usize].1)).collect();
                let arguments = [&list(positions, |at| records[at].0)[..], &dates, mode];
                let reply: Vec<u8> = self.on_shard(view, &LEARN, (window, shard), &arguments, now).await?;
                for &[high, low, written, claimed, date @ ..] in reply.as_chunks::<10>().0 {
                    let position =
                        *positions.get(usize::from(u16::from_be_bytes([high, low]))).ok_or_else(damaged)?;
                    known.push(Known {
                        position,
                        written: written >= 1,
                        replicated: written == 2,
                        claimed_at: (claimed == 1).then(|| date_from(date)),
                    });
                }
            }
            Ok::<_, Fault>(known)
        };
        let (calls, mut shards) = (deal(window, records.iter().map(|record| record.0)), Vec::new());
        for calls in calls.chunk_by(|a, b| a.0 == b.0) {
            shards.push(in_shard(calls));
        }
        let mut known = try_join_all(shards).await?.concat();
        known.sort_unstable_by_key(|known| known.position);
        Ok(known)
    }
}

fn read_twins(found: &[u8], positions: &[u32], claims: &[Claim]) -> Option<Vec<(u32, Twin)>> {
    let twin = |&[high, low, kind, value @ ..]: &[u8; 9]| {
        let twin = match kind {
            0 | 1 => Twin::Written { date: date_from(value), replicated: kind == 0 },
            2 => Twin::SameBatch,
            _ => Twin::Claimed(*claims.get(date_from(value).0 as usize)?),
        };
        Some((*positions.get(usize::from(u16::from_be_bytes([high, low])))?, twin))
    };
    found.as_chunks().0.iter().map(twin).collect()
}
