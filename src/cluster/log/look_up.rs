//! Finds out from the log whether writes in doubt happened, and settles their claims.

use std::pin::pin;
use std::time::Duration;

use foldhash::{HashMap, HashSet};
use futures_util::TryStreamExt;

use super::dating::Dating;
use super::{At, LogError, Seen, Source};
use crate::dedup::floor::{Marking, partition_key};
use crate::dedup::trail::OwnWrite;
use crate::dedup::{self, Expired, InTransaction, Settlement, Time, Window, Windows};
use crate::rules::Fingerprint;

/// How long followers and transaction markers get to catch up with what the leader has.
const SETTLING_MAX: Duration = Duration::from_secs(2);
/// A broker may still be working on a request whose connection is gone.
const SECOND_LOOK_AFTER: Duration = Duration::from_millis(200);
/// Positions are renewed more often than this, but stand still during a backfill. A longer read
/// could take a twin of any age for the write.
const READ_BEFORE_MAX: Duration = Duration::from_secs(15);
/// How far back to look when the window does not yet know where the partition ended.
const BLIND_OFFSETS: i64 = 1 << 18;

/// What the log has of some claims' batches.
#[derive(Default)]
pub struct Found {
    /// Of each identity that is committed, if its age is known.
    dates: HashMap<Fingerprint, Time>,
    /// Of the same identities.
    offsets: HashMap<Fingerprint, i64>,
    markings: Vec<Marking>,
    /// The identity of each key's last record, if that has one.
    last_of: HashMap<Fingerprint, Fingerprint>,
    /// The read began shortly before the writes, and reached the very end of what the leader has.
    complete: bool,
}

struct Search<'a, L> {
    source: &'a L,
    window: &'a Window,
    partition: i32,
    /// Each with its latest committed record.
    identities: HashMap<Fingerprint, Option<Seen>>,
    /// Those that the claims hold, and those of the records found, each with the last record that raises its floor.
    keys: HashMap<Fingerprint, Option<Seen>>,
    held: HashSet<Fingerprint>,
    last_of: HashMap<Fingerprint, Fingerprint>,
    met_unreadable: bool,
}

/// One read serves all the claims, which are on one partition of the window.
pub async fn look_up(source: &impl Source, window: &Window, claims: &[Expired]) -> Result<Found, LogError> {
    let Some(partition) = claims.first().map(|first| first.claim.partition) else {
        return Ok(Found::default());
    };
    let held: HashSet<_> = claims.iter().flat_map(|expired| expired.keys.iter().copied()).collect();
    let identities =
        claims.iter().flat_map(|expired| &expired.identities).map(|&identity| (identity, None)).collect();
    let keys = held.iter().map(|&key| (key, None)).collect();
    let last_of = HashMap::default();
    let mut search =
        Search { source, window, partition, identities, keys, held, last_of, met_unreadable: false };
    // Positions only advance, so the lowest offset and the earliest time belong together.
    let known =
        claims.iter().map(|expired| expired.look_from.map(|from| (from.offset, from.at))).min().flatten();
    let from = match known {
        Some((offset, _)) => offset,
        None => (search.offset(At::HighWatermark).await? - BLIND_OFFSETS).max(0),
    };
    let Some(forgotten_until) = window.forgotten_below(partition, known.map(|(_, at)| at)) else {
        // No offset tells the write from a copy that was forgotten.
        return Ok(Found::default());
    };
    let from = from.max(forgotten_until);
    let awaits_commit = claims.iter().any(|expired| expired.claim.transaction != InTransaction::No);
    let awaited = if awaits_commit { At::LastStable } else { At::HighWatermark };
    let (mut stable, mut complete) = search.read_on(from, awaited).await?;
    if search.identities.values().any(Option::is_none)
        || search.held.iter().any(|key| search.keys[key].is_none())
    {
        source.pause(SECOND_LOOK_AFTER).await;
        (stable, complete) = search.read_on(stable, awaited).await?;
    }
    tracing::debug!(topic = ?window.topic, partition, from, stable, complete, "looked for writes in doubt");
    let dating = Dating { not_before: known.map(|(_, at)| at), ..Dating::new(source, Duration::ZERO) };
    let is_recent = |(_, at)| claims.iter().all(|expired| expired.claim.made_at.since(at) <= READ_BEFORE_MAX);
    Ok(Found { complete: complete && known.is_some_and(is_recent), ..search.conclude(dating) })
}

