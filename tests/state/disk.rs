//! `--disk`: what is frozen into slices is still known, through kills, a failing disk and damage.

use std::fs;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use kdedup::dedup::{
    Catalog as _, Claim, ClaimState, InTransaction, Probe, Time, Unsure, WindowId, Windows as _,
};
use kdedup::report::Report;
use kdedup::store::embedded::Embedded;
use kdedup::store::format::FORMAT;
use kdedup::store::format::slice::{BLOCK_BYTES, Holds};
use kdedup::store::{Clock, StoreSettings};
use parking_lot::{Mutex, RwLock};
use tempfile::TempDir;

use crate::files::{copy_of, files, reboot, set_aside};
use crate::intercept::{Call, intercept};
use crate::support::{TOPIC, TOPIC_ID, identity, ready, rules, write};

const WINDOW: Duration = Duration::from_secs(7 * 24 * 3600);
const ROOMY: Option<u64> = Some(1 << 30);
const NONE: [&str; 0] = [];
/// Four blocks of them.
const KEYS: usize = 1000;
/// With a format's number. Each was written by `write_the_slices_fixture`, and every later version must open it.
const FIXTURES: &str = "tests/fixtures/slices-format-";

struct Running {
    store: Arc<Embedded>,
    clock: Clock,
    dir: TempDir,
}

fn wait_until(what: &str, is_so: impl Fn() -> bool) {
    let started = Instant::now();
    while !is_so() {
        assert!(started.elapsed() < Duration::from_secs(60), "waited in vain for {what}");
        std::thread::sleep(Duration::from_millis(2));
    }
}

impl Running {
    fn with(dir: TempDir, disk: Option<u64>, clock: Clock) -> Self {
        let running = Self::awaiting_the_log(dir, disk, clock);
        running.store.memory.do_without_log();
        running
    }

    fn awaiting_the_log(dir: TempDir, disk: Option<u64>, clock: Clock) -> Self {
        let settings = StoreSettings {
            dir: dir.path().into(),
            memory: 16 << 20,
            disk,
            ledgers: 100,
            producer_idle: WINDOW,
        };
        let store =
            Embedded::open(&settings, rules("key", WINDOW), clock.clone(), Arc::new(Report::new())).unwrap();
        wait_until("the restore", || store.has_opened_slices() && !store.memory.is_restoring());
        Self { store, clock, dir }
    }

    fn new(disk: Option<u64>) -> Self {
        Self::with(TempDir::new().unwrap(), disk, Clock::start())
    }

    /// Starts on a copy, as after `kill -9`.
    fn again(&self, disk: Option<u64>, damage: impl FnOnce(&Path)) -> Self {
        let copy = copy_of(self.dir.path());
        damage(copy.path());
        Self::with(copy, disk, self.clock.clone())
    }

    /// One slice has the group `a` and `gone`, a second the group `b`, and a third the tombstone of `gone`.
    fn with_slices() -> Self {
        let running = Self::new(ROOMY);
        running.add("a", &["gone"]);
        running.store.freeze().unwrap();
        running.add("b", &["-gone"]);
        running.store.freeze().unwrap();
        running
    }

    /// Writes a new group of keys, and other records, a minute after all others.
    fn add(&self, group: &str, others: &[&str]) {
        self.clock.set(self.clock.now() + Duration::from_secs(60));
        assert_eq!(self.passing(group), KEYS);
        assert_eq!(self.write(others), others);
    }

    fn write<'a>(&self, keys: &[&'a str]) -> Vec<&'a str> {
        if keys.is_empty() { Vec::new() } else { write(&self.store.memory, keys, self.clock.now()) }
    }

    /// How many of a group reach the log.
    fn passing(&self, group: &str) -> usize {
        let keys: Vec<_> = (0..KEYS).map(|number| format!("{group}{number}")).collect();
        self.write(&keys.iter().map(String::as_str).collect::<Vec<_>>()).len()
    }

    fn assert_knows_all(&self) {
        assert_eq!((self.passing("a"), self.passing("b")), (0, 0));
        assert_eq!(self.write(&["gone"]), ["gone"]);
    }

    /// The names of the files of one kind of slice, oldest first.
    fn slices(&self, holds: Holds) -> Vec<String> {
        let listed = self.store.memory.disk.listed().into_iter().filter(|listed| listed.holds == holds);
        listed.map(|listed| format!("slice-{:010}", listed.number)).collect()
    }

    fn window(&self) -> WindowId {
        let history = self.store.memory.history();
        let rule = history.rules().find(TOPIC).unwrap();
        ready(self.store.memory.window(TOPIC, TOPIC_ID, rule, self.clock.now())).unwrap()
    }
}

