//! The operating system. No other module makes a call that only Linux or only macOS has.

pub mod files;
#[cfg(target_os = "linux")]
mod linux;
pub mod lock;
pub mod parallel;
#[cfg(any(test, not(target_os = "linux")))]
mod portable;
pub mod process;
pub mod socket;
pub mod terminal;

use std::path::Path;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

#[cfg(target_os = "linux")]
use linux as os;
pub use os::{
    WATCHES_EACH_DIRECTORY, first_process_time, lower_priority, oom_kills, release_memory,
    share_one_heap, watch_allowance,
};
#[cfg(not(target_os = "linux"))]
use portable as os;

/// How many file watchers and watched directories the system allows this user.
#[derive(Clone, Copy, Debug)]
pub struct WatchAllowance {
    pub watchers: usize,
    pub directories: usize,
}

/// Differs after every reboot.
pub fn boot_id() -> &'static str {
    static ID: LazyLock<String> =
        LazyLock::new(|| crate::fault::setting("BOOT_ID").unwrap_or_else(os::boot_id));
    &ID
}

pub fn boot_time() -> jiff::Timestamp {
    jiff::Timestamp::from_second(sysinfo::System::boot_time().unwrap_or(0) as i64)
        .unwrap_or_default()
}

pub fn host_name() -> String {
    sysinfo::System::host_name().unwrap_or_else(|_| "localhost".to_owned())
}

pub fn available_memory() -> u64 {
    let memory = sysinfo::RefreshKind::nothing()
        .with_memory(sysinfo::MemoryRefreshKind::nothing().with_ram());
    sysinfo::System::new_with_specifics(memory).map_or(u64::MAX, |system| system.available_memory())
}

pub struct DiskSpace {
    pub free: u64,
    pub total: u64,
}

/// The space on the disk that holds `path`, or would hold it.
pub fn disk_space(path: &Path) -> DiskSpace {
    let disk = path.ancestors().find_map(|path| rustix::fs::statvfs(path).ok());
    // Some network and FUSE file systems report no size at all.
    disk.filter(|disk| disk.f_blocks > 0).map_or(
        DiskSpace { free: u64::MAX, total: u64::MAX },
        |disk| DiskSpace {
            free: disk.f_bavail * disk.f_frsize,
            total: disk.f_blocks * disk.f_frsize,
        },
    )
}

/// Polls for something that the system gives no event for. Returns whether it came true in time.
pub fn wait_until(patience: Duration, mut condition: impl FnMut() -> bool) -> bool {
    let start = Instant::now();
    loop {
        if condition() {
            return true;
        }
        if start.elapsed() >= patience {
            return false;
        }
        let pause = start.elapsed() / 8;
        std::thread::sleep(pause.clamp(Duration::from_micros(500), Duration::from_millis(50)));
    }
}
