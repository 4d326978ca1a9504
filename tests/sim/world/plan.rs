//! What one run is like. Each takes a few kinds of fault, so that rare pairs of them meet often
//! and no kind hides what another would show.

use std::sync::LazyLock;
use std::time::Duration;

use kdedup::rules::{Action, Match, Rule, Rules, Scope, WindowFrom};
use strum::VariantArray;

use super::chance::Chance;
use super::faults::Fault;
use super::judge::model::{Identity, Terms};
use crate::kafka::{PARTITIONS, TOPICS};

#[derive(Debug)]
pub struct Plan {
    pub clients: usize,
    pub topics: usize,
    pub partitions: usize,
    pub keys: usize,
    /// Only then do a key's records have an order.
    pub keys_keep_partition: bool,
    /// Events take their ids from so few that values come back: A, B, A. Otherwise each has its own.
    pub recurring_ids: Option<usize>,
    pub tombstones: Tombstones,
    /// Some records lack a key, and some a header.
    pub incomplete: bool,
    /// Applications abort some transactions of their own accord.
    pub aborts: bool,
    /// One batch in so many starts a replay.
    pub replay_odds: usize,
    /// Clients now and then fall silent for longer than brokers and the proxy remember them.
    pub long_silences: bool,
    pub request_timeout: Duration,
    pub latency_ms: usize,
    pub actions: [Option<Action>; TOPICS.len()],
    pub terms: Terms,
    pub window_from: WindowFrom,
    /// Whether the proxy may read the log.
    pub reads_log: bool,
    /// Whether it also learns what is written past it.
    pub follows: bool,
    /// A producer writes straight to the brokers after one step in so many.
    pub bypass_odds: Option<usize>,
    /// The proxy is told only to observe, and every counter keeps moving. The judge must object.
    pub pretends: bool,
    /// So low that larger compressed batches pass unread.
    pub low_decompression_limit: bool,
    /// One proxy has so little memory that it evicts.
    pub tight_memory: bool,
    /// One proxy has a disk, and moves there whatever it has. `tight_memory` may then be that disk's.
    pub spills: bool,
    pub faults: Vec<Fault>,
    /// A fault follows one step in so many, and a mishap strikes one write in so many.
    pub fault_odds: usize,
    pub mishap_odds: Option<usize>,
    pub stormy_steps: usize,
}

/// Whether there are any, and whether they carry the event's id in a header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tombstones {
    None,
    Bare,
    Named,
    Mixed,
}

const IDENTITIES: &[(Identity, &str)] = &[
    (Identity::Key, "key"),
    (Identity::Key, "key"),
    (Identity::Value, "value"),
    (Identity::Header, "header:i"),
    (Identity::Json, "json:/i"),
    (Identity::JsonExcept, "json-except:/t"),
    (Identity::KeyAndJson, "key+json:/i"),
    (Identity::KeyAndHeader, "key+header:i"),
];

static FORCED_MATCH: LazyLock<Option<Match>> = LazyLock::new(|| {
    let label = std::env::var("KDEDUP_SIM_MATCH").ok()?;
    let kind = Match::VARIANTS.iter().find(|kind| kind.into_str() == label);
    Some(*kind.expect("KDEDUP_SIM_MATCH is any or latest"))
});

pub const ACTIONS: &[Option<Action>] =
    &[Some(Action::Drop), Some(Action::Drop), Some(Action::Tag), Some(Action::Observe), None];

impl Plan {
    pub fn choose(chance: &mut Chance) -> Self {
        let identity = chance.pick(IDENTITIES).0;
        let tombstones = match chance.one_in(2) {
            true => chance.pick(&[Tombstones::Bare, Tombstones::Named, Tombstones::Mixed]),
            false => Tombstones::None,
        };
        let by_key = identity == Identity::Key;
        let reads_log = !chance.one_in(3);
        let follows = reads_log && !chance.one_in(4);
        Self {
            clients: 1 + chance.below(3),
            topics: chance.pick(&[1, 1, TOPICS.len()]),
            partitions: 1 + chance.below(PARTITIONS),
            keys: chance.pick(if by_key { &[2, 6, 16, 60] } else { &[1, 2, 4, 12] }),
            keys_keep_partition: !by_key || tombstones != Tombstones::None,
            recurring_ids: chance.pick(&[None, None, None, Some(2), Some(3), Some(16)]),
            tombstones,
            incomplete: chance.one_in(3),
            aborts: true,
            replay_odds: chance.pick(&[2, 4, 4]),
            long_silences: chance.one_in(6),
            request_timeout: Duration::from_secs(chance.pick(&[1, 4, 30])),
            latency_ms: chance.pick(&[1, 10, 100]),
            actions: TOPICS.map(|_| if chance.one_in(3) { chance.pick(ACTIONS) } else { Some(Action::Drop) }),
            terms: Terms {
                identity,
                matching: choose_match(chance),
                scope: if chance.one_in(5) { Scope::Partition } else { Scope::Topic },
                window: Duration::from_secs(chance.pick(&[1, 20, 3600, 3600])),
            },
            window_from: if chance.one_in(5) { WindowFrom::Seen } else { WindowFrom::Written },
            reads_log,
            follows,
            bypass_odds: chance.pick(&[None, None, Some(8), Some(30)]).filter(|_| follows),
            pretends: false,
            low_decompression_limit: chance.one_in(12),
            tight_memory: chance.one_in(8),
            spills: chance.one_in(3),
            faults: (0..chance.below(6)).map(|_| chance.pick(Fault::ALL)).collect(),
            fault_odds: chance.pick(&[8, 20, 50]),
            mishap_odds: chance.pick(&[None, None, Some(4), Some(12)]),
            stormy_steps: 60 + chance.below(240),
        }
    }

    /// What an operator changes for a reload.
    pub fn change_rules(&mut self, topic: usize, chance: &mut Chance) {
        match chance.below(12) {
            0..3 => self.terms.window = Duration::from_secs(chance.pick(&[1, 20])),
            3 => self.terms.matching = choose_match(chance),
            4 if self.keys_keep_partition => self.terms.identity = chance.pick(IDENTITIES).0,
            _ => self.actions[topic] = chance.pick(ACTIONS),
        }
    }

    pub fn rules(&self) -> Rules {
        let Terms { identity, matching, scope, window } = self.terms;
        let (_, identity) = IDENTITIES.iter().find(|known| known.0 == identity).unwrap();
        let rules = TOPICS.iter().zip(self.actions).filter_map(|(topic, action)| {
            Some(Rule {
                topics: vec![topic.parse().unwrap()],
                identity: identity.parse().unwrap(),
                matching,
                action: if self.pretends { Action::Observe } else { action? },
                window,
                window_from: self.window_from,
                scope,
                ..Rule::default()
            })
        });
        Rules::new(rules.collect())
    }
}

/// The choice is made even if it is overruled, so that a seed's other choices stay the same.
fn choose_match(chance: &mut Chance) -> Match {
    FORCED_MATCH.unwrap_or(chance.pick(Match::VARIANTS))
}
