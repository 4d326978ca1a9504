//! A reload: rules, certificates, the schema registry, the audit file and the admin token change at once or not at all.

use std::time::{Duration, Instant};

use anyhow::Context;
use tokio::sync::watch;
use tracing::{error, info, warn};

use super::output::{duration, printable};
use super::settings::{Files, Flags, Settings};
use crate::admin::Admin;
use crate::cluster::{Api, SchemaRegistry};
use crate::proxy::Proxy;
use crate::report::{Audit, AuditSettings, Report};
use crate::rules::Rules;
use crate::store::Store;

const LOOK_EVERY: Duration = Duration::from_secs(1);
const RETRY_AFTER: Duration = Duration::from_secs(30);

pub struct Reloader<'a> {
    pub flags: &'a Flags,
    /// What the process started with, and so what it keeps of the settings that need a restart.
    pub started: &'a Settings,
    pub audit: Option<AuditSettings>,
    pub proxy: &'a Proxy,
    pub store: &'a Store,
    pub registry: &'a SchemaRegistry,
    pub admin: &'a Admin,
    pub report: &'a Report,
    /// For the warning about compacted topics.
    pub rules: watch::Sender<Rules>,
    pub watched: Option<Files>,
    pub failed_at: Option<Instant>,
}

impl Reloader<'_> {
    /// Resolves when a watched file has changed, and has then stood still: a certificate and its key come in turn.
    pub async fn is_due(&mut self) {
        let Some(files) = &mut self.watched else { return std::future::pending().await };
        let mut has_changed = false;
        loop {
            tokio::time::sleep(LOOK_EVERY).await;
            match files.have_changed() {
                true => has_changed = true,
                // The new settings may name a file that has yet to come.
                false if has_changed || self.failed_at.is_some_and(|at| at.elapsed() >= RETRY_AFTER) => {
                    return;
                }
                false => {}
            }
        }
    }

    pub async fn reload(&mut self) {
        let failure = self.apply().await.err().map(|error| format!("{error:#}"));
        if let Some(cause) = &failure {
            error!(
                "the reload failed, and the old settings stay in force: {}",
                printable(&cause.replace('\n', "; "))
            );
            // Log rotation sends this signal too, whatever state the settings file is in.
            match open_audit(self.audit.as_ref(), self.report) {
                Ok(audit) => drop(self.report.set_audit(audit)),
                Err(error) => error!("{}", printable(&format!("{error:#}"))),
            }
        }
        self.failed_at = failure.is_some().then(Instant::now);
        self.admin.count_reload(failure);
    }

    async fn apply(&mut self) -> anyhow::Result<()> {
        let new = Settings::load(self.flags)?;
        let certificates = self.proxy.load_certificates(&new.listen, &new.upstream)?;
        let audit = open_audit(new.audit.as_ref(), self.report)?;
        let registry = new.registry.as_ref().map(Api::new).transpose()?;
        // Nothing has changed so far, and nothing below can fail.
        self.store.set_rules(new.rules.clone()).await;
        self.registry.use_api(registry);
        self.proxy.use_certificates(certificates);
        self.report.set_audit(audit);
        self.audit = new.audit.clone();
        self.admin.reconfigure(&new.admin, &new.rules);

        self.watched.clone_from(&new.watched);

        announce(&new);
        self.rules.send_replace(new.rules.clone());
        for name in need_restart(self.started, &new) {
            warn!("the change to {name} takes effect at the next restart");
        }
        info!("reloaded");
        Ok(())
    }
}

pub fn open_audit(settings: Option<&AuditSettings>, report: &Report) -> anyhow::Result<Option<Audit>> {
    let Some(settings) = settings else { return Ok(None) };
    let audit = Audit::open(settings, &report.audit_lines);
    audit.map(Some).with_context(|| format!("cannot open the audit file {}", settings.file.display()))
}

/// Logs the rules that are now in force.
pub fn announce(settings: &Settings) {
    for (index, rule) in settings.rules.iter().enumerate() {
        info!(
            "rule {}: {} duplicates in {}, by {} within {}, match {}",
            index + 1,
            rule.action.into_str(),
            rule.topics.iter().map(ToString::to_string).collect::<Vec<_>>().join(", "),
            printable(&rule.identity.to_string()),
            duration(rule.window),
            rule.matching.into_str(),
        );
    }
    settings.warnings.iter().for_each(|warning| warn!("{warning}"));
}

fn need_restart(old: &Settings, new: &Settings) -> impl Iterator<Item = &'static str> {
    let changes = [
        ("[listen]", !old.listen.has_same_addresses(&new.listen)),
        ("upstream.bootstrap", old.upstream.bootstrap != new.upstream.bootstrap),
        ("upstream.tls", old.upstream.tls.is_some() != new.upstream.tls.is_some()),
        ("upstream.sasl", old.upstream.sasl != new.upstream.sasl),
        ("[state]", old.state != new.state),
        ("[warm]", old.warm != new.warm),
        ("admin.address", old.admin.address != new.admin.address),
        ("[limits]", (&old.limits, old.threads) != (&new.limits, new.threads)),
        ("[log]", old.log != new.log),
    ];
    changes.into_iter().filter(|(_, is_changed)| *is_changed).map(|(name, _)| name)
}
