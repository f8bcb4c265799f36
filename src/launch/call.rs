//! Calls to a running runner.

use std::io::{self, BufReader, Read};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::{Duration, Instant};

use super::protocol::{self, RUNNER_SOCKET, Request};
use crate::checkpoint::{Saver, Scope};
use crate::error::Result;
use crate::host::{self, socket};
use crate::session::environment::SESSION_VARIABLE;
use crate::session::{Checkpoint, Fleet, Session, Trigger};

const PATIENCE: Duration = Duration::from_secs(2);
/// A runner's exit takes the agent's grace, the leftovers' grace and a checkpoint.
const LONGEST_EXIT: Duration = Duration::from_secs(30);

fn call(directory: &Path, request: &Request) -> Result<BufReader<UnixStream>> {
    let stream = socket::connect(directory, RUNNER_SOCKET)?;
    stream.set_read_timeout(Some(PATIENCE))?;
    stream.set_write_timeout(Some(PATIENCE))?;
    protocol::send(&stream, request)?;
    Ok(BufReader::new(stream))
}

/// Passes a hook's input to the runner. Whatever goes wrong, the agent must not notice.
pub fn report_hook() {
    let mut input = Vec::new();
    let _ = io::stdin().read_to_end(&mut input);
    let report = |directory: &Path| -> Result<()> {
        let mut answer = call(directory, &Request::Hook)?;
        io::Write::write_all(answer.get_mut(), &input)?;
        answer.get_ref().shutdown(Shutdown::Write)?;
        // The runner has to see this process alive to tell whose hook it is.
        protocol::receive(&mut answer)
    };
    std::env::var_os(SESSION_VARIABLE).map(|directory| report(Path::new(&directory)));
}

pub fn screen(session: &Session) -> Result<String> {
    protocol::receive(&mut call(&session.directory, &Request::Screen)?)
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Liveness {
    Dead,
    Alive,
    /// It holds its lock, but is frozen or stuck on its way out.
    Unresponsive,
}

/// Waits for a runner that is starting or ending, so that a dying agent is not taken for a live one.
pub fn liveness(session: &Session) -> Result<Liveness> {
    let mut found = Ok(Liveness::Unresponsive);
    host::wait_until(LONGEST_EXIT, || {
        let asked = Instant::now();
        found = session.runner_lives().map(|lives| {
            let runs_on = || {
                call(&session.directory, &Request::Ping)
                    .and_then(|mut answer| protocol::receive(&mut answer))
            };
            match lives.then(runs_on) {
                None => Liveness::Dead,
                Some(Ok(true)) => Liveness::Alive,
                Some(_) => Liveness::Unresponsive,
            }
        });
        found != Ok(Liveness::Unresponsive) || asked.elapsed() >= PATIENCE
    });
    found
}

/// Has the runner take a checkpoint, since it knows what changed; failing that, takes it here.
/// Returns the checkpoint, and whether it is new.
pub fn checkpoint(
    fleet: &Fleet,
    session: &Session,
    trigger: Trigger,
    message: Option<&str>,
) -> Result<(Checkpoint, bool)> {
    let ask = || -> Result<Result<(Checkpoint, bool)>> {
        let mut answer = call(
            &session.directory,
            &Request::Checkpoint { trigger, message: message.map(str::to_owned) },
        )?;
        protocol::receive::<()>(&mut answer)?;
        answer.get_ref().set_read_timeout(None)?;
        protocol::receive(&mut answer)
    };
    ask().unwrap_or_else(|_| {
        let saved =
            Saver::new(&fleet.config, session)?.save(&Scope::Everything, trigger, message)?;
        Ok((saved.checkpoint, saved.is_new))
    })
}
