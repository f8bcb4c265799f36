//! A scratch home, a repository and a private tmux server. Nothing comes from the real environment.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use serde_json::Value;
use sysinfo::{Pid, ProcessRefreshKind, ProcessStatus, ProcessesToUpdate, System, UpdateKind};

use crate::machine::Machine;

const STANDIN_TEMPLATE: &str = include_str!("../../examples/standin/harness.toml");
const GIT_CONFIG: &str = "[user]\nname = Test\nemail = test@example.invalid\n[init]\ndefaultBranch = main\n[protocol \"file\"]\nallow = always\n[advice]\nsparseIndexExpanded = false\n";

#[derive(Clone)]
pub struct Programs {
    pub fleet: PathBuf,
    pub standin: PathBuf,
}

pub struct World {
    pub root: PathBuf,
    pub home: PathBuf,
    pub repo: PathBuf,
    pub env: BTreeMap<OsString, OsString>,
    machine: Option<Machine>,
    _scratch: tempfile::TempDir,
}

#[derive(Debug)]
pub struct Ran {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Ran {
    pub fn of(command: &mut Command) -> Self {
        let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        Self {
            code: output.status.code(),
            stdout: text(&output.stdout),
            stderr: text(&output.stderr),
        }
    }

    #[track_caller]
    pub fn ok(self) -> Self {
        assert_eq!(self.code, Some(0), "{}{}", self.stdout, self.stderr);
        self
    }

    /// Checks the exit code, and that the output has each of `words`.
    #[track_caller]
    pub fn says(self, code: i32, words: &[&str]) -> Self {
        let output = format!("{}{}", self.stdout, self.stderr);
        assert!(
            self.code == Some(code) && words.iter().all(|words| output.contains(words)),
            "wanted {code} and {words:?}, got {:?}:\n{output}",
            self.code
        );
        self
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|_| panic!("not JSON: {self:?}"))
    }
}

/// Waits for a condition, and panics if it has not come after a long time.
#[track_caller]
pub fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < Duration::from_secs(90), "never happened: {what}");
        std::thread::sleep(
            (start.elapsed() / 10).clamp(Duration::from_millis(2), Duration::from_millis(100)),
        );
    }
}

fn send(signal: i32, pid: u32) {
    // SAFETY: the call takes no pointers.
    unsafe { libc::kill(pid as i32, signal) };
}

impl World {
    /// A world with nothing in its home yet.
    pub fn empty(programs: &Programs) -> Self {
        // tmux's socket is in here, and its path must be short.
        let scratch =
            tempfile::TempDir::with_prefix_in("fleet-", "/tmp").expect("/tmp is writable");
        let root = scratch.path().canonicalize().expect("it exists");
        let (home, bin) = (root.join("home"), root.join("bin"));
        [&home, &bin]
            .into_iter()
            .try_for_each(fs::create_dir)
            .expect("the scratch directory is writable");
        let env =
            [("HOME", home.as_path()), ("TMPDIR", &root), ("TMUX_TMPDIR", &root), ("PATH", &bin)]
                .map(|(name, path)| (name.into(), path.into()));
        let mut world = Self {
            repo: home.join("project"),
            root,
            home,
            env: env.into(),
            machine: None,
            _scratch: scratch,
        };
        for (name, value) in [
            ("SHELL", "/bin/sh"),
            ("LANG", "C.UTF-8"),
            ("TERM", "xterm-256color"),
            ("GIT_CONFIG_NOSYSTEM", "1"),
        ] {
            world.set(name, value);
        }
        world.install("fleet", &programs.fleet);
        world.install("standin", &programs.standin);
        // Only these are on PATH, so that an agent that is installed on this machine is never started.
        let tools = "git git-lfs git-crypt git-upload-pack tmux node sh bash env cat cp mv rm ln ls mkdir rmdir chmod touch sleep seq head tail tr sed grep find \
                     sort wc cut date true false kill nice nohup setsid truncate dd basename dirname uname mktemp printf expr xargs id ps";
        for (tool, path) in
            tools.split_whitespace().filter_map(|tool| Some((tool, which::which(tool).ok()?)))
        {
            world.install(tool, &path);
        }
        world
    }

    /// A world with a small repository, and the stand-in as a harness.
    pub fn new(programs: &Programs) -> Self {
        let world = Self::empty(programs);
        world.furnish();
        world
    }

    pub fn furnish(&self) {
        self.write(self.home.join(".gitconfig"), GIT_CONFIG);
        self.write(self.home.join(".config/fleet/harnesses/standin.toml"), STANDIN_TEMPLATE);
        self.init_repository(&self.repo, "");
    }

