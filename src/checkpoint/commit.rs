//! From trees to a checkpoint that survives a power cut: objects, then the ref, then the journal.

use std::path::PathBuf;

use jiff::{SignedDuration, Timestamp};

use crate::error::Result;
use crate::fault;
use crate::git::loose::{self, Batch};
use crate::git::tree::Difference;
use crate::git::{Database, ObjectId, Repository, Worktree};
use crate::host::files;
use crate::session::{Checkpoint, Event, Manifest, Session};

/// Linux writes dirty pages back within about 35 seconds.
pub const WRITEBACK: SignedDuration = SignedDuration::from_secs(120);

/// The files outside fleet's own that a checkpoint must have on disk.
pub struct Flushes {
    pub paths: Vec<PathBuf>,
    /// What changed before this was flushed by the checkpoint before.
    since: Timestamp,
    objects_listed_at: Option<Timestamp>,
}

impl Flushes {
    pub fn after(last: Option<&Checkpoint>) -> Self {
        let since = last.map(|last| last.time).filter(|time| *time <= Timestamp::now());
        Self { paths: Vec::new(), since: since.unwrap_or(Timestamp::MIN), objects_listed_at: None }
    }

    fn add_changed(&mut self, paths: impl IntoIterator<Item = PathBuf>) {
        let has_changed = |path: &PathBuf| {
            path.metadata().is_ok_and(|file| files::may_have_changed_since(&file, self.since))
        };
        let changed: Vec<PathBuf> = paths.into_iter().filter(has_changed).collect();
        self.paths.extend(changed);
    }

    /// Adds HEAD, the branch, the index and the like.
    pub fn add_git_state(
        &mut self,
        database: &Database,
        worktree: &Worktree,
        branch: Option<&str>,
    ) {
        self.add_changed(worktree.head_files());
        self.add_changed(
            branch
                .into_iter()
                .flat_map(|branch| database.ref_files(&format!("refs/heads/{branch}"))),
        );
    }

    /// Adds the objects that git has written since any session of the repository last flushed them.
    pub fn add_objects(&mut self, session: &Session, repository: &Repository) {
        let now = Timestamp::now();
        let flushed = session.repository_records(repository).objects_flushed();
        self.paths.extend(loose::added_since(repository, flushed.unwrap_or(now - WRITEBACK)));
        self.objects_listed_at = Some(now);
    }

    /// Adds a file that the checkpoint before had too. Its directory changed only if it was replaced.
    pub fn add_known_file(&mut self, worktree: &Worktree, path: &[u8]) {
        self.add_changed(files::with_parents(&worktree.path, &worktree.file(path)).take(2));
    }

    pub fn add_step(&mut self, worktree: &Worktree, difference: &Difference) {
        let place = worktree.file(&difference.path);
        if difference.old.is_some() && difference.new.is_some() {
            self.add_changed(place.parent().map(PathBuf::from));
            self.paths.push(place);
        } else {
            self.paths.extend(files::with_parents(&worktree.path, &place));
        }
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

/// Points the session's ref at `keeper`. Returns what must then be flushed.
pub fn set_ref(session: &Session, database: &Database, keeper: ObjectId) -> Result<Vec<PathBuf>> {
    let name = session.ref_name();
    database.set_own_ref(&name, keeper)?;
    fault::step();
    Ok(database.ref_files(&name))
}

pub fn record(session: &Session, checkpoint: &Checkpoint, keeper: ObjectId) -> Result<Manifest> {
    session.record(Event::Checkpoint { checkpoint: Box::new(checkpoint.clone()), keeper })
}
