//! Compares what producers were told with what the log holds.

use std::collections::{BTreeMap, HashMap};
use std::fmt;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Plain,
    Idempotent,
    Transactional,
}

impl Kind {
    pub const ALL: [Self; 3] = [Self::Plain, Self::Idempotent, Self::Transactional];
}

pub struct History {
    pub name: String,
    pub kind: Kind,
    /// A send's index here is its sequence.
    pub sends: Vec<Send>,
    pub errors: BTreeMap<String, u64>,
}

#[derive(Clone, Copy, Debug)]
pub struct Send {
    pub topic: usize,
    pub partition: i32,
    pub key: u32,
    pub fate: Fate,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    /// And committed, if it was in a transaction.
    Acknowledged {
        offset: i64,
    },
    Aborted,
    /// The producer saw an error, so the record may or may not be in the log.
    Unknown,
}

/// A committed record. Its value names the send that it came from.
#[derive(Clone, Copy, Debug)]
pub struct Entry {
    pub partition: i32,
    pub offset: i64,
    pub key: u32,
    pub producer: usize,
    pub sequence: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Violation {
    /// Acknowledged, and neither it nor a twin is in the log.
    Lost,
    Reordered,
    WrongOffset,
    /// One send of an idempotent producer is in the log twice.
    WrittenTwice,
    /// In the log, though it was aborted, or never sent with that key to that partition.
    Phantom,
    /// Two records have one offset.
    SharedOffset,
}

#[derive(Debug, Default)]
pub struct Findings {
    pub acknowledged: u64,
    pub in_log: u64,
    /// Copies of a key beyond its first. Allowed as far as the proxy has counted them.
    pub duplicated: u64,
    /// Records behind later ones of their producer that were excused: it had given up on them.
    pub late: u64,
    /// How many of each, and the first.
    pub violations: BTreeMap<Violation, (u64, String)>,
}

/// `log` is one topic's, by partition and then by offset.
pub fn check(histories: &[History], topic: usize, log: &[Entry]) -> Findings {
    let mut findings = Findings { in_log: log.len() as u64, ..Findings::default() };
    let mut copies = vec![0u32; log.iter().map(|entry| entry.key as usize + 1).max().unwrap_or(0)];
    log.iter().for_each(|entry| copies[entry.key as usize] += 1);
    findings.duplicated = copies.iter().map(|&copies| u64::from(copies.saturating_sub(1))).sum();
    check_log(histories, topic, log, &copies, &mut findings);

    for (producer, history) in histories.iter().enumerate() {
        for (sequence, send) in history.sends.iter().enumerate().filter(|(_, send)| send.topic == topic) {
            let Fate::Acknowledged { offset } = send.fate else { continue };
            findings.acknowledged += 1;
            if copies.get(send.key as usize).is_none_or(|&copies| copies == 0) {
                findings.note(Violation::Lost, (&history.name, sequence, send));
            } else if offset >= 0 {
                let at = log
                    .binary_search_by_key(&(send.partition, offset), |entry| (entry.partition, entry.offset));
                if !at.is_ok_and(|at| (log[at].producer, log[at].sequence) == (producer, sequence)) {
                    findings.note(Violation::WrongOffset, (&history.name, sequence, send));
                }
            }
        }
    }
    findings
}

fn check_log(histories: &[History], topic: usize, log: &[Entry], copies: &[u32], findings: &mut Findings) {
    for pair in log.windows(2).filter(|pair| pair[0].partition == pair[1].partition) {
        if pair[0].offset >= pair[1].offset {
            findings.note(Violation::SharedOffset, pair);
        }
    }
    let mut written: Vec<_> = histories.iter().map(|history| vec![false; history.sends.len()]).collect();
    let mut latest = HashMap::new();
    for entry in log {
        let history = &histories[entry.producer];
        let is_this =
            |send: &&Send| (send.topic, send.partition, send.key) == (topic, entry.partition, entry.key);
        let Some(send) =
            history.sends.get(entry.sequence).filter(is_this).filter(|send| send.fate != Fate::Aborted)
        else {
            findings.note(Violation::Phantom, (&history.name, entry));
            continue;
        };
        if std::mem::replace(&mut written[entry.producer][entry.sequence], true) {
            if history.kind != Kind::Plain {
                findings.note(Violation::WrittenTwice, (&history.name, entry));
            }
            continue;
        }
        // A request that its producer has given up on can land late, with or without the proxy.
        let may_be_late =
            send.fate == Fate::Unknown || history.kind == Kind::Plain && copies[entry.key as usize] > 1;
        let lane = (entry.producer, entry.partition);
        if may_be_late {
            findings.late += u64::from(latest.get(&lane) > Some(&entry.sequence));
        } else if latest.insert(lane, entry.sequence) > Some(entry.sequence) {
            findings.note(Violation::Reordered, (&history.name, entry));
        }
    }
}

impl Findings {
    fn note(&mut self, violation: Violation, example: impl fmt::Debug) {
        self.violations.entry(violation).or_insert_with(|| (0, format!("{example:?}"))).0 += 1;
    }
}

impl fmt::Display for Findings {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let Self { acknowledged, in_log, duplicated, late, violations } = self;
        write!(
            out,
            "{acknowledged} acknowledged, {in_log} in the log, {duplicated} duplicated, {late} late, "
        )?;
        write!(out, "violations {violations:?}")
    }
}

