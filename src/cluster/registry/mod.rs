//! The schemas that a registry has given, and those that it could not.
//!
//! A look-up never blocks. A schema that is not at hand is asked for on a thread of its own, and a writer
//! waits for it only while the registry answers quickly and has what it is asked for.

mod api;
mod settings;

use std::collections::HashMap;
use std::num::NonZeroUsize;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

pub use api::{Api, RegistryError};
use lru::LruCache;
use parking_lot::{Condvar, Mutex};
pub use settings::{RegistryLogin, RegistrySettings, RegistryUrl};
use tracing::{info, warn};

use crate::rules::value::{Fault, Registry, Schema, SchemaName};

/// How long a write waits for a schema's first sight.
pub const SCHEMA_WAIT: Duration = Duration::from_secs(1);
const ASKED_AT_ONCE: usize = 4;
const SCHEMAS_MAX: usize = 10_000;
const TEXT_BYTES_MAX: usize = 32 << 20;
const MISSES_MAX: NonZeroUsize = NonZeroUsize::new(4096).unwrap();
const MISS_KEPT: Duration = Duration::from_secs(30);
const FAILURE_KEPT: Duration = Duration::from_secs(2);
/// So many misses in so long mean that some values only look as if they named a schema.
const FLOOD: (u32, Duration) = (50, Duration::from_secs(10));

#[derive(Default)]
pub struct SchemaRegistry(Arc<Shared>);

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    answered: Condvar,
    answers: AtomicU64,
}

struct State {
    api: Option<Arc<Api>>,
    /// Each with the size of its texts.
    schemas: LruCache<SchemaName, (Arc<Schema>, usize)>,
    text_bytes: usize,
    /// Apart from the schemas, so that no number of them pushes one out. Each holds until its time.
    misses: LruCache<SchemaName, (Fault, Instant)>,
    /// How many there have been since a time.
    recent_misses: Option<(u32, Instant)>,
    asked_at: HashMap<SchemaName, Instant>,
    /// The last call's, if it failed.
    failure: Option<RegistryError>,
}

/// For a thread that serves no client, and waits for each answer.
pub struct Patient<'a> {
    registry: &'a Arc<Shared>,
    failure: OnceLock<RegistryError>,
}

impl SchemaRegistry {
    pub fn new(api: Option<Api>) -> Self {
        let registry = Self::default();
        registry.use_api(api);
        registry
    }

    /// The schemas at hand stay, unless they are another registry's.
    pub fn use_api(&self, api: Option<Api>) {
        let mut state = self.0.state.lock();
        if !api.as_ref().is_some_and(|api| state.asks(api)) {
            *state = State::default();
        }
        state.misses.clear();
        state.api = api.map(Arc::new);
    }

    /// Grows whenever a schema that was awaited may no longer be.
    pub fn answers(&self) -> u64 {
        self.0.answers.load(Relaxed)
    }

    pub fn patient(&self) -> Patient<'_> {
        Patient { registry: &self.0, failure: OnceLock::new() }
    }
}

impl Registry for SchemaRegistry {
    fn schema(&self, name: SchemaName) -> Result<Arc<Schema>, Fault> {
        let mut state = self.0.state.lock();
        match state.look_up(name, &self.0) {
            Err(Fault::Awaited) if !state.is_worth_waiting_for() => Err(Fault::RegistryAway),
            found => found,
        }
    }
}

impl Patient<'_> {
    /// Fails if a schema was left unread because the registry is away.
    pub fn outcome(&self) -> Result<(), RegistryError> {
        self.failure.get().cloned().map_or(Ok(()), Err)
    }
}

impl Registry for Patient<'_> {
    fn schema(&self, name: SchemaName) -> Result<Arc<Schema>, Fault> {
        let mut state = self.registry.state.lock();
        loop {
            match (state.look_up(name, self.registry), self.failure.get()) {
                (Err(Fault::Awaited), None) => _ = self.registry.answered.wait_for(&mut state, SCHEMA_WAIT),
                (Err(Fault::Awaited | Fault::RegistryAway), _) => {
                    let earlier = || RegistryError::Away(format!("it has just failed to give {name}"));
                    self.failure.get_or_init(|| state.failure.clone().unwrap_or_else(earlier));
                    return Err(Fault::RegistryAway);
                }
                (found, _) => return found,
            }
        }
    }
}

