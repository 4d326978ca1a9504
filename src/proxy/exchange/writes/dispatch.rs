//! Takes a Produce request to the broker: admit, identify, decide, rewrite.
//!
//! The partitions that can be decided are sent at once, and the rest follow in further requests.
//! So nothing ever waits while holding a claim that it has not sent, and one key in two
//! partitions of a request simply waits for itself.

use futures_util::future::join_all;

use super::Presence;
use super::Writes;
use super::inspect::{Budget, inspect, renumber, rewrite};
use super::write::{Sent, SentKind, Stage, WantedId, Write};
use crate::dedup::{
    self, Access, Doubts, Failure, FreshId, Offer, Patience, Refusal, Step, Stop, Store, TopicPartition,
    Unsure, transaction_name,
};
use crate::proxy::exchange::admission::{Admission, Admitted, Applicant, NO_TOPIC_ID, Need};
use crate::proxy::exchange::context::{Context, ExchangeError};
use crate::proxy::exchange::login::Login;
use crate::proxy::exchange::upstream::{Awaited, Few, Upstream};
use crate::rules::Rule;
use crate::wire::batch::Numbering;
use crate::wire::error_code::{NOT_ENOUGH_REPLICAS, UNKNOWN_PRODUCER_ID};
use crate::wire::own_requests;
use crate::wire::produce::JOINS_TRANSACTION_FROM;
use crate::wire::produce_response::Answer;

/// An answer that is out of date on arrival is asked for again, but not for ever.
const QUESTIONS_MAX: u32 = 3;
/// Any other value would let clients take the error for retention, and carry on with a gap.
const LOG_START_THAT_FORCES_AN_ABORT: i64 = -2;

impl Writes {
    /// Works on the last request. Returns whether the next may be taken up.
    pub async fn dispatch<S: Store>(
        &mut self,
        context: &mut Context<S>,
        login: &Login,
        admission: &mut Admission,
        upstream: &mut Upstream,
    ) -> Result<bool, ExchangeError> {
        if self.holds_back_for_replicas(context.now, upstream) || self.holds_back_for_the_stop(upstream) {
            return Ok(false);
        }
        let Some(mut write) = self.open.pop_back_if(|write| !write.is_dispatched()) else { return Ok(true) };
        let passed = self.pass(&mut write, context, (login, admission), upstream).await;
        let dispatched = write.is_dispatched();
        if dispatched {
            context.shared.report.added_latency(write.instant.elapsed());
        }
        self.open.push_back(write);
        passed.map(|()| dispatched && !self.goes_one_at_a_time(context.now, upstream))
    }

    async fn pass<S: Store>(
        &mut self,
        write: &mut Write,
        context: &mut Context<S>,
        (login, admission): (&Login, &mut Admission),
        upstream: &mut Upstream,
    ) -> Result<(), ExchangeError> {
        if matches!(upstream.awaited().next_back(), Some(Awaited::FreshId)) {
            return Ok(());
        }
        // Once more if a part has just turned out to need the broker's word.
        loop {
            let Some(admitted) = self.admit(write, context, (login, admission), upstream)? else {
                return Ok(());
            };
            let needing = |write: &Write| write.parts.iter().filter(|part| part.needs_access).count();
            let needed_before = needing(write);
            self.decide_and_send(write, admitted, (context, admission), upstream).await?;
            if write.is_dispatched() {
                return Ok(());
            }
            if needing(write) == needed_before || self.goes_one_at_a_time(context.now, upstream) {
                break;
            }
        }
        context.wake_soon(*write.waiting_since.get_or_insert(context.now));
        // Only once all earlier requests are answered: a producer that starts over must not overtake
        // a batch that is yet to fail.
        let is_due =
            write.fresh.as_ref().is_some_and(|fresh| fresh.issued.is_none() && context.now >= fresh.ask_at);
        let is_earlier = |awaited: &Awaited| !matches!(awaited, Awaited::Written(sent) if sent.slot == write.slot && sent.acks == write.request.acks);
        if is_due && self.open.is_empty() && !upstream.awaited().any(is_earlier) {
            let frame = own_requests::ask_producer_id(write.request.client_id())
                .map_err(ExchangeError::ClientFrame)?;
            upstream.ask(frame, Awaited::FreshId);
        }
        Ok(())
    }

