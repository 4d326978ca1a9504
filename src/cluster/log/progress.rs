//! How far the warming of a topic has come.

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::wire::WireError;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Progress {
    /// The log is being read, or is about to be.
    pub active: bool,
    pub offsets: u64,
    pub offsets_read: u64,
    /// Records that were read but not learnt: older than the window, dated in the future, or forgotten.
    #[serde(rename = "passed_over")]
    pub older_than_window: u64,
    /// Why some or all of the log could not be read.
    pub problem: Option<String>,
}

#[derive(Default)]
pub struct Meter(pub Mutex<Progress>);

impl Meter {
    pub fn add_page(&self, offsets: u64, older_than_window: u64, unreadable: Option<WireError>) {
        let mut progress = self.0.lock();
        progress.offsets_read += offsets;
        progress.older_than_window += older_than_window;
        if let Some(cause) = unreadable {
            progress.problem = Some(format!("a batch cannot be read: {cause}"));
        }
    }
}

impl Progress {
    pub fn offsets_left(&self) -> u64 {
        if self.active { self.offsets.saturating_sub(self.offsets_read) } else { 0 }
    }

    pub fn percent(&self) -> u64 {
        (self.offsets_read * 100).checked_div(self.offsets).unwrap_or(0)
    }
}