impl State {
    fn look_up(&mut self, name: SchemaName, shared: &Arc<Shared>) -> Result<Arc<Schema>, Fault> {
        if let Some((schema, _)) = self.schemas.get(&name) {
            return Ok(schema.clone());
        }
        let (api, now) = (self.api.clone().ok_or(Fault::NoRegistry)?, Instant::now());
        match self.misses.get(&name).copied() {
            _ if self.asked_at.contains_key(&name) => {}
            Some((fault, until)) if now < until => return Err(fault),
            // A real schema is named again, and is asked for then.
            None if self.is_flooded() => {
                self.misses.put(name, (Fault::UnknownSchema, now));
                return Err(Fault::UnknownSchema);
            }
            _ if self.asked_at.len() >= ASKED_AT_ONCE => {}
            _ => {
                let shared = shared.clone();
                let ask = move || {
                    let answer = api.schema(name);
                    shared.state.lock().take_answer(&api, name, answer);
                    shared.answers.fetch_add(1, Relaxed);
                    shared.answered.notify_all();
                };
                std::thread::Builder::new()
                    .name("registry".into())
                    .spawn(ask)
                    .map_err(|_| Fault::RegistryAway)?;
                self.asked_at.insert(name, now);
            }
        }
        Err(Fault::Awaited)
    }

    fn take_answer(&mut self, api: &Api, name: SchemaName, answer: Result<(Schema, usize), RegistryError>) {
        if !self.asks(api) {
            return;
        }
        self.asked_at.remove(&name);
        let failure = answer.as_ref().err().filter(|error| matches!(error, RegistryError::Away(_)));
        match (&self.failure, failure) {
            (None, Some(error)) => warn!("{error}. Records pass unchecked if their schema is not at hand"),
            (Some(_), None) => info!("the schema registry answers again"),
            _ => {}
        }
        self.failure = failure.cloned();
        match answer {
            Ok((schema, bytes)) => self.keep(name, schema, bytes),
            Err(RegistryError::Away(_)) => {
                self.misses.put(name, (Fault::RegistryAway, Instant::now() + FAILURE_KEPT));
            }
            Err(error) => self.note_miss(name, &error),
        }
    }

    fn keep(&mut self, name: SchemaName, schema: Schema, bytes: usize) {
        self.misses.pop(&name);
        self.text_bytes += bytes;
        self.text_bytes -= self.schemas.put(name, (Arc::new(schema), bytes)).map_or(0, |(_, bytes)| bytes);
        while (self.text_bytes > TEXT_BYTES_MAX || self.schemas.len() > SCHEMAS_MAX)
            && let Some((_, (_, bytes))) = self.schemas.pop_lru()
        {
            self.text_bytes -= bytes;
        }
    }

    fn note_miss(&mut self, name: SchemaName, error: &RegistryError) {
        let fault =
            if *error == RegistryError::Missing { Fault::UnknownSchema } else { Fault::UnusableSchema };
        let now = Instant::now();
        self.recent_misses.take_if(|(_, since)| now >= *since + FLOOD.1);
        let (count, _) = self.recent_misses.get_or_insert((0, now));
        *count += 1;
        if *count == 1 || (fault == Fault::UnusableSchema && *count < FLOOD.0) {
            warn!("records whose schema has {name} pass unchecked: {error}");
        }
        self.misses.put(name, (fault, now + MISS_KEPT));
    }

    fn asks(&self, api: &Api) -> bool {
        self.api.as_ref().is_some_and(|own| own.has_same_ids_as(api))
    }

    fn is_flooded(&self) -> bool {
        self.recent_misses.is_some_and(|(count, since)| count >= FLOOD.0 && since.elapsed() < FLOOD.1)
    }

    fn is_worth_waiting_for(&self) -> bool {
        let is_slow = self.asked_at.values().any(|at| at.elapsed() >= SCHEMA_WAIT);
        self.failure.is_none() && !is_slow && !self.is_flooded()
    }
}

impl Default for State {
    fn default() -> Self {
        Self {
            api: None,
            schemas: LruCache::unbounded(),
            text_bytes: 0,
            misses: LruCache::sparse(MISSES_MAX),
            recent_misses: None,
            asked_at: HashMap::new(),
            failure: None,
        }
    }
}
