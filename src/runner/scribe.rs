//! The runner's conversation thread: which conversation the agent is in, and keeping it on disk.

use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use tokio::sync::oneshot;

use super::Context;
use super::watcher::Watches;
use crate::error::Result;
use crate::harness::{Activity, Harness};
use crate::host::process;
use crate::session::{Conversation, Event, Manifest};

/// From a write to the transcript until it is flushed and copied.
const DELAY: Duration = Duration::from_millis(1500);

enum Message {
    Announced(Conversation, oneshot::Sender<()>),
    TurnEnded(oneshot::Sender<()>),
    FileChanged,
    Finish,
}

pub struct Scribe {
    sender: Sender<Message>,
    thread: Option<JoinHandle<()>>,
}

impl Scribe {
    pub fn start(context: &'static Context, agent: u32, watches: Watches) -> Self {
        let (sender, messages) = mpsc::channel();
        let work = |(harness, home): (&'static Harness, &'static PathBuf)| {
            let manifest = context.manifest.clone();
            let launched = manifest.launch.as_ref().map_or(Timestamp::MIN, |launch| launch.time);
            let worker = Worker {
                context,
                harness,
                home,
                agent,
                watches,
                manifest,
                launched,
                has_hooks: false,
                watched: None,
                live: None,
                stated_id: None,
            };
            std::thread::spawn(move || worker.run(&messages))
        };
        Self {
            sender,
            thread: context.harness.as_ref().zip(context.manifest.spec.store.as_ref()).map(work),
        }
    }

    pub fn poker(&self) -> impl Fn() + Clone + Send + use<> {
        let sender = self.sender.clone();
        move || drop(sender.send(Message::FileChanged))
    }

    /// The receiver is answered once the conversation is in the journal.
    pub fn announce(&self, conversation: Conversation) -> oneshot::Receiver<()> {
        self.send(|done| Message::Announced(conversation, done))
    }

    pub fn turn_ended(&self) -> oneshot::Receiver<()> {
        self.send(Message::TurnEnded)
    }

    fn send(&self, message: impl FnOnce(oneshot::Sender<()>) -> Message) -> oneshot::Receiver<()> {
        let (done, receiver) = oneshot::channel();
        let _ = self.sender.send(message(done));
        receiver
    }

    pub fn finish(self) {
        let _ = self.sender.send(Message::Finish);
        self.thread.map(JoinHandle::join);
    }
}

struct Worker {
    context: &'static Context,
    harness: &'static Harness,
    home: &'static Path,
    agent: u32,
    watches: Watches,
    manifest: Manifest,
    launched: Timestamp,
    has_hooks: bool,
    watched: Option<PathBuf>,
    /// The file in which the harness states its conversation, and what it stated last.
    live: Option<PathBuf>,
    stated_id: Option<String>,
}

impl Worker {
    fn run(mut self, messages: &Receiver<Message>) {
        let mut due = Some(Instant::now() + DELAY);
        loop {
            let wait =
                due.map_or(Duration::MAX, |due| due.saturating_duration_since(Instant::now()));
            // Checked first, or a transcript that is never left alone would never be copied.
            let message = if wait.is_zero() {
                Err(RecvTimeoutError::Timeout)
            } else {
                messages.recv_timeout(wait)
            };
            let outcome = match message {
                Ok(Message::Announced(conversation, _done)) => {
                    self.has_hooks = true;
                    self.note(conversation, true)
                }
                Ok(Message::TurnEnded(_done)) => self.note_turn(),
                Ok(Message::FileChanged) => self.read_live_file(),
                Ok(Message::Finish) | Err(RecvTimeoutError::Disconnected) => {
                    return drop(self.keep());
                }
                Err(RecvTimeoutError::Timeout) => {
                    let kept = self.read_live_file().and_then(|()| self.keep());
                    due = (kept != Ok(true)).then(|| Instant::now() + DELAY);
                    self.context.update_pulse(|pulse| {
                        pulse.conversation_error = kept.err().map(|error| error.to_string())
                    });
                    continue;
                }
            };
            due.get_or_insert(Instant::now() + DELAY);
            if let Err(error) = outcome {
                self.context
                    .update_pulse(|pulse| pulse.conversation_error = Some(error.to_string()));
            }
        }
    }

