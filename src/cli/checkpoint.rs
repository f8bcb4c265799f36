use serde_json::json;

use super::select::Selector;
use super::ui::Ui;
use super::view;
use crate::error::{Context, Result, error};
use crate::host::parallel;
use crate::launch;
use crate::session::secrets::Secrets;
use crate::session::{Fleet, Trigger};

const LONGEST_MESSAGE: usize = 4096;

/// Save a session's files now. HEAD, the index and the files stay as they are
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    selector: Selector,
    /// A name to find the checkpoint by
    #[arg(long, short, value_name = "TEXT", allow_hyphen_values = true)]
    message: Option<String>,
}

pub fn run(ui: &mut Ui, fleet: &Fleet, args: &Args) -> Result<()> {
    let message = args.message.as_deref().filter(|message| !message.trim().is_empty());
    if message.is_some_and(|message| message.len() > LONGEST_MESSAGE) {
        return Err(error!("the message is longer than the limit of {LONGEST_MESSAGE} bytes")
            .hint("Shorten it")
            .usage());
    }
    let message = message
        .map(|message| Secrets::among(&std::env::vars_os().collect(), |_| false).redact(message));
    let sessions = args.selector.or_current(fleet)?;
    let outcomes = parallel::map(2 * parallel::cores(), &sessions, |session| {
        launch::checkpoint(fleet, session, Trigger::Manual, message.as_deref())
    });
    let mut taken = Vec::new();
    for (session, outcome) in sessions.iter().zip(outcomes) {
        match outcome.context(|| format!("cannot save {}", session.name())) {
            Ok((checkpoint, is_new)) => {
                let what = if is_new { "saved as" } else { "no change since" };
                let size = if checkpoint.total.files == 0 {
                    String::new()
                } else {
                    format!(" ({})", view::size(checkpoint.total))
                };
                ui.result(format_args!(
                    "{}: {what} {}{size}",
                    session.name(),
                    checkpoint.commit.short()
                ));
                checkpoint.skipped.iter().for_each(|skipped| {
                    ui.result(format_args!("  skipped {}: {}", skipped.path, skipped.reason))
                });
                taken.push((session, checkpoint));
            }
            Err(error) => ui.fail(error.or_hint("Run `fleet doctor`")),
        }
    }
    taken.sort_by_key(|(_, checkpoint)| std::cmp::Reverse(checkpoint.time));
    let objects = taken.iter().map(|(session, checkpoint)| view::checkpoint(session, checkpoint));
    ui.set_json(json!({"checkpoints": objects.collect::<Vec<_>>()}));
    Ok(())
}
