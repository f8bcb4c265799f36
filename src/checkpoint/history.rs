//! A session's checkpoints as a whole: finding one, checking them, and thinning them out.

use std::collections::HashSet;

use jiff::{SignedDuration, Timestamp};

use super::commit;
use super::extras::PrivateStore;
use crate::error::{Result, error};
use crate::git::loose::{self, Batch};
use crate::git::{Database, ObjectId};
use crate::host::files;
use crate::session::{Checkpoint, Manifest, Session, Trigger};

/// Up to each age in seconds, the newest automatic checkpoint of every so many seconds stays.
const SPACING: [(i64, i64); 4] = [(600, 10), (3600, 60), (86_400, 1800), (30 * 86_400, 86_400)];
const ALL_STAY_FOR: i64 = 120;

/// Whether every object that `commits` add to `known` is there and matches its hash.
pub fn are_readable(database: &Database, commits: &[ObjectId], known: ObjectId) -> bool {
    // git fails on a missing object, but takes an empty file for a blob.
    let is_damaged = |id: ObjectId| loose::verify(&database.repository, id) == Some(false);
    let added = || database.repository.objects_since(commits, known);
    commits.iter().all(|commit| database.is_sound(*commit))
        && (commits.iter().all(|commit| *commit == known)
            || added().is_ok_and(|ids| !ids.into_iter().any(is_damaged)))
}

pub fn is_readable(
    session: &Session,
    database: &Database,
    manifest: &Manifest,
    checkpoint: &Checkpoint,
) -> bool {
    let store = PrivateStore::of(session);
    store
        .extras(checkpoint)
        .is_ok_and(|extras| extras.files().all(|file| store.get(&file.digest).is_ok()))
        && are_readable(database, &[checkpoint.commit], manifest.spec.start)
}

/// The commits that pass. Halving finds the few broken ones among thousands in a few questions.
pub fn sift(commits: &[ObjectId], pass: &impl Fn(&[ObjectId]) -> bool) -> Vec<ObjectId> {
    match commits.len() {
        0 => Vec::new(),
        count if count <= 1000 && pass(commits) => commits.to_vec(),
        1 => Vec::new(),
        count => [sift(&commits[..count / 2], pass), sift(&commits[count / 2..], pass)].concat(),
    }
}

/// The checkpoints that can still be restored, oldest first.
pub fn readable(
    session: &Session,
    database: &Database,
    manifest: &Manifest,
) -> Result<Vec<Checkpoint>> {
    let mut checkpoints = session.checkpoints()?;
    let commits: Vec<ObjectId> = checkpoints.iter().map(|checkpoint| checkpoint.commit).collect();
    let whole: HashSet<ObjectId> =
        sift(&commits, &|some| are_readable(database, some, manifest.spec.start))
            .into_iter()
            .collect();
    checkpoints.retain(|checkpoint| whole.contains(&checkpoint.commit));
    Ok(checkpoints)
}

pub fn rewrite_ref(session: &Session, database: &Database, keeper: ObjectId) -> Result<()> {
    files::flush(commit::set_ref(session, database, keeper)?)
}

/// The newest checkpoint that recovery may restore files from.
pub fn source(
    session: &Session,
    database: &Database,
    manifest: &Manifest,
) -> Result<Option<Checkpoint>> {
    let is_source = |checkpoint: &Checkpoint| {
        checkpoint.trigger != Trigger::Salvage
            && is_readable(session, database, manifest, checkpoint)
    };
    match manifest.checkpoint.clone().filter(is_source) {
        Some(newest) => Ok(Some(newest)),
        None => Ok(session.checkpoints()?.into_iter().rev().find(is_source)),
    }
}

/// Which of `checkpoints` (oldest first) stay at `now`.
pub fn survivors(checkpoints: &[Checkpoint], now: Timestamp) -> Vec<Checkpoint> {
    let mut periods = HashSet::new();
    let mut has_source = false;
    let stays = |checkpoint: &&Checkpoint| {
        let age = now.duration_since(checkpoint.time).as_secs();
        let spacing = SPACING.iter().find(|(oldest, _)| age < *oldest).map(|(_, spacing)| *spacing);
        let is_newest_of_period = spacing.is_some_and(|spacing| {
            periods.insert((spacing, checkpoint.time.as_second() / spacing))
        });
        let is_notable = match checkpoint.trigger {
            Trigger::Turn | Trigger::Exit => age < 86_400,
            Trigger::Salvage => spacing.is_some(),
            _ => false,
        };
        let stays = !has_source
            || checkpoint.is_pinned
            || age < ALL_STAY_FOR
            || is_notable
            || is_newest_of_period;
        has_source |= checkpoint.trigger != Trigger::Salvage;
        stays
    };
    let mut kept: Vec<Checkpoint> = checkpoints.iter().rev().filter(stays).cloned().collect();
    kept.reverse();
    kept
}

