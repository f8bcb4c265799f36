//! `fleet new`: all or nothing.

use std::path::PathBuf;
use std::time::Instant;

use jiff::Timestamp;

pub use super::agent::LONGEST_PROMPT;
use super::agent::{Agent, Chooser};
use super::{place, spare};
use crate::config::Config;
use crate::error::{Error, Result, error};
use crate::git::{Checkout, Head, Link, tree};
use crate::host::{files, terminal};
use crate::launch::{self, leftovers};
use crate::session::environment::MARKER_VARIABLE;
use crate::session::{Claim, Event, Fleet, LaunchKind, Manifest, Name, Phase, Session, Spec};
use crate::{checkpoint, fault, tmux};

pub struct Request {
    /// Where the user stands.
    pub directory: PathBuf,
    pub name: Option<Name>,
    pub start: Start,
    pub harness: Option<String>,
    pub profile: Option<String>,
    pub command: Vec<String>,
    pub prompt: Option<String>,
    pub verify: Option<String>,
    pub env: Vec<(String, Option<String>)>,
}

pub enum Start {
    Head,
    Base(String),
    Branch(String),
}

pub struct Created {
    pub session: Session,
    /// Where the branch starts, in words.
    pub base: String,
    /// Why this harness or shell, if the user did not choose it.
    pub choice: Option<&'static str>,
    pub hook_failure: Option<Error>,
}

/// `on_checkout` is told when the one step that can be slow begins and ends.
pub fn create(fleet: &Fleet, request: &Request, on_checkout: &dyn Fn(bool)) -> Result<Created> {
    let checkout = Checkout::find(&request.directory)?;
    tmux::locate()?;
    let repository = &checkout.repository;
    let (config, database, records) = (
        fleet.config.for_repository(repository)?,
        repository.open()?,
        fleet.repository_records(repository),
    );
    let base = place::base(&checkout, &database, &request.start)?;
    let is_tracked = |path: &str| {
        database
            .tree_of(base.commit)
            .is_ok_and(|root| tree::find_file(&database, root, path.as_bytes()).is_some())
    };
    let agent = Chooser {
        fleet,
        config: &config,
        request,
        last_harness: records.last_harness(),
        is_tracked: &is_tracked,
    }
    .choose()?;
    let secrets = agent.environment.secrets();

    fleet.sweep_drafts();
    let naming = records.lock()?;
    let place = place::choose(fleet, &config, &database, request, suggest_name(request, &agent))?;
    let spec = Spec {
        name: place.id.name.clone(),
        created: Timestamp::now(),
        repository: repository.clone(),
        worktree: place.path,
        branch: place.branch,
        fleet_made_branch: !base.has_branch,
        start: base.commit,
        base_ref: base.against,
        hooks_dir: checkout.hooks_dir.clone(),
        harness: agent.harness.map(|harness| harness.name.clone()),
        store: agent.store.clone(),
        command: agent.command.clone(),
        programs: agent.programs.clone(),
        prompt: agent.prompt.clone(),
        with_first_prompt: agent.with_first_prompt.clone(),
        verify: request
            .verify
            .as_deref()
            .or(config.verify())
            .map(|command| secrets.redact_script(command)),
        environment: agent.recipe.accepting(&place.id, &agent.environment),
    };
    terminal::defer_interrupts();
    let session = fleet.create(place.id, spec)?;
    let manifest = session.manifest()?;
    let registered = register(&session, &manifest.spec, &checkout);
    drop(naming);

    let built =
        registered.and_then(|()| build(fleet, &config, &session, &manifest, &agent, on_checkout));
    let hook_failure = built.map_err(|error| abandon(&session, error))?;
    if let Some(harness) = agent.harness {
        let _ = records.set_last_harness(&harness.name);
    }
    Ok(Created {
        session: (*session).clone(),
        base: format!("{} at {}", base.label, base.commit.short()),
        choice: agent.reason,
        hook_failure,
    })
}

fn suggest_name(request: &Request, agent: &Agent) -> Name {
    let branch =
        if let Start::Branch(branch) = &request.start { branch.rsplit('/').next() } else { None };
    let program =
        agent.harness.map(|harness| harness.name.as_str()).or(agent.command[0].rsplit('/').next());
    let sources = [agent.prompt.as_deref(), branch, program, Some("agent")];
    sources.into_iter().flatten().find_map(Name::from_words).expect("the last is a name")
}

