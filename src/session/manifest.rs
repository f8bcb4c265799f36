//! A session's record: what was asked for, and what the journal's events have made of it.

use std::path::PathBuf;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::environment::Recipe;
use super::{Checkpoint, Name};
use crate::git::{ObjectId, RepoPath, Repository};
use crate::host::{self, process::Identity};
use crate::tmux::Pane;

/// The version of the manifest and the journal.
pub const FORMAT: u32 = 1;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Manifest {
    pub format: u32,
    /// Until then, a power cut can lose any file of the checkout.
    pub checkout_flushed: Option<Timestamp>,
    pub stop_was_asked: bool,
    /// Launches that ended by themselves, early, since the last sign of health.
    pub failed_launches: u32,
    pub has_finished_a_turn: bool,
    /// A destructive command was cut, so fleet sends nothing until the user has.
    pub awaits_user: bool,
    pub checkpoints_since_thinning: u32,
    /// The commit that the session's ref points at, from which every checkpoint is reachable.
    pub keeper: Option<ObjectId>,
    pub spec: Spec,
    pub phase: Phase,
    pub conversation: Option<Conversation>,
    pub earlier_conversations: Vec<Conversation>,
    pub launch: Option<Launch>,
    pub checkpoint: Option<Checkpoint>,
    /// Last, so that a manifest that was cut short does not parse.
    pub journal: Position,
}

/// How much of the journal a manifest includes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Position {
    pub seq: u64,
    pub offset: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Spec {
    pub name: Name,
    pub created: Timestamp,
    pub repository: Repository,
    pub worktree: PathBuf,
    pub branch: String,
    pub fleet_made_branch: bool,
    /// The commit that the session started at.
    pub start: ObjectId,
    /// The ref that the work is measured against.
    pub base_ref: Option<String>,
    pub hooks_dir: PathBuf,
    pub harness: Option<String>,
    /// Where the harness keeps its conversations.
    pub store: Option<PathBuf>,
    /// Wrapper, program and lasting flags, with references in place of secrets.
    pub command: Vec<String>,
    /// The programs of the command that must be found before a launch.
    pub programs: Vec<String>,
    pub prompt: Option<String>,
    pub with_first_prompt: Vec<String>,
    pub verify: Option<String>,
    pub environment: Recipe,
}

/// Whether the worktree is at rest. Any other phase is an intent, which the next command carries out.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "is", rename_all = "snake_case")]
pub enum Phase {
    Creating,
    Ready,
    Rebuilding,
    Rewinding { to: ObjectId, paths: Vec<RepoPath> },
    Removing { branch_tip: Option<ObjectId> },
    Removed { branch_tip: Option<ObjectId>, at: Timestamp },
    Purging,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Conversation {
    pub id: String,
    pub transcript: Option<PathBuf>,
    pub was_prompted: bool,
}

#[derive(
    Clone, Copy, Debug, PartialEq, Serialize, Deserialize, strum::Display, clap::ValueEnum,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum LaunchKind {
    #[value(skip)]
    First,
    Resume,
    Restart,
    Replace,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Launch {
    pub kind: LaunchKind,
    pub time: Timestamp,
    pub boot: String,
    /// Whether the harness itself has said which conversation it is in.
    pub is_followed: bool,
    pub processes: Option<Processes>,
    pub exit: Option<Exit>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Processes {
    pub runner: Identity,
    pub agent: Option<Identity>,
    pub tmux_server: Option<Identity>,
    pub pane: Pane,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Exit {
    pub verdict: Verdict,
    pub cause: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Stopped,
    Crashed,
    /// Crashed by itself, soon after the launch.
    Failed,
}

impl Manifest {
    pub fn is_removed(&self) -> bool {
        matches!(self.phase, Phase::Removed { .. } | Phase::Removing { .. } | Phase::Purging)
    }

    pub fn exit(&self) -> Option<&Exit> {
        self.launch.as_ref()?.exit.as_ref()
    }

    /// Whether a launch was begun, or is still to come, and no runner has answered.
    pub fn is_starting(&self) -> bool {
        self.launch
            .as_ref()
            .is_none_or(|launch| launch.processes.is_none() && launch.exit.is_none())
    }

    pub fn is_stopped(&self) -> bool {
        self.is_removed()
            || self.stop_was_asked
            || self.exit().is_some_and(|exit| exit.verdict == Verdict::Stopped)
    }

    /// The processes of the last launch. Those of an earlier boot mean nothing.
    pub fn processes(&self) -> Option<&Processes> {
        self.launch.as_ref().filter(|launch| launch.boot == host::boot_id())?.processes.as_ref()
    }

    /// Whether the machine went down under the session, and its files were not checked since.
    pub fn may_be_torn(&self) -> bool {
        self.launch.as_ref().is_some_and(|launch| {
            launch.boot != host::boot_id()
                && (launch.exit.is_none() || self.checkout_flushed.is_none())
        })
    }

    /// Why a session that is not running is not.
    pub fn cause_of_end(&self) -> String {
        match (&self.launch, self.exit()) {
            _ if self.is_removed() => "it was removed".to_owned(),
            (_, Some(exit)) => exit.cause.clone(),
            (Some(launch), _) if launch.boot != host::boot_id() => {
                "the machine restarted".to_owned()
            }
            (Some(Launch { processes: Some(_), .. }), _) => "its runner was killed".to_owned(),
            _ => "its launch has not finished".to_owned(),
        }
    }

    pub fn resume_id(&self) -> Option<&str> {
        self.conversation.as_ref().map(|conversation| conversation.id.as_str())
    }

    pub fn conversations(&self) -> impl Iterator<Item = &Conversation> {
        self.earlier_conversations.iter().chain(&self.conversation)
    }

    /// The first line of the first prompt; failing that, the command.
    pub fn task(&self) -> String {
        let first_line = self
            .spec
            .prompt
            .iter()
            .flat_map(|prompt| prompt.lines())
            .map(str::trim)
            .find(|line| !line.is_empty());
        let command = || {
            if self.spec.harness.is_none() { self.spec.command.join(" ") } else { String::new() }
        };
        first_line.map_or_else(command, str::to_owned).chars().take(200).collect()
    }
}
