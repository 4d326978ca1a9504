//! Made-up logs, on which each check must fail and each excuse must reach no further than its cause.

use std::collections::BTreeMap;
use std::time::Duration;

use super::Excuse::*;
use super::Violation::*;
use super::*;
use crate::chaos::history::{Body, Event, Outage};
use crate::chaos::rules::{Identity, Match};

const ACKNOWLEDGED: Fate = Fate::Acknowledged { offset: -1 };

/// A history in one partition. Each send is a round of its own, and the Nth starts at N times 10 s.
struct Case {
    rule: Rule,
    kind: Kind,
    name: &'static str,
    /// With the producer of each.
    sends: Vec<(usize, Send)>,
    timeline: Timeline,
    unsure: findings::Reasons,
}

fn span(from: u64, to: u64) -> Span {
    Span { from: Duration::from_secs(from), to: Duration::from_secs(to) }
}

/// `a1` is key a's first version, `a-` a tombstone, and `a+` one with a header. `!` after a send
/// aborts it, and `?` fails it.
fn case(matching: Match, sends: &str) -> Case {
    let send = |(index, word): (usize, &str)| {
        let word = word.as_bytes();
        let (version, body) = match word[1] {
            b'-' => (2, Body::Tombstone),
            b'+' => (2, Body::TombstoneWithHeader),
            digit => (u32::from(digit - b'0'), Body::Value),
        };
        let fate = match word.get(2) {
            Some(b'!') => Fate::Aborted,
            Some(_) => Fate::Unknown,
            None => ACKNOWLEDGED,
        };
        let (event, from) = (Event { key: u32::from(word[0] - b'a'), version, body }, index as u64 * 10);
        (0, Send { topic: 0, partition: 0, event, round: span(from, from + 1), fate })
    };
    let (topic, window) = ("test".into(), Duration::from_secs(3_600));
    Case {
        rule: Rule { topic, identity: Identity::Header, matching, window, traffic: Traffic::Changelog },
        kind: Kind::Idempotent,
        name: "test",
        sends: sends.split(' ').enumerate().map(send).collect(),
        timeline: Timeline::default(),
        unsure: [("below_floor".into(), 1_000)].into(),
    }
}

fn any(sends: &str) -> Case {
    case(Match::Any, sends)
}

fn latest(sends: &str) -> Case {
    case(Match::Latest, sends)
}

impl Case {
    fn with(mut self, change: impl FnOnce(&mut Self)) -> Self {
        change(&mut self);
        self
    }

    fn fault_at(mut self, send: usize, effect: Effect) -> Self {
        self.timeline.outages.push(Outage { fault: "fault", effect, span: self.sends[send].1.round });
        self
    }

    /// A plain producer that sends everything in one round.
    fn retrying(mut self) -> Self {
        self.kind = Kind::Plain;
        self.sends.iter_mut().for_each(|(_, send)| send.round = span(0, 1));
        self
    }

    /// `log` holds the offset and the index of each send that is in it.
    fn findings(&self, log: impl Iterator<Item = (i64, usize)>) -> Findings {
        let history = |producer| {
            let own = |&(by, send): &(usize, Send)| Send { topic: usize::from(by != producer), ..send };
            let sends = self.sends.iter().map(own).collect();
            History { name: self.name.into(), kind: self.kind, sends, errors: BTreeMap::new() }
        };
        let entry = |(offset, sequence): (i64, usize)| {
            let (producer, key) = self.sends.get(sequence).map_or((0, 0), |(by, send)| (*by, send.event.key));
            Entry { partition: 0, offset, key, producer, sequence }
        };
        let histories = &[history(0), history(1)];
        let checker = Checker { rule: &self.rule, topic: 0, histories, timeline: &self.timeline };
        checker.check(&log.map(entry).collect::<Vec<_>>(), &self.unsure)
    }

    /// Few cases end on a drop, so `NothingDropped` is left to a test of its own.
    #[track_caller]
    fn gives(&self, log: &[usize], violations: &[Violation], excuses: &[Excuse]) -> &Self {
        let mut findings = self.findings((0..).zip(log.iter().copied()));
        findings.violations.remove(&NothingDropped);
        assert!(findings.violations.keys().eq(violations), "{findings}");
        assert!(findings.excuses.keys().eq(excuses), "{findings}");
        self
    }
}

