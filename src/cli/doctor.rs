use serde_json::json;

use super::select::Selector;
use super::ui::{GREEN, RED, Ui, YELLOW, count, harmless};
use crate::error::Result;
use crate::recover::doctor::{self, Check};
use crate::session::Fleet;

/// Check tools, records, refs and repositories, and offer repairs
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    selector: Selector,
    /// Only check
    #[arg(long, short = 'n')]
    dry_run: bool,
}

pub fn run(ui: &mut Ui, fleet: &Fleet, args: &Args) -> Result<()> {
    let mut checks = doctor::examine(fleet, &args.selector.or_all(fleet)?)?;
    ui.set_json(json!({"checks": checks, "repaired": false}));
    checks.iter().for_each(|check| show(ui, check));
    let repairs = checks.iter().map(|check| check.repairs.len()).sum();
    if checks.iter().any(|check| check.problem.is_some()) || repairs > 0 && args.dry_run {
        ui.set_failed();
    }
    if repairs == 0 || args.dry_run {
        return Ok(());
    }
    ui.confirm(format_args!("Make {}?", count(repairs, "repair")))?;
    doctor::mend(fleet, &mut checks);
    ui.set_json(json!({"checks": checks, "repaired": true}));
    for check in checks.into_iter().filter(|check| !check.repairs.is_empty()) {
        match check.problem {
            Some(problem) => ui.fail(problem),
            None => ui.result(format_args!("Repaired {}", check.subject)),
        }
    }
    Ok(())
}

fn show(ui: &Ui, check: &Check) {
    let (word, style, lines) = match &check.problem {
        Some(problem) => (
            "problem",
            RED,
            [problem.message.clone()]
                .into_iter()
                .chain(problem.hint.iter().map(|hint| format!("hint: {hint}")))
                .collect(),
        ),
        None if check.repairs.is_empty() => ("ok", GREEN, vec![check.found.clone()]),
        None => ("repair", YELLOW, check.repairs.clone()),
    };
    let text = harmless(format_args!("{}: {}", check.subject, lines.join("\n")))
        .replace('\n', &format!("\n{:1$}", "", check.subject.len() + 11));
    ui.styled_result(&format!("{style}{word:7}{style:#}  {text}\n"));
}
