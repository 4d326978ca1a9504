//! Claims: the identities of writes whose outcome is not yet known.

use std::borrow::Cow;
use std::mem::take;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::Memory;
use super::disk::OnDisk;
use super::marks::Floors;
use super::slot::Kind;
use super::spot::Entry;
use super::windows::{Open, Terms};
use crate::dedup::floor::Marking;
use crate::dedup::{
    Claim, ClaimId, ClaimState, Coverage, Expired, Findings, InTransaction, Position, Probe,
    RETRY_EXPECTED_WITHIN, Serial, Settlement, StoreError, Time, Twin, Unsure,
};
use crate::rules::Fingerprint;
use crate::store::format::directory::{Change, Fact};

/// Beyond this many batches in open transactions, further ones are not remembered.
const JOINED_MAX: usize = 250_000;

pub struct Held {
    claim: Claim,
    window: Arc<Open>,
    look_from: Option<Position>,
    identities: Vec<Fingerprint>,
    /// Those whose floors the batch raises.
    keys: Vec<Fingerprint>,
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
        (identities, on_disk): (&[Fingerprint], &OnDisk<Entry>),
        probe: Probe,
        now: Time,
    ) -> Findings {
        // With its window closed, nothing says whether the batch has twins in the next one.
        let Some(window) = self.window_by_id(claim.window) else {
            return Findings { coverage: Coverage::NONE, ..Findings::default() };
        };
        let _in_order = window.order.read();
        let (oldest, mut coverage, look_from) = {
            let state = window.state.lock();
            let position = state.window.positions.get(&claim.partition).copied();
            (state.terms(self.table.horizon(), now).oldest, state.window.coverage(now), position)
        };
        if self.is_restoring() {
            let floor = coverage.floor.max(Time(self.awaited_until.load(Relaxed)));
            coverage = Coverage { floor, ..Coverage::NONE };
        }
        if !on_disk.is_whole() {
            coverage = Coverage { lacks: Some(Unsure::StoreAway), awaits_log: false, ..coverage };
        }
        if probe != Probe::Look {
            self.enter(claim, &window, look_from);
        }
        // A claim in an open transaction is never evicted, but the floor that it is below may be.
        coverage.floor = coverage.floor.max(oldest);
        let mut findings = Findings { coverage, ..Findings::default() };
        let mut held = Vec::with_capacity(identities.len());
        self.table.each(identities, window.id.0, now, |position, spot| {
            let mut found = |twin| findings.twins.push((position as u32, twin));
            let mut holds = probe != Probe::Look;
            if let Some(Entry { kind, date }) = on_disk.best(position, spot.entry(), oldest)
                && kind != Kind::Erased
            {
                let replicated = kind == Kind::Replicated;
                found(Twin::Written { date, replicated });
                holds = probe == Probe::All || (probe == Probe::Strict && !replicated);
            }
            for other in spot.claims() {
                let is_own = other == short(claim.id);
                holds &= !is_own && probe != Probe::Lenient;
                // Only the id is known under the shard's lock. The rest is filled in below.
                found(if is_own { Twin::SameBatch } else { Twin::Claimed(unknown(other, claim)) });
            }
            match holds && spot.hold(short(claim.id)) {
                true => held.push(identities[position]),
                false => findings.unheld += u32::from(holds),
            }
        });
        if probe != Probe::Look {
            self.journal.append(&Change::Claimed { claim: *claim, look_from }, &held);
            match self.claims.get_mut(&short(claim.id)) {
                Some(mut listed) if listed.identities.is_empty() => listed.identities = held,
                Some(mut listed) => listed.identities.append(&mut held),
                None => self.release(claim.id, &window, &held, now),
            }
        }
        self.fill_in(&mut findings);
        if !findings.twins.is_empty() {
            window.state.lock().window.forgotten_ids.void(identities, &mut findings.twins);
        }
        if !findings.twins.is_empty() && self.may_be_overtaken(&window) {
            findings.coverage = findings.coverage.behind_closed_window();
        }
        findings
    }

    /// Whether a write that was claimed in a closed window may still land. None is claimed there
    /// afterwards, so one look that finds none is enough.
    fn may_be_overtaken(&self, window: &Open) -> bool {
        let is_straggler = |held: &Held| {
            held.claim.state == ClaimState::InFlight
                && held.window.topic == window.topic
                && !self.by_id.contains_key(&held.claim.window)
        };
        let found = window.is_new.load(Relaxed) && self.claims.iter().any(|held| is_straggler(&held));
        if !found {
            window.is_new.store(false, Relaxed);
        }
        found
    }

    fn fill_in(&self, findings: &mut Findings) {
        let mut latest: Option<Claim> = None;
        for (_, twin) in &mut findings.twins {
            let Twin::Claimed(other) = twin else { continue };
            if latest.is_none_or(|latest| short(latest.id) != short(other.id)) {
                latest = self.claim_by_short(short(other.id));
            }
            *other = latest.unwrap_or(*other);
        }
    }

    /// A claim is listed before it holds any slot, and until it holds none.
    pub(super) fn enter(&self, claim: &Claim, window: &Arc<Open>, look_from: Option<Position>) {
        self.claims.entry(short(claim.id)).or_insert_with(|| Held {
            claim: *claim,
            window: window.clone(),
            look_from,
            identities: Vec::new(),
            keys: Vec::new(),
            handed_over: false,
        });
    }

    pub(super) fn hold_floors(&self, claim: &Claim, keys: &[Fingerprint]) {
        let Some(window) = self.window_by_id(claim.window) else { return };
        let _in_order = window.order.read();
        self.enter(claim, &window, None);
        let Some(mut held) = self.claims.get_mut(&short(claim.id)) else { return };
        let floors = window.floors.get_or_init(|| Floors::new(self.spread_seed));
        held.keys.extend(keys.iter().filter(|&&key| floors.hold(key, claim.id)));
        self.journal.append(&Change::HoldsKeys(*claim), keys);
    }

    fn release(&self, claim: ClaimId, window: &Open, keys: &[Fingerprint], now: Time) {
        self.table.each(keys, window.id.0, now, |_, spot| spot.release(short(claim)));
    }

    /// Once its lease is out a claim may have been looked up in the log, and be remembered for what it
    /// held then. What it has come to hold since would be remembered unseen, so it is released.
    pub(super) fn still_own(&self, claim: &Claim, has_grown: bool) -> Result<(), StoreError> {
        if has_grown && self.claims.get(&short(claim.id)).is_some_and(|held| held.handed_over) {
            self.settle_claim(claim.id, Settlement::Release, claim.made_at);
            return Err(StoreError("the claim has outlived its lease".into()));
        }
        Ok(())
    }

    pub(super) fn claim_by_short(&self, short: u32) -> Option<Claim> {
        self.claims.get(&short).map(|held| held.claim)
    }

    pub(super) fn claim_by_id(&self, id: ClaimId) -> Option<Claim> {
        self.claim_by_short(short(id)).filter(|claim| claim.id == id)
    }

    pub(super) fn state_of(&self, id: ClaimId) -> Option<ClaimState> {
        self.claim_by_id(id).map(|claim| claim.state)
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
        if settlement.raises_floors(before.state) {
            self.put_marks(&window, held.keys.iter().map(|&key| Marking::unplaced(key, now)));
        }
        if settlement == Settlement::Unplaced {
            return;
        }
        // First, or a window that is journalled in between would take its position back on replay.
        if let Some(offset) = settlement.end_offset() {
            let mut state = window.state.lock();
            state.window.advance(before.partition, Position { offset, at: before.made_at });
            Position { offset, at: now }.advance(before.partition, &mut state.written_to);
        }
        self.journal.append(&Change::Settled { claim: id, settlement, at: now }, &[]);
        let (state, expires_at) = settlement.next().unwrap_or((ClaimState::InFlight, before.expires_at));
        if before.state == ClaimState::Joined && state != ClaimState::Joined {
            self.joined.fetch_sub(1, Relaxed);
        }
        (held.claim.state, held.claim.expires_at) = (state, expires_at);
        let ended = settlement.next().is_none().then(|| (take(&mut held.identities), take(&mut held.keys)));
        drop(held);
        let Some((identities, keys)) = ended else {
            return self.note_joined(&before, joins && state == ClaimState::Joined);
        };
        match settlement {
            // Not dated by a transaction's commit, which may be a later one than its own if the store missed that.
            Settlement::Remember { replicated, .. } => {
                self.remember(id, &window, identities, Entry::written(replicated, before.made_at), now)
            }
            Settlement::Found { date } => {
                self.remember(id, &window, identities, Entry::written(true, date), now)
            }
            _ => self.release(id, &window, &identities, now),
        }
        if let Some(floors) = window.floors.get() {
            keys.into_iter().for_each(|key| floors.let_go(key, id));
        }
        self.claims.remove(&short(id));
    }

    /// Comes before a claim is settled as unproven. It lets go of the identities that are proven on disk,
    /// since in a merge of slices a later unproven entry replaces an earlier proven one.
    pub(super) async fn yield_to_disk(&self, id: ClaimId, now: Time) {
        let held = self.claims.get(&short(id)).filter(|held| held.claim.id == id);
        let Some((open, identities)) = held.map(|held| (held.window.clone(), held.identities.clone())) else {
            return;
        };
        let release = |on_disk: &OnDisk<Entry>| {
            let oldest = self.terms(&open, now).oldest;
            for (position, &identity) in identities.iter().enumerate() {
                if let Some(entry) = on_disk.best(position, None, oldest).filter(Entry::is_replicated) {
                    self.release(id, &open, &[identity], now);
                    // The journal is replayed without the slices.
                    let fact = Fact::Written { window: open.id, date: entry.date, replicated: true };
                    self.journal.append(&Change::Fact(Cow::Owned(fact)), &[identity]);
                }
            }
        };
        self.with_identities((&open, &identities), now, release).await;
    }

    pub(super) fn note_joined(&self, claim: &Claim, newly: bool) {
        if let Some(serial) = claim.transaction.serial().filter(|_| newly) {
            self.joined.fetch_add(1, Relaxed);
            self.transactions.entry(serial).or_default().push(claim.id);
        }
    }

    fn remember(
        &self,
        claim: ClaimId,
        window: &Open,
        mut identities: Vec<Fingerprint>,
        entry: Entry,
        now: Time,
    ) {
        let Terms { span, expiry_class, oldest, .. } = self.terms(window, now);
        let (date, replicated) = (entry.date, entry.kind == Kind::Replicated);
        let (mut voided, mut replaced) = (Vec::new(), Vec::new());
        self.table.each(&identities, window.id.0, now, |position, spot| {
            let old = spot.entry().filter(|old| old.kind != Kind::Erased && old.date >= oldest);
            if old.is_some_and(|old| (old.kind == Kind::Replicated, old.date) > (replicated, date)) {
                spot.release(short(claim));
                voided.push(position);
            } else if spot.commit(short(claim), entry, expiry_class) {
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
    }

    pub(super) fn finish_transaction(&self, serial: Serial, settlement: Settlement, now: Time) {
        for claim in self.transactions.remove(&serial).map(|(_, claims)| claims).unwrap_or_default() {
            if self.state_of(claim) == Some(ClaimState::Joined) {
                self.settle_claim(claim, settlement, now);
            }
        }
    }

    /// Hands each claim over once. The caller settles it, after looking in the log if it can.
    pub fn take_expired(&self, now: Time) -> Vec<Expired> {
        let mut expired = Vec::new();
        for mut held in
            self.claims.iter_mut().filter(|held| !held.handed_over && held.claim.expires_at <= now)
        {
            held.handed_over = true;
            let Held { claim, window, look_from, identities, keys, .. } = &*held;
            expired.push(Expired {
                claim: *claim,
                topic: window.topic.clone(),
                look_from: *look_from,
                identities: identities.clone(),
                keys: keys.clone(),
                may_grow: false,
            });
        }
        expired.sort_unstable_by_key(|expired| expired.claim.id);
        for Expired { claim, .. } in &expired {
            self.settle_claim(claim.id, Settlement::Doubt { expires_at: claim.expires_at }, now);
            if let Some(serial) = claim.transaction.serial() {
                self.transactions.remove_if_mut(&serial, |_, claims| {
                    claims.retain(|&other| other != claim.id);
                    claims.is_empty()
                });
            }
        }
        expired
    }

    fn all_claims(&self) -> Vec<(Claim, Arc<Open>)> {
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
            // A tombstone in format 1 may have taken some away.
            let mut identities = Vec::with_capacity(held.identities.len());
            self.table.each(&held.identities, window.id.0, now, |position, spot| {
                identities.extend(
                    spot.claims().find(|&other| other == short(claim.id)).map(|_| held.identities[position]),
                );
            });
            self.journal
                .append(&Change::Claimed { claim: held.claim, look_from: held.look_from }, &identities);
            if !held.keys.is_empty() {
                self.journal.append(&Change::HoldsKeys(held.claim), &held.keys);
            }
        }
    }
}

/// Stands for a claim that has settled since its slot was read: waiting for it ends at once.
fn unknown(short_id: u32, asker: &Claim) -> Claim {
    Claim {
        id: short_id.into(),
        owner: None,
        transaction: InTransaction::No,
        state: ClaimState::InFlight,
        ..*asker
    }
}
