//! Work in a worktree that `git status` does not show, and that deleting it would destroy.

use std::path::Path;

use bstr::ByteSlice;

use super::command::Git;
use super::tree::{self, Entry, SUBMODULE};
use super::{Database, ObjectId, RepoPath, Worktree, repo_path};
use crate::error::Result;
use crate::host::files;

const OWN_WORK: &str = "commits or edits that only this submodule or nested repository has";

/// Whether a repository has a commit or stash that it did not get from elsewhere.
fn has_own_commits(git: Git, given: &[String]) -> bool {
    let question =
        ["rev-list", "-1", "--ignore-missing", "--all", "HEAD", "--not", "--remotes", "--tags"];
    git.args(question).args(given).line().is_ok_and(|commit| !commit.is_empty())
}

impl Worktree {
    /// The index entries that are submodules, or that git has been told not to look at.
    fn unwatched(&self) -> Result<Vec<(RepoPath, Entry)>> {
        let mut found = Vec::new();
        self.git().args(["ls-files", "--stage", "-v", "-z"]).records(0, |record| {
            let (fields, path) = record.split_once_str("\t").unwrap_or_default();
            let [tag, mode, id, _] = fields.split_str(" ").collect::<Vec<_>>()[..] else {
                return Ok(());
            };
            if mode == b"160000" || !matches!(tag, b"H" | b"M") {
                let mode = u32::from_str_radix(&mode.to_str_lossy(), 8).unwrap_or_default();
                found.push((path.into(), Entry { mode, id: ObjectId::from_hex(id)? }));
            }
            Ok(())
        })?;
        Ok(found)
    }

    /// The edited files that are marked assume-unchanged or skip-worktree.
    pub fn hidden_edits(&self) -> Result<Vec<RepoPath>> {
        self.edited_among(&self.unwatched()?)
    }

    fn edited_among(&self, entries: &[(RepoPath, Entry)]) -> Result<Vec<RepoPath>> {
        let mut edited = Vec::new();
        for (path, entry) in entries {
            let place = self.file(path);
            if place.symlink_metadata().is_ok_and(|file| file.is_file())
                && std::fs::read(&place)? != self.checked_out_bytes(path, entry.id)?
            {
                edited.push(path.clone());
            }
        }
        Ok(edited)
    }

    /// Each such path, with what it is. `start` is the commit that the worktree began at.
    pub fn work_hidden_from_status(
        &self,
        database: &Database,
        start: ObjectId,
    ) -> Result<Vec<(RepoPath, &'static str)>> {
        let (submodules, marked): (Vec<_>, Vec<_>) =
            self.unwatched()?.into_iter().partition(|(_, entry)| entry.mode == SUBMODULE);
        let given = given_commits(database, start, submodules.iter().map(|(path, _)| path))?;
        let mut found: Vec<_> = self
            .edited_among(&marked)?
            .into_iter()
            .map(|path| (path, "edits to a file marked assume-unchanged or skip-worktree"))
            .collect();
        for (path, _) in submodules {
            if !files::is_present(&self.file(&path).join(".git"))
                && files::walk(&self.file(&path)).next().is_some()
            {
                found.push((path, "files in a submodule that is not checked out"));
            }
        }
        // Ignored and tracked directories can hold a repository too.
        let inside = |path: &Path| repo_path(path.strip_prefix(&self.path).unwrap_or(path));
        let mut pending = vec![self.path.clone()];
        while let Some(directory) = pending.pop() {
            let Ok(entries) = std::fs::read_dir(&directory) else {
                found.push((inside(&directory), "a directory that cannot be read"));
                continue;
            };
            for entry in entries.flatten() {
                let git = || Git::at(&entry.path(), &directory);
                let has_edits = || {
                    git()
                        .args(["status", "--porcelain", "--untracked-files=normal"])
                        .line()
                        .is_ok_and(|list| !list.is_empty())
                };
                if entry.file_name() != ".git" {
                    pending.extend(
                        entry.file_type().is_ok_and(|kind| kind.is_dir()).then(|| entry.path()),
                    );
                } else if directory != self.path && (has_own_commits(git(), &given) || has_edits())
                {
                    found.push((inside(&directory), OWN_WORK));
                }
            }
        }
        found.extend(self.own_commits_of_submodules(database, start)?);
        Ok(found)
    }

    /// A submodule's repository outlives `git submodule deinit`, and the worktree's directory too.
    pub fn own_commits_of_submodules(
        &self,
        database: &Database,
        start: ObjectId,
    ) -> Result<Vec<(RepoPath, &'static str)>> {
        let (modules, mut found) = (self.git_dir.join("modules"), Vec::new());
        for head in files::walk(&modules).filter(|file| file.file_name() == "HEAD") {
            let module = head.path().parent().unwrap_or(&modules);
            let name = repo_path(module.strip_prefix(&modules).unwrap_or(module));
            if module.join("objects").is_dir()
                && has_own_commits(
                    Git::at(module, module),
                    &given_commits(database, start, [&name].into_iter())?,
                )
            {
                found.push((name, OWN_WORK));
            }
        }
        Ok(found)
    }
}

/// The commits that these submodules were at in `start`. Their remotes may have no branch on them.
fn given_commits<'a>(
    database: &Database,
    start: ObjectId,
    paths: impl Iterator<Item = &'a RepoPath>,
) -> Result<Vec<String>> {
    let root = database.tree_of(start)?;
    Ok(paths
        .filter_map(|path| Some(tree::find_file(database, root, path)?.id.to_string()))
        .collect())
}
