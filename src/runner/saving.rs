//! The runner's checkpoint thread: when to save, and how much to ask git.

use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use tokio::sync::oneshot;

use super::Context;
use super::scribe::Scribe;
use super::watcher::{Watcher, Watches};
use crate::checkpoint::{Saved, Saver, Scope, history};
use crate::error::Result;
use crate::git::{self, RepoPath, tree};
use crate::host::{self, WATCHES_EACH_DIRECTORY, files};
use crate::session::{Checkpoint, Event, Trigger};

/// A checkpoint starts when the worktree has been quiet this long,
const QUIET: Duration = Duration::from_secs(1);
/// or this long after the first change, which leaves it two seconds to become durable.
const LONGEST_WAIT: Duration = Duration::from_secs(3);
const FIRST_RETRY: Duration = Duration::from_millis(100);
const PROMISE: Duration = Duration::from_secs(5);
const THIN_EVERY: u32 = 64;

type Outcome = Result<(Checkpoint, bool)>;

enum Message {
    Begin,
    Changed,
    Save { trigger: Trigger, message: Option<String>, outcome: oneshot::Sender<Outcome> },
    Finish,
}

pub struct Saving {
    sender: Sender<Message>,
    thread: JoinHandle<()>,
}

impl Saving {
    /// The thread does nothing until [`Self::begin`], so that it does not slow the agent's start.
    pub fn start(context: &'static Context, agent: u32) -> (Self, Scribe) {
        let (sender, messages) = mpsc::channel();
        let watches = Watches::default();
        let scribe = Scribe::start(context, agent, watches.clone());
        let (wake, poke) = (sender.clone(), scribe.poker());
        let thread = std::thread::spawn(move || {
            let first = messages.recv_timeout(QUIET).ok();
            let is_over = matches!(first, Some(Message::Finish));
            let flush = (context.manifest.checkout_flushed.is_none() && !is_over)
                .then(|| std::thread::spawn(|| flush_checkout(context)));
            let worktree = context.session.worktree(&context.manifest.spec);
            let watch = || {
                Watcher::new(
                    &context.session,
                    worktree,
                    watches,
                    move || drop(wake.send(Message::Changed)),
                    poke.clone(),
                )
                .ok()
            };
            let watcher = if is_over { None } else { watch() };
            poke();
            Worker {
                context,
                saver: None,
                watcher,
                must_rewatch: true,
                has_failed: false,
                timer: Some(Instant::now()),
                full_scan_due: Instant::now(),
            }
            .run(first, &messages);
            flush.map(JoinHandle::join);
        });
        (Self { sender, thread }, scribe)
    }

    pub fn begin(&self) {
        let _ = self.sender.send(Message::Begin);
    }

    pub fn ask(&self, trigger: Trigger, message: Option<String>) -> oneshot::Receiver<Outcome> {
        let (outcome, receiver) = oneshot::channel();
        let _ = self.sender.send(Message::Save { trigger, message, outcome });
        receiver
    }

    /// Takes the last checkpoint.
    pub fn finish(self) {
        let _ = self.sender.send(Message::Finish);
        let _ = self.thread.join();
    }
}

/// Once, and never per checkpoint: it waits for everyone else's writes too.
fn flush_checkout(context: &Context) -> Result<()> {
    let as_of = Timestamp::now();
    let spec = &context.manifest.spec;
    files::flush_file_systems([spec.worktree.as_path(), &spec.repository.common_dir])?;
    context.session.record(Event::CheckoutFlushed { as_of }).map(drop)
}

struct Worker {
    context: &'static Context,
    saver: Option<Saver>,
    /// Without one, the worktree is scanned on a timer.
    watcher: Option<Watcher>,
    must_rewatch: bool,
    has_failed: bool,
    timer: Option<Instant>,
    full_scan_due: Instant,
}

impl Worker {
    fn run(mut self, mut next: Option<Message>, messages: &Receiver<Message>) {
        loop {
            match next.take() {
                Some(Message::Finish) => {
                    self.watcher = None;
                    return drop(self.save(Trigger::Exit, None));
                }
                Some(Message::Save { trigger, message, outcome }) => {
                    let _ = outcome.send(
                        self.save(trigger, message.as_deref())
                            .map(|saved| (saved.checkpoint, saved.is_new)),
                    );
                    self.tidy();
                }
                // A checkpoint that was asked for meanwhile may have taken the change.
                Some(Message::Changed) if self.is_behind() => self.context.update_pulse(|pulse| {
                    _ = pulse.unsaved_since.get_or_insert_with(Timestamp::now)
                }),
                Some(Message::Begin | Message::Changed) | None => {}
            }
            if self.due().is_some_and(|due| due <= Instant::now()) {
                let _ = self.save(Trigger::Auto, None);
                self.tidy();
            }
            let wait = self.due().map(|due| due.saturating_duration_since(Instant::now()));
            // Memory goes back only at rest, since the next checkpoint would have to fetch it again.
            let received = messages.recv_timeout(wait.unwrap_or(LONGEST_WAIT)).or_else(|error| {
                if wait.is_some() {
                    return Err(error);
                }
                host::release_memory();
                messages.recv_timeout(Duration::MAX)
            });
            next = match received {
                Err(RecvTimeoutError::Disconnected) => Some(Message::Finish),
                received => received.ok(),
            };
        }
    }

