//! The runner's event loop: the agent's process, signals, hooks and requests.

use std::process::Command;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{mpsc, oneshot};
use tokio::time::sleep_until;

use super::ending::{self, Circumstances, PROBATION};
use super::readiness::Readiness;
use super::saving::Saving;
use super::scribe::Scribe;
use super::{Context, hooks};
use crate::error::{Context as _, Result, error};
use crate::harness::{Activity, Meaning};
use crate::host::process::{Identity, Signal};
use crate::host::terminal::{self, Ending, Job};
use crate::host::{self, files, socket};
use crate::launch::protocol::{self, Order, RUNNER_SOCKET, Request};
use crate::launch::{GRACE, leftovers};
use crate::session::environment::{MARKER_VARIABLE, SESSION_VARIABLE};
use crate::session::secrets::Secrets;
use crate::session::{Conversation, Event, Processes, Trigger, Verdict};
use crate::tmux::Pane;

/// An exit with code 0 may be the first sign of a shutdown whose signal is still on its way.
const SHUTDOWN_LAG: Duration = Duration::from_secs(2);
const LARGEST_REQUEST: u64 = 64 << 20;

struct Call {
    request: Request,
    payload: Vec<u8>,
    stream: UnixStream,
}

#[derive(Clone)]
struct Screen {
    pane: Pane,
    secrets: Secrets,
}

impl Screen {
    fn read(&self) -> String {
        self.secrets.redact(&self.pane.last_lines(40).unwrap_or_default())
    }
}

struct Supervisor {
    screen: Screen,
    context: &'static Context,
    job: Job,
    saving: Saving,
    scribe: Scribe,
    started: Instant,
    ended: Option<(Ending, Instant)>,
    runner_signal: Option<i32>,
    has_heard_hook: bool,
    quit_was_announced: bool,
}

/// Runs the agent to its end. Calls `on_ready` once it is up; an error is its death before that.
pub fn supervise(
    context: &'static Context,
    order: &Order,
    on_ready: &mut dyn FnMut(),
) -> Result<()> {
    let oom_kills = host::oom_kills();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let supervisor = runtime.block_on(until_agent_ends(context, order, on_ready))?;
    // From here on, callers find the socket closed and do not wait for an answer.
    drop(runtime);
    supervisor.finish(host::oom_kills() > oom_kills)
}

async fn until_agent_ends(
    context: &'static Context,
    order: &Order,
    on_ready: &mut dyn FnMut(),
) -> Result<Supervisor> {
    let mut children = signal(SignalKind::child())?;
    let (mut hangups, mut terms) =
        (signal(SignalKind::hangup())?, signal(SignalKind::terminate())?);
    let mut calls = listen(context)?;
    let mut it = Supervisor::start(context, order)?;
    let mut readiness = Some(Readiness::new(context.harness.is_some(), order.awaits_hook));
    let mut healthy_at = (context.manifest.failed_launches > 0).then(|| it.started + PROBATION);
    let mut kill_at = None;
    loop {
        let linger_until = it.ended.map(|(_, at)| at + SHUTDOWN_LAG);
        let mut is_up = false;
        tokio::select! {
            _ = children.recv() => {}
            _ = hangups.recv() => it.forward(Signal::HUP, &mut kill_at),
            _ = terms.recv() => it.forward(Signal::TERM, &mut kill_at),
            Some(call) = calls.recv() => it.answer(call),
            () = at(readiness.as_ref().map(Readiness::next_look)) => {
                is_up = readiness.as_mut().is_some_and(|readiness| readiness.look(it.job.pid()));
            }
            () = at(kill_at) => {
                kill_at = None;
                it.job.signal_group(Signal::KILL);
            }
            () = at(healthy_at) => {
                healthy_at = None;
                let _ = context.session.record(Event::Healthy { finished_a_turn: false });
            }
            () = at(linger_until) => return Ok(it),
        }
        it.reap()?;
        let is_crash = |(ending, _)| ending != Ending::Code(0) || it.runner_signal.is_some();
        if it.ended.is_some_and(is_crash) {
            return Ok(it);
        }
        if readiness.take_if(|_| is_up || it.has_heard_hook || it.ended.is_some()).is_some() {
            on_ready();
            it.saving.begin();
        }
    }
}

