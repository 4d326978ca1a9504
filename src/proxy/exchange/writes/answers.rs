//! Takes the broker's answers back to the client: settle, merge with local answers, and reply.

use std::collections::HashMap;
use std::sync::Arc;

use bytes::Bytes;

use super::inspect::{Budget, inspect};
use super::tally::Tally;
use super::write::{Heard, Part, Sent, SentKind, Stage, Write};
use super::{Presence, Writes};
use crate::dedup::{self, Attempt, Contents, Durability, Failure, Outcome, Refusal, Store, Unsure};
use crate::proxy::exchange::admission::{Admission, Topic};
use crate::proxy::exchange::context::{Context, ExchangeError};
use crate::proxy::exchange::replies::{Replies, Reply};
use crate::proxy::exchange::upstream::Sending;
use crate::rules::{Offsets, Rule};
use crate::wire::WireError;
use crate::wire::error_code::{
    NONE, NOT_ENOUGH_REPLICAS, NOT_ENOUGH_REPLICAS_AFTER_APPEND, REQUEST_TIMED_OUT, means_nothing_written,
};
use crate::wire::produce::ACKS_ALL;
use crate::wire::produce_response::{Answer, ProduceResponse};

/// Clients add a record's index to the base. Most would turn -1 into true-looking offsets.
const NO_BASE_OFFSET: i64 = -(1 << 62);

impl Writes {
    pub async fn answered<S: Store>(
        &mut self,
        context: &Context<S>,
        admission: &mut Admission,
        sending: &Sending,
        frame: Bytes,
    ) -> Result<(), ExchangeError> {
        let found = self.open.iter().position(|write| write.slot == sending.slot);
        let Some((index, mut write)) = found.and_then(|index| Some((index, self.open.remove(index)?))) else {
            return Err(ExchangeError::BrokerFrame(WireError::Invalid("it comes out of turn")));
        };
        let taken = self.answer_parts((index, &mut write), (context, admission), sending, &frame).await;
        self.open.insert(index, write);
        taken.map_err(ExchangeError::BrokerFrame)
    }

    async fn answer_parts<S: Store>(
        &mut self,
        (index, write): (usize, &mut Write),
        (context, admission): (&Context<S>, &mut Admission),
        &Sending { ref parts, acks, may_go_again, .. }: &Sending,
        frame: &Bytes,
    ) -> Result<(), WireError> {
        let response = ProduceResponse::parse(frame, write.request.version)?;
        write.heard.throttle_ms = write.heard.throttle_ms.max(response.throttle_ms);
        if !response.tags.is_empty() {
            write.heard.tags = response.tags.to_vec();
        }
        let mut unchanged = parts.len() == write.parts.len();
        for (&at, answer) in parts.iter().zip(in_order_of(write, parts, response)?) {
            admission.note_answer(write.topic_of(at), answer.error, context.now);
            let part = &mut write.parts[at];
            if !(may_go_again && self.must_resend(part.key, answer.error, index, context.now)) {
                unchanged &= self.conclude(write, at, answer, acks, context).await;
            } else if let Stage::Sent(sent) = std::mem::replace(&mut part.stage, Stage::Undecided(None)) {
                if let Some((topic, inspected)) = part.topic.as_ref().zip(part.inspected.as_ref())
                    && answer.error != NOT_ENOUGH_REPLICAS
                {
                    // It has overtaken a batch, so it is written twice. If the connection breaks now, its
                    // retry must not be dropped.
                    let kept =
                        if let SentKind::Attempt { attempt, .. } = &sent.kind { attempt.kept } else { 0 };
                    topic.report.unsure(Unsure::UnderReplicated, kept.into());
                    let partition = (&*topic.name, None, write.request.partitions[at].index);
                    dedup::pass_unclaimed(context.store(), partition, &inspected.contents, true, context.now)
                        .await
                        .ok();
                }
                part.stage =
                    Stage::ToBeResent(Sent { sent_before: answer.error != NOT_ENOUGH_REPLICAS, ..sent });
                unchanged = false;
            }
        }
        write.heard.verbatim = unchanged.then(|| frame.clone());
        Ok(())
    }

