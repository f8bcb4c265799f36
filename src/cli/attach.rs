use serde_json::json;

use super::ui::Ui;
use super::{recover, select, view};
use crate::error::{Error, Result, error};
use crate::launch;
use crate::recover::{Options, Outcome};
use crate::session::{Fleet, Session};

/// Show a session's terminal, reviving the session if it is not running
#[derive(clap::Args)]
pub struct Args {
    /// [default: the session of the current directory]
    name: Option<String>,
}

pub fn run(ui: &mut Ui, fleet: &Fleet, args: &Args) -> Result<()> {
    let session = select::one(fleet, args.name.as_deref())?;
    let options = Options { is_named: true, ..Options::default() };
    let mut plans = recover::plan(fleet, std::slice::from_ref(&session), &options)?;
    recover::carry_out(ui, fleet, &mut plans, &options);
    for plan in plans {
        match plan.outcome {
            Outcome::Held | Outcome::Failed => {
                return Err(Error {
                    hint: plan.verdict.hint,
                    ..error!("{} cannot be revived: {}", session.name(), plan.verdict.reason)
                });
            }
            Outcome::Launched => ui.note(format_args!(
                "Revived {} ({}): {}",
                session.name(),
                plan.verdict.decision,
                plan.verdict.reason
            )),
            Outcome::Planned | Outcome::Unchanged => {}
        }
    }
    ui.set_json(json!({"sessions": [view::session(&session.status(fleet))]}));
    show(ui, &session)
}

pub fn show(ui: &Ui, session: &Session) -> Result<()> {
    let name = session.name();
    let pane = session
        .manifest()?
        .processes()
        .map(|processes| processes.pane.clone())
        .filter(|_| launch::liveness(session) != Ok(launch::Liveness::Dead));
    let pane = pane.ok_or_else(|| {
        error!("{name} has ended").hint(format_args!("Run `fleet status {name}` to see why"))
    })?;
    if !ui.is_on_terminal() && !pane.is_on_enclosing_server() {
        return Err(error!("{name} is running, but there is no terminal to show it on")
            .hint(format_args!("Run `fleet attach {name}` in a terminal")));
    }
    if pane.would_nest() {
        ui.note(format_args!("{name} is on another tmux server, so it shows inside this one. To leave, press the prefix key twice and then d."));
    }
    pane.show()?;
    // tmux says the same whether the agent was closed or crashed.
    match session.manifest() {
        Ok(manifest) if manifest.exit().is_some() && !manifest.is_stopped() => Err(error!(
            "{name} crashed: {}",
            manifest.cause_of_end()
        )
        .hint(format_args!(
            "`fleet status {name}` shows its last output, and `fleet recover {name}` brings it back"
        ))),
        _ => Ok(()),
    }
}
