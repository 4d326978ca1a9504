//! Takes a Produce request to the broker: admit, identify, decide, rewrite.
//!
//! The partitions that can be decided are sent at once, and the rest follow in further requests.
//! So nothing ever waits while holding a claim that it has not sent, and one key in two
//! partitions of a request simply waits for itself.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use futures_util::future::join_all;

use super::admission::{Access, Topic};
use super::inspect::{RECORDS_A_REQUEST_MAX, renumber};
use super::requests::Awaited;
use super::setbacks::Failure;
use super::transactions::transaction_name;
use super::write::{Part, Sent, SentKind, Stage, Write};
use super::{Exchange, ExchangeError, Turn};
use crate::dedup::{self, Contents, Doubts, Offer, Refusal, Step, Store, Time, TopicPartition, Unsure};
use crate::wire::batch::Numbering;
use crate::wire::error_code::{NOT_ENOUGH_REPLICAS, OUT_OF_ORDER_SEQUENCE_NUMBER, UNKNOWN_PRODUCER_ID};
use crate::wire::own_requests::{self, METADATA_WITH_IDS};
use crate::wire::produce::{ACKS_ALL, JOINS_TRANSACTION_FROM};
use crate::wire::produce_response::Answer;

/// An answer that is out of date on arrival is asked for again, but not for ever.
const QUESTIONS_MAX: u32 = 3;
/// How long a write without acknowledgements may hold up those behind it, which a stop must not
/// find still queued.
const REPLICATION_WAIT_WITHOUT_ACKS_MS: i32 = 2000;
/// Any other value would let clients take the error for retention, and carry on with a gap.
const LOG_START_THAT_FORCES_AN_ABORT: i64 = -2;

/// A part's index, and the client's access to its topic if that is of concern.
type Admitted = (usize, Option<Access>);

impl<S: Store> Exchange<S> {
    /// Works on the last turn. Returns whether all of its partitions are now decided.
    pub(super) async fn dispatch_write(&mut self, now: Time) -> Result<bool, ExchangeError> {
        let Some(Turn::Write(mut write)) = self.turns.pop_back() else { return Ok(false) };
        write.hurried = self.hurried;
        let passed = self.pass(&mut write, now).await;
        let dispatched = write.is_dispatched();
        if dispatched {
            self.shared.report.added_latency(write.instant.elapsed());
        }
        self.turns.push_back(Turn::Write(write));
        passed.map(|()| dispatched)
    }

    async fn pass(&mut self, write: &mut Write, now: Time) -> Result<(), ExchangeError> {
        if matches!(self.awaited.back(), Some(Awaited::FreshId)) {
            return Ok(());
        }
        let Some(admitted) = self.admit(write, now)? else { return Ok(()) };
        let (mut chosen, mut offered) = (Vec::new(), Vec::new());
        let mut records_left = RECORDS_A_REQUEST_MAX;
        for (at, access) in admitted {
            match self.prepare(write, at, access, &mut records_left, now).await {
                true => offered.push((at, access)),
                false if matches!(write.parts[at].stage, Stage::Sent(_)) => chosen.push(at),
                false => {}
            }
        }
        // Every step is carried out before an error is returned, so that each attempt is settled.
        let mut carried_out = Ok(());
        for ((at, _), (step, doubts)) in offered.iter().zip(self.decide_all(write, &offered, now).await) {
            let topic = write.parts[*at].topic.as_ref();
            for ((reason, records), topic) in doubts.0.into_iter().zip(topic.into_iter().cycle()) {
                topic.report.unsure(reason, records.into());
            }
            carried_out = carried_out.and(self.carry_out(write, *at, step, now).await);
            if matches!(write.parts[*at].stage, Stage::Sent(_)) {
                chosen.push(*at);
            }
        }
        carried_out?;
        write
            .parts
            .iter_mut()
            .flat_map(|part| &mut part.inspected)
            .for_each(|inspected| inspected.plain = None);
        if !chosen.is_empty() {
            chosen.sort_unstable();
            let acks = upstream_acks(write, &chosen);
            self.send_parts(write, chosen, acks, now).await;
        }
        if !write.is_dispatched() {
            let since = *write.waiting_since.get_or_insert(now);
            self.retry_soon(since, now);
            self.ask_for_fresh_id(write, now)?;
        }
        Ok(())
    }

