//! What a start makes of a state directory. A copy taken in mid-run is what `kill -9` leaves.

use std::fs;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use kdedup::dedup::producer;
use kdedup::dedup::{Catalog as _, EndOutcome, EndRequest, Step, Stop, Time, Windows as _};
use kdedup::report::Report;
use kdedup::rules::{Fingerprint, Rules};
use kdedup::store::format::directory::{Boot, Catalog, Run};
use kdedup::store::format::{FORMAT, frames};
use kdedup::store::{Clock, OpenError, Store, StoreSettings};
use kdedup::wire::batch::Numbering;
use tempfile::TempDir;

use crate::files::{copy_of, damage, files, reboot, set_aside};
use crate::support::{TOPIC, acknowledge, attempt, offer, ready, rules, write};

const WINDOW: Duration = Duration::from_secs(3600);
const NONE: [&str; 0] = [];
const TRANSACTION: Option<u64> = Some(99);
/// With a format's number. Each was written by `write_the_format_fixture`, and every later version must open it.
const FIXTURES: &str = "tests/fixtures/state-format-";

struct Running {
    store: Store,
    dir: TempDir,
}

fn numbered(producer_id: i64, sequence: i32) -> Numbering {
    Numbering { producer_id, epoch: 0, sequence }
}

async fn open(dir: &Path, rules: Rules, clock: Clock) -> Result<Store, OpenError> {
    let settings = StoreSettings {
        dir: dir.to_owned(),
        memory: 16 << 20,
        disk: None,
        ledgers: 100,
        producer_idle: 24 * WINDOW,
    };
    let store = Store::open(&settings, rules, clock, Arc::new(Report::new())).await?;
    while store.is_restoring() {
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
    Ok(store)
}

impl Running {
    async fn with(dir: TempDir, rules: Rules, clock: Clock) -> Self {
        let store = open(dir.path(), rules, clock).await.unwrap();
        store.do_without_log().await.unwrap();
        Self { store, dir }
    }

    async fn from(dir: TempDir) -> Self {
        Self::with(dir, rules("key", WINDOW), Clock::start()).await
    }

    /// The window has `a` and `b` but not `gone`. Producer 1 is shifted by one, with `c` in flight.
    /// Producer 2 has `t` in an open transaction.
    async fn busy() -> Self {
        let running = Self::from(TempDir::new().unwrap()).await;
        let (store, now) = (&running.store, running.now());
        store.bind_cluster("one").await.unwrap();
        store.save_brokers(vec![(1, "kafka-1".into(), 9092)]).await.unwrap();
        assert_eq!(running.write(&["a", "gone"]), ["a", "gone"]);
        assert_eq!(running.write(&["-gone"]), ["-gone"]);
        ready(producer::issued(store, (1, 0), None, now, now)).unwrap();
        acknowledge(store, &attempt(offer(store, &["a", "b"], numbered(1, 0), None, now)), now);
        attempt(offer(store, &["b", "c"], numbered(1, 2), None, now));
        ready(producer::issued(store, (2, 0), TRANSACTION.map(|name| (name, None)), now, now)).unwrap();
        acknowledge(store, &attempt(offer(store, &["t"], numbered(2, 0), TRANSACTION, now)), now);
        running
    }

    fn now(&self) -> Time {
        self.store.clock().now()
    }

    fn write<'a>(&self, keys: &[&'a str]) -> Vec<&'a str> {
        write(&self.store, keys, self.now())
    }

    fn killed(&self) -> TempDir {
        copy_of(self.dir.path())
    }

    async fn stopped(self) -> TempDir {
        self.store.close().await.unwrap();
        self.killed()
    }

    fn end_transaction(&self, commit: bool) {
        let (store, now) = (&self.store, self.now());
        let request = EndRequest { name: TRANSACTION.unwrap(), producer_id: 2, epoch: 0, commit };
        let ending = ready(producer::seal(store, request, now)).unwrap().ending.unwrap();
        ready(producer::ended(store, 2, ending, EndOutcome::Succeeded, now)).unwrap();
    }

    fn assert_carries_on(&self) {
        assert_eq!(self.store.brokers(), [(1, "kafka-1".to_owned(), 9092)]);
        assert_eq!(self.write(&["a", "b", "gone"]), ["gone"]);
        let twin = offer(&self.store, &["c"], Numbering::NONE, None, self.now()).step;
        assert!(matches!(twin, Step::Stop(Stop::Wait(..))), "{twin:?}");
        let retry = attempt(offer(&self.store, &["b", "c"], numbered(1, 2), None, self.now()));
        assert_eq!((retry.upstream, retry.kept), (numbered(1, 1), 1));
        acknowledge(&self.store, &retry, self.now());
        self.end_transaction(true);
        assert_eq!(self.write(&["c", "t"]), NONE);
    }

    fn assert_trusts_no_producer(&self) {
        for sequence in [0, 2] {
            let step = offer(&self.store, &["b", "c"], numbered(1, sequence), None, self.now()).step;
            assert!(matches!(step, Step::Stop(Stop::NeedsFreshId)), "{step:?}");
        }
        let step = offer(&self.store, &["t"], numbered(2, 1), TRANSACTION, self.now()).step;
        assert!(matches!(step, Step::Stop(Stop::Reject(59))), "{step:?}");
    }
}