impl<L: Source> Search<'_, L> {
    /// Reads to the high watermark. Returns the last stable offset, and whether the leader had no more.
    async fn read_on(&mut self, from: i64, awaited: At) -> Result<(i64, bool), LogError> {
        let (source, written) = (self.source, self.offset(At::LeaderEnd).await?);
        let deadline = source.now() + SETTLING_MAX;
        while self.offset(awaited).await? < written && source.now() < deadline {
            source.pause(Duration::from_millis(50)).await;
        }
        let stable = self.offset(At::LastStable).await?.max(from);
        let end = self.offset(At::HighWatermark).await?;
        // A new leader's high watermark can be below the old one's last stable offset.
        let mut pages = pin!(source.pages_around(self.partition, from..end.max(stable), stable));
        while let Some(page) = pages.try_next().await? {
            self.met_unreadable |= page.unreadable.is_some();
            page.records.into_iter().for_each(|seen| self.take(seen));
        }
        Ok((stable, end >= written))
    }

    fn take(&mut self, seen: Seen) {
        if seen.is_skipped(&self.window.rule) {
            return;
        }
        let wanted = seen.record.identity.and_then(|identity| self.identities.get_mut(&identity));
        let is_wanted = wanted.is_some();
        if let Some(found) = wanted.filter(|_| seen.committed) {
            *found = Some(seen);
        }
        let Some(key) = seen.record.key.filter(|key| is_wanted || self.keys.contains_key(key)) else {
            return;
        };
        match seen.record.identity {
            Some(identity) => self.last_of.insert(key, identity),
            None => self.last_of.remove(&key),
        };
        let raises = seen.record.always_raises_floor(self.window.rule.matching)
            || (is_wanted && self.held.contains(&key));
        let last = self.keys.entry(key).or_default();
        *last = raises.then_some(seen).or(*last);
    }

    fn conclude(self, dating: Dating) -> Found {
        let (mut found, now) = (Found { last_of: self.last_of, ..Found::default() }, dating.now);
        let marking =
            |seen: &Seen, raises| seen.marking(self.partition, dating.date(seen.timestamp), raises, now);
        for seen in self.keys.values().flatten() {
            found.markings.extend(marking(seen, true));
        }
        for (&identity, seen) in
            self.identities.iter().filter_map(|(identity, seen)| Some((identity, seen.as_ref()?)))
        {
            found.markings.extend(marking(seen, false));
            let date = dating.date(seen.timestamp).filter(|&date| date >= self.window.oldest(now));
            // It may be a copy from before the identity was forgotten.
            let date = date.filter(|_| self.window.forgotten_ids.at(identity).is_none());
            found.dates.extend(date.map(|date| (identity, date)));
            found.offsets.insert(identity, seen.offset);
        }
        // Floors first, as places need them; and in one order, so that a simulated run repeats.
        found.markings.sort_by_key(|marking| (marking.needs_floor, marking.at));
        found
            .markings
            .extend(self.met_unreadable.then(|| Marking::unplaced(partition_key(self.partition), now)));
        found
    }

    async fn offset(&self, at: At) -> Result<i64, LogError> {
        Ok(self.source.offset(self.partition, at).await?.unwrap_or(0))
    }
}

