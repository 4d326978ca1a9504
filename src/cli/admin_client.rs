//! Calls a running proxy's admin routes.

use std::time::Duration;

use anyhow::{Context, bail};
use serde::de::DeserializeOwned;

use super::settings::{AdminFlags, ConfigFlag, SettingsError, network};
use crate::admin::AdminSettings;
use crate::cluster::Address;

const PATIENCE: Duration = Duration::from_secs(60);
const ANSWER_BYTES_MAX: u64 = 256 << 20;

/// How to find the proxy.
#[derive(clap::Args)]
pub struct Target {
    #[command(flatten)]
    config: ConfigFlag,
    #[command(flatten)]
    admin: AdminFlags,
}

impl Target {
    /// Gets `path`, or posts `change` to it.
    pub fn call<T: DeserializeOwned>(&self, path: &str, change: Option<String>) -> anyhow::Result<T> {
        let AdminSettings { address, token } = self.settings(change.is_some())?;
        let url = format!("http://{address}{path}");
        // The token must reach no web proxy and follow no redirect.
        let config = ureq::Agent::config_builder().proxy(None).max_redirects(0).http_status_as_error(false);
        let agent = config.timeout_global(Some(PATIENCE)).build().new_agent();
        let sent = match (change, token) {
            (None, _) => agent.get(url).call(),
            (Some(body), token) => {
                let request = agent.post(url).content_type("application/json");
                token
                    .iter()
                    .fold(request, |request, token| request.header("authorization", token.header_value()))
                    .send(body)
            }
        };
        let unanswered = || {
            format!("no answer from kdedup at {address} (is it running, and is that its --admin address?)")
        };
        let mut response = sent.with_context(unanswered)?;
        let body = response
            .body_mut()
            .with_config()
            .limit(ANSWER_BYTES_MAX)
            .read_to_string()
            .with_context(unanswered)?;
        if !response.status().is_success() {
            let reason: String = body.lines().next().unwrap_or_default().chars().take(500).collect();
            bail!("{address} answered {}: {reason}", response.status());
        }
        serde_json::from_str(&body)
            .with_context(|| format!("{address} is not the admin address of this version of kdedup"))
    }

    /// Reads only what it needs, as the caller may have no right to the proxy's secrets.
    fn settings(&self, needs_token: bool) -> Result<AdminSettings, SettingsError> {
        let mut sources = self.config.sources()?;
        self.admin.apply(&mut sources);
        let mut address = network::admin_address(&mut sources);
        if address.is_wildcard() {
            address =
                Address::new(if address.host.contains(':') { "::1" } else { "127.0.0.1" }, address.port);
        }
        let token = needs_token.then(|| network::admin_token(&mut sources)).flatten();
        sources.finish(Some(AdminSettings { address, token }))
    }
}
