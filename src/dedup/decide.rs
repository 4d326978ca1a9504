//! Decides what becomes of one batch, and saves that before anything is sent.
//!
//! The steps are: load the producer, classify the batch (`sequence`), claim and judge its records
//! (`writing` and `twins`), apply both to the ledger (`apply`), and save. The rules are in those
//! pure functions. This file only carries their questions to the store.

use std::sync::Arc;
use std::time::Duration;

use super::apply::{self, Applied};
use super::producer::{RACES_MAX, contended};
use super::sequence::{self, Course};
use super::twins::{Claimant, Delay, Latitude};
use super::{
    Access, Attempt, Attempted, Changed, Claim, ClaimId, ClaimState, Claimed, Doubts, InLedger,
    InTransaction, Mode, Offer, Patience, ProducerState, Refusal, Settlement, Step, Stop, Stopgap, Store,
    StoreError, Time, TopicId, Treatment, Unsure, Verdicts, WindowId, writing,
};
use crate::rules::{Action, Rule};

/// Brokers keep a producer for a day by default, and are seldom set to less than this.
const BACKDATED_FROM: Duration = Duration::from_secs(3600);

/// Returns the step, and the records among those sent for which a duplicate may pass.
pub async fn decide<S: Store>(store: &S, offer: &Offer<'_>, now: Time) -> (Step, Doubts) {
    let mut decider = Decider {
        store,
        offer,
        doubts: Doubts::default(),
        claim: None,
        claimed: None,
        skips_window: false,
        now,
    };
    let mut decided = decider.run().await;
    for _ in 0..RACES_MAX {
        // Unless a reload or `forget` has replaced the window under the batch.
        if decided.is_ok() || decider.claim.is_none_or(|claim| store.is_open(claim.window)) {
            break;
        }
        // If this fails, the claim's lease runs out.
        decider.undo().await.ok();
        decided = Box::pin(decider.run()).await;
    }
    let step = match decided {
        Ok(step) => step,
        Err(_) => Box::pin(decider.without_store()).await,
    };
    let is_sent = matches!(step, Step::Go(_) | Step::Stop(Stop::Pass(_)));
    (step, if is_sent && offer.rule.is_some() { decider.doubts } else { Doubts::default() })
}

struct Decider<'a, S> {
    store: &'a S,
    offer: &'a Offer<'a>,
    doubts: Doubts,
    /// The claim that this decision has begun to make, and what came of it.
    claim: Option<Claim>,
    claimed: Option<Claimed>,
    /// The store has failed this batch once. A full one still keeps ledgers.
    skips_window: bool,
    now: Time,
}

/// What the producer's state adds to a claim.
#[derive(Clone, Copy, Default)]
struct Sender {
    transaction: InTransaction,
    transaction_open: bool,
    holds_doubts: bool,
    /// `None` if the producer is not idempotent.
    mode: Option<Mode>,
    /// The batch may repeat one that was sent before the ledger began.
    may_repeat_unseen: bool,
    /// Of the topic that the ledger was begun for.
    topic_id: Option<TopicId>,
}

impl<'a, S: Store> Decider<'a, S> {
    async fn run(&mut self) -> Result<Step, StoreError> {
        match sequence::held_back(self.offer) {
            Some(stop) => Ok(Step::Stop(stop)),
            None if self.offer.numbering.producer_id < 0 => self.plain().await,
            None => self.idempotent().await,
        }
    }

    async fn plain(&mut self) -> Result<Step, StoreError> {
        let transaction = self.offer.transactional.map_or(InTransaction::No, |_| InTransaction::Unknown);
        Ok(match self.judge(Sender { transaction, ..Sender::default() }).await? {
            Ok(verdicts) => self.go(apply::unnumbered(self.offer, verdicts)),
            Err(stop) => Step::Stop(stop),
        })
    }

    async fn idempotent(&mut self) -> Result<Step, StoreError> {
        let (producer_id, partition) = (self.offer.numbering.producer_id, Some(self.offer.partition));
        for _ in 0..RACES_MAX {
            let mut state = self.store.load(producer_id, partition, self.now).await?;
            if state.unsaved && self.offer.drop_history.ever_dropped {
                return Ok(Step::Stop(Stop::Refuse(Refusal::Store)));
            }
            let (step, changed) = match self.consult(&mut state).await? {
                Ok(done) => done,
                Err(stop) => return Ok(Step::Stop(stop)),
            };
            if self.store.save(producer_id, partition, state, changed, self.now).await? {
                return Ok(step);
            }
            self.undo().await?;
        }
        Err(contended())
    }

