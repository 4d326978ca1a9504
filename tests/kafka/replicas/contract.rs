//! What the decisions rely on, asked of every store. Each scenario has two replicas.

use std::collections::HashSet;
use std::time::Duration;

use futures_util::future::join_all;
use kdedup::dedup::{
    Catalog as _, Changed, Claim, ClaimState, Ends, InTransaction, Probe, Producers as _, Settlement,
    TopicPartition, Twin, Unsure, Windows as _,
};
use kdedup::rules::Identified;
use kdedup::store::Store;

use super::comparison::answers_as_the_embedded_store_does;
use super::{ALL_CHANGED, Desk, REMEMBER, STRICT, WINDOW, embedded, eventually, join, keys};
use crate::support::valkey::{self, Form, Servers};

const SECOND: Duration = Duration::from_secs(1);

#[tokio::test]
async fn the_embedded_store() {
    let store = embedded().await;
    keeps_the_contract(&store, &store).await;
}

#[tokio::test]
async fn one_redis() {
    shared(&Servers::start(Form::Single, valkey::redis(), "")).await;
}

#[tokio::test]
async fn a_cluster() {
    let servers = Servers::start(Form::Cluster, valkey::newest(), "");
    let store = shared(&servers).await;
    let hot = Desk::warm(&store, "hot").await;
    hot.write(&keys(0..6000)).await;
    for node in servers.primaries() {
        let shards: Vec<String> = servers.call(node, &["KEYS", &format!("*:window:{:032x}", hot.window.0)]);
        assert_eq!(shards.len(), 2, "one topic is spread evenly over the primaries");
    }
}

async fn shared(servers: &Servers) -> Store {
    let url = servers.url();
    let (one, other) = tokio::join!(join(&url), join(&url));
    keeps_the_contract(&one, &other).await;
    let desk = Desk::warm(&one, "late").await;
    let late = Claim { expires_at: desk.now, ..desk.new_claim() };
    assert!(one.claim(&late, &keys([1]), STRICT, desk.now).await.is_err());
    desk.settle(&late, REMEMBER).await;
    assert_eq!(desk.twins(&keys([1])).await, []);
    for seed in 1..=8 {
        answers_as_the_embedded_store_does(&one, seed).await;
    }
    one
}

async fn keeps_the_contract(one: &Store, other: &Store) {
    assert_eq!((one.seed(), one.history()), (other.seed(), other.history()));
    let numbers: HashSet<_> = (0..1000).flat_map(|_| [one.unique(), other.unique()]).collect();
    assert!(
        numbers.len() == 2000 && numbers.iter().all(|number| *number != 0 && !numbers.contains(&!number))
    );
    macro_rules! run {
        ($($scenario:ident),*) => {$(
            let desk = Desk::warm(one, stringify!($scenario)).await;
            $scenario(&desk, &desk.at(other).await).await;
        )*};
    }
    run!(
        only_a_remembered_claim_is_written,
        one_of_many_racing_claims_finds_no_twin,
        entries_leave_with_the_window_unless_seen,
        a_key_is_held_until_its_floor_has_risen,
        a_transaction_is_settled_whole,
        an_expired_claim_is_handed_over_once,
        a_large_batch_is_held_whole,
        producers_change_by_compare_and_set,
        forgetting_replaces_the_window
    );
    let cold = Desk::open(one, "cold").await;
    assert!(cold.info().await.unwrap().backfill.is_some_and(|backfill| backfill.cold));
    let findings = one.claim(&cold.new_claim(), &keys([1]), STRICT, cold.now).await.unwrap();
    assert_eq!(findings.coverage.lacks, Some(Unsure::Warming));
    assert_eq!(Desk::open(other, "cold").await.window, cold.window);

    cold.pass_first("unseen", keys([1])[0]).await;
    assert!(Desk::open(other, "unseen").await.has_unproven(keys([1])[0]).await);

    let brokers = vec![(1, "broker".to_owned(), 9092)];
    one.save_brokers(brokers.clone()).await.unwrap();
    eventually("the brokers", async || (other.brokers() == brokers).then_some(())).await;
}

