//! Which identities to try, and which of the safe ones to prefer.
//!
//! A sample cannot show what has not happened yet: an order that will change, or rows that will share an
//! LSN. So of identities that find the same copies, the one that is least likely to merge events wins.

use std::cmp::Reverse;

use super::evidence::{Evidence, Judge, Part, Verdict};
use super::roles::Look;
use crate::cli::fields::Column;

const COLUMNS_TRIED: usize = 16;
const PARTS_MAX: usize = 3;
const LEFT_OUT_MAX: usize = 6;

/// Best first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    /// A row's key, the place of its change in the database's log, and the operation.
    Change,
    EventId,
    /// All that copies agree in.
    Whole,
    /// A few fields, which may name an entity that has had only one event so far.
    Fields,
    Key,
}

/// Every identity that was tried. One without a kind is never proposed.
pub fn search(judge: &Judge) -> Vec<(Option<Kind>, Evidence)> {
    let (columns, rows) = (&judge.sample.columns, judge.sample.rows.len());
    let is_usable = |&at: &usize| {
        let can_be_named = match &columns[at].column {
            Column::Field(pointer) => !pointer.is_empty() && pointer.trim() == pointer,
            Column::Header(name) => name.trim() == name,
            column => *column == Column::Key,
        };
        can_be_named && columns[at].filled * 2 > rows && !columns[at].name.is_of_one_try()
    };
    let usable: Vec<_> = judge.columns().filter(is_usable).collect();
    let named = |word| usable.iter().copied().find(|&at| columns[at].name.is(word));
    let key = usable.iter().copied().find(|&at| columns[at].column == Column::Key);
    let with_key = |part| Vec::from_iter(key.map(Part::Column).into_iter().chain([part]));
    let mut tried = Vec::new();

    if let Some((key, lsn)) = key.zip(named("lsn")) {
        let parts = [key, lsn].into_iter().chain(named("op")).map(Part::Column);
        tried.push((Some(Kind::Change), judge.judge(parts.collect())));
    }

    let with_the_key = whole(judge, with_key, &usable);
    // The key, too, may be made for each try.
    if key.is_some_and(|key| judge.may_be_per_try(key)) {
        let without = whole(judge, |part| vec![part], &usable);
        let found = with_the_key.last().map_or(0, |evidence| evidence.copies);
        tried.extend(
            without.into_iter().filter(|other| other.copies > found).map(|other| (Some(Kind::Whole), other)),
        );
    }
    tried.extend(with_the_key.into_iter().map(|evidence| (Some(Kind::Whole), evidence)));

    let mut seeds: Vec<_> =
        usable.iter().copied().filter(|&at| columns[at].look() != Some(Look::Time)).collect();
    seeds.retain(|&at| judge.distinct[at] > 1 || Some(at) == key);
    seeds.sort_by_key(|&at| (Some(at) != key, !columns[at].name.is_event_id(), Reverse(judge.distinct[at])));
    let fields: Vec<_> = usable.iter().copied().filter(|&at| !columns[at].name.is_event_id()).collect();
    for at in seeds.into_iter().take(COLUMNS_TRIED) {
        let (name, alone) = (&columns[at].name, judge.judge(vec![Part::Column(at)]));
        if Some(at) == key || name.is_event_id() {
            tried.push((Some(if name.is_event_id() { Kind::EventId } else { Kind::Key }), alone));
            continue;
        }
        tried.push((None, alone));
        if name.is_id() || (key.is_some() && name.is_counter()) {
            tried.push((Some(Kind::Fields), widened(judge, with_key(Part::Column(at)), &fields)));
        }
    }
    tried
}

/// The value but for what may be made for each try. Fields are taken back in until its copies are true ones.
fn whole(judge: &Judge, with: impl Fn(Part) -> Vec<Part>, usable: &[usize]) -> Vec<Evidence> {
    let columns = &judge.sample.columns;
    let is_listable = |at: usize| matches!(&columns[at].column, Column::Field(name) if !name.contains(','));
    let may_differ = |&at: &usize| is_listable(at) && judge.may_be_per_try(at) && !judge.is_repeated_uuid(at);
    let (mut except, mut tried): (Vec<_>, _) = (judge.columns().filter(may_differ).collect(), Vec::new());
    let headers: Vec<_> =
        usable.iter().copied().filter(|&at| matches!(columns[at].column, Column::Header(_))).collect();
    loop {
        let evidence = widened(judge, with(Part::Value(except.clone())), &headers);
        let differing =
            |at: &usize| evidence.differing.iter().find(|(other, _)| other == at).map(|&(_, count)| count);
        let before = except.len();
        except.retain(|at| differing(at).is_some());
        if except.len() < before {
            continue;
        }
        except.sort_by_key(|at| Reverse(differing(at)));
        except.truncate(LEFT_OUT_MAX);
        let is_safe = evidence.verdict <= Verdict::Likely;
        tried.push(evidence);
        // A replay keeps the event's own time, so taking that back in loses the fewest copies.
        let fewer =
            (0..except.len()).filter(|_| !is_safe).map(|at| [&except[..at], &except[at + 1..]].concat());
        match fewer.max_by_key(|except| judge.judge(with(Part::Value(except.clone()))).copies) {
            Some(fewer) => except = fewer,
            None => return tried,
        }
    }
}

/// Adds the column in which its copies differ most often, while they are different events.
fn widened(judge: &Judge, parts: Vec<Part>, among: &[usize]) -> Evidence {
    let evidence = judge.judge(parts);
    let mut differing = evidence.differing.iter().map(|&(at, _)| at);
    match differing
        .find(|at| among.contains(at) && (!judge.may_be_per_try(*at) || judge.is_repeated_uuid(*at)))
    {
        Some(at) if evidence.conflicts > 0 && evidence.parts.len() < PARTS_MAX => {
            widened(judge, [evidence.parts, vec![Part::Column(at)]].concat(), among)
        }
        _ => evidence,
    }
}
