//! What changes seldom and must survive a power cut: one small file, replaced whole.

use std::collections::BTreeMap;
use std::io;

use serde::{Deserialize, Serialize};

use super::directory::{CATALOG, Directory};
use crate::dedup::{Forgotten, RuleHistory, Time};
use crate::store::Broker;
use crate::store::memory::frames::{self, Damage};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Catalog {
    pub seed: u64,
    pub cluster_id: Option<String>,
    pub brokers: Vec<Broker>,
    pub history: RuleHistory,
    pub forgotten: BTreeMap<String, Forgotten>,
    pub run: Run,
}

/// The latest process to use the directory.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Run {
    /// `None` where the system does not tell, so that every unclean stop is taken for a reboot.
    pub boot: Option<Boot>,
    pub started_at: Time,
    /// After a clean stop, the last journal file's number and length.
    pub stopped: Option<(u64, u64)>,
}

/// Unsynced writes survive a killed process, but not the end of the boot that they were made in.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Boot {
    pub id: String,
    pub uptime_ms: u64,
}

impl Catalog {
    pub fn parse(file: &[u8]) -> Result<Self, Damage> {
        frames::read(file).next().unwrap_or(Err(Damage::Torn(file.len()))).map(|(catalog, _)| catalog)
    }

    pub fn save(&self, directory: &Directory) -> io::Result<()> {
        let mut file = frames::header();
        frames::append(&mut file, self, &[]);
        directory.replace(CATALOG, &file)
    }
}

impl Boot {
    #[cfg(target_os = "linux")]
    pub fn current() -> Option<Self> {
        let id = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?.trim().to_owned();
        let uptime = rustix::time::clock_gettime(rustix::time::ClockId::Boottime);
        Some(Self { id, uptime_ms: uptime.tv_sec as u64 * 1000 + uptime.tv_nsec as u64 / 1_000_000 })
    }

    #[cfg(not(target_os = "linux"))]
    pub fn current() -> Option<Self> {
        None
    }
}
