//! A topic's window apart from its contents: its rule, and how far it can be believed.
//! Both stores keep one of these for each window, and change it only by these methods.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::{Revision, RuleHistory, Time, TopicId, Twin, Unsure};
use crate::rules::{Fingerprint, Rule};

/// How long after a backfill opens the log is expected to have been read. Most backfills are a new topic's,
/// or a few seconds of an old one. Meanwhile a record with a twin waits for the log, and one
/// without raises no floor: the log reader does that if it turns out to have a twin.
const LOG_AWAITED_FOR: Duration = Duration::from_secs(2);
/// An empty window that nothing has asked for in this long belongs to a deleted topic.
const UNUSED_FOR: Duration = Duration::from_secs(3600);
/// Each is saved with its window, whenever that changes.
const FORGOTTEN_IDS_MAX: usize = 10_000;

/// Random, and the salt of the window's fingerprints. A topic gets a new one when it is created
/// again, when it is forgotten, and when its rule's identity, match or scope changes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct WindowId(pub u128);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Window {
    pub id: WindowId,
    pub topic: Arc<str>,
    pub topic_id: TopicId,
    pub rule: Rule,
    /// A revision in which `rule` was the topic's.
    pub revision: Revision,
    /// Entries dated before this are void.
    pub valid_from: Time,
    /// The floor of every key: entries dated before this drop no keyed record.
    pub floor: Time,
    pub backfill: Option<Backfill>,
    /// They stand still while a backfill has missed records to read.
    pub positions: Positions,
    pub forgotten: Option<Forgotten>,
    pub forgotten_ids: ForgottenIds,
    /// Other producers write to the topic, and what they wrote seconds ago has yet to be read.
    pub is_behind: bool,
}

/// The identities that were forgotten one by one, each with when. They are not removed from the store:
/// the log or the archive would bring them back, and a resent record must still raise its key's floor.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ForgottenIds(pub Arc<BTreeMap<Fingerprint, Time>>);

/// A window lacks records, and they are to be read from the log.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Backfill {
    /// A whole window's length is to be read, not only what follows the positions.
    pub cold: bool,
    /// Records may have been written without the window until then. `None` if it has seen them all,
    /// and lacks only the proof that they are replicated.
    pub missed_until: Option<Time>,
    /// Records that passed through the proxy may be among them. Without the log, nothing older can
    /// then be believed.
    pub suspect: bool,
    /// Unlike `missed_until`, it stays when the backfill is widened.
    pub opened_at: Time,
}

/// How far a partition's log is known to be in the window.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Position {
    pub offset: i64,
    pub at: Time,
}

pub type Positions = BTreeMap<i32, Position>;

/// The last `forget` of a topic. What it removed is never read from the log again.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Forgotten {
    pub at: Time,
    /// `None` if the log could not be read then.
    pub ends: Option<Ends>,
}

/// Where a topic's partitions ended. One that is not listed was added later.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Ends {
    pub topic_id: TopicId,
    pub offsets: BTreeMap<i32, i64>,
}

/// How far a window's answers can be believed just now.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Coverage {
    /// Twins dated before this drop no keyed record.
    pub floor: Time,
    /// Why the window may lack records, if it may.
    pub lacks: Option<Unsure>,
    /// The log reader is about to fill it, and answers for what is not found meanwhile.
    pub awaits_log: bool,
    /// It does so only for claims made since then, which it can tell from those of the records that it reads.
    pub backfill_opened_at: Time,
}

impl Coverage {
    /// Of a window that has just been closed.
    pub const NONE: Self = Self {
        floor: Time(u64::MAX),
        lacks: Some(Unsure::Warming),
        awaits_log: false,
        backfill_opened_at: Time(0),
    };

    /// While writes are in flight that were claimed in a closed window. They hold no key in this one, and
    /// raise its floors only when they end.
    #[must_use]
    pub fn behind_closed_window(self) -> Self {
        Self { floor: Self::NONE.floor, ..self }
    }
}

