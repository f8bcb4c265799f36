//! Starting a runner in tmux, and waiting until its agent is up.

use std::ffi::OsStr;
use std::io::BufReader;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::protocol::{self, LAUNCH_SOCKET, Order};
use super::{HOOK_COMMAND, RUN_COMMAND};
use crate::error::{Context, Result, error};
use crate::fault;
use crate::harness::{Harness, LaunchInputs};
use crate::host::{self, files, socket};
use crate::session::environment::{self, PROMPT_VARIABLE, Prepared};
use crate::session::{Claim, Event, Exit, Fleet, LaunchKind, Manifest, Name, Verdict};
use crate::tmux::Server;

const LONGEST_TMUX_START: Duration = Duration::from_secs(30);

pub struct Request<'a> {
    pub kind: LaunchKind,
    pub environment: &'a Prepared,
    /// The conversation to resume. Without one, a new conversation begins.
    pub resume_id: Option<String>,
    pub prompt: Option<String>,
    pub awaits_user: bool,
}

/// Where a program is, by the `PATH` that the agent gets.
pub fn find_program(
    program: &str,
    environment: &Prepared,
    directory: &Path,
    harness: Option<&Harness>,
) -> Result<PathBuf> {
    which::which_in(program, environment.variables.get(OsStr::new("PATH")), directory).map_err(
        |_| {
            let install = harness
                .filter(|harness| harness.is_program(program))
                .and_then(|harness| harness.install.as_ref());
            let problem = if program.contains('/') {
                "is not an executable file"
            } else {
                "is not installed, or not on PATH"
            };
            error!("{program} {problem}").hint(
                install.map_or("Install it, or correct the command".to_owned(), |how| {
                    format!("Install it with `{how}`")
                }),
            )
        },
    )
}

/// The session must have no runner and no leftovers.
pub fn start(fleet: &Fleet, session: &Claim, manifest: &Manifest, request: Request) -> Result<()> {
    let harness = fleet.harness_of(&manifest.spec)?;
    let id = request.resume_id.clone().or_else(|| harness?.new_id());
    let order = write_order(session, manifest, harness, &request, id.as_deref())?;
    session.record(Event::Launching {
        kind: request.kind,
        boot: host::boot_id().to_owned(),
        id,
        awaits_user: request.awaits_user,
    })?;
    files::remove(&session.last_output_path())?;
    let outcome = hand_over(fleet, session, manifest, &order);
    if let Err(error) = &outcome {
        // A runner that failed is on its way out, and nothing may follow it into the worktree before then.
        let has_ended = host::wait_until(LONGEST_TMUX_START, || {
            session.runner_lives().is_ok_and(|lives| !lives)
        });
        if has_ended && session.manifest()?.exit().is_none() {
            session.record(Event::Exited {
                exit: Exit { verdict: Verdict::Crashed, cause: error.to_string() },
            })?;
        }
    }
    outcome
}

fn write_order(
    session: &Claim,
    manifest: &Manifest,
    harness: Option<&Harness>,
    request: &Request,
    id: Option<&str>,
) -> Result<Order> {
    let spec = &manifest.spec;
    let first_only = spec
        .with_first_prompt
        .iter()
        .filter(|_| request.prompt.is_some() && request.prompt == spec.prompt);
    let mut command: Vec<String> = spec
        .command
        .iter()
        .chain(first_only)
        .map(|word| request.environment.expand(word))
        .collect();
    let mut variables = request.environment.variables.clone();
    if let Some(harness) = harness {
        let program = std::env::current_exe()?;
        let program = shlex::try_quote(
            program.to_str().ok_or_else(|| error!("the path of fleet is not UTF-8"))?,
        )
        .expect("a path has no NUL");
        let inputs = LaunchInputs {
            id,
            resuming: request.resume_id.is_some(),
            prompt: request.prompt.as_deref(),
            worktree: &spec.worktree,
            files: &session.directory.join("harness"),
            hook: &format!("{program} {HOOK_COMMAND}"),
        };
        command.extend(harness.prepare_launch(&command, &inputs)?);
        variables.retain(|name, _| {
            !harness.environment.unset.iter().any(|unset| name == unset.as_str())
        });
        variables.extend(
            harness.environment.set.iter().map(|(name, value)| (name.into(), value.into())),
        );
    } else if let Some(prompt) = &request.prompt {
        let file = session.directory.join("prompt.md");
        files::replace(&file, prompt.as_bytes())?;
        variables.insert(PROMPT_VARIABLE.into(), file.into());
    }
    let hooks_worked = manifest.launch.as_ref().is_some_and(|last| last.is_followed);
    let awaits_hook = hooks_worked && harness.is_some_and(Harness::announces_launch);
    // tmux rewrites dots and more, so the name is from a safe alphabet, and unique by its suffix.
    let repository = Name::from_words(&spec.repository.name())
        .map_or("repo".to_owned(), |name| name.to_string());
    let tmux_session =
        format!("{repository}-{}-{}", session.name(), &session.id.suffix[..4]).replace('.', "_");
    Ok(Order {
        command,
        variables: variables.into_iter().collect(),
        umask: files::umask(),
        tmux_session,
        secrets: request.environment.secrets(),
        awaits_hook,
    })
}

fn hand_over(fleet: &Fleet, session: &Claim, manifest: &Manifest, order: &Order) -> Result<()> {
    let listener = socket::listen(&session.directory, LAUNCH_SOCKET)
        .context(|| format!("cannot listen in {}", session.directory.display()))?;
    let server = fleet.config.tmux_server();
    restore_tmux_socket(fleet, &server)?;
    let program = std::env::current_exe()?;
    let runner = [program.as_os_str(), OsStr::new(RUN_COMMAND), session.directory.as_os_str()];
    let environment = environment::for_tmux(fleet, &manifest.spec.environment);
    server.start(&order.tmux_session, &manifest.spec.worktree, &runner, &environment)?;
    fault::step();
    let stream = socket::accept_within(&listener, LONGEST_TMUX_START)?.ok_or_else(|| {
        error!("tmux did not start fleet's runner")
            .hint(format_args!("Check that the tmux server can run {}", program.display()))
    })?;
    protocol::send(&stream, order)?;
    fault::step();
    protocol::receive(&mut BufReader::new(stream)).context(|| "the runner died while starting")?
}

/// If the socket of a server that still runs sessions was deleted, has that server create it again.
/// Returns whether it did.
pub fn restore_tmux_socket(fleet: &Fleet, server: &Server) -> Result<bool> {
    if server.answers() {
        return Ok(false);
    }
    let running =
        fleet.sessions()?.into_iter().filter(|session| session.runner_lives().unwrap_or(false));
    let mut processes = running.filter_map(|session| session.manifest().ok()?.processes().cloned());
    let owner = processes.find_map(|it| {
        it.tmux_server.filter(|process| it.pane.socket == server.socket && process.is_alive())
    });
    owner.map_or(Ok(false), |process| {
        server
            .restore_socket(process)
            .map(|()| true)
            .or_else(|error| if process.is_alive() { Err(error) } else { Ok(false) })
    })
}
