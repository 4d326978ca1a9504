//! One process on the real `Memory`, which is called in the order in which src/store/embedded
//! calls it. A rewrite of the journal is spread over several steps, so that traffic and crashes
//! fall inside it.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use kdedup::dedup::{Ends, Forgotten, RuleHistory, Time};
use kdedup::proxy::exchange::Shared;
use kdedup::report::Report;
use kdedup::rules::Action;
use kdedup::store::format::directory::{Fact, Segment};
use kdedup::store::format::frames;
use kdedup::store::memory::replay::{Replayed, Verdict};
use kdedup::store::memory::{Memory, MemoryLimits};
use parking_lot::Mutex;

use super::disk::{Disk, JournalFile};
use super::interleaved::Interleaved;
use super::reader::Reader;
use super::slices::Spiller;
use super::{Host, evict_producer, limits, next_forget};
use crate::world::client::Scene;

pub struct Embedded {
    report: Arc<Report>,
    limits: MemoryLimits,
    disk_limit: Option<u64>,
    yields: bool,
    disk: Arc<Mutex<Disk>>,
    catalog: Catalog,
    catalog_is_lost: bool,
    process: Option<Process>,
    restart_at: Time,
    booted: bool,
}

#[derive(Default)]
struct Catalog {
    seed: u64,
    history: RuleHistory,
    forgotten: BTreeMap<String, Forgotten>,
}

struct Process {
    shared: Arc<Shared<Interleaved<Memory>>>,
    disk: Arc<Mutex<Disk>>,
    segments: Vec<Segment>,
    unrestored: Vec<Segment>,
    rewrite: Option<Rewrite>,
    reader: Option<Reader>,
    spiller: Option<Spiller>,
}

/// What a rewrite of the journal does next.
#[derive(Clone, Copy, Debug)]
enum Rewrite {
    Switch,
    Snapshot,
    Complete,
    Tidy,
}

#[derive(Clone, Copy, Debug)]
enum Trouble {
    Kill,
    KillInMidSnapshot,
    /// The machine stops, and the journal loses its end.
    PowerCut,
    LoseState,
    ToggleFullDisk,
    Rewrite,
    EvictProducer,
}

const TROUBLES: [Trouble; 8] = [
    Trouble::Kill,
    Trouble::Kill,
    Trouble::KillInMidSnapshot,
    Trouble::PowerCut,
    Trouble::LoseState,
    Trouble::ToggleFullDisk,
    Trouble::Rewrite,
    Trouble::EvictProducer,
];

impl Host for Embedded {
    type Store = Interleaved<Memory>;
    const REPLICAS: usize = 1;

    fn start(report: Arc<Report>, scene: &mut Scene) -> Self {
        // The smallest sizes leave each of the table's 256 shards a few slots.
        let mut slots = if scene.plan.tight_memory { 1 + scene.chance.below(3) } else { 64 };
        let mut disk_limit = scene.plan.spills.then_some(1 << 30);
        if scene.plan.spills && scene.plan.tight_memory && !scene.chance.one_in(3) {
            (slots, disk_limit) = (64, Some(scene.chance.pick(&[30_000, 60_000, 200_000])));
        }
        let producer_idle = Duration::from_secs(if scene.plan.long_silences {
            scene.chance.pick(&[100, 9999])
        } else {
            9999
        });
        let mut host = Self {
            report,
            limits: MemoryLimits { window_bytes: slots * 256 * 16, ledgers: 1000, producer_idle },
            disk_limit,
            yields: scene.chance.one_in(4),
            disk: Arc::default(),
            catalog: Catalog { seed: scene.chance.bits(), ..Catalog::default() },
            catalog_is_lost: false,
            process: None,
            restart_at: scene.now,
            booted: false,
        };
        note!("{:?}, disk: {disk_limit:?}, yields: {}", host.limits, host.yields);
        host.boot(scene);
        host
    }

    fn replica(&self, _: usize) -> Option<Arc<Shared<Self::Store>>> {
        self.process.as_ref().map(|process| process.shared.clone())
    }