async fn at(time: Option<Instant>) {
    match time {
        Some(time) => sleep_until(time.into()).await,
        None => std::future::pending().await,
    }
}

/// Each caller is read in a task of its own, so that a slow one holds up nobody.
fn listen(context: &Context) -> Result<mpsc::UnboundedReceiver<Call>> {
    let listener = socket::listen(&context.session.directory, RUNNER_SOCKET)?;
    listener.set_nonblocking(true)?;
    let listener = UnixListener::from_std(listener)?;
    let (sender, calls) = mpsc::unbounded_channel();
    let read = async |mut stream: UnixStream| -> Result<Call> {
        let (mut line, mut payload) = (Vec::new(), Vec::new());
        let mut reader = BufReader::new(&mut stream).take(LARGEST_REQUEST);
        reader.read_until(b'\n', &mut line).await?;
        let request = protocol::decode(&line)?;
        if matches!(request, Request::Hook) {
            reader.read_to_end(&mut payload).await?;
        }
        Ok(Call { request, payload, stream })
    };
    tokio::spawn(async move {
        loop {
            let Ok((stream, _)) = listener.accept().await else {
                tokio::time::sleep(Duration::from_millis(50)).await;
                continue;
            };
            let sender = sender.clone();
            tokio::spawn(async move { read(stream).await.map(|call| sender.send(call).is_ok()) });
        }
    });
    Ok(calls)
}

async fn reply(stream: &mut UnixStream, body: impl serde::Serialize) {
    if let Ok(line) = protocol::encode(&body) {
        let _ = stream.write_all(&line).await;
    }
}

impl Supervisor {
    fn start(context: &'static Context, order: &Order) -> Result<Self> {
        let pane = Pane::current(order.tmux_session.clone());
        let pane = pane.ok_or_else(|| error!("the runner is not in a tmux pane"))?;
        let (session, worktree) = (&context.session, &context.manifest.spec.worktree);
        let (program, arguments) =
            order.command.split_first().ok_or_else(|| error!("there is no command to run"))?;
        // A relative path to the program counts from the worktree.
        let mut command = Command::new(if program.contains('/') {
            worktree.join(program)
        } else {
            program.into()
        });
        command.args(arguments).current_dir(worktree).env("PWD", worktree);
        command
            .env(SESSION_VARIABLE, &session.directory)
            .env(MARKER_VARIABLE, session.id.to_string());
        let job =
            Job::start_in_foreground(&mut command).context(|| format!("cannot start {program}"))?;
        let processes = Processes {
            runner: Identity::of(std::process::id())
                .ok_or_else(|| error!("cannot read this process's own start time"))?,
            agent: Identity::of(job.pid()),
            tmux_server: Identity::of(std::os::unix::process::parent_id()),
            pane: pane.clone(),
        };
        // An agent that the records do not know must not run on.
        session
            .record(Event::Launched { processes })
            .inspect_err(|_| job.signal_group(Signal::KILL))?;
        let (saving, scribe) = Saving::start(context, job.pid());
        Ok(Self {
            screen: Screen { pane, secrets: order.secrets.clone() },
            context,
            job,
            saving,
            scribe,
            started: Instant::now(),
            ended: None,
            runner_signal: None,
            has_heard_hook: false,
            quit_was_announced: false,
        })
    }

    fn reap(&mut self) -> Result<()> {
        if self.ended.is_none() {
            self.ended = self.job.poll()?.map(|ending| (ending, Instant::now()));
        }
        Ok(())
    }

    /// tmux and init signal only the runner.
    fn forward(&mut self, signal: Signal, kill_at: &mut Option<Instant>) {
        self.runner_signal.get_or_insert(signal.as_raw());
        if self.ended.is_none() {
            self.job.signal_group(signal);
            kill_at.get_or_insert(Instant::now() + GRACE);
        }
    }