    /// Settles a part that was sent with `acks`. Returns whether the client gets the answer as it is.
    pub(super) async fn conclude<S: Store>(
        &mut self,
        write: &mut Write,
        at: usize,
        mut answer: Answer,
        acks: i16,
        context: &Context<S>,
    ) -> bool {
        let Stage::Sent(Sent { kind, sent_before, .. }) =
            std::mem::replace(&mut write.parts[at].stage, Stage::Undecided(None))
        else {
            unreachable!("only what is sent is answered");
        };
        let leader_has_it = acks == ACKS_ALL
            && write.request.acks != ACKS_ALL
            && (answer.error == NOT_ENOUGH_REPLICAS_AFTER_APPEND
                || (answer.error == REQUEST_TIMED_OUT
                    && (write.request.acks == 0 || answer.base_offset >= 0)));
        let as_received = (answer.error, answer.base_offset);
        match leader_has_it {
            // Kafka gives the offset with these errors too.
            true if answer.base_offset >= 0 => answer.error = NONE,
            true => answer = self.without_offsets(write, at, None, context),
            false => {}
        }
        let (enforced, mut failure) = (write.parts[at].rule().is_some_and(Rule::enforces), Failure::Error);
        match kind {
            SentKind::Attempt { attempt, log_end } => {
                let base_offset = Some(as_received.1).filter(|&base| base >= 0 && as_received.0 == NONE);
                if base_offset.zip(log_end).is_some_and(|(base, end)| base < end) {
                    context.shared.topics.offsets_went_back(&attempt.partition.topic);
                }
                let durability = match acks == ACKS_ALL && !leader_has_it {
                    true => Durability::Replicated,
                    false if enforced => Durability::LeaderOnly,
                    false => Durability::Unasked,
                };
                let outcome = match answer.error {
                    NONE => Outcome::Written { base_offset, durability },
                    error if means_nothing_written(error) && !sent_before => Outcome::TurnedDown,
                    _ => Outcome::InDoubt,
                };
                if enforced && attempt.claimed.as_ref().is_none_or(|claimed| !claimed.raising.is_empty()) {
                    failure = Failure::MustComeFirst;
                }
                answer = self.settle(write, at, (&attempt, outcome), answer, context).await;
            }
            SentKind::Unadmitted if answer.error == NONE => {
                written_unadmitted(&mut write.parts[at], write.request.partitions[at].index, context).await;
                Tally::count(Tally::of(write, at, Arc::default()), &context.shared).await;
            }
            SentKind::Unadmitted | SentKind::Passed => {}
        }
        let part = &mut write.parts[at];
        if answer.error != NONE {
            self.failures.failed(part.key, part.numbering(), failure);
        }
        let unchanged = as_received == (answer.error, answer.base_offset) && answer.record_errors.is_empty();
        part.stage = Stage::Answered(answer);
        unchanged
    }

    async fn settle<S: Store>(
        &mut self,
        write: &Write,
        at: usize,
        (attempt, outcome): (&Attempt, Outcome),
        mut answer: Answer,
        context: &Context<S>,
    ) -> Answer {
        let (part, tally) = (&write.parts[at], Tally::of(write, at, attempt.verdicts.clone()));
        dedup::note_own(context.store(), (attempt, part.rule()), outcome, context.now);
        match (part.settle(context, attempt, outcome).await, outcome) {
            (Ok(settled), Outcome::Written { base_offset, durability }) => {
                if let Some(topic) = part.topic.as_ref().filter(|_| settled.unremembered) {
                    let reason = if durability == Durability::LeaderOnly {
                        Unsure::UnderReplicated
                    } else {
                        Unsure::InDoubt
                    };
                    topic.report.unsure(reason, attempt.kept.into());
                }
                for covered in settled.covered {
                    Tally::count(self.uncounted.take(Some(covered)), &context.shared).await;
                }
                self.uncounted.take(attempt.ledger.decision());
                Tally::count(tally.filter(|_| settled.first), &context.shared).await;
                if attempt.kept < part.count() {
                    let end = base_offset.map(|base| base.saturating_add(attempt.kept.into()));
                    answer.base_offset = self.without_offsets(write, at, end, context).base_offset;
                }
            }
            // The client must not go on from an acknowledgement that its ledger does not have.
            (Err(_), Outcome::Written { .. }) => {
                return Answer::failure(REQUEST_TIMED_OUT, Some("kdedup could not save the acknowledgement"));
            }
            (_, Outcome::InDoubt) => self.uncounted.keep(attempt, tally, &context.shared),
            (_, Outcome::TurnedDown) => {}
        }
        for (index, _) in &mut answer.record_errors {
            *index = attempt.verdicts.client_index(*index);
        }
        answer
    }

