//! The journal and the manifest on disk.
//!
//! The journal is the truth, and the only one of the two that is flushed. The manifest is the
//! result of its events up to a position, so a stale one catches up and a garbled one is rebuilt.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Seek, SeekFrom, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::PathBuf;

use jiff::Timestamp;

use super::manifest::FORMAT;
use super::{Checkpoint, Entry, Event, Manifest, Session};
use crate::error::{Context, Result, error};
use crate::fault;
use crate::git::ObjectId;
use crate::host::files;
use crate::host::lock::Lock;

impl Session {
    pub fn journal_path(&self) -> PathBuf {
        self.directory.join("journal.jsonl")
    }

    fn manifest_path(&self) -> PathBuf {
        self.directory.join("manifest.toml")
    }

    pub fn manifest(&self) -> Result<Manifest> {
        let manifest = self
            .catch_up(self.stored_manifest()?)
            .context(|| format!("cannot read the records of {}", self.id.name))?;
        let manifest = manifest.ok_or_else(|| {
            error!("the manifest and the journal of {} are both unreadable", self.id.name).hint(
                format_args!(
                    "Its worktree is untouched. To forget the session, run `fleet gc --purge {}`",
                    self.id
                ),
            )
        })?;
        if manifest.format > FORMAT { Err(self.too_new()) } else { Ok(manifest) }
    }

    fn too_new(&self) -> crate::error::Error {
        error!("a newer fleet wrote the records of {}", self.id.name).hint("Upgrade fleet")
    }

    fn stored_manifest(&self) -> Result<Option<Manifest>> {
        let text = fs::read_to_string(self.manifest_path()).unwrap_or_default();
        let format = text
            .lines()
            .next()
            .and_then(|line| line.strip_prefix("format = ")?.parse::<u32>().ok());
        if format > Some(FORMAT) { Err(self.too_new()) } else { Ok(toml::from_str(&text).ok()) }
    }

    pub fn manifest_is_garbled(&self) -> bool {
        matches!(self.stored_manifest(), Ok(None))
    }

    fn catch_up(&self, mut manifest: Option<Manifest>) -> io::Result<Option<Manifest>> {
        let length =
            files::if_present(self.journal_path().metadata())?.map_or(0, |journal| journal.len());
        let known = manifest.as_ref().map(|manifest| manifest.journal).unwrap_or_default();
        if length == known.offset {
            return Ok(manifest);
        }
        // Thinning rewrites the journal, so the offset counts only if the next event is there.
        let follows_on =
            self.entries_from(known.offset)?.next().is_some_and(|entry| entry.seq == known.seq + 1);
        for entry in self
            .entries_from(if follows_on { known.offset } else { 0 })?
            .filter(|entry| entry.seq > known.seq)
        {
            if let (None, Event::Began { manifest: first }) = (&manifest, &entry.event) {
                manifest = Some(*first.clone());
            }
            if let Some(manifest) = &mut manifest {
                manifest.apply(entry);
            }
        }
        Ok(manifest)
    }

    fn entries_from(&self, offset: u64) -> io::Result<impl Iterator<Item = Entry> + use<>> {
        let mut file = files::if_present(File::open(self.journal_path()))?;
        file.as_mut().map(|file| file.seek(SeekFrom::Start(offset))).transpose()?;
        let lines = file
            .into_iter()
            .flat_map(|file| BufReader::new(file).split(b'\n').map_while(io::Result::ok));
        Ok(lines.filter_map(|line| serde_json::from_slice(&line).ok()))
    }

    /// Every event, oldest first.
    fn entries(&self) -> Result<impl Iterator<Item = Entry> + use<>> {
        self.entries_from(0).context(|| format!("cannot read the journal of {}", self.id.name))
    }

    /// Every checkpoint that is still kept, oldest first.
    pub fn checkpoints(&self) -> Result<Vec<Checkpoint>> {
        self.history(|_| {})
    }

    /// Like [`Self::checkpoints`], and shows every event to `visit` on the way.
    pub fn history(&self, mut visit: impl FnMut(&Entry)) -> Result<Vec<Checkpoint>> {
        let mut checkpoints: Vec<Checkpoint> = Vec::new();
        let mut places: HashMap<ObjectId, usize> = HashMap::new();
        for entry in self.entries()? {
            visit(&entry);
            let checkpoint = match entry.event {
                Event::Checkpoint { checkpoint, .. } => Some(*checkpoint),
                Event::Began { manifest } => manifest.checkpoint,
                Event::Pinned { commit, message } => {
                    if let Some(place) = places.get(&commit).copied() {
                        checkpoints[place].pin(message.as_ref());
                    }
                    None
                }
                _ => None,
            };
            if let Some(checkpoint) =
                checkpoint.filter(|checkpoint| !places.contains_key(&checkpoint.commit))
            {
                places.insert(checkpoint.commit, checkpoints.len());
                checkpoints.push(checkpoint);
            }
        }
        if checkpoints.is_empty() {
            checkpoints.extend(self.manifest()?.checkpoint);
        }
        Ok(checkpoints)
    }