    fn is_followed(&self) -> bool {
        self.manifest.launch.as_ref().is_some_and(|launch| launch.is_followed)
    }

    /// Writes to the journal only what it does not say yet.
    fn note(&mut self, conversation: Conversation, is_followed: bool) -> Result<()> {
        let current =
            self.manifest.conversation.as_ref().filter(|current| current.id == conversation.id);
        let is_known = current.is_some_and(|current| {
            (conversation.transcript.is_none() || conversation.transcript == current.transcript)
                && (!conversation.was_prompted
                    || current.was_prompted && !self.manifest.awaits_user)
        });
        if is_known && (!is_followed || self.is_followed()) {
            return Ok(());
        }
        let left = self.manifest.conversation.clone().filter(|left| left.id != conversation.id);
        self.manifest =
            self.context.session.record(Event::Conversation { conversation, is_followed })?;
        left.and_then(|left| {
            Some(self.context.session.copy_conversation(&left.id, &left.transcript?))
        })
        .unwrap_or(Ok(()))
    }

    fn note_turn(&mut self) -> Result<()> {
        if !self.manifest.has_finished_a_turn || self.manifest.failed_launches > 0 {
            self.manifest =
                self.context.session.record(Event::Healthy { finished_a_turn: true })?;
        }
        Ok(())
    }

    fn read_live_file(&mut self) -> Result<()> {
        let (store, worktree) = (&self.harness.store, &self.context.manifest.spec.worktree);
        let read = |file: &PathBuf| store.read_live(file, worktree, self.launched);
        if self.live.is_none() && store.live_file(self.home, self.agent).is_some() {
            // Parents come first, so this is the agent's file and not that of one that it started.
            let mut files = process::tree(self.agent)
                .into_iter()
                .filter_map(|pid| store.live_file(self.home, pid));
            self.live = files.find(|file| read(file).is_some());
            self.context.update_pulse(|pulse| pulse.live_file = self.live.clone());
        }
        // Watched anew each time, since replacing the file ends its watch.
        let Some(state) =
            self.live.as_ref().inspect(|file| _ = self.watches.add(file)).and_then(read)
        else {
            return Ok(());
        };
        let is_news =
            self.stated_id.replace(state.id.clone()).is_none_or(|before| before != state.id);
        let was_prompted = !self.has_hooks && state.activity == Some(Activity::Working);
        if is_news && !self.has_hooks || was_prompted {
            self.note(Conversation { id: state.id, transcript: None, was_prompted }, true)?;
        }
        Ok(())
    }

    /// Flushes and copies the transcript. Returns whether a watch or a hook will tell of the next write.
    fn keep(&mut self) -> Result<bool> {
        self.locate()?;
        let Some(Conversation { id, transcript: Some(transcript), was_prompted }) =
            self.manifest.conversation.clone()
        else {
            return Ok(false);
        };
        if let Some(before) =
            self.watched.replace(transcript.clone()).filter(|before| *before != transcript)
        {
            self.watches.remove(&before);
        }
        let is_watched = self.watches.add(&transcript);
        self.context.session.copy_conversation(&id, &transcript)?;
        Ok(is_watched || self.has_hooks && !was_prompted && !transcript.exists())
    }

    /// With silent hooks, the harness's own store has to say where the conversation is.
    fn locate(&mut self) -> Result<()> {
        let store = &self.harness.store;
        let found = match &self.manifest.conversation {
            Some(Conversation { transcript: Some(path), .. })
                if self.has_hooks || path.exists() =>
            {
                None
            }
            Some(Conversation { id, .. }) => {
                store.find(self.home, id)?.map(|transcript| (id.clone(), transcript))
            }
            None => {
                match &store.begun_since(self.home, &self.manifest.spec.worktree, self.launched)[..]
                {
                    [only] => Some((only.id.clone(), only.transcript.clone())),
                    _ => None,
                }
            }
        };
        found.map_or(Ok(()), |(id, transcript)| {
            self.note(Conversation { id, transcript: Some(transcript), was_prompted: false }, false)
        })
    }
}
