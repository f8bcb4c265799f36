//! Settings: the user's `config.toml`, and under it a repository's `.fleet.toml`.

mod paths;
pub mod text;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use globset::{Glob, GlobSet, GlobSetBuilder};
pub use paths::Paths;
use regex_lite::Regex;
use serde::Deserialize;

use crate::error::{Result, error};
use crate::git::Repository;

const SECRET_FILES: [&str; 19] = [
    ".env",
    ".env.*",
    "*.env",
    ".envrc",
    "*.pem",
    "*.key",
    "*.p12",
    "*.pfx",
    "*.keystore",
    "id_rsa",
    "id_ecdsa",
    "id_ed25519",
    ".netrc",
    ".git-credentials",
    ".pgpass",
    ".npmrc",
    ".pypirc",
    "credentials.json",
    "*.tfvars",
];
const SAMPLE_FILES: [&str; 4] = ["*.example", "*.sample", "*.template", "*.dist"];

const DESTRUCTIVE_COMMANDS: [&str; 8] = [
    r"\brm\s+(\S+\s+)*?(-[a-zA-Z]*[rR]|--recursive)",
    r"\bpush\b.*(--force|--delete|--mirror|\s-[a-z]*f\b|\s\+\w)",
    r"\bgit\b.*\b(reset\s.*--hard|clean\s+-[a-zA-Z]*f)",
    r"\bmigrate\b|\balembic\s+(up|down)grade\b",
    r"\bdeploy\b|\b(npm|cargo|yarn|pnpm)\s+publish\b",
    r"\b(terraform|tofu|pulumi)\s+(apply|destroy|up)\b",
    r"\b(kubectl|helm)\s+(apply|delete|install|upgrade|uninstall)\b",
    r"(?i)\b(drop|truncate)\s+(table|database|schema)\b",
];

/// One settings file. What it leaves out falls through to the next.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields, default)]
struct Layer {
    harness: Option<String>,
    branch_prefix: Option<String>,
    verify: Option<String>,
    spare: Option<bool>,
    max_file_mb: Option<u32>,
    max_new_files: Option<usize>,
    routing: Vec<String>,
    secret_files: Vec<String>,
    destructive: Vec<String>,
    worktree_root: Option<PathBuf>,
    tmux_socket: Option<PathBuf>,
    profiles: BTreeMap<String, Profile>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Profile {
    pub harness: Option<String>,
    pub command: Vec<String>,
    pub env: BTreeMap<String, String>,
    /// For each variable, a shell command that prints its value.
    pub secret_command: BTreeMap<String, String>,
}

#[derive(Clone, Debug)]
pub struct Config {
    pub paths: Paths,
    user: Layer,
    project: Layer,
}

impl Layer {
    fn read(path: &Path) -> Result<Self> {
        let Some(text) = text::read_if_present(path)? else { return Ok(Self::default()) };
        let layer: Self = text::parse_toml(&text, path)?;
        let globs = layer
            .secret_files
            .iter()
            .filter_map(|glob| Some((glob, Glob::new(glob).err()?.to_string())));
        let patterns = layer
            .destructive
            .iter()
            .filter_map(|pattern| Some((pattern, Regex::new(pattern).err()?.to_string())));
        match globs.chain(patterns).next() {
            Some((pattern, cause)) => {
                Err(error!("{}: the pattern {pattern:?} is invalid: {cause}", path.display())
                    .hint("Correct it, then run the command again"))
            }
            None => Ok(layer),
        }
    }
}

impl Config {
    pub fn load() -> Result<Self> {
        let paths = Paths::from_environment()?;
        Ok(Self {
            user: Layer::read(&paths.config.join("config.toml"))?,
            project: Layer::default(),
            paths,
        })
    }

    pub fn for_repository(&self, repository: &Repository) -> Result<Self> {
        let path = repository.root().join(".fleet.toml");
        let project = Layer::read(&path)?;
        // A cloned repository must not be able to run commands or choose where files go.
        if project.worktree_root.is_some()
            || project.tmux_socket.is_some()
            || !project.profiles.is_empty()
        {
            return Err(error!(
                "{}: a repository cannot set worktree_root, tmux_socket or profiles",
                path.display()
            )
            .hint(format_args!("Move them to {}", self.file().display())));
        }
        Ok(Self { project, ..self.clone() })
    }

    pub fn file(&self) -> PathBuf {
        self.paths.config.join("config.toml")
    }

    fn first<'a, T>(&'a self, setting: impl Fn(&'a Layer) -> Option<T>) -> Option<T> {
        setting(&self.project).or_else(|| setting(&self.user))
    }

    fn all(&self, list: impl Fn(&Layer) -> &Vec<String>) -> impl Iterator<Item = &str> {
        list(&self.user).iter().chain(list(&self.project)).map(String::as_str)
    }