#[test]
fn a_sound_history_passes() {
    let case = any("a1 b1! c1? a1");
    for log in [&[(0, 0)][..], &[(0, 0), (3, 2)]] {
        let findings = case.findings(log.iter().copied());
        assert!(findings.violations.is_empty() && findings.excuses.is_empty(), "{findings}");
        assert_eq!((findings.acknowledged, findings.dropped, findings.required_drops), (2, 1, 1));
    }
}

#[test]
fn each_broken_promise_about_one_record_is_found() {
    for kind in Kind::ALL {
        let of_kind = |sends| any(sends).with(|case| case.kind = kind);
        of_kind("a1 b1")
            .gives(&[0], &[Lost], &[])
            .gives(&[1], &[Lost], &[])
            .gives(&[1, 0], &[Reordered], &[])
            .gives(&[0, 1, 2], &[Phantom], &[]);
        of_kind("a1! a1").gives(&[], &[Lost], &[]).gives(&[0, 1], &[Phantom], &[]);
        assert!(
            of_kind("a1 b1").findings([(0, 0), (0, 1)].into_iter()).violations.contains_key(&SharedOffset)
        );
        for (offset, violations) in [(0, &[WrongOffset][..]), (1, &[]), (5, &[WrongOffset])] {
            let told = of_kind("a1 b1").with(|case| case.sends[1].1.fate = Fate::Acknowledged { offset });
            told.gives(&[0, 1], violations, &[]);
        }
    }
}

#[test]
fn a_drop_needs_a_twin_that_came_first_and_is_inside_the_window() {
    any("a1 a1").gives(&[1], &[Lost], &[]);
    any("a1 a1").with(|case| case.rule.window = Duration::from_secs(5)).gives(&[0], &[Lost], &[]);
    any("a- a-").gives(&[0], &[Lost], &[NewerRecordKept]);
    any("a+ a+").gives(&[0], &[], &[]);
    latest("a+ a+").with(|case| case.rule.identity = Identity::Json).gives(
        &[0],
        &[Lost, WrongLastRecord],
        &[],
    );
}

#[test]
fn only_a_plain_producer_writes_a_send_twice() {
    latest("a1 a2").gives(&[0, 1, 0, 1], &[WrittenTwice], &[]);
    latest("a1 a2").retrying().gives(&[0, 1, 0, 1], &[], &[Retry]);
    latest("a1 a2").retrying().gives(&[0, 1, 0], &[WrongLastRecord], &[Retry]);
}

#[test]
fn an_abort_lingers_for_30_s_if_it_met_a_fault_and_its_producer_keeps_its_epoch() {
    let case = |name, sends| any(sends).with(|case| (case.name, case.kind) = (name, Kind::Transactional));
    let lingering = FaultAtRecord("unanswered abort");
    case("Librdkafka", "b1! a1 a1").fault_at(0, Effect::Writes).gives(&[1, 2], &[], &[lingering]);
    case("Librdkafka", "b1! a1 a1").gives(&[1, 2], &[Duplicated], &[]);
    case("Java", "b1! a1 a1").fault_at(0, Effect::Writes).gives(&[1, 2], &[Duplicated], &[]);
    case("Librdkafka", "b1! c1 d1 e1 a1 a1").fault_at(0, Effect::Writes).gives(
        &[1, 2, 3, 4, 5],
        &[Duplicated],
        &[],
    );
}

#[test]
fn only_plain_librdkafka_is_overtaken_and_only_at_a_fault_of_the_brokers() {
    let case = |name, kind, fault| {
        let case = latest("a1 b1").retrying().fault_at(0, Effect::Writes);
        case.with(|case| (case.name, case.kind, case.timeline.outages[0].fault) = (name, kind, fault))
    };
    case("Librdkafka", Kind::Plain, "move leaders").gives(&[1, 0], &[], &[TwoLeaders]);
    case("Librdkafka", Kind::Plain, "kill proxy").gives(&[1, 0], &[Reordered], &[]);
    case("Librdkafka", Kind::Idempotent, "move leaders").gives(&[1, 0], &[Reordered], &[]);
    case("Java", Kind::Plain, "move leaders").gives(&[1, 0], &[Reordered], &[]);
}

