//! Upgrades from the released version, which `scripts/setup` builds from this repository's history.

mod mixed;
mod state;

use std::path::PathBuf;

use crate::support::admin::Topic;
use crate::support::process;
use crate::support::proxy::Proxy;
use crate::support::raw::{Batch, Record};

fn released() -> PathBuf {
    process::tool("released").join("kdedup")
}

/// Settings that both versions read.
fn rule(topic: &Topic, identity: &str) -> String {
    format!("[[rule]]\ntopics = [{:?}]\nidentity = {identity:?}\nwindow = \"1h\"\n", topic.name)
}

/// Sends each record once the one before it is acknowledged.
#[track_caller]
fn send(proxy: &Proxy, topic: &Topic, records: impl IntoIterator<Item = Record>) {
    let mut broker = proxy.connect(topic, 0);
    for record in records {
        let answer = broker.produce(topic, 0, &Batch::of([record]));
        assert_eq!(answer.error_code, 0, "{answer:?}");
    }
}
