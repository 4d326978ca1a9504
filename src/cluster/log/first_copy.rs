//! Finds an identity's first copy in the log. A window keeps only a date for it, which says where to look.

use std::ops::Range;
use std::pin::pin;
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream};

use super::access::Offsets;
use super::{At, LogError, Seen, Source};
use crate::dedup::{Time, Window};
use crate::rules::{Action, Fingerprint};

/// A window of more offsets is not read from its start unless the copy is not near its date.
const READ_WHOLE_MAX: i64 = 1 << 20;
/// How far a record's timestamp is from its date as a rule: it waited in a batch, and clocks differ.
const NEAR: Duration = Duration::from_secs(10);
const PARTITIONS_AT_ONCE: usize = 4;

/// A committed record, and its partition.
pub type Located = (i32, Seen);

/// `date` is the identity's in the window. `None` if the log no longer has it.
pub async fn first_copy(
    source: &impl Source,
    window: &Window,
    (identity, date): (Fingerprint, Time),
) -> Result<Option<Located>, LogError> {
    let (starts, last_stable) = (source.offsets(At::Start).await?, source.offsets(At::LastStable).await?);
    let ends = source.offsets(At::HighWatermark).await?;
    let timestamp = |time: Time| source.wall_ms() - (source.now().0 as i64 - time.0 as i64);
    let offsets_at = async |time: Time| -> Result<Offsets, LogError> {
        let found = source.offsets(At::Timestamp(timestamp(time))).await?;
        Ok(ends
            .iter()
            .map(|(&index, &end)| (index, found.get(&index).map_or(end, |&at| at.min(end))))
            .collect())
    };
    let search = Search { source, window, identity, last_stable };
    let forgotten_at = window.forgotten_ids.at(identity).unwrap_or_default();
    let oldest = window.oldest(source.now()).max(forgotten_at);
    let recent = offsets_at(oldest).await?;
    if ends.iter().map(|(index, end)| end - recent[index]).sum::<i64>() > READ_WHOLE_MAX {
        let (from, to) = (offsets_at((date - NEAR).max(forgotten_at)).await?, offsets_at(date + NEAR).await?);
        if let Some(copy) = search.between(&from, &to, Keep::First).await? {
            return Ok(Some(copy));
        }
    }
    let copy = search.between(&recent, &ends, Keep::First).await?;
    let (drops, is_dated) =
        (window.rule.action == Action::Drop, |(_, seen): Located| seen.timestamp >= timestamp(oldest));
    if copy.is_some_and(|copy| drops || is_dated(copy)) {
        return Ok(copy);
    }
    // Its timestamps are older than the window, so they do not tell which copies have expired. Where
    // duplicates are dropped, all but the last have.
    Ok(search.between(&starts, &recent, if drops { Keep::Last } else { Keep::First }).await?.or(copy))
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Keep {
    First,
    Last,
}

struct Search<'a, L> {
    source: &'a L,
    window: &'a Window,
    identity: Fingerprint,
    last_stable: Offsets,
}

impl<L: Source> Search<'_, L> {
    async fn between(&self, from: &Offsets, to: &Offsets, keep: Keep) -> Result<Option<Located>, LogError> {
        let mut searches = Vec::new();
        for (&partition, &from) in from {
            let from = from.max(self.window.forgotten_below(partition, None).unwrap_or(0));
            searches.push(self.within(partition, from..to[&partition], keep));
        }
        let copies: Vec<_> =
            stream::iter(searches).buffer_unordered(PARTITIONS_AT_ONCE).try_collect().await?;
        let (copies, order) =
            (copies.into_iter().flatten(), |(partition, seen): &Located| (seen.timestamp, *partition));
        Ok(if keep == Keep::First { copies.min_by_key(order) } else { copies.max_by_key(order) })
    }

    async fn within(
        &self,
        partition: i32,
        offsets: Range<i64>,
        keep: Keep,
    ) -> Result<Option<Located>, LogError> {
        let pages = self.source.pages_around(partition, offsets, self.last_stable[&partition]);
        let (mut pages, mut last) = (pin!(pages), None);
        let is_copy = |seen: &Seen| seen.committed && seen.record.identity == Some(self.identity);
        while let Some(page) = pages.try_next().await? {
            for seen in page.records.into_iter().filter(is_copy) {
                last = Some((partition, seen));
                if keep == Keep::First {
                    return Ok(last);
                }
            }
        }
        Ok(last)
    }
}
