//! The changes that applications send, and how they come to send them again.

use std::collections::VecDeque;

use super::chance::Chance;
use super::judge::model::{Event, Identity};
use super::plan::{Plan, Tombstones};
use crate::kafka::Place;
use crate::kafka::frames::{Record, Value};

const BATCH_RECORDS_MAX: usize = 4;

/// Every change so far, as the source that all applications read has them.
#[derive(Default)]
pub struct Workload {
    events: Vec<Event>,
    batches: Vec<Vec<Event>>,
}

/// What an application has yet to send again, all for one partition.
pub type Replay = VecDeque<Event>;

impl Workload {
    pub fn next_batch(&mut self, replay: &mut Replay, plan: &Plan, chance: &mut Chance) -> Vec<Event> {
        if replay.is_empty() && chance.one_in(plan.replay_odds) {
            match self.batches.iter().nth_back(chance.below(4)) {
                Some(recent) if chance.one_in(2) => return recent.clone(),
                _ => *replay = self.rewind(plan, chance),
            }
        }
        let count = 1 + chance.below(BATCH_RECORDS_MAX);
        let batch: Vec<_> = if replay.is_empty() {
            let place = any_place(plan, chance);
            (0..count).map(|_| self.invent(place, plan.incomplete, plan, chance)).collect()
        } else {
            replay.drain(..count.min(replay.len())).collect()
        };
        self.batches.push(batch.clone());
        batch
    }

    /// One record that no broker turns down for its contents or its size.
    pub fn harmless_batch(&mut self, plan: &Plan, chance: &mut Chance) -> Vec<Event> {
        vec![self.invent(any_place(plan, chance), false, plan, chance)]
    }

    /// Goes back in a partition's changes, whoever sent them, as a connector does after a crash.
    /// Some replays are cut short.
    pub fn rewind(&self, plan: &Plan, chance: &mut Chance) -> Replay {
        let place = any_place(plan, chance);
        let mut replay: Replay = self.events.iter().filter(|event| event.place == place).copied().collect();
        let reach = chance.pick(&[3, 8, 24]);
        replay.drain(..replay.len().saturating_sub(1 + chance.below(reach)));
        if chance.one_in(4) {
            replay.truncate(chance.below(replay.len() + 1));
        }
        if plan.terms.identity != Identity::Value {
            let time = chance.below(10) as u8;
            replay
                .iter_mut()
                .filter_map(|event| event.record.value.as_mut())
                .for_each(|value| value.time = time);
        }
        replay
    }

    fn invent(&mut self, place: Place, incomplete: bool, plan: &Plan, chance: &mut Chance) -> Event {
        let version = self.events.len();
        let mut key = chance.below(plan.keys);
        if plan.keys_keep_partition {
            key = key * plan.partitions + place.partition;
        }
        let key = (!incomplete || !chance.one_in(8)).then_some(key as u8);
        let id = plan.recurring_ids.map_or(version, |ids| chance.below(ids)) as u16;
        let tombstone = plan.tombstones != Tombstones::None && key.is_some() && chance.one_in(5);
        let has_header = match plan.tombstones {
            Tombstones::Bare if tombstone => false,
            Tombstones::Mixed if tombstone => chance.one_in(2),
            _ => !incomplete || !chance.one_in(16),
        };
        let value = (!tombstone).then_some(Value { id, time: 0 });
        let record = Record { send: 0, key, value, header: has_header.then_some(id), tagged: false };
        self.events.push(Event { version, place, record });
        self.events[version]
    }
}

fn any_place(plan: &Plan, chance: &mut Chance) -> Place {
    Place { topic: chance.below(plan.topics), partition: chance.below(plan.partitions) }
}
