//! When faults come. They are spread over the records, with lulls in which no duplicate has a fault
//! for an excuse.

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Instant;

use fastrand::Rng;
use parking_lot::{Mutex, RwLock};

use super::Settings;
use super::faults::{Named, Victim};
use super::watch::Watch;
use super::workload::Workload;
use crate::support::wait_until;

const FAULTS_BETWEEN_LULLS: u64 = 25;
const LULL_RECORDS: u64 = 10_000;
/// Enough for every topic to have duplicates whose twins came in the same lull.
const LAST_LULL_RECORDS: u64 = 20_000;

pub struct Schedule<'a> {
    settings: &'a Settings,
    workload: &'a Workload,
    watch: &'a Watch,
    /// The faults so far, by name.
    tally: Mutex<BTreeMap<&'static str, u64>>,
    /// The number of faults before the last lull. A fault holds this to read, and a lull to write.
    last_lull: RwLock<u64>,
    /// One stream of faults has failed, so the other need not go on.
    has_failed: AtomicBool,
}

impl<'a> Schedule<'a> {
    pub fn new(settings: &'a Settings, workload: &'a Workload, watch: &'a Watch) -> Self {
        Self {
            settings,
            workload,
            watch,
            tally: Mutex::default(),
            last_lull: 0.into(),
            has_failed: false.into(),
        }
    }

    /// Injects faults in shuffled rounds of every kind, with records flowing between any two.
    pub fn torment(&self, victim: &mut dyn Victim, rng: Rng) {
        if let Err(panic) = catch_unwind(AssertUnwindSafe(|| self.inject_rounds(victim, rng))) {
            self.has_failed.store(true, SeqCst);
            resume_unwind(panic);
        }
    }

    fn inject_rounds(&self, victim: &mut dyn Victim, mut rng: Rng) {
        let Self { settings, workload, .. } = self;
        let (start, mut done, mut lasting) = (Instant::now(), 0, victim.lasting_fault());
        let is_late = |faults: u64| start.elapsed().as_secs() * settings.faults >= settings.seconds * faults;
        while !self.has_failed.load(SeqCst) {
            let mut round = victim.faults();
            rng.shuffle(&mut round);
            for &fault in &round {
                if let Some(fault) = lasting.take_if(|_| self.total() * 3 >= settings.faults * 2) {
                    self.inject(victim, fault, &mut rng);
                }
                let (total, sent) = (self.total(), workload.sent());
                if done >= round.len()
                    && lasting.is_none()
                    && total >= settings.faults
                    && (sent >= settings.records || is_late(settings.faults))
                {
                    return;
                }
                self.lull_if_due();
                let due = settings.records * total.min(settings.faults) / settings.faults;
                workload.hurry_to(due);
                wait_until("the producers to go on", || {
                    workload.sent() > sent && (workload.sent() >= due || is_late(total))
                });
                self.inject(victim, fault, &mut rng);
                done += 1;
            }
        }
    }

    /// The run ends in a lull, so a proxy that has stopped dropping is found out.
    pub fn finish(&self, front: &dyn Victim) {
        if front.lasting_fault().is_some() {
            wait_until("the memory limit to be reached", || {
                self.workload.hurry_to(self.workload.sent() + 1_000);
                self.watch.has_seen_eviction()
            });
        }
        self.lull(LAST_LULL_RECORDS);
    }

    pub fn into_tally(self) -> BTreeMap<&'static str, u64> {
        self.tally.into_inner()
    }

    fn total(&self) -> u64 {
        self.tally.lock().values().sum()
    }

    fn inject(&self, victim: &mut dyn Victim, (fault, effect): Named, rng: &mut Rng) {
        let no_lull = self.last_lull.read();
        self.watch.during(fault, effect, || victim.inject(fault, rng));
        drop(no_lull);
        victim.recover(rng);
        *self.tally.lock().entry(fault).or_default() += 1;
    }

    fn lull_if_due(&self) {
        let is_due = |last: &u64| self.total() >= last + FAULTS_BETWEEN_LULLS;
        if is_due(&self.last_lull.read()) {
            let mut last = self.last_lull.write();
            // The other stream of faults may have come first.
            if is_due(&last) {
                self.lull(LULL_RECORDS);
                *last = self.total();
            }
        }
    }

    fn lull(&self, records: u64) {
        self.watch.wait_until_well();
        self.workload.send_briskly(records);
    }
}
