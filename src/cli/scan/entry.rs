//! All that a scan takes from a record.

use serde::Serialize;

use super::table::Kept;
use crate::cluster::log::Logged;
use crate::rules::Identified;

/// Leaves room for a million partitions, each of 17 trillion records.
const OFFSET_BITS: u32 = 44;

#[derive(Clone, Copy, Debug)]
pub struct Entry {
    pub timestamp: i64,
    pub identified: Identified,
    pub place: Place,
    pub value_hash: u32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize)]
pub struct Place {
    pub partition: i32,
    pub offset: i64,
}

impl Entry {
    #[inline]
    pub fn new(partition: i32, logged: &Logged, identified: Identified) -> Self {
        let value_hash = logged.record.value.map_or(0, |value| xxhash_rust::xxh3::xxh3_64(value) as u32);
        let place = Place { partition, offset: logged.offset };
        Self { timestamp: logged.timestamp, place, value_hash, identified }
    }

    #[inline]
    pub fn kept(&self, mark: u64) -> Kept {
        let place = (self.place.partition as u64) << OFFSET_BITS | self.place.offset as u64;
        Kept { timestamp: self.timestamp, value_hash: self.value_hash, mark, place }
    }
}

impl Place {
    pub fn of(kept: &Kept) -> Self {
        Self {
            partition: (kept.place >> OFFSET_BITS) as i32,
            offset: (kept.place % (1 << OFFSET_BITS)) as i64,
        }
    }
}
