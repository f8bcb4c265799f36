//! Agent programs, as data. Outside this module and `templates/`, none is known by name.

mod command;
mod hooks;
mod launch;
mod pattern;
pub mod render;
mod store;
pub mod transcript;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

pub use hooks::{Activity, Meaning};
pub use launch::LaunchInputs;
use serde::Deserialize;
pub use store::Found;

use crate::config::{Paths, text};
use crate::error::{Result, error};
use crate::host::files;

const EMBEDDED: [(&str, &str); 2] = [
    ("claude", include_str!("../../templates/harnesses/claude.toml")),
    ("codex", include_str!("../../templates/harnesses/codex.toml")),
];

/// What `--harness` takes to keep a command from being recognised as a harness.
pub const PLAIN: &str = "plain";

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Harness {
    #[serde(skip)]
    pub name: String,
    pub programs: Vec<String>,
    pub install: Option<String>,
    #[serde(default)]
    command: command::Syntax,
    launch: launch::Launch,
    #[serde(default)]
    pub environment: Environment,
    #[serde(default)]
    hooks: hooks::Hooks,
    pub store: store::Store,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Environment {
    pub set: BTreeMap<String, String>,
    pub unset: Vec<String>,
    pub routing: Vec<String>,
    secret: Vec<String>,
    secret_named_by: Option<SecretNames>,
    /// Variables that the harness gives its children, and that no new agent may inherit.
    pub marks: Vec<String>,
    /// Ordinary variables that it overrides for its children.
    pub set_beside_marks: Vec<String>,
}

/// Where the harness's own configuration names the variable that holds its key.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
struct SecretNames {
    files: String,
    pattern: pattern::Expression,
}

impl Harness {
    /// Whether a word of a command line starts this harness: a path to it, or an npm package.
    pub fn is_program(&self, word: &str) -> bool {
        let name = word.rsplit('/').next().unwrap_or(word);
        let name = name.split('@').next().unwrap_or(name);
        let name = [".exe", ".js", ".mjs", ".cjs"]
            .iter()
            .find_map(|suffix| name.strip_suffix(suffix))
            .unwrap_or(name);
        let is_one_word = !word.contains(char::is_whitespace) || Path::new(word).is_file();
        self.programs.iter().any(|program| program == name) && is_one_word
    }

    /// Whether a process is this harness, or an interpreter that runs it.
    pub fn is_process(&self, arguments: &[OsString]) -> bool {
        let mut words = arguments.iter().take(2).filter_map(|word| word.to_str());
        words.next().is_some_and(|program| self.is_program(program))
            || words.next().is_some_and(|script| script.contains('/') && self.is_program(script))
    }

    pub fn secret_variables(&self, home: &Path, command: &[String]) -> Vec<String> {
        let mut names = self.environment.secret.clone();
        if let Some(SecretNames { files, pattern }) = &self.environment.secret_named_by {
            let texts =
                store::matching(home, files).filter_map(|path| std::fs::read_to_string(path).ok());
            for text in texts.chain(command.iter().cloned()) {
                names.extend(
                    pattern
                        .0
                        .captures_iter(&text)
                        .filter_map(|found| Some(found.get(1)?.as_str().to_owned())),
                );
            }
        }
        names
    }
}

/// The embedded templates, and those in the config directory, which replace them by name.
pub struct Harnesses {
    directory: PathBuf,
    /// A broken template stays an error of its own, so that it holds only its own sessions.
    templates: Vec<(String, Result<Harness>)>,
}

impl Harnesses {
    pub fn load(paths: &Paths) -> Self {
        let directory = paths.config.join("harnesses");
        let own = files::entries(&directory)
            .filter_map(|file| Some(file.file_name().to_str()?.strip_suffix(".toml")?.to_owned()));
        let mut own: Vec<String> = own
            .filter(|name| {
                !name.starts_with('.') && EMBEDDED.iter().all(|(known, _)| known != name)
            })
            .collect();
        own.sort();
        let names = EMBEDDED.iter().map(|(name, _)| name.to_string()).chain(own);
        let read = |name: &String| {
            let path = directory.join(format!("{name}.toml"));
            let embedded =
                EMBEDDED.iter().find(|(known, _)| known == name).map(|(_, source)| *source);
            let own = text::read_if_present(&path)?;
            let harness = text::parse_toml(own.as_deref().or(embedded).unwrap_or_default(), &path)?;
            Ok(Harness { name: name.clone(), ..harness })
        };
        Self { templates: names.map(|name| (name.clone(), read(&name))).collect(), directory }
    }

    pub fn get(&self, name: &str) -> Result<&Harness> {
        let (_, template) =
            self.templates.iter().find(|(known, _)| known == name).ok_or_else(|| {
                let known: Vec<&str> =
                    self.templates.iter().map(|(name, _)| name.as_str()).collect();
                error!("there is no harness {name:?}").hint(format_args!(
                    "Use one of {}, or describe it in {}/{name}.toml",
                    known.join(", "),
                    self.directory.display()
                ))
            })?;
        template.as_ref().map_err(Clone::clone)
    }

    pub fn usable(&self) -> impl Iterator<Item = &Harness> {
        self.templates.iter().filter_map(|(_, template)| template.as_ref().ok())
    }

    pub fn faults(&self) -> impl Iterator<Item = &crate::error::Error> {
        self.templates.iter().filter_map(|(_, template)| template.as_ref().err())
    }

    /// The harness that a command line starts, behind any wrapper.
    pub fn recognise(&self, command: &[String]) -> Result<Option<&Harness>> {
        let found =
            command.iter().find_map(|word| self.usable().find(|harness| harness.is_program(word)));
        match (found, self.faults().next()) {
            // The broken template may be the one that would have known the command.
            (None, Some(fault)) => Err(fault.clone()),
            _ => Ok(found),
        }
    }
}

#[cfg(test)]
pub fn embedded(name: &str) -> Harness {
    Harnesses::load(&crate::config::Config::defaults().paths).get(name).unwrap().clone()
}
