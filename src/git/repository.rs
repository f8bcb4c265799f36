//! Finding a repository, and the questions about it that need no worktree.

use std::path::{Path, PathBuf};

use bstr::ByteSlice;
use serde::{Deserialize, Serialize};

use super::command::{Git, split_nul};
use super::{Database, ObjectId, RepoPath, os_path};
use crate::error::{Result, error};

/// A repository, known by the canonical path of the git directory that its worktrees share.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Repository {
    pub common_dir: PathBuf,
}

/// The place in a repository where the user stands.
pub struct Checkout {
    pub repository: Repository,
    pub(super) git_dir: PathBuf,
    pub hooks_dir: PathBuf,
    directory: PathBuf,
}

impl Checkout {
    pub fn find(directory: &Path) -> Result<Self> {
        super::locate()?;
        let question = [
            "rev-parse",
            "--path-format=absolute",
            "--git-common-dir",
            "--git-dir",
            "--git-path",
            "hooks",
        ];
        let answer = Git::new(directory).args(question).bytes().map_err(|cause| {
            error!("{} is not in a usable git repository: {cause}", directory.display())
                .hint("Change to your project's directory, or start a repository with `git init`")
        })?;
        let lines: Vec<&str> = answer.to_str().unwrap_or_default().lines().collect();
        let [common_dir, git_dir, hooks_dir] = lines[..] else {
            return Err(error!("the path of this repository is not UTF-8, or holds a line break")
                .hint("Rename its directory"));
        };
        Ok(Self {
            repository: Repository { common_dir: Path::new(common_dir).canonicalize()? },
            git_dir: git_dir.into(),
            hooks_dir: hooks_dir.into(),
            directory: directory.to_owned(),
        })
    }

    /// The commit that `revision` means here, and its full ref name if it is a ref.
    pub fn resolve(&self, revision: &str) -> Option<(ObjectId, Option<String>)> {
        if revision.starts_with('-') {
            return None;
        }
        let question = [
            "rev-parse",
            &format!("{revision}^{{commit}}"),
            "--symbolic-full-name",
            revision,
            "--",
        ];
        let answer = Git::new(&self.directory).args(question).line().ok()?;
        let mut lines = answer.lines();
        let commit = lines.next()?.parse().ok()?;
        Some((commit, lines.next().filter(|name| name.starts_with("refs/")).map(str::to_owned)))
    }
}

impl Repository {
    /// The directory that people know the repository by.
    pub fn root(&self) -> &Path {
        let hidden = self
            .common_dir
            .file_name()
            .is_some_and(|name| name.as_encoded_bytes().starts_with(b"."));
        self.common_dir.parent().filter(|_| hidden).unwrap_or(&self.common_dir)
    }

    pub fn name(&self) -> String {
        let name = self.root().file_name().unwrap_or_default().to_string_lossy();
        name.strip_suffix(".git").unwrap_or(&name).to_owned()
    }

    pub fn exists(&self) -> bool {
        self.common_dir.join("objects").is_dir()
    }

    pub fn open(&self) -> Result<Database> {
        Database::open(self)
    }

    pub fn uses_reftable(&self) -> bool {
        self.common_dir.join("reftable").is_dir()
    }

    pub(super) fn git(&self) -> Git {
        Git::new(&self.common_dir).env("GIT_DIR", &self.common_dir)
    }

    pub fn is_valid_branch_name(name: &str) -> bool {
        !name.starts_with('-')
            && name != "HEAD"
            && git2::Reference::is_valid_name(&format!("refs/heads/{name}"))
    }

    /// Fails if the branch exists. Sets no upstream, so it needs no lock on the config.
    pub fn create_branch(&self, branch: &str, commit: ObjectId) -> Result<()> {
        let name = format!("refs/heads/{branch}");
        self.git()
            .args(["update-ref", "-m", "branch: Created by fleet", &name, &commit.to_string(), ""])
            .run()
    }

    /// Fails if the branch is no longer at `tip`.
    pub fn delete_branch(&self, branch: &str, tip: ObjectId) -> Result<()> {
        let name = format!("refs/heads/{branch}");
        self.git()
            .args([
                "-c",
                "core.packedRefsTimeout=10000",
                "update-ref",
                "-d",
                &name,
                &tip.to_string(),
            ])
            .run()
    }

    /// The worktrees that have `branch` checked out.
    pub fn checkouts_of(&self, branch: &str) -> Result<Vec<PathBuf>> {
        let list = self.git().args(["worktree", "list", "--porcelain", "-z"]).bytes()?;
        let wanted = format!("branch refs/heads/{branch}");
        let (mut current, mut found) = (PathBuf::new(), Vec::new());
        for line in split_nul(&list) {
            if let Some(path) = line.strip_prefix(b"worktree ") {
                current = os_path(path).to_owned();
            } else if line == wanted.as_bytes() {
                found.push(current.clone());
            }
        }
        Ok(found)
    }

    /// The objects that `tips` need and `known` does not. Fails if a commit or tree is unreadable.
    pub fn objects_since(&self, tips: &[ObjectId], known: ObjectId) -> Result<Vec<ObjectId>> {
        let list = ["rev-list", "--objects", "--no-object-names", "--missing=allow-promisor"];
        let revisions = tips.iter().map(ObjectId::to_string).chain([format!("^{known}")]);
        let mut ids = Vec::new();
        self.git()
            .args(list)
            .args(revisions)
            .records(b'\n', |id| ObjectId::from_hex(id).map(|id| ids.push(id)))?;
        Ok(ids)
    }

    /// One line for each of the newest commits that `tip` has and `base` lacks.
    pub fn summarize_commits(
        &self,
        base: ObjectId,
        tip: ObjectId,
        most: usize,
    ) -> Result<Vec<String>> {
        let log = [
            "log",
            "--no-show-signature",
            "--format=%h %s",
            &format!("-{most}"),
            &format!("{base}..{tip}"),
        ];
        Ok(self.git().args(log).line()?.lines().map(str::to_owned).collect())
    }

    /// Shows a diff as `git diff` would, with the user's pager, colours and diff drivers.
    pub fn show_diff(
        &self,
        worktree: &super::Worktree,
        trees: [ObjectId; 2],
        options: &[&str],
        paths: &[RepoPath],
    ) -> Result<()> {
        use std::os::unix::process::ExitStatusExt;
        let git = if worktree.link() == super::Link::Sound { worktree.git() } else { self.git() };
        let status = git
            .args(["diff"])
            .args(options)
            .args(trees.map(String::from))
            .paths(paths)
            .on_terminal()?;
        if status.success() || status.signal() == Some(libc::SIGPIPE) {
            return Ok(());
        }
        Err(error!("git diff failed with {status}")
            .hint("git's own message is above. If it is about objects, run `fleet doctor`"))
    }
}
