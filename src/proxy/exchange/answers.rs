//! Takes the broker's answers back to the client: settle, merge with local answers, reply in order.

use std::collections::HashMap;

use bytes::Bytes;

use super::setbacks::Failure;
use super::tally::Tally;
use super::write::{Sent, SentKind, Stage, Write};
use super::{Exchange, ExchangeError, Reply, Turn};
use crate::dedup::{self, Attempt, Durability, Outcome, Refusal, Store, Time, Unsure};
use crate::wire::WireError;
use crate::wire::error_code::{
    NONE, NOT_ENOUGH_REPLICAS, NOT_ENOUGH_REPLICAS_AFTER_APPEND, REQUEST_TIMED_OUT, means_nothing_written,
};
use crate::wire::produce::ACKS_ALL;
use crate::wire::produce_response::{Answer, ProduceResponse};

/// Clients add a record's index to the base. Most would turn -1 into true-looking offsets.
const NO_BASE_OFFSET: i64 = -(1 << 62);
const UNCOUNTED_MAX: usize = 16;

impl<S: Store> Exchange<S> {
    pub(super) async fn take_answers(
        &mut self,
        parts: &[usize],
        acks: i16,
        frame: Bytes,
        now: Time,
    ) -> Result<(), ExchangeError> {
        let Some(Turn::Write(mut write)) = self.turns.pop_front() else {
            return Err(ExchangeError::BrokerFrame(WireError::Invalid("it comes out of turn")));
        };
        let taken = self.answer_parts(&mut write, parts, acks, &frame, now).await;
        self.turns.push_front(Turn::Write(write));
        taken.map_err(ExchangeError::BrokerFrame)
    }

    async fn answer_parts(
        &mut self,
        write: &mut Write,
        parts: &[usize],
        acks: i16,
        frame: &Bytes,
        now: Time,
    ) -> Result<(), WireError> {
        let response = ProduceResponse::parse(frame, write.request.version)?;
        write.throttle_ms = write.throttle_ms.max(response.throttle_ms);
        if !response.tags.is_empty() {
            write.tags = response.tags.to_vec();
        }
        let upgraded = acks == ACKS_ALL && write.request.acks != ACKS_ALL;
        let (mut unchanged, mut again) = (parts.len() == write.parts.len(), Vec::new());
        for (&at, answer) in parts.iter().zip(in_order_of(write, parts, response)?) {
            // Below min.insync.replicas only acks=all is turned down, and the client did not ask for that.
            if upgraded && answer.error == NOT_ENOUGH_REPLICAS {
                again.push(at);
            } else {
                unchanged &= self.conclude(write, at, answer, acks, now).await;
            }
        }
        // An upgraded request may follow one that went with the client's own acks.
        write.upgraded_in_flight &= acks == write.request.acks;
        if !again.is_empty() {
            self.send_parts(write, again, 1, now).await;
        } else if unchanged {
            write.verbatim = Some(frame.clone());
        }
        Ok(())
    }

    /// Settles a part that was sent with `acks`. Returns whether the client gets the answer as it is.
    pub(super) async fn conclude(
        &mut self,
        write: &mut Write,
        at: usize,
        mut answer: Answer,
        acks: i16,
        now: Time,
    ) -> bool {
        let stage = std::mem::replace(&mut write.parts[at].stage, Stage::Unseen);
        let upgraded = acks == ACKS_ALL && write.request.acks != ACKS_ALL;
        let leader_has_it = upgraded
            && (answer.error == NOT_ENOUGH_REPLICAS_AFTER_APPEND
                || (answer.error == REQUEST_TIMED_OUT && write.request.acks == 0));
        let as_received = (answer.error, answer.base_offset);
        if leader_has_it {
            answer = self.success(-1);
        }
        let mut failure = Failure::Broker;
        match stage {
            Stage::Sent(Sent { kind: SentKind::Attempt(attempt), .. }) => {
                if attempt.claimed.as_ref().is_none_or(|claimed| !claimed.raising.is_empty()) {
                    failure = Failure::RaisesFloors;
                }
                let counts_only = !write.parts[at].is_enforced();
                let durability = match acks == ACKS_ALL && !leader_has_it {
                    true => Durability::Replicated,
                    false if counts_only => Durability::Unasked,
                    false => Durability::LeaderOnly,
                };
                answer = self.settle(write, at, &attempt, answer, durability, now).await;
            }
            Stage::Sent(Sent { kind: SentKind::Unadmitted, .. }) if answer.error == NONE => {
                let partition = write.request.partitions[at].index;
                self.written_unadmitted(&mut write.parts[at], partition, now).await;
                self.count(Tally::of(write, at, Default::default())).await;
            }
            _ => {}
        }
        let part = &mut write.parts[at];
        if answer.error != NONE {
            self.setbacks.failed(part.key, part.numbering(), failure);
        }
        let unchanged = as_received == (answer.error, answer.base_offset) && answer.record_errors.is_empty();
        part.stage = Stage::Answered(answer);
        unchanged
    }