    /// The undecided parts, each with the client's access to it. `None` while the broker is asked.
    fn admit(&mut self, write: &mut Write, now: Time) -> Result<Option<Vec<Admitted>>, ExchangeError> {
        let (history, request) = (self.shared.store.history(), &write.request);
        let (mut accesses, mut questions, mut stale) = (Vec::new(), Vec::new(), false);
        for (at, part) in write.parts.iter_mut().enumerate().filter(|(_, part)| part.is_undecided()) {
            let topic = (request.topic(&request.partitions[at]), request.version);
            let admitted = self.admission.admit(topic, write.number, (&history, &self.shared.report), now);
            part.topic = admitted.topic;
            accesses.push((at, admitted.access));
            questions.extend(admitted.ask);
            stale |= admitted.stale;
        }
        questions.dedup();
        if self.shared.metadata_version.load(Relaxed) < METADATA_WITH_IDS {
            (questions, stale) = (Vec::new(), false);
        }
        let hold = (stale && write.questions < QUESTIONS_MAX) || !self.logged_in;
        let asked =
            (hold || !questions.is_empty()) && self.ask_topics(questions, request.client_id(), now)?;
        let awaiting = self.awaited.iter().any(|awaited| matches!(awaited, Awaited::Topics { .. }));
        write.questions = if stale { write.questions + u32::from(asked && hold) } else { 0 };
        // A broker that is slow to answer would be as slow to write, so this wait has no deadline.
        let held = hold || (stale && awaiting && !asked);
        Ok((!held).then_some(accesses))
    }

    /// Returns whether the part is to be decided now. Otherwise its stage says what is next.
    async fn prepare(
        &mut self,
        write: &mut Write,
        at: usize,
        access: Option<Access>,
        records_left: &mut u32,
        now: Time,
    ) -> bool {
        let (may_wait, partition) = (write.may_wait(now), write.request.partitions[at].index);
        let part = &mut write.parts[at];
        match part.stage {
            Stage::Unseen => part.given_up_earlier = self.setbacks.arrived(part.key, part.numbering()),
            Stage::Waiting(Some((claim, Some(state)))) if may_wait => {
                let current = self.shared.store.claim_state(claim).await;
                if current.is_ok_and(|current| current == Some(state)) {
                    return false;
                }
            }
            _ => {}
        }
        let send = |part: &mut Part, kind| part.stage = Stage::Sent(Sent { kind, rewritten: None });
        let (Some(access), Some((header, bytes))) = (access, &part.batch) else {
            send(part, if access.is_some() { SentKind::Unadmitted } else { SentKind::Passed });
            return false;
        };
        let Some(topic) = part.topic.as_ref().filter(|_| !matches!(access, Access::Denied(_))) else {
            // Were the broker to accept it after all, an untranslated sequence could be swallowed,
            // and a tombstone whose answer is lost would be missed.
            let unresolved = access == Access::Unknown && part.numbering().producer_id < 0;
            if unresolved || part.topic.as_ref().is_some_and(|topic| topic.is_only_observed()) {
                send(part, SentKind::Unadmitted);
            } else if let Access::Denied(error) = access {
                self.setbacks.failed(part.key, part.numbering(), Failure::Refused);
                part.stage = Stage::Answered(Answer::failure(error, None));
            } else {
                self.turn_away(write, at, Answer::failure(NOT_ENOUGH_REPLICAS, None), Failure::Refused);
            }
            return false;
        };
        if topic.rule.is_none() && part.numbering().producer_id < 0 {
            send(part, SentKind::Passed);
            return false;
        }
        // A broker with no state for the producer would accept the gap, and librdkafka would then take
        // the refused batch for delivered.
        let would_overtake = topic.standing.dropping_since.is_none()
            && self.setbacks.follows_refusal(part.key, part.numbering());
        // A twin that justified a drop now would be put below its floor by the retry, ahead of this batch.
        let is_too_early = topic.rule.as_ref().is_some_and(|rule| rule.enforces())
            && self.setbacks.follows_failed_raise(part.key, part.numbering());
        if (would_overtake || is_too_early) && !part.given_up_earlier {
            self.refuse(write, at, Refusal::EarlierBatch);
            return false;
        }
        // A restart is when producers replay, so a half restored window would let most duplicates pass.
        if may_wait
            && topic.rule.as_ref().is_some_and(|rule| rule.enforces())
            && self.shared.store.is_recovering(&topic.name, now)
        {
            part.stage = Stage::Waiting(None);
            return false;
        }
        if part.inspected.as_ref().is_none_or(|inspected| !inspected.is_by(topic.rule.as_ref())) {
            // Whether a batch is read must not depend on its company, or its retry would not be recognised.
            if (*records_left + 1..=RECORDS_A_REQUEST_MAX).contains(&(header.count as u32)) {
                part.stage = Stage::Waiting(None);
                return false;
            }
            part.inspected = self.inspect(bytes, topic.rule.clone(), partition, records_left).await;
        }
        if part.inspected.is_none() {
            send(part, SentKind::Passed);
        }
        part.inspected.is_some()
    }

