//! Gathering evidence, read-only: the process, then the machine and repository, then the conversation.

use std::ffi::OsStr;
use std::path::Path;

use indicatif::HumanBytes;

use super::conversation::{self, Findings};
use super::decide::Evidence;
use super::plan::Options;
use super::repair::{self, Extent, Survey};
use crate::error::{Error, Result, error};
use crate::git::{self, Link};
use crate::harness::Harness;
use crate::host::{self, process::Process};
use crate::launch::{self, Liveness, leftovers};
use crate::session::environment::Prepared;
use crate::session::{Fleet, Manifest, Phase, Session};
use crate::tmux;

const LEAST_DISK_SPACE: u64 = 16 << 20;

/// What a launch needs besides the decision.
pub struct Means {
    pub environment: Prepared,
    pub findings: Findings,
    pub repairs: Vec<String>,
}

pub struct Gatherer<'a> {
    pub fleet: &'a Fleet,
    pub options: &'a Options,
    pub survey: &'a Survey,
    /// Every session whose records can be read.
    pub all: &'a [(Session, Manifest)],
}

pub fn taken_by(owner: &Session, session: &Session) -> Error {
    error!("the session {} has its conversation", owner.name()).hint(format_args!(
        "Run `fleet recover {} --as restart`, or `fleet stop {}` first",
        session.name(),
        owner.name()
    ))
}

