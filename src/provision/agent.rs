//! Choosing what a new session runs, and with which environment.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use super::create::Request;
use crate::config::{Config, Profile};
use crate::error::{Result, error};
use crate::harness::{Harness, PLAIN};
use crate::launch;
use crate::session::Fleet;
use crate::session::environment::{self, COMMON_ROUTING, Prepared, Recipe, Variables};

/// Linux takes 128 KiB in one argument, and a handoff adds to the prompt.
pub const LONGEST_PROMPT: usize = 100_000;

pub struct Agent<'a> {
    pub harness: Option<&'a Harness>,
    /// Why this one, if the user did not say.
    pub reason: Option<&'static str>,
    pub command: Vec<String>,
    pub with_first_prompt: Vec<String>,
    pub programs: Vec<String>,
    pub prompt: Option<String>,
    pub store: Option<PathBuf>,
    pub recipe: Recipe,
    pub environment: Prepared,
}

pub struct Chooser<'a> {
    pub fleet: &'a Fleet,
    pub config: &'a Config,
    pub request: &'a Request,
    pub last_harness: Option<String>,
    /// Whether the new worktree will have a file at this relative path.
    pub is_tracked: &'a dyn Fn(&str) -> bool,
}

impl<'a> Chooser<'a> {
    pub fn choose(&self) -> Result<Agent<'a>> {
        let request = self.request;
        let profile = request
            .profile
            .as_ref()
            .map(|name| self.config.profile(name).cloned())
            .transpose()?
            .unwrap_or_default();
        let mut variables = self.variables(&profile)?;
        let given = if request.command.is_empty() { &profile.command } else { &request.command };
        let (harness, reason) =
            self.harness(request.harness.as_ref().or(profile.harness.as_ref()), given, &variables)?;
        let shell = || {
            std::env::var("SHELL")
                .ok()
                .filter(|shell| !shell.is_empty())
                .unwrap_or_else(|| "/bin/sh".to_owned())
        };
        let default = || {
            vec![
                harness.and_then(|harness| harness.programs.first().cloned()).unwrap_or_else(shell),
            ]
        };
        let mut command = if given.is_empty() { default() } else { given.clone() };
        let programs = self.check_programs(&mut command, harness, &variables)?;

        let (mut prompt, mut with_first_prompt) = (request.prompt.clone(), Vec::new());
        if let Some(harness) = harness {
            let parsed = harness.parse_command(&command)?;
            if parsed.prompt.is_some() && prompt.is_some() {
                return Err(error!("there is a prompt in the command and another beside it")
                    .hint("Give only one of them")
                    .usage());
            }
            (command, with_first_prompt, prompt) =
                (parsed.lasting, parsed.with_first_prompt, prompt.or(parsed.prompt));
        }
        if prompt.as_ref().is_some_and(|prompt| prompt.len() > LONGEST_PROMPT) {
            return Err(error!("the prompt is longer than the limit of {LONGEST_PROMPT} bytes")
                .hint("Put it in a file, and ask the agent to read that"));
        }
        let store = harness.map(|harness| self.store(harness, &command, &mut variables));
        let mut listed: Vec<String> = profile.secret_command.keys().cloned().collect();
        listed.extend(
            harness
                .zip(store.as_ref())
                .into_iter()
                .flat_map(|(harness, store)| harness.secret_variables(store, &command)),
        );
        let routing = harness.into_iter().flat_map(|harness| {
            harness
                .environment
                .routing
                .iter()
                .map(String::as_str)
                .chain(COMMON_ROUTING)
                .chain(["HOME"])
        });
        let asked =
            request.env.iter().map(|(name, _)| name).chain(profile.env.keys()).map(String::as_str);
        let (mut recipe, mut values) = Recipe::capture(
            &variables,
            routing.chain(asked).chain(self.config.routing()).chain(["PATH"]),
            &listed,
        )?;
        recipe.profile = request.profile.clone();

