//! Sessions and their records.

mod checkpoint;
pub mod conversation;
pub mod environment;
mod event;
mod journal;
mod manifest;
mod name;
mod registry;
mod repository;
pub mod secrets;
pub mod status;

use std::path::{Path, PathBuf};

pub use checkpoint::{Checkpoint, Size, Skipped, Trigger};
pub use event::{Entry, Event};
pub use manifest::{
    Conversation, Exit, Launch, LaunchKind, Manifest, Phase, Processes, Spec, Verdict,
};
pub use name::{Name, SessionId};
pub use registry::{Fleet, is_called};
pub use repository::RepositoryRecords;

use crate::error::{Context, Result};
use crate::git::{Link, Repository, Worktree, tree};
use crate::host::files;
use crate::host::lock::{self, Lock};

/// The directory of one session's records.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Session {
    pub id: SessionId,
    pub directory: PathBuf,
}

/// Proof that no other command is changing the session.
pub struct Claim {
    session: Session,
    _operation: Lock,
}

impl std::ops::Deref for Claim {
    type Target = Session;

    fn deref(&self) -> &Session {
        &self.session
    }
}

impl Session {
    pub fn at(directory: &Path) -> Option<Self> {
        Some(Self {
            id: SessionId::parse(directory.file_name()?.to_str()?)?,
            directory: directory.to_owned(),
        })
    }

    pub fn name(&self) -> &Name {
        &self.id.name
    }

    /// Waits for any other command that is changing the session.
    pub fn claim(&self) -> Result<Claim> {
        Ok(Claim {
            _operation: Lock::wait(&self.directory.join("op.lock"))?,
            session: self.clone(),
        })
    }

    pub fn claim_if_free(&self) -> Result<Option<Claim>> {
        Ok(Lock::if_free(&self.directory.join("op.lock"))?
            .map(|lock| Claim { _operation: lock, session: self.clone() }))
    }

    fn is_claimed(&self) -> bool {
        lock::is_held(&self.directory.join("op.lock")).unwrap_or(false)
    }

    /// The runner holds this for life.
    pub fn live_lock(&self) -> PathBuf {
        self.directory.join("live.lock")
    }

    pub fn runner_lives(&self) -> Result<bool> {
        lock::is_held(&self.live_lock())
            .context(|| format!("cannot tell whether {} is running", self.name()))
    }

    /// Held around a whole checkpoint. It is not the journal's lock, so that hooks never wait for one.
    pub fn lock_checkpoints(&self) -> Result<Lock> {
        Lock::wait(&self.directory.join("save.lock"))
    }

    pub fn ref_name(&self) -> String {
        format!("refs/fleet/{}", self.id)
    }

    /// Holds the tip of a removed session's branch, which its last checkpoint may not have been on.
    pub fn branch_ref_name(&self) -> String {
        format!("{}.branch", self.ref_name())
    }

    pub fn worktree(&self, spec: &Spec) -> Worktree {
        let git_dir = spec.repository.common_dir.join("worktrees").join(self.id.to_string());
        Worktree { repository: spec.repository.clone(), path: spec.worktree.clone(), git_dir }
    }

    /// What is at the worktree's path. Without its `.git`, a directory is known by the files in it.
    pub fn link(&self, manifest: &Manifest) -> Link {
        let worktree = self.worktree(&manifest.spec);
        let has_known_file = || {
            let known = tree::compare(
                &worktree.repository.open().ok()?,
                None,
                manifest.checkpoint.as_ref()?.tree,
            )
            .ok()?;
            Some(
                known.is_empty()
                    || known.iter().any(|file| files::is_present(&worktree.file(&file.path))),
            )
        };
        match worktree.link() {
            Link::Broken | Link::Sound if manifest.phase == Phase::Rebuilding => Link::Gone,
            Link::Broken if manifest.is_removed() => Link::Foreign,
            Link::Broken if !worktree.has_git_file() && has_known_file() == Some(false) => {
                Link::Foreign
            }
            link => link,
        }
    }

    pub fn repository_records(&self, repository: &Repository) -> RepositoryRecords {
        RepositoryRecords::new(self.state_directory(), repository)
    }

    pub fn state_directory(&self) -> &Path {
        self.directory.ancestors().nth(2).expect("a session is inside the state directory")
    }

    pub fn last_output_path(&self) -> PathBuf {
        self.directory.join("last-output.txt")
    }

    pub fn last_output(&self) -> Option<String> {
        std::fs::read_to_string(self.last_output_path()).ok().filter(|output| !output.is_empty())
    }

    pub fn set_aside_directory(&self) -> PathBuf {
        self.directory.join("set-aside")
    }

    /// Moves a file or directory that a repair replaces into the session's records.
    pub fn set_aside(&self, path: &Path) -> Result<()> {
        self.shelve(path, |place| {
            // Across disks a file is copied, and a directory moves aside where it is.
            std::fs::rename(path, place).or_else(|_| match path.is_dir() {
                true => std::fs::rename(
                    path,
                    format!("{}.set-aside-{}", path.display(), fastrand::u32(..)),
                ),
                false => std::fs::copy(path, place).and_then(|_| files::remove(path)),
            })
        })
    }

    pub fn set_copy_aside(&self, file: &Path) -> Result<()> {
        self.shelve(file, |place| std::fs::copy(file, place).map(drop))
    }

    fn shelve(&self, path: &Path, put: impl FnOnce(&Path) -> std::io::Result<()>) -> Result<()> {
        if !files::is_present(path) {
            return Ok(());
        }
        let shelf = self.set_aside_directory().join(jiff::Timestamp::now().to_string());
        files::create_private_directory(&shelf)?;
        // Two names, since that of a loose object begins in its directory.
        let names: Vec<_> = path.iter().rev().take(2).map(|name| name.to_string_lossy()).collect();
        let name = names.into_iter().rev().collect::<Vec<_>>().join("-").replace('/', "");
        files::if_present(put(&shelf.join(name)))
            .map(drop)
            .context(|| format!("cannot set {} aside", path.display()))
    }

    /// Forgets the session, in one step that a crash cannot leave half done.
    pub fn delete_records(&self) -> Result<()> {
        let grave = self.directory.with_file_name(format!(".{}", self.id));
        std::fs::rename(&self.directory, &grave)?;
        crate::fault::step();
        Ok(files::remove(&grave)?)
    }
}
