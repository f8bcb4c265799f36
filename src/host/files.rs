//! Writing files so that they survive a power cut.

use std::collections::BTreeSet;
use std::fs::{self, DirBuilder, File, Metadata};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use jiff::{SignedDuration, Timestamp};

use super::{os, parallel};
use crate::error::{Context, Result};
use crate::fault;

/// Past this many files, one flush of their whole file system is cheaper than one flush each.
const MOST_SINGLE_FLUSHES: usize = 1000;
const MOST_OPEN_AT_ONCE: usize = 128;

/// Turns "there is no such file" into `None`.
pub fn if_present<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
            Ok(None)
        }
        other => other.map(Some),
    }
}

/// Unlike `Path::exists`, counts a dangling symlink.
pub fn is_present(path: &Path) -> bool {
    path.symlink_metadata().is_ok()
}

pub fn create_private_directory(path: &Path) -> Result<()> {
    let created = DirBuilder::new().recursive(true).mode(0o700).create(path);
    created.context(|| format!("cannot create {}", path.display()))
}

/// The entries of a directory; none if it cannot be read.
pub fn entries(directory: &Path) -> impl Iterator<Item = fs::DirEntry> + use<> {
    fs::read_dir(directory).into_iter().flatten().flatten()
}

/// Everything but directories at or below `path`, without following symlinks.
pub fn walk(path: &Path) -> impl Iterator<Item = walkdir::DirEntry> + use<> {
    walkdir::WalkDir::new(path).into_iter().flatten().filter(|entry| !entry.file_type().is_dir())
}

pub fn disk_use(path: &Path) -> u64 {
    walk(path)
        .filter_map(|entry| entry.path().symlink_metadata().ok())
        .map(|file| file.blocks() * 512)
        .sum()
}

/// Removes a file or a whole directory, if there is one.
pub fn remove(path: &Path) -> io::Result<()> {
    match if_present(path.symlink_metadata())? {
        Some(found) if found.is_dir() => fs::remove_dir_all(path).or_else(|_| {
            // Go's module cache, for one, is made of read-only directories.
            for directory in walkdir::WalkDir::new(path)
                .into_iter()
                .flatten()
                .filter(|entry| entry.file_type().is_dir())
            {
                let _ = fs::set_permissions(
                    directory.path(),
                    std::os::unix::fs::PermissionsExt::from_mode(0o700),
                );
            }
            fs::remove_dir_all(path)
        }),
        Some(_) => if_present(fs::remove_file(path)).map(drop),
        None => Ok(()),
    }
}

/// Replaces a private file whole. Readers never see a part, but a power cut may empty it.
pub fn replace(path: &Path, bytes: &[u8]) -> Result<()> {
    replace_with(path, |file| file.write_all(bytes))
}

/// Replaces a private file whole, and has it on disk before returning.
pub fn replace_durably(path: &Path, bytes: &[u8]) -> Result<()> {
    replace_with(path, |file| file.write_all(bytes).and_then(|()| flush_open(file)))?;
    flush(path.parent().map(Path::to_owned))
}

pub fn replace_with(path: &Path, fill: impl FnOnce(&mut File) -> io::Result<()>) -> Result<()> {
    let write = || -> io::Result<()> {
        let directory = path.parent().ok_or(ErrorKind::InvalidInput)?;
        let mut temporary = tempfile::NamedTempFile::new_in(directory)?;
        fill(temporary.as_file_mut())?;
        temporary.persist(path).map(drop).map_err(|failure| failure.error)
    };
    write().context(|| format!("cannot write {}", path.display()))
}

fn flushing_is_off() -> bool {
    fault::setting("NO_FLUSH").is_some()
}

pub fn flush_open(file: &File) -> io::Result<()> {
    if flushing_is_off() { Ok(()) } else { file.sync_data() }
}

