//! Attributes, and the clean filters (LFS, git-crypt) that only the `git` program can run.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use bstr::ByteSlice;

use super::command::{Git, split_nul};
use super::{Database, ObjectId, RepoPath, Worktree, os_path, parents, tree};
use crate::error::{Result, error};

impl Database {
    /// The files outside a worktree that can give its paths attributes.
    pub fn attribute_files(&self) -> Vec<PathBuf> {
        let prefixes = ["", "/usr/local", "/opt/homebrew"]
            .map(|prefix| format!("{prefix}/etc/gitattributes").into());
        [
            self.repository.common_dir.join("info/attributes"),
            self.user_file("core.attributesFile", "attributes"),
        ]
        .into_iter()
        .chain(prefixes)
        .collect()
    }

    /// The files outside a worktree that decide what git sees in it.
    pub fn rule_files(&self, worktree: &Worktree) -> Vec<PathBuf> {
        let shared = ["config", "info/exclude"].map(|name| self.repository.common_dir.join(name));
        let own =
            ["config.worktree", "info/sparse-checkout"].map(|name| worktree.git_dir.join(name));
        [
            self.attribute_files(),
            shared.into(),
            own.into(),
            vec![self.user_file("core.excludesFile", "ignore")],
        ]
        .concat()
    }

    fn user_file(&self, key: &str, default: &str) -> PathBuf {
        use etcetera::BaseStrategy;
        let default = || {
            etcetera::base_strategy::Xdg::new()
                .map(|xdg| xdg.config_dir().join("git").join(default))
        };
        self.setting_path(key).unwrap_or_else(|| default().unwrap_or_default())
    }

    /// The file that git-lfs keeps the content in, if `blob` is one of its pointers.
    pub fn lfs_file(&self, blob: ObjectId) -> Option<PathBuf> {
        let pointer =
            self.size(blob).filter(|size| *size < 1024).and_then(|_| self.blob(blob).ok())?;
        let hash =
            pointer.lines().find_map(|line| line.strip_prefix(b"oid sha256:"))?.to_str().ok()?;
        Some(
            self.repository
                .common_dir
                .join("lfs/objects")
                .join(hash.get(..2)?)
                .join(hash.get(2..4)?)
                .join(hash),
        )
    }
}

impl Worktree {
    /// The name of the filter for each of `paths` that has one.
    pub fn filters(
        &self,
        database: &Database,
        head_tree: ObjectId,
        paths: &[&RepoPath],
    ) -> Result<BTreeMap<RepoPath, String>> {
        if !self.may_have_filters(database, head_tree, paths) {
            return Ok(BTreeMap::new());
        }
        attribute_values(self.git().args(["check-attr"]), "filter", paths)
    }

    /// Asking git means loading the index, so first see whether any rule could name a filter.
    fn may_have_filters(
        &self,
        database: &Database,
        head_tree: ObjectId,
        paths: &[&RepoPath],
    ) -> bool {
        if paths.is_empty() {
            return false;
        }
        let directories: BTreeSet<&[u8]> = paths.iter().flat_map(|path| parents(path)).collect();
        let rule_paths =
            directories.into_iter().map(|directory| [directory, b"/.gitattributes"].concat());
        let inside = rule_paths.chain([b".gitattributes".to_vec()]).filter_map(|path| {
            // git falls back on the tracked version of a rule file that is missing.
            let tracked = || database.blob(tree::find_file(database, head_tree, &path)?.id).ok();
            std::fs::read(self.path.join(os_path(&path))).ok().or_else(tracked)
        });
        let outside =
            database.attribute_files().into_iter().filter_map(|path| std::fs::read(path).ok());
        outside.chain(inside).any(|rules| rules.contains_str("filter"))
    }

    /// Stores the files as `git add` would, through a copy of the index. Fails unless `filter` ran.
    pub fn store_filtered(&self, filter: &str, paths: &[&RepoPath]) -> Result<Vec<ObjectId>> {
        let index = self.scratch_index()?;
        std::fs::copy(self.git_dir.join("index"), index.path())?;
        let wanted: BTreeSet<&[u8]> = paths.iter().map(|path| &path[..]).collect();
        // Removed first, or git would trust the copy's file times and skip the filter.
        index.git().args(["update-index", "--force-remove", "-z", "--stdin"]).input(paths).run()?;
        // Unless a filter is required, git answers its failure by storing the plain text.
        let strict = ["-c", &format!("filter.{filter}.required=true"), "-c", "core.safecrlf=false"];
        index
            .git()
            .args(strict)
            .args(["update-index", "--add", "--replace", "-z", "--stdin"])
            .input(paths)
            .run()?;
        let mut stored = BTreeMap::new();
        index.git().args(["ls-files", "--stage", "-z"]).records(0, |record| {
            if let Some((fields, path)) =
                record.split_once_str("\t").filter(|(_, path)| wanted.contains(path))
            {
                stored.insert(
                    RepoPath::from(path),
                    ObjectId::from_hex(fields.split_str(" ").nth(1).unwrap_or_default())?,
                );
            }
            Ok(())
        })?;
        paths
            .iter()
            .map(|path| {
                stored.get(*path).copied().ok_or_else(|| error!("git did not store {path}"))
            })
            .collect()
    }

    /// Whether git converts line endings for any of `paths`.
    pub fn converts_line_endings(&self, paths: &[&RepoPath]) -> bool {
        let setting = self.git().args(["config", "--type=bool-or-str", "core.autocrlf"]).line();
        let has = |attribute| {
            attribute_values(self.git().args(["check-attr"]), attribute, paths)
                .is_ok_and(|found| !found.is_empty())
        };
        setting.is_ok_and(|value| value != "false") || has("text") || has("eol")
    }
}

/// Finishes a `git check-attr` command, and keeps the paths for which the attribute is set.
pub(super) fn attribute_values<P: AsRef<[u8]>>(
    check: Git,
    attribute: &str,
    paths: &[P],
) -> Result<BTreeMap<RepoPath, String>> {
    let output = check.args(["-z", "--stdin", attribute]).input(paths).bytes()?;
    let fields: Vec<&[u8]> = split_nul(&output).collect();
    let set =
        fields.chunks_exact(3).filter(|answer| !matches!(answer[2], b"unspecified" | b"unset"));
    Ok(set.map(|answer| (answer[0].into(), answer[2].to_str_lossy().into_owned())).collect())
}
