//! With which `acks` a request's partitions go to the broker, and in what order if they must go again.

use std::time::Duration;

use super::Writes;
use super::write::{Part, SentKind, Stage, Write};
use crate::dedup::{InLedger, PartitionKey, Store, Time};
use crate::proxy::exchange::context::Context;
use crate::proxy::exchange::upstream::{Awaited, Few, Sending, Upstream};
use crate::rules::Rule;
use crate::wire::error_code::{
    NONE, NOT_ENOUGH_REPLICAS, NOT_ENOUGH_REPLICAS_AFTER_APPEND, OUT_OF_ORDER_SEQUENCE_NUMBER,
    REQUEST_TIMED_OUT,
};
use crate::wire::produce::ACKS_ALL;
use crate::wire::produce_response::Answer;

/// How long a write waits for replicas that its client did not ask for. It holds up those behind it,
/// which a stop must not find still queued.
const UNASKED_REPLICATION_WAIT_MS: i32 = 2000;
const SHORT_OF_REPLICAS_FOR: Duration = Duration::from_secs(2);

impl Writes {
    pub(super) async fn send_first(
        &mut self,
        write: &mut Write,
        parts: Few<usize>,
        context: &Context<impl Store>,
        upstream: &mut Upstream,
    ) {
        if parts.is_empty() {
            return;
        }
        let chosen = || parts.iter().map(|&at| &write.parts[at]);
        let (acks, hurried) = (write.request.acks, self.client.hurried);
        let may_become_twin =
            |part: &Part| part.rule().is_some_and(Rule::enforces) && !(hurried && acks == 0);
        let matters = |part: &Part| {
            part.attempt().is_some_and(|attempt| {
                may_become_twin(part) || (acks == 0 && matches!(attempt.ledger, InLedger::Renumbered(_)))
            })
        };
        // Whether an unadmitted batch was written can be known only from an answer.
        let unadmitted =
            |part: &Part| part.sent().is_some_and(|sent| matches!(sent.kind, SentKind::Unadmitted));
        let is_unanswered = |key| {
            let mut earlier = self.open.iter().flat_map(|write| &write.parts);
            earlier.any(|part| part.key == key && part.sent().is_some())
        };
        let may_overtake = || any_may_go_again(upstream) && chosen().any(|part| is_unanswered(part.key));
        let (is_upgraded, asked) = (chosen().any(matters), acks);
        let may_go_again = asked != ACKS_ALL && (is_upgraded || may_overtake());
        let acks = match asked {
            _ if is_upgraded => ACKS_ALL,
            0 if may_go_again || chosen().any(unadmitted) => 1,
            acks => acks,
        };
        if acks != 0 {
            return send(write, Sending { slot: write.slot, parts, acks, may_go_again }, upstream);
        }
        upstream.send_unanswered(frame_of(write, &parts, acks));
        for at in parts {
            self.conclude(write, at, Answer::success(-1), acks, context).await;
        }
    }

    /// Whether a part that was sent with `acks=all` in place of the client's must go again with `acks=1`.
    /// Below `min.insync.replicas` only `acks=all` is turned down.
    ///
    /// If the replicas are back in time for a later batch, that one goes again too. It is then in the
    /// log twice, but its key does not end on the earlier batch's record.
    pub(super) fn must_resend(&mut self, key: PartitionKey, error: i16, earlier: usize, now: Time) -> bool {
        if error == NOT_ENOUGH_REPLICAS {
            self.short_at = Some(now);
            return true;
        }
        let overtook = matches!(
            error,
            NONE | NOT_ENOUGH_REPLICAS_AFTER_APPEND | REQUEST_TIMED_OUT | OUT_OF_ORDER_SEQUENCE_NUMBER
        );
        let mut parts = self.open.iter().take(earlier).flat_map(|write| &write.parts);
        overtook
            && self.short_at.is_some()
            && parts.any(|part| part.key == key && matches!(part.stage, Stage::ToBeResent(_)))
    }

    /// Sends what was turned down again, in order, once all that followed it has been answered too.
    /// Returns whether nothing new may be sent yet.
    pub(super) fn holds_back_for_replicas(&mut self, now: Time, upstream: &mut Upstream) -> bool {
        if self.short_at.is_none() {
            return false;
        }
        let is_turned_down = |part: &Part| matches!(part.stage, Stage::ToBeResent(_));
        if any_may_go_again(upstream) {
            return self.goes_one_at_a_time(now, upstream)
                || self.open.iter().any(|write| write.parts.iter().any(is_turned_down));
        }
        for write in &mut self.open {
            let parts: Few<_> =
                (0..write.parts.len()).filter(|&at| is_turned_down(&write.parts[at])).collect();
            for &at in &parts {
                if let Stage::ToBeResent(sent) =
                    std::mem::replace(&mut write.parts[at].stage, Stage::Undecided(None))
                {
                    write.parts[at].stage = Stage::Sent(sent);
                }
            }
            if !parts.is_empty() {
                send(write, Sending { slot: write.slot, parts, acks: 1, may_go_again: false }, upstream);
            }
        }
        false
    }

    /// Writes without acknowledgements go unanswered at a stop, so none may follow one that could go again.
    pub(super) fn holds_back_for_the_stop(&self, upstream: &Upstream) -> bool {
        self.client.hurried && self.lack_acks() && any_may_go_again(upstream)
    }

    pub(super) fn goes_one_at_a_time(&self, now: Time, upstream: &Upstream) -> bool {
        self.short_at.is_some_and(|at| now < at + SHORT_OF_REPLICAS_FOR) && any_may_go_again(upstream)
    }
}

fn any_may_go_again(upstream: &Upstream) -> bool {
    upstream.awaited().any(|awaited| matches!(awaited, Awaited::Written(Sending { may_go_again: true, .. })))
}

fn send(write: &mut Write, sending: Sending, upstream: &mut Upstream) {
    let frame = frame_of(write, &sending.parts, sending.acks);
    for &at in sending.parts.iter().filter(|_| !sending.may_go_again) {
        if let Stage::Sent(sent) = &mut write.parts[at].stage {
            sent.rewritten = None;
        }
    }
    upstream.send(frame, write.header.correlation_id, Awaited::Written(sending));
}

fn frame_of(write: &Write, parts: &[usize], acks: i16) -> bytes::Bytes {
    let request = &write.request;
    let rewritten = |at: usize| write.parts[at].sent()?.rewritten.as_deref();
    if acks == request.acks
        && parts.len() == write.parts.len()
        && parts.iter().all(|&at| rewritten(at).is_none())
    {
        return request.frame.clone();
    }
    let chosen = parts.iter().map(|&at| {
        (&request.partitions[at], rewritten(at).unwrap_or(request.records(&request.partitions[at])))
    });
    let timeout_ms = match request.acks {
        0 => UNASKED_REPLICATION_WAIT_MS,
        1 if acks == ACKS_ALL => request.timeout_ms.min(UNASKED_REPLICATION_WAIT_MS),
        _ => request.timeout_ms,
    };
    request.rebuild(acks, timeout_ms, &chosen.collect::<Few<_>>())
}
