use indicatif::HumanBytes;
use serde_json::json;

use super::select::Selector;
use super::table::{self, Cell, cell, styled};
use super::ui::{BOLD, DIM, Ui, YELLOW, count, harmless};
use super::view;
use crate::error::Result;
use crate::harness::Activity;
use crate::host::parallel;
use crate::host::process::{self, Usage};
use crate::provision;
use crate::session::status::{State, Status};
use crate::session::{Fleet, environment, secrets::Secrets};

const HEADINGS: [&str; 8] =
    ["NAME", "STATE", "ACTIVITY", "HARNESS", "BRANCH", "CHANGES", "SAVED", "TASK"];
const CONCESSIONS: table::Concessions = &[
    ("TASK", 30),
    ("BRANCH", 14),
    ("TASK", 16),
    ("NAME", 18),
    ("BRANCH", 0),
    ("HARNESS", 0),
    ("TASK", 0),
    ("CHANGES", 0),
    ("SAVED", 0),
    ("NAME", 6),
];

/// Show the sessions, those that need you first; or named ones in detail
#[derive(clap::Args, Default)]
pub struct Args {
    #[command(flatten)]
    selector: Selector,
}

/// The selected sessions. Removed ones show only when they are named.
pub fn gather(fleet: &Fleet, selector: &Selector) -> Result<Vec<Status>> {
    let sessions = selector.or_all(fleet)?;
    let statuses = parallel::map(parallel::cores().min(sessions.len() / 16), sessions, |session| {
        let status = session.status(fleet);
        if !status.manifest.as_ref().is_ok_and(|manifest| provision::is_unsettled(&manifest.phase))
        {
            return Some(status);
        }
        provision::settle_if_abandoned(fleet, &session)
            .unwrap_or(true)
            .then(|| session.status(fleet))
    });
    let is_shown = |status: &Status| {
        !selector.names.is_empty()
            || !status.manifest.as_ref().is_ok_and(|manifest| manifest.is_removed())
    };
    Ok(statuses.into_iter().flatten().filter(is_shown).collect())
}

pub fn run(ui: &mut Ui, fleet: &Fleet, args: &Args) -> Result<()> {
    let mut statuses = gather(fleet, &args.selector)?;
    statuses.sort_by_key(|status| (status.state, status.pulse.activity));
    if !args.selector.names.is_empty() {
        show_details(ui, fleet, &statuses);
    } else if ui.wants_json {
        ui.set_json(json!({"sessions": statuses.iter().map(view::session).collect::<Vec<_>>()}));
    } else if statuses.is_empty() {
        ui.note("No sessions. Start one in a git repository with `fleet new`.");
    } else {
        show_table(ui, &statuses);
    }
    Ok(())
}

fn show_table(ui: &Ui, statuses: &[Status]) {
    let mut uses = std::collections::HashMap::new();
    statuses
        .iter()
        .for_each(|status| *uses.entry(status.session.name().as_str()).or_insert(0) += 1);
    let label = |status: &Status| match &status.manifest {
        Ok(manifest) if uses[status.session.name().as_str()] > 1 => {
            format!("{}/{}", manifest.spec.repository.name(), status.session.name())
        }
        _ => status.session.name().to_string(),
    };
    ui.styled_result(&table::render(
        &HEADINGS,
        statuses.iter().map(|status| row(label(status), status)).collect(),
        CONCESSIONS,
    ));
    for status in statuses {
        view::problems(status)
            .iter()
            .for_each(|problem| ui.warn(format_args!("{}: {problem}", label(status))));
    }
    match statuses.iter().filter(|status| status.state == State::Crashed).count() {
        0 => {}
        crashed => {
            ui.note(format_args!("{} crashed. Run `fleet recover`.", count(crashed, "session")))
        }
    }
}