    /// The undecided parts, each with its admission. `None` while the broker is asked: one that is slow
    /// to answer would be as slow to write, so this wait has no deadline.
    fn admit<S: Store>(
        &self,
        write: &mut Write,
        context: &Context<S>,
        (login, admission): (&Login, &mut Admission),
        upstream: &mut Upstream,
    ) -> Result<Option<Few<(usize, Admitted)>>, ExchangeError> {
        let (history, may_wait) = (context.history(), write.may_wait(self.client.hurried, context.now));
        let (mut parts, mut questions, mut must_ask) = (Few::new(), Vec::new(), false);
        // A Fetch ahead of it can delay the broker's answer at will.
        let is_held_up = upstream.awaited().any(|awaited| matches!(awaited, Awaited::Relayed { .. }));
        for at in 0..write.parts.len() {
            let part = &write.parts[at];
            let need = match part.needs_access {
                _ if !part.is_undecided() => continue,
                _ if write.questions >= QUESTIONS_MAX => Need::Hopeless,
                true => Need::Access,
                // It would go on with a ledger, which may be another client's.
                false if part.numbering().sequence > 0 || part.is_transactional() => Need::Writer,
                false if is_held_up => Need::Writer,
                false => Need::Producer,
            };
            let applicant =
                Applicant { topic: write.topic_of(at), request: (write.number, write.received_at), need };
            let (mut admitted, topic) = admission.admit(applicant, (&history, context), &mut questions);
            match &admitted {
                Admitted::Ask(reference) => {
                    questions.push(reference.clone());
                    must_ask = true;
                }
                Admitted::AwaitsOffsets if !may_wait => admitted = Admitted::Decide(Access::Unverified),
                _ => {}
            }
            write.parts[at].topic = topic;
            parts.push((at, admitted));
        }
        questions.dedup();
        let holds = must_ask || !login.is_shown();
        let asked = (holds || !questions.is_empty())
            && admission.ask(questions, write.request.client_id(), upstream, context.now)?;
        write.questions = if holds { write.questions + u32::from(asked) } else { 0 };
        Ok((!holds).then_some(parts))
    }

    async fn decide_and_send<S: Store>(
        &mut self,
        write: &mut Write,
        admitted: Few<(usize, Admitted)>,
        (context, admission): (&Context<S>, &mut Admission),
        upstream: &mut Upstream,
    ) -> Result<(), ExchangeError> {
        let (mut offered, mut budget) = (Few::new(), Budget::default());
        for (at, admitted) in &admitted {
            offered.extend(
                self.prepare(write, *at, admitted, &mut budget, context).await.map(|access| (*at, access)),
            );
        }
        // Every step is carried out before an error is returned, so that each attempt is settled.
        let mut carried_out = Ok(());
        for (&(at, _), (step, doubts)) in offered.iter().zip(self.decide_all(write, &offered, context).await)
        {
            if let Some(topic) = &write.parts[at].topic {
                doubts
                    .0
                    .into_iter()
                    .for_each(|(reason, records)| topic.report.unsure(reason, records.into()));
            }
            if matches!(&step, Step::Go(attempt) if !attempt.verdicts.duplicates.is_empty())
                && write.parts[at].rule().is_some_and(Rule::enforces)
            {
                admission.note_use(write.topic_of(at));
            }
            carried_out = carried_out.and(self.carry_out(write, at, step, context).await);
        }
        carried_out?;
        write
            .parts
            .iter_mut()
            .flat_map(|part| &mut part.inspected)
            .for_each(|inspected| inspected.plain = None);
        let chosen = admitted.into_iter().map(|(at, _)| at).filter(|&at| write.parts[at].sent().is_some());
        self.send_first(write, chosen.collect(), context, upstream).await;
        Ok(())
    }

    /// Returns the client's access if the part is to be decided now. Otherwise its stage says what is next.
    async fn prepare<S: Store>(
        &mut self,
        write: &mut Write,
        at: usize,
        admitted: &Admitted,
        budget: &mut Budget,
        context: &Context<S>,
    ) -> Option<Access> {
        let (may_wait, partition) =
            (write.may_wait(self.client.hurried, context.now), write.request.partitions[at].index);
        let part = &mut write.parts[at];
        if let Stage::Undecided(Some((claim, Some(state)))) = part.stage
            && may_wait
            && context.shared.store.claim_state(claim).await.is_ok_and(|current| current == Some(state))
        {
            return None;
        }
        let is_plain = part.numbering().producer_id < 0;
        let kind = match (admitted, &part.topic, &part.batch) {
            (Admitted::NoConcern, ..) => SentKind::Passed,
            (Admitted::Ask(_) | Admitted::AwaitsOffsets, ..) => return None,
            (_, _, None) => SentKind::Unadmitted,
            (Admitted::Denied(_), Some(topic), _) if topic.is_only_observed() => SentKind::Unadmitted,
            // Were the broker to accept it after all, it could take a sequence that is not renumbered
            // for an earlier batch's, and a floor whose answer is lost would be missed.
            (&Admitted::Denied(error), ..) => {
                self.failures.failed(part.key, part.numbering(), Failure::MustComeFirst);
                part.stage = Stage::Answered(Answer::failure(error, None));
                return None;
            }
            (Admitted::Decide(_), None, _) if is_plain => SentKind::Unadmitted,
            (Admitted::Decide(_), None, _) => {
                self.turn_away(write, at, Answer::failure(NOT_ENOUGH_REPLICAS, None), Failure::MustComeFirst);
                return None;
            }
            (Admitted::Decide(_), Some(topic), _) if topic.rule.is_none() && is_plain => SentKind::Passed,
            (&Admitted::Decide(access), Some(topic), Some((header, bytes))) => {
                // A restart is when producers replay, so a half restored window would let most duplicates pass.
                let enforces = topic.rule.as_deref().is_some_and(Rule::enforces);
                if may_wait && enforces && context.shared.store.is_recovering(&topic.name, context.now) {
                    return None;
                }
                let (rule, registry) = (topic.rule.as_ref(), &context.shared.registry);
                if part.inspected.as_ref().is_none_or(|inspected| !inspected.is_current(rule, registry)) {
                    if budget.postpones(header) {
                        return None;
                    }
                    part.inspected =
                        inspect(&context.shared, bytes, (topic.rule.clone(), partition), budget).await;
                }
                if part.inspected.is_some() {
                    return (!(may_wait && part.awaits_schema(context.now))).then_some(access);
                }
                SentKind::Passed
            }
        };
        part.stage = Stage::Sent(Sent::new(kind, None));
        None
    }

