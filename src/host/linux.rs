//! Linux: `/proc`, inotify limits and flushing.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::WatchAllowance;
use super::process::Facts;
use super::socket::ShortPath;

/// inotify needs a watch per directory, and reports events in the order in which they happened.
pub const WATCHES_EACH_DIRECTORY: bool = true;

pub fn boot_id() -> String {
    fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default().trim().to_owned()
}

/// The fields of a `stat` file from the third on. The second is a name that may hold anything.
fn stat_fields(path: impl AsRef<Path>) -> Option<Vec<String>> {
    let stat = fs::read(path).ok()?;
    let (_, rest) = stat.split_at(memchr::memrchr(b')', &stat)? + 1);
    Some(String::from_utf8_lossy(rest).split_whitespace().map(str::to_owned).collect())
}

pub fn facts(pid: u32) -> Option<Facts> {
    let fields = stat_fields(format!("/proc/{pid}/stat"))?;
    if matches!(fields.first()?.as_str(), "Z" | "X") {
        return None;
    }
    Some(Facts {
        parent: fields.get(1)?.parse().ok()?,
        session: fields.get(3)?.parse().ok()?,
        // Ticks since boot, which a change of the clock does not move.
        start: fields.get(19)?.parse().ok()?,
    })
}

/// When process 1 started: the boot, or the start of this container.
pub fn first_process_time() -> Option<jiff::Timestamp> {
    let uptime: f64 = fs::read_to_string("/proc/uptime").ok()?.split(' ').next()?.parse().ok()?;
    let started = facts(1)?.start as f64 / rustix::param::clock_ticks_per_second() as f64;
    jiff::Timestamp::now().checked_sub(jiff::SignedDuration::from_secs_f64(uptime - started)).ok()
}

pub fn arguments(pid: u32) -> Vec<OsString> {
    let line = fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default();
    line.split(|byte| *byte == 0).map(|word| OsStr::from_bytes(word).to_owned()).collect()
}

fn threads(pid: u32) -> impl Iterator<Item = PathBuf> {
    fs::read_dir(format!("/proc/{pid}/task"))
        .into_iter()
        .flatten()
        .flatten()
        .map(|task| task.path())
}

pub fn children(pid: u32) -> Vec<u32> {
    let lists = threads(pid).filter_map(|thread| fs::read_to_string(thread.join("children")).ok());
    lists
        .flat_map(|list| list.split_whitespace().flat_map(str::parse).collect::<Vec<_>>())
        .collect()
}

pub fn is_asleep(pid: u32) -> bool {
    threads(pid)
        .filter_map(|thread| stat_fields(thread.join("stat")))
        .all(|fields| !matches!(fields.first().map(String::as_str), Some("R" | "D")))
}

/// How many processes the kernel has killed for lack of memory since boot.
pub fn oom_kills() -> u64 {
    let counters = fs::read_to_string("/proc/vmstat").unwrap_or_default();
    counters.lines().find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok()).unwrap_or(0)
}

pub fn watch_allowance() -> WatchAllowance {
    let limit = |kind: &str| {
        [
            format!("/proc/sys/fs/inotify/max_user_{kind}"),
            format!("/proc/sys/user/max_inotify_{kind}"),
        ]
        .iter()
        .filter_map(|path| fs::read_to_string(path).ok()?.trim().parse().ok())
        .min()
        .unwrap_or(0)
    };
    WatchAllowance { watchers: limit("instances"), directories: limit("watches") }
}

/// Starts writing without waiting, so that the flushes that follow share one journal commit.
pub fn start_flush(file: &File) {
    // SAFETY: the descriptor is open, and the call takes no pointers.
    unsafe { libc::sync_file_range(file.as_raw_fd(), 0, 0, libc::SYNC_FILE_RANGE_WRITE) };
}

pub fn finish_flushes(_any_of_them: &File) -> io::Result<()> {
    Ok(())
}

pub fn flush_file_system(file: &File) -> io::Result<()> {
    Ok(rustix::fs::syncfs(file)?)
}

/// A name for `directory` that fits a socket address however deep the directory is.
pub fn short_path(directory: &Path) -> io::Result<ShortPath> {
    let handle = File::open(directory)?;
    Ok(ShortPath {
        path: format!("/proc/self/fd/{}", handle.as_raw_fd()).into(),
        _kept: Box::new(handle),
    })
}

pub fn lower_priority() {
    const THIS_PROCESS: (libc::c_int, libc::c_int) = (1, 0);
    const LOWEST_BEST_EFFORT: libc::c_int = (2 << 13) | 7;
    let _ = rustix::process::nice(19);
    // SAFETY: the call takes no pointers.
    unsafe {
        libc::syscall(libc::SYS_ioprio_set, THIS_PROCESS.0, THIS_PROCESS.1, LOWEST_BEST_EFFORT)
    };
}

/// Hands freed memory back, so that one large checkpoint does not stay resident.
pub fn release_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: the call has no preconditions.
    unsafe {
        libc::malloc_trim(0);
    }
}

/// glibc otherwise gives each thread a heap of its own, whose end it never hands back.
pub fn share_one_heap() {
    #[cfg(target_env = "gnu")]
    // SAFETY: the call has no preconditions.
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 1);
    }
}
