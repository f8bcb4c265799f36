//! `fleet rewind`: putting a worktree back as a checkpoint has it, after saving how it is.

use std::collections::{BTreeMap, HashSet};

use crate::checkpoint::restore::Restorer;
use crate::checkpoint::{Saver, Scope, history};
use crate::error::{Result, error};
use crate::fault;
use crate::git::tree::{self, SUBMODULE};
use crate::git::{self, Database, Head, ObjectId, RepoPath, Worktree};
use crate::harness::Activity;
use crate::host::files;
use crate::session::{Checkpoint, Claim, Event, Fleet, Phase, Trigger};

pub struct Rewound {
    /// Rewinding to this undoes the rewind.
    pub before: Checkpoint,
    pub files_changed: usize,
    /// Paths that were not rewound, since one of the two checkpoints does not hold them.
    pub left_alone: Vec<RepoPath>,
}

/// With `paths`, only those working files change. Without, HEAD and the index go back too.
pub fn rewind(
    fleet: &Fleet,
    session: &Claim,
    target: &Checkpoint,
    paths: &[RepoPath],
) -> Result<Rewound> {
    let name = session.name();
    if matches!(session.status(fleet).pulse.activity, Activity::Working | Activity::Stalled) {
        return Err(error!("the agent of {name} is working")
            .hint(format_args!("Wait for its turn to end, or run `fleet stop {name}`")));
    }
    let manifest = session.manifest()?;
    let database = manifest.spec.repository.open()?;
    if !history::is_readable(session, &database, &manifest, target) {
        return Err(error!("the checkpoint {} is damaged", target.commit.short())
            .hint("Run `fleet doctor`, then choose another"));
    }
    let mut saver = Saver::new(&fleet.config, session)?;
    let before = saver.save(&Scope::Everything, Trigger::Rewind, None)?.checkpoint;
    if !history::is_readable(session, &database, &manifest, &before) {
        return Err(error!("the present state could not be saved, so nothing was rewound")
            .hint("Run `fleet doctor`"));
    }
    let worktree = session.worktree(&manifest.spec);
    let private = [&before, target]
        .map(|it| {
            Restorer::new(session, &worktree, &database, it)
                .map(|it| it.extras.private)
                .unwrap_or_default()
        })
        .concat();
    let is_known = |path: &&RepoPath| {
        path.is_empty()
            || [before.tree, target.tree]
                .iter()
                .any(|root| tree::find(&database, *root, path).is_some())
            || private.iter().any(|file| git::is_within(&file.path, path))
    };
    if let Some(path) = paths.iter().find(|path| !is_known(path)) {
        return Err(error!("no checkpoint holds {path}").hint(format_args!(
            "Run `fleet diff {name} {} --stat` to see what differs",
            target.commit.short()
        )));
    }
    let is_affected =
        |path: &RepoPath| paths.is_empty() || paths.iter().any(|asked| git::is_within(path, asked));
    let differs = |path: &RepoPath| {
        [before.tree, before.staged, target.staged].iter().any(|root| {
            tree::find(&database, *root, path) != tree::find(&database, target.tree, path)
        })
    };
    if let Some(path) =
        worktree.hidden_edits()?.into_iter().find(|path| is_affected(path) && differs(path))
    {
        return Err(error!("{path} has edits that git was told not to see, so no checkpoint holds them")
            .hint("Take the mark off with `git update-index --no-assume-unchanged` or `--no-skip-worktree`, then rewind again"));
    }
    if let Some(lock) =
        worktree.own_locks(&manifest.spec.branch).first().filter(|_| paths.is_empty())
    {
        return Err(error!("git is at work in the worktree, or has left {}", lock.display())
            .hint("Wait for it to end, or run `fleet doctor`"));
    }
    session.record(Event::Pinned { commit: target.commit, message: None })?;
    session.record(Event::Entered {
        phase: Phase::Rewinding { to: target.commit, paths: paths.to_vec() },
    })?;
    carry_out(saver, session, before, target, paths)
}

/// Whatever a killed rewind left, or anyone has changed since, is saved before it is overwritten.
pub(super) fn finish(
    fleet: &Fleet,
    session: &Claim,
    target: ObjectId,
    paths: &[RepoPath],
) -> Result<()> {
    let mut saver = Saver::new(&fleet.config, session)?;
    let saved = history::find(session, &target.to_string()).and_then(|target| {
        Ok((saver.save(&Scope::Everything, Trigger::Rewind, None)?.checkpoint, target))
    });
    match saved {
        Ok((before, target)) => carry_out(saver, session, before, &target, paths).map(drop),
        // The worktree needs repairs first, and they restore from the checkpoint before the rewind.
        Err(_) => session.record(Event::Entered { phase: Phase::Ready }).map(drop),
    }
}

