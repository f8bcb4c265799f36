//! `fleet rm`: stop, save, verify, and only then remove what fleet made.

use std::path::PathBuf;

use bstr::ByteSlice;
use jiff::Timestamp;

use crate::checkpoint::{Saver, Scope, history};
use crate::error::{Context, Result, error};
use crate::git::{Link, ObjectId};
use crate::host::files;
use crate::session::environment::MARKER_VARIABLE;
use crate::session::{Checkpoint, Claim, Event, Fleet, Manifest, Phase, Skipped, Trigger};
use crate::{fault, launch};

#[derive(Clone, Copy, PartialEq)]
pub enum OnLoss {
    Refuse,
    Accept,
}

/// What a removal keeps and what it does not.
#[derive(Default)]
pub struct Inventory {
    pub checkpoint: Option<Checkpoint>,
    pub lost: Vec<Skipped>,
    /// Ignored files and directories, which no checkpoint covers.
    pub ignored: Vec<String>,
    /// Directories that were not, or could not be, deleted.
    pub left: Vec<PathBuf>,
}

/// `repair` is run once nothing of the session is running, before it is saved.
pub fn remove(
    fleet: &Fleet,
    session: &Claim,
    on_loss: OnLoss,
    repair: impl FnOnce() -> Result<()>,
) -> Result<Inventory> {
    let (name, worktree) = (session.name(), session.worktree(&session.manifest()?.spec));
    if std::env::var(MARKER_VARIABLE).is_ok_and(|id| id == session.id.to_string()) {
        return Err(error!("this command runs inside {name}, and would be ended with it")
            .hint(format_args!("Run `fleet rm {name}` from another terminal")));
    }
    if let Some(place) = worktree.moved_to() {
        return Err(error!("the worktree of {name} was moved to {}", place.display()).hint(
            format_args!("Move it back to {} with `git worktree move`", worktree.path.display()),
        ));
    }
    // A removal that is going to be refused must not stop the agent.
    if session.runner_lives()?
        && on_loss == OnLoss::Refuse
        && let Ok(inventory) = take_inventory(fleet, session, Trigger::Auto)
    {
        refuse_loss(session, &inventory)?;
    }
    launch::stop(session)?;
    let inventory = match repair().and_then(|()| take_inventory(fleet, session, Trigger::Remove)) {
        Ok(inventory) => inventory,
        Err(error) if on_loss == OnLoss::Accept => Inventory {
            lost: vec![lost(
                ".".to_owned(),
                &format!("all that changed since the last checkpoint: {error}"),
            )],
            ..Inventory::default()
        },
        Err(error) => {
            return Err(error!("{name} cannot be saved, so it was not removed: {error}").hint(
                format_args!(
                    "Run `fleet doctor`, or `fleet rm --force {name}` to remove it unsaved"
                ),
            ));
        }
    };
    if on_loss == OnLoss::Refuse {
        refuse_loss(session, &inventory)?;
    }
    let manifest = session.manifest()?;
    let database = manifest.spec.repository.open().ok();
    let branch_tip =
        database.as_ref().and_then(|database| database.branch_tip(&manifest.spec.branch));
    if let Some((database, tip)) = database
        .zip(branch_tip)
        .filter(|_| manifest.checkpoint.as_ref().map(|last| last.head) != branch_tip)
    {
        database.set_own_ref(&session.branch_ref_name(), tip)?;
        files::flush(database.ref_files(&session.branch_ref_name()))?;
    }
    // No checkpoint is taken of a half-rebuilt worktree, but it may have been worked in.
    if manifest.phase == Phase::Rebuilding && session.link(&manifest) == Link::Gone {
        session.set_aside(&manifest.spec.worktree)?;
    }
    let manifest = session.record(Event::Entered { phase: Phase::Removing { branch_tip } })?;
    finish(session, &manifest, branch_tip)?;
    let left = [trash(session, &manifest), manifest.spec.worktree]
        .into_iter()
        .filter(|path| files::is_present(path));
    Ok(Inventory { left: left.collect(), ..inventory })
}

