//! What goes wrong, or is done by an operator, while a run is stormy.

use kdedup::dedup::{Catalog, Changed, Edited, Ends, Producers, TopicPartition};

use super::World;
use super::host::{Host, at_once};
use super::judge::PROOF_LASTS;
use crate::kafka::{Place, TOPICS, sequence_after};

/// Under the thirty seconds for which the proxy expects that an abort may still arrive.
pub const STALL_MS_MAX: usize = 14_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    CutClient,
    CutBroker,
    /// As `CutBroker`, but the requests on their way arrive long afterwards.
    Linger,
    Stall,
    RestartClient,
    MoveLeader,
    ToggleMinIsr,
    ToggleAcl,
    LimitBatches,
    CreateTopicAgain,
    WrapSequences,
    Reload,
    Forget,
    /// One of the host's own, such as a crash.
    Host(usize),
}

impl Fault {
    pub const ALL: &[Self] = &[
        Self::CutClient,
        Self::CutClient,
        Self::CutBroker,
        Self::CutBroker,
        Self::Linger,
        Self::Stall,
        Self::Stall,
        Self::RestartClient,
        Self::MoveLeader,
        Self::ToggleMinIsr,
        Self::ToggleAcl,
        Self::LimitBatches,
        Self::CreateTopicAgain,
        Self::WrapSequences,
        Self::Reload,
        Self::Forget,
        Self::Host(0),
        Self::Host(1),
        Self::Host(2),
        Self::Host(3),
        Self::Host(4),
        Self::Host(5),
        Self::Host(6),
        Self::Host(7),
    ];
}

impl<H: Host> World<H> {
    pub(super) fn inject(&mut self, fault: Fault) {
        let scene = &mut self.scene;
        let (now, client) = (scene.now, scene.chance.below(self.clients.len()));
        let topic = scene.chance.below(scene.plan.topics);
        let place = Place { topic, partition: scene.chance.below(scene.plan.partitions) };
        note!("FAULT {fault:?}, at client {client} or {place:?}");
        scene.judge.disturbed = true;
        match fault {
            Fault::CutClient | Fault::CutBroker | Fault::Linger | Fault::Stall => self.upset_network(fault),
            Fault::RestartClient => {
                self.clients[client].restart(scene);
                self.run_client(client);
            }
            Fault::MoveLeader => scene.cluster.move_leader(place, scene.chance.below(4)),
            Fault::ToggleMinIsr => scene.cluster.partition(place).under_min_isr ^= true,
            Fault::ToggleAcl if scene.cluster.denied.is_empty() => {
                scene.cluster.denied.push((client, topic));
                scene.judge.denials.push((client, topic, now));
            }
            Fault::ToggleAcl => self.grant_all(),
            Fault::LimitBatches => {
                scene.cluster.topics[topic].batch_records_max = scene.chance.pick(&[None, Some(1), Some(2)]);
            }
            Fault::CreateTopicAgain => {
                let old_id = scene.cluster.topic_id(topic).into_bytes();
                let met = &mut scene.judge.topics[topic].met;
                met.extend(met.is_empty().then_some((now, old_id)));
                scene.cluster.create_again(topic);
                scene.judge.topics[topic].deleted.push(now);
                scene.judge.topics[topic].lapses.push(now..now + PROOF_LASTS);
            }
            Fault::WrapSequences => self.wrap_sequences(client),
            Fault::Reload => {
                scene.plan.change_rules(topic, &mut scene.chance);
                note!("rules: {:?} with {:?}", scene.plan.actions, scene.plan.terms);
                for (history, action) in scene.judge.topics.iter_mut().zip(scene.plan.actions) {
                    history.reload(action, scene.plan.terms, now);
                }
                self.host.reload(scene);
            }
            Fault::Forget => {
                let partitions = scene.cluster.topics[topic].partitions.iter();
                let offsets = (0..).zip(partitions.map(|partition| partition.end_offset())).collect();
                let ends = Ends { topic_id: scene.cluster.topic_id(topic).into_bytes(), offsets };
                let is_blind = !scene.plan.reads_log || scene.chance.one_in(2);
                if self.host.forget(TOPICS[topic], (!is_blind).then_some(ends), now) {
                    scene.judge.topics[topic].forgotten_blind.extend(is_blind.then_some(now));
                    scene.judge.topics[topic].forgotten.push(now);
                }
            }
            Fault::Host(kind) => {
                let killed = self.host.inject(kind, scene);
                scene.judge.kills.extend(killed.map(|_| now));
                for connection in self.connections.iter_mut().filter(|open| Some(open.replica) == killed) {
                    connection.kill(scene);
                }
            }
        }
    }

