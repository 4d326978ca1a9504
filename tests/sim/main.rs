//! The seeded simulation: see docs/simulation.md.
//!
//! `KDEDUP_SIM_SEED=7` tells the story of that run. `KDEDUP_SIM_RUNS` and `KDEDUP_SIM_FIRST` choose
//! other seeds than the usual ones.

#[macro_use]
mod trace;
mod kafka;
mod world;

use std::collections::BTreeMap;
use std::ops::Range;
use std::panic::catch_unwind;
use std::time::Duration;

use kdedup::rules::Action;
use world::host::{Embedded, Host, Replicas};
use world::{Broken, Chance, Plan, Promise, Summary, Tombstones};

const RUNS: u64 = 3000;
const FAILURES_SHOWN: usize = 40;

fn setting(name: &str) -> Option<u64> {
    std::env::var(name).ok().map(|text| text.parse().unwrap_or_else(|_| panic!("{name} is not a number")))
}

fn run<H: Host>(seed: u64) -> Result<Summary, Broken> {
    let panicked = |_| Err(Broken { promise: Promise::Bounded, how: "the run panics".into() });
    catch_unwind(|| world::run::<H>(Chance::new(seed, &[]))).unwrap_or_else(panicked)
}

fn seeds() -> Range<u64> {
    if let Some(seed) = setting("KDEDUP_SIM_SEED") {
        trace::TELLING.set(Some(0));
        return seed..seed + 1;
    }
    let first = setting("KDEDUP_SIM_FIRST").unwrap_or(0);
    first..first + setting("KDEDUP_SIM_RUNS").unwrap_or(RUNS)
}

fn keeps_every_promise<H: Host>() {
    let (seeds, mut total, mut failures) = (seeds(), Summary::default(), BTreeMap::new());
    for seed in seeds.clone() {
        if seed > seeds.start && seed.is_multiple_of(100_000) {
            println!("at seed {seed}");
        }
        match run::<H>(seed) {
            Ok(summary) => total += summary,
            Err(Broken { promise, how }) => {
                let runs = failures.entry(promise).or_insert(0);
                *runs += 1;
                if *runs <= FAILURES_SHOWN {
                    let terms = Plan::choose(&mut Chance::new(seed, &[])).terms;
                    let rule = format!("{:?}, {:?}", terms.identity, terms.matching);
                    println!("KDEDUP_SIM_SEED={seed} ({rule}) breaks {promise:?}: {how}");
                }
            }
        }
    }
    println!("seeds {seeds:?}: {total:?}");
    assert!(failures.is_empty(), "runs have broken promises: {failures:?}");
}

#[test]
fn one_proxy_keeps_every_promise() {
    keeps_every_promise::<Embedded>();
}

#[test]
fn replicas_on_a_shared_store_keep_every_promise() {
    keeps_every_promise::<Replicas>();
}

/// Each takes a coincidence that the usual seeds lack. A change to what a seed draws outdates them.
#[test]
fn rare_runs_keep_every_promise() {
    let runs = [
        ("a second retry of a batch that the broker acknowledges unwritten", run::<Embedded>(174_344)),
        ("a second retry of a batch from before a forget", run::<Replicas>(202_767)),
        ("a first sequence that is reused once the topic has a rule", run::<Replicas>(334_705)),
        ("a tagged duplicate that is read from the log behind a tombstone", run::<Replicas>(399_332)),
        ("a twin that is learnt while its copy is in an open transaction", run::<Embedded>(169_030)),
        ("a topic that is first written while the store is away", run::<Replicas>(452_175)),
        ("a batch that is turned down by a topic that was created again", run::<Embedded>(477_206)),
        ("a reload between a batch's reading and its claim", run::<Embedded>(257_578)),
        ("an unclaimed copy of a record that is on disk", run::<Embedded>(420_477)),
        ("a copy in doubt of a record that is on disk", run::<Embedded>(347_825)),
        ("a commit of a record that the follower has left on disk", run::<Embedded>(830_123)),
        ("a record on disk that one batch sees twice", run::<Embedded>(390_826)),
        ("a place that is left of an expired copy", run::<Replicas>(286_007)),
        ("a producer that is evicted in mid-transaction", run::<Replicas>(350_473)),
        ("a transaction whose sequences wrap", run::<Embedded>(280_643)),
    ];
    let broken: Vec<_> = runs.iter().filter_map(|(case, run)| Some((case, run.as_ref().err()?))).collect();
    assert!(broken.is_empty(), "{broken:#?}");
}

#[test]
fn a_seed_replays_exactly() {
    for seed in 0..50 {
        assert_eq!(run::<Embedded>(seed), run::<Embedded>(seed), "seed {seed}");
        assert_eq!(run::<Replicas>(seed), run::<Replicas>(seed), "seed {seed}");
    }
    // Whether this one evicts its floors hangs on how they spread over their map.
    let first = run::<Embedded>(409_232);
    (0..20).for_each(|_| assert_eq!(run::<Embedded>(409_232), first));
}

#[test]
fn a_proxy_that_drops_nothing_fails_however_much_it_counts() {
    let mut failed = 0;
    for seed in 0..100 {
        let mut chance = Chance::new(seed, &[]);
        let mut plan = Plan::choose(&mut chance);
        plan.terms.window = Duration::from_secs(3600);
        // Nothing in such a run is a reason to be unsure.
        let plan = Plan {
            pretends: true,
            request_timeout: Duration::from_secs(30),
            clients: 1,
            actions: plan.actions.map(|_| Some(Action::Drop)),
            faults: Vec::new(),
            mishap_odds: None,
            aborts: false,
            tombstones: Tombstones::None,
            incomplete: false,
            long_silences: false,
            reads_log: false,
            follows: false,
            bypass_odds: None,
            low_decompression_limit: false,
            tight_memory: false,
            ..plan
        };
        trace::TELLING.set((setting("KDEDUP_SIM_SEED") == Some(seed)).then_some(0));
        match world::run_plan::<Embedded>(plan, chance) {
            Ok(summary) => assert_eq!(summary.duplicates, 0, "seed {seed}"),
            Err(broken) => {
                assert_eq!(broken.promise, Promise::OncePerWindow, "seed {seed}");
                failed += 1;
            }
        }
    }
    assert!(failed > 50, "only {failed} runs have a duplicate");
}
