//! Floors. A key's marks and holders are all in that key's shard, so one call reads or changes them.

use futures_util::future::try_join_all;

use super::Valkey;
use super::catalog::damaged;
use super::link::{Fault, FaultKind};
use super::scripts::{HOLD, KEYS, MARK, MARK_WHEN_FULL, Script};
use super::session::View;
use super::shards::{deal, list};
use crate::dedup::floor::{KeyState, Marking, WRITE_MAY_LINGER, partition_key};
use crate::dedup::{Claim, Time, Unclaimed, WindowId};
use crate::rules::Fingerprint;
use crate::store::format::PackedMark;
use crate::store::format::valkey::Sharded;

impl Valkey {
    pub(super) async fn hold_floors(
        &self,
        claim: &Claim,
        keys: &[Fingerprint],
        now: Time,
    ) -> Result<(), Fault> {
        let view = &*self.session().await?;
        let window = view.catalog.still_open(claim.window)?;
        self.note_floors(view, window);
        let (calls, described) = (deal(window, keys.iter().copied()), self.describe(window, claim));
        self.enter(view, &described, &calls).await?;
        let [id, made_at, description] = &described.arguments();
        let hold = async |(shard, positions): (usize, Vec<u32>)| {
            let arguments = [&id[..], made_at, description, &list(&positions, |at| keys[at])];
            self.on_shard::<()>(view, &HOLD, (window, shard), &arguments, now).await
        };
        try_join_all(calls.into_iter().map(hold)).await.map(drop)
    }

    pub(super) async fn read_keys(
        &self,
        id: WindowId,
        records: &[(Fingerprint, Fingerprint)],
        now: Time,
    ) -> Result<Vec<KeyState>, Fault> {
        let view = &*self.session().await?;
        let window = view.catalog.still_open(id)?;
        let read = async |(shard, positions): (usize, Vec<u32>)| {
            let mut addresses = Vec::with_capacity(positions.len() * KeyState::MARKS * Fingerprint::LEN);
            for (key, identity) in positions.iter().map(|&at| records[at as usize]) {
                KeyState::addresses(key, identity)
                    .iter()
                    .for_each(|address| addresses.extend(address.as_bytes()));
            }
            let arguments = [&list(&positions, |at| records[at].0)[..], &addresses];
            let reply: Vec<Vec<u8>> = self.on_shard(view, &KEYS, (window, shard), &arguments, now).await?;
            let claims = self.read_claims(view, reply.get(2..).ok_or_else(damaged)?, now).await?;
            Ok::<_, Fault>((positions, reply, claims))
        };
        let mut states = vec![KeyState::default(); records.len()];
        let calls = deal(window, records.iter().map(|record| record.0));
        for (positions, reply, claims) in try_join_all(calls.into_iter().map(read)).await? {
            let position =
                |at: usize| positions.get(at).map(|&position| position as usize).ok_or_else(damaged);
            let number = |high, low| usize::from(u16::from_be_bytes([high, low]));
            for &[a, b, c, d] in reply[0].as_chunks().0 {
                states[position(number(a, b))?].holders.push(*claims.get(number(c, d)).ok_or_else(damaged)?);
            }
            for [a, b, mark @ ..] in reply[1].as_chunks::<44>().0 {
                let state = &mut states[position(number(*a, *b) / KeyState::MARKS)?];
                *state.marks_mut()[number(*a, *b) % KeyState::MARKS] =
                    PackedMark::from_bytes(mark).map(Into::into);
            }
        }
        let swept_before = window.oldest(self.clock.now());
        states.iter_mut().for_each(|state| state.swept_before = swept_before);
        Ok(states)
    }

    pub(super) async fn put_marks(
        &self,
        view: &View,
        (script, window): (&Script, &Sharded),
        markings: &[Marking],
        now: Time,
    ) -> Result<(), Fault> {
        if markings.iter().any(|marking| marking.at == marking.key) {
            self.note_floors(view, window);
        }
        // A call's conditions may rest on the floors that the one before it has raised.
        let in_shard = async |calls: &[(usize, Vec<u32>)]| {
            for (shard, positions) in calls {
                let (mut packed, mut all_need_floors) = (Vec::with_capacity(positions.len() * 67), true);
                for Marking { key, at, mark, needs_floor } in
                    positions.iter().map(|&at| markings[at as usize])
                {
                    packed.push(needs_floor.into());
                    packed.extend([*key.as_bytes(), *at.as_bytes()].as_flattened());
                    packed.extend(PackedMark::from(mark).as_bytes());
                    all_need_floors &= needs_floor;
                }
                let arguments = [&packed[..], if all_need_floors { b"1" } else { b"0" }];
                self.on_shard::<()>(view, script, (window, *shard), &arguments, now).await?;
            }
            Ok::<_, Fault>(())
        };
        let (calls, mut shards) = (deal(window, markings.iter().map(|marking| marking.key)), Vec::new());
        for calls in calls.chunk_by(|a, b| a.0 == b.0) {
            shards.push(in_shard(calls));
        }
        try_join_all(shards).await.map(drop)
    }

    pub(super) async fn pass_unclaimed(
        &self,
        topic: &str,
        batch: &Unclaimed,
        now: Time,
    ) -> Result<(), Fault> {
        let telling = async {
            loop {
                // In a quarantine or at a barrier, another replica may still drop by the old primary or window.
                let mut view = self.session().await?;
                if !view.by_topic.contains_key(topic) {
                    // Another replica may have opened the topic's window just now.
                    let _in_order = self.amending.lock().await;
                    self.refresh_catalog(&self.view_to_amend()).await?;
                    view = self.view.load_full();
                }
                if let Some((id, rule)) = batch.topic_id.zip(view.catalog.head.history.rules().find(topic))
                    && !view.by_topic.contains_key(topic)
                {
                    self.open_window(topic, id, rule, now).await?;
                    continue;
                }
                for window in view.by_topic.get(topic).into_iter().flatten() {
                    self.put_unclaimed(&view, window, batch, now.max(self.clock.now())).await?;
                }
                if self.view.load().catalog.head.barrier == view.catalog.head.barrier {
                    return Ok(());
                }
            }
        };
        telling.await.or_else(|fault| self.put_off(topic, batch).then_some(()).ok_or(fault))
    }

    async fn put_unclaimed(
        &self,
        view: &View,
        window: &Sharded,
        batch: &Unclaimed,
        now: Time,
    ) -> Result<(), Fault> {
        match self.put_marks(view, (&MARK, window), &batch.markings, now).await {
            // One mark for the whole partition, so that a full store neither grows nor stops the writes.
            Err(fault) if fault.kind == FaultKind::Full => {
                let all_keys = Marking::unplaced(partition_key(batch.partition), now + WRITE_MAY_LINGER);
                self.put_marks(view, (&MARK_WHEN_FULL, window), &[all_keys], now).await
            }
            Err(fault) => Err(fault),
            Ok(()) => self.put_unproven(view, window, &batch.identities, now).await,
        }
    }

    /// A full store does without them.
    pub(super) async fn put_unproven(
        &self,
        view: &View,
        window: &Sharded,
        identities: &[Fingerprint],
        now: Time,
    ) -> Result<(), Fault> {
        let dated: Vec<_> = identities.iter().map(|&identity| (identity, now)).collect();
        match self.put_dated(view, window, &dated, b"unreplicated", now).await {
            Err(fault) if fault.kind != FaultKind::Full => Err(fault),
            _ => Ok(()),
        }
    }
}
