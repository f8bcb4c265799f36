//! `fleet doctor`: checking tools, records, refs and repositories, with recovery's own repairs.

use std::collections::BTreeSet;

use serde::Serialize;

use super::repair::{self, Extent, Survey};
use crate::error::{Error, Result, error};
use crate::git::Repository;
use crate::host::parallel;
use crate::session::{Event, Fleet, Manifest, Phase, Session};
use crate::{git, provision, tmux};

const OLDEST_GIT: [u32; 2] = [2, 36];
const OLDEST_TMUX: [u32; 2] = [3, 0];

#[derive(Serialize)]
pub struct Check {
    pub subject: String,
    pub found: String,
    pub repairs: Vec<String>,
    /// What fleet cannot repair.
    pub problem: Option<Error>,
    #[serde(skip)]
    session: Option<Session>,
}

impl Check {
    fn of(subject: impl ToString, outcome: Result<String>) -> Self {
        Self {
            subject: subject.to_string(),
            found: outcome.clone().unwrap_or_default(),
            repairs: Vec::new(),
            problem: outcome.err(),
            session: None,
        }
    }
}

fn at_least(tool: &str, version: Result<String>, oldest: [u32; 2]) -> Check {
    let check = |version: String| {
        let numbers: Vec<u32> = version
            .split(|character: char| !character.is_ascii_digit())
            .flat_map(str::parse)
            .take(2)
            .collect();
        if !numbers.is_empty() && numbers[..] < oldest[..] {
            return Err(error!("{version} is too old")
                .hint(format_args!("Install {tool} {}.{} or newer", oldest[0], oldest[1])));
        }
        Ok(version)
    };
    Check::of(tool, version.and_then(check))
}

pub fn examine(fleet: &Fleet, sessions: &[Session]) -> Result<Vec<Check>> {
    let mut checks = vec![
        at_least("git", git::version(), OLDEST_GIT),
        at_least("tmux", tmux::version(), OLDEST_TMUX),
    ];
    for harness in fleet.harnesses().usable() {
        let path = harness.programs.iter().find_map(|program| which::which(program).ok());
        checks.push(Check::of(
            &harness.name,
            Ok(path
                .map_or("not installed".to_owned(), |path| fleet.config.paths.abbreviate(&path))),
        ));
    }
    checks
        .extend(fleet.harnesses().faults().map(|fault| Check::of("template", Err(fault.clone()))));
    let survey = Survey::thorough();
    checks.extend(parallel::map(parallel::cores(), sessions, |session| {
        let (repairs, outcome) = match needs(fleet, session, &survey) {
            Ok(repairs) => (repairs, Ok(session.status(fleet).state.to_string())),
            Err(problem) => (Vec::new(), Err(problem)),
        };
        Check { repairs, session: Some(session.clone()), ..Check::of(session.name(), outcome) }
    }));
    let known: BTreeSet<String> = fleet
        .sessions()?
        .iter()
        .flat_map(|session| [session.ref_name(), session.branch_ref_name()])
        .collect();
    let repositories: BTreeSet<Repository> = sessions
        .iter()
        .filter_map(|session| Some(session.manifest().ok()?.spec.repository))
        .collect();
    for database in repositories.iter().filter_map(|repository| repository.open().ok()) {
        let strays = database
            .refs("refs/fleet/*")
            .unwrap_or_default()
            .into_iter()
            .filter(|(name, _)| !known.contains(name));
        // Another user or host may own them, so they are only named.
        checks.extend(strays.map(|(name, _)| {
            Check::of(
                database.repository.name(),
                Ok(format!("{name} belongs to no session of this user")),
            )
        }));
    }
    Ok(checks)
}

fn extent(session: &Session, manifest: &Manifest) -> Result<Extent> {
    Ok(if session.runner_lives()? || manifest.is_removed() {
        Extent::Repository
    } else {
        Extent::Everything
    })
}

fn needs(fleet: &Fleet, session: &Session, survey: &Survey) -> Result<Vec<String>> {
    let Some(_claim) = session.claim_if_free()? else { return Ok(Vec::new()) };
    let manifest = session.manifest()?;
    fleet.harness_of(&manifest.spec)?;
    let mut repairs = Vec::from_iter(
        session
            .manifest_is_garbled()
            .then(|| "write its manifest again from the journal".to_owned()),
    );
    repairs.extend(
        provision::is_unsettled(&manifest.phase)
            .then(|| "finish or undo an interrupted command".to_owned()),
    );
    if manifest.phase != Phase::Creating
        && (!manifest.is_removed() || manifest.spec.repository.exists())
    {
        repairs.extend(repair::find(fleet, session, survey, extent(session, &manifest)?)?);
    }
    match session.status(fleet).pulse.checkpoint_error {
        Some(cause) if repairs.is_empty() => Err(error!("its checkpoints fail: {cause}")
            .hint(format_args!("Run `fleet checkpoint {}` to try again", session.name()))),
        _ => Ok(repairs),
    }
}

/// Makes the repairs of each check, and notes in it any that fails.
pub fn mend(fleet: &Fleet, checks: &mut [Check]) {
    let survey = Survey::thorough();
    let mend = |session: &Session| -> Result<()> {
        let claim = session.claim()?;
        if session.manifest_is_garbled() {
            session.record(Event::Repaired {
                repairs: vec!["write its manifest again from the journal".to_owned()],
            })?;
        }
        let manifest = session.manifest()?;
        if manifest.phase != Phase::Creating {
            repair::apply(fleet, &claim, &survey, extent(session, &manifest)?)?;
        }
        provision::settle(fleet, &claim).map(drop)
    };
    for check in checks.iter_mut().filter(|check| !check.repairs.is_empty()) {
        check.problem = check.session.as_ref().and_then(|session| mend(session).err());
    }
}
