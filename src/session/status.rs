//! What a session is doing now, from its files alone: no git, no tmux, no call to its runner.

use std::path::PathBuf;

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use super::{Fleet, Manifest, Session};
use crate::error::Result;
use crate::harness::Activity;
use crate::host::files;

/// How long a working agent can show no sign of life before it counts as stalled.
const STALL: SignedDuration = SignedDuration::from_mins(10);

/// In the order of how much each needs the user.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, strum::Display, clap::ValueEnum,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum State {
    Crashed,
    Unknown,
    Running,
    Stopped,
}

/// What a runner says of itself. It is never flushed, and means nothing once the runner is dead.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Pulse {
    pub activity: Activity,
    pub since: Timestamp,
    /// The harness's own statement of its activity, which sees what hooks miss, such as Esc.
    pub live_file: Option<PathBuf>,
    /// When files changed that no checkpoint holds yet.
    pub unsaved_since: Option<Timestamp>,
    /// How much work a power cut can cost, if it is more than the promised 5 seconds.
    pub window_seconds: Option<u64>,
    pub checkpoint_error: Option<String>,
    pub conversation_error: Option<String>,
}

pub struct Status {
    pub session: Session,
    pub manifest: Result<Manifest>,
    pub state: State,
    pub pulse: Pulse,
}

impl Session {
    pub fn pulse_path(&self) -> PathBuf {
        self.directory.join("pulse.json")
    }

    pub fn status(&self, fleet: &Fleet) -> Status {
        // The lock is probed first, since a runner records its exit before it lets go.
        let lives = self.runner_lives();
        let manifest = lives.clone().and_then(|_| self.manifest());
        let state = match (&manifest, lives) {
            (Ok(manifest), Ok(true)) if manifest.exit().is_none() => State::Running,
            (Ok(manifest), _) if manifest.is_stopped() => State::Stopped,
            (Ok(manifest), _) if manifest.is_starting() && self.is_claimed() => State::Unknown,
            (Ok(_), _) => State::Crashed,
            (Err(_), _) => State::Unknown,
        };
        let pulse = manifest
            .as_ref()
            .ok()
            .filter(|_| state == State::Running)
            .map(|manifest| self.pulse(fleet, manifest));
        Status { session: self.clone(), manifest, state, pulse: pulse.unwrap_or_default() }
    }

    fn pulse(&self, fleet: &Fleet, manifest: &Manifest) -> Pulse {
        let stored = std::fs::read(self.pulse_path())
            .ok()
            .and_then(|bytes| serde_json::from_slice(&bytes).ok());
        let mut pulse: Pulse = stored.unwrap_or_default();
        let changed_at = |path: &PathBuf| path.metadata().ok().as_ref().map(files::changed_at);
        let stated = || {
            let file =
                pulse.live_file.as_ref().filter(|file| changed_at(file) > Some(pulse.since))?;
            let store = &fleet.harness_of(&manifest.spec).ok()??.store;
            store.read_live(file, &manifest.spec.worktree, manifest.launch.as_ref()?.time)?.activity
        };
        pulse.activity = stated()
            .filter(|stated| (pulse.activity, *stated) != (Activity::Error, Activity::Idle))
            .unwrap_or(pulse.activity);
        if pulse.activity == Activity::Working {
            let transcript = manifest
                .conversation
                .as_ref()
                .and_then(|conversation| changed_at(conversation.transcript.as_ref()?));
            let signs = [
                Some(pulse.since),
                transcript,
                manifest.checkpoint.as_ref().map(|checkpoint| checkpoint.time),
            ];
            if signs.into_iter().flatten().all(|sign| Timestamp::now().duration_since(sign) > STALL)
            {
                pulse.activity = Activity::Stalled;
            }
        } else if manifest.awaits_user {
            pulse.activity = Activity::Waiting;
        }
        pulse
    }
}
