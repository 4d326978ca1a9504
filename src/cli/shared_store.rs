//! How `run` and `check` come to the shared store.

use std::time::{Duration, Instant};

use anyhow::{Context, bail};
use kafka_protocol::messages::MetadataRequest;

use super::settings::Settings;
use crate::cluster::{self, ClusterError, Dialer};
use crate::store::valkey::{Applicant, Valkey, ValkeySettings};
use crate::store::{Clock, Store};

const CLUSTER_AWAITED_FOR: Duration = Duration::from_secs(30);
const RETRY_AFTER: Duration = Duration::from_millis(500);
const NEEDS_NAMESPACE: &str = "the Kafka cluster's id, which names its keys in the shared store, is not known. \
                               Set state.valkey_namespace, or give the proxy a login under [upstream]";
const HAS_NO_ID: &str = "the Kafka cluster has no id to name its keys in the shared store. Set \
                         state.valkey_namespace, alike on all replicas of this cluster";

pub async fn open(settings: &Settings, valkey: &ValkeySettings, clock: Clock) -> anyhow::Result<Store> {
    let namespace = match &valkey.namespace {
        Some(namespace) => namespace.clone(),
        None => cluster_id(&Dialer::new(settings.upstream.clone())?).await?,
    };
    let opening = Store::join(valkey, applicant(settings, namespace), clock);
    opening.await.context("cannot use the shared store")
}

/// Returns a warning, if there is cause for one.
pub async fn check(
    settings: &Settings,
    valkey: &ValkeySettings,
    cluster_id: Option<&str>,
    cluster_answered: bool,
) -> anyhow::Result<Option<String>> {
    let applicant = valkey.namespace.as_deref().or(cluster_id).map(|name| applicant(settings, name.into()));
    let is_named = applicant.is_some();
    let warning = Valkey::check(valkey, applicant).await.context("cannot use the shared store")?;
    if !is_named {
        bail!(if cluster_answered { HAS_NO_ID } else { NEEDS_NAMESPACE });
    }
    Ok(warning)
}

fn applicant(settings: &Settings, namespace: String) -> Applicant {
    let host = std::fs::read_to_string("/proc/sys/kernel/hostname").or_else(|_| std::env::var("HOSTNAME"));
    // Two replicas must never share a name, so an unknown host is like no other.
    let host = host.unwrap_or_else(|_| format!("{:08x}", fastrand::u32(..)));
    Applicant {
        namespace,
        name: format!("{}/{}", host.trim(), settings.listen.address()),
        rules: settings.rules.clone(),
        producer_idle: settings.limits.producer_idle,
    }
}

async fn cluster_id(dialer: &Dialer) -> anyhow::Result<String> {
    let no_topics = MetadataRequest::default().with_topics(Some(Vec::new()));
    let deadline = Instant::now() + CLUSTER_AWAITED_FOR;
    loop {
        match async { dialer.bootstrap().await?.call(2..=13, &no_topics).await }.await {
            Ok(metadata) => return cluster::cluster_id(&metadata).map(str::to_owned).context(HAS_NO_ID),
            Err(error)
                if Instant::now() >= deadline
                    || matches!(error, ClusterError::Login { .. } | ClusterError::WantsLogin { .. }) =>
            {
                return Err(error).context(NEEDS_NAMESPACE);
            }
            Err(error) => tracing::debug!("cannot ask for the cluster's id: {error}"),
        }
        tokio::time::sleep(RETRY_AFTER).await;
    }
}
