//! Compares what producers were told with what the log holds, one topic at a time.
//!
//! This file checks single records and their order. `tables` has the model of a key's state, and
//! `duplicates` that of "once per window".

mod duplicates;
mod findings;
mod tables;
mod tests;

use std::collections::HashMap;
use std::time::Duration;

pub use self::findings::{Excuse, Findings, Violation};
use super::history::{Effect, Entry, Fate, History, Kind, Send, Span, Timeline};
use super::rules::{Rule, Traffic};

/// The proxy dates a record by its own clock, and rounds the date.
const CLOCK_SLACK: Duration = Duration::from_millis(500);
/// On a starved machine, brokers lose their partitions and calls time out with no fault injected.
const STALL: Duration = Duration::from_secs(2);
const ABORT_MAY_LINGER: Duration = Duration::from_secs(30);

pub struct Checker<'a> {
    pub rule: &'a Rule,
    pub topic: usize,
    pub histories: &'a [History],
    pub timeline: &'a Timeline,
}

/// A send, with what the checker has worked out about it.
#[derive(Clone, Copy)]
struct Record<'a> {
    producer: usize,
    sequence: usize,
    kind: Kind,
    send: &'a Send,
    /// Among its key's records.
    identity: Option<u32>,
    /// The furthest-reaching fault that overlaps its round.
    fault: Option<(Effect, &'static str)>,
}

#[derive(Clone, Copy)]
struct Written<'a> {
    record: Record<'a>,
    offset: i64,
    /// The first of its producer's sends that came after it was written. That is its own
    /// sequence, unless it landed late.
    place: usize,
}

/// Twins never have different keys in this run, so each key is judged alone.
#[derive(Default)]
struct Key<'a> {
    sends: Vec<Record<'a>>,
    /// In the order of the log, or in a race, whose copies go to any partition, in that of sending.
    log: Vec<Written<'a>>,
}

impl<'a> Checker<'a> {
    /// `log` is by partition and then by offset.
    pub fn check(&self, log: &[Entry], unsure: &findings::Reasons) -> Findings {
        let mut findings = Findings { in_log: log.len() as u64, ..Findings::default() };
        for pair in log.windows(2).filter(|pair| pair[0].partition == pair[1].partition) {
            if pair[0].offset >= pair[1].offset {
                findings.note(Violation::SharedOffset, || format!("{pair:?}"));
            }
        }
        let mut keys = self.sends_by_key();
        let order = self.add_log(&mut keys, log, &mut findings);
        self.check_order(&mut keys, &order, &mut findings);
        for key in &mut keys {
            match self.rule.traffic {
                Traffic::Race(_) => key.log.sort_by_key(|written| written.record.send.round.from),
                Traffic::Changelog => self.check_table(key, &mut findings),
            }
            self.check_acknowledged(key, &mut findings);
            self.check_duplicates(key, &mut findings);
        }
        findings.check_totals(unsure);
        findings
    }

