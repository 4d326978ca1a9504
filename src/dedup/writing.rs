//! What a batch does to its window: before it is sent, and once it is known where it was written.

use super::floor::{Marking, Place, WRITE_MAY_LINGER, partition_key};
use super::twins::{self, Claimant, Delay, Evidence, Judgement};
use super::{
    Attempt, Claim, Contents, Durability, Expired, Findings, Probe, Settlement, Store, StoreError, Time,
    TopicId, TopicPartition, Treatment, Twin, Unclaimed, Unsure, Verdicts, Windows,
};
use crate::rules::Fingerprint;

/// The part of an attempt that the window has a say in.
#[derive(Debug)]
pub struct Claimed {
    pub claim: Claim,
    /// Of the window's topic.
    pub topic_id: TopicId,
    /// Of the rule by which the batch was read.
    pub twins_digest: u64,
    /// Whether no earlier attempt can have written the batch.
    pub is_first: bool,
    /// The indexes of the records that raise their key's floor, ascending.
    pub raising: Vec<u32>,
    /// As in `Judgement`.
    pub placeless: Vec<u32>,
    /// The log reader is under way, and tells these records from earlier copies by their places.
    pub places_all: bool,
}

/// Claims a batch that is decided for the first time. After a delay the caller releases the claim.
pub async fn claim(
    store: &impl Windows,
    claimant: &Claimant<'_>,
    contents: &Contents,
    now: Time,
) -> Result<Result<(Claimed, Judgement), Delay>, StoreError> {
    let (claim, rule) = (&claimant.claim, claimant.rule);
    let probe = if rule.enforces() { Probe::Strict } else { Probe::Lenient };
    let evidence = gather(store, claimant, contents, probe, now).await?;
    let mut judgement = match twins::judge(claimant, contents, &evidence, now) {
        Ok(judgement) => judgement,
        Err(delay) => return Ok(Err(delay)),
    };
    if !judgement.written_again.is_empty() {
        // The first look did not hold these, so another batch may have come to the same conclusion since.
        let again = store.claim(claim, &judgement.written_again, Probe::All, now).await?;
        let seen: foldhash::HashSet<_> = claims(&evidence.findings).map(|other| other.id).collect();
        let mut rivals = claims(&again).filter(|other| !seen.contains(&other.id)).peekable();
        if let Some(rival) = rivals.peek().filter(|_| claimant.may_wait()) {
            return Ok(Err(Delay::Claim(rival.id)));
        }
        judgement.doubts.add(Unsure::TwinInFlight, rivals.count() as u32);
        judgement.doubts.add(Unsure::Evicted, again.unheld);
    }
    if !judgement.seen.is_empty() {
        store.extend(claim.window, &judgement.seen, now).await?;
    }
    let claimed =
        raise_floors(store, (*claim, claimant), contents, &evidence.findings, &mut judgement, now).await?;
    Ok(Ok((claimed, judgement)))
}

/// Claims the records that an earlier decision kept, for another attempt at it.
pub async fn claim_again(
    store: &impl Windows,
    claimant: &Claimant<'_>,
    (topic, contents): (&str, &Contents),
    may_be_written: bool,
    now: Time,
) -> Result<(Claimed, Judgement), StoreError> {
    let mut evidence = gather(store, claimant, contents, Probe::Look, now).await?;
    let mut judgement = twins::judge(claimant, contents, &evidence, now).expect("a retry waits for nothing");
    let is_kept = |position: usize| {
        let index = contents.indexes[position];
        judgement.duplicates.binary_search_by_key(&index, |duplicate| duplicate.0).is_err()
    };
    let kept: Vec<_> = (0..contents.identities.len()).filter(|&position| is_kept(position)).collect();
    // The broker acknowledges a retry without writing it again, so it is as old as its first attempt.
    let date = if may_be_written { first_date(claimant, &evidence, &kept) } else { Some(now) };
    let claim = Claim { made_at: date.unwrap_or_default(), ..claimant.claim };
    if date.is_some() {
        let identities: Vec<_> = kept.iter().map(|&position| contents.identities[position]).collect();
        evidence.findings.unheld = store.claim(&claim, &identities, Probe::All, now).await?.unheld;
    } else {
        // It leaves no entry without a floor, so the next retry cannot take one for its first attempt's.
        pass_unclaimed(store, (topic, None, claim.partition), contents, false, now).await?;
        judgement.doubts.add(Unsure::Retried, kept.len() as u32);
    }
    let claimed =
        raise_floors(store, (claim, claimant), contents, &evidence.findings, &mut judgement, now).await?;
    Ok((Claimed { is_first: !may_be_written, ..claimed }, judgement))
}

