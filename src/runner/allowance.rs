//! Sharing half of the user's file-watch allowance between all runners.

use std::path::PathBuf;

use crate::error::Result;
use crate::host::lock::{self, Lock};
use crate::host::{self, WatchAllowance, files};
use crate::session::Session;

/// One runner's share: a file named `SESSION=SIZE`, which counts for as long as it is locked.
pub struct Share {
    ledger: PathBuf,
    session: String,
    size: usize,
    held: Option<Lock>,
}

impl Share {
    pub fn none(session: &Session) -> Self {
        Self {
            ledger: session.state_directory().join("watches"),
            session: session.id.to_string(),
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
        files::create_private_directory(&self.ledger)?;
        let _counting = Lock::wait(&self.ledger.with_extension("lock"))?;
        let room = |others: &[(PathBuf, usize)]| {
            let free = (allowed / 2).saturating_sub(others.iter().map(|(_, size)| size).sum());
            Some(free).filter(|free| others.len() < watchers / 2 && directories <= *free)
        };
        let mut others = self.others();
        // Finding out which runners are dead takes a call for each, so it waits until it matters.
        if room(&others).is_none() {
            others.retain(|(file, _)| {
                lock::is_held(file).unwrap_or(true) || files::remove(file).is_err()
            });
        }
        let Some(free) = room(&others) else { return Ok(false) };
        // A little more than is needed, so that not every new directory comes back here.
        self.size = (directories + (allowed / 256).min(64)).min(free);
        self.held = Some(Lock::wait(&self.ledger.join(format!("{}={}", self.session, self.size)))?);
        Ok(true)
    }

    /// The other sessions' files and sizes. This session's own is deleted, to be made anew.
    fn others(&self) -> Vec<(PathBuf, usize)> {
        let read = |entry: std::fs::DirEntry| {
            let name = entry.file_name().into_string().ok()?;
            let (session, size) = name.split_once('=')?;
            if session == self.session {
                let _ = files::remove(&entry.path());
                return None;
            }
            Some((entry.path(), size.parse().ok()?))
        };
        files::entries(&self.ledger).filter_map(read).collect()
    }
}

fn allowance() -> WatchAllowance {
    let injected = crate::fault::setting("WATCH_ALLOWANCE").and_then(|count| count.parse().ok());
    let real = host::watch_allowance();
    WatchAllowance { directories: injected.unwrap_or(real.directories), ..real }
}
