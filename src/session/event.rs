//! The journal's events, and how each changes the manifest.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::environment::Recipe;
use super::manifest::{FORMAT, Position};
use super::{
    Checkpoint, Conversation, Exit, Launch, LaunchKind, Manifest, Phase, Processes, Spec, Verdict,
};
use crate::git::{ObjectId, Repository};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Entry {
    pub seq: u64,
    pub time: Timestamp,
    #[serde(flatten)]
    pub event: Event,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "event", rename_all = "snake_case")]
pub enum Event {
    /// A whole manifest: the first event, and the first again after the journal was lost.
    Began {
        manifest: Box<Manifest>,
    },
    Entered {
        phase: Phase,
    },
    CheckoutFlushed {
        as_of: Timestamp,
    },
    RepositoryMoved {
        to: Repository,
    },
    SecretsAccepted {
        environment: Recipe,
    },
    Launching {
        kind: LaunchKind,
        boot: String,
        id: Option<String>,
        awaits_user: bool,
    },
    Launched {
        processes: Processes,
    },
    Conversation {
        conversation: Conversation,
        is_followed: bool,
    },
    /// The launch finished a turn, or has run long enough to count as healthy.
    Healthy {
        finished_a_turn: bool,
    },
    StopAsked,
    Exited {
        exit: Exit,
    },
    Checkpoint {
        checkpoint: Box<Checkpoint>,
        keeper: ObjectId,
    },
    Pinned {
        commit: ObjectId,
        message: Option<String>,
    },
    /// Checkpoints were dropped from the journal.
    Thinned {
        newest: Option<Box<Checkpoint>>,
        keeper: Option<ObjectId>,
    },
    Repaired {
        repairs: Vec<String>,
    },
}

impl Manifest {
    pub fn new(spec: Spec) -> Self {
        Self {
            format: FORMAT,
            checkout_flushed: None,
            stop_was_asked: false,
            failed_launches: 0,
            has_finished_a_turn: false,
            awaits_user: false,
            checkpoints_since_thinning: 0,
            keeper: None,
            spec,
            phase: Phase::Creating,
            conversation: None,
            earlier_conversations: Vec::new(),
            launch: None,
            checkpoint: None,
            journal: Position::default(),
        }
    }

    pub(super) fn apply(&mut self, entry: Entry) {
        match entry.event {
            Event::Began { manifest } => *self = *manifest,
            Event::Entered { phase } => {
                self.checkout_flushed.take_if(|_| phase == Phase::Rebuilding);
                self.stop_was_asked |= matches!(phase, Phase::Removing { .. });
                self.phase = phase;
            }
            Event::CheckoutFlushed { as_of } => self.checkout_flushed = Some(as_of),
            Event::RepositoryMoved { to } => {
                if let Ok(inside) = self.spec.hooks_dir.strip_prefix(self.spec.repository.root()) {
                    self.spec.hooks_dir = to.root().join(inside);
                }
                self.spec.repository = to;
            }
            Event::SecretsAccepted { environment } => self.spec.environment = environment,
            Event::Launching { kind, boot, id, awaits_user } => {
                self.launch = Some(Launch {
                    kind,
                    time: entry.time,
                    boot,
                    is_followed: false,
                    processes: None,
                    exit: None,
                });
                (self.stop_was_asked, self.awaits_user) = (false, awaits_user);
                self.switch_conversation(id);
            }
            Event::Launched { processes } => {
                self.phase = Phase::Ready;
                self.update_launch(|launch| launch.processes = Some(processes));
            }
            Event::Conversation { conversation, is_followed } => {
                self.switch_conversation(Some(conversation.id));
                if let Some(current) = &mut self.conversation {
                    current.transcript = conversation.transcript.or(current.transcript.take());
                    current.was_prompted |= conversation.was_prompted;
                }
                self.awaits_user &= !conversation.was_prompted;
                self.update_launch(|launch| launch.is_followed |= is_followed);
            }
            Event::Healthy { finished_a_turn } => {
                self.failed_launches = 0;
                self.has_finished_a_turn |= finished_a_turn;
            }
            Event::StopAsked => self.stop_was_asked = true,
            Event::Exited { exit } => {
                self.failed_launches += u32::from(exit.verdict == Verdict::Failed);
                self.update_launch(|launch| launch.exit = Some(exit));
            }
            Event::Checkpoint { checkpoint, keeper } => {
                (self.checkpoint, self.keeper) = (Some(*checkpoint), Some(keeper));
                self.checkpoints_since_thinning += 1;
            }
            Event::Pinned { commit, message } => {
                if let Some(checkpoint) =
                    self.checkpoint.as_mut().filter(|newest| newest.commit == commit)
                {
                    checkpoint.pin(message.as_ref());
                }
            }
            Event::Thinned { newest, keeper } => {
                (self.checkpoint, self.keeper) = (newest.map(|newest| *newest), keeper);
                self.checkpoints_since_thinning = 0;
            }
            Event::Repaired { .. } => {}
        }
        self.journal.seq = entry.seq;
    }

    fn update_launch(&mut self, change: impl FnOnce(&mut Launch)) {
        self.launch.as_mut().map(change);
    }

    /// No id is ever forgotten.
    fn switch_conversation(&mut self, id: Option<String>) {
        self.earlier_conversations.extend(self.conversation.take());
        self.conversation =
            id.map(|id| match self.earlier_conversations.iter().position(|known| known.id == id) {
                Some(known) => self.earlier_conversations.remove(known),
                None => Conversation { id, transcript: None, was_prompted: false },
            });
    }
}
