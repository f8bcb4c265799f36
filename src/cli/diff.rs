use std::path::PathBuf;

use bstr::ByteSlice;
use serde_json::json;

use super::select;
use super::ui::Ui;
use crate::checkpoint::{self, history};
use crate::error::{Result, error};
use crate::git::{self, Link, tree};
use crate::launch;
use crate::session::{Fleet, Trigger};

/// Show a session's changes, untracked files included
///
/// With no checkpoint, shows everything since the merge base. With one, what has changed since it. With two, the
/// change between them. A checkpoint is an id, a message, or an age such as 10m.
#[derive(clap::Args)]
#[command(override_usage = "fleet diff [OPTIONS] [NAME] [FROM [TO]] [-- <PATH>...]")]
pub struct Args {
    #[arg(hide = true, num_args = 0..=3)]
    words: Vec<String>,
    /// Show only how much each file changed
    #[arg(long)]
    stat: bool,
    /// Only these files or directories
    #[arg(last = true, value_name = "PATH")]
    paths: Vec<PathBuf>,
}

pub fn run(ui: &mut Ui, fleet: &Fleet, mut args: Args) -> Result<()> {
    let session = select::leading(fleet, &mut args.words, 0)?;
    let manifest = session.manifest()?;
    let (worktree, database) = (session.worktree(&manifest.spec), manifest.spec.repository.open()?);
    let mut paths = select::paths_in(&worktree.path, &args.paths)?;
    if paths.iter().any(|path| path.is_empty()) {
        paths.clear();
    }
    let named: Vec<_> =
        args.words.iter().map(|word| history::find(&session, word)).collect::<Result<_>>()?;
    let to = match (&named[..], &manifest.checkpoint) {
        ([_, _, _, ..], _) => {
            return Err(error!("a diff is between two checkpoints at most")
                .hint("Put paths after `--`")
                .usage());
        }
        ([_, to], _) => to.clone(),
        (_, Some(last)) if worktree.link() != Link::Sound => {
            ui.note(format_args!(
                "The worktree is not there, so this shows the last checkpoint, {}.",
                last.commit.short()
            ));
            last.clone()
        }
        _ => launch::checkpoint(fleet, &session, Trigger::Auto, None)?.0,
    };
    let from = named.first().map_or_else(
        || checkpoint::merge_base(&database, &manifest.spec, to.head),
        |from| from.commit,
    );
    let mut differences = tree::compare(&database, Some(database.tree_of(from)?), to.tree)?;
    differences
        .retain(|it| paths.is_empty() || paths.iter().any(|path| git::is_within(&it.path, path)));
    to.skipped.iter().for_each(|skipped| {
        ui.note(format_args!("Not shown: {} ({})", skipped.path, skipped.reason))
    });
    if ui.wants_json {
        let describe = |it: &tree::Difference| {
            let (added, removed) =
                database.changed_lines(it.old.map(|old| old.id), it.new.map(|new| new.id));
            json!({"path": it.path.to_str_lossy(), "change": it.kind(), "added": added, "removed": removed})
        };
        let files: Vec<_> = differences.iter().map(describe).collect();
        ui.set_json(json!({"name": session.name(), "from": from, "to": to.commit, "files": files}));
    } else if !differences.is_empty() {
        // Checkpoints hold raw bytes, and commits hold converted ones.
        let is_converted = worktree
            .converts_line_endings(&differences.iter().map(|it| &it.path).collect::<Vec<_>>());
        let options: Vec<&str> =
            [args.stat.then_some("--stat"), is_converted.then_some("--ignore-cr-at-eol")]
                .into_iter()
                .flatten()
                .collect();
        manifest.spec.repository.show_diff(&worktree, [from, to.commit], &options, &paths)?;
    }
    Ok(())
}
