//! Judges a batch's records by their twins and their keys' floors. It is given all that it needs,
//! and changes nothing.

use foldhash::{HashMap, HashSet};

use super::floor::{Below, KeyState, Marking, WRITE_MAY_LINGER};
use super::{
    Claim, ClaimId, ClaimState, Contents, Doubts, Findings, InTransaction, Time, TopicId, Twin, Unsure,
    Verdicts,
};
use crate::rules::{Action, Fingerprint, Identified, Match, Rule, WindowFrom};

/// The batch that is judged, and what may be done with it.
#[derive(Clone, Copy, Debug)]
pub struct Claimant<'a> {
    pub claim: Claim,
    pub topic_id: TopicId,
    pub rule: &'a Rule,
    /// Whether the claims of its own transaction justify drops.
    pub transaction_open: bool,
    /// Its own retry, which may be queued behind this batch, could be what a twin awaits.
    pub holds_doubts: bool,
    pub latitude: Latitude<'a>,
}

#[derive(Clone, Copy, Debug)]
pub enum Latitude<'a> {
    MayWait,
    MustGo,
    /// It can only go whole and at once, until the broker has confirmed the topic and the client's right.
    Unchecked,
    /// Nothing is dropped from it, for this reason.
    KeepsAll(Unsure),
    /// It is a retry, and repeats these verdicts. The claims are those of its earlier attempts.
    Decided(&'a Verdicts, &'a [ClaimId]),
}

/// What the window has said about a batch.
#[derive(Debug, Default)]
pub struct Evidence {
    pub findings: Findings,
    /// By the record's index, ascending. Missing where a key has no floor or does not matter.
    pub keys: Vec<(u32, KeyState)>,
    /// Records of the partition whose keys could not be read may have been written until then.
    pub unread_until: Option<Time>,
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Judgement {
    /// As in `Verdicts`.
    pub duplicates: Vec<(u32, u64)>,
    /// The indexes of the records that raise their key's floor, ascending.
    pub raising: Vec<u32>,
    /// The indexes of those that neither raise a floor nor may be placed above one, ascending.
    pub placeless: Vec<u32>,
    /// The keys of those that are left to the log reader, which needs their places. They are held like
    /// the keys of `raising`, so that their floors rise if no place becomes known, or it is aborted.
    pub left_to_reader: Vec<Fingerprint>,
    /// Identities that are written again, and that the first look may have left unheld.
    pub written_again: Vec<Fingerprint>,
    /// Under `window_from = "seen"`, those whose twin in the window has justified a drop. Any other twin
    /// may be below its floor, and must not outlast that.
    pub seen: Vec<Fingerprint>,
    /// Due before the batch is sent.
    pub markings: Vec<Marking>,
    pub doubts: Doubts,
}

/// Why a batch cannot be judged yet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Delay {
    Access,
    Claim(ClaimId),
    Log,
    /// Waiting could hold up the very retry that it waits for.
    Refuse,
}

enum Verdict {
    /// With the date of its twin.
    Duplicate(Time),
    New,
    /// It has a twin, and is written all the same. With no reason, it is no duplicate.
    Pass(Option<Unsure>),
}

/// One record that has an identity, with all that is known of it.
struct Case<'a> {
    record: Identified,
    identity: Fingerprint,
    twins: &'a [(u32, Twin)],
    key: &'a KeyState,
    /// An earlier record of the batch raises its key's floor.
    raised_in_batch: bool,
}

pub fn judge(
    claimant: &Claimant<'_>,
    contents: &Contents,
    evidence: &Evidence,
    now: Time,
) -> Result<Judgement, Delay> {
    let judged = judge_records(claimant, contents, evidence, now);
    // Any twin may be a deleted topic's, which only asking finds out.
    let is_plain = |judged: &Judgement| {
        judged.duplicates.is_empty()
            && judged.written_again.is_empty()
            && judged.markings.is_empty()
            && judged.doubts.0.is_empty()
    };
    let goes_whole = judged.as_ref().is_ok_and(is_plain);
    if goes_whole || !matches!(claimant.latitude, Latitude::Unchecked) { judged } else { Err(Delay::Access) }
}

