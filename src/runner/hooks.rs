//! Whose hook is calling.

use crate::harness::Harness;
use crate::host::process;

/// One process between a hook and the runner.
struct Link {
    is_harness: bool,
    session: u32,
}

/// Whether `peer` is a hook of the launch's own harness, and not of an agent that the agent started.
pub fn is_from_own_harness(harness: &Harness, peer: u32) -> bool {
    let mut chain = Vec::new();
    for (pid, facts) in process::ancestry(peer).skip(1) {
        if pid == std::process::id() {
            return is_one_run(&chain);
        }
        chain.push(Link {
            is_harness: harness.is_process(&process::arguments(pid)),
            session: facts.session,
        });
    }
    false
}

/// A shell that `exec`s a nested agent leaves no gap, but harnesses give tools a session of their own.
fn is_one_run(chain: &[Link]) -> bool {
    let Some(first) = chain.iter().position(|link| link.is_harness) else { return true };
    let last = chain.iter().rposition(|link| link.is_harness).unwrap_or(first);
    chain[first..=last].iter().all(|link| link.is_harness && link.session == chain[first].session)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_nested_agent_breaks_the_run() {
        let accepts = |chain: &[(bool, u32)]| {
            is_one_run(
                &chain
                    .iter()
                    .map(|&(is_harness, session)| Link { is_harness, session })
                    .collect::<Vec<_>>(),
            )
        };
        assert!(accepts(&[(false, 9), (true, 1), (true, 1), (false, 1)]));
        assert!(!accepts(&[(false, 1), (true, 1), (false, 1), (true, 1)]));
        assert!(!accepts(&[(true, 2), (true, 1)]));
    }
}
