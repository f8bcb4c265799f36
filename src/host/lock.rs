//! Kernel file locks. They end with their process, and their files are never unlinked while in use.

use std::fs::{File, TryLockError};
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use crate::error::{Context, Result};

pub struct Lock(File);

impl Lock {
    pub fn wait(path: &Path) -> Result<Self> {
        let file = open(path)?;
        file.lock().context(|| format!("cannot lock {}", path.display()))?;
        Ok(Self(file))
    }

    pub fn if_free(path: &Path) -> Result<Option<Self>> {
        let file = open(path)?;
        match file.try_lock() {
            Ok(()) => Ok(Some(Self(file))),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(error)) => {
                Err(error).context(|| format!("cannot lock {}", path.display()))
            }
        }
    }
}

impl Drop for Lock {
    /// Closing is not enough: a child between fork and exec shares the descriptor.
    fn drop(&mut self) {
        let _ = self.0.unlock();
    }
}

/// Probes with a shared lock, so that two probes never take each other for the holder.
pub fn is_held(path: &Path) -> io::Result<bool> {
    let Some(file) = super::files::if_present(File::open(path))? else { return Ok(false) };
    match file.try_lock_shared() {
        Ok(()) => file.unlock().map(|()| false),
        Err(TryLockError::WouldBlock) => Ok(true),
        Err(TryLockError::Error(error)) => Err(error),
    }
}

fn open(path: &Path) -> Result<File> {
    let file = File::options().write(true).create(true).truncate(false).mode(0o600).open(path);
    file.context(|| format!("cannot open {}", path.display()))
}