    fn upkeep(&mut self, scene: &mut Scene) {
        match &mut self.process {
            Some(process) => process.upkeep(scene),
            None if scene.now >= self.restart_at && !self.disk.lock().read_only => self.boot(scene),
            None => {}
        }
    }

    fn is_reading(&self) -> bool {
        self.process.as_ref().and_then(|process| process.reader.as_ref()).is_some_and(Reader::is_busy)
    }

    fn reload(&mut self, scene: &mut Scene) {
        let Some(process) = &mut self.process else { return };
        if self.catalog.history.advance(scene.plan.rules()) {
            process.memory().review_windows(scene.now);
            let written = process.write_segments();
            process.check(written);
            process.memory().set_history(self.catalog.history.clone(), scene.now);
            process.memory().journal.flush().ok();
        }
    }

    fn forget(&mut self, topic: &str, ends: Option<Ends>, now: Time) -> bool {
        let Some(process) = &self.process else { return false };
        let record = next_forget(&mut self.catalog.forgotten, topic, ends, now);
        process.memory().review_windows(now);
        process.memory().forget(topic, record);
        process.memory().journal.flush().ok();
        true
    }

    fn inject(&mut self, kind: usize, scene: &mut Scene) -> Option<usize> {
        self.process.as_ref()?.tell_of_wrong_reads(scene);
        let (process, chance) = (self.process.as_mut()?, &mut scene.chance);
        note!("{:?}", TROUBLES[kind]);
        match TROUBLES[kind] {
            Trouble::ToggleFullDisk | Trouble::Rewrite if self.disk_limit.is_some() && chance.one_in(2) => {
                self.disk.lock().garbles = chance.pick(&[None, Some(1), Some(2), Some(3)]);
                return None;
            }
            Trouble::LoseState if self.disk_limit.is_some() && !chance.one_in(3) => {
                let slices = &mut self.disk.lock().slices;
                let lost = slices.keys().copied().nth(chance.below(slices.len().max(1)));
                note!("only slice {lost:?} is lost");
                slices.retain(|&number, _| Some(number) != lost);
            }
            Trouble::ToggleFullDisk => {
                let mut disk = self.disk.lock();
                disk.full ^= true;
                disk.read_only = disk.full && chance.one_in(4);
                scene.judge.ledgers_lost = true;
                return None;
            }
            Trouble::Rewrite => {
                process.rewrite.get_or_insert(Rewrite::Switch);
                process.go_on_rewriting(scene.now);
                return None;
            }
            Trouble::EvictProducer => {
                evict_producer(process.memory(), scene);
                return None;
            }
            Trouble::Kill => {}
            Trouble::KillInMidSnapshot if process.rewrite.is_some() || self.disk.lock().full => {}
            Trouble::KillInMidSnapshot => {
                process.rewrite = Some(Rewrite::Switch);
                process.go_on_rewriting(scene.now);
                self.disk.lock().writes_left = Some(chance.below(4));
                process.go_on_rewriting(scene.now);
            }
            Trouble::PowerCut => {
                let mut disk = self.disk.lock();
                disk.whole = false;
                if let Some(file) = disk.journals.values_mut().next_back() {
                    file.truncate(file.len() - chance.below(file.len().min(600) + 1));
                }
            }
            Trouble::LoseState => {
                *self.disk.lock() = Disk::default();
                self.catalog_is_lost = true;
            }
        }
        // Counters are taken to have been scraped.
        process.memory().review_windows(scene.now);
        self.process = None;
        self.restart_at = scene.now + chance.millis(500);
        Some(0)
    }

    fn calm_down(&mut self) {
        let mut disk = self.disk.lock();
        (disk.full, disk.read_only, disk.garbles) = (false, false, None);
    }

    fn settle_down(&mut self, scene: &mut Scene) {
        if self.process.is_none() {
            self.boot(scene);
        }
    }

    fn inspect<T>(&self, look: impl FnOnce(&Memory) -> T) -> Option<T> {
        self.process.as_ref().map(|process| look(process.memory()))
    }
}

