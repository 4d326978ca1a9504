//! Claims: the identities of writes whose outcome is not yet known.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::Memory;
use super::archive::Fact;
use super::journal::Change;
use super::shard::Kind;
use super::table::Entry;
use super::windows::{Terms, Window};
use crate::dedup::{
    Claim, ClaimId, ClaimState, Expired, Findings, Position, Probe, RETRY_EXPECTED_WITHIN, Serial,
    Settlement, Time, Twin,
};
use crate::rules::Fingerprint;

/// Beyond this many batches in open transactions, further ones are not remembered.
const JOINED_MAX: usize = 250_000;

pub struct Held {
    claim: Claim,
    window: Arc<Window>,
    look_from: Option<Position>,
    identities: Vec<Fingerprint>,
    /// Keys held for tombstones.
    graves: Vec<Fingerprint>,
    handed_over: bool,
}

/// What a slot has room for. `Memory::next_unique` sees to it that no two claims share one.
pub fn short(claim: ClaimId) -> u32 {
    claim as u32
}

impl Memory {
    pub(super) fn hold(
        &self,
        claim: &Claim,
        identities: &[Fingerprint],
        probe: Probe,
        now: Time,
    ) -> Findings {
        let Some(window) = self.window_by_id(claim.window) else { return Findings::default() };
        let _in_order = window.order.read();
        let (terms, look_from) = {
            let state = window.state.lock();
            let position = state.saved.info.positions.get(&claim.partition);
            (state.terms(self.table.horizon(), now), position.copied())
        };
        self.enter(claim, &window, look_from);
        let mut findings = Findings { warming: terms.warming || self.is_restoring(), ..Findings::default() };
        let (mut held, mut seen) = (Vec::with_capacity(identities.len()), Vec::new());
        let (lenient, extend, forced) = match probe {
            Probe::Strict { extend } => (false, extend, false),
            Probe::Lenient { extend } => (true, extend, false),
            Probe::Forced => (false, false, true),
        };
        self.table.each(identities, window.id.0, now, |position, spot| {
            let mut found = |twin| findings.twins.push((position as u32, twin));
            if let Some(Entry { kind, date }) = spot.entry()
                && date >= terms.believed_from
                && (kind == Kind::Replicated || (lenient && kind == Kind::Unreplicated))
            {
                found(Twin::Written { age: now.since(date) });
                if extend && kind == Kind::Replicated {
                    seen.push(identities[position]);
                }
                if !forced {
                    return;
                }
            }
            let mut own = false;
            for other in spot.claims() {
                own |= other == short(claim.id);
                // Only the id is known under the shard's lock. The rest is filled in below.
                found(if other == short(claim.id) {
                    Twin::SameBatch
                } else {
                    Twin::Claimed(unknown(other, claim))
                });
            }
            match own || spot.hold(short(claim.id)) {
                true if !own => held.push(identities[position]),
                true => {}
                false => findings.unheld += 1,
            }
        });
        self.journal.append(&Change::Claimed { claim: *claim, look_from }, &held);
        self.attach(claim, &window, held, |held| &mut held.identities, now);
        self.extend(&window, &seen, now);
        self.fill_in(&mut findings);
        findings
    }

    fn fill_in(&self, findings: &mut Findings) {
        let mut latest: Option<Claim> = None;
        for (_, twin) in &mut findings.twins {
            let Twin::Claimed(other) = twin else { continue };
            if latest.is_none_or(|latest| short(latest.id) != short(other.id)) {
                latest = self.claims.get(&short(other.id)).map(|held| held.claim);
            }
            *other = latest.unwrap_or(*other);
        }
    }

    /// A claim is listed before it holds any slot, and until it holds none.
    pub(super) fn enter(&self, claim: &Claim, window: &Arc<Window>, look_from: Option<Position>) {
        self.claims.entry(short(claim.id)).or_insert_with(|| Held {
            claim: *claim,
            window: window.clone(),
            look_from,
            identities: Vec::new(),
            graves: Vec::new(),
            handed_over: false,
        });
    }

    pub(super) fn attach(
        &self,
        claim: &Claim,
        window: &Window,
        mut keys: Vec<Fingerprint>,
        list: fn(&mut Held) -> &mut Vec<Fingerprint>,
        now: Time,
    ) {
        let Some(mut held) = self.claims.get_mut(&short(claim.id)) else {
            return self.release(claim.id, window, &keys, now);
        };
        match list(&mut held) {
            list if list.is_empty() => *list = keys,
            list => list.append(&mut keys),
        }
    }

