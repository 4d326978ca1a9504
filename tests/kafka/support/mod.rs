//! Starts Kafka, the proxy and clients, breaks them, and reads the log to judge the result.

pub mod admin;
pub mod apicurio;
pub mod cluster;
pub mod disguise;
pub mod driver;
pub mod fake_registry;
pub mod fleet;
pub mod hosts;
pub mod log;
pub mod network;
pub mod old_kafka;
pub mod pki;
pub mod ports;
pub mod postgres;
pub mod process;
pub mod proxy;
pub mod raw;
pub mod relay;
pub mod scan;
pub mod topics;
pub mod valkey;

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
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

/// Makes a test of `$scenario(client)` for each client, in a module of the scenario's name.
macro_rules! test_each {
    ($scenario:ident) => {
        $crate::support::test_each!($scenario: java = Java, librdkafka = Librdkafka, franz_go = FranzGo);
    };
    ($scenario:ident: $($name:ident = $client:ident),+) => {
        mod $scenario {
            $(#[test]
            fn $name() {
                super::$scenario($crate::support::driver::Client::$client);
            })+
        }
    };
}
pub(crate) use test_each;

/// Like `assert_eq` for long lists of keys in any order: it prints only how they differ.
#[track_caller]
pub fn assert_same_keys(found: impl IntoIterator<Item = String>, wanted: impl IntoIterator<Item = String>) {
    let mut surplus = BTreeMap::<String, i32>::new();
    found.into_iter().for_each(|key| *surplus.entry(key).or_default() += 1);
    wanted.into_iter().for_each(|key| *surplus.entry(key).or_default() -= 1);
    surplus.retain(|_, copies| *copies != 0);
    let some: Vec<_> = surplus.iter().take(10).collect();
    assert!(some.is_empty(), "{} keys have too many or too few copies, such as {some:?}", surplus.len());
}

/// Keys that sort as their numbers do.
pub fn numbered(numbers: std::ops::Range<usize>) -> impl Iterator<Item = String> + Clone {
    numbers.map(|number| format!("key-{number:07}"))
}

/// Tells other threads to stop, even if this one panics.
pub struct RaiseOnDrop<'a>(pub &'a AtomicBool);

impl Drop for RaiseOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Ordering::SeqCst);
    }
}

/// A name that no other test of this run has.
pub fn unique(prefix: &str) -> String {
    static NEXT: AtomicU32 = AtomicU32::new(0);
    format!("{prefix}-{:04}", NEXT.fetch_add(1, Ordering::Relaxed))
}
