//! Turning git's findings into stored content: blobs, private files, or a reason why not.

use std::collections::BTreeMap;
use std::fs::{self, Metadata};
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;

use indicatif::HumanBytes;

use super::extras::{PrivateFile, PrivateStore};
use super::question::{Finding, Working};
use crate::config::SecretFiles;
use crate::error::Result;
use crate::git::loose::Batch;
use crate::git::tree::{self, EXECUTABLE, Entry, FILE, SUBMODULE, SYMLINK};
use crate::git::{self, Database, ObjectId, RepoPath, Worktree};
use crate::host::files::{self, Stamp};
use crate::host::{self, parallel};

/// Files up to this size are saved even when the disk is nearly full.
const SMALL_FILE: u64 = 1 << 20;
const MOST_BYTES_AT_ONCE: u64 = 2 << 30;

/// What a checkpoint holds for one path that differs from HEAD.
#[derive(Clone, Debug, Default)]
pub struct Item {
    pub staged: Option<Entry>,
    pub staged_private: Option<PrivateFile>,
    pub stages: Option<Box<[Option<Entry>; 3]>>,
    pub is_intent_to_add: bool,
    pub content: Content,
    /// Only if they say more than git's two modes can.
    pub permissions: Option<u32>,
    /// The file as it was read, if no later write can leave the same stamp.
    stamp: Option<Stamp>,
}

#[derive(Clone, Debug, Default)]
pub enum Content {
    #[default]
    Missing,
    Blob(Entry),
    Filtered(Entry),
    Private(PrivateFile, String),
    LeftOut(String),
}

impl Item {
    /// The entry in the tree of working files. What git must not or cannot hold stays as it is staged.
    pub fn working(&self) -> Option<Entry> {
        match self.content {
            Content::Missing => None,
            Content::Blob(entry) | Content::Filtered(entry) => Some(entry),
            Content::Private(..) | Content::LeftOut(_) => self.staged,
        }
    }
}

pub struct Capture<'a> {
    pub worktree: &'a Worktree,
    pub database: &'a Database,
    pub batch: &'a Batch<'a>,
    pub store: &'a PrivateStore,
    pub secret_files: &'a SecretFiles,
    pub max_file_bytes: u64,
    pub head_tree: ObjectId,
    /// The items of the scan before, whose content need not be read again.
    pub known: &'a BTreeMap<RepoPath, Item>,
}

/// A file that has to be read.
struct Job<'a> {
    path: &'a RepoPath,
    item: &'a mut Item,
    file: Metadata,
    mode: u32,
    /// Why it must not go into git, if so.
    private: Option<String>,
}

