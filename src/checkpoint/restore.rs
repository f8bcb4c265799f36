//! Writing a checkpoint's files and staged state back into a worktree.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::Path;

use super::extras::{Extras, PrivateFile, PrivateStore};
use crate::error::{Context, Result};
use crate::fault;
use crate::git::loose::Batch;
use crate::git::tree::{self, Difference, EXECUTABLE, Entry, FILE, SUBMODULE};
use crate::git::{self, Database, IndexEntry, RepoPath, Worktree};
use crate::host::files;
use crate::session::{Checkpoint, Session};

pub struct Restorer<'a> {
    worktree: &'a Worktree,
    database: &'a Database,
    pub checkpoint: &'a Checkpoint,
    store: PrivateStore,
    pub extras: Extras,
}

impl<'a> Restorer<'a> {
    pub fn new(
        session: &Session,
        worktree: &'a Worktree,
        database: &'a Database,
        checkpoint: &'a Checkpoint,
    ) -> Result<Self> {
        let store = PrivateStore::of(session);
        Ok(Self { worktree, database, checkpoint, extras: store.extras(checkpoint)?, store })
    }

    /// What the checkpoint had changed since its HEAD.
    pub fn uncommitted(&self) -> Result<Vec<Difference>> {
        tree::compare(
            self.database,
            Some(self.database.tree_of(self.checkpoint.head)?),
            self.checkpoint.tree,
        )
    }

    /// Deletes a file, and the directories that this leaves empty.
    pub fn delete(&self, path: &[u8]) -> Result<()> {
        let place = self.worktree.file(path);
        if place.symlink_metadata().is_ok_and(|found| !found.is_dir()) {
            fs::remove_file(&place).context(|| format!("cannot delete {}", place.display()))?;
        }
        git::parents(path).all(|parent| fs::remove_dir(self.worktree.file(parent)).is_ok());
        Ok(())
    }

    /// Writes these files of the checkpoint's tree. The caller has made sure that nothing unsaved is there.
    pub fn write(&self, entries: &[(&RepoPath, Entry)]) -> Result<()> {
        let entries: Vec<_> = entries.iter().filter(|(_, entry)| entry.mode != SUBMODULE).collect();
        let changed: HashSet<RepoPath> =
            self.uncommitted()?.into_iter().map(|difference| difference.path).collect();
        let filtered: HashSet<&RepoPath> = self.extras.filtered.iter().collect();
        let written: HashSet<&RepoPath> = entries.iter().map(|(path, _)| *path).collect();
        // Changed files were stored byte for byte, so git must not convert them.
        let (raw, checked_out): (Vec<_>, Vec<_>) =
            entries.into_iter().partition(|(path, entry)| {
                matches!(entry.mode, FILE | EXECUTABLE)
                    && changed.contains(*path)
                    && !filtered.contains(path)
            });
        self.worktree.write_files(
            self.checkpoint.tree,
            &checked_out.iter().map(|(path, _)| *path).collect::<Vec<_>>(),
        )?;
        fault::step();
        raw.into_iter().try_for_each(|(path, entry)| {
            let permissions = if entry.mode == EXECUTABLE { 0o777 } else { 0o666 };
            write_file(&self.worktree.file(path), &self.database.blob(entry.id)?, permissions)
        })?;
        for (path, bits) in
            self.extras.permissions.iter().filter(|(path, _)| written.contains(path))
        {
            fs::set_permissions(self.worktree.file(path), PermissionsExt::from_mode(*bits))?;
        }
        Ok(())
    }

    pub fn private_bytes(&self, file: &PrivateFile) -> Result<Vec<u8>> {
        self.store.get(&file.digest)
    }

    pub fn write_private(&self, file: &PrivateFile) -> Result<()> {
        write_file(&self.worktree.file(&file.path), &self.private_bytes(file)?, file.permissions)
    }

    /// Puts back the settings of a sparse checkout, and any merge or rebase that was under way.
    pub fn write_git_state(&self) -> Result<()> {
        self.worktree.forget_operation()?;
        self.extras.git_state.iter().try_for_each(|file| {
            write_file(
                &self.worktree.git_dir.join(git::os_path(&file.path)),
                &self.private_bytes(file)?,
                file.permissions,
            )
        })
    }

    pub fn write_index(&self) -> Result<()> {
        let mut entries = self.extras.conflicts.clone();
        let batch = Batch::new(self.database)?;
        for file in &self.extras.staged_private {
            let mode = if file.permissions & 0o100 == 0 { FILE } else { EXECUTABLE };
            entries.push(IndexEntry {
                path: file.path.clone(),
                stage: 0,
                entry: Entry { mode, id: batch.blob(&self.private_bytes(file)?)? },
            });
        }
        batch.publish(Vec::new())?;
        self.worktree.set_index(self.checkpoint.staged, &entries, &self.extras.intent_to_add)
    }
}

/// Makes a new file, so that nothing is written through a symlink or into a hard link.
fn write_file(place: &Path, bytes: &[u8], permissions: u32) -> Result<()> {
    let write = || {
        fs::create_dir_all(place.parent().unwrap_or(place))?;
        files::remove(place)?;
        File::options().write(true).create_new(true).mode(permissions).open(place)?.write_all(bytes)
    };
    write().context(|| format!("cannot write {}", place.display()))
}
