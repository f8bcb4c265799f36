//! From trees to a checkpoint that survives a power cut: objects, then the ref, then the journal.

use std::path::PathBuf;

use jiff::{SignedDuration, Timestamp};

use crate::error::Result;
use crate::fault;
use crate::git::loose::{self, Batch};
use crate::git::{Database, ObjectId, Worktree};
use crate::host::files;
use crate::session::{Checkpoint, Event, Manifest, Session};

/// Linux writes dirty pages back within about 35 seconds.
pub const WRITEBACK: SignedDuration = SignedDuration::from_secs(120);

/// The files outside fleet's own that a checkpoint must have on disk.
#[derive(Default)]
pub struct Flushes {
    pub paths: Vec<PathBuf>,
    objects_listed_at: Option<Timestamp>,
}

impl Flushes {
    /// Adds what git has written since anyone last flushed: objects, HEAD, the branch and the index.
    pub fn add_git_state(
        &mut self,
        session: &Session,
        database: &Database,
        worktree: &Worktree,
        branch: Option<&str>,
    ) {
        let now = Timestamp::now();
        let flushed = session.repository_records(&worktree.repository).objects_flushed();
        self.paths
            .extend(loose::added_since(&worktree.repository, flushed.unwrap_or(now - WRITEBACK)));
        self.paths.extend(worktree.head_files());
        if let Some(branch) = branch {
            self.paths.extend(database.ref_files(&format!("refs/heads/{branch}")));
        }
        // File times lag the clock by up to a tick, or by a second on old file systems.
        let is_coarse = worktree
            .git_dir
            .metadata()
            .is_ok_and(|found| files::changed_at(&found).subsec_nanosecond() == 0);
        self.objects_listed_at =
            Some(now - SignedDuration::from_millis(if is_coarse { 2000 } else { 20 }));
    }

    pub fn add_working_file(&mut self, worktree: &Worktree, path: &[u8]) {
        self.paths.extend(files::with_parents(&worktree.path, &worktree.file(path)));
    }

    /// Flushes these along with the batch. Returns the directories that name its objects.
    pub fn publish(
        self,
        session: &Session,
        database: &Database,
        batch: Batch,
    ) -> Result<Vec<PathBuf>> {
        let directories = batch.publish(self.paths)?;
        if let Some(time) = self.objects_listed_at {
            let _ = session.repository_records(&database.repository).set_objects_flushed(time);
        }
        Ok(directories)
    }
}

/// Writes the commit for `draft`, with HEAD, the staged state and `others` as its parents.
pub fn write(
    session: &Session,
    batch: &Batch,
    draft: &Checkpoint,
    head_tree: ObjectId,
    others: &[ObjectId],
) -> Result<ObjectId> {
    let mut parents = vec![draft.head];
    if draft.staged != head_tree {
        parents.push(batch.commit(
            draft.staged,
            &[draft.head],
            draft.time,
            &format!("fleet: staged in {}", session.name()),
        )?);
    }
    for other in others {
        if !parents.contains(other) {
            parents.push(*other);
        }
    }
    let resume_id =
        draft.resume_id.iter().map(|id| format!("\nFleet-Resume-Id: {id}")).collect::<String>();
    let (name, id, trigger, time) = (session.name(), &session.id, draft.trigger, draft.time);
    let message = format!(
        "fleet: {trigger} checkpoint of {name}\n\nFleet-Session: {id}\nFleet-Time: {time}{resume_id}"
    );
    batch.commit(draft.tree, &parents, draft.time, &message)
}

/// A commit whose parents are checkpoints and an earlier keeper, so that one ref holds them all.
/// It has the newest files, so that `git show REF:path` works.
pub fn write_keeper(
    session: &Session,
    batch: &Batch,
    newest: &Checkpoint,
    parents: &[ObjectId],
) -> Result<ObjectId> {
    batch.commit(
        newest.tree,
        parents,
        newest.time,
        &format!("fleet: keeps the checkpoints of {}", session.name()),
    )
}

/// Points the session's ref at `keeper`, and flushes it along with `also`.
pub fn set_ref(
    session: &Session,
    database: &Database,
    keeper: ObjectId,
    also: Vec<PathBuf>,
) -> Result<()> {
    let name = session.ref_name();
    database.set_own_ref(&name, keeper)?;
    fault::step();
    files::flush(database.ref_files(&name).into_iter().chain(also))
}

pub fn record(session: &Session, checkpoint: &Checkpoint, keeper: ObjectId) -> Result<Manifest> {
    session.record(Event::Checkpoint { checkpoint: Box::new(checkpoint.clone()), keeper })
}
