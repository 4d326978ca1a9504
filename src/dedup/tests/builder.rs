//! Builds a producer's state by playing batches and the broker's answers through the real edits.

use std::time::Duration;

use crate::dedup::apply::{self, Decided, Recorded};
use crate::dedup::contents::digest_of;
use crate::dedup::sequence::{Course, classify};
use crate::dedup::transaction::Issue;
use crate::dedup::*;
use crate::rules::{Fingerprint, Rule};
use crate::wire::batch::Numbering;

pub const NOW: Time = Time(1_000_000_000);
pub const PRODUCER_ID: i64 = 7;
pub const TRANSACTIONAL_ID: u64 = 77;
pub const TOPIC_ID: TopicId = [1; 16];
pub const LEASE_SECONDS: u64 = 30;
pub const WRITTEN: Outcome = Outcome::Written { base_offset: Some(100), durability: Durability::Replicated };

pub fn ago(seconds: u64) -> Time {
    NOW - Duration::from_secs(seconds)
}

pub fn after(seconds: u64) -> Time {
    NOW + Duration::from_secs(seconds)
}

pub fn fingerprint(text: &str) -> Fingerprint {
    Fingerprint::of(text.as_bytes(), 0)
}

pub fn partition() -> TopicPartition {
    TopicPartition { topic: "orders".into(), partition: 0 }
}

pub fn numbered(sequence: i32) -> Numbering {
    Numbering { producer_id: PRODUCER_ID, epoch: 0, sequence }
}

#[derive(Clone, Copy)]
pub struct Batch {
    pub numbering: Numbering,
    /// A letter for each record. A capital is a duplicate, if the batch is judged now.
    pub records: &'static str,
    pub access: Access,
    pub drop_history: DropHistory,
    pub earlier: Earlier,
    pub fresh_id: FreshId,
    pub transactional: Option<u64>,
    pub backdated: bool,
    pub has_rule: bool,
}

/// From a client that may write, to a topic that has had a dropping rule since revision 1.
pub fn batch(sequence: i32, records: &'static str) -> Batch {
    Batch {
        numbering: numbered(sequence),
        records,
        access: Access::Confirmed(TOPIC_ID),
        drop_history: DropHistory { dropping_since: Some(1), ruled_since: Some(1), ever_dropped: true },
        earlier: Earlier::Fine,
        fresh_id: FreshId::Unasked,
        transactional: None,
        backdated: false,
        has_rule: true,
    }
}

impl Batch {
    pub fn epoch(self, epoch: i16) -> Self {
        Self { numbering: Numbering { epoch, ..self.numbering }, ..self }
    }

    pub fn access(self, access: Access) -> Self {
        Self { access, ..self }
    }

    pub fn behind(self, earlier: Earlier) -> Self {
        Self { earlier, ..self }
    }

    pub fn fresh_id(self, fresh_id: FreshId) -> Self {
        Self { fresh_id, ..self }
    }

    pub fn transactional(self) -> Self {
        Self { transactional: Some(TRANSACTIONAL_ID), ..self }
    }

    pub fn backdated(self) -> Self {
        Self { backdated: true, ..self }
    }

    /// The topic has only ever been tagged or observed.
    pub fn never_dropped(self) -> Self {
        self.ruled_since(1)
    }

    /// The same, and before this revision it had no rule.
    pub fn ruled_since(self, revision: Revision) -> Self {
        Self { drop_history: DropHistory { ruled_since: Some(revision), ..DropHistory::default() }, ..self }
    }

    pub fn no_longer_dropped(self) -> Self {
        Self {
            drop_history: DropHistory { dropping_since: None, ever_dropped: true, ..self.drop_history },
            ..self
        }
    }

    pub fn without_rule(self) -> Self {
        Self { has_rule: false, ..self.no_longer_dropped() }
    }

