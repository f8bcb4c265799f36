//! Watching a worktree, to know when to ask git and about what. It never decides what changed.

use std::collections::BTreeSet;
use std::ops::Bound;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use notify::{EventKindMask, RecommendedWatcher, RecursiveMode, Watcher as _};

use super::allowance::Share;
use crate::error::{Error, Result, error};
use crate::git::{self, RepoPath, Worktree};
use crate::host::{WATCHES_EACH_DIRECTORY, files};
use crate::session::Session;

const MOST_TOUCHED: usize = 10_000;
/// Watches for the git directory, the branch, the conversation and so on.
const OTHER_WATCHES: usize = 8;

/// What has happened since the last checkpoint.
#[derive(Default)]
pub struct Changes {
    pub touched: BTreeSet<RepoPath>,
    /// Events were lost, so anything may have changed.
    pub overflowed: bool,
    /// The times of the first and the last event.
    pub span: Option<(Instant, Instant)>,
}

#[derive(Default)]
struct Inbox {
    changes: Changes,
    last_marker: Option<PathBuf>,
}

#[derive(Default)]
struct Shared {
    inbox: Mutex<Inbox>,
    marker_seen: Condvar,
}

impl Shared {
    fn inbox(&self) -> MutexGuard<'_, Inbox> {
        self.inbox.lock().expect("no panic under the lock")
    }
}

/// The system's watcher, which the scribe borrows for the conversation's files.
#[derive(Clone, Default)]
pub struct Watches(Arc<Mutex<Option<RecommendedWatcher>>>);

impl Watches {
    fn watcher(&self) -> MutexGuard<'_, Option<RecommendedWatcher>> {
        self.0.lock().expect("no panic under the lock")
    }

    /// Returns whether the path is now watched.
    pub fn add(&self, path: &Path) -> bool {
        self.watcher()
            .as_mut()
            .is_some_and(|watcher| watcher.watch(path, RecursiveMode::NonRecursive).is_ok())
    }

    pub fn remove(&self, path: &Path) {
        self.watcher().as_mut().map(|watcher| watcher.unwatch(path));
    }
}

pub struct Watcher {
    worktree: Worktree,
    markers: PathBuf,
    shared: Arc<Shared>,
    watches: Watches,
    share: Share,
    directories: BTreeSet<RepoPath>,
}

impl From<notify::Error> for Error {
    fn from(error: notify::Error) -> Self {
        Self::new(error)
    }
}

impl Watcher {
    /// `on_change` is called at the first event after each [`Self::take`], and `on_other` for the scribe's files.
    pub fn new(
        session: &Session,
        worktree: Worktree,
        watches: Watches,
        on_change: impl Fn() + Send + 'static,
        on_other: impl Fn() + Send + 'static,
    ) -> Result<Self> {
        let mut share = Share::none(session);
        if !share.cover(OTHER_WATCHES)? {
            return Err(error!("fleet's share of file watchers is used up"));
        }
        let markers = session.directory.join("markers");
        files::create_private_directory(&markers)?;
        let (markers, shared) = (markers.canonicalize()?, Arc::new(Shared::default()));
        let router = Router {
            worktree: worktree.clone(),
            markers: markers.clone(),
            branch: session.manifest()?.spec.branch,
            shared: shared.clone(),
        };
        let handle =
            move |event: notify::Result<notify::Event>| router.route(event, &on_change, &on_other);
        // Closing a file is the only sign of a write through a memory map.
        let config = notify::Config::default()
            .with_event_kinds(EventKindMask::CORE | EventKindMask::ACCESS_CLOSE)
            .with_follow_symlinks(false);
        let mut watcher = RecommendedWatcher::new(handle, config)?;
        watcher.watch(&markers, RecursiveMode::NonRecursive)?;
        if !WATCHES_EACH_DIRECTORY {
            watcher.watch(&worktree.path, RecursiveMode::Recursive)?;
        }
        *watches.watcher() = Some(watcher);
        Ok(Self { worktree, markers, shared, watches, share, directories: BTreeSet::new() })
    }