fn row(label: String, status: &Status) -> Vec<Cell> {
    let manifest = status.manifest.as_ref().ok();
    let last = manifest.and_then(|manifest| manifest.checkpoint.as_ref());
    let activity = status.pulse.activity;
    vec![
        styled(label, BOLD),
        styled(status.state, view::state_style(status.state)),
        if activity == Activity::Unknown {
            styled("-", DIM)
        } else {
            styled(activity, view::activity_style(activity))
        },
        cell(manifest.map_or("-", |manifest| {
            manifest.spec.harness.as_deref().unwrap_or(crate::harness::PLAIN)
        })),
        cell(view::branch(status).unwrap_or("-")),
        cell(last.map_or("-".to_owned(), |last| view::size(last.total))),
        match last {
            Some(last) if status.pulse.checkpoint_error.is_some() => {
                styled(view::age(last.time), YELLOW)
            }
            _ => cell(last.map_or("-".to_owned(), |last| view::age(last.time))),
        },
        cell(manifest.map(|manifest| manifest.task()).unwrap_or_default()),
    ]
}

fn show_details(ui: &mut Ui, fleet: &Fleet, statuses: &[Status]) {
    let processes = |status: &Status| {
        status
            .manifest
            .as_ref()
            .ok()?
            .processes()
            .filter(|_| status.state == State::Running)
            .cloned()
    };
    let agent = |status: &Status| Some(processes(status)?.agent?.pid);
    let mut usages =
        process::usage(&statuses.iter().filter_map(agent).collect::<Vec<_>>()).into_iter();
    let secrets = Secrets::among(&environment::inherited(fleet), |_| false);
    let mut objects = Vec::new();
    for status in statuses {
        let usage = agent(status).and_then(|_| usages.next());
        let screen = processes(status).and_then(|_| crate::launch::screen(&status.session).ok());
        let output = screen
            .or_else(|| status.session.last_output())
            .map(|output| secrets.redact(&output))
            .filter(|output| !output.is_empty());
        let mut object = view::session(status);
        (object["usage"], object["last_output"]) = (json!(usage), json!(output));
        ui.styled_result(&format!(
            "{}{}",
            if objects.is_empty() { "" } else { "\n" },
            details(fleet, status, usage, output)
        ));
        objects.push(object);
    }
    ui.set_json(json!({"sessions": objects}));
}

fn details(fleet: &Fleet, status: &Status, usage: Option<Usage>, output: Option<String>) -> String {
    let mut fields: Vec<(&str, String)> = Vec::new();
    if let Ok(manifest) = &status.manifest {
        let (spec, paths) = (&manifest.spec, &fleet.config.paths);
        fields.push(if status.state == State::Running {
            ("activity", status.pulse.activity.to_string())
        } else {
            ("cause", manifest.cause_of_end())
        });
        fields.extend(spec.prompt.is_some().then(|| ("task", manifest.task())));
        fields.push((
            "command",
            shlex::try_join(spec.command.iter().map(String::as_str)).unwrap_or_default(),
        ));
        fields.extend([
            ("repository", paths.abbreviate(spec.repository.root())),
            ("worktree", paths.abbreviate(&spec.worktree)),
        ]);
        fields.extend(view::branch(status).map(|branch| ("branch", branch.to_owned())));
        fields.extend(spec.verify.clone().map(|verify| ("verify", verify)));
        fields.extend(manifest.resume_id().map(|id| ("conversation", id.to_owned())));
        fields.extend(
            manifest
                .earlier_conversations
                .iter()
                .rev()
                .take(5)
                .map(|earlier| ("  earlier", earlier.id.clone())),
        );
        if let Some(last) = &manifest.checkpoint {
            fields.extend([
                ("changes", view::size(last.total)),
                ("checkpoint", format!("{}, {}", last.commit.short(), view::age(last.time))),
            ]);
        }
    }
    fields.extend(usage.map(|it| {
        (
            "processes",
            format!(
                "{}, using {:.0}% CPU and {} of memory",
                it.processes,
                it.cpu_percent,
                HumanBytes(it.memory_bytes)
            ),
        )
    }));
    fields.extend(view::problems(status).into_iter().map(|problem| ("problem", problem)));
    let lines: Vec<&str> = output.iter().flat_map(|output| output.lines()).collect();
    fields.extend(
        (!lines.is_empty())
            .then(|| ("last output", lines[lines.len().saturating_sub(15)..].join("\n"))),
    );
    let style = view::state_style(status.state);
    let mut text =
        format!("{BOLD}{}{BOLD:#}  {style}{}{style:#}\n", status.session.name(), status.state);
    for (label, value) in fields {
        text += &format!(
            "  {DIM}{label:<13}{DIM:#}{}\n",
            harmless(value).replace('\n', &format!("\n{:15}", ""))
        );
    }
    text
}
