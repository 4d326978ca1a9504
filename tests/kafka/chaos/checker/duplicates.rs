//! The model of "once per window". A record that has a twin before it in the log needs a cause that
//! touches that very record or its twin. What the proxy has counted is never a cause.

use std::time::Duration;

use super::{CLOCK_SLACK, Checker, Excuse, Findings, Key, Record, STALL, Violation, Written};
use crate::chaos::history::{Effect, Kind, Span};
use crate::chaos::rules::{Identity, Match, Traffic};

/// A write in doubt is given up within 25 s, and may land for 30 s more.
const MAY_STILL_LAND: Duration = Duration::from_secs(25 + 30);

impl Checker<'_> {
    pub(super) fn check_duplicates(&self, key: &Key, findings: &mut Findings) {
        for (at, Written { record, .. }) in key.log.iter().enumerate() {
            let Some(twin) = self.twin_among(&key.log[..at], record) else { continue };
            findings.duplicated += 1;
            match self.excuse_for_passing(key, record, &key.log[twin..at]) {
                Some(excuse) if matches!(record.fault, Some((Effect::Process, _))) => {
                    findings.excuse(if excuse.is_counted() { Excuse::ProcessEnded } else { excuse });
                }
                Some(excuse) => findings.excuse(excuse),
                None => findings.note(Violation::Duplicated, || self.describe(key, record)),
            }
        }

        // The drops that would have failed the run had they passed show how much it has tested.
        let calm_from = self.timeline.outages.iter().map(|outage| outage.span.to).max().unwrap_or_default();
        let is_written = |record: &Record| key.log.iter().any(|written| written.record.is(record));
        for record in key.sends.iter().filter(|record| record.is_acknowledged() && !is_written(record)) {
            let is_at_the_end = u64::from(record.send.round.from >= calm_from);
            findings.dropped += 1;
            findings.dropped_at_the_end += is_at_the_end;
            let before = &key.log[..match self.rule.traffic {
                Traffic::Changelog => key.last_after(record).map_or(0, |at| at + 1),
                Traffic::Race(_) => {
                    key.log.partition_point(|written| written.record.send.round.from <= record.send.round.to)
                }
            }];
            if let Some(twin) = self.twin_among(before, record)
                && self.excuse_for_passing(key, record, &before[twin..]).is_none()
            {
                findings.required_drops += 1;
                findings.required_drops_at_the_end += is_at_the_end;
            }
        }
    }

    fn twin_among(&self, before: &[Written], record: &Record) -> Option<usize> {
        let at = before.iter().rposition(|written| written.record.is_twin(record))?;
        (at + 1 == before.len() || !self.rule.only_the_last_counts()).then_some(at)
    }

    /// `since_twin` is the key's log from the twin up to the record. The first cause found is used.
    fn excuse_for_passing(&self, key: &Key, record: &Record, since_twin: &[Written]) -> Option<Excuse> {
        let twin = &since_twin[0].record;
        let (ours, theirs) = (record.send.round, twin.send.round);
        let between = Span { from: theirs.from, to: ours.to.max(theirs.to) };
        let sent_between = || key.sends.iter().filter(|other| other.send.round.overlaps(between));
        // An aborted or failed write raises a floor like any other, and leaves no trace in the log.
        let unseen = |other: &&Record| !other.is_acknowledged() || other.fault.is_some();

        if let Some(excuse) = self.left_window(record, twin) {
            return Some(excuse);
        }
        if self.rule.only_the_last_counts() && sent_between().filter(unseen).any(|it| !it.is_twin(record)) {
            return Some(Excuse::AnotherRecordWasSent);
        }
        if let Some((_, fault)) = record.fault {
            return Some(Excuse::FaultAtRecord(fault));
        }
        if let Some((_, fault)) = twin.fault {
            return Some(Excuse::FaultAtTwin(fault));
        }
        let in_open_transaction = |one: &Record, other: &Record| {
            one.kind == Kind::Transactional
                && one.producer != other.producer
                && one.send.round.overlaps(other.send.round)
        };
        if in_open_transaction(record, twin)
            || key.log.iter().any(|it| it.record.is_twin(record) && in_open_transaction(&it.record, record))
        {
            return Some(Excuse::OpenTransaction);
        }
        self.excuse_by_floor(key, record, since_twin, between)
    }

    fn excuse_by_floor(
        &self,
        key: &Key,
        record: &Record,
        since_twin: &[Written],
        between: Span,
    ) -> Option<Excuse> {
        let follows_twin = |record: &Record| {
            let is_earlier = |it: &Record| it.producer != record.producer || it.sequence < record.sequence;
            let copies = key.log.iter().filter(|written| written.record.is(record)).count();
            copies > 1 || key.log.iter().any(|it| it.record.is_twin(record) && is_earlier(&it.record))
        };
        // Under `any`, a record leaves the floor alone only if it is looked up and not found.
        let raises_floor = |record: &Record| match (self.rule.identity, self.rule.matching) {
            _ if record.identity.is_none() => true,
            (Identity::Key, Match::Any) => false,
            (_, Match::Latest) => true,
            (_, Match::Any) => {
                follows_twin(record) || record.fault.is_some_and(|(effect, _)| effect >= Effect::Window)
            }
        };

        if since_twin[1..].iter().any(|written| raises_floor(&written.record)) {
            return Some(Excuse::FloorInLog);
        }
        let raisers = key.sends.iter().filter(|other| !other.is(record) && raises_floor(other));
        if raisers.clone().any(|other| !other.is_acknowledged() && other.send.round.overlaps(between)) {
            return Some(Excuse::FloorOfFailedWrite);
        }
        let may_land_between = |other: &Record| {
            let round = other.send.round;
            other.fault.is_some() && Span { to: round.to + MAY_STILL_LAND, ..round }.overlaps(between)
        };
        // A plain producer's retry may be a second copy, even if the first never landed. Under the `key`
        // identity only a second copy raises the floor, and only its doubt matters.
        let is_copy = |other: &&Record| {
            let is_third = |it: &Record| it.is_twin(other) && !it.is(other) && !it.is(record);
            let repeats =
                self.rule.identity == Identity::Key && key.log.iter().any(|it| is_third(&it.record));
            !other.is(record) && (other.kind == Kind::Plain || repeats)
        };
        raisers.chain(key.sends.iter().filter(is_copy)).any(may_land_between).then_some(Excuse::FloorInDoubt)
    }

    /// Whether the twin can have expired or been evicted by the time that the record was looked up.
    pub(super) fn left_window(&self, record: &Record, twin: &Record) -> Option<Excuse> {
        let (written, asked) = (twin.send.round.from, record.send.round.to.max(twin.send.round.to));
        if written + self.rule.window <= asked + CLOCK_SLACK {
            return Some(Excuse::Expired);
        }
        let evictions = &self.timeline.evictions;
        let next_reading = evictions.partition_point(|&(at, _)| at < asked);
        let first_seen = evictions.first()?.0;
        let (_, evicted_before) = evictions[next_reading.min(evictions.len() - 1)];
        // The first reading is of a limit that was reached moments before it.
        (first_seen <= asked + STALL && written <= evicted_before + CLOCK_SLACK).then_some(Excuse::Evicted)
    }
}