    /// Starts the journal of a new session.
    pub(super) fn begin(&self, manifest: Manifest) -> Result<()> {
        self.append(manifest, Vec::new()).map(drop)
    }

    /// Has the event on disk before returning the manifest that follows from it.
    pub fn record(&self, event: Event) -> Result<Manifest> {
        let _write = self.lock_journal()?;
        let recorded = self.append(self.manifest()?, vec![event]);
        fault::step();
        recorded
    }

    fn lock_journal(&self) -> Result<Lock> {
        Lock::wait(&self.directory.join("write.lock"))
    }

    fn append(&self, mut manifest: Manifest, mut events: Vec<Event>) -> Result<Manifest> {
        let path = self.journal_path();
        let mut write = || -> Result<()> {
            let mut journal =
                File::options().read(true).append(true).create(true).mode(0o600).open(&path)?;
            let length = journal.metadata()?.len();
            let mut first_and_last = [*b"{", *b"\n"];
            if length > 0 {
                journal.read_exact_at(&mut first_and_last[0], 0)?;
                journal.read_exact_at(&mut first_and_last[1], length - 1)?;
            }
            // A journal that is new, or has lost events, starts over from the manifest.
            if length == 0 || length < manifest.journal.offset || first_and_last[0] != *b"{" {
                events.insert(0, Event::Began { manifest: Box::new(manifest.clone()) });
            }
            let mut lines = if first_and_last[1] == *b"\n" { Vec::new() } else { b"\n".to_vec() };
            for event in events.drain(..) {
                let entry = Entry { seq: manifest.journal.seq + 1, time: Timestamp::now(), event };
                write_line(&mut lines, &entry)?;
                manifest.apply(entry);
            }
            if let Err(error) = journal.write_all(&lines).and_then(|()| files::flush_open(&journal))
            {
                let _ = journal.set_len(length);
                return Err(error.into());
            }
            manifest.journal.offset = length + lines.len() as u64;
            Ok(())
        };
        write().context(|| format!("cannot write the journal of {}", self.id.name))?;
        fault::step();
        self.store_manifest(&manifest);
        Ok(manifest)
    }

    /// A failure loses nothing: the event is in the journal.
    fn store_manifest(&self, manifest: &Manifest) {
        if let Ok(text) = toml::to_string(manifest) {
            let _ = files::replace(&self.manifest_path(), text.as_bytes());
        }
    }

    /// Rewrites the journal with only the checkpoints in `kept`, which `keeper` holds.
    pub fn keep_only(&self, kept: &[Checkpoint], keeper: Option<ObjectId>) -> Result<()> {
        let _write = self.lock_journal()?;
        let mut manifest = self.manifest()?;
        let commits: std::collections::HashSet<ObjectId> =
            kept.iter().map(|checkpoint| checkpoint.commit).collect();
        let event = Event::Thinned { newest: kept.last().cloned().map(Box::new), keeper };
        let thinned = Entry { seq: manifest.journal.seq + 1, time: Timestamp::now(), event };
        let mut lines = Vec::new();
        for mut entry in self.entries()? {
            match &mut entry.event {
                Event::Checkpoint { checkpoint, .. } if !commits.contains(&checkpoint.commit) => {
                    continue;
                }
                Event::Pinned { commit, .. } if !commits.contains(commit) => continue,
                Event::Thinned { .. } => continue,
                Event::Began { manifest } => {
                    drop(manifest.checkpoint.take_if(|old| !commits.contains(&old.commit)))
                }
                _ => {}
            }
            write_line(&mut lines, &entry)?;
        }
        write_line(&mut lines, &thinned)?;
        files::replace_durably(&self.journal_path(), &lines)?;
        fault::step();
        manifest.apply(thinned);
        manifest.journal.offset = lines.len() as u64;
        self.store_manifest(&manifest);
        Ok(())
    }
}

fn write_line(lines: &mut Vec<u8>, entry: &Entry) -> Result<()> {
    serde_json::to_writer(&mut *lines, entry)?;
    lines.push(b'\n');
    Ok(())
}