    pub(super) fn calm_down(&mut self) {
        note!("faults stop");
        self.scene.stormy = false;
        self.bypasser.end_transaction(&mut self.scene);
        self.grant_all();
        for partition in self.scene.cluster.topics.iter_mut().flat_map(|topic| &mut topic.partitions) {
            partition.under_min_isr = false;
        }
        self.host.calm_down();
    }

    fn grant_all(&mut self) {
        self.scene.cluster.denied.clear();
        for (.., since) in &mut self.scene.judge.denials {
            *since = kdedup::dedup::Time(u64::MAX);
        }
    }

    fn upset_network(&mut self, fault: Fault) {
        let (chance, now) = (&mut self.scene.chance, self.scene.now);
        let at = chance.below(self.connections.len().max(1));
        let Some(connection) = self.connections.get_mut(at) else { return };
        let span_max = chance.pick(&[300, 2000, STALL_MS_MAX]);
        let span = chance.millis(span_max);
        match fault {
            Fault::CutClient => {
                connection.to_proxy.cut(chance, now);
                connection.to_client.cut(chance, now);
            }
            Fault::Stall => match chance.below(4) {
                0 => connection.to_proxy.stall(span, now),
                1 => connection.to_broker.stall(span, now),
                2 => connection.from_broker.stall(span, now),
                _ => connection.to_client.stall(span, now),
            },
            _ => {
                connection.from_broker.cut(chance, now);
                match fault {
                    Fault::Linger => connection.to_broker.stall(span, now),
                    _ => connection.to_broker.cut(chance, now),
                }
            }
        }
    }

    /// Stands for two billion records without a duplicate, by moving the client, its ledger and
    /// the broker on together.
    fn wrap_sequences(&mut self, client: usize) {
        let mut connections = self.connections.iter().filter(|connection| connection.client == client);
        let quiet =
            self.clients[client].awaits_nothing() && connections.all(|connection| connection.holds_nothing());
        self.host.inspect(|memory| {
            let scene = &mut self.scene;
            let (id, place, count) = quiet.then(|| self.clients[client].skip_sequences(scene))??;
            note!("client {client} skips {count} sequences");
            let partition =
                TopicPartition { topic: TOPICS[place.topic].into(), partition: place.partition as i32 };
            let mut state = at_once(memory.load(id, Some(&partition), scene.now)).unwrap();
            scene.cluster.skip_sequences(place, id, count);
            let ledger = state.ledgers.by_epoch.last_mut()?;
            // Under a fresh id the broker's sequences stay where they are.
            let upstream = if ledger.upstream.producer_id == id { count } else { 0 };
            (ledger.next, ledger.upstream.sequence) =
                (sequence_after(ledger.next, count), sequence_after(ledger.upstream.sequence, upstream));
            for old in &mut ledger.decisions {
                old.sequence = sequence_after(old.sequence, count);
                old.broker_sequence = sequence_after(old.broker_sequence, upstream);
                // A new name makes the journal take the decision whole.
                old.id = memory.unique();
            }
            let changed = Changed { producer: true, ledgers: Edited::All };
            assert!(at_once(memory.save(id, Some(&partition), state, changed, scene.now)).unwrap());
            memory.flush().ok()
        });
    }
}
