//! `kdedup run`: puts the parts together, and takes them apart again on a signal.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail};
use tokio::signal::unix::{SignalKind, signal};
use tracing::{info, warn};

use super::reload::{Reloader, announce, open_audit};
use super::settings::{Flags, Settings};
use super::{compaction, logging, shared_store};
use crate::admin::Admin;
use crate::cluster::log::Warmer;
use crate::cluster::{Api, Dialer};
use crate::proxy::exchange::{ExchangeLimits, Shared};
use crate::proxy::{Proxy, upkeep};
use crate::report::Report;
use crate::store::{Clock, Store, StoreSettings};

const AUDIT_FLUSH_MAX: Duration = Duration::from_secs(5);

const EXAMPLES: &str = "\
Examples:
  kdedup run --upstream localhost:9092 --topic orders --action observe
  kdedup run --upstream localhost:9092 --topic 'payments.*' --identity header:event-id --window 24h
  kdedup run --upstream localhost:9092 --topic prices --identity value --match latest
  kdedup run --upstream localhost:9092 --topic orders --identity field:/event_id --schema-registry http://localhost:8081
  kdedup run --upstream kafka:9092 --listen 0.0.0.0:19092 --advertise kdedup.example.com --topic orders
  kdedup run --config kdedup.toml

SIGHUP or --watch reloads rules, certificates and the registry's login, and reopens the audit file. SIGTERM lets requests in flight finish.";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Arguments {
    #[command(flatten)]
    flags: Flags,
}

pub fn main(arguments: &Arguments) -> anyhow::Result<()> {
    let settings = Settings::load(&arguments.flags)?;
    logging::start(&settings.log);
    let mut builder = tokio::runtime::Builder::new_multi_thread();
    if let Some(threads) = settings.threads {
        builder.worker_threads(threads);
    }
    let runtime = builder.enable_all().build().context("cannot start threads")?;
    let outcome = runtime.block_on(serve(&arguments.flags, settings));
    // A name look-up that hangs must not keep the process.
    runtime.shutdown_background();
    outcome
}

async fn serve(flags: &Flags, settings: Settings) -> anyhow::Result<()> {
    // These come first: until it has a handler, each of them ends the process.
    let mut hangup = signal(SignalKind::hangup())?;
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    // With a handler, a file size limit is an error to the write rather than the end of the process.
    let _file_too_large = signal(SignalKind::from_raw(rustix::process::Signal::XFSZ.as_raw()))?;

    let report = Arc::new(Report::new());
    report.set_audit(open_audit(settings.audit.as_ref(), &report)?);
    let clock = Clock::start();
    let store = open_store(&settings, clock.clone(), report.clone()).await?;

    let served = async {
        let dialer = Arc::new(Dialer::new(settings.upstream.clone())?);
        let warmer = Warmer::new(dialer.clone(), store.clone(), report.clone(), &settings.warm);
        let registry = warmer.registry();
        registry.use_api(settings.registry.as_ref().map(Api::new).transpose()?);
        let admin =
            Admin::start(&settings.admin, &settings.rules, store.clone(), report.clone(), warmer.clone())
                .await?;
        let limits = ExchangeLimits { decompressed_bytes: settings.limits.decompressed_bytes };
        let shared = Arc::new(
            Shared::new(store.clone(), report.clone(), limits).sharing(warmer.topics(), registry.clone()),
        );
        let _warming = warmer.start().await;
        tokio::spawn(upkeep::run(shared.clone(), warmer));
        let proxy =
            Proxy::start(settings.listen.clone(), settings.limits.clone(), dialer.clone(), shared).await?;
        let proxy = Arc::new(proxy);
        admin.set_listening(Some(proxy.clone()));
        info!(version = env!("CARGO_PKG_VERSION"), "clients can connect to {}", settings.listen.address());
        announce(&settings);
        let (rules, rules_in_force) = tokio::sync::watch::channel(settings.rules.clone());
        tokio::spawn(compaction::watch(dialer, report.clone(), rules_in_force));

        let (started, audit) = (&settings, settings.audit.clone());
        let mut reloader = Reloader {
            flags,
            started,
            audit,
            proxy: &proxy,
            store: &store,
            registry: &registry,
            admin: &admin,
            report: &report,
            rules,
            watched: settings.watched.clone(),
            failed_at: None,
        };
        loop {
            tokio::select! {
                _ = hangup.recv() => reloader.reload().await,
                () = reloader.is_due() => reloader.reload().await,
                _ = terminate.recv() => break,
                _ = interrupt.recv() => break,
                cause = store.failed() => bail!(cause),
            }
        }
        info!("stopping once the requests in flight are answered");
        admin.set_listening(None);
        proxy.drain().await;
        anyhow::Ok(())
    };
    let outcome = served.await;
    // Also after a failed start: only a clean stop keeps producers' ledgers trusted across a reboot.
    let closed = store.close().await.context("cannot save the state");
    if report.set_audit(None).is_some_and(|audit| !audit.flush(AUDIT_FLUSH_MAX)) {
        warn!("the audit file is too slow; its last lines are lost");
    }
    outcome.and(closed).inspect(|()| info!("stopped"))
}

async fn open_store(settings: &Settings, clock: Clock, report: Arc<Report>) -> anyhow::Result<Store> {
    if let Some(valkey) = &settings.state.valkey {
        return shared_store::open(settings, valkey, clock).await;
    }
    let store = StoreSettings {
        dir: settings.state.dir.clone(),
        memory: settings.state.memory_bytes,
        disk: settings.state.disk_bytes,
        ledgers: settings.limits.ledgers,
        producer_idle: settings.limits.producer_idle,
    };
    Ok(Store::open(&store, settings.rules.clone(), clock, report).await?)
}