    /// Edits `state`, which is to be saved unless the batch is stopped.
    async fn consult(
        &mut self,
        state: &mut ProducerState,
    ) -> Result<Result<(Step, Changed), Stop>, StoreError> {
        let (offer, now) = (self.offer, self.now);
        let course = sequence::classify(state, offer, now);
        match course {
            Course::Stop(stop) => return Ok(Err(stop)),
            Course::LeftToBroker(numbering) => {
                self.doubts.add(Unsure::UnknownProducer, offer.contents.may_have_twins());
                if let Some(rule) = offer.rule {
                    // Its marks belong in the window of the topic that it reaches.
                    self.window(rule).await?;
                }
                return self.pass_unclaimed(false).await.map(|()| Err(Stop::Pass(numbering)));
            }
            _ => {}
        }
        let (retried, changed) = apply::course(state, offer, course, self.store.unique());
        let ledger = state.ledgers.get(offer.numbering.epoch).expect("the course leaves a ledger");
        if ledger.mode == Mode::Following && offer.rule.is_none() {
            return Ok(Ok((Step::Stop(Stop::Pass(offer.numbering)), changed)));
        }
        let transaction = state.producer.transaction_of(offer);
        let sender = Sender {
            transaction,
            transaction_open: transaction.serial().is_some()
                && state.producer.transaction.as_ref().is_some_and(|own| own.is_open(now)),
            holds_doubts: now < state.producer.in_doubt_until,
            mode: Some(ledger.mode),
            may_repeat_unseen: ledger.inherited > 0 && retried.is_none(),
            topic_id: ledger.topic_id,
        };
        let decision = match retried.and_then(|at| Some((at, ledger.decisions[at].pending()?))) {
            Some((at, (verdicts, attempts))) => {
                self.claim_again(sender, verdicts, attempts.state != Attempted::NotWritten, &attempts.claims)
                    .await?;
                apply::Decided::Earlier(at)
            }
            None => match self.judge(sender).await? {
                Ok(verdicts) => apply::Decided::Now(self.store.unique(), verdicts),
                Err(stop) => return Ok(Err(stop)),
            },
        };
        let claim = self.claimed.as_ref().map(|claimed| (claimed.claim.id, claimed.topic_id));
        let (applied, changed) = apply::attempt(state, offer, (decision, claim), changed, now);
        Ok(Ok((self.go(applied), changed)))
    }

    fn go(&mut self, Applied { verdicts, upstream, ledger }: Applied) -> Step {
        let offer = self.offer;
        Step::Go(Attempt {
            partition: offer.partition.clone(),
            client: offer.numbering,
            upstream,
            transactional: offer.transactional.is_some(),
            kept: verdicts.kept(offer.contents.count),
            verdicts,
            claimed: self.claimed.take(),
            ledger,
            backdated: offer.transactional.is_none() && offer.contents.newest < self.now - BACKDATED_FROM,
        })
    }

    /// Finds the duplicates of a batch that is decided for the first time.
    async fn judge(&mut self, sender: Sender) -> Result<Result<Verdicts, Stop>, StoreError> {
        let offer = self.offer;
        let mut verdicts = Verdicts { digests: offer.contents.digests.clone(), ..Verdicts::default() };
        match self.claimant(sender).await? {
            Ok(Some(claimant)) => {
                match writing::claim(self.store, &claimant, offer.contents, self.now).await? {
                    Ok((claimed, judgement)) => {
                        (self.claimed, self.doubts) = (Some(claimed), judgement.doubts);
                        (verdicts.duplicates, verdicts.treatment) =
                            (judgement.duplicates, claimant.rule.action.into());
                    }
                    Err(delay) => return self.release().await.map(|()| Err(delay.into())),
                }
            }
            Ok(None) => {}
            Err(stop) => return Ok(Err(stop)),
        }
        let kept = verdicts.kept(offer.contents.count);
        if sender.may_repeat_unseen && sender.mode == Some(Mode::Renumbering) {
            self.doubts.add(Unsure::UnknownProducer, kept);
        }
        if kept == 0 {
            self.release().await?;
        }
        Ok(Ok(verdicts))
    }

