use serde_json::json;

use super::select::{self, Selector};
use super::ui::{Ui, count};
use crate::error::Result;
use crate::host::parallel;
use crate::provision::gc::RETENTION_DAYS;
use crate::provision::remove::{self, Inventory, OnLoss};
use crate::recover::repair::{self, Extent, Survey};
use crate::session::{Fleet, Session};

const MOST_IGNORED_LISTED: usize = 20;

/// Stop and save a session, then remove its worktree and branch. `recover NAME` undoes it
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    selector: Selector,
    /// Remove it even if something that no checkpoint can hold is lost
    #[arg(long, short)]
    force: bool,
}

pub fn run(ui: &mut Ui, fleet: &Fleet, args: &Args) -> Result<()> {
    let sessions = args.selector.or_current(fleet)?;
    if args.selector.picks_many() && !sessions.is_empty() {
        let names: Vec<&str> = sessions.iter().map(|session| session.name().as_str()).collect();
        ui.confirm(format_args!(
            "Remove {} ({})?",
            count(sessions.len(), "session"),
            names.join(", ")
        ))?;
    }
    // The directory that the user stands in may be about to go.
    let here = std::env::current_dir().unwrap_or_default();
    let remove = |session: &Session| -> Result<Option<Inventory>> {
        let claim = select::claim(fleet, session)?;
        if session.manifest()?.is_removed() {
            return Ok(None);
        }
        let repair = || repair::apply(fleet, &claim, &Survey::default(), Extent::InPlace).map(drop);
        remove::remove(
            fleet,
            &claim,
            if args.force { OnLoss::Accept } else { OnLoss::Refuse },
            repair,
        )
        .map(Some)
    };
    let mut objects = Vec::new();
    for (session, outcome) in
        sessions.iter().zip(parallel::map(2 * parallel::cores(), &sessions, remove))
    {
        let name = session.name();
        match outcome {
            Ok(Some(Inventory { checkpoint, lost, ignored, left })) => {
                let undo = if checkpoint.is_some() {
                    format!(" For {RETENTION_DAYS} days, `fleet recover {name}` brings it back.")
                } else {
                    String::new()
                };
                ui.result(format_args!("Removed {name}.{undo}"));
                left.iter().for_each(|path| {
                    ui.warn(format_args!(
                        "{} is not fleet's to delete, or could not be deleted, and is still there",
                        path.display()
                    ))
                });
                lost.iter().for_each(|lost| {
                    ui.result(format_args!("  lost {}: {}", lost.path, lost.reason))
                });
                if !ignored.is_empty() {
                    let more = if ignored.len() > MOST_IGNORED_LISTED { ", …" } else { "" };
                    ui.result(format_args!(
                        "  ignored by git, and not saved: {}{more}",
                        ignored[..ignored.len().min(MOST_IGNORED_LISTED)].join(", ")
                    ));
                }
                objects.push(json!({"name": name, "checkpoint": checkpoint.map(|it| it.commit), "lost": lost, "ignored": ignored}));
            }
            Ok(None) => ui.result(format_args!("{name} was already removed.")),
            Err(error) => ui.fail(error),
        }
    }
    if !here.exists() {
        ui.note("The current directory was in a removed worktree; change to another.");
    }
    ui.set_json(json!({"sessions": objects}));
    Ok(())
}