    pub fn offer<T>(self, to: impl FnOnce(&Offer<'_>) -> T) -> T {
        let digests: Vec<u64> = self.records.to_lowercase().bytes().map(u64::from).collect();
        let (count, digest) = (digests.len() as u32, digest_of(&digests));
        to(&Offer {
            partition: &partition(),
            access: self.access,
            rule: self.has_rule.then_some(&Rule::default()),
            drop_history: self.drop_history,
            client_id: "client",
            numbering: self.numbering,
            transactional: self.transactional,
            joins_by_writing: self.transactional.is_some(),
            contents: &Contents { count, digests, digest, readable: true, ..Contents::default() },
            earlier: self.earlier,
            patience: Patience::Retries,
            fresh_id: self.fresh_id,
            lease: Duration::from_secs(LEASE_SECONDS),
        })
    }
}

/// One producer on one partition. Attempts are numbered from 0, and so are their claims and decisions.
pub struct Scene {
    pub state: ProducerState,
    pub attempts: Vec<Attempt>,
    pub now: Time,
}

/// A producer whose id the proxy did not see issued.
pub fn unknown() -> Scene {
    Scene { state: ProducerState::default(), attempts: Vec::new(), now: NOW }
}

pub fn issued() -> Scene {
    unknown().issue(0, 1, None)
}

pub fn issued_transactional() -> Scene {
    unknown().issue(0, 1, Some(TRANSACTIONAL_ID))
}

/// The broker has acknowledged attempt 0, with sequences 0 and 1.
pub fn running() -> Scene {
    issued().send(batch(0, "ab")).acked(0)
}

impl Scene {
    pub fn issue(mut self, epoch: i16, revision: Revision, name: Option<u64>) -> Self {
        let transactional = name.map(|name| (name, Some(Duration::from_secs(60))));
        let issue = Issue { epoch, transactional, asked_at: self.now, revision };
        self.state.producer.issue(issue, Time(0), 1, self.now).expect("the epoch is new");
        self
    }

    /// A replica was without the store so long ago.
    pub fn after_an_outage(mut self, seconds: u64) -> Self {
        self.state.unseen_until = self.now - Duration::from_secs(seconds);
        self
    }

    pub fn course(&self, batch: Batch) -> Course {
        batch.offer(|offer| classify(&self.state, offer, self.now))
    }

    /// Returns what the store is told to save.
    pub fn attempt(&mut self, batch: Batch) -> Changed {
        let (course, id) = (self.course(batch), self.attempts.len() as u64);
        assert!(!matches!(course, Course::Stop(_) | Course::LeftToBroker(_)), "not sent: {course:?}");
        let (applied, changed) = batch.offer(|offer| {
            let (retried, changed) = apply::course(&mut self.state, offer, course, 1000 + id);
            let capitals = (0..).zip(batch.records.chars()).filter(|(_, record)| record.is_uppercase());
            let verdicts = Verdicts {
                duplicates: capitals.map(|(index, _)| (index, 0)).collect(),
                treatment: Treatment::Drop,
                digests: offer.contents.digests.clone(),
            };
            let decided = retried.map_or(Decided::Now(id, verdicts), Decided::Earlier);
            let claim = Some((id, offer.access.topic_id().unwrap_or(TOPIC_ID)));
            apply::attempt(&mut self.state, offer, (decided, claim), changed, self.now)
        });
        self.attempts.push(Attempt {
            partition: partition(),
            client: batch.numbering,
            upstream: applied.upstream,
            transactional: batch.transactional.is_some(),
            kept: applied.verdicts.kept(batch.records.len() as u32),
            verdicts: applied.verdicts,
            claimed: None,
            ledger: applied.ledger,
            backdated: batch.backdated,
        });
        changed
    }

    pub fn outcome(&mut self, attempt: usize, outcome: Outcome) -> (Recorded, Changed) {
        apply::outcome(&mut self.state, &self.attempts[attempt], outcome, self.now).expect("it is decided")
    }

    pub fn send(mut self, batch: Batch) -> Self {
        self.attempt(batch);
        self
    }

    pub fn acked(mut self, attempt: usize) -> Self {
        self.outcome(attempt, WRITTEN);
        self
    }

    pub fn turned_down(mut self, attempt: usize) -> Self {
        self.outcome(attempt, Outcome::TurnedDown);
        self
    }

    pub fn in_doubt(mut self, attempt: usize) -> Self {
        self.outcome(attempt, Outcome::InDoubt);
        self
    }

    pub fn wait(self, seconds: u64) -> Self {
        Self { now: self.now + Duration::from_secs(seconds), ..self }
    }

    /// Under transactions v1, where the next one has the same epoch.
    pub fn next_transaction(mut self) -> Self {
        self.state.producer.transaction.as_mut().expect("it is transactional").serial += 1;
        self
    }
}
