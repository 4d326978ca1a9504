//! Decides what to do about the slices next: delete, evict or merge. It changes nothing.

use std::time::Duration;

use crate::dedup::Time;
use crate::store::format::slice::{Holds, Listed};

/// Each merge rewrites its entries, and each slice costs every new record two cache misses.
const MERGED_AT_ONCE: usize = 4;
/// Beyond this many of one kind, slices are merged though they are unlike in size or age.
const SLICES_TOLERATED: usize = 20;
/// No slice is merged to more than this part of the limit, which is also kept free for merging.
const SHARES_OF_LIMIT: u64 = 8;
/// Nor, as a rule, to cover more than this part of the longest window: it expires as a whole.
const SHARES_OF_WINDOW: u32 = 6;
/// Ranks are 32 bits.
const ENTRIES_MAX: u64 = 1 << 31;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Chore {
    /// These slices' numbers.
    Delete(Vec<u64>),
    /// Voids all that is dated before this, in memory too.
    Evict(Time),
    /// These, oldest first. One alone is only rid of what has expired.
    Merge(Vec<u64>),
}

#[derive(Clone, Copy, Debug)]
pub struct Terms {
    pub bytes_max: u64,
    /// No window has entries from before this.
    pub oldest: Time,
    pub longest_window: Duration,
    pub now: Time,
}

/// `slices` come oldest first, each with whether it can be merged.
pub fn next_chore(slices: &[(&Listed, bool)], terms: Terms) -> Option<Chore> {
    let is_dead = |listed: &&Listed| listed.newest < terms.oldest || listed.expires_at < terms.now;
    let dead: Vec<_> =
        slices.iter().map(|slice| slice.0).filter(is_dead).map(|listed| listed.number).collect();
    if !dead.is_empty() {
        return Some(Chore::Delete(dead));
    }
    let bytes: u64 = slices.iter().map(|(listed, _)| listed.bytes()).sum();
    if bytes > terms.bytes_max - terms.bytes_max / SHARES_OF_LIMIT {
        return make_room(slices, bytes, terms);
    }
    let is_half_dead =
        |&&(listed, is_sound): &&(&Listed, bool)| is_sound && live_share(listed, terms.oldest) < 0.5;
    let spans_long =
        |(listed, _): &&(&Listed, bool)| span(&[listed]) > 2 * terms.longest_window / SHARES_OF_WINDOW;
    let merges =
        [Holds::Identities, Holds::Marks].into_iter().filter_map(|holds| best_merge(slices, holds, terms));
    let numbers = merges.min_by_key(|group| group.iter().map(|listed| listed.bytes()).sum::<u64>());
    let numbers =
        numbers.or_else(|| slices.iter().filter(is_half_dead).find(spans_long).map(|slice| vec![slice.0]));
    numbers.map(|group| Chore::Merge(group.iter().map(|listed| listed.number).collect()))
}

/// The oldest slice goes whole, unless that would take much newer entries with it. So it would after a backfill,
/// whose slices each reach over all of the window.
fn make_room(slices: &[(&Listed, bool)], bytes: u64, terms: Terms) -> Option<Chore> {
    let live =
        |from| slices.iter().map(|(listed, _)| listed.bytes() as f64 * live_share(listed, from)).sum::<f64>();
    let after_oldest = slices.iter().map(|(listed, _)| Time(listed.newest.0 + 1)).min()?;
    let sound = slices.iter().filter(|(_, is_sound)| *is_sound).map(|slice| slice.0);
    let (deadest, share) = sound
        .map(|listed| (listed.number, live_share(listed, terms.oldest)))
        .min_by(|a, b| a.1.total_cmp(&b.1))
        .unwrap_or((0, 1.0));
    if bytes > terms.bytes_max || live(after_oldest) >= bytes as f64 * 0.7 {
        return Some(Chore::Evict(after_oldest));
    }
    if share <= 0.85 {
        return Some(Chore::Merge(vec![deadest]));
    }
    let mut dates: Vec<_> = slices.iter().flat_map(|(listed, _)| &listed.dates).copied().collect();
    dates.sort_unstable();
    let first_enough =
        dates.partition_point(|&date| date <= terms.oldest || live(date) > live(terms.oldest) * 0.8);
    Some(Chore::Evict(dates.get(first_enough).map_or(after_oldest, |&date| date.min(after_oldest))))
}

/// The smallest group of neighbours that is worth merging.
fn best_merge<'a>(slices: &[(&'a Listed, bool)], holds: Holds, terms: Terms) -> Option<Vec<&'a Listed>> {
    let of_kind = slices.iter().filter(|(listed, _)| listed.holds == holds);
    let (listed, soundness): (Vec<_>, Vec<_>) = of_kind.copied().unzip();
    let (cap, are_many) = (terms.bytes_max / SHARES_OF_LIMIT, listed.len() > SLICES_TOLERATED);
    let bytes = |group: &[&Listed]| group.iter().map(|listed| listed.bytes()).sum::<u64>();
    let groups = (2..=MERGED_AT_ONCE).flat_map(|len| listed.windows(len).zip(soundness.windows(len)));
    let groups = groups.filter(|(group, soundness)| {
        let entries: u64 = group.iter().map(|listed| listed.entries).sum();
        !soundness.contains(&false) && bytes(group) <= cap && entries <= ENTRIES_MAX
    });
    let is_ripe = |group: &[&Listed]| {
        let (sizes, span_max) =
            (group.iter().map(|listed| listed.bytes()), terms.longest_window / SHARES_OF_WINDOW);
        let (largest, smallest) = (sizes.clone().max().unwrap_or(0), sizes.min().unwrap_or(0));
        let one_more_fits = bytes(group) + smallest <= cap && span(group) + span(&group[..1]) <= span_max;
        largest <= 2 * smallest
            && span(group) <= span_max
            && (group.len() == MERGED_AT_ONCE || !one_more_fits)
    };
    let groups = groups.map(|(group, _)| group).filter(|group| are_many || is_ripe(group));
    groups.min_by_key(|group| (!is_ripe(group), bytes(group) / group.len() as u64)).map(<[_]>::to_vec)
}