/// Has these files and directories on disk. Those that are gone, and symlinks, are passed over.
pub fn flush(paths: impl IntoIterator<Item = PathBuf>) -> Result<()> {
    let paths: Vec<PathBuf> = paths.into_iter().collect::<BTreeSet<_>>().into_iter().collect();
    if flushing_is_off() {
        return Ok(());
    }
    if paths.len() > MOST_SINGLE_FLUSHES {
        return flush_file_systems(
            paths.iter().filter_map(|path| path.parent()).collect::<BTreeSet<_>>(),
        );
    }
    for batch in paths.chunks(MOST_OPEN_AT_ONCE) {
        let files: Vec<File> = batch.iter().filter_map(|path| open_to_flush(path)).collect();
        files.iter().for_each(os::start_flush);
        let results = parallel::map(files.len().div_ceil(4).min(8), &files, rustix::fs::fsync);
        let flushed = results.into_iter().try_for_each(|result| result.map_err(io::Error::from));
        flushed
            .and_then(|()| files.first().map_or(Ok(()), os::finish_flushes))
            .context(|| "cannot flush to disk")?;
    }
    Ok(())
}

fn open_to_flush(path: &Path) -> Option<File> {
    let file = open_without_waiting(path).ok()?;
    file.metadata().is_ok_and(|found| found.is_file() || found.is_dir()).then_some(file)
}

/// Opens a file that another process may swap for a symlink or a pipe at any moment.
pub fn open_without_waiting(path: &Path) -> io::Result<File> {
    File::options().read(true).custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK).open(path)
}

/// `path` and the directories between it and `root`, which must all be flushed for it to be found.
pub fn with_parents<'a>(root: &'a Path, path: &'a Path) -> impl Iterator<Item = PathBuf> + 'a {
    path.ancestors().take_while(move |path| path.starts_with(root)).map(Path::to_owned)
}

/// Flushes, once each, the whole file systems that hold these directories.
pub fn flush_file_systems<'a>(directories: impl IntoIterator<Item = &'a Path>) -> Result<()> {
    let mut disks = BTreeSet::new();
    let is_on_another_disk = |path: &&Path| {
        !flushing_is_off() && path.metadata().is_ok_and(|found| disks.insert(found.dev()))
    };
    directories.into_iter().filter(is_on_another_disk).try_for_each(|path| {
        let flushed = File::open(path).and_then(|file| os::flush_file_system(&file));
        flushed.context(|| format!("cannot flush the disk that holds {}", path.display()))
    })
}

/// When the file or its metadata last changed. Unlike the modification time, it cannot be set.
pub fn changed_at(file: &Metadata) -> Timestamp {
    Timestamp::new(file.ctime(), file.ctime_nsec() as i32).unwrap_or(Timestamp::MAX)
}

/// File times advance in steps: a tick, or two seconds on the oldest file systems.
fn step_after(time: Timestamp) -> SignedDuration {
    SignedDuration::from_millis(if time.subsec_nanosecond() == 0 { 2000 } else { 12 })
}

pub fn may_have_changed_since(file: &Metadata, time: Timestamp) -> bool {
    time.duration_since(changed_at(file)) <= step_after(changed_at(file))
}

/// Differs whenever a file has changed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Stamp {
    inode: u64,
    size: u64,
    changed_at: Timestamp,
}

impl Stamp {
    pub fn of(file: &Metadata) -> Self {
        Self { inode: file.ino(), size: file.len(), changed_at: changed_at(file) }
    }

    pub fn at(path: &Path) -> Option<Self> {
        path.metadata().ok().as_ref().map(Self::of)
    }

    /// Whether a later write is sure to change the stamp.
    pub fn is_settled(&self) -> bool {
        Timestamp::now().duration_since(self.changed_at) > step_after(self.changed_at)
    }
}

pub fn umask() -> u32 {
    static MASK: std::sync::LazyLock<u32> = std::sync::LazyLock::new(|| {
        let mask = rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o077));
        rustix::process::umask(mask);
        mask.bits() as _
    });
    *MASK
}

pub fn set_umask(mask: u32) {
    rustix::process::umask(rustix::fs::Mode::from_raw_mode(mask as _));
}
