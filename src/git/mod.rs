//! The one door to git. git2 reads objects and writes refs; the `git` program does the rest.

mod command;
mod database;
mod filters;
mod hidden;
mod id;
mod index;
pub mod loose;
pub mod metadata;
mod repository;
pub mod status;
pub mod tree;
mod worktree;

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use bstr::BString;
pub use command::{LOCATING_VARIABLES, locate, version};
pub use database::Database;
pub use id::ObjectId;
pub use index::IndexEntry;
pub use repository::{Checkout, Repository};
pub use worktree::{Head, Link, Worktree};

/// A path inside a worktree, as git spells it: bytes, which need not be UTF-8.
pub type RepoPath = BString;

pub fn os_path(path: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(path))
}

pub fn repo_path(path: &Path) -> RepoPath {
    path.as_os_str().as_bytes().into()
}

/// The directories above `path`, nearest first, without the root.
pub fn parents(path: &[u8]) -> impl Iterator<Item = &[u8]> {
    memchr::memrchr_iter(b'/', path).map(|slash| &path[..slash])
}

pub fn file_name(path: &[u8]) -> &[u8] {
    memchr::memrchr(b'/', path).map_or(path, |slash| &path[slash + 1..])
}

/// Whether `path` is `directory` or lies below it. The empty path is the root.
pub fn is_within(path: &[u8], directory: &[u8]) -> bool {
    directory.is_empty()
        || path
            .strip_prefix(directory)
            .is_some_and(|rest| matches!(rest.first(), None | Some(b'/')))
}

impl From<git2::Error> for crate::error::Error {
    fn from(error: git2::Error) -> Self {
        Self::new(error.message())
    }
}
