//! `fleet gc`: what fleet holds on disk, and what of it has expired.

use std::path::PathBuf;

use jiff::{SignedDuration, Timestamp};

use super::spare::Spare;
use crate::checkpoint::history;
use crate::error::{Result, error};
use crate::fault;
use crate::host::{files, parallel};
use crate::session::{Claim, Event, Fleet, Manifest, Phase, Session};

/// How long a removal can be undone, and how long what a repair set aside is kept.
pub const RETENTION_DAYS: i64 = 30;

pub struct Holding {
    pub name: String,
    pub description: String,
    pub bytes: u64,
    pub chores: Vec<Chore>,
}

pub enum Chore {
    Purge(Session),
    Thin(Session, usize),
    DeleteSetAside(Vec<PathBuf>),
    DeleteSpare(Spare),
}

impl Chore {
    pub fn describe(&self) -> String {
        match self {
            Self::Purge(_) => "purge for good".to_owned(),
            Self::Thin(_, count) => format!("drop old automatic checkpoints ({count})"),
            Self::DeleteSetAside(paths) => {
                format!("delete what repairs set aside ({})", paths.len())
            }
            Self::DeleteSpare(_) => "delete".to_owned(),
        }
    }

    pub fn carry_out(&self) -> Result<()> {
        match self {
            Self::Purge(session) => purge(&session.claim()?),
            Self::Thin(session, _) => history::thin(session),
            Self::DeleteSetAside(paths) => {
                Ok(paths.iter().try_for_each(|path| files::remove(path))?)
            }
            Self::DeleteSpare(spare) => spare.delete(),
        }
    }
}

fn has_expired(time: Timestamp) -> bool {
    Timestamp::now().duration_since(time) > SignedDuration::from_hours(24 * RETENTION_DAYS)
}

pub fn survey(fleet: &Fleet) -> Result<Vec<Holding>> {
    fleet.sweep_drafts();
    let sessions =
        parallel::map(parallel::cores(), fleet.sessions()?, |session| holding(fleet, session));
    let spares = Spare::all(&fleet.config).into_iter().map(|spare| Holding {
        name: spare
            .directory
            .parent()
            .and_then(|repository| repository.file_name())
            .unwrap_or_default()
            .to_string_lossy()
            .into_owned(),
        description: format!("spare checkout, {}", spare.condition()),
        bytes: files::disk_use(&spare.directory),
        chores: (spare.is_stale() || fleet.config.spare() == Some(false))
            .then_some(Chore::DeleteSpare(spare))
            .into_iter()
            .collect(),
    });
    Ok(sessions.into_iter().chain(spares).collect())
}

fn holding(fleet: &Fleet, session: Session) -> Holding {
    let status = session.status(fleet);
    let mut holding = Holding {
        name: session.name().to_string(),
        description: status.state.to_string(),
        bytes: files::disk_use(&session.directory),
        chores: Vec::new(),
    };
    let Ok(manifest) = status.manifest else { return holding };
    if let Phase::Removed { at, .. } = manifest.phase {
        holding.description =
            format!("removed on {}", at.to_zoned_datetime(jiff::tz::TimeZone::system()).date());
        holding.name = session.id.to_string();
        if has_expired(at) {
            return Holding { chores: vec![Chore::Purge(session)], ..holding };
        }
    } else {
        holding.bytes += files::disk_use(&manifest.spec.worktree);
    }
    let checkpoints = session.checkpoints().unwrap_or_default();
    let dropped = checkpoints.len() - history::survivors(&checkpoints, Timestamp::now()).len();
    let is_old = |entry: &std::fs::DirEntry| {
        entry.metadata().is_ok_and(|found| has_expired(files::changed_at(&found)))
    };
    let old: Vec<PathBuf> = files::entries(&session.set_aside_directory())
        .filter(is_old)
        .map(|entry| entry.path())
        .collect();
    holding.chores.extend((!old.is_empty()).then_some(Chore::DeleteSetAside(old)));
    holding.chores.extend(
        (dropped > 0 && manifest.spec.repository.exists()).then_some(Chore::Thin(session, dropped)),
    );
    holding
}

/// Where a name has been used again, it means the removed session.
pub fn to_purge(fleet: &Fleet, name: &str) -> Result<Holding> {
    let found = fleet.find(name)?;
    let namesakes = found
        .manifest()
        .and_then(|manifest| fleet.namesakes(&manifest.spec.repository, found.name()))
        .unwrap_or_default();
    let removed: Vec<Session> = namesakes
        .into_iter()
        .filter(|(_, manifest)| manifest.is_removed())
        .map(|(session, _)| session)
        .collect();
    let session = match &removed[..] {
        _ if name == found.id.to_string() => found,
        [] => found,
        [only] => only.clone(),
        several => {
            let ids: Vec<String> = several.iter().map(|session| session.id.to_string()).collect();
            return Err(error!("{} removed sessions are called {name}", ids.len())
                .hint(format_args!("Name one of {}", ids.join(", "))));
        }
    };
    check_purgeable(&session)?;
    Ok(Holding { chores: vec![Chore::Purge(session.clone())], ..holding(fleet, session) })
}

/// Only `rm` knows what a worktree would lose, so it must come first.
fn check_purgeable(session: &Session) -> Result<()> {
    let name = session.name();
    match session.manifest() {
        Ok(manifest) if !manifest.is_removed() => {
            Err(error!("{name} has not been removed")
                .hint(format_args!("Run `fleet rm {name}` first")))
        }
        Err(_) if session.runner_lives()? => {
            Err(error!("{name} is running").hint("Quit its agent first"))
        }
        _ => Ok(()),
    }
}

/// Forgets a session for good: its checkpoints, private files and copies of conversations.
fn purge(session: &Claim) -> Result<()> {
    check_purgeable(session)?;
    if session.manifest().is_err() {
        return session.delete_records();
    }
    finish_purge(session, &session.record(Event::Entered { phase: Phase::Purging })?)
}

pub(super) fn finish_purge(session: &Claim, manifest: &Manifest) -> Result<()> {
    if manifest.spec.repository.exists() {
        let database = manifest.spec.repository.open()?;
        [session.ref_name(), session.branch_ref_name()]
            .iter()
            .try_for_each(|name| database.delete_own_ref(name))?;
    }
    fault::step();
    session.delete_records()
}