impl Backfill {
    pub fn after_positions(suspect: bool, now: Time) -> Self {
        Self { cold: false, missed_until: Some(now), suspect, opened_at: now }
    }
}

impl ForgottenIds {
    pub fn at(&self, identity: Fingerprint) -> Option<Time> {
        self.0.get(&identity).copied()
    }

    /// Makes each twin from before its identity was forgotten one that justifies no drop.
    #[inline]
    pub fn void(&self, identities: &[Fingerprint], twins: &mut [(u32, Twin)]) {
        if self.0.is_empty() {
            return;
        }
        for (position, twin) in twins {
            if let Twin::Written { date, replicated } = twin {
                *replicated &= self.at(identities[*position as usize]).is_none_or(|at| at < *date);
            }
        }
    }

    pub fn merge(&mut self, other: impl IntoIterator<Item = (Fingerprint, Time)>) {
        for (identity, at) in other {
            if self.at(identity) < Some(at) {
                Arc::make_mut(&mut self.0).insert(identity, at);
            }
        }
    }
}

impl Window {
    /// An empty window, which lacks all that the log has. `None` if `rule` is no longer in force.
    pub fn open(
        id: WindowId,
        (topic, topic_id): (&str, TopicId),
        (rule, history): (&Rule, &RuleHistory),
        forgotten: Option<Forgotten>,
        now: Time,
    ) -> Option<Self> {
        let rule = history.rules().find(topic).filter(|current| current.has_same_twins_as(rule))?;
        Some(Self {
            id,
            topic: topic.into(),
            topic_id,
            rule: Rule::clone(rule),
            revision: history.revision(),
            valid_from: Time(0),
            floor: Time(0),
            backfill: Some(Backfill { cold: true, ..Backfill::after_positions(false, now) }),
            positions: Positions::new(),
            forgotten,
            forgotten_ids: ForgottenIds::default(),
            is_behind: false,
        })
    }

    /// Entries from this date on are in the window.
    pub fn oldest(&self, now: Time) -> Time {
        (now - self.rule.window + Duration::from_millis(1)).max(self.valid_from)
    }

    fn missed_until(&self) -> Option<Time> {
        self.backfill?.missed_until
    }

    /// What the log reader learns is dated before this, so that it drops no keyed record until all is
    /// read. So are the records that left it to the reader to raise their floors.
    pub fn believed_from(&self) -> Option<Time> {
        let after =
            if self.rule.values_can_set_keys_back() { LOG_AWAITED_FOR } else { Duration::from_millis(1) };
        Some(self.missed_until()? + after)
    }

    pub fn coverage(&self, now: Time) -> Coverage {
        let floor = if self.is_behind { Coverage::NONE.floor } else { self.floor };
        Coverage {
            floor: floor.max(self.believed_from().unwrap_or_default()),
            lacks: self.backfill.map(|_| Unsure::Warming),
            awaits_log: self.missed_until().is_some_and(|until| now < until + LOG_AWAITED_FOR),
            backfill_opened_at: self.backfill.map_or(Time(0), |backfill| backfill.opened_at),
        }
    }

    /// Whether it can be closed, if it is empty.
    pub fn is_unused(&self, used_at: Time, now: Time) -> bool {
        now.since(used_at) > UNUSED_FOR.max(self.rule.window)
    }

    /// Takes on the rules now in force. Returns false if its contents mean nothing under them.
    pub fn refit(&mut self, history: &RuleHistory, now: Time) -> bool {
        let Some(rule) = history.rule_unchanged_since(&self.topic, self.revision) else { return false };
        if rule.window != self.rule.window {
            // What had expired stays expired: the floors of that time may be gone.
            self.valid_from = self.valid_from.max(now - self.rule.window);
        }
        // What was only observed may not have been replicated, which the log can tell.
        if !self.rule.enforces() && rule.enforces() {
            self.open_backfill(Backfill { cold: true, missed_until: None, suspect: false, opened_at: now });
        }
        (self.rule, self.revision) = (rule.clone(), history.revision());
        true
    }

