//! A linked worktree: registering it, checking its link, and its HEAD.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use super::command::{Git, last_lines, outside_any_repository};
use super::{Checkout, ObjectId, Repository, os_path};
use crate::error::{Context, Result, error};
use crate::host::files;

#[derive(Clone, Debug)]
pub struct Worktree {
    pub repository: Repository,
    pub path: PathBuf,
    /// The worktree's own directory under `worktrees/` in the repository.
    pub git_dir: PathBuf,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Head {
    /// `None` on a branch that has no commit yet.
    pub commit: Option<ObjectId>,
    /// `None` when detached.
    pub branch: Option<String>,
}

/// What is at a worktree's path.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Link {
    Sound,
    /// Nothing, or an empty directory.
    Gone,
    /// Files, whose `.git` or whose registration is missing or wrong.
    Broken,
    /// Another repository or worktree, or not a directory at all.
    Foreign,
}

const LOCK_REASON: &str = "in use by fleet; remove it with `fleet rm`\n";

impl Worktree {
    pub(super) fn git(&self) -> Git {
        Git::at(&self.git_dir, &self.path)
    }

    /// For questions about refs, which have answers even when the directory is gone.
    fn git_without_files(&self) -> Git {
        Git::new(&self.repository.common_dir).env("GIT_DIR", &self.git_dir)
    }

    pub fn file(&self, path: &[u8]) -> PathBuf {
        self.path.join(os_path(path))
    }

    /// Whether a file can be made at `path` without replacing or following anything.
    pub fn is_vacant(&self, path: &[u8]) -> bool {
        let is_directory =
            |path: &[u8]| self.file(path).symlink_metadata().ok().map(|found| found.is_dir());
        is_directory(path).is_none()
            && super::parents(path).all(|parent| is_directory(parent) != Some(false))
    }

    pub fn has_git_file(&self) -> bool {
        files::is_present(&self.path.join(".git"))
    }

    /// The git directory that the worktree's `.git` file names.
    fn linked_git_dir(&self) -> Option<PathBuf> {
        let text = fs::read_to_string(self.path.join(".git")).ok()?;
        Some(self.path.join(text.strip_prefix("gitdir: ")?.trim_end()))
    }

    pub fn link(&self) -> Link {
        if !files::is_present(&self.path)
            || fs::read_dir(&self.path).is_ok_and(|mut entries| entries.next().is_none())
        {
            return Link::Gone;
        }
        let linked = self.linked_git_dir().and_then(|path| path.canonicalize().ok());
        if !self.path.is_dir()
            || self.path.join(".git").is_dir()
            || linked.as_ref().is_some_and(|path| path.file_name() != self.git_dir.file_name())
        {
            return Link::Foreign;
        }
        if linked.as_ref() == Some(&self.git_dir) && self.is_registered() {
            Link::Sound
        } else {
            Link::Broken
        }
    }

    /// Where `git worktree move` has taken it.
    pub fn moved_to(&self) -> Option<PathBuf> {
        let link =
            self.git_dir.join(fs::read_to_string(self.git_dir.join("gitdir")).ok()?.trim_end());
        link.parent()?.canonicalize().ok().filter(|place| link.is_file() && *place != self.path)
    }

    fn is_registered(&self) -> bool {
        let names = |file: &str, wanted: &Path| {
            fs::read_to_string(self.git_dir.join(file)).is_ok_and(|text| {
                let path = self.git_dir.join(text.trim_end());
                path == wanted || path.canonicalize().is_ok_and(|path| path == wanted)
            })
        };
        let head = fs::read_to_string(self.git_dir.join("HEAD")).unwrap_or_default();
        let has_head = head.starts_with("ref: refs/") && head.ends_with('\n')
            || head.trim_end().parse::<ObjectId>().is_ok();
        has_head
            && names("commondir", &self.repository.common_dir)
            && names("gitdir", &self.path.join(".git"))
    }

    /// Writes the files that `git worktree add --lock` would, keeping a HEAD that is readable.
    ///
    /// git's own command cannot choose the name, races with itself, and cannot mend empty files.
    /// The lock keeps `git worktree prune` away while the directory is missing.
    pub fn register(&self, head: &Head) -> Result<()> {
        let is_new = !self.git_dir.exists();
        let draft = if is_new { self.draft_git_dir() } else { self.git_dir.clone() };
        let write = || -> std::io::Result<()> {
            fs::create_dir_all(draft.join("refs"))?;
            fs::write(draft.join("locked"), LOCK_REASON)?;
            fs::write(draft.join("commondir"), "../..\n")?;
            fs::write(draft.join("gitdir"), format!("{}\n", self.path.join(".git").display()))?;
            // git-crypt looks for its key in the worktree's own git directory.
            if self.repository.common_dir.join("git-crypt").is_dir()
                && !files::is_present(&draft.join("git-crypt"))
            {
                std::os::unix::fs::symlink("../../git-crypt", draft.join("git-crypt"))?;
            }
            if is_new || !self.is_registered() {
                fs::write(draft.join("HEAD"), self.head_file(head))?;
            }
            if self.repository.uses_reftable() {
                fs::create_dir_all(draft.join("reftable"))?;
            }
            if is_new {
                fs::create_dir_all(self.repository.common_dir.join("worktrees"))?;
                fs::rename(&draft, &self.git_dir)?;
            }
            fs::create_dir_all(&self.path)?;
            fs::write(self.path.join(".git"), format!("gitdir: {}\n", self.git_dir.display()))
        };
        write().context(|| format!("cannot register the worktree {}", self.path.display()))?;
        if self.repository.uses_reftable() && self.head()?.commit.is_none() {
            self.point_head(head)?;
        }
        Ok(())
    }