fn register(session: &Claim, spec: &Spec, checkout: &Checkout) -> Result<()> {
    if spec.fleet_made_branch {
        let created = spec.repository.create_branch(&spec.branch, spec.start);
        created.map_err(|error| {
            error.hint("If another branch is in the way, rename that, or set `branch_prefix` in the config")
        })?;
    }
    fault::step();
    let worktree = session.worktree(spec);
    worktree.register(&Head { commit: Some(spec.start), branch: Some(spec.branch.clone()) })?;
    fault::step();
    worktree.inherit_settings(checkout)
}

/// Returns the failure of the user's `post-checkout` hook, which git too survives.
fn build(
    fleet: &Fleet,
    config: &Config,
    session: &Claim,
    manifest: &Manifest,
    agent: &Agent,
    on_checkout: &dyn Fn(bool),
) -> Result<Option<Error>> {
    let (spec, worktree) = (&manifest.spec, session.worktree(&manifest.spec));
    let marker = (MARKER_VARIABLE, &*session.id.to_string());
    let started = Instant::now();
    on_checkout(true);
    // The first checkpoint waits on the disk while the checkout works.
    let (had_spare, saved) = std::thread::scope(|scope| {
        let saving = scope.spawn(|| checkpoint::save_start(session, manifest));
        let checked_out =
            spare::claim(config, &worktree, spec.start, marker).and_then(|had_spare| {
                if had_spare { Ok(true) } else { worktree.check_out(marker).map(|()| false) }
            });
        (checked_out, saving.join().expect("saving does not panic"))
    });
    let took = started.elapsed();
    fault::step();
    let hook_failure = had_spare
        .is_ok()
        .then(|| worktree.run_checkout_hook(&spec.hooks_dir, spec.start, marker).err())
        .flatten();
    on_checkout(false);
    if terminal::was_interrupted() {
        return Err(error!("interrupted"));
    }
    let had_spare = had_spare.map_err(|error| error.or_hint("If a filter failed, make `git worktree add` work here first: a filter needs its program and keys in every worktree"))?;
    saved?;
    let request = launch::Request {
        kind: LaunchKind::First,
        environment: &agent.environment,
        resume_id: None,
        prompt: spec.prompt.clone(),
        awaits_user: false,
    };
    launch::start(fleet, session, manifest, request)?;
    spare::order_next(config, &worktree, spec.start, had_spare, took);
    Ok(hook_failure)
}

/// Takes back a session that could not be started, unless its agent did something before it died.
fn abandon(session: &Claim, cause: Error) -> Error {
    let take_back = || -> Result<bool> {
        let manifest = session.manifest()?;
        let is_untouched = |last: &crate::session::Checkpoint| {
            last.step.files == 0 && last.head == manifest.spec.start && last.skipped.is_empty()
        };
        let has_work = session.runner_lives()?
            || !session.checkpoints()?.iter().all(is_untouched)
            || manifest.conversation.as_ref().is_some_and(|conversation| conversation.was_prompted);
        if !has_work {
            // On a full disk this fails, and so did everything that would have changed the phase.
            let _ = session.record(Event::Entered { phase: Phase::Creating });
            undo(session, &manifest)?;
        }
        Ok(has_work)
    };
    let name = session.name();
    match take_back() {
        Ok(false) => cause.or_hint("Nothing was created. Correct the cause, then run `fleet new` again"),
        Ok(true) => cause.hint(format_args!("The session was kept, since it holds changes. Run `fleet recover {name}` or `fleet rm {name}`")),
        Err(error) => cause.hint(format_args!("Undoing it failed too ({error}). Run `fleet doctor`")),
    }
}

/// Removes every trace of a session whose agent never worked. Each step can be repeated.
pub(super) fn undo(session: &Claim, manifest: &Manifest) -> Result<()> {
    let (spec, worktree) = (&manifest.spec, session.worktree(&manifest.spec));
    leftovers::end(session, manifest)?;
    if worktree.link() != Link::Foreign {
        files::remove(&worktree.path)?;
    }
    fault::step();
    if spec.repository.exists() {
        worktree.unregister()?;
        let database = spec.repository.open()?;
        database.delete_own_ref(&session.ref_name())?;
        fault::step();
        if spec.fleet_made_branch
            && database.branch_tip(&spec.branch) == Some(spec.start)
            && spec.repository.checkouts_of(&spec.branch)?.is_empty()
        {
            spec.repository.delete_branch(&spec.branch, spec.start)?;
        }
    }
    session.delete_records()
}
