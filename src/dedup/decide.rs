//! Decides what becomes of one batch, and saves that before anything is sent.

use std::sync::Arc;
use std::time::Duration;

use super::ledger::Placement;
use super::producer::{RACES_MAX, contended};
use super::trust::{self, Course};
use super::twins::{Claimant, Delay, Latitude};
use super::{
    Claim, ClaimId, ClaimState, Claimed, Contents, Doubts, Ledger, Mode, ProducerState, Refusal, Serial,
    Settlement, Standing, Store, StoreError, Time, TopicId, TopicPartition, Treatment, Unsure, Verdicts,
    writing,
};
use crate::rules::{Action, Rule};
use crate::wire::batch::Numbering;
use crate::wire::error_code::OUT_OF_ORDER_SEQUENCE_NUMBER;

/// Brokers keep a producer for a day by default, and are seldom set to less than this.
const BACKDATED_FROM: Duration = Duration::from_secs(3600);

/// A batch, and all that its connection knows about it.
#[derive(Clone, Copy, Debug)]
pub struct Offer<'a> {
    pub partition: &'a TopicPartition,
    /// Set if the broker has just shown that the client may write the topic with this id.
    pub proof: Option<TopicId>,
    pub rule: Option<&'a Rule>,
    pub standing: Standing,
    pub client_id: &'a str,
    pub numbering: Numbering,
    /// For a transactional batch, a hash of the transactional id.
    pub transactional: Option<u64>,
    /// Whether the partition joins the transaction only by being written to.
    pub joins_by_writing: bool,
    pub contents: &'a Contents,
    /// The batch was held back for an earlier one, and the client has sent it again instead.
    pub gave_up_earlier: bool,
    /// The batch can neither wait longer nor be refused.
    pub must_go: bool,
    /// A producer id that nothing has been written under on this partition.
    pub fresh_id: Option<(i64, i16)>,
    /// How long the broker may take to answer.
    pub lease: Duration,
}

#[derive(Debug)]
pub enum Step {
    /// Send the records that the verdicts keep, then `settle`. If they keep none, call
    /// `answer_dropped` when the reply is due.
    Go(Attempt),
    /// Send the batch as it is, or with other numbering. It needs no settling.
    Pass(Numbering),
    /// A retry of an acknowledged batch. The offset is negative unless it is true.
    Acknowledged {
        base_offset: i64,
    },
    /// Offer it again later: once this claim has changed, if one is named.
    Wait(Refusal, Option<ClaimId>),
    Refuse(Refusal),
    /// It comes after a batch that the ledger has not seen.
    Ahead,
    Reject(i16),
    /// Offer it again with `fresh_id`, once the client's earlier batches are acknowledged.
    NeedsFreshId,
}

#[derive(Debug)]
pub struct Attempt {
    pub partition: TopicPartition,
    pub client: Numbering,
    pub upstream: Numbering,
    pub verdicts: Arc<Verdicts>,
    pub kept: u32,
    /// `None` if the batch goes without the window.
    pub claimed: Option<Claimed>,
    /// The decision in the producer's ledger.
    pub decision: Option<u64>,
    /// Whether the client's sequences depend on the ledger.
    pub translated: bool,
    /// Brokers expire a producer by its records' timestamps, unless it is in a transaction. So one
    /// that writes old records can be forgotten between any two batches.
    pub backdated: bool,
}

/// Adds to `doubts` only if the batch is to be sent.
pub async fn decide<S: Store>(store: &S, offer: &Offer<'_>, doubts: &mut Doubts, now: Time) -> Step {
    let mut decider = Decider { store, offer, doubts: Doubts::default(), claim: None, claimed: None, now };
    let decided = match offer.numbering.producer_id {
        ..0 => decider.plain().await,
        _ => decider.idempotent().await,
    };
    let step = match decided {
        Ok(step) => step,
        Err(_) => decider.without_store().await,
    };
    if matches!(step, Step::Go(_) | Step::Pass(_)) && offer.rule.is_some() {
        doubts.0.append(&mut decider.doubts.0);
    }
    step
}

struct Decider<'a, S> {
    store: &'a S,
    offer: &'a Offer<'a>,
    doubts: Doubts,
    /// The claim that this decision has begun to make, and what came of it.
    claim: Option<ClaimId>,
    claimed: Option<Claimed>,
    now: Time,
}

/// What the producer's state adds to a claim.
#[derive(Clone, Copy, Default)]
struct Context {
    serial: Option<Serial>,
    transaction_open: bool,
    holds_doubts: bool,
    /// The producer's sequences must reach the broker unshifted.
    followed: bool,
    /// The broker may take the batch for another, and acknowledge it without writing it.
    may_be_swallowed: bool,
}

