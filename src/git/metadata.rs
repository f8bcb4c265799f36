//! The small files in a git directory that git does not flush, and what they look like when torn.

use std::collections::HashSet;
use std::fs;
use std::path::{Path, PathBuf};

use bstr::ByteSlice;

use super::{ObjectId, Repository, Worktree};
use crate::error::Result;
use crate::host::files;

/// What git keeps about a merge, rebase, cherry-pick, revert or bisect under way.
const OPERATION_FILES: [&str; 14] = [
    "MERGE_HEAD",
    "MERGE_MODE",
    "MERGE_MSG",
    "MERGE_AUTOSTASH",
    "SQUASH_MSG",
    "CHERRY_PICK_HEAD",
    "REVERT_HEAD",
    "REBASE_HEAD",
    "rebase-merge",
    "rebase-apply",
    "sequencer",
    "BISECT_START",
    "BISECT_LOG",
    "BISECT_TERMS",
];
const SETTING_FILES: [&str; 2] = ["config.worktree", "info/sparse-checkout"];
const COMMIT_FILES: [&str; 6] = [
    "MERGE_HEAD",
    "MERGE_AUTOSTASH",
    "CHERRY_PICK_HEAD",
    "REVERT_HEAD",
    "rebase-merge/orig-head",
    "rebase-merge/autostash",
];

/// Whether a text file is empty or holds NULs, as git never writes it.
pub fn is_torn(path: &Path) -> bool {
    fs::read(path).is_ok_and(|bytes| bytes.is_empty() || bytes.contains(&0))
}

/// The tables of a reftable stack that can still be read; `None` if that is all of them.
pub fn whole_tables(stack: &Path) -> Option<String> {
    let list = fs::read_to_string(stack.join("tables.list")).ok()?;
    // A table ends in a footer that repeats its header, and whose length depends on the hash.
    let is_whole = |name: &&str| {
        fs::read(stack.join(name)).is_ok_and(|table| {
            table.starts_with(b"REFT")
                && [68, 72].iter().any(|footer| {
                    table.len() > *footer && table[table.len() - footer..].starts_with(b"REFT")
                })
        })
    };
    let whole: String = list.lines().take_while(is_whole).map(|name| format!("{name}\n")).collect();
    let has_tables = || {
        files::entries(stack)
            .any(|file| file.path().extension().is_some_and(|extension| extension == "ref"))
    };
    (whole != list || list.is_empty() && has_tables()).then_some(whole)
}

impl Worktree {
    /// The files in the git directory, besides HEAD and the index, that a session's state lives in.
    pub fn state_files(&self) -> Vec<PathBuf> {
        let roots =
            OPERATION_FILES.iter().chain(&SETTING_FILES).map(|name| self.git_dir.join(name));
        let mut found: Vec<_> =
            roots.flat_map(|root| files::walk(&root)).map(walkdir::DirEntry::into_path).collect();
        found.sort();
        found
    }

    pub fn forget_operation(&self) -> Result<()> {
        Ok(OPERATION_FILES.iter().try_for_each(|name| files::remove(&self.git_dir.join(name)))?)
    }

    /// The commits that an operation under way needs.
    pub fn operation_commits(&self) -> Vec<ObjectId> {
        let texts =
            COMMIT_FILES.iter().filter_map(|name| fs::read_to_string(self.git_dir.join(name)).ok());
        texts.flat_map(|text| text.lines().flat_map(str::parse).collect::<Vec<_>>()).collect()
    }

    /// What must be flushed for HEAD, the index and the registration to be on disk.
    pub fn head_files(&self) -> Vec<PathBuf> {
        let own = [&self.git_dir, &self.git_dir.join("reftable"), &self.git_dir.join("logs")]
            .map(|path| files::entries(path));
        let shared = ["packed-refs", "config", "worktrees", ""]
            .map(|name| self.repository.common_dir.join(name));
        let own = own.into_iter().flatten().map(|entry| entry.path());
        own.chain(shared)
            .chain(self.state_files())
            .chain([self.git_dir.clone(), self.path.join(".git")])
            .collect()
    }

    /// The lock files that only git commands in this worktree take.
    pub fn own_locks(&self, branch: &str) -> Vec<PathBuf> {
        let own = [&self.git_dir, &self.git_dir.join("reftable")].map(|path| files::entries(path));
        let branch_lock = self.repository.common_dir.join(format!("refs/heads/{branch}.lock"));
        own.into_iter()
            .flatten()
            .map(|entry| entry.path())
            .chain([branch_lock])
            .filter(|path| is_lock(path))
            .collect()
    }

    /// The reflogs that commits in this worktree append to.
    pub fn reflogs(&self, branch: &str) -> [PathBuf; 2] {
        [
            self.git_dir.join("logs/HEAD"),
            self.repository.common_dir.join("logs/refs/heads").join(branch),
        ]
    }

    /// One-line pointers that git can do without.
    pub fn disposable_pointers(&self) -> [PathBuf; 2] {
        ["ORIG_HEAD", "AUTO_MERGE"].map(|name| self.git_dir.join(name))
    }
}

fn is_lock(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension == "lock") && path.is_file()
}

impl Repository {
    /// The lock files that any worktree's git commands may hold.
    pub fn shared_locks(&self) -> Vec<PathBuf> {
        let shallow = ["", "reftable", "objects", "objects/info"]
            .map(|name| files::entries(&self.common_dir.join(name)));
        let deep = ["refs", "logs"].map(|name| files::walk(&self.common_dir.join(name)));
        let shallow = shallow.into_iter().flatten().map(|entry| entry.path());
        let all = shallow.chain(deep.into_iter().flatten().map(walkdir::DirEntry::into_path));
        all.filter(|path| is_lock(path) || path.ends_with("packed-refs.new")).collect()
    }

    /// Caches that git rebuilds, and fails on when they are empty.
    pub fn empty_caches(&self) -> Vec<PathBuf> {
        let caches = ["objects/info/commit-graph", "objects/pack/multi-pack-index"]
            .map(|name| self.common_dir.join(name));
        caches
            .into_iter()
            .filter(|path| path.metadata().is_ok_and(|file| file.len() == 0))
            .collect()
    }

    /// The newest value in the ref's own log.
    pub fn last_logged(&self, name: &str) -> Option<ObjectId> {
        let log = fs::read(self.common_dir.join("logs").join(name)).ok()?;
        ObjectId::from_hex(log.lines().next_back()?.split_str(" ").nth(1)?).ok()
    }
}

/// The reflog without its torn lines and those that name lost commits; `None` if it has none.
/// `whole` picks the commits that are not lost.
pub fn mended_reflog(
    path: &Path,
    whole: impl FnOnce(&[ObjectId]) -> HashSet<ObjectId>,
) -> Option<Vec<u8>> {
    let log = fs::read(path).ok()?;
    let commits = |line: &[u8]| -> Option<Vec<ObjectId>> {
        let ids: Vec<ObjectId> = line.split_str(" ").take(2).flat_map(ObjectId::from_hex).collect();
        (ids.len() == 2 && line.ends_with(b"\n") && !line.contains(&0))
            .then(|| ids.into_iter().filter(|id| !id.is_zero()).collect())
    };
    let named: HashSet<ObjectId> =
        log.lines_with_terminator().filter_map(commits).flatten().collect();
    let whole = whole(&Vec::from_iter(named));
    let is_kept =
        |line: &&[u8]| commits(line).is_some_and(|ids| ids.iter().all(|id| whole.contains(id)));
    let mended: Vec<u8> = log.lines_with_terminator().filter(is_kept).flatten().copied().collect();
    (mended != log).then_some(mended)
}