#[tokio::test]
async fn everything_survives_kills_and_stops() {
    let killed = Running::from(Running::busy().await.killed()).await;
    let killed_again = Running::from(killed.killed()).await;
    killed.assert_carries_on();
    Running::from(killed_again.stopped().await).await.assert_carries_on();
}

#[tokio::test]
async fn a_window_that_is_restored_on_several_threads_has_each_key_and_each_floor() {
    let keys: Vec<_> = (0..150_000).map(|number| format!("key-{number}")).collect();
    let keys: Vec<_> = keys.iter().map(String::as_str).collect();
    let running = Running::from(TempDir::new().unwrap()).await;
    for batch in keys.chunks(1_000) {
        running.write(batch);
        running.write(&[&format!("-{}", batch[0])]);
    }
    let restored = Running::from(running.stopped().await).await;
    for batch in keys.chunks(1_000) {
        assert_eq!(restored.write(batch), [batch[0]]);
    }
}

#[tokio::test]
async fn a_kill_in_the_middle_of_a_write_keeps_trust_but_a_reboot_there_does_not() {
    let running = Running::busy().await;
    let [killed, rebooted] = [(); 2].map(|()| running.killed());
    for dir in [&killed, &rebooted] {
        // The start of a long entry, as far as the end of a page.
        damage(dir, "journal", |file| {
            file.extend(100_000u32.to_le_bytes());
            file.resize(file.len().next_multiple_of(4096), 7);
        });
    }
    let killed = Running::from(killed).await;
    assert!(set_aside(killed.dir.path()).is_empty());
    Running::from(killed.killed()).await.assert_carries_on();
    reboot(&rebooted);
    Running::from(rebooted).await.assert_trusts_no_producer();
}

#[tokio::test]
async fn a_journal_cut_at_a_page_or_between_two_entries_is_not_taken_for_a_kill() {
    let running = Running::busy().await;
    let len = || fs::metadata(files(running.dir.path(), "journal").pop().unwrap()).unwrap().len() as usize;
    let between_entries = len();
    while len() <= between_entries.next_multiple_of(4096) {
        running.write(&[&len().to_string()]);
    }
    for at in [between_entries.next_multiple_of(4096), between_entries] {
        let dir = running.killed();
        let contents = damage(&dir, "journal", |file| file.truncate(at));
        let cut = Running::from(dir).await;
        assert!(set_aside(cut.dir.path()).contains(&contents), "byte {at}");
        cut.assert_trusts_no_producer();
    }
}

#[tokio::test]
async fn a_kill_keeps_trust_wherever_it_stops_a_write() {
    let dir = Running::busy().await.killed();
    damage(&dir, "journal", |file| file.extend([200, 0, 0]));
    Running::from(dir).await.assert_carries_on();
}

#[tokio::test]
async fn a_journal_is_not_trusted_without_the_record_of_its_length() {
    let dir = Running::busy().await.killed();
    files(dir.path(), "flushed").into_iter().for_each(|file| fs::remove_file(file).unwrap());
    Running::from(dir).await.assert_trusts_no_producer();
}

