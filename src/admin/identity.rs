//! Explains and forgets single identities.

use std::time::{Duration, SystemTime};

use axum::http::StatusCode;
use base64::prelude::{BASE64_STANDARD, Engine};
use tracing::info;

use super::Admin;
use super::status::{Explanation, FirstCopy, Forgotten, IdentityRequest, RuleStatus};
use crate::dedup::{Catalog, Standing, StoreError, Time, Window, standings};
use crate::rules::{Fingerprint, Identified, Scope, Typed};

/// If the window has none of so many readings, all are forgotten: a backfill may yet bring one.
const UNKNOWN_FORGOTTEN_MAX: usize = 9;
/// Dates are rounded down, so a record that is sent sooner after a `forget` would be taken for the old one.
const DATES_DIFFER_AFTER: Duration = Duration::from_millis(25);

pub(super) type Refusal = (StatusCode, String);

/// One thing that a request may mean.
#[derive(Clone, Copy)]
struct Reading {
    identity: Fingerprint,
    key: Option<Fingerprint>,
    standing: Standing,
    since: Option<Time>,
}

impl Admin {
    pub(super) async fn explain(&self, request: IdentityRequest) -> Result<Explanation, Refusal> {
        let (window, readings) = self.read(&request).await?;
        let Reading { identity, key, mut standing, since } = readings[0];
        let (mut copy, mut problem) = (None, None);
        if let Some(date) = since.filter(|_| standing.is_in_window()) {
            match self.warmer.first_copy(&window, identity, date).await {
                Ok(Some(found)) => copy = Some(found),
                Ok(None) => problem = Some("the log has no committed copy".to_owned()),
                Err(cause) => problem = Some(cause),
            }
            if let Some(key) = key.or(copy.and_then(|(_, seen)| seen.record.key)) {
                let now = self.store.clock().now();
                let checking = standing.above_floor(&self.store, &window, (key, identity), (date, now));
                standing = checking.await.map_err(store_failed)?;
            }
        }
        let age = since.map(|since| self.store.clock().now().since(since));
        let first_copy = copy.filter(|_| standing.is_in_window()).map(|(partition, seen)| FirstCopy {
            partition,
            offset: seen.offset,
            time: u64::try_from(seen.timestamp).ok().and_then(|millis| {
                rfc3339(SystemTime::UNIX_EPOCH.checked_add(Duration::from_millis(millis))?)
            }),
        });
        Ok(Explanation {
            topic: request.topic,
            rule: RuleStatus::of_topic(self.store.history().rules(), &window.topic),
            fingerprint: identity.to_string(),
            in_window: standing.is_in_window(),
            state: standing.into_str().to_owned(),
            meaning: meaning(standing).to_owned(),
            since: age.and_then(|age| rfc3339(SystemTime::now().checked_sub(age)?)),
            age_seconds: age.map(|age| age.as_secs_f64()),
            first_copy,
            log_problem: problem,
            warming: window.backfill.is_some() || self.store.is_restoring(),
        })
    }

    pub(super) async fn forget_identity(&self, request: IdentityRequest) -> Result<Forgotten, Refusal> {
        let (window, mut readings) = self.read(&request).await?;
        let known = readings.iter().filter(|reading| reading.standing < Standing::Forgotten).count();
        if known > 0 || readings.len() > UNKNOWN_FORGOTTEN_MAX {
            readings.truncate(known);
        }
        let identities: Vec<_> = readings.iter().map(|reading| reading.identity).collect();
        if !self.store.forget_ids(window.id, identities).await.map_err(store_failed)? {
            let cause = "10,000 identities have been forgotten within the window; forget the whole topic";
            return Err((StatusCode::CONFLICT, cause.to_owned()));
        }
        tokio::time::sleep(DATES_DIFFER_AFTER).await;
        info!(topic = ?request.topic, "an identity was forgotten on request");
        Ok(Forgotten { identities: known as u64 })
    }

