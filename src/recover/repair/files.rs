//! Repairs to working files: those that a power cut tore, or all of them when the worktree is gone.

use std::collections::HashSet;
use std::fs;

use bstr::ByteSlice;
use jiff::Timestamp;

use super::Mender;
use crate::checkpoint::restore::Restorer;
use crate::checkpoint::{PrivateStore, Saver, Scope, WRITEBACK};
use crate::error::Result;
use crate::fault;
use crate::git::status::{Change, IgnoredFiles};
use crate::git::tree::{self, EXECUTABLE, Entry, FILE};
use crate::git::{self, Database, Head, RepoPath};
use crate::host::files;
use crate::session::environment::MARKER_VARIABLE;
use crate::session::{Checkpoint, Event, Phase, Trigger};

/// The marks that unwritten blocks leave: no bytes, a NUL at the end, or a run of NULs.
fn marks_of_tearing(bytes: &[u8]) -> [bool; 3] {
    [bytes.is_empty(), bytes.ends_with(b"\0"), bytes.contains(&0) && bytes.contains_str([0; 512])]
}

/// A file that is only shorter was edited so, unless the checkout never reached the disk.
fn is_torn(bytes: &[u8], saved: &[u8], checkout_was_flushed: bool) -> bool {
    let is_newly_marked = marks_of_tearing(bytes)
        .into_iter()
        .zip(marks_of_tearing(saved))
        .any(|(now, before)| now && !before);
    let is_zeroed = || bytes != saved && bytes.iter().all(|byte| *byte == 0);
    is_newly_marked
        || is_zeroed()
        || !checkout_was_flushed && bytes.len() < saved.len() && saved.starts_with(bytes)
}