pub fn thin(session: &Session) -> Result<()> {
    let _saving = session.lock_checkpoints()?;
    let database = session.manifest()?.spec.repository.open()?;
    let mut kept = survivors(&session.checkpoints()?, Timestamp::now());
    kept.retain(|checkpoint| database.has(checkpoint.commit));
    keep_only(session, &database, &kept)
}

/// Makes the ref, the journal and the private records hold `kept` and no more.
pub fn keep_only(session: &Session, database: &Database, kept: &[Checkpoint]) -> Result<()> {
    let Some(newest) = kept.last() else {
        database.delete_own_ref(&session.ref_name())?;
        return session.keep_only(kept, None);
    };
    let batch = Batch::new(database)?;
    let commits: Vec<ObjectId> = kept.iter().rev().map(|checkpoint| checkpoint.commit).collect();
    let keeper = commit::write_keeper(session, &batch, newest, &commits)?;
    files::flush(batch.publish(Vec::new())?)?;
    // The journal first: until the ref moves, it holds more than the journal names, never less.
    session.keep_only(kept, Some(keeper))?;
    rewrite_ref(session, database, keeper)?;
    PrivateStore::of(session).keep_only(kept)
}

/// The checkpoint that a user means by a message, an id, or an age such as `10m`.
pub fn find(session: &Session, wanted: &str) -> Result<Checkpoint> {
    let checkpoints = session.checkpoints()?;
    let see_log = format!("Run `fleet log {}` to list the checkpoints", session.name());
    let newest_first = || checkpoints.iter().rev();
    if let Some(named) = newest_first()
        .find(|checkpoint| checkpoint.messages.iter().any(|message| message == wanted))
    {
        return Ok(named.clone());
    }
    let by_id: Vec<_> = newest_first()
        .filter(|checkpoint| wanted.len() >= 4 && checkpoint.commit.to_string().starts_with(wanted))
        .collect();
    // A mistyped id such as `1234567d` must not pass for an age.
    let age = humantime::parse_duration(wanted)
        .ok()
        .filter(|_| wanted.len() < 7 || !wanted.bytes().all(|byte| byte.is_ascii_hexdigit()));
    match (&by_id[..], age) {
        ([only], _) => Ok((*only).clone()),
        ([], Some(age)) => {
            let then = SignedDuration::try_from(age)
                .ok()
                .and_then(|age| Timestamp::now().checked_sub(age).ok())
                .unwrap_or(Timestamp::MIN);
            let found = newest_first().find(|checkpoint| {
                checkpoint.time <= then && checkpoint.trigger != Trigger::Salvage
            });
            found.cloned().ok_or_else(|| {
                error!("{} has no checkpoint as old as {wanted}", session.name()).hint(see_log)
            })
        }
        ([], None) => {
            Err(error!("{} has no checkpoint with the id or message {wanted:?}", session.name())
                .hint(see_log))
        }
        (several, _) => {
            Err(error!("{} checkpoints have an id that begins with {wanted}", several.len())
                .hint(see_log))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::session::Size;

    fn at(second: i64, trigger: Trigger, is_pinned: bool) -> Checkpoint {
        let id: ObjectId = format!("{second:040x}").parse().unwrap();
        Checkpoint {
            commit: id,
            time: Timestamp::from_second(second).unwrap(),
            trigger,
            is_pinned,
            messages: Vec::new(),
            tree: id,
            staged: id,
            head: id,
            branch: None,
            merge_base: id,
            resume_id: None,
            extras: None,
            step: Size::NONE,
            total: Size::NONE,
            skipped: Vec::new(),
        }
    }

    #[test]
    fn two_days_of_constant_work_thin_to_a_few_hundred() {
        let end = 2 * 86_400;
        let all: Vec<_> =
            (0..end).step_by(3).map(|second| at(second, Trigger::Auto, second == 300)).collect();
        let kept: Vec<i64> = survivors(&all, Timestamp::from_second(end).unwrap())
            .iter()
            .map(|kept| kept.time.as_second())
            .collect();
        assert!((150..220).contains(&kept.len()), "{}", kept.len());
        assert!(kept.contains(&300) && kept.contains(&(end - 3)));
        assert!(
            kept.windows(2).filter(|pair| pair[0] > end - 3600).all(|pair| pair[1] - pair[0] <= 60)
        );
    }

    #[test]
    fn the_newest_that_recovery_can_use_stays_at_any_age() {
        let all = [
            at(1, Trigger::Auto, false),
            at(2, Trigger::Auto, false),
            at(3, Trigger::Salvage, false),
        ];
        assert_eq!(survivors(&all, Timestamp::from_second(400 * 86_400).unwrap()), all[1..]);
    }
}
