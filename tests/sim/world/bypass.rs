//! A producer that writes straight to the brokers. Nothing is promised to it, so it needs no network.

use kdedup::wire::batch::Numbering;

use super::client::Scene;
use super::client::habits::Delivery;
use super::workload::Replay;
use crate::kafka::{Fate, Place};

/// Clear of the ids that the coordinator issues.
const PRODUCER_ID: i64 = 1_000_000;

pub struct Bypasser {
    run: usize,
    transactional: bool,
    replay: Replay,
    /// What its open transaction has written.
    open: Vec<(Place, usize)>,
}

impl Bypasser {
    pub fn new(scene: &mut Scene) -> Self {
        let (run, transactional) = (scene.judge.next_run(scene.now), scene.chance.one_in(3));
        Self { run, transactional, replay: Replay::new(), open: Vec::new() }
    }

    pub fn act(&mut self, scene: &mut Scene) {
        if !self.open.is_empty() && scene.chance.one_in(2) {
            return self.end_transaction(scene);
        }
        let events = scene.workload.next_batch(&mut self.replay, &scene.plan, &mut scene.chance);
        let Some(place) = events.first().map(|event| event.place) else { return };
        let (delivery, numbering, fate) = match self.transactional {
            true => {
                let numbering = Numbering { producer_id: PRODUCER_ID, epoch: 0, sequence: 0 };
                (Delivery::Transactional, numbering, Fate::Open)
            }
            false => (Delivery::Plain { acks: 1 }, Numbering::NONE, Fate::Visible),
        };
        let Scene { judge, cluster, chance, now, .. } = scene;
        let records = judge.bypassing(self.run, delivery, &events, cluster, *now);
        note!("{records:?} bypass the proxy, to {place:?}, {delivery:?}");
        cluster.now = *now;
        let offset = cluster.append(place, numbering, &records, fate);
        if !cluster.partition(place).under_min_isr && !chance.one_in(4) {
            cluster.replicate(place, offset);
        }
        self.open.extend(records.iter().filter(|_| self.transactional).map(|record| (place, record.send)));
    }

    pub fn end_transaction(&mut self, scene: &mut Scene) {
        let (commit, (mut places, sends)): (_, (Vec<_>, Vec<_>)) =
            (!scene.chance.one_in(3), self.open.drain(..).unzip());
        note!("the bypassing transaction of {sends:?} ends; committed: {commit}");
        places.sort_by_key(|place| (place.topic, place.partition));
        places.dedup();
        scene.cluster.now = scene.now;
        places.into_iter().for_each(|place| scene.cluster.write_marker(place, (PRODUCER_ID, 0), commit));
        scene.judge.bypass_ended(&sends, commit, scene.now);
    }
}