impl Embedded {
    fn boot(&mut self, scene: &mut Scene) {
        // With its catalog the proxy would forget that a topic without a dropping rule once had one,
        // and nothing could tell it that producers there are shifted.
        let drops = |rule: &(_, Option<Action>, _)| rule.1 == Some(Action::Drop);
        let mut topics = scene.judge.topics.iter();
        if std::mem::take(&mut self.catalog_is_lost)
            && topics.all(|topic| topic.rules.last().is_some_and(drops) || !topic.rules.iter().any(drops))
        {
            self.catalog = Catalog { seed: scene.chance.bits(), ..Catalog::default() };
            // What was forgotten is then learnt from the log again.
            for topic in &mut scene.judge.topics {
                topic.lapses.extend(topic.forgotten.drain(..).map(|at| at..at));
            }
        }
        let (catalog, now) = (&mut self.catalog, scene.now);
        let seeds = (catalog.seed, scene.chance.bits());
        let memory = Memory::new(self.limits, seeds, catalog.forgotten.clone(), self.report.clone());
        let mut replayed = Replayed::default();
        let mut disk = self.disk.lock();
        disk.writes_left = None;
        let intact = disk.journals.values().enumerate().all(|(index, file)| {
            (index == 0 || disk.whole) && memory.replay(file, &mut replayed).is_ok() && replayed.complete > 0
        });
        let whole = intact && disk.whole;
        note!("the proxy starts; its journal is whole: {whole}");
        if !intact {
            disk.journals.clear();
        }
        drop(disk);
        if !whole && self.booted {
            scene.judge.ledgers_lost = true;
            scene
                .judge
                .topics
                .iter_mut()
                .for_each(|topic| topic.lapses.push(self.restart_at - Duration::from_secs(1)..now));
        }
        scene.judge.recoveries.extend(self.booted.then_some((now, !whole)));
        self.booted = true;
        memory.recover(Verdict { whole, dates_hold: true }, replayed.lacks_archive(), now);
        catalog.history.advance(scene.plan.rules());
        memory.set_history(catalog.history.clone(), now);
        memory.journal.flush().unwrap();
        memory.journal.switch_to(Box::new(JournalFile { disk: self.disk.clone(), number: None })).ok();
        memory.set_restoring(!replayed.segments.is_empty());
        let spiller = self.disk_limit.map(|bytes_max| {
            memory.expect_freezes();
            let (spiller, has_lost_a_slice) = Spiller::start(&self.disk, bytes_max, &memory);
            scene.judge.may_evict |= has_lost_a_slice;
            spiller
        });
        let store = Interleaved { inner: Arc::new(memory), yields: self.yields };
        let process = self.process.insert(Process {
            shared: Arc::new(Shared::new(store, self.report.clone(), limits(scene))),
            disk: self.disk.clone(),
            unrestored: replayed.segments.clone(),
            segments: replayed.segments,
            rewrite: Some(Rewrite::Switch),
            reader: None,
            spiller,
        });
        while process.rewrite.is_some() {
            process.go_on_rewriting(now);
        }
        process.reader = Some(Reader::new(process.shared.store.inner.clone(), self.report.clone(), scene));
        if !scene.chance.one_in(4) {
            process.restore(usize::MAX, now);
        }
    }
}

impl Process {
    fn memory(&self) -> &Memory {
        &self.shared.store.inner
    }

    fn upkeep(&mut self, scene: &mut Scene) {
        let (now, mut reader) = (scene.now, self.reader.take().unwrap());
        self.restore(2, now);
        reader.upkeep(scene, || {
            let written = self.write_segments().map(|()| self.memory().note_archive(&self.segments, false));
            self.check(written);
        });
        self.reader = Some(reader);
        let memory = self.memory();
        memory.tidy(now);
        memory.expire_producers(now);
        if memory.horizon() > Time(0) {
            memory.review_windows(now);
        }
        if self.rewrite.is_none() && !self.memory().journal.is_saving() && !self.disk.lock().read_only {
            self.disk.lock().journals.clear();
            self.rewrite = Some(Rewrite::Switch);
        }
        self.go_on_rewriting(now);
        for _ in 0..if self.spiller.is_some() { 1 + scene.chance.below(4) } else { 0 } {
            self.go_on_spilling(now);
        }
        self.memory().journal.flush().ok();
        self.tell_of_wrong_reads(scene);
    }

