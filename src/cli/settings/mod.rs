//! Settings, parsed once and strictly. Flags override `KDEDUP_*` variables, which override the file.

mod files;
mod flags;
pub mod network;
pub mod rules;
pub mod schemas;
mod sources;
pub mod values;

use std::path::PathBuf;

pub use files::Files;
pub use flags::{AdminFlags, ConfigFlag, Flags, SchemaFlags, UpstreamFlags, apply};
pub use sources::{SettingsError, Sources};
use strum::VariantArray;
use tracing::Level;

use super::logging::{LogFormat, LogSettings};
use crate::admin::AdminSettings;
use crate::cluster::log::WarmSettings;
use crate::cluster::{RegistrySettings, Upstream};
use crate::proxy::{Limits, Listen};
use crate::report::AuditSettings;
use crate::rules::Rules;
use crate::store::valkey::{OnOutage, Url, ValkeySettings};
use values::{boolean, choice};

const THREADS_MAX: usize = 1024;

#[derive(Clone, Debug)]
pub struct Settings {
    pub listen: Listen,
    pub upstream: Upstream,
    pub rules: Rules,
    pub registry: Option<RegistrySettings>,
    pub state: StateSettings,
    pub warm: WarmSettings,
    pub admin: AdminSettings,
    pub audit: Option<AuditSettings>,
    pub limits: Limits,
    /// One for each core if absent.
    pub threads: Option<usize>,
    pub log: LogSettings,
    /// `None` unless a change to one is to cause a reload.
    pub watched: Option<Files>,
    /// What is allowed, but unlikely to be meant.
    pub warnings: Vec<String>,
}

/// Less would fill up in the time that a slice takes to be written.
const MEMORY_WITH_DISK_MIN: usize = 16 << 20;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StateSettings {
    pub dir: PathBuf,
    pub memory_bytes: usize,
    pub disk_bytes: Option<u64>,
    pub valkey: Option<ValkeySettings>,
}

impl Settings {
    /// Also reads the certificates and secrets that the settings name.
    pub fn load(flags: &Flags) -> Result<Self, SettingsError> {
        let mut sources = flags.sources()?;
        let settings = Self::read(&mut sources);
        sources.reject_unknown_keys();
        sources.finish(settings)
    }

    /// Reads every key before it gives up on any, or the rest would count as unknown.
    fn read(sources: &mut Sources) -> Option<Self> {
        let mut warnings = Vec::new();
        let (listen, upstream) = (network::listen(sources), network::upstream(sources));
        let rules = rules::read(sources, &mut warnings);
        if rules.is_empty() {
            warnings.push("no topic has a rule, so everything is relayed; name one with --topic".to_owned());
        }
        let (state, warm, audit, log) = (state(sources), warm(sources), audit(sources), log(sources));
        let registry = schemas::registry(sources);
        let (admin, limits) = (network::admin(sources), network::limits(sources));
        let threads = sources.get("limits.threads", |text| match values::count(text)? {
            threads @ ..=THREADS_MAX => Ok(threads),
            _ => Err(format!("at most {THREADS_MAX} threads are allowed")),
        });
        let watched = (sources.get("reload.watch", boolean) == Some(true)).then(|| sources.files.clone());
        let (listen, upstream) = (listen?, upstream?);
        if upstream.bootstrap.contains(listen.address()) {
            sources.reject("upstream.bootstrap", format!("{} is the proxy's own address", listen.address()));
        }
        Some(Self {
            listen,
            upstream,
            rules,
            registry,
            state,
            warm,
            admin,
            audit,
            limits,
            threads,
            log,
            watched,
            warnings,
        })
    }
}

fn state(sources: &mut Sources) -> StateSettings {
    let url: Option<Url> = sources.parsed("state.valkey");
    let password = sources.secret("state.valkey_password_file");
    let ca = sources.path("state.valkey_ca");
    if ca.is_some() && url.as_ref().is_some_and(|url| !url.is_tls()) {
        sources.reject("state.valkey_ca", "the URL asks for no TLS; start it with rediss://");
    }
    let namespace = sources.parsed("state.valkey_namespace");
    let changes_rules = sources.get("state.change_rules", boolean) == Some(true);
    let on_outage = sources.get("state.on_outage", choice(OnOutage::VARIANTS, OnOutage::into));
    let memory_bytes = sources.get("state.memory", values::memory).unwrap_or(1 << 30);
    let disk_bytes = sources.get("state.disk", values::size_or_off).flatten();
    let conflict = match disk_bytes {
        Some(_) if url.is_some() => {
            Some("Valkey keeps its windows in memory; leave out either this or state.valkey")
        }
        Some(_) if memory_bytes < MEMORY_WITH_DISK_MIN => Some("it needs a state.memory of 16MiB or more"),
        Some(bytes) if bytes < 4 * memory_bytes as u64 => Some("it must be at least four times state.memory"),
        _ => None,
    };
    conflict.into_iter().for_each(|conflict| sources.reject("state.disk", conflict));
    StateSettings {
        dir: sources.path("state.dir").unwrap_or("kdedup-state".into()),
        memory_bytes,
        disk_bytes,
        valkey: url.map(|url| ValkeySettings {
            url,
            password,
            ca,
            namespace,
            changes_rules,
            on_outage: on_outage.unwrap_or(OnOutage::Forward),
        }),
    }
}

fn warm(sources: &mut Sources) -> WarmSettings {
    let enabled = sources.get("warm.enabled", boolean).unwrap_or(true);
    WarmSettings {
        enabled,
        follow: sources.get("warm.follow", boolean).unwrap_or(enabled),
        lookback: sources.get("warm.lookback", values::duration).unwrap_or_default(),
    }
}

fn audit(sources: &mut Sources) -> Option<AuditSettings> {
    if sources.has("audit") {
        sources.require("audit", &["file"]);
    }
    let [identity, record, observed] = ["audit.identity", "audit.record", "audit.observed"]
        .map(|key| sources.get(key, boolean) == Some(true));
    Some(AuditSettings { file: sources.path("audit.file")?, identity, record, observed })
}

fn log(sources: &mut Sources) -> LogSettings {
    let level = |text: &str| {
        text.parse().map_err(|_| format!("{text:?} is not one of error, warn, info, debug, trace"))
    };
    LogSettings {
        format: sources
            .get("log.format", choice(LogFormat::VARIANTS, LogFormat::into))
            .unwrap_or(LogFormat::Text),
        level: sources.get("log.level", level).unwrap_or(Level::INFO),
    }
}
