//! Notes when each fault happened, when the proxies had got over it, and how far eviction had come.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

use kafka_protocol::ResponseError::{
    self, NotEnoughReplicasAfterAppend, NotLeaderOrFollower, RequestTimedOut,
};
use parking_lot::Mutex;
use serde::Deserialize;

use super::history::{Effect, Outage, Span, Timeline};
use crate::support::relay::WriteError;
use crate::support::wait_until;

const POLL_EVERY: Duration = Duration::from_millis(200);
/// For both ends of a connection to notice a fault.
const AFTERMATH: Duration = Duration::from_millis(250);

pub struct Watch {
    start: Instant,
    admins: Vec<String>,
    timeline: Mutex<Timeline>,
    /// Outages that last until every window is whole again.
    open: Mutex<Vec<Outage>>,
    /// When the proxies were last asked and were all well.
    well_at: Mutex<Duration>,
}

#[derive(Deserialize)]
struct Status {
    ready: bool,
    store: StoreStatus,
    replicas: Vec<ReplicaStatus>,
    topics: Vec<TopicStatus>,
}

#[derive(Deserialize)]
struct StoreStatus {
    healthy: bool,
}

#[derive(Deserialize)]
struct ReplicaStatus {
    live: bool,
}

#[derive(Deserialize)]
struct TopicStatus {
    rule: RuleStatus,
    warming: bool,
    follower_behind: bool,
    window_held_seconds: f64,
}

#[derive(Deserialize)]
struct RuleStatus {
    window_seconds: f64,
}

impl Watch {
    pub fn new(start: Instant, admins: Vec<String>) -> Self {
        Self { start, admins, timeline: Mutex::default(), open: Mutex::default(), well_at: Mutex::default() }
    }

    pub fn during(&self, fault: &'static str, effect: Effect, inject: impl FnOnce()) {
        let from = self.start.elapsed();
        inject();
        let outage = Outage { fault, effect, span: Span { from, to: self.start.elapsed() + AFTERMATH } };
        println!("{from:.3?} to {:.3?}: {fault}", outage.span.to);
        match effect {
            Effect::Writes => self.timeline.lock().outages.push(outage),
            Effect::Window | Effect::Process => self.open.lock().push(outage),
        }
    }

    pub fn wait_until_well(&self) {
        let after = self.start.elapsed() + AFTERMATH;
        wait_until("every window to be whole", || *self.well_at.lock() > after);
    }

    pub fn has_seen_eviction(&self) -> bool {
        !self.timeline.lock().evictions.is_empty()
    }

    pub fn poll(&self, stop: &AtomicBool) {
        let mut is_last = false;
        while !is_last {
            is_last = stop.load(SeqCst);
            let from = self.start.elapsed();
            let statuses: Option<Vec<_>> = self.admins.iter().map(|admin| Status::ask(admin)).collect();
            if let Some(statuses) = statuses {
                self.note(&statuses, Span { from, to: self.start.elapsed() });
            }
            std::thread::sleep(POLL_EVERY);
        }
    }

    pub fn into_timeline(self, errors: Vec<WriteError>) -> Timeline {
        assert!(self.open.lock().is_empty(), "the run ended in an outage");
        let mut timeline = self.timeline.into_inner();
        timeline.outages.sort_by_key(|outage| outage.span.from);
        let may_follow_the_append = |error: &WriteError| {
            matches!(
                ResponseError::try_from_code(error.code),
                Some(NotLeaderOrFollower | RequestTimedOut | NotEnoughReplicasAfterAppend)
            )
        };
        let doubts = errors.into_iter().filter(may_follow_the_append);
        timeline.doubts = doubts.map(|error| (error.client_id, error.at - self.start)).collect();
        timeline
    }

    fn note(&self, statuses: &[Status], asked: Span) {
        let mut timeline = self.timeline.lock();
        if statuses.iter().all(Status::is_well) {
            for mut outage in self.open.lock().extract_if(.., |outage| outage.span.to <= asked.from) {
                outage.span.to = asked.to;
                timeline.outages.push(outage);
            }
            *self.well_at.lock() = asked.from;
        }
        let topics = statuses.iter().flat_map(|status| &status.topics);
        // On a starved machine, or after a broker's death, its reading of the proxy's own slow writes can take that long.
        if topics.clone().any(|topic| topic.follower_behind) {
            let span = Span { from: asked.from.saturating_sub(POLL_EVERY), to: asked.to + POLL_EVERY };
            println!("{:.3?} to {:.3?}: a follower is behind", span.from, span.to);
            timeline.outages.push(Outage { fault: "follower behind", effect: Effect::Window, span });
        }
        let cut = topics.filter(|topic| topic.window_held_seconds < topic.rule.window_seconds);
        if let Some(held) = cut.map(|topic| Duration::from_secs_f64(topic.window_held_seconds)).min() {
            let so_far = timeline.evictions.last().map_or(Duration::ZERO, |&(_, before)| before);
            timeline.evictions.push((asked.from, asked.to.saturating_sub(held).max(so_far)));
        }
    }
}

impl Status {
    /// `None` from a proxy that is down or paused.
    fn ask(admin: &str) -> Option<Self> {
        let request = ureq::get(format!("http://{admin}/api/status")).config().proxy(None);
        let mut response = request.timeout_global(Some(Duration::from_secs(5))).build().call().ok()?;
        Some(serde_json::from_str(&response.body_mut().read_to_string().ok()?).unwrap())
    }

    fn is_well(&self) -> bool {
        self.ready
            && self.store.healthy
            && self.replicas.iter().all(|replica| replica.live)
            && self.topics.iter().all(|topic| !topic.warming)
    }
}