    async fn decide_all(&mut self, write: &Write, offered: &[Admitted], now: Time) -> Vec<(Step, Doubts)> {
        self.store_changed |= !offered.is_empty();
        let (store, request) = (&self.shared.store, &write.request);
        let client_id = String::from_utf8_lossy(request.client_id());
        let decide = async |(at, access): Admitted| {
            let part = &write.parts[at];
            let (topic, inspected) =
                part.topic.as_ref().zip(part.inspected.as_ref()).expect("the part is prepared");
            let offer = Offer {
                partition: &TopicPartition {
                    topic: topic.name.clone(),
                    partition: request.partitions[at].index,
                },
                proof: if let Some(Access::Writable(id)) = access { Some(id) } else { None },
                rule: inspected.rule.as_deref(),
                standing: topic.standing,
                client_id: &client_id,
                numbering: part.numbering(),
                transactional: part
                    .is_transactional()
                    .then(|| transaction_name(request.transactional_id().unwrap_or_default())),
                joins_by_writing: request.version >= JOINS_TRANSACTION_FROM,
                contents: &inspected.contents,
                gave_up_earlier: part.given_up_earlier,
                must_go: request.acks == 0 && !write.may_wait(now),
                fresh_id: write.fresh.for_batch(part.numbering()),
                lease: write.lease(),
            };
            let mut doubts = Doubts::default();
            (dedup::decide(store, &offer, &mut doubts, now).await, doubts)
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

    async fn carry_out(
        &mut self,
        write: &mut Write,
        at: usize,
        step: Step,
        now: Time,
    ) -> Result<(), ExchangeError> {
        let may_wait = write.may_wait(now);
        let part = &mut write.parts[at];
        let behind = |part: &Part| self.setbacks.behind(part.key, part.numbering(), part.given_up_earlier);
        let (Some((_, bytes)), Some(inspected)) = (&part.batch, &mut part.inspected) else { return Ok(()) };
        match step {
            Step::Go(attempt) if attempt.kept == 0 => part.stage = Stage::Dropped(attempt),
            Step::Go(attempt) => {
                let rewritten =
                    self.shared.rewrite(bytes, inspected, &attempt.verdicts, attempt.upstream).await;
                let failure = rewritten.as_ref().err().copied();
                part.stage = Stage::Sent(Sent {
                    kind: SentKind::Attempt(attempt),
                    rewritten: rewritten.unwrap_or_default(),
                });
                failure.map_or(Ok(()), |error| Err(ExchangeError::ClientFrame(error)))?;
            }
            Step::Pass(numbering) => {
                let rewritten = renumber(bytes, numbering).map_err(ExchangeError::ClientFrame)?;
                part.stage = Stage::Sent(Sent { kind: SentKind::Passed, rewritten });
            }
            Step::Acknowledged { base_offset } => part.stage = Stage::Answered(self.success(base_offset)),
            Step::Wait(_, claim) if may_wait => {
                let state = match claim {
                    Some(claim) => {
                        Some((claim, self.shared.store.claim_state(claim).await.unwrap_or_default()))
                    }
                    None => None,
                };
                part.stage = Stage::Waiting(state);
            }
            Step::Wait(reason, _) | Step::Refuse(reason) => self.refuse(write, at, reason),
            Step::Ahead if behind(part).refusal && !behind(part).given_up => {
                self.refuse(write, at, Refusal::EarlierBatch)
            }
            Step::Ahead => self.turn_away(
                write,
                at,
                Answer::failure(OUT_OF_ORDER_SEQUENCE_NUMBER, None),
                Failure::Broker,
            ),
            Step::Reject(error) => {
                let mut answer = Answer::failure(error, None);
                if error == UNKNOWN_PRODUCER_ID {
                    answer.log_start_offset = LOG_START_THAT_FORCES_AN_ABORT;
                    tracing::warn!(
                        producer_id = part.numbering().producer_id,
                        client_id = ?String::from_utf8_lossy(write.request.client_id()),
                        "a transactional producer's sequences are unknown, so it must abort and take a new epoch; kafkajs and aiokafka need a restart for that"
                    );
                }
                self.turn_away(write, at, answer, Failure::Broker);
            }
            // A departed client's batch may be older than what it has sent since, elsewhere.
            Step::NeedsFreshId if self.client_gone || !may_wait => {
                self.refuse(write, at, Refusal::NoProducerId)
            }
            Step::NeedsFreshId if behind(part).refusal && !behind(part).given_up => {
                self.refuse(write, at, Refusal::EarlierBatch)
            }
            Step::NeedsFreshId if behind(part).failure => return Err(ExchangeError::ResendInOrder),
            Step::NeedsFreshId => {
                let client = Some((part.numbering().producer_id, part.numbering().epoch));
                if write.fresh.client != client {
                    (write.fresh.client, write.fresh.issued) = (client, None);
                }
                part.stage = Stage::Waiting(None);
            }
        }
        Ok(())
    }

    /// Asks only once all earlier requests are answered: a producer that starts over must not
    /// overtake a batch that is yet to fail.
    fn ask_for_fresh_id(&mut self, write: &Write, now: Time) -> Result<(), ExchangeError> {
        let fresh = &write.fresh;
        let earlier_answered = self.turns.is_empty() && !write.upgraded_in_flight;
        if fresh.client.is_some() && fresh.issued.is_none() && earlier_answered && now >= fresh.ask_at {
            let frame = own_requests::ask_producer_id(write.request.client_id())
                .map_err(ExchangeError::ClientFrame)?;
            self.send(frame, Awaited::FreshId);
        }
        Ok(())
    }

    pub(super) fn refuse(&mut self, write: &mut Write, at: usize, reason: Refusal) {
        if let Some(topic) = write.parts[at].topic.as_ref().filter(|_| write.request.acks != 0) {
            topic.report.refused(reason);
        }
        let message = format!("kdedup asks for a retry: {}", reason.label());
        let failure = if reason == Refusal::EarlierBatch { Failure::HeldBack } else { Failure::Refused };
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
            if let Some((topic, (header, _))) = part.topic.as_ref().zip(part.batch.as_ref()) {
                topic.report.unsure(Unsure::Unverified, header.count as u64);
            }
            part.stage = Stage::Sent(Sent { kind: SentKind::Unadmitted, rewritten });
            return;
        }
        self.setbacks.failed(part.key, part.numbering(), failure);
        part.stage = Stage::Answered(answer);
    }

    pub(super) async fn send_parts(&mut self, write: &mut Write, parts: Vec<usize>, acks: i16, now: Time) {
        let request = &write.request;
        let rewritten = |at: usize| {
            if let Stage::Sent(sent) = &write.parts[at].stage { sent.rewritten.as_deref() } else { None }
        };
        let untouched = acks == request.acks
            && parts.len() == write.parts.len()
            && parts.iter().all(|&at| rewritten(at).is_none());
        let frame = if untouched {
            request.frame.clone()
        } else {
            let chosen = parts.iter().map(|&at| {
                (&request.partitions[at], rewritten(at).unwrap_or(request.records(&request.partitions[at])))
            });
            let timeout_ms =
                if request.acks == 0 { REPLICATION_WAIT_WITHOUT_ACKS_MS } else { request.timeout_ms };
            request.rebuild(acks, timeout_ms, &chosen.collect::<Vec<_>>())
        };
        write.upgraded_in_flight = acks != request.acks;
        if acks == 0 {
            self.to_broker.push_back(frame);
            for at in parts {
                self.conclude(write, at, Answer::success(-1), acks, now).await;
            }
            return;
        }
        for &at in parts.iter().filter(|_| acks == request.acks) {
            if let Stage::Sent(sent) = &mut write.parts[at].stage {
                sent.rewritten = None;
            }
        }
        self.send(frame, Awaited::Partitions { parts, acks });
    }

    /// Accounts for a batch that the broker has written although it was not admitted.
    pub(super) async fn written_unadmitted(&mut self, part: &mut Part, partition: i32, now: Time) {
        let Some(topic) = part.topic.as_deref().filter(|topic| topic.rule.is_some()) else { return };
        // The write has confirmed the topic's name.
        let topic = Arc::new(Topic { report: self.shared.report.topic(&topic.name), ..topic.clone() });
        part.topic = Some(topic.clone());
        if let Some((_, bytes)) = &part.batch {
            let mut records_left = RECORDS_A_REQUEST_MAX;
            part.inspected = self.inspect(bytes, topic.rule.clone(), partition, &mut records_left).await;
        }
        let unread = Contents::unread(1);
        let (contents, reason) = match &part.inspected {
            Some(inspected) => (&inspected.contents, Unsure::Unverified),
            None => (&unread, Unsure::Unreadable),
        };
        self.store_changed = true;
        topic.report.unsure(reason, contents.may_have_twins().into());
        dedup::pass_unclaimed(&self.shared.store, (&topic.name, partition), contents, true, now).await.ok();
    }
}

/// A twin that only a leader holds can vanish, so what may become one is sent with `acks=all`.
fn upstream_acks(write: &Write, chosen: &[usize]) -> i16 {
    let may_become_twin = !write.hurried || write.request.acks != 0;
    let matters = |part: &Part| match &part.stage {
        Stage::Sent(Sent { kind: SentKind::Attempt(attempt), .. }) => {
            (may_become_twin && part.is_enforced()) || (attempt.translated && write.request.acks == 0)
        }
        _ => false,
    };
    // Whether an unadmitted batch was written can be known only from an answer.
    let unadmitted = |part: &Part| matches!(part.stage, Stage::Sent(Sent { kind: SentKind::Unadmitted, .. }));
    match write.request.acks {
        _ if chosen.iter().any(|&at| matters(&write.parts[at])) => ACKS_ALL,
        0 if chosen.iter().any(|&at| unadmitted(&write.parts[at])) => 1,
        acks => acks,
    }
}
