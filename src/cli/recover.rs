use serde_json::json;

use super::select::Selector;
use super::ui::{BOLD, DIM, GREEN, RED, Ui, YELLOW, count, harmless};
use crate::error::{Result, error};
use crate::provision::create::LONGEST_PROMPT;
use crate::recover::decide::Decision;
use crate::recover::{self, Options, Outcome, Plan};
use crate::session::{Fleet, LaunchKind, Phase, Session};
use crate::{git, tmux};

/// Bring sessions back after a crash or reboot: all of them, or the named ones
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    selector: Selector,
    /// Show the plan and change nothing
    #[arg(long, short = 'n')]
    dry_run: bool,
    /// Resume the conversation, restart with a handoff, or replace with one that drops the old plan
    #[arg(long = "as", value_name = "HOW")]
    how: Option<LaunchKind>,
    /// Tell the agents this as they come back
    #[arg(long, short, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: Option<String>,
    /// Resume this one of a session's conversations
    #[arg(long, value_name = "ID", requires = "names", conflicts_with = "how")]
    conversation: Option<String>,
}

pub fn run(ui: &mut Ui, fleet: &Fleet, args: Args) -> Result<()> {
    if args.prompt.as_ref().is_some_and(|prompt| prompt.len() > LONGEST_PROMPT) {
        return Err(error!("the prompt is longer than the limit of {LONGEST_PROMPT} bytes")
            .hint("Put it in a file, and ask the agent to read that"));
    }
    let is_named = !args.selector.names.is_empty();
    let sessions = args.selector.or_all(fleet)?;
    let asked = args.how.or(args.conversation.as_ref().map(|_| LaunchKind::Resume));
    let options = Options {
        is_named,
        asked,
        prompt: args.prompt.filter(|prompt| !prompt.trim().is_empty()),
        conversation: args.conversation,
    };
    let mut plans = plan(fleet, &sessions, &options)?;
    let launches = plans.iter().filter(|plan| plan.outcome == Outcome::Planned).count();
    // Naming a session is consent enough.
    let asks = launches > 0 && !is_named && ui.will_ask();
    if args.dry_run || asks {
        report(ui, &plans, is_named);
    }
    if !args.dry_run {
        if asks {
            ui.confirm(format_args!("Bring back {}?", count(launches, "session")))?;
        }
        carry_out(ui, fleet, &mut plans, &options);
        report(ui, &plans, is_named);
    }
    if plans.iter().any(|plan| matches!(plan.outcome, Outcome::Held | Outcome::Failed)) {
        ui.set_failed();
    }
    Ok(())
}

/// At boot, a service's short `PATH` may hide the git and tmux that the sessions were started with.
pub fn plan(fleet: &Fleet, sessions: &[Session], options: &Options) -> Result<Vec<Plan>> {
    if git::locate().is_err() || tmux::locate().is_err() {
        let saved = sessions
            .iter()
            .filter_map(|session| session.manifest().ok()?.spec.environment.set.remove("PATH"));
        let paths: Vec<String> = std::env::var("PATH")
            .into_iter()
            .chain(saved.collect::<std::collections::BTreeSet<_>>())
            .collect();
        // SAFETY: no other thread is running.
        unsafe { std::env::set_var("PATH", paths.join(":")) };
    }
    recover::plan(fleet, sessions, options)
}

pub fn carry_out(ui: &Ui, fleet: &Fleet, plans: &mut [Plan], options: &Options) {
    let progress = ui.progress(
        "Recovering",
        Some(plans.iter().filter(|plan| plan.outcome == Outcome::Planned).count()),
    );
    recover::carry_out(fleet, plans, options, |_| progress.inc(1));
    progress.finish_and_clear();
}

fn report(ui: &mut Ui, plans: &[Plan], is_named: bool) {
    let describe = |plan: &Plan| {
        let verdict = &plan.verdict;
        json!({
            "name": plan.session.name(),
            "id": plan.session.id.to_string(),
            "decision": verdict.decision,
            "reason": verdict.reason,
            "hint": verdict.hint,
            "repairs": plan.repairs,
            "outcome": plan.outcome,
        })
    };
    ui.set_json(json!({"sessions": plans.iter().map(describe).collect::<Vec<_>>()}));
    let is_noise = |plan: &&Plan| {
        !is_named
            && plan
                .session
                .manifest()
                .is_ok_and(|manifest| matches!(manifest.phase, Phase::Removed { .. }))
    };
    let shown: Vec<&Plan> = plans.iter().filter(|plan| !is_noise(plan)).collect();
    let width = shown.iter().map(|plan| plan.session.name().as_str().len()).max().unwrap_or(0);
    for plan in &shown {
        let (word, style) = match (plan.outcome, plan.verdict.decision) {
            (Outcome::Failed, _) => ("failed".to_owned(), RED),
            (Outcome::Held, _) => ("hold".to_owned(), YELLOW),
            (Outcome::Unchanged, decision) => (decision.to_string(), DIM),
            (Outcome::Planned, decision) => (decision.to_string(), GREEN),
            (Outcome::Launched, Decision::Restart) => ("restarted".to_owned(), GREEN),
            (Outcome::Launched, decision) => (format!("{decision}d"), GREEN),
        };
        let details = plan
            .repairs
            .iter()
            .map(|repair| format!("repair: {repair}"))
            .chain(plan.verdict.hint.iter().map(|hint| format!("hint: {hint}")));
        let text =
            [plan.verdict.reason.clone()].into_iter().chain(details).collect::<Vec<_>>().join("\n");
        let text = harmless(text).replace('\n', &format!("\n{:1$}", "", width + 13));
        ui.styled_result(&format!(
            "{BOLD}{:width$}{BOLD:#}  {style}{word:9}{style:#}  {text}\n",
            plan.session.name().as_str()
        ));
    }
    if shown.is_empty() {
        ui.note("There is no session to recover.");
    }
}
