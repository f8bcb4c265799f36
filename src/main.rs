//! fleet runs many AI coding agents at once, and brings their work back after any crash.
//!
//! `docs/architecture.md` has the layers: a module imports only from those listed after it.

mod cli;

mod provision;
mod recover;

mod launch;
mod runner;

mod checkpoint;
mod config;
mod harness;
mod session;

mod git;
mod host;
mod tmux;

mod error;
mod fault;

fn main() -> std::process::ExitCode {
    cli::main()
}
