//! The one door to tmux. Nothing that a user typed is ever put in its arguments.

use std::ffi::{OsStr, OsString};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::error::{Context, Result, error};
use crate::host::process::{Identity, Signal};
use crate::host::{self, files};

/// The variables that describe a pane, and so come from it and not from the caller.
pub const PANE_VARIABLES: [&str; 5] =
    ["TERM", "TERM_PROGRAM", "TERM_PROGRAM_VERSION", "TMUX", "TMUX_PANE"];

/// A server, which need not be running.
pub struct Server {
    pub socket: PathBuf,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Pane {
    pub socket: PathBuf,
    pub session: String,
    pub pane: String,
}

pub fn locate() -> Result<PathBuf> {
    which::which("tmux").map_err(|_| {
        error!("tmux is not installed, or not on PATH")
            .hint("Install it with `apt install tmux` or `brew install tmux`")
    })
}

pub fn version() -> Result<String> {
    Ok(run(Command::new(locate()?).arg("-V"))?.trim().to_owned())
}

/// The socket of the server that this process runs inside.
fn enclosing_socket() -> Option<PathBuf> {
    let value = std::env::var("TMUX").ok()?;
    value.rsplitn(3, ',').last().filter(|path| !path.is_empty()).map(PathBuf::from)
}

impl Server {
    /// The server that `setting` names (a path, or a name as for `tmux -L`), else the user's own.
    pub fn chosen(setting: Option<&Path>) -> Self {
        let named = |name: &Path| {
            let base = std::env::var_os("TMUX_TMPDIR").filter(|base| !base.is_empty());
            let base = PathBuf::from(base.unwrap_or_else(|| "/tmp".into()));
            let base = base.canonicalize().unwrap_or(base);
            base.join(format!("tmux-{}", rustix::process::getuid().as_raw())).join(name)
        };
        let socket = setting.map(named).or_else(enclosing_socket);
        Self { socket: socket.unwrap_or_else(|| named(Path::new("default"))) }
    }

    pub fn answers(&self) -> bool {
        UnixStream::connect(&self.socket).is_ok()
    }

    /// Returns once the server has dealt with all that it was told before, such as `kill-server`.
    pub fn catch_up(&self) {
        let Ok(mut ask) = self.command() else { return };
        let quiet =
            ask.arg("has-session").stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
        if let Ok(mut client) = quiet.spawn() {
            host::wait_until(Duration::from_secs(2), || !matches!(client.try_wait(), Ok(None)));
            let _ = client.kill().and_then(|()| client.wait());
        }
    }

    /// Has a live server, whose socket was deleted, create it again.
    pub fn restore_socket(&self, process: Identity) -> Result<()> {
        self.prepare_directory()?;
        process.signal(Signal::USR1);
        host::wait_until(Duration::from_secs(5), || self.answers() || !process.is_alive());
        if self.answers() {
            return Ok(());
        }
        Err(error!("the tmux server did not restore {}", self.socket.display()))
    }

    /// With `-S`, tmux neither makes the socket's directory nor checks who owns it.
    fn prepare_directory(&self) -> Result<()> {
        use std::os::unix::fs::MetadataExt;
        let directory = self.socket.parent().unwrap_or(Path::new("/"));
        files::create_private_directory(directory)?;
        if [0, rustix::process::getuid().as_raw()].contains(&directory.metadata()?.uid()) {
            return Ok(());
        }
        Err(error!("{} belongs to another user", directory.display())
            .hint("Set TMUX_TMPDIR to a directory of your own"))
    }

    /// Runs `program` in a new session, or in a new window if the session is still there.
    ///
    /// A server that this starts keeps `environment` for life. `program` must be two words or
    /// more, or tmux would hand it to the user's shell.
    pub fn start(
        &self,
        session: &str,
        directory: &Path,
        program: &[&OsStr],
        environment: &[(OsString, OsString)],
    ) -> Result<()> {
        self.prepare_directory()?;
        let target = exact(session);
        // Only for the windows that the user opens later. tmux reads it as a format.
        let directory = directory.to_string_lossy().replace('#', "##");
        let window = ["-n", "agent", "-c", &directory, "--"];
        let tmux = || -> Result<Command> {
            let mut command = self.command()?;
            command.env_clear().envs(environment.iter().cloned()).current_dir("/");
            Ok(command)
        };
        let mut failure = error!("tmux did not start");
        // A server that is losing its last session can accept a client and then exit under it.
        for _ in 0..5 {
            let mut create = tmux()?;
            create
                .args(["new-session", "-d", "-x", "160", "-y", "48", "-s", session])
                .args(window)
                .args(program);
            match run(create.args([";", "set-option", "-t", &target, "destroy-unattached", "off"]))
            {
                Ok(_) => return Ok(()),
                Err(error) => failure = error,
            }
            if run(tmux()?.args(["new-window", "-t", &target]).args(window).args(program)).is_ok() {
                return Ok(());
            }
        }
        Err(failure
            .or_hint("Check that `tmux new-session` works, or set `tmux_socket` in fleet's config"))
    }

    fn command(&self) -> Result<Command> {
        let mut command = Command::new(locate()?);
        command.arg("-S").arg(&self.socket);
        Ok(command)
    }
}

/// Without both marks, tmux takes `api` as a prefix of `api-docs`.
fn exact(session: &str) -> String {
    format!("={session}:")
}

fn run(command: &mut Command) -> Result<String> {
    let output = command.stdin(Stdio::null()).output().context(|| "cannot run tmux")?;
    // tmux exits 0 when its new server cannot create the socket.
    if !output.status.success() || output.stderr.starts_with(b"error creating") {
        return Err(error!("tmux failed: {}", String::from_utf8_lossy(&output.stderr).trim()));
    }
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

impl Pane {
    /// The pane that this process runs in.
    pub fn current(session: String) -> Option<Self> {
        Some(Self { socket: enclosing_socket()?, session, pane: std::env::var("TMUX_PANE").ok()? })
    }

    pub fn server(&self) -> Server {
        Server { socket: self.socket.clone() }
    }

    /// The last lines that the pane showed.
    pub fn last_lines(&self, count: usize) -> Result<String> {
        let start = format!("-{count}");
        let screen = run(self.server().command()?.args([
            "capture-pane",
            "-p",
            "-J",
            "-S",
            &start,
            "-t",
            &self.pane,
        ]))?;
        let lines: Vec<&str> =
            screen.lines().map(str::trim_end).filter(|line| !line.is_empty()).collect();
        Ok(lines[lines.len().saturating_sub(count)..].join("\n"))
    }

    /// Whether showing this pane would put one tmux inside another.
    pub fn would_nest(&self) -> bool {
        enclosing_socket()
            .is_some_and(|socket| socket.canonicalize().ok() != self.socket.canonicalize().ok())
    }

    pub fn is_on_enclosing_server(&self) -> bool {
        enclosing_socket().is_some() && !self.would_nest()
    }

    /// Shows the pane until the user leaves it, or switches the enclosing client to it.
    pub fn show(&self) -> Result<()> {
        let mut command = self.server().command()?;
        command.args([
            "select-window",
            "-t",
            &self.pane,
            ";",
            "select-pane",
            "-t",
            &self.pane,
            ";",
        ]);
        if self.is_on_enclosing_server() {
            command.arg("switch-client");
        } else {
            command.env_remove("TMUX").arg("attach-session");
        }
        let status = command.args(["-t", &self.pane]).status().context(|| "cannot run tmux")?;
        if status.success() {
            Ok(())
        } else {
            Err(error!("tmux ended with {status}")
                .hint("Run `fleet status` to see whether the session lives"))
        }
    }
}
