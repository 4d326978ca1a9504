//! Which twins are below their key's floor.

use super::builder::*;
use crate::dedup::Time;
use crate::dedup::floor::{Below, KeyState, Mark, Marking, Place};
use crate::rules::Action;

/// The record with this value, at an offset of partition 0.
pub fn mark(value: &str, offset: i64, date: Time) -> Mark {
    let place = Some(Place { partition: Some(0), offset, date });
    Mark { place, identity: Some(fingerprint(value)), unplaced_until: Time(0), date }
}

pub fn floor(mark: Mark) -> KeyState {
    KeyState { floor: Some(mark), ..KeyState::default() }
}

/// A repeat of this value was tagged, and so is in the log.
pub fn repeated(value: &str, date: Time) -> KeyState {
    let tagged = Some(Marking::repeat(fingerprint("key"), fingerprint(value), Action::Tag, date).mark);
    KeyState { tagged, ..KeyState::default() }
}

pub fn observed(value: &str, date: Time) -> KeyState {
    KeyState { observed: repeated(value, date).tagged, ..KeyState::default() }
}

fn in_partition(partition: i32, mark: Mark) -> Mark {
    Mark { place: mark.place.map(|place| Place { partition: Some(partition), ..place }), ..mark }
}

/// Of the twin v1, where v2 is the floor: at offset 10, and decided 50 seconds ago.
fn order(place: Option<Mark>, date: Time) -> Result<(), Below> {
    KeyState { place, ..floor(mark("v2", 10, ago(50))) }.check_order(fingerprint("v1"), date)
}

fn dates(key: KeyState, date: Time) -> Result<(), Below> {
    key.check_dates(fingerprint("v1"), date, true)
}

// Offsets.
table! {
    without_a_floor_every_twin_counts: KeyState::default().check_order(fingerprint("v1"), ago(60)) => Ok(());
    the_record_at_the_floor_counts:
        floor(mark("v1", 10, ago(50))).check_order(fingerprint("v1"), ago(50)) => Ok(());
    a_twin_above_the_floor_counts: order(Some(mark("v1", 11, ago(40))), ago(40)) => Ok(());
    a_twin_from_before_the_floor_does_not: order(None, ago(60)) => Err(Below::Record);
    offsets_outrank_dates: order(Some(mark("v1", 9, ago(40))), ago(40)) => Err(Below::Record);
    a_later_date_alone_proves_nothing: order(None, ago(40)) => Err(Below::Race);
    nor_does_the_place_of_an_older_copy: order(Some(mark("v1", 9, ago(60))), ago(40)) => Err(Below::Race);
    another_partitions_offsets_prove_nothing:
        order(Some(in_partition(1, mark("v1", 99, ago(60)))), ago(60)) => Err(Below::Record);
}

// Records without a known place.
table! {
    a_twin_after_an_unplaced_record_counts: dates(floor(Mark::unplaced(ago(50))), ago(49)) => Ok(());
    an_unplaced_record_may_follow_a_twin_of_the_same_moment:
        dates(floor(Mark::unplaced(ago(50))), ago(50)) => Err(Below::Unplaced);
    a_twin_is_dated_by_its_write_not_by_its_last_duplicate:
        dates(KeyState { place: Some(mark("v1", 9, ago(60))), ..floor(Mark::unplaced(ago(50))) }, ago(1))
        => Err(Below::Unplaced);
    a_twin_whose_floor_may_have_been_evicted_does_not_count:
        dates(KeyState { swept_before: ago(50), ..KeyState::default() }, ago(60)) => Err(Below::Swept);
    a_tagged_repeat_of_another_value_stops_a_drop:
        dates(repeated("v0", ago(50)), ago(60)) => Err(Below::Unplaced);
    a_tagged_repeat_of_the_same_value_does_not: dates(repeated("v1", ago(50)), ago(60)) => Ok(());
    a_tagged_repeat_stops_no_tag:
        repeated("v0", ago(50)).check_dates(fingerprint("v1"), ago(60), false) => Ok(());
}

// Merging.
table! {
    a_late_acknowledgement_does_not_lower_a_floor:
        mark("v2", 10, ago(50)).merged(mark("v1", 9, ago(40))).identity => Some(fingerprint("v2"));
    a_placed_record_does_not_hide_an_unplaced_one:
        Mark::unplaced(after(30)).merged(mark("v1", 9, NOW)).unplaced_until => after(30);
    repeats_of_two_values_stand_for_neither:
        repeated("v1", NOW).tagged.unwrap().merged(repeated("v2", NOW).tagged.unwrap()).identity => None;
}

/// One partition's marks, whose dates need not follow their offsets.
#[test]
fn marks_merge_alike_in_any_order_and_any_number_of_times() {
    for seed in 0..500 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut marks: Vec<_> = (0..random.i64(2..7))
            .map(|offset| {
                let (value, date) = (["v1", "v2", "v3"][random.usize(..3)], ago(random.u64(..4)));
                match random.u8(..3) {
                    0 => Mark::unplaced(date),
                    1 => repeated(value, date).tagged.unwrap(),
                    _ => mark(value, offset, date),
                }
            })
            .collect();
        let merge = |marks: &[Mark]| marks.iter().copied().reduce(Mark::merged).unwrap();
        let in_order = merge(&marks);
        assert_eq!(in_order.place, marks.iter().rev().find_map(|mark| mark.place), "seed {seed}");
        assert_eq!(Some(in_order.date), marks.iter().map(|mark| mark.date).max(), "seed {seed}");
        marks.extend_from_within(..random.usize(..marks.len()));
        random.shuffle(&mut marks);
        let (some, others) = marks.split_at(random.usize(1..marks.len()));
        assert_eq!(merge(some).merged(merge(others)), in_order, "seed {seed}");
    }
}