    async fn decide_all<S: Store>(
        &self,
        write: &Write,
        offered: &[(usize, Access)],
        context: &Context<S>,
    ) -> Vec<(Step, Doubts)> {
        let (request, may_wait) = (&write.request, write.may_wait(self.client.hurried, context.now));
        let client_id = String::from_utf8_lossy(request.client_id());
        let decide = async |(at, access): (usize, Access)| {
            let (part, numbering) = (&write.parts[at], write.parts[at].numbering());
            let (topic, inspected) =
                part.topic.as_ref().zip(part.inspected.as_ref()).expect("the part is prepared");
            let fresh =
                write.fresh.as_ref().filter(|fresh| fresh.client == (numbering.producer_id, numbering.epoch));
            let offer = Offer {
                partition: &TopicPartition {
                    topic: topic.name.clone(),
                    partition: request.partitions[at].index,
                },
                access,
                rule: inspected.rule.as_deref(),
                drop_history: topic.drop_history,
                client_id: &client_id,
                numbering,
                transactional: part
                    .is_transactional()
                    .then(|| transaction_name(request.transactional_id().unwrap_or_default())),
                joins_by_writing: request.version >= JOINS_TRANSACTION_FROM,
                contents: &inspected.contents,
                earlier: self.failures.before(part.key, numbering, part.arrival),
                patience: match request.acks {
                    0 if may_wait => Patience::Waits,
                    0 => Patience::MustGo,
                    _ => Patience::Retries,
                },
                fresh_id: match fresh.and_then(|fresh| fresh.issued) {
                    Some((id, epoch)) if fresh.is_some_and(|fresh| fresh.is_for_stopgap) => {
                        FreshId::IssuedForStopgap(id, epoch)
                    }
                    Some((id, epoch)) => FreshId::Issued(id, epoch),
                    None if may_wait && self.client.presence != Presence::Gone => FreshId::Unasked,
                    None => FreshId::Unavailable,
                },
                lease: write.lease(),
            };
            dedup::decide(context.store(), &offer, context.now).await
        };
        // Together, a shared store's round trips overlap. But two parts with one key could then keep
        // finding each other's claims, so those that have had to wait go one by one.
        if offered.len() > 1 && write.waiting_since.is_none() {
            let mut decisions = Vec::new();
            for &part in offered {
                decisions.push(decide(part));
            }
            return join_all(decisions).await;
        }
        let mut steps = Vec::with_capacity(offered.len());
        for &part in offered {
            steps.push(decide(part).await);
        }
        steps
    }

    async fn carry_out<S: Store>(
        &mut self,
        write: &mut Write,
        at: usize,
        step: Step,
        context: &Context<S>,
    ) -> Result<(), ExchangeError> {
        let attempt = match step {
            Step::Go(attempt) => attempt,
            Step::Stop(stop) => return self.stop(write, at, stop, context).await,
        };
        let part = &mut write.parts[at];
        let (Some((_, bytes)), Some(inspected), 1..) = (&part.batch, &mut part.inspected, attempt.kept)
        else {
            part.stage = Stage::Dropped(attempt);
            return Ok(());
        };
        let (store, TopicPartition { topic, partition }) = (&context.shared.store, &attempt.partition);
        let is_watched = attempt
            .claimed
            .as_ref()
            .is_some_and(|claimed| claimed.is_first && claimed.topic_id == NO_TOPIC_ID);
        let log_end = is_watched.then(|| store.log_end(topic, *partition)).flatten();
        let rewritten = rewrite(&context.shared, bytes, inspected, &attempt.verdicts, attempt.upstream).await;
        let outcome = rewritten.as_ref().map(drop).map_err(|error| ExchangeError::ClientFrame(*error));
        part.stage =
            Stage::Sent(Sent::new(SentKind::Attempt { attempt, log_end }, rewritten.unwrap_or_default()));
        outcome
    }

