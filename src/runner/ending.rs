//! Whether an agent's end was the user's wish.

use std::time::Duration;

use crate::host::terminal::Ending;
use crate::session::{Exit, Verdict};

/// An agent that ends by itself sooner than this has failed to launch.
pub const PROBATION: Duration = Duration::from_secs(30);

#[derive(Clone, Copy)]
pub struct Circumstances {
    pub ending: Ending,
    pub ran_for: Duration,
    pub stop_was_asked: bool,
    /// HUP or TERM, if either reached the runner.
    pub runner_signal: Option<i32>,
    /// The harness announces a quit by the user, its hooks work, and it announced none.
    pub quit_was_not_announced: bool,
    pub memory_ran_out: bool,
}

fn signal_name(signal: i32) -> String {
    let names = [
        (libc::SIGHUP, "HUP"),
        (libc::SIGINT, "INT"),
        (libc::SIGABRT, "ABRT"),
        (libc::SIGKILL, "KILL"),
        (libc::SIGSEGV, "SEGV"),
        (libc::SIGTERM, "TERM"),
    ];
    names
        .iter()
        .find(|(number, _)| *number == signal)
        .map_or(format!("signal {signal}"), |(_, name)| format!("SIG{name}"))
}

pub fn judge(it: Circumstances) -> Exit {
    let by_itself = if it.ran_for < PROBATION { Verdict::Failed } else { Verdict::Crashed };
    let outside = [libc::SIGHUP, libc::SIGINT, libc::SIGKILL, libc::SIGTERM];
    // A wrapper reports its child's signal as 128 and the number.
    let signal = match it.ending {
        Ending::Signal(signal) => Some(signal),
        Ending::Code(code) => Some(code - 128).filter(|signal| outside.contains(signal)),
    };
    let (verdict, cause) = match (it.runner_signal, signal, it.ending) {
        _ if it.stop_was_asked => (Verdict::Stopped, "`fleet stop` ended it".to_owned()),
        (Some(libc::SIGHUP), ..) => (Verdict::Crashed, "its terminal closed (SIGHUP)".to_owned()),
        (Some(signal), ..) => {
            (Verdict::Crashed, format!("it was shut down ({})", signal_name(signal)))
        }
        (_, Some(libc::SIGKILL), _) if it.memory_ran_out => {
            (by_itself, "it was killed when memory ran out (OOM)".to_owned())
        }
        (_, Some(signal), _) | (_, _, Ending::Signal(signal)) => (
            if outside.contains(&signal) { Verdict::Crashed } else { by_itself },
            format!("it was killed by {}", signal_name(signal)),
        ),
        (_, _, Ending::Code(0)) if it.quit_was_not_announced => {
            (by_itself, "it exited with code 0, but the user had not quit".to_owned())
        }
        (_, _, Ending::Code(0)) => (Verdict::Stopped, "it was closed (exit code 0)".to_owned()),
        (_, _, Ending::Code(code)) => (by_itself, format!("it exited with code {code}")),
    };
    Exit { verdict, cause }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_users_wish_is_a_stop() {
        let quit = Circumstances {
            ending: Ending::Code(0),
            ran_for: Duration::from_secs(1),
            stop_was_asked: false,
            runner_signal: None,
            quit_was_not_announced: false,
            memory_ran_out: false,
        };
        let killed = Circumstances { ending: Ending::Signal(libc::SIGKILL), ..quit };
        for (circumstances, verdict, cause) in [
            (quit, Verdict::Stopped, "closed"),
            (Circumstances { stop_was_asked: true, ..killed }, Verdict::Stopped, "fleet stop"),
            (
                Circumstances { runner_signal: Some(libc::SIGTERM), ..quit },
                Verdict::Crashed,
                "SIGTERM",
            ),
            (
                Circumstances { quit_was_not_announced: true, ..quit },
                Verdict::Failed,
                "had not quit",
            ),
            (Circumstances { ending: Ending::Code(7), ..quit }, Verdict::Failed, "code 7"),
            (
                Circumstances { ending: Ending::Code(7), ran_for: PROBATION, ..quit },
                Verdict::Crashed,
                "code 7",
            ),
            (Circumstances { ending: Ending::Code(137), ..quit }, Verdict::Crashed, "SIGKILL"),
            (
                Circumstances { ending: Ending::Signal(libc::SIGSEGV), ..quit },
                Verdict::Failed,
                "SIGSEGV",
            ),
            (killed, Verdict::Crashed, "SIGKILL"),
            (Circumstances { memory_ran_out: true, ..killed }, Verdict::Failed, "OOM"),
        ] {
            let exit = judge(circumstances);
            assert!(
                exit.verdict == verdict && exit.cause.contains(cause),
                "{exit:?} should be {verdict:?}, {cause}"
            );
        }
    }
}
