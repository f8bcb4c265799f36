use indicatif::HumanBytes;
use serde_json::json;

use super::table::{self, cell};
use super::ui::{Ui, count};
use crate::error::Result;
use crate::provision::gc::{self, Chore, Holding};
use crate::session::Fleet;

/// Show what fleet holds on disk, and delete what has expired
#[derive(clap::Args)]
pub struct Args {
    /// Show, and delete nothing
    #[arg(long, short = 'n')]
    dry_run: bool,
    /// Forget one removed session for good, with its checkpoints and fleet's copy of its conversation
    #[arg(long, value_name = "NAME")]
    purge: Option<String>,
}

pub fn run(ui: &mut Ui, fleet: &Fleet, args: &Args) -> Result<()> {
    let holdings = match &args.purge {
        Some(name) => vec![gc::to_purge(fleet, name)?],
        None => gc::survey(fleet)?,
    };
    let actions =
        |holding: &Holding| holding.chores.iter().map(Chore::describe).collect::<Vec<_>>();
    let describe = |it: &Holding| {
        let (name, what) = (&it.name, &it.description);
        json!({"name": name, "what": what, "bytes": it.bytes, "actions": actions(it)})
    };
    let items: Vec<_> = holdings.iter().map(describe).collect();
    ui.set_json(json!({"items": items, "applied": false}));
    let rows = holdings.iter().map(|it| {
        vec![
            cell(&it.name),
            cell(&it.description),
            cell(HumanBytes(it.bytes)),
            cell(actions(it).join("; ")),
        ]
    });
    ui.styled_result(&table::render(
        &["NAME", "WHAT", "DISK", "TO DO"],
        rows.collect(),
        &[("NAME", 20)],
    ));
    ui.result(format_args!(
        "{} in all, not counting checkpoints, which are objects in each repository.",
        HumanBytes(holdings.iter().map(|it| it.bytes).sum())
    ));
    let chores: Vec<&Chore> = holdings.iter().flat_map(|holding| &holding.chores).collect();
    if chores.is_empty() {
        ui.note("Nothing has expired.");
    }
    if chores.is_empty() || args.dry_run {
        return Ok(());
    }
    ui.confirm(format_args!(
        "Carry out {}? This cannot be undone.",
        count(chores.len(), "action")
    ))?;
    for error in chores.iter().filter_map(|chore| chore.carry_out().err()) {
        ui.fail(error);
    }
    ui.set_json(json!({"items": items, "applied": true}));
    ui.note("Done. git deletes the freed objects in its own time; `git gc --prune=now` does it at once, if no agent is running.");
    Ok(())
}
