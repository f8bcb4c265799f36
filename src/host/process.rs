//! Finding, identifying and signalling processes.

use std::collections::{HashMap, HashSet};
use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

pub use rustix::process::Signal;
use rustix::process::{Pid, Resource};
use serde::{Deserialize, Serialize};
use sysinfo::{ProcessRefreshKind, ProcessesToUpdate, System, UpdateKind};

use super::os;
pub use super::os::{arguments, facts};

/// What the kernel says of a process that has not ended. A zombie has ended.
pub struct Facts {
    pub parent: u32,
    pub session: u32,
    pub start: u64,
}

/// One process within one boot. The start time tells it from a later owner of its pid.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Identity {
    pub pid: u32,
    pub start: u64,
}

impl Identity {
    pub fn of(pid: u32) -> Option<Self> {
        facts(pid).map(|facts| Self { pid, start: facts.start })
    }

    pub fn is_alive(self) -> bool {
        Self::of(self.pid) == Some(self)
    }

    pub fn signal(self, signal: Signal) {
        if let Some(pid) = Pid::from_raw(self.pid as i32).filter(|_| self.is_alive()) {
            let _ = rustix::process::kill_process(pid, signal);
        }
    }
}

#[cfg(debug_assertions)]
pub fn kill_self() {
    let _ = rustix::process::kill_process(rustix::process::getpid(), Signal::KILL);
}

/// `pid`, its parent, and so on.
pub fn ancestry(pid: u32) -> impl Iterator<Item = (u32, Facts)> {
    let with_facts = |pid| Some((pid, facts(pid)?));
    std::iter::successors(with_facts(pid), move |(_, facts)| {
        Some(facts.parent).filter(|parent| *parent != 0).and_then(with_facts)
    })
}

/// `root` and everything below it, parents first.
pub fn tree(root: u32) -> Vec<u32> {
    let mut pids = vec![root];
    let mut next = 0;
    while let Some(&pid) = pids.get(next) {
        pids.extend(os::children(pid));
        next += 1;
    }
    pids
}

/// Whether no thread at or below `root` is computing or waiting for the disk.
pub fn tree_is_asleep(root: u32) -> bool {
    tree(root).into_iter().all(os::is_asleep)
}

pub(super) fn inspect(which: ProcessesToUpdate, wanted: ProcessRefreshKind) -> System {
    let mut system = System::new().expect("the system lists its processes");
    system.refresh_processes_specifics(which, true, wanted.without_tasks());
    system
}

/// Raises the limit on open files if `count` more would not fit under it.
pub fn allow_open_files(count: usize) {
    let mut limit = rustix::process::getrlimit(Resource::Nofile);
    let wanted = count as u64 + 256;
    if limit.current.is_some_and(|current| current < wanted) {
        limit.current = Some(wanted.min(limit.maximum.unwrap_or(u64::MAX)));
        let _ = rustix::process::setrlimit(Resource::Nofile, limit);
    }
}

pub struct Process {
    pub identity: Identity,
    pub parent: u32,
    pub arguments: Vec<OsString>,
    pub directory: Option<PathBuf>,
    /// The value of the variable that [`Table::read`] was asked for.
    pub marker: Option<String>,
}

/// Every live process at one moment.
pub struct Table {
    /// This process, and those that it runs under.
    pub own: Vec<Process>,
    pub others: Vec<Process>,
}

impl Table {
    pub fn read(marker_variable: &str) -> Self {
        let always = UpdateKind::Always;
        let wanted =
            ProcessRefreshKind::nothing().with_cmd(always).with_cwd(always).with_environ(always);
        let system = inspect(ProcessesToUpdate::All, wanted);
        let own: HashSet<u32> = ancestry(std::process::id()).map(|(pid, _)| pid).collect();
        let prefix = format!("{marker_variable}=");
        let programs = system.processes().values().filter(|process| !process.cmd().is_empty());
        let describe = |process: &sysinfo::Process| {
            let mut environment = process.environ().iter();
            Some(Process {
                identity: Identity::of(process.pid().as_u32())?,
                parent: process.parent().map_or(0, sysinfo::Pid::as_u32),
                arguments: process.cmd().to_vec(),
                directory: process.cwd().map(PathBuf::from),
                marker: environment
                    .find_map(|pair| Some(pair.to_str()?.strip_prefix(&prefix)?.to_owned())),
            })
        };
        let (own, others) =
            programs.filter_map(describe).partition(|process| own.contains(&process.identity.pid));
        Self { own, others }
    }

    /// The processes that `is_root` picks, and everything below them.
    pub fn families(&self, is_root: impl Fn(&Process) -> bool) -> Vec<&Process> {
        let (mut found, rest): (Vec<_>, Vec<_>) =
            self.others.iter().partition(|process| is_root(process));
        let mut children: HashMap<u32, Vec<&Process>> = HashMap::new();
        for process in rest {
            children.entry(process.parent).or_default().push(process);
        }
        let mut next = 0;
        while let Some(process) = found.get(next) {
            found.extend(children.remove(&process.identity.pid).unwrap_or_default());
            next += 1;
        }
        found
    }
}

/// Asks the processes to end, and kills those that have not after `grace`.
pub fn end(processes: &[Identity], grace: Duration) {
    for (signal, patience) in [(Signal::TERM, grace), (Signal::KILL, Duration::from_secs(5))] {
        for process in processes {
            process.signal(signal);
            process.signal(Signal::CONT);
        }
        super::wait_until(patience, || !processes.iter().any(|process| process.is_alive()));
    }
}

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Usage {
    pub processes: usize,
    pub cpu_percent: f32,
    pub memory_bytes: u64,
}

/// What the tree below each root uses, from one short sample for all of them.
pub fn usage(roots: &[u32]) -> Vec<Usage> {
    let trees: Vec<Vec<_>> = roots
        .iter()
        .map(|root| tree(*root).into_iter().map(sysinfo::Pid::from_u32).collect())
        .collect();
    let pids = trees.concat();
    let wanted = ProcessRefreshKind::nothing().with_cpu().with_memory().without_tasks();
    let sample = || inspect(ProcessesToUpdate::Some(&pids), wanted);
    let window = Duration::from_millis(if pids.is_empty() { 0 } else { 100 });
    let before = sample();
    std::thread::sleep(window);
    let after = sample();
    let measure = |tree: &Vec<sysinfo::Pid>| {
        let alive: Vec<_> =
            tree.iter().filter_map(|pid| before.process(*pid).zip(after.process(*pid))).collect();
        let busy_ms: u64 = alive
            .iter()
            .map(|(old, new)| new.accumulated_cpu_time().saturating_sub(old.accumulated_cpu_time()))
            .sum();
        Usage {
            processes: alive.len(),
            cpu_percent: 100.0 * busy_ms as f32 / window.as_millis() as f32,
            memory_bytes: alive.iter().map(|(_, new)| new.memory()).sum(),
        }
    };
    trees.iter().map(measure).collect()
}
