//! Evidence about a session's conversation: which one it is, and what state it is in.

use std::path::{Path, PathBuf};

use super::decide::Conversation as State;
use crate::error::{Error, Result, error};
use crate::harness::transcript::Tail;
use crate::harness::{Found, Harness};
use crate::host::files;
use crate::session::{Conversation, Manifest, Session};

#[derive(Default)]
pub struct Findings {
    pub state: State,
    /// The conversation, with its transcript located.
    pub conversation: Option<Conversation>,
    pub tail: Tail,
    /// The transcripts to put back from fleet's copies. A fork may point into an earlier one.
    pub lost_transcripts: Vec<(String, PathBuf)>,
}

/// `chosen` is the id that the user gave to settle a doubt.
pub fn examine(
    session: &Session,
    manifest: &Manifest,
    harness: &Harness,
    chosen: Option<&str>,
) -> Findings {
    let home = manifest.spec.store.as_deref().unwrap_or(Path::new("/"));
    let read = || {
        identify(session, manifest, harness, home, chosen)?.map_or_else(
            || Ok(Findings { state: State::NeverBegun, ..Findings::default() }),
            |it| read(session, manifest, harness, home, it),
        )
    };
    read().unwrap_or_else(|error| {
        let hint = format!("Correct that, or run `fleet recover {} --as restart`", session.name());
        Findings { state: State::Unknown(error.or_hint(hint)), ..Findings::default() }
    })
}

fn identify(
    session: &Session,
    manifest: &Manifest,
    harness: &Harness,
    home: &Path,
    chosen: Option<&str>,
) -> Result<Option<Conversation>> {
    let with_id = |found: &Found| {
        let known = manifest.conversations().find(|known| known.id == found.id).cloned();
        known.unwrap_or(Conversation {
            id: found.id.clone(),
            transcript: Some(found.transcript.clone()),
            was_prompted: true,
        })
    };
    let written_since = |time| harness.store.written_since(home, &manifest.spec.worktree, time);
    if let Some(id) = chosen {
        let known = manifest.conversations().find(|known| known.id == id).cloned();
        let found = known.or_else(|| {
            written_since(manifest.spec.created).iter().find(|found| found.id == id).map(with_id)
        });
        return found.map(Some).ok_or_else(|| {
            error!("{id} is not a conversation of this worktree").hint(format_args!(
                "Run `fleet status {}` to list its conversations",
                session.name()
            ))
        });
    }
    let Some(launch) = manifest.launch.as_ref().filter(|launch| !launch.is_followed) else {
        return Ok(manifest.conversation.clone());
    };
    // No hook was heard, so the agent may have changed conversation unseen. Its store shows it.
    match &written_since(launch.time)[..] {
        [] => Ok(manifest.conversation.clone()),
        [only] => Ok(Some(with_id(only))),
        several => {
            let ids: Vec<&str> = several.iter().map(|found| found.id.as_str()).collect();
            Err(error!(
                "its hooks were silent, and it wrote to several conversations: {}",
                ids.join(", ")
            )
            .hint(format_args!(
                "Choose one with `fleet recover {} --conversation ID`",
                session.name()
            )))
        }
    }
}

fn read(
    session: &Session,
    manifest: &Manifest,
    harness: &Harness,
    home: &Path,
    mut conversation: Conversation,
) -> Result<Findings> {
    let unreadable = |error: std::io::Error| {
        Error::new(format_args!("its conversation in {} cannot be read: {error}", home.display()))
    };
    let is_there = conversation
        .transcript
        .as_ref()
        .map(|path| files::if_present(path.metadata()))
        .transpose()
        .map_err(unreadable)?
        .flatten()
        .is_some();
    if !is_there {
        conversation.transcript = harness
            .store
            .find(home, &conversation.id)
            .map_err(unreadable)?
            .or(conversation.transcript);
    }
    let mut lost_transcripts = Vec::new();
    for Conversation { id, transcript, .. } in manifest
        .earlier_conversations
        .iter()
        .filter(|earlier| earlier.id != conversation.id)
        .chain([&conversation])
    {
        if let Some(transcript) = transcript
            && session.copy_is_better(id, transcript).map_err(unreadable)?
        {
            lost_transcripts.push((id.clone(), transcript.clone()));
        }
    }
    let is_copy = lost_transcripts.iter().any(|(id, _)| *id == conversation.id);
    let source = if is_copy {
        Some(session.conversation_copy(&conversation.id))
    } else {
        conversation.transcript.clone()
    };
    let tail = source
        .map(|path| files::if_present(harness.store.read_tail(&path)))
        .transpose()
        .map_err(unreadable)?
        .flatten()
        .unwrap_or_default();
    // Lines that no rule knows may be a newer format, which the harness itself can still resume.
    let has_messages = !tail.records.is_empty()
        || tail.has_other_lines && manifest.has_finished_a_turn && conversation.was_prompted;
    let state = match tail.failing_loop() {
        Some((call, _)) => {
            State::Looping(call.text.lines().next().unwrap_or_default().chars().take(80).collect())
        }
        None if has_messages && is_copy => State::InCopy,
        None if has_messages => State::InStore,
        None if conversation.was_prompted => State::Lost,
        None => State::NeverBegun,
    };
    Ok(Findings { state, conversation: Some(conversation), tail, lost_transcripts })
}
