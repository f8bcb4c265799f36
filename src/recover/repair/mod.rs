//! The repairs, in the order in which they must run. Whatever one replaces is set aside.
//!
//! Each step finds its own work and can be repeated, so the same code lists repairs and makes them.

mod files;
mod refs;
mod shared;

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, OnceLock};

use jiff::Timestamp;

use crate::checkpoint::{WRITEBACK, history};
use crate::error::{Result, error};
use crate::git::{Checkout, Head, Link, ObjectId, Repository, Worktree, loose};
use crate::host::process::Table;
use crate::launch::leftovers;
use crate::session::{Claim, Event, Exit, Fleet, Manifest, Session, Verdict};
use crate::{fault, host};

/// How far repairs go.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Extent {
    /// Only what sessions share and fleet's own refs: for one that is running or removed.
    Repository,
    /// Also the worktree, if it is there.
    InPlace,
    /// Also rebuilding the worktree if it is gone.
    Everything,
}

/// What is costly to find out, and the same for every session of one command.
#[derive(Default)]
pub struct Survey {
    /// Hash every loose object, and not only those that may never have been flushed.
    pub is_thorough: bool,
    processes: OnceLock<Table>,
    damaged: Mutex<HashMap<Repository, Vec<ObjectId>>>,
    locks: Mutex<HashMap<Repository, Vec<PathBuf>>>,
}

impl Survey {
    pub fn thorough() -> Self {
        Self { is_thorough: true, ..Self::default() }
    }

    pub fn processes(&self) -> &Table {
        self.processes.get_or_init(leftovers::process_table)
    }

    fn shared_locks(&self, repository: &Repository) -> Vec<PathBuf> {
        let mut known = self.locks.lock().expect("no panic under the lock");
        known.entry(repository.clone()).or_insert_with(|| repository.shared_locks()).clone()
    }

    fn damaged_objects(&self, session: &Session, repository: &Repository) -> Vec<ObjectId> {
        let flushed =
            session.repository_records(repository).objects_flushed().filter(|_| !self.is_thorough);
        let mut known = self.damaged.lock().expect("no panic under the lock");
        let find = || {
            loose::damaged_since(
                repository,
                flushed.map_or(Timestamp::MIN, |time| time - WRITEBACK),
            )
        };
        known.entry(repository.clone()).or_insert_with(find).clone()
    }
}

#[derive(Default)]
pub struct Repaired {
    pub all: Vec<String>,
    /// Those that changed files, commits or the index, of which the agent must be told.
    pub of_files: Vec<String>,
}

struct Mender<'a> {
    fleet: &'a Fleet,
    session: &'a Session,
    survey: &'a Survey,
    manifest: Manifest,
    worktree: Worktree,
    makes_changes: bool,
    done: Repaired,
}

/// The repairs that are needed. Nothing is changed, so damage may hide further damage.
pub fn find(
    fleet: &Fleet,
    session: &Session,
    survey: &Survey,
    extent: Extent,
) -> Result<Vec<String>> {
    let mut mender = Mender::new(fleet, session, survey, false)?;
    match mender.run(extent) {
        Err(error) if mender.done.all.is_empty() => Err(error),
        _ => Ok(mender.done.all),
    }
}

pub fn apply(fleet: &Fleet, session: &Claim, survey: &Survey, extent: Extent) -> Result<Repaired> {
    let mut mender = Mender::new(fleet, session, survey, true)?;
    let was_cut = mender.manifest.may_be_torn();
    let outcome = mender.run(extent);
    if !mender.done.all.is_empty() {
        session.record(Event::Repaired { repairs: mender.done.all.clone() })?;
    }
    outcome?;
    // From here on the files count as checked, so that a later emptied file is taken as an edit.
    if was_cut && extent > Extent::Repository && mender.worktree.link() == Link::Sound {
        let as_of = Timestamp::now();
        if !mender.done.of_files.is_empty() || mender.manifest.checkout_flushed.is_none() {
            host::files::flush_file_systems([
                mender.worktree.path.as_path(),
                &mender.worktree.repository.common_dir,
            ])?;
            session.record(Event::CheckoutFlushed { as_of })?;
        }
        if mender.manifest.exit().is_none() {
            session.record(Event::Exited {
                exit: Exit { verdict: Verdict::Crashed, cause: mender.manifest.cause_of_end() },
            })?;
        }
    }
    Ok(mender.done)
}

/// Where the session's repository is now. One that was moved is known by the session's own ref.
pub fn locate_repository(session: &Session, manifest: &Manifest) -> Result<Repository> {
    let recorded = &manifest.spec.repository;
    let knows_session = |repository: &Repository| {
        repository.common_dir.join("worktrees").join(session.id.to_string()).is_dir()
            || repository.open().is_ok_and(|database| database.tip(&session.ref_name()).is_some())
    };
    if recorded.exists()
        && (knows_session(recorded)
            || recorded.open().map_or(true, |database| database.has(manifest.spec.start)))
    {
        return Ok(recorded.clone());
    }
    let places = [Some(manifest.spec.worktree.clone()), std::env::current_dir().ok()];
    let mut candidates = places
        .into_iter()
        .flatten()
        .filter_map(|place| Checkout::find(&place).ok())
        .map(|checkout| checkout.repository);
    candidates.find(knows_session).ok_or_else(|| {
        error!("its repository is no longer at {}", recorded.root().display()).hint(format_args!(
            "Put it back, or run `fleet recover {}` from inside its new place",
            session.name()
        ))
    })
}