    async fn stop<S: Store>(
        &mut self,
        write: &mut Write,
        at: usize,
        stop: Stop,
        context: &Context<S>,
    ) -> Result<(), ExchangeError> {
        let may_wait = write.may_wait(self.client.hurried, context.now);
        let (part, numbering) = (&write.parts[at], write.parts[at].numbering());
        write.parts[at].stage = match stop {
            Stop::Pass(numbering) => {
                let bytes = part.batch.as_ref().map_or(&[][..], |(_, bytes)| bytes);
                Stage::Sent(Sent::new(
                    SentKind::Passed,
                    renumber(bytes, numbering).map_err(ExchangeError::ClientFrame)?,
                ))
            }
            Stop::Acknowledged(Some(base_offset)) => Stage::Answered(Answer::success(base_offset)),
            Stop::Acknowledged(None) => Stage::Answered(self.without_offsets(write, at, None, context)),
            Stop::Wait(_, None) if may_wait => Stage::Undecided(None),
            Stop::Wait(_, Some(claim)) if may_wait => Stage::Undecided(Some((
                claim,
                context.shared.store.claim_state(claim).await.unwrap_or_default(),
            ))),
            Stop::Wait(reason, _) | Stop::Refuse(reason) => {
                self.refuse(write, at, reason);
                return Ok(());
            }
            Stop::Reject(error) => {
                let (mut answer, mut failure) = (Answer::failure(error, None), Failure::Error);
                if error == UNKNOWN_PRODUCER_ID {
                    failure = Failure::Aborts;
                    answer.log_start_offset = LOG_START_THAT_FORCES_AN_ABORT;
                    tracing::warn!(
                        producer_id = numbering.producer_id,
                        client_id = ?String::from_utf8_lossy(write.request.client_id()),
                        "a transactional producer's sequences are unknown, so it must abort and take a new epoch; kafkajs and aiokafka need a restart for that"
                    );
                }
                self.turn_away(write, at, answer, failure);
                return Ok(());
            }
            Stop::NeedsAccess => {
                write.parts[at].needs_access = true;
                Stage::Undecided(None)
            }
            Stop::NeedsFreshId | Stop::NeedsFreshIdForStopgap => {
                let is_for_stopgap = stop == Stop::NeedsFreshIdForStopgap;
                let client = (numbering.producer_id, numbering.epoch);
                write.fresh.take_if(|fresh| (fresh.client, fresh.is_for_stopgap) != (client, is_for_stopgap));
                write.fresh.get_or_insert(WantedId {
                    client,
                    is_for_stopgap,
                    issued: None,
                    ask_at: context.now,
                });
                Stage::Undecided(None)
            }
            Stop::ResendInOrder => return Err(ExchangeError::ResendInOrder),
        };
        Ok(())
    }

    pub(super) fn refuse(&mut self, write: &mut Write, at: usize, reason: Refusal) {
        if let Some(topic) = write.parts[at].topic.as_ref().filter(|_| write.request.acks != 0) {
            topic.report.refused(reason);
        }
        let message = format!("kdedup asks for a retry: {}", <&str>::from(reason));
        let failure =
            if reason == Refusal::EarlierBatch { Failure::HeldBack } else { Failure::MustComeFirst };
        self.turn_away(write, at, Answer::failure(NOT_ENOUGH_REPLICAS, Some(&message)), failure);
    }

    /// Without acknowledgements there is no retry, so the batch goes, under no producer's name.
    fn turn_away(&mut self, write: &mut Write, at: usize, answer: Answer, failure: Failure) {
        let part = &mut write.parts[at];
        let can_go = write.request.acks == 0 && part.is_undecided() && !part.is_transactional();
        if let Some(Ok(rewritten)) =
            part.batch.as_ref().filter(|_| can_go).map(|(_, bytes)| renumber(bytes, Numbering::NONE))
        {
            // Counted now, as the broker's answer may never come.
            part.topic.as_ref().inspect(|topic| topic.report.unsure(Unsure::Unverified, part.count().into()));
            part.stage = Stage::Sent(Sent::new(SentKind::Unadmitted, rewritten));
            return;
        }
        self.failures.failed(part.key, part.numbering(), failure);
        part.stage = Stage::Answered(answer);
    }
}
