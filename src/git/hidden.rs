//! Work in a worktree that `git status` does not show, and that deleting it would destroy.

use std::path::Path;

use bstr::ByteSlice;

use super::command::Git;
use super::tree::{self, Entry, SUBMODULE};
use super::{Database, ObjectId, RepoPath, Worktree, os_path};
use crate::error::Result;
use crate::host::files;

/// An index entry that is a submodule, or that git has been told not to look at.
struct Unwatched {
    path: RepoPath,
    entry: Entry,
}

fn unwatched(git: Git) -> Result<Vec<Unwatched>> {
    let mut found = Vec::new();
    git.args(["ls-files", "--stage", "-v", "-z"]).records(0, |record| {
        let (fields, path) = record.split_once_str("\t").unwrap_or_default();
        let [tag, mode, id, _] = fields.split_str(" ").collect::<Vec<_>>()[..] else {
            return Ok(());
        };
        if mode == b"160000" || !matches!(tag, b"H" | b"M") {
            let mode = u32::from_str_radix(&mode.to_str_lossy(), 8).unwrap_or_default();
            found.push(Unwatched {
                path: path.into(),
                entry: Entry { mode, id: ObjectId::from_hex(id)? },
            });
        }
        Ok(())
    })?;
    Ok(found)
}

/// Whether a submodule, or one inside it, has a commit or stash that it did not get from elsewhere.
fn has_own_commits(directory: &Path, given: Option<ObjectId>) -> Result<bool> {
    if !files::is_present(&directory.join(".git")) {
        return Ok(false);
    }
    let question =
        ["rev-list", "-1", "--ignore-missing", "--all", "HEAD", "--not", "--remotes", "--tags"];
    if !Git::new(directory).args(question).args(given.map(String::from)).line()?.is_empty() {
        return Ok(true);
    }
    for inner in
        unwatched(Git::new(directory))?.iter().filter(|inner| inner.entry.mode == SUBMODULE)
    {
        if has_own_commits(&directory.join(os_path(&inner.path)), Some(inner.entry.id))? {
            return Ok(true);
        }
    }
    Ok(false)
}

impl Worktree {
    /// Each such path, with what it is. `start` is the commit that the worktree began at.
    pub fn work_hidden_from_status(
        &self,
        database: &Database,
        start: ObjectId,
    ) -> Result<Vec<(RepoPath, &'static str)>> {
        let start = database.tree_of(start)?;
        let mut found = Vec::new();
        for Unwatched { path, entry } in unwatched(self.git())? {
            let place = self.file(&path);
            if entry.mode == SUBMODULE {
                if has_own_commits(
                    &place,
                    tree::find_file(database, start, &path).map(|given| given.id),
                )? {
                    found.push((path, "commits that only this submodule or nested repository has"));
                }
            } else if place.symlink_metadata().is_ok_and(|file| file.is_file())
                && std::fs::read(&place)? != self.checked_out_bytes(&path, entry.id)?
            {
                found.push((path, "edits to a file marked assume-unchanged or skip-worktree"));
            }
        }
        Ok(found)
    }
}