impl Found {
    /// Ends the claims. Returns, for each, how many of its identities were not found.
    /// A claim that the store fails to end is handed over again.
    pub async fn settle(mut self, store: &impl Windows, claims: &[Expired], now: Time) -> Vec<u64> {
        if let Some(first) = claims.first().filter(|_| !self.markings.is_empty())
            && store.mark(first.claim.window, &self.markings, now).await.is_err()
        {
            self = Self::default();
        }
        let mut unsure = Vec::new();
        for expired @ Expired { claim, identities, keys, .. } in claims {
            let found: Vec<_> = identities
                .iter()
                .filter_map(|identity| Some((*identity, *self.dates.get(identity)?)))
                .collect();
            // Any other record may be an earlier one, such as a like tombstone, with this write still to land.
            let own: HashSet<_> = identities.iter().collect();
            let ends_on_own = |key| self.last_of.get(key).is_some_and(|last| own.contains(last));
            let has_landed = identities.len() + keys.len() > 0
                && self.complete
                && found.len() == identities.len()
                && keys.iter().all(ends_on_own);
            for (identity, _) in &found {
                let base_offset = self.offsets.get(identity).copied();
                let write = OwnWrite { partition: claim.partition, count: 1, base_offset, transaction: None };
                store.note_own(claim.window, &write);
            }
            let settling = async {
                // A transaction's own copy may be aborted, although another is committed.
                // And what a claim has taken on since was not looked for.
                if has_landed && claim.transaction == InTransaction::No && !expired.may_grow {
                    let date = found.iter().map(|&(_, date)| date).fold(claim.made_at, Time::min);
                    return store.settle(claim.id, Settlement::Found { date }, now).await;
                }
                if !found.is_empty() {
                    store.learn(claim.window, &found, true, now).await.ok();
                }
                match has_landed {
                    true => store.settle(claim.id, Settlement::UNPROVEN, now).await,
                    false => dedup::give_up(store, expired, now).await,
                }
            };
            settling.await.ok();
            unsure.push((identities.len() - found.len()) as u64);
        }
        unsure
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;
    use crate::dedup::{Catalog, Claim, ClaimState, Probe, RuleHistory, Twin};
    use crate::rules::{Rule, Rules};
    use crate::store::memory::{Memory, MemoryLimits};

    const NOW: Time = Time(1_000_000_000);

    /// The window's entries for an identity that was found in the log, and for one that was claimed afterwards.
    fn settled(may_grow: bool) -> Vec<(u32, Twin)> {
        let rule = Rule { topics: vec!["t".parse().unwrap()], ..Rule::default() };
        let limits = MemoryLimits { window_bytes: 1 << 20, ledgers: 1, producer_idle: Duration::MAX };
        let (store, mut history) =
            (Memory::new(limits, (1, 2), <_>::default(), <_>::default()), RuleHistory::default());
        history.advance(Rules::new(vec![rule.clone()]));
        store.set_history(history, NOW);
        let claim = Claim {
            id: 1,
            window: store.window("t", [1; 16], &rule, NOW).now_or_never().unwrap().unwrap(),
            partition: 0,
            owner: None,
            transaction: InTransaction::No,
            made_at: NOW,
            state: ClaimState::InFlight,
            expires_at: NOW + Duration::from_secs(30),
        };
        let both @ [sought, _] = [b"a", b"b"].map(|bytes| Fingerprint::of(bytes, 0));
        let probe = |probe| store.claim(&claim, &both, probe, NOW).now_or_never().unwrap().unwrap().twins;
        probe(Probe::Strict);
        let expired = Expired {
            claim,
            topic: "t".into(),
            look_from: None,
            identities: vec![sought],
            keys: vec![],
            may_grow,
        };
        let found =
            Found { dates: [(sought, NOW)].into_iter().collect(), complete: true, ..Found::default() };
        found.settle(&store, &[expired], NOW).now_or_never().unwrap();
        probe(Probe::Look)
    }

    #[test]
    fn what_a_claim_takes_on_after_an_early_look_up_justifies_no_drop() {
        let written = |replicated| Twin::Written { date: NOW, replicated };
        assert_eq!(settled(true), [(0, written(true)), (1, written(false))]);
        assert_eq!(
            settled(false),
            [(0, written(true)), (1, written(true))],
            "the whole claim is taken for found"
        );
    }
}
