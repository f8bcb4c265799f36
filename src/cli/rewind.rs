use std::path::PathBuf;

use serde_json::json;

use super::select;
use super::ui::{Ui, count};
use crate::checkpoint::history;
use crate::error::{Result, error};
use crate::provision::rewind;
use crate::recover::repair::{self, Extent, Survey};
use crate::session::Fleet;

/// Put a session back as a checkpoint has it. The present state is saved first
///
/// CHECKPOINT is an id, a message, or an age such as 10m. The files, the staged state and the branch go back; with
/// paths, only those files. The conversation stays as it is.
#[derive(clap::Args)]
#[command(override_usage = "fleet rewind [OPTIONS] [NAME] <CHECKPOINT> [-- <PATH>...]")]
pub struct Args {
    #[arg(hide = true, required = true, num_args = 1..=2, value_name = "CHECKPOINT")]
    words: Vec<String>,
    /// Only these files or directories
    #[arg(last = true, value_name = "PATH")]
    paths: Vec<PathBuf>,
}

pub fn run(ui: &mut Ui, fleet: &Fleet, mut args: Args) -> Result<()> {
    let session = select::leading(fleet, &mut args.words, 1)?;
    let name = session.name();
    let wanted = match &args.words[..] {
        [wanted] => wanted,
        [] => {
            return Err(error!("no checkpoint was given")
                .hint(format_args!("Run `fleet log {name}` to list the checkpoints"))
                .usage());
        }
        [first, ..] => return fleet.find(first).map(drop),
    };
    let claim = select::claim(fleet, &session)?;
    let paths = select::paths_in(&session.manifest()?.spec.worktree, &args.paths)?;
    let target = history::find(&session, wanted)?;
    if !session.runner_lives()? {
        repair::apply(fleet, &claim, &Survey::default(), Extent::InPlace)?
            .all
            .iter()
            .for_each(|repair| ui.note(format_args!("repair: {repair}")));
    }
    let rewound = rewind::rewind(fleet, &claim, &target, &paths)?;
    let left_alone: Vec<String> = rewound.left_alone.iter().map(ToString::to_string).collect();
    ui.set_json(json!({
        "name": name,
        "commit": target.commit,
        "undo": rewound.before.commit,
        "files": rewound.files_changed,
        "left_alone": left_alone,
    }));
    ui.result(format_args!(
        "Rewound {name} to {}: {} changed",
        target.commit.short(),
        count(rewound.files_changed, "file")
    ));
    if paths.is_empty() && rewound.before.head != target.head {
        ui.result(format_args!(
            "HEAD moved from {} to {}",
            rewound.before.head.short(),
            target.head.short()
        ));
    }
    let is_detached = || {
        session.manifest().is_ok_and(|now| now.checkpoint.is_some_and(|last| last.branch.is_none()))
    };
    if let Some(branch) = target.branch.as_ref().filter(|_| paths.is_empty() && is_detached()) {
        ui.warn(format_args!(
            "HEAD is detached, since {branch} has moved on or is checked out elsewhere"
        ));
    }
    ui.result(format_args!("To undo it: fleet rewind {name} {}", rewound.before.commit.short()));
    left_alone.iter().for_each(|path| {
        ui.warn(format_args!("{path} was left alone, since no checkpoint holds what is there"))
    });
    Ok(())
}