    fn answer(&mut self, Call { request, payload, mut stream }: Call) {
        match request {
            Request::Ping => {
                let runs_on = self.reap().is_ok()
                    && self.ended.is_none()
                    && self.runner_signal.is_none()
                    && !terminal::is_hung_up();
                tokio::spawn(async move { reply(&mut stream, runs_on).await });
            }
            Request::Screen => {
                let screen = self.screen.clone();
                tokio::spawn(async move {
                    reply(
                        &mut stream,
                        tokio::task::spawn_blocking(move || screen.read())
                            .await
                            .unwrap_or_default(),
                    )
                    .await
                });
            }
            Request::Checkpoint { trigger, message } => {
                let outcome = self.saving.ask(trigger, message);
                tokio::spawn(async move {
                    reply(&mut stream, ()).await;
                    if let Ok(outcome) = outcome.await {
                        reply(&mut stream, outcome).await;
                    }
                });
            }
            Request::Hook => {
                let peer = stream.peer_cred().ok().and_then(|peer| peer.pid());
                let recorded = peer.and_then(|peer| self.hear(peer as u32, &payload));
                tokio::spawn(async move {
                    // A new id is on disk before the agent goes on, unless the disk would stall it.
                    if let Some(recorded) = recorded {
                        let _ = tokio::time::timeout(Duration::from_secs(1), recorded).await;
                    }
                    reply(&mut stream, ()).await;
                });
            }
        }
    }

    fn hear(&mut self, peer: u32, payload: &[u8]) -> Option<oneshot::Receiver<()>> {
        let harness = self.context.harness.as_ref()?;
        let event = harness.read_hook(&serde_json::from_slice(payload).ok()?)?;
        if !hooks::is_from_own_harness(harness, peer) {
            return None;
        }
        self.has_heard_hook = true;
        self.quit_was_announced = event.means == Meaning::Quit;
        self.context.update_pulse(|pulse| {
            let activity = match event.means {
                Meaning::Prompt | Meaning::Working => Activity::Working,
                Meaning::Waiting => Activity::Waiting,
                Meaning::Error => Activity::Error,
                // A conversation is also announced in the middle of a turn, when it is compacted.
                Meaning::Conversation if pulse.activity != Activity::Unknown => pulse.activity,
                Meaning::Conversation | Meaning::TurnEnd | Meaning::Quit => Activity::Idle,
            };
            if activity != pulse.activity {
                (pulse.activity, pulse.since) = (activity, Timestamp::now());
            }
        });
        if event.means == Meaning::TurnEnd {
            drop(self.saving.ask(Trigger::Turn, None));
            return Some(self.scribe.turn_ended());
        }
        let conversation = Conversation {
            id: event.id?,
            transcript: event.transcript,
            was_prompted: event.means == Meaning::Prompt,
        };
        Some(self.scribe.announce(conversation))
    }

    fn finish(self, memory_ran_out: bool) -> Result<()> {
        let session = &self.context.session;
        let output = self.screen.read();
        let _ = files::replace(&session.last_output_path(), output.as_bytes());
        let manifest = session.manifest()?;
        let ended = leftovers::end(session, &manifest);
        self.scribe.finish();
        self.saving.finish();
        ended?;
        let (ending, at) = self.ended.expect("the loop ends only after the agent");
        let announces_quit =
            self.context.harness.as_ref().is_some_and(|harness| harness.announces_quit());
        let exit = ending::judge(Circumstances {
            ending,
            ran_for: at - self.started,
            stop_was_asked: manifest.stop_was_asked,
            // The terminal can close before its signal is read.
            runner_signal: self.runner_signal.or(terminal::is_hung_up().then_some(libc::SIGHUP)),
            quit_was_not_announced: announces_quit
                && self.has_heard_hook
                && !self.quit_was_announced,
            memory_ran_out,
        });
        session.record(Event::Exited { exit: exit.clone() })?;
        let last_words =
            if output.is_empty() { String::new() } else { format!(". Its last output:\n{output}") };
        if exit.verdict == Verdict::Stopped {
            Ok(())
        } else {
            Err(error!("the agent died at launch: {}{last_words}", exit.cause))
        }
    }
}
