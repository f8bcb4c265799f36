//! Loose objects: writing them durably, and finding those that a power cut tore.
//!
//! git and libgit2 both give an object its name before its bytes are on disk, and both then take
//! the empty file for the object. A [`Batch`] flushes first and checks what it reuses.

use std::collections::HashMap;
use std::fs::{self, File, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use flate2::Compression;
use flate2::read::ZlibDecoder;
use flate2::write::ZlibEncoder;
use git2::{ObjectFormat, ObjectType, OdbLookupFlags, Oid};
use jiff::Timestamp;
use tempfile::TempPath;

use super::{Database, ObjectId, Repository};
use crate::error::{Context, Result};
use crate::fault;
use crate::host::files;

/// Objects that become visible together, once they are on disk.
pub struct Batch<'a> {
    repository: &'a Repository,
    odb: git2::Odb<'a>,
    format: ObjectFormat,
    /// The mode of `objects/`, which shows what `core.sharedRepository` asks for.
    directory_mode: u32,
    written: Mutex<HashMap<ObjectId, TempPath>>,
    reused: Mutex<Vec<PathBuf>>,
    compressors: Mutex<Vec<ZlibEncoder<Vec<u8>>>>,
}

impl<'a> Batch<'a> {
    pub fn new(database: &'a Database) -> Result<Self> {
        Ok(Self {
            repository: &database.repository,
            odb: database.raw.odb()?,
            format: database.raw.object_format(),
            directory_mode: database.repository.common_dir.join("objects").metadata()?.mode()
                & 0o7777,
            written: Mutex::default(),
            reused: Mutex::default(),
            compressors: Mutex::default(),
        })
    }

    pub fn blob(&self, bytes: &[u8]) -> Result<ObjectId> {
        self.add(ObjectType::Blob, bytes)
    }

    /// A commit with fleet's own identity: no hooks, no signing, no need for `user.name`.
    pub fn commit(
        &self,
        tree: ObjectId,
        parents: &[ObjectId],
        time: Timestamp,
        message: &str,
    ) -> Result<ObjectId> {
        let parents: String = parents.iter().map(|parent| format!("parent {parent}\n")).collect();
        let identity = format!("fleet <fleet@localhost> {} +0000", time.as_second());
        let text =
            format!("tree {tree}\n{parents}author {identity}\ncommitter {identity}\n\n{message}\n");
        self.add(ObjectType::Commit, text.as_bytes())
    }

    pub(super) fn add(&self, kind: ObjectType, bytes: &[u8]) -> Result<ObjectId> {
        let id = ObjectId(Oid::hash_object_ext(kind, bytes, self.format)?);
        let path = path_of(self.repository, id);
        let header = format!("{} {}\0", kind.str(), bytes.len());
        let is_stored = match inflate(&path) {
            Ok(stored) if stored.strip_prefix(header.as_bytes()) == Some(bytes) => {
                // A fresh time keeps a running `git gc` from pruning it as long unreachable.
                let _ = File::open(&path)
                    .and_then(|file| file.set_modified(std::time::SystemTime::now()));
                self.reused.lock().expect("no panic under the lock").push(path.clone());
                true
            }
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                self.odb.exists_ext(id.0, OdbLookupFlags::NO_REFRESH)
            }
            _ => false,
        };
        if !is_stored && !self.written.lock().expect("no panic under the lock").contains_key(&id) {
            let temporary =
                self.write(&path, &header, bytes).context(|| "cannot write a git object")?;
            self.written.lock().expect("no panic under the lock").insert(id, temporary);
        }
        Ok(id)
    }

    fn write(&self, path: &Path, header: &str, bytes: &[u8]) -> io::Result<TempPath> {
        let directory = path.parent().expect("an object is in a directory");
        // `git gc` clears away files with this prefix, should fleet be killed.
        let create = || tempfile::Builder::new().prefix("tmp_obj_").tempfile_in(directory);
        let file = create().or_else(|_| {
            fs::create_dir_all(directory)?;
            let _ = fs::set_permissions(directory, Permissions::from_mode(self.directory_mode));
            create()
        })?;
        let (mut file, temporary) = file.into_parts();
        file.set_permissions(Permissions::from_mode(self.directory_mode & 0o444))?;
        // Setting a compressor up costs more than compressing a small object.
        let spare = self.compressors.lock().expect("no panic under the lock").pop();
        let mut encoder =
            spare.unwrap_or_else(|| ZlibEncoder::new(Vec::new(), Compression::fast()));
        encoder.write_all(header.as_bytes())?;
        encoder.write_all(bytes)?;
        file.write_all(&encoder.reset(Vec::new())?)?;
        self.compressors.lock().expect("no panic under the lock").push(encoder);
        Ok(temporary)
    }

    /// Flushes the objects along with `also`, and names them. Returns the directories to flush next.
    pub fn publish(self, also: Vec<PathBuf>) -> Result<Vec<PathBuf>> {
        let written = self.written.into_inner().expect("no panic under the lock");
        let mut paths = self.reused.into_inner().expect("no panic under the lock");
        files::flush(
            written.values().map(|file| file.to_path_buf()).chain(paths.clone()).chain(also),
        )?;
        for (id, temporary) in written {
            let path = path_of(self.repository, id);
            temporary
                .persist(&path)
                .map_err(|failure| failure.error)
                .context(|| "cannot write a git object")?;
            paths.push(path);
        }
        fault::step();
        let directories = paths.iter().filter_map(|path| path.parent().map(Path::to_owned));
        Ok(directories.chain([self.repository.common_dir.join("objects")]).collect())
    }
}