async fn only_a_remembered_claim_is_written(one: &Desk, other: &Desk) {
    let (kept, released, leader_only) = (one.new_claim(), one.new_claim(), one.new_claim());
    assert_eq!(one.claim(&kept, &keys([1, 2, 1]), STRICT).await, [(2, Twin::SameBatch)]);
    one.claim(&released, &keys([3]), STRICT).await;
    one.claim(&leader_only, &keys([4]), STRICT).await;
    assert_eq!(other.twins(&keys([9, 2, 3])).await, [(1, Twin::Claimed(kept)), (2, Twin::Claimed(released))]);
    assert_eq!(other.store.claim_state(kept.id).await.unwrap(), Some(ClaimState::InFlight));

    other.settle(&kept, REMEMBER).await;
    one.settle(&released, Settlement::Release).await;
    one.settle(&leader_only, Settlement::Remember { replicated: false, end_offset: None }).await;
    // Only the first settlement counts.
    one.settle(&kept, Settlement::Release).await;
    other.settle(&released, REMEMBER).await;
    assert_eq!(other.store.claim_state(kept.id).await.unwrap(), None);
    let (later, written) = (other.after(SECOND), |replicated| Twin::Written { date: one.now, replicated });
    assert_eq!(later.twins(&keys(1..5)).await, [(0, written(true)), (1, written(true)), (3, written(false))]);
    let (lenient, strict) = (later.new_claim(), later.new_claim());
    later.claim(&lenient, &keys([4]), Probe::Lenient).await;
    later.claim(&strict, &keys([4]), STRICT).await;
    assert_eq!(later.twins(&keys([4])).await, [(0, written(false)), (0, Twin::Claimed(strict))]);
}

async fn one_of_many_racing_claims_finds_no_twin(one: &Desk, other: &Desk) {
    let (keys, mut unopposed) = (keys(0..300), vec![0; 300]);
    let race = async |desk: &Desk| desk.claim(&desk.new_claim(), &keys, STRICT).await;
    for twins in join_all([one, other].repeat(4).into_iter().map(race)).await {
        let opposed: HashSet<_> = twins.iter().map(|&(position, _)| position as usize).collect();
        (0..300).filter(|position| !opposed.contains(position)).for_each(|position| unopposed[position] += 1);
    }
    assert_eq!(unopposed, [1; 300]);
}

async fn entries_leave_with_the_window_unless_seen(one: &Desk, other: &Desk) {
    one.write(&keys([1, 2])).await;
    let open = one.new_claim();
    one.claim(&open, &keys([3]), STRICT).await;
    let midway = other.after(WINDOW / 2);
    midway.store.extend(midway.window, &keys([2, 3]), midway.now).await.unwrap();
    assert_eq!(other.after(WINDOW - SECOND).written(&keys([1, 2])).await, [0, 1]);
    let late = other.after(WINDOW);
    late.write(&keys(10..200)).await;
    assert_eq!(
        late.twins(&keys(1..4)).await,
        [(1, Twin::Written { date: midway.now, replicated: true }), (2, Twin::Claimed(open))]
    );
}

async fn a_key_is_held_until_its_floor_has_risen(one: &Desk, other: &Desk) {
    one.write(&keys(1..6)).await;
    let claims = [(); 4].map(|()| other.new_claim());
    for (claim, key) in claims.iter().zip(keys(1..5)) {
        other.store.hold_keys(claim, &[Identified::key_of(key)], other.now).await.unwrap();
    }
    assert_eq!(one.written(&keys(1..6)).await, [4]);
    // Only a claim that is remembered leaves the floor to its caller, who here has not raised it.
    other.settle(&claims[3], Settlement::Unplaced).await;
    other.settle(&claims[1], Settlement::Doubt { expires_at: other.now + WINDOW }).await;
    // A batch that was turned down at once has set nothing back.
    let turned_down = other.new_claim();
    other.store.hold_keys(&turned_down, &[Identified::key_of(keys([5])[0])], other.now).await.unwrap();
    other.settle(&turned_down, Settlement::Release).await;
    for (claim, settlement) in
        claims.iter().zip([REMEMBER, Settlement::Release, Settlement::UNPROVEN, REMEMBER])
    {
        other.settle(claim, settlement).await;
    }
    assert_eq!(one.written(&keys(1..6)).await, [0, 4]);

    other.learn_deletes(&keys([5]), 200).await;
    assert_eq!(one.written(&keys(1..6)).await, [0]);
}

async fn a_transaction_is_settled_whole(one: &Desk, other: &Desk) {
    for (first, settlement, written) in [(0, Settlement::Release, vec![]), (10, REMEMBER, vec![0, 1])] {
        let serial = one.store.unique();
        let claims = [(); 3].map(|()| Claim {
            owner: Some((7, 0)),
            transaction: InTransaction::Of(serial),
            ..one.new_claim()
        });
        for (claim, key) in claims.iter().zip(first..) {
            one.claim(claim, &keys([key]), STRICT).await;
        }
        let expires_at = one.now + 2 * WINDOW;
        for claim in &claims[..2] {
            one.settle(claim, Settlement::Join { expires_at, end_offset: None }).await;
        }
        let joined = Claim { state: ClaimState::Joined, expires_at, ..claims[0] };
        assert_eq!(other.twins(&keys([first])).await, [(0, Twin::Claimed(joined))]);
        other.store.finish(serial, settlement, one.now + 10 * SECOND).await.unwrap();
        // The window runs from the write, not from the commit.
        assert_eq!(one.after(WINDOW - SECOND).written(&keys(first..first + 3)).await, written);
        assert!(one.after(WINDOW).written(&keys(first..first + 3)).await.is_empty());
        assert_eq!(one.twins(&keys([first + 2])).await, [(0, Twin::Claimed(claims[2]))]);
    }
}

