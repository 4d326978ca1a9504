//! How many identities a full window holds, and what the whole process takes for them.

use crate::figures::Table;
use crate::load::{Producer, Shape, Source};
use crate::rig::Rig;

const MIB: u64 = 1 << 20;

pub fn measure(rig: &Rig, table: &mut Table) {
    for mebibytes in [16, 256] {
        let mut kdedup = rig.kdedup(&["--memory", &format!("{mebibytes}MiB"), "--window", "24h"]);
        let (topic, shape) = (rig.topic("dedup"), Shape { duplicate_percent: 0, ..Shape::of(1) });
        let (mut source, mut producer) = (Source::new(shape), Producer::new(&kdedup.bootstrap(), &topic));
        let (limit, mut fewest) = (mebibytes * MIB, u64::MAX);
        // Eviction takes a slice at a time, so the count swings. Its low point is what is promised.
        while source.distinct < limit / 12 {
            producer.produce(&mut source, (limit / 4_000) as usize / shape.records_a_batch());
            let keys = kdedup.metrics().sum("kdedup_window_keys", &[("topic", &topic.name)]) as u64;
            if keys < source.distinct {
                fewest = fewest.min(keys);
            }
        }
        let over = kdedup.process().memory_bytes("VmHWM").saturating_sub(limit) / MIB;
        source.check(&rig.cluster, &topic, true);
        let bytes_each = limit as f64 / fewest as f64;
        table.row(
            &format!("A full window of {mebibytes} MiB"),
            &format!("{bytes_each:.1} bytes an identity at the emptiest; the process peaks {over} MiB over"),
        );
    }
}
