//! What a window knows of one identity, for an operator who asks.

use super::floor::Below;
use super::{Claim, ClaimState, Probe, Store, StoreError, Time, Twin, Window};
use crate::rules::{Action, Fingerprint, Match};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case", const_into_str)]
pub enum Standing {
    /// A copy is a duplicate.
    Written,
    /// A copy passes, so that its key does not stay on an older record.
    BelowFloor,
    /// It may be in the log or not, so a copy passes.
    Unconfirmed,
    OpenTransaction,
    InFlight,
    InDoubt,
    /// Only a key's last record counts, and another has followed it.
    Superseded,
    Forgotten,
    Absent,
}

impl Standing {
    pub fn is_in_window(self) -> bool {
        self <= Self::Unconfirmed
    }

    /// Takes in the floor of the key of an identity that is dated `date`.
    pub async fn above_floor(
        self,
        store: &impl Store,
        window: &Window,
        (key, identity): (Fingerprint, Fingerprint),
        (date, now): (Time, Time),
    ) -> Result<Self, StoreError> {
        if self != Self::Written {
            return Ok(self);
        }
        let (state, rule) =
            (store.key_states(window.id, &[(key, identity)], now).await?.remove(0), &window.rule);
        let checked = state.check_order(identity, date).and_then(|()| match rule.action {
            Action::Observe => Ok(()),
            _ if date < window.floor => Err(Below::Unplaced),
            action => state.check_dates(identity, date, action == Action::Drop),
        });
        Ok(match checked {
            Ok(()) => Self::Written,
            Err(Below::Record) if rule.matching == Match::Latest || rule.identity.is_key() => {
                Self::Superseded
            }
            Err(_) => Self::BelowFloor,
        })
    }
}

/// How each identity stands, floors aside, and since when. Nothing is held or changed.
pub async fn standings(
    store: &impl Store,
    window: &Window,
    identities: &[Fingerprint],
    now: Time,
) -> Result<Vec<(Standing, Option<Time>)>, StoreError> {
    let asker = Claim::to_look(window.id, now);
    let forgotten = |&identity| match window.forgotten_ids.at(identity) {
        Some(at) => (Standing::Forgotten, Some(at)),
        None => (Standing::Absent, None),
    };
    let mut standings: Vec<_> = identities.iter().map(forgotten).collect();
    for (position, twin) in store.claim(&asker, identities, Probe::Look, now).await?.twins {
        let (standing, date) = match twin {
            Twin::Written { date, replicated } if replicated || !window.rule.enforces() => {
                (Standing::Written, date)
            }
            Twin::Written { date, .. } => (Standing::Unconfirmed, date),
            Twin::Claimed(Claim { state: ClaimState::Joined, made_at, .. }) => {
                (Standing::OpenTransaction, made_at)
            }
            Twin::Claimed(Claim { state: ClaimState::InFlight, made_at, .. }) => {
                (Standing::InFlight, made_at)
            }
            Twin::Claimed(Claim { state: ClaimState::InDoubt, made_at, .. }) => (Standing::InDoubt, made_at),
            Twin::SameBatch => continue,
        };
        let (best, forgotten_at) =
            (&mut standings[position as usize], window.forgotten_ids.at(identities[position as usize]));
        if forgotten_at < Some(date) && (standing, best.1) < (best.0, Some(date)) {
            *best = (standing, Some(date));
        }
    }
    Ok(standings)
}
