//! Reading and writing the catalog's file.

use std::io;

use super::directory::{CATALOG, Directory};
use crate::store::format::directory::{Boot, Catalog};
use crate::store::format::frames::{self, Damage};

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