        values.extend(
            Prepared::new(variables.clone(), values.clone()).secrets().lift_from(&mut command),
        );
        let environment = Prepared::new(variables, values);
        let prompt = prompt
            .filter(|prompt| !prompt.trim().is_empty())
            .map(|prompt| environment.secrets().redact(&prompt));
        Ok(Agent {
            harness,
            reason,
            command,
            with_first_prompt,
            programs,
            prompt,
            store,
            recipe,
            environment,
        })
    }

    fn variables(&self, profile: &Profile) -> Result<Variables> {
        let mut variables = environment::inherited(self.fleet);
        for name in profile.env.keys().chain(profile.secret_command.keys()) {
            variables.extend(
                environment::from_profile(profile, name)?.map(|value| (name.into(), value.into())),
            );
        }
        for (name, value) in &self.request.env {
            let value = value.clone().map(Into::into).or_else(|| std::env::var_os(name));
            let value = value.ok_or_else(|| {
                error!("{name} is not set")
                    .hint(format_args!("Export it, or give it a value with `--env {name}=VALUE`"))
            })?;
            variables.insert(name.into(), value);
        }
        Ok(variables)
    }

    fn harness(
        &self,
        named: Option<&String>,
        command: &[String],
        variables: &Variables,
    ) -> Result<(Option<&'a Harness>, Option<&'static str>)> {
        let harnesses = self.fleet.harnesses();
        let by_name =
            |name: &str| if name == PLAIN { Ok(None) } else { harnesses.get(name).map(Some) };
        let is_installed = |harness: &&Harness| {
            harness.programs.first().is_some_and(|program| {
                which::which_in(program, variables.get(OsStr::new("PATH")), "/").is_ok()
            })
        };
        let last = self.last_harness.as_ref().and_then(|name| harnesses.get(name).ok());
        Ok(match (named, self.config.harness()) {
            (Some(name), _) => (by_name(name)?, None),
            _ if !command.is_empty() => (harnesses.recognise(command)?, None),
            (_, Some(name)) => (by_name(name)?, Some("the configured harness")),
            _ => match (last.filter(is_installed), harnesses.usable().find(is_installed)) {
                (Some(last), _) => (Some(last), Some("the harness last used in this repository")),
                (_, Some(first)) => (Some(first), Some("the first installed harness")),
                _ => (None, Some("your shell, since no harness is installed")),
            },
        })
    }

    /// Returns the programs to look for before later launches.
    fn check_programs(
        &self,
        command: &mut [String],
        harness: Option<&Harness>,
        variables: &Variables,
    ) -> Result<Vec<String>> {
        let environment = Prepared::new(variables.clone(), Default::default());
        let find = |program: &str| {
            launch::find_program(program, &environment, &self.request.directory, harness)
        };
        let wrapped = harness
            .and_then(|harness| harness.program_position(command))
            .filter(|position| *position > 0);
        let mut programs = Vec::new();
        for position in [0].into_iter().chain(wrapped) {
            let word = &mut command[position];
            let is_relative = word.contains('/') && Path::new(word).is_relative();
            match find(word) {
                // The session runs its own copy of a script that the repository tracks.
                _ if is_relative && (self.is_tracked)(word.trim_start_matches("./")) => {}
                Ok(path) => {
                    if is_relative {
                        *word = path.to_string_lossy().into_owned();
                    }
                    programs.push(word.clone());
                }
                Err(error) if position == 0 => return Err(error),
                // A wrapper such as npx brings the harness with it.
                Err(_) => {}
            }
        }
        Ok(programs)
    }

    fn store(&self, harness: &Harness, command: &[String], variables: &mut Variables) -> PathBuf {
        let configured = harness.store.home_variable.as_ref().and_then(|name| {
            let by_wrapper =
                command.iter().find_map(|word| word.strip_prefix(name.as_str())?.strip_prefix('='));
            let value = variables.get_mut(OsStr::new(name)).filter(|value| !value.is_empty());
            // The agent starts in another directory, where a relative path would mean something else.
            let absolute = value.map(|value| {
                *value = self.request.directory.join(&*value).into();
                PathBuf::from(&*value)
            });
            by_wrapper.map(PathBuf::from).or(absolute)
        });
        let home =
            variables.get(OsStr::new("HOME")).map_or(self.config.paths.home.clone(), PathBuf::from);
        configured.unwrap_or_else(|| home.join(&harness.store.home))
    }
}