/// When the identities at these positions were first claimed. `None` if one has left no trace.
fn first_date(claimant: &Claimant<'_>, evidence: &Evidence, positions: &[usize]) -> Option<Time> {
    let Evidence { findings, keys, unread_until } = evidence;
    // An unproven entry may be a later copy's, and would date this batch after a floor that followed it.
    let mut floors = keys.iter().filter_map(|(_, key)| key.floor);
    let needs_proof = unread_until.is_some() || floors.any(|floor| floor.unplaced_until > Time(0));
    positions.iter().try_fold(claimant.claim.made_at, |earliest, &position| {
        let start = findings.twins.partition_point(|twin| (twin.0 as usize) < position);
        let twins = findings.twins[start..].iter().take_while(|twin| twin.0 as usize == position);
        let dates = twins.filter_map(|(_, twin)| match twin {
            Twin::Claimed(other) if claimant.is_earlier_attempt(other) => Some(other.made_at),
            Twin::Written { date, replicated } if *replicated || !needs_proof => Some(*date),
            _ => None,
        });
        Some(earliest.min(dates.max()?))
    })
}

fn claims(findings: &Findings) -> impl Iterator<Item = &Claim> {
    findings.twins.iter().filter_map(|(_, twin)| twin.claim())
}

/// Floors matter only to a record that has a twin, so new records cost no look at them.
async fn gather(
    store: &impl Windows,
    claimant: &Claimant<'_>,
    contents: &Contents,
    probe: Probe,
    now: Time,
) -> Result<Evidence, StoreError> {
    let claim = &claimant.claim;
    let findings = store.claim(claim, &contents.identities, probe, now).await?;
    let mut evidence = Evidence { findings, ..Evidence::default() };
    if evidence.findings.twins.is_empty() || !store.may_have_floors(claim.window) {
        return Ok(evidence);
    }
    let positions = evidence.findings.twins.chunk_by(|a, b| a.0 == b.0).map(|twins| twins[0].0 as usize);
    let keyed = positions.filter_map(|position| {
        let index = contents.indexes[position];
        Some((index, (contents.keys[index as usize]?, contents.identities[position])))
    });
    let (indexes, mut records): (Vec<_>, Vec<_>) = keyed.unzip();
    if !records.is_empty() {
        records.push((partition_key(claim.partition), Fingerprint::from_bits(0)));
        let mut states = store.key_states(claim.window, &records, now).await?;
        evidence.unread_until = states.pop().and_then(|state| state.floor).map(|floor| floor.unplaced_until);
        evidence.keys = indexes.into_iter().zip(states).collect();
    }
    Ok(evidence)
}

