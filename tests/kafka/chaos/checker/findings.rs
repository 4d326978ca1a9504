//! What the checker finds: broken promises, and the excuses that it has accepted.

use std::collections::BTreeMap;
use std::fmt;

/// One topic's `kdedup_unsure_total`, by reason.
pub type Reasons = BTreeMap<String, u64>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Violation {
    /// Acknowledged, and neither it nor a twin inside the window is in the log.
    Lost,
    /// A key ends on another record than it would with no proxy.
    WrongLastRecord,
    /// The same, at an earlier point of the key's history.
    LostChange,
    Reordered,
    WrongOffset,
    /// One send of an idempotent producer is in the log twice.
    WrittenTwice,
    /// In the log, though it was aborted, or never sent with that key to that partition.
    Phantom,
    /// Two records have one offset.
    SharedOffset,
    /// A duplicate passed, and has no excuse.
    Duplicated,
    /// More duplicates passed than the proxy has counted.
    Uncounted,
    /// After the last fault, no record was dropped.
    NothingDropped,
}

/// Each use is for one record. `docs/testing.md` has the conditions.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Excuse {
    // For a duplicate that no counter owes.
    Expired,
    AnotherRecordWasSent,
    ProcessEnded,
    // For a duplicate that must be counted.
    Evicted,
    FaultAtRecord(&'static str),
    FaultAtTwin(&'static str),
    OpenTransaction,
    FloorInLog,
    FloorOfFailedWrite,
    FloorInDoubt,
    // For a record behind later ones of its producer.
    Retry,
    LateRequest,
    TwoLeaders,
    // For a key that holds another record than the last one sent, under `any`.
    NewerRecordKept,
    ReplayBeganOutsideWindow,
    FirstSendFailed,
}

impl Excuse {
    /// Under another reason than `evicted`.
    pub fn is_counted(self) -> bool {
        self.is_far_from_faults()
            || matches!(self, Self::FaultAtRecord(_) | Self::FaultAtTwin(_) | Self::FloorInDoubt)
    }

    /// The proxy had its window then, and saw the twin.
    fn is_far_from_faults(self) -> bool {
        matches!(self, Self::OpenTransaction | Self::FloorInLog | Self::FloorOfFailedWrite)
    }
}

#[derive(Debug, Default)]
pub struct Findings {
    pub acknowledged: u64,
    pub in_log: u64,
    /// Those whose history was compared with the model of a table.
    pub keys: u64,
    pub dropped: u64,
    /// After the last fault.
    pub dropped_at_the_end: u64,
    /// Dropped records that would have had no excuse for passing.
    pub required_drops: u64,
    pub required_drops_at_the_end: u64,
    /// Records in the log that have a twin before them.
    pub duplicated: u64,
    pub excuses: BTreeMap<Excuse, u64>,
    /// How many of each, and the first few.
    pub violations: BTreeMap<Violation, (u64, Vec<String>)>,
}

impl Findings {
    pub(super) fn note(&mut self, violation: Violation, example: impl FnOnce() -> String) {
        let (count, examples) = self.violations.entry(violation).or_default();
        *count += 1;
        if examples.len() < 2 {
            examples.push(example());
        }
    }

    pub(super) fn excuse(&mut self, excuse: Excuse) {
        *self.excuses.entry(excuse).or_default() += 1;
    }

    pub(super) fn check_totals(&mut self, unsure: &Reasons) {
        // Eviction and outages count records that never get a duplicate. That surplus must not cover
        // for duplicates with other causes.
        let counted: u64 = unsure.values().sum();
        let calm = ["open_transaction", "below_floor", "in_doubt"];
        let counted_in_calm = calm.iter().filter_map(|&reason| unsure.get(reason)).sum();
        for (passed, counted) in [
            (self.uses(|excuse| excuse.is_counted() || excuse == Excuse::Evicted), counted),
            (self.uses(Excuse::is_counted), counted - unsure.get("evicted").unwrap_or(&0)),
            (self.uses(Excuse::is_far_from_faults), counted_in_calm),
        ] {
            if passed > counted {
                self.note(Violation::Uncounted, || format!("{passed} passed and {counted} were counted"));
            }
        }
        if self.dropped_at_the_end == 0 {
            self.note(Violation::NothingDropped, String::new);
        }
    }

    fn uses(&self, wanted: impl Fn(Excuse) -> bool) -> u64 {
        self.excuses.iter().filter(|&(&excuse, _)| wanted(excuse)).map(|(_, uses)| uses).sum()
    }

    pub fn add(mut self, other: &Self) -> Self {
        self.acknowledged += other.acknowledged;
        self.in_log += other.in_log;
        self.keys += other.keys;
        self.dropped += other.dropped;
        self.dropped_at_the_end += other.dropped_at_the_end;
        self.required_drops += other.required_drops;
        self.required_drops_at_the_end += other.required_drops_at_the_end;
        self.duplicated += other.duplicated;
        for (&excuse, uses) in &other.excuses {
            *self.excuses.entry(excuse).or_default() += uses;
        }
        for (&violation, (count, _)) in &other.violations {
            self.violations.entry(violation).or_default().0 += count;
        }
        self
    }
}

impl fmt::Display for Findings {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let Self { acknowledged, in_log, keys, dropped, required_drops, duplicated, .. } = self;
        write!(out, "{acknowledged} acknowledged, {in_log} in the log, {keys} keys of tables, ")?;
        write!(out, "{dropped} dropped ({required_drops} with no excuse to pass, ")?;
        write!(out, "{} of them after the last fault), ", self.required_drops_at_the_end)?;
        write!(out, "{duplicated} duplicated\n  excuses {:?}", self.excuses)?;
        for (violation, (count, examples)) in &self.violations {
            write!(out, "\n  VIOLATION {violation:?}: {count}")?;
            examples.iter().try_for_each(|example| write!(out, "\n    {example}"))?;
        }
        Ok(())
    }
}
