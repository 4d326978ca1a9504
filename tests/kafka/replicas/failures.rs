//! A shared store that loses writes, is away, or is not the same for all replicas.

use std::time::Duration;

use kdedup::dedup::floor::Marking;
use kdedup::dedup::{
    Catalog as _, Claim, InTransaction, ProducerState, Producers as _, Settlement, Unclaimed, Windows as _,
};
use kdedup::rules::{Identified, Rule, Rules};
use kdedup::store::Store;

use super::{ALL_CHANGED, Desk, STRICT, WINDOW, eventually, join, keys, rules, try_join};
use crate::support::process::Signal;
use crate::support::valkey::{self, Form, Servers, balance};

/// Where a replica reaches the store through a balancer that can be frozen.
const DETOUR: &str = "127.0.0.21";

async fn trust(store: &Store, producer: i64) -> ProducerState {
    let mut state = store.load(producer, None, store.clock().now()).await.unwrap();
    state.producer.issued_in = Some(1);
    assert!(store.save(producer, None, state, ALL_CHANGED, store.clock().now()).await.unwrap());
    store.load(producer, None, store.clock().now()).await.unwrap()
}

/// `None` while the store is away.
async fn is_trusted(store: &Store, producer: i64) -> Option<bool> {
    Some(store.load(producer, None, store.clock().now()).await.ok()?.producer.issued_in.is_some())
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn an_old_snapshot_justifies_no_drop_until_the_log_is_read() {
    let mut servers = Servers::single();
    let store = join(&servers.url()).await;
    let (desk, forgotten) = (Desk::warm(&store, "t").await, Desk::warm(&store, "forgotten").await);
    desk.write(&keys([1, 2])).await;
    forgotten.write(&keys([1])).await;
    let joined = Claim { owner: Some((7, 0)), transaction: InTransaction::Of(9), ..desk.new_claim() };
    desk.claim(&joined, &keys([3]), STRICT).await;
    desk.settle(&joined, Settlement::Join { expires_at: desk.now + WINDOW, end_offset: None }).await;
    let (known, unknown) = (trust(&store, 7).await, store.load(8, None, desk.now).await.unwrap());
    servers.call::<()>(0, &["SAVE"]);

    desk.delete(&keys([1, 3])).await.unwrap();
    store.advance(desk.window, desk.positions(900)).await.unwrap();
    store.forget("forgotten", None).await.unwrap();
    servers.process(0).kill();
    servers.boot(0);

    assert!(!eventually("the store", async || is_trusted(&store, 7).await).await);
    assert!(store.load(7, None, desk.now).await.unwrap().lost_until > desk.now);
    assert!(
        !store.save(7, None, known, ALL_CHANGED, desk.now).await.unwrap()
            && !store.save(8, None, unknown, ALL_CHANGED, desk.now).await.unwrap()
    );
    assert_eq!(Desk::open(&store, "forgotten").await.twins(&keys([1])).await, []);

    let (desk, info) = (Desk::open(&store, "t").await, desk.info().await.unwrap());
    assert_eq!((desk.has_suspect_backfill().await, info.positions[&0].offset), (true, 100));
    store.finish(9, super::REMEMBER, desk.now).await.unwrap();
    assert_eq!((desk.twins(&keys(1..4)).await.len(), desk.written(&keys(1..4)).await), (3, vec![]));
    desk.learn_deletes(&keys([1, 3]), 800).await;
    desk.finish_backfill(900).await;
    assert_eq!(desk.written(&keys(1..4)).await, [1]);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn the_seed_and_the_history_of_rules_survive_a_flush() {
    let servers = Servers::single();
    let store = try_join(&servers.url(), rules("old")).await.unwrap();
    store.set_rules(rules("new")).await;
    eventually("the new rules", async || (store.history().revision() == 2).then_some(())).await;
    trust(&store, 7).await;
    servers.call::<()>(0, &["FLUSHALL"]);
    assert_ne!(is_trusted(&store, 7).await, Some(true));

    let newcomer = try_join(&servers.url(), rules("new")).await.unwrap();
    assert_eq!((newcomer.seed(), newcomer.history().revision()), (store.seed(), 2));
    assert!(
        newcomer.history().drop_history("old").ever_dropped
            && !newcomer.history().drop_history("other").ever_dropped
    );
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_replica_that_is_cut_off_passes_nothing_that_others_must_know_of() {
    let servers = Servers::single();
    let detour = balance(DETOUR, servers.port(0)..=servers.port(0), &["127.0.0.1"]);
    let (cut_off, other) =
        (join(&servers.url().replace("127.0.0.1", DETOUR)).await, join(&servers.url()).await);
    let desk = Desk::warm(&cut_off, "t").await;
    desk.write(&keys([1, 2])).await;
    trust(&other, 7).await;
    let elsewhere = desk.at(&other).await;
    cut_off.set_rules(rules("t*")).await;
    eventually("the proposal", async || other.status().await.disagreement).await;
    assert_eq!(other.history().revision(), 1);

    detour.signal(Signal::STOP);
    assert!(desk.delete(&keys([1])).await.is_err());
    // One that cannot be refused.
    let markings = vec![Marking::unplaced(Identified::key_of(keys([2])[0]), desk.now)];
    let batch = Unclaimed { markings, goes_anyway: true, ..Unclaimed::default() };
    cut_off.note_unclaimed("t", &batch, desk.now).await.unwrap();
    other.advance(desk.window, desk.positions(900)).await.unwrap();
    other.set_rules(rules("t*")).await;
    eventually("the new rules", async || (other.history().revision() == 2).then_some(())).await;
    eventually("the barrier", async || is_trusted(&other, 7).await).await;
    assert!(cut_off.history().is_doubted() && cut_off.history().drop_history("__any").ever_dropped);

    detour.signal(Signal::CONT);
    let info =
        eventually("the backfill", async || elsewhere.info().await.filter(|info| info.backfill.is_some()))
            .await;
    assert_eq!(info.positions[&0].offset, 100);
    assert!(eventually("the return", async || is_trusted(&cut_off, 7).await).await);
    assert_eq!(cut_off.history(), other.history());
    // One replica reads the log, and it is only what that one has read that finishes the backfill.
    assert!(other.take_turn(desk.window).await.unwrap() && !cut_off.take_turn(desk.window).await.unwrap());
    cut_off.finish_backfill(desk.window, desk.positions(900)).await.unwrap();
    assert!(desk.info().await.unwrap().backfill.is_some());
    elsewhere.finish_backfill(900).await;
    assert_eq!(elsewhere.written(&keys([1, 2])).await, [0]);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_topic_that_is_first_written_in_an_outage_gets_a_window_that_knows_of_it() {
    let servers = Servers::single();
    let detour = balance(DETOUR, servers.port(0)..=servers.port(0), &["127.0.0.1"]);
    let (cut_off, other) =
        (join(&servers.url().replace("127.0.0.1", DETOUR)).await, join(&servers.url()).await);
    let desk = Desk::warm(&cut_off, "t").await;

    detour.signal(Signal::STOP);
    desk.pass_first("new", keys([1])[0]).await;
    detour.signal(Signal::CONT);
    let opened = async || other.windows().await.ok()?.into_iter().find(|window| &*window.topic == "new");
    eventually("the window", opened).await;
    let new = Desk::open(&other, "new").await;
    eventually("the record", async || new.has_unproven(keys([1])[0]).await.then_some(())).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_replica_that_is_cut_off_passes_values_only_while_the_others_drop_none() {
    let servers = Servers::single();
    let detour = balance(DETOUR, servers.port(0)..=servers.port(0), &["127.0.0.1"]);
    let by_value = Rule { identity: "value".parse().unwrap(), ..(**rules("*").find("t").unwrap()).clone() };
    let join = async |url: &str| try_join(url, Rules::new(vec![by_value.clone()])).await.unwrap();
    let (cut_off, other) =
        (join(&servers.url().replace("127.0.0.1", DETOUR)).await, join(&servers.url()).await);
    let desk = Desk::warm(&cut_off, "t").await;
    desk.write(&keys([1, 2])).await;
    let elsewhere = desk.at(&other).await;
    eventually("the drops", async || (elsewhere.written(&keys([1, 2])).await == [0, 1]).then_some(())).await;

    detour.signal(Signal::STOP);
    eventually("the batch to pass", async || desk.delete(&keys([1])).await.ok()).await;
    assert_eq!(elsewhere.written(&keys([1, 2])).await, [0; 0]);

    detour.signal(Signal::CONT);
    eventually("the backfill", async || elsewhere.info().await.filter(|info| info.backfill.is_some())).await;
    elsewhere.finish_backfill(900).await;
    let dropped = async || Some(elsewhere.written(&keys([1, 2])).await).filter(|dropped| !dropped.is_empty());
    assert_eq!(eventually("the drops", dropped).await, [1]);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_replica_that_missed_a_fresh_start_gives_up() {
    let servers = Servers::single();
    let detour = balance(DETOUR, servers.port(0)..=servers.port(0), &["127.0.0.1"]);
    let cut_off = join(&servers.url().replace("127.0.0.1", DETOUR)).await;
    detour.signal(Signal::STOP);
    servers.call::<()>(0, &["FLUSHALL"]);
    let _newcomer = join(&servers.url()).await;
    detour.signal(Signal::CONT);
    assert!(cut_off.failed().await.contains("started afresh"));
    assert_eq!(is_trusted(&cut_off, 7).await, None);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_deposed_primary_is_out_of_use_before_its_successor_is_in_use() {
    let servers = Servers::start(Form::Sentinel, valkey::redis(), "");
    let detour = balance(DETOUR, servers.port(2)..=servers.port(4), &["127.0.0.1"]);
    let (behind, other) =
        (join(&servers.url().replace("127.0.0.1", DETOUR)).await, join(&servers.url()).await);
    trust(&behind, 7).await;
    // The sentinels cannot tell the old primary that it is deposed, nor the replica that uses it.
    let deaf = ["ACL", "SETUSER", "default", "-slaveof", "-replicaof", "-client"];
    servers.call::<()>(0, &deaf);
    detour.signal(Signal::STOP);
    servers.fail_over(0);
    eventually("the successor", async || is_trusted(&other, 7).await.filter(|trusted| !trusted)).await;
    assert_eq!(servers.primaries(), [0, 1]);
    assert_eq!(is_trusted(&behind, 7).await, None);
    detour.signal(Signal::CONT);
    assert!(!eventually("the return", async || is_trusted(&behind, 7).await).await);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn one_failover_in_a_cluster_ends_only_its_own_producers_trust() {
    let servers = Servers::start(Form::Cluster, valkey::redis(), "");
    let store = join(&servers.url()).await;
    let desk = Desk::warm(&store, "t").await;
    desk.write(&keys(0..100)).await;
    for producer in 0..30 {
        trust(&store, producer).await;
    }
    let on_it: Vec<String> = servers.call(1, &["KEYS", "*:producer:*"]);
    servers.call::<()>(1, &["WAIT", "1", "0"]);
    servers.fail_over(1);
    eventually("the backfill", async || desk.has_suspect_backfill().await.then_some(())).await;
    assert!((1..30).contains(&on_it.len()));
    for producer in 0..30 {
        let was_on_it = on_it.iter().any(|key| key.ends_with(&format!(":{producer}")));
        assert_eq!(is_trusted(&store, producer).await, Some(!was_on_it), "producer {producer}");
    }
    assert_eq!(Desk::open(&store, "t").await.written(&keys(0..100)).await, [0; 0]);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_full_store_turns_claims_down_and_expired_entries_make_room() {
    let servers = Servers::single();
    let short = Rule { window: Duration::from_secs(5), ..(**rules("*").find("t").unwrap()).clone() };
    let store = try_join(&servers.url(), Rules::new(vec![short])).await.unwrap();
    let desk = Desk::warm(&store, "t").await;
    desk.write(&keys(0..20_000)).await;
    desk.learn_deletes(&keys(0..20_000), 200).await;
    servers.call::<()>(0, &["CONFIG", "SET", "maxmemory", "1"]);
    desk.delete(&keys([1])).await.unwrap();
    assert!(store.claim(&desk.new_claim(), &keys([1]), STRICT, desk.now).await.is_err());
    assert!(store.status().await.failure.unwrap().contains("is full"));
    eventually("the sweep", async || {
        store.status().await.windows.first().filter(|window| window.keys == 0).cloned()
    })
    .await;
    let marks = || servers.call::<Vec<String>>(0, &["KEYS", "*:marks:*"]);
    // But for the partition's floor, which is dated half a minute ahead.
    let count = || marks().iter().map(|key| servers.call::<u64>(0, &["HLEN", key])).sum::<u64>();
    eventually("the marks to go", async || (count() <= 1).then_some(())).await;
    let shard: Vec<String> = servers.call(0, &["KEYS", "*:window:*"]);
    assert!(servers.call::<u64>(0, &["MEMORY", "USAGE", &shard[0], "SAMPLES", "0"]) < 100_000);
}
