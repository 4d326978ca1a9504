//! What window would have caught the duplicates, and how many identities it would have held.

use std::collections::{BTreeMap, VecDeque};

const SECOND: u64 = 1000;
const MINUTE: u64 = 60 * SECOND;
const HOUR: u64 = 60 * MINUTE;
const DAY: u64 = 24 * HOUR;
/// Round windows, in milliseconds, up to the longest that a rule may have.
#[rustfmt::skip]
const WINDOWS: [u64; 22] = [
    SECOND, 5 * SECOND, 10 * SECOND, 30 * SECOND,
    MINUTE, 2 * MINUTE, 5 * MINUTE, 10 * MINUTE, 30 * MINUTE,
    HOUR, 2 * HOUR, 3 * HOUR, 6 * HOUR, 12 * HOUR,
    DAY, 2 * DAY, 3 * DAY, 7 * DAY, 14 * DAY, 30 * DAY, 90 * DAY, 365 * DAY,
];
const SPANS_MAX: usize = 1 << 14;

/// The `--memory` that holds them. Once floors take a 64th of it, they may get up to half.
pub fn memory_bytes(identities: u64, floors: u64) -> u64 {
    let (for_identities, for_floors) = (identities * 24, floors * 63);
    // The floors' maps double as they grow.
    if for_floors * 64 <= for_identities { for_identities } else { (2 * for_identities).max(4 * for_floors) }
}

/// The `--disk` that holds them, with room to merge and for slices that have partly expired.
pub fn disk_bytes(identities: u64, floors: u64) -> u64 {
    identities * 26 + floors * 78
}

/// What their indexes then take beside `--memory`.
pub fn index_bytes(identities: u64, floors: u64) -> u64 {
    (identities + floors) * 3
}

/// The shortest round window that is as long, or else the longest.
pub fn round_window_ms(at_least_ms: u64) -> u64 {
    WINDOWS[WINDOWS.partition_point(|&window| window < at_least_ms).min(WINDOWS.len() - 1)]
}

/// The times between duplicates and their first copies.
#[derive(Default)]
pub struct Gaps {
    /// By the shortest window that catches them. None catches the last.
    counts: [u64; WINDOWS.len() + 1],
    pub longest_ms: u64,
    pub zero: u64,
}

impl Gaps {
    pub fn add(&mut self, gap_ms: u64) {
        self.counts[WINDOWS.partition_point(|&window| window <= gap_ms)] += 1;
        self.longest_ms = self.longest_ms.max(gap_ms);
        self.zero += u64::from(gap_ms == 0);
    }

    /// Each window with the duplicates that it is the shortest to catch, if there are any.
    pub fn histogram(&self) -> impl Iterator<Item = (Option<u64>, u64)> {
        let windows = WINDOWS.into_iter().map(Some).chain([None]);
        windows.zip(self.counts).filter(|&(_, count)| count > 0)
    }

    /// The shortest round window that catches this many in a hundred.
    pub fn window_ms(&self, percent: u64) -> Option<u64> {
        let (total, mut caught) = (self.counts.iter().sum::<u64>(), 0);
        let mut histogram = self.histogram();
        histogram.find_map(|(window, count)| {
            caught += count;
            window.filter(|_| caught * 100 >= total * percent)
        })
    }
}

/// How many records fall in each span of time. Spans start at a second and widen to stay few.
#[derive(Default)]
pub struct Arrivals {
    /// By timestamp, shifted right by `span_bits`.
    counts: BTreeMap<i64, u64>,
    widenings: u32,
    /// The span of the last record and a count not yet in `counts`, which saves most look-ups.
    latest: (i64, u64),
}

impl Arrivals {
    #[inline]
    pub fn add(&mut self, timestamp: i64) {
        if timestamp >> self.span_bits() != self.latest.0 {
            *self.counts.entry(self.latest.0).or_default() += self.latest.1;
            while self.counts.len() > SPANS_MAX {
                self.widenings += 1;
                for (span, count) in std::mem::take(&mut self.counts) {
                    *self.counts.entry(span >> 1).or_default() += count;
                }
            }
            self.latest = (timestamp >> self.span_bits(), 0);
        }
        self.latest.1 += 1;
    }

    /// The most records in any stretch of this length, rounded up to whole spans.
    pub fn peak(&self, window_ms: u64) -> u64 {
        let mut counts = self.counts.clone();
        *counts.entry(self.latest.0).or_default() += self.latest.1;
        let reach = window_ms.div_ceil(1 << self.span_bits());
        let (mut inside, mut sum, mut peak) = (VecDeque::<(i64, u64)>::new(), 0, 0);
        for (span, count) in counts {
            inside.push_back((span, count));
            sum += count;
            while let Some(&(_, old)) = inside.front().filter(|(oldest, _)| span.abs_diff(*oldest) > reach) {
                inside.pop_front();
                sum -= old;
            }
            peak = peak.max(sum);
        }
        peak
    }

    fn span_bits(&self) -> u32 {
        10 + self.widenings
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_window_must_be_longer_than_the_gap() {
        let mut gaps = Gaps::default();
        assert_eq!(gaps.window_ms(100), None);
        (0..99).for_each(|_| gaps.add(MINUTE - 1));
        gaps.add(HOUR);
        assert_eq!((gaps.window_ms(99), gaps.window_ms(100)), (Some(MINUTE), Some(2 * HOUR)));
        gaps.add(u64::MAX);
        assert_eq!((gaps.window_ms(99), gaps.window_ms(100)), (Some(2 * HOUR), None));
    }

    #[test]
    fn floors_take_half_of_the_memory_unless_they_are_few() {
        assert_eq!(
            [0, 5, 100, 1000].map(|floors| memory_bytes(1000, floors)),
            [24_000, 24_000, 48_000, 252_000]
        );
    }

    #[test]
    fn the_peak_is_never_too_low_and_spans_stay_few() {
        let mut arrivals = Arrivals::default();
        (0..200_000).for_each(|second| arrivals.add(second * 1000));
        [i64::MIN, i64::MAX].into_iter().for_each(|timestamp| arrivals.add(timestamp));
        assert!((3600..3650).contains(&arrivals.peak(HOUR)), "{}", arrivals.peak(HOUR));
        assert!(arrivals.counts.len() <= SPANS_MAX);
    }
}