    pub fn init_repository(&self, path: &Path, options: &str) {
        for (name, text) in [
            ("README.md", "hello\n"),
            ("src/lib.rs", "one\ntwo\n"),
            (".gitignore", "build/\n*.log\n*.tmp\n"),
        ] {
            self.write(path.join(name), text);
        }
        self.sh(path, &format!("git init -q {options} && git add -A && git commit -qm start"));
    }

    /// git has had the reftable format since 2.45.
    pub fn has_reftable(&self) -> bool {
        Ran::of(self.command(&self.root, "git").args([
            "init",
            "-q",
            "--ref-format=reftable",
            "probe",
        ]))
        .code
            == Some(0)
    }

    pub fn install(&self, name: &str, program: &Path) {
        symlink(program, self.root.join("bin").join(name)).expect("the name is free");
    }

    pub fn set(&mut self, name: &str, value: impl AsRef<OsStr>) {
        self.env.insert(name.into(), value.as_ref().to_owned());
    }

    pub fn unset(&mut self, name: &str) {
        self.env.remove(OsStr::new(name));
    }

    pub fn write(&self, path: impl AsRef<Path>, bytes: impl AsRef<[u8]>) {
        let path = path.as_ref();
        fs::create_dir_all(path.parent().expect("it has a parent"))
            .and_then(|()| fs::write(path, bytes))
            .expect("the world is writable");
    }

    pub fn write_script(&self, path: impl AsRef<Path>, body: &str) {
        // Written by another process: a descriptor that a forked child still held would make it "busy".
        self.write(path.as_ref().with_extension("draft"), format!("#!/bin/sh\n{body}\n"));
        Ran::of(
            self.command(&self.root, "cp")
                .arg(path.as_ref().with_extension("draft"))
                .arg(path.as_ref()),
        )
        .ok();
        fs::remove_file(path.as_ref().with_extension("draft"))
            .and_then(|()| fs::set_permissions(path, fs::Permissions::from_mode(0o755)))
            .expect("it was just made");
    }

    pub fn configure(&self, text: &str) {
        self.write(self.home.join(".config/fleet/config.toml"), text);
    }

    pub fn command(&self, directory: &Path, program: &str) -> Command {
        let program = self.root.join("bin").join(program);
        let mut command = match &self.machine {
            Some(machine) => machine.enter(directory),
            None => Command::new(&program),
        };
        command
            .args(self.machine.is_some().then_some(&program))
            .current_dir(directory)
            .env_clear()
            .envs(&self.env)
            .stdin(Stdio::null());
        command
    }

    /// Runs a shell script that must succeed, and returns its trimmed output.
    #[track_caller]
    pub fn sh(&self, directory: &Path, script: &str) -> String {
        Ran::of(self.command(directory, "sh").args(["-ec", script]))
            .ok()
            .stdout
            .trim_end()
            .to_owned()
    }

    /// `line` is split into words as a shell would.
    pub fn fleet_command(&self, directory: &Path, line: &str) -> Command {
        let mut command = self.command(directory, "fleet");
        command.args(shlex::split(line).expect("the quotes are balanced"));
        command
    }

    pub fn fleet_in(&self, directory: &Path, line: &str) -> Ran {
        Ran::of(&mut self.fleet_command(directory, line))
    }

    pub fn fleet(&self, line: &str) -> Ran {
        self.fleet_in(if self.repo.exists() { &self.repo } else { &self.home }, line)
    }

    /// Runs `fleet new`, and returns the worktree.
    #[track_caller]
    pub fn start(&self, arguments: &str) -> PathBuf {
        self.fleet(&format!("new --json {arguments}")).ok().json()["sessions"][0]["worktree"]
            .as_str()
            .expect("it has a worktree")
            .into()
    }

    pub fn sessions(&self) -> Vec<Value> {
        self.fleet("status --json").json()["sessions"].as_array().expect("it is a list").clone()
    }

    #[track_caller]
    pub fn session(&self, name: &str) -> Value {
        self.sessions()
            .into_iter()
            .find(|session| session["name"] == name)
            .unwrap_or_else(|| panic!("there is no session {name}"))
    }

    #[track_caller]
    pub fn await_field(&self, name: &str, field: &str, value: &str) {
        eventually(&format!("the {field} of {name} is {value}"), || {
            self.session(name)[field] == value
        });
    }

    /// The directory of a session's records.
    pub fn records(&self, name: &str) -> PathBuf {
        self.home
            .join(".local/state/fleet/sessions")
            .join(self.session(name)["id"].as_str().expect("it has an id"))
    }

    pub fn tmux(&self, arguments: &[&str]) -> Ran {
        Ran::of(self.command(&self.root, "tmux").args(arguments))
    }

    pub fn pane(&self, name: &str) -> String {
        self.session(name)["tmux"]["pane"]
            .as_str()
            .unwrap_or_else(|| panic!("{name} is not running"))
            .to_owned()
    }

