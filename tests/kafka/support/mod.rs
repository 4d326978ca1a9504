//! Starts Kafka, the proxy and clients, breaks them, and reads the log to judge the result.

pub mod admin;
pub mod cluster;
pub mod log;
pub mod ports;
pub mod process;
pub mod proxy;
pub mod raw;
pub mod relay;

use std::fmt::Debug;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

/// How long anything may take. Only a failing test waits this long, even on a loaded machine.
pub const PATIENCE: Duration = Duration::from_secs(180);

/// Tries until `attempt` succeeds, and panics with its last error if it never does.
#[track_caller]
pub fn retry<T, E: Debug>(what: &str, mut attempt: impl FnMut() -> Result<T, E>) -> T {
    let deadline = Instant::now() + PATIENCE;
    let mut pause = Duration::from_millis(10);
    loop {
        match attempt() {
            Ok(value) => return value,
            Err(error) => assert!(Instant::now() < deadline, "gave up waiting for {what}: {error:?}"),
        }
        std::thread::sleep(pause);
        pause = (pause * 2).min(Duration::from_millis(250));
    }
}

#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    retry(what, || condition().then_some(()).ok_or("it never happened"));
}

/// A name that no other test of this run has.
pub fn unique(prefix: &str) -> String {
    static NEXT: AtomicU32 = AtomicU32::new(0);
    format!("{prefix}-{:04}", NEXT.fetch_add(1, Ordering::Relaxed))
}
