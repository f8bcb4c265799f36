//! Asking git what changed. Nothing here takes a lock or writes the index.

use bstr::ByteSlice;

use super::command::split_nul;
use super::tree::Entry;
use super::{Head, ObjectId, RepoPath, Worktree};
use crate::error::{Result, error};

#[derive(Debug)]
pub enum Change<'a> {
    Tracked(Tracked),
    /// Stages 1 to 3 of a conflict, and the mode of the working file if there is one.
    Unmerged {
        path: &'a [u8],
        stages: [Option<Entry>; 3],
        mode: Option<u32>,
    },
    /// A nested repository has a slash at its end.
    Untracked(&'a [u8]),
    Ignored(&'a [u8]),
}

#[derive(Debug)]
pub struct Tracked {
    pub path: RepoPath,
    pub in_head: Option<Entry>,
    pub in_index: Option<Entry>,
    /// The mode that git would give the working file, if there is one.
    pub mode: Option<u32>,
    pub differs_from_index: bool,
    pub is_intent_to_add: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum IgnoredFiles {
    Hide,
    List,
}

impl Worktree {
    /// Reports each change at or below `paths`, or everywhere if there are none.
    pub fn status(
        &self,
        paths: &[RepoPath],
        ignored: IgnoredFiles,
        mut report: impl FnMut(Change),
    ) -> Result<Head> {
        let status =
            ["status", "--porcelain=v2", "-z", "--branch", "--no-ahead-behind", "--no-renames"];
        let scope = ["--untracked-files=all", "--ignore-submodules=none"];
        let ignored = (ignored == IgnoredFiles::List).then_some("--ignored=matching");
        let (mut commit, mut branch) = (None, None);
        // Threads that `lstat` ahead only pay off on the whole tree.
        let preload = if paths.is_empty() { None } else { Some(["-c", "core.preloadIndex=false"]) };
        self.git()
            .args(preload.into_iter().flatten())
            .args(status)
            .args(scope)
            .args(ignored)
            .paths(paths)
            .records(0, |record| {
                if let Some(id) = record.strip_prefix(b"# branch.oid ") {
                    commit = ObjectId::from_hex(id).ok();
                } else if let Some(name) = record.strip_prefix(b"# branch.head ") {
                    branch = (name != b"(detached)").then(|| name.to_str_lossy().into_owned());
                } else if !record.starts_with(b"#") {
                    report(
                        parse(record)
                            .ok_or_else(|| error!("git status said {:?}", record.as_bstr()))?,
                    );
                }
                Ok(())
            })?;
        Ok(Head { commit, branch })
    }

    /// The paths where the index differs from `commit`, with what the index holds there.
    pub fn staged_since(&self, commit: ObjectId) -> Result<Vec<(RepoPath, Option<Entry>)>> {
        let output = self
            .git()
            .args(["diff-index", "--cached", "-z", "--no-renames", &commit.to_string(), "--"])
            .bytes()?;
        let records: Vec<&[u8]> = split_nul(&output).collect();
        let parse = |pair: &[&[u8]]| {
            let fields: Vec<&[u8]> = pair[0].split_str(" ").collect();
            Some((pair[1].into(), entry(fields.get(1)?, fields.get(3)?)))
        };
        Ok(records.chunks_exact(2).filter_map(parse).collect())
    }

    /// Those of `directories` that an ignore rule matches, whether or not they hold tracked files.
    pub fn ignored_among(&self, directories: &[RepoPath]) -> Result<Vec<RepoPath>> {
        // The `./` keeps a leading colon from being read as pathspec magic.
        let input = directories
            .iter()
            .filter(|path| !path.is_empty())
            .map(|path| [b"./", &path[..]].concat());
        let output = self
            .git()
            .args(["check-ignore", "--no-index", "-z", "--stdin"])
            .input(input)
            .bytes_allowing(1)?;
        Ok(split_nul(&output).filter_map(|path| Some(path.strip_prefix(b"./")?.into())).collect())
    }
}

fn mode(octal: &[u8]) -> Option<u32> {
    u32::from_str_radix(octal.to_str().ok()?, 8).ok().filter(|mode| *mode != 0)
}

fn entry(octal: &[u8], hex: &[u8]) -> Option<Entry> {
    Some(Entry { mode: mode(octal)?, id: ObjectId::from_hex(hex).ok()? })
}

fn parse(record: &[u8]) -> Option<Change<'_>> {
    let (kind, rest) = record.split_once_str(" ")?;
    let fields = |count| rest.splitn_str(count, " ").collect::<Vec<_>>();
    match kind {
        b"?" => Some(Change::Untracked(rest)),
        b"!" => Some(Change::Ignored(rest)),
        b"1" => {
            let [state, _, head_mode, index_mode, file_mode, head_id, index_id, path] =
                fields(8)[..]
            else {
                return None;
            };
            Some(Change::Tracked(Tracked {
                path: path.into(),
                in_head: entry(head_mode, head_id),
                in_index: entry(index_mode, index_id),
                mode: mode(file_mode),
                differs_from_index: state.get(1) != Some(&b'.'),
                is_intent_to_add: state.get(1) == Some(&b'A'),
            }))
        }
        b"u" => {
            let [_, _, mode1, mode2, mode3, file_mode, id1, id2, id3, path] = fields(10)[..] else {
                return None;
            };
            let stages = [entry(mode1, id1), entry(mode2, id2), entry(mode3, id3)];
            Some(Change::Unmerged { path, stages, mode: mode(file_mode) })
        }
        _ => None,
    }
}
