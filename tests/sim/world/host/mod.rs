//! The seam between a run and the proxy processes in it, with their store.

mod disk;
mod embedded;
mod following;
mod interleaved;
mod reader;
mod replicas;
mod slices;

use std::collections::BTreeMap;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use kdedup::dedup::{Ends, Forgotten, Store, Time};
use kdedup::proxy::exchange::{ExchangeLimits, Shared};
use kdedup::report::Report;
use kdedup::store::memory::Memory;

pub use self::embedded::Embedded;
pub use self::replicas::Replicas;
use super::client::Scene;

pub trait Host {
    type Store: Store;
    const REPLICAS: usize;

    fn start(report: Arc<Report>, scene: &mut Scene) -> Self;

    /// `None` while the process is down.
    fn replica(&self, replica: usize) -> Option<Arc<Shared<Self::Store>>>;

    /// Reaches into the store past all faults. `None` while there is none.
    fn inspect<T>(&self, look: impl FnOnce(&Memory) -> T) -> Option<T>;

    /// Until then the process is paused.
    fn awake_at(&self, _replica: usize) -> Time {
        Time(0)
    }

    /// What the processes do in the background, restarts included.
    fn upkeep(&mut self, scene: &mut Scene);

    /// Whether the log reader has work under way.
    fn is_reading(&self) -> bool;

    /// Puts the plan's rules in force.
    fn reload(&mut self, scene: &mut Scene);

    /// Returns whether the operator is told that it worked.
    fn forget(&mut self, topic: &str, ends: Option<Ends>, now: Time) -> bool;

    /// Returns the replica that the fault has killed.
    fn inject(&mut self, kind: usize, scene: &mut Scene) -> Option<usize>;

    /// Ends lasting faults.
    fn calm_down(&mut self);

    /// Brings every process up, and every counter up to date.
    fn settle_down(&mut self, scene: &mut Scene);
}

/// Runs a store's future with nothing else in between.
pub fn at_once<T>(future: impl Future<Output = T>) -> T {
    let mut future = pin!(future);
    loop {
        if let Poll::Ready(value) = future.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
            return value;
        }
    }
}

fn limits(scene: &Scene) -> ExchangeLimits {
    ExchangeLimits { decompressed_bytes: if scene.plan.low_decompression_limit { 70 } else { 1 << 20 } }
}

fn next_forget(
    forgotten: &mut BTreeMap<String, Forgotten>,
    topic: &str,
    ends: Option<Ends>,
    now: Time,
) -> Forgotten {
    let earliest = forgotten.get(topic).map(|previous| previous.at + Duration::from_millis(1));
    let record = Forgotten { at: now.max(earliest.unwrap_or_default()), ends };
    forgotten.insert(topic.to_owned(), record.clone());
    record
}

fn evict_producer(memory: &Memory, scene: &mut Scene) {
    let id = 1 + scene.chance.below(4) as i64;
    memory.evict_producer(id, scene.now);
    scene.judge.ledgers_lost = true;
}
