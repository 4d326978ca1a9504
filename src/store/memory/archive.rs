//! What the windows gain and lose, queued for the files that outlast the journal.

use std::collections::BTreeMap;
use std::time::Duration;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::frames;
use crate::dedup::{Time, WindowId};
use crate::rules::Fingerprint;

/// Beyond this the disk is not keeping up, and the archive is given up for a new one.
const QUEUED_BYTES_MAX: usize = 64 << 20;

/// An archive entry, which its fingerprints follow. The order of variants is the stored format.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Fact {
    Written {
        window: WindowId,
        date: Time,
        replicated: bool,
    },
    Buried {
        window: WindowId,
        date: Time,
    },
    /// Identities from the log, each with its own date: so many milliseconds before `newest`.
    Learnt {
        window: WindowId,
        newest: Time,
        ages: Vec<u64>,
    },
}

/// One file of the archive. It holds windows of one length, so that it expires as a whole.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Segment {
    pub number: u64,
    pub span: Duration,
    pub bytes: u64,
    pub newest: Time,
}

#[derive(Default)]
pub struct Archive(Mutex<Queue>);

#[derive(Default)]
pub struct Queue {
    /// Entries by their window's length, with their newest date.
    pub by_span: BTreeMap<Duration, (Vec<u8>, Time)>,
    /// Entries were thrown away. They may have held tombstones, so no older one can be believed.
    pub overflowed: bool,
}

impl Archive {
    pub fn append(&self, span: Duration, fact: &Fact, fingerprints: &[Fingerprint]) {
        if fingerprints.is_empty() {
            return;
        }
        let (Fact::Written { date, .. } | Fact::Buried { date, .. } | Fact::Learnt { newest: date, .. }) =
            *fact;
        let mut queue = self.0.lock();
        if queue.bytes() > QUEUED_BYTES_MAX {
            *queue = Queue { overflowed: true, ..Queue::default() };
        }
        let (entries, newest) = queue.by_span.entry(span).or_default();
        frames::append(entries, fact, fingerprints);
        *newest = date.max(*newest);
    }

    pub fn take(&self) -> Queue {
        std::mem::take(&mut self.0.lock())
    }

    /// Returns entries that could not be written to the front of the queue.
    pub fn put_back(&self, earlier: Queue) {
        let mut queue = self.0.lock();
        if queue.overflowed {
            return;
        }
        let later = std::mem::replace(&mut *queue, earlier);
        for (span, (mut more, date)) in later.by_span {
            let (entries, newest) = queue.by_span.entry(span).or_default();
            entries.append(&mut more);
            *newest = date.max(*newest);
        }
    }

    pub fn queued_bytes(&self) -> usize {
        self.0.lock().bytes()
    }
}

impl Queue {
    fn bytes(&self) -> usize {
        self.by_span.values().map(|(entries, _)| entries.len()).sum()
    }
}
