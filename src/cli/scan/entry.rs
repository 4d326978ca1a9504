//! All that a scan takes from a record.

use super::table::Kept;
use crate::cluster::log::Logged;
use crate::rules::Identified;

#[derive(Clone, Copy, Debug)]
pub struct Entry {
    pub timestamp: i64,
    pub identified: Identified,
    pub offset: i64,
    pub value_hash: u32,
}

impl Entry {
    #[inline]
    pub fn new(logged: &Logged, identified: Identified) -> Self {
        let value_hash = logged.record.value.map_or(0, |value| xxhash_rust::xxh3::xxh3_64(value) as u32);
        Self { timestamp: logged.timestamp, offset: logged.offset, value_hash, identified }
    }

    #[inline]
    pub fn kept(&self, mark: u64) -> Kept {
        Kept { timestamp: self.timestamp, value_hash: self.value_hash, mark }
    }
}