impl Capture<'_> {
    pub fn run(&self, findings: BTreeMap<RepoPath, Finding>) -> Result<BTreeMap<RepoPath, Item>> {
        let present: Vec<&RepoPath> = findings
            .iter()
            .filter(|(_, it)| it.working != Working::Missing)
            .map(|(path, _)| path)
            .collect();
        let filters = self.worktree.filters(self.database, self.head_tree, &present)?;
        let mut items = vec![Item::default(); findings.len()];
        let mut jobs = Vec::new();
        for ((path, finding), item) in findings.iter().zip(&mut items) {
            // git reports a deleted file that was added with `-N` as an empty file of HEAD.
            let is_phantom = finding.working == Working::Missing
                && finding.in_head.is_some_and(|entry| self.database.is_empty_blob(entry.id))
                && tree::find_file(self.database, self.head_tree, path).is_none();
            if is_phantom {
                continue;
            }
            jobs.extend(self.plan(path, finding, filters.contains_key(path), item)?);
        }
        let mut by_filter: BTreeMap<Option<&String>, Vec<Job>> = BTreeMap::new();
        for job in self.within_disk_space(jobs) {
            let filter =
                filters.get(job.path).filter(|_| job.private.is_none() && !job.file.is_symlink());
            by_filter.entry(filter).or_default().push(job);
        }
        let mut raw = by_filter.remove(&None).unwrap_or_default();
        for (filter, jobs) in by_filter {
            raw.extend(self.filter(filter.expect("the others were taken out"), jobs));
        }
        let (worktree, batch, store, limit) =
            (self.worktree, self.batch, self.store, self.max_file_bytes);
        let threads = parallel::cores().min(raw.len() / 16 + 1).min(4);
        parallel::map(threads, raw, |job| job.read(worktree, batch, store, limit))
            .into_iter()
            .collect::<Result<()>>()?;
        Ok(findings.into_keys().zip(items).collect())
    }

    /// Fills in all that is known without reading the file.
    fn plan<'j>(
        &self,
        path: &'j RepoPath,
        finding: &Finding,
        has_filter: bool,
        item: &'j mut Item,
    ) -> Result<Option<Job<'j>>> {
        let is_secret = finding.in_head.is_none() && self.secret_files.matches(git::os_path(path));
        (item.staged, item.stages) = (finding.in_index, finding.stages.map(Box::new));
        item.is_intent_to_add = finding.is_intent_to_add;
        if let Some(staged) =
            item.staged.take_if(|staged| is_secret && matches!(staged.mode, FILE | EXECUTABLE))
        {
            let digest = self.store.put(&self.database.blob(staged.id)?)?;
            item.staged_private =
                Some(PrivateFile { path: path.clone(), digest, permissions: staged.mode & 0o777 });
        }
        let as_staged =
            |entry| if has_filter { Content::Filtered(entry) } else { Content::Blob(entry) };
        let file = files::if_present(self.worktree.file(path).symlink_metadata());
        let git_mode = if let Working::Changed(mode) = finding.working {
            mode
        } else {
            finding.in_index.map(|entry| entry.mode)
        };
        item.content = match (finding.working, file) {
            (Working::Missing, _) => Content::Missing,
            (Working::NestedRepository, _) => Content::LeftOut("a nested repository".to_owned()),
            (Working::Changed(Some(SUBMODULE)), _) => {
                Content::LeftOut("work inside a submodule".to_owned())
            }
            (_, Err(error)) => Content::LeftOut(format!("unreadable: {error}")),
            // Outside a sparse checkout, or a submodule.
            (Working::SameAsIndex, Ok(file)) if file.as_ref().is_none_or(Metadata::is_dir) => {
                item.staged.map_or(Content::Missing, as_staged)
            }
            (_, Ok(None)) => Content::Missing,
            (_, Ok(Some(file))) if file.is_dir() => Content::Missing,
            (working, Ok(Some(file))) => {
                item.permissions = Some(file.mode() & 0o777)
                    .filter(|bits| file.is_file() && ![0o644, 0o664, 0o755, 0o775].contains(bits));
                // Converted line endings change the size, and then the raw bytes are wanted.
                let is_staged = |staged: &Entry| {
                    working == Working::SameAsIndex
                        && (has_filter || self.database.size(staged.id) == Some(file.len()))
                };
                let private =
                    (is_secret && file.is_file()).then(|| "named like a secret".to_owned());
                let mode = mode_of(&file, git_mode);
                let known =
                    self.known.get(path).filter(|known| known.stamp == Some(Stamp::of(&file)));
                let known = known.filter(|known| match &known.content {
                    Content::Blob(entry) => {
                        !has_filter
                            && private.is_none()
                            && entry.mode == mode
                            && self.database.has(entry.id)
                    }
                    Content::Filtered(entry) => {
                        has_filter
                            && private.is_none()
                            && entry.mode == mode
                            && self.database.has(entry.id)
                    }
                    _ => false,
                });
                if let Some(staged) = item.staged.filter(is_staged) {
                    as_staged(staged)
                } else if let Some(known) = known {
                    item.stamp = known.stamp;
                    known.content.clone()
                } else if !file.is_file() && !file.is_symlink() {
                    Content::LeftOut("not a regular file".to_owned())
                } else if file.len() > self.max_file_bytes {
                    Content::LeftOut(format!(
                        "larger than the limit of {}",
                        HumanBytes(self.max_file_bytes)
                    ))
                } else {
                    item.stamp = Some(Stamp::of(&file)).filter(Stamp::is_settled);
                    return Ok(Some(Job { path, item, file, mode, private }));
                }
            }
        };
        Ok(None)
    }

    /// Leaves out the largest files, rather than fill the disk that the agent works on.
    fn within_disk_space<'j>(&self, mut jobs: Vec<Job<'j>>) -> Vec<Job<'j>> {
        if jobs.iter().all(|job| job.file.len() <= SMALL_FILE) {
            return jobs;
        }
        let disk = host::disk_space(&self.worktree.repository.common_dir);
        let room = disk.free.saturating_sub((disk.total / 20).min(1 << 30));
        let mut total = 0;
        jobs.sort_by_key(|job| job.file.len());
        jobs.retain_mut(|job| {
            total += job.file.len();
            let reason = match total {
                _ if job.file.len() <= SMALL_FILE => return true,
                total if total > room => "the disk is nearly full".to_owned(),
                total if total > MOST_BYTES_AT_ONCE => format!(
                    "past the limit of {} in one checkpoint",
                    HumanBytes(MOST_BYTES_AT_ONCE)
                ),
                _ => return true,
            };
            (job.item.content, job.item.stamp) = (Content::LeftOut(reason), None);
            false
        });
        jobs
    }

    /// Returns the files that the filter could not take, bound for the private records.
    fn filter<'j>(&self, filter: &str, mut jobs: Vec<Job<'j>>) -> Vec<Job<'j>> {
        let paths: Vec<&RepoPath> = jobs.iter().map(|job| job.path).collect();
        let Ok(blobs) = self.worktree.store_filtered(filter, &paths) else {
            jobs.iter_mut()
                .for_each(|job| job.private = Some(format!("the filter {filter} failed")));
            return jobs;
        };
        for (job, id) in jobs.into_iter().zip(blobs) {
            job.item.content = Content::Filtered(Entry { mode: job.mode, id });
        }
        Vec::new()
    }
}