impl<'a, S: Store> Decider<'a, S> {
    async fn plain(&mut self) -> Result<Step, StoreError> {
        Ok(match self.judge(Context::default()).await? {
            Ok(verdicts) => Step::Go(self.attempt(Arc::new(verdicts), self.offer.numbering)),
            Err(held_up) => held_up,
        })
    }

    async fn idempotent(&mut self) -> Result<Step, StoreError> {
        let (producer_id, partition) = (self.offer.numbering.producer_id, Some(self.offer.partition));
        for _ in 0..RACES_MAX {
            let mut state = self.store.load(producer_id, partition, self.now).await?;
            if state.unsaved && self.offer.standing.ever_dropped {
                return Ok(Step::Refuse(Refusal::Store));
            }
            let (step, changed) = self.consult(&mut state).await?;
            if !changed || self.store.save(producer_id, partition, state, self.now).await? {
                return Ok(step);
            }
            self.undo().await?;
        }
        Err(contended())
    }

    /// Returns the step, and whether `state` must be saved for it.
    async fn consult(&mut self, state: &mut ProducerState) -> Result<(Step, bool), StoreError> {
        let (offer, now) = (self.offer, self.now);
        let transaction =
            state.producer.transaction.as_ref().filter(|_| state.producer.epoch == offer.numbering.epoch);
        let mut context = Context {
            serial: offer.transactional.map(|_| transaction.map_or(0, |own| own.serial)),
            transaction_open: transaction.is_some_and(|own| own.is_open(now)),
            holds_doubts: now < state.producer.in_doubt_until,
            ..Context::default()
        };
        let began = match trust::course(state, offer) {
            Course::Continue => false,
            Course::Begin(ledger) => {
                state.ledgers.insert(ledger);
                state.producer.client_id.get_or_insert_with(|| offer.client_id.into());
                true
            }
            Course::Stop(step) => return Ok((self.stop(step).await?, false)),
        };
        let ledger = state.ledgers.get(offer.numbering.epoch).expect("the course leaves a ledger");
        context.followed = ledger.mode == Mode::Following;
        if context.followed && offer.rule.is_none() {
            return Ok((Step::Pass(offer.numbering), began));
        }
        ledger.topic_id = ledger.topic_id.or(offer.proof);
        let at = match self.place(ledger, &mut context) {
            Ok(Some(at)) => at,
            Ok(None) => match self.judge(context).await? {
                Ok(verdicts) => {
                    if ledger.inherited > 0 && !context.followed {
                        self.doubts.add(Unsure::UnknownProducer, verdicts.kept(offer.contents.count));
                    }
                    let at =
                        ledger.push(self.store.unique(), offer.contents, Arc::new(verdicts), context.serial);
                    return Ok((self.begin_attempt(state, at), true));
                }
                Err(held_up) => return Ok((held_up, false)),
            },
            Err(step) => return Ok((step, false)),
        };
        let decision = &ledger.decisions[at];
        let verdicts = decision.verdicts.as_ref().expect("only unacknowledged decisions are retried");
        if decision.kept == 0 && offer.proof.is_none() {
            return Ok((Step::Refuse(Refusal::Unverified), false));
        }
        let may_be_written = decision.attempts.open > 0 || decision.attempts.in_doubt;
        self.claim_again(context, verdicts, may_be_written, &decision.attempts.claims).await?;
        Ok((self.begin_attempt(state, at), true))
    }

