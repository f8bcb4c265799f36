//! Starting a runner, talking to it, and stopping it.

mod call;
pub mod leftovers;
pub mod protocol;
mod start;
mod stop;

pub use call::{Liveness, checkpoint, liveness, report_hook, screen};
pub use start::{Request, find_program, restore_tmux_socket, start};
pub use stop::stop;

/// The hidden subcommands by which fleet runs itself.
pub const RUN_COMMAND: &str = "__run";
pub const HOOK_COMMAND: &str = "__hook";

/// How long an agent has to end after it was asked to.
pub const GRACE: std::time::Duration = std::time::Duration::from_secs(5);
