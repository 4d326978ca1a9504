//! Notices that a log has lost replicated records, as it does in an unclean election. A window keeps no
//! offset for an identity, so it is then read from the log afresh.

use std::collections::BTreeMap;

use super::Warmer;
use super::following::Looked;
use crate::cluster::ClusterError;
use crate::cluster::log::access::Offsets;
use crate::cluster::log::offsets::Wanted;
use crate::cluster::log::{At, LogError};
use crate::dedup::trail::{Track, Trail};
use crate::dedup::{StoreError, Trails, Window};

impl Warmer {
    /// Leaves in `all` the windows that go on. `is_fresh` if their topics were described in this round.
    pub(super) async fn start_over_where_cut(
        &self,
        all: &mut Vec<Looked<'_>>,
        is_fresh: bool,
    ) -> Result<(), StoreError> {
        // A log that has grown again since still shows where the earlier leader's part of it ends.
        let elections: Vec<_> = all.iter().map(Looked::elections).collect();
        let wanted =
            all.iter().zip(&elections).map(|(looked, held)| (&*looked.topic, held.keys().copied().collect()));
        let wanted: Vec<Wanted> = wanted.collect();
        let epoch_ends =
            self.hasty_log.epoch_ends(&wanted, |at, partition| elections[at][&partition].0).await;
        let mut suspects = Vec::new();
        for ((looked, elections), found) in std::mem::take(all).into_iter().zip(elections).zip(epoch_ends) {
            let has_diverged = found.offsets.iter().any(|(partition, &end)| end < elections[partition].1);
            if has_diverged || looked.has_shrunk(&looked.look.leader_ends) {
                suspects.push((looked, has_diverged));
                continue;
            }
            // A broker that lacks the request will never answer it.
            let is_answered =
                matches!(found.error, None | Some(LogError::Cluster(ClusterError::Protocol { .. })));
            let is_open = |partition| elections.contains_key(&partition) && !is_answered;
            self.store.extend_trail(looked.window.id, &looked.epoch_ends(is_fresh, is_open));
            all.push(looked);
        }
        if suspects.is_empty() { Ok(()) } else { self.start_over(&self.confirm_cuts(&suspects).await).await }
    }

    /// A leader that does not know that it is deposed has a short log too, and so has a topic's successor.
    async fn confirm_cuts<'a>(&self, suspects: &[(Looked<'a>, bool)]) -> Vec<&'a Window> {
        let names: Vec<_> = suspects.iter().map(|(looked, _)| &*looked.window.topic).collect();
        let described = suspects.iter().zip(self.hasty_log.topics(&names).await.unwrap_or_default());
        let described = described.filter_map(|(suspect, topic)| {
            Some((suspect, topic.ok()?.if_same(suspect.0.window.topic_id).ok()?))
        });
        let (suspects, topics): (Vec<_>, Vec<_>) = described.unzip();
        let wanted: Vec<_> = topics.iter().map(|topic| topic.whole()).collect();
        let cut = suspects.into_iter().zip(self.hasty_log.list_offsets(&wanted, At::LeaderEnd).await);
        let cut =
            cut.filter(|((looked, has_diverged), ends)| *has_diverged || looked.has_shrunk(&ends.offsets));
        cut.map(|((looked, _), _)| looked.window).collect()
    }
}

impl Looked<'_> {
    fn has_shrunk(&self, leader_ends: &Offsets) -> bool {
        let known_end = |partition| self.trail.tracks.get(partition).map_or(0, Track::end);
        leader_ends.iter().any(|(partition, &end)| end < known_end(partition))
    }

    /// The partitions that have had an election, each with its earlier epoch and what was known of that.
    fn elections(&self) -> BTreeMap<i32, (i32, i64)> {
        let election = |(&partition, &epoch): (&i32, &i32)| {
            let earlier = self.trail.tracks.get(&partition)?.epoch_end?;
            (earlier.0 < epoch).then_some((partition, earlier))
        };
        self.leader_epochs.iter().filter_map(election).collect()
    }

    /// The trail is from before the look, so all of it was written by the leaders that answered, or by
    /// earlier ones. Where none answered, Metadata may still show that no other has been elected.
    fn epoch_ends(&self, is_fresh: bool, is_open: impl Fn(i32) -> bool) -> Trail {
        let mut noted = Trail::default();
        for (&partition, track) in self.trail.tracks.iter().filter(|&(&partition, _)| !is_open(partition)) {
            // Losing its leader takes a partition to the next epoch, in which nothing is written.
            let is_unled = |&epoch: &i32| {
                let is_same = self.topic.leader(partition).is_ok_and(|leader| leader.epoch == epoch);
                is_fresh && (is_same || self.topic.unled.get(&partition) == Some(&epoch.saturating_add(1)))
            };
            let earlier = track.epoch_end.map(|(epoch, _)| epoch).filter(is_unled);
            let epoch = self.leader_epochs.get(&partition).copied().or(earlier).filter(|&epoch| epoch >= 0);
            noted.track(partition).epoch_end = epoch.map(|epoch| (epoch, track.end()));
        }
        noted
    }
}
