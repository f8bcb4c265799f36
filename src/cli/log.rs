use std::cmp::Reverse;

use jiff::Timestamp;
use serde_json::json;

use super::select::Selector;
use super::table::{self, Cell, cell, styled};
use super::ui::{DIM, Ui, YELLOW};
use super::view;
use crate::error::Result;
use crate::session::{Event, Fleet, LaunchKind, Phase, Session};

/// List a session's checkpoints and events, newest first
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    selector: Selector,
    /// Show only the newest COUNT
    #[arg(long, short = 'n', value_name = "COUNT")]
    limit: Option<usize>,
}

pub fn run(ui: &mut Ui, fleet: &Fleet, args: &Args) -> Result<()> {
    let sessions = args.selector.or_current(fleet)?;
    let (mut checkpoints, mut events) = (Vec::new(), Vec::new());
    for session in &sessions {
        match session.history(|entry| {
            events.extend(describe(&entry.event).map(|text| (entry.time, session, text)))
        }) {
            Ok(found) => {
                checkpoints.extend(found.into_iter().map(|checkpoint| (session, checkpoint)))
            }
            Err(error) => ui.fail(error),
        }
    }
    let limit = args.limit.unwrap_or(usize::MAX);
    checkpoints.sort_by_key(|(_, checkpoint)| checkpoint.time);
    events.sort_by_key(|(time, ..)| *time);
    let (checkpoints, events) =
        (checkpoints.iter().rev().take(limit), events.iter().rev().take(limit));
    if ui.wants_json {
        let checkpoints: Vec<_> = checkpoints
            .map(|(session, checkpoint)| view::checkpoint(session, checkpoint))
            .collect();
        let events: Vec<_> = events
            .map(
                |(time, session, text)| json!({"name": session.name(), "time": time, "text": text}),
            )
            .collect();
        ui.set_json(json!({"checkpoints": checkpoints, "events": events}));
        return Ok(());
    }
    let zone = jiff::tz::TimeZone::system();
    let row = |time: Timestamp, session: &Session, rest: [Cell; 4]| {
        let start =
            [cell(time.to_zoned_datetime(zone.clone()).strftime("%Y-%m-%d %H:%M:%S"))].into_iter();
        (
            time,
            start
                .chain((sessions.len() > 1).then(|| cell(session.name())))
                .chain(rest)
                .collect::<Vec<_>>(),
        )
    };
    let checkpoints = checkpoints.map(|(session, it)| {
        row(
            it.time,
            session,
            [
                styled(it.commit.short(), YELLOW),
                cell(it.trigger),
                cell(view::size(it.step)),
                cell(it.messages.join("; ")),
            ],
        )
    });
    let mut rows: Vec<_> = events
        .map(|(time, session, text)| {
            row(*time, session, [cell(""), cell(""), cell(""), styled(text, DIM)])
        })
        .chain(checkpoints)
        .collect();
    rows.sort_by_key(|(time, _)| Reverse(*time));
    let headings: Vec<&str> = ["TIME"]
        .into_iter()
        .chain((sessions.len() > 1).then_some("NAME"))
        .chain(["CHECKPOINT", "TRIGGER", "CHANGE", "NOTE"])
        .collect();
    ui.styled_result(&table::render(
        &headings,
        rows.into_iter().take(limit).map(|(_, row)| row).collect(),
        &[("NOTE", 16)],
    ));
    Ok(())
}

/// The events that mean something to a user.
fn describe(event: &Event) -> Option<String> {
    Some(match event {
        Event::Began { manifest } if manifest.phase == Phase::Creating => {
            format!("created on {}", manifest.spec.branch)
        }
        Event::Launching { kind: LaunchKind::First, .. } => "launched".to_owned(),
        Event::Launching { kind, .. } => format!("launched again: {kind}"),
        Event::Conversation { conversation, .. } if conversation.was_prompted => {
            format!("prompted in conversation {}", conversation.id)
        }
        Event::Conversation { conversation, .. } => format!("in conversation {}", conversation.id),
        Event::StopAsked => "asked to stop".to_owned(),
        Event::Exited { exit } => format!("ended: {}", exit.cause),
        Event::Repaired { repairs } => format!("repaired: {}", repairs.join("; ")),
        Event::Entered { phase: Phase::Rewinding { to, .. } } => {
            format!("rewound to {}", to.short())
        }
        Event::Entered { phase: Phase::Removed { .. } } => "removed".to_owned(),
        Event::SecretsAccepted { .. } => "took a secret with a new value".to_owned(),
        _ => return None,
    })
}
