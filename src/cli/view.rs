//! Sessions and checkpoints as JSON, and in a few words.

use anstyle::Style;
use jiff::Timestamp;
use serde_json::{Value, json};

use super::ui::{DIM, GREEN, PLAIN, RED, YELLOW, count};
use crate::harness::Activity;
use crate::session::status::{State, Status};
use crate::session::{Checkpoint, Session, Size, Skipped};

pub fn session(status: &Status) -> Value {
    let manifest = status.manifest.as_ref().ok();
    let spec = manifest.map(|manifest| &manifest.spec);
    let is_running = status.state == State::Running;
    let processes = manifest.and_then(|manifest| manifest.processes()).filter(|_| is_running);
    let pane = processes.map(|processes| &processes.pane);
    let last = manifest.and_then(|manifest| manifest.checkpoint.as_ref());
    let earlier = manifest.iter().flat_map(|manifest| &manifest.earlier_conversations);
    json!({
        "name": status.session.name(),
        "id": status.session.id.to_string(),
        "state": status.state,
        "activity": status.pulse.activity,
        "cause": manifest.filter(|_| !is_running).map(|manifest| manifest.cause_of_end()),
        "removed": manifest.is_some_and(|manifest| manifest.is_removed()),
        "task": manifest.map(|manifest| manifest.task()),
        "harness": spec.and_then(|spec| spec.harness.as_ref()),
        "repo": spec.map(|spec| spec.repository.root()),
        "worktree": spec.map(|spec| &spec.worktree),
        "branch": branch(status),
        "verify": spec.and_then(|spec| spec.verify.as_ref()),
        "resume_id": manifest.and_then(|manifest| manifest.resume_id()),
        "earlier_resume_ids": earlier.map(|conversation| &conversation.id).collect::<Vec<_>>(),
        "pid": processes.and_then(|processes| processes.agent).map(|agent| agent.pid),
        "runner_pid": processes.map(|processes| processes.runner.pid),
        "tmux": {
            "socket": pane.map(|it| &it.socket),
            "session": pane.map(|it| &it.session),
            "pane": pane.map(|it| &it.pane),
        },
        "checkpoint": {"commit": last.map(|last| last.commit), "time": last.map(|last| last.time)},
        "changes": last.map(|last| json!({
            "files": last.total.files,
            "added": last.total.added,
            "removed": last.total.removed,
            "time": last.time,
        })),
        "unsaved_since": status.pulse.unsaved_since,
        "window_seconds": is_running.then(|| status.pulse.window_seconds.unwrap_or(5)),
        "problems": problems(status),
    })
}

/// The branch that the worktree was last seen on.
pub fn branch(status: &Status) -> Option<&str> {
    let manifest = status.manifest.as_ref().ok()?;
    Some(
        manifest
            .checkpoint
            .as_ref()
            .and_then(|last| last.branch.as_ref())
            .unwrap_or(&manifest.spec.branch),
    )
}

/// What keeps the session from being as safe as promised.
pub fn problems(status: &Status) -> Vec<String> {
    let pulse = &status.pulse;
    let last = status
        .manifest
        .as_ref()
        .ok()
        .filter(|manifest| !manifest.is_removed())
        .and_then(|manifest| manifest.checkpoint.as_ref());
    let mut unsaved =
        last.iter().flat_map(|last| &last.skipped).filter(|skipped| !skipped.is_saved);
    let left_out = unsaved.next().map(|first| match unsaved.count() {
        0 => format!("{} is in no checkpoint: {}", first.path, first.reason),
        more => format!("{} and {more} more are in no checkpoint", first.path),
    });
    let gone = status
        .manifest
        .as_ref()
        .ok()
        .map(|manifest| &manifest.spec.repository)
        .filter(|repository| !repository.exists());
    let all = [
        status.manifest.as_ref().err().map(ToString::to_string),
        gone.map(|repository| format!("its repository is no longer at {}", repository.root().display())),
        pulse.checkpoint_error.as_ref().map(|error| format!("checkpoints fail: {error}")),
        pulse.conversation_error.clone(),
        pulse.window_seconds.map(|seconds| format!("its files cannot be watched, so they are scanned on a timer and up to {seconds} s can be lost")),
        left_out,
    ];
    all.into_iter().flatten().collect()
}

fn skipped(it: &Skipped) -> Value {
    json!({"path": it.path, "reason": it.reason, "saved_privately": it.is_saved})
}

pub fn checkpoint(session: &Session, checkpoint: &Checkpoint) -> Value {
    json!({
        "name": session.name(),
        "commit": checkpoint.commit,
        "time": checkpoint.time,
        "trigger": checkpoint.trigger,
        "message": checkpoint.messages.last(),
        "pinned": checkpoint.is_pinned,
        "head": checkpoint.head,
        "branch": checkpoint.branch,
        "staged_tree": checkpoint.staged,
        "resume_id": checkpoint.resume_id,
        "step": checkpoint.step,
        "changes": checkpoint.total,
        "skipped": checkpoint.skipped.iter().map(skipped).collect::<Vec<_>>(),
    })
}

pub fn size(size: Size) -> String {
    match size {
        Size { files: 0, .. } => "-".to_owned(),
        Size { files, added: Some(added), removed: Some(removed) } => {
            format!("{} +{added} -{removed}", count(files as usize, "file"))
        }
        Size { files, .. } => count(files as usize, "file"),
    }
}

pub fn age(time: Timestamp) -> String {
    match Timestamp::now().duration_since(time).as_secs().max(0) {
        seconds @ ..60 => format!("{seconds}s ago"),
        seconds @ ..3600 => format!("{}m ago", seconds / 60),
        seconds @ ..172_800 => format!("{}h ago", seconds / 3600),
        seconds => format!("{}d ago", seconds / 86_400),
    }
}

pub fn state_style(state: State) -> Style {
    match state {
        State::Crashed | State::Unknown => RED,
        State::Running => GREEN,
        State::Stopped => DIM,
    }
}

pub fn activity_style(activity: Activity) -> Style {
    match activity {
        Activity::Waiting | Activity::Stalled => YELLOW,
        Activity::Error => RED,
        Activity::Working => GREEN,
        Activity::Idle => PLAIN,
        Activity::Unknown => DIM,
    }
}