fn trash(session: &Claim, manifest: &Manifest) -> PathBuf {
    manifest.spec.worktree.with_file_name(format!(".removed-{}", session.id))
}

fn lost(path: String, reason: &str) -> Skipped {
    Skipped { path, reason: reason.to_owned(), is_saved: false }
}

fn take_inventory(fleet: &Fleet, session: &Claim, trigger: Trigger) -> Result<Inventory> {
    let manifest = session.manifest()?;
    for conversation in manifest.conversations() {
        conversation
            .transcript
            .iter()
            .try_for_each(|transcript| session.copy_conversation(&conversation.id, transcript))?;
    }
    let worktree = session.worktree(&manifest.spec);
    if matches!(session.link(&manifest), Link::Gone | Link::Foreign) {
        let hidden = worktree
            .own_commits_of_submodules(&worktree.repository.open()?, manifest.spec.start)?;
        let lost =
            hidden.into_iter().map(|(path, reason)| lost(path.to_string(), reason)).collect();
        return Ok(Inventory { checkpoint: manifest.checkpoint, lost, ..Inventory::default() });
    }
    let mut saver = Saver::new(&fleet.config, session)?;
    let checkpoint = saver.save(&Scope::BeforeRemoval, trigger, None)?.checkpoint;
    let database = worktree.repository.open()?;
    if !history::is_readable(session, &database, &manifest, &checkpoint) {
        return Err(error!("its checkpoint {} cannot be read back", checkpoint.commit.short()));
    }
    let mut losses: Vec<Skipped> =
        checkpoint.skipped.iter().filter(|skipped| !skipped.is_saved).cloned().collect();
    for (path, reason) in worktree.work_hidden_from_status(&database, manifest.spec.start)? {
        let path = path.to_str_lossy().into_owned();
        if losses.iter().all(|known| known.path != path) {
            losses.push(lost(path, reason));
        }
    }
    let ignored = saver.ignored().iter().map(|path| path.to_str_lossy().into_owned()).collect();
    Ok(Inventory { checkpoint: Some(checkpoint), lost: losses, ignored, left: Vec::new() })
}

fn refuse_loss(session: &Claim, inventory: &Inventory) -> Result<()> {
    if inventory.lost.is_empty() {
        return Ok(());
    }
    let list: String =
        inventory.lost.iter().map(|lost| format!("\n  {}: {}", lost.path, lost.reason)).collect();
    Err(error!("removing {} would lose for good:{list}", session.name()).hint(format_args!(
        "Move or push what you want to keep, or run `fleet rm --force {}`",
        session.name()
    )))
}

/// Each step can be repeated.
pub(super) fn finish(
    session: &Claim,
    manifest: &Manifest,
    branch_tip: Option<ObjectId>,
) -> Result<()> {
    let (spec, worktree) = (&manifest.spec, session.worktree(&manifest.spec));
    // Moved first, so that a half-deleted directory is never taken for the worktree.
    let trash = trash(session, manifest);
    if session.link(manifest) != Link::Foreign {
        let place =
            if trash.exists() { trash.join(fastrand::u32(..).to_string()) } else { trash.clone() };
        files::if_present(std::fs::rename(&worktree.path, place))
            .context(|| format!("cannot move {}", worktree.path.display()))?;
    }
    fault::step();
    if spec.repository.exists() {
        worktree.unregister()?;
        fault::step();
        let tip = branch_tip.filter(|tip| {
            spec.fleet_made_branch
                && spec
                    .repository
                    .open()
                    .is_ok_and(|database| database.branch_tip(&spec.branch) == Some(*tip))
        });
        if let Some(tip) = tip
            && spec.repository.checkouts_of(&spec.branch)?.is_empty()
        {
            spec.repository.delete_branch(&spec.branch, tip)?;
        }
    }
    fault::step();
    // Files of another user, as containers leave them, must not keep the session half removed.
    let _ = files::remove(&trash);
    session
        .record(Event::Entered { phase: Phase::Removed { branch_tip, at: Timestamp::now() } })
        .map(drop)
}
