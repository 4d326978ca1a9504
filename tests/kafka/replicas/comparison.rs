//! The scripts against the embedded store, on random sequences of every call that a window takes.

use std::collections::BTreeSet;
use std::time::Duration;

use kdedup::dedup::floor::{Marking, Place};
use kdedup::dedup::{Claim, InTransaction, Probe, Settlement, Time, Twin, Windows as _};
use kdedup::rules::{Action, Fingerprint, Identified};
use kdedup::store::Store;

use super::{Desk, REMEMBER, WINDOW, embedded, keys};
use crate::support::unique;

const STEPS: u64 = 500;

#[derive(Debug)]
enum Call {
    /// Claims the identities, and holds the keys.
    Claim(Claim, Probe, Vec<Fingerprint>, Vec<Fingerprint>),
    Settle(Claim, Settlement),
    Finish(u64, Settlement),
    Learn(Vec<(Fingerprint, Time)>, bool),
    Extend(Vec<Fingerprint>),
    Mark(Vec<Marking>),
    KeyStates(Vec<(Fingerprint, Fingerprint)>),
}

/// A few identities and keys, over several windows' time. The calls are far ahead of the clock, so
/// that only they say what time it is.
pub async fn answers_as_the_embedded_store_does(store: &Store, seed: u64) {
    let (mut rng, topic) = (fastrand::Rng::with_seed(seed), unique("random"));
    let mut desks = [Desk::warm(&embedded().await, &topic).await, Desk::warm(store, &topic).await];
    let (mut now, mut open, mut telling) = (desks[0].now + 2 * WINDOW, Vec::new(), 0);
    for step in 1..=STEPS {
        now = now + Duration::from_secs(rng.u64(1..40));
        desks.iter_mut().for_each(|desk| desk.now = now);
        let transaction = rng.bool().then(|| seed << 32 | (step / 40 + 1));
        let claim = Claim {
            id: seed << 32 | step,
            transaction: transaction.map_or(InTransaction::No, InTransaction::Of),
            expires_at: now + 99 * WINDOW,
            ..desks[0].new_claim()
        };
        let call = choose(&mut rng, claim, &mut open);
        let (expected, found) = (make(&desks[0], &call).await, make(&desks[1], &call).await);
        assert_eq!(found, expected, "seed {seed}, step {step}: {call:?}");
        telling += u64::from(!found.is_empty());
    }
    assert!(telling > STEPS / 5, "only {telling} calls had anything to compare");
}

fn choose(rng: &mut fastrand::Rng, claim: Claim, open: &mut Vec<Claim>) -> Call {
    let now = claim.made_at;
    let mut some = |range: std::ops::Range<u32>| {
        keys(Vec::from_iter((0..rng.u32(1..9)).map(|_| rng.u32(range.clone()))))
    };
    let (identities, record_keys) = (some(0..60), some(100..112));
    let pairs = record_keys.iter().copied().zip(identities.iter().copied());
    let ago = |rng: &mut fastrand::Rng| now - Duration::from_secs(rng.u64(..WINDOW.as_secs() * 5 / 4));
    match rng.u32(..16) {
        ..4 if !open.is_empty() => {
            let (claim, expires_at) = (open.remove(rng.usize(..open.len().min(3))), claim.expires_at);
            let lasting = [Settlement::Unplaced, Settlement::Doubt { expires_at }];
            let found = Settlement::Found { date: claim.made_at - Duration::from_secs(rng.u64(..15)) };
            let ending = [REMEMBER, REMEMBER, found, Settlement::UNPROVEN, Settlement::Release];
            let joining =
                claim.transaction.serial().map(|_| Settlement::Join { expires_at, end_offset: None });
            let settlement =
                rng.choice([&lasting[..], &ending, joining.as_slice(), joining.as_slice()].concat()).unwrap();
            open.extend(lasting.contains(&settlement).then_some(claim));
            Call::Settle(claim, settlement)
        }
        4 => {
            let serial = claim.id >> 32 << 32 | (claim.id as u32 as u64 / 40 + rng.u64(..2));
            Call::Finish(serial, rng.choice([REMEMBER, Settlement::Release]).unwrap())
        }
        5 => Call::Learn(identities.into_iter().map(|identity| (identity, ago(rng))).collect(), rng.bool()),
        6 => Call::Extend(identities),
        7..10 => {
            let marking = |(key, identity)| {
                let record = Identified {
                    fault: None,
                    identity: (rng.u8(..4) > 0).then_some(identity),
                    key: Some(key),
                    tombstone: false,
                };
                let partition = rng.choice([Some(0), Some(0), Some(0), Some(1), None]).unwrap();
                let place = Place {
                    partition,
                    offset: rng.i64(..8).rem_euclid(8) << (rng.u8(..2) * 33),
                    date: ago(rng),
                };
                match rng.u8(..6) {
                    0 => Some(Marking::unplaced(key, now)),
                    1 => Some(Marking::repeat(
                        key,
                        identity,
                        [Action::Tag, Action::Observe][rng.usize(..2)],
                        now,
                    )),
                    kind => Marking::placed(&record, place, kind < 4, now),
                }
            };
            Call::Mark(pairs.filter_map(marking).collect())
        }
        10..13 => Call::KeyStates(pairs.collect()),
        _ => {
            let probe =
                rng.choice([Probe::Strict, Probe::Strict, Probe::Lenient, Probe::All, Probe::Look]).unwrap();
            open.push(claim);
            Call::Claim(
                claim,
                probe,
                identities,
                record_keys[..rng.usize(..=record_keys.len().min(2))].to_vec(),
            )
        }
    }
}

/// The answer, in words that do not depend on the window's id or on an order that means nothing.
async fn make(desk: &Desk, call: &Call) -> BTreeSet<String> {
    let (store, window, now) = (&desk.store, desk.window, desk.now);
    let name = |claim: &Claim| format!("claim {} {:?}", claim.id, claim.state);
    let mut answer = BTreeSet::new();
    match call {
        Call::Claim(claim, probe, identities, keys) => {
            let claim = Claim { window, ..*claim };
            for (position, twin) in desk.claim(&claim, identities, *probe).await {
                let twin = if let Twin::Claimed(other) = twin { name(&other) } else { format!("{twin:?}") };
                answer.insert(format!("{position}: {twin}"));
            }
            if !keys.is_empty() {
                store.hold_keys(&claim, keys, now).await.unwrap();
            }
        }
        Call::Settle(claim, settlement) => {
            desk.settle(claim, *settlement).await;
            answer.extend(store.claim_state(claim.id).await.unwrap().map(|state| format!("{state:?}")));
        }
        Call::Finish(serial, settlement) => store.finish(*serial, *settlement, now).await.unwrap(),
        Call::Learn(dated, replicated) => {
            let known = store.learn(window, dated, *replicated, now).await.unwrap();
            answer.extend(known.iter().map(|known| format!("{known:?}")));
        }
        Call::Extend(identities) => store.extend(window, identities, now).await.unwrap(),
        Call::Mark(markings) => store.mark(window, markings, now).await.unwrap(),
        Call::KeyStates(pairs) => {
            for (position, state) in store.key_states(window, pairs, now).await.unwrap().iter().enumerate() {
                answer.extend(state.holders.iter().map(|holder| format!("{position}: {}", name(holder))));
                let marks = [state.floor, state.place, state.tagged, state.observed].into_iter().enumerate();
                answer
                    .extend(marks.filter_map(|(kind, mark)| Some(format!("{position}: {kind} {:?}", mark?))));
            }
        }
    }
    answer
}