impl Mender<'_> {
    /// Reads the bytes, because a torn file can have the size and time that the index expects.
    pub(super) fn restore_torn_files(
        &mut self,
        database: &Database,
        source: &Checkpoint,
    ) -> Result<()> {
        let worktree = self.worktree.clone();
        let restorer = Restorer::new(self.session, &worktree, database, source)?;
        let flushed = self.manifest.checkout_flushed;
        let safe_before =
            flushed.map_or(Timestamp::MIN, |flushed| flushed.max(source.time - WRITEBACK));
        let limit = self.fleet.config.for_repository(&worktree.repository)?.max_file_bytes();
        let read = |path: &RepoPath| {
            let is_at_risk = |file: &fs::Metadata| {
                file.is_file()
                    && file.len() <= limit
                    && (file.len() == 0 || files::changed_at(file) >= safe_before)
            };
            worktree
                .file(path)
                .symlink_metadata()
                .ok()
                .filter(is_at_risk)
                .and_then(|_| fs::read(worktree.file(path)).ok())
        };
        let mut missing = HashSet::new();
        if flushed.is_none() {
            worktree.status(&[], IgnoredFiles::Hide, |change| {
                if let Change::Tracked(tracked) = change
                    && tracked.mode.is_none()
                    && tracked.in_index.is_some()
                {
                    missing.insert(tracked.path);
                }
            })?;
        }
        let unsaved: HashSet<&RepoPath> = restorer
            .extras
            .left_out
            .iter()
            .chain(restorer.extras.private.iter().map(|file| &file.path))
            .collect();
        let mut torn: Vec<(RepoPath, Entry)> = Vec::new();
        for file in tree::compare(database, None, source.tree)? {
            let Some(entry) = file.new.filter(|_| !unsaved.contains(&file.path)) else { continue };
            let is_vacant = || {
                !files::is_present(&worktree.file(&file.path))
                    && git::parents(&file.path).all(|parent| {
                        worktree
                            .file(parent)
                            .symlink_metadata()
                            .map_or(true, |found| found.is_dir())
                    })
            };
            let may_be_short = |bytes: &[u8]| {
                flushed.is_none() && database.size(entry.id) != Some(bytes.len() as u64)
            };
            let suspect = read(&file.path).filter(|bytes| {
                matches!(entry.mode, FILE | EXECUTABLE)
                    && (marks_of_tearing(bytes).contains(&true) || may_be_short(bytes))
            });
            let is_damaged = match suspect {
                // The blob of a filtered file is not what the file should hold.
                Some(bytes) => {
                    is_torn(&bytes, &database.blob(entry.id)?, flushed.is_some())
                        && is_torn(
                            &bytes,
                            &worktree.checked_out_bytes(&file.path, entry.id)?,
                            flushed.is_some(),
                        )
                }
                None => missing.contains(&file.path) && is_vacant(),
            };
            torn.extend(is_damaged.then_some((file.path, entry)));
        }
        let is_torn_privately = |file: &&_| {
            restorer.private_bytes(file).is_ok_and(|saved| {
                read(&file.path).is_some_and(|bytes| is_torn(&bytes, &saved, true))
            })
        };
        let torn_private: Vec<_> =
            restorer.extras.private.iter().filter(is_torn_privately).collect();
        let names: Vec<String> = torn
            .iter()
            .map(|(path, _)| path)
            .chain(torn_private.iter().map(|file| &file.path))
            .map(ToString::to_string)
            .collect();
        if names.is_empty() {
            return Ok(());
        }
        self.fix("save the present state as a salvage checkpoint", |it| {
            Saver::new(&it.fleet.config, it.session)?
                .save(&Scope::Everything, Trigger::Salvage, None)
                .map(drop)
        })?;
        let more = if names.len() > 10 {
            format!(" and {} more", names.len() - 10)
        } else {
            String::new()
        };
        self.fix_files(
            format_args!(
                "restore torn files from the checkpoint {}: {}{more}",
                source.commit.short(),
                names[..names.len().min(10)].join(", ")
            ),
            |_| {
                restorer
                    .write(&torn.iter().map(|(path, entry)| (path, *entry)).collect::<Vec<_>>())?;
                torn_private.iter().try_for_each(|file| restorer.write_private(file))
            },
        )
    }

    pub(super) fn rebuild_worktree(
        &mut self,
        database: &Database,
        source: Option<&Checkpoint>,
    ) -> Result<()> {
        let origin = source.map_or("its branch".to_owned(), |source| {
            format!("the checkpoint {}", source.commit.short())
        });
        self.fix_files(format_args!("rebuild the worktree from {origin}"), |it| {
            let head = it.restore_branches(database, source)?;
            it.session.record(Event::Entered { phase: Phase::Rebuilding })?;
            it.clear_half_built()?;
            it.worktree.register(&head)?;
            it.worktree.point_head(&head)?;
            fault::step();
            it.fill(database, source, &head)?;
            it.session.record(Event::Entered { phase: Phase::Ready })?;
            database.delete_own_ref(&it.session.branch_ref_name())
        })
    }

    /// Makes again the branches that were deleted with the worktree. Returns where HEAD belongs.
    fn restore_branches(&self, database: &Database, source: Option<&Checkpoint>) -> Result<Head> {
        let spec = &self.manifest.spec;
        let (commit, branch) = source.map_or((spec.start, Some(spec.branch.clone())), |source| {
            (source.head, source.branch.clone())
        });
        let removed_tip = if let Phase::Removed { branch_tip, .. } = self.manifest.phase {
            branch_tip
        } else {
            None
        };
        let saved_tip = source
            .map(|source| PrivateStore::of(self.session).extras(source))
            .transpose()?
            .and_then(|extras| extras.branch_tip);
        let wanted = removed_tip
            .or(saved_tip)
            .map(|tip| (&spec.branch, tip))
            .into_iter()
            .chain(branch.iter().map(|branch| (branch, commit)));
        for (branch, tip) in wanted {
            if !database.branch_tip(branch).is_some_and(|found| database.is_sound(found)) {
                database.set_own_ref(&format!("refs/heads/{branch}"), tip)?;
            }
        }
        Ok(Head {
            commit: branch.as_ref().map_or(Some(commit), |branch| database.branch_tip(branch)),
            branch,
        })
    }

    /// What an interrupted rebuild left may have been worked in since.
    fn clear_half_built(&self) -> Result<()> {
        let path = &self.worktree.path;
        if files::entries(path).any(|entry| entry.file_name() != ".git") {
            self.session.set_aside(path)?;
        }
        self.set_aside_all(&[self.worktree.git_dir.join("index")])
    }

    fn fill(&self, database: &Database, source: Option<&Checkpoint>, head: &Head) -> Result<()> {
        let marker = (MARKER_VARIABLE, &*self.session.id.to_string());
        let commit = head.commit.unwrap_or(self.manifest.spec.start);
        let restorer = source
            .map(|source| Restorer::new(self.session, &self.worktree, database, source))
            .transpose()?;
        restorer.iter().try_for_each(Restorer::write_git_state)?;
        self.worktree.check_out(marker)?;
        fault::step();
        // As with git itself, a failing hook leaves a whole worktree.
        let _ = self.worktree.run_checkout_hook(&self.manifest.spec.hooks_dir, commit, marker);
        let Some(restorer) = restorer else { return Ok(()) };
        // Where the branch has moved on since the checkpoint, its commits are the newer work.
        let committed = tree::compare(
            database,
            Some(database.tree_of(restorer.checkpoint.head)?),
            database.tree_of(commit)?,
        )?;
        let committed: HashSet<RepoPath> =
            committed.into_iter().map(|difference| difference.path).collect();
        let mut changes = restorer.uncommitted()?;
        changes.retain(|change| !committed.contains(&change.path));
        changes
            .iter()
            .filter(|change| change.new.is_none())
            .try_for_each(|change| restorer.delete(&change.path))?;
        restorer.write(
            &changes
                .iter()
                .filter_map(|change| Some((&change.path, change.new?)))
                .collect::<Vec<_>>(),
        )?;
        restorer.extras.private.iter().try_for_each(|file| restorer.write_private(file))?;
        fault::step();
        if commit == restorer.checkpoint.head {
            restorer.write_index()
        } else {
            self.worktree.forget_operation()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::is_torn;

    #[test]
    fn tells_a_torn_file_from_an_edit() {
        let holed = [&b"a"[..], &[0; 512], b"z"].concat();
        for (now, saved, torn) in [
            (&b""[..], &b"text"[..], true),
            (b"te\0\0", b"text", true),
            (&holed, b"text", true),
            (b"\0\0", b"a\0", true),
            (b"", b"", false),
            (b"te", b"text", false),
            (b"other\0", b"binary\0", false),
            (&holed, &holed, false),
        ] {
            assert_eq!(is_torn(now, saved, true), torn, "{now:?} after {saved:?}");
        }
        assert!(is_torn(b"te", b"text", false));
    }
}
