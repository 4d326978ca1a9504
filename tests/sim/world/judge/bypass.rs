//! Records that bypass the proxy, and from when on it answers for them.

use kdedup::cluster::log::follow::ANSWERS_AWAITED_FOR;
use kdedup::dedup::Time;

use super::model::Event;
use super::{Judge, Moment, NOTICED_WITHIN, Sent};
use crate::kafka::Cluster;
use crate::kafka::frames::Record;
use crate::world::START;
use crate::world::client::habits::Delivery;

/// When the first round of the follower ended that began after the record was replicated, and the first that
/// began after all transactions before it had ended too. What those rounds did, the judge does not ask.
#[derive(Clone, Copy, Default)]
pub struct Bypass {
    read_at: Option<Time>,
    learnt_at: Option<Time>,
    /// When the last round began that had read all of its topic before it was written.
    written_after: Time,
}

impl Sent {
    /// If not, it must have raised its key's floor, if it raises one.
    pub(super) fn is_unread_at(&self, time: Time) -> bool {
        self.bypass.is_some_and(|bypass| bypass.read_at.is_none_or(|at| time <= at))
    }

    pub(super) fn follows_a_round_since(&self, time: Time) -> bool {
        self.bypass.is_some_and(|bypass| bypass.written_after > time)
    }

    /// The window may date it by the look before its write.
    pub(super) fn dated_from(&self) -> Time {
        self.bypass.map_or(self.first_sent.time, |bypass| bypass.written_after.max(START))
    }

    /// If it is a copy, the window can only tell once it has been read.
    pub(super) fn read_at(&self) -> Option<Time> {
        self.bypass?.read_at
    }

    /// If so, it must stop its copies.
    pub(super) fn is_learnt_at(&self, time: Time) -> bool {
        self.bypass.is_none_or(|bypass| bypass.learnt_at.is_some_and(|at| at < time))
    }
}

impl Judge {
    /// Comes just before the records are appended.
    pub fn bypassing(
        &mut self,
        run: usize,
        delivery: Delivery,
        events: &[Event],
        cluster: &Cluster,
        now: Time,
    ) -> Vec<Record> {
        let records = self.sending((usize::MAX, run), delivery, events);
        let written_after = self.topics[events[0].place.topic].read_whole_at;
        for record in &records {
            let (send, moment) =
                (&mut self.sends[record.send], Moment { time: now, position: cluster.entries.len() });
            (send.first_sent, send.last_sent, send.acknowledged) = (moment, now, Some(moment));
            (send.attempts, send.bypass) = (1, Some(Bypass { written_after, ..Bypass::default() }));
            send.delivered_at = (delivery != Delivery::Transactional).then_some(now);
        }
        records
    }

    pub fn bypass_ended(&mut self, sends: &[usize], commit: bool, now: Time) {
        for &send in sends {
            let send = &mut self.sends[send];
            *if commit { &mut send.delivered_at } else { &mut send.aborted_at } = Some(now);
        }
    }

    /// A round has ended. Each record comes with whether it was below the last stable offset at its start.
    pub fn followed(&mut self, records: &[(usize, bool)], now: Time) {
        for &(send, is_stable) in records {
            let is_plain = self.sends[send].delivery != Delivery::Transactional;
            if let Some(bypass) = &mut self.sends[send].bypass {
                bypass.read_at.get_or_insert(now);
                bypass.learnt_at = bypass.learnt_at.or((is_stable || is_plain).then_some(now));
            }
        }
    }

    /// The follower takes a record for another producer's unless the proxy has had its answer, and has shared that.
    pub(super) fn may_be_read_as_a_copy(&self, send: &Sent) -> bool {
        let (sent, answered) =
            (send.first_sent.time, send.acknowledged.map_or(send.settled_by(), |at| at.time));
        let was_killed = || self.kills.iter().any(|at| (sent..=answered + NOTICED_WITHIN).contains(at));
        let is_slow = answered + NOTICED_WITHIN >= sent + ANSWERS_AWAITED_FOR;
        send.bypass.is_some() || (self.follows && (is_slow || was_killed()))
    }
}
