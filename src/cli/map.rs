use std::collections::BTreeMap;

use serde_json::json;

use super::select::Selector;
use super::ui::{BOLD, DIM, Ui, harmless};
use super::{status, view};
use crate::error::Result;
use crate::host;
use crate::session::Fleet;
use crate::session::status::Status;

/// Show every session as a tree: task, place, branch and conversation
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    selector: Selector,
}

pub fn run(ui: &mut Ui, fleet: &Fleet, args: &Args) -> Result<()> {
    let (statuses, host) = (status::gather(fleet, &args.selector)?, host::host_name());
    if ui.wants_json {
        ui.set_json(json!({"host": host, "sessions": statuses.iter().map(view::session).collect::<Vec<_>>()}));
        return Ok(());
    }
    let mut repositories: BTreeMap<String, Vec<&Status>> = BTreeMap::new();
    for status in &statuses {
        let root = status
            .manifest
            .as_ref()
            .map(|manifest| fleet.config.paths.abbreviate(manifest.spec.repository.root()));
        repositories
            .entry(root.unwrap_or_else(|_| "(unknown repository)".to_owned()))
            .or_default()
            .push(status);
    }
    let mut text = format!("{BOLD}{}{BOLD:#}\n", harmless(host));
    for ((fork, trunk), (root, statuses)) in branches(repositories.len()).zip(&repositories) {
        text += &format!("{fork}{BOLD}{}{BOLD:#}\n", harmless(root));
        for ((fork, twig), status) in branches(statuses.len()).zip(statuses) {
            let style = view::state_style(status.state);
            text += &format!(
                "{trunk}{fork}{BOLD}{}{BOLD:#}  {style}{}{style:#}\n",
                status.session.name(),
                status.state
            );
            for (label, value) in facts(fleet, status) {
                text += &format!(
                    "{trunk}{twig}{DIM}{label:<13}{DIM:#}{}\n",
                    harmless(value).replace('\n', " ")
                );
            }
        }
    }
    ui.styled_result(&text);
    Ok(())
}

/// For each of `count` children, what goes before its own line and before the lines under it.
fn branches(count: usize) -> impl Iterator<Item = (&'static str, &'static str)> {
    (1..=count).map(move |place| if place == count { ("└─ ", "   ") } else { ("├─ ", "│  ") })
}

fn facts(fleet: &Fleet, status: &Status) -> Vec<(&'static str, String)> {
    let Ok(manifest) = &status.manifest else { return Vec::new() };
    let spec = &manifest.spec;
    let all = [
        ("task", Some(manifest.task()).filter(|task| !task.is_empty())),
        ("worktree", Some(fleet.config.paths.abbreviate(&spec.worktree))),
        ("branch", view::branch(status).map(str::to_owned)),
        (
            "conversation",
            spec.harness.as_ref().map(|harness| {
                format!("{harness} {}", manifest.resume_id().unwrap_or("(none yet)"))
            }),
        ),
        ("verify", spec.verify.clone()),
    ];
    all.into_iter().filter_map(|(label, value)| Some((label, value?))).collect()
}