    async fn claim_again(
        &mut self,
        sender: Sender,
        verdicts: &Verdicts,
        may_be_written: bool,
        earlier_claims: &[ClaimId],
    ) -> Result<(), StoreError> {
        let offer = self.offer;
        if verdicts.kept(offer.contents.count) == 0 {
            return Ok(());
        }
        // A retry's access has been checked, so nothing stops it here.
        let Ok(Some(claimant)) = self.claimant(sender).await? else { return Ok(()) };
        let claimant = Claimant { latitude: Latitude::Decided(verdicts, earlier_claims), ..claimant };
        let (claimed, judgement) = writing::claim_again(
            self.store,
            &claimant,
            (&offer.partition.topic, offer.contents),
            may_be_written,
            self.now,
        )
        .await?;
        (self.claimed, self.doubts) = (Some(claimed), judgement.doubts);
        Ok(())
    }

    /// `None` if the batch goes without a claim. It raises its keys' floors even then.
    async fn claimant(&mut self, sender: Sender) -> Result<Result<Option<Claimant<'a>>, Stop>, StoreError> {
        let (offer, now) = (self.offer, self.now);
        let Some(rule) = offer.rule else { return Ok(Ok(None)) };
        let is_followed = sender.mode == Some(Mode::Following);
        // Also for a batch without a claim, which leaves its marks there.
        let window = self.window(rule).await?;
        let window = if self.skips_window {
            Err(Unsure::StoreAway)
        } else if !offer.contents.readable || offer.contents.old_format {
            Err(Unsure::Unreadable)
        } else if is_followed && sender.may_repeat_unseen && rule.enforces() {
            // The broker may acknowledge it without writing it, after it has fallen below a floor.
            Err(Unsure::UnknownProducer)
        } else {
            window.ok_or(Unsure::Unverified)
        };
        let (window, topic_id) = match window {
            // One of the two is a deleted topic's.
            Ok((_, id)) if offer.access.is_unchecked() && sender.topic_id.is_some_and(|own| own != id) => {
                return Ok(Err(Stop::NeedsAccess));
            }
            Ok(window) => window,
            Err(_) if offer.access.is_unchecked() => return Ok(Err(Stop::NeedsAccess)),
            Err(reason) => {
                self.doubts.add(reason, offer.contents.may_have_twins());
                return self.pass_unclaimed(false).await.map(|()| Ok(None));
            }
        };
        let claim = Claim {
            id: self.store.unique(),
            window,
            partition: offer.partition.partition,
            owner: sender.mode.map(|_| (offer.numbering.producer_id, offer.numbering.epoch)),
            transaction: sender.transaction,
            made_at: now,
            state: ClaimState::InFlight,
            expires_at: now + offer.lease,
        };
        self.claim = Some(claim);
        let latitude = match offer.access {
            _ if is_followed && rule.action == Action::Drop => Latitude::KeepsAll(Unsure::UnknownProducer),
            _ if self.store.is_braked(&offer.partition.topic) => Latitude::KeepsAll(Unsure::Braked),
            Access::Unverified if rule.enforces() => Latitude::KeepsAll(Unsure::Unverified),
            Access::Unchecked(_) if rule.enforces() => Latitude::Unchecked,
            _ if offer.patience == Patience::MustGo => Latitude::MustGo,
            _ => Latitude::MayWait,
        };
        let Sender { transaction_open, holds_doubts, .. } = sender;
        Ok(Ok(Some(Claimant { claim, topic_id, rule, transaction_open, holds_doubts, latitude })))
    }

    /// Only the broker's word opens a window. Without that, the batch goes by the one that the topic has,
    /// which may be a deleted topic's: nothing is dropped by it then, and at worst a duplicate passes.
    async fn window(&self, rule: &Rule) -> Result<Option<(WindowId, TopicId)>, StoreError> {
        let topic = &self.offer.partition.topic;
        let current = self.store.current_window(topic, rule, self.now);
        Ok(match (self.offer.access, current) {
            (Access::Confirmed(id) | Access::Unchecked(Some(id)), Some((_, topic_id))) if topic_id == id => {
                current
            }
            (Access::Confirmed(id), _) => Some((self.store.window(topic, id, rule, self.now).await?, id)),
            (Access::Unchecked(Some(_)), _) => None,
            _ => current,
        })
    }

    async fn pass_unclaimed(&self, goes_anyway: bool) -> Result<(), StoreError> {
        let Offer { partition, contents, access, .. } = *self.offer;
        let topic_id = if let Access::Confirmed(id) = access { Some(id) } else { None };
        let partition = (&*partition.topic, topic_id, partition.partition);
        writing::pass_unclaimed(self.store, partition, contents, goes_anyway, self.now).await
    }

    async fn without_store(&mut self) -> Step {
        // If this fails too, the claim's lease runs out.
        self.undo().await.ok();
        let offer = self.offer;
        let may_be_renumbered = offer.numbering.producer_id >= 0 && offer.drop_history.ever_dropped;
        let goes_anyway = offer.patience == Patience::MustGo || !offer.rule.is_some_and(Rule::enforces);
        // Offered again it is read by the new rule, and its producer keeps its place in the ledger.
        if !goes_anyway && self.is_outdated() {
            return Step::Stop(Stop::Wait(Refusal::Store, None));
        }
        let refuses = self.store.refuses_when_away() && offer.patience == Patience::Retries;
        let is_doubted = may_be_renumbered && self.store.history().is_doubted();
        let stopgap = self.store.stopgap().filter(|_| !refuses && !is_doubted);
        if (may_be_renumbered && stopgap.is_none()) || (refuses && !goes_anyway) {
            return Step::Stop(Stop::Refuse(Refusal::Store));
        }
        // The window that is to learn of the batch can only be opened on the broker's word.
        let has_no_window =
            |rule| self.store.current_window(&offer.partition.topic, rule, self.now).is_none();
        if offer.access.is_unchecked() && offer.rule.is_some_and(has_no_window) {
            return Step::Stop(Stop::NeedsAccess);
        }
        if let Some(stopgap) = stopgap.filter(|_| may_be_renumbered) {
            return self.without_window(stopgap).await;
        }
        // A replica that can reach the store could drop a record that should follow one of these.
        if self.pass_unclaimed(goes_anyway).await.is_err() && !goes_anyway {
            return Step::Stop(Stop::Wait(Refusal::Store, None));
        }
        self.doubts.add(Unsure::StoreAway, offer.contents.may_have_twins());
        self.go(Applied { verdicts: Arc::default(), upstream: offer.numbering, ledger: InLedger::No })
    }

    /// Whether a reload has given the topic another idea of a twin since the batch was read.
    fn is_outdated(&self) -> bool {
        let history = self.store.history();
        let rules = history.rules().find(&self.offer.partition.topic).zip(self.offer.rule);
        !rules.is_some_and(|(current, rule)| current.has_same_twins_as(rule))
    }

    /// For a producer that may be renumbered: by its ledger if the store still has that, or else by the stopgap.
    async fn without_window(&mut self, stopgap: &Stopgap) -> Step {
        let (offer, now) = (self.offer, self.now);
        self.skips_window = true;
        if let Ok(step) = self.run().await {
            return step;
        }
        self.doubts.0.clear();
        if offer.transactional.is_some() {
            return Step::Stop(Stop::Refuse(Refusal::Store));
        }
        let awaiting_others = Stop::Wait(Refusal::Store, None);
        let hindrance = if self.store.may_use_stopgap(&offer.partition.topic) {
            stopgap.hindrance(offer, now)
        } else {
            Some(awaiting_others)
        };
        if let Some(stop) = hindrance {
            return Step::Stop(stop);
        }
        let goes_anyway = !offer.rule.is_some_and(Rule::enforces);
        if self.pass_unclaimed(goes_anyway).await.is_err()
            || !self.store.may_use_stopgap(&offer.partition.topic)
        {
            return Step::Stop(awaiting_others);
        }
        self.doubts.add(Unsure::StoreAway, offer.contents.may_have_twins());
        let ids = [self.store.unique(), self.store.unique()];
        stopgap.number(offer, ids, now).map_or_else(Step::Stop, |applied| self.go(applied))
    }

    async fn undo(&mut self) -> Result<(), StoreError> {
        self.doubts.0.clear();
        self.release().await
    }

    async fn release(&mut self) -> Result<(), StoreError> {
        self.claimed = None;
        match self.claim.take() {
            Some(claim) => self.store.settle(claim.id, Settlement::Release, self.now).await,
            None => Ok(()),
        }
    }
}

impl From<Action> for Treatment {
    fn from(action: Action) -> Self {
        match action {
            Action::Drop => Self::Drop,
            Action::Tag => Self::Tag,
            Action::Observe => Self::Count,
        }
    }
}

impl From<Delay> for Stop {
    fn from(delay: Delay) -> Self {
        match delay {
            Delay::Access => Self::NeedsAccess,
            Delay::Claim(claim) => Self::Wait(Refusal::TwinInFlight, Some(claim)),
            Delay::Log => Self::Wait(Refusal::TwinInFlight, None),
            Delay::Refuse => Self::Refuse(Refusal::TwinInFlight),
        }
    }
}
