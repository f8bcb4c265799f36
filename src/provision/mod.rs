//! Making, rewinding and removing sessions. Each records its intent first, so it can be finished.

mod agent;
pub mod create;
pub mod gc;
mod place;
pub mod remove;
pub mod rewind;
pub mod spare;

use crate::error::Result;
use crate::launch;
use crate::session::{Claim, Fleet, Phase, Session};

/// Whether a command was killed in the middle of something that any later one can settle.
pub fn is_unsettled(phase: &Phase) -> bool {
    matches!(
        phase,
        Phase::Creating | Phase::Rewinding { .. } | Phase::Removing { .. } | Phase::Purging
    )
}

/// Finishes or undoes what a killed command left. Returns whether the session still exists.
pub fn settle(fleet: &Fleet, session: &Claim) -> Result<bool> {
    if session.manifest()?.phase == Phase::Creating {
        // A runner that already has its order completes the session by itself.
        launch::liveness(session)?;
    }
    let manifest = session.manifest()?;
    match &manifest.phase {
        Phase::Creating => create::undo(session, &manifest).map(|()| false),
        Phase::Purging => gc::finish_purge(session, &manifest).map(|()| false),
        Phase::Removing { branch_tip } => {
            remove::finish(session, &manifest, *branch_tip).map(|()| true)
        }
        Phase::Rewinding { to, paths } => rewind::finish(fleet, session, *to, paths).map(|()| true),
        Phase::Ready | Phase::Rebuilding | Phase::Removed { .. } => Ok(true),
    }
}

/// Like [`settle`], for a command that does not hold the session. One that is in use is left alone.
pub fn settle_if_abandoned(fleet: &Fleet, session: &Session) -> Result<bool> {
    match session.manifest() {
        Ok(manifest) if is_unsettled(&manifest.phase) => {
            session.claim_if_free()?.map_or(Ok(true), |claim| settle(fleet, &claim))
        }
        _ => Ok(session.directory.exists()),
    }
}
