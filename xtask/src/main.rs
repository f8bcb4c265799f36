//! The project's own commands: `cargo xtask --help`.

mod bench;
mod demo;
mod e2e;
mod harnesses;
mod mock_model;
mod power;
mod tools;
mod torture;

use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;
use clap::Parser;
use tools::Profile;
use xtask::machine;

#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Run the unit and integration tests, in their own PID namespace where there are any
    Test {
        /// Passed to `cargo test`
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        arguments: Vec<String>,
    },
    /// Crash three stand-in agents and bring them back, in a scratch home
    Demo,
    /// Crash and recover the real Claude Code and Codex against a mock model (Linux)
    E2e {
        /// Run only the scenarios whose name has this in it
        only: Option<String>,
    },
    /// Cut the power to a scratch disk again and again (Linux, as root)
    Torture(torture::Args),
    /// Time fleet beside git, tmux, workmux and worktrunk (Linux)
    Bench(bench::Args),
    #[command(hide = true)]
    MockModel { log: PathBuf },
}

fn main() -> Result<()> {
    match Task::parse() {
        Task::Test { arguments } => test(&arguments),
        Task::Demo => demo::run(),
        Task::E2e { only } => e2e::run(only.as_deref().unwrap_or_default()),
        Task::Torture(args) => torture::run(&args),
        Task::Bench(args) => bench::run(&args),
        Task::MockModel { log } => mock_model::serve(&log),
    }
}

fn test(arguments: &[String]) -> Result<()> {
    tools::require(&["git", "tmux", "git-lfs", "git-crypt"])?;
    tools::build(Profile::Debug)?;
    tools::run(tools::cargo().args(["test", "--workspace", "--no-run"]))?;
    let mut command =
        if machine::is_available() { machine::unshare() } else { Command::new("env") };
    // The shell stays as process 1, to reap the orphans that the tests make.
    command.args([
        "sh",
        "-c",
        r#""$@"; exit"#,
        "sh",
        env!("CARGO"),
        "test",
        "--workspace",
        "--offline",
    ]);
    // Most tests wait on timers, not on the processor.
    let threads = std::env::var("RUST_TEST_THREADS").unwrap_or_else(|_| "6".to_owned());
    tools::run(
        command.args(arguments).env("RUST_TEST_THREADS", threads).current_dir(tools::project()),
    )
}
