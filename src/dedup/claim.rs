//! A claim: one attempt to write a batch, and its hold on that batch's identities and keys.

use std::sync::Arc;
use std::time::Duration;

use super::{Coverage, Position, Serial, Time, WindowId};
use crate::rules::Fingerprint;

/// A store turns down a call that comes later than this.
const LOOK_MAX: Duration = Duration::from_secs(30);

pub type ClaimId = u64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Claim {
    pub id: ClaimId,
    pub window: WindowId,
    pub partition: i32,
    /// The client's producer id and epoch.
    pub owner: Option<(i64, i16)>,
    pub transaction: InTransaction,
    /// The batch was written no earlier than this, and its identities are dated by it.
    pub made_at: Time,
    pub state: ClaimState,
    /// When the store hands the claim over to be looked up in the log and settled.
    pub expires_at: Time,
}

impl Claim {
    pub fn is_only_to_look(&self) -> bool {
        self.id == 0
    }

    /// For `Probe::Look`. No claim is opened under its id.
    pub fn to_look(window: WindowId, now: Time) -> Self {
        Self {
            id: 0,
            window,
            partition: 0,
            owner: None,
            transaction: InTransaction::No,
            made_at: now,
            state: ClaimState::InFlight,
            expires_at: now + LOOK_MAX,
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum InTransaction {
    #[default]
    No,
    /// The batch is transactional, but the proxy will not hear how its transaction ends.
    Unknown,
    Of(Serial),
}

impl InTransaction {
    pub fn serial(self) -> Option<Serial> {
        if let Self::Of(serial) = self { Some(serial) } else { None }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ClaimState {
    InFlight,
    InDoubt,
    /// Acknowledged, in a transaction that has not ended.
    Joined,
}

/// Which identities a claim comes to hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Probe {
    /// Those without a replicated twin.
    Strict,
    /// Those without a twin of any kind. So if a twin's write fails, its retry is not one more duplicate.
    Lenient,
    All,
    /// None, and the claim is not opened.
    Look,
}

#[derive(Debug, Default)]
pub struct Findings {
    /// Positions among the identities, ascending. One that has several twins is listed for each.
    pub twins: Vec<(u32, Twin)>,
    pub coverage: Coverage,
    /// How many identities there was no room to hold.
    pub unheld: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Twin {
    /// One that is not replicated may be in the log or not, and may yet vanish from it.
    Written {
        date: Time,
        replicated: bool,
    },
    /// An earlier identity of the same claim.
    SameBatch,
    Claimed(Claim),
}

/// An identity that a window had before it was learnt.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Known {
    pub position: u32,
    pub written: bool,
    pub replicated: bool,
    /// When the latest of the claims that hold it was made.
    pub claimed_at: Option<Time>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Settlement {
    /// The identities enter the window, and the claim ends. `end_offset` is the offset after the batch.
    Remember {
        replicated: bool,
        end_offset: Option<i64>,
    },
    /// All stays held until `finish`.
    Join {
        expires_at: Time,
        end_offset: Option<i64>,
    },
    Doubt {
        expires_at: Time,
    },
    /// The batch is not in the log, and the claim ends.
    Release,
    /// The batch is written, but at offsets that nobody knows. Another settlement follows.
    Unplaced,
    /// As a replicated `Remember`, for a batch whose records the log has shown. They may be older copies,
    /// so they take this date.
    Found {
        date: Time,
    },
}

impl Settlement {
    /// For a batch that may be in the log or not.
    pub const UNPROVEN: Self = Self::Remember { replicated: false, end_offset: None };

    /// Whether the floors of the keys of a claim in that state rise to this moment. Otherwise a floor
    /// could name a record that is not in the log as its key's last. One that was turned down set none.
    pub fn raises_floors(self, state: ClaimState) -> bool {
        match self {
            Self::Remember { replicated: false, .. } | Self::Unplaced => true,
            Self::Release => state != ClaimState::InFlight,
            _ => false,
        }
    }

    pub fn end_offset(self) -> Option<i64> {
        match self {
            Self::Remember { end_offset, .. } | Self::Join { end_offset, .. } => end_offset,
            _ => None,
        }
    }

    /// The claim's state and expiry from now on, if they change and it goes on.
    pub fn next(self) -> Option<(ClaimState, Time)> {
        match self {
            Self::Join { expires_at, .. } => Some((ClaimState::Joined, expires_at)),
            Self::Doubt { expires_at } => Some((ClaimState::InDoubt, expires_at)),
            _ => None,
        }
    }
}

/// A claim whose outcome never became known.
#[derive(Clone, Debug)]
pub struct Expired {
    pub claim: Claim,
    pub topic: Arc<str>,
    /// The write, if it happened, is at or after this position.
    pub look_from: Option<Position>,
    pub identities: Vec<Fingerprint>,
    pub keys: Vec<Fingerprint>,
    /// It was handed over before its lease was out, so it may come to hold more than these.
    pub may_grow: bool,
}