fn flip(file: &Path, at: impl FnOnce(usize) -> usize) {
    let mut bytes = fs::read(file).unwrap();
    let at = at(bytes.len());
    bytes[at] ^= 1;
    fs::write(file, bytes).unwrap();
}

#[test]
fn slices_take_the_place_of_memory_and_of_the_window_files() {
    let running = Running::with_slices();
    assert_eq!(files(running.dir.path(), "window-").len(), 0);
    for running in [running.again(ROOMY, |_| {}), running] {
        assert_eq!(running.store.memory.status(running.clock.now()).windows[0].keys, 2 * KEYS as u64 + 1);
        running.assert_knows_all();
        // The key is back, above its floor.
        running.store.freeze().unwrap();
        assert_eq!(running.write(&["gone"]), NONE);
    }
}

#[test]
fn a_kill_at_any_step_of_freezing_or_merging_loses_nothing() {
    let running = Running::new(ROOMY);
    for (group, others) in [("a", &["gone"][..]), ("c", &[]), ("d", &[])] {
        running.add(group, others);
        running.store.freeze().unwrap();
    }
    running.add("b", &["-gone"]);
    let (dir, left) = (running.dir.path().to_owned(), Arc::new(Mutex::new(Vec::new())));
    let intercepting = intercept(running.dir.path(), {
        let left = left.clone();
        move |call, file| {
            let mut left = left.lock();
            left.extend((call != Call::Read).then(|| (format!("{call:?} {file}"), copy_of(&dir))));
            None
        }
    });
    running.store.freeze().unwrap();
    wait_until("the merge", || files(running.dir.path(), "slice-").len() == 2);
    drop(intercepting);

    let left = std::mem::take(&mut *left.lock());
    for step in
        ["Write slice", "Sync slice", "Write journal", "Sync journal", "Remove window", "Remove slice"]
    {
        assert!(left.iter().any(|(before, _)| before.starts_with(step)), "there was no {step}");
    }
    for (before, dir) in left {
        println!("killed before {before}");
        let killed = Running::with(dir, ROOMY, running.clock.clone());
        killed.assert_knows_all();
        assert_eq!((killed.passing("c"), killed.passing("d")), (0, 0));
        assert_eq!(set_aside(killed.dir.path()).len(), 0);
    }
}

#[test]
fn a_freeze_that_meets_a_full_disk_leaves_all_in_memory_and_no_file() {
    let running = Running::new(ROOMY);
    running.add("a", &["gone"]);
    running.add("b", &["-gone"]);
    // The second slice is that of the floors.
    for failing in ["slice-0000000001", "slice-0000000003"] {
        let _full = intercept(running.dir.path(), move |call, file| {
            ((call, file) == (Call::Write, failing)).then_some(libc::ENOSPC)
        });
        assert!(running.store.freeze().is_err());
        assert_eq!(files(running.dir.path(), "slice-").len(), 0);
        running.again(ROOMY, |_| {}).assert_knows_all();
        assert_eq!(running.passing("a"), 0);
    }
    running.store.freeze().unwrap();
    running.assert_knows_all();
    assert_eq!(running.slices(Holds::Identities).len(), 1);
}

#[test]
fn a_flipped_bit_lets_the_identities_of_its_block_pass_and_no_others() {
    let running = Running::with_slices();
    let slice = running.slices(Holds::Identities).remove(1);
    let damaged = running.again(ROOMY, |dir| flip(&dir.join(slice), |_| BLOCK_BYTES + 11));
    assert_eq!(damaged.passing("a"), 0);
    assert_eq!(damaged.passing("b") as u64, Holds::Identities.entries_a_block());
    assert_eq!(damaged.write(&["gone"]), ["gone"]);
}