    pub fn screen(&self, name: &str) -> String {
        self.tmux(&["capture-pane", "-p", "-S", "-200", "-t", &self.pane(name)]).stdout
    }

    pub fn type_line(&self, name: &str, line: &str) {
        let pane = self.pane(name);
        self.tmux(&["send-keys", "-t", &pane, "-l", line, ";", "send-keys", "-t", &pane, "Enter"])
            .ok();
    }

    /// Gives the stand-in a prompt, and waits for the end of its turn.
    pub fn tell(&self, name: &str, prompt: &str) {
        let turns = || self.screen(name).lines().filter(|line| *line == "done").count();
        let before = turns();
        self.type_line(name, prompt);
        eventually(&format!("{name} finishes its turn"), || turns() > before);
    }

    /// Every launch of the stand-in, oldest first.
    pub fn launches(&self) -> Vec<Value> {
        let log = fs::read_to_string(self.home.join("launches.jsonl")).unwrap_or_default();
        log.lines().filter_map(|line| serde_json::from_str(line).ok()).collect()
    }

    /// The processes that this world started, known by its HOME, with their arguments.
    pub fn processes(&self) -> Vec<(u32, String)> {
        let system = self.inspect();
        let line = |process: &sysinfo::Process| {
            process.cmd().join(OsStr::new(" ")).to_string_lossy().into_owned()
        };
        self.own(&system).map(|process| (process.pid().as_u32(), line(process))).collect()
    }

    fn inspect(&self) -> System {
        let mut system = System::new().expect("the system lists its processes");
        let wanted = ProcessRefreshKind::nothing()
            .with_environ(UpdateKind::Always)
            .with_cmd(UpdateKind::Always)
            .without_tasks();
        system.refresh_processes_specifics(ProcessesToUpdate::All, true, wanted);
        system
    }

    fn own<'a>(&self, system: &'a System) -> impl Iterator<Item = &'a sysinfo::Process> {
        let mark = OsString::from(format!("HOME={}", self.home.display()));
        system.processes().values().filter(move |process| {
            process.status() != ProcessStatus::Zombie && process.environ().contains(&mark)
        })
    }

    /// Signals those of this world's processes that `pick` chooses by pid.
    pub fn signal(&self, signal: i32, pick: impl Fn(u32) -> bool) {
        for (pid, _) in self.processes().into_iter().filter(|(pid, _)| pick(*pid)) {
            send(signal, pid);
        }
    }

    fn freeze(&self) {
        // A parent that waits for a stopped child to `exec` never stops itself.
        let is_still = |process: &sysinfo::Process| {
            matches!(
                process.status(),
                ProcessStatus::Stop | ProcessStatus::UninterruptibleDiskSleep
            )
        };
        // Repeated, since tmux and runners continue a child that stops before they do.
        eventually("everything stops", || {
            self.signal(libc::SIGSTOP, |_| true);
            self.own(&self.inspect()).all(is_still)
        });
        self.signal(libc::SIGSTOP, |_| true);
    }

    /// Runs `look` while nothing else moves. `git fsck` takes a concurrent write for damage.
    pub fn while_frozen<T>(&self, look: impl FnOnce() -> T) -> T {
        self.freeze();
        let seen = look();
        self.signal(libc::SIGCONT, |_| true);
        seen
    }

    /// Kills everything, with no chance to save.
    pub fn crash(&self) {
        loop {
            self.freeze();
            let mut own: Vec<u32> = self.processes().into_iter().map(|(pid, _)| pid).collect();
            if own.is_empty() {
                return;
            }
            // Youngest first: the death of a parent would wake its stopped children.
            own.sort_by_key(|pid| std::cmp::Reverse(*pid));
            own.iter().for_each(|pid| send(libc::SIGKILL, *pid));
            eventually("the killed processes end", || {
                let system = self.inspect();
                own.iter()
                    .filter_map(|pid| system.process(Pid::from_u32(*pid)))
                    .all(|process| process.status() == ProcessStatus::Zombie)
            });
        }
    }

    /// From now on, everything runs in a machine of its own.
    pub fn boot(&mut self) {
        self.power_off();
        self.machine = Some(Machine::boot(&self.root));
    }

    pub fn power_off(&mut self) {
        self.machine = None;
    }

    /// Outside a machine, only a debug build of fleet can be told that the boot id changed.
    pub fn reboot(&mut self) {
        if self.machine.is_some() {
            return self.boot();
        }
        self.crash();
        self.set("FLEET_FAULT_BOOT_ID", fastrand::u64(..).to_string());
    }
}

impl Drop for World {
    fn drop(&mut self) {
        self.power_off();
        self.crash();
    }
}