    /// Other git commands fail on a half-written directory under `worktrees/`.
    fn draft_git_dir(&self) -> PathBuf {
        self.repository
            .common_dir
            .join(format!("fleet-{}", self.git_dir.file_name().unwrap_or_default().display()))
    }

    fn head_file(&self, head: &Head) -> String {
        match (&head.branch, head.commit) {
            _ if self.repository.uses_reftable() => "ref: refs/heads/.invalid\n".to_owned(),
            (Some(branch), _) => format!("ref: refs/heads/{branch}\n"),
            (None, commit) => format!("{}\n", commit.map(String::from).unwrap_or_default()),
        }
    }

    /// Gives the worktree the sparse checkout and own settings of `source`, as git does.
    pub fn inherit_settings(&self, source: &Checkout) -> Result<()> {
        for name in ["info/sparse-checkout", "config.worktree"] {
            if let Some(text) = files::if_present(fs::read(source.git_dir.join(name)))? {
                fs::create_dir_all(self.git_dir.join("info"))?;
                fs::write(self.git_dir.join(name), text)?;
            }
        }
        let own_config = self.git_dir.join("config.worktree");
        if own_config.exists() {
            let mut config = git2::Config::open(&own_config)?;
            for key in ["core.bare", "core.worktree"] {
                let _ = config.remove(key);
            }
        }
        Ok(())
    }

    /// Runs the `post-checkout` hook as `git worktree add` does.
    pub fn run_checkout_hook(
        &self,
        hooks_dir: &Path,
        commit: ObjectId,
        marker: (&str, &str),
    ) -> Result<()> {
        let hook = hooks_dir.join("post-checkout");
        if rustix::fs::access(&hook, rustix::fs::Access::EXEC_OK).is_err() {
            return Ok(());
        }
        // A file and not a pipe, which a process that the hook leaves running would hold open.
        let log = tempfile::NamedTempFile::new_in(&self.git_dir)?;
        let mut command = outside_any_repository("/bin/sh", &self.path);
        command.args(["-c", r#""$0" "$@""#]).arg(hook).args([
            &commit.zeroed(),
            &commit.to_string(),
            "1",
        ]);
        command.env(marker.0, marker.1).stdin(Stdio::null());
        let status = command
            .stdout(log.as_file().try_clone()?)
            .stderr(log.as_file().try_clone()?)
            .status()?;
        if status.success() {
            return Ok(());
        }
        Err(error!("the post-checkout hook failed: {}", last_lines(&fs::read(log.path())?, status)))
    }

    pub fn unregister(&self) -> Result<()> {
        let draft = self.draft_git_dir();
        files::remove(&draft)?;
        files::if_present(fs::rename(&self.git_dir, &draft))?;
        Ok(files::remove(&draft)?)
    }

    pub fn head(&self) -> Result<Head> {
        let ask = |question: &[&str]| self.git_without_files().args(question).bytes_allowing(1);
        if let Ok(answer) = self
            .git_without_files()
            .args(["rev-parse", "HEAD", "--symbolic-full-name", "HEAD", "--"])
            .line()
        {
            let mut lines = answer.lines();
            let commit = lines.next().and_then(|id| id.parse().ok());
            return Ok(Head { commit, branch: lines.next().and_then(branch_name) });
        }
        let name = ask(&["symbolic-ref", "--quiet", "--no-recurse", "HEAD"]).or_else(|_| {
            fs::read(self.git_dir.join("HEAD"))
                .map(|text| text.get("ref: ".len()..).unwrap_or_default().to_vec())
        })?;
        Ok(Head { commit: None, branch: branch_name(String::from_utf8_lossy(&name).trim_end()) })
    }

    /// Puts HEAD on the branch, or detaches it at the commit. No branch moves.
    pub fn point_head(&self, head: &Head) -> Result<()> {
        let git = self.git_without_files();
        match (&head.branch, head.commit) {
            (Some(branch), _) => {
                git.args(["symbolic-ref", "HEAD", &format!("refs/heads/{branch}")]).run()
            }
            (None, Some(commit)) => {
                git.args(["update-ref", "--no-deref", "HEAD", &commit.to_string()]).run()
            }
            (None, None) => Ok(()),
        }
    }

    /// For logs that are not text files: drops the entries whose commits are lost, and no others.
    pub fn drop_stale_log_entries(&self, branch: &str) -> Result<()> {
        let expire = [
            "reflog",
            "expire",
            "--stale-fix",
            "--rewrite",
            "--expire=never",
            "--expire-unreachable=never",
        ];
        self.git_without_files().args(expire).args(["HEAD", &format!("refs/heads/{branch}")]).run()
    }

    pub fn move_branch(&self, branch: &str, commit: ObjectId, reason: &str) -> Result<()> {
        self.git_without_files()
            .args([
                "update-ref",
                "-m",
                reason,
                &format!("refs/heads/{branch}"),
                &commit.to_string(),
            ])
            .run()
    }
}

fn branch_name(full_name: &str) -> Option<String> {
    full_name.strip_prefix("refs/heads/").filter(|name| *name != ".invalid").map(str::to_owned)
}
