//! The decision table. It is a pure function: the same evidence gives the same decision.

use serde::Serialize;

use crate::error::Error;
use crate::session::LaunchKind;

const MOST_FAILED_LAUNCHES: u32 = 2;

#[derive(Clone, Debug, Default)]
pub struct Evidence {
    pub name: String,
    pub is_named: bool,
    pub asked: Option<LaunchKind>,
    /// How the runner is, if it lives.
    pub running: Option<String>,
    /// What a command was in the middle of, if that leaves nothing to launch.
    pub unfinished: Option<&'static str>,
    pub is_stopped: bool,
    pub cause: String,
    /// Something that a launch needs, and that is missing, unknown or taken.
    pub obstacle: Option<Error>,
    pub failed_launches: u32,
    pub last_output: Option<String>,
    pub conversation: Conversation,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum Conversation {
    /// The session runs a plain command.
    #[default]
    Plain,
    NeverBegun,
    Lost,
    InStore,
    InCopy,
    /// It ends in this call failing again and again.
    Looping(String),
    /// It may exist, but cannot be read or told from another.
    Unknown(Error),
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Decision {
    Keep,
    Leave,
    Hold,
    Resume,
    Restart,
    Replace,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Verdict {
    pub decision: Decision,
    pub reason: String,
    /// The command that resolves a hold.
    pub hint: Option<String>,
}

impl Decision {
    pub fn launch_kind(self) -> Option<LaunchKind> {
        match self {
            Self::Resume => Some(LaunchKind::Resume),
            Self::Restart => Some(LaunchKind::Restart),
            Self::Replace => Some(LaunchKind::Replace),
            Self::Keep | Self::Leave | Self::Hold => None,
        }
    }
}

impl Verdict {
    pub fn hold(obstacle: &Error) -> Self {
        Self {
            decision: Decision::Hold,
            reason: obstacle.message.clone(),
            hint: obstacle.hint.clone(),
        }
    }
}

/// The first row that matches decides.
pub fn decide(evidence: &Evidence) -> Verdict {
    use Conversation::*;
    let Evidence { name, cause, conversation, asked, is_named, .. } = evidence;
    let because = |decision, reason: String| Verdict { decision, reason, hint: None };
    if let Some(health) = &evidence.running {
        return because(Decision::Keep, health.clone());
    }
    if let Some(unfinished) = evidence.unfinished {
        return because(Decision::Leave, unfinished.to_owned());
    }
    if evidence.is_stopped && !is_named {
        return because(Decision::Leave, cause.clone());
    }
    if let Some(obstacle) = &evidence.obstacle {
        return Verdict::hold(obstacle);
    }
    match (asked, conversation) {
        (None | Some(LaunchKind::Resume), Unknown(obstacle)) => return Verdict::hold(obstacle),
        (Some(LaunchKind::Resume), Plain | NeverBegun | Lost) => {
            return Verdict::hold(
                &Error::new("there is no conversation to resume")
                    .hint(format_args!("Run `fleet recover {name}` to restart it")),
            );
        }
        (Some(LaunchKind::Resume), _) => return because(Decision::Resume, "as asked".to_owned()),
        (Some(LaunchKind::Replace), _) => return because(Decision::Replace, "as asked".to_owned()),
        (Some(_), _) => return because(Decision::Restart, "as asked".to_owned()),
        (None, _) => {}
    }
    if evidence.failed_launches >= MOST_FAILED_LAUNCHES && !is_named {
        let output = evidence
            .last_output
            .iter()
            .map(|output| format!(". Its last output:\n{output}"))
            .collect::<String>();
        let problem = Error::new(format_args!(
            "{} launches in a row failed; {cause}{output}",
            evidence.failed_launches
        ));
        return Verdict::hold(
            &problem.hint(format_args!("Correct the cause, then run `fleet recover {name}`")),
        );
    }
    match conversation {
        Looping(call) => because(
            Decision::Replace,
            format!("{cause}; its conversation ends in a loop of failures of `{call}`"),
        ),
        InStore => because(Decision::Resume, format!("{cause}; its conversation is intact")),
        InCopy => {
            because(Decision::Resume, format!("{cause}; fleet has a copy of its conversation"))
        }
        NeverBegun => {
            because(Decision::Restart, format!("{cause}; its conversation had no message yet"))
        }
        Lost => because(
            Decision::Restart,
            format!("{cause}; its conversation is gone or empty, and fleet has no copy"),
        ),
        Plain | Unknown(_) => {
            because(Decision::Restart, format!("{cause}; a plain command has no conversation"))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Conversation::*;
    use super::Decision::*;
    use super::*;

    #[test]
    fn each_row_beats_every_row_after_it() {
        type Row = (fn(&mut Evidence), Decision);
        let rows: [Row; 8] = [
            (|it| it.running = Some("well".into()), Keep),
            (|it| it.unfinished = Some("removal"), Leave),
            (|it| it.is_stopped = true, Leave),
            (|it| it.obstacle = Some(Error::new("no key")), Hold),
            (|it| it.asked = Some(LaunchKind::Restart), Restart),
            (|it| it.failed_launches = 2, Hold),
            (|it| it.conversation = Looping("make".into()), Replace),
            (|it| it.conversation = InStore, Resume),
        ];
        for chosen in 0..1 << rows.len() {
            let matching: Vec<&Row> = rows
                .iter()
                .enumerate()
                .filter(|(row, _)| chosen >> row & 1 == 1)
                .map(|(_, row)| row)
                .collect();
            let mut evidence = Evidence::default();
            matching.iter().rev().for_each(|(apply, _)| apply(&mut evidence));
            assert_eq!(
                decide(&evidence).decision,
                matching.first().map_or(Restart, |(_, decision)| *decision),
                "{evidence:?}"
            );
        }
    }

    #[test]
    fn naming_a_session_lifts_only_a_stop_and_the_failure_count() {
        let named = Evidence {
            is_named: true,
            conversation: InStore,
            is_stopped: true,
            failed_launches: 9,
            ..Evidence::default()
        };
        assert_eq!(decide(&named).decision, Resume);
        assert_eq!(
            decide(&Evidence { obstacle: Some(Error::new("no key")), ..named.clone() }).decision,
            Hold
        );
        assert_eq!(
            decide(&Evidence { is_named: false, is_stopped: false, failed_launches: 1, ..named })
                .decision,
            Resume
        );
    }

    #[test]
    fn nothing_blank_or_doubtful_passes_for_a_resume() {
        let unknown = Unknown(Error::new("two candidates"));
        for (conversation, unasked, as_resume) in [
            (InStore, Resume, Resume),
            (InCopy, Resume, Resume),
            (Looping("make".into()), Replace, Resume),
            (NeverBegun, Restart, Hold),
            (Lost, Restart, Hold),
            (Plain, Restart, Hold),
            (unknown, Hold, Hold),
        ] {
            let decision = |asked| {
                decide(&Evidence {
                    conversation: conversation.clone(),
                    asked,
                    ..Evidence::default()
                })
                .decision
            };
            let all = [
                None,
                Some(LaunchKind::Resume),
                Some(LaunchKind::Restart),
                Some(LaunchKind::Replace),
            ]
            .map(decision);
            assert_eq!(all, [unasked, as_resume, Restart, Replace], "{conversation:?}");
        }
    }
}