#[test]
fn a_request_lands_late_only_if_it_failed_or_met_a_fault() {
    let plain = || latest("a1 a2").with(|case| case.kind = Kind::Plain);
    plain().gives(&[0, 1, 0], &[WrongLastRecord, Reordered], &[]);
    plain().fault_at(0, Effect::Writes).gives(&[0, 1, 0], &[], &[LateRequest]);
    latest("a1? a2").gives(&[1, 0], &[], &[LateRequest]);
    // Once it has landed, it is the key's last record.
    latest("a1? a2 b1 a2").gives(&[1, 0, 2], &[WrongLastRecord], &[LateRequest]);
}

#[test]
fn a_replayed_tombstone_must_not_stay_the_last_record() {
    any("a1 a- a3 a1 a- a3")
        .gives(&[0, 1, 2, 4], &[WrongLastRecord], &[NewerRecordKept])
        .gives(&[0, 1, 2, 4, 5], &[], &[FloorInLog, NewerRecordKept])
        .gives(&[0, 1, 2, 3, 4, 5], &[], &[FloorInLog]);
}

#[test]
fn a_fault_excuses_a_duplicate_but_not_the_stale_key_that_follows() {
    let excuses = [FaultAtRecord("fault")];
    any("a1 a2 a1 a2").fault_at(2, Effect::Window).gives(&[0, 1, 2], &[WrongLastRecord], &excuses);
    any("a1 a2 a1 a2 a3").fault_at(2, Effect::Window).gives(&[0, 1, 2, 4], &[LostChange], &excuses);
}

#[test]
fn latest_keeps_every_change() {
    latest("a1 a2 a1 a1 a3").gives(&[0, 1, 2, 4], &[], &[]).gives(&[0, 1, 4], &[LostChange], &[]).gives(
        &[0, 1, 2, 3, 4],
        &[Duplicated],
        &[],
    );
    for key in [any, latest].map(|case| case("a1 a3 a- a4").with(|case| case.rule.identity = Identity::Key)) {
        key.gives(&[0, 2, 3], &[], &[]).gives(&[0, 2], &[WrongLastRecord], &[]);
    }
}

#[test]
fn only_any_may_be_misled_by_an_event_that_looks_new() {
    let short = |case: Case| case.with(|case| case.rule.window = Duration::from_secs(25));
    let sends = "a1 b1 a2 a1 a2";
    short(any(sends)).gives(&[0, 1, 2, 3], &[], &[Expired, ReplayBeganOutsideWindow]);
    short(latest(sends)).gives(&[0, 1, 2, 3], &[WrongLastRecord], &[]);
    any(sends).gives(&[0, 1, 2, 3], &[WrongLastRecord, Duplicated], &[]);
    any("a1? a2 a1 a2").gives(&[1, 2], &[], &[FirstSendFailed]);
}

#[test]
fn eviction_excuses_only_the_twins_that_it_had_reached() {
    let evicting = |at, before| {
        let reading = (Duration::from_secs(at), Duration::from_secs(before));
        any("a1 b1 a1 b1").with(|case| case.timeline.evictions.push(reading))
    };
    evicting(15, 5).gives(&[0, 1, 2], &[], &[Evicted]).gives(&[0, 1, 3], &[Duplicated], &[]);
    evicting(100, 50).gives(&[0, 1, 2], &[Duplicated], &[]);
}

#[test]
fn a_proxy_that_drops_nothing_fails_whatever_it_counts() {
    let all = |case: Case| case.findings((0..).zip(0..4)).violations.into_keys().collect::<Vec<_>>();
    for case in [any, latest] {
        let counting =
            || case("a1 a1 b1 b1").with(|case| _ = case.unsure.insert("store_away".into(), 546_000));
        assert_eq!(all(counting().fault_at(1, Effect::Window)), [Duplicated, NothingDropped]);
        // Even if the faults never let up, so that each duplicate has an excuse.
        assert_eq!(all(counting().fault_at(1, Effect::Window).fault_at(3, Effect::Window)), [NothingDropped]);
    }
}

