//! Rules, and running the proxy: safe to turn on, easy to watch, possible to undo.

mod accounting;
mod admin;
mod browser;
mod check;
mod edge;
mod page;
mod reload;
mod rules;

use serde_json::Value;

use crate::support::admin::Topic;
use crate::support::process::Signal;
use crate::support::proxy::Proxy;
use crate::support::raw::{Batch, Connection};
use crate::support::wait_until;

/// A `[[rule]]` table for one topic.
fn rule(topic: &Topic, settings: &str) -> String {
    format!("[[rule]]\ntopics = ['{}']\n{settings}\n", topic.name)
}

/// Writes to partition 0, and requires an acknowledgement.
#[track_caller]
fn write(connection: &mut Connection, topic: &Topic, batch: &Batch) {
    assert_eq!(connection.produce(topic, 0, batch).error_code, 0);
}

/// Returns once the proxy has applied the file, or turned it down.
#[track_caller]
fn reload(proxy: &Proxy, toml: &str) {
    let reloads = || proxy.metrics().sum("kdedup_reloads_total", &[]);
    let before = reloads();
    proxy.write_config(toml);
    proxy.signal(Signal::HUP);
    wait_until("the reload", || reloads() > before);
}

/// The standard output of a command that must succeed.
#[track_caller]
fn command(proxy: &Proxy, args: &[&str]) -> String {
    let output = proxy.cli(&[args, &["--admin", &proxy.admin()]].concat());
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[track_caller]
fn status(proxy: &Proxy) -> Value {
    serde_json::from_str(&command(proxy, &["status", "--json"])).unwrap()
}

fn json_lines(text: &str) -> Vec<Value> {
    text.lines().map(|line| serde_json::from_str(line).expect(line)).collect()
}
