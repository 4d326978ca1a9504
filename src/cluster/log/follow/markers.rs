//! Accounts for the offsets that the markers of the proxy's own transactions take, without reading them.
//!
//! Each such transaction ends in one marker in each partition that it wrote to. If a partition's unseen
//! offsets are exactly as many as the transactions that are known to have ended, they are those markers.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::dedup::Serial;

/// The marker of one that is left out is fetched.
const AWAITED_MAX: usize = 4096;

/// The transactions of one partition whose markers have not been accounted for, by producer id and serial.
#[derive(Default)]
pub struct Markers(BTreeMap<(i64, Serial), Awaited>);

struct Awaited {
    /// From its first record to its last.
    offsets: Range<i64>,
    /// Its marker is known to be below the end of the latest look.
    has_ended: bool,
    /// It was expected at a look, so a reading since then would have found its marker.
    is_watched: bool,
}

impl Markers {
    pub fn expect(&mut self, name: (i64, Serial), offsets: Range<i64>) {
        if let Some(known) = self.0.get_mut(&name) {
            known.offsets = known.offsets.start.min(offsets.start)..known.offsets.end.max(offsets.end);
        } else if self.0.len() < AWAITED_MAX {
            self.0.insert(name, Awaited { offsets, has_ended: false, is_watched: false });
        }
    }

    pub fn awaited(&self) -> i64 {
        self.0.len() as i64
    }

    pub fn ended(&self) -> i64 {
        self.0.values().filter(|awaited| awaited.has_ended).count() as i64
    }

    /// Gives up the markers that a reading up to `read_to` may have passed without telling.
    pub fn skip_read(&mut self, read_to: i64, by_this_follower: bool) {
        self.0.retain(|_, awaited| {
            let was_watched = std::mem::replace(&mut awaited.is_watched, true);
            awaited.offsets.end >= read_to || (was_watched && by_this_follower)
        });
    }

    /// A transaction has ended if the last stable offset has passed it, or its producer has begun another.
    /// `last_stable` was asked for before `end`.
    pub fn look(&mut self, last_stable: Option<i64>, end: i64) {
        let mut latest_start = BTreeMap::new();
        for (&(producer_id, _), awaited) in self.0.iter().filter(|(_, awaited)| awaited.offsets.start < end) {
            let start = latest_start.entry(producer_id).or_default();
            *start = awaited.offsets.start.max(*start);
        }
        for ((producer_id, _), awaited) in &mut self.0 {
            awaited.has_ended |= last_stable >= Some(awaited.offsets.end)
                || latest_start.get(producer_id) > Some(&awaited.offsets.end);
        }
    }

    /// No marker before this offset is of a transaction that is not known to have ended.
    pub fn first_in_question(&self) -> Option<i64> {
        self.0.values().filter(|awaited| !awaited.has_ended).map(|awaited| awaited.offsets.end).min()
    }

    /// A marker has been read from the log.
    pub fn found(&mut self, producer_id: i64, offset: i64) {
        let own = self.0.range((producer_id, Serial::MIN)..=(producer_id, Serial::MAX));
        let before = own.filter(|(_, awaited)| awaited.offsets.end <= offset);
        if let Some((&name, _)) = before.max_by_key(|(_, awaited)| awaited.offsets.end) {
            self.0.remove(&name);
        }
    }

    /// All offsets below the latest look's end are accounted for.
    pub fn retire_ended(&mut self) {
        self.0.retain(|_, awaited| !awaited.has_ended);
    }
}
