//! Notices that a log has lost replicated records, as it does in an unclean election. A window keeps no
//! offset for an identity, so it is then read from the log afresh.

use std::collections::BTreeMap;

use super::following::Looked;
use super::{ENDS_MAX, Warmer};
use crate::cluster::ClusterError;
use crate::cluster::log::offsets::Wanted;
use crate::cluster::log::{At, LogError};
use crate::dedup::trail::{Track, Trail};
use crate::dedup::{StoreError, Trails};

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
        let epoch_ends = self.log.epoch_ends(&wanted, |at, partition| elections[at][&partition].0).await;
        for ((mut looked, elections), found) in std::mem::take(all).into_iter().zip(elections).zip(epoch_ends)
        {
            let has_diverged = found.offsets.iter().any(|(partition, &end)| end < elections[partition].1);
            if has_diverged || looked.has_shrunk() {
                let confirming = self.attempt(ENDS_MAX, self.confirm_cut(&mut looked, has_diverged));
                if confirming.await == Some(true) {
                    self.start_over(looked.window).await?;
                }
                continue;
            }
            let is_answered =
                matches!(found.error, None | Some(LogError::Cluster(ClusterError::Protocol { .. })));
            let is_open = |partition| elections.contains_key(&partition) && !is_answered;
            self.store.extend_trail(looked.window.id, &looked.epoch_ends(is_fresh, is_open));
            all.push(looked);
        }
        Ok(())
    }

    /// A leader that does not know that it is deposed has a short log too, and so has a topic's successor.
    async fn confirm_cut(&self, looked: &mut Looked<'_>, has_diverged: bool) -> Result<bool, LogError> {
        let topic = self.log.same_topic(&looked.window.topic, looked.window.topic_id).await?;
        let wanted = [(&*topic, looked.look.leader_ends.keys().copied().collect())];
        looked.look.leader_ends = self.log.list_offsets(&wanted, At::LeaderEnd).await.remove(0).offsets;
        Ok(has_diverged || looked.has_shrunk())
    }
}

impl Looked<'_> {
    fn has_shrunk(&self) -> bool {
        let known_end = |partition| self.trail.tracks.get(partition).map_or(0, Track::end);
        self.look.leader_ends.iter().any(|(partition, &end)| end < known_end(partition))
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
            let is_unled = |&epoch: &i32| {
                is_fresh && self.topic.leader(partition).map_or(true, |now| now.epoch == epoch)
            };
            let earlier = track.epoch_end.map(|(epoch, _)| epoch).filter(is_unled);
            let epoch = self.leader_epochs.get(&partition).copied().or(earlier).filter(|&epoch| epoch >= 0);
            noted.track(partition).epoch_end = epoch.map(|epoch| (epoch, track.end()));
        }
        noted
    }
}
