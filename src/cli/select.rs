//! Which sessions, checkpoints and paths a command line means.

use std::path::{Component, Path, PathBuf};

use crate::error::{Result, error};
use crate::git::{self, Checkout, RepoPath};
use crate::provision;
use crate::session::status::State;
use crate::session::{Claim, Fleet, Session, is_called};

#[derive(clap::Args, Default)]
pub struct Selector {
    /// Sessions, each as NAME or REPO/NAME
    #[arg(value_name = "NAME")]
    pub names: Vec<String>,
    /// Every session on this host
    #[arg(long, conflicts_with = "names")]
    pub all: bool,
    /// Only the sessions of a repository, by name or path; this one if none is given
    #[arg(long, value_name = "REPO", num_args = 0..=1, default_missing_value = ".")]
    pub repo: Option<String>,
    /// Only the sessions in this state
    #[arg(long, value_delimiter = ',')]
    pub state: Vec<State>,
}

impl Selector {
    pub fn picks_many(&self) -> bool {
        self.names.is_empty() && (self.all || self.repo.is_some() || !self.state.is_empty())
    }

    /// With no names, all sessions, removed ones among them.
    pub fn or_all(&self, fleet: &Fleet) -> Result<Vec<Session>> {
        let named = self.names.iter().map(|name| fleet.find(name));
        let mut sessions =
            if self.names.is_empty() { fleet.sessions()? } else { named.collect::<Result<_>>()? };
        sessions.sort();
        sessions.dedup();
        if let Some(wanted) = &self.repo {
            let at_path =
                Path::new(wanted).is_dir().then(|| Checkout::find(Path::new(wanted))).transpose();
            let at_path = if wanted == "." { at_path? } else { at_path.unwrap_or_default() }
                .map(|checkout| checkout.repository);
            let repository_of = |session: &Session| {
                session.manifest().ok().map(|manifest| manifest.spec.repository)
            };
            let has_name = sessions
                .iter()
                .filter_map(repository_of)
                .any(|repository| is_called(&repository, wanted));
            if !has_name && at_path.is_none() {
                return Err(error!("no session is in a repository called {wanted:?}")
                    .hint("Run `fleet map` to list the repositories"));
            }
            sessions.retain(|session| {
                repository_of(session).is_some_and(|it| {
                    if has_name { is_called(&it, wanted) } else { Some(it) == at_path }
                })
            });
        }
        sessions.retain(|session| {
            self.state.is_empty() || self.state.contains(&session.status(fleet).state)
        });
        Ok(sessions)
    }

    /// With no selector at all, the session of the current directory.
    pub fn or_current(&self, fleet: &Fleet) -> Result<Vec<Session>> {
        if self.names.is_empty() && !self.picks_many() {
            return Ok(vec![one(fleet, None)?]);
        }
        let mut sessions = self.or_all(fleet)?;
        sessions.retain(|session| provision::settle_if_abandoned(fleet, session).unwrap_or(true));
        sessions.retain(|session| {
            !self.picks_many() || !session.manifest().is_ok_and(|manifest| manifest.is_removed())
        });
        Ok(sessions)
    }
}

fn current(fleet: &Fleet) -> Option<Session> {
    fleet.session_at(&std::env::current_dir().ok()?)
}

/// The named session, or that of the current directory.
pub fn one(fleet: &Fleet, name: Option<&str>) -> Result<Session> {
    let outside = || {
        error!("no session was named, and this directory is in none")
            .hint("Name one; `fleet status` lists them")
            .usage()
    };
    let session =
        name.map_or_else(|| current(fleet).ok_or_else(outside), |name| fleet.find(name))?;
    if provision::settle_if_abandoned(fleet, &session)? {
        Ok(session)
    } else {
        Err(undone(&session))
    }
}

/// Waits for the session, and settles whatever a command that was killed meanwhile left.
pub fn claim(fleet: &Fleet, session: &Session) -> Result<Claim> {
    let claim = session.claim()?;
    if provision::settle(fleet, &claim)? { Ok(claim) } else { Err(undone(session)) }
}

fn undone(session: &Session) -> crate::error::Error {
    error!("{} was only half made or half purged, and is now gone", session.name())
        .hint("Run `fleet new` to start it again")
}

/// Takes the session off the front of `words`. Inside a worktree, its name can be left out.
pub fn leading(fleet: &Fleet, words: &mut Vec<String>, needed_after: usize) -> Result<Session> {
    let is_left_out =
        current(fleet).is_some() && (words.len() <= needed_after || fleet.find(&words[0]).is_err());
    let name = (!words.is_empty() && !is_left_out).then(|| words.remove(0));
    one(fleet, name.as_deref())
}

/// Paths count from the current directory if that is in the worktree, and else from its top.
pub fn paths_in(worktree: &Path, paths: &[PathBuf]) -> Result<Vec<RepoPath>> {
    let from = std::env::current_dir()
        .ok()
        .filter(|here| here.starts_with(worktree))
        .unwrap_or_else(|| worktree.to_owned());
    let resolve = |path: &PathBuf| {
        let mut whole = PathBuf::new();
        for part in from.join(path).components() {
            if part == Component::ParentDir {
                whole.pop();
            } else {
                whole.push(part);
            }
        }
        let outside = |_| {
            error!("{} is outside the worktree", path.display())
                .hint("Give a path from the top of the worktree")
                .usage()
        };
        whole.strip_prefix(worktree).map(git::repo_path).map_err(outside)
    };
    paths.iter().map(resolve).collect()
}
