//! When an agent that has called no hook counts as up.

use std::time::{Duration, Instant};

use crate::host::process;

/// A starting agent works without a break, so this many looks in a row find it asleep only after.
const QUIET_LOOKS: u32 = 5;
const SHORTEST_PAUSE: Duration = Duration::from_millis(1);

pub struct Readiness {
    started: Instant,
    /// A command that never rests, such as a build, is taken to be up by now.
    deadline: Instant,
    /// Sleep then proves nothing: the agent may be waiting for its login to be renewed.
    awaits_hook: bool,
    quiet_looks: u32,
}

impl Readiness {
    pub fn new(is_harness: bool, awaits_hook: bool) -> Self {
        let started = Instant::now();
        let patience = Duration::from_millis(if is_harness { 5000 } else { 200 });
        Self { started, deadline: started + patience, awaits_hook, quiet_looks: 0 }
    }

    pub fn next_look(&self) -> Instant {
        match self.quiet_looks {
            _ if self.awaits_hook => self.deadline,
            // Looking at a busy agent more often would only slow its start.
            0 => Instant::now() + (self.started.elapsed() / 16).max(SHORTEST_PAUSE),
            _ => Instant::now() + SHORTEST_PAUSE,
        }
    }

    pub fn look(&mut self, agent: u32) -> bool {
        self.quiet_looks = if process::tree_is_asleep(agent) { self.quiet_looks + 1 } else { 0 };
        self.quiet_looks >= QUIET_LOOKS || Instant::now() >= self.deadline
    }
}
