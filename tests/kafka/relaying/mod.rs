//! The proxy as a relay: addresses, closing, limits and floods.

mod addresses;
mod closing;
mod floods;
mod limits;

use crate::support::admin::Topic;
use crate::support::cluster::Cluster;
use crate::support::raw::{Batch, Record};

/// Writes this many megabytes to partition 0, straight to its broker.
fn fill(cluster: &Cluster, topic: &Topic, megabytes: usize) {
    let mut leader = cluster.connect(cluster.leader(topic, 0)).unwrap();
    let mut random = fastrand::Rng::with_seed(1);
    let value: Vec<_> = std::iter::repeat_with(|| random.u8(..)).take(1_000_000).collect();
    for key in 0..megabytes {
        assert_eq!(
            leader.produce(topic, 0, &Batch::of([Record::new(key.to_string(), &value)])).error_code,
            0
        );
    }
}

/// The start of a Produce request that declares `declared` bytes and has only `sent`.
fn unfinished_frame(declared: u32, sent: usize) -> Vec<u8> {
    [&declared.to_be_bytes()[..], &vec![0; sent]].concat()
}
