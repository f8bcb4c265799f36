//! Where a harness keeps its conversations.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use jiff::Timestamp;
use serde::Deserialize;
use serde_json::Value;

use super::Activity;
use super::pattern::{Pattern, id_at, text_at};
use super::transcript::Rule;
use crate::host::files;

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Store {
    pub home_variable: Option<String>,
    /// Relative to the user's home directory.
    pub home: PathBuf,
    transcripts: String,
    origin: Option<Origin>,
    live: Option<Live>,
    pub(super) records: Vec<Rule>,
}

/// The record, early in a transcript, that shows it to be a person's and not a sub-agent's.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
struct Origin {
    when: Pattern,
    id: String,
    directory: String,
}

/// A file in which a running harness states its conversation and activity.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
struct Live {
    file: String,
    id: String,
    directory: String,
    status: String,
    activities: BTreeMap<String, Activity>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Found {
    pub id: String,
    pub transcript: PathBuf,
}

pub struct LiveState {
    pub id: String,
    pub activity: Option<Activity>,
}

fn search(home: &Path, pattern: &str) -> impl Iterator<Item = glob::GlobResult> + use<> {
    glob::glob(&format!("{}/{pattern}", glob::Pattern::escape(&home.to_string_lossy())))
        .into_iter()
        .flatten()
}

pub(super) fn matching(home: &Path, pattern: &str) -> impl Iterator<Item = PathBuf> + use<> {
    search(home, pattern).flatten()
}

fn changed_since(path: &Path, time: Timestamp) -> bool {
    path.metadata().is_ok_and(|file| files::may_have_changed_since(&file, time))
}

impl Store {
    /// An error means that the transcript may be in a directory that cannot be read.
    pub fn find(&self, home: &Path, id: &str) -> io::Result<Option<PathBuf>> {
        files::if_present(std::fs::read_dir(home))?;
        let mut unreadable = None;
        for result in search(home, &self.transcripts.replace("{id}", &glob::Pattern::escape(id))) {
            match result {
                Ok(path) => return Ok(Some(path)),
                Err(error) => unreadable = Some(error.into()),
            }
        }
        unreadable.map_or(Ok(None), Err)
    }

    /// The conversations of `directory` that were written to since `time`.
    pub fn written_since(&self, home: &Path, directory: &Path, time: Timestamp) -> Vec<Found> {
        self.held_in(matching(home, &self.transcripts.replace("{id}", "*")), directory, time)
    }

    /// Like [`Self::written_since`], but cheap enough to repeat: it looks only where files were added.
    pub fn begun_since(&self, home: &Path, directory: &Path, time: Timestamp) -> Vec<Found> {
        let pattern = self.transcripts.replace("{id}", "*");
        let (folders, name) = pattern.rsplit_once('/').unwrap_or((".", &pattern));
        let grown = matching(home, folders).filter(|folder| changed_since(folder, time));
        self.held_in(grown.flat_map(|folder| matching(&folder, name)), directory, time)
    }

    fn held_in(
        &self,
        transcripts: impl Iterator<Item = PathBuf>,
        directory: &Path,
        time: Timestamp,
    ) -> Vec<Found> {
        let identify = |transcript: PathBuf| {
            let origin = self.origin.as_ref()?;
            let start = BufReader::new(File::open(&transcript).ok()?.take(4 << 20));
            let mut records = start
                .split(b'\n')
                .map_while(Result::ok)
                .filter_map(|line| serde_json::from_slice(&line).ok());
            let record: Value = records.find(|record| origin.when.matches(record))?;
            let id = id_at(&record, &origin.id)?;
            (Path::new(text_at(&record, &origin.directory)?) == directory)
                .then_some(Found { id, transcript })
        };
        transcripts.filter(|path| changed_since(path, time)).filter_map(identify).collect()
    }

    pub fn live_file(&self, home: &Path, pid: u32) -> Option<PathBuf> {
        Some(home.join(self.live.as_ref()?.file.replace("{pid}", &pid.to_string())))
    }

    /// `None` also for a file that an earlier owner of the pid left behind.
    pub fn read_live(
        &self,
        file: &Path,
        directory: &Path,
        launched: Timestamp,
    ) -> Option<LiveState> {
        let live = self.live.as_ref().filter(|_| changed_since(file, launched))?;
        let state: Value = serde_json::from_slice(&std::fs::read(file).ok()?).ok()?;
        let activity =
            text_at(&state, &live.status).and_then(|status| live.activities.get(status).copied());
        let id = id_at(&state, &live.id)?;
        Path::new(text_at(&state, &live.directory)?)
            .starts_with(directory)
            .then_some(LiveState { id, activity })
    }
}