    pub fn span(&self) -> Option<(Instant, Instant)> {
        self.shared.inbox().changes.span
    }

    /// The changes up to this moment: it waits for a marker to come through the same queue.
    pub fn take(&self) -> Changes {
        let marker = self.markers.join(fastrand::u64(..).to_string());
        let is_placed =
            std::fs::File::create(&marker).and_then(|_| std::fs::remove_file(&marker)).is_ok();
        let is_waiting =
            |inbox: &mut Inbox| is_placed && inbox.last_marker.as_ref() != Some(&marker);
        let waited = self.shared.marker_seen.wait_timeout_while(
            self.shared.inbox(),
            Duration::from_secs(1),
            is_waiting,
        );
        let (mut inbox, wait) = waited.expect("no panic under the lock");
        inbox.changes.overflowed |= !is_placed || wait.timed_out();
        std::mem::take(&mut inbox.changes)
    }

    /// Watches where git's own state is written. These directories come and go, so it is repeated.
    pub fn follow_git(&self, branch: &str) {
        let (git_dir, common) = (&self.worktree.git_dir, &self.worktree.repository.common_dir);
        let branch_dir =
            common.join("refs/heads").join(branch).parent().map(Path::to_owned).unwrap_or_default();
        for directory in
            [git_dir.clone(), git_dir.join("reftable"), common.join("info"), branch_dir]
        {
            self.watches.add(&directory);
        }
    }

    /// Brings the watches at and below `roots` up to date. `is_tracked` overrides ignore rules.
    pub fn follow<'a>(
        &mut self,
        roots: impl Iterator<Item = &'a RepoPath>,
        is_tracked: impl Fn(&[u8]) -> bool,
    ) -> Result<()> {
        let mut level = Vec::new();
        for root in roots.filter(|_| WATCHES_EACH_DIRECTORY) {
            self.forget(root);
            level.extend(self.is_directory(root).then(|| root.clone()));
        }
        // Each directory is watched before it is listed, so that nothing can appear unseen.
        while !level.is_empty() {
            let ignored: BTreeSet<RepoPath> =
                self.worktree.ignored_among(&level)?.into_iter().collect();
            level.retain(|directory| {
                !self.directories.contains(directory)
                    && (!ignored.contains(directory) || is_tracked(directory))
            });
            self.add(&level)?;
            level = level.iter().flat_map(|directory| self.subdirectories(directory)).collect();
        }
        Ok(())
    }

    /// Watches the directories of files that were added against the ignore rules.
    pub fn follow_parents<'a>(&mut self, paths: impl Iterator<Item = &'a RepoPath>) -> Result<()> {
        let parents = paths
            .filter(|_| WATCHES_EACH_DIRECTORY)
            .flat_map(|path| git::parents(path))
            .map(RepoPath::from);
        let unwatched: BTreeSet<RepoPath> =
            parents.filter(|parent| !self.directories.contains(parent)).collect();
        let unwatched: Vec<RepoPath> =
            unwatched.into_iter().filter(|parent| self.is_directory(parent)).collect();
        self.add(&unwatched)?;
        // They may have changed between the scan and now.
        for directory in unwatched {
            self.shared.inbox().changes.note(Some(directory));
        }
        Ok(())
    }

    fn is_directory(&self, path: &[u8]) -> bool {
        self.worktree.file(path).symlink_metadata().is_ok_and(|found| found.is_dir())
    }

    /// A nested repository's own files are in no checkpoint, so it has none.
    fn subdirectories(&self, directory: &RepoPath) -> Vec<RepoPath> {
        let entries: Vec<_> = files::entries(&self.worktree.file(directory))
            .map(|entry| (entry.file_name(), entry.file_type()))
            .collect();
        let is_nested = !directory.is_empty() && entries.iter().any(|(name, _)| name == ".git");
        let below = entries
            .into_iter()
            .filter(|(_, kind)| !is_nested && kind.as_ref().is_ok_and(|kind| kind.is_dir()));
        below.map(|(name, _)| git::repo_path(&git::os_path(directory).join(name))).collect()
    }

    fn place(&self, directory: &[u8]) -> PathBuf {
        if directory.is_empty() {
            self.worktree.path.clone()
        } else {
            self.worktree.file(directory)
        }
    }

    fn add(&mut self, directories: &[RepoPath]) -> Result<()> {
        if !self.share.cover(OTHER_WATCHES + self.directories.len() + directories.len())? {
            return Err(error!("fleet's share of file watches is used up"));
        }
        let mut watcher = self.watches.watcher();
        let watcher = watcher.as_mut().expect("it is there until this is dropped");
        let mut rest: Vec<_> = directories
            .iter()
            .map(|directory| notify::PathOp::watch_non_recursive(self.place(directory)))
            .collect();
        while let Err(failure) = watcher.update_paths(rest) {
            // A directory that has gone, or cannot be read, has nothing to save.
            if matches!(failure.source.kind, notify::ErrorKind::MaxFilesWatch) {
                return Err(failure.source.into());
            }
            rest = failure.remaining;
        }
        self.directories.extend(directories.iter().cloned());
        Ok(())
    }

    fn forget(&mut self, root: &RepoPath) {
        let from = self.directories.range::<RepoPath, _>((Bound::Included(root), Bound::Unbounded));
        let within: Vec<RepoPath> = from
            .take_while(|path| path.starts_with(root))
            .filter(|path| git::is_within(path, root))
            .cloned()
            .collect();
        for directory in within {
            self.watches.remove(&self.place(&directory));
            self.directories.remove(&directory);
        }
    }
}

