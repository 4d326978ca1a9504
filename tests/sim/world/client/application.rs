//! What the application sends, and how it groups that into transactions.

use std::time::Duration;

use super::habits::Delivery;
use super::{Batch, Client, Scene, Transaction};
use crate::kafka::frames::Record;

pub const LONG_SILENCE: Duration = Duration::from_secs(150);

impl Client {
    pub(super) fn wants_batch(&self) -> bool {
        match &self.run.transaction {
            Some(open) => open.batches_left > 0 && !open.failed,
            None if self.delivery == Delivery::Transactional && !self.may_begin() => false,
            None => self.batches_left > 0 || (!self.succeeded && self.is_quiet()),
        }
    }

    fn may_begin(&self) -> bool {
        self.run.producer.is_some() && !self.run.needs_epoch
    }

    pub(super) fn feed(&mut self, scene: &mut Scene) {
        while self.wants_batch() && scene.now >= self.next_batch_at {
            let Scene { workload, plan, chance, .. } = scene;
            // What is sent only to end on a success must be something that can succeed.
            let events = match self.batches_left {
                0 => workload.harmless_batch(plan, chance),
                _ => workload.next_batch(&mut self.replay, plan, chance),
            };
            self.batches_left = self.batches_left.saturating_sub(1);
            self.succeeded = false;
            let records = scene.judge.sending((self.id, self.run.id), self.delivery, &events);
            if self.delivery == Delivery::Transactional {
                let open = self.run.transaction.get_or_insert_with(|| Transaction {
                    sends: Vec::new(),
                    batches_left: 1 + scene.chance.below(4).min(self.batches_left),
                    commit: self.batches_left == 0 || !scene.plan.aborts || !scene.chance.one_in(4),
                    failed: false,
                });
                open.batches_left -= 1;
                open.sends.extend(records.iter().map(|record| record.send));
            }
            let lane = self.run.lanes.iter_mut().find(|lane| lane.place == events[0].place).unwrap();
            lane.batches.push_back(Batch::of(records));
            let pause = match scene.chance.below(16) {
                15 if scene.plan.long_silences => LONG_SILENCE,
                // So that the window's edge falls among recent records.
                15 if scene.plan.terms.window < LONG_SILENCE => {
                    scene.plan.terms.window - scene.chance.millis(8 * scene.plan.latency_ms)
                }
                14 => scene.chance.millis(3000),
                ..8 if self.batches_left > 0 => Duration::ZERO,
                _ => scene.chance.millis(8 * scene.plan.latency_ms) + Duration::from_millis(1),
            };
            self.next_batch_at = scene.now + pause;
        }
    }
}

impl Batch {
    pub(super) fn of(records: Vec<Record>) -> Self {
        Self { records, numbering: None, in_flight: None, sent_behind: false, may_be_written: false }
    }
}
