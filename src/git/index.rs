//! Writing the index and the working files, through the `git` program.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::command::{Git, split_nul};
use super::tree::Entry;
use super::{Database, ObjectId, RepoPath, Repository, Worktree, filters, loose};
use crate::error::Result;
use crate::host::{files, parallel};

/// What a tree cannot say about the index: one side of a conflict, or a file kept out of git.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct IndexEntry {
    pub path: RepoPath,
    pub stage: u8,
    pub entry: Entry,
}

/// A private index for one operation.
pub(super) struct ScratchIndex<'a> {
    worktree: &'a Worktree,
    directory: tempfile::TempDir,
}

impl ScratchIndex<'_> {
    pub fn path(&self) -> PathBuf {
        self.directory.path().join("index")
    }

    pub fn git(&self) -> Git {
        with_private_index(self.worktree.git(), &self.path())
    }
}

fn with_private_index(git: Git, index: &Path) -> Git {
    let plain = [
        "core.splitIndex=false",
        "core.sparseCheckout=false",
        "core.fsmonitor=false",
        "index.sparse=false",
    ];
    git.env("GIT_INDEX_FILE", index).args(plain.iter().flat_map(|setting| ["-c", setting]))
}

impl Worktree {
    pub(super) fn scratch_index(&self) -> Result<ScratchIndex<'_>> {
        Ok(ScratchIndex {
            worktree: self,
            directory: tempfile::TempDir::with_prefix_in("fleet-", &self.git_dir)?,
        })
    }

    /// Makes the index and the tracked files match HEAD. `marker` is set on git and its filters.
    pub fn check_out(&self, marker: (&str, &str)) -> Result<()> {
        // More than the cores, since workers also wait on the file system.
        let workers = format!("checkout.workers={}", (2 * parallel::cores()).min(32));
        let git = self.git().env(marker.0, marker.1).args(["-c", &workers]);
        git.args(["read-tree", "--reset", "-u", "--no-recurse-submodules", "HEAD"]).run()
    }

    /// The bytes that a checkout would write at `path`.
    pub fn checked_out_bytes(&self, path: &RepoPath, blob: ObjectId) -> Result<Vec<u8>> {
        let option = [b"--path=", &path[..]].concat();
        self.git()
            .args(["cat-file", "--filters"])
            .args([super::os_path(&option)])
            .args([blob.to_string()])
            .bytes()
    }

    /// Writes `paths` as a checkout of `tree` would, filters included. The index stays as it is.
    pub fn write_files(&self, tree: ObjectId, paths: &[&RepoPath]) -> Result<()> {
        if paths.is_empty() {
            return Ok(());
        }
        let index = self.scratch_index()?;
        index.git().args(["read-tree", &tree.to_string()]).run()?;
        index.git().args(["checkout-index", "--force", "-z", "--stdin"]).input(paths).run()
    }

    /// Makes the index hold `tree`, then `entries`, then `intended` as by `git add -N`.
    pub fn set_index(
        &self,
        tree: ObjectId,
        entries: &[IndexEntry],
        intended: &[RepoPath],
    ) -> Result<()> {
        self.git()
            .args(["read-tree", "--reset", "--no-recurse-submodules", &tree.to_string()])
            .run()?;
        self.hide_files_outside_sparse_checkout()?;
        if !entries.is_empty() {
            let line = |fields: String, path: &RepoPath| [fields.as_bytes(), b"\t", path].concat();
            let removals =
                entries.iter().map(|it| line(format!("0 {} 0", tree.zeroed()), &it.path));
            let additions = entries.iter().map(|it| {
                line(format!("{:o} {} {}", it.entry.mode, it.entry.id, it.stage), &it.path)
            });
            self.git()
                .args(["update-index", "-z", "--index-info"])
                .input(removals)
                .input(additions)
                .run()?;
        }
        let present: Vec<_> =
            intended.iter().filter(|path| files::is_present(&self.file(path))).collect();
        if !present.is_empty() {
            let add = [
                "--literal-pathspecs",
                "add",
                "-N",
                "-f",
                "--sparse",
                "--pathspec-from-file=-",
                "--pathspec-file-nul",
            ];
            self.git().args(add).input(present).run()?;
        }
        self.git()
            .args(["update-index", "-q", "--unmerged", "--refresh"])
            .bytes_allowing(1)
            .map(drop)
    }

    /// Entries new to the index lack the mark that keeps absent files from showing as deleted.
    fn hide_files_outside_sparse_checkout(&self) -> Result<()> {
        if self
            .git()
            .args(["config", "--bool", "core.sparseCheckout"])
            .line()
            .is_ok_and(|value| value == "true")
        {
            self.git().args(["sparse-checkout", "reapply"]).run()?;
        }
        Ok(())
    }

    /// Whether the index fails its own checksum, which git reads past.
    pub fn index_is_damaged(&self, database: &Database) -> bool {
        let format = database.raw.object_format();
        let bytes = std::fs::read(self.git_dir.join("index")).unwrap_or_default();
        let length = if format == git2::ObjectFormat::Sha1 { 20 } else { 32 };
        let (body, checksum) = bytes.split_at(bytes.len().saturating_sub(length));
        // With `index.skipHash` the checksum is all zeros.
        checksum.iter().any(|byte| *byte != 0)
            && loose::digest(format, body).is_ok_and(|found| found != checksum)
    }

    /// Writes again any tree that the index remembers and the repository has lost.
    pub fn rewrite_index_trees(&self) -> Result<()> {
        self.git().args(["write-tree"]).run()
    }

    /// Everything but the commit that decides which bytes a checkout here writes. `None` if sparse.
    pub fn checkout_settings(&self) -> Result<Option<Vec<u8>>> {
        checkout_settings(self.git(), &self.repository)
    }
}