#[tokio::test]
async fn format_1_has_no_such_record_and_opens_whole_after_a_kill() {
    let fixture = format!("{FIXTURES}1");
    let at = Time(fs::read_to_string(format!("{fixture}.time")).unwrap().trim().parse().unwrap());
    for in_mid_write in [false, true] {
        let dir = copy_of(Path::new(&fixture));
        // The catalog ends with the last run, which both formats lay out alike.
        damage(&dir, "catalog", |file| {
            let (catalog, _) = frames::read::<Catalog>(file).next().unwrap().unwrap();
            file.truncate(file.len() - postcard::to_stdvec(&catalog.run).unwrap().len());
            let id = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap().trim().to_owned();
            let run = Run { boot: Some(Boot { id, uptime_ms: u64::MAX }), stopped: None, ..catalog.run };
            file.extend(postcard::to_stdvec(&run).unwrap());
            let prefix = [file.len() as u32 - 24, crc_fast::crc32_iscsi(&file[24..])];
            file[16..24].copy_from_slice(prefix.map(u32::to_le_bytes).as_flattened());
        });
        if in_mid_write {
            damage(&dir, "journal", |file| {
                file.extend(100_000u32.to_le_bytes());
                file.resize(file.len().next_multiple_of(4096), 7);
            });
        }
        let clock = Clock::start();
        clock.set(at);
        Running::with(dir, rules("key", WINDOW), clock).await.assert_carries_on();
    }
}

#[tokio::test]
async fn a_transaction_aborted_after_a_restart_leaves_no_trace() {
    let running = Running::from(Running::busy().await.killed()).await;
    running.end_transaction(false);
    assert_eq!(running.write(&["t"]), ["t"]);
}

#[tokio::test]
async fn a_later_batch_of_old_records_is_no_proof_of_an_earlier_one() {
    let running = Running::from(Running::busy().await.killed()).await;
    let (store, now) = (&running.store, running.now());
    // The records are dated 1970, so the broker may have expired the producer and accepted a gap.
    acknowledge(store, &attempt(offer(store, &["d"], numbered(1, 4), None, now)), now);
    assert!(matches!(offer(store, &["c"], Numbering::NONE, None, now).step, Step::Stop(Stop::Wait(..))));
    let retry = attempt(offer(store, &["b", "c"], numbered(1, 2), None, now));
    assert_eq!((retry.upstream, retry.kept), (numbered(1, 1), 1));
}

#[tokio::test]
async fn an_identity_that_the_log_has_twice_is_counted_once() {
    let running = Running::from(TempDir::new().unwrap()).await;
    running.write(&["-opens-the-window"]);
    let (store, identity) = (&running.store, Fingerprint::from_bits(1));
    let copies = [2, 1].map(|age| (identity, running.now() - Duration::from_secs(age)));
    store.learn(store.windows().await.unwrap()[0].id, &copies, true, running.now()).await.unwrap();
    assert_eq!(store.status().await.windows[0].keys, 1);
}

#[tokio::test]
async fn a_second_process_is_locked_out() {
    let running = Running::busy().await;
    let error = open(running.dir.path(), Rules::default(), Clock::start()).await.err().unwrap();
    assert!(error.to_string().contains("another kdedup is using the state directory"), "{error}");
}

#[tokio::test]
async fn a_torn_or_flipped_journal_ends_trust_and_is_set_aside() {
    let running = Running::busy().await;
    let len = fs::metadata(files(running.dir.path(), "journal").pop().unwrap()).unwrap().len() as usize;
    for at in (1..len).step_by(len / 12).chain([len - 1]) {
        let (torn, flipped) = (running.killed(), running.killed());
        let contents = [
            damage(&torn, "journal", |file| {
                // The extra byte keeps a cut between two entries from looking like a clean end.
                file.truncate(at.min(len - 2));
                file.push(0xff);
            }),
            damage(&flipped, "journal", |file| file[at] ^= 0x10),
        ];
        for (dir, contents) in [torn, flipped].into_iter().zip(contents) {
            let damaged = Running::from(dir).await;
            assert!(set_aside(damaged.dir.path()).contains(&contents), "byte {at}");
            damaged.assert_trusts_no_producer();
            // The tombstone may have been in the part that was lost.
            assert_eq!(damaged.write(&["gone", "t"]), ["gone", "t"], "byte {at}");
            Running::from(damaged.killed()).await.assert_trusts_no_producer();
        }
    }
}

