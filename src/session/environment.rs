//! The environment of a launch, and the part of it that every later launch repeats.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{OsStr, OsString};
use std::process::{Command, Stdio};

use serde::{Deserialize, Serialize};

use super::secrets::{self, Secrets};
use super::{Fleet, SessionId};
use crate::config::Profile;
use crate::error::{Context, Result, error};
use crate::harness::render::sha256;
use crate::{fault, git, tmux};

pub type Variables = BTreeMap<OsString, OsString>;

/// The directory of the session's records, by which a hook finds its runner.
pub const SESSION_VARIABLE: &str = "FLEET_SESSION_DIR";
/// The session's id. Every process of a launch inherits it, and is found by it afterwards.
pub const MARKER_VARIABLE: &str = "FLEET_SESSION_ID";
/// The file that holds the first prompt or the handoff, for commands that take none as an argument.
pub const PROMPT_VARIABLE: &str = "FLEET_PROMPT_FILE";

/// What routes every harness.
pub const COMMON_ROUTING: [&str; 8] = [
    "HTTPS_PROXY",
    "HTTP_PROXY",
    "ALL_PROXY",
    "NO_PROXY",
    "https_proxy",
    "http_proxy",
    "all_proxy",
    "no_proxy",
];

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Recipe {
    pub profile: Option<String>,
    pub unset: BTreeSet<String>,
    pub set: BTreeMap<String, String>,
    /// A 16-bit salted digest for each secret: enough to notice another value, too little to find it.
    pub secrets: BTreeMap<String, String>,
}

/// An environment to launch with.
#[derive(Clone)]
pub struct Prepared {
    pub variables: Variables,
    /// The value of each of the recipe's secrets.
    values: BTreeMap<String, String>,
    /// The secrets whose value is not the one that the session began with.
    pub changed: Vec<String>,
}

/// The caller's environment, less the marks of a parent agent, of git, of tmux and of fleet.
pub fn inherited(fleet: &Fleet) -> Variables {
    let mut variables: Variables = std::env::vars_os().collect();
    for harness in fleet.harnesses().usable() {
        let marks =
            harness.environment.marks.iter().filter_map(|mark| variables.remove(OsStr::new(mark)));
        if marks.count() > 0 {
            variables.retain(|name, _| {
                !harness.environment.set_beside_marks.iter().any(|set| name == set.as_str())
            });
        }
    }
    variables.retain(|name, _| {
        let name = &*name.to_string_lossy();
        let is_fleets = [SESSION_VARIABLE, MARKER_VARIABLE, PROMPT_VARIABLE].contains(&name)
            || name.starts_with("FLEET_SECRET_")
            || name.starts_with("FLEET_FAULT_") && !fault::reaches_runner(name);
        !(is_fleets
            || git::LOCATING_VARIABLES.contains(&name)
            || tmux::PANE_VARIABLES.contains(&name)
            || ["PWD", "OLDPWD"].contains(&name))
    });
    variables
}

/// For a tmux server that fleet starts, which hands its environment to every later window.
pub fn for_tmux(fleet: &Fleet, recipe: &Recipe) -> Vec<(OsString, OsString)> {
    let is_secret = |(name, value): &(OsString, OsString)| {
        let name = name.to_string_lossy();
        recipe.secrets.contains_key(&*name)
            || secrets::is_secret_variable(&name, &value.to_string_lossy())
    };
    inherited(fleet).into_iter().filter(|pair| !is_secret(pair)).collect()
}

fn digest(id: &SessionId, name: &str, value: &str) -> String {
    sha256(format!("{id}\0{name}\0{value}"))[..4].to_owned()
}

