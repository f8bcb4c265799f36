//! From sessions to a plan. A session that is to change stays claimed until the plan is dropped.

use std::collections::{BTreeSet, HashMap};

use serde::Serialize;

use super::decide::{Decision, Verdict, decide};
use super::evidence::{self, Gatherer, Means};
use super::repair::Survey;
use crate::error::Result;
use crate::host::{parallel, process};
use crate::launch;
use crate::session::{Claim, Fleet, LaunchKind, Phase, Session};
use crate::tmux::Server;

#[derive(Default)]
pub struct Options {
    /// Whether the user gave these sessions by name.
    pub is_named: bool,
    pub asked: Option<LaunchKind>,
    pub prompt: Option<String>,
    pub conversation: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Outcome {
    Planned,
    Unchanged,
    Launched,
    Held,
    Failed,
}

pub struct Plan {
    pub session: Session,
    pub verdict: Verdict,
    pub repairs: Vec<String>,
    pub outcome: Outcome,
    pub(super) claim: Option<Claim>,
    pub(super) means: Option<Means>,
}

pub fn plan(fleet: &Fleet, sessions: &[Session], options: &Options) -> Result<Vec<Plan>> {
    process::allow_open_files(sessions.len());
    // Always in the same order, so that two commands never wait for each other.
    let mut sessions = sessions.to_vec();
    sessions.sort();
    let mut claims = Vec::new();
    for session in sessions {
        let claim = match session.claim_if_free() {
            // A checkout can take minutes, and the `fleet new` that is doing it needs no help.
            Ok(None)
                if session.manifest().is_ok_and(|manifest| manifest.phase == Phase::Creating) =>
            {
                continue;
            }
            Ok(None) => session.claim(),
            claimed => claimed.map(|claim| claim.expect("`None` was matched above")),
        };
        if session.directory.exists() {
            claims.push((session, claim));
        }
    }
    // `tmux kill-server` returns before its panes have closed.
    let running = claims.iter().filter(|(session, _)| session.runner_lives().unwrap_or(false));
    let sockets: BTreeSet<_> = running
        .filter_map(|(session, _)| Some(session.manifest().ok()?.processes()?.pane.socket.clone()))
        .collect();
    sockets.into_iter().for_each(|socket| Server { socket }.catch_up());
    // Waiting for a dying runner comes before the one look at the machine's processes.
    let liveness = parallel::map(16, &claims, |(session, claim)| {
        claim.as_ref().map_err(Clone::clone).and_then(|_| launch::liveness(session))
    });
    let all: Vec<_> = fleet
        .sessions()?
        .into_iter()
        .filter_map(|session| Some((session.clone(), session.manifest().ok()?)))
        .collect();
    let gatherer = Gatherer { fleet, options, survey: &Survey::default(), all: &all };
    let mut plans = parallel::map(
        2 * parallel::cores(),
        claims.into_iter().zip(liveness),
        |((session, claim), liveness)| {
            let (evidence, means) = gatherer.gather(&session, liveness);
            let mut verdict = decide(&evidence);
            let means = means.filter(|_| verdict.decision.launch_kind().is_some());
            let mut repairs = Vec::new();
            if let Some(means) = &means {
                verdict.reason = means.environment.secrets().redact(&verdict.reason);
                repairs.clone_from(&means.repairs);
                repairs.extend(
                    means
                        .findings
                        .lost_transcripts
                        .iter()
                        .map(|(id, _)| super::sweep::transcript_repair(id)),
                );
            }
            let outcome = match verdict.decision {
                Decision::Hold => Outcome::Held,
                Decision::Keep | Decision::Leave => Outcome::Unchanged,
                _ => Outcome::Planned,
            };
            let claim = claim.ok().filter(|_| means.is_some() || evidence.unfinished.is_some());
            Plan { session, verdict, repairs, outcome, claim, means }
        },
    );
    hold_second_claims(&mut plans);
    Ok(plans)
}

/// Evidence is gathered for each session alone, so two stopped ones may both mean to resume one conversation.
fn hold_second_claims(plans: &mut [Plan]) {
    let mut owners = HashMap::new();
    for plan in plans.iter_mut().filter(|plan| plan.verdict.decision == Decision::Resume) {
        let Some(conversation) =
            plan.means.as_ref().and_then(|means| means.findings.conversation.as_ref())
        else {
            continue;
        };
        let owner = owners.entry(conversation.id.clone()).or_insert_with(|| plan.session.clone());
        if *owner != plan.session {
            plan.verdict = Verdict::hold(&evidence::taken_by(owner, &plan.session));
            (plan.outcome, plan.claim, plan.means, plan.repairs) =
                (Outcome::Held, None, None, Vec::new());
        }
    }
}