    async fn settle(
        &mut self,
        write: &Write,
        at: usize,
        attempt: &Attempt,
        mut answer: Answer,
        durability: Durability,
        now: Time,
    ) -> Answer {
        let part = &write.parts[at];
        let outcome = match answer.error {
            NONE => Outcome::Written { base_offset: answer.base_offset, durability },
            error if means_nothing_written(error) => Outcome::TurnedDown,
            _ => Outcome::InDoubt,
        };
        (self.store_changed, self.claims_changed) = (true, true);
        let settled = part.settle(&self.shared.store, attempt, outcome, now).await;
        let tally = Tally::of(write, at, attempt.verdicts.clone());
        match settled {
            Ok(settled) if answer.error == NONE => {
                if let Some(topic) = part.topic.as_ref().filter(|_| settled.unremembered) {
                    let leader_only = durability == Durability::LeaderOnly;
                    let reason = if leader_only { Unsure::UnderReplicated } else { Unsure::InDoubt };
                    topic.report.unsure(reason, attempt.kept.into());
                }
                for covered in settled.covered {
                    let tally = self.take_uncounted(Some(covered));
                    self.count(tally).await;
                }
                self.take_uncounted(attempt.decision);
                self.count(tally.filter(|_| settled.first)).await;
            }
            // The client must not go on from an acknowledgement that its ledger does not have.
            Err(_) if answer.error == NONE => {
                return Answer::failure(REQUEST_TIMED_OUT, Some("kdedup could not save the acknowledgement"));
            }
            _ if outcome == Outcome::InDoubt => self.keep_uncounted(attempt, tally),
            _ => {}
        }
        let count = part.batch.as_ref().map_or(0, |(header, _)| header.count as u32);
        if answer.error == NONE && attempt.kept < count {
            answer = Answer { log_start_offset: answer.log_start_offset, ..self.success(-1) };
        }
        for (index, _) in &mut answer.record_errors {
            *index = attempt.verdicts.client_index(*index);
        }
        answer
    }

    /// A negative offset stands for none.
    pub(super) fn success(&self, base_offset: i64) -> Answer {
        // Java knows -1, and only -1, as "no offset".
        let none = if self.is_java { -1 } else { NO_BASE_OFFSET };
        Answer::success(if base_offset < 0 { none } else { base_offset })
    }

    /// Replies to the oldest requests, as far as they are answered.
    pub(super) async fn reply_in_turn(&mut self, now: Time) {
        let due = |turn: &mut Turn| matches!(turn, Turn::Write(write) if write.is_answerable());
        while let Some(Turn::Write(mut write)) = self.turns.pop_front_if(due) {
            for at in 0..write.parts.len() {
                self.answer_dropped(&mut write, at, now).await;
            }
            let Write { header, request, parts, throttle_ms, tags, verbatim, .. } = *write;
            let answers = request.partitions.iter().zip(parts).filter_map(|(data, part)| match part.stage {
                Stage::Answered(answer) => Some((request.topic(data), data.index, answer)),
                _ => None,
            });
            if request.acks == 0 {
                self.wants_client_closed |= answers.into_iter().any(|(.., answer)| answer.error != NONE);
                continue;
            }
            let merged = || {
                let response = ProduceResponse { answers: answers.collect(), throttle_ms, tags: &tags };
                response.encode(request.version, header.correlation_id)
            };
            self.to_client.push_back(Reply { api: Some(header.api), frame: verbatim.unwrap_or_else(merged) });
        }
    }

    async fn answer_dropped(&mut self, write: &mut Write, at: usize, now: Time) {
        let Stage::Dropped(attempt) = &write.parts[at].stage else { return };
        self.store_changed = true;
        let tally = Tally::of(write, at, attempt.verdicts.clone());
        match dedup::answer_dropped(&self.shared.store, attempt, now).await {
            Ok(Some(first)) => {
                self.take_uncounted(attempt.decision);
                self.count(tally.filter(|_| first)).await;
                write.parts[at].stage = Stage::Answered(self.success(-1));
            }
            refused => {
                self.keep_uncounted(attempt, tally);
                self.refuse(write, at, if refused.is_ok() { Refusal::EarlierBatch } else { Refusal::Store });
            }
        }
    }

    pub(super) async fn abandon(&mut self, write: &Write, now: Time) {
        for part in &write.parts {
            if let Stage::Sent(Sent { kind: SentKind::Attempt(attempt), .. }) = &part.stage {
                (self.store_changed, self.claims_changed) = (true, true);
                part.settle(&self.shared.store, attempt, Outcome::InDoubt, now).await.ok();
            }
        }
    }

    fn keep_uncounted(&mut self, attempt: &Attempt, tally: Option<Tally>) {
        self.take_uncounted(attempt.decision);
        let audited = self.shared.report.audit().is_some();
        self.uncounted.extend(attempt.decision.zip(tally.map(|tally| tally.detached(audited))));
        self.uncounted.drain(..self.uncounted.len().saturating_sub(UNCOUNTED_MAX));
    }

    fn take_uncounted(&mut self, decision: Option<u64>) -> Option<Tally> {
        let at = self.uncounted.iter().position(|(other, _)| Some(*other) == decision)?;
        self.uncounted.remove(at).map(|(_, tally)| tally)
    }

    async fn count(&self, tally: Option<Tally>) {
        if let Some(tally) = tally {
            tally.count(&self.shared).await;
        }
    }
}

/// Brokers answer in an order of their own.
fn in_order_of(
    write: &Write,
    parts: &[usize],
    response: ProduceResponse<'_>,
) -> Result<Vec<Answer>, WireError> {
    let request = &write.request;
    let names =
        parts.iter().map(|&at| (request.topic(&request.partitions[at]), request.partitions[at].index));
    if names.clone().eq(response.answers.iter().map(|&(topic, partition, _)| (topic, partition))) {
        return Ok(response.answers.into_iter().map(|(.., answer)| answer).collect());
    }
    let mut answers: HashMap<_, _> =
        response.answers.into_iter().map(|(topic, partition, answer)| ((topic, partition), answer)).collect();
    names.map(|name| answers.remove(&name).ok_or(WireError::Invalid("it leaves a partition out"))).collect()
}
