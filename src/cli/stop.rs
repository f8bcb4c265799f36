use serde_json::json;

use super::select::{self, Selector};
use super::ui::Ui;
use super::view;
use crate::error::Result;
use crate::host::parallel;
use crate::launch;
use crate::session::{Fleet, Session, Trigger};

/// End a session's agent and save its work. `recover` then leaves it alone
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    selector: Selector,
}

pub fn run(ui: &mut Ui, fleet: &Fleet, args: &Args) -> Result<()> {
    let sessions = args.selector.or_current(fleet)?;
    let stop = |session: &Session| -> Result<bool> {
        let claim = select::claim(fleet, session)?;
        let changed = launch::stop(&claim)?;
        // No runner was there to save it. One whose worktree is gone is stopped all the same.
        if changed && session.manifest()?.exit().is_none() {
            let _ = launch::checkpoint(fleet, session, Trigger::Exit, None);
        }
        Ok(changed)
    };
    for (session, outcome) in sessions.iter().zip(parallel::map(16, &sessions, stop)) {
        match outcome {
            Ok(true) => ui.result(format_args!(
                "Stopped {0}. `fleet attach {0}` brings it back.",
                session.name()
            )),
            Ok(false) => ui.result(format_args!("{} was already stopped.", session.name())),
            Err(error) => ui.fail(error),
        }
    }
    let objects = sessions.iter().map(|session| view::session(&session.status(fleet)));
    ui.set_json(json!({"sessions": objects.collect::<Vec<_>>()}));
    Ok(())
}