#[tokio::test]
async fn after_damage_a_window_drops_again_once_the_log_has_been_read() {
    let dir = Running::busy().await.killed();
    damage(&dir, "journal", |file| file.truncate(file.len() - 1));
    let store = open(dir.path(), rules("key", WINDOW), later_by(Duration::from_secs(1))).await.unwrap();
    let window = store.windows().await.unwrap().remove(0);
    assert!(window.backfill.is_some_and(|backfill| backfill.suspect && !backfill.cold));
    let waiting = offer(&store, &["a"], Numbering::NONE, None, store.clock().now()).step;
    assert!(matches!(waiting, Step::Stop(Stop::Wait(_, None))), "{waiting:?}");
    assert_eq!(write(&store, &["a"], store.clock().now() + Duration::from_secs(2)), ["a"]);
    store.finish_backfill(window.id, window.positions).await.unwrap();
    assert_eq!(write(&store, &["b"], store.clock().now()), NONE);
}

#[tokio::test]
async fn a_journal_that_fell_behind_or_lost_whole_entries_is_not_trusted() {
    let running = Running::busy().await;
    let (behind, missing) = (running.killed(), running.killed());
    fs::remove_file(behind.path().join("whole")).unwrap();
    fs::remove_file(files(missing.path(), "journal").remove(0)).unwrap();
    let cut = running.stopped().await;
    damage(&cut, "journal", |file| file.truncate(16));
    for dir in [behind, missing, cut] {
        Running::from(dir).await.assert_trusts_no_producer();
    }
}

#[tokio::test]
async fn a_reboot_ends_trust_unless_the_stop_was_clean() {
    let running = Running::busy().await;
    let (killed, stopped) = (running.killed(), running.stopped().await);
    reboot(&killed);
    reboot(&stopped);
    Running::from(killed).await.assert_trusts_no_producer();
    Running::from(stopped).await.assert_carries_on();
}

#[tokio::test]
async fn a_damaged_window_file_is_forgotten_with_all_before_it_but_ledgers_hold() {
    let second = Running::from(Running::busy().await.stopped().await).await;
    assert_eq!(second.write(&["-a"]), ["-a"]);
    let dir = second.stopped().await;
    let contents = damage(&dir, "window", |file| *file.last_mut().unwrap() ^= 1);
    let damaged = Running::from(dir).await;
    assert!(set_aside(damaged.dir.path()).contains(&contents));
    let again = Running::from(damaged.killed()).await;
    for running in [damaged, again] {
        assert_eq!(running.write(&["a"]), ["a"]);
        assert_eq!(
            attempt(offer(&running.store, &["b", "c"], numbered(1, 2), None, running.now())).upstream,
            numbered(1, 1)
        );
    }
}

#[tokio::test]
async fn a_damaged_catalog_sets_everything_aside() {
    let dir = Running::busy().await.killed();
    let contents = damage(&dir, "catalog", |file| file[30] ^= 1);
    let running = Running::from(dir).await;
    assert!(set_aside(running.dir.path()).contains(&contents));
    running.assert_trusts_no_producer();
    assert_eq!(running.write(&["a"]), ["a"]);
}

#[tokio::test]
async fn a_newer_format_is_refused_and_left_alone() {
    let dir = Running::busy().await.stopped().await;
    damage(&dir, "catalog", |file| {
        file[8..16].copy_from_slice(&[3u32.to_le_bytes(), (!3u32).to_le_bytes()].concat())
    });
    let contents =
        || files(dir.path(), "").into_iter().map(|file| fs::read(file).unwrap()).collect::<Vec<_>>();
    let before = contents();
    let error = open(dir.path(), rules("key", WINDOW), Clock::start()).await.err().unwrap();
    assert!(error.to_string().contains("it has format 3, and this kdedup reads formats up to 2"), "{error}");
    assert_eq!(contents(), before);
}

#[tokio::test]
async fn state_from_another_cluster_is_set_aside() {
    let running = Running::from(Running::busy().await.killed()).await;
    running.store.bind_cluster("two").await.unwrap();
    assert!(!set_aside(running.dir.path()).is_empty());
    for running in [Running::from(running.killed()).await, running] {
        assert_eq!(running.store.brokers(), []);
        running.assert_trusts_no_producer();
        assert_eq!(running.write(&["a", "c"]), ["a", "c"]);
    }
}

#[tokio::test]
async fn another_identity_or_a_spell_without_the_rule_starts_the_window_empty() {
    let running = Running::busy().await;
    // Each value equals its key, so the two identities have the same fingerprints.
    assert_eq!(
        Running::with(running.killed(), rules("value", WINDOW), Clock::start()).await.write(&["a"]),
        ["a"]
    );
    let without = Running::with(running.killed(), Rules::default(), Clock::start()).await;
    assert_eq!(Running::from(without.killed()).await.write(&["a"]), ["a"]);
    assert_eq!(
        Running::with(running.killed(), rules("key", 2 * WINDOW), Clock::start()).await.write(&["a"]),
        NONE
    );
}

