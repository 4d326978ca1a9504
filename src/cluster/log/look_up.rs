//! Finds out from the log whether writes in doubt happened.

use std::time::Duration;

use foldhash::HashMap;
use tokio::time::{Instant, sleep};

use super::sieve::{Dating, Sieve};
use super::{At, Isolation, LogError};
use crate::dedup::{Expired, Settlement, Time, WindowInfo};
use crate::rules::{Fingerprint, OldIdentified};
use crate::store::Store;

/// How long followers and transaction markers get to catch up with what the leader has.
const SETTLING_MAX: Duration = Duration::from_secs(2);
/// A broker may still be working on a request whose connection is gone.
const SECOND_LOOK_AFTER: Duration = Duration::from_millis(200);
/// Positions are renewed more often than this, unless the window is catching up.
const SAME_WRITE_WITHIN: Duration = Duration::from_secs(15);
/// How far back to look when the window does not yet know where the partition ended.
const BLIND_OFFSETS: i64 = 1 << 18;

/// What to do with a claim.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Verdict {
    pub settlement: Settlement,
    /// How many of its identities were not found.
    pub unsure: u64,
}

impl Verdict {
    pub fn unknown(expired: &Expired) -> Self {
        Self { settlement: Settlement::Release, unsure: expired.identities.len() as u64 }
    }
}

struct Search<'a> {
    sieve: &'a Sieve,
    /// The timestamp of each identity that is in the log, with no tombstone after it.
    found: HashMap<Fingerprint, Option<i64>>,
    awaits_commit: bool,
}

/// One read serves all the claims, which are on one partition of one window.
pub async fn look_up(
    store: &Store,
    sieve: &Sieve,
    window: &WindowInfo,
    claims: &[Expired],
) -> Result<Vec<Verdict>, LogError> {
    let mut search = Search {
        sieve,
        found: claims
            .iter()
            .flat_map(|expired| &expired.identities)
            .map(|&identity| (identity, None))
            .collect(),
        awaits_commit: claims.iter().any(|expired| expired.claim.transaction.is_some()),
    };
    // Positions only advance, so the lowest offset and the earliest time belong together.
    let known =
        claims.iter().map(|expired| expired.look_from.map(|from| (from.offset, from.at))).min().flatten();
    let from = match known {
        Some((offset, _)) => offset,
        None => (search.offset(At::HighWatermark).await? - BLIND_OFFSETS).max(0),
    };
    let floor = match &window.forgotten {
        None => 0,
        Some(forgotten) => match &forgotten.floors {
            Some(floors) if floors.topic_id != window.topic_id => 0,
            Some(floors) => floors.offsets.get(&sieve.partition).copied().unwrap_or(0),
            None if known.is_some_and(|(_, at)| at > forgotten.at) => 0,
            // No offset tells the write from a copy that was forgotten.
            None => return Ok(claims.iter().map(Verdict::unknown).collect()),
        },
    };
    let from = from.max(floor);
    let (mut stable, mut complete) = search.read_on(from).await?;
    if search.found.values().any(Option::is_none) {
        sleep(SECOND_LOOK_AFTER).await;
        (stable, complete) = search.read_on(stable).await?;
    }
    tracing::debug!(topic = ?sieve.topic.name, sieve.partition, from, stable, complete, "looked for writes in doubt");

    let dating =
        Dating { not_before: known.map(|(_, at)| at), ..Dating::new(store.clock().now(), Duration::ZERO) };
    let mut verdicts = Vec::new();
    for Expired { claim, identities, .. } in claims {
        let dated =
            |&identity| Some((OldIdentified::Identity(identity), dating.date(search.found[&identity]?)?));
        let mut found: Vec<(OldIdentified, Time)> = identities.iter().filter_map(dated).collect();
        found.retain(|&(_, date)| claim.made_at.since(date) < sieve.rule.window);
        let unsure = (identities.len() - found.len()) as u64;
        // Unlike learning, remembering overrides the mark of a tombstone that came before the claim.
        // That takes a read from before the claim to the very end of what the leader has.
        // It also dates them by the claim, which would stretch the window of an older copy.
        let recent = found.iter().all(|&(_, date)| claim.made_at.since(date) < SAME_WRITE_WITHIN);
        let settlement =
            if unsure == 0 && complete && recent && known.is_some() && claim.transaction.is_none() {
                Settlement::Remember { replicated: true, end_offset: None }
            } else {
                store.learn(claim.window, &found).await?;
                Settlement::Release
            };
        verdicts.push(Verdict { settlement, unsure });
    }
    Ok(verdicts)
}

impl Search<'_> {
    /// Reads to the high watermark. Returns the last stable offset, and whether the leader had no more.
    async fn read_on(&mut self, from: i64) -> Result<(i64, bool), LogError> {
        let written = self.offset(At::LeaderEnd).await?;
        let awaited = if self.awaits_commit { At::LastStable } else { At::HighWatermark };
        let deadline = Instant::now() + SETTLING_MAX;
        while self.offset(awaited).await? < written && Instant::now() < deadline {
            sleep(Duration::from_millis(50)).await;
        }
        let stable = self.offset(At::LastStable).await?.max(from);
        let end = self.offset(At::HighWatermark).await?;
        for (offsets, isolation) in
            [(from..stable, Isolation::Committed), (stable..end, Isolation::Uncommitted)]
        {
            let sifting = self.sieve.sift(offsets, isolation, |page| {
                if page.voids_earlier {
                    self.found.values_mut().for_each(|found| *found = None);
                }
                for (word, timestamp) in page.words {
                    let (identity, state) = match word {
                        OldIdentified::Identity(identity) => (identity, Some(timestamp)),
                        OldIdentified::Tombstone(key) => (key, None),
                        OldIdentified::Nothing => continue,
                    };
                    if let Some(found) = self.found.get_mut(&identity) {
                        *found = state;
                    }
                }
            });
            sifting.await?;
        }
        Ok((stable, end >= written))
    }

    async fn offset(&self, at: At) -> Result<i64, LogError> {
        let Sieve { log, topic, partition, .. } = self.sieve;
        Ok(log.offset(topic, *partition, at).await?.unwrap_or(0))
    }
}
