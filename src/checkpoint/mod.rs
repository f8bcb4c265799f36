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
mod writer;

use std::collections::BTreeSet;
use std::time::Duration;

pub use commit::WRITEBACK;
pub use extras::PrivateStore;
use jiff::Timestamp;
use scan::{Scan, Scanner};
pub use size::merge_base;
use writer::Writer;
pub use writer::save_start;

use crate::config::{Config, SecretFiles};
use crate::error::{Result, error};
use crate::fault;
use crate::git::loose::Batch;
use crate::git::tree::Difference;
use crate::git::{Link, RepoPath, Worktree};
use crate::session::{Checkpoint, LaunchKind, Manifest, Phase, Session, Trigger};

/// What git is asked about.
pub enum Scope {
    Everything,
    /// Everything, and also ignored files that are named like secrets.
    BeforeRemoval,
    /// What a watcher saw change since the last scan, and whether it has stopped changing.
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
        let (session, config, secret_files) = (&self.session, &self.config, &self.secret_files);
        let _saving = session.lock_checkpoints()?;
        let manifest = &session.manifest()?;
        let worktree = &session.worktree(&manifest.spec);
        check_worktree(session, manifest, worktree)?;
        let database = &worktree.repository.open()?;
        // `git gc --prune=now` can take objects from under a checkpoint that is being written.
        let last = manifest
            .checkpoint
            .as_ref()
            .filter(|last| database.has(last.commit) && database.has(last.tree));
        let earlier = self.last_scan.take().filter(|earlier| {
            last.is_some_and(|last| (last.tree, last.staged) == (earlier.tree, earlier.staged))
        });
        let earlier_rules = earlier.as_ref().map(|earlier| earlier.rules.clone());

        let (time, batch, store) =
            (Timestamp::now(), Batch::new(database)?, &PrivateStore::of(session));
        let last_head = last.map_or(manifest.spec.start, |last| last.head);
        let scan =
            Scanner { worktree, database, batch: &batch, store, config, secret_files, last_head }
                .scan(scope, earlier)?;
        // Files that went because the whole worktree was being deleted are no work to save.
        check_worktree(session, manifest, worktree)?;
        fault::step();

        let rules_changed = earlier_rules.as_ref().is_some_and(|rules| *rules != scan.rules);
        // When many sessions come back at once, each would otherwise list the refs of all.
        let records = session.repository_records(&worktree.repository);
        let is_new_session = earlier_rules.is_none()
            && manifest.launch.as_ref().is_some_and(|launch| launch.kind == LaunchKind::First);
        let is_due = || is_new_session || !records.was_backed_up_within(Duration::from_secs(30));
        let is_full_check = self.is_watching && matches!(scope, Scope::Everything);
        // First, so that the copy is never older than a finished checkpoint.
        let backed_up = (rules_changed || scan.head != last_head || is_full_check && is_due())
            .then(|| records.back_up(database));
        let writer = Writer { session, manifest, database, worktree, last, scan: &scan, scope };
        let saved = writer.write(batch, time, trigger, message)?;
        backed_up.transpose()?;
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
    let name = session.name();
    let first = if session.runner_lives()? {
        format!("`fleet stop {name}`, and then ")
    } else {
        String::new()
    };
    Err(error!("the worktree of {name} {problem}")
        .hint(format_args!("Run {first}`fleet recover {name}`")))
}
