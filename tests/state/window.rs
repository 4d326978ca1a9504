//! The window against a plain map, with time passed in.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use kdedup::dedup::{self, Backfill, Catalog, Outcome, RuleHistory, Settlement, Time, Unsure, Windows};
use kdedup::report::Report;
use kdedup::rules::{Rule, Rules};
use kdedup::store::memory::{Memory, MemoryLimits};
use kdedup::wire::batch::Numbering;

use crate::support::{TOPIC, acknowledge, attempt, identity, offer, ready, rules, write};

const START: Time = Time(1_800_000_000_000);
const DAY: Duration = Duration::from_secs(24 * 3600);

fn memory(window_bytes: usize, window: Duration) -> (Memory, Arc<Report>) {
    let (memory, report) = memory_that_reads_the_log(window_bytes, window);
    memory.do_without_log();
    (memory, report)
}

fn memory_that_reads_the_log(window_bytes: usize, window: Duration) -> (Memory, Arc<Report>) {
    let limits = MemoryLimits { window_bytes, ledgers: 100, producer_idle: DAY };
    let report = Arc::new(Report::new());
    let memory = Memory::new(limits, (1, 2), BTreeMap::new(), report.clone());
    let mut history = RuleHistory::default();
    history.advance(rules("key", window));
    memory.set_history(history, START);
    (memory, report)
}

fn write_numbers(memory: &Memory, numbers: impl Iterator<Item = u64>, now: Time) -> usize {
    let keys: Vec<_> = numbers.map(|number| number.to_string()).collect();
    write(memory, &keys.iter().map(String::as_str).collect::<Vec<_>>(), now).len()
}

#[test]
fn it_drops_exactly_what_a_map_would_through_growth_expiry_and_tombstones() {
    for seed in 0..4 {
        let (mut random, window) = (fastrand::Rng::with_seed(seed), Duration::from_secs(20));
        let (memory, _) = memory(64 << 20, window);
        let (mut written_at, mut now) = (HashMap::new(), START);
        for _ in 0..600 {
            now = now + Duration::from_millis(10 * random.u64(..30));
            let key = |_| {
                format!(
                    "{}{}",
                    if random.u8(..20) == 0 { "-" } else { "" },
                    random.u32(..15_000).min(random.u32(..15_000))
                )
            };
            let keys: Vec<String> = (0..80).map(key).collect();
            let passes = |key: &&str| match key.strip_prefix('-') {
                Some(key) => {
                    written_at.remove(key);
                    true
                }
                None if written_at.get(*key).is_some_and(|&at| now < at + window) => false,
                None => {
                    written_at.insert((*key).to_owned(), now);
                    true
                }
            };
            let keys: Vec<&str> = keys.iter().map(String::as_str).collect();
            let expected: Vec<_> = keys.iter().copied().filter(passes).collect();
            assert_eq!(write(&memory, &keys, now), expected, "seed {seed}");
            memory.tidy(now);
            memory.review_windows(now);
        }
        let live = written_at.values().filter(|&&at| now < at + window).count() as u64;
        assert!(memory.status(now).windows[0].keys.abs_diff(live) <= live / 50, "seed {seed}");
    }
}

#[test]
fn at_its_limit_the_oldest_go_first_and_no_new_key_is_dropped() {
    let (limit, batch, batches) = (8 << 20, 1_000, 900);
    let (memory, report) = memory(limit, DAY);
    let at = |round: u64| START + Duration::from_millis(10 * round);
    for round in 0..batches {
        assert_eq!(write_numbers(&memory, round * batch..(round + 1) * batch, at(round)), batch as usize);
    }
    let status = memory.status(at(batches));
    let (keys, total) = (status.windows[0].keys, batch * batches);
    assert!(status.memory_bytes <= limit as u64);
    assert!(keys >= limit as u64 / 26, "{keys} keys");
    assert_eq!(report.topic(TOPIC).unsure_count(Unsure::Evicted), total - keys);
    let rounds_held = status.windows[0].held.as_millis() as u64 / 10;
    assert!(rounds_held.abs_diff(keys / batch) <= 4);
    let oldest_held = (batches - rounds_held) * batch;
    assert_eq!(write_numbers(&memory, (oldest_held..total).step_by(7), at(batches)), 0);
    assert_eq!(write_numbers(&memory, oldest_held - batch..oldest_held, at(batches)), batch as usize);
}

#[test]
fn a_rule_with_a_limit_of_its_own_does_not_shorten_the_windows_of_others() {
    let (batch, rounds) = (1_000, 400);
    for (memory_bytes, is_spared) in [(None, false), (Some(1 << 20), true)] {
        let (memory, _) = memory(4 << 20, DAY);
        let rule =
            |topic: &str| Rule { topics: vec![topic.parse().unwrap()], window: DAY, ..Rule::default() };
        let mut history = RuleHistory::clone(&memory.history());
        history.advance(Rules::new(vec![Rule { memory_bytes, ..rule(TOPIC) }, rule("quiet")]));
        memory.set_history(history, START);
        let quiet = ready(memory.window("quiet", [1; 16], &rule("quiet"), START)).unwrap();
        let at = |round: u64| START + Duration::from_secs(round);
        let is_known = |now| {
            !ready(memory.learn(quiet, &[(identity(&memory, "k"), START)], true, now)).unwrap().is_empty()
        };
        assert!(!is_known(START));
        for round in 0..rounds {
            assert_eq!(write_numbers(&memory, round * batch..(round + 1) * batch, at(round)), batch as usize);
            memory.tidy(at(round));
        }
        assert_eq!(is_known(at(rounds)), is_spared);
        let windows = memory.status(at(rounds)).windows;
        let (busy, quiet) = (&windows[0], &windows[1]);
        assert_eq!((quiet.held == DAY, (35_000..44_000).contains(&busy.keys)), (is_spared, is_spared));
        let oldest_held = (rounds - busy.held.as_secs()) * batch;
        assert_eq!(write_numbers(&memory, (oldest_held..rounds * batch).step_by(7), at(rounds)), 0);
    }
}