    fn sends_by_key(&self) -> Vec<Key<'a>> {
        let mut keys: Vec<Key> = Vec::new();
        for (producer, history) in self.histories.iter().enumerate() {
            let (mut faults, aborts) = ((None, None), self.aborts_that_may_linger(history));
            for (sequence, send) in history.sends.iter().enumerate() {
                if send.topic != self.topic {
                    continue;
                }
                if faults.0 != Some(send.round) {
                    let lingers = aborts.iter().any(|abort| abort.overlaps(send.round));
                    let abort = lingers.then_some((Effect::Writes, "unanswered abort"));
                    faults = (Some(send.round), self.fault_during(history, send.round).or(abort));
                }
                let (identity, key) = (self.rule.identify(send.event), send.event.key as usize);
                keys.resize_with(keys.len().max(key + 1), Key::default);
                let record =
                    Record { producer, sequence, kind: history.kind, send, identity, fault: faults.1 };
                keys[key].sends.push(record);
            }
        }
        keys
    }

    /// librdkafka keeps its epoch, so an abort whose answer was lost may yet end a later transaction.
    fn aborts_that_may_linger(&self, history: &History) -> Vec<Span> {
        let keeps_epoch = history.name.ends_with("Librdkafka");
        let aborted = history.sends.iter().filter(|send| keeps_epoch && send.fate == Fate::Aborted);
        let mut rounds: Vec<_> = aborted.map(|send| send.round).collect();
        rounds.dedup();
        rounds.retain(|&round| self.fault_during(history, round).is_some());
        rounds.into_iter().map(|round| Span { from: round.to, to: round.to + ABORT_MAY_LINGER }).collect()
    }

    fn fault_during(&self, history: &History, round: Span) -> Option<(Effect, &'static str)> {
        let outages = self.timeline.outages.iter().filter(|outage| outage.span.overlaps(round));
        let stall = (round.to - round.from >= STALL).then_some((Effect::Writes, "stall"));
        let mut doubts = self.timeline.doubts.iter().filter(|(producer, _)| *producer == history.name);
        let error = doubts.any(|(_, at)| (round.from..=round.to).contains(at));
        let injected = outages.map(|outage| (outage.effect, outage.fault)).max_by_key(|&(effect, _)| effect);
        injected.or(error.then_some((Effect::Writes, "error from a broker"))).or(stall)
    }

    /// Returns each entry's key and its index in that key's log.
    fn add_log(&self, keys: &mut [Key<'a>], log: &[Entry], findings: &mut Findings) -> Vec<(usize, usize)> {
        let mut order = Vec::with_capacity(log.len());
        for entry in log {
            let is_this = |record: &&Record| {
                (record.producer, record.sequence, record.send.partition)
                    == (entry.producer, entry.sequence, entry.partition)
                    && record.send.fate != Fate::Aborted
            };
            let key = entry.key as usize;
            match keys.get(key).and_then(|key| key.sends.iter().find(is_this)).copied() {
                Some(record) => {
                    order.push((key, keys[key].log.len()));
                    keys[key].log.push(Written { record, offset: entry.offset, place: record.sequence });
                }
                None => findings.note(Violation::Phantom, || format!("{entry:?}")),
            }
        }
        order
    }

    /// A producer's records in a partition are in the order sent, but for what Kafka itself allows.
    fn check_order(&self, keys: &mut [Key<'a>], order: &[(usize, usize)], findings: &mut Findings) {
        let mut newest: HashMap<_, Record> = HashMap::new();
        let mut landed_late: HashMap<_, Vec<(usize, usize)>> = HashMap::new();
        for &(key, at) in order {
            let (log, record) = (&keys[key].log, keys[key].log[at].record);
            let (lane, round) = ((record.producer, record.send.partition), record.send.round);
            let given_up = record.send.fate == Fate::Unknown;
            if record.kind != Kind::Plain && log[..at].iter().any(|earlier| earlier.record.is(&record)) {
                findings.note(Violation::WrittenTwice, || self.describe(&keys[key], &record));
                continue;
            }
            let Some(ahead) = newest.get(&lane).filter(|ahead| ahead.sequence >= record.sequence) else {
                for (key, at) in landed_late.remove(&lane).unwrap_or_default() {
                    keys[key].log[at].place = record.sequence;
                }
                if !given_up {
                    newest.insert(lane, record);
                }
                continue;
            };
            let copies = log.iter().filter(|other| other.record.is(&record) || other.record.is_twin(&record));
            let is_retry = record.kind == Kind::Plain && copies.count() > 1;
            let late = (given_up || is_retry && record.fault.is_some()).then_some(Excuse::LateRequest);
            let overtaken = ahead.send.round == round && self.may_write_to_two_leaders(&record);
            if is_retry && ahead.send.round == round {
                findings.excuse(Excuse::Retry);
            } else if let Some(excuse) = late.or(overtaken.then_some(Excuse::TwoLeaders)) {
                findings.excuse(excuse);
                keys[key].log[at].place = usize::MAX;
                landed_late.entry(lane).or_default().push((key, at));
            } else {
                findings.note(Violation::Reordered, || self.describe(&keys[key], &record));
            }
        }
    }

    /// Without idempotence, librdkafka writes to a new leader while a batch is still at the old one.
    fn may_write_to_two_leaders(&self, record: &Record) -> bool {
        let mut outages = self.timeline.outages.iter().filter(|it| it.span.overlaps(record.send.round));
        record.kind == Kind::Plain
            && self.histories[record.producer].name.ends_with("Librdkafka")
            && outages.any(|outage| super::faults::OF_BROKERS.contains(&outage.fault))
    }

    /// Each acknowledged record is where its producer was told, or has a twin inside the window.
    fn check_acknowledged(&self, key: &Key, findings: &mut Findings) {
        for record in &key.sends {
            let Fate::Acknowledged { offset } = record.send.fate else { continue };
            findings.acknowledged += 1;
            let stands_for_it = |Written { record: other, .. }: &Written| {
                let (theirs, ours) = (other.send.round, record.send.round);
                let in_window = theirs.to + self.rule.window + CLOCK_SLACK >= ours.from;
                other.is(record) || other.is_twin(record) && theirs.from <= ours.to && in_window
            };
            let is_at_offset = |written: &Written| written.record.is(record) && written.offset == offset;
            if !key.log.iter().any(stands_for_it) {
                findings.note(Violation::Lost, || self.describe(key, record));
            } else if offset >= 0 && !key.log.iter().any(is_at_offset) {
                findings.note(Violation::WrongOffset, || self.describe(key, record));
            }
        }
    }

    /// All that was sent with a record's key, and where it is in the log.
    fn describe(&self, key: &Key, suspect: &Record) -> String {
        let mut text = format!("key {}", suspect.send.event.key);
        let mut sends = key.sends.clone();
        sends.sort_by_key(|record| record.send.round.from);
        for record in &sends {
            let Send { partition, event, round, fate, .. } = record.send;
            let copies = key.log.iter().filter(|written| written.record.is(record));
            text += &format!(
                "\n    {} {} #{}, {:.3?} to {:.3?}: {:?} {}, {fate:?}, in partition {partition} at {:?} {}",
                if record.is(suspect) { '>' } else { ' ' },
                self.histories[record.producer].name,
                record.sequence,
                round.from,
                round.to,
                event.body,
                event.version,
                copies.map(|written| written.offset).collect::<Vec<_>>(),
                record.fault.map_or("", |(_, fault)| fault),
            );
        }
        text
    }
}

impl Record<'_> {
    fn is(&self, other: &Self) -> bool {
        (self.producer, self.sequence) == (other.producer, other.sequence)
    }

    fn is_twin(&self, other: &Self) -> bool {
        self.identity.is_some() && self.identity == other.identity
    }

    fn is_acknowledged(&self) -> bool {
        matches!(self.send.fate, Fate::Acknowledged { .. })
    }
}