fn judge_records(
    claimant: &Claimant<'_>,
    contents: &Contents,
    evidence: &Evidence,
    now: Time,
) -> Result<Judgement, Delay> {
    let mut judge = Judge { claimant, evidence, now, judgement: Judgement::default() };
    judge.judgement.duplicates.reserve(evidence.findings.twins.len());
    let (mut twins, mut keys) = (evidence.findings.twins.as_slice(), evidence.keys.iter().peekable());
    let (coverage, no_floor) = (evidence.findings.coverage, KeyState::default());
    let reader_answers = coverage.awaits_log && claimant.claim.made_at >= coverage.backfill_opened_at;
    // For each key whose floor the batch has raised so far, that record; and what has followed it.
    let (mut floors, mut above_floor) = (HashMap::default(), HashSet::default());
    let takes_for_new = coverage.lacks.is_none() && !matches!(claimant.latitude, Latitude::Decided(..));
    let may_raise_floors = contents.may_raise_floors();
    for index in 0..contents.keys.len() as u32 {
        // Most records are shown new, with no floor to raise or to be above. Few need be looked at to tell.
        let has_twin = twins.first().is_some_and(|twin| contents.indexes[twin.0 as usize] == index);
        let is_plain = !has_twin && takes_for_new && floors.is_empty();
        if is_plain && !may_raise_floors {
            continue;
        }
        let (position, record) = contents.record(index);
        let always_raises = record.always_raises_floor(contents.matching);
        if is_plain && !always_raises {
            continue;
        }
        let count = twins.iter().take_while(|twin| Some(twin.0) == position).count();
        let own_twins = twins.split_off(..count).unwrap_or_default();
        let key = keys.next_if(|(at, _)| *at == index).map_or(&no_floor, |(_, key)| key);
        let floor = record.key.and_then(|key| floors.get(&key).copied());
        let mut raises = always_raises || claimant.held_before(key);
        if let Some(identity) = record.identity {
            let case = Case { record, identity, twins: own_twins, key, raised_in_batch: floor.is_some() };
            let repeats_in_batch = floor.is_some_and(|floor| above_floor.contains(&(floor, identity)));
            match judge.verdict(index, &case, repeats_in_batch)? {
                Verdict::Duplicate(date) => {
                    judge.note_duplicate(index, &case, date);
                    continue;
                }
                Verdict::New if record.is_only_its_key() => {
                    // If it is aborted, its place could lift a twin that is yet to be learnt above a tombstone.
                    let may_mislead =
                        coverage.lacks.is_some() && claimant.claim.transaction != InTransaction::No;
                    judge.judgement.placeless.extend((may_mislead && !raises).then_some(index));
                }
                Verdict::New if reader_answers => judge.judgement.left_to_reader.extend(record.key),
                Verdict::New => raises |= coverage.lacks.is_some(),
                Verdict::Pass(reason) => {
                    judge.note_pass(&case, reason);
                    // With no tombstone to follow, it sets nothing back, and its abort need not void the
                    // other transaction's copy. A place could lift that copy above a later tombstone.
                    let is_harmless = reason == Some(Unsure::OpenTransaction)
                        && record.is_only_its_key()
                        && (key.floor, floor, key.holders.is_empty()) == (None, None, true);
                    raises |= !is_harmless;
                    judge.judgement.placeless.extend((!raises).then_some(index));
                }
            }
        }
        let terms = (contents.matching, contents.window);
        judge.judgement.markings.extend(Marking::unidentified(&record, terms, now + WRITE_MAY_LINGER));
        if let Some(key) = record.key.filter(|_| raises) {
            floors.insert(key, index);
            judge.judgement.raising.push(index);
        }
        above_floor.extend(record.key.and_then(|key| floors.get(&key).copied()).zip(record.identity));
    }
    Ok(judge.judgement)
}

struct Judge<'a> {
    claimant: &'a Claimant<'a>,
    evidence: &'a Evidence,
    now: Time,
    judgement: Judgement,
}

