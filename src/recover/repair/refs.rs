//! Repairs to the checkpoint ref, HEAD, the branch, their logs and the index.

use std::collections::HashSet;

use super::Mender;
use crate::checkpoint::history;
use crate::checkpoint::restore::Restorer;
use crate::error::{Result, error};
use crate::git::tree::SUBMODULE;
use crate::git::{Database, Head, ObjectId, metadata};
use crate::session::Checkpoint;

/// The newest checkpoint that can be restored, found only when a repair needs it.
pub(super) type Source<'a> = &'a dyn Fn() -> Result<Option<&'a Checkpoint>>;

impl Mender<'_> {
    /// Whether there is reason to look at more than the newest state.
    fn is_suspicious(&self) -> bool {
        self.manifest.may_be_torn()
            || self.survey.is_thorough
            || !self.survey.damaged_objects(self.session, &self.worktree.repository).is_empty()
    }

    /// An unreadable commit behind fleet's ref would break the user's fetch, gc and `log --all`.
    pub(super) fn mend_checkpoints(&mut self, database: &Database) -> Result<()> {
        let _saving = self.makes_changes.then(|| self.session.lock_checkpoints()).transpose()?;
        let manifest = self.session.manifest()?;
        let Some((newest, keeper)) = manifest.checkpoint.as_ref().zip(manifest.keeper) else {
            return Ok(());
        };
        let tip = database.tip(&self.session.ref_name());
        let is_whole = if self.is_suspicious() {
            history::are_readable(database, &[keeper], manifest.spec.start)
        } else {
            database.is_sound(keeper)
                && database.is_sound(newest.commit)
                && database.is_sound(newest.tree)
        };
        // A runner may be between moving its ref and saying so in the journal.
        let is_ahead = tip.is_some_and(|tip| database.merge_base(tip, keeper) == Some(keeper))
            && self.session.runner_lives()?;
        if is_whole && (tip == Some(keeper) || is_ahead) {
            return Ok(());
        }
        if is_whole {
            return self.fix("rewrite its checkpoint ref from the journal", |it| {
                history::rewrite_ref(it.session, database, keeper)
            });
        }
        // If git itself cannot run, every checkpoint would look damaged.
        database.repository.objects_since(&[manifest.spec.start], manifest.spec.start).map_err(
            |cause| {
                error!("the commit that it started at cannot be read: {cause}")
                    .hint("Fetch it again, or run `git fsck` to see what is damaged")
            },
        )?;
        let kept = history::readable(self.session, database, &manifest)?;
        let dropped = self.session.checkpoints()?.len() - kept.len();
        self.fix(
            format_args!(
                "rewrite its checkpoint ref without the unreadable checkpoints ({dropped})"
            ),
            |it| {
                it.session.set_copy_aside(&it.session.journal_path())?;
                history::keep_only(it.session, database, &kept)
            },
        )
    }

    /// Returns HEAD as it is afterwards.
    pub(super) fn mend_head(&mut self, database: &Database, source: Source) -> Result<Head> {
        let mut head = self.worktree.head()?;
        let (last, start) = (self.last_head(), self.manifest.spec.start);
        let is_readable = |commit: ObjectId| {
            history::are_readable(
                database,
                &[commit],
                last.commit
                    .filter(|known| database.is_sound(*known) && !self.is_suspicious())
                    .unwrap_or(start),
            )
        };
        let ref_file = head
            .branch
            .as_ref()
            .map(|branch| database.repository.common_dir.join("refs/heads").join(branch));
        // `git switch --orphan` leaves a branch with no commit, and that is no damage.
        let is_unborn = head.commit.is_none()
            && head.branch != last.branch
            && ref_file.as_ref().is_some_and(|file| !file.exists())
            && !self.manifest.may_be_torn();
        let mut logs_are_suspect = self.is_suspicious();
        if !is_unborn && !head.commit.is_some_and(is_readable) {
            let commit = source()?.map_or(start, |source| source.head);
            head.commit = Some(commit);
            logs_are_suspect = true;
            let name = head.branch.as_deref().unwrap_or("HEAD");
            self.fix_files(
                format_args!(
                    "reset the unreadable {name} to {}, where the last checkpoint had it",
                    commit.short()
                ),
                |it| match (&head.branch, &ref_file) {
                    (Some(branch), Some(file)) => {
                        it.session.set_copy_aside(file)?;
                        database.set_own_ref(&format!("refs/heads/{branch}"), commit)
                    }
                    _ => it.worktree.point_head(&head),
                },
            )?;
        }
        if logs_are_suspect {
            self.mend_logs(
                database,
                head.branch.as_deref().unwrap_or(&self.manifest.spec.branch.clone()),
            )?;
        }
        Ok(head)
    }

    fn mend_logs(&mut self, database: &Database, branch: &str) -> Result<()> {
        let start = self.manifest.spec.start;
        let whole = |commits: &[ObjectId]| -> HashSet<ObjectId> {
            history::sift(commits, &|some| history::are_readable(database, some, start))
                .into_iter()
                .collect()
        };
        for log in self.worktree.reflogs(branch) {
            if let Some(mended) = metadata::mended_reflog(&log, whole) {
                let name =
                    log.strip_prefix(&database.repository.common_dir).unwrap_or(&log).display();
                self.fix(format!("drop the broken lines of {name}"), |it| {
                    it.overwrite(&log, &mended)
                })?;
            }
        }
        for pointer in self.worktree.disposable_pointers() {
            let is_broken = std::fs::read(&pointer)
                .is_ok_and(|text| !ObjectId::from_hex(&text).is_ok_and(|id| database.is_sound(id)));
            if is_broken {
                self.fix(
                    format_args!(
                        "drop the broken {}",
                        pointer.file_name().unwrap_or_default().display()
                    ),
                    |it| it.set_aside_all(&[&pointer]),
                )?;
            }
        }
        Ok(())
    }

    pub(super) fn mend_index(
        &mut self,
        database: &Database,
        head: &Head,
        source: Source,
    ) -> Result<()> {
        let (index, Some(commit)) = (self.worktree.git_dir.join("index"), head.commit) else {
            return Ok(());
        };
        let staged = self.worktree.staged_since(commit).ok().filter(|_| index.exists());
        let has_its_files = staged.is_some_and(|staged| {
            staged.iter().filter_map(|(_, entry)| *entry).all(|entry| {
                entry.mode == SUBMODULE
                    || database.is_sound(entry.id)
                    || database.is_empty_blob(entry.id)
            })
        });
        if has_its_files && !(self.is_suspicious() && self.worktree.index_is_damaged(database)) {
            // An index in a conflict has no trees, and this fails harmlessly.
            if self.makes_changes && self.is_suspicious() {
                let _ = self.worktree.rewrite_index_trees();
            }
            return Ok(());
        }
        let source = source()?.filter(|source| source.head == commit);
        let origin = if source.is_some() { "the last checkpoint's staged state" } else { "HEAD" };
        self.fix_files(format_args!("rebuild the index from {origin}"), |it| {
            it.set_aside_all(&[&index])?;
            match source {
                Some(source) => {
                    let restorer = Restorer::new(it.session, &it.worktree, database, source)?;
                    restorer.write_git_state()?;
                    restorer.write_index()
                }
                None => it.worktree.set_index(database.tree_of(commit)?, &[], &[]),
            }
        })
    }
}