    /// Holds keys for a claim's tombstones.
    pub(super) fn hold_graves(&self, claim: &Claim, window: &Arc<Window>, keys: &[Fingerprint], now: Time) {
        self.enter(claim, window, None);
        self.table.each(keys, window.id.0, now, |_, spot| {
            if !spot.claims().any(|other| other == short(claim.id)) {
                spot.hold(short(claim.id));
            }
        });
        self.attach(claim, window, keys.to_vec(), |held| &mut held.graves, now);
    }

    fn release(&self, claim: ClaimId, window: &Window, keys: &[Fingerprint], now: Time) {
        self.table.each(keys, window.id.0, now, |_, spot| spot.release(short(claim)));
    }

    pub(super) fn state_of(&self, claim: ClaimId) -> Option<ClaimState> {
        self.claims.get(&short(claim)).filter(|held| held.claim.id == claim).map(|held| held.claim.state)
    }

    pub(super) fn settle_claim(&self, id: ClaimId, mut settlement: Settlement, now: Time) {
        let listed = || self.claims.get_mut(&short(id)).filter(|held| held.claim.id == id);
        let Some(window) = listed().map(|held| held.window.clone()) else { return };
        let _in_order = window.order.read();
        let Some(mut held) = listed() else { return };
        let before = held.claim;
        let joins = before.state != ClaimState::Joined && matches!(settlement, Settlement::Join { .. });
        if joins && self.joined.load(Relaxed) >= JOINED_MAX {
            settlement = Settlement::Doubt { expires_at: now };
        }
        self.journal.append(&Change::Settled { claim: id, settlement, at: now }, &[]);
        let (state, expires_at) = match settlement {
            Settlement::Join { expires_at } => (ClaimState::Joined, expires_at),
            Settlement::Doubt { expires_at } => (ClaimState::InDoubt, expires_at),
            Settlement::Remember { .. } | Settlement::Release => (ClaimState::InFlight, before.expires_at),
        };
        if before.state == ClaimState::Joined && state != ClaimState::Joined {
            self.joined.fetch_sub(1, Relaxed);
        }
        held.claim.expires_at = expires_at;
        if state == ClaimState::InDoubt {
            held.claim.state = state;
            return;
        }
        // A tombstone's hold must be gone before the claim can justify a drop.
        let graves = std::mem::take(&mut held.graves);
        if state == ClaimState::Joined {
            self.release(id, &window, &graves, now);
            held.claim.state = state;
            drop(held);
            return self.note_joined(&before, before.state != ClaimState::Joined);
        }
        held.claim.state = state;
        let identities = std::mem::take(&mut held.identities);
        drop(held);
        self.release(id, &window, &graves, now);
        match settlement {
            Settlement::Remember { replicated, end_offset } => {
                self.remember(&before, &window, identities, (replicated, end_offset), now);
            }
            _ => self.release(id, &window, &identities, now),
        }
        self.claims.remove(&short(id));
    }

    pub(super) fn note_joined(&self, claim: &Claim, newly: bool) {
        if let Some(serial) = claim.transaction.filter(|_| newly) {
            self.joined.fetch_add(1, Relaxed);
            self.transactions.entry(serial).or_default().push(claim.id);
        }
    }

    fn remember(
        &self,
        claim: &Claim,
        window: &Window,
        mut identities: Vec<Fingerprint>,
        (replicated, end_offset): (bool, Option<i64>),
        now: Time,
    ) {
        let Terms { span, lane, oldest, .. } = self.terms(window, now);
        // Not a transaction's commit, which may be a later one than its own if the store missed that.
        let date = claim.made_at;
        let entry = Entry { kind: if replicated { Kind::Replicated } else { Kind::Unreplicated }, date };
        let (mut voided, mut replaced) = (Vec::new(), Vec::new());
        self.table.each(&identities, window.id.0, now, |position, spot| {
            let old = spot.entry().filter(|old| old.kind != Kind::Buried && old.date >= oldest);
            if old.is_some_and(|old| old.kind == Kind::Replicated && (!replicated || old.date > date)) {
                spot.release(short(claim.id));
                voided.push(position);
            } else if spot.commit(short(claim.id), entry, lane) {
                replaced.extend(old.map(|old| old.date));
            } else {
                voided.push(position);
            }
        });
        for position in voided.into_iter().rev() {
            identities.swap_remove(position);
        }
        self.archive.append(span, &Fact::Written { window: window.id, date, replicated }, &identities);
        let mut state = window.state.lock();
        replaced.into_iter().for_each(|date| state.census.remove(date));
        state.census.add(date, identities.len() as u64, now);
        if let Some(offset) = end_offset {
            state.saved.advance(claim.partition, Position { offset, at: claim.made_at });
        }
    }