impl Judge<'_> {
    #[inline]
    fn verdict(&mut self, index: u32, case: &Case<'_>, repeats_in_batch: bool) -> Result<Verdict, Delay> {
        let found = match case.twins {
            _ if repeats_in_batch => Verdict::Duplicate(self.now),
            [] => Verdict::New,
            _ => self.weigh(case)?,
        };
        Ok(match (self.claimant.latitude, found) {
            (Latitude::Decided(verdicts, _), _) if verdicts.is_duplicate(index) => {
                Verdict::Duplicate(self.now)
            }
            (Latitude::Decided(..), Verdict::Duplicate(_) | Verdict::Pass(Some(_))) => {
                Verdict::Pass(Some(Unsure::Retried))
            }
            (Latitude::KeepsAll(reason), Verdict::Duplicate(_)) => Verdict::Pass(Some(reason)),
            (_, found) => found,
        })
    }

    fn weigh(&mut self, case: &Case<'_>) -> Result<Verdict, Delay> {
        let claimant = self.claimant;
        let is_pending = |other: &&Claim| !claimant.has_joined(other) && !claimant.is_earlier_attempt(other);
        let claims = || case.twins.iter().filter_map(|(_, twin)| twin.claim()).filter(is_pending);
        let holder = case.key.holders.iter().filter(is_pending).max_by_key(|last| (last.made_at, last.id));
        // Whatever becomes of its twins, another record of the key comes between them and this one.
        let superseded =
            case.raised_in_batch || holder.is_some_and(|holder| claims().all(|other| other.id != holder.id));
        // The log may yet show a record between this one and its twin to be a replay, or to be new.
        let can_be_set_back = case.record.key.is_some() && !case.record.is_only_its_key();
        let awaits_log = can_be_set_back && self.evidence.findings.coverage.awaits_log && claimant.may_wait();
        if !case.raised_in_batch && case.twins.iter().any(|(_, twin)| *twin == Twin::SameBatch) {
            return if awaits_log { Err(Delay::Log) } else { Ok(Verdict::Duplicate(self.now)) };
        }
        if awaits_log && superseded && !case.raised_in_batch && claimant.rule.matching == Match::Any {
            return Err(Delay::Log);
        }
        let written = case.twins.iter().filter_map(|(_, twin)| claimant.date_of(twin, self.now)).max();
        let dated = written.max(case.key.place_of(case.identity).map(|place| place.date));
        let below = match holder.filter(|_| !case.raised_in_batch) {
            // What is in doubt may be one more twin, whose retry holds only its key.
            Some(holder) if holder.state == ClaimState::InDoubt => Below::Unplaced,
            Some(holder) if Some(holder.made_at) < dated => Below::Race,
            _ => Below::Record,
        };
        let mut verdict = match written {
            Some(date) if !superseded && holder.is_none() => match self.check_floor(case, date)? {
                Verdict::Duplicate(date) => {
                    let is_seen = claimant.rule.window_from == WindowFrom::Seen;
                    self.judgement.seen.extend(is_seen.then_some(case.identity));
                    return Ok(Verdict::Duplicate(date));
                }
                verdict => verdict,
            },
            _ if case.twins.iter().all(|(_, twin)| claimant.is_no_twin(twin, self.now)) => Verdict::New,
            _ if superseded => Verdict::Pass(self.below(case, below)),
            // One that is not replicated was counted when it was written.
            _ => Verdict::Pass(None),
        };
        let (mut delay, mut lingers) = (None, false);
        for other in claims() {
            let raises_floor = case.key.holders.iter().any(|holder| holder.id == other.id);
            match claimant.meet(other, self.now) {
                _ if raises_floor && superseded => {}
                Ok(None) if superseded => {}
                Ok(None) => return Ok(Verdict::Duplicate(other.made_at)),
                Ok(reason) => {
                    // That copy was taken for new, so it raises no floor even if it lands after this one.
                    lingers |= !raises_floor && other.state != ClaimState::Joined;
                    verdict = Verdict::Pass(reason);
                }
                Err(next) if delay != Some(Delay::Refuse) => delay = Some(next),
                Err(_) => {}
            }
        }
        let key = case.record.key.filter(|_| lingers);
        self.judgement.markings.extend(key.map(|key| Marking::unplaced(key, self.now + WRITE_MAY_LINGER)));
        delay.map_or(Ok(verdict), Err)
    }

    /// What a written twin of this date means, if nothing in flight raises the key's floor.
    fn check_floor(&self, case: &Case<'_>, date: Time) -> Result<Verdict, Delay> {
        let (action, coverage) = (self.claimant.rule.action, self.evidence.findings.coverage);
        if case.record.key.is_none() {
            return Ok(Verdict::Duplicate(date));
        }
        let checked = case.key.check_order(case.identity, date).and_then(|()| match action {
            // Nothing is at stake, so it counts what is most likely a duplicate.
            Action::Observe => Ok(()),
            _ if self.evidence.unread_until >= Some(date) => Err(Below::Unplaced),
            _ => case.key.check_dates(case.identity, date, action == Action::Drop),
        });
        Ok(match checked {
            Ok(()) if date >= coverage.floor || action == Action::Observe => Verdict::Duplicate(date),
            _ if coverage.awaits_log && self.claimant.may_wait() => return Err(Delay::Log),
            Ok(()) => Verdict::Pass(Some(coverage.lacks.unwrap_or(Unsure::BelowFloor))),
            Err(below) => Verdict::Pass(self.below(case, below)),
        })
    }

    /// Where only a key's last record is a twin, one that another has followed is none at all.
    fn below(&self, case: &Case<'_>, below: Below) -> Option<Unsure> {
        let only_last = self.claimant.rule.matching == Match::Latest || case.record.is_only_its_key();
        match below {
            Below::Record if only_last => None,
            Below::Record | Below::Race => Some(Unsure::BelowFloor),
            Below::Unplaced => Some(Unsure::InDoubt),
            Below::Swept => Some(Unsure::Evicted),
        }
    }

    fn note_duplicate(&mut self, index: u32, case: &Case<'_>, date: Time) {
        self.judgement.duplicates.push((index, self.now.0.saturating_sub(date.0)));
        let action = self.claimant.rule.action;
        if let Some(key) =
            case.record.key.filter(|_| action != Action::Drop && !case.record.is_only_its_key())
        {
            self.judgement.markings.push(Marking::repeat(
                key,
                case.identity,
                action,
                self.now + WRITE_MAY_LINGER,
            ));
        }
    }

    fn note_pass(&mut self, case: &Case<'_>, reason: Option<Unsure>) {
        reason.into_iter().for_each(|reason| self.judgement.doubts.add(reason, 1));
        let is_written = case.twins.iter().any(|(_, twin)| matches!(twin, Twin::Written { .. }));
        if is_written || !self.claimant.rule.enforces() {
            self.judgement.written_again.push(case.identity);
        }
    }
}