    fn is_behind(&self) -> bool {
        self.watcher.as_ref().is_some_and(|watcher| watcher.span().is_some())
    }

    /// When the next automatic checkpoint starts. For an idle worktree, never.
    fn due(&self) -> Option<Instant> {
        let span = self.watcher.as_ref().and_then(Watcher::span);
        span.map(|(first, last)| (last + QUIET).min(first + LONGEST_WAIT))
            .into_iter()
            .chain(self.timer)
            .min()
    }

    fn save(&mut self, trigger: Trigger, message: Option<&str>) -> Result<Saved> {
        let started = Instant::now();
        let scope = self.scope(trigger);
        let saved = self.save_in(&scope, trigger, message);
        let took = started.elapsed();
        if matches!(scope, Scope::Everything) {
            // The check for what a watcher cannot see takes a bounded part of the time.
            self.full_scan_due = Instant::now()
                + (took * 1000).clamp(Duration::from_secs(60), Duration::from_secs(600));
        }
        if matches!(scope, Scope::Everything) || took > Duration::from_millis(100) {
            host::release_memory();
        }
        let period = self.watcher.is_none().then(|| (took * 20).max(LONGEST_WAIT));
        let is_provisional = saved
            .as_ref()
            .is_ok_and(|saved| saved.is_new && saved.checkpoint.trigger == Trigger::Salvage);
        // A single failure may be a race with `git gc`, and the change must still be saved in time.
        let retry = if self.has_failed { LONGEST_WAIT } else { FIRST_RETRY };
        self.has_failed = saved.is_err();
        let pauses =
            [period, self.has_failed.then_some(retry), is_provisional.then_some(LONGEST_WAIT)];
        self.timer = pauses.into_iter().flatten().min().map(|pause| Instant::now() + pause);
        self.must_rewatch |= saved.is_err();
        let is_behind = self.is_behind();
        self.context.update_pulse(|pulse| {
            pulse.checkpoint_error = saved.as_ref().err().map(ToString::to_string);
            pulse.window_seconds =
                period.map(|period| (period + 2 * took).max(PROMISE).as_secs_f64().ceil() as u64);
            if saved.is_ok() {
                pulse.unsaved_since = is_behind.then(Timestamp::now);
            }
        });
        saved
    }

    fn save_in(&mut self, scope: &Scope, trigger: Trigger, message: Option<&str>) -> Result<Saved> {
        let saver = match &mut self.saver {
            Some(saver) => saver,
            None => self
                .saver
                .insert(Saver::new(&self.context.fleet.config, &self.context.session)?.watching()),
        };
        let saved = saver.save(scope, trigger, message)?;
        self.must_rewatch |= saved.rules_changed;
        if self.must_rewatch && self.watcher.is_some() {
            // Directories that are no longer ignored have no watch yet.
            let scope = self.scope(trigger);
            return self
                .save_in(&scope, trigger, message)
                .map(|again| Saved { is_new: again.is_new || saved.is_new, ..again });
        }
        let added = saved
            .step
            .iter()
            .filter(|difference| difference.old.is_none())
            .map(|difference| &difference.path);
        self.watcher.take_if(|watcher| watcher.follow_parents(added).is_err());
        Ok(saved)
    }

    /// Takes what the watcher saw, and has it watch new directories before git is asked about them.
    fn scope(&mut self, trigger: Trigger) -> Scope {
        let Some(watcher) = &mut self.watcher else { return Scope::Everything };
        let changes = watcher.take();
        let root = RepoPath::default();
        let rewatch = std::mem::take(&mut self.must_rewatch)
            || changes.overflowed
            || changes.touched.contains(&root);
        let rules = changes.touched.iter().filter(|path| git::file_name(path) == b".gitignore");
        let ruled: Vec<RepoPath> =
            rules.map(|path| git::parents(path).next().unwrap_or_default().into()).collect();
        let roots: Vec<&RepoPath> =
            if rewatch { vec![&root] } else { changes.touched.iter().chain(&ruled).collect() };

        let context = self.context;
        let held = std::cell::LazyCell::new(|| {
            let manifest = context.session.manifest().ok()?;
            manifest.spec.repository.open().ok().zip(manifest.checkpoint)
        });
        let is_tracked = |directory: &[u8]| {
            held.as_ref().is_some_and(|(database, last)| {
                tree::find(database, last.tree, directory).is_some()
            })
        };
        watcher.follow_git(&context.manifest.spec.branch);
        let followed = watcher.follow(roots.into_iter(), is_tracked);
        // A watcher that may have missed a directory is worse than none.
        if followed.is_err() {
            self.watcher = None;
        }
        let must_be_exact = trigger != Trigger::Auto && !WATCHES_EACH_DIRECTORY;
        let is_check_due = trigger != Trigger::Manual && Instant::now() >= self.full_scan_due;
        if followed.is_err() || rewatch || must_be_exact || is_check_due {
            return Scope::Everything;
        }
        Scope::Paths {
            touched: changes.touched,
            is_settled: trigger != Trigger::Auto
                || changes.span.is_none_or(|(_, last)| last.elapsed() >= QUIET),
        }
    }

    /// After the caller has its answer.
    fn tidy(&self) {
        let session = &self.context.session;
        if session
            .manifest()
            .is_ok_and(|manifest| manifest.checkpoints_since_thinning >= THIN_EVERY)
        {
            let _ = history::thin(session);
        }
    }
}