#[test]
fn a_fault_excuses_only_what_it_overlaps() {
    let struck = |send| any("a1 b1 a1").fault_at(send, Effect::Writes);
    struck(0).gives(&[0, 1, 2], &[], &[FaultAtTwin("fault")]);
    struck(1).gives(&[0, 1, 2], &[Duplicated], &[]);
    struck(2).gives(&[0, 1, 2], &[], &[FaultAtRecord("fault")]);
    let stalled = any("a1 a1").with(|case| case.sends[1].1.round = span(10, 13));
    stalled.gives(&[0, 1], &[], &[FaultAtRecord("stall")]);
}

#[test]
fn a_floor_excuses_only_the_twins_of_its_key_that_are_below_it() {
    any("a1 a- a1").gives(&[0, 1, 2], &[], &[FloorInLog]);
    any("a1 a-! a1").gives(&[0, 2], &[], &[FloorOfFailedWrite]);
    for sends in ["a1 b- a1", "a- a3 a3", "a1 a+ a1", "a1 a2 a1"] {
        any(sends).gives(&[0, 1, 2], &[Duplicated], &[]);
    }
    any("a1 a2 a1").fault_at(1, Effect::Writes).gives(&[0, 1, 2], &[Duplicated], &[]);
    any("a1 a2 a1").fault_at(1, Effect::Window).gives(&[0, 1, 2], &[], &[FloorInLog]);
    latest("a1 a2! a1").gives(&[0, 2], &[], &[AnotherRecordWasSent]);
    latest("a2! a1 a1").gives(&[1, 2], &[Duplicated], &[]);

    let in_doubt = || any("a-? a3 a3").fault_at(0, Effect::Writes);
    in_doubt().gives(&[1, 2], &[], &[FloorInDoubt]);
    let long_after =
        in_doubt().with(|case| case.sends[1..].iter_mut().for_each(|it| it.1.round = span(90, 91)));
    long_after.gives(&[1, 2], &[Duplicated], &[]);
}

#[test]
fn a_transaction_excuses_a_twin_only_while_it_is_open() {
    let race = |kind, round| {
        any("a1 a1").with(|case| {
            (case.rule.traffic, case.kind) = (Traffic::Race(None), kind);
            case.sends[1] = (1, Send { round, ..case.sends[1].1 });
        })
    };
    race(Kind::Transactional, span(0, 1)).gives(&[0, 1], &[], &[OpenTransaction]);
    race(Kind::Transactional, span(2, 3)).gives(&[0, 1], &[Duplicated], &[]);
    race(Kind::Idempotent, span(0, 1)).gives(&[0, 1], &[Duplicated], &[]);
}

#[test]
fn an_excused_duplicate_must_also_be_counted() {
    let counting =
        |case: Case, reason: &str, count| case.with(|case| case.unsure = [(reason.into(), count)].into());
    let struck = |effect| any("a1 a1").fault_at(1, effect);
    counting(struck(Effect::Window), "warming", 0).gives(&[0, 1], &[Uncounted], &[FaultAtRecord("fault")]);
    counting(struck(Effect::Window), "warming", 1).gives(&[0, 1], &[], &[FaultAtRecord("fault")]);
    counting(struck(Effect::Window), "evicted", 1).gives(&[0, 1], &[Uncounted], &[FaultAtRecord("fault")]);
    let reading = (Duration::from_secs(5), Duration::from_secs(5));
    let evicted = any("a1 a1").with(|case| case.timeline.evictions.push(reading));
    counting(evicted, "evicted", 0).gives(&[0, 1], &[Uncounted], &[Evicted]);
    counting(struck(Effect::Process), "warming", 0).gives(&[0, 1], &[], &[ProcessEnded]);
    counting(any("a1 a- a1"), "warming", 1_000).gives(&[0, 1, 2], &[Uncounted], &[FloorInLog]);
}