    /// There is at least one reading, and those that the window knows come first.
    async fn read(&self, request: &IdentityRequest) -> Result<(Window, Vec<Reading>), Refusal> {
        let (topic, now) = (&request.topic, self.store.clock().now());
        let missing = |cause| (StatusCode::NOT_FOUND, cause);
        let history = self.store.history();
        let rule = history.rules().find(topic);
        let rule = rule.ok_or_else(|| missing(format!("no rule matches {topic:?}, so it has no window")))?;
        let current = self.store.current_window(topic, rule, now).map(|(id, _)| id);
        let window =
            self.store.windows().await.map_err(store_failed)?.into_iter().find(|it| Some(it.id) == current);
        let window = window.ok_or_else(|| missing(format!("the proxy has not met a topic {topic:?}")))?;

        let records = self.records(request, &window).map_err(|cause| (StatusCode::BAD_REQUEST, cause))?;
        let (identities, keys): (Vec<_>, Vec<_>) = records.into_iter().unzip();
        let found = standings(&self.store, &window, &identities, now).await.map_err(store_failed)?;
        let reading = |((identity, key), (standing, since))| Reading { identity, key, standing, since };
        let mut readings: Vec<_> = identities.into_iter().zip(keys).zip(found).map(reading).collect();
        readings.sort_by_key(|reading| reading.standing);
        Ok((window, readings))
    }

    /// The fingerprints of each identity that the request may mean, and of its key if that is known.
    fn records(
        &self,
        request: &IdentityRequest,
        window: &Window,
    ) -> Result<Vec<(Fingerprint, Option<Fingerprint>)>, String> {
        let rule = &window.rule;
        if let Some(text) = &request.fingerprint {
            let identity = text.parse().map_err(str::to_owned)?;
            return match request.ids.is_empty() {
                true => Ok(vec![(identity, rule.identity.is_key().then(|| Identified::key_of(identity)))]),
                false => Err("give an identity or a fingerprint, not both".to_owned()),
            };
        }
        let bytes = |text: &String| match request.base64 {
            true => BASE64_STANDARD.decode(text).map_err(|_| "a value is not base64".to_owned()),
            false => Ok(text.clone().into_bytes()),
        };
        let parts = request.ids.iter().map(bytes).collect::<Result<Vec<_>, _>>()?;
        let key = request.key.as_ref().map(bytes).transpose()?;
        let partitions = match (rule.scope, request.partition) {
            (Scope::Partition, None) => 0..=window.positions.keys().last().copied().unwrap_or(0),
            (_, partition) => partition.unwrap_or(0)..=partition.unwrap_or(0),
        };
        let (typed, mut records) = (Typed { parts: &parts, key: key.as_deref() }, Vec::new());
        for partition in partitions {
            let readings =
                typed.readings(rule, partition, self.store.seed()).map_err(|error| error.to_string())?;
            records.extend(readings.into_iter().filter_map(|record| Some((record.identity?, record.key))));
        }
        Ok(records)
    }
}

fn meaning(standing: Standing) -> &'static str {
    match standing {
        Standing::Written => "It is in the window, so another copy is a duplicate",
        Standing::BelowFloor => {
            "It is in the window, but another copy passes: its key has had a tombstone or a replay since"
        }
        Standing::Unconfirmed => "It is in the window, but not known to be committed, so another copy passes",
        Standing::OpenTransaction => "It is in an open transaction, and enters the window if that commits",
        Standing::InFlight => "It is being written, and enters the window if that succeeds",
        Standing::InDoubt => "Its write got no answer, and is being looked for in the log",
        Standing::Superseded => "It is not in the window: another record of its key has followed it",
        Standing::Forgotten => "It is not in the window: it was forgotten on request",
        Standing::Absent => "It is not in the window, so a copy is written",
    }
}

fn store_failed(error: StoreError) -> Refusal {
    (StatusCode::SERVICE_UNAVAILABLE, format!("the store is failing: {error}"))
}

/// `None` outside the years 1970 to 9999, where a producer is free to put a timestamp.
fn rfc3339(time: SystemTime) -> Option<String> {
    let is_in_range =
        time.duration_since(SystemTime::UNIX_EPOCH).is_ok_and(|since| since.as_secs() < 253_402_300_800);
    is_in_range.then(|| humantime::format_rfc3339_millis(time).to_string())
}
