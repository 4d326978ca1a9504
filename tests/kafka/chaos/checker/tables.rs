//! The model of a table. With no proxy, a key holds whatever was last sent for it. So after each
//! acknowledged send, the key's last record must say the same as that send.

use super::{Checker, Excuse, Findings, Key, Record, Violation};
use crate::chaos::history::Fate;

impl Checker<'_> {
    pub(super) fn check_table(&self, key: &Key, findings: &mut Findings) {
        let mut sends = key.sends.iter().filter(|record| record.is_acknowledged()).peekable();
        findings.keys += u64::from(sends.peek().is_some());
        while let Some(sent) = sends.next() {
            // With nothing before it in the log, the record is lost, and is reported as that.
            let Some(at) = key.last_after(sent) else { continue };
            let last = &key.log[at].record;
            if last.is(sent) || last.is_twin(sent) {
                continue;
            }
            match self.excuse_for_another_record(key, at, sent) {
                Some(excuse) => findings.excuse(excuse),
                None if sends.peek().is_none() => {
                    findings.note(Violation::WrongLastRecord, || self.describe(key, sent));
                }
                None => findings.note(Violation::LostChange, || self.describe(key, sent)),
            }
        }
    }

    /// Why a key may hold the record at `at` although `sent` came later. Only `any` has reasons.
    fn excuse_for_another_record(&self, key: &Key, at: usize, sent: &Record) -> Option<Excuse> {
        if self.rule.only_the_last_counts() {
            return None;
        }
        let held = &key.log[at].record;
        if held.send.event.version >= sent.send.event.version {
            return Some(Excuse::NewerRecordKept);
        }
        // The key was set back by an old event, which is no fault only if that looked new.
        match key.log[..at].iter().rfind(|earlier| earlier.record.is_twin(held)) {
            Some(twin) => self.left_window(held, &twin.record).map(|_| Excuse::ReplayBeganOutsideWindow),
            None => {
                let failed = |first: &Record| {
                    first.is_twin(held) && first.sequence < held.sequence && first.send.fate == Fate::Unknown
                };
                key.sends.iter().any(failed).then_some(Excuse::FirstSendFailed)
            }
        }
    }
}

impl Key<'_> {
    /// The index in a changelog of the key's last record, as it was once `sent` had been answered.
    /// A plain producer's retry writes part of a round again, and that counts.
    pub(super) fn last_after(&self, sent: &Record) -> Option<usize> {
        self.log.iter().rposition(|written| written.place <= sent.sequence)
    }
}
