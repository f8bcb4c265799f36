//! The part of a checkpoint that stays out of git, in the session's private records.

use std::collections::HashSet;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::error::{Result, error};
use crate::git::{IndexEntry, ObjectId, RepoPath};
use crate::harness::render::sha256;
use crate::host::files;
use crate::session::{Checkpoint, Session};

#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Extras {
    /// Working files that git must not hold.
    pub private: Vec<PrivateFile>,
    /// The staged versions of such files.
    pub staged_private: Vec<PrivateFile>,
    /// Files of the worktree's git directory, such as the state of a rebase.
    pub git_state: Vec<PrivateFile>,
    /// The tip of the session's own branch, if HEAD is not on it.
    pub branch_tip: Option<ObjectId>,
    pub conflicts: Vec<IndexEntry>,
    pub intent_to_add: Vec<RepoPath>,
    /// Paths whose blob went through a filter. All other changed files are stored byte for byte.
    pub filtered: Vec<RepoPath>,
    /// Of changed files, where they are not the usual ones.
    pub permissions: Vec<(RepoPath, u32)>,
    /// Files and directories that are saved nowhere.
    pub left_out: Vec<RepoPath>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PrivateFile {
    pub path: RepoPath,
    pub digest: String,
    pub permissions: u32,
}

/// Files named by their digest.
pub struct PrivateStore(PathBuf);

impl PrivateStore {
    pub fn of(session: &Session) -> Self {
        Self(session.directory.join("private"))
    }

    pub fn put(&self, bytes: &[u8]) -> Result<String> {
        let digest = sha256(bytes);
        if self.get(&digest).is_err() {
            files::create_private_directory(&self.0)?;
            files::replace_durably(&self.0.join(&digest), bytes)?;
            files::flush(self.0.parent().map(PathBuf::from))?;
        }
        Ok(digest)
    }

    pub fn get(&self, digest: &str) -> Result<Vec<u8>> {
        let bytes = std::fs::read(self.0.join(digest)).ok().filter(|bytes| sha256(bytes) == digest);
        bytes.ok_or_else(|| {
            error!("{} is missing or damaged", self.0.join(digest).display())
                .hint("Run `fleet doctor`")
        })
    }

    pub fn put_extras(&self, extras: &Extras) -> Result<Option<String>> {
        (*extras != Extras::default()).then(|| self.put(&serde_json::to_vec(extras)?)).transpose()
    }

    pub fn extras(&self, checkpoint: &Checkpoint) -> Result<Extras> {
        checkpoint
            .extras
            .as_ref()
            .map_or(Ok(Extras::default()), |digest| Ok(serde_json::from_slice(&self.get(digest)?)?))
    }

    /// Deletes what none of `checkpoints` needs.
    pub fn keep_only(&self, checkpoints: &[Checkpoint]) -> Result<()> {
        let mut needed = HashSet::new();
        for checkpoint in checkpoints {
            if checkpoint.extras.as_ref().is_some_and(|digest| needed.insert(digest.clone())) {
                needed.extend(
                    self.extras(checkpoint)
                        .unwrap_or_default()
                        .files()
                        .map(|file| file.digest.clone()),
                );
            }
        }
        let mut unneeded = files::entries(&self.0)
            .filter(|file| !needed.contains(&*file.file_name().to_string_lossy()));
        Ok(unneeded.try_for_each(|file| files::remove(&file.path()))?)
    }
}

impl Extras {
    pub fn files(&self) -> impl Iterator<Item = &PrivateFile> {
        self.private.iter().chain(&self.staged_private).chain(&self.git_state)
    }
}
