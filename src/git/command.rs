//! Running the `git` program.

use std::ffi::OsStr;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus, Stdio};

use crate::error::{Error, Result, error};

/// Variables that point git at one repository. Inherited from a hook, they would beat any `-C`.
pub const LOCATING_VARIABLES: [&str; 14] = [
    "GIT_ALTERNATE_OBJECT_DIRECTORIES",
    "GIT_COMMON_DIR",
    "GIT_CONFIG",
    "GIT_CONFIG_PARAMETERS",
    "GIT_DIR",
    "GIT_GRAFT_FILE",
    "GIT_IMPLICIT_WORK_TREE",
    "GIT_INDEX_FILE",
    "GIT_NAMESPACE",
    "GIT_OBJECT_DIRECTORY",
    "GIT_PREFIX",
    "GIT_QUARANTINE_PATH",
    "GIT_SHALLOW_FILE",
    "GIT_WORK_TREE",
];

const PATHSPEC_VARIABLES: [&str; 4] =
    ["GIT_LITERAL_PATHSPECS", "GIT_GLOB_PATHSPECS", "GIT_NOGLOB_PATHSPECS", "GIT_ICASE_PATHSPECS"];

fn missing() -> Error {
    error!("git is not installed, or not on PATH")
        .hint("Install it with `apt install git` or `brew install git`")
}

pub fn locate() -> Result<PathBuf> {
    which::which("git").map_err(|_| missing())
}

pub fn version() -> Result<String> {
    Git::new(Path::new("/")).args(["--version"]).line()
}

pub(super) fn outside_any_repository(program: &str, directory: &Path) -> Command {
    let mut command = Command::new(program);
    command.current_dir(directory);
    for variable in LOCATING_VARIABLES.iter().chain(&PATHSPEC_VARIABLES) {
        command.env_remove(variable);
    }
    command
}

pub(super) struct Git {
    command: Command,
    input: Option<Vec<u8>>,
}

impl Git {
    pub fn new(directory: &Path) -> Self {
        let mut command = outside_any_repository("git", directory);
        command.env("GIT_OPTIONAL_LOCKS", "0");
        Self { command, input: None }
    }

    /// Names both directories, so that git never searches upward into another repository.
    pub fn at(git_dir: &Path, worktree: &Path) -> Self {
        Self::new(worktree).env("GIT_DIR", git_dir).env("GIT_WORK_TREE", worktree)
    }

    pub fn args<S: AsRef<OsStr>>(mut self, arguments: impl IntoIterator<Item = S>) -> Self {
        self.command.args(arguments);
        self
    }

    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.command.env(name, value);
        self
    }

    /// Ends the arguments with paths that stand for themselves, whatever characters they hold.
    pub fn paths<P: AsRef<[u8]>>(self, paths: impl IntoIterator<Item = P>) -> Self {
        let literal = |path: P| super::os_path(&[b":(literal)", path.as_ref()].concat()).to_owned();
        self.args(["--"]).args(paths.into_iter().map(literal))
    }

    /// Gives git these records on its standard input, each ended by NUL.
    pub fn input<R: AsRef<[u8]>>(mut self, records: impl IntoIterator<Item = R>) -> Self {
        let input = self.input.get_or_insert_default();
        for record in records {
            input.extend_from_slice(record.as_ref());
            input.push(0);
        }
        self
    }

    pub fn run(self) -> Result<()> {
        self.bytes().map(drop)
    }

    pub fn bytes(self) -> Result<Vec<u8>> {
        self.bytes_allowing(0)
    }

    /// For commands that exit with `code` to say "none".
    pub fn bytes_allowing(self, code: i32) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.stream(code, |output| Ok(output.read_to_end(&mut bytes).map(drop)?))?;
        Ok(bytes)
    }

    pub fn line(self) -> Result<String> {
        Ok(String::from_utf8_lossy(&self.bytes()?).trim_end().to_owned())
    }

    /// Calls `each` with every record of the output, without holding them all.
    pub fn records(self, separator: u8, mut each: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
        self.stream(0, |output| output.split(separator).try_for_each(|record| each(&record?)))
    }

    /// Leaves the terminal to git, which then uses the user's pager and colours.
    pub fn on_terminal(mut self) -> Result<ExitStatus> {
        self.command.status().map_err(|error| self.not_started(error))
    }

    fn stream(
        mut self,
        allowed: i32,
        read: impl FnOnce(&mut dyn BufRead) -> Result<()>,
    ) -> Result<()> {
        let stdin = if self.input.is_some() { Stdio::piped() } else { Stdio::null() };
        let child = self.command.stdin(stdin).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
        let mut child = child.map_err(|error| self.not_started(error))?;
        let (stdout, mut stderr) =
            child.stdout.take().zip(child.stderr.take()).expect("both are piped");
        let mut complaint = Vec::new();
        let outcome = std::thread::scope(|scope| {
            if let Some((mut stdin, input)) = child.stdin.take().zip(self.input.as_ref()) {
                scope.spawn(move || stdin.write_all(input));
            }
            scope.spawn(|| stderr.read_to_end(&mut complaint));
            read(&mut BufReader::with_capacity(1 << 16, stdout))
        });
        let status = child.wait()?;
        outcome?;
        if status.success() || status.code() == Some(allowed) {
            return Ok(());
        }
        Err(error!("git {} failed: {}", self.subcommand(), last_lines(&complaint, status)))
    }

    fn subcommand(&self) -> String {
        let mut words = self.command.get_args().map(OsStr::to_string_lossy);
        words
            .find(|word| !word.starts_with('-') && !word.contains('='))
            .unwrap_or_default()
            .into_owned()
    }

    fn not_started(&self, error: io::Error) -> Error {
        match self.command.get_current_dir().filter(|directory| !directory.is_dir()) {
            Some(directory) => error!("{} does not exist", directory.display()),
            None if error.kind() == io::ErrorKind::NotFound => missing(),
            None => error!("cannot run git: {error}"),
        }
    }
}

pub(super) fn last_lines(complaint: &[u8], status: ExitStatus) -> String {
    let text = String::from_utf8_lossy(complaint);
    let lines: Vec<&str> = text.lines().filter(|line| !line.trim().is_empty()).collect();
    if lines.is_empty() {
        status.to_string()
    } else {
        lines[lines.len().saturating_sub(8)..].join("\n")
    }
}

pub(super) fn split_nul(bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
    bytes
        .split_inclusive(|byte| *byte == 0)
        .map(|record| record.strip_suffix(b"\0").unwrap_or(record))
}
