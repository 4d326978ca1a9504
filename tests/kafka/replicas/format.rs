//! What each format left in a store is still read.
//!
//! `KDEDUP_WRITE_FIXTURE=1` writes the fixture of a new format.

use base64::Engine;
use base64::prelude::BASE64_STANDARD as BASE64;
use kdedup::dedup::{
    Claim, ClaimState, InTransaction, Ledger, Mode, Producers as _, Settlement, Time, TopicPartition, Twin,
    Windows as _,
};
use kdedup::store::Store;
use kdedup::store::format::FORMAT;
use kdedup::wire::batch::Numbering;

use super::{ALL_CHANGED, Desk, REMEMBER, STRICT, WINDOW, join, keys};
use crate::support::process::checkout;
use crate::support::valkey::{self, Form, Servers};

/// So far ahead that no sweep finds the entries expired.
const THEN: Time = Time(10_000_000_000_000);
const SERIAL: u64 = 77;

fn fixture(format: u32) -> std::path::PathBuf {
    checkout(&format!("tests/fixtures/valkey-format-{format}.txt"))
}

fn partition() -> TopicPartition {
    TopicPartition { topic: "orders".into(), partition: 2 }
}

fn ledger() -> Ledger {
    let client = Numbering { producer_id: 7, epoch: 0, sequence: 10 };
    Ledger::new(Mode::Renumbering, client, Numbering { sequence: 6, ..client }, Some([1; 16]))
}

fn joined(desk: &Desk) -> Claim {
    Claim { id: 5, owner: Some((7, 0)), transaction: InTransaction::Of(SERIAL), ..desk.new_claim() }
}

async fn write_fixture() {
    let servers = Servers::start(Form::Single, valkey::redis(), "");
    let store = join(&servers.url()).await;
    let desk = Desk { now: THEN, ..Desk::warm(&store, "orders").await };
    desk.write(&keys(0..40)).await;
    desk.delete(&keys([0])).await.unwrap();
    desk.claim(&joined(&desk), &keys([40]), STRICT).await;
    desk.settle(&joined(&desk), Settlement::Join { expires_at: THEN + WINDOW, end_offset: None }).await;
    let mut state = store.load(7, Some(&partition()), THEN).await.unwrap();
    state.producer.issued_in = Some(1);
    state.ledgers.insert(ledger());
    assert!(store.save(7, Some(&partition()), state, ALL_CHANGED, THEN).await.unwrap());
    store.save_brokers(vec![(1, "broker".into(), 9092)]).await.unwrap();
    store.forget("returns", None).await.unwrap();
    store.close().await.unwrap();
    let mut names: Vec<String> = servers.call(0, &["KEYS", "*"]);
    names.sort();
    let line =
        |name: &String| format!("{name} {}\n", BASE64.encode(servers.call::<Vec<u8>>(0, &["DUMP", name])));
    assert!(!fixture(FORMAT).exists(), "a released fixture is never written again");
    std::fs::write(fixture(FORMAT), names.iter().map(line).collect::<String>()).unwrap();
}

/// As if this server had always held it, so that its producers are trusted.
async fn restore(servers: &Servers, format: u32) -> Store {
    let mut connection = servers.connect(0).unwrap();
    for line in std::fs::read_to_string(fixture(format)).unwrap().lines() {
        let (name, dump) = line.split_once(' ').unwrap();
        redis::cmd("RESTORE")
            .arg(name)
            .arg(0)
            .arg(BASE64.decode(dump).unwrap())
            .exec(&mut connection)
            .unwrap();
    }
    let info: redis::InfoDict = servers.call(0, &["INFO"]);
    let life = ["master_replid", "run_id"].map(|field| info.get::<String>(field).unwrap()).concat();
    servers.call::<()>(0, &["SETRANGE", "kdedup1:{0}:test:fence", "8", &life]);
    join(&servers.url()).await
}

#[tokio::test]
async fn every_format_is_read() {
    if std::env::var_os("KDEDUP_WRITE_FIXTURE").is_some() {
        write_fixture().await;
    }
    for format in 1..=FORMAT {
        is_read(format).await;
    }
}

async fn is_read(format: u32) {
    let servers = Servers::single();
    let store = restore(&servers, format).await;
    let desk = Desk { now: THEN, ..Desk::open(&store, "orders").await };
    let info = desk.info().await.unwrap();
    assert_eq!((info.backfill, info.positions[&0].offset, store.brokers().len()), (None, 100, 1));
    assert!(Desk::open(&store, "returns").await.info().await.unwrap().forgotten.is_some());

    store.learn(desk.window, &[(keys([0])[0], THEN)], true, THEN).await.unwrap();
    assert!(desk.written(&keys(0..42)).await.into_iter().eq(1..40));
    let claimed = Twin::Claimed(Claim { state: ClaimState::Joined, ..joined(&desk) });
    assert_eq!(
        desk.twins(&keys(39..42)).await,
        [(0, Twin::Written { date: THEN, replicated: true }), (1, claimed)]
    );
    assert_eq!(store.claim_state(5).await.unwrap(), Some(ClaimState::Joined));
    store.finish(SERIAL, REMEMBER, THEN).await.unwrap();
    assert_eq!(desk.written(&keys([40])).await, [0]);

    let state = store.load(7, Some(&partition()), THEN).await.unwrap();
    assert_eq!((state.producer.issued_in, state.ledgers.by_epoch), (Some(1), vec![ledger()]));
    assert_eq!(store.status().await.renumbered[0].partitions, [partition()]);
}