#[test]
fn floors_take_memory_from_the_identities_in_proportion() {
    let (limit, batch) = (4 << 20, 1_000);
    for (tombstones, bytes_an_identity_max) in [(2_000, 35), (15_000, 70)] {
        let (memory, _) = memory(limit, DAY);
        let at = |round: u64| START + Duration::from_millis(10 * round);
        for round in 0..250 {
            write_numbers(&memory, round * batch..(round + 1) * batch, at(round));
        }
        let deleted: Vec<_> = (0..tombstones).map(|number| format!("-deleted{number}")).collect();
        write(&memory, &deleted.iter().map(String::as_str).collect::<Vec<_>>(), at(250));
        (0..8).for_each(|_| memory.tidy(at(250)));
        let status = memory.status(at(250));
        let keys = status.windows[0].keys;
        assert!(status.memory_bytes <= limit as u64, "{} bytes", status.memory_bytes);
        assert!(keys >= limit as u64 / bytes_an_identity_max, "{keys} keys beside {tombstones} floors");
    }
}

#[test]
fn floors_give_their_memory_back_once_the_limit_has_evicted_their_twins() {
    let ((memory, _), batch) = (memory(4 << 20, DAY), 1_000);
    let deleted: Vec<_> = (0..15_000).map(|number| format!("-deleted{number}")).collect();
    write(&memory, &deleted.iter().map(String::as_str).collect::<Vec<_>>(), START);
    let at = |round: u64| START + Duration::from_millis(100 * round);
    for round in 0..400 {
        memory.tidy(at(round));
        write_numbers(&memory, round * batch..(round + 1) * batch, at(round));
    }
    let keys = memory.status(at(400)).windows[0].keys;
    assert!(keys >= (4 << 20) / 26, "{keys} keys");
}

#[test]
fn memory_is_taken_as_it_fills_and_given_back_as_it_expires() {
    let (memory, _) = memory(1 << 30, Duration::from_secs(60));
    write_numbers(&memory, 0..100_000, START);
    assert!((1_600_000..6_000_000).contains(&memory.status(START).memory_bytes));
    let later = START + Duration::from_secs(120);
    (0..256).for_each(|_| memory.tidy(later));
    assert!(memory.status(later).memory_bytes < 200_000);
}

#[test]
fn dates_do_not_wrap_in_a_process_that_runs_for_years() {
    let (memory, _) = memory(1 << 20, 365 * DAY);
    assert_eq!(write(&memory, &["a", "b"], START), ["a", "b"]);
    assert_eq!(write(&memory, &["a"], START + 364 * DAY), [""; 0]);
    // Dates are kept modulo 2^32 hundredths of a second.
    assert_eq!(write(&memory, &["a", "b"], START + Duration::from_millis(10 << 32)), ["a", "b"]);
}

#[test]
fn reading_back_by_timestamps_does_not_vouch_for_entries_that_may_have_missed_a_tombstone() {
    let (memory, _) = memory_that_reads_the_log(1 << 20, DAY);
    assert_eq!(write(&memory, &["a", "a"], START), ["a"]);
    // The machine loses power before the first warming has ended, and the journal loses a tombstone.
    let later = START + Duration::from_secs(60);
    memory.open_backfills(Backfill::after_positions(true, later), later);
    for window in memory.windows() {
        memory.advance(window.id, &BTreeMap::new(), true);
    }
    assert_eq!(write(&memory, &["a"], later), ["a"]);
}

#[test]
fn a_write_that_outlives_its_window_raises_its_own_keys_floors_unless_the_rule_has_changed() {
    for (identity, written_again) in [("key", &["b"][..]), ("key+value", &["a", "b"])] {
        let (memory, _) = memory(1 << 20, DAY);
        let in_flight = attempt(offer(&memory, &["-b"], Numbering::NONE, None, START));
        memory.start_over(memory.windows()[0].id, START);
        let mut history = RuleHistory::clone(&memory.history());
        history.advance(rules(identity, DAY));
        memory.set_history(history, START);
        let after = |seconds| START + Duration::from_secs(seconds);
        assert_eq!(write(&memory, &["a", "b"], after(1)), ["a", "b"]);
        acknowledge(&memory, &in_flight, after(2));
        assert_eq!(write(&memory, &["a", "b"], after(3)), written_again, "{identity}");
    }
}

#[test]
fn a_record_that_was_left_to_the_log_reader_raises_its_floor_if_it_gets_no_place() {
    let (memory, _) = memory_that_reads_the_log(1 << 20, DAY);
    let mut history = RuleHistory::clone(&memory.history());
    history.advance(rules("value", DAY));
    memory.set_history(history, START);
    // The log has e1 and e2. A replay of e1 comes before they are read, and its answer is lost.
    let replay = attempt(offer(&memory, &["k=e1"], Numbering::NONE, None, START));
    ready(dedup::settle(&memory, (&replay, &replay.contents), Outcome::InDoubt, START)).unwrap();
    let claim = replay.claimed.as_ref().unwrap().claim;
    ready(memory.settle(claim.id, Settlement::UNPROVEN, START)).unwrap();

    let logged = [(identity(&memory, "k=e2"), START - Duration::from_secs(60))];
    ready(memory.learn(claim.window, &logged, true, START)).unwrap();
    memory.advance(claim.window, &BTreeMap::new(), true);

    let later = START + Duration::from_secs(5);
    assert_eq!(write(&memory, &["k=e2"], later), ["k=e2"]);
}