/// The value that a profile gives a variable.
pub fn from_profile(profile: &Profile, name: &str) -> Result<Option<String>> {
    let Some(script) = profile.secret_command.get(name) else {
        return Ok(profile.env.get(name).cloned());
    };
    let output = Command::new("/bin/sh")
        .args(["-c", script])
        .stdin(Stdio::inherit())
        .stderr(Stdio::inherit())
        .output();
    let output = output.context(|| format!("cannot run the secret_command for {name}"))?;
    let value = String::from_utf8(output.stdout)
        .unwrap_or_default()
        .trim_end_matches(['\r', '\n'])
        .to_owned();
    if output.status.success() && !value.is_empty() {
        return Ok(Some(value));
    }
    Err(error!("the secret_command for {name} gave no value ({})", output.status)
        .hint("Run it by hand to see why"))
}

impl Recipe {
    /// Notes the value, or the absence, of each variable in `names`.
    pub fn capture<'a>(
        variables: &Variables,
        names: impl Iterator<Item = &'a str>,
        listed_secrets: &[String],
    ) -> Result<(Self, BTreeMap<String, String>)> {
        let (mut recipe, mut secret_values) = (Self::default(), BTreeMap::new());
        for name in names.map(str::to_owned).chain(listed_secrets.iter().cloned()) {
            let Some(value) = variables.get(OsStr::new(&name)) else {
                recipe.unset.insert(name);
                continue;
            };
            let value = value.to_str().ok_or_else(|| {
                error!("the value of {name} is not UTF-8")
                    .hint(format_args!("Correct or unset {name}"))
            })?;
            let is_secret = !value.is_empty()
                && (listed_secrets.contains(&name) || secrets::is_secret_variable(&name, value));
            if is_secret { &mut secret_values } else { &mut recipe.set }
                .insert(name, value.to_owned());
        }
        Ok((recipe, secret_values))
    }

    /// The recipe, with digests of the secret values that `prepared` holds.
    pub fn accepting(&self, id: &SessionId, prepared: &Prepared) -> Self {
        let secrets = prepared
            .values
            .iter()
            .map(|(name, value)| (name.clone(), digest(id, name, value)))
            .collect();
        Self { secrets, ..self.clone() }
    }

    /// Lays the recipe over the caller's environment. Fails if a secret is nowhere to be had.
    pub fn prepare(&self, fleet: &Fleet, id: &SessionId) -> Result<Prepared> {
        let mut variables = inherited(fleet);
        variables.retain(|name, _| !self.unset.contains(&*name.to_string_lossy()));
        variables.extend(self.set.iter().map(|(name, value)| (name.into(), value.into())));
        let profile = self.profile.as_ref().and_then(|name| fleet.config.profile(name).ok());
        let (mut values, mut changed, mut missing) = (BTreeMap::new(), Vec::new(), Vec::new());
        for (name, known) in &self.secrets {
            let configured =
                profile.map(|profile| from_profile(profile, name)).transpose()?.flatten();
            let Some(value) =
                configured.or_else(|| std::env::var(name).ok()).filter(|value| !value.is_empty())
            else {
                missing.push(name.as_str());
                continue;
            };
            if digest(id, name, &value) != *known {
                changed.push(name.clone());
            }
            if !name.starts_with("FLEET_SECRET_") && !self.unset.contains(name) {
                variables.insert(name.into(), value.clone().into());
            }
            values.insert(name.clone(), value);
        }
        if missing.is_empty() {
            return Ok(Prepared { variables, values, changed });
        }
        let names = missing.join(", ");
        Err(error!("it needs the secret {names}, which fleet does not store")
            .hint(format_args!("Export {names}, then run `fleet recover {}`", id.name)))
    }
}

impl Prepared {
    pub fn new(variables: Variables, values: BTreeMap<String, String>) -> Self {
        Self { variables, values, changed: Vec::new() }
    }

    /// The word with its secrets put back.
    pub fn expand(&self, word: &str) -> String {
        self.values.iter().fold(word.to_owned(), |word, (name, value)| {
            word.replace(&secrets::reference(name), value)
        })
    }

    pub fn secrets(&self) -> Secrets {
        let mut all = self.variables.clone();
        all.extend(self.values.iter().map(|(name, value)| (name.into(), value.into())));
        Secrets::among(&all, |name| self.values.contains_key(name))
    }
}