mod tests {
    use super::Violation::*;
    use super::*;

    const DROPPED: Fate = Fate::Acknowledged { offset: -1 };

    /// One producer sends (key, fate) to one partition, whose log holds (offset, sequence).
    fn verdict(kind: Kind, sends: &[(u32, Fate)], log: &[(i64, usize)]) -> (Vec<Violation>, u64) {
        let entry = |&(offset, sequence): &(i64, usize)| {
            let key = sends.get(sequence).map_or(99, |send| send.0);
            Entry { partition: 0, offset, key, producer: 0, sequence }
        };
        let log: Vec<_> = log.iter().map(entry).collect();
        let sends = sends.iter().map(|&(key, fate)| Send { topic: 0, partition: 0, key, fate }).collect();
        let findings =
            check(&[History { name: "test".into(), kind, sends, errors: BTreeMap::new() }], 0, &log);
        (findings.violations.into_keys().collect(), findings.duplicated)
    }

    #[test]
    fn a_sound_history_passes() {
        let sends =
            [(7, Fate::Acknowledged { offset: 0 }), (7, DROPPED), (8, Fate::Aborted), (9, Fate::Unknown)];
        assert_eq!(verdict(Kind::Transactional, &sends, &[(0, 0)]), (vec![], 0));
        assert_eq!(verdict(Kind::Transactional, &sends, &[(0, 0), (3, 3)]), (vec![], 0));
    }

    #[test]
    fn each_broken_promise_is_found() {
        let two = [(7, DROPPED), (8, DROPPED)];
        for kind in Kind::ALL {
            assert_eq!(verdict(kind, &two, &[(0, 0)]).0, [Lost]);
            assert_eq!(verdict(kind, &two, &[(0, 1)]).0, [Lost]);
            assert_eq!(verdict(kind, &[(7, Fate::Aborted), (7, DROPPED)], &[]).0, [Lost]);
            assert_eq!(verdict(kind, &two, &[(0, 1), (1, 0)]).0, [Reordered]);
            assert_eq!(verdict(kind, &two, &[(0, 0), (0, 1)]).0, [SharedOffset]);
            assert_eq!(verdict(kind, &two, &[(0, 0), (1, 1), (2, 2)]).0, [Phantom]);
            assert_eq!(verdict(kind, &[(7, Fate::Aborted)], &[(0, 0)]).0, [Phantom]);
            for offset in [0, 5] {
                let sends = [(7, DROPPED), (8, Fate::Acknowledged { offset })];
                assert_eq!(verdict(kind, &sends, &[(0, 0), (1, 1)]).0, [WrongOffset]);
            }
        }
    }

    #[test]
    fn a_repeated_send_is_a_violation_only_for_an_idempotent_producer() {
        let (once, twice) = ([(7, DROPPED)], [(0, 0), (1, 0)]);
        assert_eq!(verdict(Kind::Plain, &once, &twice), (vec![], 1));
        assert_eq!(verdict(Kind::Idempotent, &once, &twice), (vec![WrittenTwice], 1));
        assert_eq!(verdict(Kind::Idempotent, &[(7, DROPPED), (7, DROPPED)], &[(0, 0), (1, 1)]), (vec![], 1));
    }
}