async fn an_expired_claim_is_handed_over_once(one: &Desk, other: &Desk) {
    one.write(&keys([0])).await;
    let claim = one.new_claim();
    one.claim(&claim, &keys(0..50), STRICT).await;
    one.store.hold_keys(&claim, &keys(90..99), one.now).await.unwrap();
    assert!(other.store.take_expired().await.unwrap().is_empty());
    one.settle(&claim, Settlement::Doubt { expires_at: one.now - SECOND }).await;
    let (first, second) = tokio::join!(one.store.take_expired(), other.store.take_expired());
    let [expired] = &[first.unwrap(), second.unwrap()].concat()[..] else { panic!("not handed over once") };
    assert_eq!((expired.claim.id, &*expired.topic), (claim.id, &*one.topic));
    assert_eq!(expired.look_from.map(|position| position.offset), Some(100));
    assert_eq!(HashSet::<_>::from_iter(expired.identities.clone()), HashSet::from_iter(keys(1..50)));
    assert_eq!(HashSet::<_>::from_iter(expired.keys.clone()), HashSet::from_iter(keys(90..99)));
    assert_eq!(other.store.claim_state(claim.id).await.unwrap(), Some(ClaimState::InDoubt));
    other.settle(&claim, Settlement::Release).await;
    assert_eq!(one.twins(&keys(1..50)).await, []);
}

async fn a_large_batch_is_held_whole(one: &Desk, other: &Desk) {
    one.write(&keys((0..30_000).step_by(2))).await;
    for _ in 0..2 {
        assert_eq!(other.twins(&keys(0..30_000)).await.len(), 15_000);
        assert!(other.written(&keys(0..30_000)).await.into_iter().eq((0..30_000).step_by(2)));
    }
    let windows = other.store.status().await.windows;
    assert_eq!(windows.iter().find(|window| window.topic == one.topic).unwrap().keys, 15_000);
}

async fn producers_change_by_compare_and_set(one: &Desk, other: &Desk) {
    let partitions = [0, 1].map(|partition| TopicPartition { topic: "t".into(), partition });
    let load = async |desk: &Desk, index: usize| {
        desk.store.load(7, Some(&partitions[index]), desk.now).await.unwrap()
    };
    let save = async |desk: &Desk, index: usize, state| {
        desk.store.save(7, Some(&partitions[index]), state, ALL_CHANGED, desk.now).await.unwrap()
    };
    let (mut first, rival) = (load(one, 0).await, load(other, 0).await);
    (first.producer.issued_in, first.ledgers.oldest_epoch) = (Some(1), 3);
    assert!(save(one, 0, first).await && !save(other, 0, rival).await);

    // Two partitions do not contend. Saving the same ledgers again is a change all the same.
    let (first, second) = (load(one, 0).await, load(other, 1).await);
    assert_eq!(
        (first.ledgers.oldest_epoch, second.ledgers.oldest_epoch, second.producer.issued_in),
        (3, 0, Some(1))
    );
    let save_ledgers = async |desk: &Desk, index: usize, state| {
        let changed = Changed { producer: false, ..ALL_CHANGED };
        desk.store.save(7, Some(&partitions[index]), state, changed, desk.now).await.unwrap()
    };
    assert!(save_ledgers(one, 0, first.clone()).await && save_ledgers(other, 1, second).await);
    assert!(!save_ledgers(one, 0, first).await);

    let (stale, mut head) = (load(one, 1).await, other.store.load(7, None, other.now).await.unwrap());
    head.producer.epoch = 1;
    assert!(
        other.store.save(7, None, head, ALL_CHANGED, other.now).await.unwrap() && !save(one, 1, stale).await
    );
}

async fn forgetting_replaces_the_window(one: &Desk, other: &Desk) {
    one.write(&keys([1])).await;
    let in_flight = other.new_claim();
    other.claim(&in_flight, &keys([2]), STRICT).await;
    let ends = Ends { topic_id: [1; 16], offsets: [(0, 500)].into() };
    one.store.forget(&one.topic, Some(ends.clone())).await.unwrap();
    let next = Desk::open(&other.store, &one.topic).await;
    next.write(&keys([3])).await;
    let drops = async || {
        let findings = next.store.claim(&next.new_claim(), &keys([3]), Probe::Look, next.now).await.unwrap();
        findings.coverage.floor <= next.now
    };
    assert!(!drops().await, "the write in flight may be a tombstone, and land behind the twin");
    other.settle(&in_flight, REMEMBER).await;
    assert!(drops().await);
    assert_eq!(next.twins(&keys([1, 2])).await, []);
    assert_eq!(next.info().await.unwrap().forgotten.unwrap().ends, Some(ends));
    assert!(one.store.learn(one.window, &[(keys([1])[0], one.now)], true, one.now).await.is_err());
}