impl Twin {
    pub fn claim(&self) -> Option<&Claim> {
        if let Self::Claimed(claim) = self { Some(claim) } else { None }
    }
}

impl Claimant<'_> {
    pub fn may_wait(&self) -> bool {
        matches!(self.latitude, Latitude::MayWait | Latitude::Unchecked) && self.rule.enforces()
    }

    /// Whether the claim is acknowledged, in this batch's own open transaction.
    fn has_joined(&self, other: &Claim) -> bool {
        other.state == ClaimState::Joined
            && self.transaction_open
            && other.transaction == self.claim.transaction
    }

    pub fn is_earlier_attempt(&self, other: &Claim) -> bool {
        matches!(self.latitude, Latitude::Decided(_, earlier) if earlier.contains(&other.id))
    }

    /// A retry raises the floors that its first attempt did, whose reasons may have passed.
    #[inline]
    fn held_before(&self, key: &KeyState) -> bool {
        key.holders.iter().any(|holder| self.is_earlier_attempt(holder))
    }

    /// The date of a twin that can justify a drop.
    fn date_of(&self, twin: &Twin, now: Time) -> Option<Time> {
        match twin {
            Twin::Written { date, replicated } if *replicated || !self.rule.enforces() => Some(*date),
            Twin::Claimed(other) if self.has_joined(other) && !self.is_no_twin(twin, now) => {
                Some(other.made_at)
            }
            _ => None,
        }
    }

    /// The batch itself, or a record that has left the window though its transaction is still open.
    fn is_no_twin(&self, twin: &Twin, now: Time) -> bool {
        twin.claim().is_some_and(|other| {
            self.is_earlier_attempt(other)
                || (self.has_joined(other) && now.since(other.made_at) >= self.rule.window)
        })
    }

    /// What to do about a twin whose outcome is open: pass for a reason, or with none take it as written.
    fn meet(&self, other: &Claim, now: Time) -> Result<Option<Unsure>, Delay> {
        if other.transaction != InTransaction::No
            && (!self.transaction_open || other.transaction != self.claim.transaction)
        {
            // Until its place is known it could land behind this batch, which would cost the key its drops.
            let awaits_place = other.state == ClaimState::InFlight && self.may_wait();
            return if awaits_place {
                Err(Delay::Claim(other.id))
            } else {
                Ok(Some(Unsure::OpenTransaction))
            };
        }
        if !self.rule.enforces() {
            return Ok((other.state != ClaimState::InFlight).then_some(Unsure::InDoubt));
        }
        let own = self.claim.owner.zip(other.owner).filter(|(ours, theirs)| ours.0 == theirs.0);
        // Once it has expired, the log settles it.
        let awaits_a_retry =
            other.state == ClaimState::InDoubt && other.owner.is_some() && now < other.expires_at;
        match own {
            // A producer that has taken a new epoch will never retry what it sent under the old one.
            Some((ours, theirs)) if theirs.1 < ours.1 && awaits_a_retry => Ok(Some(Unsure::InDoubt)),
            _ if !self.may_wait() => Ok(Some(Unsure::TwinInFlight)),
            _ if awaits_a_retry && (self.holds_doubts || own.is_some()) => Err(Delay::Refuse),
            _ => Err(Delay::Claim(other.id)),
        }
    }
}