/// git's own idea of the mode comes first, since it knows `core.fileMode` and `core.symlinks`.
fn mode_of(file: &Metadata, git_mode: Option<u32>) -> u32 {
    match git_mode {
        _ if file.is_symlink() => SYMLINK,
        Some(mode) => mode,
        None if file.mode() & 0o100 != 0 => EXECUTABLE,
        None => FILE,
    }
}

impl Job<'_> {
    fn read(
        self,
        worktree: &Worktree,
        batch: &Batch,
        store: &PrivateStore,
        limit: u64,
    ) -> Result<()> {
        let place = worktree.file(self.path);
        let read = || -> io::Result<Vec<u8>> {
            if self.file.is_symlink() {
                return Ok(git::repo_path(&fs::read_link(&place)?).into());
            }
            let mut bytes = Vec::with_capacity(self.file.len() as usize + 1);
            files::open_without_waiting(&place)?.take(limit + 1).read_to_end(&mut bytes)?;
            if bytes.len() as u64 > limit {
                Err(io::ErrorKind::FileTooLarge.into())
            } else {
                Ok(bytes)
            }
        };
        // Most programs empty a file in order to write it, and that moment is not worth saving.
        let is_being_written =
            || place.symlink_metadata().is_ok_and(|now| !Stamp::of(&now).is_settled());
        let mut bytes = read();
        if bytes.as_ref().is_ok_and(Vec::is_empty) && is_being_written() {
            std::thread::sleep(std::time::Duration::from_millis(25));
            bytes = read();
        }
        self.item.content = match (files::if_present(bytes), self.private) {
            (Ok(None), _) => Content::Missing,
            (Err(error), _) => Content::LeftOut(format!("unreadable: {error}")),
            (Ok(Some(bytes)), None) => {
                Content::Blob(Entry { mode: self.mode, id: batch.blob(&bytes)? })
            }
            (Ok(Some(bytes)), Some(reason)) => {
                let file = PrivateFile {
                    path: self.path.clone(),
                    digest: store.put(&bytes)?,
                    permissions: self.file.mode() & 0o777,
                };
                Content::Private(file, reason)
            }
        };
        Ok(())
    }
}
