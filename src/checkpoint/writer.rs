//! From a scan to the session's newest checkpoint.

use std::collections::HashSet;

use jiff::Timestamp;

use super::commit::{self, Flushes};
use super::extras::{Extras, PrivateStore};
use super::scan::Scan;
use super::{Saved, Scope, history, size};
use crate::error::Result;
use crate::git::loose::Batch;
use crate::git::{Database, RepoPath, Worktree, tree};
use crate::host::files;
use crate::session::{Checkpoint, Event, Manifest, Phase, Session, Size, Trigger};

/// So many files going, with more events arriving, may be the whole worktree being deleted.
const MASS_DELETION: usize = 20;

#[derive(Clone, Copy)]
pub struct Writer<'a> {
    pub session: &'a Session,
    pub manifest: &'a Manifest,
    pub database: &'a Database,
    pub worktree: &'a Worktree,
    pub last: Option<&'a Checkpoint>,
    pub scan: &'a Scan,
    pub scope: &'a Scope,
}

impl Writer<'_> {
    /// `time` is when the scan began.
    pub fn write(
        &self,
        batch: Batch,
        time: Timestamp,
        trigger: Trigger,
        message: Option<&str>,
    ) -> Result<Saved> {
        let Self { session, manifest, database, worktree, last, scan, .. } = *self;
        let (spec, store) = (&manifest.spec, PrivateStore::of(session));
        let branch_tip = (scan.branch.as_ref() != Some(&spec.branch))
            .then(|| database.branch_tip(&spec.branch))
            .flatten();
        let extras = Extras { branch_tip, ..scan.extras(worktree, &store)? };
        let is_suspect =
            manifest.may_be_torn() || matches!(manifest.phase, Phase::Rewinding { .. });
        let draft = Checkpoint {
            commit: scan.head,
            time,
            trigger: if is_suspect { Trigger::Salvage } else { trigger },
            is_pinned: matches!(
                trigger,
                Trigger::Manual | Trigger::Rewind | Trigger::Replace | Trigger::Remove
            ),
            messages: message.map(str::to_owned).into_iter().collect(),
            tree: scan.tree,
            staged: scan.staged,
            head: scan.head,
            branch: scan.branch.clone(),
            merge_base: last.filter(|last| last.head == scan.head).map_or_else(
                || size::merge_base(database, spec, scan.head),
                |last| last.merge_base,
            ),
            resume_id: manifest.resume_id().map(str::to_owned),
            extras: store.put_extras(&extras)?,
            step: Size::NONE,
            total: Size::NONE,
            skipped: scan.skipped(),
        };
        let flushes = self.flushes(&draft, &extras);
        match last.filter(|last| holds_the_same(last, &draft)) {
            Some(last) => {
                flushes.publish(session, database, batch).and_then(|_| self.reuse(last, &draft))
            }
            None => self.write_new(batch, flushes, draft, &extras),
        }
    }

    /// What must be on disk even if nothing changed: a cut can tear a file that was rewritten as it was.
    fn flushes(&self, draft: &Checkpoint, extras: &Extras) -> Flushes {
        let Self { session, database, worktree, last, .. } = *self;
        let mut flushes = Flushes::after(last);
        flushes.add_git_state(database, worktree, draft.branch.as_deref());
        let uses_gits_objects = |it: &Checkpoint| (it.head, it.staged, it.extras.clone());
        if last.map(uses_gits_objects) != Some(uses_gits_objects(draft))
            || !extras.filtered.is_empty()
        {
            flushes.add_objects(session, &worktree.repository);
        }
        let touched =
            if let Scope::Paths { touched, .. } = self.scope { Some(touched) } else { None };
        let is_held = |path: &&RepoPath| {
            !extras.left_out.contains(path)
                && last.is_some_and(|last| tree::find_file(database, last.tree, path).is_some())
        };
        for path in touched
            .into_iter()
            .flatten()
            .filter(is_held)
            .chain(extras.private.iter().map(|file| &file.path))
        {
            flushes.add_known_file(worktree, path);
        }
        flushes
    }

    fn reuse(&self, last: &Checkpoint, draft: &Checkpoint) -> Result<Saved> {
        if let Some(keeper) = self
            .manifest
            .keeper
            .filter(|keeper| self.database.tip(&self.session.ref_name()) != Some(*keeper))
        {
            history::rewrite_ref(self.session, self.database, keeper)?;
        }
        let message =
            draft.messages.first().filter(|message| !last.messages.contains(message)).cloned();
        let mut checkpoint = last.clone();
        if message.is_some() || draft.is_pinned && !last.is_pinned {
            checkpoint = self
                .session
                .record(Event::Pinned { commit: last.commit, message })?
                .checkpoint
                .unwrap_or(checkpoint);
        }
        Ok(Saved { checkpoint, is_new: false, step: Vec::new(), rules_changed: false })
    }

    fn write_new(
        &self,
        batch: Batch,
        flushes: Flushes,
        mut checkpoint: Checkpoint,
        extras: &Extras,
    ) -> Result<Saved> {
        let Self { session, manifest, database, worktree, last, scan, scope } = *self;
        let mut others = worktree.operation_commits();
        others.extend(extras.branch_tip);
        others.retain(|commit| database.tree_of(*commit).is_ok());
        checkpoint.commit = commit::write(session, &batch, &checkpoint, scan.head_tree, &others)?;
        let earlier = match manifest.keeper.filter(|keeper| last.is_some() && database.has(*keeper))
        {
            Some(keeper) => vec![keeper],
            None => history::readable(session, database, manifest)?
                .iter()
                .map(|kept| kept.commit)
                .collect(),
        };
        let keeper = commit::write_keeper(
            session,
            &batch,
            &checkpoint,
            &[vec![checkpoint.commit], earlier].concat(),
        )?;
        let flushed: HashSet<_> = flushes.paths.iter().cloned().collect();
        let directories = flushes.publish(session, database, batch)?;

        let before =
            last.map_or_else(|| database.tree_of(manifest.spec.start), |last| Ok(last.tree))?;
        let step = tree::compare(database, Some(before), checkpoint.tree)?;
        let mut later = Flushes::after(last);
        let filtered: HashSet<&RepoPath> = extras.filtered.iter().collect();
        for difference in &step {
            later.add_step(worktree, difference);
            let lfs_file = difference
                .new
                .filter(|_| filtered.contains(&difference.path))
                .and_then(|new| database.lfs_file(new.id));
            later.paths.extend(
                lfs_file
                    .iter()
                    .flat_map(|file| files::with_parents(&worktree.repository.common_dir, file)),
            );
        }
        later.paths.retain(|path| !flushed.contains(path));
        let unflushed =
            [later.paths, directories, commit::set_ref(session, database, keeper)?].concat();
        // Lines are counted while the disk works.
        std::thread::scope(|threads| {
            let flushing = threads.spawn(|| files::flush(unflushed));
            checkpoint.step = size::of(database, &step);
            let is_first_change = database.tree_of(checkpoint.merge_base)? == before;
            checkpoint.total = if is_first_change {
                checkpoint.step
            } else {
                size::total(database, last, checkpoint.merge_base, checkpoint.tree, &step)?
            };
            flushing.join().expect("flushing does not panic")
        })?;
        let is_changing = matches!(scope, Scope::Paths { is_settled: false, .. });
        if is_changing
            && step.len() >= MASS_DELETION
            && step.iter().all(|difference| difference.new.is_none())
        {
            checkpoint.trigger = Trigger::Salvage;
        }
        commit::record(session, &checkpoint, keeper)?;
        Ok(Saved { checkpoint, is_new: true, step, rules_changed: false })
    }
}

