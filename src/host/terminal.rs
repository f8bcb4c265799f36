//! Running a child as the terminal's foreground job, or far from any terminal.

use std::io;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};

use rustix::process::{self, Pid, Signal, WaitOptions};
use rustix::{stdio, termios};

/// A process that leads its own group.
pub struct Job(Pid);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Ending {
    Code(i32),
    Signal(i32),
}

impl Job {
    /// In the runner's own group, Ctrl-Z would stop the runner too and nobody could continue them.
    pub fn start_in_foreground(command: &mut Command) -> io::Result<Self> {
        // SAFETY: the closure makes only async-signal-safe calls.
        unsafe {
            command.pre_exec(|| {
                process::setpgid(None, None)?;
                libc::signal(libc::SIGTTOU, libc::SIG_IGN);
                termios::tcsetpgrp(stdio::stdin(), process::getpid())?;
                libc::signal(libc::SIGTTOU, libc::SIG_DFL);
                Ok(())
            });
        }
        Ok(Self(Pid::from_child(&command.spawn()?)))
    }

    pub fn pid(&self) -> u32 {
        self.0.as_raw_pid() as u32
    }

    pub fn signal_group(&self, signal: Signal) {
        let _ = process::kill_process_group(self.0, signal);
    }

    /// Reaps the job if it has ended, and continues it if it has stopped.
    pub fn poll(&self) -> io::Result<Option<Ending>> {
        let Some((_, status)) =
            process::waitpid(Some(self.0), WaitOptions::NOHANG | WaitOptions::UNTRACED)?
        else {
            return Ok(None);
        };
        if status.stopped() {
            self.signal_group(Signal::CONT);
        }
        Ok(status
            .exit_status()
            .map(Ending::Code)
            .or(status.terminating_signal().map(Ending::Signal)))
    }
}

/// The width of the terminal on standard output, if it is one.
pub fn width() -> Option<usize> {
    termios::tcgetwinsize(stdio::stdout())
        .ok()
        .map(|size| usize::from(size.ws_col))
        .filter(|width| *width > 0)
}

static INTERRUPTED: AtomicBool = AtomicBool::new(false);

/// From now on Ctrl-C ends only children, and this process finds out by [`was_interrupted`].
pub fn defer_interrupts() {
    extern "C" fn note(_: libc::c_int) {
        INTERRUPTED.store(true, Ordering::Relaxed);
        // SAFETY: `signal` is async-signal-safe. A second Ctrl-C ends the process.
        unsafe { libc::signal(libc::SIGINT, libc::SIG_DFL) };
    }
    // SAFETY: the handler is async-signal-safe.
    unsafe { libc::signal(libc::SIGINT, note as *const () as libc::sighandler_t) };
}

pub fn was_interrupted() -> bool {
    INTERRUPTED.load(Ordering::Relaxed)
}

pub fn is_hung_up() -> bool {
    termios::tcgetattr(stdio::stdin()).is_err()
}

/// Starts a process that outlives this one and its terminal.
pub fn start_detached(command: &mut Command) -> io::Result<()> {
    // SAFETY: `setsid` is async-signal-safe.
    unsafe { command.pre_exec(|| Ok(process::setsid().map(drop)?)) };
    command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()).spawn().map(drop)
}
