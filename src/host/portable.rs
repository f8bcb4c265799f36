//! macOS, through portable calls. Tests compile and run this file on Linux too.

use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use sysinfo::{Pid, ProcessRefreshKind, ProcessStatus, ProcessesToUpdate, UpdateKind};

use super::WatchAllowance;
use super::process::{Facts, inspect};
use super::socket::ShortPath;

/// FSEvents watches a whole tree at once, and promises no order between directories.
pub const WATCHES_EACH_DIRECTORY: bool = false;

#[cfg(target_os = "macos")]
pub fn boot_id() -> String {
    let mut id = [0u8; 64];
    let mut length = id.len();
    let (name, out) = (c"kern.bootsessionuuid".as_ptr(), id.as_mut_ptr().cast());
    // SAFETY: `length` is the size of the buffer that `out` points to.
    unsafe { libc::sysctlbyname(name, out, &mut length, std::ptr::null_mut(), 0) };
    String::from_utf8_lossy(&id).trim_end_matches('\0').to_owned()
}

#[cfg(not(target_os = "macos"))]
pub fn boot_id() -> String {
    super::boot_time().to_string()
}

fn with_process<T>(pid: u32, read: impl FnOnce(&sysinfo::Process) -> T) -> Option<T> {
    let pid = Pid::from_u32(pid);
    let wanted = ProcessRefreshKind::nothing().with_cmd(UpdateKind::Always);
    let system = inspect(ProcessesToUpdate::Some(&[pid]), wanted);
    system.process(pid).filter(|process| process.status() != ProcessStatus::Zombie).map(read)
}

pub fn facts(pid: u32) -> Option<Facts> {
    with_process(pid, |process| Facts {
        parent: process.parent().map_or(0, Pid::as_u32),
        session: process.session_id().map_or(0, Pid::as_u32),
        start: process.start_time(),
    })
}

pub fn first_process_time() -> Option<jiff::Timestamp> {
    Some(super::boot_time())
}

pub fn arguments(pid: u32) -> Vec<OsString> {
    with_process(pid, |process| process.cmd().to_vec()).unwrap_or_default()
}

pub fn children(pid: u32) -> Vec<u32> {
    let system = inspect(ProcessesToUpdate::All, ProcessRefreshKind::nothing());
    let processes = system.processes().values();
    let children = processes.filter(|process| process.parent() == Some(Pid::from_u32(pid)));
    children.map(|process| process.pid().as_u32()).collect()
}

pub fn is_asleep(pid: u32) -> bool {
    with_process(pid, |process| process.status() != ProcessStatus::Run).unwrap_or(true)
}

pub fn oom_kills() -> u64 {
    0
}

pub fn watch_allowance() -> WatchAllowance {
    WatchAllowance { watchers: usize::MAX, directories: usize::MAX }
}

pub fn start_flush(_file: &File) {}

/// `fsync` on macOS stops at the drive's cache. This empties it, once for a whole batch.
pub fn finish_flushes(any_of_them: &File) -> io::Result<()> {
    any_of_them.sync_all()
}

pub fn flush_file_system(file: &File) -> io::Result<()> {
    rustix::fs::sync();
    file.sync_all()
}

/// A socket address holds 104 bytes, so a deep directory is reached through a link in a private one.
pub fn short_path(directory: &Path) -> io::Result<ShortPath> {
    if directory.as_os_str().len() < 90 {
        return Ok(ShortPath { path: directory.to_owned(), _kept: Box::new(()) });
    }
    let place = tempfile::Builder::new()
        .permissions(PermissionsExt::from_mode(0o700))
        .tempdir_in("/tmp")?;
    let path = place.path().join("link");
    std::os::unix::fs::symlink(directory, &path)?;
    Ok(ShortPath { path, _kept: Box::new(place) })
}

pub fn lower_priority() {
    let _ = rustix::process::nice(19);
}

pub fn release_memory() {}

pub fn share_one_heap() {}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use std::process::{Command, Stdio};
    use std::time::Duration;

    use super::super::{linux, wait_until};

    #[test]
    fn sees_a_process_as_linux_does() {
        let mut child = Command::new("cat").arg("-u").stdin(Stdio::piped()).spawn().unwrap();
        let pid = child.id();
        assert!(
            wait_until(Duration::from_secs(30), || super::is_asleep(pid) && linux::is_asleep(pid))
        );
        let (ours, theirs) = (super::facts(pid).unwrap(), linux::facts(pid).unwrap());
        assert_eq!((ours.parent, ours.session), (theirs.parent, theirs.session));
        assert_eq!(super::arguments(pid), ["cat", "-u"]);
        assert!(super::children(std::process::id()).contains(&pid));
        child.wait().unwrap();
        assert!(super::facts(pid).is_none());
    }

    #[test]
    fn reaches_a_socket_in_a_deep_directory() {
        let scratch = tempfile::tempdir().unwrap();
        let deep = scratch.path().join("x".repeat(200));
        std::fs::create_dir(&deep).unwrap();
        let _listener = std::os::unix::net::UnixListener::bind(
            super::short_path(&deep).unwrap().path.join("s"),
        )
        .unwrap();
        assert!(super::super::socket::connect(&deep, "s").is_ok());
    }

    #[test]
    fn offers_every_call_that_linux_does() {
        macro_rules! same_type {
            ($($item:ident),*) => { $(let _ = [super::$item, linux::$item];)* };
        }
        same_type!(
            WATCHES_EACH_DIRECTORY,
            boot_id,
            first_process_time,
            oom_kills,
            watch_allowance,
            start_flush
        );
        same_type!(finish_flushes, flush_file_system, short_path, lower_priority);
        same_type!(release_memory, share_one_heap);
        assert_eq!(super::boot_id(), super::boot_id());
    }
}