impl<'a> Mender<'a> {
    fn new(
        fleet: &'a Fleet,
        session: &'a Session,
        survey: &'a Survey,
        makes_changes: bool,
    ) -> Result<Self> {
        let manifest = session.manifest()?;
        Ok(Self {
            fleet,
            session,
            survey,
            worktree: session.worktree(&manifest.spec),
            manifest,
            makes_changes,
            done: Repaired::default(),
        })
    }

    fn fix(
        &mut self,
        description: impl ToString,
        action: impl FnOnce(&Self) -> Result<()>,
    ) -> Result<()> {
        if self.makes_changes {
            action(self)?;
            fault::step();
            self.manifest = self.session.manifest()?;
        }
        self.done.all.push(description.to_string());
        Ok(())
    }

    fn fix_files(
        &mut self,
        description: impl ToString,
        action: impl FnOnce(&Self) -> Result<()>,
    ) -> Result<()> {
        self.fix(description.to_string(), action)?;
        self.done.of_files.push(description.to_string());
        Ok(())
    }

    fn set_aside_all(&self, paths: &[impl AsRef<Path>]) -> Result<()> {
        paths.iter().try_for_each(|path| self.session.set_aside(path.as_ref()).map(drop))
    }

    fn run(&mut self, extent: Extent) -> Result<()> {
        if extent > Extent::Repository {
            self.end_leftovers()?;
        }
        self.follow_moved_repository()?;
        let link = self.session.link(&self.manifest);
        let is_in_place = extent > Extent::Repository && matches!(link, Link::Sound | Link::Broken);
        let sharing = self
            .makes_changes
            .then(|| self.session.repository_records(&self.worktree.repository).lock())
            .transpose()?;
        self.set_aside_damaged_objects()?;
        self.remove_stale_locks(extent)?;
        self.restore_config_and_refs()?;
        self.restore_reftables()?;
        let database = self.worktree.repository.open()?;
        // The agent may have written a file or two into a worktree that was being deleted.
        let was_deleted = link == Link::Broken && !self.worktree.has_git_file();
        if is_in_place && link == Link::Broken {
            self.fix("link the worktree to its repository again", |it| {
                it.worktree.register(&it.last_head())
            })?;
        }
        self.mend_checkpoints(&database)?;
        drop(sharing);
        let source = || history::source(self.session, &database, &self.manifest);
        if is_in_place {
            let source = std::cell::LazyCell::new({
                let (session, manifest, database) =
                    (self.session, self.manifest.clone(), &database);
                move || history::source(session, database, &manifest)
            });
            let source = || source.as_ref().map(Option::as_ref).map_err(Clone::clone);
            let head = self.mend_head(&database, &source)?;
            self.mend_index(&database, &head, &source)?;
            // git reads every worktree's index for this, and another session's may not be mended yet.
            if self.makes_changes
                && !self.done.all.is_empty()
                && database.repository.uses_reftable()
            {
                let _ = self.worktree.drop_stale_log_entries(&self.manifest.spec.branch);
            }
            if (was_deleted || self.manifest.may_be_torn())
                && let Some(source) = source()?
            {
                self.restore_lost_files(&database, source, was_deleted)?;
            }
        } else if extent == Extent::Everything && link == Link::Gone {
            let source = source()?;
            self.rebuild_worktree(&database, source.as_ref())?;
        }
        Ok(())
    }

    /// Where HEAD was when the session was last seen.
    fn last_head(&self) -> Head {
        let spec = &self.manifest.spec;
        let last = self.manifest.checkpoint.as_ref();
        last.map_or(Head { commit: Some(spec.start), branch: Some(spec.branch.clone()) }, |last| {
            Head { commit: Some(last.head), branch: last.branch.clone() }
        })
    }

    fn end_leftovers(&mut self) -> Result<()> {
        let mut left = leftovers::find(self.session, &self.manifest, self.survey.processes());
        left.retain(|process| process.is_alive());
        if left.is_empty() {
            return Ok(());
        }
        self.fix(
            format_args!("end the processes left over from its last launch ({})", left.len()),
            |it| leftovers::end(it.session, &it.manifest),
        )
    }

    fn follow_moved_repository(&mut self) -> Result<()> {
        let to = locate_repository(self.session, &self.manifest)?;
        if to != self.manifest.spec.repository {
            self.fix(format_args!("follow the repository to {}", to.root().display()), |it| {
                it.session.record(Event::RepositoryMoved { to: to.clone() }).map(drop)
            })?;
            self.manifest.spec.repository = to;
            self.worktree = self.session.worktree(&self.manifest.spec);
        }
        Ok(())
    }
}
