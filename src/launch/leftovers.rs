//! The processes that outlive a launch: a harness that ignores HUP, or its tools.

use std::time::Duration;

use super::RUN_COMMAND;
use crate::error::{Result, error};
use crate::host::process::{self, Identity, Process, Table};
use crate::session::environment::MARKER_VARIABLE;
use crate::session::{Manifest, Session};

pub fn process_table() -> Table {
    Table::read(MARKER_VARIABLE)
}

/// An agent may itself have started a tmux server, or a runner, on which other sessions depend.
fn is_shared(process: &Process) -> bool {
    let program = process.arguments.first().map(|path| path.to_string_lossy()).unwrap_or_default();
    program.rsplit('/').next().is_some_and(|name| name == "tmux" || name.starts_with("tmux:"))
        || process.arguments.get(1).is_some_and(|word| word == RUN_COMMAND)
}

pub fn find(session: &Session, manifest: &Manifest, table: &Table) -> Vec<Identity> {
    let marker = session.id.to_string();
    let agent = manifest.processes().and_then(|processes| processes.agent);
    let shared: Vec<Identity> =
        table.families(is_shared).iter().map(|process| process.identity).collect();
    let is_ours = |process: &Process| {
        process.marker.as_ref() == Some(&marker) || Some(process.identity) == agent
    };
    // What runs under a shared server is a leftover only by its own marker, never by descent.
    let found = table.families(is_ours).into_iter().filter(|process| {
        !is_shared(process) && (is_ours(process) || !shared.contains(&process.identity))
    });
    found.map(|process| process.identity).collect()
}

/// Returns once none is left. The session must have no other runner than the caller.
pub fn end(session: &Session, manifest: &Manifest) -> Result<()> {
    // One may start another as it ends, so look again, and give no more time.
    let graces = std::iter::once(Duration::from_secs(2)).chain([Duration::ZERO; 5]);
    let mut left = Vec::new();
    for grace in graces {
        left = find(session, manifest, &process_table());
        if left.is_empty() {
            return Ok(());
        }
        process::end(&left, grace);
    }
    let pids: Vec<String> = left.iter().map(|process| process.pid.to_string()).collect();
    Err(error!(
        "processes of the last launch of {} will not end: {}",
        session.name(),
        pids.join(" ")
    )
    .hint(format_args!("End them, then run `fleet recover {}`", session.name())))
}
