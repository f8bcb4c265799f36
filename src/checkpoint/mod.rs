//! Checkpoints: taking, keeping, finding and restoring them.
//!
//! Taking one never changes HEAD, a branch, the index, the stash or a working file, and never
//! holds a lock that git in the worktree could meet.

mod capture;
mod commit;
mod crowd;
mod extras;
pub mod history;
mod question;
pub mod restore;
mod scan;
mod size;

use std::collections::BTreeSet;

use commit::Flushes;
pub use commit::WRITEBACK;
use extras::Extras;
pub use extras::PrivateStore;
use jiff::Timestamp;
use scan::{Scan, Scanner};
pub use size::merge_base;

use crate::config::{Config, SecretFiles};
use crate::error::{Result, error};
use crate::fault;
use crate::git::loose::Batch;
use crate::git::tree::{self, Difference};
use crate::git::{Database, Link, ObjectId, RepoPath, Worktree};
use crate::host::files;
use crate::session::{Checkpoint, Event, Manifest, Phase, Session, Size, Trigger};

/// So many files going, with more events arriving, may be the whole worktree being deleted.
const MASS_DELETION: usize = 20;

/// What git is asked about.
pub enum Scope {
    Everything,
    /// Everything, and also ignored files that are named like secrets.
    BeforeRemoval,
    /// What a watcher saw change since the last scan, and whether it is still changing.
    Paths {
        touched: BTreeSet<RepoPath>,
        is_settled: bool,
    },
}

pub struct Saved {
    pub checkpoint: Checkpoint,
    pub is_new: bool,
    /// The files that differ from the checkpoint before.
    pub step: Vec<Difference>,
    /// Whether ignore rules or settings outside the worktree changed since the last scan.
    pub rules_changed: bool,
}

/// Takes a session's checkpoints. A runner keeps one, which remembers the last scan.
pub struct Saver {
    session: Session,
    config: Config,
    secret_files: SecretFiles,
    last_scan: Option<Scan>,
    is_watching: bool,
}

impl Saver {
    pub fn new(config: &Config, session: &Session) -> Result<Self> {
        let config = config.for_repository(&session.manifest()?.spec.repository)?;
        Ok(Self {
            session: session.clone(),
            secret_files: config.secret_files(),
            config,
            last_scan: None,
            is_watching: false,
        })
    }

    /// Makes every full scan also renew the copy of the repository's config and refs.
    pub fn watching(self) -> Self {
        Self { is_watching: true, ..self }
    }

    /// With no change, returns the last checkpoint. A message, or asking by hand, pins it.
    pub fn save(
        &mut self,
        scope: &Scope,
        trigger: Trigger,
        message: Option<&str>,
    ) -> Result<Saved> {
        let _saving = self.session.lock_checkpoints()?;
        let manifest = self.session.manifest()?;
        let worktree = self.session.worktree(&manifest.spec);
        check_worktree(&self.session, &manifest, &worktree)?;
        let database = worktree.repository.open()?;
        // `git gc --prune=now` can take objects from under a checkpoint that is being written.
        let last = manifest
            .checkpoint
            .as_ref()
            .filter(|last| [last.commit, last.tree].iter().all(|id| database.has(*id)));
        let earlier = self.last_scan.take().filter(|earlier| {
            last.is_some_and(|last| (last.tree, last.staged) == (earlier.tree, earlier.staged))
        });
        let git_state =
            |scan: &Scan| (scan.head, scan.branch.clone(), scan.index, scan.rules.clone());
        let git_state_before = earlier.as_ref().map(git_state);

        let time = Timestamp::now();
        let (batch, store) = (Batch::new(&database)?, PrivateStore::of(&self.session));
        let last_head = last.map_or(manifest.spec.start, |last| last.head);
        let (config, secret_files) = (&self.config, &self.secret_files);
        let scan = Scanner {
            worktree: &worktree,
            database: &database,
            batch: &batch,
            store: &store,
            config,
            secret_files,
            last_head,
        }
        .scan(scope, earlier)?;
        check_worktree(&self.session, &manifest, &worktree)?;
        fault::step();

        let branch_tip = (scan.branch.as_ref() != Some(&manifest.spec.branch))
            .then(|| database.branch_tip(&manifest.spec.branch))
            .flatten();
        let extras = Extras { branch_tip, ..scan.extras(&worktree, &store)? };
        let mut flushes = Flushes::default();
        if git_state_before != Some(git_state(&scan)) || !extras.filtered.is_empty() {
            flushes.add_git_state(&self.session, &database, &worktree, scan.branch.as_deref());
        }
        let touched = if let Scope::Paths { touched, .. } = scope { Some(touched) } else { None };
        // A file that was rewritten with the same bytes is no change, but a cut can still tear it.
        let is_held = |path: &&RepoPath| {
            !extras.left_out.contains(path)
                && last.is_some_and(|last| tree::find_file(&database, last.tree, path).is_some())
        };
        for path in touched
            .into_iter()
            .flatten()
            .filter(is_held)
            .chain(extras.private.iter().map(|file| &file.path))
        {
            flushes.add_working_file(&worktree, path);
        }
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
                || merge_base(&database, &manifest.spec, scan.head),
                |last| last.merge_base,
            ),
            resume_id: manifest.resume_id().map(str::to_owned),
            extras: store.put_extras(&extras)?,
            step: Size::NONE,
            total: Size::NONE,
            skipped: scan.skipped(),
        };
        let writer = Writer {
            session: &self.session,
            manifest: &manifest,
            database: &database,
            worktree: &worktree,
            last,
            branch_tip,
        };
        let saved = match last.filter(|last| holds_the_same(last, &draft)) {
            Some(last) => flushes
                .publish(&self.session, &database, batch)
                .and_then(|_| writer.reuse(last, &draft)),
            None => writer.write(
                batch,
                flushes,
                &scan,
                draft,
                matches!(scope, Scope::Paths { is_settled: false, .. }),
            ),
        }?;
        let rules_changed = git_state_before.is_some_and(|before| before.3 != scan.rules);
        if rules_changed
            || scan.head != last_head
            || self.is_watching && matches!(scope, Scope::Everything)
        {
            self.session.repository_records(&worktree.repository).back_up(&database)?;
        }
        self.last_scan = Some(scan);
        Ok(Saved { rules_changed, ..saved })
    }

    /// The ignored files and directories that the last scan before a removal saw.
    pub fn ignored(&self) -> &[RepoPath] {
        self.last_scan.as_ref().map_or(&[], |scan| &scan.ignored)
    }
}

