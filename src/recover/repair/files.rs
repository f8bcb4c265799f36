//! Repairs to working files: those that a power cut tore, or all of them when the worktree is gone.

use std::collections::{HashMap, HashSet};
use std::fs;

use bstr::ByteSlice;
use jiff::Timestamp;

use super::Mender;
use crate::checkpoint::restore::Restorer;
use crate::checkpoint::{PrivateStore, Saver, Scope, WRITEBACK};
use crate::error::Result;
use crate::fault;
use crate::git::status::{Change, IgnoredFiles};
use crate::git::tree::{self, Difference, EXECUTABLE, Entry, FILE};
use crate::git::{Database, Head, ObjectId, RepoPath, Worktree};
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

/// The tracked files that are missing, and not because a sparse checkout leaves them out.
fn deleted_files(worktree: &Worktree) -> Result<HashSet<RepoPath>> {
    let mut deleted = HashSet::new();
    worktree.status(&[], IgnoredFiles::Hide, |change| {
        if let Change::Tracked(tracked) = change
            && tracked.mode.is_none()
            && tracked.in_index.is_some()
        {
            deleted.insert(tracked.path);
        }
    })?;
    Ok(deleted)
}

fn list<'a>(mut paths: impl Iterator<Item = &'a RepoPath>) -> String {
    let first = paths.by_ref().take(10).map(ToString::to_string).collect::<Vec<_>>().join(", ");
    match paths.count() {
        0 => first,
        more => format!("{first} and {more} more"),
    }
}

/// The checkpoint's uncommitted changes: those that still apply at `commit`, and those to files
/// that the branch has changed since, where its commits are the newer work.
fn split_changes(
    database: &Database,
    restorer: &Restorer,
    commit: ObjectId,
) -> Result<(Vec<Difference>, Vec<Difference>)> {
    let committed = tree::compare(
        database,
        Some(database.tree_of(restorer.checkpoint.head)?),
        database.tree_of(commit)?,
    )?;
    let committed: HashMap<RepoPath, Option<Entry>> =
        committed.into_iter().map(|difference| (difference.path, difference.new)).collect();
    let open = restorer
        .uncommitted()?
        .into_iter()
        .filter(|change| committed.get(&change.path) != Some(&change.new));
    Ok(open.partition(|change| !committed.contains_key(&change.path)))
}

