//! PostgreSQL, Debezium and Kafka Connect, as in examples/debezium. Connect is killed twice.
//!
//! One worker runs a connector for each variant, so all see the same changes and the same kills.
//! `cargo test --test kafka debezium -- --nocapture` prints the counts in docs/recipes.md.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use kafka_protocol::messages::ApiKey;
use serde_json::Value;

use crate::support::admin::Topic;
use crate::support::cluster::{Cluster, RELAYED};
use crate::support::log::Logged;
use crate::support::ports::Ports;
use crate::support::postgres::Postgres;
use crate::support::process::{self, Process, Signal};
use crate::support::proxy::Proxy;
use crate::support::relay::{Fault, Relay};
use crate::support::scan::through_the_suggested_rule;
use crate::support::{unique, wait_until};

/// The state of a row in the middle of changes.sql.
const HALFWAY: &str = "halfway";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Form {
    Envelope,
    Unwrapped,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Route {
    Direct,
    Any,
    Latest,
    /// The wrong identity: the rows of a snapshot, and those of each page of a COPY, share an LSN.
    LsnAlone,
}

#[test]
fn the_topic_equals_the_table_after_two_kills_of_connect() {
    let postgres = Postgres::start();
    postgres.run_file(&example("table.sql"));
    let mut feeds = vec![Feed::new(Form::Envelope, Route::LsnAlone)];
    for form in [Form::Envelope, Form::Unwrapped] {
        feeds.extend([Route::Direct, Route::Any, Route::Latest].map(|route| Feed::new(form, route)));
    }
    capture_with_two_kills(&postgres, &feeds);

    let rows = postgres.run("SELECT id, state FROM items");
    let rows = rows.lines().map(|row| row.split_once('|').unwrap());
    let table: BTreeMap<_, _> = rows.map(|(id, state)| (id.parse().unwrap(), state.to_owned())).collect();
    for feed in &feeds {
        let log = feed.events();
        let (duplicates, wrong) = (log.len() - distinct(&log).len(), wrong_rows(&log, &table));
        println!(
            "{feed}: {} records, {duplicates} duplicates, {wrong} of {} rows wrong",
            log.len(),
            table.len()
        );
    }
    for feed in &feeds {
        let direct = feeds.iter().find(|other| (other.form, other.route) == (feed.form, Route::Direct));
        judge(feed, &direct.unwrap().events(), &table);
    }
    for feed in feeds.iter().filter(|feed| feed.route == Route::Direct) {
        let (found, log) = through_the_suggested_rule(&feed.topic, &[]);
        let (log, direct) = (Vec::from_iter(log.iter().map(|record| feed.parse(record))), feed.events());
        assert!(wrong_rows(&log, &table) == 0 && distinct(&log) == distinct(&direct), "{feed}: {found}");
        assert_eq!(found["suggestions"][0]["identity"], feed.form.identity());
        let mut suggested =
            found["suggestions"].as_array().unwrap().iter().map(|one| one["identity"].as_str());
        assert!(suggested.all(|identity| identity.unwrap().starts_with("key+")), "{feed}: {found}");
    }
}

fn capture_with_two_kills(postgres: &Postgres, feeds: &[Feed]) {
    let worker = Worker::configure(postgres, feeds);
    let catch_up = |connect: &mut Process, state: &str| {
        postgres.run(&format!("UPDATE items SET state = '{state}' WHERE id = 3"));
        for feed in feeds {
            feed.wait_for(connect, |event| event.state.as_deref() == Some(state));
        }
    };

    // A clean stop after the snapshot saves the offsets from which both replays begin.
    let mut connect = worker.start();
    feeds.iter().for_each(|feed| feed.wait_for(&mut connect, |_| true));
    catch_up(&mut connect, "streaming");
    connect.signal(Signal::TERM);
    connect.wait();

    let mut connect = worker.start();
    postgres.run_file(&example("changes.sql"));
    catch_up(&mut connect, "changed");
    connect.kill();

    // Connect has one request in flight, so each replay stops at the one whose answer is held.
    let traps: Vec<_> =
        feeds.iter().map(|feed| feed.relay().trap(ApiKey::Produce, HALFWAY, Fault::HoldResponse)).collect();
    let mut connect = worker.start();
    traps.iter().for_each(|trap| trap.wait());
    connect.kill();
    traps.iter().for_each(|trap| trap.release());

    catch_up(&mut worker.start(), "recovered");
}

/// `direct` is what the same connector wrote with no proxy.
fn judge(feed: &Feed, direct: &[Event], table: &BTreeMap<u64, String>) {
    let log = feed.events();
    if feed.route == Route::LsnAlone {
        let rows: BTreeSet<_> = log.iter().map(|event| event.id).collect();
        assert!(table.keys().filter(|id| !rows.contains(id)).count() > 1_000, "{feed} lost few rows");
        return;
    }
    assert_eq!(wrong_rows(&log, table), 0, "{feed}: rows differ from the table");
    assert!(distinct(&log) == distinct(direct), "{feed}: events are missing");

    let (by_row, direct_by_row) = (by_row(&log), by_row(direct));
    match feed.route {
        Route::Direct => {
            let copies =
                |state: &str| log.iter().filter(|event| event.state.as_deref() == Some(state)).count();
            assert_eq!(["streaming", HALFWAY, "changed"].map(copies), [1, 3, 2], "{feed}: other replays");
        }
        // Only a tombstone with no identity lets its row's events through again.
        Route::Any => {
            for events in by_row.values().filter(|events| events.iter().all(|event| event.lsn.is_some())) {
                assert_eq!(events.len(), BTreeSet::from_iter(events).len(), "{feed}: {events:?}");
            }
            assert!(feed.form == Form::Envelope || log.iter().all(|event| event.lsn.is_some()));
        }
        Route::Latest => {
            for (id, events) in &by_row {
                let repeats = |pair: &[&Event]| pair[0] == pair[1] && pair[0].lsn.is_some();
                assert!(!events.windows(2).any(repeats), "{feed}: {events:?}");
                // Replays that end at different batches leave different logs, but for the rows with one event.
                if BTreeSet::from_iter(&direct_by_row[id]).len() == 1 {
                    assert_eq!(events.len(), 1, "{feed}: {events:?}");
                }
            }
        }
        Route::LsnAlone => unreachable!(),
    }
}

/// One connector, and the way to its topic.
struct Feed {
    form: Form,
    route: Route,
    /// Also the name of its replication slot, and the start of its topic's.
    name: String,
    topic: Topic,
    proxy: Option<Proxy>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Event {
    id: u64,
    /// The envelope's tombstones have none. Zero in a snapshot, which each connector takes at its own LSN.
    lsn: Option<u64>,
    /// `None` for a row that is deleted.
    state: Option<String>,
}

impl Form {
    fn identity(self) -> &'static str {
        match self {
            Self::Envelope => "key+json:/source/lsn+json:/op",
            Self::Unwrapped => "key+header:__lsn+header:__op",
        }
    }
}

impl Feed {
    fn new(form: Form, route: Route) -> Self {
        let (cluster, name) = (Cluster::shared(), unique("shop").replace('-', "_"));
        let topic =
            cluster.create_topic(&format!("{name}.public.items"), 1, &[("cleanup.policy", "compact")]);
        let identity = if route == Route::LsnAlone { "json:/source/lsn" } else { form.identity() };
        let matching = if route == Route::Latest { "latest" } else { "any" };
        let rule = ["--topic", &topic.name, "--identity", identity, "--match", matching, "--window", "1h"];
        let proxy = (route != Route::Direct)
            .then(|| Proxy::to(&cluster.bootstrap()).args(&rule).behind_relay().started());
        Self { form, route, name, topic, proxy }
    }

    fn relay(&self) -> &Relay {
        self.proxy.as_ref().map_or(&Cluster::shared().relay, |proxy| &proxy.relay)
    }

    fn properties(&self, postgres: &Postgres) -> String {
        let Self { name, proxy, .. } = self;
        let bootstrap = proxy.as_ref().map_or(Cluster::shared().bootstrap_of(RELAYED), Proxy::bootstrap);
        let unwrap = if self.form == Form::Unwrapped { read("unwrap.properties") } else { String::new() };
        let own = format!(
            "name={name}\nslot.name={name}\ntopic.prefix={name}\ndatabase.port={}\n\
             producer.override.bootstrap.servers={bootstrap}\n",
            postgres.port()
        );
        read("envelope.properties") + &unwrap + &own
    }

    fn events(&self) -> Vec<Event> {
        Cluster::shared().log(&self.topic).iter().map(|record| self.parse(record)).collect()
    }

    fn parse(&self, record: &Logged) -> Event {
        let json =
            |bytes: Option<&[u8]>| bytes.map_or(Value::Null, |bytes| serde_json::from_slice(bytes).unwrap());
        let (key, value) = (json(record.key.as_deref()), json(record.value.as_deref()));
        let header = |wanted| record.headers.iter().find(|(name, _)| name == wanted)?.1.as_deref();
        let (lsn, in_snapshot, row) = match self.form {
            Form::Envelope => (value["source"]["lsn"].as_u64(), value["op"] == "r", &value["after"]),
            Form::Unwrapped => (json(header("__lsn")).as_u64(), header("__op") == Some(b"r"), &value),
        };
        let lsn = if in_snapshot { Some(0) } else { lsn };
        Event { id: key["id"].as_u64().unwrap(), lsn, state: row["state"].as_str().map(str::to_owned) }
    }

    /// Until the topic's last record is the one wanted.
    fn wait_for(&self, connect: &mut Process, wanted: impl Fn(&Event) -> bool) {
        wait_until(&format!("{self} to catch up"), || {
            assert!(connect.is_running(), "Connect has ended");
            Cluster::shared().log(&self.topic).last().is_some_and(|record| wanted(&self.parse(record)))
        });
    }
}

impl std::fmt::Display for Feed {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(out, "{:?}, {:?}", self.form, self.route)
    }
}

