//! Floors: the one rule that keeps a table right.
//!
//! A replay that is wholly written or wholly dropped leaves a key on its newest record. One that is
//! partly dropped may not: of `v1, v2` the first passes and the second is dropped, and the key is
//! left on `v1`. So a record that is written without having been shown new raises its key's floor to
//! itself, and a twin below the floor justifies no drop.
//!
//! Floors go by offsets, which only the broker's acknowledgement tells. Until then the batch's
//! claim holds the key, and no twin counts for it.

use std::cmp::Ordering;
use std::time::Duration;

use super::{Claim, Time};
use crate::rules::{Action, Fingerprint, Identified, Match};

/// How long a request that nobody has answered may still reach the log.
pub const WRITE_MAY_LINGER: Duration = Duration::from_secs(30);

/// Where a record is in the log.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Place {
    /// `None` if the write had no acknowledgement. `offset` is then the record's index in its batch.
    pub partition: Option<i32>,
    pub offset: i64,
    /// It was written no earlier than this.
    pub date: Time,
}

/// A key's floor, or the place of a record whose key has a floor. Marks only ever merge. Those of one
/// partition do so in any order and any number of times, so a late or repeated one cannot undo a newer one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Mark {
    pub place: Option<Place>,
    /// Of the record at `place`. Without a place, of all the records that the mark stands for.
    pub identity: Option<Fingerprint>,
    /// A record without a known place may have been written as late as this.
    pub unplaced_until: Time,
    /// Every twin below the mark is dated no later than this, so the mark expires by it.
    pub date: Time,
}

/// A mark on its way to a store.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Marking {
    /// All marks about one key are kept together.
    pub key: Fingerprint,
    /// The key itself for its floor.
    pub at: Fingerprint,
    pub mark: Mark,
    /// It is left out if the key has no floor, as most have not.
    pub needs_floor: bool,
}

/// What a window knows about one identity under one key.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct KeyState {
    /// The claims whose batches raise the key's floor.
    pub holders: Vec<Claim>,
    pub floor: Option<Mark>,
    /// At `place_address`.
    pub place: Option<Mark>,
    /// Both are at a `repeats_address`.
    pub tagged: Option<Mark>,
    pub observed: Option<Mark>,
    /// Marks older than this may have expired or been evicted, even since the twin was found.
    pub swept_before: Time,
}

/// Why a twin justifies no drop.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Below {
    /// The record at the floor follows it in the log.
    Record,
    /// It was decided after the record at the floor, but is not known to follow it.
    Race,
    /// A record without a known place may follow it.
    Unplaced,
    /// The marks that would tell have been evicted.
    Swept,
}

/// Where the place of a record above its key's floor is kept.
pub fn place_address(key: Fingerprint, identity: Fingerprint) -> Fingerprint {
    Fingerprint::of([*key.as_bytes(), *identity.as_bytes()].as_flattened(), 0)
}

/// Where a key's tagged or observed duplicates are noted. They are in the log, so they matter once the
/// rule has a stricter action. Until then the rule goes on as if they had been dropped.
fn repeats_address(key: Fingerprint, action: Action) -> Fingerprint {
    key.salted(if action == Action::Observe { 1 << 94 } else { 1 << 95 })
}

impl Place {
    /// Partitions have no common order, so there dates decide.
    fn order(&self, other: &Self) -> Ordering {
        match self.partition.is_some() && self.partition == other.partition {
            true => (self.offset, self.date).cmp(&(other.offset, other.date)),
            false => (self.date, self.offset).cmp(&(other.date, other.offset)),
        }
    }

    pub fn is(&self, other: &Self) -> bool {
        (self.partition, self.offset) == (other.partition, other.offset)
    }
}

impl Mark {
    pub fn unplaced(until: Time) -> Self {
        Self { unplaced_until: until, date: until, ..Self::default() }
    }

    /// src/store/valkey/lua/marks.lua does the same.
    #[must_use]
    pub fn merged(self, other: Self) -> Self {
        let (place, identity) = match (self.place, other.place) {
            (None, None) => (None, self.identity.filter(|_| self.identity == other.identity)),
            (Some(own), Some(others)) if others.order(&own).is_lt() => (self.place, self.identity),
            (_, None) => (self.place, self.identity),
            _ => (other.place, other.identity),
        };
        let unplaced_until = self.unplaced_until.max(other.unplaced_until);
        Self { place, identity, unplaced_until, date: self.date.max(other.date) }
    }
}

