//! The worktree as two trees, brought up to date at a cost that follows the change.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;
use std::path::PathBuf;

use bstr::ByteSlice;
use indicatif::HumanCount;

use super::Scope;
use super::capture::{Capture, Content, Item};
use super::crowd::Crowd;
use super::extras::{Extras, PrivateFile, PrivateStore};
use super::question::{self, Answer, Question};
use crate::config::{Config, SecretFiles};
use crate::error::Result;
use crate::git::loose::Batch;
use crate::git::tree::{self, Edit, Entry};
use crate::git::{self, Database, IndexEntry, ObjectId, RepoPath, Worktree};
use crate::host::files::Stamp;
use crate::session::Skipped;

const MOST_SKIPPED_LISTED: usize = 200;

pub struct Scan {
    pub head: ObjectId,
    pub branch: Option<String>,
    /// The working files.
    pub tree: ObjectId,
    pub staged: ObjectId,
    pub head_tree: ObjectId,
    /// Listed only before a removal.
    pub ignored: Vec<RepoPath>,
    pub index: Option<Stamp>,
    pub rules: Vec<(PathBuf, Option<Stamp>)>,
    items: BTreeMap<RepoPath, Item>,
    pub crowds: Vec<Crowd>,
}

pub struct Scanner<'a> {
    pub worktree: &'a Worktree,
    pub database: &'a Database,
    pub batch: &'a Batch<'a>,
    pub store: &'a PrivateStore,
    pub config: &'a Config,
    pub secret_files: &'a SecretFiles,
    /// Stands in for HEAD on a branch that has no commit yet.
    pub last_head: ObjectId,
}

impl Scanner<'_> {
    pub fn scan(&self, scope: &Scope, earlier: Option<Scan>) -> Result<Scan> {
        // Taken first, so that a change during the scan shows at the next.
        let index = Stamp::at(&self.worktree.git_dir.join("index"));
        let rules: Vec<_> = self
            .database
            .rule_files(self.worktree)
            .into_iter()
            .map(|path| (path.clone(), Stamp::at(&path)))
            .collect();
        let narrowed = match (scope, &earlier) {
            (Scope::Paths { touched, .. }, Some(earlier)) if earlier.rules == rules => {
                self.ask_narrowly(touched, earlier, index)
            }
            _ => None,
        };
        let (asked, answer) = match narrowed {
            Some((asked, answer)) => (Some(asked), answer),
            None => {
                let ignored_secrets =
                    matches!(scope, Scope::BeforeRemoval).then_some(self.secret_files);
                let question = Question {
                    paths: &[],
                    known_crowds: Vec::new(),
                    max_new_files: self.config.max_new_files(),
                    ignored_secrets,
                };
                (None, question.ask(self.worktree)?)
            }
        };
        let head = answer.head.commit.unwrap_or(self.last_head);
        let head_tree = self.database.tree_of(head)?;
        // With no commit, git reports every file as added.
        let base = answer.head.commit.map_or_else(|| tree::empty(self.batch), |_| Ok(head_tree))?;
        let (earlier_trees, mut known) = match earlier {
            Some(earlier) => (
                Some([earlier.staged, earlier.tree]).filter(|_| earlier.head == head),
                earlier.items,
            ),
            None => (None, BTreeMap::new()),
        };
        let mut items = BTreeMap::new();
        if let Some(asked) = &asked {
            items = std::mem::take(&mut known);
            for path in asked
                .iter()
                .flat_map(|directory| paths_within(&items, directory))
                .collect::<Vec<_>>()
            {
                known.extend(items.remove_entry(&path));
            }
        }
        let Self { worktree, database, batch, store, secret_files, .. } = *self;
        let max_file_bytes = self.config.max_file_bytes();
        let found = Capture {
            worktree,
            database,
            batch,
            store,
            secret_files,
            max_file_bytes,
            head_tree,
            known: &known,
        }
        .run(answer.findings)?;
        let [staged, tree] = match earlier_trees.filter(|_| asked.is_some()) {
            Some(trees) => {
                let now_clean = known.keys().filter(|path| !found.contains_key(*path));
                let reverted: Vec<Edit> = now_clean
                    .map(|path| (&path[..], tree::find_file(database, head_tree, path)))
                    .collect();
                self.edit(trees, &reverted, &found)?
            }
            None => self.edit([base; 2], &[], &found)?,
        };
        items.extend(found);
        let (branch, ignored, crowds) =
            (answer.head.commit.and(answer.head.branch), answer.ignored, answer.crowds);
        Ok(Scan { head, branch, tree, staged, head_tree, ignored, index, rules, items, crowds })
    }

    /// Returns the pathspecs and git's answer; `None` if only a question about everything is safe.
    fn ask_narrowly(
        &self,
        touched: &BTreeSet<RepoPath>,
        earlier: &Scan,
        index: Option<Stamp>,
    ) -> Option<(Vec<RepoPath>, Answer)> {
        if touched.iter().any(|path| {
            [&b".gitignore"[..], b".gitattributes", b".gitmodules"].contains(&git::file_name(path))
        }) {
            return None;
        }
        let is_crowded = |path: &RepoPath| {
            earlier.crowds.iter().any(|crowd| crowd.holds(path))
                && tree::find(self.database, earlier.tree, path).is_none()
        };
        let mut touched: BTreeSet<RepoPath> =
            touched.iter().filter(|path| !is_crowded(path)).cloned().collect();
        let head = match &earlier.branch {
            Some(branch) => self.database.branch_tip(branch)?,
            None => self.worktree.head().ok()?.commit?,
        };
        // An untouched file that was clean can differ now only if its entry in HEAD or the index moved.
        if index != earlier.index || head != earlier.head {
            let committed = tree::compare(
                self.database,
                Some(earlier.head_tree),
                self.database.tree_of(head).ok()?,
            )
            .ok()?;
            touched.extend(
                committed
                    .into_iter()
                    .map(|difference| difference.path)
                    .chain(earlier.items.keys().cloned()),
            );
            touched
                .extend(self.worktree.staged_since(head).ok()?.into_iter().map(|(path, _)| path));
        }
        // git is asked even then, since HEAD may have moved to another branch.
        if touched.is_empty() {
            touched.insert(".gitmodules".into());
        }
        let paths = question::pathspecs(self.worktree, &touched)?;
        let max_new_files = self.config.max_new_files();
        let question = Question {
            paths: &paths,
            known_crowds: earlier.crowds.clone(),
            max_new_files,
            ignored_secrets: None,
        };
        let answer = question.ask(self.worktree).ok()?;
        let is_new = |item: &&Item| item.staged.is_none() && item.working().is_some();
        let fits = earlier.items.len() + answer.findings.len() <= max_new_files
            || earlier.items.values().filter(is_new).count() + answer.findings.len()
                <= max_new_files;
        let is_whole =
            answer.head.commit == Some(head) && answer.crowds.len() == earlier.crowds.len() && fits;
        is_whole.then(|| (paths, Answer { crowds: earlier.crowds.clone(), ..answer }))
    }

    fn edit(
        &self,
        [staged, working]: [ObjectId; 2],
        reverted: &[Edit],
        items: &BTreeMap<RepoPath, Item>,
    ) -> Result<[ObjectId; 2]> {
        let apply = |tree, entry: fn(&Item) -> Option<Entry>| {
            let edits: Vec<Edit> = items
                .iter()
                .map(|(path, item)| (&path[..], entry(item)))
                .chain(reverted.iter().copied())
                .collect();
            tree::edit(self.database, self.batch, tree, &edits)
        };
        Ok([apply(staged, |item| item.staged)?, apply(working, Item::working)?])
    }
}

