use std::cell::RefCell;
use std::path::PathBuf;

use serde_json::json;

use super::ui::Ui;
use super::{attach, view};
use crate::config::text;
use crate::error::{Context, Result, error};
use crate::provision::create::{self, LONGEST_PROMPT, Request, Start};
use crate::session::Fleet;
use crate::session::environment::PROMPT_VARIABLE;
use crate::session::status::State;

/// Start an agent in its own worktree, branch and tmux session
#[derive(clap::Args)]
pub struct Args {
    /// The session's name [default: the first words of the prompt]
    name: Option<String>,
    /// The agent program, or `plain` for a command that is none
    #[arg(long)]
    harness: Option<String>,
    /// A set of harness, command and variables from the config
    #[arg(long)]
    profile: Option<String>,
    /// The task. It is sent once, and never again on resume
    #[arg(long, short, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: Option<String>,
    /// Read the task from a file, or from standard input with `-`
    #[arg(long, value_name = "FILE", conflicts_with = "prompt")]
    prompt_file: Option<PathBuf>,
    /// The command that shows the task is done. It is recorded, and goes into a handoff
    #[arg(long, value_name = "CMD")]
    verify: Option<String>,
    /// A variable for this and every later launch. For a secret, export it and give only its name
    #[arg(long, value_name = "K[=V]")]
    env: Vec<String>,
    /// The commit to start the new branch at [default: HEAD]
    #[arg(long, value_name = "REF")]
    base: Option<String>,
    /// Work on this branch: a local one, else a remote's, else a new one
    #[arg(long, conflicts_with = "base")]
    branch: Option<String>,
    /// Attach to the session [default: on a terminal, unless there is a prompt]
    #[arg(long)]
    attach: bool,
    /// Do not attach
    #[arg(long, short, conflicts_with = "attach")]
    detach: bool,
    /// The whole command line, wrapper included
    #[arg(last = true)]
    command: Vec<String>,
}

pub fn run(ui: &mut Ui, fleet: &Fleet, args: Args) -> Result<()> {
    let request = Request {
        directory: std::env::current_dir().context(|| "cannot tell the current directory")?,
        name: args.name.map(|name| name.parse()).transpose()?,
        start: args.base.map(Start::Base).or(args.branch.map(Start::Branch)).unwrap_or(Start::Head),
        harness: args.harness,
        profile: args.profile,
        command: args.command,
        prompt: args.prompt_file.map(read_prompt).transpose()?.or(args.prompt),
        verify: args.verify,
        env: args.env.iter().map(|pair| parse_variable(pair)).collect::<Result<_>>()?,
    };
    let spinner = RefCell::new(None);
    let created = create::create(fleet, &request, &|has_begun| {
        spinner
            .replace(has_begun.then(|| ui.progress("Checking out files", None)))
            .inspect(|done| done.finish_and_clear());
    })?;
    let status = created.session.status(fleet);
    ui.set_json(json!({"sessions": [view::session(&status)]}));
    let spec = status.manifest?.spec;
    let program = spec.harness.as_ref().unwrap_or(&spec.command[0]);
    ui.result(format_args!(
        "Started {}: {program} on {}, from {}",
        spec.name, spec.branch, created.base
    ));
    ui.result(format_args!("  {}", fleet.config.paths.abbreviate(&spec.worktree)));
    created.choice.inspect(|why| ui.note(format_args!("Chose {program}: {why}.")));
    created.hook_failure.inspect(|failure| ui.warn(failure));
    if spec.harness.is_none() {
        ui.note("This is a plain session: it can be restarted, but not resumed.");
        spec.prompt.as_ref().inspect(|_| {
            ui.note(format_args!(
                "The command finds its prompt in the file that ${PROMPT_VARIABLE} names."
            ))
        });
    }
    let attaches_by_default =
        ui.is_on_terminal() && !ui.wants_json && spec.prompt.is_none() && !args.detach;
    if (args.attach || attaches_by_default) && status.state == State::Running {
        return attach::show(ui, &created.session);
    }
    Ok(())
}

fn read_prompt(file: PathBuf) -> Result<String> {
    let read = || match file.to_str() {
        Some("-") => text::read_limited(std::io::stdin(), LONGEST_PROMPT),
        _ => text::read_limited(std::fs::File::open(&file)?, LONGEST_PROMPT),
    };
    let prompt = read().and_then(|text| {
        if text.trim().is_empty() {
            Err(error!("it is empty"))
        } else {
            Ok(text.trim_end().to_owned())
        }
    });
    prompt
        .context(|| format!("cannot use {} as the prompt", file.display()))
        .map_err(|error| error.or_hint("Correct `--prompt-file`, or give the task with `--prompt`"))
}

/// The error does not repeat the argument, which may hold a secret.
fn parse_variable(pair: &str) -> Result<(String, Option<String>)> {
    let (name, value) =
        pair.split_once('=').map_or((pair, None), |(name, value)| (name, Some(value.to_owned())));
    if name.is_empty()
        || name.starts_with(|first: char| first.is_ascii_digit())
        || !name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
    {
        return Err(error!("an `--env` does not begin with the name of a variable")
            .hint("Write `--env NAME=VALUE` or `--env NAME`")
            .usage());
    }
    Ok((name.to_owned(), value))
}