    /// The index of the decision that the batch retries, or `None` if it is to be decided.
    fn place(&self, ledger: &mut Ledger, context: &mut Context) -> Result<Option<usize>, Step> {
        let offer = self.offer;
        let (sequence, part_id) = (offer.numbering.sequence, self.store.unique());
        let placement = ledger.place(sequence, offer.contents, context.serial, part_id, self.now);
        let earlier_failed = || ledger.decisions.iter().any(|earlier| earlier.has_failed(self.now));
        match placement {
            Placement::Retry(at) => Ok(Some(at)),
            Placement::Done(_) if context.followed => Err(Step::Pass(offer.numbering)),
            Placement::Done(at) => Err(repeat_acknowledgement(ledger, at, offer)),
            Placement::New if context.followed => {
                // It may be the retry of a batch that has since fallen below a floor.
                context.may_be_swallowed = ledger.inherited > 0 && offer.rule.is_some_and(Rule::enforces);
                Ok(None)
            }
            _ if context.followed => {
                context.may_be_swallowed = placement != Placement::Ahead;
                *ledger = trust::follow(offer, context.may_be_swallowed || ledger.inherited > 0);
                Ok(None)
            }
            Placement::New | Placement::Blocked if offer.gave_up_earlier && earlier_failed() => {
                *ledger = trust::start_over(offer)?;
                Ok(None)
            }
            Placement::Contradicts => {
                *ledger = trust::start_over(offer)?;
                Ok(None)
            }
            // It may have started from a stray copy of an old batch, or ahead of one that is yet to be retried.
            Placement::Ahead | Placement::Stale
                if ledger.has_just_started_over(offer.numbering.producer_id)
                    && (placement == Placement::Stale || !earlier_failed()) =>
            {
                *ledger = trust::start_over(offer)?;
                Ok(None)
            }
            Placement::New => Ok(None),
            Placement::Unsettled => Err(Step::Wait(Refusal::EarlierBatch, None)),
            Placement::Blocked => Err(Step::Refuse(Refusal::EarlierBatch)),
            Placement::Ahead => Err(Step::Ahead),
            Placement::Stale => Err(Step::Reject(OUT_OF_ORDER_SEQUENCE_NUMBER)),
        }
    }

    fn begin_attempt(&mut self, state: &mut ProducerState, at: usize) -> Step {
        let offer = self.offer;
        let ledger = state.ledgers.get(offer.numbering.epoch).expect("the decision is in this ledger");
        let decision = &mut ledger.decisions[at];
        if decision.kept > 0 {
            decision.attempts.begin(self.claim, self.now + offer.lease);
        } else if let Some(transaction) = &mut state.producer.transaction
            && offer.joins_by_writing
            && transaction.answered.as_ref().is_none_or(|(epoch, _)| *epoch != offer.numbering.epoch)
        {
            transaction.answered = Some((offer.numbering.epoch, offer.partition.clone()));
        }
        let verdicts = decision.verdicts.clone().expect("only unacknowledged decisions are attempted");
        let upstream = Numbering { sequence: decision.broker_sequence, ..ledger.upstream };
        let translated = ledger.mode != Mode::Following;
        Step::Go(Attempt { decision: Some(decision.id), translated, ..self.attempt(verdicts, upstream) })
    }

    fn attempt(&mut self, verdicts: Arc<Verdicts>, upstream: Numbering) -> Attempt {
        Attempt {
            partition: self.offer.partition.clone(),
            client: self.offer.numbering,
            upstream,
            kept: verdicts.kept(self.offer.contents.count),
            verdicts,
            claimed: self.claimed.take(),
            decision: None,
            translated: false,
            backdated: self.offer.transactional.is_none()
                && self.offer.contents.newest < self.now - BACKDATED_FROM,
        }
    }

    /// Finds the duplicates of a batch that is decided for the first time.
    async fn judge(&mut self, context: Context) -> Result<Result<Verdicts, Step>, StoreError> {
        let offer = self.offer;
        let mut verdicts = Verdicts { digests: offer.contents.digests.clone(), ..Verdicts::default() };
        let Some(mut claimant) = self.claimant(context).await? else { return Ok(Ok(verdicts)) };
        let rule = claimant.rule;
        if context.followed && rule.action == Action::Drop {
            claimant.latitude = Latitude::KeepsAll;
        }
        let (claimed, judgement) =
            match writing::claim(self.store, &claimant, offer.contents, self.now).await? {
                Ok(decided) => decided,
                Err(delay) => {
                    self.release().await?;
                    return Ok(Err(match delay {
                        Delay::Claim(claim) => Step::Wait(Refusal::TwinInFlight, Some(claim)),
                        Delay::Log => Step::Wait(Refusal::TwinInFlight, None),
                        Delay::Refuse => Step::Refuse(Refusal::TwinInFlight),
                    }));
                }
            };
        (self.claimed, self.doubts, verdicts.duplicates) =
            (Some(claimed), judgement.doubts, judgement.duplicates);
        verdicts.treatment = match rule.action {
            Action::Drop => Treatment::Drop,
            Action::Tag => Treatment::Tag,
            Action::Observe => Treatment::Count,
        };
        if verdicts.kept(offer.contents.count) == 0 {
            self.release().await?;
        }
        Ok(Ok(verdicts))
    }