fn paths_within(items: &BTreeMap<RepoPath, Item>, directory: &RepoPath) -> Vec<RepoPath> {
    let from = items
        .range::<RepoPath, _>((Bound::Included(directory), Bound::Unbounded))
        .map(|(path, _)| path);
    from.take_while(|path| path.starts_with(directory))
        .filter(|path| git::is_within(path, directory))
        .cloned()
        .collect()
}

impl Scan {
    pub fn extras(&self, worktree: &Worktree, store: &PrivateStore) -> Result<Extras> {
        let mut extras = Extras::default();
        for (path, item) in &self.items {
            match &item.content {
                Content::Filtered(_) => extras.filtered.push(path.clone()),
                Content::Private(file, _) => extras.private.push(file.clone()),
                Content::LeftOut(_) => extras.left_out.push(path.clone()),
                Content::Missing | Content::Blob(_) => {}
            }
            extras.permissions.extend(item.permissions.map(|bits| (path.clone(), bits)));
            extras.staged_private.extend(item.staged_private.clone());
            extras.intent_to_add.extend(item.is_intent_to_add.then(|| path.clone()));
            let stages = (1..).zip(item.stages.iter().flat_map(|stages| **stages));
            extras.conflicts.extend(stages.filter_map(|(stage, entry)| {
                Some(IndexEntry { path: path.clone(), stage, entry: entry? })
            }));
        }
        for file in worktree.state_files() {
            if let (Ok(bytes), Ok(path)) =
                (std::fs::read(&file), file.strip_prefix(&worktree.git_dir))
            {
                extras.git_state.push(PrivateFile {
                    path: git::repo_path(path),
                    digest: store.put(&bytes)?,
                    permissions: 0o644,
                });
            }
        }
        Ok(extras)
    }

    /// What is lost for good comes first.
    pub fn skipped(&self) -> Vec<Skipped> {
        let crowds = self.crowds.iter().map(|crowd| Skipped {
            path: if crowd.directory.is_empty() {
                ".".to_owned()
            } else {
                crowd.directory.to_str_lossy().into_owned()
            },
            reason: format!(
                "{} new files, past the limit on their number",
                HumanCount(crowd.files as u64)
            ),
            is_saved: false,
        });
        let files = self.items.iter().filter_map(|(path, item)| {
            let (reason, is_saved) = match &item.content {
                Content::LeftOut(reason) => (reason.clone(), false),
                Content::Private(_, reason) => {
                    (format!("{reason}; saved in fleet's private records, not in git"), true)
                }
                _ => return None,
            };
            Some(Skipped { path: path.to_str_lossy().into_owned(), reason, is_saved })
        });
        let mut skipped: Vec<Skipped> = crowds.chain(files).collect();
        skipped.sort_by_key(|skipped| skipped.is_saved);
        if let Some(first_unlisted) = skipped.get(MOST_SKIPPED_LISTED).cloned() {
            let reason = format!("and {} more after it", skipped.len() - MOST_SKIPPED_LISTED - 1);
            skipped.splice(
                MOST_SKIPPED_LISTED..,
                [Skipped {
                    reason: format!("{}, {reason}", first_unlisted.reason),
                    ..first_unlisted
                }],
            );
        }
        skipped
    }
}
