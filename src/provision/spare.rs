//! A checkout made ahead of time, for repositories where making one is slow.
//!
//! It lies beside the repository's worktrees and git does not know of it. Its `ready` file is
//! written last, after a flush, and removed first, under a lock: so it is used whole and once.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use crate::config::Config;
use crate::error::Result;
use crate::fault;
use crate::git::{self, ObjectId, Repository, Worktree, tree};
use crate::harness::render::sha256;
use crate::host::lock::{self, Lock};
use crate::host::{self, files, terminal};
use crate::session::environment::MARKER_VARIABLE;

pub const BUILD_COMMAND: &str = "__spare";
const SLOW_CHECKOUT: Duration = Duration::from_secs(1);
const LIFETIME: SignedDuration = SignedDuration::from_hours(7 * 24);

#[derive(Serialize, Deserialize)]
struct Ready {
    commit: ObjectId,
    /// A digest of the settings that shaped its bytes.
    settings: String,
    made: Timestamp,
}

pub struct Spare {
    pub directory: PathBuf,
}

#[derive(Clone, Copy, PartialEq, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum Condition {
    Building,
    Ready,
    Expired,
    Unfinished,
}

impl Spare {
    fn beside(worktree: &Path) -> Self {
        Self { directory: worktree.with_file_name(".spare") }
    }

    pub fn all(config: &Config) -> Vec<Self> {
        let each = files::entries(&config.worktree_root())
            .map(|repository| Self { directory: repository.path().join(".spare") });
        each.filter(|spare| spare.directory.exists()).collect()
    }

    fn lock_file(&self) -> PathBuf {
        self.directory.with_extension("lock")
    }

    fn ready(&self) -> Option<Ready> {
        serde_json::from_slice(&fs::read(self.directory.join("ready")).ok()?).ok()
    }

    pub fn condition(&self) -> Condition {
        match self.ready() {
            Some(ready) if Timestamp::now().duration_since(ready.made) > LIFETIME => {
                Condition::Expired
            }
            Some(_) => Condition::Ready,
            None if lock::is_held(&self.lock_file()).unwrap_or(true) => Condition::Building,
            None => Condition::Unfinished,
        }
    }

    pub fn is_stale(&self) -> bool {
        matches!(self.condition(), Condition::Expired | Condition::Unfinished)
    }

    /// Does nothing to one that is being built or claimed.
    pub fn delete(&self) -> Result<()> {
        Lock::if_free(&self.lock_file())?.map_or(Ok(()), |_lock| self.clear())
    }

    fn clear(&self) -> Result<()> {
        files::remove(&self.directory.join("ready"))?;
        Ok(files::remove(&self.directory)?)
    }
}

/// Fills a newly registered worktree from the spare. Returns `false` if there is none that fits.
pub fn claim(
    config: &Config,
    worktree: &Worktree,
    commit: ObjectId,
    marker: (&str, &str),
) -> Result<bool> {
    let spare = Spare::beside(&worktree.path);
    if config.spare() == Some(false) || spare.condition() != Condition::Ready {
        return Ok(false);
    }
    let Some((_lock, ready)) =
        Lock::if_free(&spare.lock_file())?.and_then(|lock| Some((lock, spare.ready()?)))
    else {
        return Ok(false);
    };
    let Some(settings) = worktree.checkout_settings()? else { return Ok(false) };
    fs::remove_file(spare.directory.join("ready"))?;
    fault::step();
    // git rewrites no file just because its attributes changed.
    let database = worktree.repository.open()?;
    let differences = || {
        tree::compare(&database, Some(database.tree_of(ready.commit)?), database.tree_of(commit)?)
    };
    let has_same_attributes = differences()
        .is_ok_and(|all| all.iter().all(|it| git::file_name(&it.path) != b".gitattributes"));
    if sha256(settings) != ready.settings || !has_same_attributes {
        return Ok(false);
    }
    let (files, index) = (spare.directory.join("files"), spare.directory.join("index"));
    fs::rename(worktree.path.join(".git"), files.join(".git"))?;
    fs::rename(&files, &worktree.path)?;
    fault::step();
    let own_index = worktree.git_dir.join("index");
    fs::rename(&index, &own_index).or_else(|_| fs::copy(&index, &own_index).map(drop))?;
    spare.clear()?;
    // git rewrites what differs from `commit`, or from how the builder left it.
    worktree.check_out(marker).map(|()| true)
}

/// Starts the builder in the background, if there is anything for it to build or to clear away.
pub fn order_next(
    config: &Config,
    worktree: &Worktree,
    commit: ObjectId,
    had_spare: bool,
    checkout_took: Duration,
) {
    let is_wanted = config.spare().unwrap_or(had_spare || checkout_took >= SLOW_CHECKOUT);
    if !is_wanted && !Spare::all(config).iter().any(Spare::is_stale) {
        return;
    }
    let Ok(mut builder) = std::env::current_exe().map(Command::new) else { return };
    builder.arg(BUILD_COMMAND).current_dir("/").env_remove(MARKER_VARIABLE);
    if is_wanted {
        builder.args([&worktree.repository.common_dir, &worktree.path]).arg(commit.to_string());
    }
    let _ = terminal::start_detached(&mut builder);
}

/// The builder: clears away stale spares, then makes one like the worktree `model`.
pub fn build(config: &Config, order: Option<(Repository, PathBuf, ObjectId)>) -> Result<()> {
    host::lower_priority();
    Spare::all(config).iter().filter(|spare| spare.is_stale()).try_for_each(Spare::delete)?;
    let Some((repository, model, commit)) = order else { return Ok(()) };
    let spare = Spare::beside(&model);
    let Some(_lock) = Lock::if_free(&spare.lock_file())?.filter(|_| spare.ready().is_none()) else {
        return Ok(());
    };
    let Some(settings) = repository.checkout_settings()? else { return Ok(()) };
    let disk = host::disk_space(&model);
    if disk.free < 3 * files::disk_use(&model) + (disk.total / 10).min(10 << 30) {
        return Ok(());
    }
    spare.clear()?;
    let make = || -> Result<()> {
        let files = spare.directory.join("files");
        fs::create_dir_all(&files)?;
        repository.check_out_unregistered(commit, &files, &spare.directory.join("index"))?;
        files::flush_file_systems([files.as_path()])?;
        let ready = Ready { commit, settings: sha256(settings), made: Timestamp::now() };
        files::replace_durably(&spare.directory.join("ready"), &serde_json::to_vec(&ready)?)
    };
    make().inspect_err(|_| drop(spare.clear()))
}
