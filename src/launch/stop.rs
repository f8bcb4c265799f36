//! Stopping a session for good.

use std::time::Duration;

use super::{GRACE, leftovers};
use crate::error::{Result, error};
use crate::host::{self, process::Signal};
use crate::session::{Claim, Event};

/// Returns once nothing of the session runs, and says whether that took anything.
pub fn stop(session: &Claim) -> Result<bool> {
    let was_running = session.runner_lives()?;
    let mut manifest = session.manifest()?;
    let changes = was_running || !manifest.is_stopped();
    if changes {
        manifest = session.record(Event::StopAsked)?;
    }
    let has_ended = || session.runner_lives().is_ok_and(|lives| !lives);
    for (signal, patience) in
        [(Signal::TERM, GRACE + Duration::from_secs(60)), (Signal::KILL, GRACE)]
    {
        // A runner that a killed command started may not have said who it is yet.
        host::wait_until(GRACE, || {
            has_ended() || session.manifest().is_ok_and(|now| now.processes().is_some())
        });
        if has_ended() {
            break;
        }
        let runner = session
            .manifest()?
            .processes()
            .map(|processes| processes.runner)
            .filter(|runner| runner.is_alive());
        if let Some(runner) = runner {
            runner.signal(signal);
            runner.signal(Signal::CONT);
            host::wait_until(patience, has_ended);
        }
    }
    if !has_ended() {
        return Err(error!("the runner of {} cannot be ended from here", session.name())
            .hint("Stop it from the container that it runs in"));
    }
    // A runner that records its exit has ended its leftovers.
    if session.manifest()?.exit().is_none() {
        leftovers::end(session, &manifest)?;
    }
    Ok(changes)
}
