//! Finding and creating sessions. The directories are the map, so there is no index to lose.

use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use super::{Claim, Manifest, Name, RepositoryRecords, Session, SessionId, Spec};
use crate::config::Config;
use crate::error::{Context, Error, Result, error};
use crate::git::{Checkout, Repository};
use crate::harness::{Harness, Harnesses};
use crate::host::files;
use crate::host::lock::Lock;

/// This user's settings, harnesses and sessions on this host.
pub struct Fleet {
    pub config: Config,
    harnesses: OnceLock<Harnesses>,
}

impl Fleet {
    pub fn open() -> Result<Self> {
        Ok(Self { config: Config::load()?, harnesses: OnceLock::new() })
    }

    pub fn harnesses(&self) -> &Harnesses {
        self.harnesses.get_or_init(|| Harnesses::load(&self.config.paths))
    }

    pub fn harness_of(&self, spec: &Spec) -> Result<Option<&Harness>> {
        spec.harness.as_ref().map(|name| self.harnesses().get(name)).transpose()
    }

    pub fn repository_records(&self, repository: &Repository) -> RepositoryRecords {
        RepositoryRecords::new(&self.config.paths.state, repository)
    }

    pub fn sessions_directory(&self) -> PathBuf {
        self.config.paths.state.join("sessions")
    }

    /// Every session, removed ones too, by name. No record is read.
    pub fn sessions(&self) -> Result<Vec<Session>> {
        let directory = self.sessions_directory();
        let listing = files::if_present(std::fs::read_dir(&directory))
            .context(|| format!("cannot read {}", directory.display()))?;
        let mut sessions: Vec<_> = listing
            .into_iter()
            .flatten()
            .flatten()
            .filter_map(|entry| Session::at(&entry.path()))
            .collect();
        sessions.sort();
        Ok(sessions)
    }

    /// The sessions of this name in one repository. Case is ignored, as macOS ignores it in paths.
    pub fn namesakes(
        &self,
        repository: &Repository,
        name: &Name,
    ) -> Result<Vec<(Session, Manifest)>> {
        let named = self
            .sessions()?
            .into_iter()
            .filter(|session| session.name().as_str().eq_ignore_ascii_case(name.as_str()));
        let read = named.filter_map(|session| Some((session.clone(), session.manifest().ok()?)));
        Ok(read.filter(|(_, manifest)| manifest.spec.repository == *repository).collect())
    }

    /// The session that a user means by `NAME`, `REPO/NAME` or its id.
    pub fn find(&self, wanted: &str) -> Result<Session> {
        let (repository, name) = wanted
            .rsplit_once('/')
            .map_or((None, wanted), |(repository, name)| (Some(repository), name));
        let all = self.sessions()?;
        let mut found: Vec<(&Session, Option<Manifest>)> = all
            .iter()
            .filter(|session| session.name().as_str() == name || session.id.to_string() == name)
            .map(|session| (session, session.manifest().ok()))
            .filter(|(_, manifest)| {
                repository.is_none_or(|wanted| {
                    manifest
                        .as_ref()
                        .is_some_and(|manifest| is_called(&manifest.spec.repository, wanted))
                })
            })
            .collect();
        // A removed session answers to its name only while no other does, and then the newest.
        let is_removed =
            |manifest: &Option<Manifest>| manifest.as_ref().is_some_and(Manifest::is_removed);
        if found.iter().any(|(_, manifest)| !is_removed(manifest)) {
            found.retain(|(_, manifest)| !is_removed(manifest));
        }
        let origin = |manifest: &Option<Manifest>| {
            manifest
                .as_ref()
                .map(|manifest| (manifest.spec.repository.clone(), manifest.spec.created))
        };
        found.sort_by_key(|(_, manifest)| std::cmp::Reverse(origin(manifest)));
        found.dedup_by_key(|(session, manifest)| {
            origin(manifest).map(|(repository, _)| repository).ok_or(session.id.clone())
        });
        if found.len() > 1 {
            let here = std::env::current_dir()
                .ok()
                .and_then(|here| Checkout::find(&here).ok())
                .map(|here| here.repository);
            let is_here = |manifest: &Option<Manifest>| {
                here.is_some()
                    && manifest.as_ref().map(|manifest| &manifest.spec.repository) == here.as_ref()
            };
            let local = found.iter().find(|(_, manifest)| is_here(manifest));
            return local
                .map(|(session, _)| (*session).clone())
                .ok_or_else(|| ambiguity(wanted, &found));
        }
        let session = found.first().map(|(session, _)| (*session).clone());
        session.ok_or_else(|| {
            error!("there is no session {wanted:?}").hint("Run `fleet status` to list the sessions")
        })
    }

