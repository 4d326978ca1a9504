//! What was decided about one batch of an idempotent producer, and how far the batch has come.

use std::sync::Arc;

use smallvec::SmallVec;

use super::{ClaimId, InTransaction, Time};

const CLAIMS_MAX: usize = 8;

/// Inline, because a ledger is cloned twice for each batch.
pub type ClaimIds = SmallVec<[ClaimId; 2]>;

#[derive(Clone, Debug, PartialEq)]
pub struct Decision {
    pub id: u64,
    pub sequence: i32,
    pub count: u32,
    pub broker_sequence: i32,
    /// How many records the broker gets.
    pub kept: u32,
    pub digest: u64,
    pub transaction: InTransaction,
    pub progress: Progress,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Progress {
    /// Every retry repeats the verdicts.
    Pending(Arc<Verdicts>, Attempts),
    /// With the base offset, if the broker has given one that is true for every record.
    Acknowledged(Option<i64>),
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Attempts {
    pub state: Attempted,
    pub claims: ClaimIds,
}

/// After `until`, an attempt in flight counts as in doubt: whoever made it may have died.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Attempted {
    /// Never sent, or turned down every time.
    #[default]
    NotWritten,
    InFlight {
        until: Time,
    },
    InDoubt,
    /// So many attempts are in flight, and an earlier one may have been written.
    Retrying {
        in_flight: u32,
        until: Time,
    },
}

/// What was decided about each record of a batch.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Verdicts {
    /// Indexes into the batch, ascending, each with its twin's age in milliseconds.
    pub duplicates: Vec<(u32, u64)>,
    pub treatment: Treatment,
    pub digests: Vec<u64>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Treatment {
    Drop,
    Tag,
    #[default]
    Count,
}

impl Decision {
    pub fn pending(&self) -> Option<(&Arc<Verdicts>, &Attempts)> {
        if let Progress::Pending(verdicts, attempts) = &self.progress {
            Some((verdicts, attempts))
        } else {
            None
        }
    }

    pub fn attempts_mut(&mut self) -> Option<&mut Attempts> {
        if let Progress::Pending(_, attempts) = &mut self.progress { Some(attempts) } else { None }
    }

    pub fn is_acknowledged(&self) -> bool {
        self.pending().is_none()
    }

    pub fn is_in_flight(&self, now: Time) -> bool {
        self.pending().is_some_and(|(_, attempts)| match attempts.state {
            Attempted::InFlight { until } | Attempted::Retrying { until, .. } => now < until,
            Attempted::NotWritten | Attempted::InDoubt => false,
        })
    }

    /// Leaves out a first attempt that is in flight, whose answer will tell.
    pub fn may_be_written(&self, now: Time) -> bool {
        self.pending().is_none_or(|(_, attempts)| match attempts.state {
            Attempted::NotWritten => false,
            Attempted::InFlight { until } => now >= until,
            Attempted::InDoubt | Attempted::Retrying { .. } => true,
        })
    }

    /// Whether only another attempt can get it acknowledged.
    pub fn has_failed(&self, now: Time) -> bool {
        !self.is_acknowledged() && !self.is_in_flight(now)
    }
}

impl Attempts {
    pub fn begin(&mut self, claim: Option<ClaimId>, until: Time) {
        self.state = match self.state {
            Attempted::NotWritten => Attempted::InFlight { until },
            Attempted::InDoubt => Attempted::Retrying { in_flight: 1, until },
            // The earlier one may have died, and this one's deadline would keep it from running out.
            Attempted::InFlight { until: earlier } => {
                Attempted::Retrying { in_flight: 2, until: until.max(earlier) }
            }
            Attempted::Retrying { in_flight, until: earlier } => {
                Attempted::Retrying { in_flight: in_flight.saturating_add(1), until: until.max(earlier) }
            }
        };
        self.claims.extend(claim);
        if self.claims.len() > CLAIMS_MAX {
            // The first has the date of the batch's first write.
            self.claims.remove(1);
        }
    }

    /// One attempt has ended without an acknowledgement.
    pub fn end(&mut self, claim: Option<ClaimId>, in_doubt: bool) {
        self.state = match self.state {
            Attempted::NotWritten | Attempted::InFlight { .. } if !in_doubt => {
                self.claims.retain(|other| Some(*other) != claim);
                Attempted::NotWritten
            }
            Attempted::Retrying { in_flight: in_flight @ 2.., until } => {
                Attempted::Retrying { in_flight: in_flight - 1, until }
            }
            _ => Attempted::InDoubt,
        };
    }

    /// For when whoever made the attempts in flight is gone.
    pub fn abandon(&mut self) {
        if self.state != Attempted::NotWritten {
            self.state = Attempted::InDoubt;
        }
    }
}

impl Verdicts {
    pub fn kept(&self, count: u32) -> u32 {
        if self.treatment == Treatment::Drop { count - self.duplicates.len() as u32 } else { count }
    }

    pub fn is_duplicate(&self, index: u32) -> bool {
        self.duplicates.binary_search_by_key(&index, |&(index, _)| index).is_ok()
    }

    pub fn indexes(&self) -> impl Iterator<Item = u32> {
        self.duplicates.iter().map(|&(index, _)| index)
    }

    /// Where the client had the record that the broker got at `index`.
    pub fn client_index(&self, index: i32) -> i32 {
        if self.treatment != Treatment::Drop {
            return index;
        }
        self.indexes().fold(index, |index, dropped| index.saturating_add((dropped as i32 <= index).into()))
    }
}
