//! The seam between a run and the proxy processes in it, with their store.

mod disk;
mod embedded;
mod interleaved;

use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use kdedup::dedup::{Store, Time};
use kdedup::proxy::exchange::{ExchangeLimits, Shared};
use kdedup::report::Report;

pub use self::embedded::Embedded;
use super::client::Scene;

pub trait Host {
    type Store: Store;
    const REPLICAS: usize;

    fn start(report: Arc<Report>, scene: &mut Scene) -> Self;

    /// `None` while the process is down.
    fn replica(&self, replica: usize) -> Option<Arc<Shared<Self::Store>>>;

    /// Until then the process is paused.
    fn awake_at(&self, _replica: usize) -> Time {
        Time(0)
    }

    /// What the processes do in the background, restarts included.
    fn upkeep(&mut self, scene: &mut Scene);

    /// Puts the plan's rules in force.
    fn reload(&mut self, scene: &mut Scene);

    /// Returns whether the operator is told that it worked.
    fn forget(&mut self, topic: &str, now: Time) -> bool;

    /// Returns the replica that the fault has killed.
    fn inject(&mut self, kind: usize, scene: &mut Scene) -> Option<usize>;

    /// Ends lasting faults.
    fn calm_down(&mut self);

    /// Brings every process up, and every counter up to date.
    fn settle_down(&mut self, scene: &mut Scene);

    fn claims(&self, now: Time) -> u64;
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
    ExchangeLimits { decompressed_bytes: if scene.plan.low_decompression_limit { 30 } else { 1 << 20 } }
}