    /// At each upkeep, and before a fault that may end the process.
    fn tell_of_wrong_reads(&self, scene: &mut Scene) {
        scene
            .judge
            .disk_failed
            .extend(std::mem::take(&mut self.disk.lock().has_garbled).then_some(scene.now));
    }

    fn go_on_spilling(&mut self, now: Time) {
        let written = self.write_segments();
        let (memory, spiller) = (&self.shared.store.inner, self.spiller.as_mut().unwrap());
        let is_free = written.is_ok() && self.rewrite.is_none();
        let has_frozen = is_free && spiller.go_on_freezing(memory, &mut self.segments, now);
        if spiller.go_on_with_chores(memory, self.rewrite.is_some(), now) || has_frozen {
            self.rewrite.get_or_insert(Rewrite::Switch);
        }
        if memory.horizon() > Time(0) {
            memory.review_windows(now);
        }
        self.check(written);
        self.go_on_rewriting(now);
    }

    fn restore(&mut self, segments: usize, now: Time) {
        for segment in self.unrestored.split_off(self.unrestored.len().saturating_sub(segments)).iter().rev()
        {
            let disk = self.disk.lock();
            let facts: Vec<(Fact, _)> =
                frames::read(&disk.segments[segment.number as usize]).map(Result::unwrap).collect();
            facts.iter().rev().for_each(|(fact, keys)| self.memory().restore(fact, keys, now));
        }
        self.memory().set_restoring(!self.unrestored.is_empty());
    }

    fn go_on_rewriting(&mut self, now: Time) {
        let Some(stage) = self.rewrite.take() else { return };
        note!("journal rewrite: {stage:?}");
        let done = self.rewrite_stage(stage, now);
        self.check(done);
    }

    fn rewrite_stage(&mut self, stage: Rewrite, now: Time) -> io::Result<()> {
        self.disk.lock().writable()?;
        self.rewrite = match stage {
            Rewrite::Switch => {
                let number = Some(self.disk.lock().create_journal());
                let file = JournalFile { disk: self.disk.clone(), number };
                self.memory().journal.switch_to(Box::new(file)).map_err(io::Error::other)?;
                Some(Rewrite::Snapshot)
            }
            Rewrite::Snapshot => {
                self.memory().snapshot(now);
                Some(Rewrite::Complete)
            }
            Rewrite::Complete => {
                self.write_segments()?;
                let memory = self.memory();
                memory.note_archive(&self.segments, false);
                memory.note_complete();
                memory.journal.flush().map_err(io::Error::other)?;
                memory.journal.failure().map_or(Ok(()), |failure| Err(io::Error::other(failure)))?;
                Some(Rewrite::Tidy)
            }
            Rewrite::Tidy => {
                while self.disk.lock().journals.len() > 1 {
                    self.disk.lock().journals.pop_first();
                }
                self.memory().journal.resume(|| {
                    self.disk.lock().whole = true;
                    Ok(())
                })?;
                None
            }
        };
        Ok(())
    }

    fn write_segments(&mut self) -> io::Result<()> {
        let mut disk = self.disk.lock();
        disk.writable()?;
        for (span, (entries, newest)) in self.shared.store.inner.archive.take().by_span {
            let (number, file) = (disk.segments.len() as u64, [frames::header(), entries].concat());
            self.segments.push(Segment { number, span, bytes: file.len() as u64, newest });
            disk.segments.push(file);
        }
        Ok(())
    }

    fn check(&self, written: io::Result<()>) {
        if let Err(error) = written {
            self.memory().journal.fail(&error).ok();
        }
    }
}
