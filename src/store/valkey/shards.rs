//! How a window's identities are dealt to its shards, and put to the scripts.

use std::time::Duration;

use redis::FromRedisValue;

use super::Valkey;
use super::keys::Group;
use super::link::Fault;
use super::scripts::{CLAIM, LEARN, Script};
use super::session::View;
use crate::dedup::Time;
use crate::rules::Fingerprint;
use crate::store::format::date_bytes;
use crate::store::format::valkey::Sharded;

/// A script can pass fewer than 8,000 arguments to a command, and needs up to four for each fingerprint.
const IDENTITIES_A_CALL: usize = 1900;
const LISTED_BYTES: usize = 4 + Fingerprint::LEN;
/// How long a shard outlasts its newest entry if no replica sweeps it.
const OUTLASTS_WINDOW: Duration = Duration::from_secs(3600);
/// Replicas' clocks differ by a round trip. An entry dated further ahead is from another clock.
const CLOCKS_DIFFER_MAX: Duration = Duration::from_secs(2);

/// The calls that it takes, by shard and in order: each with the positions of its fingerprints.
pub fn deal(window: &Sharded, identities: impl Iterator<Item = Fingerprint>) -> Vec<(usize, Vec<u32>)> {
    let mut shards: Vec<_> = (0..usize::from(window.shards)).map(|shard| (shard, Vec::new())).collect();
    for (identity, position) in identities.zip(0..) {
        // The first four bytes choose the bucket.
        shards[usize::from(identity.as_bytes()[4] % window.shards)].1.push(position);
    }
    let calls = shards
        .iter()
        .flat_map(|(shard, all)| all.chunks(IDENTITIES_A_CALL).map(|some| (*shard, some.to_vec())));
    calls.collect()
}

pub fn list(positions: &[u32], identity: impl Fn(usize) -> Fingerprint) -> Vec<u8> {
    let mut list = Vec::with_capacity(positions.len() * LISTED_BYTES);
    for identity in positions.iter().map(|&position| identity(position as usize)) {
        list.extend_from_slice(&identity.as_bytes()[..4]);
        list.extend_from_slice(identity.as_bytes());
    }
    list
}

pub fn listed(list: &[u8]) -> impl Iterator<Item = Fingerprint> {
    let (listed, _) = list.as_chunks::<LISTED_BYTES>();
    listed.iter().map(|&[_, _, _, _, identity @ ..]| Fingerprint::from_bytes(identity))
}

impl Valkey {
    pub(super) fn groups_of(&self, window: &Sharded) -> impl Iterator<Item = Group> {
        let (id, shards) = (window.id, window.shards.into());
        (0..shards).map(move |shard| self.keys.shard_group(id, shard, shards))
    }

    pub(super) async fn on_shard<T: FromRedisValue>(
        &self,
        view: &View,
        script: &Script,
        (window, shard): (&Sharded, usize),
        arguments: &[&[u8]],
        now: Time,
    ) -> Result<T, Fault> {
        let group = self.keys.shard_group(window.id, shard, window.shards.into());
        // Settling and marking let others go on, and so never queue behind them.
        let _room = match [&*CLAIM, &*LEARN].iter().any(|&adding| std::ptr::eq(script, adding)) {
            false => None,
            true => Some(
                view.groups[group].room_for(arguments.iter().map(|argument| argument.len()).sum()).await?,
            ),
        };
        let terms = [
            window.oldest(now),
            now.max(self.clock.now()) + CLOCKS_DIFFER_MAX,
            now,
            Time(0) + window.rule.window + OUTLASTS_WINDOW,
        ];
        let terms = terms.map(date_bytes);
        let arguments = [&[terms.as_flattened()], arguments].concat();
        self.fenced(view, (script, group), &self.keys.shard(group, window.id), &arguments).await
    }
}
