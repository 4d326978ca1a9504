//! Drives the decisions and the embedded store without Kafka.

use std::io::Write;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use kdedup::dedup::producer;
use kdedup::report::Report;
use kdedup::store::{Clock, Store, StoreSettings};
use kdedup::wire::batch::Numbering;
use rustix::time::{ClockId, clock_gettime};

#[path = "../../tests/state/support.rs"]
#[allow(dead_code, reason = "the tests use the rest")]
pub mod drive;

pub const MILLION: u64 = 1_000_000;
pub const BATCH: usize = 112;
pub const DAY: Duration = Duration::from_secs(24 * 3600);

/// An idempotent producer whose batches the broker acknowledges at once.
pub struct Writer<'a> {
    store: &'a Store,
    numbering: Numbering,
    random: fastrand::Rng,
    pub duplicate_percent: u8,
    pub distinct: u64,
    /// The longest that one batch has kept this thread on a CPU, and the longest that it has taken.
    pub worst: (Duration, Duration),
}

pub fn cpu_time(of: ClockId) -> Duration {
    Duration::try_from(clock_gettime(of)).unwrap()
}

/// 36 bytes.
pub fn write_key(key: &mut [u8], producer_id: i64, number: u64) {
    write!(&mut key[..], "{producer_id:02x}{number:016x}").unwrap();
}

impl<'a> Writer<'a> {
    pub fn new(store: &'a Store, producer_id: i64) -> Self {
        let now = store.clock().now();
        drive::ready(producer::issued(store, (producer_id, 0), None, now, now)).unwrap();
        let (numbering, random) =
            (Numbering { producer_id, epoch: 0, sequence: 0 }, fastrand::Rng::with_seed(1));
        Self { store, numbering, random, duplicate_percent: 10, distinct: 0, worst: Default::default() }
    }

    /// Writes until it has `distinct` identities, and returns its CPU time for each record in ns.
    pub fn fill_to(&mut self, distinct: u64) -> f64 {
        let cpu = || cpu_time(ClockId::ThreadCPUTime);
        let (mut spent, mut records, mut keys) = (Duration::ZERO, 0, [[b'k'; 36]; BATCH]);
        while self.distinct < distinct {
            let before = self.distinct;
            for key in &mut keys {
                let repeats = before > 0 && self.random.u8(..100) < self.duplicate_percent;
                let number = if repeats { self.random.u64(..before) } else { self.distinct };
                self.distinct += u64::from(!repeats);
                write_key(key, self.numbering.producer_id, number);
            }
            let batch = drive::batch(&keys, self.numbering, false);
            let (cpu_before, started, now) = (cpu(), Instant::now(), self.store.clock().now());
            let attempt = drive::attempt(drive::offer_batch(self.store, &batch, None, now));
            drive::acknowledge(self.store, &attempt, now);
            let took = cpu() - cpu_before;
            self.worst = (self.worst.0.max(took), self.worst.1.max(started.elapsed()));
            (spent, records) = (spent + took, records + BATCH);
            assert!(u64::from(attempt.kept) >= self.distinct - before, "a new identity was dropped");
            self.numbering.sequence += BATCH as i32;
        }
        spent.as_nanos() as f64 / records as f64
    }
}

/// `work` begins when the windows are restored, and runs outside the runtime.
pub fn with_store<T>(
    dir: &Path,
    (memory, disk): (usize, Option<u64>),
    window: Duration,
    work: impl FnOnce(&Store) -> T,
) -> T {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let settings = StoreSettings { dir: dir.to_owned(), memory, disk, ledgers: 100, producer_idle: DAY };
    let opening =
        Store::open(&settings, drive::rules("key", window), Clock::start(), Arc::new(Report::new()));
    let store = runtime.block_on(opening).unwrap();
    while store.is_restoring() {
        std::thread::sleep(Duration::from_millis(5));
    }
    runtime.block_on(store.do_without_log()).unwrap();
    let result = work(&store);
    runtime.block_on(store.close()).unwrap();
    result
}
