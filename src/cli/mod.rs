//! The command line: parse, call, print. One file per command.

mod attach;
mod checkpoint;
mod diff;
mod doctor;
mod gc;
mod log;
mod map;
mod new;
mod recover;
mod rewind;
mod rm;
mod select;
mod status;
mod stop;
mod table;
mod ui;
mod view;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};
use ui::Ui;

use crate::error::Result;
use crate::git::{ObjectId, Repository};
use crate::launch::{self, HOOK_COMMAND, RUN_COMMAND};
use crate::provision::spare;
use crate::runner;
use crate::session::Fleet;

const GROUPS: [(&str, &[&str]); 4] = [
    ("Commands", &["new", "status", "checkpoint", "recover"]),
    ("Work", &["attach", "stop"]),
    ("Review", &["diff", "log", "rewind", "rm"]),
    ("The fleet", &["map", "gc", "doctor"]),
];

/// Run many AI coding agents at once, and get their work back after any crash
#[derive(Parser)]
#[command(name = "fleet", version, max_term_width = 110)]
struct Cli {
    #[command(subcommand)]
    command: Option<Command>,
    /// Print one JSON object
    #[arg(long, global = true, display_order = 100)]
    json: bool,
    /// Go ahead without asking
    #[arg(long, short, global = true, display_order = 100)]
    yes: bool,
}

#[derive(Subcommand)]
enum Command {
    New(new::Args),
    Status(status::Args),
    Checkpoint(checkpoint::Args),
    Recover(recover::Args),
    Attach(attach::Args),
    Stop(stop::Args),
    Diff(diff::Args),
    Log(log::Args),
    Rewind(rewind::Args),
    Rm(rm::Args),
    Map(map::Args),
    Gc(gc::Args),
    Doctor(doctor::Args),
    #[command(name = RUN_COMMAND, hide = true)]
    Run {
        session: PathBuf,
    },
    #[command(name = spare::BUILD_COMMAND, hide = true)]
    Spare {
        common_dir: Option<PathBuf>,
        model: Option<PathBuf>,
        commit: Option<String>,
    },
}

pub fn main() -> ExitCode {
    match std::env::args_os().nth(1) {
        // An agent waits for every hook, so this comes before any other work.
        Some(first) if first == HOOK_COMMAND => {
            launch::report_hook();
            return ExitCode::SUCCESS;
        }
        _ => {}
    }
    let cli = Cli::from_arg_matches(&with_grouped_help(Cli::command()).get_matches())
        .unwrap_or_else(|error| error.exit());
    let command = cli.command.unwrap_or_else(|| Command::Status(status::Args::default()));
    let list = match command {
        Command::Checkpoint(_) | Command::Log(_) => "checkpoints",
        _ => "sessions",
    };
    let mut ui = Ui::new(cli.json, cli.yes, list);
    let outcome = run(&mut ui, command);
    ui.finish(outcome)
}

fn run(ui: &mut Ui, command: Command) -> Result<()> {
    // A runner takes its settings from the environment that it is sent, not from tmux's.
    if let Command::Run { session } = &command {
        return runner::run(session);
    }
    let fleet = &Fleet::open()?;
    match command {
        Command::New(args) => new::run(ui, fleet, args),
        Command::Status(args) => status::run(ui, fleet, &args),
        Command::Checkpoint(args) => checkpoint::run(ui, fleet, &args),
        Command::Recover(args) => recover::run(ui, fleet, args),
        Command::Attach(args) => attach::run(ui, fleet, &args),
        Command::Stop(args) => stop::run(ui, fleet, &args),
        Command::Diff(args) => diff::run(ui, fleet, args),
        Command::Log(args) => log::run(ui, fleet, &args),
        Command::Rewind(args) => rewind::run(ui, fleet, args),
        Command::Rm(args) => rm::run(ui, fleet, &args),
        Command::Map(args) => map::run(ui, fleet, &args),
        Command::Gc(args) => gc::run(ui, fleet, &args),
        Command::Doctor(args) => doctor::run(ui, fleet, &args),
        Command::Spare { common_dir, model, commit } => {
            let commit = commit.map(|commit| commit.parse::<ObjectId>()).transpose()?;
            spare::build(
                &fleet.config,
                common_dir.zip(model).zip(commit).map(|((common_dir, model), commit)| {
                    (Repository { common_dir }, model, commit)
                }),
            )
        }
        Command::Run { .. } => unreachable!("it returned above"),
    }
}

/// clap has headings for options but not for subcommands.
fn with_grouped_help(command: clap::Command) -> clap::Command {
    let (header, literal) =
        (*command.get_styles().get_header(), *command.get_styles().get_literal());
    let mut template = String::from("{about}\n\n{usage-heading} {usage}\n");
    for (heading, names) in GROUPS {
        template += &format!("\n{header}{heading}:{header:#}\n");
        for subcommand in names.iter().filter_map(|name| command.find_subcommand(name)) {
            template += &format!(
                "  {literal}{:<11}{literal:#} {}\n",
                subcommand.get_name(),
                subcommand.get_about().unwrap_or_default()
            );
        }
    }
    command.help_template(format!("{template}\n{header}Options:{header:#}\n{{options}}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn help_lists_every_command() {
        let command = Cli::command();
        let visible: Vec<&str> = command
            .get_subcommands()
            .filter(|it| !it.is_hide_set())
            .map(clap::Command::get_name)
            .collect();
        assert_eq!(visible, GROUPS.map(|(_, names)| names).concat());
        command.clone().debug_assert();
    }
}
