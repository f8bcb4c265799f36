//! What a harness's hook payloads mean.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::Harness;
use super::pattern::{Pattern, id_at, text_at};

#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    strum::Display,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Activity {
    // In the order of how much each needs the user.
    Waiting,
    Error,
    Stalled,
    Idle,
    Working,
    #[default]
    Unknown,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub(super) struct Hooks {
    id: String,
    transcript: String,
    /// A field that only the events of a sub-agent have.
    helper: Option<String>,
    /// Whether the first event comes at launch, and not only with a prompt.
    at_launch: bool,
    events: Vec<Rule>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
struct Rule {
    when: Pattern,
    means: Meaning,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Meaning {
    Conversation,
    Prompt,
    Working,
    Waiting,
    TurnEnd,
    Error,
    Quit,
}

#[derive(Debug, PartialEq)]
pub struct HookEvent {
    pub means: Meaning,
    /// Only from events that are known to name the conversation on screen.
    pub id: Option<String>,
    pub transcript: Option<PathBuf>,
}

impl Harness {
    pub fn read_hook(&self, payload: &Value) -> Option<HookEvent> {
        let hooks = &self.hooks;
        let means = hooks.events.iter().find(|rule| rule.when.matches(payload))?.means;
        let is_helper = hooks
            .helper
            .as_ref()
            .is_some_and(|field| payload.pointer(field).is_some_and(|id| !id.is_null()));
        if is_helper && !matches!(means, Meaning::Waiting | Meaning::Working) {
            return None;
        }
        let id = id_at(payload, &hooks.id)
            .filter(|_| matches!(means, Meaning::Conversation | Meaning::Prompt));
        let transcript = text_at(payload, &hooks.transcript)
            .map(PathBuf::from)
            .filter(|path| path.is_absolute());
        Some(HookEvent { means, id, transcript })
    }

    pub fn announces_launch(&self) -> bool {
        self.hooks.at_launch
    }

    /// Whether exit code 0 alone is too little to show that the user quit.
    pub fn announces_quit(&self) -> bool {
        self.hooks.events.iter().any(|rule| rule.means == Meaning::Quit)
    }
}