impl Marking {
    fn floor(key: Fingerprint, mark: Mark) -> Self {
        Self { key, at: key, mark, needs_floor: false }
    }

    /// For a record that is at `place`. `None` if it has nothing to do with floors.
    #[inline]
    pub fn placed(record: &Identified, place: Place, raises: bool, now: Time) -> Option<Self> {
        let (key, identity) = (record.key?, record.identity);
        let mark = Mark { place: Some(place), identity, unplaced_until: Time(0), date: now };
        match raises {
            true => Some(Self::floor(key, mark)),
            false => Some(Self { key, at: place_address(key, identity?), mark, needs_floor: true }),
        }
    }

    /// Raises a floor for a record that may be written anywhere, up to `until`.
    pub fn unplaced(key: Fingerprint, until: Time) -> Self {
        Self::floor(key, Mark::unplaced(until))
    }

    /// For a record whose value could not be read by its schema. The window does not learn it, so a
    /// replay that can be read would look new and raise no floor. Its key therefore has no drops for as long as that
    /// replay would lie inside the window. `latest` takes no record for new, and needs none of this.
    #[inline]
    pub fn unidentified(
        record: &Identified,
        (matching, window): (Match, Duration),
        date: Time,
    ) -> Option<Self> {
        let key = record.key.filter(|_| record.fault.is_some() && matching == Match::Any)?;
        Some(Self::floor(key, Mark { unplaced_until: date + window, ..Mark::unplaced(date) }))
    }

    /// For a duplicate that is tagged or observed, and may be written up to `until`. One that bypassed the
    /// proxy counts as observed.
    pub fn repeat(key: Fingerprint, identity: Fingerprint, action: Action, until: Time) -> Self {
        let mark = Mark { identity: Some(identity), ..Mark::unplaced(until) };
        Self { at: repeats_address(key, action), ..Self::floor(key, mark) }
    }
}

/// Stands for every key of a partition, for a batch whose keys cannot be read.
pub fn partition_key(partition: i32) -> Fingerprint {
    Fingerprint::of(&partition.to_be_bytes(), u64::from_be_bytes(*b"unread\0\0"))
}

impl KeyState {
    pub const MARKS: usize = 4;

    /// Where a store finds the marks, in the order of `marks_mut`.
    pub fn addresses(key: Fingerprint, identity: Fingerprint) -> [Fingerprint; Self::MARKS] {
        let repeats = |action| repeats_address(key, action);
        [key, place_address(key, identity), repeats(Action::Tag), repeats(Action::Observe)]
    }

    pub fn marks_mut(&mut self) -> [&mut Option<Mark>; Self::MARKS] {
        [&mut self.floor, &mut self.place, &mut self.tagged, &mut self.observed]
    }

    /// Where the identity was last written, as far as marks tell.
    pub fn place_of(&self, identity: Fingerprint) -> Option<Place> {
        let at_floor = self.floor.filter(|floor| floor.identity == Some(identity));
        [at_floor, self.place].into_iter().flatten().filter_map(|mark| mark.place).max_by(Place::order)
    }

    /// Whether the offsets that are known put a twin of this date at or above the floor.
    pub fn check_order(&self, identity: Fingerprint, date: Time) -> Result<(), Below> {
        let Some(floor) = self.floor.and_then(|floor| floor.place) else { return Ok(()) };
        match self.place_of(identity) {
            Some(place) if place.order(&floor).is_ge() => Ok(()),
            // A place is noted only while its key has a floor, so an older one may be an earlier copy's.
            place if date > floor.date && place.is_none_or(|place| place.date < date) => Err(Below::Race),
            _ => Err(Below::Record),
        }
    }

    /// Whether a twin of this date was written after every record of the key that has no known place.
    /// Those include the duplicates that earlier rules observed and, with `dropping`, those that they tagged.
    pub fn check_dates(&self, identity: Fingerprint, date: Time, dropping: bool) -> Result<(), Below> {
        if date < self.swept_before {
            return Err(Below::Swept);
        }
        let date = self.place_of(identity).map_or(date, |place| place.date);
        let repeats = [self.observed, self.tagged.filter(|_| dropping)].into_iter().flatten();
        let repeats = repeats.filter(|repeats| repeats.identity != Some(identity));
        let mut marks = [self.floor, self.place].into_iter().flatten().chain(repeats);
        let may_follow = |mark: Mark| mark.unplaced_until > Time(0) && mark.unplaced_until >= date;
        if marks.any(may_follow) { Err(Below::Unplaced) } else { Ok(()) }
    }
}