impl Gatherer<'_> {
    pub fn gather(
        &self,
        session: &Session,
        liveness: Result<Liveness>,
    ) -> (Evidence, Option<Means>) {
        let mut evidence = Evidence {
            name: session.name().to_string(),
            is_named: self.options.is_named,
            asked: self.options.asked,
            ..Evidence::default()
        };
        match liveness.and_then(|liveness| self.fill(session, liveness, &mut evidence)) {
            Ok(means) => (evidence, means),
            Err(obstacle) => (
                Evidence { obstacle: Some(obstacle.or_hint("Run `fleet doctor`")), ..evidence },
                None,
            ),
        }
    }

    fn fill(
        &self,
        session: &Session,
        liveness: Liveness,
        evidence: &mut Evidence,
    ) -> Result<Option<Means>> {
        if liveness != Liveness::Dead {
            evidence.running = Some(self.health(session, liveness));
            return Ok(None);
        }
        let mut manifest = session.manifest()?;
        evidence.unfinished = match manifest.phase {
            Phase::Creating => Some("`fleet new` had not finished, and is undone"),
            Phase::Removing { .. } | Phase::Purging => {
                Some("its removal was under way, and is finished")
            }
            _ => None,
        };
        (evidence.is_stopped, evidence.cause) = (manifest.is_stopped(), manifest.cause_of_end());
        if evidence.unfinished.is_some() || evidence.is_stopped && !evidence.is_named {
            return Ok(None);
        }
        (evidence.failed_launches, evidence.last_output) =
            (manifest.failed_launches, session.last_output());

        git::locate()?;
        tmux::locate()?;
        manifest.spec.repository = repair::locate_repository(session, &manifest)?;
        self.fleet.config.for_repository(&manifest.spec.repository)?;
        let harness = self.fleet.harness_of(&manifest.spec)?;
        let environment = manifest.spec.environment.prepare(self.fleet, &session.id)?;
        if !environment.changed.is_empty() && !evidence.is_named {
            return Err(error!(
                "{} has another value than at its launch, and may be another account's",
                environment.changed.join(", ")
            )
            .hint(format_args!(
                "Export the earlier value, or run `fleet recover {}` to use this one",
                session.name()
            )));
        }
        for program in &manifest.spec.programs {
            launch::find_program(
                &environment.expand(program),
                &environment,
                Path::new("/"),
                harness,
            )?;
        }
        self.check_place(session, &manifest)?;
        let findings = harness
            .map(|harness| {
                conversation::examine(
                    session,
                    &manifest,
                    harness,
                    self.options.conversation.as_deref(),
                )
            })
            .unwrap_or_default();
        self.check_rivals(
            session,
            &manifest,
            findings.conversation.as_ref().map(|conversation| conversation.id.as_str()),
        )?;
        let repairs = repair::find(self.fleet, session, self.survey, Extent::Everything)?;
        evidence.conversation = findings.state.clone();
        Ok(Some(Means { environment, findings, repairs }))
    }

    fn health(&self, session: &Session, liveness: Liveness) -> String {
        let (status, name) = (session.status(self.fleet), session.name());
        let is_unlinked = status
            .manifest
            .is_ok_and(|manifest| session.worktree(&manifest.spec).link() != Link::Sound);
        let cure = format!("`fleet stop {name}` and then `fleet recover {name}`");
        match status.pulse.checkpoint_error {
            _ if liveness == Liveness::Unresponsive => {
                format!("its runner lives but does not answer; to start it again, run {cure}")
            }
            _ if is_unlinked => format!(
                "it is running, but its worktree is gone or unlinked; to rebuild it, run {cure}"
            ),
            Some(error) => format!("it is running, but its checkpoints fail: {error}"),
            None => "it is running".to_owned(),
        }
    }

    fn check_place(&self, session: &Session, manifest: &Manifest) -> Result<()> {
        let (spec, name) = (&manifest.spec, session.name());
        let worktree = session.worktree(spec);
        let link = session.link(manifest);
        if link == Link::Foreign {
            return Err(error!("{} is no longer its worktree", spec.worktree.display())
                .hint(format_args!("Move that away, then run `fleet recover {name}`")));
        }
        let is_rival = |(other, theirs): &&(Session, Manifest)| {
            other != session
                && !theirs.is_removed()
                && theirs.spec.repository == spec.repository
                && theirs.spec.name == spec.name
        };
        if let Some((other, _)) = self.all.iter().find(is_rival).filter(|_| manifest.is_removed()) {
            return Err(error!("a newer session has its name").hint(format_args!(
                "Run `fleet rm {}`, then `fleet recover {}`",
                other.id, session.id
            )));
        }
        let branch = manifest
            .checkpoint
            .as_ref()
            .and_then(|last| last.branch.as_ref())
            .filter(|_| link == Link::Gone);
        if let Some(branch) = branch
            && let Some(other) = spec
                .repository
                .checkouts_of(branch)?
                .into_iter()
                .find(|other| *other != worktree.path)
        {
            return Err(error!("its branch {branch} is checked out in {}", other.display()).hint(
                format_args!("Switch that to another branch, then run `fleet recover {name}`"),
            ));
        }
        for path in [&spec.worktree, &spec.repository.common_dir, &session.directory] {
            let free = host::disk_space(path).free;
            if free < LEAST_DISK_SPACE {
                return Err(error!(
                    "the disk that holds {} has only {} free",
                    path.display(),
                    HumanBytes(free)
                )
                .hint("Free some space; `fleet gc` shows what fleet holds"));
            }
        }
        Ok(())
    }

    /// No second agent may enter a worktree or a conversation.
    fn check_rivals(&self, session: &Session, manifest: &Manifest, id: Option<&str>) -> Result<()> {
        let name = session.name();
        // Of two crashed sessions in one conversation, the one that was launched later keeps it.
        let launched = |manifest: &Manifest| manifest.launch.as_ref().map(|launch| launch.time);
        let has_precedence = |other: &Session, theirs: &Manifest| {
            other.runner_lives().unwrap_or(true)
                || !theirs.is_stopped() && launched(theirs) > launched(manifest)
        };
        let id = id.filter(|_| {
            self.options.asked.is_none_or(|asked| asked == crate::session::LaunchKind::Resume)
        });
        if let Some((other, _)) = self.all.iter().find(|(other, theirs)| {
            other != session
                && id.is_some()
                && theirs.resume_id() == id
                && has_precedence(other, theirs)
        }) {
            return Err(taken_by(other, session));
        }
        let table = self.survey.processes();
        let own = leftovers::find(session, manifest, table);
        let is_agent = |process: &&Process| {
            self.fleet
                .harnesses()
                .usable()
                .any(|harness: &Harness| harness.is_process(&process.arguments))
        };
        let intrudes = |process: &&Process| {
            let has_id = |word: &std::ffi::OsString| {
                id.is_some_and(|id| {
                    word == OsStr::new(id) || word.to_string_lossy().ends_with(&format!("={id}"))
                })
            };
            process
                .directory
                .as_ref()
                .is_some_and(|directory| directory.starts_with(&manifest.spec.worktree))
                || process.marker.is_none() && process.arguments.iter().any(has_id)
        };
        match table
            .others
            .iter()
            .chain(&table.own)
            .filter(intrudes)
            .filter(is_agent)
            .find(|process| !own.contains(&process.identity))
        {
            Some(rival) => Err(error!(
                "another agent (process {}) has its worktree or conversation",
                rival.identity.pid
            )
            .hint(format_args!("Quit that agent, then run `fleet recover {name}`"))),
            None => Ok(()),
        }
    }
}
