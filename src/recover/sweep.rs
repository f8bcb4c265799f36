//! Carrying out a plan: repairs, then launches paced by readiness and free memory.

use std::collections::HashMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use super::brief::Brief;
use super::decide::{Decision, Verdict};
use super::evidence::Means;
use super::plan::{Options, Outcome, Plan};
use super::repair::{self, Extent, Survey};
use crate::checkpoint::{Saver, Scope};
use crate::error::{Error, Result, error};
use crate::host::{self, parallel};
use crate::session::{Claim, Event, Fleet, LaunchKind, Trigger};
use crate::{fault, launch, provision};

const MOST_FAILURES_IN_A_ROW: usize = 3;
/// About what two agents need to start.
const LEAST_FREE_MEMORY: u64 = 400 << 20;
const LONGEST_WAIT_FOR_MEMORY: Duration = Duration::from_secs(30);

struct Sweep<'a> {
    fleet: &'a Fleet,
    options: &'a Options,
    survey: Survey,
    /// For each harness, whether one launch of it is up.
    pioneers: HashMap<String, Mutex<bool>>,
    failures_in_a_row: AtomicUsize,
}

pub(super) fn transcript_repair(id: &str) -> String {
    format!("restore the conversation {id} from fleet's copy")
}

/// Sets each plan's outcome. `on_done` is called as each launch ends, in no fixed order.
pub fn carry_out(
    fleet: &Fleet,
    plans: &mut [Plan],
    options: &Options,
    on_done: impl Fn(&Plan) + Sync,
) {
    // Before any launch, which would otherwise start a second server in the first one's place.
    for plan in plans.iter_mut().filter(|plan| plan.verdict.decision == Decision::Keep) {
        let server = plan
            .session
            .manifest()
            .ok()
            .and_then(|manifest| Some(manifest.processes()?.pane.server()));
        if server.is_some_and(|server| launch::restore_tmux_socket(fleet, &server) == Ok(true)) {
            plan.repairs.push("restore the socket of its tmux server".to_owned());
        }
    }
    let pioneers = fleet
        .harnesses()
        .usable()
        .map(|harness| (harness.name.clone(), Mutex::new(false)))
        .collect();
    let sweep = Sweep {
        fleet,
        options,
        survey: Survey::default(),
        pioneers,
        failures_in_a_row: AtomicUsize::new(0),
    };
    // A starting agent keeps about one core busy until it is up.
    parallel::map(
        2 * parallel::cores(),
        plans.iter_mut().filter(|plan| plan.claim.is_some()),
        |plan| {
            sweep.attend(plan);
            on_done(plan);
        },
    );
}

impl Sweep<'_> {
    fn attend(&self, plan: &mut Plan) {
        let claim = plan.claim.take().expect("only claimed plans are attended");
        let attempt = match (plan.means.take(), plan.verdict.decision.launch_kind()) {
            (Some(means), Some(kind)) => self.revive(&claim, kind, means, &mut plan.repairs),
            _ => provision::settle(self.fleet, &claim).map(|_| Revival::NotWanted),
        };
        match attempt {
            Ok(Revival::NotWanted) => {}
            Ok(Revival::Up) => plan.outcome = Outcome::Launched,
            Ok(Revival::AwaitingUser) => {
                plan.outcome = Outcome::Launched;
                plan.verdict
                    .reason
                    .push_str("; a destructive command was cut, so it waits for you");
            }
            Ok(Revival::Deferred(why)) => {
                (plan.verdict, plan.outcome) = (Verdict::hold(&why), Outcome::Held)
            }
            Err(error) => {
                let error = error.or_hint(format_args!(
                    "Correct the cause, then run `fleet recover {}`",
                    claim.name()
                ));
                (plan.verdict.reason, plan.verdict.hint, plan.outcome) =
                    (error.message, error.hint, Outcome::Failed);
            }
        }
    }

    fn revive(
        &self,
        session: &Claim,
        kind: LaunchKind,
        means: Means,
        repairs: &mut Vec<String>,
    ) -> Result<Revival> {
        let Means { environment, findings, repairs: planned } = means;
        let before = session.manifest()?;
        let mut repaired = repair::Repaired::default();
        if !planned.is_empty() || before.may_be_torn() {
            repaired = repair::apply(self.fleet, session, &self.survey, Extent::Everything)?;
        }
        *repairs = repaired.all;
        provision::settle(self.fleet, session)?;
        for (id, transcript) in &findings.lost_transcripts {
            session.restore_conversation(id, transcript)?;
            repairs.push(transcript_repair(id));
            fault::step();
        }
        if let Some(conversation) = findings
            .conversation
            .clone()
            .filter(|found| Some(found) != before.conversation.as_ref())
        {
            session.record(Event::Conversation { conversation, is_followed: false })?;
        }
        if !environment.changed.is_empty() {
            session.record(Event::SecretsAccepted {
                environment: before.spec.environment.accepting(&session.id, &environment),
            })?;
        }
        // A handoff is written from a checkpoint, and a replaced agent's last state is pinned.
        if kind != LaunchKind::Resume {
            let trigger =
                if kind == LaunchKind::Replace { Trigger::Replace } else { Trigger::Auto };
            Saver::new(&self.fleet.config, session)?.save(&Scope::Everything, trigger, None)?;
        }
        let manifest = session.manifest()?;
        let brief = Brief {
            fleet: self.fleet,
            before: &before,
            now: &manifest,
            tail: &findings.tail,
            repairs: &repaired.of_files,
        };
        let (prompt, awaits_user) = brief.write(kind, self.options.prompt.as_deref())?;
        let request = launch::Request {
            kind,
            environment: &environment,
            resume_id: manifest
                .resume_id()
                .filter(|_| kind == LaunchKind::Resume)
                .map(str::to_owned),
            prompt: prompt.map(|prompt| environment.secrets().redact(&prompt)),
            awaits_user,
        };

        // Agents of one harness share a login, which the first may have to refresh.
        let pioneer = manifest.spec.harness.as_ref().and_then(|name| self.pioneers.get(name));
        let mut pioneer = pioneer
            .map(|is_up| is_up.lock().expect("no panic under the lock"))
            .filter(|is_up| !**is_up);
        if let Some(why) = self.reason_to_wait() {
            return Ok(Revival::Deferred(why));
        }
        launch::start(self.fleet, session, &manifest, request)
            .inspect_err(|_| _ = self.failures_in_a_row.fetch_add(1, Ordering::SeqCst))?;
        self.failures_in_a_row.store(0, Ordering::SeqCst);
        pioneer.iter_mut().for_each(|is_up| **is_up = true);
        Ok(if awaits_user { Revival::AwaitingUser } else { Revival::Up })
    }

    fn reason_to_wait(&self) -> Option<Error> {
        if self.failures_in_a_row.load(Ordering::SeqCst) >= MOST_FAILURES_IN_A_ROW {
            return Some(
                error!("it was not tried, since {MOST_FAILURES_IN_A_ROW} launches in a row failed")
                    .hint("Correct their cause, then run `fleet recover` again"),
            );
        }
        let has_memory = host::wait_until(LONGEST_WAIT_FOR_MEMORY, || {
            host::available_memory() >= LEAST_FREE_MEMORY
        });
        (!has_memory).then(|| {
            self.failures_in_a_row.fetch_add(1, Ordering::SeqCst);
            error!("the machine has too little free memory for another agent")
                .hint("Close something, then run `fleet recover` again")
        })
    }
}

enum Revival {
    NotWanted,
    Up,
    AwaitingUser,
    Deferred(Error),
}