fn carry_out(
    mut saver: Saver,
    session: &Claim,
    before: Checkpoint,
    target: &Checkpoint,
    paths: &[RepoPath],
) -> Result<Rewound> {
    let spec = session.manifest()?.spec;
    let worktree = session.worktree(&spec);
    let database = worktree.repository.open()?;
    let apply = || -> Result<(Vec<RepoPath>, Vec<RepoPath>)> {
        let _no_checkpoint_of_half = session.lock_checkpoints()?;
        let (from, to) = (
            Restorer::new(session, &worktree, &database, &before)?,
            Restorer::new(session, &worktree, &database, target)?,
        );
        let outcome = rewind_files(&worktree, &database, &from, &to, paths)?;
        fault::step();
        if paths.is_empty() {
            rewind_head(&worktree, &database, &spec.branch, &from, &to)?;
            fault::step();
            to.write_git_state()?;
            to.write_index()?;
        }
        Ok(outcome)
    };
    let outcome = apply();
    // Repeating a step that failed would fail every later command too.
    session.record(Event::Entered { phase: Phase::Ready })?;
    let undo = format!(
        "To get back to how it was, run `fleet rewind {} {}`",
        session.name(),
        before.commit.short()
    );
    let (changed, left_alone) = outcome.map_err(|error| error.hint(undo))?;
    let files_changed = changed.len();
    saver.save(
        &Scope::Paths { touched: changed.into_iter().collect(), is_settled: true },
        Trigger::Auto,
        None,
    )?;
    Ok(Rewound { before, files_changed, left_alone })
}

/// Returns the paths that it changed, and those that it left alone.
fn rewind_files(
    worktree: &Worktree,
    database: &Database,
    from: &Restorer,
    to: &Restorer,
    paths: &[RepoPath],
) -> Result<(Vec<RepoPath>, Vec<RepoPath>)> {
    let private = |it: &Restorer| {
        it.extras
            .private
            .iter()
            .map(|file| (file.path.clone(), file.clone()))
            .collect::<BTreeMap<_, _>>()
    };
    let (old_private, new_private) = (private(from), private(to));
    let mut wanted: Vec<RepoPath> =
        tree::compare(database, Some(from.checkpoint.tree), to.checkpoint.tree)?
            .into_iter()
            .map(|it| it.path)
            .collect();
    wanted.extend(
        old_private
            .keys()
            .chain(new_private.keys())
            .filter(|path| old_private.get(*path) != new_private.get(*path))
            .cloned(),
    );
    wanted.retain(|path| paths.is_empty() || paths.iter().any(|asked| git::is_within(path, asked)));
    wanted.sort();
    wanted.dedup();

    let unsaved: HashSet<&RepoPath> =
        from.extras.left_out.iter().chain(&to.extras.left_out).collect();
    let entry = |it: &Restorer, path: &RepoPath| {
        tree::find_file(database, it.checkpoint.tree, path).filter(|entry| entry.mode != SUBMODULE)
    };
    let is_held = |path: &RepoPath| entry(from, path).is_some() || old_private.contains_key(path);
    let (mut left_alone, wanted): (Vec<_>, Vec<_>) =
        wanted.into_iter().partition(|path| unsaved.contains(path));
    let (to_write, to_delete): (Vec<_>, Vec<_>) = wanted
        .into_iter()
        .partition(|path| entry(to, path).is_some() || new_private.contains_key(path));
    let to_delete: Vec<_> = to_delete.into_iter().filter(is_held).collect();
    to_delete.iter().try_for_each(|path| to.delete(path))?;

    let is_clear = |path: &RepoPath| {
        let kind =
            |path: &[u8]| worktree.file(path).symlink_metadata().ok().map(|found| found.is_dir());
        git::parents(path).all(|parent| kind(parent) != Some(false))
            && match kind(path) {
                None => true,
                Some(true) => files::walk(&worktree.file(path)).next().is_none(),
                Some(false) => is_held(path),
            }
    };
    let (to_write, blocked): (Vec<_>, Vec<_>) = to_write.into_iter().partition(is_clear);
    left_alone.extend(blocked);
    to.write(
        &to_write
            .iter()
            .filter(|path| !new_private.contains_key(*path))
            .filter_map(|path| Some((path, entry(to, path)?)))
            .collect::<Vec<_>>(),
    )?;
    to_write
        .iter()
        .filter_map(|path| new_private.get(path))
        .try_for_each(|file| to.write_private(file))?;
    Ok(([to_delete, to_write].concat(), left_alone))
}

/// Only two branches ever move, since a checkpoint holds only their tips: HEAD's, and the session's own.
fn rewind_head(
    worktree: &Worktree,
    database: &Database,
    own: &str,
    from: &Restorer,
    to: &Restorer,
) -> Result<()> {
    let (before, target) = (from.checkpoint, to.checkpoint);
    let is_free = |branch: &str| {
        worktree
            .repository
            .checkouts_of(branch)
            .is_ok_and(|all| all.iter().all(|path| *path == worktree.path))
    };
    let own_tip = if target.branch.as_deref() == Some(own) {
        Some(target.head)
    } else {
        to.extras.branch_tip
    };
    let shared = target
        .branch
        .as_deref()
        .filter(|branch| before.branch.as_deref() == Some(branch))
        .map(|branch| (branch, target.head));
    for (branch, tip) in own_tip.map(|tip| (own, tip)).into_iter().chain(shared) {
        if database.branch_tip(branch) != Some(tip) && is_free(branch) {
            worktree.move_branch(branch, tip, "fleet rewind")?;
        }
    }
    let branch = target
        .branch
        .clone()
        .filter(|branch| database.branch_tip(branch) == Some(target.head) && is_free(branch));
    worktree.point_head(&Head { commit: Some(target.head), branch })
}
