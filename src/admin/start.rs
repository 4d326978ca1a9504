//! Opens the admin listener.

use std::io;
use std::sync::Arc;

use arc_swap::{ArcSwap, ArcSwapOption};
use parking_lot::Mutex;
use tokio::net::TcpListener;
use tokio::time::Instant;
use tracing::info;

use super::{Admin, AdminSettings, accept, routes};
use crate::cluster::Address;
use crate::cluster::log::Warmer;
use crate::report::Report;
use crate::rules::Rules;
use crate::store::Store;

#[derive(Debug, thiserror::Error)]
#[error("cannot listen on the admin address {address}: {cause}; choose another with --admin")]
pub struct BindError {
    address: Address,
    cause: io::Error,
}

impl Admin {
    /// Serves until the runtime ends.
    pub async fn start(
        settings: &AdminSettings,
        rules: &Rules,
        store: Store,
        report: Arc<Report>,
        warmer: Arc<Warmer>,
    ) -> Result<Arc<Self>, BindError> {
        let address = &settings.address;
        let failed = |cause| BindError { address: address.clone(), cause };
        let listener = TcpListener::bind((address.host.as_str(), address.port)).await.map_err(failed)?;
        let bound = listener.local_addr().map_err(failed)?;
        let admin = Arc::new(Self {
            settings: ArcSwap::from_pointee(settings.clone()),
            is_loopback: bound.ip().is_loopback(),
            rules: ArcSwap::from_pointee(rules.clone()),
            store,
            report,
            warmer,
            history: Mutex::default(),
            reloads: Mutex::default(),
            started: Instant::now(),
            proxy: ArcSwapOption::empty(),
        });
        tokio::spawn(accept::serve(listener, routes::router(admin.clone())));
        tokio::spawn(admin.clone().keep_history());
        tokio::spawn(admin.clone().follow_evictions());
        info!("the status page is at http://{bound}/");
        Ok(admin)
    }
}
