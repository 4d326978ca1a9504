//! How far a window is believed after backfills, changes of rules and `forget`.

use std::time::Duration;

use super::builder::{NOW, TOPIC_ID, after, ago};
use crate::dedup::{
    Backfill, Coverage, Ends, Forgotten, Position, Positions, RuleHistory, Time, TopicId, Window, WindowId,
    keep_earlier,
};
use crate::rules::{Action, Match, Rule, Rules};

const COLD: Backfill = Backfill { cold: true, missed_until: None, suspect: false, opened_at: NOW };

fn rule() -> Rule {
    Rule { topics: vec!["orders".parse().unwrap()], ..Rule::default() }
}

fn lasting(seconds: u64) -> Rule {
    Rule { window: Duration::from_secs(seconds), ..rule() }
}

fn history(rules: &[Rule]) -> RuleHistory {
    let mut history = RuleHistory::default();
    for rule in rules {
        history.advance(Rules::new(vec![rule.clone()]));
    }
    history
}

fn open(rule: &Rule, in_force: &[Rule]) -> Option<Window> {
    Window::open(WindowId(1), ("orders", TOPIC_ID), (rule, &history(in_force)), None, NOW)
}

fn new() -> Window {
    open(&rule(), &[rule()]).unwrap()
}

fn complete() -> Window {
    Window { backfill: None, positions: positions(&[(0, 10)]), ..new() }
}

/// A complete window under the first rule, which next sees the last.
fn refitted(rules: &[Rule]) -> Option<Window> {
    let mut window = Window { rule: rules[0].clone(), ..complete() };
    window.refit(&history(rules), NOW).then_some(window)
}

fn lacking(backfills: &[Backfill]) -> Window {
    let mut window = complete();
    backfills.iter().for_each(|&backfill| window.open_backfill(backfill));
    window
}

fn floor_without_the_log(backfills: &[Backfill]) -> Time {
    let mut window = lacking(backfills);
    window.skip_backfill();
    window.coverage(NOW).floor
}

fn missed(suspect: bool, until: Time) -> Backfill {
    Backfill::after_positions(suspect, until)
}

fn positions(offsets: &[(i32, i64)]) -> Positions {
    offsets.iter().map(|&(partition, offset)| (partition, Position { offset, at: NOW })).collect()
}

fn advanced(mut window: Window, offset: i64) -> i64 {
    window.advance(0, Position { offset, at: NOW });
    window.positions[&0].offset
}

fn forgotten(topic_id: TopicId) -> Window {
    let ends = Some(Ends { topic_id, offsets: [(0, 50)].into() });
    lacking(&[COLD]).after_forget(WindowId(2), &Forgotten { at: NOW, ends })
}

// Backfills.
table! {
    a_complete_window_is_believed: complete().coverage(NOW) => Coverage::default();
    a_new_window_awaits_the_log: new().coverage(NOW).awaits_log => true;
    the_log_is_not_awaited_for_long: new().coverage(after(10)).awaits_log => false;
    no_twin_from_before_a_backfill_drops_a_keyed_record: new().coverage(after(10)).floor > NOW => true;
    backfills_only_widen:
        lacking(&[missed(true, NOW), COLD, missed(false, ago(9))]).backfill
        => Some(Backfill { cold: true, missed_until: Some(NOW), suspect: true, opened_at: ago(9) });
    missed_tombstones_raise_every_floor_if_the_log_cannot_be_read:
        floor_without_the_log(&[missed(true, ago(9))]) => ago(9);
    a_clean_restart_raises_no_floor: floor_without_the_log(&[missed(false, ago(9))]) => Time(0);
    a_cold_window_that_may_have_missed_tombstones_is_emptied:
        lacking(&[COLD, missed(true, NOW)]).started_over(|| WindowId(2)).map(|new| (new.id, new.positions))
        => Some((WindowId(2), Positions::new()));
    a_window_that_is_read_from_its_positions_is_kept:
        lacking(&[missed(true, NOW)]).started_over(|| WindowId(2)) => None;
    positions_follow_writes: advanced(complete(), 20) => 20;
    positions_never_go_back: advanced(complete(), 5) => 10;
    positions_do_not_skip_what_is_yet_to_be_read: advanced(lacking(&[missed(false, NOW)]), 20) => 10;
    positions_follow_writes_while_nothing_was_missed:
        advanced(lacking(&[Backfill { missed_until: None, ..COLD }]), 20) => 20;
    what_was_forgotten_is_not_read_again:
        (forgotten(TOPIC_ID).backfill, forgotten(TOPIC_ID).positions) => (None, positions(&[(0, 50)]));
    another_topics_ends_move_no_position: forgotten([2; 16]).positions => positions(&[(0, 10)]);
}

// Rules.
table! {
    an_entry_as_old_as_the_window_has_left_it: complete().oldest(NOW) => Time(ago(600).0 + 1);
    no_window_opens_for_a_replaced_rule: open(&rule(), &[Rule { matching: Match::Latest, ..rule() }]) => None;
    another_idea_of_a_twin_ends_the_window:
        refitted(&[rule(), Rule { matching: Match::Latest, ..rule() }]) => None;
    a_spell_without_a_rule_ends_the_window: refitted(&[rule(), Rule::default(), rule()]) => None;
    a_longer_window_revives_nothing:
        refitted(&[lasting(60), lasting(600)]).unwrap().oldest(NOW) >= ago(60) => true;
    a_shorter_window_applies_at_once:
        refitted(&[lasting(600), lasting(60)]).unwrap().oldest(NOW) > ago(60) => true;
    what_was_observed_is_proved_from_the_log:
        refitted(&[Rule { action: Action::Observe, ..rule() }, rule()]).unwrap().backfill => Some(COLD);
    what_was_tagged_needs_no_proof:
        refitted(&[Rule { action: Action::Tag, ..rule() }, rule()]).unwrap().backfill => None;
}

#[test]
fn two_sets_of_positions_vouch_only_for_what_both_have_passed() {
    let mut own = positions(&[(0, 10), (1, 10), (2, 10)]);
    keep_earlier(&mut own, &positions(&[(0, 5), (1, 20), (3, 1)]));
    assert_eq!(own, positions(&[(0, 5), (1, 10)]));
}