    /// A success for a batch whose records have no true offsets. `end` is the offset after those of
    /// them that were just written.
    pub(super) fn without_offsets<S: Store>(
        &self,
        write: &Write,
        at: usize,
        end: Option<i64>,
        context: &Context<S>,
    ) -> Answer {
        let (part, partition) = (&write.parts[at], write.request.partitions[at].index);
        if part.rule().is_none_or(|rule| rule.offsets == Offsets::Exact) {
            return Answer::success(if self.client.is_java { -1 } else { NO_BASE_OFFSET });
        }
        let end = end.or_else(|| context.shared.store.log_end(&part.topic.as_ref()?.name, partition));
        Answer::success((end.unwrap_or(0) - i64::from(part.count())).max(0))
    }

    /// Replies to the oldest requests, as far as they are answered.
    pub async fn reply<S: Store>(&mut self, context: &Context<S>, replies: &mut Replies) {
        while let Some(mut write) = self.open.pop_front_if(|write| write.is_answerable()) {
            for at in 0..write.parts.len() {
                self.answer_dropped(&mut write, at, context).await;
            }
            let Write { header, request, slot, parts, heard: Heard { throttle_ms, tags, verbatim }, .. } =
                write;
            let mut answers =
                request.partitions.iter().zip(parts).filter_map(|(data, part)| match part.stage {
                    Stage::Answered(answer) => Some((request.topic(data), data.index, answer)),
                    _ => None,
                });
            if request.acks == 0 {
                if answers.any(|(.., answer)| answer.error != NONE)
                    && self.client.presence == Presence::Connected
                {
                    self.client.presence = Presence::ToBeClosed;
                }
                replies.fill(slot, None);
                continue;
            }
            let merged = || {
                let response = ProduceResponse { answers: answers.collect(), throttle_ms, tags: &tags };
                response.encode(request.version, header.correlation_id)
            };
            replies.fill(slot, Some(Reply { api: Some(header.api), frame: verbatim.unwrap_or_else(merged) }));
        }
    }

    async fn answer_dropped<S: Store>(&mut self, write: &mut Write, at: usize, context: &Context<S>) {
        let Stage::Dropped(attempt) = &write.parts[at].stage else { return };
        let tally = Tally::of(write, at, attempt.verdicts.clone());
        match dedup::answer_dropped(context.store(), attempt, context.now).await {
            Ok(Some(first)) => {
                self.uncounted.take(attempt.ledger.decision());
                Tally::count(tally.filter(|_| first), &context.shared).await;
                write.parts[at].stage = Stage::Answered(self.without_offsets(write, at, None, context));
            }
            refused => {
                self.uncounted.keep(attempt, tally, &context.shared);
                self.refuse(write, at, if refused.is_ok() { Refusal::EarlierBatch } else { Refusal::Store });
            }
        }
    }
}

/// Accounts for a batch that the broker has written although it was not admitted.
async fn written_unadmitted(part: &mut Part, partition: i32, context: &Context<impl Store>) {
    let Some(topic) = part.topic.as_deref().filter(|topic| topic.rule.is_some()) else { return };
    // The write has confirmed the topic's name.
    let topic = Arc::new(Topic { report: context.shared.report.topic(&topic.name), ..topic.clone() });
    part.topic = Some(topic.clone());
    if let Some((_, bytes)) = &part.batch {
        part.inspected =
            inspect(&context.shared, bytes, (topic.rule.clone(), partition), &mut Budget::default()).await;
    }
    let unread = Contents::unread(1);
    let (contents, reason) = match &part.inspected {
        Some(inspected) => (&inspected.contents, Unsure::Unverified),
        None => (&unread, Unsure::Unreadable),
    };
    topic.report.unsure(reason, contents.may_have_twins().into());
    dedup::pass_unclaimed(context.store(), (&topic.name, None, partition), contents, true, context.now)
        .await
        .ok();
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