/// How much of a slice is dated `from` or later, by its sample.
pub fn live_share(listed: &Listed, from: Time) -> f64 {
    1.0 - listed.dates.partition_point(|&date| date < from) as f64 / listed.dates.len().max(1) as f64
}

fn span(group: &[&Listed]) -> Duration {
    let oldest = group.iter().filter_map(|listed| listed.dates.first()).min().copied().unwrap_or_default();
    group.iter().map(|listed| listed.newest).max().unwrap_or_default().since(oldest)
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOUR: u64 = 3_600_000;
    const SLICE_ENTRIES: u64 = 10_000_000;

    /// Freezes a slice an hour, and does every chore. Returns the most slices and bytes that there were between
    /// chores, the hours that the window reached at the least once it was full, and how often an entry was written.
    fn run(hours: u64, window_hours: u64, bytes_max: u64, is_backfill: bool) -> (usize, u64, u64, f64) {
        let (mut slices, mut horizon, mut number) = (Vec::<Listed>::new(), Time(0), 0);
        let (mut most, mut most_bytes, mut reach, mut written) = (0, 0, u64::MAX, 0);
        let mut new = |entries: u64, dates: Vec<Time>| {
            (number, written) = (number + 1, written + entries);
            let (newest, expires_at, holds) = (dates[31], Time(u64::MAX), Holds::Identities);
            let buckets_a_section = (entries / 2048) as u32;
            Listed { number, holds, entries, buckets_a_section, index_checksum: 0, newest, expires_at, dates }
        };
        for hour in 1..=hours {
            let now = Time((window_hours + if is_backfill { 1 } else { hour }) * HOUR);
            let span = if is_backfill { window_hours * HOUR } else { HOUR };
            slices.push(new(
                SLICE_ENTRIES,
                (1..=32).map(|step| Time(now.0 - span + step * span / 32)).collect(),
            ));
            loop {
                let (oldest, longest_window) = (
                    Time(now.0 - window_hours * HOUR).max(horizon),
                    Duration::from_millis(window_hours * HOUR),
                );
                let listed: Vec<_> = slices.iter().map(|listed| (listed, true)).collect();
                match next_chore(&listed, Terms { bytes_max, oldest, longest_window, now }) {
                    None => break,
                    Some(Chore::Delete(numbers)) => slices.retain(|listed| !numbers.contains(&listed.number)),
                    Some(Chore::Evict(from)) => assert!(std::mem::replace(&mut horizon, from) < from),
                    Some(Chore::Merge(numbers)) => {
                        let at = slices.iter().position(|listed| listed.number == numbers[0]).unwrap();
                        let group: Vec<_> = slices.drain(at..at + numbers.len()).collect();
                        let live = |listed: &Listed| listed.entries as f64 * live_share(listed, oldest);
                        let dates = group.iter().flat_map(|listed| &listed.dates).copied();
                        let mut dates: Vec<_> = dates.filter(|&date| date >= oldest).collect();
                        dates.sort_unstable();
                        if !dates.is_empty() {
                            let sample = (0..32).map(|step| dates[step * (dates.len() - 1) / 31]).collect();
                            slices.insert(at, new(group.iter().map(live).sum::<f64>() as u64, sample));
                        }
                    }
                }
            }
            (most, most_bytes) =
                (most.max(slices.len()), most_bytes.max(slices.iter().map(Listed::bytes).sum()));
            reach = reach.min((now.since(horizon).as_millis() as u64 / HOUR).min(window_hours));
        }
        (most, most_bytes, reach, written as f64 / (hours * SLICE_ENTRIES) as f64)
    }

    #[test]
    fn a_window_of_weeks_has_few_slices_and_little_that_has_expired() {
        let (most, bytes, reach, writes) = run(3000, 672, u64::MAX, false);
        assert!(most <= 20 && writes < 5.0 && reach == 672, "{most} slices, {writes} writes");
        assert!(bytes < 672 * SLICE_ENTRIES * 22, "{} bytes an entry", bytes / (672 * SLICE_ENTRIES));
    }

    #[test]
    fn at_the_limit_the_oldest_go_and_most_of_it_is_used() {
        let bytes_max = 200 * SLICE_ENTRIES * 19;
        let (most, bytes, reach, writes) = run(1500, 672, bytes_max, false);
        assert!(most <= 20 && bytes <= bytes_max && reach >= 140 && writes < 4.0, "{most} {reach} {writes}");
    }

    #[test]
    fn a_backfill_that_meets_the_limit_keeps_its_newest_part() {
        let bytes_max = 100 * SLICE_ENTRIES * 19;
        let (most, bytes, reach, _) = run(150, 672, bytes_max, true);
        assert!(most <= 20 && bytes <= bytes_max && reach >= 150, "{most} {reach}");
    }
}