    pub fn harness(&self) -> Option<&str> {
        self.first(|layer| layer.harness.as_deref())
    }

    pub fn branch_prefix(&self) -> &str {
        self.first(|layer| layer.branch_prefix.as_deref()).unwrap_or("fleet/")
    }

    pub fn verify(&self) -> Option<&str> {
        self.first(|layer| layer.verify.as_deref())
    }

    /// Whether to keep a spare checkout; `None` leaves it to how slow checkouts are.
    pub fn spare(&self) -> Option<bool> {
        self.user.spare.filter(|wanted| !wanted).or(self.first(|layer| layer.spare))
    }

    pub fn max_file_bytes(&self) -> u64 {
        u64::from(self.first(|layer| layer.max_file_mb).unwrap_or(100)) << 20
    }

    pub fn max_new_files(&self) -> usize {
        self.first(|layer| layer.max_new_files).unwrap_or(100_000)
    }

    pub fn routing(&self) -> impl Iterator<Item = &str> {
        self.all(|layer| &layer.routing)
    }

    pub fn secret_files(&self) -> SecretFiles {
        SecretFiles {
            configured: self.all(|layer| &layer.secret_files).map(str::to_owned).collect(),
            compiled: OnceLock::new(),
        }
    }

    pub fn is_destructive(&self, command: &str) -> bool {
        let patterns = DESTRUCTIVE_COMMANDS.into_iter().chain(self.all(|layer| &layer.destructive));
        patterns.flat_map(Regex::new).any(|pattern| pattern.is_match(command))
    }

    pub fn worktree_root(&self) -> PathBuf {
        let configured = self
            .user
            .worktree_root
            .as_deref()
            .map(|root| self.paths.home.join(self.paths.expand_tilde(root)));
        configured.unwrap_or_else(|| self.paths.data.join("worktrees"))
    }

    pub fn tmux_server(&self) -> crate::tmux::Server {
        crate::tmux::Server::chosen(
            self.user.tmux_socket.as_deref().map(|path| self.paths.expand_tilde(path)).as_deref(),
        )
    }

    pub fn profile(&self, name: &str) -> Result<&Profile> {
        self.user.profiles.get(name).ok_or_else(|| {
            error!("there is no profile {name:?}")
                .hint(format_args!("Add [profiles.{name}] to {}", self.file().display()))
        })
    }
}

/// The file names that are kept out of git.
pub struct SecretFiles {
    configured: Vec<String>,
    /// Compiled at the first new file, since most checkpoints have none.
    compiled: OnceLock<[GlobSet; 3]>,
}

fn compile(globs: &[impl AsRef<str>]) -> GlobSet {
    let mut set = GlobSetBuilder::new();
    for glob in globs.iter().flat_map(|glob| Glob::new(&glob.as_ref().to_lowercase())) {
        set.add(glob);
    }
    set.build().unwrap_or_default()
}

impl SecretFiles {
    pub fn matches(&self, path: &Path) -> bool {
        let [usual, samples, configured] = self.compiled.get_or_init(|| {
            [compile(&SECRET_FILES), compile(&SAMPLE_FILES), compile(&self.configured)]
        });
        let path = PathBuf::from(path.to_string_lossy().to_lowercase());
        let name = path.file_name().unwrap_or_default();
        usual.is_match(name) && !samples.is_match(name)
            || configured.is_match(name)
            || configured.is_match(&path)
    }
}

#[cfg(test)]
impl Config {
    pub fn defaults() -> Self {
        let nowhere = PathBuf::from("/nonexistent");
        let paths = Paths {
            home: nowhere.clone(),
            config: nowhere.clone(),
            state: nowhere.clone(),
            data: nowhere,
        };
        Self { paths, user: Layer::default(), project: Layer::default() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tells_destructive_commands_from_harmless_ones() {
        let config = Config::defaults();
        for command in [
            "rm -rf build",
            "rm -f -r x",
            "git push origin main --force",
            "git push -f",
            "./manage.py migrate",
            "make deploy",
        ] {
            assert!(config.is_destructive(command), "{command}");
        }
        for command in [
            "rm notes.txt",
            "git push origin fix-f",
            "cargo test",
            "cat migrations/1.sql",
            "grep -r form .",
        ] {
            assert!(!config.is_destructive(command), "{command}");
        }
    }

    #[test]
    fn sample_files_are_not_secrets() {
        let secrets = Config::defaults().secret_files();
        let found = ["api/.ENV", ".env.local", "tls/a.pem", ".env.example", "src/env.rs"]
            .map(|path| secrets.matches(Path::new(path)));
        assert_eq!(found, [true, true, true, false, false]);
    }
}
