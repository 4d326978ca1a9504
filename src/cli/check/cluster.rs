//! Reaches each broker, and works out where clients would find it.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use kafka_protocol::messages::MetadataRequest;
use kafka_protocol::messages::metadata_response::{MetadataResponseBroker, MetadataResponseTopic};
use serde::Serialize;

use super::{Findings, records, topics};
use crate::cli::output::table;
use crate::cli::settings::Settings;
use crate::cluster::log::{At, Log, LogError, NEEDS_THE_LOG};
use crate::cluster::{Address, Api, ClusterError, Dialer, SchemaRegistry, cluster_id};
use crate::rules::{Pattern, Rules};

const PATIENCE: Duration = Duration::from_secs(5);

#[derive(Serialize)]
pub struct Broker {
    id: i32,
    address: String,
    reachable: bool,
    /// The proxy's port for it.
    port: Option<u16>,
    /// What clients are told in place of its address.
    advertised: Option<String>,
    #[serde(skip)]
    warnings: Vec<String>,
    #[serde(skip)]
    errors: Vec<String>,
}

pub async fn check(settings: &Settings, findings: &mut Findings) {
    let api = settings.registry.as_ref().and_then(|registry| Api::new(registry).ok());
    findings.errors.extend(api.as_ref().and_then(|api| api.check().err()).map(|error| error.to_string()));
    let outcome = match Dialer::new(settings.upstream.clone()) {
        Ok(dialer) => check_with(&Arc::new(dialer), &SchemaRegistry::new(api), settings, findings).await,
        Err(error) => return findings.errors.push(error.to_string()),
    };
    match outcome {
        Ok(()) => {}
        // Clients bring their own logins, so the proxy works without one.
        Err(error @ ClusterError::WantsLogin { .. }) => {
            findings.warnings.push(format!("brokers and topics were not checked: {error}"));
        }
        Err(error) => findings.errors.push(error.to_string()),
    }
}

async fn check_with(
    dialer: &Arc<Dialer>,
    registry: &SchemaRegistry,
    settings: &Settings,
    findings: &mut Findings,
) -> Result<(), ClusterError> {
    let mut client = dialer.bootstrap().await?;
    let all_topics = MetadataRequest::default().with_topics(None).with_allow_auto_topic_creation(false);
    let metadata = client.call(4..=12, &all_topics).await.inspect_err(|error| {
        let is_locked_out = matches!(error, ClusterError::WantsLogin { .. });
        if is_locked_out && client.predates_topic_ids() && settings.rules.iter().any(|rule| rule.enforces()) {
            findings.errors.push(format!("{NEEDS_THE_LOG}: {error}"));
        }
    })?;
    findings.cluster_answered = true;
    findings.cluster_id = cluster_id(&metadata).map(str::to_owned);

    findings.brokers = join_all(metadata.brokers.iter().map(|broker| reach(broker, dialer, settings))).await;
    findings.brokers.sort_by_key(|broker| broker.id);
    for broker in &mut findings.brokers {
        findings.warnings.append(&mut broker.warnings);
        findings.errors.append(&mut broker.errors);
    }
    let log = Arc::new(Log::new(dialer.clone(), PATIENCE));
    let is_listed = |topic: &&MetadataResponseTopic| topic.error_code == 0;
    if client.predates_topic_ids()
        || metadata.topics.iter().filter(is_listed).any(|topic| topic.topic_id.is_nil())
    {
        check_offsets(&log, &metadata.topics, &settings.rules, findings).await;
    }
    topics::check(&mut client, &metadata.topics, &settings.rules, findings).await?;
    records::check(&log, registry, &settings.rules, findings).await;
    Ok(())
}

/// Without topic ids, only its offsets show that a topic was deleted and created again.
async fn check_offsets(
    log: &Log,
    existing: &[MetadataResponseTopic],
    rules: &Rules,
    findings: &mut Findings,
) {
    let without_id = existing.iter().filter(|topic| topic.topic_id.is_nil());
    let listed = without_id.filter_map(|topic| Some(topic.name.as_ref()?.as_str()));
    // A listing leaves out what the proxy may not describe.
    let named = rules.iter().flat_map(|rule| &rule.topics).filter_map(Pattern::literal);
    let is_enforced = |name: &&str| rules.find(name).is_some_and(|rule| rule.enforces());
    for name in BTreeSet::from_iter(listed.chain(named).filter(is_enforced)) {
        match async { log.offsets(&*log.topic(name).await?, At::LeaderEnd).await }.await {
            Ok(_) | Err(LogError::Missing(_)) => {}
            Err(error) => return findings.errors.push(format!("{NEEDS_THE_LOG}: {error}")),
        }
    }
}

async fn reach(broker: &MetadataResponseBroker, dialer: &Dialer, settings: &Settings) -> Broker {
    let (id, listen) = (broker.node_id.0, &settings.listen);
    let address = Address::new(broker.host.as_str(), u16::try_from(broker.port).unwrap_or(0));
    let (mut warnings, mut errors) = (Vec::new(), Vec::new());
    let reachable =
        dialer.connect(&address).await.map_err(|error| errors.push(format!("broker {id}: {error}"))).is_ok();
    let port = listen.port(id).map_err(|error| errors.push(error.to_string())).ok();
    let advertised = listen.advertised(id).ok();
    if port == Some(settings.admin.address.port) {
        errors.push(format!("broker {id} would be served on the admin port; move --admin or --listen"));
    }
    if let (Some(tls), Some(Address { host, .. })) = (listen.tls(), &advertised)
        && !tls.covers(host)
    {
        warnings.push(format!(
            "clients reach broker {id} as {host}, which the proxy's certificate does not name"
        ));
    }
    let advertised = advertised.map(|address| address.to_string());
    Broker { id, address: address.to_string(), reachable, port, advertised, warnings, errors }
}

pub fn text(brokers: &[Broker]) -> String {
    let rows = brokers.iter().map(|broker| {
        [
            broker.id.to_string(),
            broker.address.clone(),
            if broker.reachable { "yes" } else { "NO" }.to_owned(),
            broker.port.map_or("none".to_owned(), |port| port.to_string()),
            broker.advertised.clone().unwrap_or_default(),
        ]
    });
    table(["BROKER", "ADDRESS", "REACHED", "PROXY PORT", "CLIENTS ARE TOLD"], rows)
}