#[test]
fn a_floor_that_cannot_be_read_still_keeps_its_key_from_being_dropped() {
    let running = Running::with_slices();
    let slice = running.slices(Holds::Marks).remove(0);
    running.again(ROOMY, |dir| flip(&dir.join(slice), |_| BLOCK_BYTES)).assert_knows_all();
}

#[test]
fn a_slice_that_cannot_be_opened_takes_all_that_is_as_old_with_it() {
    let damages: [fn(&Path); 4] = [
        |file| fs::remove_file(file).unwrap(),
        |file| fs::write(file, &fs::read(file).unwrap()[..BLOCK_BYTES]).unwrap(),
        |file| flip(file, |_| 0),
        |file| flip(file, |length| length - 1),
    ];
    let running = Running::with_slices();
    running.add("c", &[]);
    for damage in damages {
        for (holds, still_dropped) in [(Holds::Identities, KEYS), (Holds::Marks, 0)] {
            let slice = running.slices(holds).remove(0);
            let damaged = running.again(ROOMY, |dir| damage(&dir.join(slice)));
            let status = damaged.store.memory.status(damaged.clock.now());
            assert!(status.evicted >= KEYS as u64 && status.windows[0].held < WINDOW / 100);
            assert_eq!(damaged.write(&["gone"]), ["gone"]);
            let passing = ["a", "b", "c"].map(|group| damaged.passing(group));
            assert_eq!(passing, [KEYS, KEYS - still_dropped, 0]);
        }
    }
}

#[test]
fn a_disk_that_hangs_holds_up_one_batch_that_needs_it_and_no_other() {
    let running = Running::with_slices();
    let (memory, now) = (&running.store.memory, running.clock.now());
    let claim = Claim {
        id: 1,
        window: running.window(),
        partition: 0,
        owner: None,
        transaction: InTransaction::No,
        made_at: now,
        state: ClaimState::InFlight,
        expires_at: Time(u64::MAX),
    };
    let look = async |key| {
        let found = memory.claim(&claim, &[identity(memory, key)], Probe::Look, now).await.unwrap();
        (found.twins.len(), found.coverage.lacks)
    };
    let gate = Arc::new(RwLock::new(()));
    let (hanging, waiting) = (gate.write(), gate.clone());
    let _slow = intercept(running.dir.path(), move |call, _| {
        drop((call == Call::Read).then(|| waiting.read()));
        None
    });
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let others = async {
        assert_eq!(running.write(&["new", "new"]), ["new"]);
    };
    let (first, ()) = runtime.block_on(async { tokio::join!(look("a1"), others) });
    assert_eq!(first, (0, Some(Unsure::StoreAway)));
    assert_eq!(runtime.block_on(async { ready(look("a2")) }), (0, Some(Unsure::StoreAway)));
    drop(hanging);
    wait_until("the disk to be read again", || {
        runtime.block_on(tokio::task::yield_now());
        runtime.block_on(look("a1")) == (1, None)
    });
}

#[test]
fn at_the_disk_limit_the_oldest_go_first() {
    const LIMIT: u64 = 100_000;
    let (running, groups) = (Running::new(Some(LIMIT)), ["a", "b", "c", "d", "e", "f"]);
    for group in groups {
        running.add(group, &[]);
        running.store.freeze().unwrap();
    }
    let on_disk = || running.store.memory.disk.listed().iter().map(|listed| listed.bytes()).sum::<u64>();
    wait_until("the slices to fit", || on_disk() <= LIMIT / 8 * 7);
    let status = running.store.memory.status(running.clock.now());
    assert_eq!((status.evicted, status.windows[0].held.as_secs() / 60), (3 * KEYS as u64, 3));
    assert_eq!(groups.map(|group| running.passing(group)), [KEYS, KEYS, KEYS, 0, 0, 0]);
}

