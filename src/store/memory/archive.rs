//! What the windows gain and lose, queued for the files that outlast the journal.

use std::collections::BTreeMap;
use std::time::Duration;

use parking_lot::Mutex;

use crate::dedup::Time;
use crate::rules::Fingerprint;
use crate::store::format::directory::Fact;
use crate::store::format::frames;

/// Beyond this the disk is not keeping up, and the archive is given up for a new one.
const QUEUED_BYTES_MAX: usize = 64 << 20;

#[derive(Default)]
pub struct Archive(Mutex<Queue>);

#[derive(Default)]
pub struct Queue {
    /// Entries by their window's length, with their newest date.
    pub by_span: BTreeMap<Duration, (Vec<u8>, Time)>,
    /// Entries were thrown away. They may have raised floors, so no older one can be believed.
    pub overflowed: bool,
}

impl Archive {
    pub fn append(&self, span: Duration, fact: &Fact, fingerprints: &[Fingerprint]) {
        if fingerprints.is_empty() {
            return;
        }
        let (_, date) = fact.about();
        let mut queue = self.0.lock();
        if queue.bytes() > QUEUED_BYTES_MAX {
            *queue = Queue { overflowed: true, ..Queue::default() };
        }
        let (entries, newest) = queue.by_span.entry(span).or_default();
        frames::append(entries, fact, fingerprints);
        *newest = date.max(*newest);
    }

    /// Makes what is queued last at least so long.
    pub fn keep_for(&self, span: Duration) {
        let mut queue = self.0.lock();
        let longer = queue.by_span.split_off(&span);
        let shorter = std::mem::take(&mut queue.by_span);
        queue.extend(shorter.into_values().map(|entries| (span, entries)).chain(longer));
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
        queue.extend(later.by_span);
    }

    pub fn queued_bytes(&self) -> usize {
        self.0.lock().bytes()
    }
}

impl Queue {
    fn extend(&mut self, later: impl IntoIterator<Item = (Duration, (Vec<u8>, Time))>) {
        for (span, (mut more, date)) in later {
            let (entries, newest) = self.by_span.entry(span).or_default();
            entries.append(&mut more);
            *newest = date.max(*newest);
        }
    }

    fn bytes(&self) -> usize {
        self.by_span.values().map(|(entries, _)| entries.len()).sum()
    }
}