async fn raise_floors(
    store: &impl Windows,
    (claim, claimant): (Claim, &Claimant<'_>),
    contents: &Contents,
    findings: &Findings,
    judgement: &mut Judgement,
    now: Time,
) -> Result<Claimed, StoreError> {
    let raising = std::mem::take(&mut judgement.raising);
    let mut keys = std::mem::take(&mut judgement.left_to_reader);
    keys.extend(raising.iter().filter_map(|&index| contents.keys[index as usize]));
    if !keys.is_empty() {
        keys.sort_unstable_by_key(|key| key.bits());
        keys.dedup();
        store.hold_keys(&claim, &keys, now).await?;
    }
    if !judgement.markings.is_empty() {
        store.mark(claim.window, &judgement.markings, now).await?;
    }
    if let Some(reason) = findings.coverage.lacks {
        judgement.doubts.add(reason, (contents.identities.len() - judgement.duplicates.len()) as u32);
    }
    judgement.doubts.add(Unsure::Evicted, findings.unheld);
    let placeless = std::mem::take(&mut judgement.placeless);
    Ok(Claimed {
        claim,
        topic_id: claimant.topic_id,
        twins_digest: claimant.rule.twins_digest(),
        is_first: true,
        raising,
        placeless,
        places_all: findings.coverage.awaits_log,
    })
}

/// Gives an acknowledged batch's records their places, and returns whether the keys that it holds
/// have theirs.
pub async fn place(
    store: &impl Store,
    (attempt, contents): (&Attempt, &Contents),
    (base_offset, durability): (Option<i64>, Durability),
    now: Time,
) -> bool {
    let Some(claimed) = attempt.claimed.as_ref().filter(|claimed| store.is_open(claimed.claim.window)) else {
        raise_unheld(store, (attempt, contents), now, now).await;
        return false;
    };
    let written = (base_offset, durability == Durability::Replicated);
    mark_places(store, claimed, (contents, &attempt.verdicts), written, now).await.is_ok()
        || (claimed.raising.is_empty() && !claimed.places_all)
}

/// For a batch that may be written up to `until`, and whose keys no claim holds in the topic's window.
pub async fn raise_unheld(
    store: &impl Store,
    (attempt, contents): (&Attempt, &Contents),
    until: Time,
    now: Time,
) {
    let TopicPartition { topic, partition } = &attempt.partition;
    let digest = || store.history().rules().find(topic).map(|rule| rule.twins_digest());
    let batch = match &attempt.claimed {
        // Its floors rose before it was sent, but perhaps not as far as its answer took.
        None => unclaimed(*partition, contents, until),
        Some(claimed) if store.is_open(claimed.claim.window) => return,
        // Another window has taken the place of its own, as when a store has lost it.
        Some(claimed) if Some(claimed.twins_digest) == digest() => unclaimed(*partition, contents, until),
        // That one has other ideas of a key, so all of them are meant.
        Some(_) => unclaimed(*partition, &Contents::unread(0), until),
    };
    if !batch.markings.is_empty() {
        store.note_unclaimed(topic, &Unclaimed { goes_anyway: true, ..batch }, now).await.ok();
    }
}

async fn mark_places(
    store: &impl Windows,
    claimed: &Claimed,
    (contents, verdicts): (&Contents, &Verdicts),
    (base_offset, replicated): (Option<i64>, bool),
    now: Time,
) -> Result<(), StoreError> {
    let Claimed { claim, raising, places_all, .. } = claimed;
    if raising.is_empty() && !places_all && !store.may_have_floors(claim.window) {
        return Ok(());
    }
    let (mut raising, mut duplicates) = (raising.iter().peekable(), verdicts.indexes().peekable());
    let (partition, mut offset) = (base_offset.map(|_| claim.partition), base_offset.unwrap_or(0));
    let mut markings = Vec::new();
    for (index, record, _) in contents.records() {
        // A retry repeats its drops, even of a record that it reads differently and takes to raise a floor.
        let raises = raising.next_if_eq(&&index).is_some();
        if duplicates.next_if_eq(&index).is_some() {
            offset += i64::from(verdicts.treatment != Treatment::Drop);
            continue;
        }
        let place = Place { partition, offset, date: claim.made_at };
        offset += 1;
        if claimed.placeless.binary_search(&index).is_ok() {
            continue;
        }
        if let Some(mut marking) = Marking::placed(&record, place, raises, now) {
            marking.needs_floor &= !places_all;
            // The leader may lose it, and give its offset to another record.
            marking.mark.unplaced_until = if replicated { Time(0) } else { now };
            markings.push(marking);
        }
    }
    if markings.is_empty() { Ok(()) } else { store.mark(claim.window, &markings, now).await }
}

/// Raises the floors of a batch that has no claim, and so is not shown new and gets no place.
pub async fn pass_unclaimed(
    store: &impl Windows,
    (topic, topic_id, partition): (&str, Option<TopicId>, i32),
    contents: &Contents,
    goes_anyway: bool,
    now: Time,
) -> Result<(), StoreError> {
    let batch = Unclaimed { topic_id, goes_anyway, ..unclaimed(partition, contents, now + WRITE_MAY_LINGER) };
    if batch.markings.is_empty() { Ok(()) } else { store.note_unclaimed(topic, &batch, now).await }
}

fn unclaimed(partition: i32, contents: &Contents, until: Time) -> Unclaimed {
    let mut batch = Unclaimed { partition, ..Unclaimed::default() };
    if !contents.readable {
        batch.markings.push(Marking::unplaced(partition_key(partition), until));
    }
    for (_, record, always_raises) in contents.records() {
        let may_be_old = record.identity.is_some() && !record.is_only_its_key();
        if let Some(key) = record.key.filter(|_| always_raises || may_be_old) {
            let unidentified = Marking::unidentified(&record, (contents.matching, contents.window), until);
            batch.markings.push(unidentified.unwrap_or(Marking::unplaced(key, until)));
            batch.identities.extend(record.identity);
        }
    }
    batch
}

/// Ends a claim whose batch is not known to be in the log, and may yet get there.
pub async fn give_up(store: &impl Windows, expired: &Expired, now: Time) -> Result<(), StoreError> {
    let Expired { claim, keys, .. } = expired;
    let markings: Vec<_> = keys.iter().map(|&key| Marking::unplaced(key, now + WRITE_MAY_LINGER)).collect();
    if !markings.is_empty() && store.is_open(claim.window) {
        store.mark(claim.window, &markings, now).await?;
    }
    store.settle(claim.id, Settlement::UNPROVEN, now).await
}