fn checkout_settings(git: Git, repository: &Repository) -> Result<Option<Vec<u8>>> {
    let keys = r"^(core\.(autocrlf|eol|symlinks|filemode|ignorecase|ignorestat|precomposeunicode|sparsecheckout|sharedrepository)|attr\..*)$";
    let mut settings = git.args(["config", "-z", "--get-regexp", keys]).bytes_allowing(1)?;
    if split_nul(&settings)
        .any(|pair| pair.starts_with(b"core.sparsecheckout") && !pair.ends_with(b"false"))
    {
        return Ok(None);
    }
    for file in repository.open()?.attribute_files() {
        settings.extend(std::fs::read(file).unwrap_or_default());
        settings.push(0);
    }
    settings.extend(files::umask().to_be_bytes());
    Ok(Some(settings))
}

impl Repository {
    pub fn checkout_settings(&self) -> Result<Option<Vec<u8>>> {
        checkout_settings(self.git(), self)
    }

    /// Checks `commit` out into a directory that is no worktree, with its index beside it.
    ///
    /// Files with a filter are left out, since a filter's output may depend on where and when it runs.
    pub fn check_out_unregistered(
        &self,
        commit: ObjectId,
        directory: &Path,
        index: &Path,
    ) -> Result<()> {
        let git = || with_private_index(Git::at(&self.common_dir, directory), index);
        git().args(["read-tree", &commit.to_string()]).run()?;
        let list = git().args(["ls-files", "-z"]).bytes()?;
        let paths: Vec<&[u8]> = split_nul(&list).collect();
        let filtered =
            filters::attribute_values(git().args(["check-attr", "--cached"]), "filter", &paths)?;
        let plain = paths.iter().filter(|path| !filtered.contains_key(bstr::BStr::new(path)));
        git().args(["checkout-index", "--index", "-z", "--stdin"]).input(plain).run()?;
        // git rereads every file that is not a second older than the index, on every status.
        std::thread::sleep(std::time::Duration::from_millis(1100));
        git()
            .args(["update-index", "-q", "--ignore-missing", "--refresh", "--force-write-index"])
            .bytes_allowing(1)
            .map(drop)
    }
}