fn check_worktree(session: &Session, manifest: &Manifest, worktree: &Worktree) -> Result<()> {
    let problem = match (&manifest.phase, worktree.link()) {
        (Phase::Ready | Phase::Rewinding { .. } | Phase::Creating, Link::Sound) => return Ok(()),
        _ if manifest.is_removed() => "was removed",
        (_, Link::Gone) => "is gone",
        (Phase::Rebuilding, _) => "is half rebuilt",
        _ => "is no longer linked to its repository",
    };
    Err(error!("the worktree of {} {problem}", session.name())
        .hint(format_args!("Run `fleet recover {}`", session.name())))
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

struct Writer<'a> {
    session: &'a Session,
    manifest: &'a Manifest,
    database: &'a Database,
    worktree: &'a Worktree,
    last: Option<&'a Checkpoint>,
    branch_tip: Option<ObjectId>,
}

impl Writer<'_> {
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

    fn write(
        &self,
        batch: Batch,
        flushes: Flushes,
        scan: &Scan,
        mut checkpoint: Checkpoint,
        is_changing: bool,
    ) -> Result<Saved> {
        let Self { session, manifest, database, worktree, last, branch_tip } = *self;
        let mut others = worktree.operation_commits();
        others.extend(branch_tip);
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
        let mut later = Flushes::default();
        later.paths = flushes.publish(session, database, batch)?;

        let before =
            last.map_or_else(|| database.tree_of(manifest.spec.start), |last| Ok(last.tree))?;
        let step = tree::compare(database, Some(before), checkpoint.tree)?;
        let stepped: BTreeSet<&RepoPath> = step.iter().map(|difference| &difference.path).collect();
        stepped.iter().for_each(|path| later.add_working_file(worktree, path));
        for file in scan
            .filtered_blobs()
            .filter(|(path, _)| stepped.contains(path))
            .filter_map(|(_, blob)| database.lfs_file(blob))
        {
            later.paths.extend(files::with_parents(&worktree.repository.common_dir, &file));
        }
        commit::set_ref(session, database, keeper, later.paths)?;

        checkpoint.step = size::of(database, &step);
        let is_first_change = database.tree_of(checkpoint.merge_base)? == before;
        checkpoint.total = if is_first_change {
            checkpoint.step
        } else {
            size::total(database, last, checkpoint.merge_base, checkpoint.tree, &step)?
        };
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

/// The first checkpoint of a session: its start commit, which needs no look at the files.
pub fn save_start(session: &Session, manifest: &Manifest) -> Result<()> {
    let spec = &manifest.spec;
    let database = spec.repository.open()?;
    let (tree, merge_base) =
        (database.tree_of(spec.start)?, merge_base(&database, spec, spec.start));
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
        resume_id: manifest.resume_id().map(str::to_owned),
        extras: None,
        step: Size::NONE,
        total: size::total(&database, None, merge_base, tree, &[])?,
        skipped: Vec::new(),
    };
    let batch = Batch::new(&database)?;
    checkpoint.commit = commit::write(session, &batch, &checkpoint, tree, &[])?;
    let mut flushes = Flushes::default();
    flushes.add_git_state(session, &database, &session.worktree(spec), Some(&spec.branch));
    let directories = flushes.publish(session, &database, batch)?;
    let keeper = checkpoint.commit;
    commit::set_ref(session, &database, keeper, directories)?;
    commit::record(session, &checkpoint, keeper).map(drop)
}
