//! Key-value stores at the same job: look a batch's fingerprints up, and write those that are new with a date.
//! Neither syncs its log, so both survive `kill -9` and no more, as kdedup does.

use std::ops::Range;
use std::path::Path;
use std::time::Instant;

use crate::rig::Rig;
use crate::support::process;
use crate::writer::BATCH;

pub trait Baseline {
    /// Opens the store and offers it these identities, of which `new` are. Returns how many it took a second.
    fn run(&self, numbers: Range<u64>, new: u64) -> f64;
}

pub struct RocksDb<'a>(pub &'a Rig, pub &'a Path);

pub struct Fjall<'a>(pub &'a Path);

impl Baseline for RocksDb<'_> {
    fn run(&self, numbers: Range<u64>, new: u64) -> f64 {
        let arguments = [numbers.start, numbers.end, BATCH as u64].map(|number| number.to_string());
        let output = process::run(self.0.java("Rocks").arg(self.1).args(arguments));
        let (nanos, written) = output.trim().split_once(' ').unwrap();
        assert_eq!(written.parse(), Ok(new));
        (numbers.end - numbers.start) as f64 * 1e9 / nanos.parse::<f64>().unwrap()
    }
}

impl Baseline for Fjall<'_> {
    fn run(&self, numbers: Range<u64>, new: u64) -> f64 {
        let database = fjall::Database::builder(self.0).cache_size(128 << 20).open().unwrap();
        let identities = database.keyspace("identities", fjall::KeyspaceCreateOptions::default).unwrap();
        let (started, mut written) = (Instant::now(), 0);
        for first in numbers.clone().step_by(BATCH) {
            let mut batch = database.batch();
            for number in first..numbers.end.min(first + BATCH as u64) {
                let fingerprint = &xxhash_rust::xxh3::xxh3_128(&number.to_le_bytes()).to_le_bytes()[..12];
                if !identities.contains_key(fingerprint).unwrap() {
                    batch.insert(&identities, fingerprint, (first as u32).to_le_bytes());
                    written += 1;
                }
            }
            batch.commit().unwrap();
        }
        assert_eq!(written, new);
        (numbers.end - numbers.start) as f64 / started.elapsed().as_secs_f64()
    }
}
