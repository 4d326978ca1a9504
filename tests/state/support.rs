//! Drives a store as the exchange does, with a broker that acknowledges everything.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};
use std::time::Duration;

use futures_util::FutureExt;
use kdedup::dedup::{
    self, Access, Attempt, Contents, Durability, Earlier, FreshId, Offer, Outcome, Patience, Step, Store,
    Time, TopicPartition,
};
use kdedup::rules::value::NoRegistry;
use kdedup::rules::{Fingerprint, Identifier, Rule, Rules};
use kdedup::wire::batch::{self, Batch, Numbering};
use kdedup::wire::codec::Codec;
use kdedup::wire::record;

pub const TOPIC: &str = "orders";
pub const TOPIC_ID: [u8; 16] = [7; 16];

pub fn rules(identity: &str, window: Duration) -> Rules {
    let (topics, identity) = (vec![TOPIC.parse().unwrap()], identity.parse().unwrap());
    Rules::new(vec![Rule { topics, identity, window, ..Rule::default() }])
}

/// The embedded store's decisions never wait.
pub fn ready<T>(future: impl Future<Output = T>) -> T {
    future.now_or_never().expect("ready at once")
}

/// A record is `key=value`, or `-key` for a tombstone. Any other is both key and value.
pub fn batch(keys: &[impl AsRef<[u8]>], numbering: Numbering, transactional: bool) -> Vec<u8> {
    let mut plain = Vec::new();
    for (index, text) in (0..).zip(keys.iter().map(AsRef::as_ref)) {
        let (key, value) = match (text.strip_prefix(b"-"), text.iter().position(|&byte| byte == b'=')) {
            (Some(key), _) => (key, None),
            (None, Some(at)) => (&text[..at], Some(&text[at + 1..])),
            (None, None) => (text, Some(text)),
        };
        record::encode(index, Some(key), value, &[], &mut plain);
    }
    batch::encode(&plain, keys.len() as i32, Codec::None, numbering, transactional, 0).unwrap()
}

pub fn offer(
    store: &impl Store,
    keys: &[&str],
    numbering: Numbering,
    transactional: Option<u64>,
    now: Time,
) -> Offered {
    offer_batch(store, &batch(keys, numbering, transactional.is_some()), transactional, now)
}

fn contents(store: &impl Store, batch: &Batch<'_>) -> Contents {
    let history = store.history();
    let rule = history.rules().find(TOPIC);
    let identifier = rule.map(|rule| Identifier::new(rule, &NoRegistry, 0, store.seed()));
    Contents::read(batch, batch.payload(), identifier, store.seed()).unwrap()
}

pub fn identity(store: &impl Store, record: &str) -> Fingerprint {
    contents(store, &Batch::parse(&batch(&[record], Numbering::NONE, false)).unwrap()).identities[0]
}

pub fn offer_batch(store: &impl Store, batch: &[u8], transactional: Option<u64>, now: Time) -> Offered {
    let batch = Batch::parse(batch).unwrap();
    let (history, contents) = (store.history(), contents(store, &batch));
    let rule = history.rules().find(TOPIC).map(Arc::as_ref);
    let offer = Offer {
        partition: &TopicPartition { topic: TOPIC.into(), partition: 0 },
        access: Access::Confirmed(TOPIC_ID),
        rule,
        drop_history: history.drop_history(TOPIC),
        client_id: "test",
        numbering: batch.header.numbering,
        transactional,
        joins_by_writing: true,
        contents: &contents,
        earlier: Earlier::Fine,
        patience: Patience::Retries,
        fresh_id: FreshId::Unasked,
        lease: Duration::from_secs(30),
    };
    let (step, _) = ready(dedup::decide(store, &offer, now));
    store.flush().unwrap();
    Offered { step, contents }
}

#[derive(Debug)]
pub struct Offered {
    pub step: Step,
    contents: Contents,
}

pub struct Sent {
    attempt: Attempt,
    pub contents: Contents,
}

impl std::ops::Deref for Sent {
    type Target = Attempt;

    fn deref(&self) -> &Attempt {
        &self.attempt
    }
}

pub fn attempt(Offered { step, contents }: Offered) -> Sent {
    match step {
        Step::Go(attempt) => Sent { attempt, contents },
        other => panic!("the batch was not decided: {other:?}"),
    }
}

pub fn acknowledge(store: &impl Store, sent: &Sent, now: Time) {
    // One log for all tests, beyond the offsets that any fixture has.
    static LOG_END: AtomicI64 = AtomicI64::new(1 << 20);
    if sent.kept == 0 {
        assert!(ready(dedup::answer_dropped(store, sent, now)).unwrap().is_some());
    } else {
        let base_offset = Some(LOG_END.fetch_add(sent.kept.into(), Ordering::Relaxed));
        let written = Outcome::Written { base_offset, durability: Durability::Replicated };
        ready(dedup::settle(store, (sent, &sent.contents), written, now)).unwrap();
    }
    store.flush().unwrap();
}

/// Writes a plain batch, and returns the keys that reach the log.
pub fn write<'a>(store: &impl Store, keys: &[&'a str], now: Time) -> Vec<&'a str> {
    let attempt = attempt(offer(store, keys, Numbering::NONE, None, now));
    acknowledge(store, &attempt, now);
    let mut dropped = attempt.verdicts.indexes().peekable();
    (0..).zip(keys).filter(|(index, _)| dropped.next_if_eq(index).is_none()).map(|(_, key)| *key).collect()
}