    /// The empty window that takes its place after a `forget`.
    pub fn after_forget(&self, id: WindowId, record: &Forgotten) -> Self {
        let ends = record.ends.iter().filter(|ends| ends.topic_id == self.topic_id);
        let offsets = ends.flat_map(|ends| &ends.offsets);
        let mut positions = self.positions.clone();
        positions.extend(offsets.map(|(&index, &offset)| (index, Position { offset, at: record.at })));
        Self {
            id,
            floor: Time(0),
            backfill: None,
            positions,
            forgotten: Some(record.clone()),
            forgotten_ids: ForgottenIds::default(),
            ..self.clone()
        }
    }

    /// Returns false, and forgets none, if too many have been forgotten within the window's length.
    pub fn forget_ids(&mut self, identities: &[Fingerprint], now: Time) -> bool {
        let fits = |ids: &ForgottenIds| ids.0.len() + identities.len() <= FORGOTTEN_IDS_MAX;
        // They are kept for as long as there is room, because a lookback dates records late.
        if !fits(&self.forgotten_ids) {
            let oldest = self.oldest(now);
            Arc::make_mut(&mut self.forgotten_ids.0).retain(|_, at| *at >= oldest);
        }
        let has_room = fits(&self.forgotten_ids);
        if has_room {
            self.forgotten_ids.merge(identities.iter().map(|&identity| (identity, now)));
        }
        has_room
    }

    /// The offset below which a partition's records were forgotten, among records that are known to be
    /// written after `not_before`. `None` if no offset tells.
    pub fn forgotten_below(&self, partition: i32, not_before: Option<Time>) -> Option<i64> {
        // Offsets may have gone back since, so time comes first.
        let Some(forgotten) = self.forgotten.as_ref().filter(|forgotten| not_before <= Some(forgotten.at))
        else {
            return Some(0);
        };
        let ends = forgotten.ends.as_ref()?;
        Some(ends.offsets.get(&partition).filter(|_| ends.topic_id == self.topic_id).map_or(0, |&end| end))
    }

    /// Widens any backfill that is open already.
    pub fn open_backfill(&mut self, backfill: Backfill) {
        let open = self.backfill.get_or_insert(backfill);
        open.cold |= backfill.cold;
        open.suspect |= backfill.suspect;
        open.opened_at = open.opened_at.min(backfill.opened_at);
        open.missed_until = open.missed_until.max(backfill.missed_until);
    }

    /// The log cannot be read.
    pub fn skip_backfill(&mut self) {
        let lost_until = self
            .backfill
            .take()
            .filter(|backfill| backfill.suspect)
            .and_then(|backfill| backfill.missed_until);
        self.floor = self.floor.max(lost_until.unwrap_or_default());
    }

    /// A cold backfill is read back by timestamps, which can miss what has raised the floor of a saved
    /// entry. So a suspect one is filled into an empty window, which this returns.
    pub fn started_over(&self, id: impl FnOnce() -> WindowId) -> Option<Self> {
        let backfill = self.backfill.filter(|backfill| backfill.cold && backfill.suspect)?;
        let (backfill, positions) = (Some(Backfill { suspect: false, ..backfill }), Positions::new());
        Some(Self { id: id(), floor: Time(0), backfill, positions, ..self.clone() })
    }

    /// Moves a position forward, unless the window may have missed records before it.
    pub fn advance(&mut self, partition: i32, position: Position) {
        if self.missed_until().is_none() {
            position.advance(partition, &mut self.positions);
        }
    }
}

impl Position {
    pub fn advance(self, partition: i32, known: &mut Positions) {
        let known = known.entry(partition).or_insert(self);
        *known = Self { offset: known.offset.max(self.offset), at: known.at.max(self.at) };
    }
}

/// Leaves the partitions that both have, each at the earlier position.
pub fn keep_earlier(positions: &mut Positions, others: &Positions) {
    positions.retain(|partition, position| {
        let Some(other) = others.get(partition) else { return false };
        *position = Position { offset: position.offset.min(other.offset), at: position.at.min(other.at) };
        true
    });
}
