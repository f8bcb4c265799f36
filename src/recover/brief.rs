//! What a recovered agent is told: a note on resume, or a handoff. No model is asked.

use bstr::ByteSlice;
use serde_json::{Value, json};

use crate::config::text;
use crate::error::{Context, Result};
use crate::git::tree;
use crate::harness::render::render;
use crate::harness::transcript::{Kind, Tail};
use crate::session::{Fleet, LaunchKind, Manifest};

const RESUME: (&str, &str) = ("resume.md", include_str!("../../templates/prompts/resume.md"));
const HANDOFF: (&str, &str) = ("handoff.md", include_str!("../../templates/prompts/handoff.md"));
/// Linux takes no longer argument.
const LONGEST: usize = 127 << 10;
const MOST_FILES_LISTED: usize = 60;

pub struct Brief<'a> {
    pub fleet: &'a Fleet,
    /// The manifest before the repairs, and after.
    pub before: &'a Manifest,
    pub now: &'a Manifest,
    pub tail: &'a Tail,
    pub repairs: &'a [String],
}

fn shorten(text: &str, most: usize) -> String {
    let text = text.trim().replace('\0', "");
    if text.len() <= most {
        text
    } else {
        format!("{}…", &text[..text.floor_char_boundary(most)])
    }
}

impl Brief<'_> {
    /// Returns the prompt to launch with, and whether the agent is to wait for the user instead.
    pub fn write(
        &self,
        kind: LaunchKind,
        users_words: Option<&str>,
    ) -> Result<(Option<String>, bool)> {
        let config = self.fleet.config.for_repository(&self.now.spec.repository)?;
        let is_dangerous = self.now.awaits_user
            || self.tail.calls_in_flight().any(|call| config.is_destructive(&call.text));
        if kind == LaunchKind::Resume && is_dangerous && users_words.is_none() {
            return Ok((None, true));
        }
        let own = if kind == LaunchKind::Resume { self.note()? } else { self.handoff(kind)? };
        let whole = match (own, users_words) {
            (Some(own), Some(words)) => Some(format!(
                "{}\n\nThe user adds:\n\n{words}",
                shorten(&own, LONGEST.saturating_sub(words.len()))
            )),
            (own, words) => own.or(words.map(str::to_owned)),
        };
        Ok((
            whole.map(|whole| if whole.len() > LONGEST { shorten(&whole, LONGEST) } else { whole }),
            false,
        ))
    }

    fn render(&self, (name, embedded): (&str, &str), mut values: Value) -> Result<String> {
        let in_flight: Vec<String> =
            self.tail.calls_in_flight().take(3).map(|call| shorten(&call.text, 1000)).collect();
        (values["cause"], values["in_flight"]) =
            (json!(self.before.cause_of_end()), json!(in_flight));
        (values["repairs"], values["branch"]) = (json!(self.repairs), json!(self.now.spec.branch));
        let path = self.fleet.config.paths.config.join("prompts").join(name);
        render(text::read_if_present(&path)?.as_deref().unwrap_or(embedded), values)
            .context(|| path.display().to_string())
    }

    /// An agent that was at rest in an unchanged worktree needs no note.
    fn note(&self) -> Result<Option<String>> {
        let turn_was_cut = self.tail.turn_was_cut();
        let database = self.now.spec.repository.open()?;
        let last = self.before.checkpoint.as_ref();
        let branch_moved = last.is_some_and(|last| {
            last.branch
                .as_ref()
                .is_some_and(|branch| database.branch_tip(branch) != Some(last.head))
        });
        let is_needed = turn_was_cut || branch_moved || !self.repairs.is_empty();
        is_needed
            .then(|| {
                self.render(
                    RESUME,
                    json!({"turn_was_cut": turn_was_cut, "branch_moved": branch_moved}),
                )
            })
            .transpose()
    }

    fn handoff(&self, kind: LaunchKind) -> Result<Option<String>> {
        let spec = &self.now.spec;
        let Some(last) = &self.now.checkpoint else { return Ok(spec.prompt.clone()) };
        let database = spec.repository.open()?;
        let is_untouched = last.head == spec.start
            && last.tree == database.tree_of(spec.start)?
            && last.extras.is_none();
        if is_untouched && self.tail.records.is_empty() && !self.now.has_finished_a_turn {
            return Ok(spec.prompt.clone());
        }
        let differences =
            tree::compare(&database, Some(database.tree_of(last.merge_base)?), last.tree)?;
        let describe = |it: &tree::Difference| {
            format!("{} ({})", shorten(&it.path.to_str_lossy(), 150), it.kind())
        };
        let mut changed: Vec<String> =
            differences.iter().take(MOST_FILES_LISTED).map(describe).collect();
        changed.extend(
            differences
                .len()
                .checked_sub(MOST_FILES_LISTED + 1)
                .map(|more| format!("and {} more", more + 1)),
        );
        let commits = spec.repository.summarize_commits(last.merge_base, last.head, 20)?;
        let status_file = tree::find_file(&database, last.tree, b"STATUS.md")
            .and_then(|_| std::fs::read(spec.worktree.join("STATUS.md")).ok());
        let spoken = self.tail.records.iter().filter(|record| {
            matches!(record.kind, Kind::Prompt | Kind::Reply | Kind::Answer)
                && !record.text.is_empty()
        });
        let exchanges: Vec<String> = spoken
            .map(|it| {
                format!(
                    "{}: {}",
                    if it.kind == Kind::Prompt { "User" } else { "Agent" },
                    shorten(&it.text, 800)
                )
            })
            .collect();
        let values = json!({
            "kind": kind,
            "task": spec.prompt,
            "base": last.merge_base.short(),
            "commits": commits.iter().map(|commit| shorten(commit, 120)).collect::<Vec<_>>(),
            "changed": changed,
            "verify": spec.verify,
            "status_file": status_file.map(|bytes| shorten(&bytes.to_str_lossy(), 4000)),
            "exchanges": exchanges[exchanges.len().saturating_sub(6)..],
            "failing": self.tail.failing_loop().map(|(call, result)| json!({
                "call": shorten(&call.text, 1000),
                "result": shorten(&result.text, 1000),
            })),
        });
        self.render(HANDOFF, values).map(Some)
    }
}