fn holds_the_same(last: &Checkpoint, draft: &Checkpoint) -> bool {
    let state = |it: &Checkpoint| {
        (
            it.tree,
            it.staged,
            it.head,
            it.branch.clone(),
            it.resume_id.clone(),
            it.extras.clone(),
            it.skipped.clone(),
        )
    };
    // A state that only a salvage holds is saved again, so that recovery may use it.
    state(last) == state(draft)
        && (last.trigger != Trigger::Salvage || draft.trigger == Trigger::Salvage)
}

/// The first checkpoint of a session: its start commit, which needs no look at the files.
pub fn save_start(session: &Session, manifest: &Manifest) -> Result<()> {
    let spec = &manifest.spec;
    let database = spec.repository.open()?;
    let (tree, merge_base) =
        (database.tree_of(spec.start)?, size::merge_base(&database, spec, spec.start));
    let mut checkpoint = Checkpoint {
        commit: spec.start,
        time: Timestamp::now(),
        trigger: Trigger::Start,
        is_pinned: true,
        messages: Vec::new(),
        tree,
        staged: tree,
        head: spec.start,
        branch: Some(spec.branch.clone()),
        merge_base,
        resume_id: None,
        extras: None,
        step: Size::NONE,
        total: size::total(&database, None, merge_base, tree, &[])?,
        skipped: Vec::new(),
    };
    let batch = Batch::new(&database)?;
    checkpoint.commit = commit::write(session, &batch, &checkpoint, tree, &[])?;
    let mut flushes = Flushes::after(None);
    flushes.add_git_state(&database, &session.worktree(spec), Some(&spec.branch));
    flushes.add_objects(session, &spec.repository);
    let directories = flushes.publish(session, &database, batch)?;
    files::flush([directories, commit::set_ref(session, &database, checkpoint.commit)?].concat())?;
    commit::record(session, &checkpoint, checkpoint.commit).map(drop)
}
