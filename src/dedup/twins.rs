//! Claims a batch's identities, and judges the twins that this turns up.

use std::collections::HashMap;
use std::time::Duration;

use super::{
    Claim, ClaimId, ClaimState, Contents, Findings, Probe, Safeguard, Settlement, Store, StoreError, Time,
    Twin, Unsure, Verdicts,
};
use crate::rules::Fingerprint;

/// Who asks, which decides what another's claim means.
#[derive(Clone, Copy, Debug)]
pub struct Asker {
    pub claim: Claim,
    pub probe: Probe,
    pub window: Duration,
    /// Whether the claims of the asker's own transaction justify drops.
    pub transaction_open: bool,
    pub in_flight: InFlight,
    /// The asker's own retry, which may be queued behind this batch, could be what a twin awaits.
    pub holds_doubts: bool,
}

/// What to do about a twin in flight.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum InFlight {
    Wait,
    Forward,
    /// For counting only: it will most likely be written.
    TakeAsWritten,
}

#[derive(Debug)]
pub enum Judgement {
    /// The duplicates, as in `Verdicts`. The claim holds the rest.
    Decided(Vec<(u32, u64)>),
    /// The claim has been released.
    Wait(ClaimId),
    Refuse,
}

/// Counts of records for which a duplicate may pass.
#[derive(Clone, Debug, Default)]
pub struct Doubts(pub Vec<(Unsure, u32)>);

impl Doubts {
    pub fn add(&mut self, reason: Unsure, records: u32) {
        match self.0.iter_mut().find(|(other, _)| *other == reason) {
            Some((_, count)) => *count += records,
            None if records > 0 => self.0.push((reason, records)),
            None => {}
        }
    }
}

pub async fn judge<S: Store>(
    store: &S,
    topic: &str,
    asker: &Asker,
    contents: &Contents,
    doubts: &mut Doubts,
    now: Time,
) -> Result<Judgement, StoreError> {
    let burials = Burials::of(contents, |_| true);
    let (identities, indexes) = match &burials {
        Some(burials) => (&burials.identities, &burials.indexes),
        None => (&contents.identities, &contents.indexes),
    };
    let findings = store.claim(&asker.claim, identities, asker.probe, now).await?;
    let mut duplicates = match weigh(asker, &findings, indexes, doubts, now) {
        Judgement::Decided(duplicates) => duplicates,
        held_up => {
            store.settle(asker.claim.id, Settlement::Release, now).await?;
            return Ok(held_up);
        }
    };
    if findings.warming {
        doubts.add(Unsure::Warming, (identities.len() - duplicates.len()) as u32);
    }
    doubts.add(Unsure::Evicted, findings.unheld);
    if let Some(burials) = burials {
        burials.carry_out(store, topic, &asker.claim, now).await?;
        duplicates.extend(burials.copies.iter().map(|&index| (index, 0)));
        duplicates.sort_unstable();
    }
    Ok(Judgement::Decided(duplicates))
}

/// Claims the records that an earlier decision kept, for another attempt at it.
pub async fn claim_again<S: Store>(
    store: &S,
    topic: &str,
    claim: &Claim,
    (contents, verdicts): (&Contents, &Verdicts),
    now: Time,
) -> Result<Findings, StoreError> {
    if let Some(burials) = Burials::of(contents, |index| !verdicts.is_duplicate(index)) {
        let findings = store.claim(claim, &burials.identities, Probe::Forced, now).await?;
        burials.carry_out(store, topic, claim, now).await?;
        return Ok(findings);
    }
    store.claim(claim, &kept_identities(contents, verdicts), Probe::Forced, now).await
}

/// As `claim_again`, but the claim is left with only the batch's tombstones.
pub async fn look_again<S: Store>(
    store: &S,
    topic: &str,
    claim: &Claim,
    (contents, verdicts): (&Contents, &Verdicts),
    now: Time,
) -> Result<Findings, StoreError> {
    let findings = store.claim(claim, &kept_identities(contents, verdicts), Probe::Forced, now).await?;
    store.settle(claim.id, Settlement::Release, now).await?;
    bury_again(store, topic, contents, Some(claim), now).await?;
    Ok(findings)
}

fn kept_identities(contents: &Contents, verdicts: &Verdicts) -> Vec<Fingerprint> {
    let records = contents.identities.iter().zip(&contents.indexes);
    records.filter(|&(_, &index)| !verdicts.is_duplicate(index)).map(|(identity, _)| *identity).collect()
}

/// Forgets once more the keys that a batch leaves deleted. A record that did not wait for the
/// tombstone may have got into the log ahead of it.
pub async fn bury_again<S: Store>(
    store: &S,
    topic: &str,
    contents: &Contents,
    claim: Option<&Claim>,
    now: Time,
) -> Result<(), StoreError> {
    match Burials::of(contents, |_| true).filter(|burials| !burials.dead.is_empty()) {
        Some(burials) => store.bury(topic, &burials.dead, claim, now).await,
        None => Ok(()),
    }
}

