//! Gives freed memory back to the system. After a burst, glibc would keep it for good.

use std::sync::Arc;
use std::time::Duration;

use super::budget::Budget;

const LOOK_EVERY: Duration = Duration::from_secs(2);
/// Trimming locks the allocator, so it waits until there may be this much to gain.
const WORTH_TRIMMING_BYTES: usize = 16 << 20;

/// Trims whenever the process has grown by more than its buffers explain.
pub async fn keep_trimming(budget: Arc<Budget>) {
    glibc::fix_thresholds();
    let unexplained = || Some(resident_bytes()?.saturating_sub(budget.used()));
    let Some(mut usual) = unexplained() else { return };
    loop {
        tokio::time::sleep(LOOK_EVERY).await;
        let now = unexplained().unwrap_or(usual);
        usual = if now > usual + WORTH_TRIMMING_BYTES {
            let _ = tokio::task::spawn_blocking(glibc::trim).await;
            unexplained().unwrap_or(now)
        } else {
            usual.min(now)
        };
    }
}

fn resident_bytes() -> Option<usize> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let kib = status.lines().find_map(|line| line.strip_prefix("RssAnon:"))?.split_whitespace().next()?;
    Some(kib.parse::<usize>().ok()? << 10)
}

#[cfg(all(target_os = "linux", target_env = "gnu"))]
#[expect(unsafe_code, reason = "only the C library can do this")]
mod glibc {
    use std::ffi::c_int;

    const M_TRIM_THRESHOLD: c_int = -1;
    const M_MMAP_THRESHOLD: c_int = -3;

    // SAFETY: these are glibc's signatures. Neither takes a pointer, and both lock the allocator.
    unsafe extern "C" {
        safe fn mallopt(parameter: c_int, value: c_int) -> c_int;
        safe fn malloc_trim(pad: usize) -> c_int;
    }

    /// Left alone, they grow until each thread keeps 64 MiB that no trimming returns. These still let
    /// the usual requests of up to a megabyte reuse memory without a system call.
    pub fn fix_thresholds() {
        mallopt(M_MMAP_THRESHOLD, 4 << 20);
        mallopt(M_TRIM_THRESHOLD, 8 << 20);
    }

    pub fn trim() {
        malloc_trim(0);
    }
}

#[cfg(not(all(target_os = "linux", target_env = "gnu")))]
mod glibc {
    pub fn fix_thresholds() {}

    pub fn trim() {}
}