impl Mender<'_> {
    /// Reads the bytes, because a torn file can have the size and time that the index expects.
    pub(super) fn restore_lost_files(
        &mut self,
        database: &Database,
        source: &Checkpoint,
        was_deleted: bool,
    ) -> Result<()> {
        let worktree = self.worktree.clone();
        let restorer = Restorer::new(self.session, &worktree, database, source)?;
        let is_flushed = self.manifest.checkout_flushed.is_some();
        let safe_before = self
            .manifest
            .checkout_flushed
            .map_or(Timestamp::MIN, |flushed| flushed.max(source.time - WRITEBACK));
        let limit = self.fleet.config.for_repository(&worktree.repository)?.max_file_bytes();
        let read_if_at_risk = |path: &RepoPath| {
            let is_at_risk = |file: &fs::Metadata| {
                file.is_file()
                    && file.len() <= limit
                    && (file.len() == 0 || files::changed_at(file) >= safe_before)
            };
            let file = Some(worktree.file(path)).filter(|_| self.manifest.may_be_torn())?;
            file.symlink_metadata().ok().filter(is_at_risk).and_then(|_| fs::read(file).ok())
        };
        let mut missing = if was_deleted || !is_flushed && self.manifest.may_be_torn() {
            deleted_files(&worktree)?
        } else {
            HashSet::new()
        };
        if was_deleted {
            missing.extend(restorer.uncommitted()?.into_iter().map(|change| change.path));
        }
        let unsaved: HashSet<&RepoPath> = restorer
            .extras
            .left_out
            .iter()
            .chain(restorer.extras.private.iter().map(|file| &file.path))
            .collect();
        let mut lost: Vec<(RepoPath, Entry)> = Vec::new();
        for file in tree::compare(database, None, source.tree)? {
            let Some(entry) = file.new.filter(|_| !unsaved.contains(&file.path)) else { continue };
            let may_be_short =
                |bytes: &[u8]| !is_flushed && database.size(entry.id) != Some(bytes.len() as u64);
            let is_suspect = |bytes: &Vec<u8>| {
                matches!(entry.mode, FILE | EXECUTABLE)
                    && (marks_of_tearing(bytes).contains(&true) || may_be_short(bytes))
            };
            let is_lost = match read_if_at_risk(&file.path).filter(is_suspect) {
                // The blob of a filtered file is not what the file should hold.
                Some(bytes) => {
                    is_torn(&bytes, &database.blob(entry.id)?, is_flushed)
                        && is_torn(
                            &bytes,
                            &worktree.checked_out_bytes(&file.path, entry.id)?,
                            is_flushed,
                        )
                }
                None => missing.contains(&file.path) && worktree.is_vacant(&file.path),
            };
            lost.extend(is_lost.then_some((file.path, entry)));
        }
        let mut lost_private = restorer.extras.private.clone();
        lost_private.retain(|file| match read_if_at_risk(&file.path) {
            Some(bytes) => {
                restorer.private_bytes(file).is_ok_and(|saved| is_torn(&bytes, &saved, true))
            }
            None => was_deleted && worktree.is_vacant(&file.path),
        });
        if lost.is_empty() && lost_private.is_empty() {
            return Ok(());
        }
        self.fix("save the present state as a salvage checkpoint", |it| {
            it.session.record(Event::Pinned { commit: source.commit, message: None })?;
            Saver::new(&it.fleet.config, it.session)?
                .save(&Scope::Everything, Trigger::Salvage, None)
                .map(drop)
        })?;
        let names = list(
            lost.iter().map(|(path, _)| path).chain(lost_private.iter().map(|file| &file.path)),
        );
        let kind = if was_deleted { "deleted" } else { "torn" };
        self.fix_files(
            format_args!(
                "restore {kind} files from the checkpoint {}: {names}",
                source.commit.short()
            ),
            |_| {
                restorer
                    .write(&lost.iter().map(|(path, entry)| (path, *entry)).collect::<Vec<_>>())?;
                lost_private.iter().try_for_each(|file| restorer.write_private(file))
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
        let unsaved: Vec<RepoPath> = source
            .iter()
            .flat_map(|source| &source.skipped)
            .filter(|it| !it.is_saved)
            .map(|it| it.path.as_str().into())
            .collect();
        let without = if unsaved.is_empty() {
            String::new()
        } else {
            format!(", without what it could not hold: {}", list(unsaved.iter()))
        };
        self.fix_files(format_args!("rebuild the worktree from {origin}{without}"), |it| {
            let head = it.restore_branches(database, source)?;
            it.session.record(Event::Entered { phase: Phase::Rebuilding })?;
            it.clear_half_built()?;
            it.worktree.register(&head)?;
            it.worktree.point_head(&head)?;
            fault::step();
            it.fill(database, source, &head)?;
            it.session.record(Event::Entered { phase: Phase::Ready })?;
            database.delete_own_ref(&it.session.branch_ref_name())
        })?;
        let tip = source.and_then(|source| database.branch_tip(source.branch.as_ref()?));
        let Some((source, tip)) = source.zip(tip).filter(|(source, tip)| source.head != *tip)
        else {
            return Ok(());
        };
        let (_, overtaken) = split_changes(
            database,
            &Restorer::new(self.session, &self.worktree, database, source)?,
            tip,
        )?;
        let edits = if overtaken.is_empty() {
            String::new()
        } else {
            format!(" and its edits to {}", list(overtaken.iter().map(|change| &change.path)))
        };
        let description = format!(
            "pin that checkpoint, since the branch has moved on: only it has its staged state{edits}"
        );
        self.fix_files(description, |it| {
            it.session.record(Event::Pinned { commit: source.commit, message: None }).map(drop)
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
        let (changes, _) = split_changes(database, &restorer, commit)?;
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
