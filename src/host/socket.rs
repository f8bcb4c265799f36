//! Unix sockets inside private directories.

use std::io;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};

use super::{files, os};

/// Another name for a directory, good for as long as this is kept.
pub(super) struct ShortPath {
    pub path: PathBuf,
    pub _kept: Box<dyn std::any::Any>,
}

/// Replaces any earlier socket of that name, so the caller must hold the lock that guards it.
pub fn listen(directory: &Path, name: &str) -> io::Result<UnixListener> {
    files::remove(&directory.join(name))?;
    UnixListener::bind(os::short_path(directory)?.path.join(name))
}

pub fn connect(directory: &Path, name: &str) -> io::Result<UnixStream> {
    UnixStream::connect(os::short_path(directory)?.path.join(name))
}

pub fn accept_within(
    listener: &UnixListener,
    patience: Duration,
) -> io::Result<Option<UnixStream>> {
    let timeout = patience.try_into().map_err(io::Error::other)?;
    let ready = rustix::io::retry_on_intr(|| {
        poll(&mut [PollFd::new(listener, PollFlags::IN)], Some(&timeout))
    })?;
    (ready > 0).then(|| Ok(listener.accept()?.0)).transpose()
}