#[tokio::test]
async fn a_tombstone_outlasts_its_value_whatever_the_windows_length_becomes() {
    let short = rules("key", WINDOW / 6);
    let shortened = Running::with(Running::busy().await.stopped().await, short, Clock::start()).await;
    assert_eq!(shortened.write(&["-a"]), ["-a"]);
    let lengthened = Running::from(shortened.stopped().await).await.stopped().await;
    assert_eq!(
        Running::with(lengthened, rules("key", WINDOW), later_by(WINDOW / 2)).await.write(&["a"]),
        ["a"]
    );
}

#[tokio::test]
async fn after_a_power_cut_nothing_behind_the_oldest_journal_file_is_believed() {
    let running = Running::busy().await;
    let (old, dir) = (running.killed(), Running::from(running.killed()).await.killed());
    let older = files(old.path(), "journal").remove(0);
    fs::copy(&older, dir.path().join(older.file_name().unwrap())).unwrap();
    reboot(&dir);
    let running = Running::from(dir).await;
    assert_eq!(set_aside(running.dir.path()).len(), 2);
    running.assert_trusts_no_producer();
}

fn later_by(span: Duration) -> Clock {
    let clock = Clock::start();
    clock.set(clock.now() + span);
    clock
}

#[tokio::test]
async fn a_clock_set_back_empties_the_window_and_keeps_the_ledgers() {
    let clock = Clock::start();
    clock.set(clock.now() - Duration::from_secs(600));
    let running = Running::with(Running::busy().await.stopped().await, rules("key", WINDOW), clock).await;
    assert_eq!(running.write(&["a"]), ["a"]);
    assert_eq!(
        attempt(offer(&running.store, &["b", "c"], numbered(1, 2), None, running.now())).upstream,
        numbered(1, 1)
    );
}

#[tokio::test]
async fn what_has_expired_passes_again_and_leaves_the_disk() {
    let dir = Running::busy().await.stopped().await;
    let segment = files(dir.path(), "window").remove(0);
    let running = Running::with(dir, rules("key", WINDOW), later_by(WINDOW + Duration::from_secs(60))).await;
    assert_eq!(running.write(&["a"]), ["a"]);
    let deleted = async {
        while segment.exists() {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(60), deleted).await.unwrap();
}

#[tokio::test]
async fn forgetting_lasts_even_if_the_journal_loses_it() {
    let running = Running::busy().await;
    let before = running.killed();
    running.store.forget(TOPIC, None).await.unwrap();
    fs::copy(running.dir.path().join("catalog"), before.path().join("catalog")).unwrap();
    for running in [Running::from(running.killed()).await, Running::from(before).await, running] {
        assert_eq!(running.write(&["a", "a"]), ["a"]);
    }
}

#[tokio::test]
async fn every_format_opens_whole() {
    for fixture in (1..=FORMAT).map(|format| format!("{FIXTURES}{format}")) {
        let open = async |dir| {
            let clock = Clock::start();
            clock.set(Time(fs::read_to_string(format!("{fixture}.time")).unwrap().trim().parse().unwrap()));
            Running::with(dir, rules("key", WINDOW), clock).await
        };
        let running = open(copy_of(Path::new(&fixture))).await;
        // The directory now has files of both formats.
        for running in [open(running.killed()).await, running] {
            running.assert_carries_on();
            assert_eq!(set_aside(running.dir.path()), [[0u8; 0]; 0]);
        }
    }
}

#[tokio::test]
#[ignore = "writes a fixture; run it once for a new format, under a new name"]
async fn write_the_format_fixture() {
    let running = Running::busy().await;
    let (now, fixture) = (running.now(), format!("{FIXTURES}{FORMAT}"));
    let dir = running.stopped().await;
    reboot(&dir);
    fs::create_dir(&fixture).expect("a released fixture is never written again");
    for file in files(dir.path(), "") {
        fs::copy(&file, Path::new(&fixture).join(file.file_name().unwrap())).unwrap();
    }
    fs::write(format!("{fixture}.time"), format!("{}\n", (now + WINDOW / 60).0)).unwrap();
}