pub fn path_of(repository: &Repository, id: ObjectId) -> PathBuf {
    let hex = id.to_string();
    repository.common_dir.join("objects").join(&hex[..2]).join(&hex[2..])
}

fn inflate(path: &Path) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    ZlibDecoder::new(File::open(path)?).read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// Whether the loose copy of an object matches its hash; `None` if there is none to judge.
pub fn verify(repository: &Repository, id: ObjectId) -> Option<bool> {
    let reader = ZlibDecoder::new(File::open(path_of(repository, id)).ok()?);
    Some(digest(id.0.object_format(), reader).is_ok_and(|found| found == id.0.as_bytes()))
}

pub(super) fn digest(format: ObjectFormat, reader: impl Read) -> io::Result<Vec<u8>> {
    fn with<D: sha2::Digest>(mut reader: impl Read) -> io::Result<Vec<u8>> {
        let (mut hasher, mut buffer) = (D::new(), [0; 1 << 14]);
        loop {
            match reader.read(&mut buffer)? {
                0 => return Ok(hasher.finalize().to_vec()),
                length => hasher.update(&buffer[..length]),
            }
        }
    }
    if format == ObjectFormat::Sha1 {
        with::<sha1::Sha1>(reader)
    } else {
        with::<sha2::Sha256>(reader)
    }
}

/// The loose objects in the directories that `wanted` picks.
fn list(
    repository: &Repository,
    wanted: impl Fn(&fs::DirEntry) -> bool,
) -> impl Iterator<Item = (ObjectId, fs::Metadata)> {
    let directories = files::entries(&repository.common_dir.join("objects"));
    directories
        .filter(move |directory| directory.file_name().len() == 2 && wanted(directory))
        .flat_map(|directory| {
            let prefix = directory.file_name();
            files::entries(&directory.path()).filter_map(move |file| {
                let hex = [prefix.as_encoded_bytes(), file.file_name().as_encoded_bytes()].concat();
                Some((ObjectId::from_hex(&hex).ok()?, file.metadata().ok()?))
            })
        })
}

/// The files and directories that hold whatever anyone has added to the object store since `time`.
pub fn added_since(repository: &Repository, time: Timestamp) -> Vec<PathBuf> {
    let is_new = |entry: &fs::DirEntry| {
        entry.metadata().is_ok_and(|found| files::may_have_changed_since(&found, time))
    };
    let objects = repository.common_dir.join("objects");
    let loose =
        list(repository, is_new).filter(|(_, file)| files::may_have_changed_since(file, time));
    let packs = files::entries(&objects.join("pack")).filter(is_new).map(|pack| pack.path());
    let added: Vec<PathBuf> = loose.map(|(id, _)| path_of(repository, id)).chain(packs).collect();
    added.iter().flat_map(|path| files::with_parents(&objects, path)).collect()
}

/// The loose objects that fail their hash, among empty ones and those changed since `time`.
pub fn damaged_since(repository: &Repository, time: Timestamp) -> Vec<ObjectId> {
    let suspects = list(repository, |_| true)
        .filter(|(_, file)| file.len() == 0 || files::changed_at(file) >= time);
    suspects.map(|(id, _)| id).filter(|id| verify(repository, *id) == Some(false)).collect()
}