impl Drop for Watcher {
    fn drop(&mut self) {
        self.watches.watcher().take();
    }
}

impl Changes {
    fn note(&mut self, path: Option<RepoPath>) {
        self.overflowed |= self.touched.len() >= MOST_TOUCHED;
        self.touched.extend(path.filter(|_| !self.overflowed));
        let now = Instant::now();
        self.span = Some((self.span.map_or(now, |(first, _)| first), now));
    }
}

/// Sorts events, on the watcher's own thread.
struct Router {
    worktree: Worktree,
    markers: PathBuf,
    branch: String,
    shared: Arc<Shared>,
}

impl Router {
    fn route(
        &self,
        event: notify::Result<notify::Event>,
        on_change: &impl Fn(),
        on_other: &impl Fn(),
    ) {
        let mut inbox = self.shared.inbox();
        let was_quiet = inbox.changes.span.is_none();
        let paths = event.ok().filter(|event| !event.need_rescan()).map(|event| event.paths);
        if paths.is_none() {
            inbox.changes.overflowed = true;
            inbox.changes.note(None);
            on_other();
        }
        for path in paths.into_iter().flatten() {
            if let Ok(inside) = path.strip_prefix(&self.worktree.path) {
                // The coming or going of a `.git` changes what the directory around it is.
                let inside: PathBuf =
                    inside.components().take_while(|part| part.as_os_str() != ".git").collect();
                inbox.changes.note(Some(git::repo_path(&inside)));
            } else if path.starts_with(&self.markers) {
                inbox.last_marker = Some(path);
                self.shared.marker_seen.notify_all();
            } else if !path.starts_with(&self.worktree.repository.common_dir) {
                on_other();
            } else if self.is_git_state(&path) {
                inbox.changes.note(None);
            }
        }
        if was_quiet && inbox.changes.span.is_some() {
            on_change();
        }
    }

    /// Not the files that a checkpoint itself touches, nor other sessions' branches.
    fn is_git_state(&self, path: &Path) -> bool {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        if path.starts_with(&self.worktree.git_dir) {
            return !name.starts_with("fleet-") && !name.starts_with("sharedindex");
        }
        path.ends_with(&self.branch)
            || path.ends_with("info/exclude")
            || path.ends_with("info/attributes")
    }
}