fn weigh(asker: &Asker, findings: &Findings, indexes: &[u32], doubts: &mut Doubts, now: Time) -> Judgement {
    let mut duplicates = Vec::with_capacity(findings.twins.len());
    for twins in findings.twins.chunk_by(|a, b| a.0 == b.0) {
        let meaning = twins.iter().map(|(_, twin)| asker.meaning(twin, now)).min_by_key(Meaning::rank);
        match meaning {
            Some(Meaning::Duplicate(age)) => {
                duplicates.push((indexes[twins[0].0 as usize], (Time(0) + age).0))
            }
            Some(Meaning::Wait(claim)) => return Judgement::Wait(claim),
            Some(Meaning::Refuse) => return Judgement::Refuse,
            Some(Meaning::Pass(reason)) => doubts.add(reason, 1),
            Some(Meaning::Expired) | None => {}
        }
    }
    Judgement::Decided(duplicates)
}

enum Meaning {
    Duplicate(Duration),
    Refuse,
    Wait(ClaimId),
    Pass(Unsure),
    /// The twin has left the window, though its transaction is still open.
    Expired,
}

impl Meaning {
    /// Of several twins of one record, the lowest decides.
    fn rank(&self) -> u8 {
        match self {
            Self::Duplicate(_) => 0,
            Self::Refuse => 1,
            Self::Wait(_) => 2,
            Self::Pass(_) => 3,
            Self::Expired => 4,
        }
    }
}

impl Asker {
    fn meaning(&self, twin: &Twin, now: Time) -> Meaning {
        let other = match *twin {
            Twin::Written { age } => return Meaning::Duplicate(age),
            Twin::SameBatch => return Meaning::Duplicate(Duration::ZERO),
            Twin::Claimed(other) => other,
        };
        let age = now.since(other.made_at);
        let own = self.claim.owner.zip(other.owner).filter(|(ours, theirs)| ours.0 == theirs.0);
        if other.transaction.is_some() {
            if !self.transaction_open || other.transaction != self.claim.transaction {
                return Meaning::Pass(Unsure::OpenTransaction);
            }
            if other.state == ClaimState::Joined {
                return if age < self.window { Meaning::Duplicate(age) } else { Meaning::Expired };
            }
        }
        if self.in_flight == InFlight::TakeAsWritten || !Safeguard::CommittedTwin.holds() {
            return match other.state {
                ClaimState::InFlight => Meaning::Duplicate(age),
                _ => Meaning::Pass(Unsure::InDoubt),
            };
        }
        // A producer that has taken a new epoch will never retry what it sent under the old one.
        if own.is_some_and(|(ours, theirs)| theirs.1 < ours.1) {
            return Meaning::Pass(Unsure::InDoubt);
        }
        let awaits_a_retry = other.state == ClaimState::InDoubt && other.owner.is_some();
        match self.in_flight {
            InFlight::Forward => Meaning::Pass(Unsure::TwinInFlight),
            _ if awaits_a_retry && (self.holds_doubts || own.is_some()) => Meaning::Refuse,
            _ => Meaning::Wait(other.id),
        }
    }
}

/// A batch with tombstones, each of which cuts its key off from all that came before.
struct Burials {
    /// The records that no tombstone of their key precedes, which the window is asked about.
    identities: Vec<Fingerprint>,
    indexes: Vec<u32>,
    /// Records that repeat one that came after their key's last tombstone so far.
    copies: Vec<u32>,
    /// Keys whose last record is a tombstone, and keys that have a value again.
    dead: Vec<Fingerprint>,
    revived: Vec<Fingerprint>,
}

impl Burials {
    fn of(contents: &Contents, included: impl Fn(u32) -> bool) -> Option<Self> {
        if contents.tombstones.is_empty() {
            return None;
        }
        let values =
            contents.indexes.iter().zip(&contents.identities).map(|(&index, &key)| (index, key, true));
        let tombstones = contents.tombstones.iter().map(|&(index, key)| (index, key, false));
        let mut records: Vec<_> = values.filter(|record| included(record.0)).chain(tombstones).collect();
        records.sort_unstable();
        let (mut identities, mut indexes, mut copies) = (Vec::new(), Vec::new(), Vec::new());
        let mut alive = HashMap::new();
        for (index, key, has_value) in records {
            if has_value && !alive.contains_key(&key) {
                identities.push(key);
                indexes.push(index);
            } else if alive.insert(key, has_value) == Some(true) && has_value {
                copies.push(index);
            }
        }
        let mut keys: Vec<_> = contents.tombstones.iter().map(|&(_, key)| key).collect();
        keys.sort_unstable();
        keys.dedup();
        let (revived, dead) = keys.into_iter().partition(|key| alive[key]);
        Some(Self { identities, indexes, copies, dead, revived })
    }

    async fn carry_out<S: Store>(
        &self,
        store: &S,
        topic: &str,
        claim: &Claim,
        now: Time,
    ) -> Result<(), StoreError> {
        if !self.dead.is_empty() {
            store.bury(topic, &self.dead, Some(claim), now).await?;
        }
        if !self.revived.is_empty() {
            store.bury(topic, &self.revived, None, now).await?;
            store.claim(claim, &self.revived, Probe::Forced, now).await?;
        }
        Ok(())
    }
}