    async fn claim_again(
        &mut self,
        context: Context,
        verdicts: &Verdicts,
        may_be_written: bool,
        earlier_claims: &[ClaimId],
    ) -> Result<(), StoreError> {
        let offer = self.offer;
        if verdicts.kept(offer.contents.count) == 0 {
            return Ok(());
        }
        let Some(claimant) = self.claimant(context).await? else { return Ok(()) };
        let claimant = Claimant { latitude: Latitude::Decided(verdicts, earlier_claims), ..claimant };
        let (claimed, judgement) =
            writing::claim_again(self.store, &claimant, offer.contents, may_be_written, self.now).await?;
        (self.claimed, self.doubts) = (Some(claimed), judgement.doubts);
        Ok(())
    }

    /// `None` if the batch goes without a claim. It raises its keys' floors even then.
    async fn claimant(&mut self, context: Context) -> Result<Option<Claimant<'a>>, StoreError> {
        let (offer, now) = (self.offer, self.now);
        let Some(rule) = offer.rule else { return Ok(None) };
        let topic_id = match offer.proof {
            _ if !offer.contents.readable || offer.contents.old_format => Err(Unsure::Unreadable),
            _ if context.may_be_swallowed => Err(Unsure::UnknownProducer),
            proof => proof.ok_or(Unsure::Unverified),
        };
        let topic_id = match topic_id {
            Ok(topic_id) => topic_id,
            Err(reason) => {
                self.doubts.add(reason, offer.contents.may_have_twins());
                self.pass_unclaimed(false).await?;
                return Ok(None);
            }
        };
        let Numbering { producer_id, epoch, .. } = offer.numbering;
        let claim = Claim {
            id: self.store.unique(),
            window: self.store.window(&offer.partition.topic, topic_id, rule, now).await?,
            partition: offer.partition.partition,
            owner: (producer_id >= 0).then_some((producer_id, epoch)),
            transaction: context.serial.or(offer.transactional.map(|_| 0)),
            made_at: now,
            state: ClaimState::InFlight,
            expires_at: now + offer.lease,
        };
        self.claim = Some(claim.id);
        let latitude = if offer.must_go { Latitude::MustGo } else { Latitude::MayWait };
        let Context { transaction_open, holds_doubts, .. } = context;
        Ok(Some(Claimant { claim, rule, transaction_open, holds_doubts, latitude }))
    }

    async fn pass_unclaimed(&self, goes_anyway: bool) -> Result<(), StoreError> {
        let Offer { partition: TopicPartition { topic, partition }, contents, .. } = self.offer;
        writing::pass_unclaimed(self.store, (topic, *partition), contents, goes_anyway, self.now).await
    }

    /// Where nothing was ever dropped no sequence is shifted, and the broker can judge for itself.
    async fn stop(&mut self, step: Step) -> Result<Step, StoreError> {
        let offer = self.offer;
        if offer.standing.ever_dropped {
            return Ok(step);
        }
        self.pass_unclaimed(false).await?;
        Ok(Step::Pass(offer.numbering))
    }

    async fn without_store(&mut self) -> Step {
        // If this fails too, the claim's lease runs out.
        self.undo().await.ok();
        let offer = self.offer;
        let may_be_shifted = offer.numbering.producer_id >= 0 && offer.standing.ever_dropped;
        let only_observed = !offer.rule.is_some_and(Rule::enforces);
        if may_be_shifted || (self.store.refuses_when_away() && !offer.must_go && !only_observed) {
            return Step::Refuse(Refusal::Store);
        }
        // A replica that can reach the store could drop a record that should follow one of these.
        let goes_anyway = offer.must_go || only_observed;
        if self.pass_unclaimed(goes_anyway).await.is_err() && !goes_anyway {
            return Step::Wait(Refusal::Store, None);
        }
        self.doubts.add(Unsure::StoreAway, offer.contents.may_have_twins());
        Step::Go(self.attempt(Arc::default(), offer.numbering))
    }

    async fn undo(&mut self) -> Result<(), StoreError> {
        self.doubts.0.clear();
        self.release().await
    }

    async fn release(&mut self) -> Result<(), StoreError> {
        self.claimed = None;
        match self.claim.take() {
            Some(claim) => self.store.settle(claim, Settlement::Release, self.now).await,
            None => Ok(()),
        }
    }
}

/// The proxy answers by itself only a client that may write the topic.
fn repeat_acknowledgement(ledger: &Ledger, at: usize, offer: &Offer<'_>) -> Step {
    let decision = &ledger.decisions[at];
    match offer.proof {
        Some(_) => Step::Acknowledged { base_offset: decision.base_offset },
        None if decision.kept == decision.count => {
            Step::Pass(Numbering { sequence: decision.broker_sequence, ..ledger.upstream })
        }
        None => Step::Refuse(Refusal::Unverified),
    }
}
