//! Logs, on standard error.

use std::io::{self, IsTerminal};

use strum::{IntoStaticStr, VariantArray};
use tracing::Level;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LogSettings {
    pub format: LogFormat,
    pub level: Level,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, IntoStaticStr, VariantArray)]
#[strum(serialize_all = "snake_case", const_into_str)]
pub enum LogFormat {
    Text,
    Json,
}

pub fn start(settings: &LogSettings) {
    // Reporting a closed standard error on standard error would panic.
    let logs = tracing_subscriber::fmt()
        .log_internal_errors(false)
        .with_writer(io::stderr)
        .with_max_level(settings.level)
        .with_target(false);
    match settings.format {
        LogFormat::Text => {
            logs.with_ansi(io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none()).init()
        }
        LogFormat::Json => logs.json().flatten_event(true).with_span_list(false).init(),
    }
}
