//! Reading objects, and reading and writing the refs that all worktrees share.

use std::path::PathBuf;
use std::sync::Once;
use std::time::Duration;

use git2::ErrorCode;

use super::{ObjectId, Repository, loose};
use crate::error::{Context, Result};
use crate::host::{self, files};

pub struct Database {
    pub(super) raw: git2::Repository,
    pub repository: Repository,
}

/// Larger files count as changed, with no lines, like binary ones.
const LARGEST_FILE_WITH_LINES: usize = 1 << 20;

impl Database {
    pub(super) fn open(repository: &Repository) -> Result<Self> {
        static OPTIONS: Once = Once::new();
        // SAFETY: every other use of libgit2's options comes after this `Once`.
        OPTIONS.call_once(|| unsafe {
            // The `git` program has already applied `safe.directory`, from files that libgit2 misses.
            let _ = git2::opts::set_verify_owner_validation(false);
            // `is_sound` hashes where it matters.
            git2::opts::strict_hash_verification(false);
        });
        let raw = git2::Repository::open_bare(&repository.common_dir);
        let raw = raw.context(|| format!("cannot open {}", repository.common_dir.display()))?;
        Ok(Self { raw, repository: repository.clone() })
    }

    pub fn has(&self, id: ObjectId) -> bool {
        self.raw.odb().is_ok_and(|odb| odb.exists(id.0))
    }

    /// Whether the object is there and, if loose, matches its hash.
    pub fn is_sound(&self, id: ObjectId) -> bool {
        loose::verify(&self.repository, id).unwrap_or_else(|| self.has(id))
    }

    /// `git add -N` puts this id in the index without always storing it.
    pub fn is_empty_blob(&self, id: ObjectId) -> bool {
        git2::Oid::hash_object_ext(git2::ObjectType::Blob, b"", id.0.object_format())
            .is_ok_and(|empty| empty == id.0)
    }

    pub fn blob(&self, id: ObjectId) -> Result<Vec<u8>> {
        Ok(self.raw.find_blob(id.0)?.content().to_vec())
    }

    pub fn size(&self, id: ObjectId) -> Option<u64> {
        Some(self.raw.odb().ok()?.read_header(id.0).ok()?.0 as u64)
    }

    pub fn tree_of(&self, commit: ObjectId) -> Result<ObjectId> {
        Ok(ObjectId(self.raw.find_commit(commit.0)?.tree_id()))
    }

    pub fn merge_base(&self, one: ObjectId, other: ObjectId) -> Option<ObjectId> {
        if one == other {
            Some(one)
        } else {
            self.raw.merge_base(one.0, other.0).ok().map(ObjectId)
        }
    }

    /// Lines added and removed between two versions of a file, whatever their line endings.
    pub fn changed_lines(&self, old: Option<ObjectId>, new: Option<ObjectId>) -> (u64, u64) {
        let text = |id: Option<ObjectId>| match id {
            None => Some(Vec::new()),
            Some(id) => self
                .size(id)
                .filter(|size| *size <= LARGEST_FILE_WITH_LINES as u64)
                .and_then(|_| self.blob(id).ok()),
        };
        let count = || {
            let (old, new) = (text(old)?, text(new)?);
            let mut options = git2::DiffOptions::new();
            let endings_differ = old.ends_with(b"\r\n") != new.ends_with(b"\r\n");
            options.context_lines(0).ignore_whitespace_eol(endings_differ);
            git2::Patch::from_buffers(&old, None, &new, None, Some(&mut options))
                .ok()?
                .line_stats()
                .ok()
        };
        count().map_or((0, 0), |(_, added, removed)| (added as u64, removed as u64))
    }

    /// Where a ref points. An unreadable ref points nowhere.
    pub fn tip(&self, name: &str) -> Option<ObjectId> {
        self.raw.refname_to_id(name).ok().map(ObjectId)
    }

    pub fn branch_tip(&self, branch: &str) -> Option<ObjectId> {
        self.tip(&format!("refs/heads/{branch}"))
    }

    /// The direct refs whose names match `glob`.
    pub fn refs(&self, glob: &str) -> Result<Vec<(String, ObjectId)>> {
        let refs = self.raw.references_glob(glob)?.flatten();
        Ok(refs
            .filter_map(|found| Some((found.name().ok()?.to_owned(), ObjectId(found.target()?))))
            .collect())
    }

    /// The branch that the main checkout is on, as a full ref name.
    pub fn main_head(&self) -> Option<String> {
        Some(self.raw.find_reference("HEAD").ok()?.symbolic_target().ok()??.to_owned())
    }

    /// Sets refs in one step, and puts the main checkout on `head` if it has lost its HEAD.
    pub fn restore_refs(&self, refs: &[(String, ObjectId)], head: Option<&str>) -> Result<()> {
        let git = || {
            self.repository.git().args([
                "-c",
                "core.fsync=reference",
                "-c",
                "core.hooksPath=/dev/null",
            ])
        };
        let updates = refs.iter().map(|(name, id)| format!("update {name}\0{id}\0"));
        git().args(["update-ref", "-z", "--stdin"]).input(updates).run()?;
        match head.filter(|_| self.raw.find_reference("HEAD").is_err()) {
            Some(head) => git().args(["symbolic-ref", "HEAD", head]).run(),
            None => Ok(()),
        }
    }

    /// Sets a ref that only the caller writes, whatever state a crash left it in.
    pub fn set_own_ref(&self, name: &str, commit: ObjectId) -> Result<()> {
        if self.repository.uses_reftable() {
            // All refs share the table, so it must never be listed before it is on disk.
            let update = [
                "-c",
                "core.fsync=reference",
                "-c",
                "core.hooksPath=/dev/null",
                "-c",
                "reftable.lockTimeout=2000",
            ];
            return self
                .repository
                .git()
                .args(update)
                .args(["update-ref", name, &commit.to_string()])
                .run();
        }
        let file = self.repository.common_dir.join(name);
        let lock = PathBuf::from(format!("{}.lock", file.display()));
        // `git pack-refs` holds the lock for a moment. One that stays is from a killed fleet.
        if !host::wait_until(Duration::from_millis(300), || !lock.exists()) {
            files::remove(&lock)?;
        }
        if self.tip(name).is_none() {
            files::remove(&file)?;
        }
        self.raw
            .reference(name, commit.0, true, "fleet")
            .map(drop)
            .context(|| format!("cannot write {name}"))
    }

    pub fn delete_own_ref(&self, name: &str) -> Result<()> {
        match self.raw.find_reference(name) {
            Err(error) if error.code() == ErrorCode::NotFound => Ok(()),
            _ => {
                files::remove(&self.repository.common_dir.join(format!("{name}.lock")))?;
                self.repository
                    .git()
                    .args(["-c", "core.packedRefsTimeout=10000", "update-ref", "-d", name])
                    .run()
            }
        }
    }

    /// What must be flushed for the ref's present value to be on disk.
    pub fn ref_files(&self, name: &str) -> Vec<PathBuf> {
        let common = &self.repository.common_dir;
        if self.repository.uses_reftable() {
            let tables = common.join("reftable");
            return files::entries(&tables)
                .map(|table| table.path())
                .chain([tables.clone()])
                .collect();
        }
        files::with_parents(&common.join("refs"), &common.join(name)).collect()
    }

    pub(super) fn setting_path(&self, key: &str) -> Option<PathBuf> {
        self.raw.config().ok()?.get_path(key).ok()
    }
}
