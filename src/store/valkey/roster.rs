//! The replicas, and the rules that they agree on.
//!
//! A replica relays a topic that has never had a rule without asking the store. So rules change
//! only when every replica has been given the new ones, and so knows that they may change.

use std::collections::HashMap;

use super::catalog::Catalog;
use super::link::Fault;
use super::{ABSENCE_MAX, QUARANTINE};
use crate::dedup::Time;
use crate::rules::Rules;
use crate::store::format::valkey::{Replica, ReplicaId, digest};

#[derive(Clone, Debug, Default)]
pub struct Beats {
    current: HashMap<ReplicaId, Beat>,
    /// When each replica of format 1 was last heard from. It decides nothing, but may be forwarding.
    format_1: HashMap<ReplicaId, Time>,
}

/// A replica's latest heartbeat.
#[derive(Clone, Copy, Debug, Default)]
struct Beat {
    heard_at: Time,
    /// The one that it had passed then.
    barrier: u64,
    vouched_until: Time,
}

impl Beats {
    pub fn read(bytes: &[u8]) -> Self {
        let (words, _) = bytes.as_chunks();
        let beat = |&beat: &[[u8; 8]; 4]| {
            let [replica, at, barrier, vouched] = beat.map(u64::from_be_bytes);
            (replica, Beat { heard_at: Time(at), barrier, vouched_until: Time(vouched) })
        };
        Self { current: words.as_chunks().0.iter().map(beat).collect(), ..Self::default() }
    }

    pub fn with_format_1(self, bytes: &[u8]) -> Self {
        let beat =
            |&[replica, at, _]: &[[u8; 8]; 3]| (u64::from_be_bytes(replica), Time(u64::from_be_bytes(at)));
        Self { format_1: bytes.as_chunks().0.as_chunks().0.iter().map(beat).collect(), ..self }
    }

    /// Not one of format 1 that had stopped before the migration.
    pub fn may_have_passed_unseen(&self, replica: ReplicaId, catalog: &Catalog) -> bool {
        let stopped_before = |&heard_at: &Time| heard_at < catalog.head.ready_at - QUARANTINE;
        !self.format_1.get(&replica).is_some_and(stopped_before)
    }

    fn heard(&self, replica: ReplicaId) -> Time {
        self.current.get(&replica).map_or(Time(0), |beat| beat.heard_at)
    }

    /// Until when all replicas but one have vouched to pass nothing unseen.
    pub fn vouched_until(&self, catalog: &Catalog, but: ReplicaId) -> Time {
        let others = catalog.head.replicas.keys().filter(|&&id| id != but);
        others
            .map(|id| self.current.get(id).copied().unwrap_or_default().vouched_until)
            .min()
            .unwrap_or(Time(u64::MAX))
    }

    /// If not, its lease has run out, and it reads the catalog before it decides again.
    pub fn is_live(&self, replica: ReplicaId, now: Time) -> bool {
        now < self.heard(replica) + QUARANTINE
    }

    pub fn have_passed(&self, catalog: &Catalog, now: Time) -> bool {
        let passed = |id| self.current.get(id).is_some_and(|beat| beat.barrier == catalog.head.barrier);
        catalog.head.replicas.keys().all(|id| passed(id) || !self.is_live(*id, now))
    }
}

/// Turns down a replica whose rules no running one has. It may be an old one that came back.
pub fn admit(catalog: &Catalog, newcomer: &Replica, beats: &Beats, now: Time) -> Result<(), Fault> {
    let others = catalog
        .head
        .replicas
        .iter()
        .filter(|(id, other)| other.name != newcomer.name && beats.is_live(**id, now));
    let others: Vec<_> = others.map(|(_, other)| other).collect();
    let known = newcomer.wants == digest(catalog.head.history.rules())
        || others.iter().any(|other| other.wants == newcomer.wants);
    if known || others.is_empty() {
        return Ok(());
    }
    Err(Fault::unfit(format!(
        "these rules disagree with those of the running replicas ({}). Give all replicas the same rules. To \
         change them, reload every replica, or restart each with --change-rules",
        names(others.into_iter()),
    )))
}

/// Lists the replica, strikes off those that are gone, and puts its rules in force if all have them.
/// `back_at` is when it got the store back: the others get time to do so too.
pub fn attend(
    catalog: &mut Catalog,
    (id, name): (ReplicaId, &str),
    rules: &Rules,
    beats: &Beats,
    (now, back_at): (Time, Time),
) {
    let (own, ready_at) = (Replica { name: name.into(), wants: digest(rules) }, catalog.head.ready_at);
    let mut replicas = catalog.head.replicas.clone();
    replicas.retain(|&other, replica| {
        let heard =
            beats.format_1.get(&other).copied().unwrap_or(beats.heard(other)).max(ready_at - QUARANTINE);
        match replica.name == name {
            true => now < heard + QUARANTINE,
            false => now < (heard + ABSENCE_MAX).max(back_at + QUARANTINE),
        }
    });
    replicas.insert(id, own.clone());
    let agreed = replicas.values().all(|replica| replica.wants == own.wants);
    if replicas != catalog.head.replicas {
        catalog.head_mut().replicas = replicas;
    }
    if agreed && now >= ready_at && rules != catalog.head.history.rules() {
        catalog.put_in_force(rules.clone(), now);
    }
}

/// What keeps a change of rules from coming into force.
pub fn disagreement(catalog: &Catalog) -> Option<String> {
    let in_force = digest(catalog.head.history.rules());
    let (old, new): (Vec<_>, Vec<_>) =
        catalog.head.replicas.values().partition(|replica| replica.wants == in_force);
    (!new.is_empty()).then(|| {
        format!(
            "the replicas' rules disagree, so the old ones stay in force until all have the same. New rules: {}. \
             Old rules: {}",
            names(new.into_iter()),
            names(old.into_iter()),
        )
    })
}

fn names<'a>(replicas: impl Iterator<Item = &'a Replica>) -> String {
    let names: Vec<_> = replicas.map(|replica| replica.name.escape_debug().to_string()).collect();
    if names.is_empty() { "none".into() } else { names.join(", ") }
}