/// The files of a standalone worker: the example's, with later lines that override some of theirs.
struct Worker {
    dir: PathBuf,
    files: Vec<String>,
    _ports: Ports,
}

impl Worker {
    fn configure(postgres: &Postgres, feeds: &[Feed]) -> Self {
        let (dir, ports) = (process::scratch("connect"), Ports::reserve());
        // The long timeout keeps a request whose answer is held from being sent again.
        let own = format!(
            "bootstrap.servers={}\nlisteners=http://{}\nplugin.path={}\noffset.storage.file.filename=offsets\n\
             producer.request.timeout.ms=600000\ntask.shutdown.graceful.timeout.ms=120000\n",
            Cluster::shared().bootstrap(),
            ports.address(0),
            process::tool("debezium").join("plugins").display(),
        );
        let mut files = vec![("worker".to_owned(), read("worker.properties") + &own)];
        files.extend(feeds.iter().map(|feed| (feed.name.clone(), feed.properties(postgres))));
        let write = |(name, text)| {
            let file = format!("{name}.properties");
            fs::write(dir.join(&file), text).unwrap();
            file
        };
        Self { files: files.into_iter().map(write).collect(), dir, _ports: ports }
    }

    fn start(&self) -> Process {
        let mut java = process::java(&["kafka"]);
        java.arg("org.apache.kafka.connect.cli.ConnectStandalone").args(&self.files).current_dir(&self.dir);
        Process::spawn(java, &self.dir.join("connect.log"))
    }
}

fn example(file: impl AsRef<Path>) -> PathBuf {
    process::checkout("examples/debezium").join(file)
}

fn read(file: &str) -> String {
    fs::read_to_string(example(file)).unwrap()
}

fn distinct(log: &[Event]) -> BTreeSet<&Event> {
    log.iter().collect()
}

fn by_row(log: &[Event]) -> BTreeMap<u64, Vec<&Event>> {
    let mut rows = BTreeMap::<_, Vec<_>>::new();
    log.iter().for_each(|event| rows.entry(event.id).or_default().push(event));
    rows
}

/// How many rows differ between the table and what compaction would leave of the log.
fn wrong_rows(log: &[Event], table: &BTreeMap<u64, String>) -> usize {
    let last: BTreeMap<_, _> = log.iter().map(|event| (event.id, event.state.as_ref())).collect();
    let ids: BTreeSet<_> = last.keys().chain(table.keys()).collect();
    ids.into_iter().filter(|id| last.get(id).copied().flatten() != table.get(id)).count()
}
