//! Repairs to what all worktrees of a repository share: objects, locks, config and packed refs.

use std::path::{Path, PathBuf};

use super::{Extent, Mender};
use crate::error::{Result, error};
use crate::git::{loose, metadata};
use crate::host::{self, files};
use crate::launch::leftovers;

impl Mender<'_> {
    /// git takes an empty file for the object, and so would never write it again.
    pub(super) fn set_aside_damaged_objects(&mut self) -> Result<()> {
        let repository = self.worktree.repository.clone();
        let damaged = self
            .survey
            .damaged_objects(self.session, &repository)
            .into_iter()
            .filter(|id| loose::verify(&repository, *id) == Some(false));
        let paths: Vec<PathBuf> = damaged
            .map(|id| loose::path_of(&repository, id))
            .chain(repository.empty_caches())
            .collect();
        if paths.is_empty() {
            return Ok(());
        }
        self.fix(format_args!("set aside damaged git objects ({})", paths.len()), |it| {
            it.set_aside_all(&paths)
        })
    }

    /// A live `git commit` holds its lock with no open descriptor, so only age and absence prove anything.
    pub(super) fn remove_stale_locks(&mut self, extent: Extent) -> Result<()> {
        let has_rebooted =
            self.manifest.launch.as_ref().is_some_and(|launch| launch.boot != host::boot_id());
        let boot =
            host::first_process_time().filter(|_| has_rebooted).unwrap_or_else(host::boot_time);
        let predates_boot = |lock: &PathBuf| {
            lock.metadata()
                .and_then(|file| file.modified())
                .is_ok_and(|time| jiff::Timestamp::try_from(time).is_ok_and(|time| time < boot))
        };
        let own = if extent > Extent::Repository {
            self.worktree.own_locks(&self.manifest.spec.branch)
        } else {
            Vec::new()
        };
        let is_deserted = !own.is_empty() && self.worktree_is_deserted();
        let shared = if has_rebooted || self.survey.is_thorough {
            self.survey.shared_locks(&self.worktree.repository)
        } else {
            Vec::new()
        };
        let mut stale: Vec<PathBuf> = own
            .into_iter()
            .filter(|lock| is_deserted || predates_boot(lock))
            .chain(shared.into_iter().filter(predates_boot))
            .collect();
        stale.sort();
        stale.dedup();
        for lock in stale {
            let name =
                lock.strip_prefix(&self.worktree.repository.common_dir).unwrap_or(&lock).display();
            self.fix(format!("remove the stale lock {name}"), |it| it.set_aside_all(&[&lock]))?;
        }
        Ok(())
    }

    fn worktree_is_deserted(&self) -> bool {
        let table = leftovers::process_table();
        let leaving = leftovers::find(self.session, &self.manifest, &table);
        let is_there = |directory: &Path| {
            directory.starts_with(&self.worktree.path)
                || directory.starts_with(&self.worktree.git_dir)
        };
        !table.others.iter().any(|process| {
            process.directory.as_deref().is_some_and(is_there)
                && !leaving.contains(&process.identity)
        })
    }

    pub(super) fn restore_config_and_refs(&mut self) -> Result<()> {
        let repository = self.worktree.repository.clone();
        let records = self.session.repository_records(&repository);
        let no_copy = |file: &Path| {
            error!("{} is empty or torn, and fleet has no copy", file.display())
                .hint("Restore it from a backup, or delete it if it held nothing")
        };
        let config = repository.common_dir.join("config");
        if metadata::is_torn(&config) {
            let saved = records.saved_config().ok_or_else(|| no_copy(&config))?;
            self.fix("restore the repository's config from fleet's copy", |it| {
                it.overwrite(&config, &saved)
            })?;
        }
        let packed = repository.common_dir.join("packed-refs");
        // libgit2 and other tools leave an empty list when they delete its last ref.
        let is_lacking = |saved: &Vec<(String, _)>| {
            saved.iter().any(|(name, _)| {
                !name.starts_with("refs/fleet/") && !repository.common_dir.join(name).exists()
            })
        };
        if metadata::is_torn(&packed)
            && let Some(saved) = records.saved_refs().filter(|saved| {
                is_lacking(saved) || packed.metadata().is_ok_and(|file| file.len() > 0)
            })
        {
            self.fix("restore the repository's packed refs from fleet's copy", |it| {
                let database = repository.open()?;
                // A ref's own log may be ahead of the copy, but it is never flushed and may be behind.
                let newest = |(name, saved): (String, _)| {
                    let logged = repository.last_logged(&name).filter(|id| database.is_sound(*id));
                    let id = match Some(saved).filter(|id| database.is_sound(*id)) {
                        Some(saved) => logged
                            .filter(|id| database.merge_base(*id, saved) == Some(saved))
                            .unwrap_or(saved),
                        None => logged?,
                    };
                    Some(format!("{id} {name}\n"))
                };
                let lines: String = saved.into_iter().filter_map(newest).collect();
                it.overwrite(&packed, format!("# pack-refs with: \n{lines}").as_bytes())
            })?;
        }
        Ok(())
    }

    /// In the reftable format, one torn table makes every ref unreadable.
    pub(super) fn restore_reftables(&mut self) -> Result<()> {
        let repository = self.worktree.repository.clone();
        let records = self.session.repository_records(&repository);
        let keep_only = |it: &Self, stack: &Path, whole: &str| {
            it.overwrite(&stack.join("tables.list"), whole.as_bytes())?;
            let is_dropped = |path: &PathBuf| {
                !path.ends_with("tables.list") && !whole.lines().any(|name| path.ends_with(name))
            };
            it.set_aside_all(
                &files::entries(stack)
                    .map(|file| file.path())
                    .filter(is_dropped)
                    .collect::<Vec<_>>(),
            )
        };
        let (shared, own) =
            (repository.common_dir.join("reftable"), self.worktree.git_dir.join("reftable"));
        if let Some(whole) = metadata::whole_tables(&shared) {
            self.fix(
                "restore the repository's refs from its whole tables and fleet's copy",
                |it| {
                    keep_only(it, &shared, &whole)?;
                    let database = repository.open()?;
                    let mut saved = records.saved_refs().unwrap_or_default();
                    let is_newer = |name: &str, id| {
                        database
                            .tip(name)
                            .is_none_or(|now| now != id && database.merge_base(now, id) != Some(id))
                    };
                    saved.retain(|(name, id)| database.is_sound(*id) && is_newer(name, *id));
                    database.restore_refs(&saved, records.saved_head().as_deref())
                },
            )?;
        }
        if let Some(whole) = metadata::whole_tables(&own) {
            self.fix("restore the worktree's HEAD from the last checkpoint", |it| {
                keep_only(it, &own, &whole)?;
                it.worktree.point_head(&it.last_head())
            })?;
        }
        Ok(())
    }

    /// Replaces one of git's files in one step, keeping its mode and a copy of what was there.
    pub(super) fn overwrite(&self, path: &Path, bytes: &[u8]) -> Result<()> {
        let permissions = path.metadata()?.permissions();
        self.session.set_copy_aside(path)?;
        files::replace_durably(path, bytes)?;
        Ok(std::fs::set_permissions(path, permissions)?)
    }
}
