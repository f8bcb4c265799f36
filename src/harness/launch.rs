//! The arguments and files that fleet adds to a launch.

use std::collections::BTreeMap;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::Harness;
use super::render::render;
use crate::error::{Context, Result};
use crate::host::files;

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Launch {
    #[serde(default)]
    assigns_id: bool,
    /// Definitions that every argument and file can use.
    #[serde(default)]
    prelude: String,
    arguments: Vec<Arguments>,
    #[serde(default)]
    files: BTreeMap<String, String>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
struct Arguments {
    when: Option<String>,
    each: Option<String>,
    add: Vec<String>,
}

#[derive(Clone, Serialize)]
pub struct LaunchInputs<'a> {
    pub id: Option<&'a str>,
    pub resuming: bool,
    pub prompt: Option<&'a str>,
    pub worktree: &'a Path,
    /// The directory that the template's files are written to.
    pub files: &'a Path,
    /// The shell command that reports a hook's input to the runner.
    pub hook: &'a str,
}

#[derive(Serialize)]
struct Values<'a> {
    #[serde(flatten)]
    inputs: LaunchInputs<'a>,
    flags: Vec<&'a str>,
}

impl Harness {
    /// An id for a new conversation, if the harness lets its caller choose.
    pub fn new_id(&self) -> Option<String> {
        self.launch.assigns_id.then(|| uuid::Uuid::new_v4().to_string())
    }

    /// Writes the template's files, and returns what goes after `command`.
    pub fn prepare_launch(&self, command: &[String], inputs: &LaunchInputs) -> Result<Vec<String>> {
        // Even after `--`, a prompt of one such word would run the subcommand.
        let padded = inputs
            .prompt
            .filter(|prompt| self.is_subcommand(prompt))
            .map(|prompt| format!("{prompt} "));
        let inputs = LaunchInputs { prompt: padded.as_deref().or(inputs.prompt), ..inputs.clone() };
        let values = Values { flags: self.flags(command), inputs };
        let fill = |source: &str| {
            render(&format!("{}{source}", self.launch.prelude.trim_end()), &values)
                .context(|| format!("the template of {}", self.name))
        };
        for (name, source) in &self.launch.files {
            let path = values.inputs.files.join(name);
            files::create_private_directory(path.parent().unwrap_or(&path))?;
            files::replace(&path, fill(source)?.as_bytes())?;
        }
        // No argument can hold NUL, so it can end each one.
        let group = |Arguments { when, each, add }: &Arguments| {
            let (each, when) =
                (each.as_deref().unwrap_or("[0]"), when.as_deref().unwrap_or("true"));
            format!(
                "{{% for item in {each} %}}{{% if {when} %}}{}\0{{% endif %}}{{% endfor %}}",
                add.join("\0")
            )
        };
        let arguments = fill(&self.launch.arguments.iter().map(group).collect::<String>())?;
        Ok(arguments.split_terminator('\0').map(str::to_owned).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::super::embedded;
    use super::*;

    fn added(harness: &str, command: &str, resuming: bool, prompt: Option<&str>) -> Vec<String> {
        let files = tempfile::tempdir().unwrap();
        let inputs = LaunchInputs {
            id: Some("ID"),
            resuming,
            prompt,
            worktree: Path::new("/w"),
            files: files.path(),
            hook: "CMD",
        };
        let arguments =
            embedded(harness).prepare_launch(&shlex::split(command).unwrap(), &inputs).unwrap();
        arguments
            .iter()
            .map(|argument| argument.replace(files.path().to_str().unwrap(), "FILES"))
            .collect()
    }

    #[test]
    fn a_prompt_is_one_argument_whatever_it_holds() {
        let prompt = "-x {{ id }} \"$(y)\"\n{% z %}\n";
        assert_eq!(
            added("claude", "claude", false, Some(prompt)),
            ["--settings", "FILES/hooks/hooks.json", "--session-id", "ID", "--", prompt]
        );
        assert_eq!(added("claude", "claude", false, Some("agents")).last().unwrap(), "agents ");
    }

    #[test]
    fn the_users_own_flags_are_not_overridden_or_repeated() {
        assert_eq!(
            added("claude", "claude --settings=mine.json", true, None),
            ["--plugin-dir", "FILES", "--resume", "ID"]
        );
        let arguments = added("codex", "codex --no-daemon", true, None);
        assert_eq!(arguments[..2], ["-C", "/w"]);
        assert_eq!(arguments[arguments.len() - 2..], ["resume", "ID"]);
    }
}
