//! What fleet records about a repository, for all of its sessions.

use std::fs;
use std::path::{Path, PathBuf};

use jiff::Timestamp;

use crate::error::Result;
use crate::git::{Database, ObjectId, Repository, metadata};
use crate::harness::render::sha256;
use crate::host::files;
use crate::host::lock::Lock;

pub struct RepositoryRecords {
    /// The repository's name and a digest of its path: readable, and unique on this host.
    pub key: String,
    directory: PathBuf,
}

impl RepositoryRecords {
    pub fn new(state: &Path, repository: &Repository) -> Self {
        let name = super::Name::from_words(&repository.name())
            .map_or("repo".to_owned(), |name| name.to_string());
        let key = format!(
            "{name}-{}",
            &sha256(repository.common_dir.as_os_str().as_encoded_bytes())[..8]
        );
        Self { directory: state.join("repositories").join(&key), key }
    }

    fn file(&self, name: &str) -> Result<PathBuf> {
        files::create_private_directory(&self.directory)?;
        Ok(self.directory.join(name))
    }

    /// Held while choosing a session's name and path, and while repairing what sessions share.
    pub fn lock(&self) -> Result<Lock> {
        Lock::wait(&self.file("repository.lock")?)
    }

    fn read(&self, name: &str) -> Option<String> {
        fs::read_to_string(self.directory.join(name)).ok().filter(|text| !text.is_empty())
    }

    pub fn last_harness(&self) -> Option<String> {
        self.read("harness")
    }

    pub fn set_last_harness(&self, harness: &str) -> Result<()> {
        if self.last_harness().as_deref() == Some(harness) {
            Ok(())
        } else {
            files::replace(&self.file("harness")?, harness.as_bytes())
        }
    }

    /// Every object that anyone wrote before this time is on disk.
    pub fn objects_flushed(&self) -> Option<Timestamp> {
        self.read("objects-flushed")?.parse().ok().filter(|time| *time <= Timestamp::now())
    }

    pub fn set_objects_flushed(&self, time: Timestamp) -> Result<()> {
        files::replace(&self.file("objects-flushed")?, time.to_string().as_bytes())
    }

    /// Copies the config and the list of refs, which git rewrites without flushing.
    pub fn back_up(&self, database: &Database) -> Result<()> {
        let _copying = Lock::wait(&self.file("backup.lock")?)?;
        let common = &database.repository.common_dir;
        let is_torn = |name| metadata::is_torn(&common.join(name));
        if is_torn("config")
            || is_torn("packed-refs")
            || metadata::whole_tables(&common.join("reftable")).is_some()
        {
            return Ok(());
        }
        let refs: String =
            database.refs("refs/*")?.iter().map(|(name, id)| format!("{id} {name}\n")).collect();
        fs::File::open(self.directory.join("backup.lock"))?
            .set_modified(std::time::SystemTime::now())?;
        let head = database.main_head().unwrap_or_default();
        for (name, bytes) in [
            ("config", fs::read(common.join("config"))?),
            ("refs", refs.into_bytes()),
            ("head", head.into_bytes()),
        ] {
            if fs::read(self.directory.join(name)).ok().as_ref() != Some(&bytes) {
                files::replace_durably(&self.file(name)?, &bytes)?;
                files::flush(self.directory.ancestors().skip(1).take(2).map(Path::to_owned))?;
            }
        }
        Ok(())
    }

    pub fn was_backed_up_within(&self, period: std::time::Duration) -> bool {
        let checked =
            self.directory.join("backup.lock").metadata().and_then(|file| file.modified());
        checked.is_ok_and(|time| time.elapsed().is_ok_and(|age| age < period))
    }

    pub fn saved_config(&self) -> Option<Vec<u8>> {
        fs::read(self.directory.join("config")).ok()
    }

    pub fn saved_head(&self) -> Option<String> {
        self.read("head")
    }

    pub fn saved_refs(&self) -> Option<Vec<(String, ObjectId)>> {
        let parse = |line: &str| {
            line.split_once(' ').and_then(|(id, name)| Some((name.to_owned(), id.parse().ok()?)))
        };
        Some(self.read("refs")?.lines().filter_map(parse).collect())
    }
}
