//! What one run is like. Each takes a few kinds of fault, so that rare pairs of them meet often
//! and no kind hides what another would show.

use std::time::Duration;

use kdedup::rules::{Action, Rule, Rules, Scope, WindowFrom};

use super::chance::Chance;
use super::faults::Fault;
use crate::kafka::{PARTITIONS, TOPICS};

#[derive(Debug)]
pub struct Plan {
    pub clients: usize,
    pub topics: usize,
    pub partitions: usize,
    pub keys: usize,
    pub tombstones: bool,
    pub keyless: bool,
    /// Clients now and then fall silent for longer than brokers and the proxy remember them.
    pub long_silences: bool,
    pub request_timeout: Duration,
    pub latency_ms: usize,
    pub actions: [Option<Action>; TOPICS.len()],
    pub window: Duration,
    pub window_from: WindowFrom,
    pub scope: Scope,
    /// So low that larger compressed batches pass unread.
    pub low_decompression_limit: bool,
    pub faults: Vec<Fault>,
    /// A fault follows one step in so many, and a mishap strikes one write in so many.
    pub fault_odds: usize,
    pub mishap_odds: Option<usize>,
    pub stormy_steps: usize,
}

pub const ACTIONS: &[Option<Action>] =
    &[Some(Action::Drop), Some(Action::Drop), Some(Action::Tag), Some(Action::Observe), None];

impl Plan {
    pub fn choose(chance: &mut Chance) -> Self {
        let tombstones = chance.one_in(4);
        Self {
            clients: 1 + chance.below(3),
            topics: chance.pick(&[1, 1, TOPICS.len()]),
            partitions: 1 + chance.below(PARTITIONS),
            keys: chance.pick(&[2, 6, 16, 60]),
            tombstones,
            keyless: chance.one_in(3),
            long_silences: chance.one_in(6),
            request_timeout: Duration::from_secs(chance.pick(&[1, 4, 30])),
            latency_ms: chance.pick(&[1, 10, 100]),
            actions: TOPICS.map(|_| if chance.one_in(3) { chance.pick(ACTIONS) } else { Some(Action::Drop) }),
            window: Duration::from_secs(chance.pick(&[1, 20, 3600, 3600])),
            window_from: if chance.one_in(5) { WindowFrom::Seen } else { WindowFrom::Written },
            scope: if chance.one_in(5) { Scope::Partition } else { Scope::Topic },
            // A tombstone that cannot be read cannot be honoured.
            low_decompression_limit: !tombstones && chance.one_in(20),
            faults: (0..chance.below(6)).map(|_| chance.pick(Fault::ALL)).collect(),
            fault_odds: chance.pick(&[8, 20, 50]),
            mishap_odds: chance.pick(&[None, None, Some(4), Some(12)]),
            stormy_steps: 60 + chance.below(240),
        }
    }

    pub fn rules(&self) -> Rules {
        let rules = TOPICS.iter().zip(self.actions).filter_map(|(topic, action)| {
            Some(Rule {
                topics: vec![topic.parse().unwrap()],
                action: action?,
                window: self.window,
                window_from: self.window_from,
                scope: self.scope,
                ..Rule::default()
            })
        });
        Rules::new(rules.collect())
    }
}
