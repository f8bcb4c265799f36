//! Sharing half of the user's file-watch allowance between all runners.

use std::path::PathBuf;

use crate::error::Result;
use crate::host::lock::{self, Lock};
use crate::host::{self, WatchAllowance, files};
use crate::session::Session;

/// One runner's share: a file that holds its size, and counts for as long as it is locked.
pub struct Share {
    file: PathBuf,
    size: usize,
    held: Option<Lock>,
}

impl Share {
    pub fn none(session: &Session) -> Self {
        Self {
            file: session.state_directory().join("watches").join(session.id.to_string()),
            size: 0,
            held: None,
        }
    }

    /// Grows the share to one watcher and `directories`, if that keeps fleet within its half.
    pub fn cover(&mut self, directories: usize) -> Result<bool> {
        if directories <= self.size {
            return Ok(true);
        }
        let WatchAllowance { watchers, directories: allowed } = allowance();
        let ledger = self.file.parent().expect("the file is in a directory");
        files::create_private_directory(ledger)?;
        let _counting = Lock::wait(&ledger.with_extension("lock"))?;
        let mut others = Vec::new();
        for file in
            files::entries(ledger).map(|entry| entry.path()).filter(|file| *file != self.file)
        {
            if lock::is_held(&file)? {
                others.push(std::fs::read_to_string(&file)?.parse::<usize>().unwrap_or(0));
            } else {
                files::remove(&file)?;
            }
        }
        let free = (allowed / 2).saturating_sub(others.iter().sum());
        if others.len() >= watchers / 2 || directories > free {
            return Ok(false);
        }
        if self.held.is_none() {
            self.held = Some(Lock::wait(&self.file)?);
        }
        // A little more than is needed, so that not every new directory comes back here.
        self.size = (directories + (allowed / 256).min(64)).min(free);
        std::fs::write(&self.file, self.size.to_string())?;
        Ok(true)
    }
}

fn allowance() -> WatchAllowance {
    let injected = crate::fault::setting("WATCH_ALLOWANCE").and_then(|count| count.parse().ok());
    let real = host::watch_allowance();
    WatchAllowance { directories: injected.unwrap_or(real.directories), ..real }
}
