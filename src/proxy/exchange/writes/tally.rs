//! Counts and audits a batch's records, once, when the batch is first acknowledged.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;

use super::write::Write;
use crate::dedup::{Attempt, Doubts, Store, Treatment, Verdicts};
use crate::proxy::exchange::admission::Topic;
use crate::proxy::exchange::context::Shared;
use crate::report::{Audit, AuditEntry, Outcome};
use crate::rules::value::Registry;
use crate::rules::{Action, Fingerprint, Identifier, Rule};
use crate::wire::WireError;
use crate::wire::batch::Batch;
use crate::wire::record::Records;

const UNCOUNTED_MAX: usize = 16;

/// Batches whose acknowledgement may yet come through a later one's, by their decision.
#[derive(Default)]
pub struct Uncounted(VecDeque<(u64, Tally)>);

impl Uncounted {
    pub fn keep<S>(&mut self, attempt: &Attempt, tally: Option<Tally>, shared: &Shared<S>) {
        let (decision, audited) = (attempt.ledger.decision(), shared.report.audit().is_some());
        self.take(decision);
        self.0.extend(decision.zip(tally.map(|tally| tally.detached(audited))));
        self.0.drain(..self.0.len().saturating_sub(UNCOUNTED_MAX));
    }

    pub fn take(&mut self, decision: Option<u64>) -> Option<Tally> {
        let at = self.0.iter().position(|(other, _)| Some(*other) == decision)?;
        self.0.remove(at).map(|(_, tally)| tally)
    }
}

pub struct Tally {
    topic: Arc<Topic>,
    rule: Option<Arc<Rule>>,
    partition: i32,
    client_id: Bytes,
    batch: Bytes,
    heavy: bool,
    count: u32,
    without_identity: u32,
    /// Those among them whose values could not be read.
    faults: Doubts,
    verdicts: Arc<Verdicts>,
}

impl Tally {
    /// `None` if there is nothing to count.
    pub fn of(write: &Write, at: usize, verdicts: Arc<Verdicts>) -> Option<Self> {
        let (part, request) = (&write.parts[at], &write.request);
        let inspected =
            part.inspected.as_ref().filter(|read| read.rule.is_some() || !verdicts.duplicates.is_empty())?;
        let (count, duplicates) = (inspected.contents.count, verdicts.duplicates.len() as u32);
        let without_identity =
            inspected.rule.as_ref().map_or(0, |rule| inspected.contents.without_identity(rule));
        let mut faults = Doubts::default();
        inspected.contents.faults.iter().for_each(|&(_, fault)| faults.add(fault.into(), 1));
        Some(Self {
            topic: part.topic.clone()?,
            rule: inspected.rule.clone(),
            partition: request.partitions[at].index,
            client_id: request.frame.slice_ref(request.client_id()),
            batch: part.batch.as_ref()?.1.clone(),
            heavy: inspected.heavy,
            count,
            // A retry keeps its verdicts, though the rule may have changed.
            without_identity: without_identity.min(count - duplicates),
            faults,
            verdicts,
        })
    }

    /// No longer keeps the whole request in memory.
    fn detached(self, audited: bool) -> Self {
        let batch = if audited && !self.verdicts.duplicates.is_empty() { &self.batch[..] } else { &[] };
        Self {
            client_id: Bytes::copy_from_slice(&self.client_id),
            batch: Bytes::copy_from_slice(batch),
            ..self
        }
    }

    pub async fn count<S: Store>(tally: Option<Self>, shared: &Shared<S>) {
        if let Some(tally) = tally {
            tally.report(shared).await;
        }
    }

    async fn report<S: Store>(self, shared: &Shared<S>) {
        let (report, duplicates) = (&self.topic.report, self.verdicts.duplicates.len() as u32);
        report.records(Outcome::Forwarded, (self.count - self.without_identity - duplicates).into());
        if self.without_identity > 0 {
            report.records(Outcome::NoIdentity, self.without_identity.into());
            self.faults.0.iter().for_each(|&(reason, records)| report.unsure(reason, records.into()));
        }
        if duplicates == 0 {
            return;
        }
        let (outcome, action) = match self.verdicts.treatment {
            Treatment::Drop => (Outcome::Dropped, Action::Drop),
            Treatment::Tag => (Outcome::Tagged, Action::Tag),
            Treatment::Count => (Outcome::Observed, Action::Observe),
        };
        report.records(outcome, duplicates.into());
        let ages = self.verdicts.duplicates.iter().map(|&(_, age)| Duration::from_millis(age));
        let window = self.rule.as_ref().map(|rule| rule.window);
        report.duplicates(&String::from_utf8_lossy(&self.client_id), ages, window);
        if let Some(audit) = shared.report.audit() {
            let (seed, limit) = (shared.store.seed(), shared.limits.decompressed_bytes);
            let (registry, history) = (shared.registry.clone(), shared.store.history());
            let is_own = |rule: &Arc<Rule>| self.rule.as_ref() == Some(rule);
            let ruling = (action, history.rules().iter().position(is_own).map(|index| index + 1));
            // The batch was read when it was decided. Only a tally from before the audit began has none.
            shared.run(self.heavy, move || self.audit(&audit, ruling, (&*registry, seed), limit)).await.ok();
        }
    }

    fn audit(
        &self,
        audit: &Audit,
        (action, rule_number): (Action, Option<usize>),
        (registry, seed): (&dyn Registry, u64),
        limit: usize,
    ) -> Result<(), WireError> {
        let batch = Batch::parse(&self.batch)?;
        let plain = batch.plain(limit)?;
        let rule = self.rule.clone().unwrap_or_default();
        let client_id = String::from_utf8_lossy(&self.client_id);
        let mut identifier = Identifier::new(&rule, registry, self.partition, seed);
        let mut duplicates = self.verdicts.duplicates.iter().peekable();
        for (index, record) in (0..).zip(Records::new(&plain)) {
            let Some(&(_, age)) = duplicates.next_if(|&&(duplicate, _)| duplicate == index) else { continue };
            let record = record?;
            audit.record(AuditEntry {
                topic: &self.topic.name,
                partition: self.partition,
                client_id: &client_id,
                action,
                fingerprint: identifier.identify(&record).identity.unwrap_or(Fingerprint::from_bits(0)),
                twin_age: Duration::from_millis(age),
                timestamp: batch.header.base_timestamp.wrapping_add(record.timestamp_delta),
                record: &record,
                rule: &rule,
                rule_number,
                registry,
            });
        }
        Ok(())
    }
}
