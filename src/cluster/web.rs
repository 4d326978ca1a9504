//! The HTTP client for the schema registry and the token endpoint.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use ureq::tls::{Certificate, RootCerts, TlsConfig};

use super::tls::{self, TlsError};

const CONNECT_PATIENCE: Duration = Duration::from_secs(3);

/// `ca` replaces the system's roots. A login must reach no web proxy and follow no redirect.
pub fn agent(uses_tls: bool, ca: Option<&Path>) -> Result<ureq::Agent, TlsError> {
    let roots = if uses_tls { tls::root_certificates(ca)? } else { Vec::new() };
    let roots = roots.iter().map(|root| Certificate::from_der(root).to_owned()).collect();
    let tls = TlsConfig::builder()
        .root_certs(RootCerts::Specific(Arc::new(roots)))
        .unversioned_rustls_crypto_provider(tls::provider());
    let config = ureq::Agent::config_builder()
        .proxy(None)
        .max_redirects(0)
        .http_status_as_error(false)
        .timeout_connect(Some(CONNECT_PATIENCE))
        .tls_config(tls.build());
    Ok(config.build().new_agent())
}