#[test]
fn a_kill_just_after_floors_are_evicted_brings_back_no_twin_below_them() {
    let running = Running::new(ROOMY);
    running.add("a", &["gone", "-gone"]);
    running.add("b", &[]);
    running.store.freeze().unwrap();
    let memory = &running.store.memory;
    let marks = memory.disk.listed().pop().unwrap();
    memory.evict_before(Time(marks.newest.0 + 1));
    memory.replace_slices(&[marks.number], None);
    memory.flush().unwrap();
    let killed = running.again(ROOMY, |_| {});
    assert_eq!((killed.write(&["gone"]), killed.passing("b")), (vec!["gone"], 0));
}

#[test]
fn a_clock_that_is_set_back_before_the_slices_empties_the_windows() {
    let running = Running::with_slices();
    running.store.close().unwrap();
    let copy = copy_of(running.dir.path());
    reboot(&copy);
    assert_eq!(Running::with(copy, ROOMY, Clock::start()).passing("b"), KEYS);
}

#[test]
fn a_slice_is_deleted_when_its_entries_have_expired() {
    let running = Running::with_slices();
    running.clock.set(running.clock.now() + WINDOW + Duration::from_secs(60));
    assert_eq!(running.passing("a"), KEYS);
    wait_until("the slices to go", || files(running.dir.path(), "slice-").is_empty());
}

#[test]
fn the_disk_can_be_turned_on_and_off() {
    let without = Running::new(None);
    without.add("a", &["gone"]);
    let with = without.again(ROOMY, |_| {});
    with.add("b", &["-gone"]);
    with.store.freeze().unwrap();
    with.again(ROOMY, |_| {}).assert_knows_all();

    let without = with.again(None, |_| {});
    assert_eq!(files(without.dir.path(), "slice-").len(), 0);
    assert_eq!(without.store.memory.status(without.clock.now()).windows[0].keys, 0);
    assert_eq!(without.write(&["gone", "a1", "a1"]), ["gone", "a1"]);
}

#[test]
fn a_journal_that_lists_slices_but_not_the_window_files_after_them_drops_nothing_by_them() {
    let running = Running::new(ROOMY);
    running.add("a", &["gone"]);
    running.store.freeze().unwrap();
    running.add("b", &["-gone"]);
    running.store.close().unwrap();
    let journal = files(running.dir.path(), "journal-").pop().unwrap();
    let whole = fs::read(&journal).unwrap();
    for length in (0..whole.len()).step_by(7) {
        let copy = copy_of(running.dir.path());
        fs::write(copy.path().join(journal.file_name().unwrap()), &whole[..length]).unwrap();
        let cut = Running::awaiting_the_log(copy, ROOMY, running.clock.clone());
        // Only a cold backfill would come upon the tombstone, which lies before the window's positions.
        for window in cut.store.memory.windows().iter().filter(|window| !window.backfill.unwrap().cold) {
            cut.store.memory.advance(window.id, &window.positions, true);
        }
        cut.store.memory.do_without_log();
        assert_eq!(cut.write(&["gone"]), ["gone"], "with {length} bytes");
    }
}

#[test]
fn slices_of_every_format_are_read() {
    for fixture in (2..=FORMAT).map(|format| format!("{FIXTURES}{format}")) {
        let clock = Clock::start();
        clock.set(Time(fs::read_to_string(format!("{fixture}.time")).unwrap().trim().parse().unwrap()));
        Running::with(copy_of(Path::new(&fixture)), ROOMY, clock).assert_knows_all();
    }
}

#[test]
#[ignore = "writes a fixture; run it once for a new format, under a new name"]
fn write_the_slices_fixture() {
    let (running, fixture) = (Running::with_slices(), format!("{FIXTURES}{FORMAT}"));
    running.store.close().unwrap();
    reboot(&running.dir);
    fs::create_dir(&fixture).expect("a released fixture is never written again");
    for file in files(running.dir.path(), "") {
        fs::copy(&file, Path::new(&fixture).join(file.file_name().unwrap())).unwrap();
    }
    fs::write(format!("{fixture}.time"), format!("{}\n", running.clock.now().0 + 60_000)).unwrap();
}