    pub(super) fn finish_transaction(&self, serial: Serial, settlement: Settlement, now: Time) {
        for claim in self.transactions.remove(&serial).map(|(_, claims)| claims).unwrap_or_default() {
            if self.state_of(claim) == Some(ClaimState::Joined) {
                self.settle_claim(claim, settlement, now);
            }
        }
    }

    /// Hands each claim over once. The caller releases it, after looking in the log if it can.
    pub fn take_expired(&self, now: Time) -> Vec<Expired> {
        let mut expired = Vec::new();
        for mut held in
            self.claims.iter_mut().filter(|held| !held.handed_over && held.claim.expires_at <= now)
        {
            held.handed_over = true;
            let Held { claim, window, look_from, identities, .. } = &*held;
            let (topic, topic_id) = (window.topic.clone(), window.topic_id);
            expired.push(Expired {
                claim: *claim,
                topic,
                topic_id,
                look_from: *look_from,
                identities: identities.clone(),
            });
        }
        expired.sort_unstable_by_key(|expired| expired.claim.id);
        for Expired { claim, .. } in &expired {
            self.settle_claim(claim.id, Settlement::Doubt { expires_at: claim.expires_at }, now);
            if let Some(serial) = claim.transaction {
                self.transactions.remove_if_mut(&serial, |_, claims| {
                    claims.retain(|&other| other != claim.id);
                    claims.is_empty()
                });
            }
        }
        expired
    }

    fn all_claims(&self) -> Vec<(Claim, Arc<Window>)> {
        let mut claims: Vec<_> = self.claims.iter().map(|held| (held.claim, held.window.clone())).collect();
        claims.sort_unstable_by_key(|(claim, _)| claim.id);
        claims
    }

    /// After a restart, what was in flight is in doubt.
    pub(super) fn doubt_claims(&self, now: Time) {
        for (claim, window) in self.all_claims() {
            let settlement = match claim.state {
                _ if window.state.lock().closed => Settlement::Release,
                ClaimState::Joined => continue,
                _ if claim.owner.is_some() => Settlement::Doubt { expires_at: now + RETRY_EXPECTED_WITHIN },
                _ => Settlement::Doubt { expires_at: now },
            };
            self.settle_claim(claim.id, settlement, now);
        }
    }

    /// For when the transactions that claims have joined are no longer known.
    pub(super) fn doubt_transactions(&self, now: Time) {
        let mut serials: Vec<_> = self.transactions.iter().map(|claims| *claims.key()).collect();
        serials.sort_unstable();
        for serial in serials {
            self.finish_transaction(serial, Settlement::Doubt { expires_at: now }, now);
        }
    }

    pub(super) fn snapshot_claims(&self, now: Time) {
        for (claim, window) in self.all_claims() {
            let _no_other_change = window.order.write();
            let Some(held) = self.claims.get(&short(claim.id)) else { continue };
            let still_held = |keys: &[Fingerprint]| {
                let mut kept = Vec::with_capacity(keys.len());
                self.table.each(keys, window.id.0, now, |position, spot| {
                    kept.extend(
                        spot.claims().any(|other| other == short(claim.id)).then_some(keys[position]),
                    );
                });
                kept
            };
            let change = Change::Claimed { claim: held.claim, look_from: held.look_from };
            self.journal.append(&change, &still_held(&held.identities));
            if !held.graves.is_empty() {
                self.journal.append(&Change::Graves(held.claim), &still_held(&held.graves));
            }
        }
    }
}

/// Stands for a claim that has settled since its slot was read: waiting for it ends at once.
fn unknown(short_id: u32, asker: &Claim) -> Claim {
    Claim { id: short_id.into(), owner: None, transaction: None, state: ClaimState::InFlight, ..*asker }
}
