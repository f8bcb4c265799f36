//! Asking git which paths differ from HEAD, and narrowing that question to what was touched.

use std::collections::{BTreeMap, BTreeSet};

use super::crowd::{Crowd, NewFiles};
use crate::config::SecretFiles;
use crate::error::Result;
use crate::git::status::{Change, IgnoredFiles};
use crate::git::tree::Entry;
use crate::git::{self, Head, RepoPath, Worktree};
use crate::host::files;

/// git matches every index entry against every pathspec, so many cost more than none.
const MOST_PATHSPECS: usize = 24;

/// What git says of one path.
#[derive(Clone, Debug, Default)]
pub struct Finding {
    pub in_head: Option<Entry>,
    pub in_index: Option<Entry>,
    pub working: Working,
    pub stages: Option<[Option<Entry>; 3]>,
    pub is_intent_to_add: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Working {
    #[default]
    Missing,
    SameAsIndex,
    /// With the mode that git gives it, if it is tracked.
    Changed(Option<u32>),
    NestedRepository,
}

pub struct Answer {
    pub head: Head,
    pub findings: BTreeMap<RepoPath, Finding>,
    pub crowds: Vec<Crowd>,
    pub ignored: Vec<RepoPath>,
}

pub struct Question<'a> {
    /// Everything, if there are none.
    pub paths: &'a [RepoPath],
    pub known_crowds: Vec<Crowd>,
    pub max_new_files: usize,
    /// Lists ignored files too, and takes those with these names as new files.
    pub ignored_secrets: Option<&'a SecretFiles>,
}

impl Question<'_> {
    pub fn ask(self, worktree: &Worktree) -> Result<Answer> {
        let mut findings: BTreeMap<RepoPath, Finding> = BTreeMap::new();
        let mut new =
            NewFiles { paths: Vec::new(), crowds: self.known_crowds, limit: self.max_new_files };
        let mut ignored = Vec::new();
        let listing =
            if self.ignored_secrets.is_some() { IgnoredFiles::List } else { IgnoredFiles::Hide };
        let is_secret = |path: &[u8]| {
            !path.ends_with(b"/")
                && self.ignored_secrets.is_some_and(|names| names.matches(git::os_path(path)))
        };
        let changed =
            |mode: Option<u32>| mode.map_or(Working::Missing, |mode| Working::Changed(Some(mode)));
        let head = worktree.status(self.paths, listing, |change| match change {
            Change::Tracked(it) => {
                let working = if it.differs_from_index || it.in_index.is_none() {
                    changed(it.mode)
                } else {
                    Working::SameAsIndex
                };
                let (in_head, in_index, is_intent_to_add) =
                    (it.in_head, it.in_index, it.is_intent_to_add);
                findings.insert(
                    it.path,
                    Finding { in_head, in_index, working, stages: None, is_intent_to_add },
                );
            }
            Change::Unmerged { path, stages, mode } => {
                // Stage 2 is HEAD's version, and stands in for the conflict in the staged tree.
                let ours =
                    Finding { in_head: stages[1], in_index: stages[1], ..Finding::default() };
                findings.insert(
                    path.into(),
                    Finding { working: changed(mode), stages: Some(stages), ..ours },
                );
            }
            Change::Untracked(path) => match path.strip_suffix(b"/") {
                Some(path) => {
                    findings.entry(path.into()).or_default().working = Working::NestedRepository
                }
                None => new.add(path),
            },
            Change::Ignored(path) if is_secret(path) => new.add(path),
            Change::Ignored(path) => ignored.push(path.into()),
        })?;
        // A path that was only taken out of the index is reported twice.
        for path in new.paths {
            findings.entry(path).or_default().working = Working::Changed(None);
        }
        Ok(Answer { head, findings, crowds: new.crowds, ignored })
    }
}

/// A few pathspecs that cover `touched`; `None` if only the whole worktree does.
pub fn pathspecs(worktree: &Worktree, touched: &BTreeSet<RepoPath>) -> Option<Vec<RepoPath>> {
    let mut paths: BTreeSet<&[u8]> = touched.iter().map(|path| &path[..]).collect();
    while paths.len() > MOST_PATHSPECS {
        let depth = |path: &[u8]| git::parents(path).count();
        let deepest = paths.iter().map(|path| depth(path)).max().filter(|deepest| *deepest > 0)?;
        paths = paths
            .into_iter()
            .map(|path| {
                git::parents(path).next().filter(|_| depth(path) == deepest).unwrap_or(path)
            })
            .collect();
    }
    // git answers for a nested repository as a whole, and for nothing behind a symlink or a file.
    let stands_for_contents = |directory: &&[u8]| {
        let place = worktree.file(directory);
        files::is_present(&place.join(".git"))
            || !place.symlink_metadata().is_ok_and(|found| found.is_dir())
    };
    let paths: BTreeSet<&[u8]> = paths
        .into_iter()
        .map(|path| git::parents(path).filter(stands_for_contents).last().unwrap_or(path))
        .collect();
    let outermost =
        paths.iter().filter(|path| !git::parents(path).any(|parent| paths.contains(parent)));
    (!paths.contains(&b""[..])).then(|| outermost.map(|path| RepoPath::from(*path)).collect())
}