    /// The session whose worktree holds `directory`.
    pub fn session_at(&self, directory: &Path) -> Option<Session> {
        directory.ancestors().find_map(|top| {
            let link = std::fs::read_to_string(top.join(".git")).ok()?;
            let session = Session::at(
                &self.sessions_directory().join(Path::new(link.trim_end()).file_name()?),
            )?;
            session.directory.is_dir().then_some(session)
        })
    }

    /// Records a new session. It is claimed, and has its first event, before anyone can see it.
    pub fn create(&self, id: SessionId, spec: Spec) -> Result<Claim> {
        let parent = self.sessions_directory();
        let existing =
            parent.ancestors().find(|directory| directory.is_dir()).unwrap_or(&parent).to_owned();
        let draft = Session { directory: parent.join(format!(".{id}")), id };
        files::create_private_directory(&draft.directory)?;
        let directory = parent.join(draft.id.to_string());
        let fill = || -> Result<Lock> {
            let operation = Lock::wait(&draft.directory.join("op.lock"))?;
            draft.begin(Manifest::new(spec))?;
            std::fs::rename(&draft.directory, &directory)?;
            Ok(operation)
        };
        let operation = fill().inspect_err(|_| drop(files::remove(&draft.directory)))?;
        files::flush(files::with_parents(&existing, &directory))?;
        Ok(Claim { session: Session { id: draft.id, directory }, _operation: operation })
    }

    /// Clears away the records of sessions that a killed command had only begun to make or to delete.
    pub fn sweep_drafts(&self) {
        let hidden = files::entries(&self.sessions_directory())
            .filter(|entry| entry.file_name().as_encoded_bytes().starts_with(b"."));
        for draft in hidden.map(|entry| entry.path()) {
            let is_begun = draft.join("journal.jsonl").exists();
            let is_old = draft.metadata().is_ok_and(|found| {
                jiff::Timestamp::now().duration_since(files::changed_at(&found)).as_secs() > 60
            });
            if (is_begun || is_old)
                && Lock::if_free(&draft.join("op.lock")).is_ok_and(|lock| lock.is_some())
            {
                let _ = files::remove(&draft);
            }
        }
    }
}

/// Whether `wanted` is the repository's name, the end of its path, or a path to it.
pub fn is_called(repository: &Repository, wanted: &str) -> bool {
    repository.name() == wanted
        || repository.root().ends_with(wanted)
        || Path::new(wanted).canonicalize().is_ok_and(|path| path == repository.root())
}

fn ambiguity(wanted: &str, found: &[(&Session, Option<Manifest>)]) -> Error {
    let repository = |manifest: &Option<Manifest>| {
        manifest.as_ref().map(|manifest| manifest.spec.repository.name())
    };
    let spell = |(session, manifest): &(&Session, Option<Manifest>)| match repository(manifest) {
        Some(name)
            if found
                .iter()
                .filter(|(_, other)| repository(other).as_ref() == Some(&name))
                .count()
                == 1 =>
        {
            format!("{name}/{}", session.name())
        }
        _ => session.id.to_string(),
    };
    error!("{} sessions are called {wanted:?}", found.len()).hint(format_args!(
        "Name one of {}",
        found.iter().map(spell).collect::<Vec<_>>().join(", ")
    ))
}
